"""The ``axial`` block: least squares on lattice values, with shape constraints along each axis."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from shapeform.arrays import Array, Matrix
from shapeform.errors import DataError
from shapeform.formula import TermSpec
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.solvers.minimum_norm import solve_minimum_norm
from shapeform.terms.axes import (
    Box,
    build_interpolation_matrix,
    make_grid_points,
    select_term_knots,
)
from shapeform.terms.axial.function import AxialFunction
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec

MAX_POINTS = 20_000  # with two covariates; see _estimate_cost
DEFAULT_POINTS = 1_700
_MIN_POINTS, _ROWS_PER_POINT = 25, 5  # of a thinned lattice; empirical
_FINE_SPACING = 0.019  # an axis with closer scaled knots gets slope variables
_TIE_ATOL = 1e-9
_SHIFT, _NULL_ATOL = 1e-13, 1e-5  # inverse iteration: shift, and smallest nonzero entry
_DUAL_RTOL = 1e-9  # relative to the response scale: a smaller dual is zero


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> list["AxialBlock"]:
    """Build one block per index array in ``parts``, on knots selected from ``x`` and
    ``weights``.
    """
    term = spec.term
    box = Box.from_covariates(term, x)

    def is_within_budget(sizes: list[int], exact: bool) -> bool:
        # A thinned lattice with about one observation per point would oscillate.
        max_points = max(_MIN_POINTS, len(x) / _ROWS_PER_POINT)
        supported = exact or math.prod(sizes) * len(parts) <= max_points
        return supported and _estimate_cost(sizes) <= DEFAULT_POINTS

    def check_size(sizes: list[int]) -> None:
        if _estimate_cost(sizes) * len(parts) > MAX_POINTS:
            raise DataError(
                f"{term.label} has a lattice of {math.prod(sizes) * len(parts):,} points; the limit "
                f"with {len(sizes)} covariates is {MAX_POINTS // (len(sizes) - 1 or 1):,}. Use fewer "
                "knots, bins or covariates, or tc()"
            )

    knots, label = select_term_knots(term, x, weights, box, is_within_budget, check_size)
    return [AxialBlock(term, box, knots, label, box.scale(x[rows])) for rows in parts]


def _estimate_cost(sizes: list[int]) -> int:
    """Return the point count times a factor for the dimension, which adds neighbors."""
    return math.prod(sizes) * max(1, len(sizes) - 1)


class AxialBlock(TermBlock):
    def __init__(self, term: TermSpec, box: Box, knots: list[Array], label: str, u: Array) -> None:
        self.term, self.box, self.knots = term, box, tuple(knots)
        self.grids, self.shape = box.scale_knots(knots), tuple(map(len, knots))
        self.size = math.prod(self.shape)
        self.lattice_label = f"{label}, {' x '.join(f'{size:,}' for size in self.shape)} points"
        self.description = f"lattice: {self.lattice_label}"
        self.matrix = build_interpolation_matrix(self.grids, u)
        self.matrix.eliminate_zeros()
        # Monomials of covariates without a monotonicity constraint are unconstrained.
        powers = ([0] if direction else [0, 1] for direction in term.direction)
        self.exponents = np.array(list(product(*powers)))[1:]
        self.u = u
        self.unpenalized_names = [
            ":".join(n.label for n, p in zip(term.x, row) if p) for row in self.exponents
        ]
        fine = [np.diff(grid).min() < _FINE_SPACING for grid in self.grids]
        self.shape_matrix, self.is_equality = self._build_constraints(fine)
        self.matrix.resize((len(u), self.shape_matrix.shape[1]))

    @property
    def unpenalized_columns(self) -> Array:
        return self._evaluate_monomials(self.u)

    def _evaluate_monomials(self, u: Array) -> Array:
        return (u[:, None] ** self.exponents).prod(axis=2)

    def _build_constraints(self, fine: list[bool]) -> tuple[Matrix, Array]:
        """Return the constraint matrix and its equality mask: slope links, curvatures, end slopes.

        The variables are the values, then the slopes along each ``fine`` axis. Constraint (46) on
        values alone is smaller, but too ill-conditioned where knots are close.
        """
        counts = [self.size // n * (n - 1) * is_fine for n, is_fine in zip(self.shape, fine)]
        width = self.size + sum(counts)
        links, curvatures, ends = [], [], []
        axes = zip(self.shape, self.term.curvature, self.term.direction)
        for j, (n, sign, direction) in enumerate(axes):
            increments = self._embed(j, _make_diff(n)) @ sparse.eye_array(self.size, width)
            spacing = np.diff(self.grids[j])
            if counts[j]:
                # Neither an outlier nor near ties may set the scale of the slopes.
                spacing = spacing / (np.median(spacing[spacing > _TIE_ATOL]) * n)
                slopes = sparse.eye_array(
                    counts[j], width, k=self.size + sum(counts[:j]), format="csr"
                )
                links.append(increments - self._embed(j, sparse.diags_array(spacing)) @ slopes)
            else:
                slopes = self._embed(j, sparse.diags_array(1 / spacing)) @ increments
            curvatures.append(-sign * self._embed(j, _make_diff(n - 1)) @ slopes)
            if direction:
                end = n - 2 if direction != sign else 0  # where monotonicity would fail first
                ends.append(-direction * self._embed(j, sparse.eye_array(1, n - 1, k=end)) @ slopes)
        matrix = sparse.vstack([*links, *curvatures, *ends], format="csr")
        matrix = sparse.diags_array(1 / np.sqrt(matrix.power(2).sum(axis=1))) @ matrix
        return matrix, np.arange(matrix.shape[0]) < sum(counts)

    def get_initial_working_set(self) -> WorkingSet:
        constraint_count, variable_count = self.shape_matrix.shape
        return WorkingSet(np.arange(variable_count), np.arange(constraint_count))

    def build_columns(self, variables: Array) -> Matrix:
        return self.matrix

    def build_constraints(self, working: WorkingSet) -> Constraints:
        return Constraints.from_cone(self.shape_matrix, self.is_equality)

    def compute_holdout_correction(
        self, unpenalized_coef: Array, point: BlockSolution, train_mask: Array
    ) -> Array:
        correction = self._complete_values(point, train_mask) - point.coefficients[: self.size]
        return self.matrix[:, : self.size] @ correction

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> AxialFunction:
        grid_points = make_grid_points(self.grids)
        values = self._complete_values(point, np.ones(len(self.u), dtype=bool))
        values = (values + self._evaluate_monomials(grid_points) @ unpenalized_coef).reshape(
            self.shape
        )
        end_slopes = np.zeros((2, len(self.shape)))
        for j, (sign, direction) in enumerate(zip(self.term.curvature, self.term.direction)):
            slopes = np.diff(np.moveaxis(values, j, -1)) / np.diff(self.grids[j])
            end_slopes[0, j] = -sign * (-sign * slopes[..., 0]).max()
            end_slopes[1, j] = sign * (sign * slopes[..., -1]).max()
            end_slopes[end_slopes[:, j] * direction < 0, j] = (
                0  # extrapolation would amplify rounding
            )
        return AxialFunction(self.box, self.knots, values, end_slopes, self.lattice_label)

    def _complete_values(self, point: BlockSolution, train_mask: Array) -> Array:
        """Return the lattice values, minimizing curvature where ``train_mask`` leaves them
        undetermined.
        """
        coarse = [False] * len(self.shape)
        matrix = self._build_constraints(coarse)[0] if self.is_equality.any() else self.shape_matrix
        curvatures = matrix[: sum(self.size // n * (n - 2) for n in self.shape)]
        # A constraint with a positive dual is active in every solution; others may not be.
        active = point.duals[~self.is_equality] > _DUAL_RTOL * point.scale
        fixed = sparse.vstack([self.matrix[train_mask][:, : self.size], matrix[active]], "csr")
        # One step of inverse iteration on a random vector finds the support of the null space.
        identity = sparse.eye_array(self.size, format="csc")
        probe = _SHIFT * np.random.default_rng(0).uniform(1, 2, self.size)
        is_null = np.abs(spsolve((fixed.T @ fixed + _SHIFT * identity).tocsc(), probe)) > _NULL_ATOL
        return point.scale * solve_minimum_norm(
            point.coefficients[: self.size] / point.scale,
            identity[:, is_null],
            (curvatures, np.zeros(self.size)),
            lambda indices: matrix[indices],
            lambda values: np.zeros(0, dtype=int),
            np.flatnonzero(~active),
            fixed,
        )

    def _embed(self, axis: int, operator: Matrix) -> Matrix:
        factors = [operator if j == axis else sparse.eye_array(n) for j, n in enumerate(self.shape)]
        return sparse.csr_array(reduce(lambda a, b: sparse.kron(a, b, format="csr"), factors))


def _make_diff(size: int) -> Matrix:
    return sparse.eye_array(size - 1, size, k=1) - sparse.eye_array(size - 1, size)
