"""Tensor products of marginal bases, with one component per main effect and per interaction."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.errors import DataError
from shapeform.terms.axes import Box
from shapeform.terms.saved import SavedBasis, SavedBox
from shapeform.terms.smooth.marginal import AnyMarginal, MarginalBasis

_CHUNK_ENTRIES = 500_000  # sized for the CPU cache
# The basis matrix is stored for all rows, at twelve bytes per entry.
MAX_ENTRIES = 1_000_000_000


@dataclass(frozen=True)
class TensorComponent:
    """The tensor product of ``marginals`` along the covariates ``axes``, in C order."""

    axes: tuple[int, ...]
    marginals: tuple[MarginalBasis, ...]

    @property
    def factors(self) -> list[tuple[int, MarginalBasis]]:
        """Each covariate index with its marginal basis."""
        return list(zip(self.axes, self.marginals))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.marginals))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class SavedSplineBasis(SavedBasis):
    kind: Literal["splines"] = "splines"
    box: SavedBox
    pieces: list[list[AnyMarginal]]

    @classmethod
    def derive_fields(cls, basis: "SplineBasis") -> dict[str, Any]:
        components = [
            [m.form.from_attributes(m, covariate=axis) for axis, m in c.factors]
            for c in basis.components
        ]
        return {"pieces": components}

    def restore(self) -> "SplineBasis":
        cache: dict[str, MarginalBasis] = {}  # so that equal marginal bases are evaluated once
        components = (
            TensorComponent(
                tuple(saved.covariate for saved in factors),
                tuple(cache.setdefault(s.model_dump_json(), s.restore()) for s in factors),
            )
            for factors in self.pieces
        )
        return SplineBasis(self.box.restore(), tuple(components))


@dataclass(frozen=True)
class SplineBasis:
    """``components`` on a ``box``. The main effects come first, in covariate order."""

    box: Box
    components: tuple[TensorComponent, ...]

    form: ClassVar[type[SavedBasis]] = SavedSplineBasis

    @cached_property
    def main_marginals(self) -> list[MarginalBasis]:
        """The marginal basis of each covariate's main effect."""
        return [c.marginals[0] for c in self.components[: len(self.box.start)]]

    @cached_property
    def domain(self) -> Array:
        """The lower and upper end of each marginal basis's domain, ``(2, covariate_count)``."""
        return np.array([marginal.domain for marginal in self.main_marginals]).T

    @cached_property
    def offsets(self) -> Array:
        """The index of each component's first basis function, followed by the basis size."""
        return np.cumsum([0, *(component.size for component in self.components)])

    @property
    def size(self) -> int:
        return int(self.offsets[-1])

    def __call__(self, x: Array) -> Matrix:
        """Return the sparse basis matrix ``(row_count, size)`` at ``x`` in original units."""
        return self.evaluate_scaled(self.box.scale(x))

    @property
    def nonzeros_per_row(self) -> int:
        """The number of basis functions that are nonzero at any one point."""
        return sum(math.prod(m.nonzeros_per_row for m in c.marginals) for c in self.components)

    def evaluate_scaled(self, u: Array) -> sparse.csr_array:
        """Return the sparse basis matrix ``(row_count, size)`` at scaled covariates ``u``."""
        return assemble_csr(
            lambda rows: self.compute_nonzeros(u[rows]), (len(u), self.size), self.nonzeros_per_row
        )

    def evaluate_function(self, u: Array, coefficients: Array) -> Array:
        """Return ``(row_count,)``: the function with ``coefficients`` at scaled
        covariates ``u``.
        """
        total, step = np.zeros(len(u)), _CHUNK_ENTRIES // self.nonzeros_per_row + 1
        for rows in (slice(start, start + step) for start in range(0, len(u), step)):
            for indices, values in self.compute_nonzeros(u[rows]):
                total[rows] += np.einsum("ij,ij->j", coefficients.take(indices), values)
        return total

    def split_coefficients(self, coefficients: Array) -> list[tuple[TensorComponent, Array]]:
        """Return each component with its tensor of ``coefficients`` ``(size,)``."""
        parts = np.split(coefficients, self.offsets[1:-1])
        return [(c, part.reshape(c.shape)) for part, c in zip(parts, self.components)]

    def compute_nonzeros(self, u: Array) -> list[tuple[Array, Array]]:
        """Return each component's column indices and values at ``u``, ``(nonzero_count,
        row_count)``.
        """
        used = {factor for c in self.components for factor in c.factors}
        nonzeros = {(axis, m): m.compute_nonzeros(u[:, axis]) for axis, m in used}
        products = []
        for component, offset in zip(self.components, self.offsets.tolist()):
            first, *others = component.factors
            indices, values = nonzeros[first]
            for axis, marginal in others:
                axis_indices, axis_values = nonzeros[axis, marginal]
                shape = len(values) * len(axis_values), len(u)
                indices = (indices[:, None] * len(marginal) + axis_indices).reshape(shape)
                values = (values[:, None] * axis_values).reshape(shape)
            products.append((indices + offset, values))
        return products


def assemble_csr(
    entries: Callable[[slice], list[tuple[Array, Array]]], shape: tuple[int, int], width: int
) -> Matrix:
    """Build a CSR matrix of ``shape`` with ``width`` nonzeros per row. ``entries`` returns their
    column indices and values for a slice of rows.
    """
    count, step = shape[0], _CHUNK_ENTRIES // width + 1
    if count * width > MAX_ENTRIES:
        raise DataError(
            f"a smooth term needs {width:,} values on each of {count:,} rows; the limit is "
            f"{MAX_ENTRIES:,} in all. Use fewer rows or covariates, or s=1"
        )
    indices, values = np.empty((count, width), dtype=np.int32), np.empty((count, width))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        indices[rows], values[rows] = (np.vstack(parts).T for parts in zip(*entries(rows)))
    indptr = np.arange(count + 1, dtype=np.int32) * width
    return sparse.csr_array((values.ravel(), indices.ravel(), indptr), shape)
