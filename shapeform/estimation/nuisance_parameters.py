"""Estimate a loss's nuisance parameter, such as the negative binomial's alpha, by alternation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.design.ensemble import EnsembleMember
from shapeform.design.predictor import sum_effects
from shapeform.errors import SolveError
from shapeform.estimation.pipeline import Fit, estimate_model
from shapeform.estimation.scale_equation import estimate_with_scale
from shapeform.likelihood.linearization import Likelihood, select_likelihood
from shapeform.likelihood.marginal import Cavities
from shapeform.losses import Loss

_MAX_ITER = 30
_GAIN_ATOL = 1e-10  # log-likelihood increase per unit of weight
_MARGINAL_GAIN_ATOL = 1e-3  # in total; near the precision of the random effects' variances
_NEGLIGIBLE_GAIN = 0.5  # total log-likelihood increase of a step of one standard error


def estimate_with_loss(model: BoundModel, seed: int) -> tuple[Fit, list[EnsembleMember]]:
    """Alternately fit the mean of ``model`` and the loss parameter; members have the final loss.

    The two are orthogonal, so convergence is fast. Selection under ``seed`` can cycle between fits,
    so the iteration also stops when a negligible gain no longer decreases.
    """
    if not model.loss.estimated_nuisance:
        fit, members = estimate_model(model, seed)
        if model.loss.absorbs_intercept:
            fit = _center_fit(model, fit)
            loss = model.loss.profile(model.sample.response, fit.fitted, model.sample.weights)
            members = [replace(member, model=member.model.with_loss(loss)) for member in members]
        return fit, members
    if model.loss.has_scale:
        return estimate_with_scale(model, seed)
    row_count, last_gain = len(model.sample), float("inf")
    is_marginal = select_likelihood(model) is Likelihood.MARGINAL
    tolerance = _MARGINAL_GAIN_ATOL if is_marginal else _GAIN_ATOL * row_count
    for _ in range(_MAX_ITER):
        fit, members = estimate_model(model, seed)
        compute_log_likelihood = _build_log_likelihood(members[0].model.unwhitened, fit.fitted)
        new_loss = model.loss.estimate_nuisance(compute_log_likelihood)
        gain = compute_log_likelihood(new_loss) - compute_log_likelihood(model.loss)
        if gain <= tolerance or last_gain <= gain <= _NEGLIGIBLE_GAIN:
            return fit, members
        model, last_gain = model.with_loss(new_loss), gain
    message = f"the loss parameter did not converge in {_MAX_ITER} iterations"
    raise SolveError(f"{message}; give it, as in '{model.loss}'")


def _center_fit(model: BoundModel, fit: Fit) -> Fit:
    """Return ``fit`` without the arbitrary constants that the loss of ``model`` absorbs.

    Its ``eta`` then has mean zero on the training rows, apart from the offset and random effects.
    """
    predictor, sample, fitted = fit.predictor, model.sample, fit.fitted
    if model.loss.is_stratified:
        fitted = fitted - sum_effects(predictor.effects, sample.inputs.effects)
        predictor = replace(predictor, effects=tuple(map(np.zeros_like, predictor.effects)))
    intercept = -model.weights @ model.inputs.linear @ predictor.coefficients / model.weights.sum()
    fitted = fitted + (intercept - predictor.intercept)
    return replace(fit, predictor=replace(predictor, intercept=float(intercept)), fitted=fitted)


def _build_log_likelihood(model: BoundModel, eta: Array) -> Callable[[Loss], float]:
    """Return the log-likelihood of ``model`` at ``eta`` ``(row_count,)`` as a function of the loss,
    under weights with mean one. Any random effects are integrated out.
    """
    sample = model.sample
    if select_likelihood(model) is Likelihood.MARGINAL and model.linearization:
        return Cavities.from_model(model, eta - sample.inputs.offset).compute_log_likelihood
    weights = sample.weights / sample.weights.mean()
    return lambda loss: loss.compute_log_likelihood(sample.response, eta, weights, 1)
