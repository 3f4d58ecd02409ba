"""Score tests of a shaped term.

Each compares the largest studentized score with its distribution under random sign flips of
independent units (a wild bootstrap of the null residuals), so it needs no refit and allows
heteroskedasticity. Two-way clusters have no such units and use the normal distribution with the
scores' covariance. Other terms stay smooth and unconstrained under both hypotheses.

Squared residuals misjudge the variance of rare events and few counts, and sign flips ignore their
skewness. There both come from the loss's distribution instead (`score_moments`).
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtri_exp

from shapeform.arrays import Array
from shapeform.data.sample import Sample
from shapeform.errors import DataError
from shapeform.formula import TermSpec
from shapeform.formula.cycles import get_periods
from shapeform.inference.covariance.sandwich import Scores, compute_sandwich, inflate_residuals
from shapeform.inference.hypotheses.candidate_columns import (
    build_hinges,
    build_indicators,
    build_multilinear_columns,
    cross_columns,
    expand_by_level,
    list_linear_columns,
    list_subsets,
    remove_interactions,
    scale_covariates,
    select_pairs,
    subsample_rows,
)
from shapeform.inference.hypotheses.omitted_terms import Candidates
from shapeform.inference.hypotheses.score_moments import (
    ScoreMoments,
    add_between_scores,
    get_test_moderation,
    linearize_at_null,
    moderate_scores,
    normalize_statistics,
)
from shapeform.inference.hypotheses.shape_contrasts import iter_stencils
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import WorkingModel
from shapeform.linalg.factorizations import compute_symmetric_sqrt
from shapeform.selection.smoothing import SmoothModel
from shapeform.solvers.quantile.density import is_fit_on_point_mass
from shapeform.terms.basis_spec import BasisSpec

NULLS = {
    "zero": "is zero",
    "curvature": "is multilinear",
    "interaction": "is additive",
    "shape": "has its declared shape",
    "groups": "is the same in every group, up to a constant",
}
KINDS = tuple(NULLS)
_DRAW_COUNT = 1999
_DRAW_BATCH_COUNT = 16  # so that a batch of signs fits the processor's cache
_MAX_FLIPPED_UNITS = 500  # with more units than this, the flipped sums are approximately normal
_KNOTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # quantiles of the hinges that test curvature
_BATCH_ENTRIES = 4_000_000  # candidate matrix entries per batch
_MAX_INTERACTIONS = 4  # other covariates along which the curvature may change
_NORM_RTOL = 1e-7  # relative residual norm of a column in the null model's span
_NOISE_RTOL = 1e-13  # relative to the largest response
_TIE_ATOL = 1e-12  # a draw that is this close to the statistic equals it
_MIN_LEVERAGE_COMPLEMENT = 0.1  # lower bound on 1 - leverage


@dataclass(frozen=True, repr=False)
class TestResult:
    """A ``statistic`` and its ``pvalue`` under the ``null`` hypothesis.

    ``critical_value`` is a bootstrap test's at 5%. It is not saved. ``covariate`` names where
    a shape is violated most.
    """

    null: str
    name: str
    statistic: float
    pvalue: float
    critical_value: float = field(default=np.nan, compare=False)
    covariate: str = ""

    def __repr__(self) -> str:
        return f"H0: {self.null}; {self.name} = {self.statistic:.4g}, p = {self.pvalue:.4g}"


@dataclass(frozen=True)
class ScoreSums:
    """Score ``sums`` of unit-norm columns; large values are evidence against the null.

    If ``can_flip``, ``units`` has each unit's contribution to each sum. Otherwise it is any matrix
    with the same Gram matrix. ``covariates`` names each score's covariate.
    ``moments`` are the model-based part of the scores' distribution, if any. The scores were selected,
    using the response, over ``untested_count`` others.
    """

    sums: Array
    units: Array
    can_flip: bool
    moments: ScoreMoments | None
    covariates: Array | str = ""
    untested_count: int = 0


def run_score_test(
    kind: str,
    term: TermSpec,
    term_index: int,
    model: UnconstrainedModel,
    fitted: Array,
    seed: int,
    edf: float,
) -> TestResult:
    """Test ``term``, which has ``edf`` degrees of freedom. ``fitted`` ``(row_count,)`` is the
    constrained ``eta`` without the offset.
    """
    sample = model.working.sample
    if is_fit_on_point_mass(model.bound_model.loss, sample.response, fitted + sample.inputs.offset):
        raise DataError("the quantile rests on tied responses")
    if kind == "shape":
        scores = _score_shape(term, term_index, model, fitted)
    elif kind == "zero":
        candidates = Candidates.from_term(model.bound_model, term_index, edf)
        scores = score_candidates(model, model.fit_regression(excluded_term=term_index), candidates)
    else:
        scorers = {
            "curvature": _score_curvature,
            "interaction": _score_interaction,
            "groups": _score_groups,
        }
        scores = scorers[kind](term, term_index, model)
    return run_max_t_test(scores, model.working.response, f"{term.label} {NULLS[kind]}", seed)


def run_max_t_test(scores: ScoreSums, response: Array, null: str, seed: int) -> TestResult:
    """Test the hypothesis ``null`` by ``scores``. The working ``response`` sets their precision."""
    norms = np.linalg.norm(scores.units, axis=0)
    if moments := scores.moments:
        norms = np.hypot(norms, np.linalg.norm(moments.factor, axis=0))
    nonzero = norms > _NOISE_RTOL * np.abs(response).max() / np.sqrt(len(response))
    if not nonzero.any():
        raise DataError("there is no noise, or too few distinct values, to test against")
    units = scores.units[:, nonzero] / norms[nonzero]
    statistics = scores.sums[nonzero] / norms[nonzero]
    rng = np.random.default_rng(seed)
    if scores.can_flip:
        draws = _draw_flipped_sums(units, rng)
    else:
        factor = units if len(units) < units.shape[1] else compute_symmetric_sqrt(units.T @ units)
        draws = rng.standard_normal((_DRAW_COUNT, len(factor))) @ factor
    if moments:
        factor = moments.factor[:, nonzero] / norms[nonzero]
        draws += rng.standard_normal((_DRAW_COUNT, len(factor))) @ factor
        statistics = normalize_statistics(statistics, moments.skewness[nonzero], moments.inverse_df)
    statistic, maxima = float(statistics.max()), draws.max(axis=1)
    if count := scores.untested_count:  # treating them as independent is conservative (Sidak, 1967)
        maxima = np.maximum(maxima, ndtri_exp(-rng.exponential(size=_DRAW_COUNT) / count))
    pvalue = (1 + (maxima >= statistic - _TIE_ATOL).sum()) / (1 + _DRAW_COUNT)
    critical_value = float(np.quantile(maxima, 0.95))
    largest = np.flatnonzero(nonzero)[np.argmax(statistics)]
    covariate = str(np.broadcast_to(scores.covariates, len(nonzero))[largest])
    return TestResult(null, "max t", statistic, float(pvalue), critical_value, covariate)


def _draw_flipped_sums(units: Array, rng: np.random.Generator) -> Array:
    """Return sums ``(_DRAW_COUNT, score_count)`` of the rows of ``units`` under random signs."""
    # The sign bit of a random byte is the value of `rng.integers(2)`, at a fraction of its cost.
    signs = -(np.frombuffer(rng.bytes(_DRAW_COUNT * len(units)), np.int8) >> 7 | 1)
    batches = np.array_split(signs.reshape(_DRAW_COUNT, -1), _DRAW_BATCH_COUNT)
    return np.vstack([batch.astype(float) @ units for batch in batches])


def score_candidates(
    model: UnconstrainedModel, null: PenalizedRegression, candidates: Candidates
) -> ScoreSums:
    """Score ``candidates`` against ``null``, overwriting their columns."""
    # This correction is the average of that by leverages, which would cost as much as all else.
    residual = null.residual * np.sqrt(len(null.residual) / max(null.df, 1))
    scores = _score_columns(model, null, candidates.columns, candidates.signs, residual)
    return replace(scores, untested_count=2 * candidates.untested_count)  # two-sided


def _score_curvature(term: TermSpec, term_index: int, model: UnconstrainedModel) -> ScoreSums:
    """Score hinges, with the declared signs, against a multilinear null model."""
    if get_periods(term.x).any():
        raise DataError("a periodic function is not multilinear unless it is constant")
    bound_model = model.bound_model
    u = scale_covariates(bound_model, term_index)
    levels = build_indicators(bound_model, term_index)
    subsets = list_subsets(bound_model.bases[term_index])
    multilinear = expand_by_level(build_multilinear_columns(bound_model, term_index, u), levels)
    null = model.fit_regression(levels[:, 1:], multilinear, excluded_term=term_index)
    del multilinear
    curvatures = term.curvature or (0,) * len(term.x)
    pairs = [
        [subset for subset in subsets if len(subset) == 2 and j in subset]
        for j in range(len(curvatures))
    ]
    partners = [
        [sum(pair) - j for pair in group[:_MAX_INTERACTIONS]] for j, group in enumerate(pairs)
    ]
    counts = [len(_KNOTS) + len(indices) for indices in partners]
    candidates = np.empty((sum(counts), len(u)))  # filled in place, since the rows may be millions
    for j, block in enumerate(np.split(candidates, np.cumsum(counts)[:-1])):
        build_hinges(u[:, j], _KNOTS, block[: len(_KNOTS)])
        for candidate, partner in zip(block[len(_KNOTS) :], partners[j]):
            np.multiply(block[len(_KNOTS) // 2], u[:, partner], out=candidate)
    del u
    signs = np.tile(np.repeat(curvatures, counts), levels.shape[1])
    return _score_columns(model, null, expand_by_level(candidates.T, levels), signs)


def _score_interaction(term: TermSpec, term_index: int, model: UnconstrainedModel) -> ScoreSums:
    """Score products of linear and hinge functions against smooth main effects."""
    bound_model = model.bound_model
    spec = bound_model.bases[term_index]
    u = scale_covariates(bound_model, term_index)
    factors = [
        np.column_stack([linear, build_hinges(column, (0.5,))])
        for linear, column in zip(list_linear_columns(bound_model, term_index, u), u.T)
    ]
    factors = [factor[:, np.ptp(factor, axis=0) > 0] for factor in factors]
    # An uncentered product is mostly main effects, which a penalized null model does not remove.
    factors = [f - bound_model.weights @ f / bound_model.weights.sum() for f in factors]
    pairs, untested_count = select_pairs(spec, [factor.shape[1] for factor in factors])
    if not pairs:
        raise DataError(
            f"{term.label} has no interactions to test; it needs two covariates and s=2"
        )
    null = _refit_term(model, term_index, remove_interactions(spec))
    candidates = np.hstack([cross_columns(factors[j], factors[k]) for j, k in pairs])
    levels = build_indicators(bound_model, term_index)
    scores = _score_columns(model, null, expand_by_level(candidates, levels), 0)
    return replace(scores, untested_count=2 * levels.shape[1] * untested_count)  # two-sided


def _score_groups(term: TermSpec, term_index: int, model: UnconstrainedModel) -> ScoreSums:
    """Score per-level linear, hinge and product columns against one common function."""
    if term.by is None:
        raise DataError(f"{term.label} has no groups to compare; it needs by=")
    bound_model = model.bound_model
    spec = bound_model.bases[term_index]
    u = scale_covariates(bound_model, term_index)
    levels = build_indicators(bound_model, term_index)
    null = _refit_term(model, term_index, spec.with_options(by=None), levels[:, 1:])
    linear = list_linear_columns(bound_model, term_index, u)
    candidates = [*linear, *(build_hinges(column, _KNOTS[1:-1]) for column in u.T)]
    candidates += [
        cross_columns(linear[pair[0]], linear[pair[1]])
        for pair in list_subsets(spec)
        if len(pair) == 2
    ]
    # A detrended hinge detects differences in curvature that slopes do not.
    for column in u.T:
        line = np.column_stack([np.ones(len(u)), column])
        hinges = build_hinges(column, _KNOTS[1:-1])
        candidates.append(hinges - line @ np.linalg.lstsq(line, hinges)[0])
    return _score_columns(model, null, expand_by_level(np.hstack(candidates), levels), 0)


def _refit_term(
    unconstrained: UnconstrainedModel, term_index: int, spec: BasisSpec, *extra: Array
) -> PenalizedRegression:
    """Refit with ``spec`` for term ``term_index`` and with ``extra`` unpenalized columns."""
    original = unconstrained.bound_model
    bound_model = original.rebuild_blocks(original.bases | {term_index: spec})
    unpenalized = np.hstack([bound_model.unpenalized, *map(original.whiten, extra)])
    bound_model = replace(bound_model, unpenalized=unpenalized)
    model = SmoothModel.fit(bound_model)
    working = WorkingModel.from_model(
        model.model, model.fitted + original.sample.inputs.offset, iid=False
    )
    return unconstrained.rebind(model.model, working).fit_regression(*extra)


def _score_columns(
    model: UnconstrainedModel,
    null: PenalizedRegression,
    candidates: Array,
    signs: Array | int,
    residual: Array | None = None,
) -> ScoreSums:
    """Score ``candidates`` ``(pattern_count, any)`` against ``null``, overwriting them. A zero
    in ``signs`` makes that score two-sided. The variances come from ``residual``, by default
    that of ``null`` corrected for leverage.
    """
    weights, sample = null.design.residualizer.sqrt_weights**2, null.working.sample
    candidates = model.bound_model.whiten(candidates)
    totals = np.einsum("i,ij,ij->j", weights, candidates, candidates)
    # An unpenalized design residualizes without copying the candidates.
    batches = 1 + candidates.size // _BATCH_ENTRIES if null.design.is_penalized else 1
    for batch in np.array_split(candidates, min(batches, candidates.shape[1]), axis=1):
        null.residualize_in_place(batch)
    sq_norms = np.einsum("i,ij,ij->j", weights, candidates, candidates)
    nonzero = sq_norms > _NORM_RTOL**2 * totals
    if not nonzero.any() and null.df < 1:
        raise DataError(
            f"{len(sample):,} rows are too few: the null model has as many coefficients as rows"
        )
    candidates /= np.sqrt(np.where(nonzero, sq_norms, 1))
    sums = np.bincount(null.pattern_index, np.sqrt(null.weights) * null.residual) @ candidates
    residual = inflate_residuals(null, 0.5) if residual is None else residual
    scores = Scores.from_regression(null, residual, candidates)
    units, moments = moderate_scores(
        get_test_moderation(model), null, scores, _compute_unit_scores(scores, null)
    )
    if len(null.random_effect_loadings):
        sums, moments = add_between_scores(null, candidates, sums, moments)
    if not (can_flip := _can_flip(sample)):
        units = compute_symmetric_sqrt(units.T @ units)
    upper, lower = nonzero & (np.asarray(signs) >= 0), nonzero & (np.asarray(signs) <= 0)
    identity = np.eye(len(sums))
    sides = np.hstack([identity[:, upper], -identity[:, lower]])
    return ScoreSums(sums @ sides, units @ sides, can_flip, moments and moments.select_sides(sides))


def _can_flip(sample: Sample) -> bool:
    """Return whether the bootstrap flips the signs of the independent units of ``sample``."""
    return sample.second_clusters is None and bool(sample.cluster_index.max() < _MAX_FLIPPED_UNITS)


def _compute_unit_scores(scores: Scores, regression: PenalizedRegression) -> Array:
    """Return each unit's sum of ``scores`` if signs are flipped, and else any sandwich factor."""
    scores = scores.remove_nuisance(regression)
    return scores.sum_by_unit() if _can_flip(scores.sample) else compute_sandwich(scores)


def _score_shape(
    term: TermSpec, term_index: int, model: UnconstrainedModel, fitted: Array
) -> ScoreSums:
    """Score the smooth model's divided differences that the shape makes nonpositive."""
    if term.mode_shape and not any(term.direction):
        raise DataError(f"the {term.mode_shape} shape of {term.label} has no test")
    if not any(term.curvature + term.direction):
        raise DataError(f"{term.label} declares no shape, so there is none to test")
    if moderation := get_test_moderation(model):
        model = linearize_at_null(model, fitted, moderation.weight)
    working, regression, model_matrix = model.working, model.regression, model.model_matrix
    stencils = list(
        iter_stencils(term, subsample_rows(working.sample.inputs.covariates[term_index]))
    )
    if not stencils:
        raise DataError(f"{term.label} has too few distinct values to test its shape")
    points = np.vstack([stencil[0] for stencil in stencils])
    weights = np.concatenate([stencil[1] for stencil in stencils])
    starts = np.cumsum([0, *(len(stencil[1]) for stencil in stencils[:-1])])
    contrasts = []
    for level in (basis.level for basis in model_matrix.bases if basis.term_index == term_index):
        values = model_matrix.build_term_matrix(term_index, points, np.full(len(points), level))
        contrasts.append(np.add.reduceat(values * weights[:, None], starts))
    matrix = np.vstack(contrasts)
    # A stencil has the same contrast at all values of a covariate with which it does not interact.
    distinct = np.sort(np.unique(matrix, return_index=True, axis=0)[1])
    loadings = matrix[distinct] @ model.build_coefficient_map(regression)
    norms = np.linalg.norm(loadings, axis=1)
    nonzero = norms > _NORM_RTOL * norms.max()
    loadings = loadings[nonzero] / norms[nonzero, None]
    # A spline overshoots a feasible kink, so subtract the violation of its approximation to the fit.
    spline_bias = np.maximum(
        loadings @ regression.compute_coordinates(fitted - regression.center), 0
    )
    residual = np.sqrt(regression.weights) * (working.response - fitted)
    residual /= np.sqrt(np.maximum(1 - regression.non_nested_leverage, _MIN_LEVERAGE_COMPLEMENT))
    scores = Scores.from_regression(regression, residual + regression.clustered_effects)
    influence = regression.bread @ loadings.T
    units, moments = moderate_scores(
        moderation, regression, scores, _compute_unit_scores(scores, regression), influence
    )
    units = np.vstack(
        [units, np.sqrt(regression.noise_variance) * regression.random_effect_loadings]
    )
    units = units @ influence
    if has_many_levels := len(regression.random_effect_loadings) > _MAX_FLIPPED_UNITS:
        units = compute_symmetric_sqrt(units.T @ units)
    covariates = np.tile([stencil[2] for stencil in stencils], len(contrasts))[distinct[nonzero]]
    sums = loadings @ regression.estimate - spline_bias
    can_flip = _can_flip(working.sample) and not has_many_levels
    return ScoreSums(sums, units, can_flip, moments, covariates)
