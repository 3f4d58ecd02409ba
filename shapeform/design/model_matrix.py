"""The model matrix of the unconstrained model. A linear functional of the fit is a row of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix, hstack_blocks, to_dense
from shapeform.data.design import Inputs
from shapeform.terms.products import ProductBasis
from shapeform.terms.smooth.block import Basis


@dataclass(frozen=True)
class TermBasis:
    """The ``basis`` of the term at ``term_index``, for one ``level`` of its ``by``."""

    term_index: int
    level: int
    basis: Basis

    def __call__(self, x: Array, codes: Array | None) -> Matrix:
        """Return the basis matrix at ``x``, with zero rows where ``codes`` is another level."""
        if codes is None or (mask := codes == self.level).all():
            return self.basis(x)
        if not mask.any():
            return sparse.csr_array((len(x), self.basis.size))
        scatter = sparse.csr_array(sparse.eye_array(len(x), format="csc")[:, mask])
        return scatter @ sparse.csr_array(self.basis(x[mask]))

    def sum_paired_rows(
        self, weights: Matrix, points: Sequence[Inputs], scales: Sequence[Array]
    ) -> Array:
        """Return this basis's columns of `ModelMatrix.sum_paired_rows`."""
        x = [inputs.covariates[self.term_index] for inputs in points]
        codes = [inputs.groups.get(self.term_index) for inputs in points]
        if not isinstance(self.basis, ProductBasis):
            return to_dense(weights @ sum_scaled_rows(map(self, x, codes), scales))
        scales = [s if c is None else s * (c == self.level) for s, c in zip(scales, codes)]
        return self.basis.sum_paired_rows(weights, x, scales)


def sum_scaled_rows(matrices: Iterable[Matrix], scales: Sequence[Array]) -> Matrix:
    """Return the sum of two ``matrices``, each with its rows multiplied by its ``scales``."""
    first, second = (sparse.diags_array(s) @ matrix for s, matrix in zip(scales, matrices))
    return first + second


@dataclass(frozen=True)
class ModelMatrix:
    """The ``intercept``, ``linear_count`` linear columns and then the ``bases``.

    The linear columns listed in ``fixed_at_zero`` are zero.
    """

    intercept: bool
    linear_count: int
    bases: tuple[TermBasis, ...]
    fixed_at_zero: tuple[int, ...]

    @cached_property
    def offsets(self) -> Array:
        """The first column of each of ``bases``, followed by the column count."""
        return np.cumsum(
            [self.intercept + self.linear_count, *(term.basis.size for term in self.bases)]
        )

    @property
    def column_count(self) -> int:
        return int(self.offsets[-1])

    @cached_property
    def term_indices(self) -> Array:
        """The term index of each column, or -1 outside the shaped terms."""
        return np.repeat(
            [-1, *(t.term_index for t in self.bases)], np.diff(self.offsets, prepend=0)
        )

    def build_model_matrix(self, points: Inputs) -> Matrix:
        """Return the matrix ``(row_count, column_count)`` at ``points``; sparse if it is large."""
        covariates, groups = points.covariates, points.groups
        blocks = (t(covariates[t.term_index], groups.get(t.term_index)) for t in self.bases)
        return hstack_blocks([self.build_parametric_columns(points), *blocks])

    def sum_paired_rows(
        self, weights: Matrix, points: Sequence[Inputs], scales: Sequence[Array]
    ) -> Array:
        """Return the sparse ``weights`` ``(count, row_count)`` times `sum_scaled_rows` of the
        matrices at the two ``points`` and their ``scales``.
        """
        parametric = weights @ sum_scaled_rows(map(self.build_parametric_columns, points), scales)
        blocks = (basis.sum_paired_rows(weights, points, scales) for basis in self.bases)
        return np.hstack([parametric, *blocks])

    def build_parametric_columns(self, inputs: Inputs) -> Array:
        """Return the intercept and the linear columns at ``inputs``."""
        linear = inputs.linear * ~np.isin(np.arange(self.linear_count), self.fixed_at_zero)
        return np.hstack([np.ones((len(linear), int(self.intercept))), linear])

    def build_term_matrix(self, term_index: int, x: Array, codes: Array | None) -> Array:
        """Return the matrix ``(len(x), column_count)`` of one term at covariates ``x`` and ``by``
        level ``codes``, with zeros in all other columns.
        """
        matrix = np.zeros((len(x), self.column_count))
        for term, start, stop in zip(self.bases, self.offsets, self.offsets[1:]):
            if term.term_index == term_index and (codes is None or term.level in codes):
                matrix[:, start:stop] = to_dense(term(x, codes))
        return matrix
