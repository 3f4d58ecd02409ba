"""The negative binomial (NB2) loss with log link and variance ``mean + alpha * mean**2``."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, betaln, digamma, expit, polygamma, xlog1py

from shapeform.arrays import Array
from shapeform.losses.links import compute_capped_exp, softplus
from shapeform.losses.log_link import CountLoss

_MIN_OVERDISPERSION = 1e-3  # alpha counts as zero if it inflates no variance by this fraction


@dataclass(frozen=True)
class NegativeBinomial(CountLoss):
    name = "negbin"
    nuisance_name = "alpha"
    nuisance_bounds = 1e-8, 1e4  # the minimum approximates the Poisson model
    alpha: float = 1.0

    def compute_nuisance_derivatives(self, y: Array, eta: Array) -> Array | None:
        """Differentiate in ``1 / alpha`` and rescale, which is exact where the scores sum to 0."""
        mean, size = compute_capped_exp(eta), 1 / self.alpha
        if self.alpha * mean.max() < _MIN_OVERDISPERSION:
            return None
        residual = (y - mean) / (size + mean)
        score = digamma(y + size) - digamma(size) - np.log1p(mean / size) - residual
        curvature = polygamma(1, size) - polygamma(1, y + size)
        curvature -= (mean / size + residual) / (size + mean)
        return size**2 * np.array([-score, size**2 * curvature, residual * mean / (size + mean)])

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        size = 1 / self.alpha
        saturated = xlog1py(y, size / np.where(y > 0, y, 1)) + size * np.log1p(y / size)
        return 2 * (self._compute_mean_terms(y, eta) - saturated)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        score, expected = self.compute_information(y, eta)
        return score, expected * (1 + self.alpha * y) / (1 + self.alpha * compute_capped_exp(eta))

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        mean = compute_capped_exp(eta)
        variance_ratio = 1 + self.alpha * mean
        return (y - mean) / variance_ratio, mean / variance_ratio

    def compute_variance_slope(self, eta: Array) -> Array:
        return 2 - 1 / (1 + self.alpha * compute_capped_exp(eta))

    def compute_count_cdf(self, counts: Array, eta: Array, trials: Array) -> Array:
        size, log_odds = trials / self.alpha, eta + np.log(self.alpha)
        cdf = betainc(size, counts + 1, expit(-log_odds))
        return np.array([cdf, betainc(counts + 1, size, expit(log_odds))])

    def draw_counts(
        self, means: Array, trials: Array, dispersion: float, rng: np.random.Generator
    ) -> Array:
        return rng.poisson(rng.gamma(trials / self.alpha, self.alpha * means))

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        size = 1 / self.alpha
        log_binom = -betaln(size, y + 1) - np.log(size + y)
        return float(weights @ (log_binom - self._compute_mean_terms(y, eta)))

    def _compute_mean_terms(self, y: Array, eta: Array) -> Array:
        """Return minus the log-likelihood terms in ``eta``, without cancellation at large
        counts.
        """
        log_odds = eta + np.log(self.alpha)
        return y * softplus(-log_odds) + softplus(log_odds) / self.alpha
