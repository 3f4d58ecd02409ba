"""The dispersion of counts, moderated toward the nominal value of one.

As in Smyth (2004), the moderated estimate is a weighted mean of a prior value and the residual
estimate. The prior's weight falls smoothly to zero as the residual degrees of freedom and Pearson's
statistic grow. With 4 degrees of freedom, the estimates 0.2, 3 and 100 become 0.97, 3 and 100.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.losses.base import Loss

_SUFFICIENT_DF = 30.0  # residual degrees of freedom from which the estimate is used as it is
# While penalties are selected, part of Pearson's statistic is lack of fit that a smaller penalty
# would remove. So this much of it counts as only one more degree of freedom (empirical).
SELECTION_PEARSON_PER_DF = 4.0
_MAX_RATIO = 1e100  # its square must not overflow


def compute_nominal_variance(loss: Loss, y: Array, weights: Array) -> float | None:
    """Return the nominal dispersion of ``y`` at unit weight, or None if ``loss`` implies none."""
    trials = loss.get_trial_counts(y, weights)
    return None if trials is None else float(np.mean(weights / trials))


def compute_prior_weight(information: float) -> float:
    """Return Tukey's biweight, which is zero once the relative ``information`` reaches one."""
    return (1 - min(information, 1.0) ** 2) ** 2


def moderate_variance(
    estimate: float, df: float, nominal: float | None, pearson_per_df: float | None = None
) -> tuple[float, float]:
    """Return ``estimate``, on ``df`` degrees of freedom, moderated toward ``nominal``, and the
    weight of ``nominal`` in it.

    The evidence grows with the square of their ratio, or linearly if ``pearson_per_df`` is given.
    """
    if nominal is None:
        return estimate, 0.0
    ratio = min(estimate / nominal, _MAX_RATIO)
    evidence = ratio / pearson_per_df if pearson_per_df else ratio**2
    weight = compute_prior_weight(max(df, 0) * (1 + evidence) / _SUFFICIENT_DF)
    return weight * nominal + (1 - weight) * estimate, weight
