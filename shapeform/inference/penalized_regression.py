"""Penalized weighted least squares on a working model: estimate, residuals, leverages and df.

The estimate is in the coordinates of a `WhitenedDesign` with one row for each covariate pattern.
Random effects are absorbed under their ridge penalty, so they are not among the coordinates. Their
penalty's part of the Hessian is what sampling the effects adds to the covariance.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix
from shapeform.inference.working_model import WorkingModel, is_nested_in_clusters
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import DesignMatrix, IndexedMatrix
from shapeform.linalg.residualizer import Residualizer
from shapeform.linalg.whitened_design import WhitenedDesign
from shapeform.losses.dispersion import compute_nominal_variance, moderate_variance
from shapeform.program.linear_blocks import FixedEffects


@dataclass(frozen=True)
class PenalizedBlock:
    """``basis_matrix`` is ``(pattern_count, basis_size)``. ``transform`` is ``(basis_size,
    variable_count)``, scaled so that each variable has unit ridge penalty. Its prior
    variance is the noise variance times its entry of ``design_effects``. Each column of ``nuggets``
    ``(pattern_count, value_count)`` is the standard deviation of a noise term that patterns share.
    """

    basis_matrix: DesignMatrix
    transform: Array
    design_effects: Array
    nuggets: Sequence[Matrix]


@dataclass(frozen=True)
class PenalizedRegression:
    """A fit of ``design`` to ``working``, with ``df`` residual degrees of freedom.

    ``weights`` sum to one, and ``residual`` is multiplied by their square roots. ``estimate`` is
    relative to the constant ``center``, and is fixed along the rows of ``restriction_matrix``.
    ``is_nested`` marks the random factors that are nested in the clusters. Their effects count as
    cluster noise: ``clustered_effects`` is their sum, weighted as ``residual``.
    ``design_effects`` and ``nuggets`` have those of all penalized blocks.
    """

    working: WorkingModel
    design: WhitenedDesign
    weights: Array
    center: float
    estimate: Array
    residual: Array
    df: float
    is_nested: list[bool]
    clustered_effects: Array | float
    restriction_matrix: Array
    design_effects: Array
    nuggets: Sequence[Matrix]

    @classmethod
    def fit(
        cls,
        unpenalized: Array,
        penalized: Sequence[PenalizedBlock],
        working: WorkingModel,
        gram: Array | None = None,
    ) -> "PenalizedRegression":
        """Fit ``unpenalized`` ``(pattern_count, column_count)`` and ``penalized`` to ``working``.

        ``gram`` is the Gram matrix of the penalized bases under weights that sum to one, if known.
        """
        sample, random, index = working.sample, working.random, working.sample.pattern_index
        weights = working.weights / working.weights.sum()
        pattern_weights = np.bincount(index, weights)
        design = _build_design(unpenalized, penalized, working, pattern_weights, gram)

        center = weights @ working.response if working.intercept else 0.0
        centered = working.response - center
        means = np.bincount(index, weights * centered) / pattern_weights
        estimate, lack_of_fit = design.solve(means), design.residualize(means[:, None])[:, 0]
        residual = np.sqrt(weights) * (centered - means[index] + lack_of_fit[index])
        edf = len(estimate) - np.sum(design.to_variables**2) - np.sum(design.loadings**2)
        is_nested, nested_effects = [], 0.0
        if random:
            edf += _approximate_random_edf(working, weights)
            is_nested = [is_nested_in_clusters(codes[index], sample) for codes in random.codes.T]
        if random and any(is_nested):
            mask = np.repeat(is_nested, random.level_counts)
            effects = design.estimate_effects(means)[-len(mask) :] * mask
            nested_effects = np.sqrt(weights) * (random.indicators @ effects)[index]
        df, normals = len(index) - edf - working.effects_df, np.zeros((0, len(estimate)))
        figures = center, estimate, residual, df, is_nested, nested_effects, normals
        design_effects = np.concatenate([[], *(block.design_effects for block in penalized)])
        nuggets = [nugget for block in penalized for nugget in block.nuggets]
        return cls(working, design, weights, *figures, design_effects, nuggets)._correct_estimate()

    def _correct_estimate(self) -> "PenalizedRegression":
        """Return the fit after Newton's step under the information of a profiled loss."""
        if not (correction := self.working.correction):
            return self
        sqrt_weights, columns, transform = (
            np.sqrt(self.weights),
            self.row_columns,
            self.design.transform,
        )
        step = self.working.response - self.residual / sqrt_weights - self.working.fitted
        change = self.bread @ (correction.apply(step) @ columns @ transform)
        shift = columns @ (transform @ change)
        residual = correction.apply(step + shift) / sqrt_weights - sqrt_weights * shift
        return replace(self, estimate=self.estimate + change, residual=self.residual + residual)

    @cached_property
    def bread(self) -> Array:
        """The inverse Hessian in coordinates, which is the identity unless the loss is profiled."""
        identity = np.eye(len(self.estimate))
        if not (correction := self.working.correction):
            return identity
        excess = correction.compute_gram(self.row_columns, self.design.transform)
        return np.asarray(linalg.pinvh(identity - excess))

    @property
    def row_columns(self) -> DesignMatrix:
        """The columns of ``design``, with a row for each row of the sample."""
        return IndexedMatrix(self.design.columns, self.pattern_index)

    def residualize_in_place(self, values: Array) -> None:
        """Overwrite ``values`` ``(pattern_count, count)`` with its residuals on ``design``, under
        the information of the loss.
        """
        self.design.residualize_in_place(values)
        if correction := self.working.correction:
            transform = self.design.transform
            for chunk in correction.iter_column_chunks(values.shape[1]):
                products = correction.apply(values[self.pattern_index, chunk]).T @ self.row_columns
                values[:, chunk] += self.design.columns @ (
                    transform @ self.bread @ (products @ transform).T
                )

    def restrict(self, normals: Array, distances: Array) -> "PenalizedRegression":
        """Return the fit whose estimate is shifted by ``distances`` ``(count,)`` along the
        orthonormal ``normals`` ``(count, coordinate_count)``, and fixed there.
        """
        step, design = distances @ normals, self.design
        shift = (design.columns @ (design.transform @ step))[self.pattern_index]
        # Do not count again the degrees of freedom that the penalties removed there.
        shrinkage = np.sum((normals @ self.compute_total_penalty()) * normals)
        return replace(
            self,
            design=design.restrict(normals),
            estimate=self.estimate + step,
            residual=self.residual - np.sqrt(self.weights) * shift,
            df=self.df + len(normals) - shrinkage,
            restriction_matrix=normals,
        )

    @property
    def pattern_index(self) -> Array:
        return self.working.sample.pattern_index

    @property
    def unpenalized_coefficients(self) -> Array:
        coefficients = self.design.to_unpenalized @ self.estimate
        coefficients[:1] += self.center
        return coefficients

    @cached_property
    def noise_variance(self) -> float:
        """The variance that the penalties are relative to."""
        estimated = float(self.residual @ self.residual / max(self.df, 1))
        working, sample = self.working, self.working.sample
        nominal = compute_nominal_variance(working.loss, sample.response, sample.weights)
        nominal = nominal and nominal / working.weights.sum()
        estimated = moderate_variance(estimated, self.df, nominal)[0]
        return self.working.known_variance or max(estimated, self.working.min_variance)

    @property
    def random_effect_loadings(self) -> Array:
        """The rows of ``design.loadings`` whose factor is not nested in the clusters."""
        level_counts = self.working.random.level_counts if self.working.random else ()
        return self.design.loadings[~np.repeat(np.array(self.is_nested, bool), level_counts)]

    def compute_total_penalty(self, multipliers: Array | float = 1.0) -> Array:
        """Return the penalty in coordinates, with that of the non-nested random effects.
        ``multipliers`` scales that of each penalized variable.
        """
        variables, loadings = self.design.to_variables, self.random_effect_loadings
        return np.asarray(variables.T * multipliers @ variables + loadings.T @ loadings)

    def compute_nugget_covariance(self) -> Array | float:
        """Return what the ``nuggets`` add to the covariance of the estimate, in coordinates."""
        design, covariance = self.design, 0.0
        for nugget in self.nuggets:
            weighted = sparse.csr_array(nugget.T * design.residualizer.sqrt_weights**2)
            loadings = weighted @ design.columns @ design.transform
            covariance += loadings.T @ loadings
        return covariance

    def compute_coordinates(self, values: Array) -> Array:
        """Return the estimate, in coordinates, for the response ``values`` ``(row_count,)``."""
        sums = np.bincount(self.pattern_index, self.weights * values)
        return np.asarray(sums @ self.design.columns @ self.design.transform)

    def build_rows(self, rows: Array | slice) -> Array:
        """Return the coordinates ``(count, coordinate_count)`` of the sample's ``rows``."""
        return self.design.columns[self.pattern_index[rows]] @ self.design.transform

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix, including all fixed and random effects."""
        return self.weights * self.design.compute_unit_leverage()[self.pattern_index]

    @property
    def effects_leverage(self) -> Array:
        """Each row's leverage in a model of only the fixed and random effects."""
        absorption = self.design.absorption
        return self.weights * (absorption.unit_leverage[self.pattern_index] if absorption else 0.0)

    @cached_property
    def non_nested_leverage(self) -> Array:
        """``leverage`` without the fixed effects nested in clusters, which cost no df."""
        effects, sample = self.working.effects, self.working.sample
        is_nested = [is_nested_in_clusters(codes, sample) for codes in sample.inputs.effects.T]
        if not (effects and any(is_nested)):
            return self.leverage
        sizes = tuple(compress(effects.level_counts, is_nested))
        nested_effects = FixedEffects(effects.codes[:, np.array(is_nested)], sizes)
        absorption = Absorption(nested_effects, self.design.residualizer.sqrt_weights)
        return self.leverage - self.weights * (absorption.unit_leverage[self.pattern_index] - 1)


def _build_design(
    unpenalized: Array,
    penalized: Sequence[PenalizedBlock],
    working: WorkingModel,
    weights: Array,
    gram: Array | None,
) -> WhitenedDesign:
    """Whiten the columns under the patterns' ``weights``, and scale the penalties to match them."""
    residualizer = Residualizer(unpenalized, weights, working.intercept, working.effects)
    variables = linalg.block_diag(np.zeros((0, 0)), *(block.transform for block in penalized))
    variables *= np.sqrt(working.total_weight)
    absorption = None
    if random := working.random:
        factors = random.append_to(working.effects)
        ridge = np.repeat(random.penalties / working.total_weight, random.level_counts)
        ridge = np.pad(ridge, (sum(factors.level_counts) - len(ridge), 0))
        absorption = Absorption(factors, residualizer.sqrt_weights, ridge)
    bases = [block.basis_matrix for block in penalized]
    return WhitenedDesign.from_blocks(residualizer, bases, variables, absorption, gram)


def _approximate_random_edf(working: WorkingModel, weights: Array) -> float:
    """Return the edf of a model of only the random effects; exact for one term."""
    random, odds = working.random, np.zeros(len(weights))
    assert random
    # Adding the terms' odds, and not their leverages, keeps the sum below one.
    index, ridges = working.sample.pattern_index, random.penalties / working.total_weight
    for block in random.blocks:
        grams = random.compute_block_grams(block, np.bincount(index, weights))
        inverses = np.linalg.inv(grams + np.diag(ridges[block]))
        codes, values = random.codes[:, block.start], random.get_values()[:, block]
        norms = sum(
            v * np.einsum("ij,ij->i", inverses[codes, j], values) for j, v in enumerate(values.T)
        )
        leverage = weights * np.asarray(norms)[index]
        odds += leverage / np.maximum(1 - leverage, np.finfo(float).eps)
    return float(np.sum(odds / (1 + odds)))
