"""A fitted smooth term."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.terms.axes import extrapolate_linearly
from shapeform.terms.curves import (
    Curve,
    Extrapolation,
    Product,
    decompose_tensor,
    make_extrapolation_curves,
    merge_main_effects,
)
from shapeform.terms.function import (
    Covariates,
    Function,
    SavedFunction,
    average_fields,
    tabulate_products,
)
from shapeform.terms.saved import Attribute, Floats
from shapeform.terms.separable import AnovaComponents, decompose_products
from shapeform.terms.smooth.basis import SavedSplineBasis, SplineBasis, TensorComponent


class SavedSpline(SavedFunction):
    kind: Literal["spline"] = "spline"
    basis: SavedSplineBasis
    coefficients: Floats
    beyond: Annotated[Floats | None, Attribute("extrapolation_slopes")]

    def restore(self) -> "SplineFunction":
        return SplineFunction(self.basis.restore(), self.coefficients, self.beyond)


@dataclass(frozen=True)
class SplineFunction(Function):
    """``coefficients`` on a ``basis``, with ``extrapolation_slopes`` outside its box.

    If those are None it extrapolates as a sum of hinge products, which preserves total concavity:
    by its tangents above the box, and by its multilinear part below.
    """

    basis: SplineBasis
    coefficients: Array
    extrapolation_slopes: Array | None

    form: ClassVar[type[SavedFunction]] = SavedSpline
    is_penalized: ClassVar[bool] = True

    @classmethod
    def from_coefficients(
        cls, term: TermSpec, basis: SplineBasis, coefficients: Array
    ) -> "SplineFunction":
        """Return the function on ``basis`` whose extrapolation preserves the shape of ``term``."""
        if (
            term.traits.has_total_shape
            and len(set(term.curvature)) == 1
            and not any(term.direction)
        ):
            return cls(basis, coefficients, None)
        return cls(basis, coefficients, _compute_extrapolation_slopes(term, basis, coefficients))

    def __call__(self, x: Array) -> Array:
        u = self.basis.box.scale(x)
        clipped = self._clip_to_domain(u)
        values = self.basis.evaluate_function(clipped, self.coefficients)
        if self.extrapolation_slopes is not None:
            return values + extrapolate_linearly(u, self.extrapolation_slopes)
        below = (u < 0).any(axis=1)
        if below.any():
            values[below] += self._eval_multilinear(u[below]) - self._eval_multilinear(
                clipped[below]
            )
        return values

    def decompose(self, x: Array, reference: Array) -> AnovaComponents:
        return decompose_products(self.to_products(), x, reference)

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        return tabulate_products(self.to_products(), covariates, aliased, constant)

    def to_products(self) -> list[Product]:
        box, products = self.basis.box, []
        slopes = (
            np.zeros((2, len(box.start)))
            if self.extrapolation_slopes is None
            else self.extrapolation_slopes
        )
        ends: tuple[Extrapolation, Extrapolation] = (
            "flat",
            "tangent" if self.extrapolation_slopes is None else "flat",
        )
        for component, coef in self.basis.split_coefficients(self.coefficients):
            for vectors in decompose_tensor(coef):
                pairs = zip(component.factors, vectors)
                products.append(tuple(m.to_curve(box, axis, v, ends) for (axis, m), v in pairs))
            if self.extrapolation_slopes is None:  # the multilinear part extends below the box
                slope = _get_corner_slope(component, coef) / box.width[list(component.axes)].prod()
                for below, sign in ((1, 1), (0, -1)):
                    first, *others = (
                        Curve.from_slopes(j, box.start[j], below, 1) for j in component.axes
                    )
                    products.append((first.scale(sign * float(slope)), *others))
        return merge_main_effects([*products, *make_extrapolation_curves(box.get_edges(slopes))])

    def describe(self, covariates: Covariates) -> dict[str, str]:
        mains = self.basis.main_marginals
        nonlinear = [marginal for marginal in mains if marginal.degree != 1]
        names = " and ".join(dict.fromkeys(marginal.name for marginal in nonlinear or mains))
        counts = [len(marginal.knots) - 2 for marginal in nonlinear]
        low, high = min(counts, default=0), max(counts, default=0)
        span = f"{low} to {high}" if low < high else str(high)
        form = f"smooth: {names} on {span} knot{'s' * (high != 1)}"
        if others := len(self.basis.components) - len(mains):
            form += f", with {others} interaction{'s' * (others > 1)}"
        return {"Form": form}

    @classmethod
    def average(
        cls, functions: Sequence["SplineFunction"], ensemble_weights: Array
    ) -> "SplineFunction":
        fields = average_fields(functions, ensemble_weights, "coefficients", "extrapolation_slopes")
        return replace(functions[0], **fields)

    def _clip_to_domain(self, u: Array) -> Array:
        """Clip scaled covariates ``u`` to where the marginal bases define the function."""
        low, high = self.basis.domain
        return np.clip(u, low, None if self.extrapolation_slopes is None else high)

    def _eval_multilinear(self, u: Array) -> Array:
        """Evaluate at ``u`` the multilinear part that the components have at the lower corner."""
        values = np.zeros(len(u))
        for component, coef in self.basis.split_coefficients(self.coefficients):
            values += _get_corner_slope(component, coef) * u[:, component.axes].prod(axis=1)
        return values


def _get_corner_slope(component: TensorComponent, coefficients: Array) -> Array:
    for marginal in component.marginals:
        coefficients = np.tensordot(marginal.make_difference_matrix(1)[0], coefficients, 1)
    return coefficients


def _compute_extrapolation_slopes(term: TermSpec, basis: SplineBasis, coefficients: Array) -> Array:
    """Return shape-preserving slopes ``(2, covariate_count)`` for below and above the box.

    A covariate with a curvature takes the most extreme slope on that face, and one after ``;`` its
    mean slope. Any other has no information about its trend, so its slope is zero.
    """
    count = len(term.covariates)
    curvature, direction = np.pad([term.curvature, term.direction], ((0, 0), (0, len(term.z))))
    slopes = np.zeros((2, count))
    for component, coef in basis.split_coefficients(coefficients):
        for j, (axis, marginal) in enumerate(component.factors):
            if axis < len(term.x) and not curvature[axis]:
                continue
            end_slopes = marginal.make_difference_matrix(1)[[0, -1]]
            faces = np.tensordot(end_slopes, coef, (1, j)).reshape(2, -1)
            signs = curvature[axis] * np.array([[-1], [1]])
            extreme = signs[:, 0] * (signs * faces).max(axis=1)
            slopes[:, axis] += faces.mean(axis=1) if axis >= len(term.x) else extreme
    slopes[np.isinf(basis.domain)] = 0  # the marginal basis itself extends there
    return np.where(slopes * direction < 0, 0, slopes)  # extrapolation would amplify rounding
