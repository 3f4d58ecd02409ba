"""A lattice term as a block: nonnegative weights on products, a bound and slope constraints."""

from dataclasses import dataclass, field, replace

import numpy as np

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.linalg.design_matrix import as_design_matrix
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.solvers.presolve.reduced_basis import ReducedBlock, ReducibleBlock
from shapeform.terms.axes import Box, build_interpolation_matrix
from shapeform.terms.base import PiecewiseStructure, TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.lattice import products, reduced_basis, slopes
from shapeform.terms.lattice.columns import Lattice, lookup_knots
from shapeform.terms.lattice.components import list_interactions
from shapeform.terms.lattice.function import LatticeFunction, merge_knots
from shapeform.terms.lattice.knot_limit import can_thin, revise_lattice
from shapeform.terms.lattice.monotone import BUDGET_ID, SlopeConstraints
from shapeform.terms.lattice.pricing import LatticePricer


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LatticeBlock(TermBlock, ReducibleBlock):
    """The block of ``spec`` with ``knots`` per axis, on covariates scaled by ``box``."""

    supports_pointwise = True

    spec: BasisSpec
    box: Box
    knots: list[Array]
    knot_summary: str
    lattice: Lattice
    linear_masks: Array
    slope_constraints: SlopeConstraints
    oracle_knots: list[Array]  # breakpoints for the separation oracle
    unpenalized_names: list[str]
    size: int
    description: str
    bound: float | None = None
    all_variables: Array | None = None  # set by materialization
    reduced_cache: list[ReducedBlock] = field(default_factory=list)  # the latest, for every bound

    @classmethod
    def from_knots(
        cls, spec: BasisSpec, box: Box, knots: list[Array], summary: str, u: Array
    ) -> "LatticeBlock":
        """Return the block at the scaled covariates ``u`` ``(rows, d)``."""
        term = spec.term
        monotone = (
            [] if term.traits.is_piecewise_constant else np.flatnonzero(term.direction).tolist()
        )
        subsets = [] if term.traits.is_piecewise_constant else list_interactions(term)
        # Products that enter a slope constraint are variables; the rest are unpenalized columns.
        bounded = [subset for subset in subsets if not set(subset).isdisjoint(monotone)]
        unbounded = [subset for subset in subsets if subset not in bounded]
        masks = [[j in s for j in range(len(knots))] for s in unbounded + bounded]
        lattice = Lattice.from_term(term, box.scale_knots(knots), u, bounded)
        sizes = " x ".join(f"{len(grid):,}" for grid in knots[: len(term.x)])
        description = f"lattice: {sizes} points, {summary}"
        if can_thin(term, max(map(len, knots))):
            description += "; the fit thins it if the data have almost no noise"
        return cls(
            spec=spec,
            box=box,
            knots=knots,
            knot_summary=summary,
            lattice=lattice,
            linear_masks=np.array(masks, bool).reshape(-1, len(knots)),
            slope_constraints=SlopeConstraints(term, lattice, monotone),
            oracle_knots=[column[[0, -1]] for column in knots],
            unpenalized_names=[":".join(term.covariates[j].label for j in s) for s in unbounded],
            size=lattice.count_columns(),
            description=description,
        )

    @property
    def term(self) -> TermSpec:
        return self.spec.term

    def with_bound(self, bound: float | None) -> "LatticeBlock":
        return replace(self, bound=bound)

    @property
    def unpenalized_columns(self) -> Array:
        return self._evaluate_unpenalized(self.lattice.padded)

    def materialize(self) -> "LatticeBlock":
        """Return the block with every variable, since pricing cannot account for shared
        constraints.
        """
        return replace(
            self,
            all_variables=self.lattice.list_variables(),
            oracle_knots=self.knots,
            slope_constraints=self.slope_constraints.fork(),
        )

    def evaluate_columns(self, x: Array) -> tuple[Array, Array]:
        lattice, variables = self.lattice, self.get_initial_working_set().variables
        padded = products.pad_covariates(self.box.scale(x))
        knots = lookup_knots(lattice.grids, lattice.get_prediction_ranks(variables))
        values = products.evaluate_products(knots, padded, lattice.factor)
        return self._evaluate_unpenalized(padded), values.T * lattice.get_signs(variables)

    def get_piecewise_structure(self) -> PiecewiseStructure:
        sets = {(*face.axes, *face.linear) for face in self.lattice.components}
        sets |= {tuple(np.flatnonzero(present).tolist()) for present in self.linear_masks}
        return PiecewiseStructure(
            sorted(sets), [int(not self.lattice.steps)] * len(self.knots), self.oracle_knots
        )

    def specialize_to(self, point: BlockSolution) -> "LatticeBlock":
        if self.all_variables is not None:
            return self
        used = self.build_function(np.zeros(len(self.unpenalized_names)), point).knots
        knots = [
            np.union1d(old, new[~np.isnan(new)]) for old, new in zip(self.oracle_knots, used.T)
        ]
        return replace(self, oracle_knots=knots)

    def get_initial_working_set(self) -> WorkingSet:
        budget = np.array([BUDGET_ID] * (self.bound is not None), int)
        if self.all_variables is None:
            return WorkingSet(np.arange(self.lattice.linear_count), budget)
        return WorkingSet(
            self.all_variables, np.append(budget, self.slope_constraints.get_constraint_ids())
        )

    def build_columns(self, variables: Array) -> Array:
        return self.lattice.build_columns(variables)

    def build_constraints(self, working: WorkingSet) -> Constraints:
        nonnegative = working.variables >= self.lattice.linear_count
        matrix = np.empty((len(working.constraint_ids), len(nonnegative)))
        limits = np.zeros(len(working.constraint_ids))
        for i, id_ in enumerate(working.constraint_ids):
            if id_ == BUDGET_ID:
                matrix[i], limits[i] = nonnegative, self.bound
            else:
                matrix[i] = self.slope_constraints.compute_coefficients(id_, working.variables)
        return Constraints(nonnegative, matrix, limits, nonnegative.astype(float))

    def update_working_set(self, point: BlockSolution) -> WorkingSet:
        variables = point.working_set.variables
        ids = self.slope_constraints.generate_violated(point)
        if self.all_variables is not None:
            return point.working_set | WorkingSet(constraint_ids=ids)
        if point.pricing.allows_truncation and self.revise_basis(point):
            return point.working_set
        kept = variables[self._find_active(point)]
        variables, partial = self.make_pricer(point).extend_variables(kept)
        return WorkingSet(
            variables, np.union1d(point.working_set.constraint_ids, ids).astype(int), partial
        )

    def revise_basis(self, point: BlockSolution) -> BasisSpec | None:
        if self.all_variables is not None:
            return None
        active_count = int(np.count_nonzero(self._find_active(point)))
        return revise_lattice(self.spec, active_count, point.pricing.relative_loss)

    def compute_violation(self, point: BlockSolution) -> float:
        violation = self.slope_constraints.compute_violation(point)
        return (
            self.make_pricer(point).bound_violation(violation)
            if self.all_variables is None
            else violation
        )

    def make_pricer(self, point: BlockSolution) -> LatticePricer:
        """Return the column pricer at the solution ``point``."""
        return LatticePricer(self.lattice, self.slope_constraints, point)

    def reduce_basis(self, working: WorkingSet) -> ReducedBlock | None:
        """Return the block on lattice points, which is exact: columns are multilinear between
        knots.
        """
        if not (self.reduced_cache and self.reduced_cache[0].is_complete):
            ranks = self.lattice.encoding.decode_ranks(working.variables)
            indices = reduced_basis.select_grid_indices(self.lattice.axes, len(self.term.x), ranks)
            if indices is None:
                return None
            self.reduced_cache[:] = [self._build_reduced_block(indices)]
        (reduced,) = self.reduced_cache
        assert isinstance(reduced.block, LatticeBlock)
        return replace(reduced, block=reduced.block.with_bound(self.bound))

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> LatticeFunction:
        lattice, variables = self.lattice, point.working_set.variables
        weights = point.coefficients * lattice.get_signs(variables)
        active = (variables >= lattice.linear_count) & (weights != 0)
        knots = lookup_knots(self.knots, lattice.get_prediction_ranks(variables[active]))
        linear_weights = np.concatenate([unpenalized_coef, weights[: lattice.linear_count]])
        end_slopes = None
        if self.slope_constraints.axes or len(set(self.term.curvature)) > 1:
            all_weights = np.append(linear_weights, weights[active])
            end_slopes = self._compute_end_slopes(variables[active], all_weights)
        return LatticeFunction(
            self.box,
            lattice.steps,
            self.linear_masks,
            linear_weights,
            beyond=end_slopes,
            lattice=f"{self.knot_summary}, {self.size:,} columns",
            **merge_knots(knots, weights[active]),
        )

    def _find_active(self, point: BlockSolution) -> Array:
        return (point.coefficients > 0) | (point.working_set.variables < self.lattice.linear_count)

    def _evaluate_unpenalized(self, padded: Array) -> Array:
        knots = np.where(self.linear_masks[: len(self.unpenalized_names)], 0, np.nan)
        return products.evaluate_products(knots, padded, "line").T

    def _build_reduced_block(self, indices: list[Array]) -> ReducedBlock:
        lattice = self.lattice
        reduced = replace(self, lattice=lattice.restrict_to_grid(indices), reduced_cache=[])
        is_full = all(len(column) > axis.max_index for axis, column in zip(lattice.axes, indices))
        grids = [axis.knots for axis in reduced.lattice.axes]
        basis_matrix = build_interpolation_matrix(grids, lattice.padded[:-1].T, lattice.steps)
        free = np.column_stack([reduced.lattice.padded[-1], reduced.unpenalized_columns])
        return ReducedBlock(reduced, as_design_matrix(basis_matrix), free, is_full, object())

    def _compute_end_slopes(self, variables: Array, weights: Array) -> Array:
        """Return the extrapolation slopes. ``weights`` lists linear products, then
        ``variables``.
        """
        knots = np.vstack(
            [np.where(self.linear_masks, 0, np.nan), self.lattice.get_knots(variables)]
        )
        linear = (0,) * len(self.term.z)
        end_slopes = slopes.compute_extrapolation_slopes(
            knots, weights, np.array(self.term.curvature + linear)
        )
        wrong_sign = end_slopes * np.array(self.term.direction + linear) < 0
        end_slopes[wrong_sign] = 0  # extrapolation would magnify this rounding error
        return end_slopes
