"""The pinball loss of quantile regression (Koenker and Bassett)."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from shapeform.arrays import Array
from shapeform.errors import ConfigError
from shapeform.losses.base import Loss, Strategy, parse_number

_SMOOTHING_WIDTH = 0.3  # empirical smoothing half-width, relative to the mean absolute residual
_ZERO_RTOL = 1e-7  # a smaller residual, relative to the bandwidth, is interpolated by the fit
_LEVEL_ATOL = 1e-9
_MIN_DENSITY = 1e-3  # floor relative to the mean density, which keeps weights positive


@dataclass(frozen=True)
class Quantile(Loss):
    name = "quantile"
    title = "Quantile"
    strategy = Strategy.LINEAR_PROGRAM
    deviance_ratio = 0.5
    rsquared_label, deviance_label = "Pseudo R-squared", "pinball loss"
    summary_groups = ()
    robust = has_bounded_score = True
    level: float = 0.5

    @classmethod
    def from_text(cls, argument: str | None, text: str) -> Self:
        if argument and "," in argument:
            raise ConfigError(f"only shapeform.fit takes several quantiles; give one, not {text!r}")
        tau = parse_number(argument)
        if not 0 < tau < 1:
            raise ConfigError(
                f"quantile needs a number between 0 and 1, as in 'quantile(0.5)', not {text!r}"
            )
        return cls(tau)

    def __str__(self) -> str:
        return f"quantile({self.level:.15g})"

    @property
    def quantile_level(self) -> float:
        return self.level

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        residual = y - eta
        return np.maximum(self.level * residual, (self.level - 1) * residual)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Return the derivatives of a quadratic tangent to the loss, smoothed near zero
        residual.
        """
        residual = y - eta
        width = _SMOOTHING_WIDTH * np.abs(residual).mean() or 1.0
        slope = np.where(residual > 0, self.level, 1 - self.level)
        curvature = slope / np.maximum(np.abs(residual), width) / 2
        return curvature * residual, curvature

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        """Return the score and Powell's kernel estimate of the density at the quantile."""
        residual = y - eta
        width = self._compute_bandwidth(residual)
        is_zero = np.abs(residual) <= _ZERO_RTOL * width
        density = np.exp(-((residual / width) ** 2) / 2) / (width * np.sqrt(2 * np.pi))
        mean = density[~is_zero].mean() if not is_zero.all() else 1 / width
        mean = max(mean, _MIN_DENSITY / (len(y) * width))  # with no row near the fit, it underflows
        density = np.where(is_zero | iid, mean, np.maximum(density, _MIN_DENSITY * mean))
        return np.where(is_zero, 0, self.level - (residual < 0)), density

    def uses_t(self, cov_type: str) -> bool:
        return True

    def compute_pearson_squares(self, y: Array, eta: Array) -> Array:
        return np.full(len(y), np.nan)  # a quantile has no variance function

    def fit_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        return float(np.quantile(y - offset, self.level, weights=weights, method="inverted_cdf"))

    def _compute_bandwidth(self, residual: Array) -> float:
        length = compute_hall_sheather_window(self.level, residual)[1]
        return float(length / 2 or residual.std() or 1.0)


def parse_quantile_levels(text: object) -> list[float]:
    """Return the sorted levels of ``text`` like ``"quantile(0.1, 0.9)"``; else an empty list."""
    match = re.fullmatch(r"\s*quantile\s*\((.*,.*)\)\s*", str(text))
    if match is None:
        return []
    levels = sorted(Quantile.from_text(part, match[0]).level for part in match[1].split(","))
    if np.diff(levels).min() < _LEVEL_ATOL:
        raise ConfigError(f"{text!r} names a level twice")
    return levels


def compute_hall_sheather_window(tau: float, residual: Array) -> tuple[float, float]:
    """Return the probability and the length of the Hall-Sheather window around quantile ``tau``.

    The length comes from the quantiles of ``residual`` ``(row_count,)``, so it adapts to skewness.
    """
    z = ndtri(tau)
    cube = 1.5 * 1.96**2 * np.exp(-(z**2)) / (2 * np.pi) / (2 * z**2 + 1) / len(residual)
    endpoints = np.clip(tau + np.cbrt(cube) * np.array([-1, 1]), 0, 1)
    low, high = np.quantile(residual, endpoints)
    return float(endpoints[1] - endpoints[0]), float(high - low)
