"""Label an axis that is drawn in seconds or ranks with its dates, durations or levels."""

from typing import Any

import pandas as pd
from matplotlib.dates import AutoDateLocator, num2date

from shapeform.data.dates import ColumnType

_MAX_LABELS = 12  # labels that fit along a panel


def format_axis(axis: Any, column: ColumnType) -> None:
    """Set the tick labels of ``axis`` for the type ``column``; numeric axes are unchanged."""
    low, high = axis.get_view_interval()
    if column.kind == "ranks":
        ranks = [rank for rank in range(len(column.order)) if low <= rank <= high]
        stride = 1 + len(ranks) // (_MAX_LABELS + 1)
        ranks = ranks[::stride]
        axis.set_ticks(
            ranks, map(column.format_value, ranks), rotation=30, parse_math=False, usetex=False
        )
    elif column.kind == "durations":
        axis.set_major_formatter(lambda seconds, _: column.format_value(seconds))
        axis.set_tick_params(labelrotation=30)
    elif column.kind == "dates":
        locator = AutoDateLocator(column.zone, minticks=3, maxticks=7)
        days = locator.tick_values(*column.decode_values([low, high]).to_pydatetime())
        ticks = column.to_seconds(pd.Series(num2date(days)))
        labels = [column.format_value(tick) for tick in ticks]
        axis.set_ticks(ticks, labels, rotation=30)
        axis.set_view_interval(low, high, ignore=True)
