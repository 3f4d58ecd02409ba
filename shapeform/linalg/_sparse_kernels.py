"""Numba kernels over pairs of entries in each row of a CSR matrix. SciPy has no fast equivalent.

Unsigned indices avoid numba's check for negative indices, which would double the time.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel


@compile_kernel
def accumulate_gram(
    indptr: Array, indices: Array, data: Array, weights: Array, half: Array
) -> None:
    """Add each pair's weighted product to one of its two entries in the square ``half``."""
    for row in range(len(weights)):
        for first in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            vector, weighted = half[np.uint32(indices[first])], data[first] * weights[row]
            for second in range(np.uint64(indptr[row]), np.uint64(first + 1)):
                vector[np.uint32(indices[second])] += weighted * data[second]


@compile_kernel
def accumulate_quadratic_forms(
    indptr: Array, indices: Array, data: Array, form: Array, out: Array
) -> None:
    """Add to ``out`` ``(row_count,)`` each row's pair products, counted once, times ``form``."""
    for row in range(len(out)):
        for first in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            vector, total = form[np.uint32(indices[first])], 0.0
            for second in range(np.uint64(indptr[row]), np.uint64(first + 1)):
                total += vector[np.uint32(indices[second])] * data[second]
            out[row] += total * data[first]
