"""Date and duration columns as seconds. A time without a UTC offset is in the model's time zone."""

from functools import cache

import numpy as np
import pandas as pd
from sqlglot import exp

from shapeform.arrays import Array
from shapeform.data.dates import ColumnType
from shapeform.errors import ConfigError
from shapeform.export.sql.functions import select_interval
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import (
    Sql,
    Value,
    apply_function,
    call_function,
    cast,
    divide,
    make_binary,
    make_case,
    make_equal,
    make_literal,
)

# The period whose UTC offsets are written into a query for an engine without a time zone database.
_TABLE_START, _TABLE_END = "1900-01-01", "2100-01-01"
_OFFSET_PATTERN = ":.*[-+Z]"


def read_seconds(query: Query, name: str, column_type: ColumnType) -> Sql:
    """Seconds since 1970 (UTC) of the date column ``name``, or the seconds of a duration column."""
    column, zone = query.get_column(name), column_type.zone or "UTC"
    if column_type.kind == "dates" and query.dialect == "sqlite":
        return _read_sqlite_date(query, column, zone)
    if column_type.kind == "dates" and query.dialect == "mysql":
        return _read_mysql_date(query, column, zone)
    is_generic = query.dialect in (None, "mysql")
    if is_generic or "TIME_TO_UNIX" in _convert_to_seconds(column).node.sql(query.dialect):
        raise ConfigError(
            f"{name} holds {column_type.kind}, which each engine reads in its own way. Give the "
            "dialect 'duckdb' or 'postgres', or for dates 'sqlite' or 'mysql'"
        )
    if column_type.kind == "dates" and query.dialect in ("duckdb", "postgres"):
        return _read_zoned_date(query, column, zone)
    return _convert_to_seconds(column)


def _convert_to_seconds(time: Sql) -> Sql:
    return cast(apply_function(exp.TimeToUnix, time), "double")


def _read_zoned_date(query: Query, column: Sql, zone: str) -> Sql:
    """For DuckDB and PostgreSQL, where ``column`` may be a timestamp, timestamptz, date or text."""
    has_offset = make_binary(exp.RegexpLike, cast(column, "text"), _OFFSET_PATTERN)
    if query.dialect == "postgres":  # where the text of a timestamptz depends on DateStyle
        type_name = cast(call_function("PG_TYPEOF", column), "text")
        has_offset = make_binary(
            exp.Or, make_equal(type_name, "timestamp with time zone"), has_offset
        )
    local_time = cast(column, "timestampntz" if query.dialect == "duckdb" else "timestamp")
    instant = _convert_to_seconds(cast(column, "timestamptz"))
    # Engines misread other names: PostgreSQL's CET has no summer time, and its UTC+02:00 is west.
    if "/" in zone:
        zoned = _convert_to_seconds(call_function("TIMEZONE", zone, local_time))
        return make_case([(has_offset, instant)], zoned)
    localized = _localize_seconds(query.bind_value(_convert_to_seconds(local_time)), zone)
    return make_case([(query.bind_value(has_offset), query.bind_value(instant))], localized)


def _read_sqlite_date(query: Query, column: Sql, zone: str) -> Sql:
    integer, fraction, second = (
        cast(call_function("STRFTIME", code, column), "double") for code in ("%s", "%f", "%S")
    )
    seconds = integer + (fraction - second)
    if zone == "UTC":
        return seconds
    has_offset = query.bind_value(call_function("GLOB", "*:*[-+Zz]*", column))
    seconds = query.bind_value(seconds)
    return make_case([(has_offset, seconds)], _localize_seconds(seconds, zone))


def _read_mysql_date(query: Query, column: Sql, zone: str) -> Sql:
    """UNIX_TIMESTAMP would read a DATETIME in the connection's zone, and give 0 before 1970."""
    microseconds = call_function("TIMESTAMPDIFF", Sql(exp.var("MICROSECOND")), "1970-01-01", column)
    localized = _localize_seconds(query.bind_value(divide(microseconds, 1e6)), zone)
    # Only JSON_TYPE tells a TIMESTAMP, which is an instant, from a DATETIME.
    type_name = call_function(
        "JSON_TYPE", call_function("JSON_EXTRACT", call_function("JSON_ARRAY", column), "$[0]")
    )
    has_offset = make_binary(exp.RegexpLike, cast(column, "text"), _OFFSET_PATTERN)
    is_instant = query.bind_value(
        make_binary(exp.Or, make_equal(type_name, "TIMESTAMP"), has_offset)
    )
    instant = query.bind_value(cast(call_function("UNIX_TIMESTAMP", column), "double"))
    return make_case([(is_instant, instant)], localized)


def _localize_seconds(local_seconds: Sql, zone: str) -> Sql:
    """Local time in ``zone`` as UTC. It is NULL if ambiguous, nonexistent or outside the table."""
    if (offset := _get_fixed_offset(zone)) is not None:
        return local_seconds - offset
    boundaries, offsets = _find_offset_periods(zone)
    breaks: list[float] = []
    branches: list[Value] = [None]
    for index, offset in enumerate(offsets):
        breaks.append(boundaries[index] + offsets[max(index - 1, 0) : index + 1].max())
        breaks.append(boundaries[index + 1] + offsets[index : index + 2].min())
        branches += [make_literal(offset), None]
    return local_seconds - select_interval(local_seconds, np.array(breaks), branches)


def _get_fixed_offset(zone: str) -> float | None:
    """The UTC offset of ``zone`` in seconds, or None if it has transitions."""
    offset = pd.Timestamp(0, tz=zone).tzinfo.utcoffset(None)
    return None if offset is None else offset.total_seconds()


@cache
def _find_offset_periods(zone: str) -> tuple[Array, Array]:
    """The ``n + 1`` UTC boundaries and ``n`` UTC offsets, in seconds, of the periods of ``zone``.

    Python does not expose transitions, so they are found by bisection of a daily grid.
    """
    days = pd.date_range(_TABLE_START, _TABLE_END, unit="s").to_numpy().astype(np.int64)
    offsets = _compute_offsets(days, zone)
    changes = np.flatnonzero(np.diff(offsets))
    before, after = days[changes], days[changes + 1]
    while (after - before > 1).any():
        middle = (before + after) // 2
        unchanged = _compute_offsets(middle, zone) == offsets[changes]
        before, after = np.where(unchanged, middle, before), np.where(unchanged, after, middle)
    return np.r_[days[0], after, days[-1]], np.r_[offsets[0], offsets[changes + 1]]


def _compute_offsets(seconds: Array, zone: str) -> Array:
    utc_times = pd.DatetimeIndex(seconds.astype("datetime64[s]"))
    local_times = utc_times.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    return (local_times - utc_times).total_seconds().to_numpy()
