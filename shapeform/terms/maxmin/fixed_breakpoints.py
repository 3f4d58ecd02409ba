"""A univariate ``maxmin`` term with fixed breakpoints: a linear spline."""

import numpy as np

from shapeform.arrays import Array
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.terms.base import PiecewiseStructure, TermBlock
from shapeform.terms.maxmin.block import PlanesBlock
from shapeform.terms.maxmin.function import MaxMinFunction
from shapeform.terms.maxmin.planes import Planes, add_intercept
from shapeform.terms.maxmin.segments import build_planes

_COLLINEAR_TOLERANCE = 1e-9  # segments merge if their slopes differ by less, in response scales


class FixedBreakpointsBlock(TermBlock):
    """Each variable is the increment of the line over one segment.

    ``breakpoints`` are sorted values of the whitened covariate of ``source``, strictly inside its
    range. A monotone line has nonnegative increments. Any other line has a free linear column,
    so its widest segment has no variable.
    """

    supports_pointwise = True

    def __init__(self, source: PlanesBlock, breakpoints: Array) -> None:
        self.source, self.breakpoints = source, breakpoints
        self.unpenalized_names = source.unpenalized_names
        self.size = source.size
        self.description = source.description
        self.condition_points: list[Array] = []
        whitened = source.design[:, 1]
        self.knots = np.concatenate([[whitened.min()], breakpoints, [whitened.max()]])
        self.is_monotone = bool(source.monotone_mask.any())
        self.has_variable = np.ones(len(breakpoints) + 1, dtype=bool)
        self.has_variable[np.diff(self.knots).argmax()] = self.is_monotone
        self.basis_matrix = self._evaluate_basis(whitened)

    @property
    def unpenalized_columns(self) -> Array:
        return self.source.unpenalized_columns

    def get_initial_working_set(self) -> WorkingSet:
        return WorkingSet(np.arange(self.basis_matrix.shape[1]))

    def build_columns(self, variables: Array) -> Array:
        return self.basis_matrix[:, variables]

    def build_constraints(self, working: WorkingSet) -> Constraints:
        return Constraints.from_nonnegative(np.full(len(working.variables), self.is_monotone))

    def get_penalty(self, variables: Array) -> Array:
        return np.full(len(variables), self.source.ridge)

    def materialize(self) -> "FixedBreakpointsBlock":
        return FixedBreakpointsBlock(self.source, self.breakpoints)  # no condition points yet

    def evaluate_columns(self, x: Array) -> tuple[Array, Array]:
        centered = x - self.source.center
        self.condition_points.append(centered)
        basis = self._evaluate_basis((centered @ self.source.whitening)[:, 0])
        return centered[:, self.source.monotone_signs == 0], basis

    def get_piecewise_structure(self) -> PiecewiseStructure:
        source = self.source
        return PiecewiseStructure(
            [(0,)], [1], [source.center + self.breakpoints / source.whitening.item()]
        )

    def compute_planes(self, point: BlockSolution) -> Planes:
        """The line at ``point`` in the whitened covariate, without the free linear column."""
        increments = np.zeros(len(self.has_variable))
        increments[self.has_variable] = point.coefficients / point.scale
        values = np.append(0, increments.cumsum())
        slope_changes = np.abs(np.diff(increments / np.diff(self.knots)))
        is_kept = np.concatenate([[True], slope_changes > _COLLINEAR_TOLERANCE, [True]])
        planes = build_planes(self.knots[is_kept], values[is_kept])
        return Planes(planes.coefficients * point.scale, planes.plane_index, planes.group)

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> MaxMinFunction:
        source = self.source
        planes = source.unwhiten_planes(self.compute_planes(point), unpenalized_coef)
        entries = planes.assign_rows(add_intercept(source.centered))[0]
        fractions = np.bincount(entries, source.weights, len(planes.group))
        points = add_intercept(np.vstack([source.centered, *self.condition_points]))
        return MaxMinFunction(source.center, planes, fractions, planes.compute_clip_limits(points))

    def _evaluate_basis(self, whitened: Array) -> Array:
        """Ramps from 0 to 1 over each segment. The first and last extrapolate linearly."""
        lower, upper = np.append(-np.inf, self.breakpoints), np.append(self.breakpoints, np.inf)
        ramps = (whitened[:, None].clip(lower, upper) - self.knots[:-1]) / np.diff(self.knots)
        return ramps[:, self.has_variable]
