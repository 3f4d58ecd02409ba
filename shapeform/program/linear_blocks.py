"""The blocks of ordinary terms: linear columns, and fixed and random effects."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.factor_codes import FactorCodes, multiply_levels
from shapeform.program.block import Block, Constraints, WorkingSet


@dataclass(frozen=True)
class LinearBlock(Block):
    """One coefficient per column of ``matrix``, constrained to be >= 0 if ``nonnegative``."""

    matrix: Array
    nonnegative: bool = False

    def get_initial_working_set(self) -> WorkingSet:
        return WorkingSet(np.arange(self.matrix.shape[1]))

    def build_columns(self, variables: Array) -> Array:
        return self.matrix if len(variables) == self.matrix.shape[1] else self.matrix[:, variables]

    def build_constraints(self, working_set: WorkingSet) -> Constraints:
        return Constraints.from_nonnegative(np.full(len(working_set.variables), self.nonnegative))


@dataclass(frozen=True)
class FixedEffects(FactorCodes, Block):
    """One effect per factor level."""

    def get_initial_working_set(self) -> WorkingSet:
        return WorkingSet(np.arange(sum(self.level_counts)))

    def build_columns(self, variables: Array) -> Matrix:
        return self.indicators


@dataclass(frozen=True)
class RandomEffects(FixedEffects):
    """Effects with a ridge penalty. ``penalties`` is ``(factor_count,)``.

    With slopes, ``values`` are each term's constant and covariates times the block diagonal matrix
    ``axes`` ``(factor_count, factor_count)``. ``prior_groups`` ``(factor_count,)`` numbers the groups
    of a deviation's columns that share a target variance from 1, and is 0 for other terms.
    """

    penalties: Array
    axes: Array | None = None
    prior_groups: Array | None = None

    def rotate_axes(self, rotation: Array) -> Self:
        """Return the block with its columns times the block diagonal orthogonal ``rotation``."""
        return replace(self, values=self.values @ rotation, axes=self.axes @ rotation)

    def rotate_variables(self, rotation: Array, matrix: Matrix) -> Matrix:
        """Return ``matrix`` in the axes after ``rotation``; its last rows are the variables."""
        start = matrix.shape[0] - sum(self.level_counts)
        parts = [matrix[:start]]
        for block in self.blocks:
            axes = rotation[block, block].T
            blocks = np.broadcast_to(axes, (self.level_counts[block.start], *axes.shape))
            parts.append(multiply_levels(blocks, matrix[start:][self.get_variables(block)]))
        return (
            sparse.vstack(parts, format="csr") if sparse.issparse(matrix) else np.concatenate(parts)
        )

    def get_penalty(self, variables: Array) -> Array:
        return np.repeat(self.penalties, self.level_counts)[variables]

    def append_to(self, fixed: FixedEffects | None) -> FixedEffects:
        """Return the factors of ``fixed`` followed by these factors, without penalties."""
        if fixed is None:
            return FixedEffects(
                self.codes, self.level_counts, values=self.values, widths=self.widths
            )
        codes, values = np.hstack([fixed.codes, self.codes]), None
        if self.values is not None:
            values = np.hstack([fixed.get_values(), self.values])
        widths = tuple(block.stop - block.start for block in fixed.blocks + self.blocks)
        level_counts = fixed.level_counts + self.level_counts
        return FixedEffects(codes, level_counts, values=values, widths=widths)
