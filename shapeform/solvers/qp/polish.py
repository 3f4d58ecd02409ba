"""Polish an approximate QP solution by a primal-dual active set method.

An interior point method ends near the boundary, for example at ``x = 1e-9`` with a negative
gradient of -0.3, or a slack of 1e-9 with a dual of 0.3. Comparing each complementary pair gives the
active set, on which the KKT conditions are a linear system. If its solution is infeasible, the
active set is updated and the system solved again.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.errors import SolveError
from shapeform.linalg.factorizations import factor_independent_columns
from shapeform.solvers.master_problem import Subproblem
from shapeform.tolerances import DEPENDENCE_RTOL, RESIDUAL_ATOL

_MAX_ITER, _MAX_REFINEMENTS = 12, 8
_ATOL = 1e-15
_MAX_DENSE_SIZE = 150  # up to this size a dense solve is as fast as a sparse one, and more accurate
# Diagonal regularization against duplicate columns and constraints. A sparse factorization
# cannot pivot, so it needs a larger one.
_DENSE_SHIFT, _SPARSE_SHIFT = 1e-14, 1e-7

ActiveMasks = tuple[Array, Array]


def polish_solution(
    problem: Subproblem,
    x: Array,
    duals: Array,
    masks: ActiveMasks | None = None,
    max_iter: int = _MAX_ITER,
) -> tuple[Array, Array]:
    """Return the ``x`` and ``duals`` of least KKT residual within ``max_iter`` updates.

    ``masks`` may give the variables off their bounds and the active constraints.
    """
    masks = masks or _identify_active_set(
        problem, x, duals, problem.compute_negative_gradient(x, duals)
    )
    trials = [_evaluate_trial(problem, np.where(masks[0], x, 0), duals)]
    for _ in range(max_iter):
        x, duals, score = _solve_kkt(problem, x, duals, *masks)
        trials.append(_evaluate_trial(problem, x, duals, score))
        if trials[-1][0] < RESIDUAL_ATOL or not np.isfinite(score).all():
            break
        previous, masks = masks, _identify_active_set(problem, x, duals, score)
        if all(map(np.array_equal, masks, previous)):
            break
    return min(trials, key=lambda trial: trial[0])[1:]


def _identify_active_set(problem: Subproblem, x: Array, duals: Array, score: Array) -> ActiveMasks:
    qp = problem.qp
    slack = qp.limits - qp.matrix @ x
    return ~qp.nonnegative | (x + score > _ATOL), qp.is_equality | (duals - slack > _ATOL)


def _evaluate_trial(
    problem: Subproblem, x: Array, duals: Array, score: Array | None = None
) -> tuple[float, Array, Array]:
    """Clip sign violations, and return the KKT residual, ``x`` and ``duals``."""
    qp = problem.qp
    below_bound, negative = qp.nonnegative & (x < 0), ~qp.is_equality & (duals < 0)
    if score is None or below_bound.any() or negative.any():
        x, duals = np.where(below_bound, 0, x), np.where(negative, 0, duals)
        score = problem.compute_negative_gradient(x, duals)
    return qp.compute_kkt_residual(x, duals, score), x, duals


def _solve_kkt(
    problem: Subproblem, x: Array, duals: Array, free_mask: Array, active: Array
) -> tuple[Array, Array, Array]:
    qp, count = problem.qp, int(free_mask.sum())
    x, duals = np.where(free_mask, x, 0), np.where(active, duals, 0)
    score = problem.compute_negative_gradient(x, duals)
    if not count:
        return x, duals, score
    solve = factor_kkt_system(qp.gram[free_mask][:, free_mask], qp.matrix[active][:, free_mask])
    last_norm = np.inf
    for _ in range(_MAX_REFINEMENTS):
        residual = np.concatenate([score[free_mask], (qp.limits - qp.matrix @ x)[active]])
        norm = np.abs(residual).max()
        if not _ATOL < norm < last_norm / 2:
            break
        step, last_norm = solve(residual), norm
        x[free_mask] += step[:count]
        duals[active] += step[count:]
        score = problem.compute_negative_gradient(x, duals)
    return x, duals, score


def factor_kkt_system(gram: Matrix, matrix: Matrix) -> Callable[[Array], Array]:
    """Return a solver for the KKT system of ``gram`` ``(n, n)`` and active ``matrix`` ``(m, n)``.

    Iterative refinement removes the bias of the diagonal shift, which keeps undetermined components
    unchanged.
    """
    count, active_count = gram.shape[0], matrix.shape[0]
    signs = np.concatenate([np.ones(count), -np.ones(active_count)])
    if sparse.issparse(gram) and len(signs) > _MAX_DENSE_SIZE:
        import qdldl

        zeros = 0 * sparse.eye_array(active_count)
        upper = sparse.block_array([[sparse.triu(gram), matrix.T], [None, zeros]])
        shifted = sparse.csc_matrix(upper + sparse.diags_array(_SPARSE_SHIFT * signs))
        try:
            solve = qdldl.Solver(shifted, upper=True).solve
        except RuntimeError as error:  # rounding cancelled the shift, leaving a zero pivot
            raise SolveError("the fit's equations are too badly scaled to solve") from error
        return lambda rhs: np.apply_along_axis(solve, 0, rhs)
    return _factor_dense_kkt(to_dense(gram), to_dense(matrix))


def _factor_dense_kkt(gram: Array, matrix: Array) -> Callable[[Array], Array]:
    """Factor by LU. Duals of dependent constraints stay fixed, or rounding would perturb them."""
    norms = np.linalg.norm(matrix, axis=1, keepdims=True)
    unit = matrix / np.where(norms > 0, norms, 1)
    independent = np.sort(factor_independent_columns(unit @ unit.T, DEPENDENCE_RTOL)[1])
    count, matrix = len(gram), matrix[independent]
    kkt = np.diag(_DENSE_SHIFT * np.repeat([1.0, -1.0], [count, len(matrix)]))
    kkt[:count, :count] += gram
    kkt[count:, :count], kkt[:count, count:] = matrix, matrix.T
    lu, pivots, _ = lapack.dgetrf(kkt)
    used = np.append(np.arange(count), count + independent)

    def solve(rhs: Array) -> Array:
        steps = np.zeros(rhs.shape)
        steps[used] = linalg.lu_solve((lu, pivots), rhs[used], check_finite=False)
        return steps

    return solve
