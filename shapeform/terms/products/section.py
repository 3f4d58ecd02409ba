"""The columns of a product basis that change along one covariate, in factored form.

Each is a factor of that covariate times a cofactor of the others. So their values at every pair of
a row and a grid point need one table over the rows and one over the grid.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.products.basis import Component, ProductBasis


@dataclass(frozen=True, eq=False)
class BasisSection:
    """The ``columns`` that contain covariate ``axis``. After its constant, ``factors`` has that
    covariate's factor of each, as the basis of one covariate, and ``cofactors`` has the remainder.
    """

    axis: int
    columns: Array
    factors: ProductBasis
    cofactors: ProductBasis

    @classmethod
    def from_basis(cls, basis: ProductBasis, axis: int) -> Self:
        """Return the section of ``basis`` along covariate ``axis``."""
        columns: list[int] = []
        factors, cofactors = [], []
        for component, span in zip(basis.components, basis.spans):
            if axis in component.axes:
                is_axis = np.equal(component.axes, axis)
                others = tuple(j for j in component.axes if j != axis)
                columns += range(span.start, span.stop)
                factors.append(Component((0,), component.features[:, is_axis]))
                cofactors.append(Component(others, component.features[:, ~is_axis]))
        return cls(
            axis,
            np.array(columns, dtype=int),
            ProductBasis((basis.knots[axis],), (basis.tables[axis],), tuple(factors)),
            replace(basis, components=tuple(cofactors)),
        )

    def evaluate_factors(self, values: Array) -> Array:
        """Return the factors ``(len(values), column_count)`` at ``values`` of the covariate."""
        return self.factors(values[:, None])[:, 1:]

    def evaluate_cofactors(self, x: Array) -> Array:
        """Return the cofactors ``(row_count, column_count)`` at all covariates ``x``."""
        return self.cofactors(x)[:, 1:]

    @cached_property
    def distinct_cofactors(self) -> tuple[Array, Array]:
        """The first column with each distinct cofactor, and the indicators ``(column_count,
        distinct_count)`` of each column's cofactor.
        """
        products = self.cofactors.layout.products[1:]
        _, first, inverse = np.unique(products, return_index=True, return_inverse=True, axis=0)
        return first, np.eye(len(first))[inverse.ravel()]
