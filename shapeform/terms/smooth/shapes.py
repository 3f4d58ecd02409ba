"""Express a smooth term's shape as linear constraints on its variables.

A spline is increasing along ``a`` if its coefficients are. With interactions, the increment at one
abscissa of ``a`` is the main effect's plus each interaction's, which depends on other
covariates. So it suffices that the main effect's increment plus each interaction's minimum
increment is nonnegative, and likewise for curvature. A total shape constrains the sign of each
component's mixed differences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.terms.smooth.basis import SplineBasis, TensorComponent
from shapeform.terms.smooth.conditions import MinSumConstraint
from shapeform.tolerances import CANCELLATION_RTOL


def build_shape_constraints(
    term: TermSpec, basis: SplineBasis, transform: list[Array]
) -> list[MinSumConstraint]:
    """Return the shape constraints of ``term``; ``transform`` maps each component's variables to
    its coefficients on ``basis``.
    """
    starts = np.cumsum([0, *(matrix.shape[1] for matrix in transform)]).tolist()
    variables = [
        _Variables(component, slice(start, stop), matrix.reshape(*component.shape, -1))
        for component, matrix, start, stop in zip(basis.components, transform, starts, starts[1:])
    ]
    if (
        term.traits.has_total_shape and term.traits.is_piecewise_constant
    ):  # mirrored box: all increasing
        return [
            v.constrain([m.make_difference_matrix(1) for m in v.component.marginals])
            for v in variables
        ]
    result = (
        [c for v in variables for c in _constrain_total(term, v)]
        if term.traits.has_total_shape
        else []
    )
    for axis, (curvature, direction) in enumerate(zip(term.curvature, term.direction)):
        marginal = basis.main_marginals[axis]
        if curvature and not term.traits.has_total_shape:
            result.append(
                _constrain_axis(variables, axis, curvature * marginal.make_difference_matrix(2))
            )
        if direction:  # with a curvature, monotonicity fails first at one endpoint
            slopes = direction * marginal.make_difference_matrix(1)
            end = 0 if curvature == direction else -1
            result.append(_constrain_axis(variables, axis, slopes[[end]] if curvature else slopes))
    return [constraint for constraint in result if len(constraint)]


def build_mode_differences(term: TermSpec, basis: SplineBasis, transform: Array) -> Array:
    """Return differences that are nonnegative before the mode and nonpositive after it.

    ``transform`` is ``(basis_size, variable_count)``. By the variation-diminishing property, a
    spline's derivative changes sign no more often than the differences of its coefficients.
    """
    if term.mode_shape == "sigmoid":
        order, sign = 2, term.direction[0]
    else:
        order, sign = 1, 1 if term.mode_shape == "unimodal" else -1
    operator = sign * basis.main_marginals[0].make_difference_matrix(order)
    return _zero_small_entries(_normalize_rows(operator) @ transform)


@dataclass(frozen=True)
class _Variables:
    """A ``component``'s variable slice ``span``, and ``coefficients`` with one axis per
    covariate.
    """

    component: TensorComponent
    span: slice
    coefficients: Array

    def constrain(self, operators: list[Array], sign: int = 1) -> MinSumConstraint:
        """Constrain the coefficients, with ``operators`` applied along the axes, to
        have ``sign``.
        """
        values = self.coefficients
        for j, operator in enumerate(operators):
            values = np.moveaxis(np.tensordot(operator, values, (1, j)), 0, j)
        entries = sign * values.reshape(-1, 1, values.shape[-1])
        return MinSumConstraint([(self.span, _zero_small_entries(entries))])


def _constrain_total(term: TermSpec, v: _Variables) -> Iterator[MinSumConstraint]:
    """Constrain each product with a hinge to the declared curvature; other axes use the
    slope at 0.
    """
    curvatures = [(term.curvature + (0,) * len(term.z))[axis] for axis in v.component.axes]
    for is_hinge in product(*([False, True] if curvature else [False] for curvature in curvatures)):
        signs = {curvature for curvature, hinged in zip(curvatures, is_hinge) if hinged}
        if len(signs) == 1:
            pairs = zip(v.component.marginals, is_hinge)
            operators = [
                m.make_difference_matrix(2) if h else m.make_difference_matrix(1)[:1]
                for m, h in pairs
            ]
            yield v.constrain(operators, signs.pop())


def _constrain_axis(variables: list[_Variables], axis: int, operator: Array) -> MinSumConstraint:
    """Constrain ``operator`` along ``axis`` to be nonnegative at all values of other covariates."""
    main, parts = variables[axis].component.marginals[0], []
    operator, refined = _normalize_rows(operator), {}
    for v in variables:
        if axis in v.component.axes:
            j = v.component.axes.index(axis)
            marginal = v.component.marginals[j]
            if marginal not in refined:
                refined[marginal] = operator @ marginal.make_refinement_matrix(main)
            values = np.tensordot(refined[marginal], v.coefficients, (1, j))
            argument_count = v.component.size // len(marginal)
            entries = values.reshape(len(operator), argument_count, values.shape[-1])
            parts.append((v.span, _zero_small_entries(entries)))
    return MinSumConstraint(parts)


def _normalize_rows(operator: Array) -> Array:
    """Scale each row to a maximum of one, so that its values are on the response's scale."""
    return operator / np.abs(operator).max(axis=1, keepdims=True, initial=0)


def _zero_small_entries(entries: Array) -> Array:
    """Set rounding errors in ``entries`` to zero, because the solver is faster on sparse rows."""
    sizes = np.abs(entries)
    return np.where(
        sizes > CANCELLATION_RTOL * sizes.max(axis=-1, keepdims=True, initial=0), entries, 0
    )
