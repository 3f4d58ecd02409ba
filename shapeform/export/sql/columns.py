"""Read table columns as the fit would, whatever types a CSV loader gave them.

SQLite can store text in any column, and casts non-numeric text to zero. DuckDB loads a column of
yes and no as booleans, and parses other levels as times, dates or numbers.
"""

from collections.abc import Callable, Iterator, Sequence

from sqlglot import exp

from shapeform.data.dates import Level
from shapeform.data.design import Design, get_group_key
from shapeform.data.linear import get_linear_factors
from shapeform.export.sql import spellings
from shapeform.export.sql.query import Query
from shapeform.export.sql.times import read_seconds
from shapeform.export.sql.values import (
    Sql,
    Value,
    call_function,
    cast,
    is_null,
    make_binary,
    make_case,
    make_literal,
)
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node, Text

_MISSING_TOKENS = ("", "NA", "NaN", "nan")
# The tokens that a loader parses as a boolean, keyed by that boolean's text.
_BOOLEAN_TOKENS = {"true": ("true", "t", "yes", "y"), "false": ("false", "f", "no", "n")}
_BOOLS = {"true": 1, "false": 0}
_BOOL_CODES = _BOOLS | {"1": 1, "0": 0, "1.0": 1, "0.0": 0, "t": 1, "f": 0, "yes": 1, "no": 0}


class ColumnReader:
    """Each reader takes a column ``name`` and returns a subquery column, NULL where missing."""

    def __init__(self, query: Query, design: Design) -> None:
        self.query, self.design = query, design
        self.loosely_typed = query.dialect in (None, "sqlite")
        self.cache: dict[tuple[Callable, str], Sql] = {}

    def read_number(self, name: str) -> Sql:
        return self._read_cached(self._parse_number, name)

    def read_identifier(self, name: str) -> Sql:
        """Read column ``name`` as a number, keeping all digits of a long integer."""
        return self._read_cached(self._parse_identifier, name)

    def read_text(self, name: str) -> Sql:
        return self._read_cached(self._parse_text, name)

    def is_missing(self, name: str) -> Sql:
        dtype = self.design.types.get(name)  # a model of format 1 has none
        return is_null(
            self.read_number(name) if dtype and dtype.kind == "numbers" else self.read_text(name)
        )

    def _read_cached(self, read: Callable[[str], Sql], name: str) -> Sql:
        if (read, name) not in self.cache:
            self.cache[read, name] = self.query.bind_value(read(name))
        return self.cache[read, name]

    def _parse_number(self, name: str) -> Sql:
        dtype, column = self.design.get_type(name), self.query.get_column(name)
        if dtype.is_time:
            return read_seconds(self.query, name, dtype)
        token, number = call_function("LOWER", cast(column, "text")), cast(column, "double")
        if dtype.boolean:
            return cast(make_case(_BOOL_CODES.items(), of=token), "double")
        boolean = make_case(_BOOLS.items(), of=token)  # a fit to a file reads these as numbers
        if self.loosely_typed:
            return cast(_guard_numeric(column, self._nullify_nan(number), boolean), "double")
        if self.query.dialect == "duckdb":
            return call_function(
                "COALESCE", self._nullify_nan(cast(column, "double", exp.TryCast)), boolean
            )
        return self._nullify_nan(number)

    def _parse_identifier(self, name: str) -> Sql:
        column = self.query.get_column(name)
        if self.loosely_typed:
            return _guard_numeric(column, self._nullify_nan(column + 0))
        if self.query.dialect == "duckdb":
            number = self._nullify_nan(cast(column, "double", exp.TryCast))
            return make_case([(is_null(number), None)], column)
        return self._nullify_nan(column)

    def _nullify_nan(self, number: Sql) -> Sql:
        """NaN fails both tests, whether an engine ranks it highest or follows IEEE 754."""
        if self.query.dialect in ("sqlite", "mysql"):  # which cannot store NaN
            return number
        return make_case(
            [(make_binary(exp.Or, number <= 0, make_literal(0) - number <= 0), number)]
        )

    def _parse_text(self, name: str) -> Sql:
        column = self.query.get_column(name)
        text = self.query.collate_binary(cast(column, "text"))
        levels = {
            level
            for node, node_levels in _list_levels(self.design)
            if any(source.name == name for source in get_input_columns(node))
            for level in node_levels
            if isinstance(level, str)
        }
        mapping: dict[str, Value] = {t: None for t in _MISSING_TOKENS if t not in levels}
        for boolean, tokens in _BOOLEAN_TOKENS.items():
            matches = [level for level in levels if level.lower() in tokens]
            if len(matches) == 1 and boolean not in levels:
                mapping[boolean] = matches[0]
        if self.query.dialect == "duckdb":
            restored = _restore_duckdb_levels(column, levels, text)
            return self.query.collate_binary(make_case(mapping.items(), restored, of=text))
        if self.query.dialect != "sqlite":
            mapping |= _map_temporal_forms(levels)
        return self.query.collate_binary(make_case(mapping.items(), text, of=text))


def _restore_duckdb_levels(column: Sql, levels: set[str], text: Sql) -> Sql:
    """The level that a time, date or number in ``column`` was parsed from, or else ``text``."""
    # Every cast is from text, because DuckDB also binds the branches for the other types.
    raw_text = cast(column, "text")
    instant = call_function("EPOCH_US", cast(raw_text, "timestamptz", exp.TryCast))
    timestamp = cast(raw_text, "timestampntz", exp.TryCast)
    dates = spellings.spell_dates(levels)
    parsers = [
        (["TIME"], raw_text, spellings.spell_times(levels)),
        (["DATE", "TIMESTAMP"], cast(timestamp, "text"), dates),
        (
            ["TIMESTAMP WITH TIME ZONE"],
            cast(call_function("MAKE_TIMESTAMP", instant), "text"),
            dates,
        ),
        (
            ["BIGINT", "DOUBLE"],
            call_function("REGEXP_REPLACE", raw_text, "[.]0$", ""),
            spellings.spell_numbers(levels),
        ),
    ]
    branches = [
        (type_name, make_case(spellings.invert_spellings(forms).items(), form, of=form))
        for type_names, form, forms in parsers
        if forms
        for type_name in type_names
    ]
    return make_case(branches, text, of=call_function("TYPEOF", column))


def _map_temporal_forms(levels: set[str]) -> dict[str, str]:
    """The level for the text of a time, date or timestamp, where the column's type is unknown.

    Numbers are left out: in a text column, 1.1 is not the level 1.10.
    """
    timestamps = spellings.spell_dates(levels)
    dates = {level: form.removesuffix(" 00:00:00") for level, form in timestamps.items()}
    return {
        form: level
        for forms in (spellings.spell_times(levels), timestamps, dates)
        for form, level in spellings.invert_spellings(forms).items()
        if form not in levels
    }


def _guard_numeric(column: Sql, value: Sql, otherwise: Value = None) -> Sql:
    """Return ``value`` if ``column`` is numeric: in SQLite only numeric text equals its cast.

    A long integer differs from its double, so it needs the second cast.
    """
    return make_case(
        [(cast(column, to), value) for to in ("double", "bigint")], otherwise, of=column
    )


def _list_levels(design: Design) -> Iterator[tuple[Node, Sequence[Level]]]:
    """Yield expressions with their training levels or the levels that the formula names."""
    graph = design.graph
    for text, node in get_linear_factors(graph).items():
        yield node, design.levels.get(text, ())
    for node in graph.groupings:
        yield node, design.levels.get(get_group_key(node), ())
    for product, effect in zip(graph.effect_products, [*design.effects, *design.random]):
        yield from zip(product, effect.levels)
    nodes = design.expressions
    for node in nodes:  # the list grows as the loop runs
        nodes += node.children
        yield node, design.get_covariate_levels(node)
        yield node, [child.value for child in node.children if isinstance(child, Text)]
