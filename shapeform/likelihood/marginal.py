"""The likelihood with the random effects integrated out, by expectation propagation (EP).

EP (Minka, 2001; for mixed models, Hall, Johnstone, Ormerod, Wand and Yu, 2020) replaces each row's
likelihood by a Gaussian *site*: a working response and weight. The row's *cavity* is the law of its
``eta`` given all other sites. A site is updated so that its product with the cavity has the mean
and variance of the true likelihood's product with it. At the fixed point the weighted ridge
regression gives the effects' posterior means and variances, so REML on it solves the score
equations of the marginal likelihood. The integrals are one-dimensional for any number of factors.

This module has one update of the sites. `selection.smoothing` and `estimation.fisher_scoring`
iterate it, and raise `SolveError` at their iteration limits.
"""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.design.bound_model import BoundModel, Linearization
from shapeform.likelihood.conditional import compute_hermite_rule
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import iter_chunks
from shapeform.losses import Loss

# Gauss-Hermite nodes: a wider posterior needs more for a relative error of about 1e-4.
_MIN_NODES, _NODES_PER_STD, _MAX_NODES = 4, 8, 32
_MAX_STEP = 1.0  # in eta; Newton's method can diverge where a loss is nearly linear
_MIN_DAMPING_FACTOR, _MAX_DAMPING_GROWTH = 0.05, 1.5  # a secant estimate is rough
_MIN_CAVITY_SHARE = 1e-12  # of the posterior precision, below which it is rounding error
_MIN_VARIANCE_RATIO = 0.01  # of an updated posterior to the last; the nodes resolve no less
_MIN_CURVATURE_RATIO = 1e-3  # of a site to the loss; rounding error could make a site negative


@dataclass(frozen=True)
class Cavities:
    """Each row's cavity, and Gauss-Hermite ``nodes`` at ``eta + center + std * nodes``.

    At ``eta``, which includes the offset, the cavity's log density has the slope ``-site_score``
    and the curvature ``precision``. ``weights`` multiply the rows' log-likelihoods.
    """

    response: Array
    eta: Array
    weights: Array
    site_score: Array
    precision: Array
    center: Array
    std: Array
    nodes: Array
    node_weights: Array

    @classmethod
    def from_model(cls, model: BoundModel, eta: Array) -> "Cavities":
        """Remove each site of ``model.linearization`` from the posterior, whose mean is ``eta``
        ``(row_count,)`` without the offset.
        """
        assert model.linearization and model.random
        sample, sites, random = model.sample, model.linearization, model.random
        weights, index = model.row_weights / sites.dispersion, sample.pattern_index
        site_precision = weights * sites.curvature
        ridge = np.repeat(random.penalties / sites.dispersion, random.level_counts)
        absorption = Absorption(random, np.sqrt(np.bincount(index, site_precision)), ridge)
        total = 1 / absorption.unit_leverage[index]
        precision = np.maximum(total - site_precision, _MIN_CAVITY_SHARE * total)
        site_score, eta = site_precision * (sites.response - eta), eta + sample.inputs.offset
        # One Newton step centers the nodes near the mode, in case the sites are far from converged.
        score, curvature = model.loss.compute_derivatives(sample.response, eta)
        center = (weights * score - site_score) / np.maximum(precision + weights * curvature, total)
        std = total**-0.5
        rule = compute_hermite_rule(min(_MIN_NODES + int(_NODES_PER_STD * std.max()), _MAX_NODES))
        return cls(sample.response, eta, weights, site_score, precision, center, std, *rule)

    def integrate(self, loss: Loss) -> tuple[Array, Array, Array]:
        """Return the log integral, up to a constant, of each cavity times ``exp(-deviance / 2)``
        under ``loss``, and that product's mean minus ``eta`` and its variance.
        """
        nodes, (log_mass, mean, square) = self.nodes, np.empty((3, len(self.eta)))
        powers = self.node_weights * np.vander(nodes, 3, increasing=True).T
        for rows in iter_chunks(len(self.eta), len(nodes)):
            shifts = self.center[rows] + np.outer(nodes, self.std[rows])
            y, eta = self.response[rows], self.eta[rows]
            deviance = np.array([loss.compute_deviance(y, eta + shift) for shift in shifts])
            log_density = -shifts * (self.site_score[rows] + self.precision[rows] * shifts / 2)
            log_density += (nodes[:, None] ** 2 - self.weights[rows] * deviance) / 2
            peak = log_density.max(axis=0)
            moments = powers @ np.exp(log_density - peak)
            log_mass[rows] = peak + np.log(moments[0])
            mean[rows], square[rows] = moments[1:] / moments[0]
        variance = np.maximum(square - mean**2, _MIN_VARIANCE_RATIO) * self.std**2
        return log_mass, self.center + self.std * mean, variance

    def compute_log_likelihood(self, loss: Loss) -> float:
        """Return the leave-one-out log-likelihood under ``loss``, up to a constant. Its derivative
        in a parameter of ``loss`` is that of the marginal likelihood.
        """
        saturated = loss.compute_log_likelihood(self.response, self.eta, self.weights, 1)
        saturated += self.weights @ loss.compute_deviance(self.response, self.eta) / 2
        return float(saturated + self.integrate(loss)[0].sum())


def linearize_marginal(model: BoundModel, eta: Array) -> Linearization:
    """Update all sites in ``model.linearization`` in parallel, given the posterior mean ``eta``
    ``(row_count,)`` without its offset.
    """
    assert model.linearization
    loss, cavities = model.loss, Cavities.from_model(model, eta)
    weights, (_, shift, variance) = cavities.weights, cavities.integrate(loss)
    score = (cavities.site_score + cavities.precision * shift) / weights
    floor = _MIN_CURVATURE_RATIO * loss.compute_derivatives(cavities.response, cavities.eta)[1]
    curvature = np.maximum((1 / variance - cavities.precision) / weights, floor)
    # A level's step is its change of score over its curvature, so this floor bounds the step.
    imbalance = score - cavities.site_score / weights + curvature * shift
    curvature = np.maximum(curvature, np.abs(imbalance) / _MAX_STEP)
    working = loss.build_working_values(eta + shift, weights, score, curvature)
    return Linearization(working.response, working.curvature, model.linearization.dispersion)


class SiteDamping:
    """Aitken's dynamic relaxation (Irons and Tuck, 1969), here only as a ``factor`` of at most one.

    With few events, sites and variances that are updated in turn can oscillate without it.
    """

    def __init__(self) -> None:
        self.factor = 1.0
        self._last_residual: Array | None = None

    def record_step(self, step: Array, weights: Array) -> None:
        """Update ``factor`` from the ``step`` in eta that it gave; both are ``(row_count,)``."""
        last, self._last_residual = self._last_residual, step / self.factor
        if last is not None:
            ratio = weights @ (last * self._last_residual) / np.maximum(weights @ last**2, TINY)
            factor = self.factor / max(1 - ratio, 1 / _MAX_DAMPING_GROWTH)
            self.factor = float(np.clip(factor, _MIN_DAMPING_FACTOR, 1))

    def mix_sites(self, old: Linearization, new: Linearization) -> Linearization:
        """Return the sites whose natural parameters are ``factor`` of the way to ``new``."""
        curvature = old.curvature + self.factor * (new.curvature - old.curvature)
        share = self.factor * new.curvature / curvature
        response = share * new.response + (1 - share) * old.response
        return Linearization(response, curvature, new.dispersion)
