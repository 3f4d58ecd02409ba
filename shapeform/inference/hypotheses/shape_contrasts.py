"""Finite-difference stencils whose weighted sums are nonpositive under a declared shape.

A concave curve lies above its chords, so its values at 0, 1 and 3 have the weights 2/3, -1 and
1/3.
"""

from collections.abc import Iterator
from itertools import combinations, product

import numpy as np

from shapeform.arrays import Array
from shapeform.formula import TermSpec

# Quantiles: along a covariate, of another covariate beside it, and at the ends of a diagonal.
_GRID_QUANTILES, _SIDE_QUANTILES, _CORNER_QUANTILES = (
    np.linspace(0.02, 0.98, 7),
    (0.2, 0.8),
    (0.1, 0.9),
)
_MAX_INTERACTIONS = 4  # other covariates along which a shape may change


def iter_stencils(term: TermSpec, x: Array) -> Iterator[tuple[Array, Array, str]]:
    """Yield points ``(point_count, covariate_count)`` at quantiles of ``x``, their weights, and
    the names of the covariates along which they differ.
    """
    names = [node.caption for node in term.covariates]
    median, sides = np.median(x, axis=0), np.quantile(x, _SIDE_QUANTILES, axis=0)
    for j in np.flatnonzero(term.level_counts).tolist():  # an interpolated code is not a level
        median[j], sides[:, j] = median[j].round(), sides[:, j].round()
    interacts = term.s > 1 or term.traits.has_joint_curvature
    for j, (curvature, direction) in enumerate(zip(term.curvature, term.direction)):
        others = [k for k in range(x.shape[1]) if k != j and interacts]
        for values, weights in _iter_differences(x[:, j], curvature, direction):
            points = _replace_coordinate(np.tile(median, (len(values), 1)), j, values)
            yield points, weights, names[j]
            for k in others[:_MAX_INTERACTIONS]:
                low, high = (_replace_coordinate(points, k, side) for side in sides[:, k])
                yield from ((low, weights, names[j]), (high, weights, names[j]))
                # tc's curvature, and em's increments, grow in magnitude along every other covariate.
                if term.traits.has_total_shape and (
                    term.traits.is_piecewise_constant or len(values) == 3
                ):
                    sign = term.direction[k] if term.traits.is_piecewise_constant else 1
                    mixed = sign * np.append(weights, -weights)
                    yield np.vstack([high, low]), mixed, f"{names[j]} and {names[k]}"
    if term.traits.has_joint_curvature:
        low, high = np.quantile(x, _CORNER_QUANTILES, axis=0)
        for (j, k), step in product(combinations(range(x.shape[1]), 2), (1, -1)):
            points = np.tile(median, (3, 1))
            points[:, j] = np.linspace(low[j], high[j], 3)
            points[:, k] = np.linspace(low[k], high[k], 3)[::step]
            yield (
                points,
                term.curvature[0] * np.array([-0.5, 1, -0.5]),
                f"{names[j]} and {names[k]}",
            )


def _iter_differences(
    column: Array, curvature: int, direction: int
) -> Iterator[tuple[Array, Array]]:
    """Yield values of ``column`` and weights: pairs for ``direction``, triples for
    ``curvature``.
    """
    grid = np.unique(np.quantile(column, _GRID_QUANTILES, method="nearest"))
    if direction:
        for pair in combinations(grid, 2):
            yield np.array(pair), direction * np.array([1.0, -1.0])
    if curvature:
        coarse = grid[::2] if len(grid) == len(_GRID_QUANTILES) else grid
        for a, b, c in combinations(coarse, 3):
            yield np.array([a, b, c]), curvature * np.array([b - c, c - a, a - b]) / (c - a)


def _replace_coordinate(points: Array, axis: int, values: Array) -> Array:
    result = points.copy()
    result[:, axis] = values
    return result
