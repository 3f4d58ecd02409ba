"""A formula's expressions in SQL. Where a value is missing or undefined, they are NULL."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from sqlglot import exp

from shapeform.data import transforms
from shapeform.data.dates import MISSING_LEVEL, Level
from shapeform.data.design import Design
from shapeform.data.frames import MAX_EXACT_INTEGER
from shapeform.export.sql.columns import ColumnReader
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import (
    Sql,
    Value,
    apply_function,
    build_exp,
    call_function,
    cast,
    divide,
    is_null,
    join_values,
    make_binary,
    make_case,
    make_equal,
    make_literal,
    make_node,
)
from shapeform.formula.cycles import parse_cycle
from shapeform.formula.functions import get_operands
from shapeform.formula.nodes import Binary, Call, Column, Node, Number, Text, Unary

_COMPARISONS = {"==": exp.EQ, "!=": exp.NEQ, "<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE}
_INEXACT = ("log", "log1p", "log2", "log10", "exp", "sin", "cos")  # rounding varies by engine
_LEVEL_RTOL = 1e-14  # for matching a level that such a function computes


def _build_log(x: Sql) -> Sql:
    return apply_function(exp.Ln, make_case([(x > 0, x)]))


def _build_log1p(x: Sql) -> Sql:
    """The second term corrects the rounding error of ``1 + x`` for small ``x``."""
    rounded = x + 1.0
    return _build_log(rounded) + _divide_or_null(x - (rounded - 1.0), rounded)


def _build_log_base(base: float, x: Sql) -> Sql:
    """Exact at integer powers of ``base``, where a comparison or a cut is likely to lie."""
    ratio = divide(_build_log(x), np.log(base))
    exponent = apply_function(exp.Floor, ratio + 0.5)
    return make_case([(make_equal(make_binary(exp.Pow, base, exponent), x), exponent)], ratio)


def _divide_or_null(numerator: Sql, denominator: Sql) -> Sql:
    return divide(numerator, make_case([(make_binary(exp.NEQ, denominator, 0), denominator)]))


def _build_power(base: Sql, exponent: Sql) -> Sql:
    is_integer = make_equal(exponent, apply_function(exp.Floor, exponent))
    if_negative = base < 0, make_case([(is_integer, base)])
    if_zero = make_equal(base, 0), make_case([(exponent >= 0, base)])
    return make_binary(exp.Pow, make_case([if_negative, if_zero], base), exponent)


def _build_extremum(compare: Callable[[Sql, Sql], Sql], first: Sql, *others: Sql) -> Sql:
    """Use CASE, since engines differ in how LEAST and GREATEST treat NULL."""
    if not others:
        return first
    half = len(others) // 2
    first = _build_extremum(compare, first, *others[:half])
    rest = _build_extremum(compare, *others[half:])
    return make_case([(compare(first, rest), first), (compare(rest, first), rest)])


_build_min, _build_max = partial(_build_extremum, Sql.__le__), partial(_build_extremum, Sql.__ge__)
_FUNCTIONS: dict[str, Callable[..., Sql]] = {
    "+": Sql.__add__,
    "-": Sql.__sub__,
    "*": Sql.__mul__,
    "/": _divide_or_null,
    "**": _build_power,
    "log": _build_log,
    "log1p": _build_log1p,
    "log2": partial(_build_log_base, 2.0),
    "log10": partial(_build_log_base, 10.0),
    "exp": build_exp,
    "sqrt": lambda x: apply_function(exp.Sqrt, make_case([(x >= 0, x)])),
    "abs": partial(apply_function, exp.Abs),
    "sin": partial(call_function, "SIN"),
    "cos": partial(call_function, "COS"),
    "clip": lambda x, low, high: _build_min(_build_max(x, low), high),
    **dict.fromkeys(("min", "minimum"), _build_min),
    **dict.fromkeys(("max", "maximum"), _build_max),
}


class ExpressionWriter:
    def __init__(self, query: Query, design: Design) -> None:
        self.columns, self.design = ColumnReader(query, design), design

    def build_number(self, node: Node) -> Sql:
        match node:
            case Column(name) if name in self.design.fills:
                column = self.columns.read_number(name)
                return make_case([(is_null(column), self.design.fills[name].typical)], column)
            case Column(name):
                return self.columns.read_number(name)
            case Number(value):
                return cast(float(value), "double")
            case Binary(symbol) if symbol in _FUNCTIONS:
                return _FUNCTIONS[symbol](*map(self.build_number, node.children))
            case Unary("-" | "+" as sign, operand):
                return (
                    -1.0 * self.build_number(operand) if sign == "-" else self.build_number(operand)
                )
            case Unary() | Binary() | Call("isna"):
                predicate = self._build_test(node)
                return cast(make_case([(predicate, 1), (_negate(predicate), 0)]), "double")
            case Call(name) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(self.build_number, node.arguments))
            case Call("center" | "scale", (operand,)):
                state = self.design.states[str(node)]
                return divide(self.build_number(operand) - state["mean"], state["sd"])
            case Call() if cycle := parse_cycle(node):  # MOD differs by engine in sign and type
                x = self.columns.query.bind_value(self.build_number(cycle.position))
                return x - cycle.period * apply_function(exp.Floor, divide(x, cycle.period))
        return self._select_argument(node, self.build_number)

    def build_lookup(
        self, node: Node, values: Mapping[Level, Value], new: Value = None, factor: bool = True
    ) -> Sql:
        """Map each row's level of ``node`` through ``values``, or to ``new`` if it is absent.

        A filled column has a level for missing values only if it is a ``factor``.
        """
        dtype = self.design.get_type(node)
        match node:
            case Text(text) if not dtype.is_time:
                return make_literal(values.get(text, new))
            case Column(name):
                fill = self.design.fills.get(name)
                missing = values.get(fill.level if factor else fill.typical, new) if fill else None
                return self._map_column(name, values, new, missing)
            case Call("cut", (operand, *_)):
                return self._match_interval(self.build_number(operand), str(node), values, new)
            case Call("C" | "factor", (operand, *_)):
                return self.build_lookup(operand, values, new)
            case Call("I" | "ordered" | "where" | "fillna") if not dtype.is_time:
                lookup = partial(self.build_lookup, values=values, new=new, factor=False)
                return self._select_argument(node, lookup)
        if isinstance(node, Call) and node.function in _INEXACT:
            return _match_approximately(self.build_number(node), values, new)
        x = self.build_number(node)
        result = make_case(self._list_cases(node, values), new, of=x)
        return result if new is None else make_case([(is_null(x), None)], result)

    def is_missing(self, node: Node) -> Sql:
        """Return an SQL test of whether a missing input makes ``node`` missing."""
        match node:
            case Column(name):
                return self.columns.is_missing(name)
            case Call("fillna", arguments):
                return join_values(exp.And, list(map(self.is_missing, arguments)))
            case Call("isna") | Number() | Text():
                return make_equal(0, 1)
        return join_values(exp.Or, list(map(self.is_missing, get_operands(node))))

    def find_masked_nulls(self, node: Node, masked: bool = False) -> list[Sql]:
        """Return tests for missing inputs that make ``node`` missing though its SQL is not NULL.

        A column is ``masked`` inside ``where``, ``&`` and ``|``, which need not propagate NULL.
        """
        match node:
            case Column(name):
                return [self.is_missing(node)] if masked and name not in self.design.fills else []
            case Call("isna"):
                return []
            case Call("fillna", (first, second)):
                tests = self.find_masked_nulls(second, masked)
                return [make_binary(exp.And, self.is_missing(first), test) for test in tests]
            case Call("where") | Binary("&" | "|"):
                masked = True
        return [
            test for child in get_operands(node) for test in self.find_masked_nulls(child, masked)
        ]

    def _select_argument(self, node: Node, read: Callable[[Node], Sql]) -> Sql:
        """A call whose value is that of one of its arguments."""
        match node:
            case Call("where", (test, yes, no)):
                predicate = self._build_test(test)
                return make_case([(predicate, read(yes)), (_negate(predicate), read(no))])
            case Call("fillna", (first, second)):
                fallback = read(self._coerce_date(second, first))
                return make_case([(self.is_missing(first), fallback)], read(first))
        return read(node.children[0])

    def _build_test(self, node: Node) -> Sql:
        match node:
            case Unary("!", operand):
                return _negate(self._build_test(operand))
            case Binary("&" | "|" as symbol, left, right):
                kind = exp.And if symbol == "&" else exp.Or
                return make_binary(kind, self._build_test(left), self._build_test(right))
            case Binary(symbol, left, right) if symbol in _COMPARISONS:
                pair = self._coerce_date(left, right), self._coerce_date(right, left)
                read = self._build_text if any(map(self._is_text, pair)) else self.build_number
                return make_binary(_COMPARISONS[symbol], *map(read, pair))
            case Call("isna", (operand,)):
                return self.is_missing(operand)
        return make_binary(exp.NEQ, self.build_number(node), 0)

    def _coerce_date(self, operand: Node, other: Node) -> Node:
        """Convert a text ``operand`` to seconds if ``other`` is a date or duration."""
        other_type = self.design.get_type(other)
        if isinstance(operand, Text) and other_type.is_time:
            return Number(other_type.encode_value(operand.value))
        return operand

    def _is_text(self, node: Node) -> bool:
        if isinstance(node, Call) and node.function == "where":
            return self._is_text(node.arguments[1])
        cut = isinstance(node, Call) and node.function == "cut"
        return cut or isinstance(node, Text) or self.design.get_type(node).kind == "text"

    def _build_text(self, node: Node) -> Sql:
        match node:
            case Text(text):
                return self.columns.query.collate_binary(make_literal(text))
            case Column(name):
                column, fill = self.columns.read_text(name), self.design.fills.get(name)
                return make_case([(is_null(column), fill.typical)], column) if fill else column
            case Call("cut"):
                labels = transforms.build_intervals(self.design.states[str(node)]["breaks"])[1]
                return self.build_lookup(node, {label: label for label in labels})
        return self._select_argument(node, self._build_text)

    def _map_column(
        self, name: str, values: Mapping[Level, Value], new: Value, missing: Value
    ) -> Sql:
        branches = self._list_cases(Column(name), values)
        keys = [key for key, _ in branches]
        if self.design.get_type(name).kind == "text" or any(isinstance(key, str) for key in keys):
            x = self.columns.read_text(name)
        elif any(isinstance(key, int) and abs(key) >= MAX_EXACT_INTEGER for key in keys):
            x = self.columns.read_identifier(name)
        else:
            x = self.columns.read_number(name)
        mapped = make_case(branches, new, of=x)
        return (
            mapped
            if new is None and missing is None
            else make_case([(is_null(x), missing)], mapped)
        )

    def _list_cases(self, node: Node, values: Mapping[Level, Value]) -> list[tuple[Level, Value]]:
        """The values of the levels that a row can have, with dates as their seconds."""
        dtype, levels = self.design.get_type(node), list(values)
        if dtype.is_time:
            levels = [level for level in levels if level != MISSING_LEVEL]
        elif self.design.types:  # skip a fill value of the other type, which no row has
            levels = [key for key in levels if isinstance(key, str) == (dtype.kind == "text")]
        keys = dtype.to_seconds(pd.Series(levels)).tolist() if dtype.is_time else levels
        return [(key, values[level]) for key, level in zip(keys, levels)]

    def _match_interval(self, x: Sql, text: str, values: Mapping[Level, Value], new: Value) -> Sql:
        edges, labels = transforms.build_intervals(self.design.states[text]["breaks"])
        tests = [x <= edge if np.isfinite(edge) else _negate(is_null(x)) for edge in edges[1:]]
        below = [(x < edges[0], None)] if np.isfinite(edges[0]) else []
        return make_case([*below, *zip(tests, (values.get(label, new) for label in labels))])


def _match_approximately(x: Sql, values: Mapping[Level, Value], default: Value) -> Sql:
    branches: list[tuple[Value, Value]] = [(is_null(x), None)]
    for level, value in values.items():
        if not isinstance(level, str):
            branches.append((apply_function(exp.Abs, x - level) <= _LEVEL_RTOL * abs(level), value))
    return make_case(branches, default)


def _negate(test: Sql) -> Sql:
    return make_node(exp.Paren(this=exp.Not(this=exp.Paren(this=test.node))), test)
