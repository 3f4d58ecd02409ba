"""Solve a dense QP by nonnegative least squares (NNLS; Lawson and Hanson 1974, chapter 23).

Each solver returns the variables ``(variable_count,)`` and the duals ``(constraint_count,)``, and
raises SciPy's ``RuntimeError`` at the iteration limit. The caller checks optimality.
"""

import numpy as np
from scipy import linalg
from scipy.linalg import lapack
from scipy.optimize import nnls

from shapeform.arrays import TINY, Array
from shapeform.linalg.factorizations import (
    compute_pivoted_cholesky,
    factor_independent_columns,
    solve_upper,
)
from shapeform.solvers.master_problem import Subproblem
from shapeform.solvers.qp.polish import polish_solution
from shapeform.solvers.qp.quadratic_program import QuadraticProgram
from shapeform.tolerances import RESIDUAL_ATOL

_BIG_M = 1e4  # the weight that makes a constraint nearly an equality
_ITER_FACTOR = 30  # nnls iterations per variable
_MAX_COLD_START_SIZE = 120  # variables, beyond which nnls from scratch is slower than elimination
_POLISHED_TOL = 1e-11  # a solution with a smaller KKT residual needs no polishing


def solve_dual_nnls(problem: Subproblem) -> tuple[Array, Array]:
    """Solve a positive definite ``problem`` as a least distance problem, whose dual is an NNLS."""
    qp = problem.qp
    lhs, limits = qp.build_inequalities()
    factor = linalg.cholesky(qp.gram, check_finite=False)
    stacked = np.vstack([lhs, qp.linear_term]).T
    whitened = solve_upper(factor, stacked, transpose=True)
    normals, target = whitened[:, :-1], whitened[:, -1]
    norms = np.linalg.norm(normals, axis=0).clip(TINY)
    matrix = np.vstack([normals, target @ normals - limits]) / norms
    last_unit = np.eye(1, len(matrix), len(target))[0]
    weights = nnls(matrix, last_unit, maxiter=_ITER_FACTOR * len(lhs))[0] if len(lhs) else limits
    multipliers = weights / norms / max(1 - matrix[-1] @ weights, RESIDUAL_ATOL)
    x = solve_upper(factor, target - normals @ multipliers)
    duals, free_mask = qp.recover_duals(multipliers), np.ones(len(x), dtype=bool)
    free_mask[qp.nonnegative] = multipliers[len(multipliers) - qp.nonnegative.sum() :] == 0
    gradient = problem.compute_negative_gradient(x, duals)
    if qp.compute_kkt_residual(x, duals, gradient) < _POLISHED_TOL:
        return x, duals
    return polish_solution(problem, x, duals, (free_mask, qp.is_equality | (duals > 0)))


def solve_primal_nnls(problem: Subproblem) -> tuple[Array, Array]:
    """Solve ``problem``, which has few constraints and no equality, as an NNLS in its variables."""
    qp = problem.qp
    if len(qp.nonnegative) > _MAX_COLD_START_SIZE:
        x, duals, active = _run_warm_nnls(qp, ~problem.master.columns.is_new)
    else:
        parts = qp.gram, qp.linear_term, qp.nonnegative
        x, duals, active = _run_nnls(*parts, qp.matrix, qp.limits)
    if not len(duals):
        return x, duals
    return polish_solution(problem, x, duals, (~qp.nonnegative | (x > 0), active))


def _run_nnls(
    gram: Array, rhs: Array, nonnegative: Array, lhs: Array, limits: Array
) -> tuple[Array, Array, Array]:
    """Return the variables, the duals and the mask of active constraints.

    An unconstrained variable is the difference of two nonnegative ones. A constraint becomes a
    heavily weighted equation with a nonnegative slack, which identifies the active set for
    polishing.
    """
    count, slack_count = len(nonnegative), len(limits)
    factor, leading = compute_pivoted_cholesky(gram)
    if not len(leading):
        return np.zeros(count), np.zeros(slack_count), np.zeros(slack_count, dtype=bool)
    target = lapack.dtrtrs(factor[:, leading], rhs[leading], trans=1)[0]
    unsigned = np.flatnonzero(~nonnegative)
    matrix = np.vstack([_BIG_M * lhs, factor])
    matrix = np.hstack([matrix, -matrix[:, unsigned], np.eye(len(matrix), slack_count)])
    target = np.concatenate([_BIG_M * limits, target])
    solution = nnls(matrix, target, maxiter=_ITER_FACTOR * matrix.shape[1])[0]
    x, active = solution[:count].copy(), solution[count + len(unsigned) :] == 0
    x[unsigned] -= solution[count : count + len(unsigned)]
    return x, active * _BIG_M * (matrix[:slack_count] @ solution - target[:slack_count]), active


def _run_warm_nnls(qp: QuadraticProgram, inactive: Array) -> tuple[Array, Array, Array]:
    """Emulate a warm start, which nnls lacks, by eliminating the variables in ``inactive``.

    They are treated as unconstrained, and any that become negative are restored. The ``directions``
    in which they change the constraints stay in the problem.
    """
    gram, rhs = qp.gram, qp.linear_term
    nonnegative, lhs = qp.nonnegative, qp.matrix
    while True:
        inner = np.flatnonzero(inactive)
        upper, leading = factor_independent_columns(gram[np.ix_(inner, inner)])
        inner = inner[leading]
        rest = np.setdiff1d(np.arange(len(nonnegative)), inner)
        coupling = np.column_stack([gram[np.ix_(inner, rest)], rhs[inner], lhs[:, inner].T])
        whitened = linalg.solve_triangular(upper, coupling, trans="T", check_finite=False)
        cross, normals = whitened[:, : len(rest)], whitened[:, len(rest) + 1 :]
        target = whitened[:, len(rest)]
        directions, r_factor = np.linalg.qr(normals)
        count = directions.shape[1]
        solution, duals, active = _run_nnls(
            linalg.block_diag(gram[np.ix_(rest, rest)] - cross.T @ cross, np.eye(count)),
            np.pad(rhs[rest] - target @ cross, (0, count)),
            np.pad(nonnegative[rest], (0, count)),
            np.hstack([lhs[:, rest] - normals.T @ cross, r_factor.T]),
            qp.limits - target @ normals,
        )
        x = np.zeros(len(nonnegative))
        x[rest], steps = np.split(solution, [len(rest)])
        x[inner] = linalg.solve_triangular(upper, target - cross @ x[rest] + directions @ steps)
        negative = nonnegative & (x < 0)
        if not negative.any():
            return x, duals, active
        inactive = inactive & ~negative
