"""Huber's (1964) loss: quadratic up to 1.345 times a scale, and linear beyond.

The scale is the normalized median absolute residual (MAD), in the units of the response. The score
is the residual clipped at that threshold. Divided by the fraction of rows within the threshold, it
gives Huber's pseudo-observations, to which least squares inference applies (Huber, 1981, 7.10).
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import ndtri

from shapeform.arrays import Array
from shapeform.losses.base import Loss
from shapeform.tolerances import CANCELLATION_RTOL

_TUNING_CONSTANT = 1.345  # 95% efficiency under normal errors
# The MAD is zero if half the rows are fitted exactly. This floor, relative to the response's
# spread, then gives the limit of the fit, which is median regression.
_MIN_SCALE_RATIO = 1e-6
# Beyond the threshold the curvature is zero. This fraction of the majorizer's keeps steps finite.
_TAIL_CURVATURE_RATIO = 1e-6


@dataclass(frozen=True)
class Huber(Loss):
    name = "huber"
    title = "Robust"
    rsquared_label, deviance_label = "Pseudo R-squared", "Huber loss"
    summary_groups = ()
    has_bounded_score = has_scale = True
    nuisance_name = "scale"
    nuisance_bounds = 1e-100, 1e100
    scale: float = np.nan
    # The row weights of the inlier rate, which `profile` sets. None means equal weights.
    weights: Array | None = field(default=None, repr=False, compare=False)

    @property
    def eta_unit(self) -> float:
        return self.scale

    @property
    def min_score_variance(self) -> float:
        """Half of the absolute residuals are at least their median."""
        return 0.0 if self.given else float(ndtri(0.75) * self.scale) ** 2 / 2

    @property
    def threshold(self) -> float:
        return _TUNING_CONSTANT * self.scale

    def profile(self, y: Array, eta: Array, weights: Array) -> Self:
        return replace(self, weights=weights)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        score = self._compute_score(y, eta)
        return score * (2 * (y - eta) - score)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        majorizer = self.compute_majorizer(y, eta)
        curvature = np.where(majorizer < 1, _TAIL_CURVATURE_RATIO * majorizer, 1)
        return self._compute_score(y, eta), curvature

    def compute_majorizer(self, y: Array, eta: Array) -> Array:
        return self.threshold / np.maximum(np.abs(y - eta), self.threshold)

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        return self._compute_score(y, eta), np.full(len(y), self._compute_inlier_rate(y, eta))

    def compute_pearson_squares(self, y: Array, eta: Array) -> Array:
        return (self._compute_score(y, eta) / self._compute_inlier_rate(y, eta)) ** 2

    def compute_std_err_factor(self, y: Array, eta: Array, edf: float) -> float:
        """Return Huber's (1973) small-sample factor ``K``."""
        return 1 + edf / len(y) * (1 / self._compute_inlier_rate(y, eta) - 1)

    def fit_scale(self, y: Array, eta: Array, weights: Array, edf: float = 0.0) -> Self:
        """Return the loss with the MAD of the leave-one-out residuals, approximated from ``edf`` as
        in generalized cross-validation. Unlike the residuals, they do not vanish under interpolation.
        """
        if self.given:
            return self
        scale = _compute_median(np.abs(y - eta), weights) / ndtri(0.75) / (1 - edf / len(y))
        deviations = np.abs(y - np.median(y))
        spread = np.median(deviations[deviations > 0]) if deviations.any() else abs(y[0]) or 1.0
        # Zero is a spurious root if most responses are equal, so the iteration starts above it.
        floor = spread * (1 if np.isnan(self.scale) else _MIN_SCALE_RATIO)
        return self.with_nuisance(float(max(scale, floor)))

    def approximate_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        return _compute_median(y - offset, weights)

    def fit_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        median = self.approximate_intercept(y, offset, weights)
        values = (y - offset - median) / self.threshold  # the root is within 1 of their median
        ridge = CANCELLATION_RTOL * weights.sum()  # picks the median if the loss is flat there
        root = brentq(lambda c: weights @ (values - c).clip(-1, 1) - c * ridge, -2, 2)
        return float(median + root * self.threshold)

    def _compute_score(self, y: Array, eta: Array) -> Array:
        return np.clip(y - eta, -self.threshold, self.threshold)

    def _compute_inlier_rate(self, y: Array, eta: Array) -> float:
        """Return the weighted fraction of rows within the threshold, at least ``1 / len(y)``."""
        is_inlier = np.abs(y - eta) <= self.threshold
        return max(float(np.average(is_inlier, weights=self.weights)), 1 / len(y))


def _compute_median(values: Array, weights: Array) -> float:
    """Return the weighted median of ``values``, or the midpoint if it is not unique."""
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    targets = cumulative[-1] / 2 * (1 + CANCELLATION_RTOL * np.array([-1, 1]))
    return float(values[order[cumulative.searchsorted(targets)]].mean())
