"""``cyclic(x, period)``: a covariate whose value is the phase of ``x``, from 0 to ``period``."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import FormulaError
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Binary, Call, Column, Keyword, Node, Number, Text, get_constant

_UNIT_SECONDS = {"second": 1, "minute": 60, "hour": 3_600, "day": 86_400, "week": 604_800}
_DURATION = re.compile(rf"(\d+\.?\d*) *({'|'.join(_UNIT_SECONDS)})s?")


@dataclass(frozen=True)
class Cycle:
    """The expression ``position`` modulo ``period``. If the formula gave the period as a duration,
    both are in its unit, which has ``unit_seconds``.
    """

    position: Node
    period: float
    unit_seconds: float | None = None


def parse_cycle(node: Node) -> Cycle | None:
    """Return the validated cycle of ``node``, or None unless it is a call of ``cyclic``."""
    if not (isinstance(node, Call) and node.function == "cyclic"):
        return None
    if len(node.arguments) != 2 or node.after:
        message = "cyclic() takes a covariate and its period, as in cyclic(hour, 24)"
        raise FormulaError(message, node.span)
    position, value = node.arguments
    if isinstance(value, Keyword) and value.name == "period":
        value = value.value
    period, unit_seconds = get_constant(value), None
    if duration := isinstance(value, Text) and _DURATION.fullmatch(value.value):
        period, unit_seconds = float(duration[1]), float(_UNIT_SECONDS[duration[2]])
        position = Binary("/", position, Number(unit_seconds))
    if period is None or not 0 < period < math.inf:
        raise FormulaError(
            f"the period of cyclic() must be a positive number, not {value}; for dates, give it in "
            "seconds, minutes, hours, days or weeks, as in '365.25 days'",
            value.span,
        )
    return Cycle(position, period, unit_seconds)


def get_column_period(nodes: Sequence[Node], column: Column) -> float:
    """Return the period in its own units of ``column`` if ``nodes`` read it only as the first argument
    of ``cyclic`` with that period, and else 0.
    """
    periods = set()
    for node in nodes:
        if (cycle := parse_cycle(node)) and node.children[0] == column:
            periods.add(cycle.period * (cycle.unit_seconds or 1))
        elif column in get_input_columns(node):
            return 0.0
    return periods.pop() if len(periods) == 1 else 0.0


def get_periods(nodes: Sequence[Node]) -> Array:
    """Return the period of each of the covariates ``nodes``, or 0 if it is not cyclic."""
    return np.array([cycle.period if cycle else 0.0 for cycle in map(parse_cycle, nodes)])
