"""The features of one covariate: functions whose coefficients have independent Gaussian priors.

A number gets slopes, and the Karhunen-Loeve expansion of a Brownian motion along its ranks, so the
first few features hold most of the prior variance. A cyclic covariate gets that of a periodic
Brownian bridge, which is close to a Fourier series. A factor gets an indicator for each level. All
have mean zero on the data and bounded values, so a flag that marks one row stays a small effect.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression

from shapeform.arrays import Array
from shapeform.formula.graph import KnotSpacing
from shapeform.terms.axes import KnotSelector
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution
from shapeform.terms.smooth.splines import MAX_KNOTS

MAX_LEVELS = 1_000  # of a factor that get an effect, the most frequent first
_MAX_VALUE_MASS = 1 / 32  # so that a value that many rows share does not take up the rank scale
# Shares of the original units beside the ranks: in the prior's scale, and in the spacing of the
# knots, which puts a few in a long tail. Empirical, as are the next three.
_SCALE_UNIT_SHARE, _KNOT_UNIT_SHARE = 0.05, 0.15
_CURVE_VARIANCE = 0.6  # in an interaction, relative to the slope
_PILOT_VARIANCE, _PILOT_RANGE_POWER = 1.0, 0.7
# The knots of a monotone pilot, and the share of its increase in their spacing.
# A monotone pilot's knots: a third of the covariate's, or this many; its rise's share in their spacing.
_MIN_PILOT_KNOTS, _PILOT_KNOT_SHARE = 8, 0.6
# Each of these makes a typical feature's standard deviation near one.
_SLOPE_SCALE, _FLAG_SCALE, _CURVE_SCALE = 3.0, 2.0, 4.0
_MIN_MASS = 1e-9  # of a knot that only a constraint's domain has added


class Pool(IntEnum):
    """The kinds of variance component. Those of one kind share a hyperprior."""

    RANK_SLOPE = 0
    UNIT_SLOPE = 1
    ROUGH_CURVE = 2
    SMOOTH_CURVE = 3
    LEVELS = 4
    PAIR = 5
    TRIPLE = 6


@dataclass(frozen=True, eq=False)
class Features:
    """A ``table`` ``(knot_count, feature_count)`` of features at ``knots`` with ``masses``.

    In the main effect, ``loadings`` maps each variance component to the features' variances.
    ``interaction_variances`` ``(feature_count,)`` are their relative variances in a product.
    """

    knots: Array
    masses: Array
    table: Array
    loadings: dict[Pool, Array]
    interaction_variances: Array

    @classmethod
    def from_levels(cls, codes: Array, weights: Array, level_count: int) -> Self:
        """Return the centered indicators of a factor. Code -1, an unseen level, gets zeros."""
        masses = np.bincount(codes.astype(int) + 1, weights, level_count + 1) / weights.sum()
        count = min(level_count, MAX_LEVELS) if level_count > 2 else level_count - 1
        levels = np.argsort(-masses, kind="stable")[:count]
        table = np.equal.outer(np.arange(level_count + 1), levels) - masses[levels]
        table[0] = 0
        pool, scale = (Pool.LEVELS, 1.0) if level_count > 2 else (Pool.RANK_SLOPE, _FLAG_SCALE)
        knots, ones = np.arange(-1.0, level_count), np.ones(count)
        return cls(knots, masses, scale * table, {pool: ones}, ones)

    @classmethod
    def from_numbers(
        cls,
        x: Array,
        weights: Array,
        spacing: KnotSpacing | int,
        has_curvature: bool,
        period: float = 0.0,
    ) -> Self:
        """Return the features of the values ``x`` on the knots of ``spacing``, or on that many.

        A curvature refers to the original units, so its prior does too. With a ``period``, ``x``
        holds phases, and the features agree at 0 and ``period``.
        """
        if not np.ptp(x):
            return cls(np.arange(2.0), np.full(2, 0.5), np.zeros((2, 0)), {}, np.zeros(0))
        if period:
            x, weights = np.append(x, [0, period]), np.append(weights, [0, 0])
        distribution = CovariateDistribution.from_rows(x, weights)
        values, masses = distribution.values, distribution.weights / weights.sum()
        units, ranks = (values - values[0]) / np.ptp(values), _compute_ranks(masses)
        if isinstance(spacing, KnotSpacing):
            ends = values[[0, -1]]
            selector = KnotSelector(values, masses, values[0], np.ptp(values))
            knots = np.union1d(selector.select_knots(spacing).clip(*ends), ends)
            knots = knots[spread_indices(len(knots), MAX_KNOTS)]
        else:
            blend = _blend_scales(ranks, units, _KNOT_UNIT_SHARE)
            indices = np.unique(blend.searchsorted(np.linspace(0, 1, spacing)))
            knots = values[indices] if len(values) > spacing else values
        positions = np.interp(values, knots, np.arange(len(knots)))
        lower = np.minimum(positions.astype(int), len(knots) - 2)
        shares = np.append(masses * (lower + 1 - positions), masses * (positions - lower))
        knot_masses = np.bincount(np.append(lower, lower + 1), shares).clip(_MIN_MASS)
        if period:
            return cls._from_phases(knots, knot_masses)
        scale = units if has_curvature else _blend_scales(ranks, units, _SCALE_UNIT_SHARE)
        return cls._from_scale(knots, knot_masses, np.interp(knots, values, scale))

    @classmethod
    def _from_phases(cls, knots: Array, masses: Array) -> Self:
        """The first sine and cosine replace the slope."""
        phases, merged = knots[:-1] / knots[-1], np.append(masses[0] + masses[-1], masses[1:-1])
        distances = np.abs(phases[:, None] - phases)
        curves = _expand_kernel(distances * (distances - 1), merged, np.ones((len(phases), 1)))
        eigenvalues, is_leading = merged @ curves**2, np.arange(curves.shape[1]) < 2
        loadings = {Pool.RANK_SLOPE: 1.0 * is_leading} if is_leading.any() else {}
        if not is_leading.all():
            loadings[Pool.ROUGH_CURVE] = 1.0 - is_leading
            loadings[Pool.SMOOTH_CURVE] = ~is_leading * eigenvalues / eigenvalues[2]
        table = _CURVE_SCALE * np.vstack([curves, curves[:1]])
        return cls(knots, masses, table, loadings, np.where(is_leading, 1, _CURVE_VARIANCE))

    @classmethod
    def _from_scale(cls, knots: Array, masses: Array, scale: Array) -> Self:
        slopes = np.column_stack([scale, (knots - knots[0]) / np.ptp(knots)])
        slopes -= masses @ slopes
        if len(knots) == 2:
            ones = np.ones(1)
            return cls(knots, masses, _FLAG_SCALE * slopes[:, :1], {Pool.RANK_SLOPE: ones}, ones)
        line = np.column_stack([np.ones(len(scale)), scale])
        curves = _expand_kernel(-np.abs(scale[:, None] - scale), masses, line)
        table = np.hstack([_SLOPE_SCALE * slopes, _CURVE_SCALE * curves])
        eigenvalues, slope_loadings = masses @ curves**2, np.eye(2, table.shape[1])
        loadings = {
            Pool.RANK_SLOPE: slope_loadings[0],
            Pool.UNIT_SLOPE: slope_loadings[1],
            Pool.ROUGH_CURVE: 1 - slope_loadings.sum(axis=0),
            # Squared eigenvalues decay like those of a cubic smoothing spline.
            Pool.SMOOTH_CURVE: np.append([0, 0], eigenvalues / eigenvalues[0]),
        }
        variances = loadings[Pool.RANK_SLOPE] + _CURVE_VARIANCE * loadings[Pool.ROUGH_CURVE]
        return cls(knots, masses, table, loadings, variances)

    @property
    def main_count(self) -> int:
        """The number of features that the main effect can have."""
        return max(map(len, self.loadings.values()), default=0)

    @cached_property
    def mean_squares(self) -> Array:
        return np.asarray(self.masses @ self.table**2)

    @cached_property
    def ranking(self) -> tuple[Array, Array]:
        """The features that can interact, by decreasing prior mean square; and those squares."""
        squares = self.interaction_variances * self.mean_squares
        order = np.argsort(-squares, kind="stable")[: np.count_nonzero(squares)]
        return order, squares[order]

    def with_pilot(self, curve: Array) -> Self:
        """Add the fitted main effect ``curve`` ``(knot_count,)`` as a feature for interactions.

        Through it a factor of many levels interacts in one column.
        """
        if self.main_count < 2 or not np.ptp(curve):
            return self
        # Scaling by the standard deviation alone would make a spike's products extreme.
        std, extent = np.sqrt(self.masses @ curve**2), np.ptp(curve) / 2
        scale = std ** (1 - _PILOT_RANGE_POWER) * extent**_PILOT_RANGE_POWER
        variances = np.append(self.interaction_variances, _PILOT_VARIANCE)
        table = np.column_stack([self.table, curve / scale])
        return replace(self, table=table, interaction_variances=variances)

    def with_monotone_pilot(self, curve: Array) -> Self:
        """Replace the features for interactions by a few linear splines of the increasing main
        effect ``curve`` ``(knot_count,)``.

        Where a monotone function is flat on average it is flat everywhere, and so are these. Any
        others would have to be cancelled there by many constraints.
        """
        curve = isotonic_regression(curve, weights=self.masses).x
        table, variances = self.table, np.zeros(self.table.shape[1])
        if np.ptp(curve):
            scale = (curve - curve[0]) / np.ptp(curve)
            blend = _blend_scales(np.cumsum(self.masses) - self.masses[0], scale, _PILOT_KNOT_SHARE)
            count = max(len(scale) // 3, _MIN_PILOT_KNOTS)
            indices = np.interp(np.linspace(0, 1, count), blend, np.arange(len(scale)))
            breaks = np.unique(scale[indices.round().astype(int)])
            hats = np.array([np.interp(scale, breaks, unit) for unit in np.eye(len(breaks))]).T
            coarse = self._from_scale(breaks, self.masses @ hats, breaks)
            table = np.hstack([table, hats @ coarse.table])
            variances = np.append(variances, coarse.interaction_variances)
        return replace(self, table=table, interaction_variances=variances)


def spread_indices(count: int, max_count: int) -> Array:
    """Return at most ``max_count`` evenly spaced indices below ``count``, with both ends."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def _compute_ranks(masses: Array) -> Array:
    """Return a rank for each distinct value. A gap is the geometric mean of the adjacent masses,
    so the gap beside a spike is small and the function cannot jump there.
    """
    capped = masses.clip(_MIN_MASS, _MAX_VALUE_MASS)
    return np.append(0, np.cumsum(np.sqrt(capped[1:] * capped[:-1])))


def _blend_scales(ranks: Array, units: Array, unit_share: float) -> Array:
    blend = (1 - unit_share) * ranks + unit_share * units
    return np.asarray(blend / blend[-1])


def _expand_kernel(kernel: Array, masses: Array, trend: Array) -> Array:
    """Return the principal components ``(knot_count, knot_count - trend_count)`` of a process with
    the covariance ``kernel``, without its least squares fit on the columns of ``trend``, each times
    its standard deviation.
    """
    roots = np.sqrt(masses)
    span = np.linalg.qr(roots[:, None] * trend)[0]
    kernel = kernel * roots * roots[:, None]
    kernel -= span @ (span.T @ kernel)
    kernel -= (kernel @ span) @ span.T
    eigenvalues, vectors = np.linalg.eigh(kernel)
    components = np.asarray(vectors * np.sqrt(eigenvalues.clip(0)) / roots[:, None])
    return components[:, : trend.shape[1] - 1 : -1]
