"""Reject models whose rows cannot be whitened for AR(1) noise."""

from shapeform.design.bound_model import BoundModel
from shapeform.errors import ConfigError
from shapeform.formula.graph import format_product
from shapeform.likelihood.linearization import Likelihood, select_likelihood
from shapeform.terms.smooth import SmoothBlock
from shapeform.terms.smooth.sizing import is_product_term


def check_ar1_model(model: BoundModel) -> None:
    """Raise `ConfigError` unless the loss, terms and effects of ``model`` support ``ar1``.

    If ``model`` has no time index, the series are unknown and their effects are not checked.
    """
    graph, loss, sample = model.graph, model.loss, model.sample
    if loss.absorbs_intercept or (loss.link.is_identity and not loss.is_quadratic):
        raise ConfigError(f"ar1= needs a loss that models the mean, not loss='{loss}'")
    if graph.instruments:
        raise ConfigError("ar1= is not available with instruments; use cluster=")
    if sample.second_clusters is not None:
        raise ConfigError("ar1= takes one cluster column, which identifies the series, not two")
    for layout in model.layouts.values():
        term = model.shaped[layout.term_index]
        if not (term.smooth and isinstance(layout.block, SmoothBlock)):
            raise ConfigError(
                f"ar1= is for smooth and linear terms, but {term.label} is not smooth; use "
                "spline(), or cluster= instead of ar1="
            )
        if is_product_term(term):  # its columns are selected on rows that are not whitened
            raise ConfigError(
                f"ar1= is not available for {term.label}, which has a factor or 5 or more "
                "covariates; write it as a sum of smaller terms, or use cluster= instead of ar1="
            )
    if sample.time_index:
        _check_series_effects(model)
    if select_likelihood(model) is not Likelihood.JOINT:
        raise ConfigError(
            f"ar1= would bias the effects of this model under loss='{loss}'; use cluster= without "
            "ar1=, or remove the effects"
        )


def _check_series_effects(model: BoundModel) -> None:
    """Raise `ConfigError` if a fixed or random effect of ``model`` varies within a series."""
    graph, sample = model.graph, model.sample
    assert sample.time_index
    rows, previous = sample.time_index.rows, sample.time_index.previous
    for codes, labels in (
        (sample.inputs.effects, map(format_product, graph.effects)),
        (sample.inputs.random, (term.label for term in graph.random.values())),
    ):
        for label, is_varying in zip(labels, (codes[rows] != codes[previous]).any(axis=0)):
            if is_varying:
                raise ConfigError(
                    f"with ar1=, the effect {label} must be constant within each series; set "
                    "cluster= to it, or make it an ordinary term with C()"
                )
