"""The response ``surv(time, event)`` or ``surv(start, stop, event)`` of a survival model."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table
from shapeform.errors import DataError
from shapeform.formula.functions import is_survival_response
from shapeform.formula.graph import Product
from shapeform.formula.nodes import Node


class Spells(NamedTuple):
    """Each row is at risk in ``(start, stop]``, and ends in an ``event`` (1) or is censored (0).

    All are ``(row_count,)``. Without late entry ``start`` is minus infinity.
    """

    start: Array
    stop: Array
    event: Array

    @classmethod
    def from_columns(cls, *columns: Array) -> Self:
        """Build from the values of the two or three arguments of ``surv``."""
        *start, stop, event = columns
        return cls(start[0] if start else np.full(len(stop), -np.inf), stop, event)

    @classmethod
    def from_call(cls, call: Node, evaluator: Evaluator) -> Self:
        """Evaluate and validate the ``surv`` ``call`` on the rows of ``evaluator``."""
        spells = cls.from_columns(*map(evaluator.evaluate_finite, call.children))
        spells._validate(call, evaluator.table)
        return spells

    def _validate(self, call: Node, table: Table) -> None:
        """Raise ``DataError`` if the values of ``call`` on the rows of ``table`` are invalid."""
        *times, event = call.children

        def check_rows(invalid: Array, problem: str, values: Array, remedy: str = "") -> None:
            if invalid.any():
                rows = f"{table.describe_rows(invalid)} (such as {values[invalid][0]:g})"
                raise DataError(f"{problem} in {rows}{remedy}")

        for node, values in zip(reversed(times), (self.stop, self.start)):
            check_rows(values < 0, f"the time {node} is negative", values)
        order = f"the stop time {times[-1]} is not after the start time {times[0]}"
        check_rows(self.stop <= self.start, order, self.stop)
        check_rows(
            (self.event != 0) & (self.event != 1),
            f"the event {event} must be 0 or 1, but is not",
            self.event,
            f"; compare it with the code of an event, as in {event} == {self.event.max():g}",
        )
        if not self.event.any():
            raise DataError(f"there are no events: {event} is 0 in all {len(table):,} rows")


def compute_strata(effects: Iterable[Product], table: Table) -> Array:
    """Return a code ``(row_count,)`` for each combination in ``table`` of the ``effects``' factors."""
    evaluator = Evaluator(table, {})
    codes = [evaluator.evaluate_factor(node).codes for product in effects for node in product]
    return np.unique([np.zeros(len(table)), *codes], axis=1, return_inverse=True)[1].ravel()


def evaluate_response(node: Node, evaluator: Evaluator) -> Array:
    """Return the values ``(row_count,)`` of the response ``node``; for ``surv``, its events."""
    if is_survival_response(node):
        return Spells.from_call(node, evaluator).event
    if evaluator.table.get_type(node).order and isinstance(
        evaluator.evaluate(node), pd.Categorical
    ):
        raise DataError(
            f"{node.caption} must be numeric, but is an ordered factor; use loss='ordinal'"
        )
    return evaluator.evaluate_finite(node)
