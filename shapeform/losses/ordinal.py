"""McCullagh's (1980) proportional odds model: ``P(Y <= k) = expit(thresholds[k] - eta)``.

The log-likelihood is concave in ``eta`` and the thresholds jointly (Pratt, 1981). A row involves
only the two thresholds around its class, so their information is tridiagonal and profiling them
takes time linear in the rows and the classes. The response ``y`` is the number of a row's class.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.optimize import brentq
from scipy.special import expit, logit

from shapeform.arrays import TINY, Array, Matrix
from shapeform.data.classes import Classes, evaluate_classes
from shapeform.data.design import Design
from shapeform.data.expressions import Evaluator
from shapeform.data.sample import Sample
from shapeform.errors import DataError, SolveError
from shapeform.formula.functions import is_survival_response
from shapeform.formula.nodes import Node
from shapeform.losses.base import LossState
from shapeform.losses.links import Link, compute_logistic_pair, softplus
from shapeform.losses.profiled import ProfiledLoss, iter_slices

MAX_CLASSES = 500  # the covariance of the thresholds is dense, and a saved model stores it
_MAX_ITER = 200
_STEP_ATOL = 1e-7  # Newton's method leaves an error near the square of its last step
_DECREMENT_RTOL = 1e-20  # per unit of weight; under separation the loss is flat in a threshold
_SAFE_STEP = 0.25  # the curvature changes so little within such a step that it decreases the loss
_LOGIT_RANGE = 40.0  # beyond this, a probability rounds to one
_DIAGONAL_RTOL = 1e-13  # keeps the information positive definite despite rounding


@dataclass(frozen=True)
class Ordinal(ProfiledLoss):
    """``support`` has the numbers of those ``classes`` that have rows. The ``thresholds`` lie
    between them, so any other class has probability zero.
    """

    name = "ordinal"
    title = "Proportional Odds"
    ratio_name = "odds ratio"
    has_outcome_sampler = True
    classes: Classes = Classes()  # noqa: RUF009
    support: tuple[float, ...] = (0.0, 1.0)
    thresholds: tuple[float, ...] = (0.0,)

    @property
    def link(self) -> Link:  # type: ignore[override]
        """The mean is the expected number of the class, which increases with ``eta``."""
        limits = self.support[0], self.support[-1]
        return Link("cumulative logit", self._invert_mean, self._compute_mean, limits)

    @property
    def parameter_count(self) -> int:
        return len(self.thresholds)

    @property
    def observed_labels(self) -> list[object]:
        """The labels of the classes in ``support``."""
        return [self.classes.labels[i] for i in self.classes.values.searchsorted(self.support)]

    @property
    def probability_names(self) -> list[str]:
        """The name of each class's column in SQL and CSV output."""
        return [f"probability_{label}" for label in self.classes.labels]

    def evaluate_response(self, node: Node, evaluator: Evaluator) -> Array:
        if is_survival_response(node):
            raise DataError(f"the response {node} needs loss='cox', not {self}")
        return evaluate_classes(node, evaluator)

    def bind_response(self, design: Design, sample: Sample) -> tuple[Self, Array]:
        node, y = design.graph.response, sample.response
        classes = Classes.from_response(node, Evaluator(sample.table, design.states))
        support = tuple(np.unique(y).tolist())
        loss = replace(self, classes=classes, support=support, thresholds=support[1:])
        if len(support) == 1:
            raise DataError(
                f"the ordinal loss needs two or more classes, but {node.label} has only the class "
                f"{loss.observed_labels[0]!r} in the {len(y):,} rows that are used"
            )
        if len(support) > MAX_CLASSES:
            raise DataError(
                f"{node.label} has {len(support):,} classes, but the ordinal loss takes at most "
                f"{MAX_CLASSES}; merge adjacent classes, or use a loss for numbers such as 'quantile(0.5)'"
            )
        return loss, y

    def get_state(self) -> LossState:
        fields = self.classes.labels, self.support, self.thresholds
        return dict(zip(("classes", "support", "thresholds"), map(list, fields)))

    def with_state(self, state: LossState) -> Self:
        classes = Classes(tuple(state["classes"]))
        support, thresholds = (tuple(map(float, state[key])) for key in ("support", "thresholds"))
        is_listed = np.isin(support, classes.values).all() and len(support) == len(thresholds) + 1
        if not (is_listed and thresholds and (np.diff(thresholds) > 0).all()):
            raise ValueError("thresholds must increase, and lie between the classes in support")
        return replace(self, classes=classes, support=support, thresholds=thresholds)

    def profile(self, y: Array, eta: Array, weights: Array) -> Self:
        """Run damped Newton iterations. A class without weight in ``y`` gets no threshold."""
        totals = np.bincount(self._encode(y), weights, len(self.support))
        support, totals = tuple(np.array(self.support)[totals > 0].tolist()), totals[totals > 0]
        loss = replace(self, support=support)
        center = weights @ eta / totals.sum()
        scale = np.sqrt(1 + weights @ (eta - center) ** 2 / totals.sum() * 3 / np.pi**2)
        thresholds = center + scale * logit(totals.cumsum()[:-1] / totals.sum())
        if len(thresholds):
            thresholds = _fit_thresholds(thresholds, loss._encode(y), eta, weights)
        return replace(loss, thresholds=tuple(thresholds.tolist()))

    def _encode(self, y: Array) -> Array:
        """Return the index in ``support`` of each of ``y``, or of an adjacent class."""
        return np.searchsorted(self.support[:-1], y)

    def compute_boundary_sign(self, y: Array) -> Array:
        return (y == y.max()).astype(int) - (y == y.min())

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return 2 * _compute_log_losses(np.array(self.thresholds), self._encode(y), eta)

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        tails, densities = _compute_tails(np.array(self.thresholds), self._encode(y), eta)
        return tails[0] - tails[1], densities.sum(axis=0)

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        return -float(weights @ self.compute_deviance(y, eta)) / 2

    def compute_outcome_tails(self, y: Array, eta: Array) -> Array:
        distances = _get_limits(np.array(self.thresholds), self._encode(y)) - eta
        return np.stack([expit(distances), expit(-distances)], axis=1)

    def compute_probabilities(self, eta: Array) -> Array:
        """Return the probabilities ``(row_count, class_count)`` of all ``classes`` at ``eta``."""
        limits = np.array([-np.inf, *self.thresholds, np.inf])
        below, above = expit(limits[1:] - eta[:, None]), expit(eta[:, None] - limits[:-1])
        probabilities = np.zeros((len(eta), len(self.classes.labels)))
        # Unlike a difference of cumulative probabilities, this product is accurate in both tails.
        observed = self.classes.values.searchsorted(self.support)
        probabilities[:, observed] = below * above * -np.expm1(-np.diff(limits))
        return probabilities

    def draw_outcomes(self, eta: Array, rng: np.random.Generator) -> Array:
        latent = eta + rng.logistic(size=eta.shape)
        return np.asarray(np.take(self.support, np.searchsorted(self.thresholds, latent)))

    def compute_variance(self, eta: Array) -> Array:
        """Return the variance ``(row_count,)`` of the class's number at ``eta``."""
        deviations = self.classes.values - self._compute_mean(eta)[0][:, None]
        return np.asarray(np.sum(self.compute_probabilities(eta) * deviations**2, axis=1))

    def _compute_mean(self, eta: Array) -> tuple[Array, Array]:
        mean, slope, gaps = np.empty(len(eta)), np.empty(len(eta)), np.diff(self.support)
        for rows in iter_slices(len(eta), len(self.support)):
            above, below = compute_logistic_pair(eta[rows, None] - self.thresholds)
            mean[rows], slope[rows] = self.support[0] + above @ gaps, above * below @ gaps
        return mean, slope

    def _invert_mean(self, mean: Array | float) -> Array:
        limits = np.array([self.thresholds[0] - _LOGIT_RANGE, self.thresholds[-1] + _LOGIT_RANGE])
        low, high = self._compute_mean(limits)[0]

        def solve_eta(target: float) -> float:
            if not low < target < high:
                return np.inf * (target - (low + high) / 2)
            return float(
                brentq(lambda x: self._compute_mean(np.array([x]))[0][0] - target, *limits)
            )

        return np.asarray(np.vectorize(solve_eta, otypes=[float])(mean))

    def differentiate_thresholds(
        self, y: Array, eta: Array, weights: Array
    ) -> tuple[Matrix, Matrix, Array]:
        """Return the thresholds' scores per unit weight and their cross information with ``eta``,
        both sparse ``(row_count, threshold_count)``, and their information in upper banded form.
        """
        thresholds, codes = np.array(self.thresholds), self._encode(y)
        tails, densities = _compute_tails(thresholds, codes, eta)
        ratios = _compute_gap_ratios(thresholds)
        indices = (codes[:, None] + [-1, 0]).clip(0, len(thresholds) - 1).ravel()
        layout, shape = (indices, 2 * np.arange(len(y) + 1)), (len(y), len(thresholds))
        # A clipped index belongs to an infinite threshold, whose entry is zero.
        scores = (tails + ratios[codes]).T * [-1, 1]
        cross = sparse.csr_array(((-weights * densities).T.ravel(), *layout), shape)
        information = _build_information(ratios, np.bincount(codes, weights), -cross.sum(axis=0))
        return sparse.csr_array((scores.ravel(), *layout), shape), cross, information

    def apply_correction(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        _, cross, information = self.differentiate_thresholds(y, eta, weights)
        return np.asarray(cross @ _solve_tridiagonal(information, cross.T @ columns))

    def compute_correction_gram(
        self, y: Array, eta: Array, weights: Array, columns: Matrix, transform: Array
    ) -> Array:
        _, cross, information = self.differentiate_thresholds(y, eta, weights)
        sums = sparse.csr_array(cross.T) @ columns @ transform
        return np.asarray(sums.T @ _solve_tridiagonal(information, sums))

    def project_scores(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        scores, cross, information = self.differentiate_thresholds(y, eta, weights)
        return np.asarray(scores @ _solve_tridiagonal(information, cross.T @ columns))


def _get_limits(thresholds: Array, codes: Array) -> Array:
    """Return the thresholds ``(2, row_count)`` below and above the classes ``codes``."""
    return np.array([[-np.inf, *thresholds], [*thresholds, np.inf]]).take(codes, axis=1)


def _compute_tails(thresholds: Array, codes: Array, eta: Array) -> tuple[Array, Array]:
    """Return the probabilities ``(2, row_count)`` of a class below and above ``codes``, and the
    logistic densities at those two thresholds.
    """
    tails = expit((_get_limits(thresholds, codes) - eta) * [[1], [-1]])
    return tails, tails * (1 - tails)


def _compute_log_losses(thresholds: Array, codes: Array, eta: Array) -> Array:
    """Return minus the log probabilities ``(row_count,)`` of the classes ``codes``."""
    low, high = _get_limits(thresholds, codes)
    gap_terms = np.log1p(_compute_gap_ratios(thresholds))
    return np.asarray(softplus(low - eta) + softplus(eta - high) + gap_terms[codes])


def _compute_gap_ratios(thresholds: Array) -> Array:
    """Return ``1 / expm1(gap)`` ``(class_count,)`` for the gap between each class's thresholds."""
    gaps = np.diff([-np.inf, *thresholds, np.inf])
    return np.asarray(np.exp(-gaps) / -np.expm1(-gaps))


def _build_information(ratios: Array, totals: Array, densities: Array) -> Array:
    """Return the thresholds' information in upper banded form, from each class's gap ``ratios``
    and weight ``totals``, and the weighted sum of the ``densities`` at each threshold.
    """
    coupling = totals * ratios * (1 + ratios)
    diagonal = (densities + coupling[:-1] + coupling[1:]) * (1 + _DIAGONAL_RTOL) + TINY
    return np.array([-coupling[:-1], diagonal])


def _solve_tridiagonal(bands: Array, rhs: Array) -> Array:
    factor = linalg.cholesky_banded(bands, check_finite=False)
    return np.asarray(linalg.cho_solve_banded((factor, False), rhs, check_finite=False))


def _fit_thresholds(thresholds: Array, codes: Array, eta: Array, weights: Array) -> Array:
    """Return the maximum likelihood thresholds of the classes ``codes``, from a start."""
    totals, max_step = np.bincount(codes, weights), _LOGIT_RANGE + np.ptp(eta)
    for _ in range(_MAX_ITER):
        ratios = _compute_gap_ratios(thresholds)
        (below, above), (lower, upper) = (
            [np.bincount(codes, weights * side) for side in values]
            for values in _compute_tails(thresholds, codes, eta)
        )
        score = (above + totals * ratios)[:-1] - (below + totals * ratios)[1:]
        # This damping bounds the step where the loss is linear, and vanishes at the optimum.
        densities = upper[:-1] + lower[1:] + np.abs(score) / max_step
        step = _solve_tridiagonal(_build_information(ratios, totals, densities), score)
        size = max(np.abs(step).max(), (np.abs(np.diff(step)) / np.diff(thresholds)).max(initial=0))
        if size < _STEP_ATOL:
            return np.asarray(thresholds + step)
        if score @ step < _DECREMENT_RTOL * totals.sum():
            return thresholds
        if size > _SAFE_STEP:
            current = weights @ _compute_log_losses(thresholds, codes, eta)
            while size > _SAFE_STEP and not (
                (np.diff(thresholds + step) > 0).all()
                and weights @ _compute_log_losses(thresholds + step, codes, eta) <= current
            ):
                step, size = step / 2, size / 2
        thresholds = thresholds + step
    raise SolveError(f"the thresholds did not converge in {_MAX_ITER} iterations")
