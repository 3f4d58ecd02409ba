"""Kernels of the plane search: Levenberg-Marquardt descent, hinge splits and deletion costs.

``x`` is ``(1 + d, rows)``, ``planes`` is ``(planes, 1 + d)`` and ``nuisance`` is an orthonormal
basis ``(q, rows)`` of the other terms. Each observation is already multiplied by the square root of
its weight, which commutes with max and min.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel
from shapeform.terms.maxmin.triangular import factor_cholesky, solve_backward, solve_forward

_CHUNK_SIZE = 256
_FIXED_CURVATURE = 1e30  # a curvature that fixes a slope at its value
_SLOPE_ATOL = 1e-12  # a slope below this is zero
_RIDGE = 1e-9  # keeps the step defined for a plane without observations
_PLANE_RIDGE = 1e-4  # likewise, for fewer observations than coefficients
# Stopping rules (minimum relative gain, maximum damping). A descent without a target loss gives a
# final result, so its rule is stricter. Empirical: accuracy against run time.
_FINAL_STOP, _TRIAL_STOP = (1e-7, 300), (1e-4, 5)
_NO_TARGET = 1e200  # represents infinity
_LOOKAHEAD_STEPS = 8  # a target is unreachable if this many repeats of the last gain miss it


@compile_kernel
def _evaluate_plane(x: Array, plane: Array, start: int, count: int, out: Array) -> None:
    row = x[0, start : start + count]
    for i in range(count):
        out[i] = plane[0] * row[i]
    for j in range(1, len(x)):
        row, slope = x[j, start : start + count], plane[j]
        for i in range(count):
            out[i] += slope * row[i]


@compile_kernel
def _compute_loss(
    x: Array,
    y: Array,
    nuisance: Array,
    planes: Array,
    group: Array,
    assigned: Array,
    residual: Array,
) -> float:
    """Fill ``assigned`` with plane indices and ``residual`` net of ``nuisance``; return the RSS."""
    values, low, high = np.empty(_CHUNK_SIZE), np.empty(_CHUNK_SIZE), np.empty(_CHUNK_SIZE)
    argmin = np.zeros(_CHUNK_SIZE, np.int64)
    for start in range(0, len(y), _CHUNK_SIZE):
        count = min(_CHUNK_SIZE, len(y) - start)
        chunk_assigned, chunk_residual, target = assigned[start:], residual[start:], y[start:]
        high[:], low[:] = -1e300, 1e300
        for p in range(len(planes)):
            _evaluate_plane(x, planes[p], start, count, values)
            for i in range(count):
                argmin[i] = p if values[i] < low[i] else argmin[i]
                low[i] = min(values[i], low[i])
            if p + 1 == len(planes) or group[p + 1] != group[p]:
                for i in range(count):
                    chunk_assigned[i] = argmin[i] if low[i] > high[i] else chunk_assigned[i]
                    high[i] = max(low[i], high[i])
                    low[i] = 1e300
        for i in range(count):
            chunk_residual[i] = target[i] - high[i]
    for k in range(len(nuisance)):
        basis, projection = nuisance[k], 0.0
        for i in range(len(y)):
            projection += basis[i] * residual[i]
        for i in range(len(y)):
            residual[i] -= projection * basis[i]
    loss = 0.0
    for i in range(len(y)):
        loss += residual[i] * residual[i]
    return loss


@compile_kernel
def _update_sums(stacked: Array, before: Array, after: Array, sums: Array) -> None:
    """Update ``sums[p] = x.T @ [x, nuisance, y]`` for assignments changed from ``before``."""
    for i in range(len(after)):
        if before[i] != after[i]:
            for p, sign in ((before[i], -1.0), (after[i], 1.0)):
                if p >= 0:
                    for a in range(sums.shape[1]):
                        value = sign * stacked[i, a]
                        for b in range(sums.shape[2]):
                            sums[p, a, b] += value * stacked[i, b]


@compile_kernel
def _compute_step(sums: Array, planes: Array, monotone: Array, damping: float, out: Array) -> None:
    """Write a damped Gauss-Newton step to ``out``. ``y`` is orthogonal to the other terms.

    The planes are coupled only through those terms, so each is solved separately and the terms by
    their Schur complement. A ``monotone`` slope is clipped at zero, and is fixed there while the
    descent direction is negative.
    """
    count, m = planes.shape
    q = sums.shape[2] - m - 1
    projections, schur = np.zeros(q), np.eye(q) * (1 + _RIDGE)
    factors, rhs = np.empty((count, m, m)), np.empty((count, q + 1, m))
    for p in range(count):
        for a in range(m):
            for k in range(q):
                projections[k] -= sums[p, a, m + k] * planes[p, a]
    schur_rhs = np.zeros(q)
    for p in range(count):
        for a in range(m):
            descent = sums[p, a, m + q]
            for b in range(m):
                factors[p, a, b] = sums[p, a, b] * (1 + damping)
                descent -= sums[p, a, b] * planes[p, b]
            factors[p, a, a] += 10 * damping + _RIDGE
            for k in range(q):
                rhs[p, k, a] = sums[p, a, m + k]
                descent -= sums[p, a, m + k] * projections[k]
            rhs[p, q, a] = descent
            if monotone[a] and planes[p, a] <= 0 and descent <= 0:
                factors[p, a, a] = _FIXED_CURVATURE
        factor_cholesky(factors[p], m)
        for k in range(q + 1):
            solve_forward(factors[p], rhs[p, k], m)
        for k in range(q):
            for a in range(m):
                schur_rhs[k] -= rhs[p, k, a] * rhs[p, q, a]
            for other in range(k + 1):
                for a in range(m):
                    schur[k, other] -= rhs[p, k, a] * rhs[p, other, a]
    factor_cholesky(schur, q)
    solve_forward(schur, schur_rhs, q)
    solve_backward(schur, schur_rhs, q)
    for p in range(count):
        for k in range(q):
            for a in range(m):
                rhs[p, q, a] -= rhs[p, k, a] * schur_rhs[k]
        solve_backward(factors[p], rhs[p, q], m)
        for a in range(m):
            out[p, a] = planes[p, a] + rhs[p, q, a]
            if monotone[a]:
                out[p, a] = out[p, a] if out[p, a] > _SLOPE_ATOL else 0.0


@compile_kernel
def optimize_planes(
    x: Array,
    y: Array,
    nuisance: Array,
    stacked: Array,
    planes: Array,
    group: Array,
    monotone: Array,
    steps: int,
    target: float,
) -> tuple[Array, float, Array, Array]:
    """Improve ``planes`` for up to ``steps`` iterations, or until the loss ``target`` is
    unreachable.

    ``stacked`` is ``[x, nuisance, y]`` by observation. Returns the planes, the loss, the plane
    indices ``(rows,)`` and the residuals ``(rows,)``.
    """
    planes, trial = planes.copy(), planes.copy()
    assigned, next_assigned = np.zeros(len(y), np.int64), np.full(len(y), -1)
    residual, next_residual = np.empty(len(y)), np.empty(len(y))
    loss = _compute_loss(x, y, nuisance, planes, group, assigned, residual)
    sums = np.zeros((len(planes), len(x), stacked.shape[1]))
    _update_sums(stacked, next_assigned, assigned, sums)
    min_gain, max_damping = _FINAL_STOP if target > _NO_TARGET else _TRIAL_STOP
    damping = 0.01
    for step in range(steps):
        _compute_step(sums, planes, monotone, damping, trial)
        next_loss = _compute_loss(x, y, nuisance, trial, group, next_assigned, next_residual)
        if not next_loss < loss:
            damping = max(6 * damping, 0.3)
            if damping > max_damping:
                break
            continue
        _update_sums(stacked, assigned, next_assigned, sums)
        gain, loss, damping = loss - next_loss, next_loss, damping / 6
        planes, trial, assigned, next_assigned = trial, planes, next_assigned, assigned
        residual, next_residual = next_residual, residual
        if gain < min_gain * loss or (step > 1 and loss - _LOOKAHEAD_STEPS * gain > target):
            break
    return planes, loss, assigned, residual


@compile_kernel
def compute_deletion_costs(
    x: Array, planes: Array, group: Array, residual: Array
) -> tuple[Array, Array]:
    """Return the loss increase, without refitting, from deleting each plane and each ``group``.

    A plane without observations can still be costly, because it bounds its group from above.
    """
    groups = group[-1] + 1
    by_plane, by_group = np.zeros(len(planes)), np.zeros(groups)
    values, maximum, runner_up = np.empty(_CHUNK_SIZE), np.empty(_CHUNK_SIZE), np.empty(_CHUNK_SIZE)
    lows, seconds = np.empty((groups, _CHUNK_SIZE)), np.empty((groups, _CHUNK_SIZE))
    argmins = np.zeros((groups, _CHUNK_SIZE), np.int64)
    for start in range(0, len(residual), _CHUNK_SIZE):
        count, chunk_residual = min(_CHUNK_SIZE, len(residual) - start), residual[start:]
        lows[:], seconds[:], maximum[:], runner_up[:] = 1e100, 1e100, -1e100, -1e100
        for p in range(len(planes)):
            _evaluate_plane(x, planes[p], start, count, values)
            low, second, argmin = lows[group[p]], seconds[group[p]], argmins[group[p]]
            for i in range(count):
                second[i] = min(second[i], max(low[i], values[i]))
                argmin[i] = p if values[i] < low[i] else argmin[i]
                low[i] = min(low[i], values[i])
        for k in range(groups):
            low = lows[k]
            for i in range(count):
                runner_up[i] = max(runner_up[i], min(maximum[i], low[i]))
                maximum[i] = max(maximum[i], low[i])
        for k in range(groups):
            low, second, cost = lows[k], seconds[k], 0.0
            for i in range(count):
                decrease = maximum[i] - runner_up[i] if low[i] == maximum[i] else 0.0
                cost += decrease * (decrease + 2 * chunk_residual[i])
                increase = max(second[i] - maximum[i], 0.0)
                values[i] = increase * (increase - 2 * chunk_residual[i])
            by_group[k] += cost
            argmin = argmins[k]
            for p in range(len(planes)):
                if group[p] == k:
                    cost = 0.0
                    for i in range(count):
                        cost += values[i] if argmin[i] == p else 0.0
                    by_plane[p] += cost
    return by_plane, by_group


@compile_kernel
def fit_plane(x: Array, values: Array, rows: Array) -> Array:
    """Return the ridge least squares plane ``(1 + d,)`` for ``values`` at the indices ``rows``."""
    m = len(x)
    gram, plane = np.eye(m) * _PLANE_RIDGE, np.zeros(m)
    for i in rows:
        for a in range(m):
            plane[a] += x[a, i] * values[i]
            for b in range(a + 1):
                gram[a, b] += x[a, i] * x[b, i]
    factor_cholesky(gram, m)
    solve_forward(gram, plane, m)
    solve_backward(gram, plane, m)
    return plane


@compile_kernel
def fit_best_hinge(
    x: Array, residual: Array, rows: Array, cuts: Array
) -> tuple[Array, Array, bool]:
    """Split the observations ``rows`` along the best of the hyperplanes ``cuts`` ``(n, 1 + d)``.

    Returns the plane fitted to ``residual`` on each side, and whether the hinge is convex.
    """
    best, result = -1.0, (np.zeros(len(x)), np.zeros(len(x)), True)
    is_above = np.empty(len(rows), np.bool_)
    for cut in cuts:
        for k, i in enumerate(rows):
            value = 0.0
            for a in range(len(x)):
                value += cut[a] * x[a, i]
            is_above[k] = value > 0
        first = fit_plane(x, residual, rows[is_above])
        second = fit_plane(x, residual, rows[~is_above])
        convex_rss = concave_rss = 0.0
        for i in rows:
            value1 = value2 = 0.0
            for a in range(len(x)):
                value1 += first[a] * x[a, i]
                value2 += second[a] * x[a, i]
            convex_rss += (residual[i] - max(value1, value2)) ** 2
            concave_rss += (residual[i] - min(value1, value2)) ** 2
        if best < 0 or min(convex_rss, concave_rss) < best:
            best, result = min(convex_rss, concave_rss), (first, second, convex_rss < concave_rss)
    return result
