"""Simultaneous confidence bands by simulating the maximum t statistic, and band inversion."""

from collections.abc import Iterable

import numpy as np

from shapeform.arrays import Array
from shapeform.inference.covariance.coefficients import CoefficientCovariance

_DRAWS = 4_000  # trades Monte Carlo error against time
_CHUNK_SIZE = 1_000  # functionals per chunk


def compute_simultaneous_critical_value(
    covariance: CoefficientCovariance, factors: Iterable[Array], dfs: Array, alpha: float, seed: int
) -> float:
    """Return the critical value that covers all functionals with probability ``1 - alpha``.

    ``factors`` are row blocks of a square root of their covariance. The minimum of their degrees of
    freedom ``dfs`` applies to all.
    """
    df = np.fmin.reduce(dfs, initial=covariance.df)
    pointwise, maxima = (
        covariance.compute_critical_values(alpha, np.array([df])).item(),
        np.zeros(_DRAWS),
    )
    for factor in factors:
        draws = np.random.default_rng(seed).normal(size=(factor.shape[1], _DRAWS))
        errors = np.linalg.norm(factor, axis=1, keepdims=True)
        is_nonzero = errors[:, 0] > 0
        directions = factor[is_nonzero] / errors[is_nonzero]
        for start in range(0, len(directions), _CHUNK_SIZE):
            ratios = np.abs(directions[start : start + _CHUNK_SIZE] @ draws)
            maxima = np.maximum(maxima, ratios.max(axis=0))
    if covariance.use_t and df > 0:
        chi_squares = np.random.default_rng([seed, 1]).chisquare(df, _DRAWS)
        maxima /= np.sqrt(chi_squares / df)
    return max(pointwise, float(np.quantile(maxima, 1 - alpha)))


def invert_band(grid: Array, lower: Array, upper: Array, location: float) -> tuple[float, float]:
    """Return the interval around a downward zero crossing at ``location`` where the band has zero.

    ``grid``, ``lower`` and ``upper`` are ``(point_count,)``. For the band ``4 - x`` plus or minus
    1, the interval is from 3 to 5. It stops at the ends of the grid.
    """
    if np.isnan(lower).all():
        return np.nan, np.nan
    start = _find_last_positive(grid, lower, location)
    return start, -_find_last_positive(-grid[::-1], -upper[::-1], -location)


def _find_last_positive(grid: Array, limit: Array, location: float) -> float:
    """Return the last point up to ``location`` at which the band's ``limit`` is positive."""
    positive = np.flatnonzero((limit[:-1] > 0) & (grid[:-1] < location))
    if not len(positive):
        return float(grid[0])
    last = positive[-1]
    fraction = limit[last] / (limit[last] - limit[last + 1]) if limit[last + 1] <= 0 else 1.0
    return min(location, float(grid[last] + fraction * (grid[last + 1] - grid[last])))
