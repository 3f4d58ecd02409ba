"""Monotone confidence bands, by the running maximum and minimum of their limits.

An increasing function exceeds every lower limit to its left, and is below every upper limit to its
right. So the lower limits 1, 3, 2 become 1, 3, 3. Chernozhukov, Fernandez-Val and Galichon (2009)
monotonize bands by the related rearrangement, which does not use that implication.

A row is compared with a fixed grid, so its interval does not depend on the other rows. Its limit is
clipped to the running maxima at the two ends of its grid cell, which makes it monotone within the
cell too. A term of two interacting monotone covariates uses a lattice in place of the grid. Any
other monotone covariates are searched by coordinate ascent, on a product basis with a `ProductScan`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.interpolate import CubicSpline

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.covariance.direction_violation import sum_shifts
from shapeform.inference.monotone_axes import MonotoneAxis
from shapeform.inference.monotone_lattice import (
    MonotoneLattice,
    find_lattice,
    interpolate_running_maxima,
)
from shapeform.inference.monotone_products import ProductScan
from shapeform.linalg.design_matrix import iter_chunks
from shapeform.terms.products import ProductBasis

_MAX_SWEEPS = 4  # of coordinate ascent
_TABLE_SIZE = 257  # degrees of freedom at which critical values are tabulated
_SHIFTS = slice(4, 6)  # the entries of a vector that shift its lower and its upper limit


def monotonize_limits(lower: Array, upper: Array, direction: int) -> tuple[Array, Array]:
    """Return monotone limits from ``lower`` and ``upper`` ``(point_count,)`` on a sorted grid."""
    lower, upper = lower[::direction], upper[::direction]
    maxima, minima = np.fmax.accumulate(lower), np.fmin.accumulate(upper[::-1])[::-1]
    # Unlike ``fmax`` and ``fmin``, these keep the NaN of an unidentified point.
    return np.maximum(lower, maxima)[::direction], np.minimum(upper, minima)[::direction]


@dataclass(frozen=True)
class _Search:
    """Rows that move along ``axis``, over the ``grid`` in the order in which their limits increase.

    ``x`` and ``codes`` are the term's covariates and levels. ``rest`` is each row's vector without
    the term, and ``counts`` is the number of grid points that precede the row.
    """

    axis: MonotoneAxis
    sign: int
    x: Array
    codes: Array
    rest: Array
    grid: Array
    counts: Array


@dataclass(frozen=True)
class MonotoneBand:
    """The band of ``covariance`` at level ``alpha``, made monotone along ``axes``.

    ``critical_value`` is that of a simultaneous band, if any. A point is represented by a vector
    that is linear in its contrast: its prediction less the row's own, its bias, the errors of its
    effects for the variance and for the degrees of freedom, the shifts of its limits for violated
    directions, and its covariance factors.
    """

    axes: list[MonotoneAxis]
    covariance: CoefficientCovariance
    alpha: float
    critical_value: float | None = None

    def compute_half_widths(
        self, inputs: Inputs, contrasts: Array, estimates: Array, effect_se: Array, df_se: Array
    ) -> Array:
        """Return the distances ``(2, row_count)`` from the ``estimates`` of ``contrasts`` at
        ``inputs`` to their lower and upper limits.

        Absorbed effects add ``effect_se`` to the error, and ``df_se`` to that of Satterthwaite's
        formula.
        """
        vectors = contrasts @ self._loadings
        vectors[:, 1] += np.sqrt(self.covariance.bias_weight) * estimates
        vectors[:, 2], vectors[:, 3] = effect_se, df_se
        vectors[:, _SHIFTS] = sum_shifts(
            self.covariance.violations, inputs.covariates, inputs.groups, len(vectors)
        ).T
        return np.array([-self._maximize_limits(inputs, vectors, s) for s in (1, -1)])

    @cached_property
    def _loadings(self) -> Array:
        """The map ``(column_count, vector_size)`` from a contrast to its vector."""
        cov = self.covariance
        leading = np.outer(cov.coefficients, [0, -np.sqrt(cov.bias_weight), 0, 0, 0, 0])
        return np.hstack([leading, cov.cov_factor, *(part.cov_factor for part in cov.between)])

    @cached_property
    def _variance_weights(self) -> Array:
        """The map ``(variance_count, vector_size)`` from a squared vector to its variance, and if
        the degrees of freedom vary, to the total and the components of Satterthwaite's formula.
        """
        cov = self.covariance
        widths = [
            _SHIFTS.stop,
            cov.cov_factor.shape[1],
            *(part.cov_factor.shape[1] for part in cov.between),
        ]
        weights = np.repeat(np.eye(len(widths)), widths, axis=1)
        weights[0] = weights[1]
        weights[0, 1:3] = weights[1, 3] = 1
        return weights if cov.between and self.critical_value is None else weights[:1]

    @cached_property
    def _log_critical_values(self) -> Callable[[Array], Array]:
        """An interpolant in the reciprocal degrees of freedom, since t quantiles are slow."""
        reciprocals = np.linspace(0, 1, _TABLE_SIZE)
        df = 1 / np.maximum(reciprocals, np.finfo(float).eps)
        values = self.covariance.compute_critical_values(self.alpha, df)
        return CubicSpline(reciprocals, np.log(values))

    def _compute_margins(self, variances: Array) -> Array:
        """Return the half-widths of points with ``variances`` ``(variance_count, ...)``."""
        cov, critical = self.covariance, np.asarray(self.critical_value)
        if len(variances) > 1:
            fractions = variances[2:] / np.where(variances[1] > 0, variances[1], np.inf)
            df = cov.compute_satterthwaite_df(fractions.reshape(len(fractions), -1) ** 2)
            critical = np.exp(self._log_critical_values(1 / df)).reshape(variances[0].shape)
        elif self.critical_value is None:
            critical = cov.compute_critical_values(self.alpha, np.array([float(cov.df)]))
        return np.asarray(critical * np.sqrt(np.maximum(variances[0], 0)))

    def _compute_limits(self, vectors: Array, sign: int, maximum: float = 0.0) -> Array:
        """Return the lower limits of ``sign`` times the predictions of ``vectors``.

        Predictions are capped at ``maximum``, so that an interval contains its own even where an
        extrapolation is not monotone.
        """
        margins = self._compute_margins(self._variance_weights @ np.square(vectors).T)
        margins += _get_shifts(vectors, sign)
        return np.asarray(np.minimum(sign * vectors[:, 0], maximum) - margins)

    def _maximize_limits(self, inputs: Inputs, vectors: Array, sign: int) -> Array:
        """Return the largest limit among the points that each row dominates."""
        lattice, optima = find_lattice(self.axes), vectors.copy()
        paired = lattice.axes[0].term_index if lattice else None
        axes = [axis for axis in self.axes if axis.term_index != paired]
        limits = self._ascend(axes, inputs, optima, sign)
        # Interactions have local maxima, so rows that moved also take the axes in reverse order.
        if sum(not axis.is_additive for axis in axes) > 1:
            rows = np.flatnonzero((optima != vectors).any(axis=1))
            moved = vectors[rows]
            reverse = self._ascend(axes[::-1], inputs.take(rows), moved, sign)
            is_larger = reverse > limits[rows]
            limits[rows[is_larger]], optima[rows[is_larger]] = reverse[is_larger], moved[is_larger]
        if lattice:
            limits += self._compute_lattice_gains(lattice, inputs, optima, sign)
        return limits

    def _compute_lattice_gains(
        self, lattice: MonotoneLattice, inputs: Inputs, vectors: Array, sign: int
    ) -> Array:
        """Return what the running maximum over ``lattice`` adds to the limits of ``vectors``."""
        axis, shape = lattice.axes[0], np.array([len(grid) for grid in lattice.grids])
        x = inputs.covariates[axis.term_index]
        codes = inputs.groups.get(axis.term_index, np.zeros(len(x), dtype=int))
        rest = vectors - self._evaluate_term(axis, x[:, 0], x, codes)
        current = self._compute_limits(vectors, sign)
        limits, points = current.copy(), lattice.points[::sign]
        for level in np.unique(codes):
            members, ends = np.flatnonzero(codes == level), shape[:, None] - 1
            positions = lattice.compute_positions(x[members], level)
            is_inside = ~np.isnan(positions[0] + positions[1])
            members, positions = members[is_inside], positions[:, is_inside]
            positions = positions if sign > 0 else ends - positions
            cells = np.minimum(positions.astype(int), ends - 1)
            term = self._evaluate_term(axis, points[:, 0], points, np.full(len(points), level))
            # The prediction at the end of a row's cell caps any extrapolation that is not monotone.
            corners = term[np.ravel_multi_index(tuple(cells + 1), shape), 0]
            maxima = np.maximum(sign * (rest[members, 0] + corners), 0)
            for cell in np.unique(cells[0]):
                preceding, selected = (
                    term[: (cell + 2) * shape[1]],
                    np.flatnonzero(cells[0] == cell),
                )
                for chunk in iter_chunks(
                    len(selected), len(preceding) * len(self._variance_weights)
                ):
                    i = selected[chunk]
                    table = self._tabulate_limits(
                        rest[members[i]], preceding, sign, maxima[i, None]
                    )
                    limits[members[i]] = interpolate_running_maxima(
                        table.reshape(len(i), -1, shape[1]),
                        cells[1, i],
                        positions[:, i] - cells[:, i],
                    )
        return np.asarray(np.minimum(limits, 0) - current)

    def _tabulate_limits(
        self, rest: Array, term: Array, sign: int, maximum: Array | float = 0.0
    ) -> Array:
        """Return the limits ``(len(rest), len(term))`` of all sums of the vectors ``rest`` and
        ``term``, by expanding each squared norm. Predictions are capped at ``maximum``.
        """
        weights = self._variance_weights[:, None]
        variances = (2 * weights * rest) @ term.T
        variances += np.square(rest) @ weights.transpose(0, 2, 1)
        variances += np.einsum("vk,gk,gk->vg", weights[:, 0], term, term)[:, None]
        limits = np.minimum(sign * rest[:, :1] + sign * term[:, 0], maximum)
        limits -= self._compute_margins(variances)
        if self.covariance.violations:
            limits -= _get_shifts(rest, sign)[:, None] + _get_shifts(term, sign)
        return np.asarray(limits)

    def _ascend(self, axes: list[MonotoneAxis], inputs: Inputs, vectors: Array, sign: int) -> Array:
        """Move ``vectors`` along ``axes`` in turn to a local maximum, and return its limit."""
        moved = {index: x.copy() for index, x in inputs.covariates.items()}
        excess = np.zeros((len(axes), len(vectors)))
        optimal_counts = np.zeros(len(vectors), dtype=int)  # axes searched since a row last moved
        for position, axis in list(enumerate(axes)) * _MAX_SWEEPS:
            if not len(rows := np.flatnonzero(optimal_counts < len(axes))):
                break
            index = axis.term_index
            x, start = moved[index][rows], inputs.covariates[index][rows, axis.index]
            codes = inputs.groups.get(index, np.zeros(len(vectors), dtype=int))[rows]
            current = vectors[rows]
            search = self._search_products if self._get_scans(axis) else self._search_axis
            excess[position, rows] = search(axis, sign, x, codes, start, current)
            optimal_counts[rows] = 1 + optimal_counts[rows] * (start == x[:, axis.index])
            moved[index][rows, axis.index], vectors[rows] = start, current
        return np.asarray(self._compute_limits(vectors, sign) - excess.sum(axis=0))

    def _search_axis(
        self, axis: MonotoneAxis, sign: int, x: Array, codes: Array, start: Array, vectors: Array
    ) -> Array:
        """Move the coordinates ``start`` to any preceding grid point with a larger limit, and move
        ``vectors``, which are at the covariates ``x`` and levels ``codes``, to the result.

        Return the excess of each limit over the running maximum at the end of its grid cell.
        """
        rest = vectors - self._evaluate_term(axis, x[:, axis.index], x, codes)
        if (mask := x[:, axis.index] != start).any():
            vectors[mask] = rest[mask] + self._evaluate_term(
                axis, start[mask], x[mask], codes[mask]
            )
        search = _Search(axis, sign, x, codes, rest, *axis.order_grid(sign, start))
        rows, current = np.arange(len(vectors)), self._compute_limits(vectors, sign)
        following = self._evaluate_grid(search, rows, search.counts.clip(max=len(search.grid) - 1))
        cap = self._compute_limits(following, sign, np.inf)
        cap[search.counts == len(search.grid)] = np.inf
        if axis.is_additive:
            limits = self._scan_additive(search)
        else:
            limits = self._scan_interacting(search, np.minimum(current, cap))
        rows, best, excess = _select_maxima(limits, search.counts, current, cap)
        if len(rows):
            start[rows], vectors[rows] = search.grid[best], self._evaluate_grid(search, rows, best)
        return excess

    def _search_products(
        self, axis: MonotoneAxis, sign: int, x: Array, codes: Array, start: Array, vectors: Array
    ) -> Array:
        """Like `_search_axis` on a product basis, without building a vector for each grid point."""
        (grid, counts), order = axis.order_grid(sign, start), sign * axis.direction
        columns = np.append(0, np.arange(1, len(grid) + 1)[::order])  # the start, then the grid
        excess, root = np.zeros(len(x)), np.sqrt(self.covariance.bias_weight)
        for level in np.unique(codes):
            rows = np.flatnonzero(codes == level)
            scan, points, current = self._get_scans(axis)[level], x[rows], vectors[rows]
            changes, bias, variances = scan.tabulate_changes(points, start[rows], current)
            bias += root * changes
            variances += (self._variance_weights @ np.square(current).T)[..., None]
            variances[0] += bias * (bias + 2 * current[:, 1:2])
            shifts = scan.tabulate_shifts(self.covariance.violations, points, start[rows])
            margins = self._compute_margins(variances) + _get_shifts(current, sign)[:, None]
            margins += shifts[int(sign < 0)]
            predictions = sign * (current[:, :1] + changes)
            limits = (np.minimum(predictions, 0) - margins)[:, columns]
            caps = np.column_stack([(predictions - margins)[:, columns[1:]], [np.inf] * len(rows)])
            cap = caps[np.arange(len(rows)), counts[rows]]
            improved, best, excess[rows] = _select_maxima(
                limits[:, 1:], counts[rows], limits[:, 0], cap
            )
            selected = np.zeros(len(rows), dtype=int)
            start[rows[improved]], selected[improved] = grid[best], columns[1 + best]
            i = np.flatnonzero(start[rows] != points[:, axis.index])
            step = scan.compute_step(points[i], start[rows[i]])
            step[:, 0], step[:, 1] = changes[i, selected[i]], bias[i, selected[i]]
            step[:, _SHIFTS] = shifts[:, i, selected[i]].T
            vectors[rows[i]] += step
        return excess

    def _get_scans(self, axis: MonotoneAxis) -> list[ProductScan]:
        """Return the scan of ``axis`` in each level; none unless its term has a product basis."""
        return self._scans[axis.term_index, axis.index]

    @cached_property
    def _scans(self) -> dict[tuple[int, int], list[ProductScan]]:
        matrix, weights = self.covariance.basis, self._variance_weights.copy()
        weights[:, : _SHIFTS.stop] = 0  # the leading entries are not linear in the basis
        blocks = list(zip(matrix.bases, np.split(self._loadings, matrix.offsets)[1:]))
        return {
            (axis.term_index, axis.index): [
                ProductScan(axis, block.level, block.basis, loadings, weights)
                for block, loadings in blocks
                if block.term_index == axis.term_index and isinstance(block.basis, ProductBasis)
            ]
            for axis in self.axes
        }

    def _scan_additive(self, search: _Search) -> Array:
        """Return the limits ``(row_count, grid_size)`` along an axis with no interaction."""
        grid, weights = search.grid, self._variance_weights
        limits = np.empty((len(search.rest), len(grid)))
        for level in np.unique(search.codes):
            term = self._evaluate_term(search.axis, grid, None, np.full(len(grid), level))
            members = np.flatnonzero(search.codes == level)
            for chunk in iter_chunks(len(members), len(grid) * len(weights)):
                rows = members[chunk]
                limits[rows] = self._tabulate_limits(search.rest[rows], term, search.sign)
        return limits

    def _scan_interacting(self, search: _Search, thresholds: Array) -> Array:
        """Return the limits ``(row_count, grid_size)`` that can exceed ``thresholds``.

        Each row's scan stops where the prediction itself is below its threshold.
        """
        limits = np.full((len(thresholds), len(search.grid)), -np.inf)
        rows, indices = np.arange(len(thresholds)), search.counts - 1
        while len(rows := rows[indices[rows] >= 0]):
            vectors = self._evaluate_grid(search, rows, indices[rows])
            limits[rows, indices[rows]] = scanned = self._compute_limits(vectors, search.sign)
            thresholds[rows] = np.maximum(thresholds[rows], scanned)
            rows = rows[search.sign * vectors[:, 0] > thresholds[rows]]
            indices[rows] -= 1
        return limits

    def _evaluate_grid(self, search: _Search, rows: Array, indices: Array) -> Array:
        """Return the vectors of ``rows`` at the grid points ``indices``."""
        values, x, codes = search.grid[indices], search.x[rows], search.codes[rows]
        return np.asarray(search.rest[rows] + self._evaluate_term(search.axis, values, x, codes))

    def _evaluate_term(
        self, axis: MonotoneAxis, values: Array, x: Array | None, codes: Array
    ) -> Array:
        """Return the term's part of the vectors at ``x`` and ``codes``, with ``axis`` at ``values``."""
        cov, x = self.covariance, axis.build_covariates(values, x)
        blocks = zip(cov.basis.bases, cov.basis.offsets, cov.basis.offsets[1:])
        vectors = np.asarray(
            sum(
                basis(x, codes) @ self._loadings[start:stop]
                for basis, start, stop in blocks
                if basis.term_index == axis.term_index
            )
        )
        vectors[:, 0] = axis.term(x, codes)
        vectors[:, 1] += np.sqrt(cov.bias_weight) * vectors[:, 0]
        index = axis.term_index
        vectors[:, _SHIFTS] = sum_shifts(cov.violations, {index: x}, {index: codes}, len(x)).T
        return vectors


def _get_shifts(vectors: Array, sign: int) -> Array:
    """Return the shifts of the lower limits of ``sign`` times the predictions of ``vectors``."""
    return vectors[:, _SHIFTS.start + (sign < 0)]


def _select_maxima(
    limits: Array, counts: Array, current: Array, cap: Array
) -> tuple[Array, Array, Array]:
    """Return the rows in which one of the first ``counts`` of ``limits`` exceeds ``current``, the
    index of their largest, and each row's excess of ``current`` over that limit and ``cap``.
    """
    limits = np.where(np.arange(limits.shape[1]) < counts[:, None], limits, -np.inf)
    best = limits.argmax(axis=1)
    maxima = limits[np.arange(len(best)), best]
    rows = np.flatnonzero(maxima > current)
    return rows, best[rows], np.maximum(current - np.maximum(maxima, cap), 0)
