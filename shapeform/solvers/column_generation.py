"""Solve a program with very many variables or constraints by column and constraint generation.

Each iteration solves the restricted master problem, then asks the blocks to price new columns and
to separate violated constraints.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shapeform import progress
from shapeform.arrays import Array
from shapeform.errors import SolveError
from shapeform.program.block import Block, BlockSolution, WorkingSet
from shapeform.program.program import UNPENALIZED
from shapeform.solvers.column_cache import ColumnCache
from shapeform.solvers.master_problem import Iterate, MasterProblem
from shapeform.solvers.presolve import reduced_basis
from shapeform.solvers.qp import dispatch
from shapeform.tolerances import RESIDUAL_ATOL, SAFE_KKT_TOLERANCE

_MAX_ITER = 2_000
_MAX_REFINEMENTS = 50  # of the reduced basis
_MAX_ATOL = 1e-9
# Relative loss changes that count as a stall, after a polished and an unpolished step.
_STALL_RTOL, _LOOSE_STALL_RTOL = 1e-15, 1e-9
# Fractions of the total sum of squares below which a fit is noiseless, and exact.
_NOISELESS_LOSS, _EXACT_FIT_LOSS = 1e-12, 1e-22
_EARLY_STOP_SIZE = 300  # variable count above which a noiseless fit may stop early
_UNPOLISHED_TOL = 1e-9  # a violation within the error of an unpolished step
# Empirical: a piecewise linear loss converges slowly. An iteration with a smaller relative gain
# drops no column, and ends an approximate fit that has more than this many variables. There the
# gain is relative to the larger of the loss and its total decrease, since the loss may tend to zero.
_APPROXIMATE_SIZE, _SLOW_RTOL = 20, 1e-3


def solve_with_reduced_basis(
    master: MasterProblem, sets: Sequence[WorkingSet], prior: MasterProblem | None = None
) -> Iterate:
    """Solve ``master`` from the working ``sets``, on a reduced basis if all blocks have one.

    If the basis omits knots, the full residual identifies them and the basis is refined around
    them. A large reduced basis is reduced again recursively. The bases of a ``prior`` master
    problem on the same space are reused.
    """
    cached = [prior.space] if prior and isinstance(prior.space, reduced_basis.ReducedSpace) else []
    while cached and isinstance(cached[-1].parent, reduced_basis.ReducedSpace):
        cached.append(cached[-1].parent)
    last_loss = np.inf
    # The reduced basis omits its unpenalized part, so that must have been projected out.
    projected = UNPENALIZED not in master.program.blocks
    usable = (
        projected
        and not master.is_piecewise_linear
        and reduced_basis.applies(master.space, master.blocks)
    )
    for _ in range(_MAX_REFINEMENTS if usable else 0):
        reduced = reduced_basis.apply(master.space, master.blocks, sets, cached)
        if reduced is None:
            break
        space, blocks, is_complete = reduced
        columns = prior.columns if prior and prior.space is space else ColumnCache(space)
        fit = solve_with_reduced_basis(
            replace(master, blocks=blocks, space=space, columns=columns), sets, prior
        )
        if is_complete or not _STALL_RTOL < fit.loss < last_loss * (1 - RESIDUAL_ATOL):
            return fit
        last_loss, parts = fit.loss, fit.split_by_block(fit.build_full_pricing(master.space))
        sets = [block.update_working_set(part) for block, part in zip(master.blocks, parts)]
        if not any(_adds_ids(new.variables, old.variables) for new, old in zip(sets, fit.sets)):
            return fit
    return run_column_generation(master, sets)


def reduce_master_problem(master: MasterProblem, sets: Sequence[WorkingSet]) -> MasterProblem:
    """Return ``master`` on a reduced basis for the working ``sets``, if its blocks have one."""
    usable = reduced_basis.applies(master.space, master.blocks)
    reduced = reduced_basis.apply(master.space, master.blocks, sets, []) if usable else None
    if reduced is None:
        return master
    space, blocks, _ = reduced
    return replace(master, blocks=blocks, space=space, columns=ColumnCache(space))


def run_column_generation(
    master: MasterProblem, sets: Sequence[WorkingSet], through_cvxpy: bool = False
) -> Iterate:
    """Iterate on ``master`` from ``sets`` until no improving column or violated constraint remains.

    Scores below ``atol`` are ignored. If new columns stop lowering the loss, ``atol`` is increased,
    which also reveals small columns that the rounding error of large ones masked.
    """
    atol, last_loss = RESIDUAL_ATOL, -1.0
    fit = master.solve_subproblem(master.build_subproblem(sets), through_cvxpy)
    initial_loss = fit.loss
    # Under a piecewise linear loss, inactive columns of the last fit help to certify this one.
    best_loss = fit.loss if master.is_piecewise_linear and not master.is_approximate else np.inf
    for _ in range(_MAX_ITER):
        progress.report_step("solving")
        stall_rtol = (
            _LOOSE_STALL_RTOL if master.is_piecewise_linear or fit.needs_polish else _STALL_RTOL
        )
        change = abs(last_loss - fit.loss)
        stalled = change <= stall_rtol * last_loss
        is_slow = last_loss >= 0 and change <= _SLOW_RTOL * max(last_loss, initial_loss - last_loss)
        last_loss = fit.loss
        increased = fit.loss > best_loss and not fit.needs_polish  # possible only through rounding
        if (stalled or increased) and not _is_degenerate(fit):
            atol *= 10
        if master.is_piecewise_linear and (through_cvxpy or not master.is_approximate):
            # The unpolished error would mask columns that the KKT check detects.
            pricing = fit.build_full_pricing()
        else:
            pricing = fit.build_pricing(min(max(atol, 4 * fit.kkt_residual), _MAX_ATOL))
        if master.is_piecewise_linear and stalled:  # each column excludes few degenerate duals
            pricing = replace(pricing, min_candidates=len(fit.x))
        if through_cvxpy:  # a certificate needs every improving column
            pricing = replace(pricing, allows_truncation=False)
        parts = fit.split_by_block(pricing)
        sets, new_columns, violated = propose_working_sets(master.blocks, parts)
        gain_rtol = _SLOW_RTOL if master.is_piecewise_linear else _LOOSE_STALL_RTOL
        if _is_degenerate(fit) and fit.loss >= best_loss * (1 - gain_rtol):
            sets = [old | new for old, new in zip(fit.sets, sets)]
        best_loss = np.inf if violated else min(best_loss, fit.loss)
        done = not new_columns or atol > _MAX_ATOL or _can_stop_early(fit, parts)
        if master.is_piecewise_linear and master.is_approximate and len(fit.x) > _APPROXIMATE_SIZE:
            done = done or is_slow
        if master.is_piecewise_linear and violated:  # ignore violations within the unpolished error
            violated = any(
                b.compute_violation(p) > _UNPOLISHED_TOL for b, p in zip(master.blocks, parts)
            )
        if violated or not done:
            fit = master.solve_subproblem(master.build_subproblem(sets), through_cvxpy)
        elif fit.needs_polish:
            fit = dispatch.polish_iterate(fit.subproblem, fit.x, fit.duals)
        else:
            return fit
    raise SolveError(f"column generation did not converge in max_iter={_MAX_ITER} iterations")


def propose_working_sets(
    blocks: Sequence[Block], parts: Sequence[BlockSolution]
) -> tuple[list[WorkingSet], bool, bool]:
    """Return the next working sets of ``blocks`` at their solutions ``parts``, and two flags:
    whether they add variables, and whether they add constraints.
    """
    for exhaustive in (False, True):
        requests = [replace(p, pricing=replace(p.pricing, is_exhaustive=exhaustive)) for p in parts]
        sets = [block.update_working_set(part) for block, part in zip(blocks, requests)]
        pairs = [(new, part.working_set) for new, part in zip(sets, parts)]
        new_columns = any(_adds_ids(new.variables, old.variables) for new, old in pairs)
        violated = any(_adds_ids(new.constraint_ids, old.constraint_ids) for new, old in pairs)
        if new_columns or violated or not any(new.is_partial for new in sets):
            break
    return sets, new_columns, violated


def _is_degenerate(fit: Iterate) -> bool:
    """Return whether the duals may be nonunique: under a piecewise linear loss, or with active
    homogeneous constraints. Descent may then need several columns at once, so none may be dropped.
    """
    return fit.master.is_piecewise_linear or bool(fit.duals[fit.subproblem.qp.limits == 0].any())


def _can_stop_early(fit: Iterate, parts: Sequence[BlockSolution]) -> bool:
    """Return whether a noiseless fit, where every knot helps slightly, passes the KKT check."""
    if fit.loss < _EXACT_FIT_LOSS:
        return True
    if fit.loss >= _NOISELESS_LOSS or len(fit.x) <= _EARLY_STOP_SIZE:
        return False
    return all(
        b.compute_violation(p) < SAFE_KKT_TOLERANCE for b, p in zip(fit.master.blocks, parts)
    )


def _adds_ids(new: Array, old: Array) -> bool:
    return new is not old and not set(old.tolist()).issuperset(new.tolist())
