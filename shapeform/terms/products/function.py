"""A fitted product term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.linalg.product_matrix import ProductMatrix
from shapeform.terms.curves import (
    Curve,
    Product,
    decompose_tensor,
    make_extrapolation_curves,
    merge_main_effects,
)
from shapeform.terms.function import Covariates, Function, SavedFunction, tabulate_products
from shapeform.terms.products.basis import Component, ProductBasis, SavedProductBasis
from shapeform.terms.products.cuts import LowerBounds, build_slope_operator
from shapeform.terms.saved import Floats
from shapeform.terms.separable import AnovaComponents


class SavedProductFunction(SavedFunction):
    kind: Literal["feature products"] = "feature products"
    basis: SavedProductBasis
    coefficients: Floats
    extrapolation_slopes: Floats

    def restore(self) -> "ProductFunction":
        return ProductFunction(**self.restore_attributes())


@dataclass(frozen=True)
class ProductFunction(Function):
    """``coefficients`` on a ``basis``, and ``extrapolation_slopes`` ``(2, covariate_count)`` below
    and above its knots.
    """

    basis: ProductBasis
    coefficients: Array
    extrapolation_slopes: Array

    form: ClassVar[type[SavedFunction]] = SavedProductFunction
    is_penalized: ClassVar[bool] = True

    @classmethod
    def from_coefficients(cls, term: TermSpec, basis: ProductBasis, coefficients: Array) -> Self:
        """Return the function whose extrapolation preserves the shapes of ``term``.

        A covariate with a curvature takes the most extreme slope at that end. Any other is flat.
        """
        slopes = np.zeros((2, len(basis.knots)))
        for axis in np.flatnonzero(term.curvature).tolist():
            signs = term.curvature[axis] * np.array([1, -1])
            operator = signs[:, None] * build_slope_operator(basis.knots[axis])[[0, -1]]
            rows = LowerBounds.from_operator(basis, axis, operator).linearize(coefficients)
            slopes[:, axis] = signs * (rows @ coefficients)
        # Extrapolation would amplify a rounding error against the direction.
        return cls(basis, coefficients, np.where(slopes * term.direction < 0, 0, slopes))

    @cached_property
    def _limits(self) -> Array:
        return np.array([knots[[0, -1]] for knots in self.basis.knots]).T

    def __call__(self, x: Array) -> Array:
        values = self.basis.build_matrix(x) @ self.coefficients
        for axis in np.flatnonzero(self.extrapolation_slopes.any(axis=0)).tolist():
            values += self.extrapolate(x[:, axis], axis)
        return values

    def extrapolate(self, values: Array, axis: int) -> Array:
        """Return the change beyond the knots of covariate ``axis``, at its ``values``."""
        (low, high), (below, above) = self._limits[:, axis], self.extrapolation_slopes[:, axis]
        return below * np.minimum(values - low, 0) + above * np.maximum(values - high, 0)

    def decompose(self, x: Array, reference: Array) -> AnovaComponents:
        # Each feature has mean zero on the training rows, so the components need no reference.
        positions = self.basis.grid.locate_rows(x)
        parts: AnovaComponents = {(j,): self.extrapolate(values, j) for j, values in enumerate(x.T)}
        for component, span in zip(self.basis.components, self.basis.spans):
            matrix = ProductMatrix(replace(self.basis, components=(component,)).layout, positions)
            values = matrix @ np.append(0, self.coefficients[span])
            parts[component.axes] = parts.get(component.axes, 0) + values
        return parts

    def to_products(self) -> list[Product]:
        constant = Curve(0, self.basis.knots[0][:1], np.full((2, 1), self.coefficients[0]))
        products: list[Product] = [(constant,)]
        for component, span in zip(self.basis.components, self.basis.spans):
            products += self._factorize(component, self.coefficients[span])
        edges = np.vstack([self._limits, self.extrapolation_slopes])
        return merge_main_effects([*products, *make_extrapolation_curves(edges)])

    def _factorize(self, component: Component, coefficients: Array) -> list[Product]:
        """Return ``component`` under ``coefficients`` as few products of curves."""
        used, indices = zip(*(np.unique(i, return_inverse=True) for i in component.features.T))
        tensor = np.zeros(tuple(map(len, used)))
        tensor[indices] = coefficients
        knots, tables = self.basis.knots, self.basis.tables
        return [
            tuple(
                Curve.from_points(axis, knots[axis], tables[axis][:, features] @ vector)
                for axis, features, vector in zip(component.axes, used, vectors)
            )
            for vectors in decompose_tensor(tensor)
        ]

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        return tabulate_products(self.to_products(), covariates, aliased, constant)

    def describe(self, covariates: Covariates) -> dict[str, str]:
        count = sum(len(component.axes) > 1 for component in self.basis.components)
        interactions = f", with {count} interaction{'s' * (count > 1)}" if count else ""
        return {"Form": f"smooth: penalized linear splines{interactions}"}

    @classmethod
    def average(cls, functions: Sequence[Self], ensemble_weights: Array) -> Self:
        coefficients = ensemble_weights @ np.array([f.coefficients for f in functions])
        slopes = np.tensordot(ensemble_weights, [f.extrapolation_slopes for f in functions], 1)
        return cls(functions[0].basis, coefficients, slopes)
