"""A dense reference for a smooth term, from SciPy's B-splines and their derivatives.

The knots, variables and penalties come from the fitted block. The columns and the shape
constraints share no code with the package.
"""

from functools import reduce
from itertools import product

import cvxpy as cp
import numpy as np
from scipy.interpolate import BSpline


def build_bsplines(knots, degree):
    """Return the B-spline basis on ``knots`` as one function with a column per basis function."""
    padded = np.concatenate([[0] * degree, knots, [1] * degree])
    return BSpline(padded, np.eye(len(knots) + degree - 1), degree)


def build_columns(block, u):
    """Return the ``(row_count, variable_count)`` columns at covariates ``u`` scaled to [0, 1]."""
    components = []
    for component in block.basis.components:
        pairs = zip(component.axes, component.marginals)
        marginal_bases = [
            build_bsplines(marginal.knots, marginal.degree)(u[:, axis]) for axis, marginal in pairs
        ]
        components.append([reduce(np.kron, row) for row in zip(*marginal_bases)])
    return np.hstack(components) @ block.prior.transform


def build_derivative_operator(marginal, order, knots):
    """Map the coefficients of ``marginal`` to those of its derivative on ``knots``."""
    points = np.concatenate([np.linspace(a, b, 6)[1:-1] for a, b in zip(knots, knots[1:])])
    derivative_basis = build_bsplines(knots, marginal.degree - order)(points)
    return np.linalg.lstsq(
        derivative_basis, build_bsplines(marginal.knots, marginal.degree)(points, order)
    )[0]


def build_constraints(kind, block, b, curvature, direction):
    """Constraints on the variables ``b``. For em the covariates must already be reflected."""
    transforms = np.split(
        block.prior.transform, np.cumsum([component.size for component in block.basis.components])
    )
    components = list(zip(block.basis.components, transforms))
    if kind == "em":
        return [
            reduce(
                np.kron,
                [
                    build_derivative_operator(marginal, 1, marginal.knots)
                    for marginal in component.marginals
                ],
            )
            @ transform
            @ b
            >= 0
            for component, transform in components
        ]
    constraints = (
        list(iter_total_curvature_constraints(components, b, curvature)) if kind == "tc" else []
    )
    for axis, (curvature_sign, monotone_sign) in enumerate(zip(curvature, direction)):
        if curvature_sign and kind != "tc":
            constraints += build_axis_constraints(components, b, axis, 2, curvature_sign)
        if monotone_sign:
            constraints += build_axis_constraints(components, b, axis, 1, monotone_sign)
    return constraints


def iter_total_curvature_constraints(components, b, curvature):
    """The densities of the paper's (10): second derivatives along some axes, and along the others
    the first derivative at the lower end."""
    for component, transform in components:
        curvature_signs = [curvature[axis] for axis in component.axes]
        for orders in product((1, 2), repeat=len(curvature_signs)):
            signs = {
                curvature_sign
                for curvature_sign, order in zip(curvature_signs, orders)
                if order == 2
            }
            if signs in ({1}, {-1}):
                marginal_bases = [
                    build_bsplines(marginal.knots, marginal.degree)(
                        marginal.knots if order == 2 else [0.0], order
                    )
                    for marginal, order in zip(component.marginals, orders)
                ]
                yield signs.pop() * reduce(np.kron, marginal_bases) @ transform @ b >= 0


def build_axis_constraints(components, b, axis, order, sign):
    """Constrain each derivative coefficient to ``sign`` for all basis functions of other axes."""
    main_effect, minimum_sum = components[axis][0].marginals[0], 0
    if order > main_effect.degree:
        return []
    for component, transform in components:
        if axis in component.axes:
            axis_index = component.axes.index(axis)
            operator = build_derivative_operator(
                component.marginals[axis_index], order, main_effect.knots
            )
            derivatives = np.tensordot(
                operator, transform.reshape(*component.shape, -1), (1, axis_index)
            )
            choices = derivatives.reshape(len(operator), -1, b.size).swapaxes(0, 1)
            minimum_sum += cp.min(cp.vstack([sign * choice @ b for choice in choices]), axis=0)
    return [minimum_sum >= 0]
