"""Parse dates in common formats, and infer the order of day, month and year.

Each value is converted to ISO 8601 under every order. An order is valid if it parses every row:
``05/06/2024`` allows two, and a ``13/06/2024`` in the same column leaves one.
"""

import re
from functools import partial

import pandas as pd

from shapeform.errors import DataError

ORDERS = ("dmy", "mdy", "ymd")
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {
    spelling: number
    for number, name in enumerate(_NAMES.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
# Spreadsheets end the 2000s at year 29 and POSIX at 68, so the century between is ambiguous.
_AMBIGUOUS_YEARS = range(30, 69)

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d\d?)"
_NAME = rf"(?P<month>{'|'.join(_MONTHS)})"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_FULL_YEAR = r"(?P<year>\d{4})"
_PUNCT = r"[-/.] ?"
_SEP = r"[-/., ]+"
_TIME = (
    r"(?:(?:,? +|t)(?P<hour>\d\d?):(?P<rest>\d\d(?::\d\d(?:\.\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?P<zone>z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:?\d\d)?)?"
_ISO_MONTH = r"(?:1[6-9]|2[01])\d\d-(?:0[1-9]|1[0-2])"
_UNAMBIGUOUS_LAYOUTS = [
    _FULL_YEAR + _PUNCT + _MONTH + _PUNCT + _DAY,
    _FULL_YEAR + _SEP + _NAME + _SEP + _DAY,
    _DAY + f"(?:{_SEP})?" + _NAME + f"(?:{_SEP})?" + _YEAR,
    _NAME + _SEP + _DAY + _SEP + _YEAR,
    _NAME + _SEP + _FULL_YEAR,
    # A month in another language is not parsed, but must not be taken for a factor level.
    _DAY + _SEP + r"(?P<month>[^\W\d]{3,10})" + _SEP + r"(?P<year>(?:19|20)\d\d)",
]
_ORDERED_LAYOUTS = {
    "dmy": _DAY + _PUNCT + _MONTH + _PUNCT + _YEAR,
    "mdy": _MONTH + _PUNCT + _DAY + _PUNCT + _YEAR,
    "ymd": _YEAR + _PUNCT + _MONTH + _PUNCT + _DAY,
}
_PATTERNS = {
    order: [re.compile(_WEEKDAY + layout + _TIME) for layout in (ordered, *_UNAMBIGUOUS_LAYOUTS)]
    for order, ordered in _ORDERED_LAYOUTS.items()
}
_SAMPLE_SIZE = 1_000  # rows sampled to detect a date column


def is_mostly_dates(text: pd.Series) -> bool:
    """Whether over half of a systematic sample of ``text`` matches a date format."""
    sample = text.iloc[:: len(text) // _SAMPLE_SIZE + 1]
    return 2 * sum(_match_fields(cell, "dmy") is not None for cell in sample) > len(sample)


def are_seasons(text: pd.Series) -> bool:
    """Whether every value of ``text`` names two consecutive years, as ``2010-11`` does."""
    spans = (re.fullmatch(r"(\d{4})-(\d\d)", cell) for cell in text.unique())
    return all(span and (int(span[1]) + 1) % 100 == int(span[2]) for span in spans)


def expand_months(text: pd.Series) -> pd.Series:
    """Return ``text`` with each month such as ``2024-06`` replaced by its first day."""
    months = [cell for cell in text.unique() if re.fullmatch(_ISO_MONTH, cell)]
    return text.mask(text.isin(months), text + "-01") if months else text


def parse(text: pd.Series, order: str | None) -> pd.Series:
    """Parse the named column ``text`` under ``order``, or under the only valid order if None."""
    distinct = text.drop_duplicates()
    if distinct.str.fullmatch(_ISO).all():
        spellings = {"ymd": distinct}
    else:
        orders = [order] if order else ORDERS
        spellings = {key: distinct.map(partial(_to_iso, order=key)) for key in orders}
    parsed = {key: _parse_iso(iso) for key, iso in spellings.items()}
    valid = {key: dates for key, dates in parsed.items() if dates.notna().all()}
    if not valid:
        nearest = max(parsed.values(), key=pd.Series.count)
        raise _make_parse_error(distinct[nearest.isna()], order)
    dates, *others = valid.values()
    for other in others:
        if (differs := dates != other).any():
            raise _make_ambiguity_error(distinct[differs], list(valid))
    return dates.set_axis(distinct).reindex(text).set_axis(text.index)


def _match_fields(cell: str, order: str) -> dict[str, str] | None:
    cell = " ".join(cell.lower().split())
    matches = (pattern.fullmatch(cell) for pattern in _PATTERNS[order])
    return next((match.groupdict("") for match in matches if match), None)


def _to_iso(cell: str, order: str) -> str:
    """Return ``cell`` in ISO form, without validating the day; empty if no format matches."""
    fields = _match_fields(cell, order)
    if fields is None:
        return ""
    year, month = int(fields["year"]), _MONTHS.get(fields["month"], fields["month"])
    if len(fields["year"]) == 2:
        if year in _AMBIGUOUS_YEARS:
            return ""
        year += 2000 if year < _AMBIGUOUS_YEARS.start else 1900
    day = f"{year:04}-{month:0>2}-{fields.get('day', 1):0>2}"
    if not fields["hour"]:
        return day
    hour = int(fields["hour"])
    if fields["half"]:
        hour = hour % 12 + (12 if fields["half"] == "pm" else 0)
    zone = "Z" if fields["zone"].isalpha() else fields["zone"]
    return f"{day}T{hour:02}:{fields['rest']}{zone}"


def _parse_iso(iso: pd.Series) -> pd.Series:
    timestamps = pd.to_datetime(iso, format="ISO8601", utc=True, errors="coerce")
    has_zone = iso.str.contains(r":.*[-+Z]").any()
    return timestamps if has_zone else timestamps.dt.tz_localize(None)


def _make_parse_error(cells: pd.Series, order: str | None) -> DataError:
    under = f"in the order {order}" if order else "in the same way as the others"
    return DataError(
        f"{cells.name} looks like dates, but {cells.iloc[0]!r} in row {cells.index[0]} cannot be "
        f"read {under}; write it like 2024-01-31, mark it as missing, or write C({cells.name}) if "
        "these are categories"
    )


def _make_ambiguity_error(cells: pd.Series, orders: list[str]) -> DataError:
    options = " or ".join(f"--date-order {order}" for order in orders)
    return DataError(
        f"{cells.name} holds {cells.iloc[0]!r} in row {cells.index[0]}, and no row tells which part "
        f"is the day; say which with {options} (in a study, data.date_order)"
    )
