"""Apply the presolve reductions in order. They affect only the speed of a fit.

Each is a module with the predicate ``applies``, and ``apply``, which returns the new program and
its postsolve map. The reduced basis depends on the working sets, so column generation applies it.
"""

from collections.abc import Collection
from types import ModuleType

from shapeform.program.program import EFFECTS, UNPENALIZED, Postsolve, Program, Solution
from shapeform.program.row_mapping import RepeatedRowsBlock
from shapeform.solvers.presolve import (
    duplicate_rows,
    fixed_effects,
    random_effects,
    unpenalized_columns,
)

REDUCTIONS = (duplicate_rows, fixed_effects, random_effects, unpenalized_columns)


def presolve_program(program: Program) -> tuple[Program, Postsolve]:
    """Return the smallest equivalent of ``program``, and the map back from its solutions."""
    return _reduce(program, ())


def presolve_least_squares(program: Program) -> tuple[Program, Postsolve]:
    """Presolve a least squares ``program`` to one row per covariate pattern, always eliminating the
    unpenalized columns and fixed effects.
    """
    by_block = {EFFECTS: fixed_effects, UNPENALIZED: unpenalized_columns}
    required = [by_block[name] for name in by_block if name in program.blocks]
    repeated = any(isinstance(block, RepeatedRowsBlock) for block in program.blocks.values())
    return _reduce(program, required + [duplicate_rows] * repeated)


def _reduce(program: Program, required: Collection[ModuleType]) -> tuple[Program, Postsolve]:
    steps = []
    for reduction in REDUCTIONS:
        if reduction in required or reduction.applies(program):
            program, postsolve = reduction.apply(program)
            steps.append(postsolve)

    def run_postsolve(solution: Solution) -> Solution:
        for postsolve in reversed(steps):
            solution = postsolve(solution)
        return solution

    return program, run_postsolve
