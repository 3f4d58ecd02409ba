"""Separation oracle: find a constraint's maximum violation, with a bound over its whole domain.

The fit is a sum over groups of columns that do not interact, so each is maximized separately.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet

from shapeform.arrays import Array, Matrix
from shapeform.constraints.oracle import bernstein
from shapeform.constraints.oracle.partition import Partition, build_partition, list_summands
from shapeform.data.design import Inputs
from shapeform.design.bound_constraint import BoundConstraint
from shapeform.errors import format_list
from shapeform.terms.axes import make_grid_points
from shapeform.terms.base import PiecewiseStructure

MAX_POINTS = 3_000_000
# Relative to the response scale: the accuracy of a maximum, and the interpolation error.
_PEAK_RTOL, _REMAINDER_RTOL = 5e-9, 2e-8
_EDGE_OFFSET = 1e-10  # relative offset from an interval's edge, where the fit or slope may jump
_WIDTH_RTOL = 1e-12  # relative to a column's range; a narrower interval is a duplicate edge
_MAX_CANDIDATES = 2_000  # points per group, from which independent equalities are selected
_MAX_CUTS = 60  # per group and iteration
_LOOSE_RTOL = 0.02  # accuracy of secondary maxima, relative to the largest violation


@dataclass(frozen=True)
class Stencil:
    """``weights`` ``(constraints, points)`` combines the fitted values at ``inputs``."""

    inputs: Inputs
    weights: Matrix


@dataclass(frozen=True)
class Boxes:
    """Boxes over ``columns``, with ``start`` and ``size`` ``(boxes, columns)`` and a partition per
    column in ``partitions``. A factor level is a box of size zero.
    """

    columns: list[int]
    start: Array
    size: Array
    partitions: list[Partition | None]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(partition.degree + 1 if partition else 1 for partition in self.partitions)

    def make_points(self, base: Array, boxes: Array, coordinates: Array) -> Array:
        """Return copies of ``base`` moved to the local ``coordinates`` of each of ``boxes``."""
        points = np.tile(base, (len(boxes), 1))
        inside = np.clip(coordinates, _EDGE_OFFSET, 1 - _EDGE_OFFSET)
        points[:, self.columns] = self.start[boxes] + self.size[boxes] * inside
        return points

    def make_chebyshev_points(self, base: Array) -> Array:
        coordinates = make_grid_points(
            [bernstein.get_chebyshev_points(count - 1) for count in self.shape]
        )
        boxes = np.repeat(np.arange(len(self.start)), len(coordinates))
        return self.make_points(base, boxes, np.tile(coordinates, (len(self.start), 1)))


class SeparationOracle:
    """The oracle of ``constraint``. ``structures`` describes the shaped terms, by term index."""

    def __init__(
        self, constraint: BoundConstraint, structures: Mapping[int, PiecewiseStructure | None]
    ) -> None:
        self.constraint, domain = constraint, constraint.domain
        summands = list(list_summands(constraint, structures))
        linked, numeric = DisjointSet(), set()
        for summand in summands:
            columns = domain.get_column_indices(summand.nodes)
            functionals = constraint.get_functionals(summand.nodes)
            varying = sorted({j for r in functionals for j in columns - set(r.fixed_values)})
            along = {r.derivative_column for r in functionals}
            numeric |= {j for j in constraint.ranges if j in varying or j in along}
            for j in varying:
                linked.add(j)
                linked.merge(varying[0], j)
        with constraint.translate_row_errors():
            self.partitions = {j: build_partition(constraint, summands, j) for j in numeric}
        self.groups = [self._build_boxes(sorted(columns)) for columns in linked.subsets()]

    def build_stencil(self, points: Array) -> Stencil:
        """Return the stencil of the constraint's linear functionals at ``points`` ``(n,
        columns)``.
        """
        locations, weights = [points[:0]], [sparse.csr_array((len(points), 0))]
        for functional in self.constraint.functionals:
            moved, factors = functional.apply_fixed_values(points), np.ones((len(points), 1))
            if functional.derivative_column is not None:
                moved, factors = self.build_slope_weights(moved, functional.derivative_column)
            indptr = np.arange(len(points) + 1) * factors.shape[1]
            entries = (functional.weight * factors.ravel(), np.arange(factors.size), indptr)
            locations.append(moved)
            weights.append(sparse.csr_array(entries, (len(points), factors.size)))
        if len(locations) == 1:  # only coefficients are read
            locations, weights = [points], [sparse.csr_array((len(points), len(points)))]
        with self.constraint.translate_row_errors():
            inputs = self.constraint.domain.build_inputs(np.vstack(locations))
        return Stencil(inputs, sparse.hstack(weights, format="csr"))

    @cached_property
    def chebyshev_points(self) -> list[Array]:
        """The base point and each group's Chebyshev points, which determine the function."""
        base = self.constraint.base_point
        return [base[None], *(group.make_chebyshev_points(base) for group in self.groups)]

    def sample_points(self, max_points: int = _MAX_CANDIDATES) -> Array:
        """Return up to ``max_points`` random Chebyshev points per group, as ``(n, columns)``."""
        rng = np.random.default_rng(0)
        return np.vstack([rng.permutation(p)[:max_points] for p in self.chebyshev_points])

    @cached_property
    def _stencils(self) -> list[Stencil]:
        return [self.build_stencil(points) for points in self.chebyshev_points]

    def find_max_violation(
        self, fit: Callable[[Inputs], Array], coefficients: Array, scale: float, rtol: float
    ) -> tuple[float, Array]:
        """Return a bound on the violation over ``scale``, and points where it exceeds ``rtol``.

        ``fit`` is the predictor, and ``coefficients`` its intercept and linear coefficients.
        """
        constraint = self.constraint
        base_value, *values = (s.weights @ fit(s.inputs) / scale for s in self._stencils)
        excess = base_value[0] + (constraint.coefficients @ coefficients - constraint.limit) / scale
        changes = [(v - base_value).reshape(-1, *g.shape) for g, v in zip(self.groups, values)]
        remainder = sum(map(self._bound_remainder, self.groups, changes))
        expansions = [bernstein.compute_coefficients(p) for p in changes]
        maxima = [
            self._maximize(sign * excess, [sign * p for p in expansions], rtol)
            for sign in ((1, -1) if constraint.condition.is_equality else (1,))
        ]
        bounds, points = zip(*maxima)
        return max(bounds) + remainder, np.vstack(points)

    def _maximize(self, excess: float, expansions: list[Array], rtol: float) -> tuple[float, Array]:
        peak, bound, maxima = self.constraint.base_point[None], excess, []
        for group, polynomial in zip(self.groups, expansions):
            best, coordinates, upper = bernstein.maximize_polynomials(
                polynomial, _PEAK_RTOL / len(expansions)
            )
            box = np.array([best.argmax()])
            peak = group.make_points(peak[0], box, coordinates[box])
            excess, bound = excess + best.max(), bound + upper
            maxima.append(best.max())
        if excess <= rtol:
            return bound, peak[:0]
        cuts = [peak]
        for group, polynomial, top in zip(self.groups, expansions, maxima):
            floor = top - excess + max(rtol, _LOOSE_RTOL * excess)
            boxes = np.flatnonzero(polynomial.reshape(len(polynomial), -1).max(axis=1) > floor)
            if len(boxes):
                atol = _LOOSE_RTOL * excess
                best, coordinates, _ = bernstein.maximize_polynomials(
                    polynomial[boxes], atol, per_box=True
                )
                order = np.argsort(-best)[: np.count_nonzero(best > floor)]
                order = order[:: len(order) // _MAX_CUTS + 1]
                cuts.append(group.make_points(peak[0], boxes[order], coordinates[order]))
        return bound, np.unique(np.vstack(cuts), axis=0)

    def _bound_remainder(self, group: Boxes, values: Array) -> float:
        remainder = 0.0
        for axis, (column, partition) in enumerate(zip(group.columns, group.partitions), 1):
            if partition and not partition.exact:
                remainder += bernstein.estimate_remainder(values, axis).max()
            if not remainder <= _REMAINDER_RTOL:
                raise self.constraint.make_error(
                    f"the fit changes too sharply along {self.constraint.domain.names[column]} to "
                    "be checked everywhere. Give a narrower range, as in: for x in [1, 5]"
                )
        return remainder

    def build_slope_weights(self, points: Array, column: int) -> tuple[Array, Array]:
        """Return Chebyshev points around ``points``, and their weights in the ``column`` slope."""
        partition, x = self.partitions.get(column), points[:, column]
        if partition is None or not partition.degree or len(partition.edges) < 2:
            return points, np.zeros((len(points), 1))
        # a missing value has no slope
        x = np.where(np.isnan(x), self.constraint.base_point[column], x)
        start, size = _select_intervals(partition.edges, partition)
        interval = np.maximum(np.searchsorted(start, x, side="right") - 1, 0)
        start, size = start[interval, None], size[interval, None]
        coordinates = ((x[:, None] - start) / size)[:, 0]
        weights = bernstein.compute_slope_weights(partition.degree, coordinates) / size
        moved = np.repeat(points, partition.degree + 1, axis=0)
        moved[:, column] = (start + size * bernstein.get_chebyshev_points(partition.degree)).ravel()
        return moved, weights

    def _build_boxes(self, columns: list[int]) -> Boxes:
        starts, sizes = zip(*map(self._list_intervals, columns))
        partitions = [self.partitions.get(j) for j in columns]
        count = math.prod(len(s) * (p.degree + 1 if p else 1) for s, p in zip(starts, partitions))
        slopes = [
            self.partitions.get(r.derivative_column)
            for r in self.constraint.functionals
            if r.derivative_column is not None
        ]
        count *= max([1, *(partition.degree + 1 for partition in slopes if partition)])
        if count > MAX_POINTS:
            names = format_list(self.constraint.domain.names[j] for j in columns)
            raise self.constraint.make_error(
                f"{names} interact, and checking them everywhere takes {count:,} points; the limit "
                f"is {MAX_POINTS:,}. Use s=1 or fewer knots, or name values for some of them"
            )
        return Boxes(columns, make_grid_points(starts), make_grid_points(sizes), partitions)

    def _list_intervals(self, column: int) -> tuple[Array, Array]:
        constraint = self.constraint
        if column in constraint.levels:
            return constraint.levels[column], np.zeros(len(constraint.levels[column]))
        partition = self.partitions[column]
        edges = np.unique(np.clip(partition.edges, *constraint.ranges[column]))
        start, size = _select_intervals(edges, partition)
        single = list(edges) if partition.jumps or not len(start) else []
        single += [np.nan] * (column in constraint.missing_columns)
        return np.append(start, single), np.append(size, np.zeros(len(single)))


def _select_intervals(edges: Array, partition: Partition) -> tuple[Array, Array]:
    """Return interval starts and sizes. Only a transform keeps tiny intervals, and only
    near zero.
    """
    start, size = edges[:-1], np.diff(edges)
    wide = size > _WIDTH_RTOL * (np.ptp(partition.edges) if partition.exact else np.abs(start))
    return start[wide], size[wide]
