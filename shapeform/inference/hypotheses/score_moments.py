"""The model-based variance and skewness of test scores, for rare events and few counts."""

from dataclasses import dataclass, replace

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.inference.covariance.moderation import Moderation
from shapeform.inference.covariance.sandwich import Scores, compute_model_meat
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import WorkingModel
from shapeform.linalg.design_matrix import iter_chunks
from shapeform.linalg.factorizations import compute_symmetric_sqrt

_MIN_INVERSE_DF = 1e-6  # stands for a known variance
_TESTED_PARAMETERS = 10  # a score can rest on a tenth of the rows


@dataclass(frozen=True)
class ScoreMoments:
    """``factor.T @ factor`` is the model-based part of the scores' covariance. ``skewness`` and the
    reciprocal degrees of freedom ``inverse_df`` are scaled by the weight of that part.
    """

    factor: Array
    skewness: Array
    inverse_df: float

    def select_sides(self, sides: Array) -> "ScoreMoments":
        """Return the moments of ``scores @ sides``, whose columns are signed unit vectors."""
        return replace(self, factor=self.factor @ sides, skewness=self.skewness @ sides)


def get_test_moderation(model: UnconstrainedModel) -> Moderation | None:
    """Return the moderation of the tests of ``model``, or None if its weight is zero.

    It is that of the smooth model, since lack of fit would inflate a null model's dispersion.
    """
    if model.working.loss.link.is_identity:
        return None
    return Moderation.from_regression(model.regression, _TESTED_PARAMETERS)


def linearize_at_null(model: UnconstrainedModel, eta: Array, weight: float) -> UnconstrainedModel:
    """Return ``model`` linearized the fraction ``weight`` of the way from its own fit to the null
    model's ``eta`` ``(row_count,)``, which excludes the offset.

    The unconstrained fit has almost no variance where it has found no events.
    """
    working, bound_model = model.working, model.bound_model
    point = working.fitted + weight * (eta - working.fitted) + working.sample.inputs.offset
    working = WorkingModel.from_model(bound_model, point, iid=False)
    return model.rebind(bound_model, working)


def moderate_scores(
    moderation: Moderation | None,
    null: PenalizedRegression,
    scores: Scores,
    units: Array,
    contrasts: Array | None = None,
) -> tuple[Array, ScoreMoments | None]:
    """Return the empirical part of the sandwich factor ``units`` of ``scores``, and the moments
    under ``null`` of ``scores @ contrasts``, or by default of ``scores``.
    """
    if moderation is None:
        return units, None
    contrasts = np.eye(units.shape[1]) if contrasts is None else contrasts
    weight, std = moderation.weight, moderation.compute_score_std(null)
    meat = compute_model_meat(scores, std, units)
    if correction := null.working.correction:  # the expected meat of the efficient scores
        excess = correction.compute_gram(scores.row_columns, scores.get_transform())
        meat -= null.noise_variance * excess
    factor = compute_symmetric_sqrt(meat) @ contrasts
    transform = contrasts if scores.transform is None else scores.transform @ contrasts
    index = scores.sample.pattern_index
    variances = np.bincount(index, std**2)
    cumulants = np.bincount(index, moderation.compute_third_cumulants(null))
    second, third = np.zeros((2, contrasts.shape[1]))
    for chunk in iter_chunks(len(variances), max(transform.shape)):
        columns = scores.columns[chunk] @ transform
        squares = columns**2
        second += variances[chunk] @ squares
        third += cumulants[chunk] @ (squares * columns)
    # As for overdispersion, the skewness grows with the square root of the design effect.
    skewness = third * np.linalg.norm(factor, axis=0) / np.maximum(second**2, TINY)
    moments = ScoreMoments(np.sqrt(weight) * factor, weight * skewness, weight / moderation.df)
    return np.sqrt(1 - weight) * units, moments


def add_between_scores(
    null: PenalizedRegression, candidates: Array, sums: Array, moments: ScoreMoments | None
) -> tuple[Array, ScoreMoments]:
    """Return ``sums`` and ``moments`` with the part of the residualized ``candidates``
    ``(pattern_count, count)`` that the non-nested random effects of ``null`` absorbed.

    That part has most of the information on a covariate that is constant within levels. Its variance
    is the effects', on degrees of freedom by Satterthwaite's formula.
    """
    random, weights = null.working.random, null.design.residualizer.sqrt_weights**2
    assert random
    prior_std = np.sqrt(null.working.total_weight / random.penalties) * ~np.array(null.is_nested)
    dummies = random.indicators * np.repeat(prior_std, random.level_counts)
    effects = dummies.T @ np.bincount(null.pattern_index, np.sqrt(null.weights) * null.residual)
    loadings = (dummies.T * weights) @ candidates
    fractions = np.add.reduceat(loadings**2, random.offsets[:-1])
    fractions /= 1 + fractions.sum(axis=0)  # the candidates have unit norm
    inverse_dfs = np.reciprocal(np.maximum(np.array(random.level_counts) - 2.0, 1)) @ fractions**2
    factor = compute_symmetric_sqrt(null.noise_variance * loadings.T @ loadings)
    moments = moments or ScoreMoments(factor[:0], np.zeros(len(sums)), _MIN_INVERSE_DF)
    return sums + effects @ loadings, ScoreMoments(
        np.vstack([moments.factor, factor]),
        moments.skewness * (1 - fractions.sum(axis=0)) ** 1.5,
        moments.inverse_df + float(inverse_dfs.max()),
    )


def normalize_statistics(statistics: Array, skewness: Array, inverse_df: float) -> Array:
    """Map studentized ``statistics`` with the null ``skewness`` to standard normal quantiles.

    The long tail uses Wilson and Hilferty's (1931) cube root. That would bound the short tail, which
    therefore uses its Cornish-Fisher expansion. Wallace's (1959) approximation then allows for a
    variance that is estimated on ``1 / inverse_df`` degrees of freedom.
    """
    product = skewness * statistics
    root = np.cbrt(1 + np.maximum(product, 0) / 2)
    scales = np.where(product > 0, 3 / (1 + root + root**2), 1 - product / 6)
    z = statistics * scales + np.tanh(skewness / 6)
    correction = (8 + inverse_df) / (8 + 3 * inverse_df)
    return np.asarray(correction * np.sign(z) * np.sqrt(np.log1p(z**2 * inverse_df) / inverse_df))
