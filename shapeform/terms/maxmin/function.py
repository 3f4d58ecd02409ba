"""A fitted ``maxmin`` term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.terms.function import Covariates, Function, SavedFunction
from shapeform.terms.maxmin.planes import Planes, add_intercept
from shapeform.terms.mean import MeanFunction
from shapeform.terms.saved import Attribute, Floats, Ints


class SavedPlanes(SavedFunction):
    kind: Literal["planes"] = "planes"
    centre: Annotated[Floats, Attribute("center")]
    coefficients: Floats
    member: Ints
    group: Ints
    shares: Annotated[Floats, Attribute("fractions")]
    limits: Floats

    @classmethod
    def derive_fields(cls, function: "MaxMinFunction") -> dict[str, Any]:
        planes = function.planes
        return {
            "coefficients": planes.coefficients,
            "member": planes.plane_index,
            "group": planes.group,
        }

    def restore(self) -> "MaxMinFunction":
        planes = Planes(self.coefficients, self.member, self.group)
        return MaxMinFunction(self.centre, planes, self.shares, self.limits)


@dataclass(frozen=True)
class MaxMinFunction(Function):
    """``planes`` of the covariates minus ``center``, clipped to ``limits``.

    ``fractions`` is the weighted fraction of training observations at which each entry is active.
    """

    center: Array
    planes: Planes
    fractions: Array
    limits: Array

    form: ClassVar[type[SavedFunction]] = SavedPlanes

    def __call__(self, x: Array) -> Array:
        return np.clip(self.planes.evaluate(add_intercept(x - self.center)), *self.limits)

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        planes, names = self.planes, covariates.names
        coefficients = planes.coefficients[planes.plane_index]
        coefficients[:, 0] += constant - coefficients[:, 1:] @ self.center
        unidentified = [name in aliased for name in names]
        coefficients[:, [any(unidentified), *unidentified]] = np.nan
        labels = pd.DataFrame({"group": planes.group, "plane": planes.plane_index})
        numbers = pd.DataFrame(
            np.column_stack([coefficients, self.fractions]), columns=["intercept", *names, "share"]
        )
        limits = self.limits + (np.nan if any(unidentified) else constant)
        bounds = pd.DataFrame({"floor": limits[0], "cap": limits[1]}, labels.index)
        table = pd.concat([labels, numbers, bounds], axis=1)
        if len(names) > 1:
            return table
        edges, entries = planes.find_segments()
        edges = np.concatenate([[-np.inf], edges + self.center[0], [np.inf]])
        to_display = covariates.types[0].decode_values
        segments = pd.DataFrame({"from": to_display(edges[:-1]), "to": to_display(edges[1:])})
        # An entry active on several segments has a row for each, with its share on the first.
        rows = np.concatenate([entries, np.setdiff1d(table.index, entries)])
        table = table.iloc[rows].reset_index(drop=True)
        table.iloc[pd.Index(rows).duplicated(), len(names) + 3] = 0.0
        return pd.concat([table, segments], axis=1)

    def get_breakpoints(self) -> Array:
        return self.planes.find_segments()[0] + self.center[0]

    def segment_slopes(self) -> Array:
        """With one covariate, the slopes from left to right."""
        return self.planes.coefficients[self.planes.plane_index[self.planes.find_segments()[1]], 1]

    def assign_planes(self, x: Array) -> Array:
        entries = self.planes.assign_rows(add_intercept(x - self.center))[0]
        return self.planes.plane_index[entries]

    def describe(self, covariates: Covariates) -> dict[str, str]:
        sizes = ", ".join(map(str, self.planes.sizes))
        rows = {
            "Planes": f"{len(self.planes.coefficients)}, as K={len(self.planes.sizes)}, L=[{sizes}]"
        }
        if len(covariates.names) == 1:
            edges = [
                covariates.types[0].format_value(edge, ".5g") for edge in self.get_breakpoints()
            ]
            rows["Breakpoints"] = ", ".join(edges) or "none"
        return rows

    @classmethod
    def average(
        cls, functions: Sequence["MaxMinFunction"], ensemble_weights: Array
    ) -> MeanFunction:
        return MeanFunction.average(functions, ensemble_weights)
