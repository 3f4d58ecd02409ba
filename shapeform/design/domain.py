"""The covariate domain of constraints. A point has a value or a level index per column."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import factors
from shapeform.data.design import Design, Inputs
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table, Values
from shapeform.errors import DataError, FormulaError, format_suggestion
from shapeform.formula.conditions import ColumnSetting, ColumnValue
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import COMPARISONS, Binary, Call, Column, Node


class Domain:
    """``levels`` has the distinct values of each factor and ``ranges`` the limits of each other
    column, both by column index. The ``missing_columns`` also have missing values.
    """

    def __init__(self, design: Design, table: Table) -> None:
        self.design = replace(design, offset=None)
        self.names = [column.name for column in design.graph.predictors]
        self.levels: dict[int, Values] = {}
        self.ranges: dict[int, Array] = {}
        self.missing_columns: set[int] = set()
        grouping = self.get_column_indices(_find_factors(design))
        for index, name in enumerate(self.names):
            values = table.columns[name]
            if index in grouping or isinstance(values, pd.Categorical):
                self.levels[index] = pd.unique(values)
            else:
                self.ranges[index] = np.array([np.nanmin(values), np.nanmax(values)], dtype=float)
                self.missing_columns |= {index} if np.isnan(values).any() else set()
        medians = {index: np.nanmedian(table.columns[self.names[index]]) for index in self.ranges}
        self.median_point = np.array([medians.get(index, 0.0) for index in range(len(self.names))])

    def get_column_indices(self, nodes: Iterable[Node]) -> set[int]:
        """Return the indices of the columns that the expressions ``nodes`` read."""
        return {self.names.index(column.name) for column in get_input_columns(*nodes)}

    def build_table(self, points: Array) -> Table:
        """Return ``points`` ``(point_count, column_count)`` as a table."""
        columns = {
            name: self.levels[index][values.astype(int)] if index in self.levels else values
            for index, (name, values) in enumerate(zip(self.names, points.T))
        }
        return Table(columns, pd.RangeIndex(len(points)), self.design.types)

    def build_inputs(self, points: Array) -> Inputs:
        """Evaluate the right-hand side at ``points`` ``(point_count, column_count)``."""
        return self.design.build_inputs(self.build_table(points), "average")

    def evaluate_expression(self, node: Node, points: Array) -> Array:
        """Evaluate the expression ``node`` at ``points`` ``(point_count, column_count)``."""
        return Evaluator(
            self.build_table(points), self.design.states, self.design.fills
        ).evaluate_finite(node)

    def encode_setting(self, setting: ColumnSetting) -> tuple[int, Array]:
        """Return the column index of ``setting``, and its values as point coordinates."""
        index = self.names.index(setting.column.name)
        try:
            return index, np.array([self._encode(index, x) for x in setting.values], dtype=float)
        except DataError as error:
            raise FormulaError(str(error), setting.span) from None

    def _encode(self, index: int, value: ColumnValue) -> float:
        name = self.names[index]
        value = self.design.get_type(name).encode_value(value, name)
        if index in self.ranges:
            if isinstance(value, str):
                raise DataError(f"{name} takes numbers, not {value!r}")
            return value
        levels = list(self.levels[index])
        if value not in levels:
            hint = format_suggestion(value, map(str, factors.learn_levels(self.levels[index])))
            raise DataError(f"{name} has no level {value!r}{hint}")
        return levels.index(value)


def _find_factors(design: Design) -> list[Node]:
    """Return the expressions whose every value is a level, unlike ``cut(x, 3)`` or ``x > 0``."""
    candidates, nodes = design.graph.groupings, design.graph.expressions
    for node in nodes:  # the list grows as the loop runs
        nodes += node.children
        if isinstance(node, Call) and node.function in ("C", "factor"):
            candidates.append(node)
    return [node for node in candidates if not _is_piecewise_constant(node)]


def _is_piecewise_constant(node: Node) -> bool:
    """Whether ``node`` is constant on intervals of its columns, as ``1 + (x > 0)`` is."""
    match node:
        case Column():
            return False
        case Call("C" | "factor" | "I" | "where"):
            return _is_piecewise_constant(node.arguments[0])
        case Call("cut" | "isna"):
            return True
        case Binary(symbol) if symbol in (*COMPARISONS, "&", "|"):
            return True
    return all(_is_piecewise_constant(child) for child in node.children)
