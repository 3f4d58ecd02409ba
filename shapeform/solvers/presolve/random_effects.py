"""Move the random effects from the variables to ``Program.absorbed``, after any fixed effects.

`Absorption` profiles them out under their ridge penalty, in time linear in the level count.
"""

from dataclasses import replace

import numpy as np

from shapeform.program.linear_blocks import RandomEffects
from shapeform.program.program import RANDOM, Postsolve, Program, Solution
from shapeform.solvers.presolve.fixed_effects import expand_effects


def applies(program: Program) -> bool:
    # Only least squares can profile out a ridge; a shared constraint may involve the intercept.
    return (
        RANDOM in program.blocks and program.loss.quantile_level is None and program.shared is None
    )


def apply(program: Program) -> tuple[Program, Postsolve]:
    random = expand_effects(program.blocks[RANDOM])
    assert isinstance(random, RandomEffects)
    factors = random.append_to(program.absorbed)
    penalties = np.pad(random.penalties, (len(factors.level_counts) - len(random.penalties), 0))
    absorbed = RandomEffects(
        factors.codes, factors.level_counts, penalties, values=factors.values, widths=factors.widths
    )

    def postsolve(solution: Solution) -> Solution:
        fixed_part, random_part = np.split(solution.absorbed, [-sum(random.level_counts)])
        return replace(solution, absorbed=fixed_part).add_block(RANDOM, random_part)

    return replace(program, blocks=program.get_blocks_except(RANDOM), absorbed=absorbed), postsolve
