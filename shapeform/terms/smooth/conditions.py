"""Express "a sum of minima is nonnegative" as linear constraints, by the hypograph formulation.

With a fixed part 3 and the minima of (-1, 2) and (0, -4), the sum is -2. One constraint per
combination would be too many. So each minimum gets an auxiliary variable that is at most all its
arguments, here -1 and -4, and one more constraint adds those variables to the fixed part.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix


@dataclass(frozen=True)
class MinSumConstraint:
    """Each of ``parts`` is a variable slice and its coefficients ``(sum_count, argument_count,
    variable_count)``; the minimum is over the second axis.
    """

    parts: list[tuple[slice, Array]]

    def __len__(self) -> int:
        return len(self.parts[0][1])


@dataclass(frozen=True)
class ShapeConstraints:
    """A term's constraint matrix, shared by its levels. It is lazy because REML does not need it."""

    build_constraints: Callable[[], Sequence[MinSumConstraint]]
    variable_count: int

    @cached_property
    def matrix(self) -> Matrix:
        return build_constraint_matrix(self.build_constraints(), self.variable_count)


@dataclass(frozen=True)
class ExtendedConstraints:
    """The ``base`` constraints, and the signs of the variables in the mask ``nonnegative``, on
    ``b + directions @ c``. The columns of ``matrix`` are ``b``, ``c`` and the auxiliary variables.
    """

    base: "ShapeConstraints | ExtendedConstraints"
    directions: Array
    nonnegative: Array | None

    @cached_property
    def matrix(self) -> Matrix:
        matrix, count = self.base.matrix, len(self.directions)
        if self.nonnegative is not None:
            signs = sparse.eye_array(count, matrix.shape[1], format="csr")[self.nonnegative]
            matrix = sparse.vstack([matrix, signs], format="csr")
        added = sparse.csr_array(matrix[:, :count] @ self.directions)
        return sparse.hstack([matrix[:, :count], added, matrix[:, count:]], format="csr")


def build_constraint_matrix(constraints: Sequence[MinSumConstraint], width: int) -> Matrix:
    """Return ``A`` of ``A @ v >= 0`` for ``constraints``; ``v`` is ``width`` variables, then
    auxiliaries.
    """
    triplets = [(np.zeros(0, dtype=int), np.zeros(0, dtype=int), np.zeros(0))]
    row_count = 0
    for constraint in constraints:
        count, parts = len(constraint), constraint.parts
        minima = [part for part in parts if part[1].shape[1] > 1]
        if len(minima) > 1:  # each minimum gets an auxiliary variable per sum
            parts, sums = [part for part in parts if part[1].shape[1] == 1], np.arange(count)
            first_total = row_count + count * sum(entries.shape[1] for _, entries in minima)
            for span, entries in minima:
                rows = np.arange(count * entries.shape[1])
                triplets += [
                    _list_nonzeros(entries, row_count, span),
                    (row_count + rows, width + rows // entries.shape[1], -np.ones(len(rows))),
                    (first_total + sums, width + sums, np.ones(count)),
                ]
                row_count, width = row_count + len(rows), width + count
        # A single minimum needs none: the fixed parts are added to each of its arguments.
        argument_count = max((entries.shape[1] for _, entries in parts), default=1)
        for span, entries in parts:
            shape = count, argument_count, entries.shape[2]
            triplets.append(_list_nonzeros(np.broadcast_to(entries, shape), row_count, span))
        row_count += count * argument_count
    rows, columns, values = map(np.concatenate, zip(*triplets))
    return sparse.csr_array((values, (rows, columns)), (row_count, width))


def _list_nonzeros(entries: Array, first_row: int, span: slice) -> tuple[Array, Array, Array]:
    """Return the rows, columns and values of the nonzero ``entries``, with one row per sum and
    argument from ``first_row``, in the columns ``span``.
    """
    sums, arguments, columns = indices = entries.nonzero()
    rows = first_row + sums * entries.shape[1] + arguments
    return rows, columns + (span.start or 0), entries[indices]
