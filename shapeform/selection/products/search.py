"""Forward selection of a product term's columns, alternating with updates of their variances.

After an additive fit, each round adds the interactions that screening finds, enlarges components
that use most of their columns, and drops interactions that use none. Nothing is iterated to
convergence: a round costs about one Gram matrix.
"""

from dataclasses import replace

import numpy as np

from shapeform import progress
from shapeform.arrays import Array
from shapeform.linalg.product_matrix import ProductMatrix
from shapeform.losses.base import WorkingValues
from shapeform.selection.products.gram import CachedGram
from shapeform.selection.products.ridge import RidgeFit
from shapeform.selection.products.screening import Candidate, screen_interactions
from shapeform.selection.products.sizing import prune_columns, revise_prior
from shapeform.selection.reml import NoiseModel
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls
from shapeform.terms.products import ProductPrior
from shapeform.terms.products.prior import INITIAL_PRODUCT_COUNT

# The constants are empirical: they trade held-out loss on public tables against time.
_ROUND_COUNT, _INTERACTIONS_PER_ROUND = 4, 14
# Shares of the loss: a gain for which no round is made, and one after which no other follows.
_NEGLIGIBLE_GAIN, _MIN_GAIN = 0.002, 0.02
_INITIAL_SIGNAL = 0.5  # variance of all main effects together, relative to the noise
_MAX_INCREASE = 0.05  # of the deviance in one step, which other columns and penalties can cause
# Bound on a link scale. A badly fitted row with almost no information would make steps overshoot.
_MAX_WORKING_RESIDUAL = 20.0
_HUBER_CUTOFF = 3.5  # deviance residual beyond which a row's influence on selection is bounded
# IRLS stops at a smaller mean squared step in eta; the next round corrects what remains.
_STEP_ATOL, _MAX_STEP_COUNT = 3.0, 8
_MAX_CURVATURE_RATIO = 2.0  # observed to expected or the reverse; scoring then diverges or stalls


class ForwardSelection:
    """Fits priors in turn to ``rows``, at ``positions`` of their knots. ``fit`` is the last fit, and
    ``eta`` ``(row_count,)`` its linear predictor without the offset.
    """

    fit: RidgeFit
    risk: float

    def __init__(self, rows: SampleLoss, positions: Array, noise: NoiseModel, eta: Array) -> None:
        self.rows, self.positions, self.noise, self.eta = rows, positions, noise, eta
        self.multipliers = np.ones(len(eta))
        self.gram = CachedGram(np.zeros(len(eta)), np.zeros((0, 0)), {})

    def select(self, prior: ProductPrior, required: list[tuple[int, ...]]) -> None:
        """Grow the initial ``prior``, with at least the interactions ``required``."""
        term, mean_weight = prior.term, self._build_working_values(self.eta).weights.mean()
        variance = _INITIAL_SIGNAL / len(prior.features) / mean_weight
        prior = prior.add_components([(axes, INITIAL_PRODUCT_COUNT, 1) for axes in required])
        protected_count = len(prior.parts)
        self.refit(prior.with_variances(np.full(len(prior.variances), variance)))
        self.refit(revise_prior(self.fit, [], protected_count)[0])
        if term.s > 1 or term.interactions:
            self.fit = replace(self.fit, prior=_add_pilots(self.fit))
        for _ in range(_ROUND_COUNT):
            candidates = self._screen() if term.s > 1 and term.interactions is None else []
            revised, expected_gain = revise_prior(self.fit, candidates, protected_count)
            if expected_gain < _NEGLIGIBLE_GAIN * len(self.eta):
                break
            risk, previous = self.risk, (self.fit, self.eta)
            self.refit(revised)
            if self.risk > (1 - _NEGLIGIBLE_GAIN) * risk:
                self.fit, self.eta = previous  # the smaller basis is as good
            if self.risk > (1 - _MIN_GAIN) * risk:
                break

    def refit(self, prior: ProductPrior) -> None:
        """Fit ``prior`` by performance iteration (Gu, 1992), and update the influence weights."""
        progress.report_step("choosing interactions")
        matrix = ProductMatrix(prior.basis.layout, self.positions)
        rows = replace(self.rows, weights=self.rows.weights * self.multipliers)
        is_stable = True

        def propose_step(current: IrlsIterate) -> Proposal:
            nonlocal is_stable
            start = self.fit.prior if current.iteration else prior
            working = self._build_working_values(current.eta)
            self.gram = gram = self.gram.update(prior.basis, self.positions, working.weights)
            steps = (working.response - current.eta) * working.weights / gram.weights
            fit = RidgeFit.from_working_response(
                start, matrix, gram, current.eta + steps, self.noise
            )
            self.fit = fit
            allowance = np.inf if rows.loss.is_quadratic else _MAX_INCREASE * current.deviance
            eta = matrix @ fit.coefficients
            # Scoring under a gamma loss overshoots upward, and moves down by at most 1 per step.
            step_size = _compute_newton_step_size(current, eta)
            is_stable = 1 / _MAX_CURVATURE_RATIO <= step_size <= _MAX_CURVATURE_RATIO
            if not is_stable:
                eta = current.eta + step_size * (eta - current.eta)
            return Proposal(eta, max_increase=allowance)

        def should_stop(previous: IrlsIterate, current: IrlsIterate) -> bool:
            weights = self._build_working_values(current.eta).weights
            step = np.average((current.eta - previous.eta) ** 2, weights=weights)
            is_full_step = is_stable and current.step_size == 1
            is_converged = rows.loss.is_quadratic or (step < _STEP_ATOL and is_full_step)
            return is_converged or current.iteration == _MAX_STEP_COUNT

        last = run_irls(IrlsIterate(rows, self.eta), propose_step, should_stop)
        self.eta = last.eta
        squares = self.rows.weights * rows.compute_deviance(last.eta) / self.fit.noise_variance
        mallows_cp = squares.sum() + 2 * self.fit.edf.sum()
        self.risk = self.fit.noise_variance * mallows_cp
        self.fit = prune_columns(self.fit, squares.sum())
        self.multipliers = 1 / np.maximum(squares / _HUBER_CUTOFF**2, 1)  # Huber's Proposal 2

    def compute_noise_inflation(self) -> float:
        """Return the noise variance without the influence weights, relative to that with them."""
        working = self._build_working_values(self.eta)
        squares = working.weights * (working.response - self.eta) ** 2
        return float((squares / self.multipliers).sum() / squares.sum()) if squares.any() else 1.0

    def _build_working_values(self, eta: Array) -> WorkingValues:
        loss, rows = self.rows.loss, self.rows
        score, information = rows.profile(eta).compute_information(rows.response, eta + rows.offset)
        if not loss.link.is_identity:
            information = np.maximum(information, np.abs(score) / _MAX_WORKING_RESIDUAL)
        return loss.build_working_values(eta, rows.weights * self.multipliers, score, information)

    def _screen(self) -> list[Candidate]:
        working = self._build_working_values(self.eta)
        scores = working.weights * (working.response - self.eta)
        candidates = screen_interactions(self.fit, self.positions, scores, working.weights)
        return candidates[:_INTERACTIONS_PER_ROUND]


def _compute_newton_step_size(current: IrlsIterate, eta: Array) -> float:
    """Return the expected over the observed curvature along the step from ``current`` to ``eta``."""
    rows = current.sample_loss
    if rows.loss.link.is_identity:
        return 1.0
    loss, squares = rows.profile(current.eta), rows.weights * (eta - current.eta) ** 2
    information = loss.compute_information(rows.response, current.eta + rows.offset)[1]
    observed = squares @ current.derivatives[1]
    return float(squares @ information / observed) if observed > 0 else 1.0


def _add_pilots(fit: RidgeFit) -> ProductPrior:
    """Return the prior of ``fit`` with each fitted main effect as a feature."""
    prior, features = fit.prior, list(fit.prior.features)
    for part, coefficients in zip(prior.parts, fit.split_by_component(fit.coefficients[1:])):
        if len(part.component.axes) == 1:
            (axis,) = part.component.axes
            curve = prior.basis.get_factors(part.component)[0] @ coefficients
            if direction := prior.term.direction[axis]:
                features[axis] = features[axis].with_monotone_pilot(direction * curve)
            else:
                features[axis] = features[axis].with_pilot(curve)
    return replace(prior, features=tuple(features))
