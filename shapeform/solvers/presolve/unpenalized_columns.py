"""Move the unpenalized columns from the variables to ``Program.projected``."""

from dataclasses import replace

from shapeform.program.program import UNPENALIZED, Postsolve, Program


def applies(program: Program) -> bool:
    return UNPENALIZED in program.blocks and program.shared is None  # they may be constrained


def apply(program: Program) -> tuple[Program, Postsolve]:
    block = program.blocks[UNPENALIZED]
    columns = block.build_columns(block.get_initial_working_set().variables)
    reduced = replace(program, blocks=program.get_blocks_except(UNPENALIZED), projected=columns)
    return reduced, lambda solution: solution.add_block(UNPENALIZED, solution.projected)
