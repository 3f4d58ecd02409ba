"""Moderate a sandwich estimator toward the model-based variance where few rows inform it.

A sandwich estimator has a degree of freedom for each event, not for each row, and none where the
fit interpolates (Kauermann and Carroll, 2001). So each squared score is shrunk toward its
expectation under the loss's variance function. Products of scores within a cluster are kept.
"""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.losses.dispersion import compute_prior_weight, moderate_variance

_EVENTS_PER_PARAMETER = 30.0  # from here the sandwich estimator is used as it is
_MAX_DF = 1e6  # stands for a known variance


@dataclass(frozen=True)
class Moderation:
    """The variance ``dispersion * V(mean) / trials`` of a response, and its ``weight`` against the
    squared residual. The moderated variance has ``df`` degrees of freedom.
    """

    weight: float
    dispersion: float
    trials: Array
    df: float

    @classmethod
    def from_regression(
        cls, regression: PenalizedRegression, extra_parameters: int = 0
    ) -> "Moderation | None":
        """Return the moderation of ``regression``, or None if its weight is zero."""
        working, df = regression.working, max(regression.df, 0.0)
        loss, y, weights = working.loss, working.sample.response, working.sample.weights
        if loss.link.is_identity:
            return None
        signs = loss.compute_boundary_sign(y)
        boundary_count = max(int(np.sum(signs < 0)), int(np.sum(signs > 0)))
        edf = len(regression.estimate) - np.sum(regression.design.to_variables**2)
        required = _EVENTS_PER_PARAMETER * max(edf + extra_parameters, 1)
        events = (len(y) - boundary_count) * df / len(y)
        trials = loss.get_trial_counts(y, weights)
        if signs.all() or loss.has_known_variance:  # as for a binary response
            weight = compute_prior_weight(events / required)
            return cls(weight, 1.0, np.ones(len(y)), _MAX_DF) if weight else None
        if trials is None:
            # Without a nominal variance, only an excess of zeros is a reason for moderation.
            weight = compute_prior_weight(events * len(y) / max(boundary_count, TINY) / required)
            if not (weight and df):
                return None
            # The fit takes its degrees of freedom from the events, which carry the variance.
            dispersion = _estimate_dispersion(regression, weights) * (1 + edf / events) ** 2
            return cls(weight, dispersion, weights, 1 / (1 / df + weight / events))
        if events >= required:
            return None
        dispersion, prior = moderate_variance(_estimate_dispersion(regression, trials), df, 1.0)
        # Overdispersion is evidence against the variance function too.
        weight = compute_prior_weight(events * max(dispersion, 1) / required)
        total_df = min(df / (1 - prior), _MAX_DF) if prior < 1 else _MAX_DF
        return cls(weight, dispersion, trials, total_df) if weight else None

    def compute_score_std(self, regression: PenalizedRegression) -> Array:
        """Return the model-based standard deviations ``(row_count,)`` of the score multipliers."""
        variances = self.dispersion * _compute_unit_variances(regression, self.trials)
        return np.sqrt(regression.weights * variances)

    def compute_third_cumulants(self, regression: PenalizedRegression) -> Array:
        """Return the third cumulants ``(row_count,)`` of the score multipliers."""
        working = regression.working
        variances = self.dispersion * _compute_unit_variances(regression, self.trials)
        slopes = working.loss.compute_variance_slope(working.fitted + working.sample.inputs.offset)
        return np.asarray(regression.weights * variances**2 * slopes)


def _compute_unit_variances(regression: PenalizedRegression, trials: Array) -> Array:
    """Return the variances ``(row_count,)`` of the weighted errors at a dispersion of one."""
    working = regression.working
    return np.asarray(working.sample.weights / trials / working.weights.sum())


def _estimate_dispersion(regression: PenalizedRegression, trials: Array) -> float:
    """Return Pearson's estimate, with less weight on rows of small mean, whose kurtosis is large."""
    working = regression.working
    information = trials * working.weights / working.sample.weights
    precision = information / (information + information.mean())
    squares = regression.residual**2 / _compute_unit_variances(regression, trials)
    # A smoother H leaves n - 2 tr(H) + tr(H H) of the noise in the residuals, not n - tr(H)
    # (Hastie and Tibshirani, 1990). In coordinates, H is the identity less the penalty.
    penalty = regression.design.to_variables.T @ regression.design.to_variables
    df = regression.df - np.trace(penalty) + np.sum(penalty**2)
    return float(np.average(squares, weights=precision) * len(squares) / max(df, 1))
