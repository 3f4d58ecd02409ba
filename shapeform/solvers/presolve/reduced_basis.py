"""Solve least squares in the coordinates of a small interpolating basis instead of on the rows.

This applies to a block with ``columns = basis_matrix @ values``. A hinge at 0.5 has the values 0,
0, 0.5 on the grid 0, 0.5, 1, and a row at 0.9 weights the second by 0.2 and the third by 0.8. One
pass over the rows gives the basis's Gram matrix, after which an iteration's cost is independent of
the row count.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix, sparsify_large, to_dense
from shapeform.linalg.design_matrix import DesignMatrix, as_design_matrix, hstack_sparse
from shapeform.program.block import Block, WorkingSet
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.row_mapping import RowMappedBlock, RowSubsetBlock
from shapeform.solvers.presolve.residual_space import ResidualSpace

# Relative eigenvalue below which an unpenalized direction is not projected out: the large
# coefficients would lose more precision than the projection saves.
_PINV_RTOL = 1e-8
_CANCELLATION_RTOL = 2e-7  # a smaller relative norm is cancellation error


@dataclass(frozen=True)
class ReducedBlock:
    """A ``block`` in basis coordinates; ``basis_matrix`` maps its columns to the rows.

    ``unpenalized`` has some unpenalized columns in those coordinates. ``is_complete`` means that
    all variables are kept, and the identity of ``key`` changes only with the basis.
    """

    block: Block
    basis_matrix: DesignMatrix
    unpenalized: Array
    is_complete: bool
    key: object


class ReducibleBlock(Block):
    has_small_basis = False  # small enough for the dense Gram matrix that fixed effects cause

    def reduce_basis(self, working_set: WorkingSet) -> ReducedBlock | None:
        """Return the block on a small basis that includes ``working_set``, or None."""
        raise NotImplementedError


def applies(space: ResidualSpace, blocks: Sequence[Block]) -> bool:
    reducible = [inner for inner in map(_unwrap_block, blocks) if isinstance(inner, ReducibleBlock)]
    dense = all(block.has_small_basis for block in reducible)
    return bool(reducible) and (dense or space.residualizer.absorption is None)


def apply(
    space: ResidualSpace,
    blocks: Sequence[Block],
    sets: Sequence[WorkingSet],
    cached: Sequence["ReducedSpace"],
) -> tuple["ReducedSpace", list[Block], bool] | None:
    """Return the reduced space of ``blocks``, the blocks in it, and whether all are complete.

    Return None unless every block has a basis and the dimension decreases. A ``cached`` space with
    the same basis is reused.
    """
    parts = []
    for block, working_set in zip(blocks, sets):
        if (part := _reduce_block(block, working_set)) is None:
            return None
        parts.append(part)
    if sum(part.basis_matrix.shape[1] for part in parts) >= space.size - 1:
        return None
    keys = [id(part.key) for part in parts]
    same = [old for old in cached if old.parent is space and list(map(id, old.keys)) == keys]
    reduced = same[0] if same else ReducedSpace(space, parts)
    inner: list[Block] = [
        RowSubsetBlock(part.block, np.arange(first, stop), reduced.size)
        for part, first, stop in zip(parts, reduced.offsets, reduced.offsets[1:])
    ]
    return reduced, inner, all(part.is_complete for part in parts)


def _unwrap_block(block: Block) -> Block:
    return _unwrap_block(block.inner) if isinstance(block, RowMappedBlock) else block


def _reduce_block(block: Block, working_set: WorkingSet) -> ReducedBlock | None:
    if isinstance(block, RowMappedBlock):
        inner = _reduce_block(block.inner, working_set)
        return inner and replace(inner, basis_matrix=block.scatter_rows(inner.basis_matrix))
    if isinstance(block, LinearBlock):  # each column is a basis function
        count = block.matrix.shape[1]
        identity = replace(block, matrix=np.eye(count))
        basis_matrix = as_design_matrix(sparse.csr_array(block.matrix))
        return ReducedBlock(identity, basis_matrix, np.zeros((count, 0)), True, block)
    return block.reduce_basis(working_set) if isinstance(block, ReducibleBlock) else None


class ReducedSpace(ResidualSpace):
    """A vector has one coefficient per basis function, then a multiple of the parent's target.

    Inner products are those of the residualized vectors on the rows.
    """

    def __init__(self, parent: ResidualSpace, parts: Sequence[ReducedBlock]) -> None:
        self.residualizer, self.parent = parent.residualizer, parent
        self.keys = [part.key for part in parts]
        bases = [part.basis_matrix for part in parts]
        self.offsets = np.cumsum([0, *(basis.shape[1] for basis in bases)])
        self.size = int(self.offsets[-1]) + 1
        self.basis_matrix = bases[0] if len(bases) == 1 else hstack_sparse(*bases)
        self.gram, self.overlap = parent.restrict_gram(self.basis_matrix)
        self.target = np.append(np.zeros(self.size - 1), 1)
        products = parent.compute_scores(parent.target) @ self.basis_matrix
        self.target_products = np.append(products, parent.compute_squared_norm(parent.target))
        self.weights = np.append(np.abs(parent.weights @ self.basis_matrix), 0)
        # Projecting out unpenalized columns in these coordinates first avoids cancellation.
        self.unpenalized = linalg.block_diag(*(part.unpenalized for part in parts))
        dual = self.gram @ self.unpenalized
        self.unpenalized_pinv = np.linalg.pinv(self.unpenalized.T @ dual, _PINV_RTOL, True) @ dual.T
        self.diagonal = self.gram.diagonal()
        if absorption := self.residualizer.absorption:
            sums = absorption.compute_cross_product(self.basis_matrix)
            self.gram = self.gram - absorption.compute_explained_gram(sums)
            self.overlap = self.overlap[int(self.residualizer.absorbs_intercept) :]

    @property
    def full_space(self) -> ResidualSpace:
        return self.parent.full_space

    def embed_columns(self, columns: Array) -> tuple[Array, Array, Array, Array]:
        new = columns.T
        values = new[:, :-1]
        raw_norm = np.sqrt(np.einsum("ij,ij,j->i", values, values, self.diagonal))
        values -= (values @ self.unpenalized_pinv.T) @ self.unpenalized.T
        dual = self.apply_gram(new)
        norm = np.sqrt(np.einsum("ij,ij->i", new, dual).clip(0))
        magnitude = np.sqrt(np.einsum("ij,ij,j->i", values, values, self.diagonal))
        return new, dual, np.where(norm > _CANCELLATION_RTOL * magnitude, norm, 0), raw_norm

    def apply_gram(self, vectors: Array) -> Array:
        values, out = vectors[..., :-1], vectors[..., -1:] * self.target_products
        out[..., :-1] += (
            to_dense(sparsify_large(values) @ self.gram) - (values @ self.overlap.T) @ self.overlap
        )
        out[..., -1] += values @ self.target_products[:-1]
        return out

    def residualize(self, vector: Array) -> Array:
        return vector

    def compute_scores(self, vector: Array) -> Array:
        return self.apply_gram(vector)

    def embed_values(self, values: Array) -> Array:
        return values

    def expand_to_rows(self, values: Array) -> Array:
        return self.parent.expand_to_rows(self.basis_matrix @ values[:-1])

    def prolongate(
        self, residual: Array, onto: ResidualSpace | None = None
    ) -> tuple[ResidualSpace, Array]:
        if onto is self:
            return self, residual
        parent, values = self.parent, self.basis_matrix @ residual[:-1]
        return parent.prolongate(
            parent.residualize(parent.target + parent.embed_values(values)), onto
        )

    def restrict_gram(self, basis: DesignMatrix) -> tuple[Matrix, Array]:
        entries = basis.explicit_matrix[:-1]
        return entries.T @ (self.gram @ entries), self.overlap @ entries
