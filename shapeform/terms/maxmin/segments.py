"""Free-knot linear spline regression, by stochastic search over the breakpoints.

Cumulative sums give the loss of any breakpoints without a pass over the data, so thousands can be
tried. A breakpoint is parameterized by its fractional rank, which suits skewed covariates. The
probabilities and sizes of the moves are empirical.
"""

from typing import Any

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel
from shapeform.terms.maxmin.planes import Planes
from shapeform.terms.maxmin.task import SearchData
from shapeform.terms.maxmin.triangular import factor_cholesky, solve_backward, solve_forward

_FLAT_RTOL = 1e-9  # relative to the response scale; a smaller increment is zero
_SINGULAR_GAIN = -1.0  # the gain reported for unidentified breakpoints
_MIN_PIVOT = 1e-3  # a smaller Cholesky pivot marks them as unidentified
_RIDGE = 1e-7  # penalty on increments, which keeps a segment without data flat
_SUM_RTOL = 1e-15  # rounding error of a cumulative sum
_CONTACT_RTOL = 1e-9  # relative to a line's coefficients; a smaller distance is zero


class BreakpointSearch:
    """The breakpoint search on univariate ``data``, with the cumulative sums that it needs."""

    def __init__(self, data: SearchData) -> None:
        self.data = data
        sqrt_weights = data.x[0]
        self.u, inverse = np.unique(data.design[data.train_indices, 1], return_inverse=True)
        vectors = np.vstack([data.x, data.y, data.nuisance_basis]) * sqrt_weights
        merged = np.array([np.bincount(inverse, vector) for vector in vectors])
        sums = np.stack([merged, merged * self.u]).transpose(2, 0, 1).cumsum(axis=0)
        self.sums = np.ascontiguousarray(np.concatenate([0 * sums[:1], sums]))

    def run(
        self, start: Planes | None, pieces: int, max_iter: int, rng: np.random.Generator
    ) -> Planes:
        """Return the best spline of ``pieces`` segments after ``max_iter`` moves from ``start``."""
        last = len(self.u) - 1
        count = 0 if self.data.is_constant else min(pieces, len(self.u) - 1) - 1
        monotone = bool(self.data.monotone_mask.any())
        line = Planes.from_labels(np.zeros((1, 2)), np.zeros(1))
        if self.data.is_constant or not (count or monotone):
            return self.data.unstandardize_planes(line)
        initial: Any = (
            np.interp(start.find_segments()[0], self.u, np.arange(last + 1)) if start else []
        )
        ranks = np.append(initial[:count], rng.uniform(0, last, count))[:count]
        ranks = np.concatenate([[0], np.sort(ranks), [last]])
        if count:
            ranks = _search_breakpoints(self.u, self.sums, ranks, monotone, max_iter, rng)
        knots, values = np.empty((2, len(ranks)))
        work = _allocate_workspace(self.sums, len(ranks))
        gain = _compute_gain(self.u, self.sums, ranks, work, knots, values, monotone, True)
        if gain == _SINGULAR_GAIN:
            return start or self.data.unstandardize_planes(line)  # too few distinct values
        if monotone:  # merge adjacent flat segments
            increases = np.concatenate([[True], np.diff(values) > _FLAT_RTOL, [True]])
            corners = increases[:-1] | increases[1:]
            knots, values = knots[corners], values[corners]
        return self.data.unstandardize_planes(build_planes(knots, values))


def build_planes(knots: Array, values: Array) -> Planes:
    """Return the max-min form of the linear spline with ``values`` at ``knots``, both ``(n,)``.

    Group k contains the lines that are on or above line k along its segment.
    """
    slopes = np.diff(values) / np.diff(knots)
    lines = np.column_stack([values[:-1] - slopes * knots[:-1], slopes])
    above = lines[:, :1] + lines[:, 1:] * knots - values
    # unbounded end segments
    above[:, 0], above[:, -1] = slopes[0] - slopes, slopes - slopes[-1]
    above = above >= -_CONTACT_RTOL * (1 + np.abs(lines).max(axis=1, keepdims=True))
    groups = np.unique((above[:, :-1] & above[:, 1:]).T, axis=0)
    # A group that contains another is never the higher of the two.
    contains = (groups[:, None] >= groups).all(axis=2)
    group, plane_index = np.nonzero(groups[contains.sum(axis=1) == 1])
    return Planes(lines, plane_index, group)


@compile_kernel
def _allocate_workspace(sums: Array, count: int) -> tuple[Array, Array]:
    return np.empty((count, count)), np.empty((count, sums.shape[2]))


@compile_kernel
def _compute_gain(
    u: Array,
    sums: Array,
    ranks: Array,
    work: tuple[Array, Array],
    knots: Array,
    values: Array,
    monotone: bool,
    solve: bool,
) -> float:
    """Return the explained sum of squares with knots at ``ranks``, or ``_SINGULAR_GAIN``."""
    gram, cross = work
    count, width = cross.shape
    band = 1 if width == 3 else count
    for k in range(count):
        index = min(int(ranks[k]), len(u) - 2)
        knots[k] = u[index] + (ranks[k] - index) * (u[index + 1] - u[index])
        if k and not (ranks[k] > ranks[k - 1] + 0.5 and knots[k] > knots[k - 1]):
            return _SINGULAR_GAIN
        for j in range(max(0, k - band), k + 1):
            gram[k, j] = 0
        for j in range(width):
            cross[k, j] = 0
    for k in range(count - 1):
        a, length = knots[k], knots[k + 1] - knots[k]
        first, stop = int(ranks[k]) + (k > 0), int(ranks[k + 1]) + 1
        for j in range(width):
            total = sums[stop, 0, j] - sums[first, 0, j]
            upper = (sums[stop, 1, j] - sums[first, 1, j] - a * total) / length
            cross[k, j] += total - upper
            cross[k + 1, j] += upper
        weight, mean = sums[stop, 0, 0] - sums[first, 0, 0], cross[k + 1, 0]
        square = min(max((cross[k + 1, 1] - a * mean) / length, 0.0), mean)
        # Cumulative sums cancel on a narrow segment; the search must not exploit that error.
        error = _SUM_RTOL * (sums[stop, 1, 1] + sums[-1, 0, 0] * a * a) / (length * length)
        gram[k, k] += weight - 2 * mean + square + _RIDGE + error
        gram[k + 1, k] = mean - square - _RIDGE - error
        gram[k + 1, k + 1] += square + _RIDGE + error
    for k in range(count):
        values[k] = cross[k, 2]
        for other in range(k + 1 if width > 3 else 0):
            for j in range(3, width):
                gram[k, other] -= cross[k, j] * cross[other, j]
    factor_cholesky(gram, band)
    solve_forward(gram, values, band)
    gain = 0.0
    for k in range(count):
        if gram[k, k] < _MIN_PIVOT:
            return _SINGULAR_GAIN
        gain += values[k] ** 2
    if monotone:
        gain -= _enforce_monotone(gram, values, band)
    if solve:
        solve_backward(gram, values, band)
    return gain


@compile_kernel
def _enforce_monotone(factor: Array, whitened: Array, band: int) -> float:
    """Constrain the most decreasing segment to be flat until none decreases; return the lost gain.

    ``whitened`` is ``factor.T @ values``, in which each step is a projection. No constraint is
    released: the result is monotone, and the later convex problem makes it optimal.
    """
    count, gain_lost = len(whitened), 0.0
    normals, values = np.zeros((count, count)), np.empty(count)
    for step in range(count - 1):
        for j in range(count):
            values[j] = whitened[j]
        solve_backward(factor, values, band)
        argmin = 0
        for k in range(count - 1):
            if values[k + 1] - values[k] < values[argmin + 1] - values[argmin]:
                argmin = k
        if values[argmin + 1] - values[argmin] > -_FLAT_RTOL:
            break
        normal = normals[step]
        normal[argmin], normal[argmin + 1] = -1.0, 1.0
        solve_forward(factor, normal, band)
        for earlier in normals[:step]:
            _project_out(earlier, normal)
        gain_lost += _project_out(normal, whitened)
    return gain_lost


@compile_kernel
def _project_out(direction: Array, vector: Array) -> float:
    """Remove a vector's part along a direction, and return that part's squared length."""
    product = length = 0.0
    for j in range(len(vector)):
        product += direction[j] * vector[j]
        length += direction[j] ** 2
    for j in range(len(vector)):
        vector[j] -= direction[j] * product / length
    return product**2 / length


@compile_kernel
def _search_breakpoints(
    u: Array, sums: Array, start: Array, monotone: bool, max_iter: int, rng: np.random.Generator
) -> Array:
    """Return the best ranks. Each iteration relocates a few, then perturbs all at every scale."""
    count, last = len(start), start[-1]
    work = _allocate_workspace(sums, count)
    knots, values, trial = np.empty(count), np.empty(count), np.empty(count)
    best, current, best_gain, current_gain = start.copy(), start.copy(), -2.0, -2.0
    for iteration in range(max_iter + 1):
        final = iteration == max_iter
        ranks = best.copy() if final else current.copy()
        if iteration and not final:
            # Adjacent breakpoints form jumps and spikes, which no single move would find.
            rank = ranks[1 + int(rng.random() * (count - 2))]
            for _ in range(1 + int(3 * rng.random() ** 1.5)):
                near = rank + (2 * rng.random() - 1) * (2 + 30 * rng.random() ** 3)
                rank = near if rng.random() < 0.4 and 0 < near < last else rng.random() * last
                ranks[1 + int(rng.random() * (count - 2))] = rank
            ranks.sort()
        gain = _compute_gain(u, sums, ranks, work, knots, values, monotone, False)
        for _ in range((count - 2) * (400 if final else 30)):
            k = 1 + int(rng.random() * (count - 2))
            radius = (ranks[min(k + 2, count - 1)] - ranks[k - 1]) / 2
            step = (2 * rng.random() - 1) * radius * rng.random() ** (5 if final else 3)
            for j in range(count):
                trial[j] = ranks[j]
            trial[k] += step
            if k + 2 < count and rng.random() < 0.3:
                trial[k + 1] += step * (3 * rng.random() - 1.5)
            if 0 < trial[k] < last and 0 < trial[k + 1] <= last:
                trial_gain = _compute_gain(u, sums, trial, work, knots, values, monotone, False)
                if trial_gain > gain:
                    gain, ranks, trial = trial_gain, trial, ranks
        # The response has unit scale, so the temperature is about twice the noise variance.
        if gain > current_gain - 2 * rng.exponential() * (1 - max(best_gain, 0) / sums[-1, 0, 0]):
            current, current_gain = ranks, gain
        if gain > best_gain:
            best, best_gain = ranks.copy(), gain
    return best
