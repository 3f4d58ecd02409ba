"""The IRLS working model: a fit under any loss as weighted least squares, for inference."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.sample import Sample
from shapeform.design.bound_model import BoundModel
from shapeform.likelihood.linearization import (
    compute_weight_inflation,
    has_known_dispersion,
    linearize_model,
)
from shapeform.losses import Loss
from shapeform.losses.profiled import GramCorrection
from shapeform.program.linear_blocks import FixedEffects, RandomEffects
from shapeform.solvers.quantile.density import estimate_local_information, smooth_curvature


@dataclass(frozen=True)
class WorkingModel:
    """``weights * (response - fitted)`` is each row's score, on the link scale less the offset.

    ``dispersion`` is the variance of a row of weight one, if the loss implies it. ``total_weight``
    is the sum of the weights on the scale of the penalties. ``known_variance`` is the noise
    variance under weights that sum to one, if the mean determines it, as for a binary response.
    It includes the factor ``weight_inflation``, which the weighted residuals do not show.
    ``is_moderated`` asks for a sandwich estimator that is moderated toward the variance of ``loss``.
    """

    sample: Sample
    loss: Loss
    response: Array
    weights: Array
    fitted: Array
    intercept: bool
    dispersion: float | None
    effects: FixedEffects | None
    non_nested_effects: list[Array]
    total_weight: float
    known_variance: float | None
    random: RandomEffects | None = None
    min_variance: float = 0.0
    weight_inflation: float = 1.0
    is_moderated: bool = False
    correction: GramCorrection | None = None  # of a profiled loss

    @classmethod
    def from_model(cls, model: BoundModel, eta: Array, iid: bool) -> "WorkingModel":
        """Linearize ``model`` at ``eta`` ``(row_count,)``; ``iid`` assumes a common error density.

        ``effects`` and ``random`` have a row for each covariate pattern.
        """
        loss, design, sample = model.loss, model.design, model.sample
        y, dispersion = sample.response, loss.dispersion
        loss = loss.profile(y, eta, sample.weights)
        is_known = has_known_dispersion(model)
        if model.random and not is_known:  # the penalties are relative to an estimated dispersion
            dispersion = None
        if loss.quantile_level and (model.random or (model.shaped and not iid)):
            score, curvature = estimate_local_information(loss, y, eta, sample.inputs)
            if model.noise_density is not None:
                curvature = model.noise_density
            elif model.effects:
                # A fixed effect is its level's quantile, so residuals concentrate at zero.
                levels = sample.inputs.effects.T
                shifts = sum(_compute_loo_quantile(y - eta, c, loss.quantile_level) for c in levels)
                curvature = estimate_local_information(loss, y, eta + shifts, sample.inputs)[1]
        elif loss.has_bounded_score and not (iid or loss.quantile_level):
            # Under heteroscedasticity, fewer rows are in the quadratic part where noise is large.
            score, curvature = loss.compute_derivatives(y, eta)
            curvature = smooth_curvature(curvature, eta, sample.inputs, sample.weights)
        elif local := linearize_model(model, eta - sample.inputs.offset).linearization:
            score, curvature = local.compute_information(eta - sample.inputs.offset)
        else:
            score, curvature = loss.compute_information(y, eta, iid)
        fitted = eta - sample.inputs.offset
        response, weights, curvature = loss.build_working_values(
            fitted, sample.weights, score, curvature
        )
        total, inflation = model.row_weights @ curvature, compute_weight_inflation(model)
        return cls(
            sample,
            loss,
            response,
            weights,
            fitted,
            design.graph.intercept,
            dispersion,
            model.effects,
            _get_non_nested_effects(sample),
            float(total),
            inflation * sample.weights.mean() / weights.sum() if is_known else None,
            model.random,
            model.compute_min_noise_variance() / total,
            inflation,
            correction=GramCorrection.from_loss(loss, y, eta, sample.weights, weights),
        )

    @property
    def effects_df(self) -> int:
        return sum(int(codes.max()) for codes in self.non_nested_effects)


def _compute_loo_quantile(values: Array, codes: Array, tau: float) -> Array:
    """Return each row's leave-one-out ``tau`` quantile of ``values`` within its level.

    For one level with the values 1, 2, 6 the medians are 4, 3.5 and 1.5.
    """
    order, counts = np.lexsort((values, codes)), np.bincount(codes)
    starts, rank = (np.cumsum(counts) - counts)[codes], np.argsort(order)
    position = starts + tau * (counts[codes] - 2)
    below, above = np.floor(position).astype(int), np.ceil(position).astype(int)
    low, high = (values[order[i + (i >= rank)]] for i in (below, above))
    return low + (position - below) * (high - low)


def _get_non_nested_effects(sample: Sample) -> list[Array]:
    """Return the codes of the fixed effects that cost degrees of freedom.

    As in fixest, an effect that is nested in the clusters does not.
    """
    return [codes for codes in sample.inputs.effects.T if not is_nested_in_clusters(codes, sample)]


def is_nested_in_clusters(codes: Array, sample: Sample) -> bool:
    """Return whether each level of ``codes`` ``(row_count,)`` lies in one cluster of ``sample``,
    under either clustering.
    """
    clusterings = (ids for ids in (sample.clusters, sample.second_clusters) if ids is not None)
    return any(len(np.unique(codes * (c.max() + 1) + c)) == codes.max() + 1 for c in clusterings)
