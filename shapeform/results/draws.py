"""Random draws of predictions and outcomes, from the distributions behind their intervals.

A draw is the fit plus one normal error of the coefficients and the effects, which all rows share.
Under Student's t, it is divided by one draw of the estimated standard deviation as well.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri, ndtr

from shapeform.arrays import TINY, Array
from shapeform.data.expressions import Evaluator
from shapeform.errors import ConfigError, DataError, translate_memory_error
from shapeform.results.analysis import get_scales
from shapeform.results.prediction import NO_EFFECT_VARIANCE, Prediction, PredictionResults

_NORMAL_SCORES = np.linspace(0, 4, 41)  # at which the quantiles of the noise are tabulated
_INVERSE_DF_DIGITS = 3  # chi-squared quantiles are slow, so similar degrees of freedom share them


class DrawResults(PredictionResults):
    """The random draws of `Results`."""

    @translate_memory_error("these draws")
    def sample_predictions(
        self,
        new: Any = None,
        draw_count: int = 1000,
        outcomes: bool = False,
        seed: int = 0,
        scale: str = "response",
        unseen: str = "raise",
        weights: Any = None,
    ) -> pd.DataFrame:
        """Draw predictions ``(row_count, draw_count)``, for intervals of any function of the fit.

        Parameters
        ----------
        new, scale, unseen, weights
            As in `get_prediction`. A row that cannot be predicted gets NaN.
        draw_count : int
            The number of columns. Each is one draw of the whole model, at all rows.
        outcomes : bool
            Draw new responses, which add independent noise to the means.
        seed : int
            The seed of the draws.
        """
        for name, value, minimum in (("draw_count", draw_count, 1), ("seed", seed, 0)):
            if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
                raise ConfigError(f"{name} must be an integer of at least {minimum}, not {value!r}")
        if outcomes not in (True, False):
            raise ConfigError(f"outcomes must be True or False, not {outcomes!r}")
        prediction, cov = self.get_prediction(new, scale, unseen, weights), self.state.covariance
        if cov.absorbed and cov.levels is None:
            raise DataError(NO_EFFECT_VARIANCE)
        sampler = _Sampler(prediction, new, draw_count, np.random.default_rng(seed))
        if not len(prediction.data.valid_rows):
            draws = np.zeros((0, draw_count))
        elif outcomes:
            draws = sampler.draw_outcomes()
            if scale != "response":
                draws = (
                    get_scales(self.state)
                    .transform_outcome(draws.ravel(), scale)
                    .reshape(draws.shape)
                )
        else:
            draws = sampler.compute_mean(sampler.draw_eta(), scale)
        columns = pd.RangeIndex(draw_count, name="draw")
        return pd.DataFrame(prediction.data.expand_rows(draws), prediction.data.index, columns)


@dataclass(frozen=True)
class _Sampler:
    """Draws ``(valid_count, count)`` for the rows ``new`` of ``prediction``."""

    prediction: Prediction
    new: Any
    count: int
    rng: np.random.Generator

    def compute_mean(self, eta: Array, scale: str) -> Array:
        scales = get_scales(self.prediction.state)
        return scales.compute_mean(eta.ravel(), scale)[0].reshape(eta.shape)

    def draw_eta(self, has_effect_errors: bool = True) -> Array:
        """Draw the linear predictor. Without ``has_effect_errors``, only new levels' effects vary."""
        state, inputs = self.prediction.state, self.prediction.data.inputs
        cov, eta = state.covariance, state.predictor(inputs)
        normals = self.rng.standard_normal((cov.cov_factor.shape[1] + 1, self.count))
        blocks = [
            (
                cov.compute_factor(matrix, values) @ normals,
                se,
                cov.compute_df(matrix, se),
                cov.compute_df(matrix),
            )
            for matrix, values, se in self.prediction.iter_features(eta)
        ]
        errors, effect_se, df_observed, df_new = map(np.concatenate, zip(*blocks))
        if effect_se.any():
            new_draws, observed_draws, variance = self._draw_effects(effect_se)
            # The factors' errors overlap, so their sum is scaled to the interval's standard error.
            errors += new_draws
            if has_effect_errors:
                excess = (effect_se**2 - variance[0]).clip(0)
                errors += observed_draws * np.sqrt(excess / (variance[1] + TINY))[:, None]
        if cov.use_t:
            df = np.where((inputs.random < 0).any(axis=1), df_new, df_observed)
            inverse_dfs, index = np.unique((1 / df).round(_INVERSE_DF_DIGITS), return_inverse=True)
            dfs = 1 / np.maximum(inverse_dfs, 1 / max(cov.df, 1) * (inverse_dfs == 0))[:, None]
            errors *= np.sqrt(dfs / chdtri(dfs, self.rng.random(self.count)))[index]
        lower, upper = (bound + inputs.offset[:, None] for bound in state.predictor.bounds)
        return np.asarray(np.clip(eta[:, None] + errors, lower, upper))

    def _draw_effects(self, effect_se: Array) -> tuple[Array, Array, Array]:
        """Return the summed errors of the new levels' effects, those of the other levels, and both
        variances ``(2, valid_count)``. Rows of one level share its error. Thresholds count as one
        level, and have what the effects leave of ``effect_se``.
        """
        state, inputs = self.prediction.state, self.prediction.data.inputs
        factors = []
        if levels := state.covariance.levels:
            starts = np.cumsum([0, *levels.sizes]) + np.arange(len(levels.sizes) + 1)
            for codes, start, size in zip(inputs.effects.T, starts, levels.sizes):
                std = np.sqrt(levels.variances[start + codes % (size + 1)])
                factors.append((codes, std[:, None], np.zeros(len(codes), dtype=bool)))
        for j, (estimate, codes) in enumerate(zip(state.predictor.random, inputs.random.T)):
            loadings = estimate.compute_loadings(codes, inputs.slopes.get(j))
            factors.append((self._encode_new_levels(j, codes), loadings, codes < 0))
        if state.covariance.thresholds:
            remainder = effect_se**2 - sum((factor[1] ** 2).sum(axis=1) for factor in factors)
            zeros = np.zeros(len(effect_se), dtype=bool)
            factors.append((zeros, np.sqrt(remainder.clip(0))[:, None], zeros))
        draws = np.zeros((2, len(inputs.offset), self.count))
        variances = np.zeros(draws.shape[:2])
        for codes, loadings, is_new in factors:
            distinct, index = np.unique(codes, return_inverse=True)
            for column in loadings.T:
                parts = np.array([is_new, ~is_new]) * column
                draws += (
                    parts[..., None] * self.rng.standard_normal((len(distinct), self.count))[index]
                )
                variances += parts**2
        return draws[0], draws[1], variances

    def _encode_new_levels(self, j: int, codes: Array) -> Array:
        """Return the ``codes`` of random term ``j``, with a negative code for each new level."""
        if (codes >= 0).all():
            return codes
        design = self.prediction.state.design
        table = design.read_table(self.new).take(self.prediction.data.valid_rows)
        nodes = list(design.graph.random.values())[j].product
        evaluator = Evaluator(table, design.states, design.fills)
        keys = np.column_stack([evaluator.evaluate_factor(node).codes for node in nodes])
        return np.where(codes < 0, -1 - np.unique(keys, axis=0, return_inverse=True)[1], codes)

    def draw_outcomes(self) -> Array:
        """Draw discrete responses from the loss's distribution, and others from the conformal one."""
        state, data = self.prediction.state, self.prediction.data
        loss, conformal, weights = state.metadata.loss, state.conformal, self.prediction.weights
        weights = None if weights is None else weights[data.valid_rows]
        if source := state.metadata.trial_source:
            trials = weights if source == "weights" else np.ones(len(data.valid_rows))
            if trials is None or not (trials > 0).all():
                raise ConfigError(
                    "outcomes=True needs positive weights for new, which are its trials or exposures"
                )
            eta, dispersion = self.draw_eta(), np.fmax(state.statistics.pearson_dispersion or 1, 1)
            means = self.compute_mean(np.nan_to_num(eta), "response")
            counts = loss.draw_counts(means, trials[:, None], dispersion, self.rng)
            return np.where(np.isnan(eta), np.nan, counts / trials[:, None])
        if loss.has_outcome_sampler:
            eta = self.draw_eta()
            return np.where(np.isnan(eta), np.nan, loss.draw_outcomes(np.nan_to_num(eta), self.rng))
        if isinstance(conformal, str):
            raise ConfigError(
                f"outcomes=True is not available for this {loss.name} fit, which has no "
                "distribution of outcomes"
            )
        # Leave-one-out residuals include the errors of the observed levels' effects.
        means = self.compute_mean(self.draw_eta(has_effect_errors=False), "response")
        mean = self.compute_mean(state.predictor(data.inputs), "response")
        # Formats 1 and 2 have no quantiles beyond those of the residuals.
        alphas = 2 * ndtr(-_NORMAL_SCORES).clip(
            0 if conformal.tails else conformal.probabilities[0]
        )
        lower, upper = np.stack(
            [
                conformal.compute_interval(data.inputs, mean, np.array([mean, mean]), a, weights)
                for a in alphas
            ],
            axis=2,
        )
        scores = np.concatenate([-_NORMAL_SCORES[::-1], _NORMAL_SCORES])
        quantiles = np.hstack([lower[:, ::-1], upper])
        draws = np.array(
            [np.interp(self.rng.standard_normal(self.count), scores, q) for q in quantiles]
        )
        if loss.link.is_identity:
            return np.asarray(draws + means - mean[:, None])
        return np.asarray(np.clip(draws * means / mean[:, None], *loss.link.range))
