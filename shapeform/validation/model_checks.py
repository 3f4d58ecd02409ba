"""The validation step of a fit. Checks that need no solver run when the model is constructed."""

from dataclasses import replace

from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.bound_model import BoundModel, build_bound_model
from shapeform.errors import ConfigError
from shapeform.formula import ModelGraph
from shapeform.formula.graph import format_product
from shapeform.losses import Loss
from shapeform.losses.cox import Cox
from shapeform.solvers.solve import CandidateSolution
from shapeform.validation.autoregression import check_ar1_model
from shapeform.validation.partial_likelihood import check_partial_likelihood
from shapeform.validation.pooled import check_pooled_terms
from shapeform.validation.random_slopes import check_random_slopes
from shapeform.validation.separation import check_replication, check_response, check_separation
from shapeform.validation.shape_identifiability import check_shape_identifiability


def check_instrument_options(graph: ModelGraph, loss: Loss, cov_type: str | None) -> None:
    """Raise if ``graph`` has instruments, and ``loss`` or ``cov_type`` does not support them."""
    if graph.instruments and not loss.is_quadratic:
        raise ConfigError(f"instruments need the squared loss, not {loss}")
    if graph.instruments and cov_type == "HC3":
        raise ConfigError("HC3 is not available with instruments; use HC1 or cluster=")


def adapt_design(design: Design, loss: Loss) -> Design:
    """Return ``design`` with a centered fit if ``loss`` absorbs the intercept."""
    if not loss.absorbs_intercept:
        return design
    return replace(design, graph=replace(design.graph, is_centered=True))


def _check_intercept_is_free(model: BoundModel) -> None:
    """Raise if the formula restricts the intercept, which the loss of ``model`` absorbs, or has
    fixed effects that the loss does not absorb.
    """
    reason = f"the {model.loss} loss does not identify the intercept"
    if not model.graph.intercept:
        raise ConfigError(f"{reason}, so the formula cannot remove it; delete '0 +' or '- 1'")
    if model.graph.effects and not model.loss.is_stratified:  # no likelihood conditions them out
        raise ConfigError(
            f"the {model.loss} loss takes no fixed effects, which bias its coefficients when levels "
            f"have few rows; add re({format_product(model.graph.effects[0])}), or with many rows in "
            "each level use C()"
        )
    for constraint in model.constraints:
        if constraint.constrains_intercept:
            raise constraint.make_error(
                f"{reason}; constrain slope(), coef() or a difference, as in fit(x=1) >= fit(x=0)"
            )


def build_checked_model(design: Design, sample: Sample, loss: Loss) -> BoundModel:
    """Return the bound model; raise if the response is invalid or a shape is not identified."""
    loss, response = loss.bind_response(design, sample)
    sample = replace(sample, response=response)
    check_response(design.graph, sample, loss)
    model = build_bound_model(adapt_design(design, loss), sample, loss)
    if loss.absorbs_intercept:
        _check_intercept_is_free(model)
    if sample.time_index:
        check_ar1_model(model)
    check_pooled_terms(model)
    check_shape_identifiability(design, model.inputs, model.V, len(sample))
    return model


def validate_model(model: BoundModel) -> CandidateSolution | None:
    """Raise unless ``model`` has a finite optimum; return that optimum if the check computed it."""
    check_replication(model)
    check_random_slopes(model)
    if isinstance(model.loss, Cox):
        check_partial_likelihood(model, model.loss)
        if model.shaped and all(term.smooth for term in model.shaped.values()):
            return None
    return check_separation(model)
