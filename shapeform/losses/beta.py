"""Beta regression with a logit link (Ferrari and Cribari-Neto, 2004).

The response is ``Beta(mean * phi, (1 - mean) * phi)``, whose variance is
``mean * (1 - mean) / (1 + phi)``. As in a GLM, the deviance and its derivatives are those of the
log-likelihood times the dispersion ``1 / (1 + phi)``, so penalties barely depend on ``phi``.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy.special import digamma, gammaln, logit

from shapeform.arrays import TINY, Array
from shapeform.losses.base import Loss
from shapeform.losses.links import LOGIT, compute_logistic_pair

_MAX_ITER = 50
_STEP_RTOL = 1e-5  # Newton's method squares the error, so the last iterate is good to about 1e-10
_MAX_STEP_FACTOR = 10.0  # on phi in one iteration
_MAX_ETA = 300.0  # so that squares of the reciprocal shape parameters are finite
# The observed curvature can be negative, so it is at least this fraction of the expected one.
_MIN_CURVATURE_RATIO = 0.25
_TRIGAMMA_SHIFT = 6  # from here the asymptotic series has a relative error below 1e-10


@dataclass(frozen=True)
class Beta(Loss):
    name = "beta"
    title = "Beta"
    link = LOGIT
    summary_groups = ("likelihood",)
    nuisance_name = "phi"
    nuisance_bounds = 1e-3, 1e8
    has_scale = has_outcome_sampler = True
    has_orthogonal_nuisance = False
    phi: float = np.nan
    # The last response and its saturated terms, which every line search needs.
    _cache: list[Array] = field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def dispersion(self) -> float:  # type: ignore[override]
        return 1 / (1 + self.phi)

    def find_invalid_responses(self, y: Array) -> tuple[Array, str]:
        support = "strictly between 0 and 1 (loss='binomial' allows proportions of exactly 0 or 1)"
        return (y <= 0) | (y >= 1), support

    def compute_boundary_sign(self, y: Array) -> Array:
        return np.zeros(len(y), dtype=int)

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        if not (self._cache and np.array_equal(self._cache[0], y)):
            self._cache[:] = y.copy(), self._compute_mean_terms(y, self._fit_saturated_eta(y))
        return (
            2 * self.dispersion * np.maximum(self._cache[1] - self._compute_mean_terms(y, eta), 0)
        )

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        a, b = self._compute_shapes(eta)
        slope = a * b / self.phi
        score = slope * (logit(y) - digamma(a) + digamma(b))
        information = slope**2 * (_compute_trigamma(a) + _compute_trigamma(b))
        return self.dispersion * score, self.dispersion * information

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        score, expected = self.compute_information(y, eta)
        observed = expected + score * np.tanh(eta / 2)
        return score, np.maximum(observed, _MIN_CURVATURE_RATIO * expected)

    def compute_observed_curvature(self, y: Array, eta: Array) -> Array:
        score, expected = self.compute_information(y, eta)
        return np.asarray(expected + score * np.tanh(eta / 2))

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        constant = gammaln(self.phi) + (self.phi - 1) * np.log1p(-y) - np.log(y)
        return float(weights @ (constant + self._compute_mean_terms(y, eta)))

    def compute_nuisance_derivatives(self, y: Array, eta: Array) -> Array | None:
        if self.phi in self.nuisance_bounds:
            return None
        score, curvature, cross_curvature = self._differentiate_in_phi(y, eta)
        cross_curvature = self.dispersion * cross_curvature
        cross_curvature -= self.compute_information(y, eta)[0] / self.phi
        return np.array([self.dispersion * score, self.dispersion * curvature, cross_curvature])

    def fit_scale(self, y: Array, eta: Array, weights: Array, edf: float = 0.0) -> Self:
        """Maximize the likelihood by Newton's method in ``1 / phi``, where the score is nearly
        linear. Cox and Reid's (1987) adjustment subtracts ``edf * log(phi) / 2``.
        """
        if self.given:
            return self
        loss = self.with_nuisance(1.0) if np.isnan(self.phi) else self
        weights, edf_ratio = weights / weights.sum(), edf / len(y)
        for _ in range(_MAX_ITER):
            phi = loss.phi
            score, curvature, _ = loss._differentiate_in_phi(y, eta) @ weights
            step = (phi * score - edf_ratio / 2) / (phi**2 * curvature - edf_ratio / 2)
            divisor = max(1 - step, 1 / _MAX_STEP_FACTOR)
            loss = loss.with_nuisance(float(np.clip(phi / divisor, *self.nuisance_bounds)))
            if abs(loss.phi / phi - 1) < _STEP_RTOL:
                break
        return loss

    def draw_outcomes(self, eta: Array, rng: np.random.Generator) -> Array:
        # Under a shape parameter near zero, a draw can round to 0 or 1, outside the support.
        return np.asarray(rng.beta(*self._compute_shapes(eta))).clip(TINY, np.nextafter(1, 0))

    def _compute_shapes(self, eta: Array) -> tuple[Array, Array]:
        p, q = compute_logistic_pair(eta.clip(-_MAX_ETA, _MAX_ETA))
        return self.phi * p, self.phi * q

    def _compute_mean_terms(self, y: Array, eta: Array) -> Array:
        """Return the terms of the log-likelihood that depend on ``eta``."""
        a, b = self._compute_shapes(eta)
        return np.asarray(a * logit(y) - gammaln(a) - gammaln(b))

    def _differentiate_in_phi(self, y: Array, eta: Array) -> Array:
        """Return the log-likelihood's score in ``phi``, and its expected information in ``phi`` and
        between ``phi`` and ``eta``, ``(3, row_count)``.
        """
        phi, (a, b) = self.phi, self._compute_shapes(eta)
        score = (
            digamma(phi) + (a * (np.log(y) - digamma(a)) + b * (np.log1p(-y) - digamma(b))) / phi
        )
        a_term, b_term = a * _compute_trigamma(a), b * _compute_trigamma(b)
        curvature = (a * a_term + b * b_term) / phi**2 - _compute_trigamma(np.array(phi))
        return np.array([score, curvature, a * b * (a_term - b_term) / phi**2])

    def _fit_saturated_eta(self, y: Array) -> Array:
        """Return the ``eta`` that maximizes each row's likelihood, which is not ``logit(y)``.

        It solves ``digamma(a) - digamma(b) = logit(y)``. The left side is odd in ``eta``, and
        convex where positive, so Newton's method converges monotonically from an upper bound.
        """
        target = np.abs(logit(y))
        eta = np.minimum(target, np.arcsinh(self.phi * target))
        for _ in range(_MAX_ITER):
            a, b = self._compute_shapes(eta)
            slope = a * b / self.phi * (_compute_trigamma(a) + _compute_trigamma(b))
            step = (digamma(a) - digamma(b) - target) / slope
            eta = eta - step
            if not np.abs(step).max(initial=0) > np.sqrt(_STEP_RTOL):
                break
        return np.copysign(eta, y - 0.5)


def _compute_trigamma(x: Array) -> Array:
    """``polygamma(1, x)`` by recurrence and an asymptotic series, ten times faster than SciPy's."""
    inverse = 1 / (x + _TRIGAMMA_SHIFT)
    square = inverse**2
    series = 1 / 6 + square * (-1 / 30 + square * (1 / 42 + square * (-1 / 30 + square * 5 / 66)))
    total = inverse + square * (0.5 + inverse * series)
    for shift in range(_TRIGAMMA_SHIFT):
        total += 1 / (x + shift) ** 2
    return np.asarray(total)
