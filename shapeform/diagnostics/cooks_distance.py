"""Cook's (1977) distance of each row in the smooth model, and a test of the row as an outlier.

Under a link these are Pregibon's (1981) one-step approximations. Only the terms' coefficients
count: every row has a large influence on its own level of a fixed or random effect.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtr

from shapeform.arrays import TINY, Array
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.losses import Loss

_LEVERAGE_ATOL = 1e-8  # a leverage this close to one leaves no residual


@dataclass(frozen=True)
class RowInfluence:
    """Arrays ``(row_count,)``. ``shifts`` is the largest change in a linear combination of the
    coefficients, if the row is deleted, in classical standard errors without it (DFFITS).

    ``pvalues`` test the externally studentized residuals. They have a Bonferroni correction over
    the rows, weighted by leverage.
    """

    distances: Array
    shifts: Array
    pvalues: Array


def _compute_deviances(loss: Loss, y: Array, eta: Array) -> Array:
    """Return unit deviances, or the smallest squared quantile residuals if ``y`` codes intervals.

    The terms of a partial likelihood are not chi-squared.
    """
    if (tails := loss.compute_outcome_tails(y, eta)) is None:
        return loss.compute_deviance(y, eta)
    return np.asarray(ndtri(np.minimum(tails[0, 1], tails[1, 0]).clip(TINY, 0.5)) ** 2)


def compute_influence(regression: PenalizedRegression, loss: Loss) -> RowInfluence:
    """Return the influence of each row on ``regression``, a linearization of ``loss``."""
    working, leverage, df = regression.working, regression.leverage, regression.df
    sample, slack = working.sample, np.maximum(1 - leverage, _LEVERAGE_ATOL)
    term_leverage = np.maximum(leverage - regression.effects_leverage, 0)
    term_df = max(term_leverage.sum(), 1.0)
    squares = np.where(slack > _LEVERAGE_ATOL, regression.residual**2, 0)
    # The effects that are nested in clusters also reduce the residual sum of squares.
    df = max(min(df, len(sample) - leverage.sum()), 1.0)
    variance = max(working.known_variance or squares.sum() / df, TINY)
    remainder = np.maximum(squares.sum() - squares / slack, _LEVERAGE_ATOL * variance)
    deleted_variance = working.known_variance or remainder / max(df - 1, 1)
    changes = squares * term_leverage / slack**2
    pvalues = np.full(len(sample), np.nan)
    if not loss.has_bounded_score and df >= 2:
        deviances = squares
        if not loss.is_quadratic:
            deviances = _compute_deviances(
                working.loss, sample.response, working.fitted + sample.inputs.offset
            )
            deviances = deviances.clip(0) * sample.weights / working.weights.sum()
        # The decrease in deviance if the row is deleted (Williams, 1987).
        decrease = deviances + squares * leverage / slack
        statistics = np.sqrt(decrease / deleted_variance)
        tails = 2 * stdtr(df - 1, -statistics) * term_df
        pvalues = np.divide(tails, term_leverage, np.ones(len(tails)), where=tails < term_leverage)
    return RowInfluence(changes / variance / term_df, np.sqrt(changes / deleted_variance), pvalues)
