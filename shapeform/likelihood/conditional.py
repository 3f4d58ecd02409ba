"""The likelihood of a binomial response given its total in each level of a fixed factor.

The score of a row is its response minus its conditional mean given that total. Under the logit
this mean is free of the level's effect, and the estimate is the conditional MLE (Andersen, 1970;
Chamberlain, 1980). Under another link it depends on the effect only through the nonlinearity of the
log odds. These are averaged over the effect's posterior given the total, under the prior of
Lancaster (2002), which is proportional to the effect's Fisher information.

The factor with the most levels is conditioned on. The others get the first-order correction of
Fernandez-Val and Weidner (2016), written as an adjusted score (Kosmidis and Firth, 2009). Shares
without trial counts have no conditional law, so all their factors get that correction.

In a level with two rows, one event and the odds 3 and 1/3, the means are 0.75 and 0.25, and the
conditional means are 0.9 and 0.1.
"""

from functools import cache

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import softmax

from shapeform.arrays import TINY, Array
from shapeform.design.bound_model import BoundModel, Linearization
from shapeform.errors import SolveError
from shapeform.linalg.absorption import Absorption
from shapeform.losses import Loss
from shapeform.losses.binomial import Binomial
from shapeform.losses.links import LOGIT

# The characteristic function of a total is evaluated at this many frequencies. The aliases are
# _PERIOD_STDS standard deviations from the mean, so their relative probability is about 1e-9.
_FREQUENCY_COUNT, _PERIOD_STDS = 8, 6.5
_NODE_COUNT = 4  # Gauss-Hermite nodes over an effect; the log odds are nearly cubic in it
_PRIOR_CURVATURE = 2 - 4 / np.pi  # of the probit's log information at zero; it scales the nodes
_WEIGHT_ITERATIONS = 4  # of Deville's fixed point, which need not have a finite limit
_MAX_WEIGHT_SHARE = 0.9  # of a level's weight in one row; only rounding error can exceed it
_MIN_PROBABILITY = 1e-12  # keeps links and variances finite
_MAX_ITER, _EFFECT_ATOL, _MAX_EFFECT_STEP = 200, 1e-7, 2.0  # Newton's method for the effects
_COUNT_ATOL = 1e-4  # allows for shares in single precision
_DIFFERENCE_STEP = 1e-4  # in eta, for the derivative of the link's log slope


def linearize_conditional(model: BoundModel, eta: Array) -> Linearization:
    """Return the least squares model of the conditional likelihood at ``eta`` ``(row_count,)``."""
    assert model.effects
    sample, loss, level_counts = model.sample, model.loss, model.effects.level_counts
    codes, y = sample.inputs.effects[:, np.argmax(level_counts)], sample.response
    trials = get_bernoulli_counts(model)
    weights = model.row_weights if trials is None else trials
    eta = eta + _match_totals(loss, y, eta + sample.inputs.offset, weights, codes)[codes]
    p, q, slope = _compute_probabilities(loss, eta + sample.inputs.offset)
    if trials is not None and loss.link is not LOGIT:
        information = np.bincount(codes, trials * slope**2 * p * q)
        predictor = eta + sample.inputs.offset
        log_odds, slope = _average_log_odds(loss, predictor, information, trials, codes)
        log_odds += _match_totals(Binomial(), y, log_odds, trials, codes)[codes]
        p, q, _ = _compute_probabilities(Binomial(), log_odds)
    residual, variance = y * q - (1 - y) * p, p * q
    if trials is None:
        df = max(len(y) - sum(level_counts), 1)
        dispersion, information = float(weights @ (residual**2 / variance)) / df, variance
    else:
        shift = _compute_mean_shift(p, q, trials, codes)
        p, residual = p + shift, residual - shift
        variance = np.maximum(p * (q - shift), _MIN_PROBABILITY * variance)
        dispersion, information = 1.0, _approximate_information(variance, trials, codes)
    score, curvature = slope * residual, slope**2 * information
    if trials is None or len(level_counts) > 1:
        row_weights = model.row_weights * curvature
        leverage = _compute_effects_leverage(model, row_weights)
        if trials is not None:
            leverage -= row_weights / np.bincount(codes, row_weights)[codes]
        scale = dispersion * information / variance / weights
        score += scale * leverage * _compute_log_slope_derivative(loss, p) / 2
    response, row_weights, curvature = loss.build_working_values(
        eta, model.row_weights, score, curvature
    )
    # The effects already reproduce the totals, so the working response must not move them.
    drift = np.bincount(codes, row_weights * (response - eta)) / np.bincount(codes, row_weights)
    return Linearization(response - drift[codes], curvature)


def get_bernoulli_counts(model: BoundModel) -> Array | None:
    """Return each row's trials ``(row_count,)``, or None unless its successes are a whole number.

    A binary row is one trial, and its weight multiplies its score.
    """
    y = model.sample.response
    trials = model.loss.get_trial_counts(y, model.sample.weights)
    if trials is None or not np.allclose(trials * y, np.round(trials * y), 0, _COUNT_ATOL):
        return None
    return trials.round()


def _compute_probabilities(loss: Loss, eta: Array) -> tuple[Array, Array, Array]:
    """Return the mean at ``eta``, its complement, and the derivative of the log odds in ``eta``."""
    bounds = loss.link.compute_eta(np.array([_MIN_PROBABILITY, 1 - _MIN_PROBABILITY]))
    eta = eta.clip(*bounds)
    success, failure = (loss.compute_information(np.full(len(eta), y), eta)[0] for y in (1.0, 0.0))
    slope = success - failure
    return -failure / slope, success / slope, slope


@cache
def compute_hermite_rule(node_count: int) -> tuple[Array, Array]:
    """Return the Gauss-Hermite nodes and weights, cached because they solve an eigenproblem."""
    return hermegauss(node_count)


def _average_log_odds(
    loss: Loss, eta: Array, information: Array, trials: Array, codes: Array
) -> tuple[Array, Array]:
    """Return the posterior means of the log odds and of their slopes, over a shift of ``eta``
    ``(row_count,)`` in each level of ``codes``. ``information`` ``(level_count,)`` is the shift's.
    """
    nodes, node_weights = compute_hermite_rule(_NODE_COUNT)
    # The mean replaces the response, so that the posterior depends on it only through the total.
    mean = loss.link.mean(eta)[0]
    log_odds, slopes, log_masses = [], [], []
    for shift in np.outer(nodes, (information + _PRIOR_CURVATURE) ** -0.5):
        p, q, slope = _compute_probabilities(loss, eta + shift[codes])
        log_odds.append(np.log(p / q))
        slopes.append(slope)
        log_prior = np.log(np.bincount(codes, trials * slope**2 * p * q))
        log_masses.append(
            log_prior + np.bincount(codes, trials * (mean * log_odds[-1] + np.log(q)))
        )
    posterior = softmax(log_masses + (nodes**2 / 2 + np.log(node_weights))[:, None], axis=0)[
        :, codes
    ]
    return np.sum(posterior * log_odds, axis=0), np.sum(posterior * slopes, axis=0)


def _match_totals(loss: Loss, y: Array, eta: Array, weights: Array, codes: Array) -> Array:
    """Return the shift of ``eta`` in each level of ``codes`` that equates its weighted sums of the
    mean and of ``y``, by Newton's method with bisection as a safeguard.
    """
    shifts, max_step = np.zeros(codes.max() + 1), _MAX_EFFECT_STEP
    low, high = shifts - np.inf, shifts + np.inf
    for iteration in range(_MAX_ITER):
        mean, derivative = loss.link.mean(eta + shifts[codes])
        excess = np.bincount(codes, weights * (y - mean))
        slope = np.bincount(codes, weights * (derivative + _MIN_PROBABILITY))
        step = (excess / slope).clip(-max_step * (1 + iteration), max_step * (1 + iteration))
        if np.abs(excess / np.bincount(codes, weights)).max() < _EFFECT_ATOL:
            return np.asarray(shifts + step.clip(-max_step, max_step))
        low, high = np.where(step > 0, shifts, low), np.where(step < 0, shifts, high)
        shifts = shifts + step
        is_outside = ((shifts <= low) | (shifts >= high)) & np.isfinite(high - low)
        shifts[is_outside] = (low[is_outside] + high[is_outside]) / 2
    raise SolveError(f"the fixed effects did not converge in {_MAX_ITER} iterations")


def _compute_mean_shift(p: Array, q: Array, trials: Array, codes: Array) -> Array:
    """Return each row's conditional mean minus ``p``, given that its level's total is as expected.

    The characteristic function of the total is inverted by the midpoint rule. That is exact for
    levels with fewer than ``2 * _FREQUENCY_COUNT`` trials, and its cost is linear in the rows.
    """
    variance = p * q
    std = np.sqrt(np.bincount(codes, trials * variance))
    spacing = 2 * np.pi / np.maximum(2 * _FREQUENCY_COUNT, _PERIOD_STDS * std)
    totals = np.bincount(codes, trials * p).round()
    numerator, denominator = np.zeros(len(p)), np.zeros(len(std))
    for frequency in np.outer(np.arange(_FREQUENCY_COUNT) + 0.5, spacing):
        versine, sine = 2 * np.sin(frequency / 2)[codes] ** 2, np.sin(frequency)[codes]
        decay = 2 * variance * versine  # one minus the squared modulus of a trial's factor
        modulus = np.exp(np.bincount(codes, trials * np.log1p(-decay)) / 2)
        phase = np.bincount(codes, trials * np.arctan2(p * sine, 1 - p * versine))
        phase -= frequency * totals
        real, imaginary = modulus * np.cos(phase), modulus * np.sin(phase)
        numerator += (real[codes] * (p - q) * versine - imaginary[codes] * sine) / (1 - decay)
        denominator += real
    return np.asarray(variance * numerator / denominator[codes])


def _approximate_information(variance: Array, trials: Array, codes: Array) -> Array:
    """Return weights ``w`` per trial such that ``diag(w) - outer(w, w) / sum(w)`` approximates the
    covariance in a level, whose diagonal is ``variance`` (Deville; see Matei and Tille, 2005).
    """

    def compute_complement(weights: Array) -> Array:
        share = weights / np.maximum(np.bincount(codes, trials * weights), TINY)[codes]
        return np.asarray(1 - np.minimum(share, _MAX_WEIGHT_SHARE))

    weights = variance
    for _ in range(_WEIGHT_ITERATIONS):
        weights = variance / compute_complement(weights)
    trace = np.bincount(codes, trials * weights * compute_complement(weights))
    return np.asarray(weights * (np.bincount(codes, trials * variance) / trace)[codes])


def _compute_effects_leverage(model: BoundModel, weights: Array) -> Array:
    """Return each row's leverage in a fit of only the fixed effects under the row ``weights``."""
    assert model.effects
    index = model.sample.pattern_index
    absorption = Absorption(model.effects, np.sqrt(np.bincount(index, weights)))
    return np.asarray(weights * absorption.unit_leverage[index])


def _compute_log_slope_derivative(loss: Loss, mean: Array) -> Array:
    """Return the second derivative of the inverse link over its first, where it equals ``mean``."""
    eta = loss.link.compute_eta(mean.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))
    above, below = (loss.link.mean(eta + sign * _DIFFERENCE_STEP)[1] for sign in (1, -1))
    return np.asarray(np.log(above / below) / (2 * _DIFFERENCE_STEP))
