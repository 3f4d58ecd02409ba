"""Tall matrices behind one interface, so that an algorithm does not depend on the storage format.

Regression needs four operations on a matrix ``X``: ``X @ b``, ``X.T @ v``, ``X.T @ diag(w) @ X``
and ``diag(X @ A @ X.T)``. Each is a sum or a map over chunks of rows, as in Wood, Goude and Shaw
(2015). The indexed format is that of Lang, Umlauf, Wechselberger, Harttgen and Kneib (2014).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from shapeform.arrays import (
    MAX_DENSE_ENTRIES,
    MAX_SMALL_ENTRIES,
    Array,
    Matrix,
    hstack_blocks,
    to_dense,
)

_SPARSE_CHUNK_ROWS = 200_000  # bounds the scaled copy in a sparse product
_CHUNK_ENTRIES = 250_000  # per chunk, to fit the processor's cache
_MIN_CHUNK_ROWS = 1_000
_BLAS_DENSITY = 1 / 15  # density above which BLAS is faster than a sparse product
# Kernel limits: the entries that amortize loading numba, and the density where BLAS is faster.
_MIN_NNZ, _MAX_DENSITY = 1_500_000, 0.25
_MAX_WIDTH = 2_000  # the most sparse columns for which a dense square matrix is formed
_MAX_FORM_RATIO = 4  # ratio of widths above which a direct product is faster than a quadratic form


class DesignMatrix(ABC):
    """A matrix of ``shape`` ``(row_count, column_count)``. ``@`` works on either side of it."""

    __array_ufunc__ = None  # makes ``ndarray @ self`` defer to ``__rmatmul__``
    shape: tuple[int, int]

    @abstractmethod
    def matvec(self, coefficients: Array) -> Array:
        """Return ``X @ coefficients``, for ``(column_count,)`` or ``(column_count, k)``."""

    @abstractmethod
    def rmatvec(self, values: Matrix) -> Matrix:
        """Return ``X.T @ values``, for ``(row_count,)`` or a dense or sparse ``(row_count, k)``."""

    @abstractmethod
    def compute_gram(self, weights: Array) -> Matrix:
        """Return ``X.T @ diag(weights) @ X``, for nonnegative ``weights`` ``(row_count,)``.

        The result is sparse only if ``X`` is very sparse.
        """

    @abstractmethod
    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        """Return ``row @ matrix @ row`` for each row. ``matrix`` is symmetric."""

    @abstractmethod
    def __getitem__(self, rows: Array | slice) -> "DesignMatrix":
        """Return the submatrix of ``rows``."""

    @property
    @abstractmethod
    def explicit_matrix(self) -> Matrix:
        """The entries as a NumPy or CSR array, which can need much more memory."""

    def toarray(self) -> Array:
        """Return the entries as a NumPy array."""
        return to_dense(self.explicit_matrix)

    def compute_cross_product(self, left: Matrix, weights: Array) -> Matrix:
        """Return ``left.T @ diag(weights) @ X``, for a narrow or sparse ``(row_count, k)``."""
        if sparse.issparse(left):
            return sparse.csr_array(left.T * weights) @ self
        return self.rmatvec(np.multiply(left, weights[:, None], order="C")).T  # SciPy's order

    def compute_squared_row_norms(self, transform: Array) -> Array:
        """Return the squared row norms ``(row_count,)`` of ``X @ transform``."""
        parts = (self[rows] @ transform for rows in iter_chunks(self.shape[0], transform.shape[1]))
        return np.concatenate([np.einsum("ij,ij->i", part, part) for part in parts])

    def evaluate_in_span(self, function: Callable[[Array], Array], x: Array) -> Array:
        """Return ``function(x)``, where ``X`` is a basis at ``x`` that spans ``function`` up to a
        constant. A format may use that to evaluate ``function`` at fewer points.
        """
        return function(x)

    def __matmul__(self, coefficients: Array) -> Array:
        return self.matvec(coefficients)

    def __rmatmul__(self, values: Matrix) -> Matrix:
        return self.rmatvec(values.T).T


class _ExplicitMatrix(DesignMatrix):
    """A matrix that stores its entries in ``array``."""

    def __init__(self, array: Matrix) -> None:
        self.array, self.shape = array, array.shape

    @property
    def explicit_matrix(self) -> Matrix:
        return self.array

    def matvec(self, coefficients: Array) -> Array:
        return self.array @ coefficients

    def rmatvec(self, values: Matrix) -> Matrix:
        return (values.T @ self.array).T

    def compute_gram(self, weights: Array) -> Matrix:
        gram = np.zeros((self.shape[1], self.shape[1]))
        for rows in iter_chunks(*self.shape):
            part = to_dense(self.array[rows]) * np.sqrt(weights[rows, None])
            gram += part.T @ part  # BLAS computes only one triangle of this product
        return gram

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        parts = (self.array[rows] for rows in iter_chunks(*self.shape))
        return np.concatenate([(part * (part @ matrix)).sum(axis=1) for part in parts])

    def __getitem__(self, rows: Array | slice) -> DesignMatrix:
        return type(self)(self.array[rows])


class DenseMatrix(_ExplicitMatrix):
    """A NumPy ``array``."""

    def compute_cross_product(self, left: Matrix, weights: Array) -> Matrix:
        if sparse.issparse(left):  # avoids converting the transpose of ``left`` to CSR
            return left.T @ np.multiply(self.array, weights[:, None], order="C")
        return super().compute_cross_product(left, weights)


class SparseMatrix(_ExplicitMatrix):
    """A CSR ``array``. Its size and density select a numba kernel, SciPy or BLAS."""

    array: sparse.csr_array

    @property
    def _has_blas_density(self) -> bool:
        return bool(self.array.nnz >= _BLAS_DENSITY * self.shape[0] * self.shape[1])

    @cached_property
    def _dense(self) -> DenseMatrix | None:
        """A dense copy if it is small, since SciPy's call overhead then exceeds a product's cost."""
        is_small = self.shape[0] * self.shape[1] <= MAX_SMALL_ENTRIES and self._has_blas_density
        return DenseMatrix(self.array.toarray()) if is_small else None

    def __getstate__(self) -> dict[str, object]:
        return {"array": self.array, "shape": self.shape}

    def toarray(self) -> Array:
        return self._dense.array.copy() if self._dense else super().toarray()

    def rmatvec(self, values: Matrix) -> Matrix:
        if isinstance(values, np.ndarray) and self._dense:
            return self._dense.rmatvec(values)
        return super().rmatvec(values)

    def compute_gram(self, weights: Array) -> Matrix:
        if self._dense:
            return self._dense.compute_gram(weights)
        array, (row_count, width) = self.array, self.shape
        if self._should_use_kernel():
            from shapeform.linalg._sparse_kernels import accumulate_gram

            half, weights = np.zeros((width, width)), np.ascontiguousarray(weights)
            accumulate_gram(array.indptr, array.indices, array.data, weights, half)
            return half + half.T - np.diag(half.diagonal())
        if self._has_blas_density:
            return super().compute_gram(weights)
        gram = sparse.csr_array((width, width))
        for start in range(0, row_count, _SPARSE_CHUNK_ROWS):
            rows = slice(start, start + _SPARSE_CHUNK_ROWS)
            part = array[rows].copy()
            part.data *= np.repeat(np.sqrt(weights[rows]), np.diff(part.indptr))
            gram += part.T.tocsr() @ part
        return gram

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        if self._dense:
            return self._dense.compute_row_quadratic_forms(matrix)
        if not self._should_use_kernel():
            if not self._has_blas_density:
                return super().compute_row_quadratic_forms(matrix)
            parts = (DenseMatrix(self.array[rows].toarray()) for rows in iter_chunks(*self.shape))
            return np.concatenate([part.compute_row_quadratic_forms(matrix) for part in parts])
        from shapeform.linalg._sparse_kernels import accumulate_quadratic_forms

        array, forms = self.array, np.zeros(self.shape[0])
        pair_form = 2 * matrix - np.diag(matrix.diagonal())
        accumulate_quadratic_forms(array.indptr, array.indices, array.data, pair_form, forms)
        return forms

    def _should_use_kernel(self) -> bool:
        row_count, width = self.shape
        return (
            width <= _MAX_WIDTH and _MIN_NNZ <= self.array.nnz <= _MAX_DENSITY * row_count * width
        )


class IndexedMatrix(DesignMatrix):
    """The rows ``table[codes]``, for ``codes`` ``(row_count,)``.

    With an identity ``table``, the columns are the indicators of a factor.
    """

    def __init__(self, table: DesignMatrix, codes: Array) -> None:
        self.table, self.codes, self.shape = table, codes, (len(codes), table.shape[1])

    @cached_property
    def explicit_matrix(self) -> Matrix:
        return self.table.explicit_matrix[self.codes]

    def matvec(self, coefficients: Array) -> Array:
        return self.table.matvec(coefficients)[self.codes]

    def rmatvec(self, values: Matrix) -> Matrix:
        return self.table.rmatvec(self._sum_by_code(values))

    def compute_gram(self, weights: Array) -> Matrix:
        return self.table.compute_gram(self._sum_by_code(weights))

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        return self.table.compute_row_quadratic_forms(matrix)[self.codes]

    def __getitem__(self, rows: Array | slice) -> DesignMatrix:
        return self.table[self.codes[rows]]

    def _sum_by_code(self, values: Matrix) -> Matrix:
        row_count, code_count = self.shape[0], self.table.shape[0]
        if values.ndim == 1:
            return np.bincount(self.codes, values, code_count)
        entries = np.ones(row_count), self.codes, np.arange(row_count + 1)
        return sparse.csc_array(entries, (code_count, row_count)) @ values


class StackedMatrix(DesignMatrix):
    """A few dense columns ``left`` followed by the columns of ``right``, without copying."""

    def __init__(self, left: Array, right: DesignMatrix) -> None:
        self.left, self.right = left, right
        self.shape = len(left), left.shape[1] + right.shape[1]

    @property
    def explicit_matrix(self) -> Matrix:
        return hstack_blocks([self.left, self.right.explicit_matrix])

    def matvec(self, coefficients: Array) -> Array:
        count = self.left.shape[1]
        product = self.right.matvec(coefficients[count:])
        for rows in iter_chunks(len(product), product[:1].size):
            product[rows] += self.left[rows] @ coefficients[:count]
        return product

    def rmatvec(self, values: Matrix) -> Matrix:
        parts = values.T @ self.left, self.right.rmatvec(values).T
        return (hstack_blocks(parts) if sparse.issparse(values) else np.hstack(parts)).T

    def compute_gram(self, weights: Array) -> Matrix:
        cross = self.right.compute_cross_product(self.left, weights)
        corner = self.right.compute_gram(weights)
        blocks = [[DenseMatrix(self.left).compute_gram(weights), cross], [cross.T, corner]]
        is_sparse = sparse.issparse(corner)
        return sparse.block_array(blocks, format="csr") if is_sparse else np.block(blocks)

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        count = self.left.shape[1]
        leading = np.vstack([matrix[:count, :count], 2 * matrix[count:, :count]])
        forms = np.einsum("ij,ij->i", self.matvec(leading), self.left)
        return forms + self.right.compute_row_quadratic_forms(matrix[count:, count:])

    def compute_squared_row_norms(self, transform: Array) -> Array:
        # Indicator columns make the quadratic form far wider than ``transform``.
        if self.right.shape[1] > min(_MAX_WIDTH, _MAX_FORM_RATIO * transform.shape[1]):
            return super().compute_squared_row_norms(transform)
        return self.compute_row_quadratic_forms(transform @ transform.T)

    def __getitem__(self, rows: Array | slice) -> DesignMatrix:
        return StackedMatrix(self.left[rows], self.right[rows])


def as_design_matrix(matrix: Matrix | DesignMatrix) -> DesignMatrix:
    """Wrap a NumPy or SciPy ``matrix``. A `DesignMatrix` is returned unchanged."""
    if isinstance(matrix, DesignMatrix):
        return matrix
    return DenseMatrix(matrix) if isinstance(matrix, np.ndarray) else SparseMatrix(matrix.tocsr())


def hstack_columns(left: Array | DesignMatrix, *others: Matrix | DesignMatrix) -> DesignMatrix:
    """Concatenate ``left``, which starts with dense columns, and ``others`` horizontally."""
    if isinstance(left, StackedMatrix):
        return hstack_columns(left.left, left.right, *others)
    dense, blocks = to_dense(left), [as_design_matrix(block) for block in others]
    if len(blocks) == 1 and not isinstance(blocks[0], _ExplicitMatrix):
        return StackedMatrix(dense, blocks[0])
    arrays = [block.explicit_matrix for block in blocks]
    width = dense.shape[1] + sum(array.shape[1] for array in arrays)
    if len(dense) * width <= MAX_DENSE_ENTRIES or not any(map(sparse.issparse, arrays)):
        return DenseMatrix(np.hstack([dense, *(block.toarray() for block in blocks)]))
    return StackedMatrix(dense, blocks[0] if len(blocks) == 1 else hstack_sparse(*arrays))


def hstack_sparse(*blocks: Matrix | DesignMatrix) -> SparseMatrix:
    """Concatenate ``blocks``, each ``(row_count, any)``, in sparse format."""
    arrays = [sparse.csr_array(as_design_matrix(block).explicit_matrix) for block in blocks]
    return SparseMatrix(sparse.hstack(arrays, format="csr"))


def iter_chunks(row_count: int, width: int) -> Iterator[slice]:
    """Yield cache-sized row slices of a matrix of shape ``(row_count, width)``."""
    step = max(_CHUNK_ENTRIES // max(width, 1), _MIN_CHUNK_ROWS)
    return (slice(start, start + step) for start in range(0, row_count, step))
