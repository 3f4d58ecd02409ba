"""The columns of each level's deviation from the common curve of a ``pooled`` term.

A deviation is a random intercept plus a cubic spline in each covariate, with a random coefficient
for each column. The first column of a covariate is a line in its ranks. The others are the
principal components of a random walk in the B-spline coefficients (Eilers and Marx, 1996), so one
variance for all of them is a smoothness prior. All have mean zero on the training rows.

The common curve has the same knots. With more, a level could not cancel its features, and so could
not be flat where the common curve is steep.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import BSpline

from shapeform.arrays import Array
from shapeform.data.expressions import States
from shapeform.errors import DataError
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula.cycles import get_periods
from shapeform.formula.graph import KnotSpacing, Random

# The default interior knot count is the cube root of the row count, within these limits. The
# covariates of a term share the upper ones, because the cost of a level is cubic in its columns.
_MIN_KNOTS, _MAX_DEFAULT_KNOTS, _MAX_KNOTS = 6, 14, 40


@dataclass(frozen=True)
class DeviationBasis:
    """The vector-valued ``spline`` of the columns for covariate ``axis`` of the shaped ``term`` at
    ``term_index``. The first ``line_count`` columns are lines.
    """

    term_index: int
    term: TermSpec
    axis: int
    spline: BSpline
    line_count: int

    @property
    def breaks(self) -> Array:
        """The distinct knots, from the minimum to the maximum of the covariate."""
        return np.asarray(self.spline.t[self.spline.k : -self.spline.k])

    @property
    def size(self) -> int:
        return int(self.spline.c.shape[1])

    @property
    def has_tangents(self) -> bool:
        """Whether the columns extrapolate by their tangents or as constants, as ``term`` does."""
        return self.axis >= len(self.term.x) or bool(self.term.curvature[self.axis])

    def evaluate_columns(self, covariates: Mapping[int, Array]) -> Array:
        """Return the columns ``(row_count, size)`` at ``covariates``, keyed by term index."""
        x = covariates[self.term_index][:, self.axis]
        clipped = np.clip(x, *self.breaks[[0, -1]])
        columns = self.spline(clipped)
        if self.has_tangents and (x != clipped).any():
            columns += (x - clipped)[:, None] * self.spline(clipped, 1)
        return np.asarray(columns)


def get_deviation_bases(
    graph: ModelGraph, deviation: Random, states: States
) -> list[DeviationBasis]:
    """Return the bases of the columns after the intercept of ``deviation``, from ``states``."""
    bases = []
    for index, term in graph.get_pooled_terms(deviation).items():
        for axis, state in enumerate(states[term.label]["deviations"]):
            spline = BSpline(np.array(state["knots"]), np.array(state["columns"]), state["degree"])
            bases.append(DeviationBasis(index, term, axis, spline, state["lines"]))
    return bases


def label_prior_groups(bases: Sequence[DeviationBasis]) -> list[int]:
    """Return a positive label for the intercept and each column of ``bases``. A covariate's line
    has its own, as has the first component under a curvature. Its other columns share one.
    """
    labels = [1]
    for basis in bases:
        has_curvature = basis.axis < len(basis.term.x) and basis.term.curvature[basis.axis] != 0
        separate_count = basis.line_count + has_curvature
        labels += [labels[-1] + 1 + min(column, separate_count) for column in range(basis.size)]
    return labels


def get_pooled_breaks(term: TermSpec, states: States) -> tuple[Array, ...]:
    """Return the distinct knots of each covariate of the pooled ``term``, from ``states``."""
    splines = states[term.label]["deviations"]
    return tuple(np.array(s["knots"][s["degree"] : -s["degree"]]) for s in splines)


def learn_deviation_state(term: TermSpec, x: Array) -> dict[str, Any]:
    """Return the entry of ``Design.states`` for the pooled ``term``, from its training covariates
    ``x`` ``(row_count, covariate_count)``.
    """
    count = max(min(round(len(x) ** (1 / 3)), _MAX_DEFAULT_KNOTS // len(term.x)), _MIN_KNOTS)
    rules = term.spacing or (KnotSpacing("knots", count),) * len(term.x)
    rules += (KnotSpacing("knots", 0),) * len(term.z)
    states = []
    for values, rule, period in zip(x.T, rules, get_periods(term.covariates)):
        breaks = _select_breaks(np.unique(values), rule)
        if len(breaks) - 2 > (limit := _MAX_KNOTS // len(term.x)):
            raise DataError(
                f"{term.label} has {len(breaks) - 2:,} knots; with pooled the limit is {limit}"
            )
        spline = (
            _build_periodic_spline(period, len(breaks) + 2) if period else _build_spline(breaks)
        )
        columns = spline.c - spline(values).mean(axis=0)
        state = {"knots": spline.t.tolist(), "columns": columns.tolist(), "degree": int(spline.k)}
        states.append(state | {"lines": int(not period)})
    return {"deviations": states}


def _select_breaks(values: Array, rule: KnotSpacing) -> Array:
    """Return the knots of ``rule`` for the sorted distinct ``values``, with both ends."""
    if len(values) == 1:  # binding the term reports a constant covariate
        return np.append(values, values + abs(values) + 1)
    if len(values) == 2 or rule.rule == "all":
        return values
    if rule.rule == "bins":
        return np.linspace(values[0], values[-1], rule.count + 1)
    # Few values also get a knot between each pair, so that a shape can follow a sharp change.
    return np.quantile(values, np.linspace(0, 1, min(rule.count + 2, 2 * len(values) - 1)))


def _build_spline(breaks: Array) -> BSpline:
    degree = 3 if len(breaks) > 2 else 1
    ranks = np.pad(np.linspace(0, 1, len(breaks)), degree - 1, mode="edge")
    line = np.convolve(ranks, np.ones(degree) / degree, "valid")  # the Greville abscissae
    walk = np.tri(len(line), len(line) - 1, -1) * np.sqrt(np.diff(line))
    null_space = np.column_stack([np.ones(len(line)), line])
    walk -= null_space @ np.linalg.lstsq(null_space, walk)[0]
    columns = np.column_stack([line / line.std(), _compute_components(walk, len(line) - 2)])
    return BSpline(np.pad(breaks, degree, mode="edge"), columns, degree)


def _build_periodic_spline(period: float, interval_count: int) -> BSpline:
    identity, knots = np.eye(interval_count), np.arange(-3, interval_count + 4) / interval_count
    walk = np.linalg.pinv(np.roll(identity, 1, axis=1) - identity)
    columns = _compute_components(walk, interval_count - 1)
    return BSpline(period * knots, np.vstack([columns, columns[:3]]), 3)


def _compute_components(factor: Array, count: int) -> Array:
    """Return ``count`` principal components of the covariance ``factor @ factor.T``, scaled so that
    the first has mean square one.
    """
    vectors, std, _ = np.linalg.svd(factor, full_matrices=False)
    return np.asarray(vectors[:, :count] * std[:count] / std[0] * np.sqrt(len(factor)))
