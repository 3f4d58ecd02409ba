"""Periodic cubic B-splines: the marginal basis of ``cyclic(x, period)``.

Repeating the knots with period 1 gives three more B-splines than knot intervals. The last three are
the first three shifted by a period. If they share coefficients, the function and two derivatives
agree at 0 and 1 (de Boor, "A Practical Guide to Splines", chapter XVI).

The prior is that of a periodic smoothing spline, whose principal components are close to sines and
cosines. Their variances decay as the 4th power of the frequency. A second variance component decays
as the 8th, so that REML can choose a nearly sinusoidal curve.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from scipy import linalg
from scipy.interpolate import BSpline

from shapeform.arrays import Array
from shapeform.formula.graph import KnotSpacing
from shapeform.terms.axes import Box
from shapeform.terms.curves import Curve, Extrapolation
from shapeform.terms.saved import Floats
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution
from shapeform.terms.smooth.marginal import MarginalPenalty, SavedMarginal
from shapeform.terms.smooth.splines import BSplineBasis

_DEGREE = 3
_MIN_INTERVALS = _DEGREE + 1  # with fewer, a B-spline would overlap itself
_MIN_END_SPACING = 0.4  # from 0 and 1, relative to the median spacing: a closer knot is dropped


class SavedCyclicSplines(SavedMarginal):
    kind: Literal["cyclic"] = "cyclic"
    knots: Floats

    def restore(self) -> "CyclicBasis":
        return CyclicBasis(self.knots, _DEGREE)


@dataclass(frozen=True, eq=False)
class CyclicBasis(BSplineBasis):
    """One B-spline for each interval of ``knots``, of which 0 and 1 are the same phase."""

    form: ClassVar[type[SavedMarginal]] = SavedCyclicSplines
    name: ClassVar[str] = "periodic cubic splines"

    @classmethod
    def from_distribution(
        cls, distribution: CovariateDistribution, box: Box, axis: int, rule: KnotSpacing
    ) -> Self:
        values = np.append(distribution.values, [0, box.width[axis]])
        closed = CovariateDistribution.from_rows(values, np.append(distribution.weights, [0, 0]))
        knots = BSplineBasis.from_distribution(closed, box, axis, rule).knots
        is_interior = np.minimum(knots, 1 - knots) > _MIN_END_SPACING * np.median(np.diff(knots))
        knots = np.concatenate([[0], knots[is_interior], [1]])
        if len(knots) <= _MIN_INTERVALS:
            knots = np.linspace(0, 1, _MIN_INTERVALS + 1)
        return cls(knots, _DEGREE)

    @property
    def padded_knots(self) -> Array:
        """The knot vector, continued periodically at both ends."""
        knots = self.knots
        return np.concatenate([knots[-1 - _DEGREE : -1] - 1, knots, knots[1 : 1 + _DEGREE] + 1])

    @cached_property
    def abscissae(self) -> Array:
        return np.convolve(self.padded_knots[1 : -1 - _DEGREE], np.ones(_DEGREE), "valid") / _DEGREE

    def compute_nonzeros(self, u: Array) -> tuple[Array, Array]:
        indices, values = super().compute_nonzeros(u % 1)
        wrapped = np.flatnonzero(indices[-1] >= len(self))
        indices[:, wrapped] %= len(self)
        order = indices[:, wrapped].argsort(axis=0)
        indices[:, wrapped], values[:, wrapped] = indices[order, wrapped], values[order, wrapped]
        return indices, values

    def build_penalty(self, u: Array, weights: Array, blend: float) -> MarginalPenalty:
        spacings = np.diff(self.abscissae, append=self.abscissae[0] + 1)
        widths, identity = (spacings + np.roll(spacings, 1)) / 2, np.eye(len(self))
        slopes = (np.roll(identity, -1, axis=0) - identity) / spacings[:, None]
        slope_changes = slopes - np.roll(slopes, 1, axis=0)
        # The prior covariance is decomposed, as its largest eigenvalues are the accurate ones.
        factor = linalg.pinv(slope_changes / np.sqrt(np.outer(widths, widths)))
        vectors, std = (part[..., :-1] for part in linalg.svd(factor)[:2])
        penalized = vectors * std / std[0] / np.sqrt(widths)[:, None]
        groups, empty = np.array([np.ones(len(std)), (std / std[0]) ** 2]), identity[:, :0]
        return MarginalPenalty(empty, penalized, groups, empty, leading_count=2)

    def choose_rank_blend(self, u: Array, weights: Array, minimum: float) -> float:
        return 0.0

    def coarsen(self, knot_count: int) -> Self:
        """Keep as many functions as clamped splines have with ``knot_count`` interior knots."""
        count = min(knot_count + _MIN_INTERVALS, len(self))
        indices = np.linspace(0, len(self), count + 1).round().astype(int)
        return replace(self, knots=self.knots[indices])

    def to_curve(
        self, box: Box, axis: int, coefficients: Array, ends: tuple[Extrapolation, Extrapolation]
    ) -> Curve:
        period, wrapped = box.width[axis], np.append(coefficients, coefficients[:_DEGREE])
        spline = BSpline(period * self.padded_knots, wrapped, _DEGREE)
        return Curve.from_spline(axis, spline, period * self.knots, ends)
