"""Standard errors for the slopes and breakpoints of a ``maxmin`` term of one covariate.

They are those of nonlinear least squares: the line's Jacobian replaces the term in the
unconstrained model, so they reflect the loss, the covariance type and the other terms. The residual
sum of squares is far from quadratic in a breakpoint, so breakpoints get profile intervals.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from shapeform.arrays import TINY, Array
from shapeform.constraints.cutting_planes import Equations
from shapeform.data.dates import ColumnType
from shapeform.data.design import Inputs
from shapeform.design.predictor import FittedTerm
from shapeform.formula import TermSpec
from shapeform.inference.covariance.sandwich import compute_covariance_factor
from shapeform.inference.equality_restrictions import build_restriction_matrix
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.linalg.penalized_least_squares import whiten_equalities
from shapeform.terms.maxmin import MaxMinFunction
from shapeform.tolerances import RANK_RTOL

_ALPHA = 0.05  # the summary reports 95% intervals
_FRACTIONS = np.append(0, np.geomspace(1e-4, 1, 64))  # fractions of the distance to the neighbor


_Lines = list[MaxMinFunction]


@dataclass(frozen=True)
class LineErrors:
    """Standard errors of one line's slopes and breakpoints, from left to right.

    ``lower`` and ``upper`` are the breakpoints' confidence limits. ``critical_value`` is the t
    quantile for the slopes' intervals.
    """

    slope_errors: Array
    breakpoint_errors: Array
    lower: Array
    upper: Array
    critical_value: float

    def to_frame(self, line: MaxMinFunction, direction: int, covariate: ColumnType) -> pd.DataFrame:
        """Return a row for each segment of ``line``: intervals for its slope, clipped to the sign
        ``direction``, and for its right breakpoint, in the units of ``covariate``.
        """
        slopes, margins = line.segment_slopes(), self.critical_value * self.slope_errors
        floor = 0 if direction > 0 else -np.inf
        ceiling = 0 if direction < 0 else np.inf
        columns = self.breakpoint_errors, self.lower, self.upper
        errors, lower, upper = (np.append(column, np.nan) for column in columns)
        difference_type = ColumnType("durations") if covariate.is_time else covariate
        return pd.DataFrame(
            {
                "slope_std_err": self.slope_errors,
                "slope_ci_lower": np.clip(slopes - margins, floor, ceiling),
                "slope_ci_upper": np.clip(slopes + margins, floor, ceiling),
                "to_std_err": difference_type.decode_values(errors),
                "to_ci_lower": covariate.decode_values(lower),
                "to_ci_upper": covariate.decode_values(upper),
            }
        )


def get_broken_lines(term: TermSpec, fitted: FittedTerm) -> list[MaxMinFunction]:
    """Return each level's line in ``fitted`` if ``term`` is a univariate ``maxmin`` fitted to all
    rows without truncation; otherwise an empty list.
    """
    if not (term.traits.is_nonconvex and len(term.x) == 1 and not term.is_exclusive):
        return []
    return [function for function in fitted.functions if isinstance(function, MaxMinFunction)]


def compute_line_errors(
    model: UnconstrainedModel,
    term_index: int,
    lines: _Lines,
    cov_type: str,
    equalities: Sequence[Equations],
) -> tuple[LineErrors, ...]:
    """Return the errors of the ``lines`` of term ``term_index`` in ``model``, one for each level,
    under ``cov_type`` and ``equalities``. Unidentified parameters get NaN.
    """
    inputs, clusters = model.bound_model.inputs, model.working.sample.clusters
    x = inputs.covariates[term_index]
    indicators, columns = _build_columns(inputs, term_index, lines)
    regression = model.fit_regression(indicators[:, 1:], *columns, excluded_term=term_index)
    basis = _build_restrictions(model, regression, term_index, lines, equalities)
    unrestricted = _compute_errors(regression, regression, cov_type)
    errors = _compute_errors(regression, regression.restrict(basis, np.zeros(len(basis))), cov_type)
    unrestricted[regression.design.residualizer.compute_null_space().any(axis=1)] = np.nan
    errors[np.isnan(unrestricted)] = np.nan
    # The residual standard deviations at which classical errors would equal these.
    sigmas = unrestricted / np.linalg.norm(regression.design.to_unpenalized, axis=1).clip(TINY)
    df = regression.df if clusters is None else clusters.max()
    critical = float(stdtrit(df, 1 - _ALPHA / 2))

    # The lines' parameters come last, and each line has its slopes before its steps.
    widths = [block.shape[1] for block in columns]
    parameters = np.split(np.arange(len(errors))[-sum(widths) :], np.cumsum(widths)[:-1])
    results = []
    for code, line in enumerate(lines):
        jumps = np.abs(np.diff(line.segment_slopes()))
        slopes, steps = np.split(parameters[code], [len(jumps) + 1])
        mask, others = indicators[:, [code]], columns[:code] + columns[code + 1 :]
        linear = (x - line.center) * mask
        base = model.fit_regression(indicators[:, 1:], *others, linear, excluded_term=term_index)
        profile = _Profile(base, x, mask, line.get_breakpoints())
        limits = [profile.find_interval(k, critical * sd) for k, sd in enumerate(sigmas[steps])]
        lower, upper = np.reshape(limits, (-1, 2)).T
        # A step's coefficient is the breakpoint's displacement times the jump in slope.
        results.append(LineErrors(errors[slopes], errors[steps] / jumps, lower, upper, critical))
    return tuple(results)


def _compute_errors(
    regression: PenalizedRegression, restricted: PenalizedRegression, cov_type: str
) -> Array:
    """Return the unpenalized coefficients' standard errors under the ``restricted`` covariance."""
    return np.linalg.norm(
        regression.design.to_unpenalized @ compute_covariance_factor(restricted, cov_type), axis=1
    )


def _build_columns(inputs: Inputs, index: int, lines: _Lines) -> tuple[Array, list[Array]]:
    """Return the level indicators ``(pattern_count, level_count)`` and each line's Jacobian."""
    x = inputs.covariates[index]
    codes = inputs.groups.get(index, np.zeros(len(x)))
    indicators = codes[:, None] == np.arange(len(lines))
    return indicators, [_build_jacobian(f, x) * indicators[:, [i]] for i, f in enumerate(lines)]


def _build_restrictions(
    model: UnconstrainedModel,
    regression: PenalizedRegression,
    term_index: int,
    lines: list[MaxMinFunction],
    equalities: Sequence[Equations],
) -> Array:
    """Return an orthonormal row basis of the directions that ``equalities`` fix."""
    blocks = [np.zeros((0, len(regression.estimate)))]
    for equations in equalities:
        indicators, columns = _build_columns(equations.inputs, term_index, lines)
        extra = equations.weights @ np.hstack([indicators[:, 1:], *columns])
        features = build_restriction_matrix(equations, model.model_matrix)
        blocks.append(model.map_to_coordinates(regression, features, extra, term_index))
    matrix = np.vstack(blocks)
    identity = np.eye(matrix.shape[1])  # the covariance factor of the coordinates
    return whiten_equalities(matrix, identity, identity[:, :0])[1]


class _Profile:
    """The profile residual sum of squares of one breakpoint, with all else re-estimated.

    ``base`` is the regression in which the line, on the patterns ``mask``, has no breakpoint.
    """

    def __init__(
        self, base: PenalizedRegression, x: Array, mask: Array, breakpoints: Array
    ) -> None:
        self.base, self.x, self.mask, self.breakpoints = base, x, mask, breakpoints
        self.weights = np.bincount(base.pattern_index, base.weights)[:, None]
        self.scores = np.bincount(base.pattern_index, np.sqrt(base.weights) * base.residual)
        self.basis = basis = np.hstack([self._build_hinges(breakpoints), (x > breakpoints) * mask])
        self.gram = basis.T @ self._residualize(basis) if len(breakpoints) else np.zeros((0, 0))

    def find_interval(self, k: int, threshold: float) -> list[float]:
        """Return where moving breakpoint ``k`` adds ``threshold**2``, within its neighbors."""
        if np.isnan(threshold):
            return [np.nan, np.nan]
        observed, start = self.x[self.mask], self.breakpoints[k]
        bounds = np.concatenate([[observed.min()], self.breakpoints, [observed.max()]])
        limits = []
        for bound in bounds[[k, k + 2]]:
            knots = start + _FRACTIONS * (bound - start)
            gains = self._compute_gains(k, knots)
            statistics = np.sqrt((gains[0] - gains).clip(0))
            last = np.flatnonzero(statistics <= threshold)[-1]
            bracket = slice(last, last + 2)
            limits.append(float(np.interp(threshold, statistics[bracket], knots[bracket])))
        return limits

    def _compute_gains(self, k: int, knots: Array) -> Array:
        """Return the sum of squares that a hinge at each knot explains, given other breakpoints."""
        # Each breakpoint has two basis columns: a hinge, and a step that linearizes its shift.
        others = np.arange(len(self.gram)) % len(self.breakpoints) != k
        hinges = self._build_hinges(knots)
        residual = self._residualize(hinges)
        cross = (self.basis.T @ residual)[others]
        coefficients = np.linalg.lstsq(self.gram[np.ix_(others, others)], cross)[0]
        # Each hinge's score and squared norm, with the other breakpoints projected out.
        scores = self.scores @ hinges - (self.scores @ self.basis)[others] @ coefficients
        norms = np.einsum("ij,ij->j", hinges, residual) - np.einsum("ij,ij->j", cross, coefficients)
        return scores**2 / np.where(norms > RANK_RTOL * norms.max(), norms, np.inf)

    def _build_hinges(self, knots: Array) -> Array:
        return (self.x - knots).clip(0) * self.mask / np.ptp(self.x)

    def _residualize(self, columns: Array) -> Array:
        """Return the weighted residuals of ``columns`` from the base regression."""
        return self.weights * self.base.design.residualize(columns)


def _build_jacobian(line: MaxMinFunction, x: Array) -> Array:
    """Return the Jacobian: a ramp for each slope, then a unit step for each breakpoint."""
    breakpoints = line.get_breakpoints()
    low, high = np.append(-np.inf, breakpoints), np.append(breakpoints, np.inf)
    ramps = x.clip(low, high) - line.center.clip(low, high)
    return np.hstack([ramps, x > breakpoints])
