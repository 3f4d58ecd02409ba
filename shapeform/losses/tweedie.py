"""Tweedie deviances with log link and variance ``mean ** power``, including Poisson and gamma."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaln, pdtr, pdtrc, xlogy

from shapeform.arrays import TINY, Array
from shapeform.errors import ConfigError
from shapeform.losses.base import parse_number
from shapeform.losses.links import compute_capped_exp
from shapeform.losses.log_link import CountLoss, LogLinkLoss

_MIN_EXPONENT = -100.0  # so that no positive weight underflows to zero


@dataclass(frozen=True)
class _PowerVarianceLoss(LogLinkLoss):
    power: float = 1.0

    def find_invalid_responses(self, y: Array) -> tuple[Array, str]:
        return (y <= 0, "positive") if self.power == 2 else super().find_invalid_responses(y)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        p = self.power
        if p == 1:
            return 2 * ((np.log(np.maximum(y, TINY)) - eta - 1) * y + compute_capped_exp(eta))
        mu_2p, mu_1p = self._compute_powers(eta)
        if p == 2:
            return 2 * (y * mu_1p + eta - np.log(y) - 1)
        return 2 * (y ** (2 - p) / ((1 - p) * (2 - p)) - y * mu_1p / (1 - p) + mu_2p / (2 - p))

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        if self.power == 1:  # the link is canonical, so the curvature is its own expectation
            return self.compute_information(y, eta)
        mu_2p, mu_1p = self._compute_powers(eta)
        return y * mu_1p - mu_2p, (2 - self.power) * mu_2p + (self.power - 1) * y * mu_1p

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        mu_2p, mu_1p = self._compute_powers(eta)
        return y * mu_1p - mu_2p, mu_2p

    def compute_variance_slope(self, eta: Array) -> Array:
        return np.full(len(eta), self.power)

    def absorb_offset(self, weights: Array, offset: Array) -> Array:
        """The deviance of a total is that of its rate times ``exposure ** (2 - power)``."""
        exponent = (2 - self.power) * (offset - offset.max())
        return np.asarray(weights * np.exp(np.maximum(exponent, _MIN_EXPONENT)))

    def _compute_powers(self, eta: Array) -> tuple[Array, Array | float]:
        """Return ``mu_2p = mean ** (2 - power)`` and ``mu_1p = mean ** (1 - power)``."""
        if self.power == 1:
            return compute_capped_exp(eta), 1.0
        return compute_capped_exp((2 - self.power) * eta), compute_capped_exp(
            (1 - self.power) * eta
        )


@dataclass(frozen=True)
class Tweedie(_PowerVarianceLoss):
    name = "tweedie"

    @classmethod
    def from_text(cls, argument: str | None, text: str) -> Self:
        power = parse_number(argument)
        if not 1 <= power <= 2:
            raise ConfigError(
                f"tweedie needs a number between 1 and 2, as in 'tweedie(1.5)', not {text!r}"
            )
        return cls(power)

    def __str__(self) -> str:
        return f"tweedie({self.power:.15g})"


@dataclass(frozen=True)
class Poisson(_PowerVarianceLoss, CountLoss):
    name = "poisson"
    overdispersion_advice = 'Use loss="negbin", or add re() for a grouping of the rows.'

    def compute_count_cdf(self, counts: Array, eta: Array, trials: Array) -> Array:
        mean = trials * compute_capped_exp(eta)
        return np.array([pdtr(counts, mean), pdtrc(counts, mean)])

    def draw_counts(
        self, means: Array, trials: Array, dispersion: float, rng: np.random.Generator
    ) -> Array:
        """A gamma mixture gives the variance ``dispersion`` times the mean."""
        totals, excess = means * trials, dispersion - 1
        return rng.poisson(rng.gamma(totals / excess, excess) if excess > 0 else totals)

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        return float(weights @ (y * eta - compute_capped_exp(eta) - gammaln(y + 1)))


@dataclass(frozen=True)
class Gamma(_PowerVarianceLoss):
    name = "gamma"
    power: float = 2.0

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        if not dispersion > 0:
            return np.nan
        shape = weights / dispersion
        saturated = xlogy(shape, shape) - shape - gammaln(shape) - np.log(y)
        return float(saturated.sum() - shape @ self.compute_deviance(y, eta) / 2)
