"""Parse numbers with either decimal mark and with thousands separators."""

import numpy as np
import pandas as pd

from shapeform.data.frames import MAX_EXACT_INTEGER

_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_THOUSANDS = {".": f"[,{_SPACES}]", ",": f"[.{_SPACES}]"}
_PRECHECK_SIZE = 50  # values checked first, which rejects most columns without a full pass


def _build_pattern(mark: str) -> str:
    integer = rf"([1-9]\d{{0,2}}({_THOUSANDS[mark]}\d{{3}})+|\d+)"
    return rf"[-+]?({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?"


def find_decimal_marks(text: pd.Series) -> list[str]:
    """Return the decimal marks under which every value of ``text`` is a number."""
    distinct = text.dropna().drop_duplicates()
    return [
        mark
        for mark in _THOUSANDS
        if distinct.iloc[:_PRECHECK_SIZE].str.fullmatch(_build_pattern(mark)).all()
        and distinct.str.fullmatch(_build_pattern(mark)).all()
    ]


def is_mostly_numbers(text: pd.Series) -> bool:
    """Whether over half of the values of ``text`` are numbers."""
    return 2 * text.str.fullmatch("|".join(map(_build_pattern, _THOUSANDS))).sum() > len(text)


def parse(text: pd.Series, mark: str) -> pd.Series:
    """Parse ``text`` with the decimal ``mark``."""
    return parse_literals(text.str.replace(_THOUSANDS[mark], "", regex=True).str.replace(",", "."))


def parse_literals(text: pd.Series) -> pd.Series:
    """Parse ``text`` as Python float literals. Anything else raises ``ValueError``."""
    cells = text.to_numpy(dtype=object)
    values = pd.Series(cells.astype(float), text.index)
    if "_" in "".join(map(str, cells)):  # float() reads the identifiers 1_11 and 11_1 as 111
        raise ValueError("a number cannot contain an underscore")
    if (np.abs(values) >= MAX_EXACT_INTEGER).any():
        present = text[values.notna()].astype(str)
        if present.str.fullmatch(r"\s*[-+]?\d+\s*").all():
            integers = [int(cell) for cell in present]  # identifiers, which floats would merge
            exact = pd.Series(integers, present.index, dtype=object).reindex(text.index)
            limits = np.iinfo(np.int64)
            fits = limits.min <= min(integers) and max(integers) <= limits.max
            return exact.astype("Int64") if fits else exact
    return values
