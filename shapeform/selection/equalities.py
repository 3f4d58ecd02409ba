"""Equality constraints as pseudo-observations, so that REML accounts for them.

Given the penalized variables, least squares estimates the unpenalized part of an equality with
known variance. Imposing it costs the squared violation divided by that variance. With only an
intercept, a mean of 3 on 10 rows constrained to 0 costs ``3**2 * 10``, like one more observation.
"""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.constraints.matrix import LinearConstraints
from shapeform.design.bound_model import SIGNED, BoundModel
from shapeform.linalg.penalized_least_squares import whiten_equalities
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.program import UNPENALIZED
from shapeform.terms.smooth import SmoothBlock


@dataclass(frozen=True)
class PseudoObservations:
    """The equalities ``unpenalized_matrix @ a + penalized_matrix @ b == rhs`` of smooth ``blocks``.

    ``columns`` ``(pattern_count, unpenalized_count)`` has the unpenalized columns.
    """

    model: BoundModel
    blocks: dict[str, SmoothBlock]
    columns: Array
    unpenalized_matrix: Array
    penalized_matrix: Array
    rhs: Array

    @classmethod
    def from_equalities(
        cls, model: BoundModel, blocks: dict[str, SmoothBlock], equalities: LinearConstraints
    ) -> "PseudoObservations":
        """Split the columns of ``equalities`` into unpenalized and penalized variables."""
        count = len(equalities.limits)
        columns = [model.unpenalized, model.sign_constrained.matrix]
        nonnegative = equalities.matrices.get(SIGNED, np.zeros((count, 0)))
        unpenalized_parts = [equalities.matrices[UNPENALIZED], nonnegative]
        penalized_parts = []
        for name, block in blocks.items():
            entries = np.zeros((count, block.constraint_matrix.shape[1]))
            entries[:, block.variables] = equalities.matrices.get(name, 0)
            columns.append(model.scatter_to_patterns(name, block.constrained_slope_columns))
            unpenalized_parts.append(entries[:, block.constrained_slopes])
            penalized_parts.append(entries[:, block.penalized_variables])
        unpenalized, penalized = np.hstack(unpenalized_parts), np.hstack(penalized_parts)
        return cls(model, blocks, np.hstack(columns), unpenalized, penalized, equalities.limits)

    def build_observations(self, response: Array, weights: Array) -> tuple[Array, Array]:
        """Return the unit-weight design ``(k, penalized_count)`` and responses ``(k,)``, given the
        working ``response`` and ``weights`` ``(row_count,)``.
        """
        pattern_index = self.model.sample.pattern_index
        weight_sum = np.bincount(pattern_index, weights)
        combinations, estimators = self._build_estimators(weight_sum)
        means = np.bincount(pattern_index, weights * response) / np.maximum(weight_sum, TINY)
        projected = [
            estimators.T
            @ self.model.scatter_to_patterns(name, block.basis_matrix)
            @ block.prior.transform[:, block.penalized_variables]
            for name, block in self.blocks.items()
        ]
        matrix = combinations @ self.penalized_matrix - np.hstack(projected)
        return matrix, combinations @ self.rhs - means @ estimators

    def _build_estimators(self, weights: Array) -> tuple[Array, Array]:
        """Return combinations of the equalities, and linear estimators of their unpenalized parts.

        The estimates are independent, each with the noise variance. A combination without an
        unpenalized part is omitted: a curve fixed on one interval says nothing about its smoothness
        elsewhere.
        """
        total = weights.sum()
        residualizer = Residualizer(self.columns, weights / total, self.model.graph.intercept)
        combinations, normals = whiten_equalities(
            self.unpenalized_matrix,
            residualizer.coefficient_map / np.sqrt(total),
            residualizer.compute_null_space(is_centered=False),
        )
        return combinations, np.sqrt(weights)[:, None] * (residualizer.basis @ normals.T)
