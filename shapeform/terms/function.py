"""The interface of a fitted function: evaluation, reporting and serialization."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, SerializeAsAny

from shapeform.arrays import Array
from shapeform.data.dates import ColumnType, Level
from shapeform.terms.curves import Product
from shapeform.terms.saved import Saved, read_form
from shapeform.terms.separable import AnovaComponents

UNSEEN_LEVEL = "(unseen)"  # the name of code -1
_POWERS = ["constant", "linear", "quadratic", "cubic"]


@dataclass(frozen=True)
class Covariates:
    """The ``names`` of a term's covariates, and the ``types`` that restore dates for display.

    ``levels`` has the levels by code of each unordered factor, by covariate index.
    """

    names: Sequence[str]
    types: Sequence[ColumnType]
    levels: Mapping[int, Sequence[Level]] = field(default_factory=dict)

    def to_frame(self, points: Array) -> pd.DataFrame:
        """Convert ``points`` ``(row_count, covariate_count)`` to a table in the original types."""
        columns = [column.decode_values(values) for column, values in zip(self.types, points.T)]
        for j, levels in self.levels.items():
            codes = np.nan_to_num(points[:, j], nan=len(levels)).astype(int)
            columns[j] = np.array([*levels, None, UNSEEN_LEVEL], dtype=object)[codes]
        return pd.DataFrame(dict(enumerate(columns))).set_axis(list(self.names), axis=1)


def tabulate_products(
    products: Sequence[Product], covariates: Covariates, aliased: Collection[str], constant: float
) -> pd.DataFrame:
    """Return `Function.to_table` for a sum of ``products``: a row for each polynomial piece, or
    for each level of a factor.
    """
    indices, origins, coefficients = [], [], []
    for index, product in enumerate(products):
        is_aliased = ":".join(covariates.names[curve.axis] for curve in product) in aliased
        for curve in product:
            knots, coef = curve.origins, curve.coefficients
            if curve.axis in covariates.levels:
                knots = np.append(np.arange(len(covariates.levels[curve.axis])), -1.0)
                coef = curve(knots)[:, None]
            coef = np.pad(coef, ((0, 0), (0, 4 - coef.shape[1])))
            coef[:, 0] += 0 if index else constant  # the first product is a main effect
            is_axis = np.arange(len(covariates.names)) == curve.axis
            indices += [index] * len(coef)
            origins.append(np.where(is_axis, knots[:, None], np.nan))
            coefficients.append(coef * np.nan if is_aliased else coef)
    parts = (
        pd.DataFrame({"product": indices}),
        covariates.to_frame(np.vstack(origins)),
        pd.DataFrame(np.vstack(coefficients), columns=_POWERS),
    )
    return pd.concat(parts, axis=1)


class Function(Protocol):
    """A fitted function of a term's covariates in their original units: a dataclass of arrays."""

    form: ClassVar[type["SavedFunction"]]
    is_penalized: ClassVar[bool] = False  # whether it was fitted with smoothing penalties

    def __call__(self, x: Array) -> Array:
        """Return values ``(row_count,)`` at ``x`` ``(row_count, covariate_count)``, up to a
        constant.
        """

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        """Tabulate the knots or planes of the function plus ``constant``.

        Entries that depend on the ``aliased`` unpenalized columns are NaN.
        """

    @classmethod
    def average(cls, functions: Sequence[Self], ensemble_weights: Array) -> "Function":
        """Return the mean of ``functions``, all fits of one term, under ``ensemble_weights``."""

    @property
    def edges(self) -> Array | None:
        """The ``Box.get_edges`` array, if the table is valid only between those endpoints."""
        return None

    def to_products(self) -> list[Product] | None:
        """Return the function as a sum of products of curves, or None if it is not one."""
        return None

    def describe(self, covariates: Covariates) -> dict[str, str]:
        """Return the summary's lines for ``covariates``, by heading."""
        return {}

    @property
    def V(self) -> float | None:
        """The variation that the option ``V`` bounds, if the term has that option."""
        return None

    def decompose(self, x: Array, reference: Array) -> AnovaComponents:
        """Return the functional ANOVA components at ``x``, keyed by covariate indices.

        They sum to the function up to a constant. An interaction has mean zero along each
        covariate, over that column of ``reference`` ``(point_count, covariate_count)``.
        """
        return {tuple(range(x.shape[1])): self(x) - self(reference).mean()}

    def get_breakpoints(self) -> Array:
        """Return the slope discontinuities and jumps of a univariate function."""
        return np.zeros(0)

    def assign_planes(self, x: Array) -> Array | None:
        """Return the index of the active plane at each row of ``x``, if the function has planes."""
        return None


def average_fields(functions: Sequence[Function], weights: Array, *names: str) -> dict[str, Any]:
    """Return the mean under ``weights`` of each array in ``names``, unless it is None."""
    arrays = {name: [getattr(function, name) for function in functions] for name in names}
    return {name: np.tensordot(weights, a, 1) for name, a in arrays.items() if a[0] is not None}


class SavedFunction(Saved):
    """A serialized function. Each subclass gives ``kind`` a unique default."""

    kind: str


_READ = BeforeValidator(partial(read_form, SavedFunction, "function"))
AnyFunction = Annotated[SerializeAsAny[SavedFunction], _READ]
