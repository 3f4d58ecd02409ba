"""Read delimited text files as grids of cells."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd

from shapeform.data.files import headers
from shapeform.errors import DataError

_SEPARATORS = ",\t;|"
_MAX_FIELD_SIZE = 2**31 - 1  # the largest C long on Windows
_ENCODINGS = ["utf-8", "cp1252"]  # a byte-order mark takes precedence


def read(
    path: Path, expected: Collection[str], sep: str | None, encoding: str | None
) -> tuple[pd.DataFrame, str]:
    """Return the cells of ``path`` from the header down, indexed by line, and the separator.

    The header is the row with the most ``expected`` column names.
    """
    text = _decode(path, encoding)
    if not text.strip():
        raise DataError(f"{path.name} is empty")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\n").split("\n")
    top = lines[: headers.MAX_HEADER_ROWS]
    with _raise_field_size_limit(len(text)):
        seps = [sep.replace("\\t", "\t")] * len(top) if sep else _detect_separators(top, expected)
        start = headers.find_header(map(_split, top, seps), expected)
        return _parse_grid(lines, start, seps[start]), seps[start]


@contextmanager
def _raise_field_size_limit(character_count: int) -> Iterator[None]:
    """Let ``csv`` read fields of ``character_count`` characters, then restore its global limit."""
    previous_limit = csv.field_size_limit()
    csv.field_size_limit(max(previous_limit, min(character_count, _MAX_FIELD_SIZE)))
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _decode(path: Path, encoding: str | None) -> str:
    content = path.read_bytes()
    if encoding or content.isascii():
        return content.decode(encoding or "utf-8").removeprefix("\N{BYTE ORDER MARK}")
    from bs4.dammit import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup or ""
    guessed = decoded.original_encoding not in (decoded.detector.sniffed_encoding, *_ENCODINGS)
    if text and (guessed or decoded.contains_replacement_characters):
        raise DataError(
            f"{path.name} is not text in UTF-8, Windows-1252, or UTF-16 with a byte-order mark; "
            "name its encoding with --encoding"
        )
    if "\0" in text:  # pandas would silently end the cell there
        line = text.partition("\0")[0].count("\n") + 1
        raise DataError(
            f"{path.name} has a NUL character in line {line}; remove it, or if the file is UTF-16 "
            "without a byte-order mark, pass --encoding utf-16-le"
        )
    return text


def _split(line: str, sep: str) -> list[str]:
    return next(csv.reader([line], delimiter=sep, skipinitialspace=True))


def _detect_separators(lines: list[str], expected: Collection[str]) -> list[str]:
    """Return for each of ``lines`` the separator under which it best resembles a header."""
    rows = {sep: [_split(line, sep) for line in lines] for sep in _SEPARATORS}

    def score_header(index: int, sep: str) -> tuple[int, bool, int, bool]:
        header = rows[sep][index]
        below = zip(lines[index + 1 :], rows[sep][index + 1 :])
        agree = [len(row) == len(header) for line, row in below if line.strip()]
        uniform = 2 * sum(agree) > len(agree)
        return (
            headers.count_matches(header, expected),
            uniform and len(header) > 1,
            len(header),
            uniform,
        )

    return [max(_SEPARATORS, key=partial(score_header, index)) for index in range(len(lines))]


def _parse_grid(lines: list[str], start: int, sep: str) -> pd.DataFrame:
    body = lines[start:]
    # Many programs write tabs with no quoting, and then a quotation mark is just a character.
    literal = sep == "\t" and len({line.count(sep) for line in body if line.strip()}) == 1
    grid = pd.read_csv(
        io.StringIO("\n" * start + "\n".join(body) + "\n"),  # keeps pandas' line numbers correct
        sep=sep,
        header=None,
        skiprows=start,
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
    )
    if literal and any('"' in line for line in body):
        grid = grid.map(_remove_quotes).astype(object)
    if len(grid) == len(body):
        return grid.set_axis(grid.index + start + 1)
    return grid.set_axis(_find_line_numbers(grid, lines, start, sep))


def _remove_quotes(cell: str) -> str:
    text = cell.rstrip()
    inner = text[1:-1]
    quoted = len(text) > 1 and text[0] == text[-1] == '"' and '"' not in inner.replace('""', "")
    return inner.replace('""', '"') if quoted else cell


def _find_line_numbers(grid: pd.DataFrame, lines: list[str], start: int, sep: str) -> list[int]:
    """Return the line on which each row of ``grid`` starts, given multiline quoted cells."""
    numbers = []
    for row in grid.to_numpy():
        end = start + 1 + "".join(row).count("\n")
        if end > start + 1 and _has_merged_rows(lines[start:end], sep, len(row)):
            raise DataError(
                f"a quotation mark in line {start + 1} is not closed until line {end}, which joins "
                'those rows; remove it, or write it twice inside a quoted cell, as in """a"'
            )
        numbers.append(start + 1)
        start = end
    return numbers


def _has_merged_rows(lines: list[str], sep: str, width: int) -> bool:
    """Whether ``lines``, parsed as one row, are several rows joined by unbalanced quotes."""
    try:
        next(csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    all_full_width = width > 1 and all(line.count(sep) == width - 1 for line in lines)
    return all_full_width and (sep != "," or len(lines) > 2)  # two lines of prose may have commas
