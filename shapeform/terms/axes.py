"""Scale a term's covariates to the unit box, select knots, and interpolate on their grid."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from shapeform.arrays import Array
from shapeform.errors import DataError
from shapeform.formula.graph import KnotSpacing, TermSpec

_BUCKET_COUNT, _MAX_LOOKUP_GRID = 32_000, 5_000  # of the interval lookup table
_MIN_LOOKUP_VALUES = 4_000  # for fewer values, building the table costs more than it saves
_KNOT_RTOL = 1e-13  # relative to the range: a knot this close to a value is moved onto it
_QUANTILE_RTOL = 1e-10  # a cumulative weight this far short of a quantile has reached it
_CHUNK_ROWS = 30_000  # sized for the CPU cache


@dataclass(frozen=True)
class Box:
    """The training range of each covariate, as ``start`` and ``width`` (negative if mirrored).

    ``clamped`` ``(2, covariate_count)`` marks the starts and stops at which values are clipped.
    Only models saved by release 0.2.0 have it.
    """

    start: Array
    width: Array
    clamped: Array | None = None

    @classmethod
    def from_covariates(cls, term: TermSpec, x: Array, mirrored: Array | None = None) -> "Box":
        """Return the range of ``x`` ``(row_count, covariate_count)``, reversed where
        ``mirrored``.
        """
        low, high = x.min(axis=0), x.max(axis=0)
        for covariate, a, b in zip(term.covariates, low, high):
            if a == b:
                raise DataError(
                    f"{covariate.label} is constant ({a:g} in every row used), so {term.label} has "
                    "no shape to fit along it"
                )
        if mirrored is None:
            return cls(low, high - low)
        return cls(np.where(mirrored, high, low), np.where(mirrored, low - high, high - low))

    def scale(self, x: Array) -> Array:
        """Map ``x`` ``(row_count, covariate_count)`` to unit-box coordinates."""
        u = (x - self.start) / self.width
        if self.clamped is None:
            return u
        return u.clip(*np.where(self.clamped, [[0], [1]], [[-np.inf], [np.inf]]))

    def get_edges(self, slopes: Array) -> Array:
        """Return ``(4, covariate_count)``: both endpoints and both extrapolation ``slopes``, in
        original units.
        """
        edges = np.vstack([self.start, self.start + self.width, slopes / self.width + 0.0])
        if self.clamped is not None:
            edges[2:] *= 1 - self.clamped
        return np.where(self.width > 0, edges, edges[[1, 0, 3, 2]])

    def scale_knots(self, knots: Sequence[Array]) -> list[Array]:
        """Map each covariate's ``knots`` to unit-box coordinates."""
        return [(k - start) / width for k, start, width in zip(knots, self.start, self.width)]


def make_unbounded_edges(count: int) -> Array:
    """Return the ``Box.get_edges`` array for ``count`` covariates with infinite ranges."""
    return np.outer([-np.inf, np.inf, 0, 0], np.ones(count))


def extrapolate_linearly(u: Array, slopes: Array) -> Array:
    """Return the increment ``(row_count,)`` at scaled points ``u`` outside the unit box, given the
    lower and upper ``slopes`` ``(2, covariate_count)``.
    """
    return np.minimum(u, 0) @ slopes[0] + np.maximum(u - 1, 0) @ slopes[1]


def make_grid_points(grids: Sequence[Array]) -> Array:
    """Return the Cartesian product of ``grids``, ``(point_count, covariate_count)``, in C order."""
    return np.stack(np.meshgrid(*grids, indexing="ij"), axis=-1).reshape(-1, len(grids))


def build_interpolation_matrix(
    grids: Sequence[Array], u: Array, steps: bool = False
) -> sparse.csr_array:
    """Return sparse weights ``(row_count, point_count)`` that interpolate from ``grids`` to ``u``.

    Interpolation is multilinear, also past the last point, or piecewise constant if ``steps``.
    """
    corners, size = 1 if steps else 2 ** len(grids), math.prod(map(len, grids))
    dtype = np.int32 if max(size, len(u) * corners) < 2**31 else np.int64
    columns, weights = np.empty((len(u), corners), dtype=dtype), np.empty((len(u), corners))
    lowers = [
        np.minimum(locate_intervals(g, values), len(g) - 2 + steps) for g, values in zip(grids, u.T)
    ]
    for start in range(0, len(u), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        pairs: list[tuple[Any, Any]] = [(dtype(0), 1.0)]
        for grid, values, lower in zip(grids, u[chunk].T, (c[chunk] for c in lowers)):
            pairs = [(index * len(grid) + lower, weight) for index, weight in pairs]
            if not steps:
                t = (values - grid[lower]) / np.diff(grid)[lower]
                pairs = [pair for i, w in pairs for pair in ((i, w - w * t), (i + 1, w * t))]
        for corner, (index, weight) in enumerate(pairs):
            columns[chunk, corner], weights[chunk, corner] = index, weight
    indptr = np.arange(len(u) + 1, dtype=dtype) * corners
    return sparse.csr_array((weights.ravel(), columns.ravel(), indptr), (len(u), size))


class IntervalLocator:
    """Finds the index of the last point of a sorted ``grid`` at or below each value, or else 0."""

    def __init__(self, grid: Array) -> None:
        self.grid = grid

    def __call__(self, values: Array) -> Array:
        if len(values) < _MIN_LOOKUP_VALUES or len(self.grid) > _MAX_LOOKUP_GRID:
            return self._search(values)
        # Binary search mispredicts most branches; the table resolves nearly every value directly.
        indices = self._table.take(self._get_buckets(values))
        ambiguous = np.flatnonzero(indices < 0)
        indices[ambiguous] = self._search(values[ambiguous])
        return indices

    def _search(self, values: Array) -> Array:
        return np.maximum(np.searchsorted(self.grid, values, side="right") - 1, 0).astype(np.int32)

    def _get_buckets(self, values: Array) -> Array:
        scale = _BUCKET_COUNT / (self.grid[-1] - self.grid[0])
        return ((values - self.grid[0]) * scale).clip(0, _BUCKET_COUNT + 1).astype(np.intp)

    @cached_property
    def _table(self) -> Array:
        """The interval index of each bucket, or -1 if the bucket contains a grid point."""
        buckets = self._get_buckets(self.grid)
        runs = np.diff(buckets, append=_BUCKET_COUNT + 2)
        table = np.repeat(np.arange(len(buckets), dtype=np.int32), runs)
        table[buckets] = -1
        return table


def locate_intervals(grid: Array, values: Array) -> Array:
    """Return the index of the interval of the sorted ``grid`` that contains each of ``values``."""
    return IntervalLocator(grid)(values)


class KnotSelector:
    """Selects knots for one covariate, in original units, ordered from ``start`` along
    ``width``.
    """

    def __init__(self, values: Array, weights: Array, start: float, width: float) -> None:
        self.start, self.width = start, width
        sign = np.sign(width)
        if weights.min() == weights.max():  # sort is several times faster than argsort
            ordered = values if (values[1:] >= values[:-1]).all() else np.sort(values)
            values = ordered[:: int(sign)]
        else:
            order = np.argsort(values * sign, kind="stable")
            values, weights = values[order], weights[order]
        scaled = (values - start) / width
        is_last: Any = np.append(scaled[1:] != scaled[:-1], True)
        is_last = slice(None) if is_last.all() else is_last
        self._scaled, self.unique_values = scaled[is_last], values[is_last]
        self._cum_weights = np.cumsum(weights)[is_last]

    def select_knots(self, spacing: KnotSpacing) -> Array:
        """Return the knots for ``spacing``, including both endpoints."""
        last = len(self.unique_values) - 1
        if spacing.rule == "bins":
            uniform = np.arange(spacing.count + 1) / spacing.count
            nearest = np.minimum(np.searchsorted(self._scaled, uniform - _KNOT_RTOL), last)
            nearest[-1] = last
            close = np.abs(self._scaled[nearest] - uniform) <= _KNOT_RTOL
            knots = np.where(close, self.unique_values[nearest], self.start + uniform * self.width)
            return knots[np.append(True, np.diff(knots) != 0)]
        if spacing.rule == "all" or spacing.count >= len(self.unique_values) - 2:
            return self.unique_values
        probs = np.arange(1, spacing.count + 1) / (spacing.count + 1)
        inner = np.searchsorted(
            self._cum_weights, probs * self._cum_weights[-1] * (1 - _QUANTILE_RTOL)
        )
        return self.unique_values[np.union1d(inner, [0, last])]


def select_term_knots(
    term: TermSpec,
    x: Array,
    weights: Array,
    box: Box,
    within_budget: Callable[[list[int], bool], bool],
    check: Callable[[list[int]], None],
) -> tuple[list[Array], str]:
    """Return the knots for each covariate of ``term.x``, and a description of them.

    The default is every unique value, or else as many quantiles as satisfy
    ``within_budget(knot_counts, is_exact)``. ``check(knot_counts)`` may raise an error.
    """
    axes = [KnotSelector(x[:, j], weights, box.start[j], box.width[j]) for j in range(len(term.x))]
    sizes = [len(axis.unique_values) for axis in axes]
    spacing = term.spacing or (_choose_spacing(sizes, within_budget),) * len(axes)
    check(list(map(_count_max_knots, spacing, sizes)))
    knots = [axis.select_knots(rule) for axis, rule in zip(axes, spacing)]
    if all(chosen is axis.unique_values for chosen, axis in zip(knots, axes)):
        return knots, "exact"
    labels = []
    for covariate, chosen, axis, rule in zip(term.x, knots, axes, spacing):
        inexact = (
            f"{rule.count:,} bins" if rule.rule == "bins" else f"{len(chosen) - 2:,} quantiles"
        )
        labels.append(
            f"{covariate.label}: {'every value' if chosen is axis.unique_values else inexact}"
        )
    return knots, f"{'approximate' if term.spacing else 'thinned'} ({', '.join(labels)})"


def _choose_spacing(
    sizes: list[int], within_budget: Callable[[list[int], bool], bool]
) -> KnotSpacing:
    if within_budget(sizes, True):
        return KnotSpacing("all")

    def exceeds_budget(interior_count: int) -> bool:
        return not within_budget([min(interior_count + 2, size) for size in sizes], False)

    return KnotSpacing("knots", max(bisect(range(1, max(sizes)), False, key=exceeds_budget), 1))


def _count_max_knots(spacing: KnotSpacing, unique_count: int) -> int:
    """Return an upper bound on the number of knots, including both endpoints."""
    if spacing.rule == "bins":
        return spacing.count + 1
    return unique_count if spacing.rule == "all" else min(unique_count, spacing.count + 2)
