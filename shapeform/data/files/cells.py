"""Parse text and spreadsheet cells as numbers, dates, Booleans or text."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from shapeform.data import factors
from shapeform.data.files import currency, date_parsing, number_parsing
from shapeform.data.files.column_usage import ColumnUse
from shapeform.data.frames import Table
from shapeform.errors import DataError

_MISSING = ["", "na", "n/a", "nan", "null", "#n/a", "<na>"]
# These can name a category, so they mean missing only among numbers and dates.
_PLACEHOLDERS = [
    *(".", "..", "?", "-", "--", "\N{EN DASH}", "\N{EM DASH}"),
    *("none", "missing", "n.a.", "nat", "\\n"),
]
_TOTAL = r"(grand )?(totals?|sum|summe|gesamt):?"
_TOTAL_RTOL = 1e-3  # a sheet sums its numbers before it rounds them for display
_PROSE = r"[^\W\d]{2}\S*\s+\S"  # a word that is followed by more text
_FOOTNOTE_PREFIX = r"(?i)(data )?(sources?|notes?|quelle)\s*:|[*#\N{DAGGER}]+\s"
_MAX_FOOTNOTE_ROWS = 50
_SAMPLE_SIZE = 1_000  # rows sampled to infer a column's decimal mark


@dataclass(frozen=True)
class Conventions:
    """The file's ``sep`` (None in a workbook), and the user's ``decimal`` and ``date_order``."""

    sep: str | None
    decimal: str | None
    date_order: str | None


def parse_columns(
    table: pd.DataFrame, uses: Mapping[str, ColumnUse], conventions: Conventions
) -> pd.DataFrame:
    """Return ``table`` with the columns in ``uses`` parsed under ``conventions``."""
    typed = table.copy(deep=False)
    for index, (name, cells) in enumerate(table.items()):
        if name in uses:
            values = _parse_column(cells, uses[name], table, conventions)
            typed.isetitem(index, values.reindex(table.index))
    return typed


def remove_blank_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` without the rows whose cells are all blank."""
    blank = np.ones(len(table), dtype=bool)
    for _, column in table.items():
        cells = column[blank].to_numpy(dtype=object, na_value="")
        blank[blank] = [not str(cell).strip() for cell in cells]
    return table[~blank]


def remove_footnotes(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` without the footnotes below its last data row.

    Footnotes are trailing rows with one non-empty cell. They start below a total, at a prefix such
    as ``Source:``, or at prose in a column of numbers or dates.
    """
    if table.shape[1] < 2:
        return table
    row_count = len(table)
    while row_count and _clean(table.iloc[row_count - 1]).count() <= 1:
        row_count -= 1
        if len(table) - row_count > _MAX_FOOTNOTE_ROWS:
            return table
    body = table.iloc[:row_count]
    if row_count == len(table) or has_total_row(body):
        return body
    for row_index in range(row_count, len(table)):
        for index, text in enumerate(_clean(table.iloc[row_index])):
            if isinstance(text, str) and _is_footnote(text, body.iloc[-_SAMPLE_SIZE:, index]):
                return table.iloc[:row_index]
    return table


def check_numeric_column(column: pd.Series, selected: pd.Series) -> None:
    """Raise ``DataError`` if text in ``column`` keeps the ``selected`` rows from being numbers.

    The fit checks only the rows that it uses, so it would miss text in a row that is filtered
    out or has a missing value, and would treat the remaining numbers as levels.
    """
    if infer_dtype(column) == "string" and _is_mostly_numeric(selected):
        factors.check_mixed_text(str(column.name), pd.Categorical(column), Table({}, column.index))


def has_total_row(table: pd.DataFrame) -> bool:
    """Whether the last row is labeled as a total, and holds the sum of some column."""
    if len(table) < 3:
        return False
    if not _clean(table.iloc[-1]).str.fullmatch(_TOTAL, case=False, na=False).any():
        return False
    columns = (_drop_placeholders(_clean(column)) for _, column in table.items())
    return any(_is_last_row_sum(column, table.index[-1]) for column in columns)


def check_level_spellings(column: pd.Series) -> None:
    """Raise ``DataError`` if two levels of ``column`` are probably spellings of one value."""
    if infer_dtype(column) not in ("string", "categorical"):
        return
    levels = column.dropna().drop_duplicates().astype(str)
    folded = levels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    if folded.duplicated().any():
        variants = levels[folded == folded[folded.duplicated()].iloc[0]]
        first, second = (f"{variants.iloc[i]!r} in row {variants.index[i]}" for i in (0, 1))
        raise DataError(
            f"{column.name} holds {first} and {second}, which differ only by case, character "
            f"width or a final period; correct one, or write C({column.name}) if they are different levels"
        )


def _is_footnote(text: str, column: pd.Series) -> bool:
    if re.match(_FOOTNOTE_PREFIX, text):
        return True
    if not re.search(_PROSE, text) or _is_mostly_numbers_or_dates(pd.Series([text])):
        return False
    return _is_mostly_numbers_or_dates(column)


def _is_mostly_numeric(cells: pd.Series) -> bool:
    values = _drop_placeholders(_clean(cells))
    return number_parsing.is_mostly_numbers(currency.remove_symbols(values))


def _is_mostly_numbers_or_dates(cells: pd.Series) -> bool:
    values = _drop_placeholders(_clean(cells))
    return _is_mostly_numeric(cells) or date_parsing.is_mostly_dates(
        date_parsing.expand_months(values)
    )


def _is_last_row_sum(text: pd.Series, last: int) -> bool:
    if last not in text.index:
        return False
    text = currency.remove_symbols(text)
    candidates = (
        number_parsing.parse(text, mark) for mark in number_parsing.find_decimal_marks(text)
    )
    return any(
        values[-1] != 0 and np.isclose(values[:-1].sum(), values[-1], rtol=_TOTAL_RTOL)
        for values in (parsed.to_numpy(float) for parsed in candidates)
    )


def _parse_column(
    cells: pd.Series, use: ColumnUse, table: pd.DataFrame, conventions: Conventions
) -> pd.Series:
    """Parse ``cells`` for ``use``. Rows with missing values may be omitted."""
    if use == ColumnUse.TEXT:
        return _parse_text(cells)
    if conventions.sep is None and not any(isinstance(cell, str) and cell for cell in cells):
        return cells.where(cells != "").infer_objects()  # the workbook's native types
    first_marks = number_parsing.find_decimal_marks(_clean(cells.iloc[:_SAMPLE_SIZE]))
    if conventions.decimal != "," and first_marks == ["."]:
        with suppress(ValueError, TypeError):  # fast path without regular expressions
            return number_parsing.parse_literals(cells)
    values = _drop_placeholders(_clean(cells))
    if marks := number_parsing.find_decimal_marks(values):
        return number_parsing.parse(values, _infer_mark(values, marks, table, conventions))
    if use != ColumnUse.GROUPS:  # as a level, an amount keeps its symbol
        amounts = currency.remove_symbols(values)
        if marks := number_parsing.find_decimal_marks(amounts):
            currency.check_single_symbol(values)
            mark = _infer_mark(amounts, marks, table, conventions, is_currency=True)
            return number_parsing.parse(amounts, mark)
    if values.str.lower().isin(["true", "false"]).all():
        return (values.str.lower() == "true").astype(float)
    # 2010-11 may be a season, which is a level unless the model needs a number.
    is_factor = use == ColumnUse.GROUPS or (
        use == ColumnUse.ANY and date_parsing.are_seasons(values)
    )
    if not is_factor:
        values = date_parsing.expand_months(values)
    if date_parsing.is_mostly_dates(values):
        try:
            return date_parsing.parse(values, conventions.date_order)
        except DataError:
            if use != ColumnUse.GROUPS:  # groups are the same under any date order
                raise
    with suppress(ValueError):  # such as inf, which the fit will name
        return number_parsing.parse_literals(values)
    return _parse_text(cells)


def _parse_text(cells: pd.Series) -> pd.Series:
    text = _clean(cells)
    values = _drop_placeholders(text)
    return values if number_parsing.is_mostly_numbers(values) else text


def _clean(cells: pd.Series) -> pd.Series:
    text = cells.astype(str).where(cells.notna(), "").str.strip()
    text = text.str.normalize("NFC").str.replace("\N{MINUS SIGN}", "-")
    return text.where(~text.str.lower().isin(_MISSING)).astype(object)


def _drop_placeholders(text: pd.Series) -> pd.Series:
    present = text.dropna()
    return present[~present.str.lower().isin(_PLACEHOLDERS)]


def _infer_mark(
    values: pd.Series,
    candidates: list[str],
    table: pd.DataFrame,
    conventions: Conventions,
    is_currency: bool = False,
) -> str:
    marked = values[values.str.contains("[.,]")]
    if marked.empty:
        return candidates[0]
    example = f"{values.name} holds {marked.iloc[0]!r} in row {marked.index[0]}"
    if conventions.decimal in candidates:
        return conventions.decimal
    if conventions.decimal:
        raise DataError(f"{example}, but the decimal mark is {conventions.decimal!r}")
    if len(candidates) == 1:
        return candidates[0]
    # A value such as 1,234 takes the mark on which the file's other columns agree.
    samples = (_clean(column.iloc[:_SAMPLE_SIZE]) for _, column in table.items())
    column_marks = (
        number_parsing.find_decimal_marks(currency.remove_symbols(text)) for text in samples
    )
    unambiguous = {marks[0] for marks in column_marks if len(marks) == 1}
    if len(unambiguous) == 1:
        return unambiguous.pop()
    # An amount such as €1.234 rarely has three decimals, so the point is not a safe default.
    if not unambiguous and not is_currency and conventions.sep != ";" and "." in marked.iloc[0]:
        return "."
    raise DataError(
        f"{example}, which could have a decimal mark or a thousands mark; say which with "
        "--decimal . or --decimal ,"
    )
