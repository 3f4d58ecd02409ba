"""Factors as integer codes, and their indicator columns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Self

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix


@dataclass(frozen=True)
class FactorCodes:
    """``codes`` ``(row_count, factor_count)`` of factors that have ``level_counts`` levels.

    ``values`` ``(row_count, factor_count)`` replace the ones in the dummies, so that an effect is a
    slope. ``widths`` partitions the factors into *blocks* of consecutive factors with equal codes,
    such as a grouping's intercept and slopes. By default each factor is a block.
    """

    codes: Array
    level_counts: tuple[int, ...]
    values: Array | None = field(default=None, kw_only=True)
    widths: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def blocks(self) -> list[slice]:
        """The factors of each block."""
        starts = [0, *accumulate(self.widths or [1] * len(self.level_counts))]
        return list(map(slice, starts, starts[1:]))

    def get_variables(self, block: slice) -> slice:
        """Return the variables of the factors ``block``, ordered by factor and then by level."""
        return slice(sum(self.level_counts[: block.start]), sum(self.level_counts[: block.stop]))

    def get_values(self) -> Array:
        """Return ``values``, or ones if there are none."""
        return np.broadcast_to(1.0, self.codes.shape) if self.values is None else self.values

    def map_rows(self, select: Callable[[Array], Array]) -> Self:
        """Return the factors on the rows that ``select`` takes from an array."""
        values = None if self.values is None else select(self.values)
        return replace(self, codes=select(self.codes), values=values)

    @property
    def offsets(self) -> Array:
        """The index of each factor's first variable, followed by the variable count."""
        return np.cumsum([0, *self.level_counts])

    @cached_property
    def indicators(self) -> sparse.csr_array:
        """The dummies ``(row_count, level_count)`` of all factors, cached across iterations."""
        dtype = sparse.get_index_dtype(maxval=max(self.codes.size, sum(self.level_counts)))
        indices = (self.codes + self.offsets[:-1]).astype(dtype).ravel()
        indptr = np.arange(len(self.codes) + 1, dtype=dtype) * len(self.level_counts)
        shape = (len(self.codes), sum(self.level_counts))
        return sparse.csr_array((self.get_values().flatten(), indices, indptr), shape)

    def compute_block_grams(self, block: slice, weights: Array) -> Array:
        """Return each level's Gram matrix ``(level_count, width, width)`` of the factors ``block``
        under ``weights`` ``(row_count,)``.
        """
        columns = np.ascontiguousarray(self.get_values()[:, block].T)
        codes, level_count = self.codes[:, block.start].astype(int), self.level_counts[block.start]
        grams, weighted = np.empty((len(columns), len(columns), level_count)), columns * weights
        for j, k in zip(*np.triu_indices(len(columns))):
            grams[j, k] = grams[k, j] = np.bincount(codes, weighted[j] * columns[k], level_count)
        return np.ascontiguousarray(grams.T)

    def split_by_factor(self, coefficients: Array) -> list[Array]:
        """Split ``coefficients`` ``(level_count,)`` into one array per factor."""
        return np.split(coefficients, self.offsets[1:-1])


def multiply_levels(blocks: Array | None, matrix: Matrix) -> Matrix:
    """Multiply each level's rows of ``matrix`` ``(width * level_count, ...)`` by its entry of
    ``blocks`` ``(level_count, width, width)``. None stands for identities.
    """
    if blocks is None or not all(matrix.shape):
        return matrix
    level_count, width, _ = blocks.shape
    if not sparse.issparse(matrix):
        by_factor = matrix.reshape(width, level_count, -1)
        product = np.empty(by_factor.shape)
        np.matmul(blocks, by_factor.swapaxes(0, 1), out=product.swapaxes(0, 1))
        return product.reshape(matrix.shape)
    indices = np.tile(np.arange(width * level_count).reshape(width, -1).T.ravel(), width)
    entries = blocks.swapaxes(0, 1).ravel(), indices, np.arange(0, blocks.size + 1, width)
    return sparse.csr_array(entries) @ matrix
