"""The basis of a product term: a constant, features of one covariate, and products of features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import ClassVar, Literal

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.linalg.product_matrix import (
    MAX_ORDER,
    KnotGrid,
    LazyProductMatrix,
    ProductLayout,
    ProductMatrix,
)
from shapeform.terms.saved import Floats, Ints, Saved, SavedBasis


@dataclass(frozen=True, eq=False)
class Component:
    """A main effect or an interaction of the covariates ``axes``.

    Each row of ``features`` ``(column_count, len(axes))`` selects one feature per covariate.
    """

    axes: tuple[int, ...]
    features: Array

    def __len__(self) -> int:
        return len(self.features)


class _SavedComponent(Saved, runtime_type=Component):
    axes: list[int]
    features: Ints


class SavedProductBasis(SavedBasis):
    kind: Literal["feature products"] = "feature products"
    knots: list[Floats]
    tables: list[Floats]
    components: list[_SavedComponent]

    def restore(self) -> "ProductBasis":
        basis = ProductBasis(**self.restore_attributes())
        basis.verify()
        return basis


@dataclass(frozen=True, eq=False)
class ProductBasis:
    """A constant and then the columns of ``components``.

    ``tables`` has each covariate's features ``(knot_count, feature_count)`` at its ``knots``. They
    are linear between the knots and constant outside them.
    """

    knots: tuple[Array, ...]
    tables: tuple[Array, ...]
    components: tuple[Component, ...]

    form: ClassVar[type[SavedBasis]] = SavedProductBasis

    @cached_property
    def spans(self) -> list[slice]:
        """The columns of each component."""
        offsets = np.cumsum([1, *map(len, self.components)]).tolist()
        return list(map(slice, offsets, offsets[1:]))

    @property
    def size(self) -> int:
        return 1 + sum(map(len, self.components))

    @cached_property
    def grid(self) -> KnotGrid:
        return KnotGrid(self.knots)

    @cached_property
    def layout(self) -> ProductLayout:
        used = self.find_used_features()
        starts = np.cumsum([1, *map(len, used)])
        products = np.zeros((self.size, MAX_ORDER), dtype=np.int64)
        for component, span in zip(self.components, self.spans):
            for j, (axis, indices) in enumerate(zip(component.axes, component.features.T)):
                products[span, j] = starts[axis] + used[axis].searchsorted(indices)
        features = [table[:, i] for table, indices in zip(self.tables, used) for i in indices]
        axes = np.repeat(np.arange(len(used)), np.diff(starts))
        return ProductLayout.from_features(axes, features, products)

    def __call__(self, x: Array) -> Array:
        """Return the dense basis matrix ``(row_count, size)`` at ``x``."""
        return self.build_matrix(x).explicit_matrix

    def build_matrix(self, x: Array) -> ProductMatrix:
        """Return the implicit basis matrix at ``x`` ``(row_count, covariate_count)``."""
        return LazyProductMatrix(self.layout, self.grid, x)

    def sum_paired_rows(
        self, weights: Matrix, x: Sequence[Array], scales: Sequence[Array]
    ) -> Array:
        """Return ``weights`` ``(count, row_count)`` times the sum of the basis matrices at the two
        ``x``, each with its rows multiplied by its ``scales`` ``(row_count,)``.

        Only components that differ between the two are built, and subtracted row by row, since the
        scales of a difference quotient are large and opposite.
        """
        is_changed, matrix = (x[0] != x[1]).any(axis=0), self.build_matrix(x[1])
        totals = sparse.csr_array(weights * (scales[0] + scales[1])).T
        result = matrix.rmatvec(totals if totals.shape[1] > 1 else totals.toarray().ravel())
        result = result.T.reshape(-1, self.size)
        mask = [is_changed[list(component.axes)].any() for component in self.components]
        layout = replace(self, components=tuple(compress(self.components, mask))).layout
        change = ProductMatrix(layout, self.grid.locate_rows(x[0])).explicit_matrix
        change -= ProductMatrix(layout, matrix.positions).explicit_matrix
        columns = np.repeat([True, *mask], [1, *map(len, self.components)])
        result[:, columns] += sparse.csr_array(weights * scales[0]) @ change
        return np.asarray(result)

    def get_factors(self, component: Component) -> list[Array]:
        """Return, for each covariate of ``component``, the factor of each of its columns at the
        knots, ``(knot_count, column_count)``.
        """
        return [self.tables[axis][:, i] for axis, i in zip(component.axes, component.features.T)]

    def find_used_features(self) -> list[Array]:
        """Return the sorted indices of each covariate's features that some column has."""
        masks = [np.zeros(table.shape[1], dtype=bool) for table in self.tables]
        for component in self.components:
            for axis, indices in zip(component.axes, component.features.T):
                masks[axis][indices] = True
        return [np.flatnonzero(mask) for mask in masks]

    def restrict_knots(self, kept_knots: Sequence[Array]) -> "ProductBasis":
        """Return the basis on the knot indices ``kept_knots``, without unused features."""
        used, components = self.find_used_features(), []
        for component in self.components:
            pairs = zip(component.axes, component.features.T)
            features = np.column_stack([used[axis].searchsorted(i) for axis, i in pairs])
            components.append(Component(component.axes, features))
        return ProductBasis(
            tuple(knots[kept] for knots, kept in zip(self.knots, kept_knots)),
            tuple(
                table[np.ix_(*indices)] for table, *indices in zip(self.tables, kept_knots, used)
            ),
            tuple(components),
        )

    def verify(self) -> None:
        """Raise unless the arrays agree. The compiled loops do not check their indices."""
        for knots, table in zip(self.knots, self.tables, strict=True):
            if knots.shape != table.shape[:1] or len(knots) < 2 or not (np.diff(knots) > 0).all():
                raise ValueError("the knots of a product basis must increase, and match its tables")
        for component in self.components:
            counts = [self.tables[axis].shape[1] for axis in component.axes]
            features = component.features
            is_in_range = ((features >= 0) & (features < counts)).all() and min(component.axes) >= 0
            if features.shape[1:] != (len(counts),) or len(counts) > MAX_ORDER or not is_in_range:
                raise ValueError(f"the component {component.axes} names a missing feature")
