"""Generate the cuts of one ``subject to`` condition for the cutting-plane method."""

from collections.abc import Sequence
from itertools import permutations
from typing import Protocol

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.facial_reduction import build_contact_equations, find_contact_values
from shapeform.constraints.matrix import ConstraintBuilder, LinearConstraints
from shapeform.constraints.oracle.max_violation import SeparationOracle
from shapeform.design.predictor import Predictor
from shapeform.errors import SolveError
from shapeform.tolerances import KKT_TOLERANCE

# Relative to the response scale: the violation that adds a cut, and the slack that is zero.
_VIOLATION_RTOL, _ACTIVE_RTOL = 4e-8, 1e-6


class RelaxedFit(Protocol):
    """The current ``predictor`` of one model, with its ``oracles`` by condition index."""

    predictor: Predictor
    oracles: list[SeparationOracle]
    response_scale: float

    def make_builder(self) -> ConstraintBuilder:
        """Return the builder of cuts on the variables of the relaxed program."""


class ConditionOracle:
    """Finds the cuts of the condition ``index`` that the current ``fit`` violates.

    ``violation`` bounds the latest violation, relative to the response scale, and ``cut_points``
    has the points of all cuts so far.
    """

    def __init__(self, fit: RelaxedFit, index: int) -> None:
        self.fit, self.index, self.violation = fit, index, np.inf
        self.constraint = fit.oracles[index].constraint
        self.is_equality = self.constraint.condition.is_equality
        self.cut_points = np.zeros((0, len(self.constraint.base_point)))
        self._has_named_cuts = self.is_equality

    @property
    def is_active(self) -> bool:
        return self.is_equality or bool(len(self.cut_points) and self.violation > -_ACTIVE_RTOL)

    def find_violated_points(self) -> Array:
        """Update ``violation``, and return the points ``(n, columns)`` of the largest violations.

        This evaluates the predictor, so it does not rely on the constraint matrices.
        """
        predictor = self.fit.predictor
        linear = np.append(predictor.intercept, predictor.coefficients)
        self.violation, points = self.fit.oracles[self.index].find_max_violation(
            predictor, linear, self.fit.response_scale, _VIOLATION_RTOL
        )
        return points

    def find_cuts(self) -> LinearConstraints | None:
        points = self.find_violated_points()
        if not len(points):
            return None
        if not self._has_named_cuts:
            # Cuts only converge to a named point, so they would miss infeasibility there.
            named = self.constraint.get_named_points([o.constraint for o in self.fit.oracles])
            is_cut = (named[:, None] == self.cut_points).all(axis=2).any(axis=1)
            points, self._has_named_cuts = np.vstack([points, named[~is_cut]]), True
        self.cut_points = np.vstack([self.cut_points, points])
        return self.fit.make_builder().build_at_points(self.index, points)

    def check_satisfied(self) -> None:
        if not self.violation < KKT_TOLERANCE:
            raise SolveError(
                f"{self.constraint.condition.text} could not be shown to hold everywhere: it may "
                f"miss by {self.violation:.1e} of the response's spread. Use fewer knots or a "
                "narrower range"
            )


def build_equations(oracles: Sequence[ConditionOracle]) -> list[LinearConstraints]:
    """Return the equations of one fit's ``oracles``: the equalities, and tangent inequalities."""
    equations, contacts = [], []
    for oracle in oracles:
        if oracle.is_equality:
            equations.append(oracle.fit.make_builder().build_spanning(oracle.index))
            oracle.cut_points = equations[-1].points
    for general, other in permutations([o for o in oracles if not o.is_equality], 2):
        values = find_contact_values(general.constraint, other.constraint)
        if values is None:
            continue
        points = other.fit.oracles[other.index].sample_points()
        points[:, list(values)] = list(values.values())
        points = points[general.constraint.contains_points(points)]
        if len(points):
            builder = general.fit.make_builder()
            contacts.append(build_contact_equations(builder, general.index, points, list(values)))
            for oracle in (general, other):
                oracle.cut_points = np.vstack([oracle.cut_points, points])
    if contacts:
        equations.append(LinearConstraints.concatenate(contacts).select_independent())
    return equations
