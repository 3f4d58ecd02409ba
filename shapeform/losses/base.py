"""The interface of a loss: deviance, score, curvature, nuisance parameters and solver strategy.

A new loss subclasses `Loss`, defines ``name``, ``link``, ``compute_deviance`` and
``compute_derivatives``, and is added to ``LOSSES``. The other members have defaults.
Losses with a log link subclass those of `log_link`, and another binomial link `Binomial`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from scipy.optimize import brentq, minimize_scalar

from shapeform.arrays import TINY, Array
from shapeform.data.design import Design
from shapeform.data.expressions import Evaluator
from shapeform.data.sample import Sample
from shapeform.data.spells import evaluate_response
from shapeform.errors import ConfigError
from shapeform.formula.functions import is_survival_response
from shapeform.formula.nodes import Node
from shapeform.losses.links import IDENTITY, Link

_MAX_ETA = 600.0  # beyond this eta, the mean is at the boundary of any link's range
# Floor on the curvature, relative to its mean. It only keeps a weight from underflowing to zero:
# a larger floor would slow the rows whose eta diverges, by which separation is detected.
_MIN_CURVATURE = 1e-18
# Bound on a working residual on a link scale, so that one outlier does not set every tolerance.
_MAX_WORKING_RESIDUAL = 1e6
_MEAN_MARGIN = 1e-6  # minimum distance of the initial mean from the ends of the link's range
_INTEGER_ATOL = 1e-6
_NUISANCE_DIGITS = 6  # of an estimate, so that the loss's text is short and exact
_LOG_NUISANCE_ATOL = 1e-7

LossState = dict[str, list[Any]]  # each list holds numbers or factor levels


class Strategy(Enum):
    """The method that minimizes a loss."""

    LEAST_SQUARES = auto()
    IRLS = auto()
    LINEAR_PROGRAM = auto()


class WorkingValues(NamedTuple):
    """The least squares model of a loss. ``weights`` are the prior weights times ``curvature``."""

    response: Array
    weights: Array
    curvature: Array


@dataclass(frozen=True)
class Loss:
    """A loss per observation, in the response ``y`` and the linear predictor ``eta``.

    All array parameters and results of its methods are ``(row_count,)``.
    """

    name: ClassVar[str]
    title: ClassVar[str] = "Generalized Linear Model"
    link: ClassVar[Link] = IDENTITY
    strategy: ClassVar[Strategy] = Strategy.IRLS
    # The ratio of the deviance to its least squares model, near the minimum.
    deviance_ratio: ClassVar[float] = 1.0
    rsquared_label: ClassVar[str] = "Deviance explained"
    deviance_label: ClassVar[str] = "deviance"
    likelihood_label: ClassVar[str] = "Log-Likelihood"
    prediction_label: ClassVar[str] = ""  # if a prediction is not in the units of the response
    ratio_name: ClassVar[str] = ""  # if it is not that of the link
    # The other statistics in the summary: any of "anova", "dispersion" and "likelihood".
    summary_groups: ClassVar[tuple[str, ...]] = ("dispersion", "likelihood")
    # Whether the score is linear in y, so that rows with equal eta can be replaced by their mean.
    is_mean_sufficient: ClassVar[bool] = False
    dispersion: ClassVar[float | None] = None  # where the family fixes it
    has_known_variance: ClassVar[bool] = False  # whether overdispersion is impossible
    robust: ClassVar[bool] = False  # whether standard errors default to the sandwich estimator
    has_outcome_intervals: ClassVar[bool] = True
    has_outcome_sampler: ClassVar[bool] = False  # whether `draw_outcomes` is defined
    has_bounded_score: ClassVar[bool] = False  # whether an outlying response has limited influence
    # Whether profiled parameters absorb the intercept, and whether they absorb the fixed effects.
    absorbs_intercept: ClassVar[bool] = False
    is_stratified: ClassVar[bool] = False
    # Whether `likelihood` conditions on fixed effects, and whether it integrates out random ones.
    has_conditional_likelihood: ClassVar[bool] = False
    has_marginal_likelihood: ClassVar[bool] = False
    # The name and range of a positive field that sets the variance. Unless it is ``given`` in the
    # loss's text, it is estimated by maximum likelihood.
    nuisance_name: ClassVar[str] = ""
    nuisance_bounds: ClassVar[tuple[float, float]]
    has_scale: ClassVar[bool] = False  # whether `fit_scale` estimates that field instead
    has_orthogonal_nuisance: ClassVar[bool] = True  # whether its error is independent of eta's
    overdispersion_advice = "Look for an omitted covariate or grouping, or for excess zeros."
    given: bool = field(default=False, kw_only=True)

    @classmethod
    def from_text(cls, argument: str | None, text: str) -> Self:
        """Build the loss from ``argument``, the part of ``text`` in parentheses."""
        if argument is None:
            return cls()
        if not cls.nuisance_name:
            raise ConfigError(f"the loss {cls.name} takes no parameter, but got {text!r}")
        value, (low, high) = parse_number(argument), cls.nuisance_bounds
        if not low <= value <= high:
            raise ConfigError(
                f"{cls.name} takes no number, or one between {low:g} and {high:g} as in "
                f"'{cls.name}(0.5)', not {text!r}"
            )
        return cls(given=True).with_nuisance(value)

    def __str__(self) -> str:
        value = getattr(self, self.nuisance_name, np.nan)
        digits = 15 if self.given else _NUISANCE_DIGITS
        return self.name if np.isnan(value) else f"{self.name}({value:.{digits}g})"

    @property
    def min_score_variance(self) -> float:
        """A lower bound on the variance of the score, which an estimated scale implies."""
        return 0.0

    @property
    def eta_unit(self) -> float:
        """A change in ``eta`` over which the curvature changes appreciably."""
        return 1.0

    @property
    def is_quadratic(self) -> bool:
        """Whether the least squares model of the loss is exact."""
        return self.strategy is Strategy.LEAST_SQUARES

    @property
    def quantile_level(self) -> float | None:
        """The level of the quantile that ``eta`` estimates, or None if the loss is smooth."""
        return None

    @property
    def estimated_nuisance(self) -> tuple[float, ...]:
        """The values of the nuisance parameters that are estimated from the data."""
        return (getattr(self, self.nuisance_name),) if self.nuisance_name and not self.given else ()

    def with_nuisance(self, *values: float) -> Self:
        """Return the loss whose ``estimated_nuisance`` is ``values``."""
        return replace(self, **dict(zip([self.nuisance_name], values)))  # type: ignore[arg-type]

    def evaluate_response(self, node: Node, evaluator: Evaluator) -> Array:
        """Return the response ``node`` on the rows of ``evaluator``, as numbers."""
        return evaluate_response(node, evaluator)

    def bind_response(self, design: Design, sample: Sample) -> tuple[Self, Array]:
        """Return the loss with what it must know about ``sample``, and the response ``y``."""
        if is_survival_response(design.graph.response):
            raise ConfigError(f"the response {design.graph.response} needs loss='cox', not {self}")
        return self, sample.response

    def profile(self, y: Array, eta: Array, weights: Array) -> Self:
        """Return the loss whose profiled parameters are optimal at ``eta``; see `ProfiledLoss`."""
        return self

    def get_state(self) -> LossState:
        """Return the fitted values that a saved model stores besides the text of the loss."""
        return {}

    def with_state(self, state: LossState) -> Self:
        """Return the loss with the ``state`` that `get_state` returned."""
        return self

    @property
    def parameter_count(self) -> int:
        """The number of estimated parameters that AIC adds to those of ``eta``."""
        return len(self.estimated_nuisance)

    def compute_nuisance_derivatives(self, y: Array, eta: Array) -> Array | None:
        """Return the score in the nuisance parameter, and minus its derivatives in that parameter
        and in ``eta``, ``(3, row_count)``; or None if the parameter is at a bound.
        """
        return None

    def estimate_nuisance(self, compute_log_likelihood: Callable[[Self], float]) -> Self:
        """Return the loss with the nuisance parameter that maximizes ``compute_log_likelihood``."""
        result = minimize_scalar(
            lambda log_value: -compute_log_likelihood(self.with_nuisance(np.exp(log_value))),
            bounds=np.log(self.nuisance_bounds),
            options={"xatol": _LOG_NUISANCE_ATOL},
        )
        return self.with_nuisance(float(f"{np.exp(result.x):.{_NUISANCE_DIGITS}g}"))

    def fit_scale(self, y: Array, eta: Array, weights: Array, edf: float = 0.0) -> Self:
        """Return the loss with any scale estimated from ``y`` at ``eta``, a fit that used ``edf``
        degrees of freedom.
        """
        return self

    def find_invalid_responses(self, y: Array) -> tuple[Array, str]:
        """Return the mask of ``y`` outside the support, and a description of the support."""
        return np.zeros(len(y), dtype=bool), "finite"

    def compute_boundary_sign(self, y: Array) -> Array:
        """Return 1 or -1 where ``y`` is fitted exactly only at ``eta`` = +inf or -inf; else 0."""
        low, high = self.link.range
        return (y == high).astype(int) - (y == low)

    def find_diverging_rows(self, y: Array, step: Array, threshold: float) -> Array:
        """Return the rows that are separated if IRLS's ``step`` at convergence is above ``threshold``."""
        return self.compute_boundary_sign(y) * step > threshold

    def compute_residuals(self, y: Array, eta: Array) -> Array:
        """Return the residuals of ``y`` at ``eta`` on the scale of the response."""
        return y - self.link.mean(eta)[0]

    def get_trial_counts(self, y: Array, weights: Array) -> Array | None:
        """Return ``n`` such that the nominal variance of ``y`` is ``V(mean) / n``, if it has one.

        The ``weights`` of proportions and rates are their trials and exposures. Those of binary
        responses and counts are relative, so ``n`` is one.
        """
        return None

    def count_observations(self, y: Array, weights: Array) -> Array:
        """Return the observations in each row of ``y``: a proportion's trials, or else one."""
        return np.ones(len(y))

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        """Return the unit deviances of ``y`` at ``eta``, which are nonnegative."""
        raise NotImplementedError

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        """Return the score ``-d(deviance / 2)/d(eta)`` and the curvature ``-d(score)/d(eta)``."""
        raise NotImplementedError

    def compute_observed_curvature(self, y: Array, eta: Array) -> Array:
        """Return the exact curvature at ``eta``, which is negative where the loss is not convex."""
        return self.compute_derivatives(y, eta)[1]

    def compute_majorizer(self, y: Array, eta: Array) -> Array | None:
        """Return the curvature of a quadratic upper bound that is tangent at ``eta``, if any."""
        return None

    def compute_std_err_factor(self, y: Array, eta: Array, edf: float) -> float:
        """Return the small-sample factor on standard errors of a fit ``eta`` with ``edf``."""
        return 1.0

    def build_working_values(
        self, eta: Array, weights: Array, score: Array, curvature: Array
    ) -> WorkingValues:
        """Return the working response ``eta + score / curvature`` and the working weights.

        ``weights`` are the prior weights. The floor on ``curvature`` preserves each row's weighted
        residual, which is its score, so it changes the steps of IRLS but not their limit.
        """
        floor = max(_MIN_CURVATURE * (weights @ curvature) / weights.sum(), TINY)
        curvature = np.maximum(curvature, floor)
        if not self.link.is_identity:
            curvature = np.maximum(curvature, np.abs(score) / _MAX_WORKING_RESIDUAL)
        return WorkingValues(eta + score / curvature, weights * curvature, curvature)

    def compute_information(self, y: Array, eta: Array, iid: bool = False) -> tuple[Array, Array]:
        """Return the score and Fisher information at ``eta``; ``iid`` assumes one error
        distribution.
        """
        return self.compute_derivatives(y, eta)

    def uses_t(self, cov_type: str) -> bool:
        """Return whether tests under ``cov_type`` use the t and not the normal distribution."""
        return False

    def compute_pearson_squares(self, y: Array, eta: Array) -> Array:
        """Return the squared Pearson residuals of ``y`` at ``eta``, under unit weights."""
        score, information = self.compute_information(y, eta)
        return np.asarray(score**2 / np.maximum(information, TINY))

    def compute_variance_slope(self, eta: Array) -> Array:
        """Return ``d log V(mean) / d eta``, which determines the skewness of the score."""
        return np.zeros(len(eta))

    def absorb_offset(self, weights: Array, offset: Array) -> Array:
        """The weights, up to a constant factor, of the equivalent model without an ``offset``."""
        return weights

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        """Return the log-likelihood of ``y`` at ``eta``, or NaN if there is no closed form."""
        return np.nan

    def compute_count_cdf(self, counts: Array, eta: Array, trials: Array) -> Array | None:
        """Return ``P(Y <= counts)`` and ``P(Y > counts)`` ``(2, row_count)`` for the total ``Y`` of
        ``trials`` responses at ``eta``, or None if the distribution is not discrete.
        """
        return None

    def compute_outcome_tails(self, y: Array, eta: Array) -> Array | None:
        """Return the lower and upper tail probabilities ``(2, 2, row_count)`` at each end of the
        interval of outcomes that ``y`` stands for, or None unless ``y`` is a code for one.
        """
        return None

    def draw_counts(
        self, means: Array, trials: Array, dispersion: float, rng: np.random.Generator
    ) -> Array:
        """Draw the totals of ``trials`` ``(row_count, 1)`` responses with ``means`` ``(row_count,
        draw_count)`` and Pearson's ``dispersion``, if `get_trial_counts` is defined.
        """
        raise NotImplementedError

    def draw_outcomes(self, eta: Array, rng: np.random.Generator) -> Array:
        """Draw a response at each of ``eta`` ``(row_count, draw_count)``."""
        raise NotImplementedError

    def approximate_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        """Return a finite approximation of `fit_intercept` in closed form, as a starting value."""
        mean, (low, high) = np.average(y, weights=weights), self.link.range
        if not low < mean < high:
            mean = np.clip(mean, low + _MEAN_MARGIN, high - _MEAN_MARGIN)
        offset_mean = np.average(self.link.mean(offset)[0], weights=weights)
        return float(self.link.compute_eta(mean) - self.link.compute_eta(offset_mean))

    def compute_initial_eta(self, y: Array, null_eta: Array, share: float) -> Array | None:
        """Return a start for IRLS with ``share`` of ``y`` in its mean, or None if ``null_eta``, the
        intercept plus the offset, is adequate.
        """
        return None

    def fit_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        """Return the intercept that minimizes the weighted loss of ``y`` given ``offset``."""
        if self.is_mean_sufficient and not np.ptp(offset):
            y = np.average(y, weights=weights, keepdims=True)
            offset, weights = offset[:1], np.ones(1)

        def sum_scores(intercept: float) -> float:
            return float(weights @ self.compute_derivatives(y, intercept + offset)[0])

        center = -float(np.median(offset))
        low, high = center - _MAX_ETA, center + _MAX_ETA
        if sum_scores(low) <= 0 or sum_scores(high) >= 0:  # all y at a boundary
            return low if sum_scores(low) <= 0 else high
        return float(brentq(sum_scores, low, high, maxiter=1000))


def is_count(values: Array) -> bool:
    """Return whether ``values`` ``(row_count,)`` are integers, of which one is positive."""
    return bool(np.abs(values - values.round()).max() < _INTEGER_ATOL and values.max() > 0.5)


def parse_number(text: str | None) -> float:
    """Parse ``text`` as an unsigned decimal number, or return NaN."""
    match = text and re.fullmatch(r"\s*\d*\.?\d+(e[-+]?\d+)?\s*", text)
    return float(text) if text and match else np.nan
