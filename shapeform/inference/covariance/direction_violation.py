"""What a monotone band adds to its half-widths where a declared direction may be false.

A running maximum carries a precise lower limit into a region with few rows, so a decrease that is
too small for the shape test makes it undercover. Each limit is therefore first shifted by the
unconstrained estimate's distance from its monotone envelope. For the estimates 1, 4, 3 of an
increasing function, the lower limits shift by 0, 1, 0 and the upper limits by 0, 0, 1.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array


@dataclass(frozen=True)
class DirectionViolation:
    """The ``shifts`` ``(2, point_count)`` of the lower and the upper limit at the ``grid`` of the
    covariate ``index``, in one ``level`` of the term at ``term_index``.
    """

    term_index: int
    index: int
    level: int
    grid: Array
    shifts: Array

    def __call__(self, x: Array, codes: Array | None) -> Array:
        """Return the shifts ``(2, row_count)`` at the term's covariates ``x`` and level ``codes``."""
        shifts = self.interpolate(x[:, self.index])
        return shifts if codes is None else np.asarray(shifts * (codes == self.level))

    def interpolate(self, values: Array) -> Array:
        """Return the shifts ``(2, len(values))`` at ``values`` of the covariate."""
        return np.array([np.interp(values, self.grid, side) for side in self.shifts])


def compute_envelope_distances(values: Array, direction: int) -> Array:
    """Return the distances ``(2, point_count)`` of ``values`` from their greatest minorant and their
    least majorant that are monotone in ``direction``.
    """
    ordered = values[::direction]
    minorant, majorant = np.minimum.accumulate(ordered[::-1])[::-1], np.maximum.accumulate(ordered)
    return np.array([ordered - minorant, majorant - ordered])[:, ::direction]


def sum_shifts(
    violations: Iterable[DirectionViolation],
    covariates: dict[int, Array],
    groups: dict[int, Array],
    row_count: int,
) -> Array:
    """Return the total shifts ``(2, row_count)`` of the terms in ``covariates``, whose level codes
    are in ``groups``. Both are keyed by term index.
    """
    total = np.zeros((2, row_count))
    for violation in violations:
        if (index := violation.term_index) in covariates:
            total += violation(covariates[index], groups.get(index))
    return total
