"""Choose the method that solves a least squares subproblem, which is a quadratic program (QP).

The methods that apply run in this order, and the first solution that passes the KKT check is
returned. The first three only save time: they need a dense QP, and never give the final fit.

=================  ==========================================================================
method             applies to
=================  ==========================================================================
warm active set    a penalized QP with auxiliary variables, given the solution of a similar QP
dual NNLS          a penalized, positive definite QP, unless it has only sign constraints
primal NNLS        any other QP with few constraints and no equality
CVXPY (Clarabel)   every QP
=================  ==========================================================================
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy.linalg import lapack

from shapeform.arrays import Array
from shapeform.errors import SolveError
from shapeform.program.program import Solution
from shapeform.solvers.master_problem import Iterate, Subproblem
from shapeform.solvers.qp import cvxpy_backend, nnls
from shapeform.solvers.qp.polish import polish_solution

_MAX_NNLS_ROWS = 200  # the most constraints that nnls takes as weighted equations
_MAX_POLISH_ROWS = 600  # with more constraints, an accurate penalized solution is not polished
_KKT_TOL = 1e-9  # KKT residual up to which the active set is accepted
_MIN_DUAL = 1e-9  # minimum dual of an active constraint
_MAX_WARM_ITER = 3  # active-set updates from a warm start; more rarely help
_PROXIMAL_WEIGHT = 1e-6  # makes the Gram matrix positive definite
# Polishing may change the objective by this fraction of the explained sum of squares, plus atol.
_POLISH_RTOL, _POLISH_ATOL = 0.1, 1e-6


def solve_qp(
    problem: Subproblem, through_cvxpy: bool, warm_start: Solution | None = None
) -> Iterate:
    """Solve ``problem`` by the table above, or by CVXPY alone if ``through_cvxpy``.

    ``warm_start`` solves a problem with similar weights, such as the previous IRLS iteration.
    """
    qp = problem.qp
    if qp.is_dense and not through_cvxpy:
        proposals = chain(_propose_by_active_set(problem, warm_start), _propose_by_nnls(problem))
        for x, duals in proposals:
            result = problem.build_iterate(x, duals)
            # Without linear constraints NNLS is exact, and its KKT residual is rounding error.
            if not len(duals) or result.kkt_residual < _KKT_TOL:
                return result
    ((x, duals),) = cvxpy_backend.solve_qps(
        [cvxpy_backend.add_diagonal_regularization(qp)], rescale=not problem.ridge.any()
    )
    if qp.is_dense or through_cvxpy:
        return polish_iterate(problem, x, duals)
    # Polishing a sparse problem is expensive, so it is deferred until the working sets converge.
    at_bound = qp.nonnegative & (x + problem.compute_negative_gradient(x, duals) <= 0)
    return replace(problem.build_iterate(np.where(at_bound, 0, x), duals), needs_polish=True)


def polish_iterate(problem: Subproblem, x: Array, duals: Array) -> Iterate:
    """Polish CVXPY's ``x`` ``(variable_count,)`` and ``duals`` on their active set."""
    if not (problem.qp.linear_term.any() or problem.qp.limits.any()):
        # Zero solves a homogeneous QP exactly; refinement from ``x`` would only approach it.
        x, duals = np.zeros_like(x), np.zeros_like(duals)
    initial = problem.build_iterate(x, duals)
    if problem.ridge.any() and len(duals) > _MAX_POLISH_ROWS and initial.kkt_residual < _KKT_TOL:
        return replace(initial, through_cvxpy=True)  # polishing would cost as much as solving
    result = problem.build_iterate(*polish_solution(problem, x, duals))
    qp = problem.qp
    if result.kkt_residual > _KKT_TOL and qp.is_dense:
        # With near-duplicate columns or constraints, only nnls identifies the active set.
        for vertex, multipliers in _propose_by_nnls(_add_proximal_term(problem, x)):
            active_set = ~qp.nonnegative | (vertex > 0), qp.is_equality | (multipliers > 0)
            others = (vertex, multipliers), polish_solution(problem, x, duals, active_set)
            iterates = [problem.build_iterate(*pair) for pair in others]
            result = min(result, *iterates, key=lambda iterate: iterate.kkt_residual)
    change = abs(initial.loss - result.loss)
    explained = abs(qp.constant - result.loss)
    if change > _POLISH_RTOL * explained + _POLISH_ATOL:
        raise SolveError(f"the solver's answer misses the optimum by {change:.1e} of the variance")
    return replace(result, through_cvxpy=True)


def _add_proximal_term(problem: Subproblem, x: Array) -> Subproblem:
    """Return ``problem`` with a small proximal term at ``x`` on the auxiliary variables."""
    qp = problem.qp
    ridge = _PROXIMAL_WEIGHT * (qp.gram.diagonal() == 0)
    gram, rhs = qp.gram + np.diag(ridge), qp.linear_term + ridge * x
    return replace(problem, qp=replace(qp, gram=gram, linear_term=rhs))


def _propose_by_active_set(
    problem: Subproblem, warm_start: Solution | None
) -> Iterator[tuple[Array, Array]]:
    """Yield the variables and duals from the active set of ``warm_start``, if that applies."""
    qp = problem.qp
    if warm_start and problem.ridge.any() and qp.has_auxiliaries and len(qp.limits):
        x, duals = problem.transfer_solution(warm_start)
        # With more active constraints than variables, the active set is costly and uninformative.
        if np.count_nonzero(duals > _MIN_DUAL) < len(x):
            yield polish_solution(problem, x, duals, max_iter=_MAX_WARM_ITER)


def _propose_by_nnls(problem: Subproblem) -> Iterator[tuple[Array, Array]]:
    """Yield the variables and duals from the NNLS method that applies, if one does."""
    qp = problem.qp
    is_penalized = problem.ridge.any() and not qp.has_auxiliaries
    with suppress(RuntimeError):  # at the iteration limit of NNLS, the next method runs
        if (
            is_penalized
            and (len(qp.limits) or not qp.nonnegative.any())
            and not lapack.dpotrf(qp.gram)[1]
        ):
            yield nnls.solve_dual_nnls(problem)
        elif len(qp.limits) <= _MAX_NNLS_ROWS and not qp.is_equality.any():
            yield nnls.solve_primal_nnls(problem)
