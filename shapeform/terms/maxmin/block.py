"""``maxmin`` as a block: linear in the planes once the assignment of observations is fixed.

Constraints keep the assignment valid: an observation's plane is the minimum of its group, and each
other group has a plane that is no higher. A linear function can be added to all planes at once, so
that part goes to the unpenalized columns and a reference plane is fixed at zero.

Maxima and minima of monotone planes are monotone, so a direction is a sign constraint on each
plane's slope. The common slope along such a covariate is constrained, and is among the last
variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.formula import MaxMinSpec
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.solvers.minimum_norm import solve_minimum_norm
from shapeform.terms.axes import Box
from shapeform.terms.base import PiecewiseStructure, TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.maxmin.assignment import Assignment
from shapeform.terms.maxmin.function import MaxMinFunction
from shapeform.terms.maxmin.planes import Planes, add_intercept

_VIOLATION_RTOL = 1e-10  # relative to the response scale; a larger violation adds a constraint
_CANCELLATION_FACTOR = 1e-3  # fraction of the largest coefficient added to a violation's scale


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> list["PlanesBlock"]:
    """Return a block for each index array in ``parts`` of the covariates ``x`` ``(rows, d)``."""
    term = spec.term
    assert isinstance(term, MaxMinSpec)
    Box.from_covariates(term, x)
    return [PlanesBlock.from_covariates(term, x[rows], weights[rows]) for rows in parts]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PlanesBlock(TermBlock):
    """The block of ``term``: a single plane until ``fix_assignment``."""

    term: MaxMinSpec
    weights: Array
    center: Array
    centered: Array
    whitening: Array
    design: Array
    monotone_signs: Array  # by covariate
    monotone_mask: Array  # by design column
    planes: Planes
    latest_planes: Planes
    train_indices: Array
    fixed: Assignment
    unpenalized_names: list[str]
    description: str
    supports_pointwise: bool
    size: int = 0
    ridge: float = 0.0
    # Points at which constraints have evaluated the materialized block.
    condition_points: list[Array] = field(default_factory=list)

    @classmethod
    def from_covariates(cls, term: MaxMinSpec, x: Array, weights: Array) -> "PlanesBlock":
        """Return the block of one plane on ``x`` ``(rows, d)`` under ``weights`` ``(rows,)``."""
        weights, monotone_signs = weights / weights.sum(), np.array(term.direction)
        # Whitening equalizes the search's step sizes and drops collinear covariates. Outliers are
        # clipped first, or they would compress the other observations.
        low, high = np.array(
            [np.quantile(np.unique(c), [0.25, 0.75], method="nearest") for c in x.T]
        ).T
        clipped = x.clip(low - 20 * (high - low), high + 20 * (high - low))
        residualizer = Residualizer(add_intercept(clipped), weights, True)
        center, kept = residualizer.means[1:], residualizer.kept[1:]
        r_factor = residualizer.r_factor[1:, kept]
        whitening = np.zeros((x.shape[1], len(kept)))
        if monotone_signs.any():
            # only scaled and flipped, so that each direction is one slope's sign
            flips = np.where(monotone_signs[kept - 1] < 0, -1, 1)
            whitening[kept - 1] = np.diag(flips / np.linalg.norm(r_factor, axis=0))
        else:
            whitening[kept - 1] = linalg.inv(r_factor * np.sign(r_factor.diagonal())[:, None])
        monotone_mask = np.append(False, monotone_signs[kept - 1] != 0)
        centered = x - center
        design = add_intercept(centered @ whitening)
        planes = Planes.from_labels(np.zeros((1, design.shape[1])), np.zeros(1))
        train = np.arange(len(x))
        return cls(
            term=term,
            weights=weights,
            center=center,
            centered=centered,
            whitening=whitening,
            design=design,
            monotone_signs=monotone_signs,
            monotone_mask=monotone_mask,
            planes=planes,
            latest_planes=planes,
            train_indices=train,
            fixed=Assignment.from_planes(planes, design, train, int(monotone_mask.sum())),
            unpenalized_names=[
                node.label for node, sign in zip(term.x, monotone_signs) if not sign
            ],
            description=f"planes: {len(term.x) + 1} parameters each",
            supports_pointwise=not term.truncate,
        )

    @property
    def unpenalized_columns(self) -> Array:
        return self.centered[:, self.monotone_signs == 0]

    def fix_assignment(self, planes: Planes, train: Array, ridge: float) -> "PlanesBlock":
        """Return the block with ``ridge`` and the assignment of ``planes`` at indices ``train``."""
        fixed = Assignment.from_planes(planes, self.design, train, int(self.monotone_mask.sum()))
        return replace(
            self, planes=planes, latest_planes=planes, train_indices=train, fixed=fixed, ridge=ridge
        )

    def materialize(self) -> "PlanesBlock":
        return replace(self, condition_points=[])

    def specialize_to(self, point: BlockSolution) -> "PlanesBlock":
        return replace(self, latest_planes=self.compute_planes(point))

    def evaluate_columns(self, x: Array) -> tuple[Array, Array]:
        """Return the unpenalized and block columns at ``x``, under the latest assignment."""
        centered = x - self.center
        design = add_intercept(centered @ self.whitening)
        self.condition_points.append(centered)
        planes = self.latest_planes.plane_index[self.latest_planes.assign_rows(design)[0]]
        return centered[:, self.monotone_signs == 0], to_dense(
            self._map_values(design, planes) @ self.fixed.preconditioner
        )

    def get_piecewise_structure(self) -> PiecewiseStructure | None:
        if len(self.monotone_signs) > 1:
            return None
        return PiecewiseStructure(
            [(0,)],
            [1],
            [self.center + self.latest_planes.find_segments()[0] / self.whitening.item()],
        )

    def get_initial_working_set(self) -> WorkingSet:
        signs = self.fixed.constraint_signs.size + np.arange(
            len(self.planes.coefficients) * self.monotone_mask.sum()
        )
        ids = np.append(self._find_violated(self.planes.coefficients, -np.inf), signs)
        return WorkingSet(np.arange(self.fixed.preconditioner.shape[1]), ids)

    def build_columns(self, variables: Array) -> Matrix:
        return self._map_values(self.design, self.fixed.plane_index) @ self.fixed.preconditioner

    def build_constraints(self, working: WorkingSet) -> Constraints:
        return Constraints.from_cone(
            self._build_constraints(working.constraint_ids) @ self.fixed.preconditioner
        )

    def get_penalty(self, variables: Array) -> Array:
        return np.full(len(variables), self.ridge)

    def update_working_set(self, point: BlockSolution) -> WorkingSet:
        planes = self._unpack_planes(self.fixed.preconditioner @ point.coefficients)
        violated = self._find_violated(planes, _VIOLATION_RTOL * point.scale)
        return WorkingSet(
            point.working_set.variables, np.union1d(point.working_set.constraint_ids, violated)
        )

    def compute_violation(self, point: BlockSolution) -> float:
        planes = self._unpack_planes(self.fixed.preconditioner @ point.coefficients)
        violation = max(
            self._compute_excess(planes).max(), -planes[:, self.monotone_mask].min(initial=0)
        )
        return float(violation / (point.scale + _CANCELLATION_FACTOR * np.abs(planes).max()))

    def compute_planes(self, point: BlockSolution) -> Planes:
        """Return the planes at ``point``. Unidentified directions stay nearest the search's
        result.
        """
        initial = self.planes.coefficients
        relative = initial[self._list_others()] - initial[self.fixed.reference_plane]
        target = np.append(relative, initial[self.fixed.reference_plane, self.monotone_mask])
        null_basis = self.fixed.null_basis
        values = solve_minimum_norm(
            self.fixed.preconditioner @ point.coefficients / point.scale,
            null_basis[:, :0] if self.condition_points else null_basis,  # a condition may use it
            (sparse.eye_array(len(target)), target / point.scale),
            self._build_constraints,
            lambda values: self._find_violated(self._unpack_planes(values), 100 * _VIOLATION_RTOL),
            point.working_set.constraint_ids,
        )
        return replace(self.planes, coefficients=self._unpack_planes(values * point.scale))

    def unwhiten_planes(self, planes: Planes, unpenalized_coef: Array) -> Planes:
        """Return ``planes`` in the centered covariates, plus the slopes ``unpenalized_coef``."""
        slopes = planes.coefficients[:, 1:] @ self.whitening.T
        slopes[:, self.monotone_signs == 0] += unpenalized_coef
        slopes[slopes * self.monotone_signs < 0] = 0  # extrapolation magnifies this rounding error
        return replace(planes, coefficients=np.column_stack([planes.coefficients[:, 0], slopes]))

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> MaxMinFunction:
        planes = self.unwhiten_planes(self.compute_planes(point), unpenalized_coef)
        fractions = np.bincount(self.fixed.active_entries, self.weights, len(planes.group))
        points = add_intercept(
            np.vstack([self.centered[self.train_indices], *self.condition_points])
        )
        return MaxMinFunction(self.center, planes, fractions, planes.compute_clip_limits(points))

    def _list_others(self) -> Array:
        return np.delete(np.arange(len(self.planes.coefficients)), self.fixed.reference_plane)

    def _unpack_planes(self, values: Array) -> Array:
        specific, shared = np.split(values, [len(values) - self.monotone_mask.sum()])
        planes = np.insert(
            specific.reshape(-1, self.design.shape[1]), self.fixed.reference_plane, 0, axis=0
        )
        planes[:, self.monotone_mask] += shared
        return planes

    def _map_values(self, design: Array, planes: Array) -> Matrix:
        """Return the linear map from the variables to the value of ``planes[i]`` at
        ``design[i]``.
        """
        width, reference = self.design.shape[1], self.fixed.reference_plane
        mask = planes != reference
        columns = width * (planes - (planes > reference))[mask, None] + np.arange(width)
        starts = np.append(0, np.cumsum(mask * width))
        shape = (len(design), (len(self.planes.coefficients) - 1) * width)
        specific = sparse.csr_array((design[mask].ravel(), columns.ravel(), starts), shape)
        return sparse.hstack(
            [specific, sparse.csr_array(design[:, self.monotone_mask])], format="csr"
        )

    def _build_constraints(self, ids: Array) -> Matrix:
        """Return the constraint matrix of the sorted ``ids``: assignment constraints, then
        signs.
        """
        signs = self.fixed.constraint_signs
        assignment_ids, sign_ids = np.split(ids, [np.searchsorted(ids, signs.size)])
        entry, index = np.divmod(assignment_ids, len(self.train_indices))
        design = self.design[self.train_indices[index]]
        values = self._map_values(design, self.planes.plane_index[entry])
        differences = values - self._map_values(design, self.fixed.train_planes[index])
        differences = sparse.diags_array(signs[entry, index].astype(float)) @ differences
        axis, plane = np.divmod(sign_ids - signs.size, len(self.planes.coefficients))
        slopes = self._map_values(np.eye(len(self.monotone_mask))[self.monotone_mask][axis], plane)
        return sparse.vstack([differences, -slopes], format="csr")

    def _compute_excess(self, planes: Array) -> Array:
        """Return the violation ``(entries, training rows)`` of each assignment constraint."""
        values, signs = planes @ self.design[self.train_indices].T, self.fixed.constraint_signs
        fitted = values[self.fixed.train_planes, np.arange(len(self.train_indices))]
        return np.where(signs, signs * (values[self.planes.plane_index] - fitted), -np.inf)

    def _find_violated(self, planes: Array, threshold: float) -> Array:
        """Return the IDs of the largest few violations above ``threshold`` for each pair of
        planes.
        """
        excess = self._compute_excess(planes)
        assigned = self.fixed.train_planes
        count = self.design.shape[1]
        ids = [np.zeros(0, dtype=int)]
        for plane in np.unique(assigned):
            rows = np.flatnonzero(assigned == plane)
            rows = rows[np.argsort(-excess[:, rows], axis=1)[:, :count]]
            entries = np.arange(len(excess))[:, None]
            ids.append(
                (entries * len(self.train_indices) + rows)[excess[entries, rows] > threshold]
            )
        return np.sort(np.concatenate(ids))
