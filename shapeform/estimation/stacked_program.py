"""Stack the programs of several quantile levels, each with a separate copy of the rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.losses.quantile import Quantile
from shapeform.program.block import Block
from shapeform.program.program import Program, Solution
from shapeform.program.row_mapping import RowSubsetBlock
from shapeform.solvers.solve import CandidateSolution


@dataclass(frozen=True)
class _SparseRowBlock(RowSubsetBlock):
    def build_columns(self, variables: Array) -> Matrix:
        return self.scatter_rows(sparse.csr_array(self.inner.build_columns(variables)))


def stack_programs(
    levels: Sequence[float], models: Sequence[BoundModel], bounds: Sequence[Bounds]
) -> Program:
    """Return the joint program of ``models`` and ``bounds``, one per quantile in ``levels``."""
    # Sparse columns save memory, but an unsmoothed lattice is solved accurately only on dense ones.
    is_smooth = all(term.smooth for term in models[0].shaped.values())
    wrapper = _SparseRowBlock if is_smooth else RowSubsetBlock
    programs = [model.build_program(bound) for model, bound in zip(models, bounds)]
    rows = np.arange(len(levels) * len(programs[0].weights)).reshape(len(levels), -1)
    blocks: dict[str, Block] = {
        format_level_name(index, name): wrapper(block, rows[index], rows.size)
        for index, program in enumerate(programs)
        for name, block in program.blocks.items()
    }
    loss = Quantile(np.repeat(levels, rows.shape[1]))  # type: ignore[arg-type]
    arrays = programs[0].response, programs[0].weights, programs[0].offset
    response, weights, offset = (np.tile(array, len(levels)) for array in arrays)
    return Program(loss, response, weights, offset, blocks, False)


def format_level_name(index: int, name: str) -> str:
    """Return the joint program's name for block ``name`` of the level at ``index``."""
    return f"{index}: {name}"


def extract_level(
    joint: CandidateSolution, index: int, level_count: int, reduced: Solution
) -> Solution:
    """Postsolve ``reduced`` by ``joint`` and return the solution of the level at ``index``."""
    solution, prefix = joint.postsolve(reduced), format_level_name(index, "")
    points = {
        n.removeprefix(prefix): p
        for n, p in solution.block_solutions.items()
        if n.startswith(prefix)
    }
    return replace(
        solution, block_solutions=points, fitted=solution.fitted.reshape(level_count, -1)[index]
    )
