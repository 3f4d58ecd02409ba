"""Approximate the support of one term's covariates by a polytope and pairwise occupancy grids."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.linalg.design_matrix import iter_chunks

_MAX_PAIRS = 45
_MAX_BINS = 16  # per axis of the occupancy grid
_ROWS_PER_BIN = 6
_ANGLES, _CORNERS = 24, 64
_MARGIN = 0.02  # around the polytope, as a fraction of a covariate's range
_DIGITS = 6  # decimals of a step count that are not rounding error
_DIRECTION_DIGITS = 3  # so that directions which differ by rounding count once
_OUTLIER_FRACTION = 0.005  # of rows that the polytope or grid of the others may exclude


@dataclass(frozen=True)
class CovariateRegion:
    """A bounding polytope and occupancy grids of points in the range ``low`` to ``high``.

    The polytope has support values ``reach`` along ``directions``, and excludes empty corners.
    ``occupied`` marks the nonempty bins for each of ``pairs``, with ``sides`` bins per covariate,
    and detects holes and concavities. Both exclude few points under leave-one-out.
    """

    low: Array
    high: Array
    directions: Array
    reach: Array
    pairs: Array
    sides: Array
    occupied: Array

    @classmethod
    def from_covariates(cls, x: Array, is_nominal: Array) -> "CovariateRegion":
        """Return the region of ``x`` ``(row_count, covariate_count)``.

        The polytope omits the covariates in the mask ``is_nominal``, whose codes have no order.
        """
        d = x.shape[1]
        pairs = np.array(list(combinations(range(d), 2))[:_MAX_PAIRS] or [(0, 0)])
        low, high = x.min(axis=0), x.max(axis=0)
        u, directions = _scale_to_unit(x, low, high), _make_directions(pairs, is_nominal)
        counts = _choose_bin_counts(u, pairs)
        occupied = np.zeros((len(pairs), counts.max(), counts.max()), dtype=bool)
        for grid, bins in zip(occupied, _assign_bins(u, pairs, counts)):
            grid[bins] = True
        return cls(low, high, directions, _compute_support(u, directions), pairs, counts, occupied)

    def is_outside(
        self, x: Array, axes: Sequence[int] | None = None, is_changed: Array | None = None
    ) -> Array:
        """Return whether each row of ``x`` is outside, in the covariates ``axes`` (default all).

        Given the mask ``is_changed``, the other covariates must have a training row's values.
        """
        u, mask = _scale_to_unit(x, self.low, self.high), np.ones(x.shape[1], dtype=bool)
        if axes is not None:
            mask = np.isin(np.arange(x.shape[1]), axes)
        outside = np.any(((x < self.low) | (x > self.high)) & mask, axis=1)
        for indices, columns in self._direction_groups:
            if mask[columns].all() and (is_changed is None or is_changed[columns].any()):
                directions = self.directions[np.ix_(indices, columns)]
                for rows in iter_chunks(len(u), len(indices)):
                    projections = directions @ u[rows].T[columns]
                    outside[rows] |= (projections > self.reach[indices, None] + _MARGIN).any(axis=0)
        pair_bins = _assign_bins(u, self.pairs, self.sides)
        for pair, grid, bins in zip(self.pairs, self.occupied, pair_bins):
            if mask[pair].all():
                outside |= ~grid[bins]
        return np.asarray(outside)

    @cached_property
    def _direction_groups(self) -> list[tuple[Array, Array]]:
        return _group_directions(self.directions)


def _group_directions(directions: Array) -> list[tuple[Array, Array]]:
    """Return the indices of the ``directions`` with each set of nonzero columns, and that set."""
    masks, inverse = np.unique(directions != 0, return_inverse=True, axis=0)
    return [(np.flatnonzero(inverse == i), np.flatnonzero(mask)) for i, mask in enumerate(masks)]


def _scale_to_unit(x: Array, low: Array, high: Array) -> Array:
    return (x - low) / np.where(high > low, high - low, 1)


def _assign_bins(u: Array, pairs: Array, counts: Array) -> list[tuple[Array, Array]]:
    bins = np.clip(u * counts, 0, counts - 1).astype(int)
    return [(bins[:, j], bins[:, k]) for j, k in pairs]


def _make_directions(pairs: Array, is_nominal: Array) -> Array:
    """Return equally spaced directions in the plane of each of ``pairs``, and random diagonals."""
    pairs, count = pairs[~is_nominal[pairs].any(axis=1)], len(is_nominal)
    angles = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
    planar = np.zeros((len(pairs), _ANGLES, count))
    for vectors, (j, k) in zip(planar, pairs):
        vectors[:, j], vectors[:, k] = np.cos(angles), np.sin(angles)
    corners = np.random.default_rng(0).choice([-1.0, 1.0], (_CORNERS, count))
    corners = np.where(is_nominal, 0, corners)[: _CORNERS * (np.sum(~is_nominal) > 2)]
    return np.unique(np.vstack([*planar, corners]).round(_DIRECTION_DIGITS), axis=0)


def _compute_support(u: Array, directions: Array) -> Array:
    """Return the support function at ``directions``, plus a quantile of the
    leave-one-out excess.
    """
    support, margins = np.empty(len(directions)), np.zeros(len(u))
    for indices, columns in _group_directions(directions):
        coordinates = u.T[columns]
        for i in indices:
            projections = directions[i, columns] @ coordinates
            first = projections.argmax()
            support[i], projections[first] = projections[first], projections.min()
            margins[first] = max(margins[first], support[i] - projections.max())
    return support + np.quantile(margins, 1 - _OUTLIER_FRACTION, method="lower")


def _count_steps(column: Array) -> int:
    """Return the distinct value count, or the range in median spacings if that is smaller."""
    values = np.unique(column)
    if len(values) == 1:
        return 1
    return min(len(values), int(round(1 / np.median(np.diff(values)), _DIGITS)) + 1)


def _choose_bin_counts(u: Array, pairs: Array) -> Array:
    """Return the largest bin counts that leave at most ``_OUTLIER_FRACTION`` of rows as
    singletons.
    """
    # Bins finer than an integer covariate's steps would be empty between its values.
    steps = np.array([_count_steps(column) for column in u.T])
    max_count = min((len(u) / _ROWS_PER_BIN) ** (1 / min(u.shape[1], 2)), _MAX_BINS)
    for count in range(int(max_count), 1, -1):
        counts, singleton = np.minimum(steps, count), np.zeros(len(u), dtype=bool)
        for first, second in _assign_bins(u, pairs, counts):
            flat_bin = first * count + second
            singleton |= np.bincount(flat_bin)[flat_bin] == 1
        if singleton.mean() <= _OUTLIER_FRACTION:
            return counts
    return np.ones_like(steps)
