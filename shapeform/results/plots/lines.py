"""Compute the curves or slopes of a term along one covariate, with confidence bands."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.locations import get_locations
from shapeform.inference.covariance.direction_violation import sum_shifts
from shapeform.inference.monotone_axes import get_direction
from shapeform.inference.monotone_bands import monotonize_limits
from shapeform.inference.simultaneous_bands import compute_simultaneous_critical_value
from shapeform.results.plots.view import TermView

_GRID_SIZE = 300
_SLICE_QUANTILES = (0.1, 0.5, 0.9)
_STEP = 1e-6  # of the axis range: the width of a difference quotient
_CHORD_RTOL = 1e-9  # rounding error of subtracting a chord, relative to a column's norm


@dataclass(frozen=True)
class Line:
    """A curve's ``estimate``, band ``lower`` to ``upper`` and ``extrapolated`` mask on ``grid``.

    All are ``(point_count,)``. ``chord`` is the line subtracted if the slope is not identified.
    """

    label: str
    grid: Array
    estimate: Array
    lower: Array
    upper: Array
    extrapolated: Array
    chord: Array | None


@dataclass(frozen=True)
class Section:
    """The term of ``view`` along covariate ``j``, and the covariates ``interacting`` with it."""

    view: TermView
    j: int
    interacting: list[int]

    @property
    def sliced(self) -> list[int]:
        """The covariate that differs between the lines, unless the levels of ``by=`` do."""
        term = self.view.term
        return [] if term.levels or term.term.pooled_by else self.interacting[:1]

    @property
    def fixed(self) -> list[int]:
        return self.interacting[len(self.sliced) :]

    def compute_lines(self, slopes: bool) -> list[Line]:
        """Return the curves, or their ``slopes``, for each ``by=`` level or slice."""
        view = self.view
        if not self.sliced:
            levels = range(len(view.term.estimate.functions))
            return [
                self._compute_line(view.format_level(level), level, {}, slopes) for level in levels
            ]
        (k,) = self.sliced
        values = np.unique([view.get_quantile(q)[k] for q in _SLICE_QUANTILES])
        if level_count := view.count_levels(k):
            values = np.arange(level_count)
        elif len(values) == 1:
            values = view.build_grid(k, 2)
        return [self._compute_line(view.format_setting(k, x), 0, {k: x}, slopes) for x in values]

    def _compute_line(self, label: str, level: int, fixed: dict[int, Array], slopes: bool) -> Line:
        view, cov = self.view, self.view.state.covariance
        grid = self._build_grid()
        points = np.concatenate([grid, *self._build_stencil(grid, level)]) if slopes else grid
        effects, matrix = self._evaluate(view.build_points({self.j: points} | fixed), level)
        chord, endpoints = None, [0, len(grid) - 1]
        if not cov.is_identified(np.diff(matrix[endpoints], axis=0))[0]:
            # The slope is not identified, so plot the deviation from the chord.
            fraction = (points - grid[0]) / (grid[-1] - grid[0])
            weights, norms = np.column_stack([1 - fraction, fraction]), np.abs(matrix).max(axis=0)
            chord = weights[: len(grid)] @ effects[endpoints]
            effects = effects - weights @ effects[endpoints]
            matrix = matrix - weights @ matrix[endpoints]
            matrix[:, np.abs(matrix).max(axis=0) < _CHORD_RTOL * norms] = 0
        matrix, eta, effect_se = self._get_band_inputs(matrix, effects)
        clip = (
            view.clip_effects if chord is None else np.asarray
        )  # bounds apply only to predictions
        y, derivative = view.to_scale(clip(effects))
        if slopes:
            y, matrix = _differentiate(y, points), matrix * derivative[:, None]
            matrix = _differentiate(matrix.T, points).T
            eta, effect_se = _differentiate(np.array([eta, effect_se]) * derivative, points)
        # Between the data and a point constraint, use the support at the data's boundary.
        nearest = view.build_points({self.j: grid.clip(*view.build_grid(self.j, 2))} | fixed)
        outside = view.is_extrapolated(nearest, level, [self.j, *self.interacting])
        outside = view.mask_isolated(self.j, grid, outside)
        margin = self._get_half_width(matrix, eta, effect_se, outside)
        if slopes:
            return Line(label, grid, y, y - margin, y + margin, outside, chord)
        limits = np.array([effects - margin, effects + margin])
        if chord is None and (direction := self._get_direction()):
            index, codes = view.term_index, np.full(len(grid), level)
            x = view.build_points({self.j: grid} | fixed)
            violations = (violation for violation in cov.violations if violation.index == self.j)
            shifts = sum_shifts(violations, {index: x}, {index: codes}, len(grid))
            lower, upper = monotonize_limits(
                limits[0] - shifts[0], limits[1] + shifts[1], direction
            )
            monotone = np.array([np.minimum(lower, effects), np.maximum(upper, effects)])
            limits += cov.monotone_weight * (monotone - limits)
        lower, upper = (view.to_scale(clip(limit))[0] for limit in limits)
        return Line(label, grid, y, lower, upper, outside, chord)

    def _get_direction(self) -> int:
        """Return the declared direction of the plotted curve, or 0 if it has none."""
        term = self.view.term.term
        if self.view.is_centered:  # no other term is included
            return term.direction[self.j] if self.j < len(term.direction) else 0
        return get_direction(self.view.state.design, term, self.j)

    def _build_grid(self) -> Array:
        """Return a uniform grid over the data and the locations of point constraints."""
        if self.view.is_factor(self.j):
            return np.arange(len(self.view.term.covariate_levels[self.j]), dtype=float)
        endpoints = self.view.build_grid(self.j, 2)
        if self.view.is_binary(self.j):
            return endpoints
        node = self.view.term.term.covariates[self.j]
        extent = [*endpoints, *get_locations(self.view.state.design, node)]
        return np.linspace(min(extent), max(extent), _GRID_SIZE)

    def _build_stencil(self, grid: Array, level: int) -> tuple[Array, Array]:
        """Two points just above each grid point, or just below one at the end of the data.

        They exclude the grid point itself, where another term may jump.
        """
        view = self.view
        step = _STEP * (grid[-1] - grid[0])
        region = view.state.support.term_supports[view.term_index].regions[level]
        maxima = [grid[-1], view.get_quantile(1)[self.j], region.high[self.j]]
        is_maximum = (np.abs(grid[:, None] - maxima) <= 2 * step).any(axis=1)
        steps = np.where(is_maximum, -step, step)
        return grid + steps, grid + 2 * steps

    def _evaluate(self, x: Array, level: int) -> tuple[Array, Array]:
        others, other_matrix = self.view.evaluate_other_terms(x, level, [self.j], self.interacting)
        effects, matrix = self._center(x, level, other_matrix)
        return effects + others, matrix + other_matrix

    def _get_band_inputs(self, matrix: Array, effects: Array) -> tuple[Array, Array, Array]:
        """Return the band's model matrix, its fitted values and the level effects' errors."""
        view, cov = self.view, self.view.state.covariance
        term_only = matrix, effects, np.zeros(len(effects))
        if view.is_centered:
            return term_only
        prediction = matrix + view.mean_point[1], effects + view.mean_point[0]
        if levels := cov.random_levels:
            codes = np.repeat(view.random_codes, len(effects), axis=0)
            inputs = levels.split_contrasts(*prediction, levels.build_observed_dummies(codes))
        else:
            inputs = cov.split_fixed_effects(*prediction, np.zeros((len(effects), 0), dtype=int))
        # If the fixed effects leave the intercept unidentified, the band covers only the term.
        if cov.absorbed and (cov.levels is None or not cov.is_identified(inputs[0]).all()):
            return term_only
        if cov.thresholds and view.options.scale != "link":
            return cov.thresholds.split_predictions(*inputs, view.baseline + effects)
        return inputs

    def _center(self, x: Array, level: int, other_matrix: Array) -> tuple[Array, Array]:
        """Return the term's centered values and matrix. Additive covariates center separately."""
        view, cov = self.view, self.view.state.covariance
        effects, matrix = self._evaluate_term(x, level)
        if view.has_centered_columns:
            return effects, matrix
        if self.interacting or len(view.term.names) == 1 or view.term.levels:
            centered = matrix - cov.means * (cov.basis.term_indices == view.term_index)
            # If other terms absorb the level differences, each level is centered separately.
            if not view.term.levels or cov.is_identified(centered + other_matrix).any():
                return effects, centered
        values = view.quantiles[:, self.j]
        is_discrete = view.is_binary(self.j) or view.is_factor(self.j)
        midpoints = values if is_discrete else (values[1:] + values[:-1]) / 2
        reference, basis = self._evaluate_term(view.build_points({self.j: midpoints}), level)
        # The other covariates' columns must cancel exactly, or they would add variance.
        return effects - reference.mean(), matrix - matrix[0] - (basis - matrix[0]).mean(axis=0)

    def _evaluate_term(self, x: Array, level: int) -> tuple[Array, Array]:
        return self.view.evaluate(x, level), self.view.build_matrix(x, level)

    def _get_half_width(self, matrix: Array, eta: Array, effect_se: Array, outside: Array) -> Array:
        state, options = self.view.state, self.view.options
        cov, alpha = state.covariance, options.alpha
        if not options.simultaneous:
            return cov.compute_half_widths(matrix, eta, effect_se, alpha)
        factors = [np.column_stack([cov.compute_factor(matrix, eta), effect_se])[~outside]]
        df = cov.compute_df(matrix, effect_se)[~outside]
        critical = compute_simultaneous_critical_value(cov, factors, df, alpha, state.metadata.seed)
        return critical * np.hypot(cov.compute_se(matrix, eta), effect_se)


def _differentiate(values: Array, points: Array) -> Array:
    """Difference quotients along the last axis, which holds a grid and then its two stencils."""
    _, first, second = np.split(values, 3, axis=-1)
    _, start, stop = np.split(points, 3)
    return np.asarray((second - first) / (stop - start))
