"""A query of nested subqueries, whose columns hold common subexpressions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlglot import Dialects, exp

from shapeform.arrays import Array
from shapeform.errors import ConfigError, check_choice
from shapeform.export.sql import values
from shapeform.export.sql.values import (
    Sql,
    Value,
    call_function,
    cast,
    join_values,
    make_case,
    make_literal,
    split_batches,
)

MAX_COLUMNS, MAX_LAYERS = 1_600, 9  # PostgreSQL's limit, and what SQLite's parser can nest
_PORTABLE = "postgres"  # whose plain SQL also runs on SQLite and DuckDB
_MAX_ARGUMENTS, _MAX_COMPARED = 100, 16  # operands per LEAST, and per CASE that emulates it
# Engines inline a subquery's columns and recompute them at each use. Above this size an OFFSET
# prevents the inlining.
_MAX_INLINED, _ALL_ROWS = 200, 2**62
_NUMBER_WIDTH = 24  # characters of any double with 17 significant digits
_TABLE_ALIAS = "t"
_NON_SQL_DIALECTS = ("dax", "prql", "tableau")
_SQL_DIALECTS = [
    name for dialect in Dialects if (name := dialect.value) not in ("", *_NON_SQL_DIALECTS)
]
_BINARY_COLLATIONS = {"duckdb": "C", "postgres": "C", "sqlite": "BINARY"}


class Query:
    def __init__(self, table: str | Sequence[str], dialect: str | None) -> None:
        if dialect in _NON_SQL_DIALECTS:
            raise ConfigError(
                f"dialect={dialect!r} is not SQL; use an SQL dialect, such as 'duckdb' or 'postgres'"
            )
        if dialect is not None:
            check_choice("dialect", dialect, _SQL_DIALECTS)
        self.dialect = dialect
        if not isinstance(table, str | tuple | list):
            raise ConfigError(
                f"table must be the name of a table in the database, not a {type(table).__name__}"
            )
        self.table = table.split(".") if isinstance(table, str) else list(table)
        if not 1 <= len(self.table) <= 3 or not all(map(_is_name, self.table)):
            raise ConfigError(f"{table!r} is not the name of a table, such as 'sales.loans'")
        self.layers: list[dict[str, Sql]] = []

    def select_column(self, name: str) -> Sql:
        """Return the table's column ``name`` for the outermost query."""
        if not _is_name(name):
            raise ConfigError(f"{name!r} is not the name of a column")
        return self.bind_value(self.get_column(name))

    def get_column(self, name: str) -> Sql:
        """Return column ``name`` for the innermost query. It is qualified, since SQLite reads an
        unknown unqualified name as a string.
        """
        return Sql(exp.column(name, _TABLE_ALIAS, quoted=True))

    def bind_value(self, value: Value) -> Sql:
        """Add ``value`` as a subquery column and return a reference to it."""
        value, count = make_literal(value), sum(map(len, self.layers))
        if count == MAX_COLUMNS:
            raise values.make_size_error(f"over {MAX_COLUMNS:,} columns in a subquery")
        if value.layer == MAX_LAYERS:
            raise values.make_size_error(f"over {MAX_LAYERS} nested subqueries")
        if value.layer == len(self.layers):
            self.layers.append({})
        self.layers[value.layer][f"v{count}"] = value
        inlined = 1 if value.inlined > _MAX_INLINED else value.inlined
        return Sql(exp.column(f"v{count}"), 1, inlined, value.layer + 1)

    def build_extremum(self, sign: int, operands: Sequence[Value]) -> Sql:
        """Return the minimum (``sign=-1``) or maximum (``sign=1``) of non-NULL ``operands``."""
        limit = _MAX_COMPARED if self.dialect is None else _MAX_ARGUMENTS
        if len(operands) > limit:
            return self.build_extremum(
                sign, [self.build_extremum(sign, b) for b in split_batches(operands, limit)]
            )
        if len(operands) == 1:
            return make_literal(operands[0])
        if self.dialect is not None:
            names = ("MIN", "MAX") if self.dialect == "sqlite" else ("LEAST", "GREATEST")
            return call_function(names[sign > 0], *operands)
        args = [
            self.bind_value(v) if isinstance(v, Sql) and v.size > 1 else make_literal(v)
            for v in operands
        ]
        compare = Sql.__ge__ if sign > 0 else Sql.__le__
        tests = [
            join_values(exp.And, [compare(args[i], later) for later in args[i + 1 :]])
            for i in range(len(args) - 1)
        ]
        return make_case(zip(tests, args), args[-1])

    def list_lookup_keys(self, count: int) -> range:
        """Return the key in `build_lookup` of each of ``count`` entries."""
        step = 1 if self.dialect == "duckdb" else _NUMBER_WIDTH
        return range(1, count * step + 1, step)

    def build_lookup(self, entries: Array, key: Sql) -> Sql:
        """Return the one of ``entries`` at ``key``. They form one string, which is one parser token.

        SQL has no portable arrays, so except for DuckDB it has fields of a fixed width.
        """
        if self.dialect == "duckdb":
            entry = call_function("LIST_EXTRACT", cast(str(entries.tolist()), "double[]"), key)
        else:
            text = make_literal("".join(f"{number:+0{_NUMBER_WIDTH}.16e}" for number in entries))
            width = make_literal(_NUMBER_WIDTH)
            field = call_function("SUBSTR", text, key, width)
            if self.dialect is not None:
                node = exp.Substring(this=text.node, start=key.node, length=width.node)
                field = values.make_node(node, text, key, width)
            entry = cast(field, "double")
        return replace(entry, inlined=entry.inlined + _MAX_INLINED)  # too slow to recompute

    def collate_binary(self, text: Sql) -> Sql:
        """``text`` compared by code point, whatever the collation of its column or connection."""
        if self.dialect == "mysql":  # whose _bin collations may ignore trailing spaces
            return cast(text, "binary")
        if self.dialect not in _BINARY_COLLATIONS:
            return text
        collation = exp.to_identifier(_BINARY_COLLATIONS[self.dialect], quoted=True)
        return values.make_node(exp.Collate(this=text.node, expression=collation), text)

    def render_sql(self, columns: Mapping[str, Sql]) -> str:
        """Return the SQL text that selects ``columns`` under their names."""
        outputs = [value for layer in [*self.layers, columns] for value in layer.values()]
        values.make_node(None, *outputs)  # checks the total size
        names = (exp.to_identifier(part, quoted=True) for part in reversed(self.table))
        alias = exp.TableAlias(this=exp.to_identifier(_TABLE_ALIAS, quoted=True))
        table_name = dict(zip(("this", "db", "catalog"), names))
        source: exp.Expression = exp.Table(**table_name, alias=alias)
        for depth, layer in enumerate(self.layers):
            inner = exp.Select(expressions=[exp.Star()] * bool(depth) + _alias_columns(layer))
            inner = inner.from_(source, copy=False)
            # The first layer reads the table's columns, which all the others use many times.
            if any(v.inlined > _MAX_INLINED for v in (layer.values() if depth else outputs)):
                inner = inner.limit(_ALL_ROWS, copy=False).offset(0, copy=False)
            source = inner.subquery(f"s{depth}", copy=False)
        selected = _alias_columns(columns, quoted=True)
        query = exp.Select(expressions=selected).from_(source, copy=False)
        return query.sql(self.dialect or _PORTABLE)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name != ""


def _alias_columns(columns: Mapping[str, Sql], quoted: bool = False) -> list[exp.Expression]:
    return [
        exp.Alias(this=value.node, alias=exp.to_identifier(name, quoted and name != "prediction"))
        for name, value in columns.items()
    ]
