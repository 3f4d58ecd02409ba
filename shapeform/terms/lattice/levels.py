"""Sparse parameterization of univariate isotonic regression by the values of its level sets.

Steps of 2 and 3 at the knots 4 and 7 are the value 2 from knot 4 and the value 5 from knot 7, with
the constraints ``0 <= 2`` and ``2 <= 5``. The fit is the same, but each observation involves one
variable. The ID of a variable, and of its lower constraint, is the knot where its level set starts.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.optimize import isotonic_regression

from shapeform.arrays import Array, Matrix
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.terms.base import PiecewiseStructure, TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.lattice.block import LatticeBlock
from shapeform.terms.lattice.function import LatticeFunction
from shapeform.terms.lattice.knot_limit import revise_lattice
from shapeform.terms.lattice.monotone import BUDGET_ID


class LevelSetBlock(TermBlock):
    """The level-set form of the univariate step block ``steps``."""

    supports_pointwise = True

    def __init__(self, steps: LatticeBlock) -> None:
        self.step_block = steps
        (self.axis,), self.component = steps.lattice.axes, steps.lattice.components[0]
        self.unpenalized_names = steps.unpenalized_names
        self.size = steps.size
        self.description = steps.description

    def with_bound(self, bound: float | None) -> "LevelSetBlock":
        return LevelSetBlock(self.step_block.with_bound(bound))

    def materialize(self) -> LatticeBlock:
        """Return the step block: shared constraints need fixed columns, which level sets lack."""
        return self.step_block.materialize()

    def get_piecewise_structure(self) -> PiecewiseStructure:
        return replace(self.step_block.get_piecewise_structure(), knots=self.step_block.knots)

    @property
    def unpenalized_columns(self) -> Array:
        return self.step_block.unpenalized_columns

    def get_initial_working_set(self) -> WorkingSet:
        return self.step_block.get_initial_working_set()

    def build_columns(self, variables: Array) -> Matrix:
        return _map_levels(variables)[
            np.searchsorted(variables, self.axis.interval_index, side="right")
        ]

    def build_constraints(self, working: WorkingSet) -> Constraints:
        ordering = _build_order_matrix(working.variables)
        if self.step_block.bound is None:
            return Constraints.from_cone(ordering)
        matrix = sparse.vstack([_map_levels(working.variables)[-1:], ordering], format="csr")
        limits = np.append(self.step_block.bound, np.zeros(ordering.shape[0]))
        return Constraints(np.zeros(len(working.variables), dtype=bool), matrix, limits)

    def update_working_set(self, point: BlockSolution) -> WorkingSet:
        """Split at the blocks of the PAVA fit to the partial residuals, and at each level's best
        step.

        The first is exact for a single term under least squares; the second applies to any model.
        """
        pricing = point.pricing
        interval = self.axis.interval_index
        starts = point.working_set.variables
        weights = np.bincount(interval, pricing.weights)
        observed = np.flatnonzero(weights)
        levels = np.searchsorted(starts, observed, side="right")
        gains = self._compute_gains(point)[observed]
        improving = np.flatnonzero(gains > 0)
        if not len(improving) or (pricing.allows_truncation and self.revise_basis(point)):
            return point.working_set
        improving = improving[np.argsort(-gains[improving], kind="stable")]
        best = improving[np.unique(levels[improving], return_index=True)[1]]
        values = np.append(0, point.coefficients)[levels]
        residuals = np.bincount(interval, pricing.score)[observed] / weights[observed]
        pooled = isotonic_regression(values + residuals, weights=weights[observed])
        splits = observed[np.append(pooled.blocks[1:-1], best)]
        return point.working_set | WorkingSet(splits, splits)

    def revise_basis(self, point: BlockSolution) -> BasisSpec | None:
        level_count = len(point.working_set.variables)
        return revise_lattice(self.step_block.spec, level_count, point.pricing.relative_loss)

    def compute_violation(self, point: BlockSolution) -> float:
        return self.step_block.compute_violation(self._convert_to_steps(point))

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> LatticeFunction:
        return self.step_block.build_function(unpenalized_coef, self._convert_to_steps(point))

    def _compute_gains(self, point: BlockSolution) -> Array:
        """Return the gain of a step at each knot where no level set starts."""
        view, gains = self.axis.full_view, np.zeros(self.axis.max_index + 1)
        pricer = self.step_block.make_pricer(self._convert_to_steps(point))
        gains[view.ranks] = pricer.compute_gains(self.component, [view])
        gains[point.working_set.variables] = 0
        return gains

    def _convert_to_steps(self, point: BlockSolution) -> BlockSolution:
        """Return ``point`` for the step block, where sign constraints replace order constraints."""
        working, budget = point.working_set, point.working_set.constraint_ids == BUDGET_ID
        active = Constraints.from_cone(_build_order_matrix(working.variables)).find_active(point)
        return replace(
            point,
            working_set=WorkingSet(working.variables, working.constraint_ids[budget]),
            coefficients=np.where(active, 0, np.diff(point.coefficients, prepend=0)),
            duals=point.duals[budget],
        )


def _map_levels(variables: Array) -> Matrix:
    """Return the map from ``variables`` to level values. The lowest level is fixed at zero."""
    return sparse.eye_array(len(variables) + 1, format="csr")[:, 1:]


def _build_order_matrix(variables: Array) -> Matrix:
    levels = _map_levels(variables)
    return levels[:-1] - levels[1:]
