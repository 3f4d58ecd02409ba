"""Compiled loops of `ProductMatrix`, whose module describes the arrays.

They take a batch of rows at a time, so that its features stay in cache and the loops vectorize.
Indices are unsigned, and inner loops make no views, for the same reason.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel

_BATCH_ROWS = 256


@compile_kernel
def locate_values(x: Array, knots: Array, knot_offsets: Array, positions: Array) -> None:
    """Write each of ``x`` as a fractional index of its covariate's knots, clipped to their range."""
    indices = np.empty(_BATCH_ROWS, np.uint32)
    for start in range(0, len(x), _BATCH_ROWS):
        for axis in range(len(positions)):
            grid = knots[knot_offsets[axis] : knot_offsets[axis + 1]]
            values, count = positions[axis][start : start + _BATCH_ROWS], len(grid) - 1
            for row in range(len(values)):
                values[row], indices[row] = x[start + row, axis], 0
            while count > 1:  # the rows' binary searches advance together, so their loads overlap
                half = np.uint32(count // 2)
                for row in range(len(values)):
                    indices[row] += half * (grid[indices[row] + half] <= values[row])
                count -= count // 2
            for row in range(len(values)):
                index = indices[row]
                fraction = (values[row] - grid[index]) / (grid[index + np.uint32(1)] - grid[index])
                values[row] = index + (min(fraction, 1.0) if fraction > 0 else 0.0)


@compile_kernel
def _interpolate(
    positions: Array, start: int, axes: Array, offsets: Array, table: Array, out: Array
) -> int:
    """Write the features of the batch from row ``start`` after ``out[0]``; return its size."""
    count = min(positions.shape[1] - start, out.shape[1])
    indices, fractions = np.empty(count, np.uint32), np.empty(count)
    for feature in range(len(axes)):
        if feature == 0 or axes[feature] != axes[feature - 1]:
            batch = positions[axes[feature], start:]
            for row in range(count):
                indices[row] = np.uint32(batch[row])
                fractions[row] = batch[row] - indices[row]
        offset = np.uint32(offsets[feature])
        for row in range(count):
            index = offset + indices[row]
            out[feature + 1, row] = table[index, 0] + table[index, 1] * fractions[row]
    return count


@compile_kernel
def fill_columns(
    positions: Array,
    axes: Array,
    offsets: Array,
    table: Array,
    products: Array,
    row_scales: Array,
    out: Array,
) -> None:
    """Write the transposed matrix, with its rows times ``row_scales``, to ``out``."""
    z = np.ones((len(axes) + 1, min(_BATCH_ROWS, len(row_scales))))
    for start in range(0, len(row_scales), _BATCH_ROWS):
        count = _interpolate(positions, start, axes, offsets, table, z)
        scales, first = row_scales[start:], np.uint32(start)
        for column in range(len(products)):
            i, j, k = products[column, 0], products[column, 1], products[column, 2]
            for row in range(count):
                out[column, first + np.uint32(row)] = (
                    z[i, row] * z[j, row] * z[k, row] * scales[row]
                )


@compile_kernel
def multiply(
    positions: Array,
    axes: Array,
    offsets: Array,
    table: Array,
    products: Array,
    coefficients: Array,
    out: Array,
) -> None:
    """Add the matrix times ``coefficients`` to ``out``."""
    z = np.ones((len(axes) + 1, min(_BATCH_ROWS, len(out))))
    for start in range(0, len(out), _BATCH_ROWS):
        count, target = _interpolate(positions, start, axes, offsets, table, z), out[start:]
        for column in range(len(products)):
            i, j, k = products[column, 0], products[column, 1], products[column, 2]
            coefficient = coefficients[column]
            for row in range(count):
                target[row] += z[i, row] * z[j, row] * z[k, row] * coefficient


@compile_kernel
def multiply_transposed(
    positions: Array,
    axes: Array,
    offsets: Array,
    table: Array,
    products: Array,
    values: Array,
    out: Array,
) -> None:
    """Add the transposed matrix times ``values`` to ``out``."""
    z = np.ones((len(axes) + 1, min(_BATCH_ROWS, len(values))))
    for start in range(0, len(values), _BATCH_ROWS):
        count, batch = _interpolate(positions, start, axes, offsets, table, z), values[start:]
        for column in range(len(products)):
            i, j, k = products[column, 0], products[column, 1], products[column, 2]
            total = 0.0
            for row in range(count):
                total += z[i, row] * z[j, row] * z[k, row] * batch[row]
            out[column] += total
