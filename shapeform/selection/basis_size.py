"""Adaptive basis size: forward selection of interactions, then knot refinement by edf per column."""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.formula import TermSpec
from shapeform.losses.profiled import ProfiledLoss
from shapeform.selection import products
from shapeform.selection.confounding import fit_regressor_curves, get_screened_regressors
from shapeform.selection.influence import (
    compute_influence_weights,
    downweight_rows,
    rescale_variances,
)
from shapeform.selection.interactions import choose_confounding_pairs, choose_interactions
from shapeform.selection.nugget import add_nuggets
from shapeform.selection.reml import INITIAL_VARIANCE
from shapeform.selection.smoothing import SmoothModel, get_smooth_blocks
from shapeform.terms import get_smooth_surrogate
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth.basis import TensorComponent
from shapeform.terms.smooth.covariate_distribution import SUBDIVISION, CovariateDistribution
from shapeform.terms.smooth.sizing import get_knot_axes, is_product_term, is_screened

_MAX_REFINEMENTS = 3  # each refinement costs one fit
# A component whose mean edf per variable exceeds this needs more knots (empirical).
_MAX_EDF_RATIO = 0.55
_MAIN_GROWTH, _INTERACTION_GROWTH = 2.5, 1.7  # empirical: fewer refits against excess knots
_MAX_MAIN_KNOTS, _MAX_SCREENED_KNOTS, _MAX_TENSOR_KNOTS = 250, 80, 16
_ROWS_PER_KNOT = 25
_MAX_SUBDIVIDED_SIZE = 36  # the largest initial basis with a knot at each value
_MAX_VARIABLES = 1_200  # total size at which refinement stops
_MAX_PER_ORDER = 12  # interactions of each order under a total shape, divided among its levels


def select_smooth_model(model: BoundModel) -> SmoothModel:
    """Fit the smooth model of ``model`` with selected interactions and knots."""
    bases = {
        index: replace(spec, term=get_smooth_surrogate(spec.term))
        for index, spec in model.bases.items()
    }
    model = model.with_bases(bases)
    if products.is_single_product_term(model):
        return products.fit_single_term(model)
    smooth = SmoothModel.fit(model)
    multipliers = compute_influence_weights(smooth)
    is_downweighted = multipliers.min() < 1
    if is_downweighted:  # a cold start, so that the result tends to the pilot fit with the weights
        smooth = SmoothModel.fit(downweight_rows(model, multipliers), _get_start(smooth))
    knot_steps = *[_add_knots] * _MAX_REFINEMENTS, _subdivide_intervals
    for refine in (add_nuggets, _add_interactions, *knot_steps):
        bases = {term_index: refine(smooth, term_index) for term_index in bases}
        if bases != smooth.model.bases:
            eta, variances = smooth.fitted, smooth.variances
            del smooth  # avoids two large basis matrices in memory
            model = model.with_bases(bases)
            smooth = SmoothModel.fit(
                downweight_rows(model, multipliers), eta, initial_variances=variances
            )
    if extended := _extend_for_confounding(model, smooth):
        ends = np.cumsum([len(block.groups) for block in get_smooth_blocks(model).values()])
        eta, variances = smooth.fitted, np.insert(smooth.variances, ends, INITIAL_VARIANCE)
        model = extended
        del smooth
        smooth = SmoothModel.fit(
            downweight_rows(model, multipliers), eta, initial_variances=variances
        )
    if not is_downweighted:
        return smooth
    variances = rescale_variances(smooth, multipliers)
    return SmoothModel.fit(model, _get_start(smooth), fixed_variances=variances)


def _get_start(smooth: SmoothModel) -> Array | None:
    """Return None for a cold start, unless the loss is profiled and its iterations cost more."""
    return smooth.fitted if isinstance(smooth.model.loss, ProfiledLoss) else None


def _extend_for_confounding(model: BoundModel, smooth: SmoothModel) -> BoundModel | None:
    """Return ``model`` with the knots and priors that its regressors' curves need, under the
    weights and random effects of ``smooth``; or None if no regressor is confounded.
    """
    random = smooth.model.random
    curves = fit_regressor_curves(replace(model, random=random), smooth.weights)
    if curves is None:
        return None
    for _ in range(_MAX_REFINEMENTS):
        regressor_fit = replace(smooth, model=model, variables=curves.edf, edf=curves.edf)
        bases = {
            index: replace(spec, knot_counts=_add_knots(regressor_fit, index).knot_counts)
            for index, spec in model.bases.items()
        }
        if bases == model.bases:
            break
        refined = model.with_bases(bases)
        refined_curves = fit_regressor_curves(replace(refined, random=random), smooth.weights)
        if refined_curves is None:
            break
        model, curves = refined, refined_curves
    return curves.extend_priors(model)


def _add_interactions(smooth: SmoothModel, term_index: int) -> BasisSpec:
    model, spec = smooth.model, smooth.model.bases[term_index]
    term = spec.term
    edfs, level_count = _get_edf(smooth, term_index), len(model.get_layouts(term_index))
    max_count = max(_MAX_PER_ORDER // level_count, 1)
    x = model.sample.inputs.covariates[term_index]
    is_chosen = term.s > 1 and term.interactions is None
    if not (is_product_term(term) or (is_chosen and edfs and is_screened(term))):
        return spec
    main_edf = np.array([edf.sum() for edf in edfs.values()]) if edfs else np.zeros(x.shape[1])
    arguments = get_screened_regressors(model), smooth.weights, max(2 * max_count // 3, 1)
    required = choose_confounding_pairs(x, main_edf, *arguments) if is_chosen else ()
    if is_product_term(term):
        return products.select_conditional_basis(smooth, term_index, list(required))
    working = smooth.residual, smooth.weights, smooth.noise_variance
    chosen = choose_interactions(x, main_edf, *working, term.s, max_count)
    return replace(spec, interactions=tuple(dict.fromkeys(required + chosen)) or None)


def _add_knots(smooth: SmoothModel, term_index: int) -> BasisSpec:
    """Return the basis with its highest-edf components enlarged, within the size budget."""
    model, spec = smooth.model, smooth.model.bases[term_index]
    term = spec.term
    edfs, level_count = _get_edf(smooth, term_index), len(model.get_layouts(term_index))
    size = sum(map(len, smooth.variables.values()))
    knot_counts, budget = dict(spec.knot_counts), _MAX_VARIABLES - size
    x = model.sample.inputs.covariates[term_index]
    for component, edf in sorted(edfs.items(), key=lambda pair: -pair[1].mean()):
        if edf.mean() <= _MAX_EDF_RATIO:
            break
        count, growth = _grow_component(term, component, x, level_count)
        added = level_count * len(edf) * (growth - 1)
        if 0 < added <= budget:
            knot_counts[get_knot_axes(term, component.axes)], budget = count, budget - round(added)
    return replace(spec, knot_counts=tuple(sorted(knot_counts.items())))


def _subdivide_intervals(smooth: SmoothModel, term_index: int) -> BasisSpec:
    """Return the basis with knots between the values of the covariates that it interpolates.

    With only a knot at each value, a spline cannot follow sharp features under shape constraints,
    and without them it overshoots between irregularly spaced values.
    """
    model, spec = smooth.model, smooth.model.bases[term_index]
    term, x, axes = spec.term, model.inputs.covariates[term_index], spec.subdivided_axes
    budget = _MAX_VARIABLES - sum(map(len, smooth.variables.values()))
    edfs = _get_edf(smooth, term_index)
    interacting = {axis for component in edfs if len(component.axes) > 1 for axis in component.axes}
    shapes = zip(term.direction, term.curvature, edfs.items())
    for axis, (direction, curvature, (main, edf)) in enumerate(shapes):
        # Shape constraints multiply across interactions.
        if axis in interacting and len(term.x) > 2:
            continue
        if term.has_fixed_knots or edf.mean() <= _MAX_EDF_RATIO or main.size > _MAX_SUBDIVIDED_SIZE:
            continue
        distribution = CovariateDistribution.from_rows(x[:, axis], np.ones(len(x)))
        is_irregular = distribution.count_regular_values() < len(distribution) - 2
        is_needed = direction or curvature or term.mode_shape or is_irregular
        added = (len(SUBDIVISION) - 1) * main.size * len(model.get_layouts(term_index))
        if is_needed and len(distribution) < main.size and added <= budget:
            axes, budget = (*axes, axis), budget - added
    return replace(spec, subdivided_axes=axes)


def _get_edf(smooth: SmoothModel, term_index: int) -> dict[TensorComponent, Array]:
    """Return the edf of each component's variables, maximized over the levels."""
    names = list(smooth.model.get_layouts(term_index))
    spans = get_smooth_blocks(smooth.model)[names[0]].prior.components
    return {c: np.max([smooth.edf[n][i] for n in names], axis=0) for c, i in spans.items()}


def _grow_component(
    term: TermSpec, component: TensorComponent, x: Array, level_count: int
) -> tuple[int, float]:
    """Return the next knot count and the growth factor of the variable count."""
    axes = get_knot_axes(term, component.axes)
    order, max_count = len(axes), len(x) / level_count / _ROWS_PER_KNOT
    # An interaction's knot count is that of clamped splines with as many functions.
    knots = max(
        len(m) - m.degree - 1 if order > 1 else len(m.knots) - 2 for m in component.marginals
    )
    distributions = (CovariateDistribution.from_rows(x[:, axis], np.ones(len(x))) for axis in axes)
    distinct_count = max(d.count_regular_values() for d in distributions)
    if order > 1:
        target = min(_INTERACTION_GROWTH * knots, _MAX_TENSOR_KNOTS, max_count ** (1 / order))
    else:  # knots that the formula gives are kept
        max_knots = _MAX_SCREENED_KNOTS if is_screened(term) else _MAX_MAIN_KNOTS
        target = knots if term.has_fixed_knots else min(_MAIN_GROWTH * knots, max_knots, max_count)
    count = min(round(target), distinct_count)
    return count, ((count + 2) / (knots + 2)) ** order
