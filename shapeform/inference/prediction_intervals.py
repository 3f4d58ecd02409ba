"""Conformal prediction intervals from locally scaled leave-one-out residuals.

A row of leverage ``h`` and residual ``e`` has the leave-one-out residual ``e / (1 - h)``, so no
refit is needed. Tails beyond the extreme residuals come from Student's t.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtrit

from shapeform.arrays import TINY, Array
from shapeform.data.design import Inputs
from shapeform.data.sample import Sample
from shapeform.errors import DataError
from shapeform.inference.serial_noise import compute_marginal_leverage
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.losses import Loss
from shapeform.solvers.scale_model import fit_k_step_log_scale

_MAX_LEVERAGE = 1 - 1e-6  # above it, a residual carries no information about the noise
# Empirical: more features follow heteroscedasticity better, but overfit the scores.
_ROWS_PER_FEATURE, _MAX_FEATURES = 60, 30
_MAX_SCALE_ROWS = 50_000  # subsample for the scale model; the scores use all rows
_QUANTILES = 999  # order statistics kept, which bounds the size of a saved model
_GRID = np.linspace(0.005, 0.995, 21)
_RIDGE = 1.0  # one observation's worth, which keeps collinear features identified
_SCORING_STEP_COUNT = 20  # further steps are far below the sampling error
# Relative to the mean absolute residual: an offset that keeps logs finite, and a cap on outliers.
_MIN_MAGNITUDE, _MAX_SCORE = 0.05, 10


@dataclass(frozen=True)
class ScaleModel:
    """The mean absolute residual: a ridge gamma regression, quadratic in each feature's rank.

    ``grids`` has the quantiles of each feature. Ranks keep the scale bounded under extrapolation.
    """

    grids: Array
    coefficients: Array

    @classmethod
    def fit(cls, features: Array, magnitudes: Array) -> "ScaleModel":
        """Fit ``magnitudes`` ``(row_count,)`` on ``features`` ``(row_count, feature_count)``."""
        model = cls(np.quantile(features, _GRID, axis=0).T, np.zeros(0))
        columns, unit = model._build_columns(features), magnitudes.mean() or 1.0
        magnitudes = magnitudes / unit + _MIN_MAGNITUDE
        coefficients = fit_k_step_log_scale(
            columns, magnitudes, _RIDGE, _MAX_SCORE, _SCORING_STEP_COUNT
        )
        coefficients[0] += np.log(unit)
        return cls(model.grids, coefficients)

    def __call__(self, features: Array) -> Array:
        return np.exp(self._build_columns(features) @ self.coefficients)

    def _build_columns(self, features: Array) -> Array:
        ranks = np.array(
            [np.interp(f, g, np.linspace(-1, 1, len(g))) for f, g in zip(features.T, self.grids)]
        )
        return np.vstack([np.ones(len(features)), ranks, ranks**2]).T


@dataclass(frozen=True)
class StudentTails:
    """The normal-theory interval: ``std`` of an outcome, estimated on ``df`` degrees of freedom."""

    std: ScaleModel
    df: float

    @classmethod
    def from_residuals(
        cls, residual: Array, features: Array, noise: ScaleModel, df: float, inflation: float
    ) -> "StudentTails":
        """Rescale ``noise`` to ``inflation`` times the variance of ``residual``."""
        variance = inflation * np.sum((residual / noise(features)) ** 2) / df
        coefficients = noise.coefficients.copy()
        coefficients[0] += np.log(max(variance, TINY)) / 2
        return cls(ScaleModel(noise.grids, coefficients), df)


@dataclass(frozen=True)
class ConformalCalibration:
    """``scores`` are order statistics of the scaled residuals, at ``probabilities``.

    These ignore weights. In a weighted fit, ``weighted`` is the calibration for rows of known
    weight, and ``weight_column`` is the name that was passed as ``weights``, if any.

    ``includes_mean_error`` is false in format 1, whose intervals omit the mean's error.
    ``tails`` is None in formats 1 and 2, whose intervals are infinite beyond ``probabilities``.
    """

    noise: ScaleModel
    probabilities: Array
    scores: Array
    includes_mean_error: bool = True
    tails: StudentTails | None = None
    weighted: "ConformalCalibration | None" = None
    weight_column: str | None = None

    @classmethod
    def calibrate(
        cls, sample: Sample, loss: Loss, eta: Array, model: UnconstrainedModel
    ) -> "ConformalCalibration":
        """Calibrate on ``sample`` from ``eta`` ``(row_count,)`` and the leverages of ``model``."""
        if loss.prediction_label:
            raise DataError(f"the {loss.prediction_label} is not in the units of the outcome")
        if not loss.has_outcome_intervals:
            raise DataError("the outcome is a class, which its probabilities describe completely")
        leverages = compute_marginal_leverage(model), model.regression.effects_leverage
        marginal = cls._calibrate_scores(sample, loss, eta, *leverages, use_weights=False)
        if not sample.weighted:
            return marginal
        weighted = cls._calibrate_scores(sample, loss, eta, *leverages, use_weights=True)
        return replace(marginal, weighted=weighted, weight_column=sample.weight_column)

    @classmethod
    def _calibrate_scores(
        cls,
        sample: Sample,
        loss: Loss,
        eta: Array,
        leverage: Array,
        effects_leverage: Array,
        use_weights: bool,
    ) -> "ConformalCalibration":
        mask = leverage < _MAX_LEVERAGE
        if not mask.any():
            raise DataError("there are too few rows to leave any out")
        response, residual_df = sample.response[mask], 1 - leverage[mask]
        fitted = loss.link.mean(eta[mask])[0]
        residual = (response - fitted) / residual_df
        # If the fit is flat, as quantile fits often are, leave-one-out values leak the response.
        loo_fitted = response - residual
        is_flat = loss.quantile_level or fitted.std() < (loo_fitted - fitted).std()
        weights = sample.weights[mask] if use_weights else None
        if weights is not None:
            residual = residual * np.sqrt(weights)
        # The scale model needs many rows for each feature, or it overfits the scores.
        count = np.clip(len(residual) // _ROWS_PER_FEATURE, 1, _MAX_FEATURES)
        predicted = fitted if is_flat else loo_fitted
        features = _build_features(sample.inputs.take(mask), predicted, weights)[:, :count]
        subsample = slice(None, None, 1 + len(residual) // _MAX_SCALE_ROWS)
        noise = ScaleModel.fit(features[subsample], np.abs(residual[subsample]))
        ranks = np.unique(np.linspace(0, len(residual) - 1, _QUANTILES).round().astype(int))
        scores = np.sort(residual / noise(features))[ranks]
        tails = StudentTails.from_residuals(
            residual * residual_df,
            features,
            # Normal theory assumes constant variance, unless a link ties it to the mean.
            ScaleModel(noise.grids, 0 * noise.coefficients) if loss.link.is_identity else noise,
            df=float(residual_df.sum()),
            # The mean's error that `interval` receives leaves out that of the effects.
            inflation=1 + float(effects_leverage[mask].mean()),
        )
        return cls(noise, (ranks + 1) / (len(residual) + 1), scores, tails=tails)

    def compute_interval(
        self, inputs: Inputs, predicted: Array, means: Array, alpha: float, weights: Array | None
    ) -> Array:
        """``(2, rows)``: equal-tailed limits for an outcome.

        ``means`` is ``(2, rows)``, the interval for the mean. A row whose entry in ``weights`` is
        zero or NaN gets the limits that hold on average over the training weights.
        """
        limits = self._compute_limits(inputs, predicted, means, alpha, None)
        if self.weighted and weights is not None:
            mask = weights > 0
            limits[:, mask] = self.weighted._compute_limits(
                inputs.take(mask), predicted[mask], means[:, mask], alpha, weights[mask]
            )
        return limits

    def _compute_limits(
        self, inputs: Inputs, predicted: Array, means: Array, alpha: float, weights: Array | None
    ) -> Array:
        """On each side, the errors of the mean and of the noise add as independent errors do."""
        probabilities = [alpha / 2, 0.5, 1 - alpha / 2]
        fill_values = (None, None) if self.tails else (-np.inf, np.inf)
        low, median, high = np.interp(probabilities, self.probabilities, self.scores, *fill_values)
        features = _build_features(inputs, predicted, weights)[:, : len(self.noise.grids)]
        weight_scale = 1.0 if weights is None else 1 / np.sqrt(weights)
        scale = weight_scale * self.noise(features)
        if not self.includes_mean_error:
            return np.array([predicted + low * scale, predicted + high * scale])
        mean_below, mean_above = predicted - means[0], means[1] - predicted
        lower = predicted + median * scale - np.hypot((median - low) * scale, mean_below)
        upper = predicted + median * scale + np.hypot((high - median) * scale, mean_above)
        if self.tails and alpha / 2 < self.probabilities[0]:
            # The union with the extreme scores' interval keeps the limits monotone in alpha.
            critical = -stdtrit(self.tails.df, alpha / 2)
            half_width = critical * weight_scale * self.tails.std(features)
            lower = np.minimum(lower, predicted - np.hypot(half_width, mean_below))
            upper = np.maximum(upper, predicted + np.hypot(half_width, mean_above))
        return np.array([lower, upper])


def _build_features(inputs: Inputs, predicted: Array, weights: Array | None) -> Array:
    """``weights`` is a feature too, which corrects the scale where they are not precisions."""
    leading = [predicted] if weights is None else [predicted, np.log(weights)]
    return np.column_stack(
        [*leading, *inputs.covariates.values(), *inputs.groups.values(), inputs.linear]
    )
