"""Choose the variation bound ``V`` by cross-validation, and weight the fits along its path."""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.errors import FormulaError
from shapeform.selection.cross_validation import CrossValidator
from shapeform.tolerances import OBJECTIVE_RTOL

MAX_COMBINATIONS = 200
_BASE_STEPS, _EXTRA_STEPS = 10, 30
_MAX_T = 4.0  # a t statistic whose weight, exp(-8), is negligible
_STEPS_PAST_BEST = 2  # doublings, for a term without a shape constraint to limit overfitting
# Time is cubic in the active knots. Above the first limit the path continues only while a doubling
# lowers the held-out loss; above the second, the decrease must be proportional to the knot count.
_KNOT_LIMIT, _KNOT_COST_LIMIT = 100, 150
_KNOT_COST_FACTOR = 3  # relative cost of a knot under IRLS or linear programming (empirical)
# Above the first limit the path also ends once the folds interpolate: their training loss is below
# this fraction of the held-out loss, so a larger bound has almost no residual left to fit.
_INTERPOLATION_RATIO = 0.05


@dataclass(frozen=True)
class Path:
    """The evaluated ``bounds``, their held-out ``losses`` and their ensemble weights."""

    bounds: Array
    losses: Array
    shares: Array


def get_default_bounds(model: BoundModel) -> dict[int, float]:
    """Return mid-range bounds by term index of ``model``, for use before cross-validation."""
    return {
        term_index: V[len(V) // 2] if isinstance(V, tuple) else 8 * _compute_unit(model)
        for term_index, V in model.V.items()
        if V is not None
    }


def choose_bounds(model: BoundModel, seed: int) -> tuple[list[Bounds], Array, dict[int, Path]]:
    """Return each ensemble member's bounds, the weights ``(member_count,)``, and the path of each
    tuned term of ``model``. ``seed`` determines the folds.
    """
    grids = {term_index: V for term_index, V in model.V.items() if isinstance(V, tuple)}
    tuned = [term_index for term_index, V in model.V.items() if V == "cv"]
    unit = _compute_unit(model) if tuned else 0.0
    grid_size = prod(map(len, grids.values()))
    if grid_size > MAX_COMBINATIONS:
        message = f"the lists of V make {grid_size:,} combinations; the limit is {MAX_COMBINATIONS}"
        raise FormulaError(message)
    candidates = [dict(zip(grids, values)) for values in product(*grids.values())]
    chosen, paths = candidates[0], {}
    if grid_size > 1:
        validator = CrossValidator(model, 10, seed)
        losses = np.array(
            [validator.compute_losses(get_default_bounds(model) | c).sum() for c in candidates]
        )
        chosen = candidates[losses.argmin()]
        for term_index, values in grids.items():
            best = [losses[[c[term_index] == value for c in candidates]].min() for value in values]
            weights = 1.0 * np.equal(values, chosen[term_index])
            paths[term_index] = Path(np.array(values), np.array(best), weights)
    if not tuned:
        return [chosen], np.ones(1), paths
    path = _compute_path(CrossValidator(model, 5, seed), chosen, tuned, unit)
    positive = path.shares > 0
    members: list[Bounds] = [chosen | dict.fromkeys(tuned, V) for V in path.bounds[positive]]
    return members, path.shares[positive], paths | dict.fromkeys(tuned, path)


def _compute_unit(model: BoundModel) -> float:
    """Return the scale of ``V``: the response's standard deviation, at most 1 on a link scale."""
    link, sample = model.loss.link, model.sample
    if link.is_identity:
        return model.compute_response_scale()
    if model.loss.absorbs_intercept:  # the response is a code, which has no scale
        return 1.0
    mean = np.average(sample.response, weights=sample.weights)
    std = np.average((sample.response - mean) ** 2, weights=sample.weights) ** 0.5
    if not std:
        return 1.0
    slope = link.mean(link.compute_eta(np.array([mean])))[1].item()
    return min(1.0, 2.0 ** np.ceil(np.log2(std / slope)))


def _compute_path(
    validator: CrossValidator, fixed: dict[int, float], tuned: list[int], unit: float
) -> Path:
    """Weight each bound by ``exp(-t**2 / 2)``, with ``t`` the paired statistic against the best.

    Selecting one bound has high variance, and a mean of fits keeps their shape. The bounds double
    from ``unit / 2``. They stop early if ``t > _MAX_T`` or the knot budget is exceeded, and
    continue past ``_BASE_STEPS`` while the last is clearly best, as with low noise.
    """
    bounds: list[float] = []
    losses: list[Array] = []
    needs_bound = any(validator.model.shaped[i].traits.needs_bound for i in tuned)
    for step in range(_BASE_STEPS + _EXTRA_STEPS):
        bounds.append(unit * 2.0 ** (step - 1))
        losses.append(validator.compute_losses(fixed | dict.fromkeys(tuned, bounds[-1])))
        t = _compute_paired_t(np.array(losses))
        if step and _exceeds_budget(validator, losses[-1].sum(), losses[-2].sum()):
            break
        if needs_bound and step >= np.sum(losses, axis=1).argmin() + _STEPS_PAST_BEST:
            break
        if t[-1] > _MAX_T or (step + 1 >= _BASE_STEPS and (t[-1] > 0 or t[-2] < 1)):
            break
    weights = np.exp(-(t**2) / 2) * (t < _MAX_T)
    return Path(np.array(bounds), np.sum(losses, axis=1), weights / weights.sum())


def _exceeds_budget(validator: CrossValidator, loss: float, previous_loss: float) -> bool:
    knots = validator.knot_count * (1 if validator.model.loss.is_quadratic else _KNOT_COST_FACTOR)
    if knots <= _KNOT_LIMIT:
        return False
    is_interpolating = validator.training_losses.mean() < _INTERPOLATION_RATIO * loss
    return bool(is_interpolating or loss > previous_loss * min(1, _KNOT_COST_LIMIT / knots))


def _compute_paired_t(losses: Array) -> Array:
    """Return the paired t statistic of each row of ``losses`` against the best row."""
    totals = losses.sum(axis=1)
    differences = losses - losses[totals.argmin()]
    std_errors = differences.std(axis=1, ddof=1) * np.sqrt(differences.shape[1])
    # Inactive bounds all give the same fit, up to rounding error.
    atol = OBJECTIVE_RTOL * totals.min() + np.spacing(totals.max()) * 5
    return (totals - totals.min()) / np.maximum(std_errors, atol)
