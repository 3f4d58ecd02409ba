"""Numba kernels for a tiled tensor basis, in Chebyshev polynomials for numerical stability.

The rows of tile ``k`` are ``order[offsets[k] : offsets[k + 1]]``. ``coords`` ``(2, row_count)`` has
their local coordinates in [-1, 1], in that order. ``degrees`` is a tuple, whose length numba knows
at compile time, so it unrolls those loops and vectorizes over rows.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel

Degrees = tuple[int, ...]
Float7 = tuple[float, float, float, float, float, float, float]


@compile_kernel
def sort_by_tile(u_knots: Array, v_knots: Array, x: Array) -> tuple[Array, Array, Array]:
    """Return ``offsets``, ``order`` and ``coords`` of ``x`` ``(row_count, 2)`` for two knot
    vectors.
    """
    stride = len(v_knots) - 1
    tiles = np.empty(len(x), dtype=np.uint32)
    offsets = np.zeros((len(u_knots) - 1) * stride + 1, dtype=np.int64)
    for row in range(len(x)):
        u, v = x[row, 0], x[row, 1]
        tiles[row] = _find_interval(u_knots, u) * stride + _find_interval(v_knots, v)
        offsets[tiles[row] + 1] += 1
    offsets = np.cumsum(offsets)
    order, coords, cursor = np.empty_like(tiles), np.empty((2, len(x))), offsets.copy()
    for row, tile in enumerate(tiles):
        i = cursor[tile]
        cursor[tile] += 1
        order[i] = row
        coords[0, i] = _to_local(u_knots, tile // stride, x[row, 0])
        coords[1, i] = _to_local(v_knots, tile % stride, x[row, 1])
    return offsets, order, coords


@compile_kernel
def sum_moments(
    degrees: Degrees, offsets: Array, order: Array, coords: Array, weights: Array, out: Array
) -> None:
    """Write each tile's weighted Chebyshev moments to ``out`` ``(tile_count, k, k)``."""
    workspace = np.empty((2, np.diff(offsets).max()))
    for tile in range(len(out)):
        span = slice(offsets[tile], offsets[tile + 1])
        rows, u, v = order[span], coords[0, span], coords[1, span]
        current, previous = workspace[0], workspace[1]  # weights times T_p and T_(p-1)
        for i, row in enumerate(rows):
            current[i] = weights[row]
            previous[i] = weights[row] * u[i]
        for p in range(len(degrees)):
            sums = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
            for i in range(len(rows)):
                sums = _add_scaled(sums, current[i], _evaluate_chebyshev(v[i]))
                previous[i] = 2 * u[i] * current[i] - previous[i]
            current, previous = previous, current
            for q in range(len(degrees)):
                out[tile, p, q] = sums[q]


@compile_kernel
def sum_series(
    degrees: Degrees, offsets: Array, order: Array, coords: Array, series: Array, out: Array
) -> None:
    """Evaluate ``series`` ``(tile_count, k, k)`` on each row, into ``out`` ``(row_count,)``."""
    values = np.empty(np.diff(offsets).max())
    for tile in range(len(series)):
        span = slice(offsets[tile], offsets[tile + 1])
        rows, u, v, terms = order[span], coords[0, span], coords[1, span], series[tile]
        for i in range(len(rows)):
            first, second, total = _evaluate_chebyshev(u[i]), _evaluate_chebyshev(v[i]), 0.0
            for p in range(len(degrees)):
                inner = 0.0
                for q in range(len(degrees)):
                    inner += terms[p, q] * second[q]
                total += inner * first[p]
            values[i] = total
        for i, row in enumerate(rows):
            out[row] = values[i]


@compile_kernel
def _find_interval(knots: Array, value: float) -> int:
    """Return the knot interval of ``value``, by branchless binary search."""
    interval, count = 0, len(knots) - 1
    while count > 1:
        half = count // 2
        interval += half * (knots[np.uint64(interval + half)] <= value)
        count -= half
    return interval


@compile_kernel
def _to_local(knots: Array, interval: int, value: float) -> float:
    fraction = (value - knots[interval]) / (knots[interval + 1] - knots[interval])
    return 2 * min(max(fraction, 0.0), 1.0) - 1


@compile_kernel
def _evaluate_chebyshev(t: float) -> Float7:
    second = 2 * t * t - 1
    third = 2 * t * second - t
    return 1.0, t, second, third, 2 * second**2 - 1, 2 * second * third - t, 2 * third**2 - 1


@compile_kernel
def _add_scaled(sums: Float7, weight: float, values: Float7) -> Float7:
    """Return ``sums + weight * values``, unrolled because a tuple stays in registers."""
    return (
        sums[0] + weight * values[0],
        sums[1] + weight * values[1],
        sums[2] + weight * values[2],
        sums[3] + weight * values[3],
        sums[4] + weight * values[4],
        sums[5] + weight * values[5],
        sums[6] + weight * values[6],
    )
