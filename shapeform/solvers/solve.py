"""Presolve a program and dispatch on its loss. The result is a candidate until it is certified."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shapeform.arrays import Array
from shapeform.losses import Strategy
from shapeform.program.block import WorkingSet
from shapeform.program.program import Postsolve, Program, Solution
from shapeform.solvers.column_generation import solve_with_reduced_basis
from shapeform.solvers.master_problem import Iterate, MasterProblem
from shapeform.solvers.newton import solve_by_newton
from shapeform.solvers.presolve.pipeline import presolve_program
from shapeform.solvers.qp import dispatch
from shapeform.solvers.quantile.preprocessing import PinballSolver


@dataclass(frozen=True)
class CandidateSolution:
    """An ``iterate`` of the presolved program, and the ``postsolve`` map to the original one."""

    iterate: Iterate
    postsolve: Postsolve

    @property
    def sets(self) -> dict[str, WorkingSet]:
        return dict(zip(self.iterate.master.program.blocks, self.iterate.sets))

    def build_solution(self) -> Solution:
        return self.postsolve(self.iterate.build_solution())


def solve_program(
    program: Program,
    previous: CandidateSolution | None = None,
    initial_sets: Mapping[str, WorkingSet] | None = None,
    gain: float = 0.0,
    initial_eta: Array | None = None,
) -> CandidateSolution:
    """Presolve ``program`` and solve it by column generation.

    The warm start is ``previous``, for a program that differs only in its constraints, or else the
    ``initial_sets`` of some blocks. An approximate fit may stop once an IRLS iteration's relative
    improvement is below ``gain``. ``initial_eta`` ``(row_count,)`` is a starting linear predictor.
    """
    loss = program.loss
    if initial_eta is not None and not loss.is_quadratic:  # presolve transforms it like an offset
        initial_eta = presolve_program(replace(program, offset=initial_eta))[0].offset
    program, postsolve = presolve_program(program)
    initial_sets = previous.sets if previous else initial_sets or {}
    sets = [
        initial_sets.get(name) or block.get_initial_working_set()
        for name, block in program.blocks.items()
    ]
    if loss.strategy is Strategy.IRLS:
        start = _get_feasible_start(program, previous) or initial_eta
        return CandidateSolution(solve_by_newton(program, sets, start, gain).iterate, postsolve)
    if previous is None:
        solver = dispatch.solve_qp if loss.is_quadratic else PinballSolver(program, initial_eta)
        master = replace(MasterProblem.from_program(program, solver), is_approximate=gain > 0)
        return CandidateSolution(solve_with_reduced_basis(master, sets), postsolve)
    master = previous.iterate.master
    warm_solver = master.solve_subproblem
    if isinstance(warm_solver, PinballSolver):  # each problem's solver caches its own last fit
        warm_solver = PinballSolver(program, warm_solver.initial_eta, warm_solver)
    return CandidateSolution(
        solve_with_reduced_basis(master.rebind_program(program, warm_solver), sets, master),
        postsolve,
    )


def _get_feasible_start(program: Program, previous: CandidateSolution | None) -> Solution | None:
    """Return the solution of ``previous`` if it is feasible for ``program``."""
    if previous is None or program.shared:
        return None
    solution = previous.iterate.build_solution()
    pairs = ((block, solution.block_solutions[name]) for name, block in program.blocks.items())
    return (
        solution
        if all(b.build_constraints(p.working_set).is_feasible(p) for b, p in pairs)
        else None
    )
