"""The weighted mean of several fits, for function classes that are not closed under addition."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.terms.function import AnyFunction, Covariates, Function, SavedFunction
from shapeform.terms.saved import Attribute, Floats
from shapeform.terms.separable import AnovaComponents, sum_components


class SavedMean(SavedFunction):
    kind: Literal["mean"] = "mean"
    functions: list[AnyFunction]
    shares: Annotated[Floats, Attribute("ensemble_weights")]

    def restore(self) -> "MeanFunction":
        return MeanFunction(**self.restore_attributes())


@dataclass(frozen=True)
class MeanFunction(Function):
    """The mean of ``functions`` under ``ensemble_weights``."""

    functions: tuple[Function, ...]
    ensemble_weights: Array

    form: ClassVar[type[SavedFunction]] = SavedMean

    def __call__(self, x: Array) -> Array:
        return self.ensemble_weights @ np.array([function(x) for function in self.functions])

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        tables = [function.to_table(covariates, aliased, constant) for function in self.functions]
        for index, (table, weight) in enumerate(zip(tables, self.ensemble_weights)):
            table.insert(0, "member_weight", weight, allow_duplicates=True)
            table.insert(0, "member", index, allow_duplicates=True)
        return pd.concat(tables, ignore_index=True)

    def decompose(self, x: Array, reference: Array) -> AnovaComponents:
        return sum_components(
            (axes, weight * values)
            for function, weight in zip(self.functions, self.ensemble_weights)
            for axes, values in function.decompose(x, reference).items()
        )

    def get_breakpoints(self) -> Array:
        return np.concatenate([function.get_breakpoints() for function in self.functions])

    def assign_planes(self, x: Array) -> Array | None:
        return self._dominant.assign_planes(x)

    @property
    def _dominant(self) -> Function:
        """The function with the largest weight, for reports that show only one."""
        return self.functions[int(self.ensemble_weights.argmax())]

    def describe(self, covariates: Covariates) -> dict[str, str]:
        lines = self._dominant.describe(covariates)
        return {"Mean of": f"{len(self.functions)} fits, of which one follows", **lines}

    @classmethod
    def average(cls, functions: Sequence[Function], ensemble_weights: Array) -> "MeanFunction":
        return cls(tuple(functions), ensemble_weights)
