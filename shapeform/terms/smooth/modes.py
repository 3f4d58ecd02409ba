"""The block of a smooth curve whose slope or curvature changes sign once, at an unknown mode."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.program.block import BlockSolution
from shapeform.terms.smooth.block import SmoothBlock


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ModeBlock(SmoothBlock):
    """``differences`` maps the prior's variables to differences of the spline coefficients.

    Candidate ``k`` makes the first ``k`` differences nonnegative and the rest nonpositive. The
    block imposes no sign until ``restrict_to`` narrows the candidates.
    """

    differences: Array
    mode_constraints: tuple[Array, ...] = ()

    @cached_property
    def constraint_matrix(self) -> Matrix:
        matrix = super().constraint_matrix
        if not (self.is_constrained and self.mode_constraints):
            return matrix
        return sparse.vstack([matrix, *map(sparse.csr_array, self.mode_constraints)], format="csr")

    @property
    def candidates(self) -> range:
        return range(len(self.differences) + 1)

    def with_directions(self, directions: Array) -> Self:
        differences = np.hstack([self.differences, self.differences @ directions])
        return replace(super().with_directions(directions), differences=differences)

    def restrict_to(self, candidates: range) -> Self:
        """Return the block with the sign constraints that all ``candidates`` share."""
        common = np.vstack([self.differences[: candidates[0]], -self.differences[candidates[-1] :]])
        return replace(self, mode_constraints=(*self.mode_constraints, common))

    def compute_violations(self, point: BlockSolution) -> Array:
        """Return each candidate's total violation of its sign constraints at ``point``."""
        differences = self.differences @ self._scatter_solution(point)
        before = np.append(0, np.cumsum(np.maximum(-differences, 0)))
        after = np.append(np.cumsum(np.maximum(differences, 0)[::-1])[::-1], 0)
        return before + after
