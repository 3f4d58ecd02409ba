"""The errors of an ordinal model's thresholds, jointly with those of the coefficients.

Given the coefficients, the thresholds solve their own score equations, from which any
random effects are eliminated. Their error is therefore linear in the coefficients' error, plus a
remainder that is orthogonal to the efficient score, and so independent of it under the model.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.special import expit

from shapeform.arrays import TINY, Array, Matrix, to_dense
from shapeform.inference.covariance.sandwich import Scores, compute_sandwich
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.linalg.design_matrix import as_design_matrix, iter_chunks
from shapeform.linalg.factorizations import compute_psd_factor
from shapeform.losses.ordinal import Ordinal


@dataclass(frozen=True)
class ThresholdCovariance:
    """The error of the ``thresholds`` is that of the ``contrasts`` of the coefficients, whose fitted
    values are ``estimates``, plus a remainder with the factor ``cov_factor``.

    ``gaps`` are the steps of the response at the thresholds, and ``shares`` their fractions of the
    information. All have a row for each threshold.
    """

    thresholds: Array
    gaps: Array
    shares: Array
    contrasts: Array
    estimates: Array
    cov_factor: Array

    @classmethod
    def from_model(cls, model: UnconstrainedModel, cov_type: str, fitted: Array) -> Self | None:
        """Estimate under ``cov_type``, or return None unless the loss of ``model`` is ordinal.
        ``fitted`` ``(row_count,)`` is the fit's ``eta`` without the offset and random effects.
        """
        working, regression, inputs = model.working, model.regression, model.bound_model.inputs
        loss, sample = working.loss, working.sample
        if not isinstance(loss, Ordinal):
            return None
        total, row_count = working.weights.sum(), len(sample)
        y, eta = sample.response, working.fitted + sample.inputs.offset
        weights = sample.weights / total
        scores, cross, bands = loss.differentiate_thresholds(y, eta, weights)
        information = np.diag(bands[1]) + np.diag(bands[0, 1:], 1) + np.diag(bands[0, 1:], -1)
        shares = -cross.sum(axis=0)
        dummies, transform, prior = _eliminate_effects(regression, cross, information)
        covariance = transform[: len(shares)] / total
        if cov_type != "classical":
            effect_scores = sparse.diags_array(loss.compute_derivatives(y, eta)[0]) @ dummies
            columns = as_design_matrix(sparse.hstack([scores, effect_scores], format="csr"))
            rows = replace(sample, pattern_index=np.arange(row_count))
            root = compute_sandwich(Scores(rows, weights, columns, transform))
            unit_count = sample.cluster_index.max() + 1
            correction = unit_count / (unit_count - 1) * (row_count - 1) / max(regression.df, 1)
            covariance = correction * root.T @ root + regression.noise_variance * prior

        # The information between each eliminated parameter and each row's eta.
        coupling = sparse.hstack([cross, sparse.diags_array(regression.weights) @ dummies]).T
        patterns = sparse.csr_array(
            (np.ones(row_count), sample.pattern_index, range(row_count + 1))
        )
        by_pattern, basis = sparse.csc_array(coupling @ patterns), model.model_matrix
        contrasts = -sum(
            transform.T @ (by_pattern[:, chunk] @ basis.build_model_matrix(inputs.take(chunk)))
            for chunk in iter_chunks(patterns.shape[1], basis.column_count)
        )
        return cls(
            np.array(loss.thresholds),
            np.diff(loss.support),
            shares / shares.sum(),
            np.asarray(contrasts),
            -transform.T @ (coupling @ fitted),
            compute_psd_factor(covariance),
        )

    def build_loadings(self, eta: Array, weights: Matrix) -> Array:
        """Return minus the derivatives ``(count, threshold_count)`` in the thresholds of functions
        of the mean at ``eta``, whose derivatives in ``eta`` are ``weights`` ``(count, row_count)``.
        """
        weights, loadings = sparse.csc_array(weights), np.zeros((weights.shape[0], len(self.gaps)))
        for chunk in iter_chunks(len(eta), len(self.gaps)):
            tails = expit(-np.abs(eta[chunk, None] - self.thresholds))
            slopes = tails * (1 - tails) * self.gaps + TINY
            loadings += weights[:, chunk] @ (slopes / slopes.sum(axis=1, keepdims=True))
        return loadings

    def split_contrasts(
        self, contrasts: Matrix, estimates: Array, errors: Array, loadings: Array
    ) -> tuple[Array, Array, Array]:
        """Subtract ``loadings`` ``(count, threshold_count)`` times the thresholds from ``contrasts``
        and their ``estimates``, and add the remainder to the independent ``errors``.

        Effects that were removed from ``contrasts`` have taken part of its intercept. They follow a
        common shift of the thresholds to that extent.
        """
        contrasts = to_dense(contrasts)
        loadings = loadings - np.outer(loadings.sum(axis=1) - contrasts[:, 0], self.shares)
        return (
            contrasts - loadings @ self.contrasts,
            estimates - loadings @ self.estimates,
            np.hypot(errors, np.linalg.norm(loadings @ self.cov_factor, axis=1)),
        )

    def split_predictions(
        self, contrasts: Matrix, estimates: Array, errors: Array, eta: Array
    ) -> tuple[Array, Array, Array]:
        """Apply `split_contrasts` to the mean at each ``eta``, in the units of ``eta``."""
        loadings = self.build_loadings(eta, sparse.eye_array(len(eta)))
        return self.split_contrasts(contrasts, estimates, errors, loadings)


def _eliminate_effects(
    regression: PenalizedRegression, cross: Matrix, information: Array
) -> tuple[Matrix, Array, Array]:
    """Return the random effects' dummies, the map from the thresholds' and effects' scores to the
    thresholds' errors, and the part of their covariance that is due to the effects' prior.

    ``information`` is that of the thresholds, and ``cross`` that between them and each row's eta.
    """
    if (absorption := regression.design.absorption) is None:
        inverse = linalg.pinvh(information)
        return sparse.csr_array((cross.shape[0], 0)), inverse, 0 * inverse
    dummies = sparse.diags_array(1 / absorption.sqrt_weights) @ absorption.dummies
    dummies = sparse.csr_array(dummies)[regression.pattern_index]
    sums = to_dense(dummies.T @ cross)
    effects = absorption.solve_normal_equations(sums)
    inverse = linalg.pinvh(information - sums.T @ effects)
    effects = effects @ inverse
    prior = effects.T * (absorption.ridge / absorption.norms**2) @ effects
    return dummies, np.vstack([inverse, -effects]), prior
