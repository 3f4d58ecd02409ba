"""The protocol between a term and the solver.

A block has variables ``b``. It adds ``columns @ b`` to the linear predictor and ``penalty @ b**2``
to the loss, subject to its constraints. A small block lists all variables and constraints in
``get_initial_working_set``. A large block lists a few, and ``update_working_set`` adds the rest on
demand (column and constraint generation).
"""

from dataclasses import dataclass, field

import numpy as np

from shapeform.arrays import Array, Matrix
from shapeform.program.pricing import PricingData

_FEASIBILITY_RTOL = 1e-8  # feasibility tolerance, relative to the response's standard deviation
_ACTIVE_RTOL = 1e-10  # slack of an active constraint, relative to the magnitude of its terms


def _make_empty_ids() -> Array:
    return np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class WorkingSet:
    """Block-specific integer ids of the ``variables`` and constraints in the restricted problem."""

    variables: Array = field(default_factory=_make_empty_ids)
    constraint_ids: Array = field(default_factory=_make_empty_ids)
    is_partial: bool = False  # proposed by partial pricing

    def __or__(self, other: "WorkingSet") -> "WorkingSet":
        return WorkingSet(
            np.union1d(self.variables, other.variables),
            np.union1d(self.constraint_ids, other.constraint_ids),
        )


@dataclass(frozen=True)
class BlockSolution:
    """One block's ``working_set``, ``coefficients``, constraint ``duals`` and ``pricing`` data.

    ``scale`` is the response's standard deviation, for tolerances.
    """

    working_set: WorkingSet
    coefficients: Array
    duals: Array
    scale: float
    pricing: PricingData


@dataclass(frozen=True)
class Constraints:
    """``b[nonnegative] >= 0`` and ``matrix @ b <= limits``, ordered as in a working set.

    The mask ``is_equality`` marks equalities. Among optimal fits the solver minimizes ``cost @ b``.
    """

    nonnegative: Array
    matrix: Matrix
    limits: Array
    cost: Array | None = None
    is_equality: Array | None = None

    @classmethod
    def from_nonnegative(cls, nonnegative: Array) -> "Constraints":
        """Return only the sign constraints of the mask ``nonnegative`` ``(variable_count,)``."""
        return cls(nonnegative, np.zeros((0, len(nonnegative))), np.zeros(0))

    @classmethod
    def from_cone(cls, matrix: Matrix, is_equality: Array | None = None) -> "Constraints":
        """Return ``matrix @ b <= 0``, for ``matrix`` ``(constraint_count, variable_count)``."""
        count, width = matrix.shape
        return cls(np.zeros(width, dtype=bool), matrix, np.zeros(count), is_equality=is_equality)

    @property
    def equality_mask(self) -> Array:
        """``is_equality`` as a mask ``(constraint_count,)``, all false if it is None."""
        return (
            np.zeros(len(self.limits), dtype=bool) if self.is_equality is None else self.is_equality
        )

    def is_feasible(self, solution: BlockSolution) -> bool:
        """Return whether ``solution`` satisfies ``matrix @ b <= limits`` within tolerance."""
        excess = self.matrix @ solution.coefficients - self.limits
        return bool((excess <= _FEASIBILITY_RTOL * solution.scale).all())

    def find_active(self, solution: BlockSolution) -> Array:
        """Return the mask ``(constraint_count,)`` of the constraints active at ``solution``."""
        magnitude = abs(self.matrix) @ (np.abs(solution.coefficients) + solution.scale)
        return self.limits - self.matrix @ solution.coefficients <= _ACTIVE_RTOL * magnitude


class Block:
    def get_initial_working_set(self) -> WorkingSet:
        """Return the initial working set."""
        raise NotImplementedError

    def build_columns(self, variables: Array) -> Matrix:
        """Return the columns ``(row_count, len(variables))``, zero for auxiliary variables."""
        raise NotImplementedError

    def build_constraints(self, working_set: WorkingSet) -> Constraints:
        """Return the constraints over ``working_set``."""
        return Constraints.from_nonnegative(np.zeros(len(working_set.variables), dtype=bool))

    def get_penalty(self, variables: Array) -> Array:
        """Return the ridge penalty of each of ``variables``. Penalized ones are never dropped."""
        return np.zeros(len(variables))

    def update_working_set(self, solution: BlockSolution) -> WorkingSet:
        """Return the next working set: price in new entries at ``solution``, drop inactive ones."""
        return solution.working_set

    def compute_violation(self, solution: BlockSolution) -> float:
        """Return the KKT violation outside the working set, relative to ``solution.scale``."""
        return 0.0

    def compute_fitted(self, solution: BlockSolution) -> Array:
        """Return the contribution ``(row_count,)`` of ``solution`` to the linear predictor."""
        return self.build_columns(solution.working_set.variables) @ solution.coefficients
