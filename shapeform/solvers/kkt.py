"""Certify a fit: solve it with CVXPY, polish it, and check the Karush-Kuhn-Tucker conditions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapeform.errors import SolveError
from shapeform.program.block import WorkingSet
from shapeform.solvers.column_generation import run_column_generation
from shapeform.solvers.master_problem import Iterate, MasterProblem, Subproblem
from shapeform.solvers.presolve.reduced_basis import ReducedSpace
from shapeform.solvers.presolve.unconstrained_directions import reduce_qp
from shapeform.solvers.qp import cvxpy_backend, dispatch
from shapeform.solvers.qp.quadratic_program import QuadraticProgram
from shapeform.solvers.solve import CandidateSolution
from shapeform.solvers.tie_breaking import break_ties
from shapeform.tolerances import KKT_TOLERANCE, OBJECTIVE_RTOL, RESIDUAL_ATOL

_MAX_DENSE_CONSTRAINTS = 1_000  # dense constraint count above which CVXPY dominates the run time
_GIVEN_DESCRIPTIONS = {
    "planes": "this assignment of rows to planes",
    "breakpoints": "these breakpoints",
    "turn": "these turning points",
    "common terms": "these common terms",
}


@dataclass(frozen=True)
class Certificate:
    """The optimality conditions, recomputed from the final residual.

    Attributes
    ----------
    optimal : bool
        Whether the violation is within the tolerance. A fit that exceeds it raises ``SolveError``.
    violation : float
        A bound on the KKT residual, relative to the centered response's norm; below 1e-7.
    lattice_size : int
        The number of candidate columns that were checked.
    given : tuple of {"planes", "breakpoints", "turn", "common terms"}
        What a search chose without proof that it is best, or the terms that were held fixed while
        the levels of a pooled term were given its shape. The fit is optimal given that.
    status : str
        What is claimed, in words.
    """

    violation: float
    lattice_size: int
    given: tuple[str, ...] = ()

    @property
    def status(self) -> str:
        return " for ".join(["optimal", *(_GIVEN_DESCRIPTIONS[name] for name in self.given)])

    @property
    def optimal(self) -> bool:
        return self.violation < KKT_TOLERANCE


def certify_solutions(
    candidates: Sequence[CandidateSolution],
) -> tuple[list[CandidateSolution], float]:
    """Solve ``candidates`` as one CVXPY problem; return them and the maximum KKT residual."""
    certified, violations = [], []
    solved = _solve_jointly([candidate.iterate for candidate in candidates])
    for candidate, iterate in zip(candidates, solved):
        violation = _compute_kkt_residual(iterate)
        # If the optimum is not unique, CVXPY's may violate a constraint not yet generated.
        for master in _iter_masters(iterate.master) if not violation < KKT_TOLERANCE else ():
            iterate = run_column_generation(master, iterate.sets, through_cvxpy=True)
            if (violation := _compute_kkt_residual(iterate)) < KKT_TOLERANCE:
                break
        if not violation < KKT_TOLERANCE:
            raise SolveError(
                f"the fit misses its optimality conditions by {violation:.1e} (the limit is "
                f"{KKT_TOLERANCE:g}); extreme or nearly equal covariate values can cause this, so "
                "transform or round them, or use fewer knots"
            )
        certified.append(replace(candidate, iterate=iterate))
        violations.append(violation)
    return certified, max(violations)


def _iter_masters(master: MasterProblem) -> Iterator[MasterProblem]:
    """Yield ``master``, and then the same problem on the rows if it is on a reduced basis.

    The Gram matrix of a reduced basis squares the condition number of extreme covariate values.
    """
    yield master
    if isinstance(master.space, ReducedSpace):
        yield master.rebind_program(master.program, master.solve_subproblem)


def _compute_kkt_residual(iterate: Iterate) -> float:
    """Return the maximum KKT residual, inside and outside the working sets."""
    pairs = zip(
        iterate.master.program.blocks.values(), iterate.split_by_block(iterate.build_full_pricing())
    )
    return float(
        np.max([iterate.kkt_residual, *(block.compute_violation(part) for block, part in pairs)])
    )


def _solve_jointly(iterates: Sequence[Iterate]) -> list[Iterate]:
    """Return CVXPY's solutions on the minimum-cost working sets, reusing existing ones."""
    solved, pending = list(iterates), {}
    for index, fit in enumerate(iterates):
        if not (index and _is_same_fit(fit, iterates[index - 1])):
            sets = break_ties(fit)
        if not (fit.through_cvxpy or fit.master.is_piecewise_linear):
            pending[index] = fit.master.build_subproblem(sets)
        elif not (fit.through_cvxpy and _has_same_variables(sets, fit.sets)):
            solved[index] = fit.master.solve_subproblem(fit.master.build_subproblem(sets), True)
    reductions = []
    for index, problem in pending.items():
        qp = cvxpy_backend.add_diagonal_regularization(_prune_qp(problem, iterates[index]))
        reductions.append(reduce_qp(qp) if problem.ridge.all() else (qp, np.asarray))
    penalized = any(problem.ridge.any() for problem in pending.values())
    results = cvxpy_backend.solve_qps([qp for qp, _ in reductions], rescale=not penalized)
    for (index, problem), (_, expand), (solution, _) in zip(pending.items(), reductions, results):
        x = expand(solution)
        if len(iterates) > 1:  # the problems may share a column cache
            problem = problem.master.build_subproblem(problem.sets)
        # Dependent constraints have many duals; only column generation's price the omitted columns.
        solved[index] = dispatch.polish_iterate(problem, x, problem.transfer_duals(iterates[index]))
    return solved


def _prune_qp(problem: Subproblem, source: Iterate) -> QuadraticProgram:
    """Return the QP, without inactive constraints if it has a unique optimum and either
    `reduce_qp` then applies or they are very many.

    That optimum does not depend on them, and all constraints are checked afterwards.
    """
    qp = problem.qp
    unique = qp.is_dense and problem.ridge.any() and not qp.has_auxiliaries
    is_reducible = problem.ridge.all() and not qp.nonnegative.any()
    if not unique or len(qp.limits) <= (1 if is_reducible else _MAX_DENSE_CONSTRAINTS):
        return qp
    kept = qp.is_equality | (problem.transfer_duals(source) > 0)
    kept[0] |= not kept.any()  # without a constraint, presolve would leave CVXPY no variable
    matrix, limits, is_equality = qp.matrix[kept], qp.limits[kept], qp.is_equality[kept]
    return replace(qp, matrix=matrix, limits=limits, is_equality=is_equality)


def _is_same_fit(first: Iterate, second: Iterate) -> bool:
    """Return whether two iterates are one fit, as with slack bounds, so ties are broken once."""
    same_ids = all(
        np.array_equal(a.constraint_ids, b.constraint_ids) for a, b in zip(first.sets, second.sets)
    )
    close = abs(first.loss - second.loss) <= OBJECTIVE_RTOL * first.loss + RESIDUAL_ATOL**2
    return same_ids and close and _has_same_variables(first.sets, second.sets)


def _has_same_variables(first: Sequence[WorkingSet], second: Sequence[WorkingSet]) -> bool:
    return all(np.array_equal(a.variables, b.variables) for a, b in zip(first, second))
