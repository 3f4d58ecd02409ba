"""Quantile regression on a subset of rows plus two pooled rows, by Frisch-Newton or CVXPY."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.solvers.master_problem import Subproblem
from shapeform.solvers.qp import cvxpy_backend
from shapeform.solvers.qp.quadratic_program import QuadraticProgram
from shapeform.solvers.quantile import frisch_newton


@dataclass(frozen=True)
class PooledProblem:
    """``problem`` on pooled ``columns`` and ``target``. ``slopes`` ``(2, row_count)`` has the
    loss's slopes for negative and positive residuals.

    Each solver returns the variables, and the duals of the blocks' constraints and then of the
    rows.
    """

    problem: Subproblem
    columns: Matrix
    target: Array
    slopes: Array

    def solve_frisch_newton(self) -> tuple[Array, Array]:
        problem, columns, target, slopes = self.problem, self.columns, self.target, self.slopes
        qp = problem.qp
        matrix, limits = qp.build_inequalities()
        norms = _compute_row_scales(matrix)
        matrix, limits = matrix / norms[:, None], limits / norms
        padding = (0, columns.shape[1] - len(problem.ridge))
        x, scores = frisch_newton.minimize_pinball(
            np.pad(problem.ridge, padding),
            np.vstack([np.pad(matrix, ((0, 0), padding)), columns]),
            np.append(limits, target),
            np.append(np.full(len(limits), -np.inf), slopes[0]),
            np.append(np.zeros(len(limits)), slopes[1]),
        )
        multipliers, scores = np.split(scores, [len(limits)])
        return x, -np.append(qp.recover_duals(multipliers / norms), scores)

    def solve_cvxpy(self, low_fill: bool) -> tuple[Array, Array]:
        # The columns are scaled already, and Clarabel stalls if it scales them again.
        norms = _compute_row_scales(self.problem.qp.matrix)
        qp = self._build_qp(norms)
        ((x, duals),) = cvxpy_backend.solve_qps([qp], rescale=False, low_fill=low_fill)
        duals[: len(norms)] /= norms
        return x[: self.columns.shape[1]], duals

    def _build_qp(self, norms: Array) -> QuadraticProgram:
        """Return the QP in the coefficients, then the residuals' positive and negative parts."""
        problem, columns, target, slopes = self.problem, self.columns, self.target, self.slopes
        qp, (count, width) = problem.qp, columns.shape
        extra = width - len(qp.nonnegative) + 2 * count
        eye, unused = sparse.eye_array(count), sparse.csr_array((len(qp.limits), extra))
        scaled = sparse.diags_array(1 / norms) @ sparse.csr_array(qp.matrix)
        constraints = sparse.hstack([scaled, unused])
        residual_rows = sparse.hstack([sparse.csr_array(columns), eye, -eye])
        return QuadraticProgram(
            sparse.csr_array(sparse.diags_array(np.append(problem.ridge, np.zeros(extra)))),
            -np.concatenate([np.zeros(width), slopes[1], -slopes[0]]),
            0.0,
            np.append(qp.nonnegative, np.arange(extra) >= extra - 2 * count),
            sparse.vstack([constraints, residual_rows], format="csr"),
            np.append(qp.limits / norms, target),
            np.append(qp.is_equality, np.ones(count, dtype=bool)),
        )


def pool_rows(values: Matrix, kept: Array, pooling: Array) -> Matrix:
    """Return the ``kept`` rows of ``values``, then ``pooling`` ``(2, row_count)`` times
    ``values``.
    """
    if sparse.issparse(values):
        return sparse.vstack([sparse.csr_array(values)[kept], sparse.csr_array(pooling) @ values])
    return np.concatenate([values[kept], pooling @ values])


def _compute_row_scales(matrix: Matrix) -> Array:
    """Return the row norms, at least 1. Norms that differ by a factor of 1e6 stall both solvers."""
    return np.sqrt((matrix * matrix).sum(axis=1)).clip(min=1)
