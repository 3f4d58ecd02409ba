"""scikit-learn baseline models for a study, at their default settings."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.compare.config import Config, ModelSpec
from shapeform.data.design import Design, Inputs
from shapeform.data.sample import prepare_sample
from shapeform.errors import ConfigError, format_suggestion, import_optional
from shapeform.formula.functions import is_survival_response
from shapeform.losses import parse_loss
from shapeform.results.prediction import PredictionData
from shapeform.terms import parse

_ESTIMATOR_CLASSES = {
    "gradient_boosting": ("ensemble", "HistGradientBoosting"),
    "random_forest": ("ensemble", "RandomForest"),
    "decision_tree": ("tree", "DecisionTree"),
    "mlp": ("neural_network", "MLP"),
}


@dataclass(frozen=True)
class FittedBaseline:
    """An ``estimator`` fitted to a standardized response and features, which the MLP needs.

    ``center`` and ``scale`` ``(1 + feature_count,)`` are those of the response, then the features.
    If ``predicts_rate``, the response was divided by the exposure, ``exp(offset)``.
    """

    design: Design
    estimator: Any
    center: Array
    scale: Array
    predicts_rate: bool

    def predict_proba(self, new: Any, unseen: str = "raise") -> pd.DataFrame:
        """Return a classifier's probabilities for each row of ``new``, by the class's number."""
        rows = PredictionData.from_design(self.design, new, unseen)
        probabilities = self.estimator.predict_proba(self._standardize(rows.inputs))
        return pd.DataFrame(rows.expand_rows(probabilities), rows.index, self.estimator.classes_)

    def _standardize(self, inputs: Inputs) -> Array:
        return np.asarray((_build_features(inputs) - self.center[1:]) / self.scale[1:])

    def predict(self, new: Any, unseen: str = "raise") -> pd.Series:
        """Return the predicted mean for each row of ``new``."""
        rows, model = PredictionData.from_design(self.design, new, unseen), self.estimator
        columns = self._standardize(rows.inputs)
        if hasattr(model, "classes_"):
            scaled = model.predict_proba(columns) @ model.classes_
        else:
            scaled = model.predict(columns)
        mean = self.center[0] + self.scale[0] * scaled
        offset = rows.inputs.offset
        mean = mean * np.exp(offset) if self.predicts_rate else mean + offset
        return pd.Series(rows.expand_rows(mean), rows.index)


def build_estimator(spec: ModelSpec, loss_text: str, config: Config) -> Any:
    """Validate the baseline ``spec`` under ``loss_text`` and return its unfitted estimator."""
    assert spec.baseline is not None
    graph, loss = parse(spec.formula), parse_loss(loss_text)
    if graph.instruments:
        raise ConfigError("a baseline cannot use instruments")
    if is_survival_response(graph.response):
        raise ConfigError("a baseline cannot fit a surv() response; compare formulas")
    is_monotone = any(any(getattr(term, "signs", ())) for term in graph.terms)
    if is_monotone and spec.baseline == "mlp":
        raise ConfigError("mlp takes no monotone constraints; the baselines made of trees do")
    if is_monotone and loss.name == "ordinal":
        raise ConfigError(
            "multiclass trees take no monotone constraints; give this model loss = 'squared'"
        )
    if is_monotone and "monotonic_cst" in spec.params:
        raise ConfigError("give the directions once: in the formula, or as monotonic_cst")
    if graph.shaped or graph.effects or graph.random or graph.constraints or not graph.terms:
        raise ConfigError(
            "a baseline's formula lists plain covariates, as in y ~ a + C(g) + lin(b, increasing)"
        )
    check_offset_link(config)
    module, name = _ESTIMATOR_CLASSES[spec.baseline]
    name += "Classifier" if loss.name in ("binomial", "ordinal") else "Regressor"
    model = getattr(import_optional(f"sklearn.{module}", "sklearn"), name)(random_state=config.seed)
    if spec.baseline == "gradient_boosting" and loss.name in ("poisson", "gamma", "quantile"):
        model.set_params(loss=loss.name, quantile=loss.quantile_level)
    elif loss.name not in ("squared", "binomial", "ordinal"):
        raise ConfigError(f"{spec.baseline} has no {loss} loss; give this model loss = 'squared'")
    for key in spec.params.keys() - model.get_params().keys():
        raise ConfigError(
            f"{name} has no parameter {key!r}{format_suggestion(key, model.get_params())}"
        )
    return model.set_params(**spec.params)


def fit_baseline(spec: ModelSpec, loss: str, config: Config, data: pd.DataFrame) -> FittedBaseline:
    """Fit the baseline ``spec`` under ``loss`` to the training rows ``data``."""
    settings, graph = config.data, parse(spec.formula)
    design, sample = prepare_sample(
        graph,
        data,
        settings.weights,
        settings.offset,
        settings.missing,
        evaluate_response=parse_loss(config.loss).evaluate_response,
    )
    predicts_rate = "log" in config.offset_links
    response, weights = remove_offset(
        sample.response, sample.weights, sample.inputs.offset, loss if predicts_rate else None
    )
    values = np.column_stack([response, _build_features(sample.inputs)])
    center = values.mean(axis=0)
    scale = np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), 1)
    if not parse_loss(loss).link.is_identity:
        center[0], scale[0] = 0, 1
    values, model = (values - center) / scale, build_estimator(spec, loss, config)
    signs = [column.sign for column in design.columns] + [0] * len(design.random)
    if any(signs):
        model.set_params(monotonic_cst=signs)
    is_weighted = sample.weighted or predicts_rate
    options = {"sample_weight": weights / weights.mean()} if is_weighted else {}
    with warnings.catch_warnings(action="ignore"):  # an MLP would warn on every split
        model.fit(values[:, 1:], values[:, 0], **options)
    return FittedBaseline(design, model, center, scale, predicts_rate)


def check_offset_link(config: Config) -> None:
    """Raise if ``config`` has an offset that `remove_offset` cannot remove from the response."""
    if unsupported_links := config.offset_links - {"log"}:
        raise ConfigError(
            f"a baseline cannot take data.offset = {config.data.offset!r} under the "
            f"{min(unsupported_links)} link; remove data.offset and use it as a covariate"
        )


def remove_offset(
    response: Array, weights: Array, offset: Array, rate_loss: str | None
) -> tuple[Array, Array]:
    """Return the ``response`` and ``weights`` of the equivalent fit without ``offset``.

    ``offset`` is a log exposure under ``rate_loss``, or additive if that is None.
    """
    if rate_loss is None:
        return response - offset, weights
    # The Poisson and quantile losses of a count are those of its rate, weighted by exposure.
    # The gamma deviance is scale invariant, so its weights do not change.
    exposure = np.exp(offset)
    is_scale_invariant = parse_loss(rate_loss).name == "gamma"
    return response / exposure, weights if is_scale_invariant else weights * exposure


def _build_features(inputs: Inputs) -> Array:
    """Return the feature matrix. Its only random effects are 0/1 missing-value indicators."""
    return np.hstack([inputs.linear, inputs.random])
