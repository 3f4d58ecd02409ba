"""The covariance that estimating the random effects' variances adds under a marginal likelihood.

Under a link the coefficients are not orthogonal to the variances: a larger ``sd`` needs larger
slopes to give the same marginal means. With ``J`` the derivative of the estimate in the variances
and ``V`` the inverse of their profile information, the covariance gains ``J V J'`` (Kass and
Steffey, 1989). Both come from finite differences of the likelihood's scores.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel, Linearization
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.likelihood.linearization import Likelihood, select_likelihood
from shapeform.likelihood.marginal import Cavities, linearize_marginal
from shapeform.linalg.absorption import Absorption

_RELATIVE_STEP = 0.02  # of a level's variance plus its noise variance
_SITE_UPDATES = 3  # each reduces the error of a derivative about fivefold
# Observed information can vanish or be negative. Its floor is this share of a Gaussian model's.
_MIN_INFORMATION_RATIO = 0.05


class VarianceUncertainty(NamedTuple):
    """``loadings @ loadings.T`` is added to the covariance of a regression's coordinates.

    ``std_errors`` are those of each random factor's variance, then of any nuisance parameter.
    """

    loadings: Array
    std_errors: Array


def estimate_variance_uncertainty(
    model: BoundModel, regression: PenalizedRegression
) -> VarianceUncertainty:
    """Return the uncertainty of the variances of ``model``, whose working fit is ``regression``.

    Both parts are empty unless its likelihood is marginal.
    """
    if select_likelihood(model) is not Likelihood.MARGINAL or not model.linearization:
        return VarianceUncertainty(np.zeros((len(regression.estimate), 0)), np.zeros(0))
    assert model.random
    random, index, sites = model.random, model.sample.pattern_index, model.linearization
    precision = model.row_weights * sites.curvature / sites.dispersion
    parameters, eta = sites.dispersion / random.penalties, regression.working.fitted
    prior = np.repeat(parameters, random.level_counts)

    def compute_effects(scores: Array) -> Array:
        """Return each row's sum of the random effects at which ``scores`` balance the prior."""
        level_sums = np.bincount(index, scores) @ random.indicators
        return np.asarray((random.indicators @ (prior * level_sums))[index])

    fixed_eta = eta - compute_effects(precision * (sites.response - eta))
    level_noise = 1 / (np.bincount(index, precision) @ random.indicators.power(2))
    unit_precisions = random.split_by_factor(1 / (prior + level_noise))
    for value in model.loss.estimated_nuisance:  # it acts as the variance of a row's effect
        parameters = np.append(parameters, value)
        unit_precisions.append(sites.curvature)
    # Parameters are measured in the standard errors that a Gaussian model would give them.
    scales = np.array([np.sqrt(2 / (values @ values)) for values in unit_precisions])
    steps = _RELATIVE_STEP * np.sqrt([len(values) / 2 for values in unit_precisions])
    base_rows, base_scores = _compute_scores(model, fixed_eta, parameters, scales)
    slopes, information = [], []
    for step, direction in zip(steps, np.diag(steps * scales)):
        row_scores, scores = _compute_scores(model, fixed_eta, parameters + direction, scales)
        change = (row_scores - base_rows) / step
        # This working response has the marginal score ``change``.
        slopes.append(regression.compute_coordinates(change / precision + compute_effects(change)))
        information.append((base_scores - scores) / step)
    jacobian, hessian = np.array(slopes).T, np.array(information)
    profile = (hessian + hessian.T) / 2 - precision.sum() * jacobian.T @ jacobian
    eigenvalues, eigenvectors = np.linalg.eigh(profile)
    factor = eigenvectors / np.sqrt(eigenvalues.clip(_MIN_INFORMATION_RATIO))
    return VarianceUncertainty(jacobian @ factor, scales * np.linalg.norm(factor, axis=1))


def _compute_scores(
    model: BoundModel, fixed_eta: Array, parameters: Array, scales: Array
) -> tuple[Array, Array]:
    """Return the marginal likelihood's derivatives in ``fixed_eta`` ``(row_count,)``, the predictor
    without random effects, and in ``parameters / scales``: variances, then nuisance parameters.
    """
    assert model.random and model.linearization
    random, index, sites = model.random, model.sample.pattern_index, model.linearization
    variances, nuisance = np.split(parameters, [len(random.level_counts)])
    model = model.with_loss(model.loss.with_nuisance(*nuisance))
    model = model.with_random_penalties(sites.dispersion / variances)
    ridge = np.repeat(1 / variances, random.level_counts)

    def solve_effects(sites: Linearization) -> tuple[Absorption, Array, Array]:
        precision = model.row_weights * sites.curvature / sites.dispersion
        totals = np.bincount(index, precision)
        absorption = Absorption(random, np.sqrt(totals), ridge)
        means = np.bincount(index, precision * (sites.response - fixed_eta)) / totals
        effects = absorption.estimate_effects(means)
        return absorption, effects, fixed_eta + (random.indicators @ effects)[index]

    for _ in range(_SITE_UPDATES):
        sites = linearize_marginal(replace(model, linearization=sites), solve_effects(sites)[2])
    absorption, effects, eta = solve_effects(sites)
    edf = absorption.compute_traces(np.zeros((len(ridge), 1)), np.zeros((1, 1)))
    squares = np.array([values @ values for values in random.split_by_factor(effects)])
    row_scores = model.row_weights * sites.compute_information(eta)[0] / sites.dispersion
    scores = scales[: len(variances)] * (squares / variances - edf) / variances / 2
    for step in np.diag(_RELATIVE_STEP * scales[len(variances) :]):
        cavities = Cavities.from_model(replace(model, linearization=sites), eta)
        losses = model.loss, model.loss.with_nuisance(*(nuisance + step))
        low, high = map(cavities.compute_log_likelihood, losses)
        scores = np.append(scores, (high - low) / _RELATIVE_STEP)
    return row_scores, scores
