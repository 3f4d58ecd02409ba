"""The order and spacing of the rows in time, for autoregressive noise.

The days 1, 2, 3, 6 have the step 1, so the last three rows have the lags 1, 1 and 3.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.dates import ColumnType
from shapeform.data.frames import Table
from shapeform.errors import DataError, format_list

_LAG_DECIMALS = 6  # removes the rounding error of decimal times such as 0.1, 0.2, 0.3
_MAX_LISTED_TIMES = 5


@dataclass(frozen=True)
class TimeIndex:
    """Row ``rows[k]`` follows row ``previous[k]`` of its series after ``lags[k]`` steps.

    All three are ``(pair_count,)``. ``step`` is the most frequent interval in ``column``, as text.
    """

    column: str
    step: str
    rows: Array
    previous: Array
    lags: Array

    @classmethod
    def from_table(cls, table: Table, column: str, series: Array | None) -> "TimeIndex":
        """Order the rows of ``table`` by ``column`` within the codes ``series`` ``(row_count,)``."""
        times, column_type = table.columns[column], table.types[column]
        if isinstance(times, pd.Categorical):
            raise DataError(
                f"ar1={column!r} must hold numbers or dates, but holds text or categories; "
                "convert it, for example with pandas.to_datetime"
            )
        if np.isinf(times).any():
            raise DataError(f"ar1={column!r} is infinite in {table.describe_rows(np.isinf(times))}")
        codes = np.zeros(len(times), dtype=int) if series is None else series
        order = np.lexsort((times, codes))
        is_pair = np.diff(codes[order]) == 0
        rows, previous = order[1:][is_pair], order[:-1][is_pair]
        if not len(rows):
            raise DataError(f"ar1={column!r} needs a series of 2 or more rows, but each has 1")
        if len(repeated := np.unique(times[rows][times[rows] == times[previous]])):
            raise DataError(_describe_repeats(column, column_type, repeated, series is not None))
        months = _count_months(times, column_type)
        times = times if months is None else months
        intervals = (times[rows] - times[previous]).astype(float)
        step = _find_modal_interval(intervals)
        lags = intervals / step
        is_integer = np.round(lags, _LAG_DECIMALS) == np.maximum(np.round(lags), 1)
        lags = np.where(is_integer, np.round(lags), lags)
        if months is not None:
            label = f"{step:g} month{'s' * (step != 1)}"
        else:
            label = _format_seconds(step) if column_type.is_time else f"{step:g}"
        return cls(column, label, rows, previous, lags)

    @property
    def has_integer_lags(self) -> bool:
        return bool((self.lags % 1 == 0).all())


def _describe_repeats(column: str, column_type: ColumnType, times: Array, has_series: bool) -> str:
    labels = [column_type.format_value(time, ".15g") for time in times[:_MAX_LISTED_TIMES]]
    labels += [f"{len(times) - len(labels):,} more"] * (len(times) > len(labels))
    return (
        f"ar1={column!r} has repeated times{' within a cluster' * has_series}: "
        f"{format_list(labels, len(labels))}. Set cluster= to the column that identifies each "
        "series, or aggregate the rows of each time"
    )


def _count_months(times: Array, column_type: ColumnType) -> Array | None:
    """Return the month numbers of monthly, quarterly or yearly dates, and otherwise None."""
    if column_type.kind != "dates":
        return None
    dates = column_type.decode_values(times).tz_localize(None)
    is_same_day = dates.day.nunique() == 1 or dates.is_month_end.all()
    if not (is_same_day and (dates - dates.normalize()).nunique() == 1):
        return None
    return np.asarray(12 * dates.year + dates.month)


def _find_modal_interval(intervals: Array) -> float:
    """Return the most frequent of ``intervals``; among ties, their lower median."""
    keys = np.round(np.log(intervals), _LAG_DECIMALS)
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    modes = intervals[first[counts == counts.max()]]
    return float(modes[(len(modes) - 1) // 2])


def _format_seconds(seconds: float) -> str:
    units = {"day": 86_400, "hour": 3_600, "minute": 60}
    name, size = next(((n, s) for n, s in units.items() if seconds >= s), ("second", 1))
    return f"{seconds / size:g} {name}{'s' * (seconds != size)}"
