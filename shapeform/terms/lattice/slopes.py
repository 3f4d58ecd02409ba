"""Slopes of a sum of hinge products on the faces of the unit box.

A concave function increases everywhere if it does on the upper face, so these slopes determine
monotonicity, and also the extrapolation that preserves the shape. Throughout, ``knots`` is
``(products, d)``, ``weights`` is ``(products,)`` and ``upper`` selects the face of ``axis``.
"""

import math

import numpy as np
from scipy.sparse.csgraph import connected_components

from shapeform.arrays import Array
from shapeform.errors import SolveError
from shapeform.terms.axes import make_grid_points
from shapeform.terms.lattice import products

_MAX_GRID = 5_000_000


def differentiate_products(knots: Array, axis: int, upper: bool) -> tuple[Array, Array]:
    """Return the mask of products with a slope along ``axis``, and the knots of those slopes."""
    has_slope = ~np.isnan(knots[:, axis]) if upper else knots[:, axis] == 0
    cofactors = knots[has_slope]
    cofactors[:, axis] = np.nan
    return has_slope, cofactors


def evaluate_slopes(knots: Array, axis: int, upper: bool, point: Array) -> Array:
    """Return the slopes ``(products,)`` along ``axis`` at ``point`` ``(d,)`` of a face."""
    has_slope, cofactors = differentiate_products(knots, axis, upper)
    slopes = np.zeros(len(knots))
    slopes[has_slope] = products.evaluate_products(
        cofactors, products.pad_covariates(point[None]), "hinge"
    )[:, 0]
    return slopes


def find_max_slope(knots: Array, weights: Array, axis: int, upper: bool) -> tuple[float, Array]:
    """Return the maximum slope along ``axis`` on a face, and a maximizer ``(d,)``.

    The slope is multilinear between knots, so a grid point attains the maximum. Covariates that
    share no product are searched separately, which for ``s=2`` is all of them.
    """
    has_slope, cofactors = differentiate_products(knots, axis, upper)
    weights, present = weights[has_slope], ~np.isnan(cofactors)
    point = np.zeros(knots.shape[1])
    slope = float(weights[~present.any(axis=1)].sum())
    group = connected_components(present.T @ present)[1]
    for label in np.unique(group[present.any(axis=0)]):
        axes = np.flatnonzero(group == label)
        mask = present[:, axes].any(axis=1)
        grids = [np.union1d(cofactors[present[:, j], j], [0, 1]) for j in axes]
        if math.prod(map(len, grids)) > _MAX_GRID:
            raise SolveError("too many covariates interact to check this shape; lower s")
        grid = make_grid_points(grids)
        sums = products.sum_products(
            cofactors[mask][:, axes], weights[mask], products.pad_covariates(grid), "hinge"
        )
        point[axes], slope = grid[sums.argmax()], slope + float(sums.max())
    return slope, point


def compute_extrapolation_slopes(knots: Array, weights: Array, curvature: Array) -> Array:
    """Return slopes ``(2, d)`` below and above the box that preserve each ``curvature`` sign.

    They are the extreme slopes of each face. A covariate without curvature takes its central slope.
    """
    slopes = np.zeros((2, len(curvature)))
    center = np.full(len(curvature), 0.5)
    for axis, curvature_sign in enumerate(curvature):
        for upper in (False, True):
            sign = curvature_sign if upper else -curvature_sign
            slopes[int(upper), axis] = (
                sign * find_max_slope(knots, sign * weights, axis, upper)[0]
                if sign
                else weights @ evaluate_slopes(knots, axis, upper, center)
            )
    return slopes
