"""Read Stata files as frames. A labeled column gives labels or numbers, depending on its use."""

import io
from collections import Counter
from collections.abc import Mapping

import pandas as pd
from pandas.io.stata import StataReader

from shapeform.data.files import headers
from shapeform.data.files.column_usage import ColumnUse

# The display formats of dates. A year, %ty, is left as the number that it is.
_DATE_FORMATS = ("%tc", "%tC", "%td", "%d", "%tw", "%tm", "%tq", "%th")


def read(content: bytes, uses: Mapping[str, ColumnUse]) -> pd.DataFrame:
    """Read the file ``content``, converting the columns in ``uses``."""
    with StataReader(io.BytesIO(content)) as reader:
        stored = reader.read(convert_dates=False, convert_categoricals=False)
        label_sets = reader.value_labels()
        # pandas has no public way to ask for a column's format or the name of its labels.
        formats, set_names = reader._fmtlist, reader._lbllist
    frame = stored.set_axis(headers.normalize_names(stored.columns, uses), axis=1)
    for index, name in enumerate(frame.columns):
        if name not in uses:
            continue
        column = frame.iloc[:, index]
        if formats[index].startswith(_DATE_FORMATS):
            column = _read_dates(content, stored.columns[index])
        elif set_names[index] in label_sets:
            column = _apply_labels(column, label_sets[set_names[index]], uses[name])
        elif column.dtype.kind == "O":
            column = column.mask(column == "")
        frame.isetitem(index, column)
    return frame


def _read_dates(content: bytes, name: str) -> pd.Series:
    return pd.read_stata(io.BytesIO(content), columns=[name], convert_categoricals=False)[name]


def _apply_labels(column: pd.Series, labels: dict[int, str], use: ColumnUse) -> pd.Series:
    factor = column.astype("category")
    codes = factor.cat.categories
    # A number with labels on just some of its values, such as 0 for "none", is still a number.
    is_partial = any(code not in labels for code in codes)
    if use == ColumnUse.NUMBERS or (is_partial and use != ColumnUse.TEXT):
        return column
    if use == ColumnUse.CODES:
        return factor
    repeats = Counter(labels.values())
    distinct = {c: f"{label} ({c})" if repeats[label] > 1 else label for c, label in labels.items()}
    names = [distinct.get(code, f"{code:.15g}") for code in codes]
    return factor.cat.rename_categories(names).cat.as_ordered()
