"""Standard errors of linear contrasts of a fit, from the unconstrained smooth model.

With the Hessian ``H = X'X + P``, the covariance is ``inv(H) (meat + noise_variance P) inv(H)``.
A smooth fit of a plausible shape uses it unchanged. Any other fit adds the squared difference
between its estimate and the smooth model's, to account for its bias and variance. Without shaped
terms these are the usual standard errors. ``contrasts`` is ``(contrast_count, column_count)``.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import linalg
from scipy.special import ndtr, ndtri, stdtr, stdtrit

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.design.model_matrix import ModelMatrix
from shapeform.errors import check_alpha
from shapeform.inference.covariance.absorbed_effects import AbsorbedEffectVariance
from shapeform.inference.covariance.complete_case_intercept import CompleteCaseIntercept
from shapeform.inference.covariance.direction_violation import DirectionViolation
from shapeform.inference.covariance.moderation import Moderation
from shapeform.inference.covariance.sandwich import compute_covariance_factor
from shapeform.inference.covariance.satterthwaite import VarianceComponent
from shapeform.inference.covariance.thresholds import ThresholdCovariance
from shapeform.inference.covariance.variance_uncertainty import estimate_variance_uncertainty
from shapeform.inference.nuisance_std_err import add_nuisance_uncertainty
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel

_CHUNK_SIZE = 2_000  # contrasts per chunk
_FIXED_RTOL = 1e-12  # relative standard error below which equalities fix a contrast
_ESTIMABILITY_RTOL = 1e-6  # relative to the absolute terms of a null space component


@dataclass(frozen=True)
class CoefficientCovariance:
    """``cov_factor @ cov_factor.T`` is the covariance of the ``coefficients`` of ``basis``.

    ``means`` are column means. ``null`` spans the null space of the training rows; its first
    ``collinear`` vectors involve only unpenalized columns. Statistics follow Student's t with
    ``df`` degrees of freedom if ``use_t``, and else the normal distribution. Under fixed effects
    (``absorbed``) the intercept is not a coefficient, and ``levels`` has their variances, unless
    a saved file omitted them. The variance components ``between`` lower a contrast's degrees of
    freedom. ``random_levels`` has the random effects' variances, unless they are too many to
    save or there are fixed effects. ``complete`` is their contribution to the reported
    intercept. The squared bias is added with ``bias_weight``, and bands move towards their monotone
    form by ``monotone_weight``; both are between 0 and 1. The ``violations`` widen that form.
    If ``is_centered``, the loss absorbs the intercept and a prediction is a contrast with ``means``.
    The mean of an ordinal response also has the errors of its ``thresholds``.
    """

    basis: ModelMatrix
    coefficients: Array
    cov_factor: Array
    means: Array
    null: Array
    collinear: int
    df: int
    use_t: bool
    absorbed: bool
    bias_weight: float
    levels: AbsorbedEffectVariance | None
    between: tuple[VarianceComponent, ...] = ()
    random_levels: AbsorbedEffectVariance | None = None
    complete: CompleteCaseIntercept | None = None
    monotone_weight: float = 0.0
    violations: tuple[DirectionViolation, ...] = ()
    is_centered: bool = False
    thresholds: ThresholdCovariance | None = None

    @classmethod
    def fit(
        cls,
        model: UnconstrainedModel,
        regression: PenalizedRegression,
        cov_type: str,
        bias_weight: float,
        fitted: Array,
    ) -> Self:
        """Estimate from the ``regression`` of ``model`` under any equality constraints.
        ``fitted`` ``(row_count,)`` is the constrained fit's linear predictor without the offset.
        """
        working, loss = model.working, model.bound_model.loss
        clusters = working.sample.clusters
        cov_factor = compute_covariance_factor(regression, cov_type, model.compute_feedback())
        cov_factor = add_nuisance_uncertainty(cov_factor, model, regression, cov_type)
        cov_factor = np.hstack(
            [cov_factor, estimate_variance_uncertainty(model.bound_model, regression).loadings]
        )
        cov_factor = model.expand_coefficients(
            regression.design.to_unpenalized @ cov_factor, cov_factor
        )
        if len(regression.restriction_matrix):  # coefficients fixed by equalities have no variance
            loadings = model.build_coefficient_map(regression)
            projected = (
                loadings
                - (loadings @ regression.restriction_matrix.T) @ regression.restriction_matrix
            )
            cov_factor[
                np.linalg.norm(projected, axis=1) <= _FIXED_RTOL * np.linalg.norm(loadings, axis=1)
            ] = 0
        means = model.compute_column_means() * working.intercept
        means[:1] = 0
        coefficients = model.get_coefficients(regression)
        if loss.absorbs_intercept:
            coefficients[0], cov_factor[0] = -means @ coefficients, -means @ cov_factor
        if model.model_matrix.bases:  # a triangular factor halves the saved size
            cov_factor = linalg.qr(cov_factor.T, mode="r", check_finite=False)[0][
                : len(cov_factor)
            ].T
        null = model.expand_coefficients(regression.design.residualizer.compute_null_space())
        # Without shaped terms this follows statsmodels, which mostly uses the normal distribution.
        use_t = loss.uses_t(cov_type)
        use_t |= bool(model.bound_model.first_stage)  # as in fixest
        use_t |= working.sample.second_clusters is not None  # one often has few clusters
        moderation = Moderation.from_regression(regression) if working.is_moderated else None
        df = moderation.df if moderation else regression.df
        absorbed, robust = bool(working.effects) and not loss.is_stratified, cov_type != "classical"
        return cls(
            model.model_matrix,
            coefficients,
            cov_factor,
            means,
            null,
            null.shape[1],
            math.ceil(df) if clusters is None else int(clusters.max()),
            use_t or bool(model.model_matrix.bases or working.effects or working.random),
            absorbed,
            bias_weight,
            AbsorbedEffectVariance.from_model(model, fitted, robust) if absorbed else None,
            is_centered=loss.absorbs_intercept,
            thresholds=ThresholdCovariance.from_model(model, cov_type, fitted),
        )

    def compute_se(self, contrasts: Matrix, estimates: Array) -> Array:
        """Return standard errors of ``contrasts``, whose fitted values are ``estimates``."""
        variance = self.estimate_bias(contrasts, estimates) ** 2 + _compute_variances(
            contrasts, self.cov_factor
        )
        return np.where(self._flag_inestimable(contrasts).any(axis=1), np.nan, np.sqrt(variance))

    def split_fixed_effects(
        self, contrasts: Matrix, estimates: Array, codes: Array
    ) -> tuple[Matrix, Array, Array]:
        """Return ``contrasts`` and ``estimates`` without the fixed effects at ``codes``, and the
        standard errors of those effects.
        """
        if self.levels is None:
            return contrasts, estimates, np.full(len(codes), np.nan if self.absorbed else 0.0)
        return self.levels.split_contrasts(contrasts, estimates, self.levels.build_dummies(codes))

    def estimate_bias(self, contrasts: Matrix, estimates: Array) -> Array:
        """Return ``estimates`` minus the smooth model's, times the root of ``bias_weight``."""
        if not self.bias_weight:
            return np.zeros(contrasts.shape[0])
        return np.asarray(np.sqrt(self.bias_weight) * (estimates - contrasts @ self.coefficients))

    def is_identified(self, contrasts: Matrix) -> Array:
        """Return whether each of ``contrasts`` is estimable despite collinear columns."""
        return self._flag_inestimable(contrasts)[:, : self.collinear].sum(axis=1) == 0

    def compute_factor(self, contrasts: Array, estimates: Array) -> Array:
        """Return a factor ``(contrast_count, any)`` of the covariance of ``contrasts``."""
        factor = np.column_stack(
            [contrasts @ self.cov_factor, self.estimate_bias(contrasts, estimates)]
        )
        factor[self._flag_inestimable(contrasts).any(axis=1)] = np.nan
        return factor

    def compute_df(self, contrasts: Matrix, effect_se: Array | float = 0.0) -> Array:
        """Return the degrees of freedom of ``contrasts``; absorbed effects add ``effect_se``."""
        if not self.between:
            return np.full(contrasts.shape[0], float(self.df))
        total = _compute_variances(contrasts, self.cov_factor) + effect_se**2
        total[total == 0] = np.inf  # a contrast fixed by equalities has no variance to apportion
        fractions = [
            _compute_variances(contrasts, component.cov_factor) / total
            for component in self.between
        ]
        return self.compute_satterthwaite_df(np.square(fractions))

    def compute_joint_df(self, contrasts: Array) -> float:
        """Return the degrees of freedom of a joint test of whitened ``contrasts``."""
        if not self.between:
            return self.df
        factors = [contrasts @ component.cov_factor for component in self.between]
        squares = [np.sum((factor @ factor.T) ** 2) / len(contrasts) for factor in factors]
        return float(self.compute_satterthwaite_df(np.array(squares)))

    def compute_critical_values(self, alpha: float, df: Array) -> Array:
        """Return the two-sided critical value at level ``alpha`` for each of ``df``."""
        check_alpha(alpha)
        if not self.use_t:
            return np.full(np.shape(df), ndtri(1 - alpha / 2))
        distinct, inverse = np.unique(df, return_inverse=True)  # Student's quantiles are slow
        return np.asarray(stdtrit(distinct, 1 - alpha / 2)[inverse])

    def compute_half_widths(
        self, contrasts: Matrix, estimates: Array, effect_se: Array, alpha: float
    ) -> Array:
        """Return interval half-widths of ``contrasts``; absorbed effects add ``effect_se``."""
        errors = np.hypot(self.compute_se(contrasts, estimates), effect_se)
        return self.compute_critical_values(alpha, self.compute_df(contrasts, effect_se)) * errors

    def compute_pvalues(self, statistics: Array, df: Array) -> Array:
        return 2 * (stdtr(df, -np.abs(statistics)) if self.use_t else ndtr(-np.abs(statistics)))

    def build_linear_contrasts(self) -> Array:
        """Return the contrasts of the intercept, if any, and of the linear coefficients."""
        contrasts = np.eye(self.basis.offsets[0], self.basis.column_count)
        if self.basis.intercept:
            contrasts[0] += self.means * (self.basis.term_indices >= 0)  # shaped terms are centered
        return contrasts[int(self.absorbed or self.is_centered) :]

    def combine_coefficients(self, matrix: Array, raw: Array) -> tuple[Array, Array]:
        """Return the contrasts and covariance factor of ``matrix`` times the reported
        coefficients.

        ``raw`` has the predictor's coefficients. The factor's last column is the effects' error.
        """
        contrasts, estimates, effect_se = (
            matrix @ self.build_linear_contrasts(),
            matrix @ raw,
            np.zeros(len(matrix)),
        )
        if self.complete:
            intercept_weights = matrix[:, 0]
            contrasts = contrasts - np.outer(intercept_weights, self.complete.means)
            estimates, effect_se = (
                estimates - intercept_weights * self.complete.height,
                intercept_weights * self.complete.error,
            )
        factor = self.compute_factor(contrasts, estimates)
        scale = np.abs(contrasts) @ np.linalg.norm(self.cov_factor, axis=1)
        factor[np.linalg.norm(factor[:, :-1], axis=1) <= _FIXED_RTOL * scale] = 0
        return contrasts, np.column_stack([factor, effect_se])

    def compute_satterthwaite_df(self, squares: Array) -> Array:
        """Apply Satterthwaite's formula to squared variance fractions, one row per factor."""
        inverse = np.reciprocal([component.df for component in self.between]) @ squares
        return 1 / np.clip(inverse, 1 / max(self.df, 1), 1)

    def _flag_inestimable(self, contrasts: Matrix) -> Array:
        """Return ``(contrast_count, null_count)`` flags of nonzero null space components."""
        constant = to_dense(contrasts[:, :1]) * self.basis.intercept
        null_component = np.abs(contrasts @ self.null - constant * (self.means @ self.null))
        magnitudes = np.abs(self.null)
        return null_component > _ESTIMABILITY_RTOL * (
            abs(contrasts) @ magnitudes + np.abs(constant) * (abs(self.means) @ magnitudes)
        )


def _compute_variances(contrasts: Matrix, cov_factor: Array) -> Array:
    variances = np.zeros(contrasts.shape[0])
    for start in range(0, len(variances), _CHUNK_SIZE):
        factor = contrasts[start : start + _CHUNK_SIZE] @ cov_factor
        variances[start : start + _CHUNK_SIZE] = np.einsum("ij,ij->i", factor, factor)
    return variances
