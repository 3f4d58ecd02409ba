"""A fixed lattice over two interacting monotone covariates, and monotone interpolation on it.

Bilinear interpolation keeps monotone values monotone. Its weights follow each covariate's main
effect, so they reproduce an additive or multiplicative term, however curved it is within a cell.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.inference.monotone_axes import MonotoneAxis

_UNIFORM_COUNT = 10  # evenly spaced points on each axis, beside the quantiles
_SUBDIVISIONS = 8  # of a cell, at which a main effect is tabulated
_FLAT_RTOL = 1e-9  # of a main effect's range: a cell with a smaller increment has linear weights


@dataclass(frozen=True)
class MonotoneLattice:
    """The product of grids along ``axes``, which are the two covariates of one term."""

    axes: tuple[MonotoneAxis, ...]

    @cached_property
    def grids(self) -> list[Array]:
        """The points of each axis, in the order in which the prediction increases."""
        return [axis.build_grid(_UNIFORM_COUNT)[:: axis.direction] for axis in self.axes]

    @cached_property
    def points(self) -> Array:
        """The covariates ``(point_count, 2)``, with the second varying fastest."""
        return np.column_stack([mesh.ravel() for mesh in np.meshgrid(*self.grids, indexing="ij")])

    def compute_positions(self, x: Array, level: int) -> Array:
        """Return the fractional indices ``(2, row_count)`` of ``x`` in ``level``; NaN outside."""
        return np.array([self._compute_position(j, x[:, j], level) for j in range(2)])

    def _compute_position(self, j: int, values: Array, level: int) -> Array:
        axis, grid = self.axes[j], self.grids[j]
        cells, steps = np.arange(len(grid) - 1), np.linspace(0, 1, _SUBDIVISIONS + 1)
        fine = grid[:-1, None] + np.diff(grid)[:, None] * steps
        references = np.unique(self.axes[1 - j].quantiles[2::4])
        x = np.empty((len(references), fine.size, 2))
        x[..., j], x[..., 1 - j] = fine.ravel(), references[:, None]
        effect = axis.term(x.reshape(-1, 2), np.full(x.size // 2, level))
        effect = effect.reshape(-1, *fine.shape).mean(axis=0)
        increments = np.maximum.accumulate(effect - effect[:, :1], axis=1)
        increments += (_FLAT_RTOL * np.ptp(effect) + TINY) * steps
        positions = cells[:, None] + increments / increments[:, -1:]
        knots = axis.direction * np.append(fine[:, :-1], grid[-1])
        positions = np.append(positions[:, :-1], len(cells))
        return np.asarray(np.interp(axis.direction * values, knots, positions, np.nan, np.nan))


def find_lattice(axes: list[MonotoneAxis]) -> MonotoneLattice | None:
    """Return the lattice of the first term that has just two covariates, both interacting ``axes``."""
    for pair in zip(axes, axes[1:]):
        is_bivariate = pair[0].term is pair[1].term and pair[0].term.ranges.shape[1] == 2
        if is_bivariate and not pair[0].is_additive:
            return MonotoneLattice(pair)
    return None


def interpolate_running_maxima(values: Array, columns: Array, fractions: Array) -> Array:
    """Interpolate the running maxima of ``values`` ``(row_count, first_size, second_size)``.

    Each row is in the last cell of the first axis and the cell ``columns`` of the second, at
    ``fractions`` ``(2, row_count)`` of them.
    """
    preceding = values[:, :-1].max(axis=1)
    edges = np.maximum.accumulate([preceding, np.maximum(preceding, values[:, -1])], axis=2)
    low, high = (edges[:, np.arange(len(values)), columns + step] for step in (0, 1))
    start, end = low + fractions[1] * (high - low)
    return np.asarray(start + fractions[0] * (end - start))
