"""The block of a product term, whose shape constraints are generated on demand."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.terms.base import PiecewiseStructure
from shapeform.terms.products.basis import ProductBasis
from shapeform.terms.products.cuts import CutPool
from shapeform.terms.products.prior import ProductPrior
from shapeform.terms.smooth.block import SmoothBlock

CUT_RTOL = 1e-10  # violation that adds a cut, relative to the response's standard deviation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProductBlock(SmoothBlock):
    """The variables of ``product_prior`` under the ``cuts``, starting from ``initial_cut_ids``."""

    basis: ProductBasis
    product_prior: ProductPrior
    cuts: CutPool
    initial_cut_ids: Array | None = None

    @property
    def needs_initial_cuts(self) -> bool:
        return self.cuts.has_shapes and self.initial_cut_ids is None

    def get_initial_working_set(self) -> WorkingSet:
        if self.initial_cut_ids is None or not self.is_constrained:
            return WorkingSet(self.variables)
        return WorkingSet(self.variables, self.initial_cut_ids)

    def build_constraints(self, working: WorkingSet) -> Constraints:
        cuts = self.cuts.get_cuts(working.constraint_ids)
        return Constraints.from_cone(-(cuts @ self.prior.transform)[:, working.variables])

    def update_working_set(self, solution: BlockSolution) -> WorkingSet:
        cuts, violations = self._find_cuts(solution)
        working = solution.working_set
        violated = self.cuts.register_cuts(cuts[violations > CUT_RTOL])
        if np.isin(violated, working.constraint_ids).all():
            return working
        active = working.constraint_ids[solution.duals > 0]
        return WorkingSet(working.variables, np.union1d(active, violated))

    def compute_violation(self, solution: BlockSolution) -> float:
        return float(self._find_cuts(solution)[1].max(initial=0))

    def get_piecewise_structure(self) -> PiecewiseStructure:
        covariate_sets = [component.axes for component in self.basis.components]
        return PiecewiseStructure(covariate_sets, [1] * len(self.basis.knots), self.basis.knots)

    def _find_cuts(self, solution: BlockSolution) -> tuple[Array, Array]:
        """Return the tightest cuts at ``solution``, and their relative violations."""
        coefficients = self.prior.transform @ self._scatter_solution(solution)
        cuts = self.cuts.find_tightest_cuts(coefficients)
        return cuts, -(cuts @ coefficients) / solution.scale
