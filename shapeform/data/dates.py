"""Column types, and conversion of dates and durations to and from seconds.

A date is encoded as seconds since 1970 (UTC), and a period as its start date.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from shapeform.arrays import Array
from shapeform.errors import DataError

Level = str | int | float
MISSING_LEVEL = "(missing)"

_EPOCH = pd.Timestamp(0, tz="UTC").as_unit("s")
_MICROSECONDS = 1e6  # per second; about the resolution of a float64 at present-day timestamps
_KINDS = {
    **dict.fromkeys(("date", "datetime", "datetime64", "period"), "dates"),
    **dict.fromkeys(("timedelta", "timedelta64"), "durations"),
    "string": "text",
}
_EXAMPLES = {"dates": "'2024-01-31'", "durations": "'36 hours'"}


@dataclass(frozen=True)
class ColumnType:
    """A column's ``kind`` (numbers, text, dates or durations) and the time ``zone`` of dates.

    ``order`` has the levels of an ordered categorical, which as a covariate has zero-based ranks.
    ``boolean`` marks numbers that were given as true and false.

    The conversions return numbers and text unchanged, so callers need not check ``kind``.

    >>> day = ColumnType("dates")
    >>> day.encode_value("1970-01-02"), day.format_value(86400.0), ColumnType().format_value(1.5)
    (86400.0, '1970-01-02', '1.5')
    """

    kind: str = "numbers"
    zone: str | None = None
    order: tuple[Level, ...] = ()
    boolean: bool = False

    @classmethod
    def from_series(cls, column: pd.Series) -> "ColumnType":
        """Infer the type of ``column``."""
        ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        if isinstance(column.dtype, pd.CategoricalDtype):
            column = pd.Series(column.cat.categories)
        inferred = {"M": "datetime", "m": "timedelta"}.get(column.dtype.kind) or infer_dtype(column)
        kind = _KINDS.get(inferred, "numbers")
        if kind == "dates" and column.count():
            return cls(kind, _get_zone_name(column.dropna().iloc[0]))
        if ordered and kind in ("numbers", "text"):
            return cls(kind, order=tuple(map(normalize_level, column.tolist())))
        return cls(kind, boolean=inferred == "boolean")

    @property
    def covariate_type(self) -> "ColumnType":
        """The type of this column as the covariate of a shaped term."""
        return ColumnType("ranks", order=self.order) if self.order else self

    @property
    def is_time(self) -> bool:
        return self.kind in ("dates", "durations")

    def check(self, column: pd.Series) -> None:
        """Raise if ``column`` has numbers for times or the reverse, which would pass as seconds."""
        actual = ColumnType.from_series(column)
        if not (self.is_time or actual.is_time) or actual.kind in (self.kind, "text"):
            return
        if column.count():
            advice = f"; write them like {_EXAMPLES[self.kind]}" if self.is_time else ""
            raise DataError(
                f"{column.name} takes {self.kind}, but was given {actual.kind} such as "
                f"{format_scalar(column.dropna().iloc[0])}{advice}"
            )

    def to_seconds(self, column: pd.Series) -> Array:
        """Convert a ``column`` of times or their text to seconds. Naive dates are in ``zone``."""
        self.check(column)
        codes, uniques = pd.factorize(column)
        if not len(uniques):
            return np.full(len(column), np.nan)
        try:
            times = pd.Index(np.asarray(uniques)) if _is_boxed(uniques) else uniques
            elapsed = self._to_timedelta(times)
        except (ValueError, OverflowError) as error:
            cause = str(error).partition(". You might")[0]
            raise DataError(
                f"{column.name} takes {self.kind} like {_EXAMPLES[self.kind]}: {cause}"
            ) from None
        return np.append(elapsed.total_seconds(), np.nan)[codes]

    def encode_value(self, value: Any, name: str = "the column") -> Any:
        """Convert a user's ``value`` for the column ``name`` to its internal representation."""
        column = pd.Series([value], name=name)
        self.check(column)
        return float(self.to_seconds(column)[0]) if self.is_time else value

    def decode_values(self, values: Any) -> Any:
        """Convert ``values`` from their internal representation to the user's type."""
        if not self.is_time or isinstance(values, pd.Categorical):
            return values
        micros = np.round(np.asarray(values, dtype=float) * _MICROSECONDS)
        elapsed = np.where(np.isfinite(micros), micros, np.nan).astype("timedelta64[us]")
        if self.kind == "durations":
            return pd.TimedeltaIndex(elapsed)
        return (_EPOCH + pd.TimedeltaIndex(elapsed)).tz_convert(self.zone)

    def decode_levels(self, levels: list[Any]) -> Any:
        """Convert factor ``levels`` of times, which are stored as text, back to times."""
        if not self.is_time or MISSING_LEVEL in levels:
            return levels
        return self.decode_values(self.to_seconds(pd.Series(levels)))

    def format_value(self, value: Any, style: str = "") -> str:
        """Format an internal ``value`` for a label. ``style`` is the format spec of a number."""
        if self.kind == "ranks":
            return str(self.order[round(value)])
        if not self.is_time or isinstance(value, str):
            return format(value, style)
        return format_scalar(self.decode_values([round(value) if style else value])[0])

    def _to_timedelta(self, times: pd.Index) -> pd.TimedeltaIndex:
        if self.kind == "durations":
            if times.inferred_type == "string" and pd.to_numeric(times, "coerce").notna().any():
                raise ValueError("a number has no unit")
            return pd.to_timedelta(times)
        if isinstance(times, pd.PeriodIndex):
            times = times.to_timestamp()
        if isinstance(times, pd.DatetimeIndex):
            return (times if times.tz else times.tz_localize(self.zone or "UTC")) - _EPOCH
        timestamps = pd.to_datetime(times, format="ISO8601", utc=True)
        if self.zone:
            is_naive = np.array([pd.Timestamp(time).tz is None for time in times])
            localized = timestamps.where(is_naive).tz_localize(None).tz_localize(self.zone)
            timestamps = timestamps.where(~is_naive, localized.tz_convert("UTC"))
        return timestamps - _EPOCH


def format_scalar(value: Any) -> str:
    """Format ``value`` for a message or a level name. A date at midnight omits its time."""
    if isinstance(value, pd.Timestamp) and value == value.normalize():
        return value.date().isoformat()
    return str(value)


def normalize_level(category: Any) -> Level:
    """Return the canonical Python value of ``category``, so that 2, 2.0 and int8(2) agree."""
    if isinstance(category, float):
        return int(category) if category.is_integer() and abs(category) < 2**63 else category
    return category + 0 if isinstance(category, int) else format_scalar(category)


def _is_boxed(values: pd.Index) -> bool:
    """Whether ``values`` are objects, categories or Arrow data rather than a pandas time index."""
    return not isinstance(values, pd.DatetimeIndex | pd.TimedeltaIndex | pd.PeriodIndex)


def _get_zone_name(timestamp: Any) -> str | None:
    """Return the time zone name of ``timestamp``, or UTC if the name cannot be parsed back."""
    zone = getattr(timestamp, "tzinfo", None)
    if zone is None:
        return None
    try:
        pd.Timestamp(0, tz=str(zone))
    except (KeyError, ValueError):
        return "UTC"
    return str(zone)
