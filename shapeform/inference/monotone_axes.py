"""The covariates in which the whole prediction is monotone, and a fixed grid along each."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.locations import get_locations
from shapeform.data.design import Design, Inputs
from shapeform.design.predictor import FittedTerm, Predictor
from shapeform.formula import TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.covariance.direction_violation import (
    DirectionViolation,
    compute_envelope_distances,
)

_UNIFORM_COUNT = 18  # evenly spaced grid points, beside the quantiles and their midpoints
_OUTER_DISTANCES = np.array([0.05, 0.15, 0.4, 1, 3, 10])  # beyond the data, relative to its range
_BREAKPOINT_RTOL = 1e-9  # relative to the range: the distance of grid points from a jump
_VIOLATION_PROBABILITIES = np.linspace(0, 1, 21)  # quantiles at which violations are estimated
_VIOLATION_ALPHA = 0.05  # the level of the half-width that bounds a violation


@dataclass(frozen=True)
class MonotoneAxis:
    """The covariate ``index`` of ``term``, along which the prediction has the sign ``direction``.

    ``quantiles`` are those of its training values. ``is_additive`` says that it has no interaction.
    ``locations`` are those of point conditions, where the band may have no width.
    """

    term_index: int
    term: FittedTerm
    index: int
    direction: int
    is_additive: bool
    quantiles: Array
    locations: list[float]

    @cached_property
    def grid(self) -> Array:
        """The points at which this axis is searched alone."""
        midpoints = (self.quantiles[1:] + self.quantiles[:-1]) / 2
        return np.union1d(self.build_grid(_UNIFORM_COUNT), midpoints)

    def build_grid(self, uniform_count: int) -> Array:
        """Return sorted points over and beyond the training range, of which ``uniform_count`` are
        evenly spaced, and on both sides of each jump.
        """
        quantiles, span = self.quantiles, np.ptp(self.quantiles)
        low, high = quantiles[0], quantiles[-1]
        points = [quantiles, np.linspace(low, high, uniform_count), np.array(self.locations)]
        points += [low - span * _OUTER_DISTANCES, high + span * _OUTER_DISTANCES]
        if self.term.ranges.shape[1] == 1:
            breakpoints = np.concatenate([f.get_breakpoints() for f in self.term.functions])
            points += [breakpoints + side * _BREAKPOINT_RTOL * span for side in (-1, 1)]
        return np.unique(np.concatenate(points))

    def order_grid(self, sign: int, values: Array) -> tuple[Array, Array]:
        """Return `grid` in the order in which ``sign`` times the prediction increases, and the
        number of its points that precede each of ``values``.
        """
        order = sign * self.direction
        grid = self.grid[::order]
        return grid, np.searchsorted(order * grid, order * values, side="right")

    def build_covariates(self, values: Array, x: Array | None = None) -> Array:
        """Return the covariates ``x``, by default the means, with ``values`` on this axis.

        Without an interaction the other covariates cancel in differences, so ``x`` is ignored.
        """
        use_means = x is None or self.is_additive
        covariates = np.tile(self.term.ranges[1], (len(values), 1)) if use_means else np.array(x)
        covariates[:, self.index] = values
        return covariates

    def is_identified(self, covariance: CoefficientCovariance) -> bool:
        """Return whether ``covariance`` identifies the change along this axis at every level."""
        levels = np.repeat(np.arange(len(self.term.functions)), 2)
        x = self.build_covariates(np.resize(self.quantiles[[0, -1]], len(levels)))
        matrix = covariance.basis.build_term_matrix(self.term_index, x, levels)
        return bool(covariance.is_identified(matrix[1::2] - matrix[::2]).all())


def get_direction(design: Design, term: TermSpec, index: int) -> int:
    """Return the direction of the whole prediction in the covariate ``index`` of ``term``.

    It is 0 if none is declared, or if other expressions read all of the covariate's columns.
    """
    others = design.graph.expressions + ([design.offset] if design.offset else [])
    others.remove(term.covariates[index])
    is_separate = set(get_input_columns(term.covariates[index])) - set(get_input_columns(*others))
    return term.direction[index] if is_separate and index < len(term.direction) else 0


def find_monotone_axes(
    design: Design, predictor: Predictor, quantiles: dict[int, Array]
) -> list[MonotoneAxis]:
    """Return the monotone covariates of ``predictor``, given their ``quantiles`` by term index."""
    axes = []
    for term_index, fitted in predictor.terms.items():
        term = design.graph.terms[term_index]
        assert isinstance(term, TermSpec)
        has_order = term.traits.limits_order or term.traits.has_total_shape
        is_additive = len(term.covariates) == 1 or (has_order and term.s == 1)
        for index, values in enumerate(quantiles[term_index].T):
            if direction := get_direction(design, term, index):
                grid = values, get_locations(design, term.covariates[index])
                axes.append(MonotoneAxis(term_index, fitted, index, direction, is_additive, *grid))
    return axes


def estimate_violations(
    design: Design, inputs: Inputs, covariance: CoefficientCovariance, weights: dict[int, float]
) -> Iterator[DirectionViolation]:
    """Yield the violations of the declared directions by the unconstrained model of ``covariance``,
    times ``weights`` by term index. Other covariates are at their medians in the training ``inputs``.

    A remote row can make the estimate decrease by far more than the shape test would overlook. So a
    violation is at most the half-width for the change between the 5% and 95% quantiles.
    """
    for term_index, weight in weights.items():
        term, x = design.graph.terms[term_index], inputs.covariates[term_index]
        assert isinstance(term, TermSpec)
        directions = {j: d for j in range(x.shape[1]) if (d := get_direction(design, term, j))}
        codes = inputs.groups.get(term_index, np.zeros(len(x), dtype=int))
        for level in range(codes.max() + 1 if directions else 0):
            quantiles = np.quantile(
                x[codes == level], _VIOLATION_PROBABILITIES, axis=0, method="nearest"
            )
            for index, direction in directions.items():
                grid = np.unique(quantiles[:, index])
                points = np.tile(quantiles[len(quantiles) // 2], (len(grid), 1))
                points[:, index] = grid
                levels = np.full(len(grid), level)
                matrix = covariance.basis.build_term_matrix(term_index, points, levels)
                change = np.diff(matrix[np.searchsorted(grid, quantiles[[1, -2], index])], axis=0)
                (maximum,) = covariance.compute_half_widths(
                    change, change @ covariance.coefficients, np.zeros(1), _VIOLATION_ALPHA
                )
                distances = compute_envelope_distances(matrix @ covariance.coefficients, direction)
                if maximum > 0 and distances.any():  # ``maximum`` is NaN if not identified
                    shifts = weight * np.minimum(distances, maximum)
                    yield DirectionViolation(term_index, index, level, grid, shifts)
