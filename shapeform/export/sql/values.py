"""SQL expressions with operator overloading and a size limit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from sqlglot import exp

from shapeform.errors import ConfigError

MAX_SIZE = 400_000
_TOO_LARGE = "the model is too large for SQL"
_MAX_CHAIN = 40  # operands per chain, since engines limit the expression depth
_MAX_EXPONENT = 700.0  # beyond it, engines raise an error
_RANK: dict[type, int] = {exp.Or: 0, exp.And: 1, exp.Add: 3, exp.Sub: 3, exp.Mul: 4, exp.Div: 4}
_COMPARISON, _ATOM = 2, 5  # precedence ranks


@dataclass(frozen=True, eq=False)
class Sql:
    """A sqlglot ``node``. ``size`` counts its operators and operands, ``inlined`` counts them after
    subquery columns are inlined, and ``layer`` is the depth of subqueries that it reads.
    """

    node: Any
    size: int = 1
    inlined: int = 1
    layer: int = 0

    __array_ufunc__ = None  # so that NumPy's numbers leave arithmetic to this class

    def __add__(self, other: "Value") -> "Sql":
        return make_binary(exp.Add, self, other)

    def __sub__(self, other: "Value") -> "Sql":
        return make_binary(exp.Sub, self, other)

    def __mul__(self, other: "Value") -> "Sql":
        return make_binary(exp.Mul, self, other)

    def __rmul__(self, other: "Value") -> "Sql":
        return make_binary(exp.Mul, other, self)

    def __lt__(self, other: "Value") -> "Sql":
        return make_binary(exp.LT, self, other)

    def __le__(self, other: "Value") -> "Sql":
        return make_binary(exp.LTE, self, other)

    def __gt__(self, other: "Value") -> "Sql":
        return make_binary(exp.GT, self, other)

    def __ge__(self, other: "Value") -> "Sql":
        return make_binary(exp.GTE, self, other)


# An int is written exactly, so that it can match a long identifier. None is NULL.
Value = Sql | float | str | None


def make_literal(value: Value) -> Sql:
    if isinstance(value, Sql):
        return value
    if value is None:
        return Sql(exp.Null())
    if isinstance(value, str):
        return Sql(exp.Literal.string(value))
    if not isinstance(value, int) and math.isinf(value):
        raise ConfigError(f"SQL has no literal for {value}; recode that level or constant")
    text = str(value) if isinstance(value, int) else repr(float(value))
    # With an exponent, no engine parses a number as a fixed-scale decimal.
    verbatim = isinstance(value, int) or "e" in text
    return Sql(exp.Literal(this=text if verbatim else f"{text}e0", is_string=False))


def make_node(node: Any, *parts: Sql) -> Sql:
    """Wrap ``node`` with the sizes of its operands ``parts``; raise above ``MAX_SIZE``."""
    size = 1 + sum(part.size for part in parts)
    if size > MAX_SIZE:
        raise make_size_error(f"over {MAX_SIZE:,} operations")
    inlined = 1 + sum(part.inlined for part in parts)
    return Sql(node, size, inlined, max(part.layer for part in parts))


def make_size_error(requirement: str) -> ConfigError:
    return ConfigError(f"{_TOO_LARGE}: it needs {requirement}. Use fewer knots, planes or levels")


def make_binary(kind: type, first: Value, second: Value, **options: bool) -> Sql:
    """Apply the sqlglot operator ``kind`` to ``first`` and ``second``, with needed parentheses."""
    left, right, rank = make_literal(first), make_literal(second), _RANK.get(kind, _COMPARISON)
    this, other = _parenthesize(left, rank), _parenthesize(right, rank + 1)
    return make_node(kind(this=this, expression=other, **options), left, right)


def make_equal(first: Value, second: Value) -> Sql:
    return make_binary(exp.EQ, first, second)


def is_null(value: Sql) -> Sql:
    return make_binary(exp.Is, value, None)


def divide(numerator: Value, denominator: Value) -> Sql:
    return make_binary(exp.Div, numerator, denominator, typed=True)


def apply_function(kind: type, value: Value) -> Sql:
    return make_node(kind(this=make_literal(value).node), make_literal(value))


def call_function(name: str, *values: Value) -> Sql:
    """Call the SQL function ``name`` on ``values``, without dialect translation."""
    parts = list(map(make_literal, values))
    return make_node(exp.Anonymous(this=name, expressions=[part.node for part in parts]), *parts)


def cast(value: Value, to: str, kind: type = exp.Cast) -> Sql:
    return make_node(
        kind(this=make_literal(value).node, to=exp.DataType.build(to)), make_literal(value)
    )


def make_case(
    branches: Iterable[tuple[Value, Value]], otherwise: Value = None, of: Sql | None = None
) -> Sql:
    """The value of the first branch whose test is true, or equals the value ``of``."""
    pairs = [(make_literal(test), make_literal(value)) for test, value in branches]
    if not pairs:
        return make_literal(otherwise)
    node = exp.Case(
        this=of.node if of else None,
        ifs=[exp.If(this=test.node, true=value.node) for test, value in pairs],
        default=None if otherwise is None else make_literal(otherwise).node,
    )
    return make_node(
        node, make_literal(of), make_literal(otherwise), *(sql for pair in pairs for sql in pair)
    )


def join_values(kind: type, values: Sequence[Value]) -> Sql:
    """Join ``values`` by the associative operator ``kind``."""
    if len(values) > _MAX_CHAIN:
        return join_values(
            kind, [join_values(kind, batch) for batch in split_batches(values, _MAX_CHAIN)]
        )
    return reduce(partial(make_binary, kind), values[1:], make_literal(values[0]))


def sum_values(values: Sequence[Value]) -> Sql:
    return join_values(exp.Add, values or [0.0])


def multiply_values(values: Sequence[Value]) -> Sql:
    return join_values(exp.Mul, values)


def build_exp(value: Sql) -> Sql:
    """Return ``exp(value)``, with zero on underflow and NULL on overflow."""
    guards = [(value < -_MAX_EXPONENT, 0.0), (value > _MAX_EXPONENT, None)]
    return make_case(guards, apply_function(exp.Exp, value))


def split_batches(values: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [values[start : start + size] for start in range(0, len(values), size)]


def _parenthesize(value: Sql, min_rank: int) -> Any:
    node = value.node
    rank = _COMPARISON if isinstance(node, exp.Predicate) else _RANK.get(type(node), _ATOM)
    return exp.Paren(this=node) if rank < min_rank else node


def group_by_first(
    table: Mapping[tuple[int, ...], float],
) -> dict[int, dict[tuple[int, ...], float]]:
    """Group ``table``, keyed by tuples of codes, into subtables by the first code."""
    nested: dict[int, dict[tuple[int, ...], float]] = defaultdict(dict)
    for codes, value in table.items():
        nested[codes[0]][codes[1:]] = value
    return nested
