"""A fitted ``axial`` term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd
from scipy.interpolate import make_interp_spline

from shapeform.arrays import Array
from shapeform.terms.axes import (
    Box,
    build_interpolation_matrix,
    extrapolate_linearly,
    make_grid_points,
)
from shapeform.terms.curves import (
    Curve,
    Product,
    decompose_tensor,
    make_extrapolation_curves,
    merge_main_effects,
)
from shapeform.terms.function import Covariates, Function, SavedFunction, average_fields
from shapeform.terms.saved import Attribute, Floats, SavedBox


class SavedAxial(SavedFunction):
    kind: Literal["axial"] = "axial"
    box: SavedBox
    knots: list[Floats]
    values: Floats
    beyond: Annotated[Floats, Attribute("extrapolation_slopes")]
    lattice: str

    def restore(self) -> "AxialFunction":
        return AxialFunction(**self.restore_attributes())


@dataclass(frozen=True)
class AxialFunction(Function):
    """``values`` on the grid of ``knots``, with ``extrapolation_slopes`` outside the ``box``."""

    box: Box
    knots: tuple[Array, ...]
    values: Array
    extrapolation_slopes: Array
    lattice: str

    form: ClassVar[type[SavedFunction]] = SavedAxial

    def __call__(self, x: Array) -> Array:
        u = self.box.scale(x)
        interior = (
            build_interpolation_matrix(self.box.scale_knots(self.knots), np.clip(u, 0, 1))
            @ self.values.ravel()
        )
        return interior + extrapolate_linearly(u, self.extrapolation_slopes)

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        table = covariates.to_frame(make_grid_points(self.knots))
        # Every value depends on an aliased slope, if there is one.
        values = self.values.ravel() + (
            np.nan if set(covariates.names) & set(aliased) else constant
        )
        table.insert(table.shape[1], "value", values, allow_duplicates=True)
        return table

    @property
    def edges(self) -> Array:
        return self.box.get_edges(self.extrapolation_slopes)

    def to_products(self) -> list[Product]:
        def make_curve(axis: int, values: Array) -> Curve:
            knots = self.knots[axis]
            return Curve.from_spline(
                axis, make_interp_spline(knots, values, 1), knots, ("flat", "flat")
            )

        inside = [tuple(starmap(make_curve, enumerate(v))) for v in decompose_tensor(self.values)]
        return merge_main_effects([*inside, *make_extrapolation_curves(self.edges)])

    def describe(self, covariates: Covariates) -> dict[str, str]:
        return {"Lattice": self.lattice}

    @classmethod
    def average(
        cls, functions: Sequence["AxialFunction"], ensemble_weights: Array
    ) -> "AxialFunction":
        fields = average_fields(functions, ensemble_weights, "values", "extrapolation_slopes")
        return replace(functions[0], **fields)
