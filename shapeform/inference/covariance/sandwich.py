"""Sandwich estimators: the covariance of a sum of scores, from its independent units.

The units are rows (White, 1980; HC1 and HC3 from MacKinnon and White, 1985), clusters (Liang and
Zeger, 1986), or two crossed clusterings (Cameron, Gelbach and Miller, 2011). In the coordinates of
a ``PenalizedRegression`` the bread is the identity, so the covariance equals the meat. A profiled
loss has another bread, and efficient scores (Lin and Wei, 1989).

The row scores 1, 2, -3 give the variance 14. With the first two rows in one cluster they give 18.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapeform.arrays import TINY, Array, Matrix
from shapeform.data.sample import Sample
from shapeform.inference.covariance.moderation import Moderation
from shapeform.inference.covariance.profiled_effects import compute_effects_inflation
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.linalg.design_matrix import (
    DesignMatrix,
    IndexedMatrix,
    as_design_matrix,
    iter_chunks,
)
from shapeform.linalg.factorizations import compute_psd_factor, compute_symmetric_sqrt
from shapeform.linalg.residualizer import compute_thin_qr

COVARIANCE_TYPES = ("classical", "HC1", "HC3", "cluster")
_LEVERAGE_ATOL = 1e-10  # a leverage this close to one counts as one


@dataclass(frozen=True)
class Scores:
    """Row ``i`` of ``sample`` has the score ``multipliers[i] * columns[pattern] @ transform``.

    ``columns`` has a row for each covariate pattern, and ``transform`` defaults to the identity.
    ``two_way_multipliers`` replace ``multipliers`` in the second clustering and in the intersection
    of both. ``has_absorbed_constant`` marks the first score as that of an absorbed intercept.
    """

    sample: Sample
    multipliers: Array
    columns: DesignMatrix
    transform: Array | None = None
    two_way_multipliers: tuple[Array, Array] | None = None
    has_absorbed_constant: bool = False

    @classmethod
    def from_regression(
        cls, regression: PenalizedRegression, residual: Array, columns: Matrix | None = None
    ) -> "Scores":
        """Return the scores of the weighted ``residual`` ``(row_count,)`` on ``columns``
        ``(pattern_count, score_count)``, by default the coordinates of ``regression``.
        """
        working, multipliers = regression.working, np.sqrt(regression.weights) * residual
        if columns is not None:
            return cls(working.sample, multipliers, as_design_matrix(columns))
        columns, transform = regression.design.columns, regression.design.transform
        return cls(working.sample, multipliers, columns, transform, None, bool(working.effects))

    def remove_nuisance(self, regression: PenalizedRegression) -> "Scores":
        """Return the efficient scores, if the loss of ``regression`` is profiled."""
        if not (correction := regression.working.correction):
            return self
        transform, row_count = self.get_transform(), len(self.multipliers)
        efficient = np.empty((row_count, transform.shape[1]))
        for chunk in correction.iter_column_chunks(transform.shape[1]):
            rows = self.row_columns @ transform[:, chunk]
            efficient[:, chunk] = self.multipliers[:, None] * rows - correction.project_scores(rows)
        sample = replace(self.sample, pattern_index=np.arange(row_count))
        return Scores(sample, np.ones(row_count), as_design_matrix(efficient))

    @property
    def row_columns(self) -> DesignMatrix:
        """``columns`` with a row for each row of ``sample``."""
        return IndexedMatrix(self.columns, self.sample.pattern_index)

    def get_transform(self) -> Array:
        return np.eye(self.columns.shape[1]) if self.transform is None else self.transform

    def sum_by_unit(self, units: Array | None = None) -> Matrix:
        """Return the sums ``(unit_count, score_count)`` within ``units`` ``(row_count,)``, by
        default the first clustering, or else the rows.
        """
        units = self.sample.cluster_index if units is None else units
        return self._apply_design(self._tabulate(self.multipliers, units))

    def compute_meat(self, multipliers: Array, units: Array | None = None) -> Array:
        """Return the Gram matrix of the sums within ``units``, by default the rows."""
        if units is None:
            weights = np.bincount(self.sample.pattern_index, multipliers**2)
            gram, transform = self.columns.compute_gram(weights), self.transform
            return np.asarray(gram if transform is None else transform.T @ (gram @ transform))
        table = self._tabulate(multipliers, units)
        width = (self.columns if self.transform is None else self.transform).shape[1]
        chunks = (self._apply_design(table[chunk]) for chunk in iter_chunks(table.shape[0], width))
        return np.asarray(sum(sums.T @ sums for sums in chunks))

    def _tabulate(self, multipliers: Array, units: Array) -> Matrix:
        return sparse.csr_array((multipliers, (units, self.sample.pattern_index)))

    def _apply_design(self, table: Matrix) -> Matrix:
        sums = table @ self.columns
        return sums if self.transform is None else sums @ self.transform


def compute_sandwich(scores: Scores) -> Array:
    """Return ``R`` ``(any, score_count)`` such that ``R.T @ R`` estimates the covariance of the sum
    of ``scores``, under the clusters of their sample and with no small-sample correction.
    """
    first, second = scores.sample.clusters, scores.sample.second_clusters
    if first is None:
        return compute_psd_factor(scores.compute_meat(scores.multipliers)).T
    if second is None:
        return np.asarray(scores.sum_by_unit())
    joint = np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]
    second_multipliers, joint_multipliers = scores.two_way_multipliers or [scores.multipliers] * 2
    meat = scores.compute_meat(scores.multipliers, first)
    meat += scores.compute_meat(second_multipliers, second)
    meat -= scores.compute_meat(joint_multipliers, joint)
    if scores.has_absorbed_constant:  # its variance can be negative, so clip it separately
        meat[0, 1:] = meat[1:, 0] = 0
    return compute_symmetric_sqrt(meat)


def compute_model_meat(scores: Scores, std: Array, factor: Array) -> Array:
    """Return the meat of ``scores`` with each squared multiplier replaced by its expectation
    ``std**2`` ``(row_count,)``. The sandwich ``factor`` adds any positive within-cluster covariance.
    """
    meat = scores.compute_meat(std)
    if scores.sample.clusters is None:
        return meat
    values, vectors = np.linalg.eigh(factor.T @ factor - scores.compute_meat(scores.multipliers))
    return np.asarray(meat + (vectors * values.clip(0)) @ vectors.T)


def compute_covariance_factor(
    regression: PenalizedRegression, cov_type: str, feedback: Array | None = None
) -> Array:
    """Return ``F`` ``(coordinate_count, any)`` such that ``F @ F.T`` is the covariance of
    ``regression.estimate`` under ``cov_type``.

    If the response depends on the estimate, an error ``e`` subtracts ``feedback @ e`` from it.
    """
    count, working = len(regression.estimate), regression.working
    moderation = Moderation.from_regression(regression) if working.is_moderated else None
    known = working.dispersion and working.dispersion / working.weights.sum()
    if regression.df <= 0 and not (moderation or (known and cov_type == "classical")):
        return np.full((count, count), np.nan)
    variance = regression.residual @ regression.residual / max(regression.df, TINY)
    if cov_type == "classical":
        factor = np.eye(count) * np.sqrt(known or max(variance, working.min_variance))
        if working.correction:
            factor = factor @ compute_symmetric_sqrt(regression.bread)
    else:
        factor = np.zeros((count, 0))
        if regression.df > 0:
            factor = _compute_robust_factor(regression, cov_type, np.sqrt(variance))
        if moderation:
            scores = Scores.from_regression(regression, regression.residual)
            if working.correction:  # the efficient scores' expected meat is the profile information
                root = compute_symmetric_sqrt(np.linalg.pinv(regression.bread, hermitian=True))
                scores = replace(scores, transform=regression.design.transform @ root)
            meat = compute_model_meat(scores, moderation.compute_score_std(regression), factor.T)
            weight = moderation.weight
            factor = compute_psd_factor((1 - weight) * factor @ factor.T + weight * meat)
        if regression.design.is_penalized:
            # The penalty's term of the Bayesian covariance accounts for smoothing bias.
            penalty = regression.compute_total_penalty(regression.design_effects)
            bias = regression.noise_variance * penalty
            nugget = regression.compute_nugget_covariance()
            factor = compute_psd_factor(factor @ factor.T + bias + nugget)
        if working.correction:
            factor = regression.bread @ factor
    if working.correction and regression.design.absorption:
        factor = compute_effects_inflation(regression) @ factor
    y, eta = working.sample.response, working.fitted + working.sample.inputs.offset
    factor = factor * working.loss.compute_std_err_factor(y, eta, len(y) - regression.df)
    if feedback is not None:
        factor = factor - feedback @ factor
    return factor - regression.restriction_matrix.T @ (regression.restriction_matrix @ factor)


def inflate_residuals(regression: PenalizedRegression, power: float) -> Array:
    """Return ``residual / (1 - leverage) ** power`` ``(row_count,)``, or zero at unit leverage."""
    slack = 1 - regression.non_nested_leverage
    residual = np.where(slack > _LEVERAGE_ATOL, regression.residual, 0)
    return residual / np.maximum(slack, _LEVERAGE_ATOL) ** power


def _compute_robust_factor(regression: PenalizedRegression, cov_type: str, sigma: float) -> Array:
    """Return the sandwich factor, with the small-sample correction of ``cov_type``."""
    # A row of unit leverage has a zero residual, so impute the standard deviation ``sigma``.
    saturated, row_count = regression.leverage > 1 - _LEVERAGE_ATOL, len(regression.residual)
    if cov_type != "cluster":
        residual = inflate_residuals(regression, 1) if cov_type == "HC3" else regression.residual
        correction = 1 if cov_type == "HC3" else row_count / regression.df
        if regression.working.random and sigma:
            # Random effects fit so many zeros that residuals of sparse counts are underdispersed.
            expected = regression.noise_variance / regression.working.weight_inflation
            correction *= max(expected / sigma**2, 1)
        scores = Scores.from_regression(regression, np.where(saturated, sigma, residual))
        return compute_sandwich(scores.remove_nuisance(regression)).T * np.sqrt(correction)
    if regression.design.is_penalized:
        # Splines fit part of each cluster's noise. The jackknife corrects for that, so
        # only the fixed effects need a degrees-of-freedom correction.
        scores = _build_jackknife_scores(regression)
        correction = row_count / (row_count - regression.working.effects_df)
    else:
        scores = Scores.from_regression(regression, regression.residual)
        cluster_count = scores.sample.cluster_index.max() + 1
        correction = cluster_count / max(cluster_count - 1, 1) * (row_count - 1) / regression.df
    imputed = regression.build_rows(saturated) * np.sqrt(regression.weights[saturated, None])
    stacked = np.vstack([compute_sandwich(scores.remove_nuisance(regression)), sigma * imputed])
    return compute_thin_qr(stacked)[1].T * np.sqrt(correction)


def _build_jackknife_scores(regression: PenalizedRegression) -> Scores:
    """Return the scores of the leave-one-cluster-out residuals, to first order."""
    scores = Scores.from_regression(regression, regression.residual + regression.clustered_effects)

    def compute_multipliers(clusters: Array) -> Array:
        sums, shifts = scores.sum_by_unit(clusters), np.empty(len(clusters))
        for chunk in iter_chunks(len(clusters), sums.shape[1]):
            rows = regression.build_rows(chunk)
            shifts[chunk] = np.einsum("ij,ij->i", rows, sums[clusters[chunk]])
        return scores.multipliers + regression.weights * shifts

    first, second = scores.sample.cluster_index, scores.sample.second_clusters
    two_way = None if second is None else (compute_multipliers(second), scores.multipliers)
    return replace(scores, multipliers=compute_multipliers(first), two_way_multipliers=two_way)
