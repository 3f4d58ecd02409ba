"""Schema and validation of a study's configuration."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from shapeform.compare.metrics import needs_probabilities
from shapeform.errors import ConfigError, format_suggestion
from shapeform.losses import parse_loss

MAX_SPLITS = 100_000
Fraction = Annotated[float, Field(gt=0, lt=1)]
Baseline = Literal["gradient_boosting", "random_forest", "decision_tree", "mlp"]
Metric = Literal["mse", "rmse", "mae", "log_loss", "deviance", "pinball", "auc", "concordance"]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Data(_Section):
    source: str | None = None
    where: str | None = None
    weights: str | None = None
    offset: str | None = None
    cluster: str | None = None
    ar1: str | None = None
    missing: Literal["drop", "indicator"] = "drop"
    sep: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    encoding: str | None = None
    sheet: str | None = None


class Resampling(_Section):
    scheme: Literal["holdout", "kfold", "group", "time"] = "holdout"
    repeats: Annotated[int, Field(ge=1, le=MAX_SPLITS)] | None = None
    train: Annotated[list[Fraction], Field(min_length=1)] = [0.8]
    folds: Annotated[int, Field(ge=2, le=MAX_SPLITS)] = 5
    column: str | None = None

    @field_validator("train", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return list(value) if isinstance(value, list | tuple) else [value]


class ModelSpec(_Section):
    """``formula`` is empty only for an ``estimator`` that reads the other models' columns."""

    formula: str
    loss: str | None = None
    baseline: Baseline | None = None
    params: dict[str, Any] = {}
    estimator: Annotated[Any, Field(exclude=True)] = None


class Config(_Section):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    metric: Annotated[list[Metric], Field(min_length=1)] = ["mse"]  # the first ranks the models
    loss: str = "squared"
    data: Data = Data()
    resampling: Resampling = Resampling()
    models: Annotated[dict[str, ModelSpec], Field(min_length=1)]

    @property
    def offset_links(self) -> set[str]:
        """The names of the non-identity links on whose scale ``data.offset`` is interpreted."""
        losses = {self.loss, *(entry.loss for entry in self.models.values() if entry.loss)}
        links = [parse_loss(loss).link for loss in losses] if self.data.offset else []
        return {link.name for link in links if not link.is_identity}

    @field_validator("models", mode="before")
    @classmethod
    def _expand_formulas(cls, models: Any) -> Any:
        if not isinstance(models, Mapping):
            return models
        return {name: _expand_model(model) for name, model in models.items()}

    @field_validator("metric", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return list(value) if isinstance(value, list | tuple) else [value]


_SCHEME_KEYS = {
    "holdout": ("repeats", "train"),
    "kfold": ("repeats", "folds"),
    "group": ("repeats", "folds", "column"),
    "time": ("folds", "column"),
}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Config, Path]:
    """Validate the TOML file or dict ``source``; return it and the base directory of its paths."""
    if isinstance(source, str | os.PathLike):
        try:
            settings = tomllib.loads(Path(source).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {source} as TOML in UTF-8: {error}") from None
        return _validate_config(settings), Path(source).parent
    if not isinstance(source, Mapping):
        raise ConfigError(f"a study is a TOML file or a dict, not {type(source).__name__}")
    only_models = "models" not in source and all(map(_is_model, source.values()))
    return _validate_config({"models": dict(source)} if only_models else dict(source)), Path()


def _is_model(value: Any) -> bool:
    if isinstance(value, str):
        return "~" in value
    if isinstance(value, Mapping):
        return "formula" in value or "estimator" in value
    return hasattr(value, "fit")


def _expand_model(model: Any) -> Any:
    """Return the table of ``model``, which may be only a formula or an estimator."""
    if isinstance(model, str):
        return {"formula": model}
    model = {"estimator": model} if hasattr(model, "fit") else model
    return (
        {"formula": "", **model} if isinstance(model, Mapping) and "estimator" in model else model
    )


def _check_estimator(name: str, spec: ModelSpec) -> None:
    estimator = spec.estimator
    if isinstance(estimator, type) or not all(hasattr(estimator, m) for m in ("fit", "get_params")):
        raise ConfigError(
            f"model {name!r}: estimator must be an instance of a scikit-learn estimator, not "
            f"{estimator!r}. Only Python can pass one; a config file can name a baseline"
        )
    if spec.baseline or spec.params:
        raise ConfigError(f"model {name!r}: estimator cannot be combined with baseline or params")


def _validate_config(settings: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(settings)
    except ValidationError as error:
        # A misspelled key also causes a missing-key error; report the misspelling.
        primary = max(error.errors(), key=lambda detail: detail["type"] == "extra_forbidden")
        raise ConfigError(_format_error(primary)) from None
    config = _resolve_survival_options(config)
    resampling = config.resampling
    allowed_keys = _SCHEME_KEYS[resampling.scheme]
    for key in resampling.model_fields_set - {"scheme", *allowed_keys}:
        raise ConfigError(
            f"resampling.{key} does not apply to the scheme {resampling.scheme!r}, which takes "
            f"{', '.join(allowed_keys)}"
        )
    if "column" in allowed_keys and resampling.column is None:
        raise ConfigError(f"the scheme {resampling.scheme!r} needs resampling.column")
    if len(set(config.metric)) < len(config.metric):
        raise ConfigError(f"metric = {config.metric} lists a metric twice")
    if ("deviance" if parse_loss(config.loss).quantile_level else "pinball") in config.metric:
        raise ConfigError(
            "the metric 'pinball' goes with loss = 'quantile(q)', and 'deviance' with the other losses"
        )
    if "deviance" in config.metric and parse_loss(config.loss).estimated_nuisance:
        raise ConfigError(
            "deviances compare only under one dispersion; give it, as in loss = 'negbin(0.5)'"
        )
    for name, spec in config.models.items():
        is_regressor = spec.estimator is not None and not hasattr(spec.estimator, "predict_proba")
        if is_regressor or parse_loss(spec.loss or config.loss) != parse_loss(config.loss):
            for metric in config.metric:
                if needs_probabilities(metric, config.loss):
                    raise ConfigError(
                        f"model {name!r}: the metric {metric} needs the probabilities of the "
                        "classes; use loss = 'ordinal' or a classifier, or the metric mse"
                    )
        if spec.estimator is not None:
            _check_estimator(name, spec)
            continue
        if spec.params and not spec.baseline:
            raise ConfigError(f"model {name!r}: params are for baselines only")
        loss = spec.loss or config.loss
        if config.offset_links and not spec.baseline and parse_loss(loss).link.is_identity:
            raise ConfigError(
                f"model {name!r}: loss = {loss!r} would add data.offset = {config.data.offset!r} "
                f"to the response, but the study reads it under the {min(config.offset_links)} "
                "link; give this model a loss with that link"
            )
    return config


def _resolve_survival_options(config: Config) -> Config:
    """Return ``config`` with the only loss and metric of a ``surv`` response, if it has one."""
    formula = next((spec.formula for spec in config.models.values() if spec.formula), "")
    if not re.match(r"\s*surv\s*\(", formula):
        if "concordance" in config.metric:
            raise ConfigError("the metric 'concordance' needs the response surv(time, event)")
        return config
    options = {"loss": "cox", "metric": ["concordance"]}
    for key in options.keys() & config.model_fields_set:
        if (value := getattr(config, key)) != options[key]:
            raise ConfigError(f"a surv() response needs {key} = {options[key]!r}, not {value!r}")
    return config.model_copy(update=options)


def _format_error(error: Any) -> str:
    path = [str(part) for part in error["loc"]]
    path = path[:1] if path[:1] == ["metric"] else path  # a single metric has no list index
    key = ".".join(path)
    sections: dict[str, type[_Section]] = {
        "data": Data,
        "resampling": Resampling,
        "models": ModelSpec,
    }
    fields = (sections[path[0]] if len(path) > 1 and path[0] in sections else Config).model_fields
    if error["type"] == "extra_forbidden":
        return f"unknown key {key!r}{format_suggestion(path[-1], fields)}"
    if error["type"] == "missing":
        return f"the key {key!r} is missing"
    if error["type"] == "literal_error":
        literals = {"baseline": Baseline, "metric": Metric}
        choices = get_args(literals.get(path[-1]) or fields[path[-1]].annotation)
        return f"unknown {key} {error['input']!r}{format_suggestion(error['input'], choices)}"
    return f"{key}: {error['msg'][0].lower()}{error['msg'][1:]}, not {error['input']!r}"
