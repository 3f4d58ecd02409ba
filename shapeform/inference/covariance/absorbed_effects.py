"""The variance that absorbed effects add to a linear contrast, such as a prediction.

A level's effect is its mean response minus the fit at its column means. So a contrast has two
parts: its distance from those means, with the coefficients' variance, and the mean response.
With one factor, a level of four rows with noise variance 2 has a mean of variance 0.5. A random
effect offsets an error at those means in proportion to its reliability.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from shapeform.arrays import TINY, Array, Matrix, to_dense
from shapeform.inference.covariance.sandwich import Scores
from shapeform.inference.covariance.serial_correlation import estimate_serial_inflation
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import is_nested_in_clusters
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import IndexedMatrix, SparseMatrix
from shapeform.terms.random import RandomEffectEstimate

_DISTANCE_RTOL = 1e-8  # relative to a column's means; a smaller distance from them is zero
MAX_STORED_MEANS = 500_000  # entries of ``means`` in a saved file, about 5 MB


@dataclass(frozen=True)
class AbsorbedEffectVariance:
    """One row per level of each factor, followed by one for that factor's average level.

    ``sizes`` are level counts. ``means`` and ``fit_effects`` are the least squares effects on
    the columns and on the fit. ``variances`` are those of the levels' mean responses, and
    ``shared_variance`` is the component common to all factors.

    A term with random slopes has a row for each level and column instead, and zero ``variances``.
    ``cov_factors`` then has each term's `RandomEffectEstimate.cov_factors`, or zeros.
    """

    sizes: tuple[int, ...]
    means: Array
    fit_effects: Array
    variances: Array
    shared_variance: float
    cov_factors: tuple[Array, ...] = ()

    @classmethod
    def from_model(cls, model: UnconstrainedModel, fitted: Array, robust: bool) -> Self | None:
        """Build from the linear predictor ``fitted`` ``(row_count,)``, without the offset."""
        regression, effects = model.regression, model.working.effects
        absorption, sample = (
            regression.design.residualizer.absorption,
            model.bound_model.unwhitened.sample,
        )
        if effects is None or absorption is None:
            return None
        means, fit_effects = _estimate_effects(absorption, model, fitted)
        mean_variance = _compute_mean_variance(regression, absorption.rank, robust)
        all_means, all_effects, all_variances = [], [], []
        for pattern_codes, factor_means, factor_effects in zip(
            effects.codes.T, effects.split_by_factor(means), effects.split_by_factor(fit_effects)
        ):
            codes = pattern_codes[sample.pattern_index]
            proportions = np.bincount(codes, sample.weights) / sample.weights.sum()
            level_weights = np.bincount(codes, regression.weights)
            variances = mean_variance / level_weights
            if is_nested_in_clusters(codes, sample):
                # The variance between the levels' estimates is an upper bound on their noise.
                between = proportions @ (factor_effects - proportions @ factor_effects) ** 2
                limit = max(between / (proportions @ variances + TINY), 1)
                variances *= np.minimum(estimate_serial_inflation(regression, codes), limit)
            if robust:  # a level has few residuals, so the pooled variance is a lower bound
                identity = SparseMatrix(sparse.eye_array(len(proportions), format="csr"))
                indicators = IndexedMatrix(identity, pattern_codes)
                scores = Scores.from_regression(regression, regression.residual, indicators)
                meat = (scores.sum_by_unit() ** 2).sum(axis=0)
                variances = np.maximum(variances, meat / level_weights**2)
            all_means += [factor_means, proportions @ factor_means]
            all_effects += [factor_effects, proportions @ factor_effects]
            all_variances += [variances, proportions**2 @ variances]
        stacked = np.vstack(all_means), np.hstack(all_effects), np.hstack(all_variances)
        return cls(effects.level_counts, *stacked, mean_variance)

    @classmethod
    def from_random_effects(
        cls, model: UnconstrainedModel, fitted: Array, random: Sequence[RandomEffectEstimate]
    ) -> Self:
        """Build for the ``random`` effects. A new level replaces the average level."""
        absorption = model.regression.design.absorption
        assert absorption is not None
        effects = np.column_stack(_estimate_effects(absorption, model, fitted))
        ends = np.cumsum([len(effect.effects) for effect in random])
        rows, variances, cov_factors = [], [], []
        for effect, part in zip(random, np.split(effects[-ends[-1] :], ends)):
            by_level = part.reshape(effect.width, -1, part.shape[1]).swapaxes(0, 1)
            rows += [by_level.reshape(part.shape), np.zeros((effect.width, part.shape[1]))]
            if effect.cov_factors is None:
                variances.append(effect.sd**2 * np.append(1 - effect.reliability, 1))
                cov_factors.append(np.zeros((len(part) + 1, 1, 1)))
            else:
                variances.append(np.zeros(len(part) + effect.width))
                cov_factors.append(effect.cov_factors)
        sizes = tuple(len(effect.effects) // effect.width for effect in random)
        stacked = np.vstack(rows)
        factors = tuple(cov_factors) if any(effect.width > 1 for effect in random) else ()
        return cls(sizes, stacked[:, :-1], stacked[:, -1], np.hstack(variances), 0.0, factors)

    @property
    def widths(self) -> list[int]:
        """Each factor's number of rows per level."""
        return [factors.shape[1] for factors in self.cov_factors] or [1] * len(self.sizes)

    def build_dummies(
        self, codes: Array, columns: Mapping[int, Array] | None = None, is_observed: bool = False
    ) -> sparse.csr_array:
        """Return indicators ``(row_count, level_count)`` of ``codes`` ``(row_count,
        factor_count)``. The code -1, or ``codes`` without columns, selects the average level, or a
        zero effect if ``is_observed``. ``columns`` ``(row_count, width)`` replace a factor's ones.
        """
        if not codes.shape[1]:
            codes = np.full((len(codes), len(self.sizes)), -1)
        indices, values, start = [], [], 0
        for j, (size, width, levels) in enumerate(
            zip(self.sizes, self.widths, codes.T[:, :, None])
        ):
            indices.append(start + levels % (size + 1) * width + np.arange(width))
            entries = (columns or {}).get(j, np.ones(width))
            values.append(entries * ((levels >= 0) | (not is_observed)))
            start += (size + 1) * width
        starts = np.arange(len(codes) + 1) * sum(self.widths)
        data = np.hstack(values).ravel(), np.hstack(indices).ravel(), starts
        return sparse.csr_array(data, (len(codes), start))

    def build_observed_dummies(
        self, codes: Array, columns: Mapping[int, Array] | None = None
    ) -> sparse.csr_array:
        """Return ``build_dummies(codes, columns)``, except that the code -1 selects a zero effect."""
        return self.build_dummies(codes, columns, is_observed=True)

    @cached_property
    def prior_variances(self) -> Array:
        """The variance of each row's effect among the levels, for the terms with slopes."""
        return np.hstack([np.tile((f[-1] ** 2).sum(axis=1), len(f)) for f in self.cov_factors])

    @cached_property
    def _slope_factor(self) -> sparse.csr_array:
        """The block diagonal matrix of ``cov_factors``, with a row for each row of ``means``."""
        parts = [
            sparse.bsr_array((b, np.arange(len(b)), np.arange(len(b) + 1)))
            for b in self.cov_factors
        ]
        return sparse.csr_array(sparse.block_diag(parts))

    def split_contrasts(
        self, contrasts: Matrix, estimates: Array, dummies: sparse.csr_array
    ) -> tuple[Array, Array, Array]:
        """Remove the effects that ``dummies`` select from ``contrasts`` and ``estimates``.

        Return both remainders and the standard error of the removed part, to which each factor
        contributes as if it were the only one.
        """
        distances = to_dense(contrasts) - dummies @ self.means
        tolerance = _DISTANCE_RTOL * np.outer(
            abs(dummies).sum(axis=1), np.abs(self.means).max(axis=0)
        )
        distances[np.abs(distances) < tolerance] = 0
        factor_count = len(self.sizes)
        overlap = (
            (factor_count - 1) * self.shared_variance * (dummies.sum(axis=1) / factor_count) ** 2
        )
        variance = dummies.power(2) @ self.variances - overlap
        if self.cov_factors:
            variance += (dummies @ self._slope_factor).power(2).sum(axis=1)
        return distances, estimates - dummies @ self.fit_effects, np.sqrt(variance.clip(0))


def _estimate_effects(
    absorption: Absorption, model: UnconstrainedModel, fitted: Array
) -> tuple[Array, Array]:
    """Return the level effects with each column as the response, and with ``fitted``."""
    pattern_index = model.working.sample.pattern_index
    pattern_eta = np.bincount(pattern_index, fitted) / np.bincount(pattern_index)
    sums = np.hstack(
        [to_dense(absorption.compute_cross_product(block)) for block in model.build_column_blocks()]
    )
    return absorption.solve_normal_equations(sums) / absorption.norms[
        :, None
    ], absorption.estimate_effects(pattern_eta)


def _compute_mean_variance(regression: PenalizedRegression, rank: int, robust: bool) -> float:
    """Return the variance of the grand mean, counting effects nested in clusters as fitted."""
    working = regression.working
    if working.dispersion and not robust:
        return float(working.dispersion / working.weights.sum())
    df = regression.df + working.effects_df - (rank - 1)
    return float(regression.residual @ regression.residual / df) if df > 0 else np.nan
