"""Groups of planes, and the assignment of observations to them."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array

_CHUNK_SIZE = 4096
_EQUAL_RTOL = 1e-9  # slopes or intersections this close are equal


@dataclass(frozen=True)
class Planes:
    """``coefficients`` is ``(planes, 1 + d)``, with the intercept first.

    Entry ``i`` puts the plane ``plane_index[i]`` in ``group[i]``; groups are numbered in order. A
    plane can be in several groups, as the segments of a piecewise linear function are.
    """

    coefficients: Array
    plane_index: Array
    group: Array

    @classmethod
    def from_labels(cls, coefficients: Array, group: Array) -> "Planes":
        """Return the planes ``coefficients``, each in the one group that its label in ``group``
        gives.
        """
        order = np.argsort(group, kind="stable")
        labels = group[order]
        numbers = np.concatenate([[0], np.cumsum(labels[1:] != labels[:-1])])
        return cls(coefficients[order], np.arange(len(order)), numbers)

    @property
    def sizes(self) -> Array:
        return np.bincount(self.group)

    def evaluate(self, design: Array) -> Array:
        """Return the function ``(rows,)`` at ``design`` ``(rows, 1 + d)``, with ones in
        column 0.
        """
        out = np.full(len(design), -np.inf)
        groups = np.split(self.plane_index, np.cumsum(self.sizes)[:-1])
        for start in range(0, len(design), _CHUNK_SIZE):
            values = self.coefficients @ design[start : start + _CHUNK_SIZE].T
            chunk = out[start : start + _CHUNK_SIZE]
            for indices in groups:
                np.maximum(chunk, values[indices].min(axis=0), out=chunk)
        return out

    def assign_rows(self, design: Array) -> tuple[Array, Array]:
        """Return the active entry ``(rows,)`` at ``design``, and group minimizers ``(groups,
        rows)``.
        """
        values = self.coefficients @ design.T
        groups = np.split(np.arange(len(self.group)), np.cumsum(self.sizes)[:-1])
        argmins = np.array(
            [entry[values[self.plane_index[entry]].argmin(axis=0)] for entry in groups]
        )
        row_index = np.arange(len(design))
        return argmins[
            values[self.plane_index[argmins], row_index].argmax(axis=0), row_index
        ], argmins

    def find_segments(self) -> tuple[Array, Array]:
        """Return the breakpoints of a univariate function, and the active entry of each segment."""
        first, second = np.triu_indices(len(self.coefficients), 1)
        deltas = self.coefficients[first] - self.coefficients[second]
        deltas = deltas[np.abs(deltas[:, 1]) > _EQUAL_RTOL * np.abs(self.coefficients[:, 1]).max()]
        roots = np.unique(-deltas[:, 0] / deltas[:, 1])
        roots = roots[np.diff(roots, prepend=-np.inf) > _EQUAL_RTOL * np.abs(roots)]
        radius = 1 + np.abs(roots).max(initial=0)
        edges = np.concatenate([[-2 * radius], roots, [2 * radius]])
        entries = self.assign_rows(add_intercept((edges[:-1] + edges[1:]) / 2))[0]
        changes = self.plane_index[entries[1:]] != self.plane_index[entries[:-1]]
        return roots[changes], entries[np.append(True, changes)]

    def compute_clip_limits(self, design: Array) -> Array:
        """Return the range on ``design``, widened by half on each side, to limit extrapolation.

        A convex or concave function has infinite limits, since clipping would violate its shape.
        """
        if len(self.sizes) == 1 or self.sizes.max() == 1:
            return np.array([-np.inf, np.inf])
        values = self.evaluate(design)
        return np.array([values.min(), values.max()]) + np.ptp(values) * np.array([-0.5, 0.5])


def add_intercept(x: Array) -> Array:
    """Return ``x`` ``(rows, d)`` with a leading column of ones."""
    return np.column_stack([np.ones(len(x)), x])
