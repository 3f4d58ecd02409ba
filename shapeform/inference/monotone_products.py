"""The predictions and variances of rows that move along one covariate of a product basis.

Only the columns ``u`` that contain the covariate change. With their covariance ``S``, and their
covariance ``c`` with the rest of the prediction, the variance is a constant plus ``2 u'c + u'Su``.
Over a grid, ``u'Su`` is a small quadratic form in a row's distinct cofactors. So a grid point costs
nothing in the size of the whole basis.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import Array
from shapeform.inference.covariance.direction_violation import DirectionViolation
from shapeform.inference.monotone_axes import MonotoneAxis
from shapeform.linalg.design_matrix import iter_chunks
from shapeform.terms.products import ProductBasis, ProductFunction
from shapeform.terms.products.section import BasisSection


@dataclass(frozen=True)
class ProductScan:
    """A scan of the grid of ``axis``, in one ``level`` of a term whose smooth model has ``basis``.

    ``loadings`` ``(basis.size, vector_size)`` maps the basis to the vectors of a `MonotoneBand`, and
    ``weights`` ``(variance_count, vector_size)`` maps the squares of their factors to variances.
    """

    axis: MonotoneAxis
    level: int
    basis: ProductBasis
    loadings: Array
    weights: Array

    def tabulate_changes(self, x: Array, start: Array, vectors: Array) -> tuple[Array, ...]:
        """Return the changes from the covariates ``x`` with ``vectors`` to the coordinate ``start``
        and then to each grid point: of the prediction and of the bias entry's linear part, both
        ``(row_count, 1 + grid_size)``, and of the variances ``(variance_count, *that_shape)``.
        """
        section, loadings = self._section, self._section_loadings
        cofactors = section.evaluate_cofactors(x)
        current, initial = (
            cofactors * section.evaluate_factors(values) for values in (x[:, section.axis], start)
        )

        def tabulate_linear(slopes: Array) -> Array:
            table = (cofactors * slopes) @ self._grid_factors.T
            table = np.column_stack([(initial * slopes).sum(axis=1), table])
            return np.asarray(table - (current * slopes).sum(axis=1, keepdims=True))

        variances = []
        for weighted, covariance, forms in self._covariances:
            product = current @ covariance
            table = tabulate_linear(2 * (vectors @ weighted.T - product))
            table -= (product * current).sum(axis=1, keepdims=True)
            table[:, 0] += ((initial @ covariance) * initial).sum(axis=1)
            distinct = cofactors[:, section.distinct_cofactors[0]]
            for rows in iter_chunks(len(x), forms.shape[1]):
                products = distinct[rows] @ forms
                products = products.reshape(len(products), len(self.axis.grid), -1)
                table[rows, 1:] += (products @ distinct[rows, :, None])[..., 0]
            variances.append(table)
        predictions = self._tabulate_predictions(x, start)
        return predictions, tabulate_linear(loadings[:, 1]), np.array(variances)

    def tabulate_shifts(
        self, violations: Iterable[DirectionViolation], x: Array, start: Array
    ) -> Array:
        """Return those changes ``(2, row_count, 1 + grid_size)`` of the shifts for ``violations``."""
        axis = self.axis
        table, key = np.zeros((2, len(x), 1 + len(axis.grid))), (axis.term_index, axis.index)
        for violation in violations:
            if (violation.term_index, violation.index) == key and violation.level == self.level:
                table[..., 0] += violation.interpolate(start)
                table[..., 1:] += violation.interpolate(axis.grid)[:, None]
                table -= violation.interpolate(x[:, axis.index])[..., None]
        return table

    def compute_step(self, x: Array, values: Array) -> Array:
        """Return the linear change of the vectors from ``x`` to the coordinates ``values``."""
        section = self._section
        change = section.evaluate_factors(values) - section.evaluate_factors(x[:, section.axis])
        return np.asarray((change * section.evaluate_cofactors(x)) @ self._section_loadings)

    def _tabulate_predictions(self, x: Array, start: Array) -> Array:
        index, grid = self.axis.index, self.axis.grid
        function = self.axis.term.functions[self.level]
        if not isinstance(function, ProductFunction):  # the basis is that of a smooth surrogate
            coordinates = (start, *grid)
            table = np.array([function(self.axis.build_covariates(c, x)) for c in coordinates])
            return np.asarray(table - function(self.axis.build_covariates(x[:, index], x))).T
        section = self._function_section
        slopes = section.evaluate_cofactors(x) * function.coefficients[section.columns]
        current, initial = (
            (slopes * section.evaluate_factors(c)).sum(axis=1) + function.extrapolate(c, index)
            for c in (x[:, index], start)
        )
        table = slopes @ section.evaluate_factors(grid).T + function.extrapolate(grid, index)
        return np.asarray(np.column_stack([initial, table]) - current[:, None])

    @cached_property
    def _function_section(self) -> BasisSection:
        function = self.axis.term.functions[self.level]
        assert isinstance(function, ProductFunction)
        return BasisSection.from_basis(function.basis, self.axis.index)

    @cached_property
    def _section(self) -> BasisSection:
        return BasisSection.from_basis(self.basis, self.axis.index)

    @cached_property
    def _section_loadings(self) -> Array:
        return np.asarray(self.loadings[self._section.columns])

    @cached_property
    def _grid_factors(self) -> Array:
        return self._section.evaluate_factors(self.axis.grid)

    @cached_property
    def _covariances(self) -> list[tuple[Array, Array, Array]]:
        """For each variance: the weighted loadings, ``S``, and the quadratic forms in the distinct
        cofactors ``(distinct_count, grid_size * distinct_count)``.
        """
        maps = self._grid_factors[:, :, None] * self._section.distinct_cofactors[1]
        result = []
        for weighted in self.weights[:, None] * self._section_loadings:
            covariance = weighted @ self._section_loadings.T
            result.append(
                (weighted, covariance, np.hstack(maps.swapaxes(1, 2) @ covariance @ maps))
            )
        return result
