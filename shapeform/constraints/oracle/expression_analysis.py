"""Static analysis of an expression: its breakpoints, and its polynomial degree between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.data.expressions import States
from shapeform.formula.functions import get_input_columns, get_operands, parse_options
from shapeform.formula.nodes import COMPARISONS, Binary, Call, Column, Node, Number, Unary

_PIECEWISE_AFFINE = ("I", "center", "scale", "abs", "clip", "fillna", "where", "cyclic")
_EXTREMES = ("min", "max", "minimum", "maximum")
_LOGICAL = ("&", "|", "!")


@dataclass(frozen=True)
class Breakpoint:
    """A slope change, or if ``jumps`` a discontinuity, where ``node`` takes one of ``values``."""

    node: Node
    values: Array
    jumps: bool = False


def find_breakpoints(node: Node, states: States) -> Iterator[Breakpoint]:
    """Yield the breakpoints of the expression ``node``, given the fitted transform ``states``."""
    children, zero = get_operands(node), np.zeros(1)
    for child in children:
        yield from find_breakpoints(child, states)
    match node:
        case Binary(symbol, left, right) if symbol in COMPARISONS:
            yield Breakpoint(Binary("-", left, right), zero, jumps=True)
        case Binary(symbol) | Unary(symbol) if symbol in _LOGICAL:
            yield from (Breakpoint(child, zero, jumps=True) for child in children)
        case Call("abs" | "where" as name):
            yield Breakpoint(children[0], zero, jumps=name == "where")
        case Call(name) if name in (*_EXTREMES, "clip"):
            yield from (Breakpoint(Binary("-", a, b), zero) for a, b in combinations(children, 2))
        case Call("cut"):
            edges = [edge for edge in states[str(node)]["breaks"] if edge is not None]
            yield Breakpoint(children[0], np.array(edges), jumps=True)
        case Call("bs" | "cr"):
            yield Breakpoint(children[0], np.unique(states[str(node)]["knots"]))


def compute_degree(node: Node, column: str) -> float:
    """Return the degree of ``node`` in ``column`` between breakpoints; inf if not polynomial."""
    if Column(column) not in get_input_columns(node):
        return 0
    degrees = [compute_degree(child, column) for child in get_operands(node)]
    match node:
        case Column():
            return 1
        case Binary(symbol) | Unary(symbol) if symbol in (*COMPARISONS, *_LOGICAL):
            return 0
        case Call("cut" | "isna" | "C" | "factor"):
            return 0
        case _ if not any(degrees):
            return 0
        case Unary() | Binary("+" | "-"):
            return max(degrees)
        case Binary("*"):
            return sum(degrees)
        case Binary("/") if not degrees[1]:
            return degrees[0]
        case Binary("**", _, Number(power)) if power >= 1 and power.is_integer():
            return degrees[0] * power
        case Call(name) if name in (*_PIECEWISE_AFFINE, *_EXTREMES):
            return max(degrees)
        case Call("poly" | "bs" | "cr" as name):
            return degrees[0] * int(
                str(parse_options(node).get("degree", 1 if name == "poly" else 3))
            )
    return math.inf
