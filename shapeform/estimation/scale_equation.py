"""Solve for the scale of a loss, such as Huber's MAD or the beta precision, jointly with the fit.

The scale is a fixed point of the map that fits the model and re-estimates the scale from its
residuals. The secant method finds it, safeguarded by a bracket. A smooth model needs no refits: its
scale is selected with its penalties, as in Wood, Li, Shaddick and Augustin (2017).
"""

import numpy as np

from shapeform.design.bound_model import BoundModel
from shapeform.errors import SolveError
from shapeform.estimation.pipeline import Estimates, Fit, estimate_model
from shapeform.selection.basis_size import select_smooth_model
from shapeform.validation.model_checks import validate_model

_MAX_ITER = 60
_SCALE_RTOL = 1e-7
# Selection is discontinuous in the scale, so it stops at this multiple of 1 / sqrt(row_count).
# That is about a quarter of the relative standard error of either scale.
_SELECTION_RTOL = 0.3
_MAX_EXTRAPOLATION = 100.0  # the largest factor between a proposal and the re-estimated scale


def estimate_with_scale(model: BoundModel, seed: int) -> Estimates:
    """Fit ``model`` under ``seed``. The members of the result have the loss that they minimize."""
    sample, loss = model.sample, model.loss
    y, offset, weights = sample.response, sample.inputs.offset, sample.weights
    loss = loss.fit_scale(y, offset + loss.approximate_intercept(y, offset, weights), weights)
    is_selected = bool(model.shaped or model.random or sample.time_index)
    if is_selected and not sample.time_index and all(t.smooth for t in model.shaped.values()):
        return estimate_model(model.with_loss(loss), seed)
    if is_selected:
        validate_model(model)
        loss = select_smooth_model(model.with_loss(loss)).model.loss
    rtol = _SELECTION_RTOL / np.sqrt(len(y)) if is_selected else _SCALE_RTOL
    low, high, previous = 0.0, np.inf, None
    for _ in range(_MAX_ITER):
        fit, members = estimate_model(model.with_loss(loss), seed)
        (scale,) = loss.estimated_nuisance
        (updated,) = loss.fit_scale(y, fit.fitted, weights, _sum_edf(fit)).estimated_nuisance
        change = updated - scale
        low, high = (scale, high) if change > 0 else (low, scale)
        if min(abs(change), high - low) <= rtol * scale:
            return fit, members
        proposal = updated
        if previous:  # where the map is no contraction, extrapolate until the root is bracketed
            slope = min((change - previous[1]) / (scale - previous[0]), -_SCALE_RTOL)
            limits = updated / _MAX_EXTRAPOLATION, updated * _MAX_EXTRAPOLATION
            proposal = np.clip(scale - change / slope, *limits)
        midpoint = np.sqrt(low * high) if low else 0.0
        proposal = next(s for s in (proposal, midpoint, updated) if low < s < high)
        loss, previous = loss.with_nuisance(float(proposal)), (scale, change)
    message = f"the {loss.nuisance_name} of the loss did not converge in {_MAX_ITER} iterations"
    raise SolveError(f"{message}; give it, as in '{loss}'")


def _sum_edf(fit: Fit) -> float:
    """Return the edf of the shaped terms and random effects of ``fit``."""
    edf = sum(fit.compute_edf().values()) + sum(effect.edf for effect in fit.predictor.random)
    return float(min(edf, len(fit.fitted) - 1))
