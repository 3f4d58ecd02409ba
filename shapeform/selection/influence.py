"""Bound the influence of each row on the selection of penalties, knots and interactions.

REML can explain one remote response by a flexible curve, which then interpolates it. So selection
uses the bounded-influence weights of Welsch (1980): Huber's weights on each row's DFFITS in a pilot
fit. They are squared, as in Huber's Proposal 2, because selection estimates variances. DFFITS is
the change of a row's fitted value on deleting the row, in standard errors, so a pilot fit that
interpolates an outlier does not mask it. A row with three times the cutoff has the weight 1/9.

The weights are continuous in the response. The final fit uses the original weights, so it estimates
the mean also under skewed noise.
"""

from dataclasses import replace

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.design.bound_model import BoundModel
from shapeform.linalg.residualizer import Residualizer
from shapeform.linalg.whitened_design import WhitenedDesign
from shapeform.selection.design_effects import whiten_design
from shapeform.selection.smoothing import SmoothModel, get_smooth_blocks

_MAX_SQUARED_RATIO = 1e6  # of DFFITS to its cutoff; keeps the weights well-conditioned
_MAX_LINK_SHIFT = 20.0  # bound on a deleted row's change of eta, so that its mean stays finite
_MIN_RESIDUAL_DF = 1e-6  # floor on one minus a leverage; above its rounding error


def compute_influence_weights(pilot: SmoothModel) -> Array:
    """Return each row's weight multiplier ``(row_count,)`` in (0, 1], from its DFFITS in ``pilot``."""
    if not any(len(block.penalized_variables) for block in get_smooth_blocks(pilot.model).values()):
        return np.ones(len(pilot.weights))
    design = whiten_fit(pilot)
    leverage = _compute_leverage(pilot, design)
    residual_df = np.maximum(1 - leverage, _MIN_RESIDUAL_DF)
    df = residual_df.sum()
    # An interpolating pilot has less than one residual df, which its noise variance ignores.
    noise = max(pilot.noise_variance / min(df, 1), TINY)
    # Influence on the row's own effect or on a linear coefficient does not change the curves.
    curve_leverage = np.maximum(leverage - _compute_leverage(pilot, _drop_terms(pilot, design)), 0)
    deleted = pilot.residual / residual_df
    squares = pilot.weights * deleted**2
    deleted_noise = np.maximum(noise - squares * residual_df / df, noise / len(squares))
    if not pilot.model.loss.link.is_identity:
        # The linearization at a fit that interpolates a large count understates its residual.
        squares = np.maximum(squares, _compute_pearson_squares(pilot, -curve_leverage * deleted))
    # One standard error, plus in quadrature the DFFITS of the largest of n normal residuals at the
    # mean leverage. The latter dominates in a small sample, where every row has influence.
    squared_cutoff = 1 + 2 * np.log(len(squares)) * curve_leverage.sum() / df
    ratios = curve_leverage * squares / deleted_noise / squared_cutoff
    sample = pilot.model.sample  # bound the influence of each trial, not of a whole proportion
    ratios /= pilot.model.loss.count_observations(sample.response, sample.weights)
    return np.asarray(1 / ratios.clip(1, _MAX_SQUARED_RATIO))


def downweight_rows(model: BoundModel, multipliers: Array) -> BoundModel:
    """Return ``model`` with its row weights times ``multipliers`` ``(row_count,)``.

    The bases are not rebuilt, because knots at weighted quantiles are discontinuous in the weights.
    """
    if multipliers.min() == 1:
        return model
    row_weights = model.row_weights * multipliers
    weights = np.bincount(model.sample.pattern_index, row_weights)
    return replace(model, row_weights=row_weights, weights=weights)


def rescale_variances(smooth: SmoothModel, multipliers: Array) -> Array:
    """Convert the variances of ``smooth``, fitted under ``multipliers``, to the original weights.

    They are relative to the noise variance, which the downweighted rows inflate, so an extreme
    outlier increases the smoothing. By the Sherman-Morrison formula, a row adds little noise if the
    curve is uncertain enough at its position to fit it.
    """
    model, leverage = smooth.model, _compute_leverage(smooth, whiten_fit(smooth))
    eta = smooth.fitted + model.sample.inputs.offset
    loss = model.loss.profile(model.sample.response, eta, model.row_weights)
    # Near an exact fit, rounding can make a deviance negative.
    losses = model.row_weights * loss.compute_deviance(model.sample.response, eta).clip(0)
    added_weights = 1 / multipliers - 1  # relative to the current weights
    increase = losses @ (added_weights / (1 + added_weights * leverage))
    ratio = 1 / (1 + increase / max(losses.sum(), TINY))
    return np.asarray(ratio * smooth.unscaled_variances)


def _compute_pearson_squares(smooth: SmoothModel, shifts: Array) -> Array:
    """Return the squared Pearson residuals at the eta of ``smooth`` plus ``shifts`` ``(row_count,)``."""
    model, sample = smooth.model, smooth.model.sample
    eta = smooth.fitted + sample.inputs.offset + shifts.clip(-_MAX_LINK_SHIFT, _MAX_LINK_SHIFT)
    loss = model.loss.profile(sample.response, smooth.fitted + sample.inputs.offset, sample.weights)
    score, curvature = loss.compute_information(sample.response, eta)
    working = model.loss.build_working_values(eta, model.row_weights, score, curvature)
    return working.weights * (working.response - eta) ** 2


def whiten_fit(smooth: SmoothModel) -> WhitenedDesign:
    """Return the whitened design of ``smooth`` under its working weights and penalties."""
    model, total = smooth.model, smooth.weights.sum()
    blocks, penalties = get_smooth_blocks(model), [np.zeros(0)]
    for name, block in blocks.items():
        multiple = model.shaped[model.layouts[name].term_index].smooth or 1
        penalties.append(block.penalties[block.penalized_variables] / multiple)  # undoes `smooth=`
    if model.random:
        penalties.append(np.repeat(model.random.penalties, model.random.level_counts))
    weights = np.bincount(model.sample.pattern_index, smooth.weights / total)
    return whiten_design(model, blocks, weights, np.concatenate(penalties) / total)


def _drop_terms(smooth: SmoothModel, design: WhitenedDesign) -> WhitenedDesign:
    """Return ``design`` with only its intercept, linear columns, and fixed and random effects."""
    model, intercept = smooth.model, smooth.model.graph.intercept
    linear = model.unpenalized[:, model.linear_slice], model.sign_constrained.matrix
    columns = np.hstack([model.unpenalized[:, : int(intercept)], *linear])
    weights = design.residualizer.sqrt_weights**2
    residualizer = Residualizer(columns, weights, intercept, model.effects)
    random = design.absorption if model.random else None
    return WhitenedDesign.from_blocks(residualizer, [], np.zeros((0, 0)), random)


def _compute_leverage(smooth: SmoothModel, design: WhitenedDesign) -> Array:
    """Return each row's leverage ``(row_count,)`` in ``design`` under the weights of ``smooth``."""
    unit_leverage = design.compute_unit_leverage()[smooth.model.sample.pattern_index]
    return np.asarray((smooth.weights / smooth.weights.sum() * unit_leverage).clip(0, 1))
