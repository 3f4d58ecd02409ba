"""Links between the mean and the linear predictor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from shapeform.arrays import Array

_MAX_EXPONENT = 300  # so that squares and sums of exponentials stay finite


@dataclass(frozen=True)
class Link:
    """A link ``function``. ``mean(eta)`` returns the inverse link, in ``range``, and its
    derivative. ``ratio_name`` names the exponential of a difference in ``eta``, if that is a ratio.
    """

    name: str
    function: Callable[[Array | float], Array]
    mean: Callable[[Array], tuple[Array, Array]]
    range: tuple[float, float]
    ratio_name: str = ""

    @property
    def is_identity(self) -> bool:
        return self.range[0] == -np.inf

    def compute_eta(self, mean: Array | float) -> Array:
        """Apply the link to ``mean``. The result is infinite at the endpoints of ``range``."""
        with np.errstate(divide="ignore"):
            return self.function(mean)


def compute_capped_exp(values: Array) -> Array:
    return np.exp(np.minimum(values, _MAX_EXPONENT))


def softplus(values: Array) -> Array:
    """``log(1 + exp(values))``, several times quicker than NumPy's ``logaddexp``."""
    return np.log1p(np.exp(-np.abs(values))) + np.maximum(values, 0)


def compute_logistic_pair(eta: Array) -> tuple[Array, Array]:
    """Return ``expit(eta)`` and ``1 - expit(eta)``, each accurate in its tail."""
    inverse_odds = compute_capped_exp(-eta)
    probability = 1 / (1 + inverse_odds)
    return probability, inverse_odds * probability


def _invert_identity(eta: Array) -> tuple[Array, Array]:
    return eta, np.ones(len(eta))


def _invert_logit(eta: Array) -> tuple[Array, Array]:
    mean = expit(eta)
    return mean, mean * compute_logistic_pair(eta)[1]


def _invert_probit(eta: Array) -> tuple[Array, Array]:
    return ndtr(eta), np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi)


def _apply_cloglog(mean: Array | float) -> Array:
    return np.log(-np.log1p(-mean))


def _invert_cloglog(eta: Array) -> tuple[Array, Array]:
    hazard = compute_capped_exp(eta)
    return -np.expm1(-hazard), hazard * np.exp(-hazard)


def _invert_log(eta: Array) -> tuple[Array, Array]:
    mean = compute_capped_exp(eta)
    return mean, mean


IDENTITY = Link("identity", np.positive, _invert_identity, (-np.inf, np.inf))
LOGIT = Link("logit", logit, _invert_logit, (0, 1), "odds ratio")
PROBIT = Link("probit", ndtri, _invert_probit, (0, 1))
CLOGLOG = Link("cloglog", _apply_cloglog, _invert_cloglog, (0, 1), "hazard ratio")
LOG = Link("log", np.log, _invert_log, (0, np.inf), "mean ratio")
