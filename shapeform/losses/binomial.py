"""Binomial deviance for binary responses and proportions, with a logit, probit or cloglog link."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, erfcx, exprel, gammaln, log_ndtr, xlogy

from shapeform.arrays import TINY, Array
from shapeform.losses.base import Loss, is_count
from shapeform.losses.links import (
    CLOGLOG,
    LOGIT,
    PROBIT,
    compute_capped_exp,
    compute_logistic_pair,
    softplus,
)

_MIN_BETA_SIZE = 1e-3  # at which a row's trials nearly always have the same outcome


@dataclass(frozen=True)
class Binomial(Loss):
    name = "binomial"
    link = LOGIT
    is_mean_sufficient = True
    dispersion = 1.0
    has_outcome_intervals = False
    has_conditional_likelihood = has_marginal_likelihood = True

    def find_invalid_responses(self, y: Array) -> tuple[Array, str]:
        return (y < 0) | (y > 1), "between 0 and 1"

    def get_trial_counts(self, y: Array, weights: Array) -> Array | None:
        if is_count(y):
            return np.ones(len(y))
        # Proportions are often rounded, but their trials are not.
        return weights if is_count(weights) and weights.max() > 1 else None

    def count_observations(self, y: Array, weights: Array) -> Array:
        trials = self.get_trial_counts(y, weights)
        return np.ones(len(y)) if trials is None else trials

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return 2 * (softplus(eta) - y * eta + compute_saturated_log_likelihood(y))

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        p, q = compute_logistic_pair(eta)
        return y * q - (1 - y) * p, p * q

    def compute_variance_slope(self, eta: Array) -> Array:
        # Under any link, the log variance is the sum of the two outcomes' log-likelihoods.
        return 2 * self.compute_derivatives(np.full(len(eta), 0.5), eta)[0]

    def compute_count_cdf(self, counts: Array, eta: Array, trials: Array) -> Array:
        p, q = (np.exp(-self.compute_deviance(np.full(len(eta), y), eta) / 2) for y in (1, 0))
        failures = np.maximum(trials - counts, 1)
        tails = betainc(failures, counts + 1, q), betainc(counts + 1, failures, p)
        return np.where(counts < trials.round(), tails, [[1.0], [0.0]])

    def draw_counts(
        self, means: Array, trials: Array, dispersion: float, rng: np.random.Generator
    ) -> Array:
        """A beta mixture gives ``dispersion`` times the binomial variance, as far as it can."""
        if dispersion > 1:
            sizes = np.maximum((trials - dispersion) / (dispersion - 1), _MIN_BETA_SIZE)
            means = rng.beta(sizes * means + TINY, sizes * (1 - means) + TINY)
        return rng.binomial(trials.round().astype(int), means)

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        indices = _find_fractional(y)
        trials, p = weights[indices], y[indices]
        log_binom = gammaln(trials + 1) - gammaln(trials * p + 1) - gammaln(trials * (1 - p) + 1)
        return float(
            weights @ (compute_saturated_log_likelihood(y) - self.compute_deviance(y, eta) / 2)
            + log_binom.sum()
        )


@dataclass(frozen=True)
class Probit(Binomial):
    name = "probit"
    link = PROBIT

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return 2 * (
            compute_saturated_log_likelihood(y) - y * log_ndtr(eta) - (1 - y) * log_ndtr(-eta)
        )

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        mills1, mills0 = _compute_inverse_mills(eta), _compute_inverse_mills(-eta)
        curvature = y * mills1 * (mills1 + eta) + (1 - y) * mills0 * (mills0 - eta)
        return y * mills1 - (1 - y) * mills0, curvature.clip(0, 1)  # rounding can leave that range

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        mills1, mills0 = _compute_inverse_mills(eta), _compute_inverse_mills(-eta)
        return y * mills1 - (1 - y) * mills0, mills1 * mills0


@dataclass(frozen=True)
class ComplementaryLogLog(Binomial):
    """``exp(eta)`` is the cumulative hazard of an event. ``exprel`` keeps both tails accurate."""

    name = "cloglog"
    link = CLOGLOG

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        hazard = compute_capped_exp(eta)
        log_mean = np.log(exprel(-hazard) * np.maximum(hazard, 1)) + np.minimum(eta, 0)
        return 2 * (compute_saturated_log_likelihood(y) - y * log_mean + (1 - y) * hazard)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        hazard = compute_capped_exp(eta)
        ratio = 1 / exprel(hazard)  # the derivative of the log of the mean
        curvature = y * ratio * np.maximum(hazard + ratio - 1, 0) + (1 - y) * hazard
        return y * ratio - (1 - y) * hazard, curvature

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        hazard = compute_capped_exp(eta)
        ratio = 1 / exprel(hazard)
        return y * ratio - (1 - y) * hazard, hazard * ratio


def _compute_inverse_mills(eta: Array) -> Array:
    """The normal density over its distribution function, accurate in both tails."""
    return np.sqrt(2 / np.pi) / erfcx(-eta / np.sqrt(2))


def compute_saturated_log_likelihood(y: Array) -> Array:
    """Return the saturated log-likelihood per trial of ``y`` ``(row_count,)``."""
    indices, result = _find_fractional(y), np.zeros(len(y))
    prop = y[indices]
    result[indices] = xlogy(prop, prop) + xlogy(1 - prop, 1 - prop)
    return result


def _find_fractional(y: Array) -> Array:
    """Return the indices where ``y`` is neither 0 nor 1. Only these need its logarithm."""
    return np.flatnonzero((y != 0) & (y != 1))
