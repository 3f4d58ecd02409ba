"""Constraint generation for a monotone sum of hinge products: slope signs at violating points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from shapeform.arrays import Array
from shapeform.formula.graph import TermSpec
from shapeform.program.block import BlockSolution
from shapeform.terms.lattice import slopes
from shapeform.terms.lattice.columns import Lattice
from shapeform.terms.lattice.components import InteractionComponent
from shapeform.terms.lattice.scan import AxisView

BUDGET_ID = 0  # ID of sum(weights) <= V; slope constraints have the later IDs
_SLOPE_RTOL = 1e-11  # a smaller violation is rounding error
_CANCELLATION_FACTOR = 1e-3  # fraction of sum(|weights|) added to the scale of a violation


@dataclass(frozen=True)
class SlopeConstraints:
    """The slope constraints of ``term`` on ``lattice``, along the monotone covariates ``axes``.

    ``checkpoints`` accumulates the axis and location of each generated constraint.
    """

    term: TermSpec
    lattice: Lattice
    axes: list[int]
    checkpoints: list[tuple[int, tuple[float, ...]]] = field(default_factory=list)

    def fork(self) -> "SlopeConstraints":
        """Return a copy that generates further constraints independently."""
        return replace(self, checkpoints=list(self.checkpoints))

    def get_constraint_ids(self) -> Array:
        """Return the IDs of all constraints generated so far."""
        return 1 + np.arange(len(self.checkpoints))

    def compute_coefficients(self, constraint_id: int, variables: Array) -> Array:
        """Return the coefficients ``(variables,)`` of the constraint ``constraint_id``."""
        axis, point = self.checkpoints[constraint_id - 1]
        knots, upper = self.lattice.get_knots(variables), self._is_upper_critical(axis)
        slope = slopes.evaluate_slopes(knots, axis, upper, np.array(point))
        return self._get_violation_signs(axis, variables) * slope

    def generate_violated(self, point: BlockSolution) -> Array:
        """Register the constraints that ``point`` violates, and return their IDs."""
        violated = (entry[:2] for entry in self._find_violations(point) if entry[2] > _SLOPE_RTOL)
        return np.array([self._register_constraint(*entry) for entry in violated], dtype=int)

    def compute_violation(self, point: BlockSolution) -> float:
        """Return the largest relative slope violation at ``point``."""
        return max([0.0, *(excess for *_, excess in self._find_violations(point))])

    def add_dual_scores(
        self,
        table: Array,
        constraint_id: int,
        dual: float,
        component: InteractionComponent,
        views: Sequence[AxisView],
    ) -> None:
        """Add one constraint's ``dual`` term to the scores ``table`` of ``component`` on
        ``views``.
        """
        axis, location = self.checkpoints[constraint_id - 1]
        if axis not in component.axes + component.linear:
            return
        factors = []
        for j, view in zip(component.axes, views):
            knots = self.lattice.grids[j][view.ranks]
            has_slope = (knots == 0) | self._is_upper_critical(axis)
            factors.append(has_slope if j == axis else np.maximum(location[j] - knots, 0))
        scale = dual * np.prod([location[j] for j in component.linear if j != axis])
        sign = self.term.direction[axis] * component.sign
        table += sign * scale * reduce(np.multiply.outer, factors)

    def _is_upper_critical(self, axis: int) -> bool:
        """Whether the upper face is where this covariate's monotonicity fails first."""
        return self.term.curvature[axis] != self.term.direction[axis]

    def _get_violation_signs(self, axis: int, variables: Array) -> Array:
        return -self.term.direction[axis] * self.lattice.get_signs(variables)

    def _find_violations(self, point: BlockSolution) -> Iterator[tuple[int, Array, float]]:
        """Yield each monotone axis, the location of its largest violation, and the violation."""
        variables = point.working_set.variables
        scale = point.scale + np.abs(point.coefficients).sum() * _CANCELLATION_FACTOR
        for axis in self.axes:
            weights = point.coefficients * self._get_violation_signs(axis, variables)
            knots = self.lattice.get_knots(variables)
            slope, location = slopes.find_max_slope(
                knots, weights, axis, self._is_upper_critical(axis)
            )
            yield axis, location, slope / scale

    def _register_constraint(self, axis: int, location: Array) -> int:
        entry = (axis, tuple(location.tolist()))
        if entry not in self.checkpoints:
            self.checkpoints.append(entry)
        return self.checkpoints.index(entry) + 1
