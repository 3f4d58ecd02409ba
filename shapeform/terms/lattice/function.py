"""A fitted lattice term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.terms.axes import Box, extrapolate_linearly, make_unbounded_edges
from shapeform.terms.curves import Curve, Product, make_extrapolation_curves, merge_main_effects
from shapeform.terms.function import Covariates, Function, SavedFunction, average_fields
from shapeform.terms.lattice import products
from shapeform.terms.saved import Bools, Floats, SavedBox
from shapeform.terms.separable import AnovaComponents, decompose_products

_JUMP_ULPS, _MIN_KNOT_SCALE = 4, 1e-200  # a jump's shift, and the scale used for a knot at zero


class SavedLattice(SavedFunction):
    kind: Literal["lattice"] = "lattice"
    box: SavedBox
    steps: bool
    plain: Bools
    plain_weights: Floats
    knots: Floats
    weights: Floats
    beyond: Floats | None
    lattice: str

    def restore(self) -> "LatticeFunction":
        return LatticeFunction(**self.restore_attributes())


@dataclass(frozen=True)
class LatticeFunction(Function):
    """``plain_weights`` times plain products, plus ``weights`` times hinge or step products.

    ``knots`` is in original units, with NaN for a covariate that a product leaves out; the weights
    are for covariates scaled by ``box``. With ``beyond``, the function is continued linearly from
    the box with those slopes.
    """

    box: Box
    steps: bool
    plain: Array
    plain_weights: Array
    knots: Array
    weights: Array
    beyond: Array | None
    lattice: str

    form: ClassVar[type[SavedFunction]] = SavedLattice

    @property
    def V(self) -> float:
        return float(np.abs(self.weights).sum())

    def __call__(self, x: Array) -> Array:
        u = self.box.scale(x)
        clipped = u if self.beyond is None else np.clip(u, 0, 1)
        padded = products.pad_covariates(clipped)
        values = products.sum_products(
            np.where(self.plain, 0, np.nan), self.plain_weights, padded, "line"
        )
        factor: products.Factor = "step" if self.steps else "hinge"
        values += products.sum_products(self.box.scale(self.knots), self.weights, padded, factor)
        if self.beyond is not None:
            values += extrapolate_linearly(u, self.beyond)
        return values

    def decompose(self, x: Array, reference: Array) -> AnovaComponents:
        return decompose_products(self.to_products(), x, reference)

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        knots, weights = self._unscale_products()
        for row, present in enumerate(self.plain):
            if ":".join(compress(covariates.names, present)) in aliased:
                weights[row] = constant = np.nan
        kinds = self._kinds
        if not kinds and constant:  # a flat function still needs a row for its constant
            knots, weights, kinds = np.full((1, knots.shape[1]), np.nan), np.zeros(1), ["step"]
        table = covariates.to_frame(knots)
        table.insert(0, "factor", kinds, allow_duplicates=True)
        table.insert(table.shape[1], "coef", weights, allow_duplicates=True)
        table.insert(table.shape[1], "constant", constant, allow_duplicates=True)
        return table

    @property
    def edges(self) -> Array:
        return (
            make_unbounded_edges(len(self.box.start))
            if self.beyond is None
            else self.box.get_edges(self.beyond)
        )

    def to_products(self) -> list[Product]:
        (low, high), parts = self.edges[:2], list(make_extrapolation_curves(self.edges))
        for kind, knots, weight in zip(self._kinds, *self._unscale_products()):
            axes = np.flatnonzero(~np.isnan(knots)).tolist()
            factors = [self._build_factor(kind, j, knots[j]).clamp(low[j], high[j]) for j in axes]
            parts.append((factors[0].scale(weight), *factors[1:]))
        return merge_main_effects(parts)

    def _build_factor(self, kind: str, axis: int, knot: float) -> Curve:
        if kind != "step":
            return Curve.from_slopes(axis, knot, kind == "linear", 1)
        # An observation at the knot must stay on its side of the jump under other rounding.
        sign = np.sign(self.box.width[axis])
        jump = knot - sign * _JUMP_ULPS * np.spacing(max(abs(knot), _MIN_KNOT_SCALE))
        return Curve(axis, np.array([jump]), np.array([[sign < 0], [sign > 0]], dtype=float))

    @property
    def _kinds(self) -> list[str]:
        return ["linear"] * len(self.plain) + ["step" if self.steps else "hinge"] * len(self.knots)

    def _unscale_products(self) -> tuple[Array, Array]:
        """Return the knots and weights in original units, linear products first."""
        knots = np.vstack([np.where(self.plain, self.box.start, np.nan), self.knots])
        weights = np.concatenate([self.plain_weights, self.weights])
        if not self.steps:
            weights /= np.where(np.isnan(knots), 1, self.box.width).prod(axis=1)
        return knots, weights

    def get_breakpoints(self) -> Array:
        return self.knots[:, 0]

    def describe(self, covariates: Covariates) -> dict[str, str]:
        return {"Lattice": self.lattice, "Active knots": f"{len(self.knots):,}"}

    @classmethod
    def average(
        cls, functions: Sequence["LatticeFunction"], ensemble_weights: Array
    ) -> "LatticeFunction":
        knots = np.vstack([function.knots for function in functions])
        weights = np.concatenate([s * f.weights for f, s in zip(functions, ensemble_weights)])
        fields = average_fields(functions, ensemble_weights, "plain_weights", "beyond")
        return replace(functions[0], **fields, **merge_knots(knots, weights))


def merge_knots(knots: Array, weights: Array) -> dict[str, Any]:
    """Sum the ``weights`` of equal ``knots`` ``(products, d)``; sort by interaction, then
    position.
    """
    absent = np.isnan(knots)
    keys = np.column_stack([(~absent).sum(axis=1), absent, np.where(absent, 0, knots)])
    _, first, inverse = np.unique(keys, True, True, axis=0)
    summed = np.bincount(inverse, weights, len(first))
    return {"knots": knots[first][summed != 0], "weights": summed[summed != 0].astype(float)}
