"""Format a study's tables for display. The data frames and CSV files keep full precision."""

import math
from typing import get_args

import numpy as np
import pandas as pd

from shapeform.compare.config import Metric

# Columns with a common number of decimals, and the significant digits of their lower quartile.
_DIGITS = {("mean", "median", "worst"): 4, ("difference", "lower", "upper"): 2, ("seconds",): 2}
_DIGITS |= {(metric,): 4 for metric in get_args(Metric)}
_FORMATS = {"mean_rank": "{:.2f}", "best": "{:.0%}"}
_MAX_DIGITS = 9  # on either side of the decimal point; longer numbers use scientific notation


def format_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the summary or differences ``table`` with its numbers formatted as strings."""
    formatted = table.copy()
    for group, digits in _DIGITS.items():
        if group[0] in table:
            decimals = _count_decimals(table[group[0]], digits)
            for name in group:
                formatted[name] = [_format_number(value, decimals, digits) for value in table[name]]
    for name in _FORMATS.keys() & set(table):
        formatted[name] = table[name].map(_FORMATS[name].format)
    return formatted


def _count_decimals(values: pd.Series, digits: int) -> int:
    magnitudes = values[np.isfinite(values) & (values != 0)].abs()
    # The lower quartile, so that one very large score does not round the others to zero.
    quartile = magnitudes.quantile(0.25, interpolation="lower") if len(magnitudes) else 1
    return max(digits - 1 - math.floor(math.log10(quartile)), 0)


def _format_number(value: float, decimals: int, digits: int) -> str:
    if math.isnan(value):
        return "n/a"
    if decimals > _MAX_DIGITS or abs(value) >= 10**_MAX_DIGITS:
        return f"{value:.{digits - 1}e}"
    return f"{value:.{decimals}f}"
