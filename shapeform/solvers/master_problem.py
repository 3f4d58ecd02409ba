"""The master problem of column generation, for squared or pinball loss, in standardized units.

Restricted to working sets it is a `Subproblem`: minimize ``|target - Z x|^2 + ridge @ x**2`` under
sign and linear constraints. The centered response has norm one, as has each column of ``Z`` with
its ridge, so tolerances are independent of the data's scale. An `Iterate` is a primal-dual point.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.block import Block, BlockSolution, Constraints, WorkingSet
from shapeform.program.pricing import PricingData
from shapeform.program.program import Program, Solution
from shapeform.solvers.column_cache import ColumnCache
from shapeform.solvers.presolve.residual_space import ResidualSpace
from shapeform.solvers.qp.quadratic_program import QuadraticProgram
from shapeform.tolerances import RESIDUAL_ATOL

# A prolongated residual's error is this multiple of the KKT residual, up to the maximum.
_ERROR_FACTOR, _MAX_RESIDUAL_ATOL = 4, 100 * RESIDUAL_ATOL
_CONSTANT_RTOL = 1e-15  # a response with a smaller relative standard deviation is constant
# Constraints with auxiliary variables form a narrow cone. The solver starts at unit slacks, far
# from the optimum, and can stall unless the constraints are scaled up by this factor.
_CONE_SCALE = 3.0
# A noiseless quantile fit has such large penalties that unpenalized slopes dominate constraints.
_MAX_CONSTRAINT_NORM = 10.0

Solver = Callable[["Subproblem", bool], "Iterate"]


@dataclass(frozen=True)
class MasterProblem:
    """A presolved ``program``. ``blocks`` are its blocks, or reduced ones in a `ReducedSpace`.

    ``solve_subproblem(subproblem, through_cvxpy)`` is the inner solver, and ``scale`` the
    response's standard deviation. Only the latest subproblem is solvable, because all share the
    cache ``columns``. A fit that ``is_approximate`` is never certified.
    """

    program: Program
    blocks: Sequence[Block]
    space: ResidualSpace
    columns: ColumnCache
    scale: float
    solve_subproblem: Solver
    is_approximate: bool = False

    @classmethod
    def from_program(cls, program: Program, solver: Solver) -> "MasterProblem":
        """Standardize ``program``, with ``solver`` as the solver of its subproblems."""
        response = program.response - program.offset
        weights = program.weights / program.weights.sum()
        projected = np.zeros((len(weights), 0)) if program.projected is None else program.projected
        intercept = program.intercept and program.projected is not None
        ridge = program.absorbed_penalty / program.weights.sum()
        residualizer = Residualizer(projected, weights, intercept, program.absorbed, ridge)
        centered = response - (weights @ response if program.intercept else 0)
        scale = float(np.linalg.norm(residualizer.sqrt_weights * centered))
        magnitude = np.abs(response).max()
        if scale <= _CONSTANT_RTOL * magnitude:
            scale, centered = float(magnitude) or 1.0, np.zeros(len(weights))
        target = residualizer.embed_values(centered if intercept else response) / scale
        space = ResidualSpace(
            residualizer, residualizer.residualize(residualizer.residualize(target))
        )
        return cls(program, list(program.blocks.values()), space, ColumnCache(space), scale, solver)

    def rebind_program(self, program: Program, solver: Solver) -> "MasterProblem":
        """Return the full-space problem for a ``program`` with the same data and columns."""
        space = self.space.full_space
        cache = self.columns if space is self.space else ColumnCache(space)
        blocks = list(program.blocks.values())
        return MasterProblem(program, blocks, space, cache, self.scale, solver, self.is_approximate)

    @property
    def is_piecewise_linear(self) -> bool:
        """Whether the loss is piecewise linear, so a column with a positive score may not
        lower it.
        """
        return self.program.loss.quantile_level is not None

    def build_subproblem(self, sets: Sequence[WorkingSet]) -> "Subproblem":
        """Return the standardized problem restricted to ``sets``, one working set per block."""
        columns, pairs = self.columns, list(zip(self.blocks, sets))
        columns.select_columns(self.blocks, sets, self.is_piecewise_linear)
        parts = [block.build_constraints(ws) for block, ws in pairs]
        auxiliary = np.zeros(len(columns.norms) - sum(len(part.nonnegative) for part in parts))
        nonnegative = np.concatenate([*(part.nonnegative for part in parts), auxiliary > 0])
        costs = (
            np.zeros(len(part.nonnegative)) if part.cost is None else part.cost for part in parts
        )

        penalty = np.concatenate([*(b.get_penalty(ws.variables) for b, ws in pairs), auxiliary])
        penalty *= (2 * self.scale if self.is_piecewise_linear else 1) / self.program.weights.sum()
        norms = np.sqrt(columns.norms**2 + penalty)
        scales, shrinkage, ridge = self.scale / norms, columns.norms / norms, penalty / norms**2
        gram = _add_ridge(columns.gram, shrinkage, ridge) if penalty.any() else columns.gram

        as_sparse = sparse.issparse(gram)
        matrix, limits, is_equality = self._stack_constraints(parts, sets, len(scales), as_sparse)
        row_scales = np.maximum(_compute_row_norms(matrix, scales) * (limits <= 0), np.abs(limits))
        if self.is_piecewise_linear and penalty.any():
            row_norms = np.sqrt(sparse.csr_array(matrix).power(2) @ scales**2)
            row_scales = np.maximum(row_scales, row_norms / _MAX_CONSTRAINT_NORM)
        row_scales[row_scales == 0] = 1
        if penalty.any() and not gram.diagonal().all():
            row_scales /= _CONE_SCALE
        matrix *= scales  # in place, since there may be tens of millions of entries
        matrix *= (1 / row_scales)[:, None]
        rhs = shrinkage * columns.rmatvec(self.space.target)
        tss = self.space.compute_squared_norm(self.space.target)
        matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
        qp = QuadraticProgram(gram, rhs, tss, nonnegative, matrix, limits / row_scales, is_equality)
        cost = np.concatenate([*costs, auxiliary])
        return Subproblem(self, tuple(sets), qp, scales, row_scales, shrinkage, ridge, cost)

    def _stack_constraints(
        self, parts: list[Constraints], sets: Sequence[WorkingSet], width: int, as_sparse: bool
    ) -> tuple[Matrix, Array, Array]:
        """Return the matrix, limits and equality mask of the block and shared constraints."""
        matrix = _build_block_diagonal([part.matrix for part in parts], width, as_sparse)
        limits = [np.zeros(0), *(part.limits for part in parts)]
        is_equality = [np.zeros(0, dtype=bool), *(part.equality_mask for part in parts)]
        if shared := self.program.shared:
            entries = [
                shared.build_matrix(n, w.variables) for n, w in zip(self.program.blocks, sets)
            ]
            # Absorbed effects follow the blocks' variables and are in no shared constraint.
            entries.append(np.zeros((len(shared.limits), width - sum(e.shape[1] for e in entries))))
            stack = sparse.vstack if as_sparse else np.vstack
            matrix = stack([matrix, np.hstack(entries)])
            limits, is_equality = [*limits, shared.limits], [*is_equality, shared.is_equality]
        return matrix, np.concatenate(limits), np.concatenate(is_equality)


@dataclass(frozen=True)
class Subproblem:
    """The ``qp`` over ``sets``. ``column_scale`` and ``constraint_scale`` undo its scaling.

    A penalized column is the cached one times ``shrinkage``. Variables after those of the working
    sets belong to unpenalized columns, which sparse blocks and the pinball loss cannot project out.
    """

    master: MasterProblem
    sets: tuple[WorkingSet, ...]
    qp: QuadraticProgram
    column_scale: Array
    constraint_scale: Array
    shrinkage: Array
    ridge: Array
    cost: Array

    @property
    def offsets(self) -> Array:
        """The index of each block's first variable, followed by their total count."""
        return np.cumsum([0, *(len(ws.variables) for ws in self.sets)])

    def compute_negative_gradient(self, x: Array, duals: Array) -> Array:
        """Return the Lagrangian's negative gradient ``(variable_count,)`` at ``x`` and ``duals``.

        It is computed from the residual, because the Gram matrix would lose precision.
        """
        return self._compute_scores(self._compute_residual(x), x, duals)

    def build_iterate(self, x: Array, duals: Array) -> "Iterate":
        """Evaluate ``x`` ``(variable_count,)`` and ``duals`` ``(constraint_count,)``."""
        residual, space = self._compute_residual(x), self.master.space
        error = self.qp.compute_kkt_residual(x, duals, self._compute_scores(residual, x, duals))
        residual = space.residualize(residual)
        loss = space.compute_squared_norm(residual) + self.ridge @ x**2
        return Iterate(self, x, duals, residual, loss, error)

    def transfer_duals(self, previous: "Iterate") -> Array:
        """Return the duals of ``previous``, reindexed to this subproblem's constraints."""
        return self._gather_duals(previous.split_by_block(), previous.shared_duals)

    def transfer_variables(self, solutions: Sequence[BlockSolution]) -> Array:
        """Return the block ``solutions`` as standardized variables, with zero for new ones."""
        values = np.zeros(len(self.column_scale))
        for solution, ws, start in zip(solutions, self.sets, self.offsets):
            coef = reindex_values(
                solution.working_set.variables, solution.coefficients, ws.variables
            )
            values[start : start + len(coef)] = coef
        return values / self.column_scale

    def transfer_solution(self, previous: Solution) -> tuple[Array, Array]:
        """Return the variables and duals of ``previous``, reindexed to these working sets."""
        parts = list(previous.block_solutions.values())
        return self.transfer_variables(parts), self._gather_duals(parts, previous.shared_duals)

    def _gather_duals(self, solutions: Sequence[BlockSolution], shared: Array) -> Array:
        pairs = zip(solutions, self.sets)
        duals = [
            reindex_values(solution.working_set.constraint_ids, solution.duals, new.constraint_ids)
            for solution, new in pairs
        ]
        return np.concatenate([*duals, shared]) * self.constraint_scale / self.master.scale**2

    def _compute_residual(self, x: Array) -> Array:
        return self.master.space.target - self.master.columns.matvec(self.shrinkage * x)

    def _compute_scores(self, residual: Array, x: Array, duals: Array) -> Array:
        scores = self.shrinkage * self.master.columns.rmatvec(residual)
        return scores - self.ridge * x - duals @ self.qp.matrix


@dataclass(frozen=True)
class Iterate:
    """Primal ``x`` and ``duals`` of a ``subproblem``, with its ``kkt_residual`` on the working
    sets.

    ``residual`` has the rows' scores as a vector of the space. ``fitted`` is set if the
    coefficients of the unpenalized columns are not their least squares coefficients.
    """

    subproblem: Subproblem
    x: Array
    duals: Array
    residual: Array
    loss: float
    kkt_residual: float
    fitted: Array | None = None
    through_cvxpy: bool = False
    needs_polish: bool = False

    @property
    def master(self) -> MasterProblem:
        return self.subproblem.master

    @property
    def sets(self) -> tuple[WorkingSet, ...]:
        return self.subproblem.sets

    @property
    def shared_duals(self) -> Array:
        return self._duals[sum(len(ws.constraint_ids) for ws in self.sets) :]

    @property
    def _duals(self) -> Array:
        return self.duals * self.master.scale**2 / self.subproblem.constraint_scale

    def build_pricing(self, atol: float = RESIDUAL_ATOL) -> PricingData:
        """Return the pricing data in this space, for the standardized residual error ``atol``."""
        return self._make_pricing(self.master.space, self.residual, atol)

    def build_full_pricing(self, onto: ResidualSpace | None = None) -> PricingData:
        """Return the pricing data on the rows, or on the intermediate reduced space ``onto``."""
        atol = max(RESIDUAL_ATOL, min(_ERROR_FACTOR * self.kkt_residual, _MAX_RESIDUAL_ATOL))
        return self._make_pricing(*self.master.space.prolongate(self.residual, onto), atol)

    def split_by_block(self, pricing: PricingData | None = None) -> list[BlockSolution]:
        """Return each block's solution in the units of the response, with ``pricing`` attached."""
        pricing = pricing or self.build_pricing()
        values = np.split(self.x * self.subproblem.column_scale, self.subproblem.offsets[1:])
        duals = np.split(
            self._duals, np.cumsum([len(part.constraint_ids) for part in self.sets], dtype=int)
        )
        return [
            BlockSolution(*part, self.master.scale, pricing)
            for part in zip(self.sets, values, duals)
        ]

    def build_solution(self) -> Solution:
        """Return the program's solution, including the coefficients that were projected out."""
        master, program, pricing = self.master, self.master.program, self.build_pricing()
        solutions, fitted = self.split_by_block(pricing), np.zeros(master.space.size)
        for block, solution in zip(master.blocks, solutions):
            if solution.coefficients.any():
                fitted += block.compute_fitted(solution)
        fitted = master.space.expand_to_rows(fitted)
        target = program.response - program.offset if self.fitted is None else self.fitted
        residualizer, projected, absorbed = master.space.residualizer, np.zeros(0), np.zeros(0)
        if program.projected is not None:
            projected = residualizer.compute_coefficients(target - fitted)
            fitted += program.projected @ projected
        if program.absorbed and residualizer.absorption:
            absorbed = residualizer.absorption.estimate_effects(target - fitted)
            fitted += program.absorbed.build_columns(np.arange(len(absorbed))) @ absorbed
        by_name, duals = dict(zip(program.blocks, solutions)), self.shared_duals
        return Solution(by_name, fitted, duals, projected, absorbed, master.scale, pricing)

    def _make_pricing(self, space: ResidualSpace, residual: Array, atol: float) -> PricingData:
        scale = self.master.scale
        score = space.compute_scores(residual) * scale
        return PricingData(
            score,
            space.weights,
            atol * scale,
            space.build_norm_bound_vector,
            relative_loss=self.loss,
        )


def reindex_values(ids: Array, values: Array, new_ids: Array) -> Array:
    """Reindex ``values`` from ``ids`` (of equal length) to ``new_ids``, with zero for a new id."""
    by_id = dict(zip(ids.tolist(), values.tolist()))
    return np.array([by_id.get(key, 0.0) for key in new_ids.tolist()])


def _add_ridge(gram: Matrix, shrinkage: Array, ridge: Array) -> Matrix:
    scaled = gram * shrinkage * shrinkage[:, None]
    if sparse.issparse(gram):
        return sparse.csr_array(scaled + sparse.diags_array(ridge))
    return scaled + np.diag(ridge)


def _compute_row_norms(matrix: Matrix, scales: Array) -> Array:
    """Return the norm of each row of ``matrix`` in standardized variables."""
    if sparse.issparse(matrix):
        return np.sqrt(sparse.csr_array(matrix).power(2) @ scales**2)
    if len(scales):
        # Dense columns' scales can differ so much that one would dominate the norm.
        lower_quartile = np.sort(scales)[len(scales) // 4]
        scales = np.minimum(scales, lower_quartile)
    return np.sqrt(np.einsum("ij,ij,j->i", matrix, matrix, scales**2))


def _build_block_diagonal(matrices: list[Matrix], width: int, as_sparse: bool) -> Matrix:
    if as_sparse:
        auxiliary = np.zeros((0, width - sum(matrix.shape[1] for matrix in matrices)))
        parts = [sparse.coo_array(matrix) for matrix in (*matrices, auxiliary)]
        return sparse.csr_array(sparse.block_diag(parts))
    joined = np.zeros((sum(matrix.shape[0] for matrix in matrices), width))
    row = column = 0
    for matrix in matrices:
        block = joined[row : row + matrix.shape[0], column : column + matrix.shape[1]]
        if sparse.issparse(matrix):
            entries = sparse.coo_array(matrix)
            block[entries.coords] = entries.data
        else:
            block[:] = matrix
        row, column = row + block.shape[0], column + block.shape[1]
    return joined
