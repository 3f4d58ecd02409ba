"""Array type aliases, and conversion between dense and sparse matrices."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

TINY = 1e-300  # floor on a divisor, so that 0 / 0 evaluates to 0
MAX_DENSE_ENTRIES = 1_000_000  # empirical: up to this entry count, dense is faster than sparse
# Up to this entry count, a dense operation costs less than a sparse one's setup.
MAX_SMALL_ENTRIES = 40_000

Array: TypeAlias = NDArray[Any]
Matrix: TypeAlias = Array | sparse.sparray
_MAX_DENSITY = 0.01  # of a sparse factor in a product with a dense one


def to_dense(matrix: Matrix) -> Array:
    """Return ``matrix``, which may also be a `DesignMatrix`, as a NumPy array of the same shape."""
    return matrix.toarray() if hasattr(matrix, "toarray") else matrix


def densify_small(matrix: Matrix) -> Matrix:
    """Return ``matrix`` as a NumPy array if it has at most ``MAX_SMALL_ENTRIES`` entries."""
    return to_dense(matrix) if matrix.shape[0] * matrix.shape[1] <= MAX_SMALL_ENTRIES else matrix


def sparsify_large(matrix: Array) -> Matrix:
    """Return ``matrix`` in CSR format if it is large and so sparse that products are then faster."""
    is_large = matrix.ndim == 2 and matrix.size > MAX_SMALL_ENTRIES
    is_sparse = is_large and np.count_nonzero(matrix) < _MAX_DENSITY * matrix.size
    return sparse.csr_array(matrix) if is_sparse else matrix


def tabulate_sums(values: Array, rows: Array, columns: Array) -> Matrix:
    """Return the matrix of the sums of ``values`` at ``rows`` and ``columns``; dense if small."""
    shape = int(rows.max()) + 1, int(columns.max()) + 1
    if (size := shape[0] * shape[1]) > MAX_SMALL_ENTRIES:
        return sparse.csr_array((values, (rows, columns)), shape)
    return np.bincount(np.ravel_multi_index((rows, columns), shape), values, size).reshape(shape)


def multiply_thresholded(left: Matrix, right: Matrix, rtol: float) -> Array:
    """Return ``left @ right``, with zero for each sum below ``rtol`` times its absolute terms."""
    product = to_dense(left @ right)
    product[np.abs(product) <= rtol * to_dense(abs(left) @ abs(right))] = 0
    return product


def hstack_blocks(blocks: Sequence[Matrix]) -> Matrix:
    """Concatenate ``blocks``, each ``(row_count, any)``; sparse only if large and one is sparse."""
    entry_count = blocks[0].shape[0] * sum(block.shape[1] for block in blocks)
    if entry_count <= MAX_DENSE_ENTRIES or not any(map(sparse.issparse, blocks)):
        return np.hstack([to_dense(block) for block in blocks])
    return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")


def has_negative(values: Array) -> bool:
    """Whether any of the integer ``values`` is negative, without the overhead of a ufunc."""
    return bool(values.size) and values.item(values.argmin()) < 0
