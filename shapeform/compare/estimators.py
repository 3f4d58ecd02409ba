"""A user's scikit-learn estimator as a model in a study."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.compare import baselines
from shapeform.compare.config import Config, ModelSpec
from shapeform.data.expressions import Evaluator, States
from shapeform.data.frames import as_frame, check_column, select_columns
from shapeform.data.sample import parse_offsets
from shapeform.errors import ConfigError, import_optional
from shapeform.formula import Linear
from shapeform.formula.functions import get_input_columns, is_survival_response
from shapeform.formula.nodes import Column, Node
from shapeform.losses import parse_loss
from shapeform.losses.ordinal import Ordinal
from shapeform.terms import parse


@dataclass(frozen=True)
class FittedEstimator:
    """An ``estimator`` fitted to the unconverted ``columns``.

    The response was divided by ``exp(offset)`` if ``predicts_rate``, and otherwise reduced by
    ``offset``. ``states`` has what the transforms in ``offset`` learned.
    """

    estimator: Any
    columns: list[Column]
    offset: Node | None
    states: States
    predicts_rate: bool

    def predict_proba(self, new: Any) -> pd.DataFrame:
        """Return a classifier's probabilities for each row of ``new``, by the class's number."""
        frame = as_frame(new)
        probabilities = self.estimator.predict_proba(_select_features(frame, self.columns))
        return pd.DataFrame(probabilities, frame.index, self.estimator.classes_)

    def predict(self, new: Any) -> pd.Series:
        """Return the predicted mean for each row of ``new``; a classifier's is over its classes."""
        frame = as_frame(new)
        features = _select_features(frame, self.columns)
        if _is_classifier(self.estimator):
            mean = self.estimator.predict_proba(features) @ self.estimator.classes_
        else:
            mean = np.ravel(self.estimator.predict(features))
        offset = _evaluate_expression(self.offset, frame, self.states)
        return pd.Series(
            mean * np.exp(offset) if self.predicts_rate else mean + offset, frame.index
        )


def check_estimator(spec: ModelSpec, config: Config) -> None:
    """Raise unless the study ``config`` can fit ``spec``, whose formula has no wildcard."""
    graph, estimator = parse(spec.formula), spec.estimator
    if is_survival_response(graph.response):
        raise ConfigError("an estimator cannot fit a surv() response; compare formulas")
    is_plain = all(
        isinstance(term, Linear) and not any(term.signs) and max(map(len, term.products)) == 1
        for term in graph.terms
    ) and all(isinstance(node, Column) for node in graph.expressions)
    if not (is_plain and graph.terms) or graph.effects or graph.constraints or graph.instruments:
        raise ConfigError(
            "an estimator's formula lists plain columns, as in y ~ a + b or y ~ . - id; transform "
            "them in a Pipeline"
        )
    method = "predict_proba" if _is_classifier(estimator) else "predict"
    if not hasattr(estimator, method):
        raise ConfigError(f"{type(estimator).__name__} has no method {method}")
    baselines.check_offset_link(config)
    if config.data.offset and _is_classifier(estimator):
        raise ConfigError("a classifier cannot take data.offset; use it as a covariate")
    if config.data.weights or config.offset_links:
        _find_weight_parameter(estimator)


def fit_estimator(
    spec: ModelSpec, loss: str, config: Config, data: pd.DataFrame
) -> FittedEstimator:
    """Fit a clone of the estimator of ``spec`` to the training rows ``data``.

    ``loss`` only determines the weights of rates.
    """
    graph, settings = parse(spec.formula), config.data
    estimator = import_optional("sklearn.base", "sklearn").clone(spec.estimator)
    for key, value in estimator.get_params().items():
        if key.rpartition("__")[2] == "random_state" and value is None:
            estimator.set_params(**{key: config.seed})
    states: States = {}
    offset = next(iter(parse_offsets(settings.offset, data)), None)
    predicts_rate = "log" in config.offset_links
    study_loss = parse_loss(config.loss)
    evaluator = Evaluator(select_columns(data, get_input_columns(graph.response)), states)
    response, weights = baselines.remove_offset(
        study_loss.evaluate_response(graph.response, evaluator),
        data[settings.weights].to_numpy(float) if settings.weights else np.ones(len(data)),
        _evaluate_expression(offset, data, states),
        loss if predicts_rate else None,
    )
    has_classes = isinstance(study_loss, Ordinal) or np.isin(response, (0, 1)).all()
    if _is_classifier(estimator) and not has_classes:
        raise ConfigError(f"a classifier needs a response of 0 and 1, unlike {graph.response}")
    is_weighted = settings.weights or predicts_rate
    options = {_find_weight_parameter(estimator): weights} if is_weighted else {}
    estimator.fit(_select_features(data, graph.predictors), response, **options)
    return FittedEstimator(estimator, graph.predictors, offset, states, predicts_rate)


def _is_classifier(estimator: Any) -> bool:
    return bool(import_optional("sklearn.base", "sklearn").is_classifier(estimator))


def _find_weight_parameter(estimator: Any) -> str:
    """Return the keyword that passes weights to ``estimator.fit``, or a pipeline's last step."""
    if isinstance(estimator, import_optional("sklearn.pipeline", "sklearn").Pipeline):
        name, last_step = estimator.steps[-1]
        return f"{name}__{_find_weight_parameter(last_step)}"
    parameters = inspect.signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise ConfigError(
            f"{type(estimator).__name__}.fit has no parameter sample_weight, which data.weights "
            "and a log exposure in data.offset need"
        )
    return "sample_weight"


def _select_features(frame: pd.DataFrame, columns: list[Column]) -> pd.DataFrame:
    for column in columns:
        check_column(frame, column)
    return frame[[column.name for column in columns]]


def _evaluate_expression(node: Node | None, frame: pd.DataFrame, states: States) -> Array:
    """Return the values of ``node`` in ``frame``, or zeros if it is None."""
    if node is None:
        return np.zeros(len(frame))
    return Evaluator(select_columns(frame, get_input_columns(node)), states).evaluate_finite(node)
