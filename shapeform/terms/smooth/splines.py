"""Clamped B-splines on the unit interval: the marginal basis of a numeric covariate.

The control polygon joins the coefficients at the Greville points. If it is increasing or concave,
so is the spline. The cubics with one interior knot at 0.5 have the Greville points 0, 1/6, 1/2, 5/6
and 1. Coefficients equal to those give the line ``u``. The coefficients 0, 0, 0, 1/3 and 1/2 give a
smooth hinge, whose second derivative is a hat function.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field
from scipy.interpolate import BSpline

from shapeform.arrays import Array
from shapeform.formula.graph import KnotSpacing
from shapeform.terms.axes import Box, IntervalLocator, KnotSelector
from shapeform.terms.curves import Curve, Extrapolation
from shapeform.terms.saved import Floats
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution
from shapeform.terms.smooth.marginal import (
    MarginalBasis,
    MarginalPenalty,
    SavedMarginal,
)
from shapeform.terms.smooth.spline_penalty import build_hinge_penalty, find_uniform_blend

MAX_KNOTS = 300
_MIN_SPACING_RATIO = 1e-3  # relative to the median spacing: a closer knot is dropped


class SavedBSplines(SavedMarginal):
    kind: None = Field(default=None, exclude=True)  # a marginal basis without a kind is this one
    knots: Floats
    degree: int

    def restore(self) -> "BSplineBasis":
        if self.degree not in (1, 3):
            raise ValueError(f"a spline cannot have degree {self.degree}")
        return BSplineBasis(self.knots, self.degree)


@dataclass(frozen=True, eq=False)
class BSplineBasis(MarginalBasis):
    """B-splines of ``degree`` on ``knots`` from 0 to 1, extrapolated linearly outside
    that range.
    """

    knots: Array
    degree: int

    form: ClassVar[type[SavedMarginal]] = SavedBSplines
    name: ClassVar[str] = "cubic splines"

    @classmethod
    def from_distribution(
        cls, distribution: CovariateDistribution, box: Box, axis: int, rule: KnotSpacing
    ) -> Self:
        """Return cubic B-splines for covariate ``axis`` of ``box``, with knots by ``rule`` on its
        ``distribution``. They are linear if the covariate has two values.
        """
        values, weights = distribution.values, distribution.weights
        capped = distribution.cap_weights(rule.count + 2) if rule.rule == "knots" else distribution
        selector = KnotSelector(values, capped.weights, box.start[axis], box.width[axis])
        knots = (selector.select_knots(rule) - box.start[axis]) / box.width[axis]
        if not weights.all():  # a constraint has extended the range beyond the data
            observed = (values[weights > 0] - box.start[axis]) / box.width[axis]
            knots = np.union1d(knots, [observed.min(), observed.max()])
        spacing = np.diff(knots)
        separated = spacing > _MIN_SPACING_RATIO * np.median(spacing)
        separated_from_end = separated[1:] | (knots[2:] < 1)
        interior = knots[1:-1][separated[:-1] & separated_from_end]
        knots = np.concatenate([[0], interior, [1]])
        return cls(knots, 3 if len(selector.unique_values) > 2 else 1).coarsen(MAX_KNOTS)

    @property
    def padded_knots(self) -> Array:
        """The clamped knot vector, in which both endpoints are repeated."""
        return np.concatenate([np.zeros(self.degree), self.knots, np.ones(self.degree)])

    @cached_property
    def abscissae(self) -> Array:
        """The Greville abscissae."""
        return np.convolve(self.padded_knots[1:-1], np.ones(self.degree), "valid") / self.degree

    def compute_nonzeros(self, u: Array) -> tuple[Array, Array]:
        clipped = np.clip(u, 0, 1)
        first = np.minimum(self._locate_intervals(clipped), len(self.knots) - 2)
        index = first.astype(np.intp)  # convert once, not in each take
        offsets = clipped - self.knots.take(index)
        values = self._taylor[-1].take(index, axis=1, mode="clip")
        for coefficients in self._taylor[-2::-1]:
            values *= offsets
            values += coefficients.take(index, axis=1, mode="clip")
        if (excess := u - clipped).any():
            below = np.minimum(excess, 0) / self.abscissae[1]
            above = np.maximum(excess, 0) / (1 - self.abscissae[-2])
            values[:2] += [-below, below]
            values[-2:] += [-above, above]
        return first + np.arange(len(values), dtype=np.int32)[:, None], values

    @cached_property
    def _locate_intervals(self) -> IntervalLocator:
        return IntervalLocator(self.knots)

    @cached_property
    def _taylor(self) -> Array:
        """Taylor coefficients ``(power, spline, interval)`` of the nonzero splines."""
        width, intervals = self.degree + 1, np.arange(len(self.knots) - 1)
        # Splines whose indices differ by a multiple of width have disjoint supports, so each sum
        # equals one spline on each interval.
        coefficients = np.eye(width)[np.arange(len(self.padded_knots) - width) % width]
        sums = BSpline(self.padded_knots, coefficients, self.degree)
        residues = (intervals + np.arange(width)[:, None]) % width
        powers = (sums(self.knots[:-1], k) / math.factorial(k) for k in range(width))
        return np.array([power[intervals, residues] for power in powers])

    def build_penalty(self, u: Array, weights: Array, blend: float) -> MarginalPenalty:
        return build_hinge_penalty(self.abscissae, u, weights, blend)

    def choose_rank_blend(self, u: Array, weights: Array, minimum: float) -> float:
        if self.degree == 1:
            return 0.0
        return max(find_uniform_blend(self.abscissae, self.evaluate_dense(u), u, weights), minimum)

    def make_difference_matrix(self, order: int) -> Array:
        """Return the map from coefficients to control polygon slopes (``order`` 1) or their changes
        (2).
        """
        slopes = np.diff(np.eye(len(self)), axis=0) / np.diff(self.abscissae)[:, None]
        return slopes if order == 1 else np.diff(slopes, axis=0)

    def coarsen(self, knot_count: int) -> Self:
        """Keep at most ``knot_count`` interior knots, evenly spaced by index."""
        interior = self.knots[1:-1]
        if knot_count >= len(interior):
            return self
        indices = np.arange(1, knot_count + 1) * (len(interior) + 1) / (knot_count + 1) - 0.5
        return replace(self, knots=np.concatenate([[0], interior[indices.astype(int)], [1]]))

    def make_refinement_matrix(self, refined: Self) -> Array:
        """Return the map from these coefficients to those on ``refined`` (Boehm's knot insertion)."""
        padded, matrix, degree = self.padded_knots, np.eye(len(self)), self.degree
        for knot in np.setdiff1d(refined.knots, self.knots):
            stop = int(np.searchsorted(padded, knot))
            index = np.arange(stop - degree, stop)
            alpha = ((knot - padded[index]) / (padded[index + degree] - padded[index]))[:, None]
            inserted = alpha * matrix[index] + (1 - alpha) * matrix[index - 1]
            matrix = np.vstack([matrix[: stop - degree], inserted, matrix[stop - 1 :]])
            padded = np.concatenate([padded[:stop], [knot], padded[stop:]])
        return matrix

    def to_curve(
        self, box: Box, axis: int, coefficients: Array, ends: tuple[Extrapolation, Extrapolation]
    ) -> Curve:
        step = int(np.sign(box.width[axis]))
        knots = (box.start[axis] + box.width[axis] * self.padded_knots)[::step]
        spline = BSpline(knots, coefficients[::step], self.degree)
        return Curve.from_spline(axis, spline, np.unique(knots), ends)


class SavedLine(SavedMarginal):
    kind: Literal["line"] = "line"

    def restore(self) -> "LineBasis":
        return LineBasis()


@dataclass(frozen=True, eq=False)
class LineBasis(BSplineBasis):
    """Linear functions on the whole real line, for a covariate with a varying coefficient."""

    knots: Array = field(default_factory=lambda: np.array([0.0, 1.0]))
    degree: int = 1

    form: ClassVar[type[SavedMarginal]] = SavedLine
    domain: ClassVar[tuple[float, float]] = (-math.inf, math.inf)

    def to_curve(
        self, box: Box, axis: int, coefficients: Array, ends: tuple[Extrapolation, Extrapolation]
    ) -> Curve:
        return super().to_curve(box, axis, coefficients, ("tangent", "tangent"))
