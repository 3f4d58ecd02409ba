"""The response of an ordinal model: an ordered factor, ``ordered(...)`` or integers."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import factors
from shapeform.data.dates import Level
from shapeform.data.expressions import Evaluator
from shapeform.errors import DataError, format_list
from shapeform.formula.nodes import Node


class Classes(NamedTuple):
    """The ``labels`` of the classes, from the lowest."""

    labels: tuple[Level, ...] = ()

    @classmethod
    def from_response(cls, node: Node, evaluator: Evaluator) -> Self:
        """Return the declared levels of the response ``node``, or else the integers that occur."""
        if order := evaluator.table.get_type(node).order:
            return cls(order)
        return cls(tuple(map(int, np.unique(evaluate_classes(node, evaluator)))))

    @property
    def values(self) -> Array:
        """The number of each class: its label if the labels increase, or else its rank from 0."""
        if not any(isinstance(label, str) for label in self.labels):
            numbers = np.array(self.labels, dtype=float)
            if (np.diff(numbers) > 0).all():
                return numbers
        return np.arange(len(self.labels), dtype=float)


def evaluate_classes(node: Node, evaluator: Evaluator) -> Array:
    """Return the number ``(row_count,)`` of each row's class in the response ``node``."""
    table, values = evaluator.table, evaluator.evaluate(node)
    if order := table.get_type(node).order:
        evaluator.check_levels_listed(node)
        codes = factors.LevelIndex(order).get_codes(values)
        factors.check_defined(node.caption, codes, table)
        return np.asarray(Classes(order).values[codes])
    if isinstance(values, pd.Categorical):
        if values.categories.inferred_type == "string":
            factors.check_mixed_text(node.label, values, table)
            factors.check_dropped_text(node.label, values)
        raise DataError(
            f"under the ordinal loss {node.label} must be ordered, but holds the unordered levels "
            f"{format_list(map(repr, factors.learn_levels(values)))}; use integers or an ordered "
            f"Categorical, or list text from the lowest, as in ordered({node}, ['low', 'high'])"
        )
    if (column_type := table.get_type(node)).is_time:
        raise DataError(
            f"under the ordinal loss {node.label} must be integers or an ordered factor, but holds "
            f"{column_type.kind}"
        )
    values = evaluator.evaluate_finite(node)
    if (invalid := values != values.round()).any():
        raise DataError(
            f"under the ordinal loss {node.label} must be integers or an ordered factor, but is "
            f"not in {table.describe_rows(invalid)} (such as {values[invalid][0]:.15g}); scale it "
            "to integers, or use an ordered Categorical"
        )
    return values
