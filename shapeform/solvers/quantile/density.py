"""Estimate the conditional error density at a fitted quantile, for each observation.

A kernel estimate from one residual is usually near zero. A linear model averages that noise, but a
spline depends on few observations locally. So the errors follow a scale model with a smooth scale,
and the standardized density is Siddiqui's difference quotient of the residual quantiles.

A quantile can lie on a point mass of the response, such as zero. The unbounded density there would
give zero penalties and zero-width bands, so it is capped near that of a normal distribution with
the same mean loss.
"""

import numpy as np
from scipy.special import ndtri

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.losses import Loss
from shapeform.losses.quantile import compute_hall_sheather_window
from shapeform.solvers.scale_model import fit_k_step_log_scale

_SCORING_STEP_COUNT = 10  # further steps are far below the sampling error
# Empirical limits on the scale model, which trade its flexibility against its variance.
_ROWS_PER_FEATURE = 40
_MAX_FEATURES = 20
_RIDGE = 2.0  # in units of observations
_MIN_SCALE = 0.02  # added to each relative absolute residual, so that no scale is zero
_MAX_SCORE = 5.0  # bound on one observation's score, for robustness to heavy tails
_TAIL_PROB = 0.005  # the scale is constant in each feature's tails of this probability
_GRID_SIZE = 41
_ZERO_RTOL = 1e-4  # a smaller residual, relative to the mean absolute one, is solver error
_MIN_TIE_RATE, _MIN_TIE_COUNT = 0.05, 5  # minimum fraction and count of a point mass


def estimate_local_information(
    loss: Loss, y: Array, eta: Array, inputs: Inputs
) -> tuple[Array, Array]:
    """Return the scores and densities of ``y`` at ``eta``, all ``(row_count,)``.

    The scale model's features are ``eta`` and the columns of ``inputs``.
    """
    scale = _fit_scale(_build_features(eta, inputs), np.abs(y - eta))
    residual = (y - eta) / scale
    score, kernel = loss.compute_information(residual, np.zeros(len(y)), iid=True)
    level = loss.quantile_level
    assert level
    # A kernel overstates the density in a tail, so it serves only where ties close the window.
    prob, length = compute_hall_sheather_window(level, residual)
    sparsity = length / prob if length else 1 / kernel.mean()
    floor = _compute_tie_rate(y, residual, prob) * _compute_normal_sparsity(loss, residual)
    if floor > sparsity:  # the sign of a near-zero residual at a point mass is uninformative
        score, sparsity = np.clip(residual / (floor - sparsity), level - 1, level), floor
    return score, 1 / (sparsity * scale)


def smooth_curvature(curvature: Array, eta: Array, inputs: Inputs, weights: Array) -> Array:
    """Return the mean of ``curvature`` under ``weights`` given ``eta`` and ``inputs``, all
    ``(row_count,)``.
    """
    weights = weights / weights.max()
    weights *= weights.sum() / (weights @ weights)  # the sum is Kish's effective sample size
    relative = _fit_scale(_build_features(eta, inputs), curvature, weights)
    return np.asarray(relative * (weights @ curvature) / (weights @ relative))


def _build_features(eta: Array, inputs: Inputs) -> Array:
    features = [eta, *(column for x in inputs.covariates.values() for column in x.T)]
    features += [*inputs.groups.values(), *inputs.linear.T]
    count = min(len(eta) // _ROWS_PER_FEATURE + 1, _MAX_FEATURES)
    return np.array([_to_normal_scores(feature) for feature in features[:count]])


def is_fit_on_point_mass(loss: Loss, y: Array, eta: Array) -> bool:
    """Return whether the quantile fit ``eta`` interpolates a point mass of ``y``
    ``(row_count,)``.
    """
    if not loss.quantile_level:
        return False
    residual = y - eta
    prob = compute_hall_sheather_window(loss.quantile_level, residual)[0]
    zero_rate = np.mean(np.abs(residual) <= _ZERO_RTOL * np.abs(residual).mean())
    return bool(zero_rate > max(prob, _MIN_TIE_RATE) and _compute_tie_rate(y, residual, prob) > 0.5)


def _compute_tie_rate(y: Array, residual: Array, fraction: float) -> float:
    """Return the fraction on point masses, among the ``fraction`` of rows nearest to the fit."""
    values, counts = np.unique(y, return_counts=True)
    atoms = values[counts >= max(_MIN_TIE_RATE * len(y), _MIN_TIE_COUNT)]
    if not len(atoms):
        return 0.0
    magnitudes = np.abs(residual)
    return float(np.isin(y[magnitudes <= np.quantile(magnitudes, fraction)], atoms).mean())


def _compute_normal_sparsity(loss: Loss, residual: Array) -> float:
    """Return the sparsity (1 / density) of a normal distribution with the same mean loss."""
    assert loss.quantile_level
    # For the standard normal distribution, the mean loss equals that density.
    density = np.exp(-(ndtri(loss.quantile_level) ** 2) / 2) / np.sqrt(2 * np.pi)
    return float(loss.compute_deviance(residual, np.zeros(len(residual))).mean() / density**2)


def _to_normal_scores(values: Array) -> Array:
    probs = np.linspace(_TAIL_PROB, 1 - _TAIL_PROB, _GRID_SIZE)
    grid, inverse = np.unique(np.quantile(values, probs), return_inverse=True)
    return np.interp(values, grid, np.bincount(inverse, ndtri(probs)) / np.bincount(inverse))


def _fit_scale(scores: Array, magnitudes: Array, weights: Array | None = None) -> Array:
    """Fit the scale by a ridge gamma GLM with log link, on ``scores`` and their squares."""
    magnitudes = magnitudes / (np.average(magnitudes, weights=weights) or 1.0) + _MIN_SCALE
    columns = np.vstack([np.ones(len(magnitudes)), scores, scores**2 / 4])
    return np.exp(
        fit_k_step_log_scale(
            columns.T, magnitudes, _RIDGE, _MAX_SCORE, _SCORING_STEP_COUNT, weights
        )
        @ columns
    )
