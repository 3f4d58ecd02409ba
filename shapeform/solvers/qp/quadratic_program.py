"""A quadratic program (QP) as arrays, and the KKT residual of a primal-dual point."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix


@dataclass(frozen=True)
class QuadraticProgram:
    """Minimize ``x @ gram @ x - 2 * linear_term @ x + constant``.

    The constraints are ``x[nonnegative] >= 0`` and ``matrix @ x <= limits``, with equality where
    ``is_equality``. Duals refer to half the objective. Unlike a solved CVXPY problem, it can be
    pickled.
    """

    gram: Matrix
    linear_term: Array
    constant: float
    nonnegative: Array
    matrix: Matrix
    limits: Array
    is_equality: Array

    @property
    def is_dense(self) -> bool:
        return not sparse.issparse(self.gram)

    @property
    def has_auxiliaries(self) -> bool:
        """Whether some variables appear only in the constraints."""
        return not self.gram.diagonal().all()

    def build_inequalities(self) -> tuple[Array, Array]:
        """Return a dense QP's constraints as ``lhs @ x <= limits``, in this order: ``matrix``, the
        reversed equalities, the sign constraints.
        """
        signs = -np.eye(len(self.nonnegative))[self.nonnegative]
        lhs = np.vstack([self.matrix, -self.matrix[self.is_equality], signs])
        return lhs, np.concatenate(
            [self.limits, -self.limits[self.is_equality], np.zeros(len(signs))]
        )

    def recover_duals(self, multipliers: Array) -> Array:
        """Return the duals of ``matrix`` from the ``multipliers`` of ``build_inequalities``."""
        count = len(self.limits)
        duals = multipliers[:count].copy()
        duals[self.is_equality] -= multipliers[count : count + self.is_equality.sum()]
        return duals

    def compute_kkt_residual(self, x: Array, duals: Array, score: Array) -> float:
        """Return the maximum violation of stationarity, feasibility and complementarity.

        ``score`` ``(variable_count,)`` is the Lagrangian's negative gradient at ``x`` and
        ``duals``.
        """
        slack = self.limits - self.matrix @ x
        slack = np.where(self.is_equality, -np.abs(slack), slack)
        stationarity = np.where(self.nonnegative, np.minimum(x, -score), score)
        complementarity = duals @ np.maximum(slack, 0)
        violations = np.concatenate([stationarity, np.minimum(slack, 0), [complementarity]])
        residual = np.abs(violations).max()
        return float(residual) if np.isfinite(residual) else np.inf
