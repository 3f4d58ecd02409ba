"""Formula expressions and fitted functions as CVXPY atoms, vectorized over the points."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

import cvxpy as cp
import numpy as np
from scipy.special import entr

from shapeform.arrays import Array
from shapeform.data.expressions import Evaluator
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Binary, Call, Column, Node, Unary
from shapeform.terms.function import Function
from shapeform.terms.joint.function import JointFunction
from shapeform.terms.maxmin import MaxMinFunction
from shapeform.terms.mean import MeanFunction

Value = Any  # a CVXPY expression, or a number
_MAX_DENOMINATOR = 1024  # of the cone weights to which CVXPY rounds an exponent


class NotDcpError(Exception):
    """An expression has no form under the disciplined convex programming (DCP) rules."""


def _build_power(base: Value, exponent: Value) -> Value:
    if isinstance(exponent, cp.Expression):
        if isinstance(base, cp.Expression) or base <= 0:
            raise NotDcpError
        return cp.exp(np.log(base) * exponent)
    if not exponent.is_integer() or exponent in (0, 1) or base.is_nonneg():
        return _build_exact_power(base, exponent)
    # CVXPY restricts most integer powers to positive bases, but the model allows negative ones.
    if exponent < 0 or exponent % 2:
        raise NotDcpError
    return _build_exact_power(base if exponent == 2 else cp.abs(base), exponent)


def _build_exact_power(base: Value, exponent: float) -> Value:
    """Second-order cones, which more solvers accept, if they need no rounding; else a power cone."""
    ratio = Fraction(exponent).limit_denominator(_MAX_DENOMINATOR)
    # The weights are p, 1 / p or p / (p - 1), so this sum bounds their denominators.
    max_denominator = abs(ratio.numerator) + ratio.denominator
    is_exact = float(ratio) == exponent and max_denominator <= _MAX_DENOMINATOR
    return cp.power(base, exponent, approx=is_exact)


def _divide(numerator: Value, denominator: Value) -> Value:
    if isinstance(denominator, cp.Expression):
        return cp.multiply(numerator, _build_power(denominator, -1.0))
    return numerator / denominator


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "+": lambda first, second: first + second,
    "-": lambda first, second: first - second,
    "*": cp.multiply,
    "/": _divide,
    "**": _build_power,
    "I": lambda x: x,
    "log2": lambda x: cp.log(x) / np.log(2),
    "log10": lambda x: cp.log(x) / np.log(10),
    **{name: getattr(cp, name) for name in ("log", "log1p", "exp", "sqrt", "abs")},
    **dict.fromkeys(("min", "minimum"), cp.minimum),
    **dict.fromkeys(("max", "maximum"), cp.maximum),
}


class AtomBuilder:
    """The ``evaluator`` has one row, with the columns that are not ``variables``."""

    def __init__(self, variables: Mapping[str, Value], evaluator: Evaluator) -> None:
        self.variables, self.evaluator = variables, evaluator
        # A variable is never missing.
        self.flags = {Call("isna", (Column(name),)) for name in variables}
        evaluator.cache |= dict.fromkeys(self.flags, np.zeros(1))

    def is_variable(self, *nodes: Node) -> bool:
        columns = get_input_columns(*(node for node in nodes if node not in self.flags))
        return any(column.name in self.variables for column in columns)

    def build_atom(self, node: Node) -> Value:
        if not self.is_variable(node):
            return float(self.evaluator.evaluate_finite(node)[0])
        match node:
            case Column(name):
                return self.variables[name]
            case Unary("-" | "+" as sign, operand):
                return -self.build_atom(operand) if sign == "-" else self.build_atom(operand)
            case Binary(name) | Call(name) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self.build_atom, node.children))
            case Call("center" | "scale", (operand,)):
                state = self.evaluator.states[str(node)]
                return (self.build_atom(operand) - state["mean"]) / state["sd"]
            case Call("fillna", (operand, _)):
                return self.build_atom(operand)
        raise NotDcpError


def evaluate_planes(planes: Array, x: Sequence[Value]) -> Value:
    """Return ``(plane_count, point_count)`` values of ``planes`` ``(plane_count, 1 + len(x))``.

    The covariates ``x`` are added separately, so that each keeps its DCP curvature.
    """
    total: Value = planes[:, :1]
    for slopes, x_j in zip(planes.T[1:, :, None], x):
        varies = isinstance(x_j, cp.Expression)
        total = total + (slopes @ x_j[None, :] if varies else slopes * x_j)
    return total


def build_plane_function(function: Function, x: Sequence[Value], atol: float) -> Value:
    """Return a ``maxmin`` or ``joint`` ``function`` of ``x``; soft minima err by at most ``atol``."""
    match function:
        case MeanFunction(members, weights):
            return sum(w * build_plane_function(f, x, atol) for f, w in zip(members, weights))
        case MaxMinFunction(center, planes, _, limits):
            if np.isfinite(limits).any() or min(len(planes.sizes), planes.sizes.max()) > 1:
                raise NotDcpError
            affine = evaluate_planes(
                planes.coefficients, [x_j - origin for x_j, origin in zip(x, center)]
            )
            if len(planes.coefficients) == 1:
                return affine[0]
            return (cp.min if len(planes.sizes) == 1 else cp.max)(affine, axis=0)
        case JointFunction(basis, coefficients):
            u = [(x_j - low) / w for x_j, low, w in zip(x, basis.box.start, basis.box.width)]
            offsets = np.cumsum([1 + len(u), len(basis.ridges)])
            linear, ridges, minima = np.split(coefficients, offsets)
            total = evaluate_planes(linear[None], u)[0]
            if len(ridges):
                total -= ridges @ cp.huber(cp.pos(evaluate_planes(basis.ridges, u) + 1) / 2)
            for weight, group in zip(minima, basis.minima):
                error = atol / np.abs(minima).sum() / np.ceil(np.log2(max(len(group), 2)))
                total += weight * _build_softmin(group, u, error)
            return total
    raise NotDcpError


def _build_softmin(planes: Array, x: Sequence[Value], error: float) -> Value:
    """Approximate by tangents to pairwise soft minima, since solvers often fail on exponential
    cones.

    With weights ``sin(angle)**2``, a tangent's error is twice the squared step in the angle.
    """
    if len(planes) == 1:
        return evaluate_planes(planes, x)[0]
    halves = cp.vstack([_build_softmin(half, x, error) for half in np.array_split(planes, 2)])
    weight = np.sin(np.linspace(0, np.pi / 2, 2 + int(np.pi / 2 / np.sqrt(error)))) ** 2
    weights = np.column_stack([weight, 1 - weight])
    return cp.min(weights @ halves - entr(weights).sum(axis=1, keepdims=True), axis=0)
