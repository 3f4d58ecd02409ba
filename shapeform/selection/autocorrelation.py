"""Estimate the correlation of AR(1) noise together with the penalties, by REML.

For each candidate correlation the rows are whitened and the penalties are re-estimated. Brent's
method minimizes the resulting profile of the restricted deviance (Patterson and Thompson, 1971).
Under a link this is done on the working model, as in penalized quasi-likelihood (Wolfinger and
O'Connell, 1993), and a nugget for the sampling noise is added if it lowers the AIC.

A basis that is too small leaves signal in the residuals, where it resembles serial correlation. So
the search starts on the knots that are selected under independence, which errs toward too many.
"""

from dataclasses import replace

import numpy as np
from scipy import optimize

from shapeform.arrays import TINY, Array
from shapeform.data.sample import Sample
from shapeform.design.bound_model import BoundModel
from shapeform.design.whitening import Autocorrelation
from shapeform.errors import SolveError
from shapeform.selection.basis_size import select_smooth_model
from shapeform.selection.influence import whiten_fit
from shapeform.selection.smoothing import SmoothModel

_MAX_FISHER_Z = 5.0  # the inverse tanh of a correlation of 0.9999
_MAX_NUGGET = 0.99
# Under a nugget, the rows span at least this many correlation lengths. Slower noise is confounded
# with the intercept, and REML then uses it to fit a misspecified link.
_MIN_RANGE_COUNT = 10
_NUGGET_COST = 2.0  # Akaike's penalty for one parameter
_MAX_LOG_RATE = 40.0  # brackets the decay rate for lags between 1e-15 and 1e12 steps
_LAG_QUANTILES = np.linspace(0, 1, 101)
# Tolerances on Fisher's z and on eta. With smooth terms the profile is only as precise as their
# k-step penalties, and the correlation is a k-step estimate too.
_LINEAR_ATOL, _LINK_ATOL, _SMOOTH_ATOL = 1e-6, 1e-4, 1e-2
_LINEAR_STEP_COUNT, _SMOOTH_STEP_COUNT = 25, 3
_MAX_INTERCEPT_SHIFT = np.log(2)  # on the link scale; the shift of a consistent fit tends to zero


def select_whitened_model(model: BoundModel) -> SmoothModel:
    """Return the smooth model of ``model`` on rows whitened by the estimated correlation."""
    tolerance = _LINEAR_ATOL if model.loss.is_quadratic else _LINK_ATOL
    tolerance = _SMOOTH_ATOL if model.shaped else tolerance
    smooth = select_smooth_model(model)
    eta = smooth.fitted
    for _ in range(_SMOOTH_STEP_COUNT if model.shaped else _LINEAR_STEP_COUNT):
        bases = smooth.model.bases
        correlation = _estimate_correlation(smooth.model, eta, tolerance)
        knots = {i: replace(s, knot_counts=bases[i].knot_counts) for i, s in model.bases.items()}
        start = model.with_bases(knots)
        smooth = select_smooth_model(start.with_whitening(model.build_whitening(eta, correlation)))
        previous, eta = eta, smooth.model.unwhiten(smooth.fitted)
        _check_calibration(model, eta)
        change = np.sqrt(np.average((eta - previous) ** 2, weights=model.row_weights))
        if smooth.model.bases == bases and (model.loss.is_quadratic or change < tolerance):
            break
    return smooth


def _check_calibration(model: BoundModel, eta: Array) -> None:
    """Raise `SolveError` if ``eta`` ``(row_count,)`` misses the mean response under a link.

    The estimating equations of a misspecified mean can have no root (Crowder, 1995).
    """
    sample, loss = model.sample, model.loss
    if loss.is_quadratic or not model.graph.intercept:
        return
    shift = loss.fit_intercept(sample.response, eta + sample.inputs.offset, sample.weights)
    if not abs(shift) < _MAX_INTERCEPT_SHIFT:
        raise SolveError(
            f"the {loss} fit with ar1= diverges: its intercept is off by {abs(shift):.3g} on the "
            "link scale. Check the offset and the terms with diagnose() on a fit without ar1="
        )


def _estimate_correlation(model: BoundModel, eta: Array, tolerance: float) -> Autocorrelation:
    """Return the REML estimate on the bases of ``model``, linearized at ``eta`` ``(row_count,)``."""
    assert model.sample.time_index

    def compute_deviance(fisher_z: float, nugget: float = 0.0) -> float:
        correlation = _build_correlation(model.sample, np.tanh(fisher_z), nugget)
        whitened = model.with_whitening(model.build_whitening(eta, correlation))
        # Design effects are no part of the likelihood.
        smooth = SmoothModel.fit(replace(whitened, sample=replace(whitened.sample, clusters=None)))
        return _compute_restricted_deviance(smooth) + float(np.log(correlation.variances).sum())

    # A negative correlation has no fractional powers.
    bounds = -_MAX_FISHER_Z * model.sample.time_index.has_integer_lags, _MAX_FISHER_Z
    best = optimize.minimize_scalar(compute_deviance, bounds=bounds, options={"xatol": tolerance})
    # Brent's method evaluates no bound, and can miss a second mode at a rough curve.
    fisher_z, nugget = best.x if best.fun < compute_deviance(0.0) else 0.0, 0.0
    if fisher_z > 0 and not model.unwhitened.loss.is_quadratic:
        # Start from higher correlations, under nuggets that keep that of adjacent rows.
        starts = fisher_z + np.array([0.3, 1.0, 1.0])
        nuggets = (1 - np.tanh(fisher_z) / np.tanh(starts)) * [1, 1, 0.8]
        max_z = np.arctanh(np.exp(-_MIN_RANGE_COUNT / len(eta))).clip(starts.max(), _MAX_FISHER_Z)
        simplex = np.column_stack([starts, nuggets]).clip(max=[max_z, _MAX_NUGGET])
        joint = optimize.minimize(
            lambda parameters: compute_deviance(*parameters),
            simplex[0],
            method="Nelder-Mead",
            bounds=[(0, max_z), (0, _MAX_NUGGET)],
            options={"initial_simplex": simplex, "xatol": 10 * tolerance, "fatol": 10 * tolerance},
        )
        if joint.fun + _NUGGET_COST < best.fun:
            fisher_z, nugget = joint.x
    return _build_correlation(model.sample, np.tanh(fisher_z), float(nugget))


def _build_correlation(sample: Sample, mean: float, nugget: float) -> Autocorrelation:
    """Return the exponential decay under which adjacent rows have the ``mean`` correlation, before
    the ``nugget``. Unlike the correlation at one step, ``mean`` is well scaled for any spacing.
    """
    assert sample.time_index
    lags, sign = sample.time_index.lags, np.sign(mean)
    quantiles = np.quantile(lags, _LAG_QUANTILES)

    def compute_excess(log_rate: float) -> float:
        return float(np.exp(-np.exp(log_rate) * quantiles).mean() - abs(mean))

    rate = np.exp(optimize.brentq(compute_excess, -_MAX_LOG_RATE, _MAX_LOG_RATE))
    phi = sign**lags * np.exp(-rate * lags)
    return Autocorrelation.from_sample(sample, float(sign * np.exp(-rate)), phi, nugget)


def _compute_restricted_deviance(smooth: SmoothModel) -> float:
    """Return minus twice the restricted log-likelihood of ``smooth``, with the noise variance
    profiled out, up to a constant and the log-determinant of the noise's correlation matrix.
    """
    design, weights, residual = whiten_fit(smooth), smooth.weights, smooth.residual
    response, total = smooth.fitted + residual, weights.sum()
    centered = response - smooth.model.graph.intercept * (weights @ response) / total
    # By the normal equations, the first product is the residual sum of squares plus the penalty.
    squares = max(weights @ (residual * centered), weights @ residual**2, TINY)
    rank = design.residualizer.dimension
    log_determinant = design.compute_log_determinant() + rank * np.log(total)
    return float((len(weights) - rank) * np.log(squares) + log_determinant)
