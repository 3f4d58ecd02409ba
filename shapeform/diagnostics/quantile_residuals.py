"""Randomized quantile residuals of discrete responses (Dunn and Smyth, 1996), and their dispersion.

A residual is the normal quantile of a uniform draw between ``P(Y < y)`` and ``P(Y <= y)``. At the
true parameters it is exactly standard normal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc, ndtri

from shapeform.arrays import TINY, Array
from shapeform.data.sample import Sample
from shapeform.losses import Loss


@dataclass(frozen=True)
class QuantileResiduals:
    """The residuals' ``values``, each response's probability and its ``trials`` ``(row_count,)``."""

    values: Array
    probabilities: Array
    trials: Array

    def compute_dispersion_pvalue(self, model_df: float) -> float:
        """Return the upper chi-squared tail of the sum of squares, after fitting ``model_df``.

        Unlike Pearson's statistic, the sum has that distribution even for small counts.
        """
        # Fitting cannot reduce the part of the variance that is due to the randomization.
        df = len(self.values) - model_df * (1 - np.mean(self.probabilities**2))
        return float(chdtrc(df, self.values @ self.values))


def compute_quantile_residuals(
    loss: Loss, sample: Sample, eta: Array, seed: int
) -> QuantileResiduals | None:
    """Return the residuals of ``sample`` at ``eta`` ``(row_count,)``, or None unless its response is
    discrete or censored. Draws from ``seed`` follow the canonical row order.
    """
    y, trials = sample.response, loss.get_trial_counts(sample.response, sample.weights)
    if trials is None:
        tails, trials = loss.compute_outcome_tails(y, eta), np.ones(len(y))
    else:
        tails = _compute_count_tails(loss, np.round(y * trials), eta, trials)
    if tails is None:
        return None
    previous, upper = tails
    # A spawned stream is independent of data that were simulated from the same seed.
    uniform = np.random.default_rng(seed).spawn(1)[0].random(len(y))
    cdf, survival = previous + uniform * (upper - previous)
    values = ndtri(np.minimum(cdf, survival).clip(TINY)) * np.where(cdf < survival, 1, -1)
    return QuantileResiduals(values, upper[0] - previous[0], trials)


def _compute_count_tails(loss: Loss, counts: Array, eta: Array, trials: Array) -> Array | None:
    upper = loss.compute_count_cdf(counts, eta, trials)
    lower = loss.compute_count_cdf(np.maximum(counts - 1, 0), eta, trials)
    if upper is None or lower is None:
        return None
    return np.array([np.where(counts > 0, lower, [[0.0], [1.0]]), upper])
