"""The factor by which serial correlation inflates the variance of a fixed effect.

A level's residuals sum to zero, so a cluster that contains the level says nothing about the variance
of its mean. That variance is extrapolated from an AR(1) model, whose correlation is estimated from
the panel Durbin-Watson statistic (Bhargava, Franzini and Narendranathan, 1982). The row order must
not matter, so each predictor is tried as the time variable, and the strongest correlation is used.

With 20 rows and the correlation 0.8, a mean has 7 times the variance that it has under independence,
and the residuals show only 0.68 of the noise variance. So the factor is about 10.
"""

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.inference.penalized_regression import PenalizedRegression

_MAX_ROWS = 10_000  # a subset of levels of this size gives the correlation to about 0.01
_CORRELATIONS = np.linspace(0, 0.99, 100)  # the interpolation grid; a unit root has no variance


def estimate_serial_inflation(regression: PenalizedRegression, codes: Array) -> Array:
    """Return, for each level of ``codes`` ``(row_count,)``, the variance of its mean noise relative
    to the variance that independent residuals imply. It is at least one.
    """
    inputs, sizes = regression.working.sample.inputs, np.bincount(codes)
    rows = np.flatnonzero(codes % (1 + len(codes) // _MAX_ROWS) == 0)
    weights = regression.weights[rows]
    weighted_residual = np.sqrt(weights) * regression.residual[rows]
    predictors = inputs.effects, inputs.linear, *inputs.covariates.values()
    correlation, serial_sizes = 0.0, sizes
    for time in np.hstack([columns[rows] for columns in predictors]).T:
        if np.all((time == time.min()) | (time == time.max())):  # two periods identify nothing
            continue
        estimate, period_ratio = _estimate_correlation(
            codes[rows], time, weights, weighted_residual
        )
        if estimate > correlation:
            correlation, serial_sizes = estimate, np.maximum(period_ratio * sizes, 1)
    if not correlation:
        return np.ones(len(sizes))
    inflation = _compute_mean_inflation(serial_sizes, correlation)
    return np.asarray(inflation * np.sum(serial_sizes - 1) / np.sum(serial_sizes - inflation))


def _estimate_correlation(
    codes: Array, time: Array, weights: Array, weighted_residual: Array
) -> tuple[float, float]:
    """Return the AR(1) correlation along ``time`` within the levels ``codes``, and the periods per
    row. All arguments are ``(row_count,)``. Rows with equal level and time form one period.
    """
    order = np.lexsort((time, codes))
    is_start = np.append(True, (np.diff(codes[order]) != 0) | (np.diff(time[order]) != 0))
    starts = np.flatnonzero(is_start)
    weights, sums = (np.add.reduceat(v[order], starts) for v in (weights, weighted_residual))
    codes, residual = codes[order][starts], sums / weights
    sizes, level_counts = np.unique(np.unique(codes, return_counts=True)[1], return_counts=True)
    if sizes.max() < 3:
        return 0.0, 1.0
    is_adjacent = np.diff(codes) == 0
    squares = np.diff(residual) ** 2 / (1 / weights[1:] + 1 / weights[:-1])
    # Half the Durbin-Watson statistic, which is near one under independence for any weights.
    statistic = squares[is_adjacent].sum() / max(sums @ residual, TINY)
    # One standard error offsets the selection of the strongest correlation.
    statistic *= 1 + is_adjacent.sum() ** -0.5
    correlations = _CORRELATIONS[:, None]
    within = (sizes - _compute_mean_inflation(sizes, correlations)) @ level_counts
    expected = is_adjacent.sum() * (1 - _CORRELATIONS) / within
    return float(np.interp(-statistic, -expected, _CORRELATIONS)), len(starts) / len(time)


def _compute_mean_inflation(sizes: Array, correlation: Array | float) -> Array:
    """Return ``sizes`` times the variance of a mean of that many AR(1) terms of unit variance."""
    edge = 2 * correlation * (1 - correlation**sizes) / (sizes * (1 - correlation))
    return np.asarray((1 + correlation - edge) / (1 - correlation))
