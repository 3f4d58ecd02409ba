"""Estimate variance components by REML, with the Fellner-Schall update (Wood and Fasiolo, 2017).

Each variable has a normal prior whose variance is a multiple of the noise variance. To maximize the
restricted likelihood, the update sets each group's variance to its sum of squared coefficients
divided by its effective degrees of freedom (edf). For one variable of variance 1 with a unit-norm
column and a least squares estimate of 4 noise standard deviations, the penalized estimate is 2 with
edf 0.5, so the variance becomes ``2**2 / 0.5 = 8`` and converges to 15 (without ``_PRIOR_SCALE``).
An iteration uses only the Gram matrix.

The variances of smooth terms only select penalties, so they are k-step estimates: the iteration
ends at convergence or after a fixed number of steps. The variances of random factors are reported,
so they must converge; see `RemlResult.check_convergence`.
"""

from dataclasses import dataclass, replace

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.errors import SolveError
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.losses.dispersion import SELECTION_PEARSON_PER_DF, moderate_variance
from shapeform.selection.mixed_model import MixedModel, MixedModelFit
from shapeform.selection.random_covariance import CovarianceSearch
from shapeform.solvers.qp.quadratic_program import QuadraticProgram

# A group's initial expected sum of squares, relative to the noise variance: a weak effect, which
# the update can shrink or enlarge in a few steps.
INITIAL_VARIANCE = 10.0
# The k of the k-step estimate. Later steps move only variances on which the fit hardly depends.
_UPDATE_BUDGET = 40
_EDF_ATOL = 0.01  # converged when no group's edf changes by more; far below its sampling error
# With more groups each matters less, so the tolerance grows as this power of the ratio (empirical).
_MAX_EXACT_GROUPS, _ATOL_EXPONENT = 10, 1.5
# Added to each group's scaled sum of squares. REML alone often sets the variance of a weak group to
# zero, which increases the error and makes the bands too narrow.
_PRIOR_SCALE = 0.5
# Empirical: the hyperprior of a pool, and the fits of one call; the caller makes further calls.
_POOL_DF, _POOL_QUANTILE, _POOLED_UPDATE_COUNT = 2.0, 0.55, 2
MIN_VARIANCE = 1e-3  # a group then has at most 0.001 edf, and can still recover
_MAX_VARIANCE = 1e11  # larger variances would fit rounding error in the Gram matrix
# A random factor's variance is reported, so it has no _PRIOR_SCALE and a tight tolerance.
_MAX_ITER = 200
_FACTOR_RTOL = 1e-5  # relative to one plus the factor's edf
_REDUCED_FACTOR_RTOL = 1e-2  # accepted at _MAX_ITER; still below the sampling error of the edf
_STEP_ATOL = 1e-3  # for the covariance of random slopes, in its standard errors
MAX_FACTOR_VARIANCE = 1e9  # above it, absorption treats the penalty as rounding error
_MIN_FACTOR_EDF = 1e-6  # a factor with less is spanned by the unpenalized columns
_MIN_STEP_RATIO = 0.1  # keeps a factor's variance positive under an extrapolated step
# The deviations of a pooled term can interpolate a few shared covariate values. The noise variance
# then needs a prior that keeps it from zero (Chung et al., 2013), which costs about this many df.
_NOISE_PRIOR_DF = 4.0
_MIN_NOISE = 1e-22  # floor on the noise variance, relative to the total sum of squares


@dataclass(frozen=True)
class NoiseModel:
    """Inputs of the noise variance estimate, in the Gram matrix's units.

    ``within_ss`` is the sum of squares within covariate patterns, and ``df`` the row count minus
    the unpenalized rank. The variance is ``fixed_variance`` for a binary response, and otherwise at
    least ``min_variance``. ``min_group_variance`` and ``max_group_variance`` bound the variances.
    Where rows are dependent, a group's noise variance is multiplied by its entry of
    ``design_effects``, and is at least the noise variance plus its entry of ``nuggets``. The
    estimate for counts is moderated toward ``nominal_variance``.
    """

    within_ss: float
    df: float
    fixed_variance: float | None
    max_group_variance: float
    min_variance: float = 0.0
    nominal_variance: float | None = None
    min_group_variance: Array | float = MIN_VARIANCE
    design_effects: Array | float = 1.0
    nuggets: Array | float = 0.0

    def compute_inflation(self, variance: float) -> Array:
        """Return each group's noise variance relative to the rows' ``variance``."""
        return np.asarray(np.maximum(self.design_effects, 1 + self.nuggets / variance))


@dataclass(frozen=True)
class RemlResult:
    """The group ``variances``, the estimates ``x`` and ``edf`` of the variables, the
    ``noise_variance``, and the ``mixed_fit`` if there are random effects.

    ``factor_residual`` is the largest relative change in a random factor's edf at the iteration
    limit, or a covariance's last step in standard errors. It is zero after convergence.
    """

    variances: Array
    x: Array
    edf: Array
    noise_variance: float
    mixed_fit: MixedModelFit | None
    factor_residual: float = 0.0

    def check_convergence(self) -> None:
        """Raise `SolveError` unless the variances of the random factors have converged."""
        if self.factor_residual > _REDUCED_FACTOR_RTOL:
            raise SolveError(
                f"REML did not converge in {_MAX_ITER} iterations; the last one changed a random "
                f"effect's degrees of freedom by a fraction of {self.factor_residual:.3g} (the "
                f"tolerance is {_REDUCED_FACTOR_RTOL:g})"
            )


def estimate_variances(
    qp: QuadraticProgram,
    design: Array,
    variances: Array,
    noise: NoiseModel,
    mixed_model: MixedModel | None = None,
    fixed: bool = False,
    pools: Array | None = None,
) -> RemlResult:
    """Run the Fellner-Schall iteration on ``qp`` from the initial ``variances``.

    ``variances @ design``, with ``design`` ``(group_count, variable_count)``, gives the variables'
    prior variances. With a ``mixed_model``, ``variances`` has one more entry per random factor. If
    ``fixed``, only those entries are estimated. Groups with the same id in ``pools``
    ``(group_count,)`` share a hyperprior, and then only a few updates are made.
    """
    count, previous_edf = len(design), np.full(len(variances), np.inf)
    # Variances from a fit under other weights can exceed the bound in this Gram matrix's units.
    variances = np.append(np.minimum(variances[:count], _MAX_VARIANCE), variances[count:])
    exact = (np.arange(len(variances)) >= count) & (count <= _MAX_EXACT_GROUPS)
    atol = _EDF_ATOL * max(1, count / _MAX_EXACT_GROUPS) ** _ATOL_EXPONENT
    damping, last_steps = np.ones(len(variances) - count), np.zeros(len(variances) - count)
    update_count = _UPDATE_BUDGET if pools is None else _POOLED_UPDATE_COUNT
    search = CovarianceSearch(mixed_model) if mixed_model and mixed_model.random.widths else None
    prior_groups = mixed_model.random.prior_groups if mixed_model else None
    is_pooled = prior_groups is not None and prior_groups.any()
    for iteration in range(_MAX_ITER if mixed_model else update_count):
        if search and iteration:
            search.model.rotate_axes(search.rotation)
        prior_std = np.sqrt(variances[:count] @ design)
        mixed = mixed_model.fit(prior_std, variances[count:]) if mixed_model else None
        x, edf, rss = (mixed.x, mixed.edf, mixed.rss) if mixed else _fit_penalized(qp, prior_std)
        fractions = variances[:count, None] * design / np.maximum(prior_std**2, TINY)
        group_edf = np.append(fractions @ edf, mixed.factor_edf if mixed else [])
        df = noise.df - group_edf.sum()
        divisor = max(df, 1)
        if is_pooled:  # about df - _NOISE_PRIOR_DF, but positive
            divisor = max(df, _MIN_FACTOR_EDF) ** 2 / (max(df, 0) + _NOISE_PRIOR_DF)
        estimated = (max(rss, 0) + noise.within_ss) / divisor
        estimated = moderate_variance(
            estimated, df, noise.nominal_variance, SELECTION_PEARSON_PER_DF
        )[0]
        scale = noise.fixed_variance or max(estimated, noise.min_variance, _MIN_NOISE)
        result = RemlResult(variances, x, edf, scale, mixed)
        tolerance = np.where(exact, _FACTOR_RTOL * (1 + group_edf), atol)
        edf_change = np.abs(group_edf - previous_edf)
        step_norms = search.step_norms if search else np.zeros(len(variances) - count)
        edf_change[count:][step_norms > 0] = 0  # these variances' axes have changed
        is_converged = edf_change < tolerance
        has_converged_factors = is_converged[count:].all() and (step_norms < _STEP_ATOL).all()
        if has_converged_factors and is_converged.all():
            return result
        group_noise = scale * noise.compute_inflation(scale)
        squares = variances[:count] * (fractions @ (x / prior_std) ** 2) / group_noise
        updated = _update_groups(squares, group_edf[:count], pools)
        if fixed:
            updated = variances[:count]
        elif mixed_model and mixed and has_converged_factors:
            gram = mixed.reduced_gram
            updated = _iterate_groups(mixed_model, gram, design, updated, noise, scale, atol)
        if mixed:
            steps = _update_factors(variances[count:], mixed, scale) - variances[count:]
            damping, last_steps = _update_damping(damping, last_steps, steps), steps
            updated = np.append(updated, variances[count:] + damping * steps)
        if mixed and search:
            lower = np.maximum(_MIN_STEP_RATIO * variances[count:], MIN_VARIANCE)
            upper = min(MAX_FACTOR_VARIANCE, noise.max_group_variance / scale)
            rotated = search.update_variances(mixed, variances[count:], scale, lower, upper)
            updated[count:] = np.where(np.isnan(rotated), updated[count:], rotated)
        variances = np.clip(updated, noise.min_group_variance, noise.max_group_variance / scale)
        previous_edf = group_edf
    if pools is not None:  # the last update is free, and the caller refits anyway
        return replace(result, variances=variances)
    relative_change = edf_change / (1 + group_edf)
    return replace(
        result, factor_residual=np.maximum(relative_change[count:], step_norms).max(initial=0)
    )


def estimate_augmented(
    qp: QuadraticProgram,
    design: Array,
    variances: Array,
    noise: NoiseModel,
    matrix: Array,
    rhs: Array,
) -> RemlResult:
    """Estimate variances with the pseudo-observations ``matrix @ x = rhs``, then refit without.

    ``matrix`` is ``(k, variable_count)``; the other parameters are as in ``estimate_variances``.
    """
    gram, xty = qp.gram + matrix.T @ matrix, qp.linear_term + rhs @ matrix
    joint = replace(qp, gram=gram, linear_term=xty, constant=qp.constant + rhs @ rhs)
    result = estimate_variances(joint, design, variances, replace(noise, df=noise.df + len(matrix)))
    x, edf, _ = _fit_penalized(qp, np.sqrt(result.variances @ design))
    return replace(result, x=x, edf=edf)


def _iterate_groups(
    model: MixedModel,
    gram: Array,
    design: Array,
    variances: Array,
    noise: NoiseModel,
    scale: float,
    atol: float,
) -> Array:
    """Update the groups' ``variances`` on the reduced ``gram`` of ``model``, at fixed random factors
    and noise variance ``scale``, until no group's edf changes by ``atol``.

    More rows need more of these updates, so they must not repeat the elimination of the levels.
    """
    start, group_noise = model.unpenalized_count, scale * noise.compute_inflation(scale)
    lower, edf = np.atleast_1d(noise.min_group_variance)[: len(design)], np.inf
    for _ in range(_UPDATE_BUDGET):
        variances = variances.clip(lower, noise.max_group_variance / scale)
        prior_std = np.sqrt(variances @ design)
        problem = model.factor_reduced_gram(gram, prior_std)
        fractions = variances[:, None] * design / np.maximum(prior_std**2, TINY)
        previous_edf, edf = edf, fractions @ problem.edf[start:]
        if (np.abs(edf - previous_edf) < atol).all():
            break
        x = problem.solve(gram[0, 1:])[start:]
        squares = variances * (fractions @ (x / prior_std) ** 2) / group_noise
        variances = _update_groups(squares, np.asarray(edf), None)
    return variances


def _update_groups(squares: Array, edf: Array, pools: Array | None) -> Array:
    """Return the groups' next variances from their scaled sums of ``squares`` and their ``edf``.

    In a pool, each variance has a scaled inverse chi-squared prior around a quantile of the pool's
    plain updates, as in the moderated variances of Smyth (2004).
    """
    if pools is None:
        return np.minimum((squares + _PRIOR_SCALE) / np.maximum(edf, MIN_VARIANCE), _MAX_VARIANCE)
    typical, is_informative = np.zeros(len(pools)), edf > _MIN_FACTOR_EDF
    for pool in np.unique(pools[is_informative]):
        members = (pools == pool) & is_informative
        typical[pools == pool] = np.quantile(squares[members] / edf[members], _POOL_QUANTILE)
    return np.minimum((squares + _POOL_DF * typical) / (edf + _POOL_DF), _MAX_VARIANCE)


def _update_factors(variances: Array, mixed: MixedModelFit, scale: float) -> Array:
    """Return the random factors' next variances.

    At a shrinkage factor of 0.1 the Fellner-Schall step covers a tenth of the distance. So it is
    divided by that factor, as in Fisher scoring, and by the number of random factors.
    """
    squares = np.array([u @ u for u in mixed.effects]) / scale
    steps = squares / np.maximum(mixed.factor_edf, _MIN_FACTOR_EDF) - variances
    reliability = np.array([w @ w / w.sum() for w in mixed.shrinkage_factors])
    step_sizes = np.maximum(1 / (reliability * len(reliability)), 1)
    updated = np.clip(
        variances + step_sizes * steps, _MIN_STEP_RATIO * variances, MAX_FACTOR_VARIANCE
    )
    return np.where(mixed.factor_edf > _MIN_FACTOR_EDF, updated, 0)


def _update_damping(damping: Array, last_steps: Array, steps: Array) -> Array:
    """Return the fraction of ``steps`` to take, by Aitken's relaxation of the last ``damping``.

    Fisher scoring oscillates where the observed information is over twice the expected one, as in
    the working model of rare events. The fraction is at most one, and at most doubles.
    """
    ratios = np.divide(steps, last_steps, out=np.zeros(len(steps)), where=last_steps != 0)
    return np.minimum(damping / np.maximum(1 - ratios, 0.5), 1)


def _fit_penalized(qp: QuadraticProgram, prior_std: Array) -> tuple[Array, Array, float]:
    """Return the estimates, their edf and the residual sum of squares."""
    problem = PenalizedLeastSquares.from_gram(qp.gram, prior_std**-2)
    x = problem.solve(qp.linear_term)
    # The normal equations give x @ gram @ x without another product.
    return x, problem.edf, qp.constant - x @ qp.linear_term - problem.penalty @ x**2
