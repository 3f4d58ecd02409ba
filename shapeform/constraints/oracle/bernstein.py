"""Maximize polynomials on the unit box by branch and bound in the Bernstein basis.

A polynomial is bounded by its largest Bernstein coefficient, and equals the coefficients at the
corners. Bisection reduces the bound's error fourfold, which gives a certified maximum.
"""

from functools import cache
from itertools import product

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import comb

from shapeform.arrays import Array

_MAX_ENTRIES = 20_000_000  # coefficients of the active boxes
_MAX_BISECTIONS = 200


@cache
def get_chebyshev_points(degree: int) -> Array:
    """Return ``degree + 1`` Chebyshev points, all interior to [0, 1] and so clear of jumps."""
    return (chebyshev.chebpts1(degree + 1) + 1) / 2


@cache
def get_chebyshev_transform(degree: int) -> Array:
    """Return the matrix from values at the Chebyshev points to coefficients of ``degree``."""
    return np.linalg.inv(chebyshev.chebvander(2 * get_chebyshev_points(degree) - 1, degree))


def compute_slope_weights(degree: int, x: Array) -> Array:
    """Return the map ``(len(x), degree + 1)`` from Chebyshev-point values to slopes at ``x``."""
    slopes = 2 * chebyshev.chebder(get_chebyshev_transform(degree))
    return chebyshev.chebvander(2 * x - 1, degree - 1) @ slopes


def estimate_remainder(values: Array, axis: int) -> Array:
    """Estimate the interpolation error of ``values`` along ``axis`` by the last two
    coefficients.
    """
    last = get_chebyshev_transform(values.shape[axis] - 1)[-2:]
    return np.abs(_apply_along(last, values, axis)).sum(axis=axis)


def compute_coefficients(values: Array) -> Array:
    """Return Bernstein coefficients of Chebyshev-point ``values``; both are ``(boxes, n, ...)``."""
    for axis, count in enumerate(values.shape[1:], 1):
        t, k = get_chebyshev_points(count - 1)[:, None], np.arange(count)
        basis = comb(count - 1, k) * t**k * (1 - t) ** k[::-1]
        values = _apply_along(np.linalg.inv(basis), values, axis)
    return values


def maximize_polynomials(
    coefficients: Array, atol: float, per_box: bool = False
) -> tuple[Array, Array, float]:
    """Return the best value ``(boxes,)``, its location ``(boxes, d)`` and a global upper bound.

    ``coefficients`` is ``(boxes, n, ...)``. The global maximum is found to ``atol``, or with
    ``per_box`` that of each box.
    """
    count, width = len(coefficients), coefficients.ndim - 1
    corners = np.array(list(product((0, 1), repeat=width)))
    best, argmax = np.full(count, -np.inf), np.zeros((count, width))
    origin, start, size = np.arange(count), np.zeros((count, width)), np.ones((count, width))
    bound = -np.inf
    for _ in range(_MAX_BISECTIONS):
        corner_values = coefficients[(slice(None), *(-corners.T))]
        value, corner = corner_values.max(axis=1), corners[corner_values.argmax(axis=1)]
        np.maximum.at(best, origin, value)
        is_best = value == best[origin]
        argmax[origin[is_best]] = (start + size * corner)[is_best]
        upper = coefficients.reshape(len(origin), -1).max(axis=1)
        active = upper > (best[origin] if per_box else best.max()) + atol
        bound = max(bound, upper[~active].max(initial=-np.inf))
        if not active.any() or active.sum() * coefficients[0].size > _MAX_ENTRIES:
            break
        boxes = start[active], size[active]
        coefficients, parent, start, size = _bisect_boxes(coefficients[active], *boxes)
        origin = origin[active][parent]
    return best, argmax, float(max(bound, upper.max()))


def _bisect_boxes(coefficients: Array, start: Array, size: Array) -> tuple[Array, ...]:
    """Bisect each box along its most curved axis. Return coefficients, parents, starts and
    sizes.
    """
    curvatures = [
        np.abs(np.diff(coefficients, 2, axis)).max(tuple(range(1, coefficients.ndim)), initial=0)
        for axis in range(1, coefficients.ndim)
    ]
    chosen, halves = np.argmax(curvatures, axis=0), []
    for axis in np.unique(chosen):
        boxes, k = np.flatnonzero(chosen == axis), np.arange(coefficients.shape[axis + 1])
        lower = comb(k[:, None], k) / 2.0 ** k[:, None]  # de Casteljau's rule
        step = size[boxes] * (np.arange(size.shape[1]) == axis) / 2
        for side, matrix in enumerate((lower, lower[::-1, ::-1])):
            half = _apply_along(matrix, coefficients[boxes], axis + 1)
            halves.append((half, boxes, start[boxes] + side * step, size[boxes] - step))
    return tuple(map(np.concatenate, zip(*halves)))


def _apply_along(matrix: Array, values: Array, axis: int) -> Array:
    return np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)
