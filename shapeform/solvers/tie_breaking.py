"""Among optimal fits, find the one of minimum cost (for lattice terms, the minimum ``V``).

If no observation lies between the knots 1 and 3, hinges of weight 1 at both give the same fitted
values as a hinge of weight 2 at the knot 2. The choice is a linear program: minimize the cost over
directions that preserve the fitted values. The zero step is always feasible.

The blocks generate its columns, priced with its duals plus a large multiple of the residual. The
multiple has no effect on a column that can tie, whose score is zero, and excludes the others.
"""

from dataclasses import replace

import numpy as np
from scipy import linalg
from scipy.optimize import linprog

from shapeform.arrays import Array, to_dense
from shapeform.linalg.factorizations import compute_pivoted_cholesky
from shapeform.program.block import BlockSolution, WorkingSet
from shapeform.solvers.column_generation import propose_working_sets
from shapeform.solvers.master_problem import Iterate, Subproblem, reindex_values
from shapeform.tolerances import DEPENDENCE_RTOL, RESIDUAL_ATOL

_BIG_M = 1e7  # multiplier of the residual in pricing
_MIN_SAVING = 1e-6  # minimum saving of a new column, relative to its cost
_MAX_ITER = 50
_MAX_WORK = 6e8  # about two seconds of dense simplex steps, which only hundreds of knots use up
_MIN_DUAL = 1e-12  # minimum dual of an active budget constraint
_ZERO_ATOL = 1e-9  # smaller entries of the reduced equations are rounding
_FEASIBILITY_TOL = 1e-10  # the tightest tolerance that HiGHS takes
_SIMPLEX_OPTIONS = {
    "presolve": False,
    "dual_feasibility_tolerance": _FEASIBILITY_TOL,
    "primal_feasibility_tolerance": _FEASIBILITY_TOL,
}


def break_ties(fit: Iterate) -> list[WorkingSet]:
    """Return the working sets of a minimum-cost fit tied with ``fit``, without zero columns."""
    return _get_support(_minimize_cost(fit) if _may_tie(fit) else fit)


def _may_tie(fit: Iterate) -> bool:
    """Return False if an active budget already fixes the cost of every nonzero variable."""
    qp = fit.subproblem.qp
    budgets = (fit.duals > _MIN_DUAL) & (qp.limits > 0)
    fixed = abs(qp.matrix[budgets]).sum(axis=0) > 0
    return bool(((fit.subproblem.cost > 0) & (fit.x > 0) & ~fixed).any())


def _get_support(fit: Iterate) -> list[WorkingSet]:
    needed = (fit.subproblem.cost == 0) | (fit.x > 0)
    masks = np.split(needed, fit.subproblem.offsets[1:])
    return [replace(ws, variables=ws.variables[mask]) for ws, mask in zip(fit.sets, masks)]


def _minimize_cost(start: Iterate) -> Iterate:
    master, origin = start.master, start.split_by_block()
    sets, best = _get_support(start), start
    work = 0
    for _ in range(_MAX_ITER):
        width = sum(len(ws.variables) for ws in sets)
        work += min(width, master.space.size) ** 2 * width
        if work > _MAX_WORK:
            break
        problem = master.build_subproblem(sets)
        improved = _solve_cost_lp(problem, problem.transfer_variables(origin))
        if improved is None:
            break
        best = improved
        solutions = _attach_pricing(improved, start, origin)
        proposed, new_columns, violated = propose_working_sets(master.blocks, solutions)
        if not (new_columns or violated):
            break
        sets = [old | new for old, new in zip(sets, proposed)]
    return best


def _attach_pricing(
    improved: Iterate, start: Iterate, origin: list[BlockSolution]
) -> list[BlockSolution]:
    multiple = _BIG_M * start.master.space.compute_squared_norm(improved.residual) ** 0.5
    current, initial = improved.build_pricing(), origin[0].pricing
    score = current.score + multiple * initial.score
    atol = multiple * initial.residual_atol * max(1, 4 * start.kkt_residual / RESIDUAL_ATOL)
    pricing = replace(
        current, score=score, residual_atol=atol, cost_multiplier=1 + _MIN_SAVING, relative_loss=1.0
    )
    solutions = []
    for new, old in zip(improved.split_by_block(pricing), origin):
        old_duals = reindex_values(
            old.working_set.constraint_ids, old.duals, new.working_set.constraint_ids
        )
        solutions.append(replace(new, duals=new.duals + multiple * old_duals))
    return solutions


def _solve_cost_lp(problem: Subproblem, x: Array) -> Iterate | None:
    """Minimize the cost at the fitted values of ``x``; the residual and duals are for pricing."""
    master, qp = problem.master, problem.qp
    # Penalized variables are unique, so they stay fixed.
    indices = np.flatnonzero(master.columns.is_dense & (problem.ridge == 0))
    gram, matrix = qp.gram[indices][:, indices], qp.matrix[:, indices]
    factor, leading = compute_pivoted_cholesky(to_dense(gram), DEPENDENCE_RTOL)
    triangle = factor[:, leading]
    cost = (problem.cost * problem.column_scale)[indices]
    scale = float(cost @ x[indices]) or 1.0
    x, duals, marginals = x.copy(), np.zeros(len(qp.limits)), cost[leading]
    if len(leading) < len(indices):
        # In reduced form each equation holds one leading variable, which keeps them well scaled.
        reduced = linalg.solve_triangular(triangle, factor)
        reduced[np.abs(reduced) < _ZERO_ATOL] = 0
        slack = np.maximum(qp.limits - qp.matrix @ x, 0)
        lower = np.where(qp.nonnegative[indices], -x[indices], -np.inf)
        result = linprog(
            cost / scale,
            *((matrix, slack) if len(slack) else (None, None)),
            reduced,
            np.zeros(len(reduced)),
            np.column_stack([lower, np.full(len(lower), np.inf)]),
            method="highs-ds",
            options=_SIMPLEX_OPTIONS,
        )
        if not result.success:
            return None
        x[indices] += result.x
        marginals, duals = result.eqlin.marginals * scale, -result.ineqlin.marginals * scale
    weights = np.zeros(len(x))
    weights[indices[leading]] = linalg.cho_solve((triangle, False), marginals)
    scores = master.columns.matvec(weights) / master.scale**2
    return Iterate(problem, x, duals / master.scale**2, scores, 0.0, 0.0)
