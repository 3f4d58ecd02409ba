"""A matrix whose columns are products of tabulated functions of single covariates.

Each covariate is stored once, as a fractional index of its knots: 3 is at position 1.25 on the
knots 0, 2 and 6. A feature has a value at each knot, and is linear between them. Columns are built
for a chunk of rows at a time, as in Wood, Li, Shaddick and Augustin (2017), so memory does not grow
with rows times columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.design_matrix import DesignMatrix

MAX_ORDER = 3  # factors in a product
# By precision, a ridge that exceeds a Gram matrix's rounding error, relative to its diagonal.
GRAM_RTOL: dict[type, float] = {np.float32: 3e-6, np.float64: 1e-12}
_WEIGHT_RTOL = 1e-14  # the rounding error of normalizing weights
_CHUNK_ROWS = 2_000  # enough for BLAS to run at full speed


class ProductLayout(NamedTuple):
    """Feature ``f`` is of covariate ``axes[f]``. Its value and increment at each knot are the rows
    of ``table`` from ``offsets[f]``. Each row of ``products`` ``(column_count, MAX_ORDER)`` lists
    features from 1, and is padded with 0 for the constant.
    """

    axes: Array
    offsets: Array
    table: Array
    products: Array

    @classmethod
    def from_features(cls, axes: Array, features: Sequence[Array], products: Array) -> Self:
        """Pack the ``features``, each ``(knot_count,)``."""
        values = np.concatenate([[], *features])
        offsets = np.cumsum([0, *map(len, features)])
        increments = np.diff(values, append=0)
        return cls(axes, offsets, np.column_stack([values, increments]), products.astype(np.uint32))


@dataclass(frozen=True, eq=False)
class KnotGrid:
    """The increasing ``knots`` of each covariate; at least two."""

    knots: Sequence[Array]

    @cached_property
    def _packed(self) -> tuple[Array, Array]:
        return np.concatenate(self.knots), np.cumsum([0, *map(len, self.knots)])

    def locate_rows(self, x: Array) -> Array:
        """Return the positions ``(covariate_count, row_count)`` of the rows of ``x``."""
        _check_shape("x", x, (len(x), len(self.knots)))
        positions = np.empty(x.shape[::-1])
        _load_kernels().locate_values(np.asarray(x, dtype=float), *self._packed, positions)
        return positions


class ProductMatrix(DesignMatrix):
    """The columns of ``layout`` at ``positions`` ``(covariate_count, row_count)``.

    The Gram matrix and the explicit columns have the precision of ``dtype``. The last Gram matrix is
    kept, since a warm start and the solver need the same one under least squares.
    """

    def __init__(self, layout: ProductLayout, positions: Array, dtype: type = np.float64) -> None:
        self.layout, self.positions, self.dtype = layout, positions, dtype
        self.shape = positions.shape[1], len(layout.products)
        self._last_gram: tuple[Array, Array] | None = None

    @property
    def explicit_matrix(self) -> Array:
        return self._build_transposed(slice(None)).T

    def matvec(self, coefficients: Array) -> Array:
        product = np.zeros((self.shape[0], *coefficients.shape[1:]))
        if coefficients.ndim == 1:
            _check_shape("coefficients", coefficients, self.shape[1:])
            vector = np.ascontiguousarray(coefficients, dtype=float)
            _load_kernels().multiply(self.positions, *self.layout, vector, product)
        elif coefficients.size:
            for rows in self._iter_chunks():
                product[rows] = self._build_transposed(rows).T @ coefficients
        return product

    def rmatvec(self, values: Matrix) -> Array:
        product = np.zeros((self.shape[1], *values.shape[1:]))
        if values.ndim == 1:
            _check_shape("values", values, self.shape[:1])
            vector = np.ascontiguousarray(values, dtype=float)
            _load_kernels().multiply_transposed(self.positions, *self.layout, vector, product)
        else:
            values = sparse.csr_array(values) if sparse.issparse(values) else values
            for rows in self._iter_chunks():
                product += self._build_transposed(rows) @ values[rows]
        return product

    def compute_gram(self, weights: Array) -> Array:
        total = weights.sum() or 1.0
        shares = weights / total
        if not (self._last_gram and np.allclose(shares, self._last_gram[0], _WEIGHT_RTOL, 0)):
            self._last_gram = shares, self.extend_gram(np.zeros((0, 0)), shares)
        return np.asarray(total * self._last_gram[1])

    def extend_gram(self, leading: Array, weights: Array) -> Array:
        """Return the Gram matrix under ``weights``, given that of the ``leading`` columns."""
        syrk = linalg.get_blas_funcs("syrk", dtype=self.dtype)
        count, gram = len(leading), np.zeros((self.shape[1], self.shape[1]), order="F")
        for rows in self._iter_chunks() if count < len(gram) else ():
            old, new = np.split(self._build_transposed(rows, np.sqrt(weights[rows])), [count])
            gram[count:, count:] += syrk(1, new.T, trans=1)
            gram[:count, count:] += (new @ old.T).T
        diagonal, gram = gram.diagonal(), gram + gram.T
        np.fill_diagonal(gram, diagonal)
        gram[:count, :count] = leading
        return gram

    def compute_row_quadratic_forms(self, matrix: Array) -> Array:
        parts = map(self._build_transposed, self._iter_chunks())
        return np.concatenate([np.einsum("ij,ij->j", part, matrix @ part) for part in parts])

    def __getitem__(self, rows: Array | slice) -> "ProductMatrix":
        return ProductMatrix(self.layout, np.ascontiguousarray(self.positions[:, rows]), self.dtype)

    def _iter_chunks(self) -> Iterator[slice]:
        return (slice(start, start + _CHUNK_ROWS) for start in range(0, self.shape[0], _CHUNK_ROWS))

    def _build_transposed(self, rows: slice, row_scales: Array | None = None) -> Array:
        positions = np.ascontiguousarray(self.positions[:, rows])
        columns: Array = np.empty((self.shape[1], positions.shape[1]), self.dtype)
        row_scales = np.ones(positions.shape[1]) if row_scales is None else row_scales
        _load_kernels().fill_columns(positions, *self.layout, row_scales, columns)
        return columns


class LazyProductMatrix(ProductMatrix):
    """Locates ``x`` on ``grid`` at first use. The basis before selection never needs all rows."""

    def __init__(self, layout: ProductLayout, grid: KnotGrid, x: Array) -> None:
        self.layout, self.grid, self.x, self.dtype = layout, grid, x, np.float64
        self.shape, self._last_gram = (len(x), len(layout.products)), None

    @cached_property
    def positions(self) -> Array:  # type: ignore[override]
        return self.grid.locate_rows(self.x)


def _check_shape(name: str, array: Matrix, expected: tuple[int, ...]) -> None:
    """Guard the compiled loops, which do not check their indices."""
    if array.shape != expected:
        raise ValueError(f"a product matrix needs {name} of shape {expected}, not {array.shape}")


def _load_kernels() -> ModuleType:
    from shapeform.linalg import _product_kernels

    return _product_kernels
