"""The text that a level becomes once a CSV loader has parsed it as a time, a date or a number.

DuckDB reads the level ``09:00`` as a TIME, whose text is ``09:00:00``. That is its canonical form.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime

_TIME_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M:%S %p")
# In the order of preference of DuckDB's CSV sniffer.
_DATE_FORMATS = ("%Y-%m-%d", "%y-%m-%d", "%d-%m-%y", "%d-%m-%Y", "%m-%d-%y", "%m-%d-%Y")
_DATE = re.compile(r"(\d+[-/. ]\d+[-/. ]\d+)(?:[T ](.+?) ?(Z|[-+][\d:]+)?)?")
_NUMBER = re.compile(r"-?(?!0\d)(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")  # 007 stays text


def spell_times(levels: Iterable[str]) -> dict[str, str]:
    """The canonical form of each level that is a time of day."""
    return {level: time for level in levels if (time := _spell_time(level.strip()))}


def spell_dates(levels: Iterable[str]) -> dict[str, str]:
    """The canonical form of each level that is a date, as a timestamp, in UTC if it has an offset.

    One format applies to the whole column: the first that parses the most levels.
    """
    matches = {level: match for level in levels if (match := _DATE.fullmatch(level.strip()))}
    candidates = [
        {
            level: timestamp
            for level, match in matches.items()
            if (timestamp := _spell_timestamp(match, date_format))
        }
        for date_format in _DATE_FORMATS
    ]
    return max(candidates, key=len)


def spell_numbers(levels: Iterable[str]) -> dict[str, str]:
    """The canonical form of each level that is a number, without a final ``.0``."""
    numbers = {level: level.strip() for level in levels if _NUMBER.fullmatch(level.strip())}
    return {
        level: text if text.lstrip("-").isdigit() else repr(float(text)).removesuffix(".0")
        for level, text in numbers.items()
    }


def invert_spellings(spellings: Mapping[str, str]) -> dict[str, str]:
    """The level of each canonical form that differs from it. A shared form maps to a new level."""
    levels_by_form = defaultdict(list)
    for level, form in sorted(spellings.items()):
        levels_by_form[form].append(level)
    return {
        form: levels[0] if len(levels) == 1 else f"{form} (ambiguous)"
        for form, levels in levels_by_form.items()
        if levels != [form]
    }


def _spell_time(text: str) -> str | None:
    for time_format in _TIME_FORMATS if ":" in text else ():
        with suppress(ValueError):
            return _trim_fraction(datetime.strptime(text, time_format).time().isoformat())
    return None


def _spell_timestamp(match: re.Match[str], date_format: str) -> str | None:
    date_text, time_text, offset = match.groups("")
    try:
        date = datetime.strptime(re.sub("[/. ]", "-", date_text), date_format).date()
        timestamp = datetime.fromisoformat(f"{date} {_spell_time(time_text or '0:00')}{offset}")
        if offset:
            timestamp = timestamp.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        return None
    return _trim_fraction(str(timestamp))


def _trim_fraction(text: str) -> str:
    return text.rstrip("0") if "." in text else text
