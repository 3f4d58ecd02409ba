"""Evaluate tensor products of hinges, steps or linear factors, one factor per covariate.

Each row of ``knots`` ``(products, d)`` defines one product; NaN omits a covariate.
"""

import math
from typing import Literal

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.axes import build_interpolation_matrix, make_grid_points

Factor = Literal["hinge", "step", "line"]
_CHUNK_SIZE = 60_000  # entries at a time, so that the passes below stay in the processor's cache
_MIN_TABLE_ROWS, _ROWS_PER_POINT = 20_000, 5  # above both, tabulation is the cheaper method


def pad_covariates(u: Array) -> Array:
    """Return ``u`` ``(rows, d)`` as ``(d + 1, rows)``, with a row of ones for absent factors."""
    padded = np.empty((u.shape[1] + 1, len(u)))
    padded[:-1], padded[-1] = u.T, 1
    return padded


def evaluate_products(knots: Array, padded: Array, factor: Factor) -> Array:
    """Return the products ``(products, rows)`` at ``knots`` of ``padded`` ``(d + 1, rows)``."""
    out = np.empty((len(knots), padded.shape[1]))
    axes, offsets = _pack_factors(knots)
    step = max(1, _CHUNK_SIZE // max(1, padded.shape[1]))
    for start in range(0, len(knots), step):
        chunk = slice(start, start + step)
        _fill_products(out[chunk], axes[chunk], offsets[chunk], padded, factor)
    return out


def sum_products(knots: Array, weights: Array, padded: Array, factor: Factor) -> Array:
    """Return the sum ``(rows,)`` of the products at ``knots`` under ``weights`` ``(products,)``.

    If ``padded`` ``(d + 1, rows)`` is large, the sum is tabulated on the knots of each covariate
    subset and interpolated.
    """
    out, present = np.zeros(padded.shape[1]), ~np.isnan(knots)
    pending = np.ones(len(knots), dtype=bool)
    tabulated = len(out) > _MIN_TABLE_ROWS and factor != "line"
    subsets = sorted(np.unique(present, axis=0), key=sum, reverse=True) if tabulated else []
    for subset in subsets:
        selected = pending & ~present[:, ~subset].any(axis=1)
        subset_knots = knots[selected][:, subset]
        grids = [np.union1d(column[~np.isnan(column)], [-1, 2]) for column in subset_knots.T]
        corners, points = 2 ** len(grids), math.prod(map(len, grids))
        if selected.sum() > 2 * corners and 0 < points < len(out) / _ROWS_PER_POINT:
            table = _sum_directly(
                subset_knots, weights[selected], pad_covariates(make_grid_points(grids)), factor
            )
            for start in range(0, len(out), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                rows = padded[:-1][subset, chunk].T
                out[chunk] += build_interpolation_matrix(grids, rows, factor == "step") @ table
            pending &= ~selected
    return out + _sum_directly(knots[pending], weights[pending], padded, factor)


def _sum_directly(knots: Array, weights: Array, padded: Array, factor: Factor) -> Array:
    out = np.zeros(padded.shape[1])
    axes, offsets = _pack_factors(knots)
    step = max(256, _CHUNK_SIZE // max(1, len(knots)))
    for start in range(0, len(out) if len(knots) else 0, step):
        rows = padded[:, start : start + step]
        values = np.empty((len(knots), rows.shape[1]))
        _fill_products(values, axes, offsets, rows, factor)
        out[start : start + step] = weights @ values
    return out


def _pack_factors(knots: Array) -> tuple[Array, Array]:
    """Each product's covariates and knots, packed to the left."""
    absent = np.isnan(knots)
    width = max(1, knots.shape[1] - int(absent.sum(axis=1).min(initial=knots.shape[1])))
    axes = np.argsort(absent, axis=1, kind="stable")[:, :width]
    offsets = knots[np.arange(len(knots))[:, None], axes]
    absent_slot = np.isnan(offsets)
    return np.where(absent_slot, knots.shape[1], axes), np.where(absent_slot, 0, offsets)


def _fill_products(out: Array, axes: Array, offsets: Array, padded: Array, factor: Factor) -> None:
    for slot in range(axes.shape[1]):
        values = np.take(padded, axes[:, slot], axis=0, out=None if slot else out, mode="clip")
        values -= offsets[:, slot, None]
        if factor == "hinge":
            np.maximum(values, 0, out=values)
        elif factor == "step":
            np.greater_equal(values, 0, out=values)
        if slot:
            out *= values
