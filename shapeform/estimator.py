"""shapeform as scikit-learn estimators."""

import copy
import re
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from scipy.special import expit

from shapeform.arrays import TINY, Array
from shapeform.data.frames import as_frame
from shapeform.data.records import parse_records
from shapeform.data.spells import Spells, compute_strata
from shapeform.errors import DataError, FormulaError, check_choice, import_optional
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Column
from shapeform.formula.parser import has_response
from shapeform.losses.concordance import compute_concordance
from shapeform.losses.cox import Cox
from shapeform.losses.ordinal import Ordinal
from shapeform.model import Model
from shapeform.results.analysis import get_scales, require_training_data
from shapeform.results.point_snapshot import make_point_snapshot
from shapeform.results.prediction import PredictionData
from shapeform.results.results import Results

import_optional("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.utils import check_consistent_length  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data  # noqa: E402

_UNSEEN_POLICIES = ("most_frequent", "average", "nan", "raise")


class _ShapeEstimator(BaseEstimator):
    """Input validation, fitting and prediction shared by the regressor and the classifier."""

    _default_term: ClassVar[str]
    formula: str | None
    offset: str | None
    missing: str
    seed: int
    unseen: str
    ar1: str | None

    @property
    def _is_survival(self) -> bool:
        return getattr(self, "loss", None) == Cox.name

    def _validate_xy(self, X: Any, y: Any, dtype: str | None) -> tuple[pd.DataFrame, Array]:
        name = type(self).__name__
        check_choice("unseen", self.unseen, _UNSEEN_POLICIES)
        formula = self.formula
        if formula is not None and (not isinstance(formula, str) or has_response(formula)):
            raise FormulaError(f"a {name}'s formula is the right-hand side, such as 'tc(x0)'")
        frame = self._to_frame(X, reset=True)
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        finite = self.missing == "raise" or dtype is None
        y = check_array(y, ensure_2d=False, dtype=dtype, ensure_all_finite=finite, input_name="y")
        y = _check_survival_target(y) if self._is_survival else column_or_1d(y, warn=True)
        check_consistent_length(frame, y)
        return frame, y

    def _build_model(self, frame: pd.DataFrame, y: Any, weights: Any, loss: str) -> Model:
        name = "y"
        while any(f"{name}{suffix}" in frame for suffix in ("", "_start", "_time", "_event")):
            name += "_"
        if weights is not None:  # aligned by position, as is scikit-learn's convention
            weights = np.full(len(y), weights) if np.isscalar(weights) else np.asarray(weights)
        response, columns = name, {name: y}
        if self._is_survival:
            names = [f"{name}_{part}" for part in ("start", "time", "event")[-y.shape[1] :]]
            response, columns = f"surv({', '.join(names)})", dict(zip(names, y.T))
        formula, data = f"{response} ~ {self._resolve_formula(frame)}", frame.assign(**columns)
        return Model(
            formula, data, weights, self.offset, loss, self.missing, seed=self.seed, ar1=self.ar1
        )

    def _resolve_formula(self, frame: pd.DataFrame) -> str:
        """Return ``formula``, or if None the default term of ``x0`` or else of the first column."""
        if self.formula is not None:
            return self.formula
        if frame.columns.empty:
            raise DataError("X has 0 columns, but the default formula needs at least 1")
        column_name = "x0" if "x0" in frame.columns else frame.columns[0]
        return f"{self._default_term}({Column(column_name)})"

    def _fit_model(self, model: Model) -> None:
        self.results_ = model.fit()
        analysis = require_training_data(self.results_.state, "fit")
        self._modal_codes = analysis.design.find_modal_codes(analysis.sample.table)

    def _predict(self, X: Any, scale: str, allows_nan: bool = True) -> Array:
        """Predict on ``scale``. Unless ``allows_nan``, a row without a prediction raises."""
        if "results_" not in vars(self):
            check_is_fitted(self, "results_")
        check_choice("unseen", self.unseen, _UNSEEN_POLICIES)
        state = self.results_.state
        if parse_records(X) is None:  # records are matched by name, and need no validation of order
            X = self._to_frame(self._add_instruments(X), reset=False)
        table = state.design.read_table(X)
        if self.missing == "raise" or not allows_nan:
            for name, mask in state.design.find_missing(table).items():
                cause = "missing='raise'" if allows_nan else "no class label represents NaN"
                raise DataError(f"{name} is missing in {table.describe_rows(mask)}, and {cause}")
        unseen, default_codes = self.unseen, None
        if unseen == "most_frequent":
            unseen, default_codes = "average", self._modal_codes
        elif unseen == "nan" and not allows_nan:
            unseen = "raise"
        data = PredictionData.from_table(state.design, table, unseen, default_codes)
        eta = state.predictor(data.inputs)
        return data.expand_rows(get_scales(state).compute_mean(eta, scale)[0])

    def _add_instruments(self, X: Any) -> Any:
        """Add the instrument columns that ``X`` omits as NaN; prediction does not read them."""
        design, names = self.results_.state.design, getattr(self, "feature_names_in_", ())
        instruments = set(get_input_columns(*design.graph.instrument_expressions)) - set(
            design.required_columns
        )
        if not (instruments and hasattr(X, "columns")):
            return X
        omitted = {column.name for column in instruments} - set(X.columns)
        if not omitted or list(X.columns) != [name for name in names if name not in omitted]:
            return X
        return as_frame(X).reindex(columns=names)

    def _to_frame(self, X: Any, reset: bool) -> pd.DataFrame:
        if hasattr(X, "columns"):  # a frame may contain strings, so do not convert it to an array
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame = as_frame(X)
        else:
            handles_missing = re.search(r"\b(isna|fillna)\b", self.formula or "")
            all_finite = self.missing == "raise" and not handles_missing
            array = validate_data(
                self, X, reset=reset, ensure_all_finite=all_finite, ensure_min_samples=1 + reset
            )
            frame = pd.DataFrame(array)
        names = getattr(self, "feature_names_in_", [f"x{i}" for i in range(frame.shape[1])])
        return frame.set_axis(names, axis=1)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the training rows from a pickle, and with them all inference."""
        state = dict(super().__getstate__())
        if "results_" in state:
            state["results_"] = Results(make_point_snapshot(self.results_.state))
        return state

    def __copy__(self) -> Self:
        """Keep the whole of ``results_``, which the default would reduce by `__getstate__`."""
        duplicate = object.__new__(type(self))
        duplicate.__dict__.update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate = memo[id(self)] = object.__new__(type(self))
        duplicate.__dict__.update(copy.deepcopy(vars(self), memo))
        return duplicate

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags


class ShapeRegressor(RegressorMixin, _ShapeEstimator):
    """A formula as a regressor for pipelines and searches.

    Parameters
    ----------
    formula : str, optional
        The right-hand side. The columns of an array are called ``x0``, ``x1`` and so on.
        The default is ``tc`` of ``x0``, or of the first column of a frame that has no ``x0``.
        Instruments, as in ``"x | p ~ z"``, are columns of ``X``; a frame to predict may lack them.
    loss, offset, missing, seed, ar1
        As in `shapeform.fit`, but missing values raise by default, as scikit-learn expects.
        Under ``loss="cox"``, ``y`` has the columns of ``surv``, and ``predict`` gives hazard ratios.
    unseen : {"most_frequent", "average", "nan", "raise"}
        What to predict at a level that the training rows lacked. The default gives a fixed effect
        the mean effect, and replaces the level of a linear factor, of ``by=`` or of an ordered
        covariate by the most frequent one, with a warning. The others are as in `Results.predict`.

    Attributes
    ----------
    results_ : Results
        The fit, with its summary, margins and plots. Once pickled, it only predicts and exports.

    Examples
    --------
    >>> X = np.arange(5.0).reshape(-1, 1)
    >>> ShapeRegressor("tc(x0, smooth=none)").fit(X, [0, 2, 3, 3, 2]).predict([[0.5]]).round(6)
    array([1.])
    """

    _default_term = "tc"

    def __init__(
        self,
        formula: str | None = None,
        loss: str = "squared",
        offset: str | None = None,
        missing: str = "raise",
        seed: int = 0,
        unseen: str = "most_frequent",
        ar1: str | None = None,
    ) -> None:
        self.formula, self.loss, self.offset, self.ar1 = formula, loss, offset, ar1
        self.missing, self.seed, self.unseen = missing, seed, unseen

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        frame, y = self._validate_xy(X, y, "numeric")
        self._fit_model(self._build_model(frame, y, sample_weight, self.loss))
        return self

    def predict(self, X: Any) -> Array:
        return self._predict(X, "response")

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R-squared, or under ``loss="cox"`` the concordance within any strata."""
        if not self._is_survival:
            return float(super().score(X, y, sample_weight))
        hazards, y = self.predict(X), _check_survival_target(check_array(y, ensure_2d=False))
        check_consistent_length(hazards, y, sample_weight)
        design = self.results_.state.design
        strata = compute_strata(design.graph.effects, design.read_table(self._to_frame(X, False)))
        weights = None if sample_weight is None else np.asarray(sample_weight, float)
        return compute_concordance(Spells.from_columns(*y.T), strata, hazards, weights)


class ShapeClassifier(ClassifierMixin, _ShapeEstimator):
    """A formula as a classifier of two classes, or of ordered classes.

    Shapes hold for the log-odds of the second class, or of the higher classes.

    Parameters
    ----------
    formula, offset, missing, seed, unseen, ar1
        As in `ShapeRegressor`, but the default term is ``spline``.
    ordered : bool
        Whether ``y`` has ordered classes, which are fitted with ``loss="ordinal"``. An ordered
        Categorical with more than two categories implies this.

    Attributes
    ----------
    classes_ : array of shape (class_count,)
        The labels, sorted as scikit-learn's metrics expect, whatever their order.
    results_ : Results
        The binomial or ordinal fit.
    separated_ : bool
        Whether the covariates separate some rows perfectly, so that the likelihood has no maximum.
        The fit is then to Platt's targets, which lie just inside 0 and 1. Ordered classes raise.

    Examples
    --------
    >>> X, y = np.arange(6.0).reshape(-1, 1), ["no", "no", "yes", "no", "yes", "yes"]
    >>> ShapeClassifier("spline(x0, increasing)").fit(X, y).predict([[0], [5]]).tolist()
    ['no', 'yes']
    """

    _default_term = "spline"

    def __init__(
        self,
        formula: str | None = None,
        offset: str | None = None,
        missing: str = "raise",
        seed: int = 0,
        unseen: str = "most_frequent",
        ar1: str | None = None,
        ordered: bool = False,
    ) -> None:
        self.formula, self.offset, self.missing, self.seed = formula, offset, missing, seed
        self.unseen, self.ar1, self.ordered = unseen, ar1, ordered

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        order = _get_class_order(y)
        frame, y = self._validate_xy(X, y, None)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        if self.ordered or len(order) > 2:
            response = pd.Categorical(y, order, ordered=True) if order else y
            self._fit_model(self._build_model(frame, response, sample_weight, Ordinal.name))
            self.classes_, self.separated_ = classes, False
            return self
        if len(classes) != 2:
            description = f"{len(classes):,} class{'es' * (len(classes) > 1)}"
            advice = "; if they are ordered, set ordered=True" * (len(classes) > 2)
            raise DataError(
                f"Only binary classification is supported, but y holds {description}{advice}"
            )
        has_weight = np.asarray(sample_weight) != 0
        if has_weight.shape == y.shape and len(np.unique(codes[has_weight])) == 1:
            raise DataError("only one class has weights that are not zero")
        self.separated_ = self._build_model(frame, codes, sample_weight, "binomial")._is_separated()
        targets = _compute_platt_targets(codes) if self.separated_ else codes
        self._fit_model(self._build_model(frame, targets, sample_weight, "binomial"))
        self.classes_ = classes
        return self

    def decision_function(self, X: Any) -> Array:
        """Return the log-odds ``(row_count,)`` of ``classes_[1]`` for the rows of ``X``, or with more
        than two classes their log probabilities ``(row_count, class_count)``.
        """
        eta = self._predict(X, "link")
        if not isinstance(self.results_.state.metadata.loss, Ordinal):
            return eta
        scores = np.log(np.maximum(self._compute_probabilities(eta), TINY))
        return np.asarray(scores if len(self.classes_) > 2 else scores[:, 1] - scores[:, 0])

    def predict_proba(self, X: Any) -> Array:
        """Return the probabilities ``(row_count, class_count)`` of ``classes_`` at ``X``."""
        return self._compute_probabilities(self._predict(X, "link"))

    def _compute_probabilities(self, eta: Array) -> Array:
        if not isinstance(loss := self.results_.state.metadata.loss, Ordinal):
            return np.column_stack([expit(-eta), expit(eta)])
        columns = dict(zip(loss.classes.labels, loss.compute_probabilities(eta).T))
        absent = 0 * eta  # for an integer class whose rows all have zero weight
        return np.column_stack([columns.get(label, absent) for label in self.classes_.tolist()])

    def predict(self, X: Any) -> Array:
        """Return the most probable class ``(row_count,)``. A row of ``X`` that has no
        probability raises an error, because no label represents NaN.
        """
        probabilities = self._compute_probabilities(self._predict(X, "link", allows_nan=False))
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self.ordered
        return tags


def _get_class_order(y: Any) -> list[Any]:
    """Return the categories of ``y`` from the lowest if it is an ordered factor, or else none."""
    dtype = as_frame({"y": y}).y.dtype if len(getattr(y, "shape", ())) == 1 else None
    return (
        list(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered else []
    )


def _check_survival_target(y: Array) -> Array:
    if y.ndim != 2 or y.shape[1] not in (2, 3):
        raise DataError(
            "under loss='cox', y needs the columns (time, event) or (start, stop, event), "
            f"but has the shape {y.shape}"
        )
    return y


def _compute_platt_targets(codes: Array) -> Array:
    """Return Platt's targets for the 0/1 ``codes``: Laplace's rule of succession per class."""
    negatives, positives = np.bincount(codes)
    return np.where(codes == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
