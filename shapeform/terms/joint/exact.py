"""The exact ``joint``: concave regression by constraint generation on the Afriat inequalities.

Each distinct point has a value and a supergradient, whose plane must lie above every other point.
Few of those n^2 constraints are active, so violated ones are added iteratively. The fit is the
minimum of the planes. A convex term is a negated concave one.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse
from scipy.optimize import nnls
from scipy.spatial import KDTree

from shapeform.arrays import TINY, Array, Matrix
from shapeform.errors import DataError
from shapeform.formula import TermSpec
from shapeform.program.block import BlockSolution, Constraints, WorkingSet
from shapeform.terms.axes import Box
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.maxmin import MaxMinFunction
from shapeform.terms.maxmin.planes import Planes, add_intercept

MAX_POINTS = 3_000
_NEIGHBOR_COUNT, _CUT_COUNT = 10, 4  # constraints per plane: initial, and added per iteration
_CHUNK_PLANES = 200
_DIGITS = 8  # planes equal to this many decimals are merged
_VIOLATION_RTOL = 1e-9  # relative to the response scale


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> list["JointBlock"]:
    """Build one block per index array in ``parts``, from those rows of ``x`` and ``weights``."""
    term = spec.term
    Box.from_covariates(term, x)
    return [JointBlock(term, x[rows], weights[rows]) for rows in parts]


class JointBlock(TermBlock):
    """The variables are the values, then the slopes. Constraint ``i * n + j`` is plane i at point
    j.
    """

    def __init__(self, term: TermSpec, x: Array, weights: Array) -> None:
        points, self.point_index = np.unique(x, axis=0, return_inverse=True)
        self.size = n = len(points)
        if n > MAX_POINTS:
            raise DataError(
                f"{term.label} has {n:,} distinct points; the limit is {MAX_POINTS:,}. Round the "
                "covariates, or use maxmin(..., K=1), which is concave with few planes (L=1: convex)"
            )
        self.description = f"planes: {n:,}, under {n * (n - 1):,} constraints"
        self.sign = -term.curvature[0]
        self.weights = np.bincount(self.point_index, weights) / weights.sum()
        # Quartiles of the distinct values, so that an outlier does not determine the scale.
        quartiles = np.array(
            [np.quantile(np.unique(c), [0.25, 0.5, 0.75], method="nearest") for c in points.T]
        ).T
        self.center, iqr = quartiles[1], quartiles[2] - quartiles[0]
        # Flip signs so that every monotone covariate has nonnegative slopes.
        self.monotone = np.array(term.direction) != 0
        signs = np.where(self.monotone, self.sign * np.array(term.direction), 1)
        self.scale = signs * iqr
        self.u = (points - self.center) / self.scale
        self.unpenalized_names = [
            var.label for var, sign in zip(term.x, term.direction) if not sign
        ]

    @property
    def unpenalized_columns(self) -> Array:
        return self.u[self.point_index][:, ~self.monotone]

    def get_initial_working_set(self) -> WorkingSet:
        n = self.size
        nearest = KDTree(self.u).query(self.u, min(n, _NEIGHBOR_COUNT + 1))[1].reshape(n, -1)
        i = np.arange(n)[:, None]
        return WorkingSet(np.arange(n + self.u.size), np.unique((i * n + nearest)[nearest != i]))

    def build_columns(self, variables: Array) -> Matrix:
        rows = np.arange(len(self.point_index))
        signs = np.full(len(rows), float(self.sign))
        return sparse.csr_array((signs, (rows, self.point_index)), (len(rows), len(variables)))

    def build_constraints(self, working: WorkingSet) -> Constraints:
        (n, d), (plane, j) = self.u.shape, np.divmod(working.constraint_ids, self.size)
        columns = np.column_stack([j, plane, n + plane[:, None] * d + np.arange(d)])
        entries = np.column_stack([np.ones(len(j)), -np.ones(len(j)), self.u[plane] - self.u[j]])
        indptr = np.arange(len(j) + 1) * (d + 2)
        matrix = sparse.csr_array((entries.ravel(), columns.ravel(), indptr), (len(j), n + n * d))
        nonnegative = np.append(np.zeros(n, dtype=bool), np.tile(self.monotone, n))
        return Constraints(nonnegative, matrix, np.zeros(len(j)))

    def update_working_set(self, point: BlockSolution) -> WorkingSet:
        n, current, added = self.size, point.working_set.constraint_ids, []
        for planes, excess in self._iterate_violations(point.coefficients / point.scale):
            worst = np.argpartition(-excess, min(_CUT_COUNT, n - 1), axis=1)[:, :_CUT_COUNT]
            violated = np.take_along_axis(excess, worst, 1) > _VIOLATION_RTOL
            added.append((planes[:, None] * n + worst)[violated])
        return WorkingSet(point.working_set.variables, np.union1d(current, np.concatenate(added)))

    def compute_violation(self, point: BlockSolution) -> float:
        chunks = self._iterate_violations(point.coefficients / point.scale)
        return max(float(excess.max()) for _, excess in chunks)

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> MaxMinFunction:
        return self._build_envelope(unpenalized_coef, point, np.arange(self.size))

    def compute_holdout_correction(
        self, unpenalized_coef: Array, point: BlockSolution, train_mask: Array
    ) -> Array:
        function = self._build_envelope(
            unpenalized_coef, point, np.unique(self.point_index[train_mask])
        )
        x = (self.u * self.scale + self.center)[self.point_index]
        return np.where(
            train_mask,
            0,
            function(x) - self.unpenalized_columns @ unpenalized_coef - self.compute_fitted(point),
        )

    def _build_envelope(
        self, linear_coef: Array, point: BlockSolution, indices: Array
    ) -> MaxMinFunction:
        """Return the minimum of the planes through the points ``indices``."""
        u = self.u[indices]
        linear = np.zeros(self.u.shape[1])
        linear[~self.monotone] = self.sign * linear_coef / point.scale
        values, slopes = self._split_variables(point.coefficients / point.scale)
        values, slopes = values[indices] + u @ linear, slopes[indices] + linear
        slopes = np.array(
            [self._minimize_slopes(u - p, values - v, s) for p, v, s in zip(u, values, slopes)]
        )
        planes = np.column_stack([values - (slopes * u).sum(axis=1), slopes])
        rounded = planes.round(_DIGITS) + 0.0  # which turns -0 into 0
        planes = planes[np.sort(np.unique(rounded, return_index=True, axis=0)[1])]
        planes *= self.sign * point.scale / np.append(1, self.scale)
        grouped = Planes.from_labels(planes, np.arange(len(planes)) * (self.sign < 0))
        active = grouped.assign_rows(add_intercept(self.u * self.scale))[0]
        fractions = np.bincount(active, self.weights, len(planes))
        return MaxMinFunction(self.center, grouped, fractions, np.array([-np.inf, np.inf]))

    def _split_variables(self, coefficients: Array) -> tuple[Array, Array]:
        return coefficients[: self.size], coefficients[self.size :].reshape(self.u.shape)

    def _iterate_violations(self, coefficients: Array) -> Iterator[tuple[Array, Array]]:
        """Yield chunks of plane indices, and the excess of each point over each of those planes."""
        values, slopes = self._split_variables(coefficients)
        intercepts = values - (slopes * self.u).sum(axis=1)
        for planes in np.array_split(np.arange(self.size), 1 + self.size // _CHUNK_PLANES):
            yield planes, values - intercepts[planes, None] - slopes[planes] @ self.u.T

    def _minimize_slopes(self, offsets: Array, increments: Array, slopes: Array) -> Array:
        """Return the minimum-norm slopes with ``offsets @ slopes >= increments``.

        At the boundary of the data any steep enough plane is optimal, and an arbitrary one would
        extrapolate badly. This is least distance programming (Lawson and Hanson), solved by NNLS.
        """
        offsets = np.vstack([offsets, np.eye(len(slopes))[self.monotone]])
        rhs = np.append(increments, np.zeros(self.monotone.sum()))
        rhs = np.minimum(rhs, offsets @ slopes) - _VIOLATION_RTOL / 10
        size = max(1.0, float(np.linalg.norm(slopes)))
        matrix, target = np.vstack([offsets.T, rhs / size]), np.eye(len(slopes) + 1)[-1]
        residual = matrix @ nnls(matrix, target, maxiter=100 * len(offsets))[0] - target
        minimal = -residual[:-1] / min(residual[-1], -TINY) * size
        minimal = minimal if (offsets @ minimal > rhs - 10 * _VIOLATION_RTOL).all() else slopes
        return np.where(self.monotone, np.maximum(minimal, 0), minimal)
