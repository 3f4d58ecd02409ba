"""Evaluate checked expressions with NumPy. No text is ever run as code."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array, has_negative
from shapeform.data import factors, missing_values, transforms
from shapeform.data.dates import MISSING_LEVEL
from shapeform.data.frames import Table, Values
from shapeform.data.imputation import Fills, fill_missing
from shapeform.errors import DataError, InvalidRowsError, format_list
from shapeform.formula.cycles import Cycle, parse_cycle
from shapeform.formula.functions import (
    BASIS_FUNCTIONS,
    get_input_columns,
    get_operands,
    parse_options,
)
from shapeform.formula.nodes import COMPARISONS, Binary, Call, Column, Node, Number, Text, Unary

_COMPARE = dict(
    zip(COMPARISONS, (getattr(operator, n) for n in ("eq", "ne", "le", "ge", "lt", "gt")))
)
_OPERATORS: dict[str, Callable[..., Array]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": np.power,
}
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{n: getattr(np, n) for n in ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs")},
    **{n: getattr(np, n) for n in ("sin", "cos", "clip")},
    **dict.fromkeys(("min", "minimum"), lambda *values: reduce(np.minimum, values)),
    **dict.fromkeys(("max", "maximum"), lambda *values: reduce(np.maximum, values)),
    "where": lambda test, yes, no: np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no)),
}

States = dict[str, dict[str, Any]]


class Evaluator:
    """Evaluates expressions on one ``table`` and caches their values.

    ``states`` has the learned state of ``center``, ``bs`` and the like, keyed by the call's text.
    A call without a state learns it from ``table``. ``fills`` are imputed for missing values.
    """

    def __init__(self, table: Table, states: States, fills: Fills | None = None) -> None:
        self.table, self.states, self.fills = table, states, fills or {}
        self.cache: dict[Node, Values] = {}
        self._factors: dict[Node, pd.Categorical] = {}

    def evaluate(self, node: Node) -> Values:
        """Return the values of ``node``, one per row: an array or a categorical."""
        values = self.cache.get(node)
        if values is None:
            values = self.cache[node] = self._compute(node)
        return values

    def evaluate_factor(self, node: Node) -> pd.Categorical:
        """Return the values of ``node`` as a categorical, with dates decoded."""
        if node not in self._factors:
            self._factors[node] = self._compute_factor(node)
        return self._factors[node]

    def _compute_factor(self, node: Node) -> pd.Categorical:
        if isinstance(node, Column) and node.name in self.fills:
            values = self.table.get_type(node).decode_values(self.table.columns[node.name])
            return fill_missing(pd.Categorical(values), self.fills[node.name].level)
        return pd.Categorical(self.table.get_type(node).decode_values(self.evaluate(node)))

    def encode_factor(
        self,
        node: Node,
        index: factors.LevelIndex,
        unseen: str,
        is_ranked: bool = False,
        imputes_mode: bool = True,
    ) -> Array:
        """Return the code in ``index`` of each value of ``node``. An unseen level raises if
        ``unseen`` is "raise", and is otherwise -1.

        A missing value of an imputed column gets its median level if ``is_ranked``. Otherwise it
        gets its own level, if it has one, or else the mode if ``imputes_mode`` and -1 if not.
        """
        source, uses_median = node, is_ranked
        while isinstance(source, Call) and source.function in ("C", "factor", "ordered"):
            uses_median = source.function == "ordered"
            source = source.arguments[0]
        missing_code = factors.UNDEFINED
        if isinstance(source, Column) and (fill := self.fills.get(source.name)):
            values = self.table.columns[source.name]
            if uses_median or imputes_mode or fill.level == MISSING_LEVEL:
                missing_code = index.get_code(fill.typical if uses_median else fill.level)
            else:
                missing_code = factors.UNSEEN
        else:
            values = self.evaluate(source)
        if not uses_median:
            values = self.table.get_type(source).decode_values(values)
        codes = index.get_codes(values, missing_code)
        if has_negative(codes):
            factors.check_defined(node.caption, codes, self.table)
            if unseen == "raise":
                values = self.evaluate(node) if is_ranked else self.evaluate_factor(node)
                raise factors.build_unseen_error(
                    node.caption, values, codes < 0, index.levels, self.table
                )
        return codes

    def evaluate_numeric(self, node: Node) -> Array:
        """Return the values of ``node`` as floats, which may be NaN or infinite."""
        values = self.evaluate(node)
        if isinstance(values, pd.Categorical):
            factors.check_mixed_text(node.label, values, self.table)
            factors.check_dropped_text(node.label, values)
            example = f", such as {values.categories[0]!r}" if len(values.categories) else ""
            if len(values.categories) == 2:
                example += f". For 0 and 1, write ({node} == {values.categories[1]!r})"
            raise DataError(f"{node.label} must be numeric, but holds text or categories{example}")
        return values.astype(float, copy=False)

    def check_ordered(self, node: Node) -> None:
        """Raise if the covariate ``node`` of a shaped term is unordered text."""
        values = self.evaluate(node)
        if isinstance(values, pd.Categorical) and values.categories.inferred_type == "string":
            factors.check_mixed_text(node.label, values, self.table)
            factors.check_dropped_text(node.label, values)
            levels = format_list(map(repr, values.categories))
            raise DataError(
                f"{node.label} must be numeric or ordered, but holds the text {levels}. For grades, "
                f"list them from the lowest, as in ordered({node}, ['low', 'high']); for groups, "
                f"write by={node}"
            )

    def check_levels_listed(self, node: Node) -> None:
        """Raise if ``node`` is an ``ordered`` call that omits a training level."""
        if isinstance(node, Call) and node.function == "ordered":
            listed = self.table.get_type(node).order
            unlisted = [
                level for level in factors.learn_levels(self.evaluate(node)) if level not in listed
            ]
            if unlisted:
                raise DataError(
                    f"{node.caption} also holds {format_list(map(repr, unlisted))}; "
                    f"list every level in {node}"
                )

    def evaluate_finite(self, node: Node) -> Array:
        """Return the values of ``node`` as floats. Raise ``InvalidRowsError`` unless all are finite."""
        values = self.evaluate_numeric(node)
        if np.count_nonzero(np.isfinite(values)) < values.size:
            invalid = ~np.isfinite(values.reshape(len(values), -1).sum(axis=1))
            first = np.argmax(invalid)
            where = [
                f"{c.name} = {self.table.columns[c.name][first]}" for c in get_input_columns(node)
            ]
            reason, example = f"{node.label} is infinite or undefined", ", ".join(where)
            rows = f"{self.table.describe_rows(invalid)} (such as at {example})"
            raise InvalidRowsError(
                f"{reason} in {rows}; correct or filter those rows", reason, example
            )
        return values

    def _compute(self, node: Node) -> Values:
        if isinstance(node, Column):
            values, fill = self.table.columns[node.name], self.fills.get(node.name)
            return fill_missing(values, fill.typical) if fill else values
        if isinstance(node, Call) and node.function == "isna":
            # An undefined log(-1) is not missing.
            return missing_values.find_undefined_rows(self.table, node.arguments[0]).astype(float)
        with np.errstate(all="ignore"):
            values = self._compute_operation(node)
        return np.full(len(self.table), values) if np.ndim(values) == 0 else values

    def _compute_operation(self, node: Node) -> Values:
        match node:
            case Number(value):
                return value
            case Text(text):
                return pd.Categorical.from_codes(np.zeros(len(self.table), int), [text])
            case Unary("!", operand):
                return 1 - self._to_boolean(operand)
            case Unary(sign, operand):
                return self.evaluate_numeric(operand) * (-1 if sign == "-" else 1)
            case Binary("&", left, right):  # Kleene logic: false dominates in &, and true in |
                a, b = self._to_boolean(left), self._to_boolean(right)
                return np.where((a == 0) | (b == 0), 0.0, a * b)
            case Binary("|", left, right):
                a, b = self._to_boolean(left), self._to_boolean(right)
                return np.where((a == 1) | (b == 1), 1.0, a + b)
            case Binary(symbol) if symbol in COMPARISONS:
                return self._compare(node)
            case Binary(symbol, left, right):
                second = right.value if isinstance(right, Number) else self.evaluate_numeric(right)
                return _OPERATORS[symbol](self.evaluate_numeric(left), second)
        assert isinstance(node, Call)
        return self._call(node)

    def _to_boolean(self, node: Node) -> Array:
        return np.abs(np.sign(self.evaluate_numeric(node)))

    def _evaluate_operand(self, node: Node, other: Node) -> Values:
        """Evaluate ``node`` for comparison with ``other``. A date needs a date, not its seconds."""
        node_type, other_type = self.table.get_type(node), self.table.get_type(other)
        if isinstance(node, Text) and other_type.is_time:
            return np.full(len(self.table), other_type.encode_value(node.value, other.label))
        if isinstance(node, Number) and other_type.kind == "dates":
            other_type.check(pd.Series([node.value], name=other.label))
        values = self.evaluate(node)
        if node_type.is_time and isinstance(values, pd.Categorical):
            return node_type.to_seconds(pd.Series(values))
        return values

    def _compare(self, node: Binary) -> Array:
        left, right = node.children
        pair = [self._evaluate_operand(left, right), self._evaluate_operand(right, left)]
        missing = pd.isna(pair[0]) | pd.isna(pair[1])
        is_text = [isinstance(v, pd.Categorical) and v.categories.dtype.kind == "O" for v in pair]
        if any(is_text) and not missing.all():
            if not all(is_text):
                side = is_text.index(True)
                factors.check_mixed_text(node.children[side].label, pair[side], self.table)
                raise DataError(f"{node} compares text with a number")
            if node.operator not in ("==", "!="):
                raise DataError(f"{node} orders text, which only == and != can compare")
        comparison = _COMPARE[node.operator](*(np.asarray(side)[~missing] for side in pair))
        result = np.full(len(missing), np.nan)
        result[~missing] = comparison
        return result

    def _fill_missing(self, call: Call) -> Values:
        first, second = call.arguments
        mask = missing_values.find_undefined_rows(self.table, first)
        raw = self.evaluate(first)
        fill = self._evaluate_operand(second, first)
        if not isinstance(raw, pd.Categorical) and not isinstance(fill, pd.Categorical):
            return np.where(mask, fill, raw)
        if not isinstance(raw, pd.Categorical) and not mask.all():
            raise DataError(f"{call} fills numbers with text; write fillna(C({first}), {second})")
        raw, fill = pd.Categorical(raw), pd.Categorical(fill)
        levels = pd.Index([*raw.categories, *fill.categories], dtype=object).unique()
        codes = [source.set_categories(levels).codes for source in (fill, raw)]
        return pd.Categorical.from_codes(np.where(mask, *codes), levels)

    def _order_levels(self, call: Call) -> pd.Categorical:
        """Put the listed levels first. Unlisted levels are handled when levels are encoded."""
        values = pd.Categorical(self.evaluate(call.arguments[0]))
        levels = self.table.get_type(call).order
        return values.set_categories(list(dict.fromkeys([*levels, *values.categories])))

    def _compute_phase(self, operand: Node, cycle: Cycle) -> Array:
        if self.table.get_type(operand).is_time != bool(cycle.unit_seconds):
            kind, example = (
                ("numbers", "a number, as in 24")
                if cycle.unit_seconds
                else ("dates or durations", "a duration, as in '365.25 days'")
            )
            raise DataError(f"{operand.label} holds {kind}, so its period must be {example}")
        return self.evaluate_numeric(cycle.position) % cycle.period

    def _call(self, call: Call) -> Values:
        name, arguments = call.function, get_operands(call)
        if cycle := parse_cycle(call):
            return self._compute_phase(arguments[0], cycle)
        if name == "I":
            return self.evaluate(arguments[0])
        if name in ("C", "factor"):
            return self.evaluate_factor(arguments[0])
        if name == "ordered":
            return self._order_levels(call)
        if name == "where" and all(
            isinstance(self.evaluate(a), pd.Categorical) for a in arguments[1:]
        ):
            test, yes, no = (
                self._to_boolean(arguments[0]),
                *(self.evaluate(a) for a in arguments[1:]),
            )
            return pd.Categorical(np.where(np.isnan(test), None, np.where(test == 1, yes, no)))
        if name == "fillna":
            return self._fill_missing(call)
        if name in _FUNCTIONS:
            return _FUNCTIONS[name](*map(self.evaluate_numeric, arguments))
        state = self.states.setdefault(str(call), {})
        values = (
            self.evaluate_finite(arguments[0])
            if name in BASIS_FUNCTIONS
            else self.evaluate_numeric(arguments[0])
        )
        return transforms.apply(call, values, parse_options(call), state)
