"""Merge the rows of each covariate pattern into one, with their mean response and total weight."""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.program.program import Postsolve, Program
from shapeform.program.row_mapping import RepeatedRowsBlock


def applies(program: Program) -> bool:
    repeated = all(isinstance(block, RepeatedRowsBlock) for block in program.blocks.values())
    return repeated and program.loss.is_mean_sufficient


def apply(program: Program) -> tuple[Program, Postsolve]:
    """Return ``program`` with one row per covariate pattern, and its postsolve map."""
    blocks = {name: b for name, b in program.blocks.items() if isinstance(b, RepeatedRowsBlock)}
    index = next(iter(blocks.values())).pattern_index
    response, weights = compute_pattern_means(index, program.response, program.weights)
    offset = np.empty(len(weights))
    offset[index] = program.offset
    inner = {name: block.inner for name, block in blocks.items()}
    merged = replace(program, response=response, weights=weights, offset=offset, blocks=inner)
    return merged, lambda solution: replace(solution, fitted=solution.fitted[index])


def compute_pattern_means(index: Array, values: Array, weights: Array) -> tuple[Array, Array]:
    """Return each pattern's weighted mean and weight sum. The arguments are ``(row_count,)``.

    The mean of equal ``values`` is exact.
    """
    reference = np.empty(index.max() + 1)
    reference[index] = values
    reference[index[weights > 0]] = values[weights > 0]
    totals = np.bincount(index, weights)
    deviations = np.bincount(index, weights * (values - reference[index]))
    return reference + deviations / np.where(totals > 0, totals, 1), totals
