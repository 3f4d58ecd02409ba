"""Predictions on new rows, with their intervals."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.data import missing_values
from shapeform.data.design import Design, Inputs
from shapeform.data.encoders import DefaultCodes
from shapeform.data.frames import Table, select_columns
from shapeform.data.records import convert_to_frame
from shapeform.data.sample import read_weights
from shapeform.errors import ConfigError, check_choice, translate_memory_error
from shapeform.inference.monotone_axes import find_monotone_axes
from shapeform.inference.monotone_bands import MonotoneBand
from shapeform.inference.simultaneous_bands import compute_simultaneous_critical_value
from shapeform.results.analysis import (
    Analysis,
    FitState,
    compute_baseline,
    get_scales,
    require_training_data,
)
from shapeform.results.base import ResultsBase

_CHUNK_SIZE = 20_000
_COLUMNS = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper", "obs_ci_lower", "obs_ci_upper"]
NO_EFFECT_VARIANCE = (
    "intervals for the mean are not available under fixed effects, "
    "because the saved model leaves out their errors; fit it again"
)


@dataclass(frozen=True)
class PredictionData:
    """The caller's ``index``, the predictable positions ``valid_rows``, and their ``inputs``."""

    index: pd.Index
    valid_rows: Array
    inputs: Inputs

    @classmethod
    def from_state(cls, state: FitState, new: Any, unseen: str) -> "PredictionData":
        """Read ``new``, or if it is None the training rows of ``state`` in input order."""
        if new is not None:
            return cls.from_design(state.design, new, unseen)
        sample = require_training_data(state, "predicting without new rows").sample
        order = np.argsort(sample.position)
        return cls(sample.table.index[order], np.arange(len(order)), sample.inputs.take(order))

    @classmethod
    def from_design(cls, design: Design, new: Any, unseen: str) -> "PredictionData":
        """Encode ``new`` by ``design``, skipping incomplete rows; see ``predict`` for ``unseen``."""
        check_choice("unseen", unseen, ("raise", "nan", "average"))
        return cls.from_table(design, design.read_table(new), unseen)

    @classmethod
    def from_table(
        cls, design: Design, table: Table, unseen: str, default_codes: DefaultCodes | None = None
    ) -> "PredictionData":
        """Encode the complete rows of ``table``; see `Design.evaluate` for the other arguments."""
        index, rows = table.index, np.arange(len(table))
        if missing := design.find_missing(table):
            rows = np.flatnonzero(~missing_values.combine_masks(table, missing))
            table = table.take(rows)
        inputs = design.build_inputs(table, unseen, default_codes)
        if not inputs.is_known.all():
            rows, inputs = rows[inputs.is_known], inputs.take(inputs.is_known)
        return cls(index, rows, inputs)

    def expand_rows(self, values: Array, fill: Any = np.nan) -> Array:
        """Expand ``values`` ``(valid_count, ...)`` to ``(row_count, ...)`` with ``fill``."""
        expanded = np.full((len(self.index), *values.shape[1:]), fill)
        expanded[self.valid_rows] = values
        return expanded


def get_weight_column(state: FitState) -> str | None:
    """The name that was passed to ``fit`` as ``weights``, if outcome intervals can use it."""
    if isinstance(state, Analysis):
        return state.sample.weight_column
    return None if isinstance(state.conformal, str) else state.conformal.weight_column


def read_outcome_weights(state: FitState, new: Any, weights: Any) -> Array | None:
    """The weight of each row of ``new``: from ``weights``, or else from the fit's weight column."""
    if weights is not None and not state.metadata.weighted:
        raise ConfigError("weights was given, but the model was fitted with weights=None")
    if new is None:
        if weights is not None:
            raise ConfigError("weights was given with new=None; the training rows use their own")
        sample = require_training_data(state, "predicting without new rows").sample
        return sample.weights[np.argsort(sample.position)]
    if not state.metadata.weighted:
        return None
    frame = convert_to_frame(new)
    if weights is None:
        weights = get_weight_column(state)
        if weights is None or weights not in frame:
            return None
    elif isinstance(weights, Real):
        weights = np.full(len(frame), weights)
    return read_weights(frame, weights, select_columns(frame, []))


@dataclass(frozen=True)
class Prediction:
    """Predictions of ``state`` at ``data`` on ``scale``, with outcome ``weights``."""

    state: FitState
    data: PredictionData
    scale: str
    weights: Array | None = None  # one for each of the caller's rows

    @translate_memory_error("these intervals")
    def summary_frame(self, alpha: float = 0.05, simultaneous: bool = False) -> pd.DataFrame:
        """Return the mean, its ``1 - alpha`` interval, a prediction interval and ``extrapolated``.

        With ``simultaneous`` the intervals for the mean cover all these rows at once.
        """
        state, inputs, scale = self.state, self.data.inputs, self.scale
        scales, cov, conformal = get_scales(state), state.covariance, state.conformal
        eta = state.predictor(inputs)
        blocks = []
        for matrix, values, effect_se in self.iter_features(eta):
            term_se, df = cov.compute_se(matrix, values), cov.compute_df(matrix, effect_se)
            blocks.append((term_se, effect_se, df, cov.compute_df(matrix)))
        term_se, effect_se, df_observed, df_new = np.hstack(blocks)
        # A new level's error is the random effects' std, whose df depend on the levels alone.
        df = np.asarray(np.where((inputs.random < 0).any(axis=1), df_new, df_observed))
        critical = cov.compute_critical_values(alpha, df)
        errors = np.hypot(term_se, effect_se)
        # Leave-one-out residuals include the effects' errors, so outcome intervals omit them,
        # except for new levels.
        if cov.absorbed:
            term_se = np.where(np.isnan(errors), 0, term_se)
        for j, (blup, codes) in enumerate(zip(state.predictor.random, inputs.random.T)):
            new_level_std = blup.compute_std(codes, inputs.slopes.get(j)) * (codes < 0)
            term_se = np.hypot(term_se, new_level_std)
        outcomes = self._predict_outcomes(eta, critical * term_se, alpha)
        band_critical = None
        if simultaneous and self._has_several_levels:  # Bonferroni is then nearly exact
            alpha /= len(eta)
            critical = cov.compute_critical_values(alpha, df)
        elif simultaneous:
            band_critical = self._compute_band_critical(eta, df, alpha)
            critical = np.full(len(eta), band_critical)
        margins = self._monotonize_margins(eta, critical * errors, alpha, band_critical)
        mean, slope = scales.compute_mean(eta, scale)
        lower, upper = (bound + inputs.offset for bound in state.predictor.bounds)
        limits = [np.clip(limit, lower, upper) for limit in (eta - margins[0], eta + margins[1])]
        limits = [scales.compute_mean(limit, scale)[0] for limit in limits]
        values = np.column_stack([mean, slope * errors, *limits, *outcomes])
        frame = pd.DataFrame(self.data.expand_rows(values), self.data.index, _COLUMNS)
        frame["extrapolated"] = self.data.expand_rows(state.support.is_outside(inputs), True)
        notes = [f"intervals for outcomes are {conformal}"] * isinstance(conformal, str)
        if cov.absorbed and cov.levels is None:
            notes.append(NO_EFFECT_VARIANCE)
        if notes:
            frame["note"] = "; ".join(notes)
        return frame

    def _predict_outcomes(self, eta: Array, half_width: Array, alpha: float) -> list[Array]:
        """Return the prediction limits, given the confidence interval ``eta +/- half_width``."""
        conformal, scales = self.state.conformal, get_scales(self.state)
        if isinstance(conformal, str):
            return [np.full(len(eta), np.nan)] * 2
        etas = (eta - half_width, eta, eta + half_width)
        low, mean, high = (scales.compute_mean(value, "response")[0] for value in etas)
        weights = None if self.weights is None else self.weights[self.data.valid_rows]
        limits = conformal.compute_interval(
            self.data.inputs, mean, np.array([low, high]), alpha, weights
        )
        return [scales.transform_outcome(limit, self.scale) for limit in limits]

    @property
    def _has_several_levels(self) -> bool:
        codes = np.hstack([self.data.inputs.effects, self.data.inputs.random])
        # Random slopes have errors that vary along the rows of one level too.
        return bool((codes != codes[:1]).any() or self.data.inputs.slopes)

    def _monotonize_margins(
        self, eta: Array, margins: Array, alpha: float, critical_value: float | None
    ) -> Array:
        """Return the distances ``(2, row_count)`` from ``eta`` to the limits of the monotone band.

        ``margins`` are those of the symmetric band at ``alpha``, or with ``critical_value``.
        """
        state, cov = self.state, self.state.covariance
        quantiles = {index: s.quantiles for index, s in state.support.term_supports.items()}
        axes = find_monotone_axes(state.design, state.predictor, quantiles)
        axes = [axis for axis in axes if cov.monotone_weight and axis.is_identified(cov)]
        if not axes or np.isnan(margins).all():
            return np.array([margins, margins])
        band, blocks = MonotoneBand(axes, cov, alpha, critical_value), []
        for rows, (matrix, values, effect_se) in zip(_split_rows(eta), self.iter_features(eta)):
            inputs = self.data.inputs.take(rows)
            df_se = np.where((inputs.random < 0).any(axis=1), 0, effect_se)
            blocks.append(band.compute_half_widths(inputs, matrix, values, effect_se, df_se))
        return np.asarray(margins + cov.monotone_weight * (np.hstack(blocks) - margins))

    def _compute_band_critical(self, eta: Array, df: Array, alpha: float) -> float:
        cov = self.state.covariance
        factors = (
            np.column_stack([cov.compute_factor(matrix, values), effect_se])
            for matrix, values, effect_se in self.iter_features(eta)
        )
        seed = self.state.metadata.seed
        return compute_simultaneous_critical_value(cov, factors, df, alpha, seed)

    def iter_features(self, eta: Array) -> Iterator[tuple[Matrix, Array, Array]]:
        """Yield the model matrix, its fitted values and the effects' standard errors, by chunk."""
        cov = self.state.covariance
        for chunk in _split_rows(eta):
            inputs = self.data.inputs.take(chunk)
            values = eta[chunk] - inputs.offset - self.state.predictor.sum_random_effects(inputs)
            matrix = to_dense(cov.basis.build_model_matrix(inputs))
            feature = cov.split_fixed_effects(matrix, values, inputs.effects)
            if self.state.predictor.random:
                feature = self._add_random(inputs, *feature)
            if cov.thresholds and self.scale != "link":
                feature = cov.thresholds.split_predictions(*feature, eta[chunk])
            yield feature

    def _add_random(
        self, inputs: Inputs, matrix: Matrix, values: Array, errors: Array
    ) -> tuple[Matrix, Array, Array]:
        """Adjust ``matrix``, ``values`` and ``errors`` for the random effects at ``inputs``.

        In proportion to its reliability, an effect compensates for the error in its level's mean of
        the other terms. The overall mean replaces level means that are not stored. A new level has
        zero reliability, so its standard error is the effects' standard deviation.
        """
        if variance := self.state.covariance.random_levels:
            columns = self.state.predictor.build_slope_columns(inputs)
            dummies = variance.build_dummies(inputs.random, columns)
            return variance.split_contrasts(matrix, values, dummies)
        retained = np.ones(len(values))
        for j, (blup, codes) in enumerate(zip(self.state.predictor.random, inputs.random.T)):
            std = blup.compute_std(codes, inputs.slopes.get(j))
            prior_std = blup.compute_std(np.full(len(codes), -1), inputs.slopes.get(j))
            retained *= np.divide(std, prior_std, out=np.ones(len(std)), where=prior_std > 0) ** 2
            errors = np.hypot(errors, std)
        if self.state.covariance.absorbed:  # the fixed effects already absorb the overall mean
            return matrix, values, errors
        mean, means = compute_baseline(self.state)
        return matrix - np.outer(1 - retained, means), values - (1 - retained) * mean, errors


class PredictionResults(ResultsBase):
    """The fitted values, residuals and predictions of `Results`."""

    @property
    def fittedvalues(self) -> pd.Series:
        analysis = require_training_data(self.state, "fittedvalues")
        mean = get_scales(self.state).compute_mean(analysis.fit.fitted, "response")[0]
        return analysis.sample.to_series(mean, get_scales(self.state).get_label("response"))

    @property
    def resid(self) -> pd.Series:
        analysis = require_training_data(self.state, "resid")
        sample, loss = analysis.sample, analysis.metadata.loss
        return sample.to_series(loss.compute_residuals(sample.response, analysis.fit.fitted))

    @translate_memory_error("these predictions")
    def predict(self, new: Any = None, scale: str = "response", unseen: str = "raise") -> pd.Series:
        """Predict for the rows of ``new``, or for the training rows.

        Parameters
        ----------
        new : DataFrame, dict, Series or list of dicts, optional
            A dict of scalars or a Series is one row. None and NaN are missing values, and a row
            with one that the model does not impute gets NaN.
        scale : {"response", "original", "link"}
            ``"original"`` undoes the log of a logged response, with smearing. ``"link"`` is the
            linear predictor.
        unseen : {"raise", "nan", "average"}
            What to do about a level that the training rows lacked. ``"average"`` gives a new level
            of a fixed effect the mean effect, and raises for other factors. A new level of ``re`` always
            gets zero.
        """
        label = get_scales(self.state).get_label(scale)
        data = PredictionData.from_state(self.state, new, unseen)
        mean = get_scales(self.state).compute_mean(self.state.predictor(data.inputs), scale)[0]
        return pd.Series(data.expand_rows(mean), data.index, name=label)

    @translate_memory_error("these predictions")
    def get_prediction(
        self, new: Any = None, scale: str = "response", unseen: str = "raise", weights: Any = None
    ) -> Prediction:
        """Like `predict`; the result's ``summary_frame()`` adds intervals and ``extrapolated``.

        In a weighted fit, ``weights`` (a column name, a number or one value for each row) scales
        the intervals for outcomes. The default is the fit's weight column, if ``new`` has it.
        """
        get_scales(self.state).get_label(scale)
        data = PredictionData.from_state(self.state, new, unseen)
        return Prediction(self.state, data, scale, read_outcome_weights(self.state, new, weights))


def _split_rows(values: Array) -> list[Array]:
    """Return the row indices of each chunk of ``values``."""
    return np.split(np.arange(len(values)), range(_CHUNK_SIZE, len(values), _CHUNK_SIZE))
