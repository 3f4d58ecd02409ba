"""Solve one quantile regression subproblem, with the preprocessing of Portnoy and Koenker (1997).

It is a linear program whose duals are the scores. An observation affects the subgradient only
through the sign of its residual. So observations far from the fit are pooled into one row above and
one below, and are restored if their sign changes. With the residuals -9, -7, -0.1, 0.2 and 8, the
reduced program has -16, -0.1, 0.2 and 8.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import TINY, Array, Matrix
from shapeform.program.program import Program
from shapeform.solvers.master_problem import Iterate, Subproblem
from shapeform.solvers.quantile.reduced_lp import PooledProblem, pool_rows
from shapeform.tolerances import SAFE_KKT_TOLERANCE

_SIGN_ATOL = 1e-12  # a larger standardized residual of the wrong sign is a sign change
_ZERO_ATOL = 1e-6  # the interior point method cannot distinguish a smaller residual from zero
_LOOSE_SIGN_ATOL = 1e-8  # the sign change tolerance for an interpolated observation
_FEASIBLE_ATOL = 1e-10  # a quantile is not polished, so this bounds its violation of a shape
# Empirical count of unpooled rows: a constant plus a multiple of the column count.
_MIN_ROWS, _ROWS_PER_COLUMN = 100, 3
_MIN_BASIC_ROWS, _BASIC_FACTOR = 30, 2  # the same, once the interpolated rows are known


class PinballSolver:
    """A subproblem solver that caches the last residual, to choose the unpooled rows."""

    def __init__(
        self, program: Program, initial_eta: Array | None, previous: "PinballSolver | None" = None
    ) -> None:
        """The warm start is the last solve of ``previous``, or else ``initial_eta``
        ``(row_count,)``, a linear predictor without its offset.
        """
        level = program.loss.quantile_level
        assert level is not None
        # A stacked program of several quantiles has a level for each row.
        bounds, row_count = (level - 1, level), len(program.weights)
        self.low_slope, self.high_slope = (np.broadcast_to(bound, row_count) for bound in bounds)
        self.pool_slopes = np.array([np.mean(bound) for bound in bounds])
        self.initial_eta = initial_eta
        self.last_residual: Array | None = previous.last_residual if previous else None
        self.unpooled_count: int = previous.unpooled_count if previous else 0  # in the last solve
        # The scores and iterate of the last solve, if it used the interior point method.
        self.scores: Array | None = previous.scores if previous else None
        self.last_iterate: Iterate | None = previous.last_iterate if previous else None

    def __call__(self, problem: Subproblem, through_cvxpy: bool) -> Iterate:
        result = self._solve_subproblem(problem, through_cvxpy)
        qp = problem.qp
        infeasibility = (qp.matrix @ result.x - qp.limits).max(initial=0)
        is_inaccurate = result.kkt_residual > SAFE_KKT_TOLERANCE or infeasibility > _FEASIBLE_ATOL
        if through_cvxpy and is_inaccurate and qp.is_dense:
            # Constraints with no strictly feasible point have unbounded duals, and Clarabel stops
            # short of its tolerance. The dense interior point method is more accurate there.
            refined = self._solve_subproblem(problem, through_cvxpy=False)
            if refined.kkt_residual < result.kkt_residual:
                return replace(refined, through_cvxpy=True)
        return result

    def _solve_subproblem(self, problem: Subproblem, through_cvxpy: bool) -> Iterate:
        master, qp, count = problem.master, problem.qp, len(problem.column_scale)
        sqrt_w, target = master.space.residualizer.sqrt_weights, master.space.target
        columns = master.columns.build_matrix()
        columns = columns * np.append(problem.shrinkage, np.ones(columns.shape[1] - count))
        interior = not (sparse.issparse(columns) or through_cvxpy)
        x, duals, score = self._solve_pooled(problem, columns, interior, through_cvxpy)
        if (
            through_cvxpy
            and self.last_iterate
            and self.scores is not None
            and not problem.ridge.any()
        ):
            # Any optimal duals certify the fit, but only these price the omitted columns.
            duals, score = problem.transfer_duals(self.last_iterate), self.scores

        scores = score @ columns
        descent = scores[:count] - problem.ridge * x[:count] - duals @ qp.matrix
        x[:count][qp.nonnegative & (x[:count] + descent <= 0)] = 0
        self.scores = score if interior else None
        self.last_residual = residual = target - columns @ x
        loss = float(sqrt_w @ np.maximum(self.high_slope * residual, self.low_slope * residual))
        if loss < SAFE_KKT_TOLERANCE and not problem.ridge.any():
            # The loss is nonnegative, so zero duals certify this fit, with the loss as duality gap.
            # The solver's duals would be signs of rounding errors, which any column can fit.
            score, scores, descent, duals = map(np.zeros_like, (score, scores, descent, duals))
        # A penalized sign constraint can be active with a zero dual, where convergence is only as
        # the square root of the gap. So measure it by its contribution to the duality gap.
        bound_duals = np.maximum(-descent, 0) * (qp.nonnegative & (problem.ridge > 0))
        gap = loss - score @ residual + bound_duals @ x[:count]
        violations = [qp.compute_kkt_residual(x[:count], duals, descent + bound_duals), gap]
        error = max(*violations, np.abs(scores[count:]).max(initial=0))
        response = master.program.response - master.program.offset
        fitted = response - master.scale * residual / np.where(sqrt_w > 0, sqrt_w, 1)
        loss += problem.ridge @ x[:count] ** 2 / 2
        projected = master.space.residualize(score)
        result = Iterate(problem, x[:count], duals, projected, loss, error, fitted, not interior)
        self.last_iterate = result if interior else None
        return result

    def _solve_pooled(
        self, problem: Subproblem, columns: Matrix, interior: bool, through_cvxpy: bool
    ) -> tuple[Array, Array, Array]:
        """Return the variables, the duals of the blocks' constraints, and the scores."""
        sqrt_w, target = problem.master.space.residualizer.sqrt_weights, problem.master.space.target
        last = (
            self._estimate_residual(problem) if self.last_residual is None else self.last_residual
        )
        # Divide by the row norm, since the residuals of high-leverage rows change most.
        norms = np.sqrt((columns * columns).sum(axis=1))
        distance = np.divide(np.abs(last), norms, out=np.full(len(last), np.inf), where=norms > 0)
        # With penalties, sparse columns interpolate few rows and have little fill-in.
        observed = np.flatnonzero(sqrt_w)
        low_fill = sparse.issparse(columns) and bool(problem.ridge.any())
        per_column = 1 if low_fill else _ROWS_PER_COLUMN
        size = _MIN_ROWS + per_column * columns.shape[1] + int(2 * len(observed) ** 0.5)
        tied = np.abs(last) < _ZERO_ATOL * sqrt_w
        if tied.sum() > size:  # any step changes their signs, so pooling them fails
            size = max(size, min(self.unpooled_count, size + tied.sum()))
        above, is_zero = 1.0 * (last > 0), np.zeros(len(last), dtype=bool)
        if self.scores is not None and through_cvxpy:
            # Only interpolated rows matter. Ties can make those many, so the ones outside a
            # spanning subset are split between the pools in proportion to their scores.
            is_zero = tied
            above[is_zero] = self.scores[is_zero] / sqrt_w[is_zero] - self.low_slope[is_zero]
            size = _MIN_BASIC_ROWS + _BASIC_FACTOR * min(is_zero.sum(), columns.shape[1])
            distance[_select_spanning_rows(columns, np.flatnonzero(is_zero))] = -1
        kept = observed[np.argsort(distance[observed], kind="stable")[:size]]
        relative = np.array([self.high_slope, self.low_slope]) / self.pool_slopes[::-1, None]
        pooling = sqrt_w * relative * np.array([above, 1 - above])
        atol = np.where(is_zero, _LOOSE_SIGN_ATOL, _SIGN_ATOL) * sqrt_w
        while True:
            pooling[:, kept] = 0
            kept_slopes = sqrt_w[kept] * np.array([self.low_slope[kept], self.high_slope[kept]])
            slopes = np.column_stack([kept_slopes, self.pool_slopes, self.pool_slopes])
            pooled_data = pool_rows(columns, kept, pooling), pool_rows(target, kept, pooling)
            pooled = PooledProblem(problem, *pooled_data, slopes)
            x, duals = pooled.solve_frisch_newton() if interior else pooled.solve_cvxpy(low_fill)
            excess = np.array([[-1], [1]]) * (target - columns @ x)
            flipped = np.flatnonzero(((pooling > 0) & (excess > atol)).any(axis=0))
            if not len(flipped):
                self.unpooled_count = len(kept)
                block_duals, data_duals = np.split(duals, [len(problem.qp.limits)])
                score = -data_duals[len(kept) :] @ pooling
                score[kept] = -data_duals[: len(kept)]
                return x, block_duals, score.clip(self.low_slope * sqrt_w, self.high_slope * sqrt_w)
            kept = np.append(kept, flipped[np.argsort(distance[flipped])[: len(kept)]])
            if low_fill:  # solves are expensive, so also add the rows nearest to a sign change
                slack = np.where(pooling.any(axis=0), np.abs(excess[0]) / norms.clip(TINY), np.inf)
                count = min(size // 4, np.isfinite(slack).sum())
                kept = np.union1d(kept, np.argsort(slack)[:count])

    def _estimate_residual(self, problem: Subproblem) -> Array:
        master, program = problem.master, problem.master.program
        sqrt_w, target = master.space.residualizer.sqrt_weights, master.space.target
        if self.initial_eta is not None:
            return sqrt_w * (program.response - program.offset - self.initial_eta) / master.scale
        observed = sqrt_w > 0
        unweighted = target[observed] / sqrt_w[observed]
        return target - sqrt_w * np.quantile(unweighted, self.pool_slopes[1])


def _select_spanning_rows(columns: Matrix, indices: Array) -> Array:
    """Return a subset of ``indices``, at most one per column, that spans those rows of
    ``columns``.
    """
    if len(indices) <= columns.shape[1] or sparse.issparse(columns):
        return indices
    return indices[linalg.qr(columns[indices].T, mode="r", pivoting=True)[1][: columns.shape[1]]]
