"""Base classes of the losses of a nonnegative response whose mean has a log link."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.losses.base import Loss, is_count
from shapeform.losses.links import LOG

_NULL_MEAN_SHARE = 0.5  # of the null model's mean that is added to each response for a start


@dataclass(frozen=True)
class LogLinkLoss(Loss):
    link = LOG
    is_mean_sufficient = True

    def find_invalid_responses(self, y: Array) -> tuple[Array, str]:
        return y < 0, "zero or more"

    def compute_initial_eta(self, y: Array, null_eta: Array, share: float) -> Array:
        """From a constant, Newton's method overshoots large responses."""
        means = share * y + _NULL_MEAN_SHARE * LOG.mean(null_eta)[0]
        return LOG.compute_eta(np.maximum(means, TINY))


@dataclass(frozen=True)
class CountLoss(LogLinkLoss):
    dispersion = 1.0
    ratio_name = "rate ratio"
    robust = has_marginal_likelihood = True

    def get_trial_counts(self, y: Array, weights: Array) -> Array | None:
        if is_count(y):
            return np.ones(len(y))
        return weights if is_count(y * weights) else None
