"""Penalized quantile regression on dense columns, by the Frisch-Newton interior point method.

    minimize  ridge @ x**2 / 2 + sum_i max(high_i * r_i, low_i * r_i),   r = target - columns @ x

A constraint is a row whose ``high`` is zero and whose ``low`` is minus infinity. Each iteration of
Mehrotra's predictor-corrector forms one weighted Gram matrix, which BLAS makes much faster than a
sparse solver. It is used only for column generation: the final fit comes from CVXPY.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array
from shapeform.linalg.design_matrix import DenseMatrix
from shapeform.linalg.factorizations import factor_independent_columns

_MAX_ITER = 60
_GAP_TOL = 1e-11
_STEP_FRACTION = 0.995  # the usual fraction-to-boundary rule


@dataclass(frozen=True)
class _Iterate:
    """Variables ``x``; each residual is ``above - below``, and ``low < score < high``."""

    x: Array
    above: Array
    below: Array
    score: Array

    def advance(self, step: "_Iterate", step_size: float) -> "_Iterate":
        pairs = zip(vars(self).values(), vars(step).values())
        return _Iterate(*(a + step_size * b for a, b in pairs))


@dataclass(frozen=True)
class _SplitRows:
    """A ``matrix`` split into singleton rows, such as sign constraints, and the ``others``."""

    matrix: Array
    is_single: Array
    others: DenseMatrix
    single_squares: sparse.csr_array

    @classmethod
    def from_matrix(cls, matrix: Array) -> "_SplitRows":
        mask = np.count_nonzero(matrix, axis=1) == 1
        return cls(matrix, mask, DenseMatrix(matrix[~mask]), sparse.csr_array(matrix[mask].T ** 2))

    def compute_gram(self, weights: Array, ridge: Array) -> Array:
        gram = self.others.compute_gram(weights[~self.is_single])
        gram[np.diag_indices_from(gram)] += ridge + self.single_squares @ weights[self.is_single]
        return gram


def minimize_pinball(
    ridge: Array, columns: Array, target: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Return ``x`` ``(width,)`` and the scores ``(row_count,)``.

    ``columns`` is ``(row_count, width)``, ``ridge`` is ``(width,)``, and the rest are
    ``(row_count,)``.
    """
    is_hard = np.isinf(low)
    width = np.where(is_hard, 1.0, high - low)
    size = np.abs(target) + np.median(np.abs(target[~is_hard])) + np.sqrt(_GAP_TOL)
    size = np.where(is_hard, np.median(size[~is_hard] * width[~is_hard]), size)
    above, below = size + np.maximum(target, 0), (size - np.minimum(target, 0)) * ~is_hard
    point = _Iterate(np.zeros(len(ridge)), above, below, high - width / 2)
    rows = _SplitRows.from_matrix(columns)
    for _ in range(_MAX_ITER):
        kkt = _KktSystem(ridge, rows, target, low, high, point)
        gap = kkt.compute_gap(point)
        if gap < _GAP_TOL:
            break
        affine = kkt.compute_step(0.0, 0.0)
        affine_gap = kkt.compute_gap(point.advance(affine, kkt.find_step_size(affine)))
        mu = (affine_gap / gap) ** 3 * gap / (2 * len(target) - is_hard.sum())
        targets = mu + affine.above * affine.score, mu - affine.below * affine.score
        step = kkt.compute_step(*targets)
        point = point.advance(step, kkt.find_step_size(step))
    return point.x, point.score


class _KktSystem:
    """The KKT conditions, linearized at ``point``."""

    def __init__(
        self,
        ridge: Array,
        rows: _SplitRows,
        target: Array,
        low: Array,
        high: Array,
        point: _Iterate,
    ) -> None:
        columns = rows.matrix
        self.columns, self.low, self.high, self.point = columns, low, high, point
        self.is_data = np.isfinite(low)
        self.slack_above, self.slack_below = self._compute_slacks(point)
        self.weights = 1 / (point.above / self.slack_above + point.below / self.slack_below)
        self.residual = target - columns @ point.x - point.above + point.below
        self.descent = point.score @ columns - ridge * point.x
        gram = rows.compute_gram(self.weights, ridge)
        self.scales = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
        scaled = gram * self.scales * self.scales[:, None]
        self.factor, self.leading = factor_independent_columns(scaled)

    def compute_gap(self, point: _Iterate) -> float:
        slack_above, slack_below = self._compute_slacks(point)
        return float(point.above @ slack_above + point.below @ slack_below)

    def compute_step(self, mu_above: Array | float, mu_below: Array | float) -> _Iterate:
        """Return the Newton step toward the complementarity targets ``mu_above`` and
        ``mu_below``.
        """
        point = self.point
        above = mu_above / self.slack_above - point.above
        below = (mu_below / self.slack_below - point.below) * self.is_data
        residual = self.residual - above + below
        rhs = self.scales * (self.descent + (self.weights * residual) @ self.columns)
        x = np.zeros(len(rhs))
        cholesky = self.factor, False
        x[self.leading] = linalg.cho_solve(cholesky, rhs[self.leading], check_finite=False)
        x *= self.scales
        score = self.weights * (residual - self.columns @ x)
        above += point.above * score / self.slack_above
        below -= point.below * score / self.slack_below
        return _Iterate(x, above, below, score)

    def find_step_size(self, step: _Iterate) -> float:
        """Return the step size, at most 1, that keeps ``step`` strictly feasible."""
        point = self.point
        values = np.concatenate([point.above, point.below, self.slack_above, self.slack_below])
        changes = np.concatenate([step.above, step.below, -step.score, step.score * self.is_data])
        decreasing = changes < 0
        max_step = (values[decreasing] / -changes[decreasing]).min(initial=np.inf)
        return min(1.0, _STEP_FRACTION * max_step)

    def _compute_slacks(self, point: _Iterate) -> tuple[Array, Array]:
        floor = np.spacing(np.abs(point.score))  # rounding may put a score on its bound
        below = np.where(self.is_data, point.score - self.low, 1)
        return np.maximum(self.high - point.score, floor), np.maximum(below, floor)
