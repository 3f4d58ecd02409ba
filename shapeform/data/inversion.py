"""Invert a one-to-one expression of a column, such as log(x + 1)."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Binary, Call, Column, Node, Unary

_INVERSES: dict[str, Callable[[Array], Array]] = {
    "log": np.exp,
    "log1p": np.expm1,
    "log2": np.exp2,
    "log10": lambda values: 10.0**values,
    "exp": np.log,
    "sqrt": np.square,
}


def invert_expression(design: Design, node: Node, values: Array) -> dict[str, Array]:
    """Return ``{name: column}`` at which ``node`` equals ``values``; empty unless that determines a
    numeric column.
    """
    if design.get_type(node).order:
        return {}
    match node:
        case Column(name):
            return {name: values}
        case Call("I", (operand,)) | Unary("+", operand):
            pass
        case Unary("-", operand):
            values = -values
        case Call("center" | "scale", (operand,)):
            state = design.states[str(node)]
            values = _round_significant(values * state["sd"] + state["mean"])
        case Call(function, (operand,)) if function in _INVERSES:
            values = _round_significant(_INVERSES[function](values))
        case Binary(operator, left, right) if bool(get_input_columns(left)) != bool(
            get_input_columns(right)
        ):
            operand, other = (left, right) if get_input_columns(left) else (right, left)
            constant = (
                Evaluator(Table({}, pd.RangeIndex(1)), design.states).evaluate_numeric(other).item()
            )
            with np.errstate(all="ignore"):
                solved = _solve_binary(operator, constant, values, operand is left)
            if solved is None or not np.isfinite(solved).all():
                return {}
            values = _round_significant(solved)
        case _:
            return {}
    return invert_expression(design, operand, values)


def _solve_binary(operator: str, constant: float, values: Array, is_left: bool) -> Array | None:
    """Solve for the unknown operand (the left if ``is_left``). Return None if it is not unique."""
    match operator:
        case "+":
            return values - constant
        case "-":
            return values + constant if is_left else constant - values
        case "*":
            return values / constant
        case "/":
            return values * constant if is_left else constant / values
        case "**" if not is_left:
            return np.asarray(np.log(values) / np.log(constant))
        case "**" if constant % 2:
            return np.asarray(np.sign(values) * np.abs(values) ** (1 / constant))
    return None


def _round_significant(values: Array) -> Array:
    """Remove round-off, so that log(x + 0.1) inverts to exactly 0 and ``x > 0`` stays false."""
    return np.array([float(f"{value:.14g}") for value in values])
