"""A validated model comparison: the common rows, the splits, and the scoring of one split."""

import hashlib
import pickle
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from shapeform import progress
from shapeform.arrays import Array
from shapeform.compare import baselines, estimators, metrics
from shapeform.compare.config import Config, ModelSpec
from shapeform.compare.splits import Splits
from shapeform.data import missing_values
from shapeform.data.classes import Classes
from shapeform.data.expressions import Evaluator
from shapeform.data.files import OPTIONS, ColumnUse, DataRequirements, Source
from shapeform.data.frames import as_frame, select_columns
from shapeform.data.sample import filter_rows, parse_offsets, select_complete_rows
from shapeform.data.spells import Spells, compute_strata
from shapeform.data.wildcard import expand_wildcard
from shapeform.errors import ConfigError, DataError, InvalidRowsError, ShapeformError
from shapeform.formula import ModelGraph
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Column, Node
from shapeform.losses import parse_loss
from shapeform.losses.concordance import compute_concordance
from shapeform.model import Model
from shapeform.results.results import Results
from shapeform.terms import parse

Record = dict[str, Any]


@dataclass(frozen=True)
class ComparisonTask:
    """``frame`` has the rows that every model can use; ``dropped`` counts the others by reason.

    ``source`` is the path of the data file, and ``total_row`` the number of its dropped totals row.
    """

    config: Config
    frame: pd.DataFrame
    splits: Splits
    dropped: dict[str, int]
    source: Path | None
    total_row: int | None = None

    @classmethod
    def from_config(cls, config: Config, directory: Path, data: Any) -> "ComparisonTask":
        """Load and validate ``data``, or the source of ``config`` relative to ``directory``.

        This raises every error that is detectable before fitting.
        """
        graphs = _parse_graphs(config)
        settings, plan = config.data, config.resampling
        if (data is None) == (settings.source is None):
            raise ConfigError("give the data once: either as data.source in the config or as data=")
        frame, total_row = _load_rows(config, directory, data)
        auxiliary = _list_auxiliary_nodes(config, frame)
        reserved, required = get_input_columns(*auxiliary), []
        predictors: list[Column] = []
        for name, graph in graphs.items():
            with _prefix_errors(name):
                expanded, _ = expand_wildcard(graph, frame, reserved, settings.missing)
                nodes = [*expanded.expressions, *expanded.instrument_expressions, graph.response]
                select_columns(frame, get_input_columns(*nodes))
            required += nodes
            predictors += expanded.predictors
        config = _with_default_formulas(config, predictors)
        required += auxiliary
        table = select_columns(frame, get_input_columns(*required))
        missing = missing_values.find_missing(table, required)
        if settings.missing == "indicator":  # only covariates are imputed
            response = _get_response(config)
            not_imputed = {column.name for column in get_input_columns(response, *auxiliary)}
            missing = {name: mask for name, mask in missing.items() if name in not_imputed}
        kept, dropped, _ = select_complete_rows(frame, missing, settings.weights, "drop")
        if total_row:
            dropped[f"a total, in row {total_row} of the file"] = 1
        # Each split expands a wildcard again, which needs the columns that it excludes.
        wildcards = [graph.wildcard for graph in graphs.values() if graph.wildcard]
        excluded = [column.name for wildcard in wildcards for column in wildcard.excluded]
        frame = frame[list(dict.fromkeys([*table.columns, *excluded]))].iloc[kept]
        groups = np.arange(len(frame))
        if settings.cluster and plan.scheme in ("holdout", "kfold"):
            clusters = table.columns[settings.cluster][kept]
            groups = _encode_groups(clusters, frame[settings.cluster], "group")
        if plan.column:
            keys = table.columns[plan.column][kept]
            groups = _encode_groups(keys, frame[plan.column], plan.scheme)
        source = (directory / settings.source).resolve() if settings.source else None
        task = cls(config, frame, Splits(plan, groups, config.seed), dropped, source, total_row)
        for name, spec in config.models.items():
            with _prefix_errors(name):
                if spec.estimator is not None:
                    estimators.check_estimator(task._expand_spec(name, frame), config)
                    continue
                if spec.baseline:
                    baselines.build_estimator(spec, task._get_loss(name), config)
                task._build_model(name, frame)
        y_true = task._evaluate_response(frame, frame)
        for metric in config.metric:
            scoring_loss = metrics.get_scoring_loss(metric, config.loss)
            is_invalid, allowed = scoring_loss.find_invalid_responses(y_true)
            if is_invalid.any():
                rows = select_columns(frame, []).describe_rows(is_invalid)
                raise DataError(
                    f"the metric {metric} needs a response that is {allowed}, unlike {rows}"
                )
        return task

    def fit_model(self, name: str, train: pd.DataFrame) -> Any:
        """Fit the model ``name`` to the rows ``train``."""
        spec, config = self.config.models[name], self.config
        if spec.baseline is None and spec.estimator is None:
            with progress.track_progress(disable=True):  # the study has a separate progress bar
                return self._build_model(name, train).fit()
        fit = baselines.fit_baseline if spec.baseline else estimators.fit_estimator
        with threadpool_limits(1):
            return fit(self._expand_spec(name, train), self._get_loss(name), config, train)

    def score_split(self, split: int) -> list[Record]:
        """Fit every model on the training rows of ``split`` and score it on the test rows."""
        train, test = (self.frame.iloc[rows] for rows in self.splits[split])
        weight_column = self.config.data.weights
        weights = test[weight_column].to_numpy(float) if weight_column else None
        common = {
            "split": split,
            "train": self.splits.get_train_fraction(split),
            "n_train": len(train),
            "n_test": len(test),
        }
        records, y_true = [], None
        for name in self.config.models:
            start = time.perf_counter()
            scores: dict[str, float] = dict.fromkeys(self.config.metric, np.nan)
            try:
                y_true = self._evaluate_response(train, test) if y_true is None else y_true
                model = self.fit_model(name, train)
                scores, reason = self._compute_scores(model, test, y_true, weights)
            except Exception as error:  # one model's failure must not end the study
                reason = _format_failure(error)
            seconds, score = time.perf_counter() - start, scores[self.config.metric[0]]
            outcome = {"score": score, "seconds": seconds, "error": reason}
            records.append(
                {"model": name, **common, **outcome, **(scores if len(scores) > 1 else {})}
            )
        return records

    def compute_fingerprint(self) -> str:
        """Return a hash of the config, the data, the library versions and this package's source."""
        digest = hashlib.sha256(
            repr(
                (self.config.model_dump(), get_library_versions(), self.frame.dtypes.to_dict())
            ).encode()
        )
        for name, spec in self.config.models.items():
            if spec.estimator is not None:
                digest.update(_hash_estimator(name, spec.estimator).encode())
        digest.update(pd.util.hash_pandas_object(self.frame, index=False).to_numpy().tobytes())
        for path in sorted(Path(__file__).parents[1].rglob("*.py")):
            digest.update(path.read_bytes())
        return digest.hexdigest()[:32]

    def _compute_scores(
        self, model: Any, test: pd.DataFrame, y_true: Array, weights: Array | None
    ) -> tuple[dict[str, float], str]:
        """Return each metric's score on ``test``, or NaN, and the reason for the first NaN."""
        scores: dict[str, float] = {}
        options = {} if isinstance(model, estimators.FittedEstimator) else {"unseen": "average"}
        y_pred, reasons = model.predict(test, **options).to_numpy(), []
        for metric in self.config.metric:
            try:
                if metric == "concordance":
                    score = compute_concordance(*self._read_spells(test), y_pred, weights)
                elif metrics.needs_probabilities(metric, self.config.loss):
                    table = model.predict_proba(test, **options)
                    if isinstance(model, Results):
                        table.columns = Classes(tuple(table)).values
                    score = metrics.compute_class_score(metric, y_true, table, weights)
                else:
                    score = metrics.compute_score(metric, self.config.loss, y_true, y_pred, weights)
                reasons += [] if np.isfinite(score) else ["the score is not finite"]
            except DataError as error:  # the other metrics may be defined
                score = np.nan
                reasons.append(_format_failure(error))
            scores[metric] = score if np.isfinite(score) else np.nan
        return scores, next(iter(reasons), "")

    def _expand_spec(self, name: str, frame: pd.DataFrame) -> ModelSpec:
        formula = self._expand_formula(name, frame)
        return self.config.models[name].model_copy(update={"formula": formula})

    def _build_model(self, name: str, frame: pd.DataFrame) -> Model:
        config, data = self.config, self.config.data
        # Groups that the outer splits do not divide must not be divided by the tuning folds.
        group_column = config.resampling.column if config.resampling.scheme == "group" else None
        formula, loss = self._expand_formula(name, frame), self._get_loss(name)
        options: dict[str, Any] = {"cluster": data.cluster or group_column, "seed": config.seed}
        options["ar1"] = None if config.models[name].baseline else data.ar1
        return Model(formula, frame, data.weights, data.offset, loss, data.missing, **options)

    def _expand_formula(self, name: str, frame: pd.DataFrame) -> str:
        """Return the formula of the model ``name``, with any wildcard expanded on ``frame``."""
        formula = self.config.models[name].formula
        if (graph := parse(formula)).wildcard is None:
            return formula
        reserved = get_input_columns(*_list_auxiliary_nodes(self.config, frame))
        return expand_wildcard(graph, frame, reserved, self.config.data.missing)[0].text

    def _get_loss(self, name: str) -> str:
        return self.config.models[name].loss or self.config.loss

    def _evaluate_response(self, train: pd.DataFrame, test: pd.DataFrame) -> Array:
        """Evaluate the response on ``test``, with stateful transforms fitted on ``train``."""
        response = _get_response(self.config)
        evaluate_response = parse_loss(self.config.loss).evaluate_response
        evaluator = Evaluator(select_columns(train, get_input_columns(response)), {})
        evaluate_response(response, evaluator)
        table = select_columns(test, get_input_columns(response))
        return evaluate_response(response, Evaluator(table, evaluator.states))

    def _read_spells(self, test: pd.DataFrame) -> tuple[Spells, Array]:
        """Return the spells of ``test`` and their strata, which cross those of all the models so
        that each is scored on the same pairs.
        """
        response, graphs = _get_response(self.config), _parse_graphs(self.config).values()
        effects = [product for graph in graphs for product in graph.effects]
        table = select_columns(test, get_input_columns(response, *chain(*effects)))
        return Spells.from_call(response, Evaluator(table, {})), compute_strata(effects, table)


def get_library_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that affect the scores."""
    installed = {}
    for name in ("shapeform", "numpy", "scipy", "pandas", "cvxpy", "clarabel", "scikit-learn"):
        try:
            installed[name] = version(name)
        except PackageNotFoundError:
            continue
    return installed


def _hash_estimator(name: str, estimator: Any) -> str:
    """Return a hash of ``estimator``, the model ``name``. Its ``repr`` may be abbreviated."""
    try:
        return str(joblib.hash(estimator))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ConfigError(
            f"model {name!r}: checkpoints need an estimator that can be pickled: {error}"
        ) from None


def _format_failure(error: Exception) -> str:
    """Return the first line of ``error``, without advice about options that a study lacks."""
    kind = "" if isinstance(error, ShapeformError) else f"{type(error).__name__}: "
    message = error.cause if isinstance(error, InvalidRowsError) else str(error)
    return kind + message.partition("\n")[0]


def _load_rows(config: Config, directory: Path, data: Any) -> tuple[pd.DataFrame, int | None]:
    """Return the rows that pass the filter, and the number of a file's dropped totals row."""
    settings, plan = config.data, config.resampling
    options = {name: getattr(settings, name) for name in OPTIONS}
    if settings.source is None:
        for name in filter(options.get, options):
            raise ConfigError(f"data.{name} applies only to a data.source")
        return filter_rows(as_frame(data), settings.where), None
    graphs = list(_parse_graphs(config).values())
    extra_columns = [
        (settings.weights, ColumnUse.NUMBERS),
        (settings.cluster, ColumnUse.GROUPS),
        (settings.ar1, ColumnUse.NUMBERS),
        (plan.column, ColumnUse.ANY if plan.scheme == "time" else ColumnUse.GROUPS),
    ]
    requirements = DataRequirements.from_graphs(
        graphs, settings.where, extra_columns, settings.offset
    )
    contents = Source(settings.source, **options).read_training(requirements, directory)
    return contents.data, contents.total_row


def _get_response(config: Config) -> Node:
    """Return the response, which is common to all models."""
    return parse(next(spec.formula for spec in config.models.values() if spec.formula)).response


def _with_default_formulas(config: Config, predictors: list[Column]) -> Config:
    """Return ``config`` with the columns ``predictors`` for each estimator without a formula."""
    response = _get_response(config).format_operand(5)
    formula = f"{response} ~ {' + '.join(map(str, dict.fromkeys(predictors))) or 1}"
    models = {
        name: spec if spec.formula else spec.model_copy(update={"formula": formula})
        for name, spec in config.models.items()
    }
    return config.model_copy(update={"models": models})


def _list_auxiliary_nodes(config: Config, frame: pd.DataFrame) -> list[Node]:
    """Return the offset, and the columns of the weights, the clusters, the times and the splits."""
    names = (config.data.weights, config.data.cluster, config.data.ar1, config.resampling.column)
    return [*parse_offsets(config.data.offset, frame), *(Column(name) for name in names if name)]


def _parse_graphs(config: Config) -> dict[str, ModelGraph]:
    """Return each formula's graph, after checking that all have the same response."""
    graphs = {}
    for name, spec in config.models.items():
        if spec.formula or spec.estimator is None:
            with _prefix_errors(name):
                graphs[name] = parse(spec.formula)
    if not graphs:
        raise ConfigError(
            "no model names the response; give an estimator a formula, as in "
            "{'estimator': model, 'formula': 'y ~ .'}"
        )
    first = next(iter(graphs))
    for name, graph in graphs.items():
        if graph.response != graphs[first].response:
            raise ConfigError(
                f"models must share one response, but {first!r} has {graphs[first].response} and "
                f"{name!r} has {graph.response}"
            )
    return graphs


def _encode_groups(values: Any, raw_values: pd.Series, scheme: str) -> Array:
    """Return the group or time index of each row. Times are numbered in ascending order."""
    if isinstance(values, pd.Categorical):
        is_text_time = scheme == "time" and not values.ordered
        values = _parse_timestamps(raw_values) if is_text_time else values.codes
    return np.unique(values, return_inverse=True)[1]


def _parse_timestamps(texts: pd.Series) -> pd.Series:
    try:
        return pd.to_datetime(texts.astype(str), format="ISO8601", utc=True).astype("int64")
    except ValueError:
        raise ConfigError(
            f"the time column {texts.name!r} holds text such as {texts.iloc[0]!r}, whose "
            "order is ambiguous; use numbers or dates written as 2024-01-31"
        ) from None


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any `ShapeformError` with the model's ``name``."""
    try:
        yield
    except ShapeformError as error:
        error.args = (f"model {name!r}: {error}",)
        raise
