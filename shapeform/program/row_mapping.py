"""Blocks defined on other rows than the program's: one level of ``by=``, or covariate patterns."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.design_matrix import DesignMatrix, IndexedMatrix, as_design_matrix
from shapeform.program.block import Block, BlockSolution, Constraints, WorkingSet

Rows = TypeVar("Rows", Array, DesignMatrix)  # or a sparse array


@dataclass(frozen=True)
class RowMappedBlock(Block):
    """``inner``, with a linear map from its rows to the program's."""

    inner: Block

    def scatter_rows(self, values: Rows) -> Rows:
        """Map ``values`` ``(inner_row_count, ...)`` to ``(row_count, ...)``."""
        raise NotImplementedError

    def gather_rows(self, scores: Array) -> Array:
        """Apply the transpose of ``scatter_rows`` to ``scores`` ``(row_count,)``."""
        raise NotImplementedError

    def get_initial_working_set(self) -> WorkingSet:
        return self.inner.get_initial_working_set()

    def build_columns(self, variables: Array) -> Matrix:
        return self.scatter_rows(self.inner.build_columns(variables))

    def build_constraints(self, working_set: WorkingSet) -> Constraints:
        return self.inner.build_constraints(working_set)

    def get_penalty(self, variables: Array) -> Array:
        return self.inner.get_penalty(variables)

    def update_working_set(self, solution: BlockSolution) -> WorkingSet:
        return self.inner.update_working_set(self._map_to_inner(solution))

    def compute_violation(self, solution: BlockSolution) -> float:
        return self.inner.compute_violation(self._map_to_inner(solution))

    def compute_fitted(self, solution: BlockSolution) -> Array:
        return self.scatter_rows(self.inner.compute_fitted(solution))

    def _map_to_inner(self, solution: BlockSolution) -> BlockSolution:
        outer = solution.pricing
        pricing = replace(
            outer,
            score=self.gather_rows(outer.score),
            weights=self.gather_rows(outer.weights),
            norm_bound_vector=lambda column: self.gather_rows(
                outer.norm_bound_vector(self.scatter_rows(column))
            ),
        )
        return replace(solution, pricing=pricing)


@dataclass(frozen=True)
class RowSubsetBlock(RowMappedBlock):
    """``inner`` on the sorted ``row_indices``, and zero on the rest of ``row_count`` rows."""

    row_indices: Array
    row_count: int

    @property
    def _index(self) -> Array | slice:
        contiguous = (
            len(self.row_indices)
            and self.row_indices[-1] - self.row_indices[0] == len(self.row_indices) - 1
        )
        return (
            slice(self.row_indices[0], self.row_indices[-1] + 1) if contiguous else self.row_indices
        )

    def scatter_rows(self, values: Rows) -> Rows:
        if isinstance(values, DesignMatrix):
            return as_design_matrix(self.scatter_rows(values.explicit_matrix))
        shape = (self.row_count, *values.shape[1:])
        if sparse.issparse(values):
            csr = sparse.csr_array(values)
            row_nnz = np.zeros(self.row_count + 1, dtype=int)
            row_nnz[self.row_indices + 1] = np.diff(csr.indptr)
            return sparse.csr_array((csr.data, csr.indices, row_nnz.cumsum()), shape)
        full = np.zeros(shape, order="F")
        full[self._index] = values
        return full

    def gather_rows(self, scores: Array) -> Array:
        return scores[self._index]


@dataclass(frozen=True)
class RepeatedRowsBlock(RowMappedBlock):
    """``inner`` on covariate patterns. ``pattern_index`` ``(row_count,)`` maps rows to them."""

    pattern_index: Array

    def scatter_rows(self, values: Rows) -> Rows:
        if isinstance(values, DesignMatrix):
            return IndexedMatrix(values, self.pattern_index)
        return (sparse.csr_array(values) if sparse.issparse(values) else values)[self.pattern_index]

    def gather_rows(self, scores: Array) -> Array:
        return np.bincount(self.pattern_index, scores)
