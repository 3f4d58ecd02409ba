"""Remove regularization-induced confounding from the coefficients of linear regressors.

If a regressor follows a curve in a smooth term's covariates, the penalty shrinks the term and the
regressor absorbs the remainder (Rice, 1986). Partial residuals remove that bias (Speckman, 1988),
as does the regressor's own fitted curve as a further column (Hahn et al., 2018). Here that curve
becomes one more variable of the term, with a diffuse prior, so the term keeps its shape.

A regressor whose curve explains 80% of its variance has the odds 4. The term's prior then expects
a sum of squares of at least ``4 * _VARIANCE_RATIO`` noise variances along that curve.

Several regressors are reduced to their canonical variates with the smooth columns, so the result
does not depend on how a factor is coded. All steps after the first use only a Gram matrix.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from shapeform.arrays import TINY, Array
from shapeform.design.bound_model import BoundModel
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.linalg.residualizer import Residualizer
from shapeform.selection.reml import MIN_VARIANCE
from shapeform.selection.smoothing import get_smooth_blocks
from shapeform.solvers.presolve.reduced_basis import ReducedBlock, ReducedSpace
from shapeform.solvers.presolve.residual_space import ResidualSpace
from shapeform.terms.smooth.prior import subsample_rows

# Prior variance of a coefficient's confounding bias, relative to its sampling variance. At most
# about the reciprocal of this ratio remains of the bias.
_VARIANCE_RATIO = 30.0
# A regressor's curve with this R-squared converts one standard error of smoothing bias into a
# tenth of one in the coefficient, which does not affect coverage.
_NEGLIGIBLE_R2 = 0.01
# For the same reason the curve needs no more precision than this many rows give.
_MAX_EFFECTIVE_ROWS = 1_000
_PILOT_VARIANCE = 10.0  # per row; undersmooths, so that the pilot detects oscillating curves
_UPDATE_COUNT = 8  # of Fellner-Schall; stopping early undersmooths, which adds no bias
_MAX_VARIATES, _MAX_ADDED_VARIABLES = 20, 200  # the latter over all blocks
_MAX_SCREENED_REGRESSORS = 10  # each costs one search for interactions
_DETERMINISTIC_RTOL = 1e-4  # a regressor with a smaller residual variance has no noise
_MAX_BREAK_ROWS = 4  # rows adjacent to the two jumps of an interval's indicator
_RANK_RTOL = 1e-9  # eigenvalue of a normalized Gram matrix that counts as zero


@dataclass(frozen=True)
class RegressorCurves:
    """The regressors' fitted curves by block name, as ``directions`` ``(variable_count,
    variate_count)`` that are scaled by their prior standard deviation. ``edf``
    ``(variable_count,)`` is that of the regressors' fit.
    """

    directions: dict[str, Array]
    edf: dict[str, Array]

    def extend_priors(self, model: BoundModel) -> BoundModel:
        """Return ``model``, on the same bases, with the directions added to its smooth blocks."""
        for name, block in get_smooth_blocks(model).items():
            model = model.with_block(name, block.with_directions(self.directions[name]))
        return model


@dataclass(frozen=True)
class _Moments:
    """The ``gram`` matrix of the penalized variables, and their ``cross`` products with orthonormal
    regressors. Chance correlations of these have the ``noise`` covariance.
    """

    gram: Array
    cross: Array
    noise: Array


def fit_regressor_curves(model: BoundModel, weights: Array) -> RegressorCurves | None:
    """Smooth the linear regressors of ``model`` on its smooth terms, under the working ``weights``
    ``(row_count,)`` and its random effects' penalties. Return None if none is confounded.
    """
    blocks = get_smooth_blocks(model)
    if not (model.design.columns and any(block.groups.size for block in blocks.values())):
        return None
    moments = _compute_moments(model, weights)
    if not moments.cross.size:
        return None
    design = linalg.block_diag(*(block.groups for block in blocks.values()))
    design /= np.maximum(design @ moments.gram.diagonal(), _RANK_RTOL)[:, None]
    variances = np.full(len(design), _PILOT_VARIANCE * len(weights))
    pilot = PenalizedLeastSquares.from_gram(moments.gram, 1 / (variances @ design))
    max_count = int(np.clip(_MAX_ADDED_VARIABLES // len(blocks), 2, _MAX_VARIATES))
    cross, noise, evidence = _find_canonical_variates(moments, pilot, max_count)
    if not len(evidence):
        return None

    problem = pilot
    for _ in range(_UPDATE_COUNT):
        curves, unexplained = _solve_variates(problem, cross)
        precision = 1 / (unexplained * (noise + 1 / _MAX_EFFECTIVE_ROWS))
        squares = (problem.penalty[:, None] * curves) ** 2 @ (precision * evidence / evidence.sum())
        group_edf = np.maximum(design @ (problem.penalty * problem.edf), TINY)
        variances = np.maximum(variances * (design @ squares) / group_edf, MIN_VARIANCE)
        problem = PenalizedLeastSquares.from_gram(moments.gram, 1 / (variances @ design))
    curves, unexplained = _solve_variates(problem, cross)

    offsets = np.cumsum([0, *(len(block.penalized_variables) for block in blocks.values())])
    spans = list(map(slice, offsets, offsets[1:]))
    # Blocks have independent priors, so a curve that is spread over k of them needs k times the
    # variance in each.
    norms = np.array([np.sum(curves[s] * (moments.gram[s, s] @ curves[s]), axis=0) for s in spans])
    block_counts = norms.sum(axis=0) ** 2 / np.maximum(np.sum(norms**2, axis=0), TINY)
    curves *= np.sqrt(_VARIANCE_RATIO * evidence * block_counts / unexplained)
    directions, edf = {}, {}
    for (name, block), span in zip(blocks.items(), spans):
        directions[name] = np.zeros((len(block.penalties), len(evidence)))
        directions[name][block.penalized_variables] = curves[span]
        edf[name] = np.zeros(len(block.penalties))
        edf[name][block.penalized_variables] = problem.edf[span]
    return RegressorCurves(directions, edf)


def _solve_variates(problem: PenalizedLeastSquares, cross: Array) -> tuple[Array, Array]:
    """Return each variate's penalized coefficients, and its unexplained fraction of variance."""
    curves = problem.solve(cross)
    return curves, np.maximum(1 - np.sum(curves * cross, axis=0), _DETERMINISTIC_RTOL)


def _find_canonical_variates(
    moments: _Moments, pilot: PenalizedLeastSquares, max_count: int
) -> tuple[Array, Array, Array]:
    """Return the cross products, noise and evidence of at most ``max_count`` confounded variates.

    The evidence rises continuously from zero to one as a variate's R-squared under ``pilot`` exceeds
    the largest that chance gives, which is the upper edge of Wachter's (1980) distribution.
    """
    _, correlations, variates = linalg.svd(
        pilot.covariance_factor.T @ moments.cross, full_matrices=False
    )
    r_squared, variates = correlations[:max_count] ** 2, variates[:max_count]
    noise = np.sum(variates @ moments.noise * variates, axis=1)
    expected = np.minimum(pilot.edf.sum() * noise, 1)
    angles = np.arcsin(np.sqrt([expected, np.minimum(len(moments.noise) * noise, 1)]))
    edge = np.sin(np.minimum(angles.sum(axis=0), np.pi / 2)) ** 2 + _NEGLIGIBLE_R2
    kept = r_squared > edge
    evidence = (r_squared - edge)[kept] / (r_squared - expected)[kept]
    return moments.cross @ variates[kept].T, noise[kept], evidence


def _compute_moments(model: BoundModel, weights: Array) -> _Moments:
    """Return the moments under ``weights`` ``(row_count,)``, adjusted for the slopes, the effects
    and the regressors that are deterministic functions of the covariates.

    Only the penalty identifies the coefficient of such a regressor, as in a regression
    discontinuity design, so the penalty must not be relaxed along it.
    """
    regressors = model.unpenalized[:, model.linear_slice]
    if model.signs.any():
        regressors = np.hstack([regressors, model.sign_constrained.matrix])
    residualizer = _build_residualizer(model, weights)
    vectors = residualizer.embed_values(regressors.T)
    raw_norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    vectors = residualizer.residualize(vectors)
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    is_estimable = norms > _RANK_RTOL * raw_norms
    vectors /= np.where(is_estimable, norms, np.inf)[:, None]  # in place, to save memory
    gram, cross = _compute_smooth_products(model, residualizer, vectors)
    correlation = vectors @ vectors.T

    df = len(weights) - residualizer.rank - sum(model.effects.level_counts if model.effects else ())
    is_deterministic = _find_breaks(model, model.unwhiten(regressors))
    if df > len(gram):
        ridge = _RANK_RTOL * np.maximum(gram.diagonal(), _RANK_RTOL)
        explained = np.sum(cross * PenalizedLeastSquares.from_gram(gram, ridge).solve(cross), 0)
        is_deterministic |= 1 - explained < _DETERMINISTIC_RTOL * (1 - len(gram) / df)
    identity = np.eye(len(correlation))
    controls = _orthonormalize(identity[:, is_deterministic], correlation)
    adjusted = identity - controls @ (controls.T @ correlation)
    basis = _orthonormalize(adjusted[:, ~is_deterministic], correlation)

    # Kish's effective row count. The part of a regressor that random effects absorb varies only
    # between their levels.
    row_noise = weights @ weights / weights.sum() ** 2 * len(weights) / max(df, 1)
    between = basis.T @ vectors[:, len(model.weights) :]
    noise = row_noise * np.eye(basis.shape[1]) + between @ between.T / max(between.shape[1], 1)
    overlap = cross @ controls
    return _Moments(gram - overlap @ overlap.T, cross @ basis, noise)


def _orthonormalize(combinations: Array, gram: Array) -> Array:
    """Return a basis of the span of ``combinations`` that is orthonormal under ``gram``."""
    values, vectors = np.linalg.eigh(combinations.T @ gram @ combinations)
    kept = values > _RANK_RTOL
    return np.asarray(combinations @ vectors[:, kept] / np.sqrt(values[kept]))


def _build_residualizer(model: BoundModel, weights: Array) -> Residualizer:
    """Return the residualizer of the intercept, the smooth terms' slopes and all effects."""
    columns = [model.unpenalized[:, : model.linear_slice.start]]
    for name, block in get_smooth_blocks(model).items():
        columns.append(model.scatter_to_patterns(name, block.constrained_slope_columns))
    effects, ridge = model.effects, np.zeros(0)
    if random := model.random:
        effects = random.append_to(effects)
        ridge = np.repeat(random.penalties / weights.sum(), random.level_counts)
        ridge = np.pad(ridge, (sum(effects.level_counts) - len(ridge), 0))
    pattern_weights = np.bincount(model.sample.pattern_index, weights) / weights.sum()
    arguments = np.hstack(columns), pattern_weights, model.graph.intercept, effects
    return Residualizer(*arguments, ridge if random else 0.0)


def _compute_smooth_products(
    model: BoundModel, residualizer: Residualizer, vectors: Array
) -> tuple[Array, Array]:
    """Return the Gram matrix of the residualized penalized variables, and their products
    ``(variable_count, vector_count)`` with the residualized ``vectors``.
    """
    parts, transforms = [], []
    for name, block in get_smooth_blocks(model).items():
        basis_matrix = model.scatter_to_patterns(name, block.basis_matrix)
        parts.append(ReducedBlock(block, basis_matrix, np.zeros((block.basis.size, 0)), True, name))
        transforms.append(block.prior.transform[:, block.penalized_variables])
    transform = linalg.block_diag(*transforms)
    rows = ResidualSpace(residualizer, np.zeros(vectors.shape[1]))
    space = ReducedSpace(rows, parts)
    columns, dual, norms, _ = space.embed_columns(np.pad(transform, ((0, 1), (0, 0))))
    products = space.basis_matrix.compute_cross_product(
        vectors[:, : rows.size].T, residualizer.sqrt_weights
    )
    is_nonzero = norms[:, None] > 0
    return (is_nonzero * columns) @ (is_nonzero * dual).T, is_nonzero * (products @ transform).T


def _find_breaks(model: BoundModel, regressors: Array) -> Array:
    """Return the mask of the ``regressors`` ``(pattern_count, regressor_count)`` that are steps,
    kinks or interval indicators in one covariate.

    Their deviations from the line through both neighbors (Gasser, Sroka and Jennen-Steinmetz,
    1986) vanish in all but a few rows.
    """
    covariates = np.hstack([model.inputs.covariates[index] for index in model.shaped])
    rows = subsample_rows(covariates)
    sample = regressors[rows]
    tolerance = _DETERMINISTIC_RTOL * sample.var(axis=0)
    is_break = np.zeros(sample.shape[1], dtype=bool)
    for x in covariates[rows].T:
        values, first, inverse = np.unique(x, return_index=True, return_inverse=True)
        z = sample[first]
        fractions = np.diff(values)[:-1] / (values[2:] - values[:-2])
        deviations = z[1:-1] - z[:-2] - fractions[:, None] * (z[2:] - z[:-2])
        trimmed_ss = np.sort(deviations**2, axis=0)[:-_MAX_BREAK_ROWS].sum(axis=0)
        within_ss = np.sum((sample - z[inverse]) ** 2, axis=0)
        is_break |= trimmed_ss + within_ss < tolerance * len(x)
    return is_break


def get_screened_regressors(model: BoundModel) -> Array:
    """Return the regressors ``(row_count, regressor_count)`` for which interactions are selected.

    These are the first terms of one column each, since a factor's columns depend on its coding.
    """
    terms = np.array([column.term_index for column in model.design.columns], dtype=int)
    columns = np.flatnonzero(np.bincount(terms)[terms] == 1)[:_MAX_SCREENED_REGRESSORS]
    return model.sample.inputs.linear[:, columns]
