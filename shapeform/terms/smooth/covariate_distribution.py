"""The weighted distribution of one covariate, from which a smooth term takes its knots and its prior.

It depends neither on the order of the rows nor on how tied rows are grouped into patterns.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shapeform.arrays import Array

_RELATIVE_TOLERANCE = 1e-15  # values that differ by less, as 0.1 + 0.2 and 0.3 do, are tied
_MIN_RELATIVE_WEIGHT = 1e-9  # of the total, so that cumulative weights increase strictly
_MAX_MESH_RATIO = 3**0.5  # of adjacent spacings; irrational, so rounded data cannot tie with it
# Positions within a subdivided interval. A monotone cubic spline needs three knot intervals to step
# between two values, and a convex one rounds a kink at a value over its adjacent knot intervals.
SUBDIVISION = np.array([0, 1 / 16, 1 / 2, 15 / 16])


@dataclass(frozen=True)
class CovariateDistribution:
    """The distinct ``values`` in increasing order, and the total of the ``weights`` at each."""

    values: Array
    weights: Array

    @classmethod
    def from_rows(cls, values: Array, weights: Array) -> Self:
        """Aggregate ``weights`` ``(row_count,)`` over the distinct ``values`` ``(row_count,)``."""
        if weights.min() == weights.max():  # sort is several times faster than argsort
            values = np.sort(values)
        else:
            order = np.argsort(values)
            values, weights = values[order], weights[order]
        is_distinct = np.diff(values) > _RELATIVE_TOLERANCE * np.abs(values[1:])
        is_distinct[np.searchsorted(values, values[-1]) - 1] |= not is_distinct.any()
        starts = np.flatnonzero(np.append(True, is_distinct))
        return cls(np.append(values[starts[:-1]], values[-1]), np.add.reduceat(weights, starts))

    def __len__(self) -> int:
        return len(self.values)

    def count_regular_values(self) -> int:
        """The number of interior values whose two adjacent spacings are similar.

        That is all the values of a grid, and about a quarter of randomly spaced ones. It limits the
        knots, because a spline that interpolates irregularly spaced values oscillates between them.
        """
        diffs = np.diff(self.values)
        smaller, larger = np.minimum(diffs[:-1], diffs[1:]), np.maximum(diffs[:-1], diffs[1:])
        return int(np.count_nonzero(larger < _MAX_MESH_RATIO * smaller))

    def cap_weights(self, count: int) -> "CovariateDistribution":
        """Limit each weight to ``1 / count`` of the new total, by water-filling.

        Up to ``count - 2`` evenly spaced quantiles are then distinct interior values, however many
        rows are tied. The weights 6, 1, 1 and 1 become 1.5, 1, 1 and 1 for a ``count`` of 3.
        """
        weights = np.maximum(self.weights, _MIN_RELATIVE_WEIGHT * self.weights.sum())
        uncapped_totals = np.cumsum(np.sort(weights))[-count:]
        cap = (uncapped_totals / np.arange(1, len(uncapped_totals) + 1)).min()
        return CovariateDistribution(self.values, np.minimum(weights, cap))

    def subdivide(self) -> "CovariateDistribution":
        """Insert three values in each interval, and spread the weights over all of them."""
        indices = np.arange(len(self))
        points = np.append(indices[:-1, None] + SUBDIVISION, indices[-1])
        values, weights = (np.interp(points, indices, v) for v in (self.values, self.weights))
        return CovariateDistribution(values, weights * np.gradient(points))

    def downsample(self, max_count: int) -> "CovariateDistribution":
        """Merge runs of adjacent values into their medians, to leave about ``max_count`` values.

        The minimum and the maximum are kept, so that no hinge is zero at every value.
        """
        if len(self) <= max_count:
            return self
        step = 1 + len(self) // max_count
        starts = np.concatenate([[0], np.arange(1, len(self) - 1, step), [len(self) - 1]])
        medians = (starts + np.append(starts[1:], len(self)) - 1) // 2
        return CovariateDistribution(self.values[medians], np.add.reduceat(self.weights, starts))
