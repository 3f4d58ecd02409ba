"""Move the fixed effects from the variables to ``Program.absorbed``."""

from dataclasses import replace

from shapeform.program.block import Block
from shapeform.program.linear_blocks import FixedEffects
from shapeform.program.program import EFFECTS, Postsolve, Program
from shapeform.program.row_mapping import RepeatedRowsBlock


def applies(program: Program) -> bool:
    return EFFECTS in program.blocks and not program.has_constrained_effects(EFFECTS)


def apply(program: Program) -> tuple[Program, Postsolve]:
    effects = expand_effects(program.blocks[EFFECTS])
    reduced = replace(program, blocks=program.get_blocks_except(EFFECTS), absorbed=effects)
    return reduced, lambda solution: solution.add_block(EFFECTS, solution.absorbed)


def expand_effects(block: Block) -> FixedEffects:
    """Return the effects of ``block`` with ``codes`` for each of the program's rows."""
    effects = block.inner if isinstance(block, RepeatedRowsBlock) else block
    assert isinstance(effects, FixedEffects)
    if isinstance(block, RepeatedRowsBlock):
        return effects.map_rows(block.scatter_rows)
    return effects
