"""Matrix-free products with a bivariate tensor spline basis, by Chebyshev interpolation.

A tile is the rectangle between adjacent knots, where each spline is bicubic. So 4 by 4 points in a
tile determine a spline on all its rows, and 7 by 7 determine a product of two. A sum over rows is
then exactly a quadrature sum over the points. With linear instead of cubic functions, rows of
weight 1 at 0.2 and 0.6 would give the weight 1.2 to the point 0, and 0.8 to the point 1.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.polynomial import chebyshev
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.design_matrix import DesignMatrix, as_design_matrix

_CUBIC, _PRODUCT = 4, 7  # quadrature points per tile and axis
_MIN_ROWS = 60_000  # to amortize loading the numba kernels
_MIN_TILE_ROWS = _PRODUCT**2  # with fewer, quadrature is no faster than summing over rows
_POINT_RTOL = 1e-10  # maximum rounding of a point, relative to its knot interval
_GRADING_RATIO, _GRADING_STEPS = 8.0, 20  # of the geometric subdivision of a wide interval

BasisFunction = Callable[[Array], Matrix]  # of covariates ``(rows, 2)``


def should_use_tensor_operator(row_count: int, knots: Sequence[Array]) -> bool:
    """Return whether the operator is accurate and faster for ``row_count`` and two knot vectors."""
    if any(np.spacing(np.abs(axis).max()) > _POINT_RTOL * np.diff(axis).min() for axis in knots):
        return False
    return row_count >= max(_MIN_ROWS, _MIN_TILE_ROWS * (len(knots[0]) - 1) * (len(knots[1]) - 1))


class TensorOperator(DesignMatrix):
    """The matrix ``basis(x)`` of row-wise Kronecker products of two marginal spline bases.

    It must have one sparsity pattern throughout a tile, and be constant beyond the ``knots``.
    """

    def __init__(self, basis: BasisFunction, knots: Sequence[Array], x: Array) -> None:
        from shapeform.linalg._tensor_kernels import sort_by_tile

        self.basis, self.knots, self.x = basis, [_refine_knots(axis) for axis in knots], x
        self.sorted_rows = sort_by_tile(*self.knots, np.ascontiguousarray(x))
        self.linear_grid = QuadratureGrid(self, _CUBIC)
        self.shape = len(x), self.linear_grid.values.shape[1]

    @cached_property
    def product_grid(self) -> "QuadratureGrid":
        """The quadrature grid for products of two columns."""
        return QuadratureGrid(self, _PRODUCT)

    @cached_property
    def explicit_matrix(self) -> Matrix:
        return self.basis(self.x)

    def __getstate__(self) -> dict[str, object]:
        cached = {
            key for key, attr in vars(TensorOperator).items() if isinstance(attr, cached_property)
        }
        return {key: attr for key, attr in vars(self).items() if key not in cached}

    def evaluate_in_span(self, function: BasisFunction, x: Array) -> Array:
        return self.linear_grid.interpolate_values(function(self.linear_grid.points))

    def compute_gram(self, weights: Array) -> Array:
        (columns, values), width = self.product_grid.group_by_tile(), self.shape[1]
        on_grid = self.product_grid.gather_weights(weights).reshape(len(values), -1, 1)
        products = (on_grid * values).transpose(0, 2, 1) @ values
        indices = columns[:, :, None] * width + columns[:, None, :]
        gram = np.bincount(indices.ravel(), products.ravel(), width**2).reshape(width, width)
        np.fill_diagonal(gram, gram.diagonal().clip(0))  # a column of zeros can round to less
        return gram

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        columns, values = self.product_grid.group_by_tile()
        transformed = values @ matrix[columns[:, :, None], columns[:, None, :]]
        return self.product_grid.interpolate_values(np.einsum("tsc,tsc->ts", transformed, values))

    def compute_cross_product(self, left: Matrix, weights: Array) -> Matrix:
        if sparse.issparse(left):
            return super().compute_cross_product(left, weights)
        products = [self.rmatvec(weights * column) for column in left.T]
        return np.reshape(products, (-1, self.shape[1]))

    def matvec(self, coefficients: Array) -> Array:
        on_grid = self.linear_grid.values @ coefficients
        if coefficients.ndim == 1:
            return self.linear_grid.interpolate_values(on_grid)
        result = np.empty((coefficients.shape[1], self.shape[0]))
        for row, values in zip(result, on_grid.T):
            self.linear_grid.interpolate_values(values, row)
        return result.T

    def rmatvec(self, values: Matrix) -> Matrix:
        if sparse.issparse(values):
            return (values.T @ self.explicit_matrix).T
        grid = self.linear_grid
        sums = [grid.gather_weights(column) @ grid.values for column in np.atleast_2d(values.T)]
        return np.reshape(sums, (*values.shape[1:], self.shape[1])).T

    def __getitem__(self, rows: Array | slice) -> DesignMatrix:
        return as_design_matrix(self.basis(self.x[rows]))


class QuadratureGrid:
    """``count`` by ``count`` Chebyshev ``points`` in every tile, and the basis's
    ``values`` there.
    """

    def __init__(self, tensor: TensorOperator, count: int) -> None:
        points = chebyshev.chebpts1(count)
        # From a polynomial's values at the points to its coefficients.
        self.to_series = np.linalg.inv(chebyshev.chebvander(points, count - 1))
        first, second = (
            t[:-1, None] + np.diff(t)[:, None] * (points + 1) / 2 for t in tensor.knots
        )
        grids = np.broadcast_arrays(first[:, None, :, None], second[None, :, None, :])
        self.points = np.stack(grids, axis=-1).reshape(-1, 2)
        self.values: sparse.csr_array = tensor.basis(self.points)
        self._shape, self._row_count = (len(first) * len(second), count, count), len(tensor.x)
        self._layout = tuple(range(count)), *tensor.sorted_rows

    def group_by_tile(self) -> tuple[Array, Array]:
        """Return each tile's column indices, and values ``(tile_count, point_count, k)``."""
        shape = self._shape[0], self._shape[1] ** 2, -1
        return self.values.indices.reshape(shape)[:, 0].astype(int), self.values.data.reshape(shape)

    def gather_weights(self, weights: Array) -> Array:
        """Return the quadrature weights, of either sign, equivalent to ``weights``
        ``(row_count,)``.
        """
        from shapeform.linalg._tensor_kernels import sum_moments

        moments = np.empty(self._shape)
        sum_moments(*self._layout, np.ascontiguousarray(weights, dtype=float), moments)
        return np.asarray(self.to_series.T @ moments @ self.to_series).ravel()

    def interpolate_values(self, values: Array, out: Array | None = None) -> Array:
        """Interpolate ``values`` at the quadrature points to the rows, into ``out`` if given."""
        from shapeform.linalg._tensor_kernels import sum_series

        out = np.empty(self._row_count) if out is None else out
        series = self.to_series @ values.reshape(self._shape) @ self.to_series.T
        sum_series(*self._layout, series, out)
        return out


def _refine_knots(knots: Array) -> Array:
    """Subdivide each wide knot interval geometrically from both endpoints.

    Observations concentrate at one end of the interval before an outlier. A spline is tiny there,
    and the rounding error of its values on the rest of the tile would dominate it.
    """
    widths = np.diff(knots)
    distances = np.median(widths) * _GRADING_RATIO ** np.arange(1, _GRADING_STEPS)
    intervals, steps = np.nonzero(widths[:, None] > 3 * distances)
    cuts = knots[intervals] + distances[steps], knots[intervals + 1] - distances[steps]
    return np.unique(np.concatenate([knots, *cuts]))
