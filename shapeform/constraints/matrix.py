"""Constraints evaluated at points, as linear constraints on the variables of every block."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, optimize, sparse

from shapeform.arrays import Array, multiply_thresholded
from shapeform.constraints.oracle.max_violation import SeparationOracle
from shapeform.data.design import Inputs
from shapeform.design.bound_model import SIGNED, BoundModel
from shapeform.program.program import EFFECTS, RANDOM, UNPENALIZED, Program, SharedConstraints
from shapeform.tolerances import CANCELLATION_RTOL

_RANK_RTOL = 1e-9  # relative to the first pivot
_INFEASIBLE = 2  # linprog's status
NO_CONSTRAINT_INDEX = -1  # marks a row that belongs to no constraint of the formula


@dataclass(frozen=True)
class LinearConstraints:
    """``matrices`` maps a block to its coefficients ``(n, variables)``; an omitted block has zeros.

    Row ``i`` has the upper limit ``limits[i]``, is an equality if ``equal[i]``, and states the
    formula's constraint ``constraint_indices[i]`` at ``points[i]``.
    """

    matrices: dict[str, Array]
    limits: Array
    equal: Array
    constraint_indices: Array
    points: Array

    @classmethod
    def concatenate(cls, parts: Sequence["LinearConstraints"]) -> "LinearConstraints":
        """Return the constraints of all ``parts``, in order."""
        widths = {name: m.shape[1] for part in parts for name, m in part.matrices.items()}
        entries = {
            name: np.vstack([p.matrices.get(name, np.zeros((len(p.limits), width))) for p in parts])
            for name, width in widths.items()
        }
        others = zip(*((p.limits, p.equal, p.constraint_indices, p.points) for p in parts))
        return cls(entries, *map(np.concatenate, others))

    @classmethod
    def from_upper_bound(
        cls, entries: dict[str, Array], limit: float, point: Array
    ) -> "LinearConstraints":
        """Return the inequalities ``entries <= limit``, which belong to no formula constraint."""
        count = len(next(iter(entries.values())))
        repeated = (
            np.full(count, limit),
            np.zeros(count, dtype=bool),
            np.full(count, NO_CONSTRAINT_INDEX),
        )
        return cls(entries, *repeated, np.tile(point, (count, 1)))

    def take(self, indices: Array) -> "LinearConstraints":
        """Return the constraints at ``indices``."""
        entries = {name: array[indices] for name, array in self.matrices.items()}
        others = (self.limits, self.equal, self.constraint_indices, self.points)
        return LinearConstraints(entries, *(array[indices] for array in others))

    def select_independent(self) -> "LinearConstraints":
        """Return linearly independent rows that span these equations, by pivoted QR."""
        matrix = np.column_stack([*self.matrices.values(), self.limits])
        sizes = np.abs(matrix).max(axis=0)
        r_factor, order = linalg.qr((matrix / np.where(sizes, sizes, 1)).T, mode="r", pivoting=True)
        pivots = np.abs(np.diag(r_factor))
        return self.take(order[: np.count_nonzero(pivots > _RANK_RTOL * pivots[0])])

    def apply_to(self, program: Program) -> Program:
        """Return ``program`` with these as its shared constraints."""

        def get_matrix(name: str, variables: Array) -> Array:
            if name not in self.matrices:
                return np.zeros((len(self.limits), len(variables)))
            all_variables = program.blocks[name].get_initial_working_set().variables
            return self.matrices[name][:, np.searchsorted(all_variables, variables)]

        return replace(program, shared=SharedConstraints(get_matrix, self.limits, self.equal))

    def is_feasible(self, program: Program, scale: float) -> bool:
        """Return whether an LP finds these and the shape constraints of ``program`` feasible.

        Limits are divided by the response ``scale``.
        """
        blocks = [program.blocks[name] for name in self.matrices]
        parts = [block.build_constraints(block.get_initial_working_set()) for block in blocks]
        shared = np.hstack(list(self.matrices.values()))
        shapes = sparse.block_diag([sparse.coo_array(part.matrix) for part in parts])
        matrix = sparse.vstack([shapes, sparse.coo_array(shared)])
        upper = np.concatenate([*(part.limits for part in parts), self.limits]) / scale
        equalities = [part.equality_mask for part in parts]
        lower = np.where(np.concatenate([*equalities, self.equal]), upper, -np.inf)
        nonnegative = np.concatenate([part.nonnegative for part in parts])
        column_scale = np.abs(shared).max(axis=0, initial=0)
        result = optimize.milp(
            np.zeros(len(nonnegative)),
            constraints=optimize.LinearConstraint(
                sparse.csr_array(matrix) / np.where(column_scale > 1, column_scale, 1), lower, upper
            ),
            bounds=optimize.Bounds(np.where(nonnegative, 0, -np.inf)),
        )
        return bool(result.status != _INFEASIBLE)


@dataclass(frozen=True)
class ConstraintBuilder:
    """Builds the constraints of ``oracles``, which involve the blocks ``block_names`` of ``model``.

    In the constrained program, the blocks' names start with ``prefix``.
    """

    model: BoundModel
    oracles: Sequence[SeparationOracle]
    block_names: Sequence[str]
    prefix: str = ""

    def build_at_points(self, index: int, points: Array) -> LinearConstraints:
        """Return the constraint ``index`` at ``points`` ``(n, columns)``."""
        oracle, count = self.oracles[index], len(points)
        constraint, stencil = oracle.constraint, oracle.build_stencil(points)
        columns = self.build_columns(stencil.inputs)
        entries = {
            name: multiply_thresholded(stencil.weights, matrix, CANCELLATION_RTOL)
            for name, matrix in columns.items()
        }
        model, linear = self.model, constraint.coefficients[1:]
        entries[UNPENALIZED][:, : model.graph.intercept] += constraint.coefficients[0]
        entries[UNPENALIZED][:, model.linear_slice] += linear[model.signs == 0]
        if SIGNED in entries:
            entries[SIGNED] += (linear * model.signs)[model.signs != 0]
        repeated = (constraint.limit, constraint.condition.is_equality, index)
        limits, equal, indices = (np.full(count, value) for value in repeated)
        entries = {self.prefix + name: matrix for name, matrix in entries.items()}
        return LinearConstraints(entries, limits, equal, indices, points)

    def build_spanning(self, index: int) -> LinearConstraints:
        """Return independent constraints, by pivoted QR, that imply the equality ``index``."""
        return self.build_at_points(index, self.oracles[index].sample_points()).select_independent()

    def build_slopes(self, index: int, points: Array, column: int) -> LinearConstraints:
        """Return the slope of the constraint ``index`` at ``points``, per range of ``column``."""
        oracle = self.oracles[index]
        nodes, weights = oracle.build_slope_weights(points, column)
        weights = sparse.csr_array(sparse.block_diag(weights[:, None]))
        weights *= np.ptp(oracle.constraint.ranges[column])
        values = self.build_at_points(index, nodes)
        entries = {
            name: multiply_thresholded(weights, part, CANCELLATION_RTOL)
            for name, part in values.matrices.items()
        }
        template = values.take(np.arange(len(points)))
        return replace(template, matrices=entries, limits=np.zeros(len(points)), points=points)

    def build_columns(self, inputs: Inputs) -> dict[str, Array]:
        """Return the design matrix ``(points, variables)`` of each block at ``inputs``."""
        model, count = self.model, len(inputs.linear)
        unpenalized, has_sign = np.zeros((count, model.unpenalized.shape[1])), model.signs != 0
        unpenalized[:, : model.graph.intercept] = 1
        unpenalized[:, model.linear_slice] = inputs.linear[:, ~has_sign]
        columns = {UNPENALIZED: unpenalized}
        if has_sign.any():
            columns[SIGNED] = inputs.linear[:, has_sign] * model.signs[has_sign]
        for name in self.block_names:
            layout = model.layouts[name]
            level = list(model.get_layouts(layout.term_index)).index(name)
            in_level = inputs.groups.get(layout.term_index, np.zeros(count))[:, None] == level
            term_columns, matrix = layout.block.evaluate_columns(
                inputs.covariates[layout.term_index]
            )
            unpenalized[:, layout.unpenalized] = term_columns * in_level
            columns[name] = matrix * in_level
            if layout.constant_index is not None:
                unpenalized[:, [layout.constant_index]] = in_level
        if effects := model.effects:
            # An unobserved combination of levels gets the weighted mean effect.
            weight_sums = [
                np.bincount(codes, model.unwhitened.weights) for codes in effects.codes.T
            ]
            columns[EFFECTS] = _encode_levels(inputs.effects, [w / w.sum() for w in weight_sums])
        if random := model.random:
            codes, values = inputs.random, np.ones((count, len(random.level_counts)))
            if random.axes is not None:
                codes = np.repeat(codes, random.widths, axis=1)
                for j, slopes in inputs.slopes.items():
                    values[:, random.blocks[j]][:, 1:] = slopes
                values = values @ random.axes
            dummies = _encode_levels(codes, list(map(np.zeros, random.level_counts)))
            columns[RANDOM] = dummies * np.repeat(values, random.level_counts, axis=1)
        return columns


def _encode_levels(codes: Array, defaults: Sequence[Array]) -> Array:
    pairs = zip(codes.T[:, :, None], defaults)
    return np.hstack([np.where(c < 0, row, c == np.arange(len(row))) for c, row in pairs])
