"""Maximize a difference of concave functions on a box, by branch and bound (DC programming).

The first lies below its tangent at a box's center. The tangent minus the second is convex, so a
corner maximizes it. That bounds the difference, and bisection reduces the error fourfold.
"""

from collections.abc import Callable
from itertools import product

import numpy as np

from shapeform.arrays import Array

_STEP = 1e-6  # of each range, for the tangent's slopes
_MAX_POINTS = 2_000_000  # per iteration; above this the bound is not refined
_PEAK_RTOL = 0.1  # accuracy of a maximum, relative to its excess over the floor
_MAX_MAXIMIZERS, _TILES = 20, 8  # in total, and tiles per axis with at most one maximizer each

Concave = Callable[[Array], Array]


def maximize_difference(
    first: Concave, second: Concave, limits: Array, floor: float, atol: float
) -> tuple[float, Array]:
    """Return a bound on ``first - second`` within ``limits`` ``(2, d)``, and maximizers ``(n, d)``.

    The bound is at least ``floor``, and is refined to at most the accuracy ``atol``.
    """
    count, widths = limits.shape[1], limits[1] - limits[0]
    corners, axes = np.array(list(product((-0.5, 0.5), repeat=count))), np.eye(count)

    def evaluate(function: Concave, u: Array) -> Array:
        return function(limits[0] + widths * u.reshape(-1, count)).reshape(u.shape[:-1])

    center, size = np.full((1, count), 0.5), np.ones(count)
    points, values, bound = np.zeros((0, count)), np.zeros(0), floor
    while len(center):
        up, down = (evaluate(first, center[:, None] + sign * _STEP * axes) for sign in (1, -1))
        tangents = evaluate(first, center)[:, None] + (up - down) / (2 * _STEP) @ (size * corners).T
        vertices = center[:, None] + size * corners
        lower = evaluate(second, vertices)
        upper, argmax = (tangents - lower).max(axis=1), (tangents - lower).argmax(axis=1)
        boxes = np.arange(len(center))
        candidates = vertices[boxes, argmax]
        values = np.append(values, evaluate(first, candidates) - lower[boxes, argmax])
        points = np.vstack([points, candidates])

        cutoff = max(floor, values.max() + max(atol, _PEAK_RTOL * (values.max() - floor)))
        active = (upper > cutoff) & (vertices.size < _MAX_POINTS * count)
        bound = upper[~active].max(initial=bound)
        half = size * axes[size.argmax()] / 2
        center = np.vstack([center[active] - half / 2, center[active] + half / 2])
        size = size - half
    return float(bound), limits[0] + widths * _select_separated(points, values, floor)


def _select_separated(points: Array, values: Array, floor: float) -> Array:
    """Return the best of ``points``, and the best above ``floor`` in each other tile."""
    order = np.argsort(-values, kind="stable")[: max(np.count_nonzero(values > floor), 1)]
    firsts = np.unique(np.round(points[order] * _TILES), axis=0, return_index=True)[1]
    return points[order[np.sort(firsts)[:_MAX_MAXIMIZERS]]]
