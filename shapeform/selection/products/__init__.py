"""Select the columns and prior variances of a product term.

A term that is alone in its model is selected under the model's loss, and needs no further REML.
Beside other terms it is selected on its partial residuals in an additive pilot fit.
"""

from dataclasses import replace

import numpy as np

from shapeform.design.bound_model import BoundModel
from shapeform.likelihood.linearization import has_known_dispersion
from shapeform.losses import Squared
from shapeform.selection.products.search import ForwardSelection
from shapeform.selection.products.sizing import restore_levels
from shapeform.selection.products.warm_start import approach_optimum
from shapeform.selection.reml import NoiseModel
from shapeform.selection.smoothing import SmoothModel, get_smooth_blocks
from shapeform.selection.working_gram import MAX_LINK_STD
from shapeform.solvers.irls import SampleLoss
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.products import ProductBlock, ProductPrior
from shapeform.terms.products.features import spread_indices

_MAX_SEARCH_ROWS = 80_000  # of the systematic subsample; the solve uses every row


def get_product_prior(model: BoundModel, term_index: int) -> ProductPrior | None:
    """Return the prior of the term at ``term_index``, if that is a product term."""
    block = next(iter(model.get_layouts(term_index).values())).block
    return block.product_prior if isinstance(block, ProductBlock) else None


def is_single_product_term(model: BoundModel) -> bool:
    """Return whether ``model`` is one product term, under a smooth loss on independent rows."""
    is_only_term = len(model.graph.terms) == len(model.layouts) == 1 and not model.effects
    is_plain = model.sample.clusters is None and not model.loss.quantile_level
    return is_only_term and is_plain and get_product_prior(model, 0) is not None


def fit_single_term(model: BoundModel) -> SmoothModel:
    """Return the smooth model of a ``model`` for which `is_single_product_term` holds.

    Its ``fitted`` values are already near the constrained optimum.
    """
    sample, loss, (name,) = model.sample, model.loss, model.layouts
    rows = SampleLoss(loss, sample.response, model.row_weights, sample.inputs.offset)
    known_variance = rows.weights.mean() if has_known_dispersion(model) else None
    search = _run_search(model, 0, rows, known_variance, [])
    # Selection bounded the influence of outliers, but they are part of the final fit's noise.
    inflation = 1.0 if known_variance else search.compute_noise_inflation()
    subsample, edf = search.rows, min(search.fit.edf.sum(), len(search.eta) - 1)
    loss = loss.fit_scale(subsample.response, search.eta + subsample.offset, subsample.weights, edf)
    model, rows = model.with_loss(loss), replace(rows, loss=loss)
    prior, coefficients = restore_levels(search.fit)
    prior = prior.with_variances(prior.variances / inflation)
    model = model.with_bases({0: _build_spec(model.bases[0], prior)})
    block = model.layouts[name].block
    assert isinstance(block, ProductBlock)
    penalties = (prior.term.smooth or 1) / (prior.variances @ prior.loadings)
    # Under least squares the solver reuses the warm start's Gram matrix, so that must be exact.
    dtype = np.float64 if loss.is_quadratic else np.float32
    start = approach_optimum(
        model, name, replace(block, penalties=penalties), rows, coefficients, dtype
    )
    eta, multiples = start.eta, np.ones(len(block.groups))
    information = rows.profile(eta).compute_information(rows.response, eta + rows.offset)
    working = loss.build_working_values(eta, rows.weights, *information)
    return SmoothModel(
        model.with_block(name, start.block),
        eta,
        {name: start.coefficients[1:]},
        {name: start.edf},
        working.response - eta,
        working.weights,
        search.fit.noise_variance * inflation,
        multiples,
        multiples,
    )


def select_conditional_basis(
    pilot: SmoothModel, term_index: int, required: list[tuple[int, ...]]
) -> BasisSpec:
    """Return the basis of the product term at ``term_index``, with the interactions ``required``,
    given the other terms of the ``pilot`` fit.
    """
    model, values = pilot.model, np.zeros(len(pilot.model.weights))
    for name, block in get_smooth_blocks(model).items():
        if model.layouts[name].term_index == term_index:
            coefficients = block.prior.transform @ pilot.variables[name]
            values += model.scatter_to_patterns(name, block.basis_matrix @ coefficients)
    response = pilot.residual + values[model.sample.pattern_index]
    rows = SampleLoss(Squared(), response, pilot.weights, np.zeros(len(response)))
    known_variance = pilot.noise_variance if has_known_dispersion(model) else None
    fit = _run_search(model, term_index, rows, known_variance, required).fit
    return _build_spec(model.bases[term_index], restore_levels(fit)[0])


def add_initial_cuts(smooth: SmoothModel) -> SmoothModel:
    """Return ``smooth`` with the cuts that each product block needs if the other terms are fixed."""
    model = smooth.model
    for name, block in get_smooth_blocks(model).items():
        if isinstance(block, ProductBlock) and block.needs_initial_cuts:
            coefficients = block.prior.transform @ smooth.variables[name]
            values = model.scatter_to_patterns(name, block.basis_matrix @ coefficients)
            response = smooth.residual + values[model.sample.pattern_index]
            rows = SampleLoss(Squared(), response, smooth.weights)
            start = approach_optimum(model, name, block, rows, coefficients, np.float64)
            model = model.with_block(name, start.block)
    return replace(smooth, model=model)


def _run_search(
    model: BoundModel,
    term_index: int,
    rows: SampleLoss,
    known_variance: float | None,
    required: list[tuple[int, ...]],
) -> ForwardSelection:
    """Return the finished search on a systematic subsample of ``rows``."""
    prior, x = get_product_prior(model, term_index), model.sample.inputs.covariates[term_index]
    assert prior
    max_variance = np.inf if model.loss.link.is_identity else MAX_LINK_STD**2
    indices, offset = spread_indices(len(x), _MAX_SEARCH_ROWS), np.asarray(rows.offset)
    subsample = SampleLoss(
        rows.loss, rows.response[indices], rows.weights[indices], offset[indices]
    )
    intercept = rows.loss.approximate_intercept(rows.response, offset, rows.weights)
    noise = NoiseModel(0, len(indices) - 1, known_variance, max_variance)
    positions = prior.basis.grid.locate_rows(x[indices])
    search = ForwardSelection(subsample, positions, noise, np.full(len(indices), intercept))
    search.select(prior, required)
    return search


def _build_spec(spec: BasisSpec, prior: ProductPrior) -> BasisSpec:
    interactions = tuple(p.component.axes for p in prior.parts if len(p.component.axes) > 1)
    return replace(spec, interactions=interactions, product_prior=prior)
