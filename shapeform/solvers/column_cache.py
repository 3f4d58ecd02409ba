"""The working-set columns of all blocks, weighted and normalized, and their Gram matrix."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix, sparsify_large
from shapeform.program.block import Block, WorkingSet
from shapeform.solvers.presolve.residual_space import COLLINEAR_RTOL, ResidualSpace

_MIN_CAPACITY = 64


class ColumnCache:
    """Caches each residualized dense column while it is in a working set.

    Residualizing sparse columns would cause fill-in. If there are any, the basis of the unpenalized
    columns is appended as auxiliary variables, after those of the blocks.
    """

    def __init__(self, space: ResidualSpace) -> None:
        self.space, self.residualizer = space, space.residualizer
        self._slot: dict[tuple[int, int], int] = {}
        self._store = np.zeros((0, len(space.target)))
        self._gram = np.zeros((0, 0))
        self._norm = np.zeros(0)
        self._sparse: dict[int, tuple[Array, Matrix]] = {}

    def select_columns(
        self, blocks: Sequence[Block], sets: Sequence[WorkingSet], piecewise_linear: bool = False
    ) -> None:
        """Update ``gram``, ``norms`` and the products to the working ``sets`` of ``blocks``.

        If ``piecewise_linear``, only the diagonal of the sparse columns' Gram matrix is computed.
        """
        keys = [[(b, v) for v in ws.variables.tolist()] for b, ws in enumerate(sets)]
        requested = {key for group in keys for key in group}
        self._slot = {key: slot for key, slot in self._slot.items() if key in requested}
        self.is_new = np.array(
            [key not in self._slot for group in keys for key in group], dtype=bool
        )
        added: dict[tuple[tuple[int, int], ...], Array] = {}
        for index, (block, ws) in enumerate(zip(blocks, sets)):
            new = [key[1] for key in keys[index] if key not in self._slot]
            entry = self._sparse.get(index)
            cached = entry is not None and np.array_equal(entry[0], ws.variables)
            if cached or not (new or index in self._sparse):
                continue
            columns = block.build_columns(np.array(new, dtype=int))
            if sparse.issparse(columns):
                weighted = sparse.diags_array(self.residualizer.sqrt_weights) @ columns
                weighted.resize((len(self.space.target), weighted.shape[1]))
                self._sparse[index] = ws.variables, sparse.csc_array(weighted)
            else:
                added[tuple((index, variable) for variable in new)] = columns
        if added:  # one batch is much faster when there are many small blocks
            parts = list(added.values())
            columns = parts[0] if len(parts) == 1 else np.vstack([part.T for part in parts]).T
            self._add_columns([key for group in added for key in group], columns)
        slots = np.array([self._slot.get(key, -1) for group in keys for key in group], dtype=int)
        self.is_dense, self._slots = slots >= 0, slots[slots >= 0]
        self._used = self._store[: self._slots.max(initial=-1) + 1]
        self.gram: Matrix = self._gram[np.ix_(self._slots, self._slots)]
        self.norms = self._norm[self._slots]
        if self._sparse:
            self._join_sparse(piecewise_linear)

    def matvec(self, x: Array) -> Array:
        """Return the columns times ``x`` ``(variable_count,)``, as a vector of ``space``."""
        by_slot = np.zeros(len(self._used))
        by_slot[self._slots] = x[self.is_dense]
        values = by_slot @ self._used
        return values + self._csc @ x[~self.is_dense] if self._sparse else values

    def rmatvec(self, vector: Array) -> Array:
        """Return the inner products ``(variable_count,)`` of the columns with ``vector``."""
        products = np.empty(len(self.is_dense))
        products[self.is_dense] = (self._used @ self.space.apply_gram(vector))[self._slots]
        if self._sparse:
            products[~self.is_dense] = vector @ self._csc
        return products

    def build_matrix(self) -> Matrix:
        """Return the columns ``(row_count, variable_count)``, ending with the unpenalized basis."""
        part = self._used[self._slots].T
        if not self._sparse and self.residualizer.absorption:
            spanning = self.residualizer.build_spanning_matrix()
            return sparse.hstack([sparse.csc_array(part), spanning], format="csr")
        if not self._sparse:
            return np.hstack([part, self.residualizer.basis])
        order = self._get_order()
        return sparse.hstack([sparse.csc_array(part), self._csc], format="csc")[:, order].tocsr()

    def _get_order(self) -> Array:
        """Return each variable's index in the ordering with dense columns before sparse ones."""
        return np.argsort(np.argsort(~self.is_dense, kind="stable"))

    def _add_columns(self, keys: list[tuple[int, int]], columns: Array) -> None:
        new, dual, norm, raw_norm = self.space.embed_columns(columns)
        if (is_zero := norm <= COLLINEAR_RTOL * raw_norm).any():
            new[is_zero] = dual[is_zero] = 0
            norm[is_zero] = np.where(raw_norm[is_zero] > 0, raw_norm[is_zero], 1)
        slots = self._allocate_slots(len(new))
        self._slot.update(zip(keys, slots.tolist()))
        for slot, vector, divisor in zip(slots, new, norm):
            np.divide(vector, divisor, out=self._store[slot])
        self._norm[slots] = norm
        stop = max(self._slot.values()) + 1
        products = (sparsify_large(self._store[:stop]) @ dual.T).T / norm[:, None]
        self._gram[slots, :stop], self._gram[:stop, slots] = products, products.T

    def _allocate_slots(self, count: int) -> Array:
        capacity, needed = len(self._norm), len(self._slot) + count
        if needed > capacity:
            size = max(_MIN_CAPACITY, needed + needed // 2)
            store, gram = np.zeros((size, self._store.shape[1])), np.zeros((size, size))
            store[:capacity], gram[:capacity, :capacity] = self._store, self._gram
            self._store, self._gram = store, gram
            self._norm = np.append(self._norm, np.zeros(size - capacity))
        is_unused = np.ones(len(self._norm), dtype=bool)
        is_unused[list(self._slot.values())] = False
        return np.flatnonzero(is_unused)[:count]

    def _join_sparse(self, piecewise_linear: bool) -> None:
        parts = [self._sparse[index][1] for index in sorted(self._sparse)]
        auxiliary = self.residualizer.build_spanning_matrix()
        stacked = sparse.hstack([*parts, auxiliary], format="csc")
        raw_norms = np.sqrt(stacked.power(2).sum(axis=0))
        # Floor the norms at their root mean square, so near-zero columns are not amplified.
        count = stacked.shape[1] - auxiliary.shape[1]
        nonzero = raw_norms[:count][raw_norms[:count] > 0]
        rms_norm = np.sqrt(np.mean(nonzero**2)) if len(nonzero) else 1.0
        norms = np.maximum(raw_norms, rms_norm)
        self._csc = stacked @ sparse.diags_array(1 / norms)
        self.is_dense = np.append(self.is_dense, np.zeros(auxiliary.shape[1], dtype=bool))
        cross = (self._used @ self._csc)[self._slots]
        cross[:, count:] = 0
        diagonal = (raw_norms / norms) ** 2
        corner = sparse.diags_array(diagonal) if piecewise_linear else self._csc.T @ self._csc
        top = [sparse.csr_array(self.gram), sparse.csr_array(cross)]
        gram = sparse.block_array([top, [sparse.csr_array(cross.T), corner]], format="csr")
        order = self._get_order()
        self.gram = gram[order][:, order]
        self.norms = np.concatenate([self.norms, norms])[order]
