"""Choose how a model's effects are eliminated from its likelihood.

Maximizing over the effects biases a binomial fit with fixed effects (Neyman and Scott, 1948), and
a binomial or count fit with random effects (Breslow and Lin, 1995). Such models are fitted to the
score and information of a conditional or marginal likelihood instead. Both are passed on as a
working response and weights, so selection, solvers and inference treat them as least squares.
"""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel, Linearization
from shapeform.likelihood.conditional import linearize_conditional
from shapeform.likelihood.marginal import linearize_marginal

# Two levels, as of a missing-value indicator, have one contrast. If one level has no events, the
# marginal likelihood is maximal at an infinite variance, so the contrast would not be shrunk.
_MIN_MARGINAL_LEVELS = 3


class Likelihood(Enum):
    """The effects are maximized over (joint), conditioned out or integrated out (marginal)."""

    JOINT = auto()
    CONDITIONAL = auto()
    MARGINAL = auto()


def select_likelihood(model: BoundModel) -> Likelihood:
    """Return the likelihood for the loss of ``model`` and its factor with the most levels."""
    loss, factors = model.loss, (model.effects, model.random)
    fixed_count, random_count = (max(f.level_counts) if f else 0 for f in factors)
    if loss.has_marginal_likelihood and random_count >= max(fixed_count + 1, _MIN_MARGINAL_LEVELS):
        return Likelihood.MARGINAL
    is_conditional = loss.has_conditional_likelihood and fixed_count
    return Likelihood.CONDITIONAL if is_conditional else Likelihood.JOINT


def has_known_dispersion(model: BoundModel) -> bool:
    """Return whether the mean of ``model`` determines its noise variance: for a binary response,
    or under a marginal likelihood whose loss has its own overdispersion parameter.
    """
    if model.loss.has_known_variance:
        return True
    if model.loss.nuisance_name and select_likelihood(model) is Likelihood.MARGINAL:
        return True
    return bool(model.loss.compute_boundary_sign(model.sample.response).all())


def compute_weight_inflation(model: BoundModel) -> float:
    """Return the known dispersion of ``model`` relative to its mean weight.

    Where the mean determines the variance, weights are not precisions. A level's score then has the
    noise variance ``sum(w**2 * curvature)``, and any excess over ``sum(w * curvature)`` would count
    as variance of the effects. This ratio makes the REML equation of the largest random factor
    unbiased. Without effects it is Kish's (1965) design effect of the weights.
    """
    if not (model.random and model.linearization and model.sample.weighted):
        return 1.0
    if select_likelihood(model) is not Likelihood.MARGINAL or not has_known_dispersion(model):
        return 1.0
    factor, weights = np.argmax(model.random.level_counts), model.row_weights
    codes = model.random.codes[model.sample.pattern_index, factor]
    values = model.random.get_values()[model.sample.pattern_index, factor]
    information = weights * model.linearization.curvature * values**2
    level_weights = (np.bincount(codes, information) + model.random.penalties[factor]) ** -2
    return float(np.average(weights, weights=level_weights[codes] * information) / weights.mean())


def linearize_model(model: BoundModel, eta: Array) -> BoundModel:
    """Return ``model`` with its ``linearization`` updated at ``eta`` ``(row_count,)``, which
    excludes the offset. A marginal likelihood needs a previous one, from `start_linearization`.
    """
    likelihood = select_likelihood(model)
    if likelihood is Likelihood.CONDITIONAL:
        return replace(model, linearization=linearize_conditional(model, eta))
    if likelihood is Likelihood.MARGINAL and model.linearization:
        return replace(model, linearization=linearize_marginal(model, eta))
    return model


def start_linearization(
    model: BoundModel, response: Array, weights: Array, ridges: Array, dispersion: float
) -> BoundModel:
    """Return ``model`` with the working ``response`` and ``weights`` ``(row_count,)`` of a fit,
    and the random factors' ``ridges`` and the ``dispersion`` that were estimated from them.
    """
    linearization = Linearization(response, weights / model.row_weights, dispersion)
    return replace(model.with_random_penalties(ridges), linearization=linearization)
