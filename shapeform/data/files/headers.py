"""Find the header row by the column names that a model expects, skipping titles above it."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence

MAX_HEADER_ROWS = 50


def normalize_names(cells: Iterable[object], expected: Collection[str]) -> list[str]:
    """Return ``cells`` as column names. A unique caseless match takes the ``expected`` spelling."""
    labels = [unicodedata.normalize("NFC", str(cell)).strip() for cell in cells]
    folded = [name.casefold() for name in labels]
    for name in expected:
        if name not in labels and folded.count(name.casefold()) == 1:
            index = folded.index(name.casefold())
            if labels[index] not in expected:
                labels[index] = name
    return labels


def count_matches(cells: Iterable[object], expected: Collection[str]) -> int:
    """Return the number of ``expected`` names in ``cells``."""
    return len(set(normalize_names(cells, expected)).intersection(expected))


def find_header(rows: Iterable[Sequence[object]], expected: Collection[str]) -> int:
    """Return the first index in ``rows`` with the most ``expected`` names, or else most cells."""
    rows = list(rows)
    counts = [count_matches(row, expected) for row in rows]
    if not any(counts):
        counts = [len(set(normalize_names(row, ())) - {""}) for row in rows]
    best = [i for i, count in enumerate(counts) if count == max(counts)]
    # A title may be a column's name in capitals, so the exact spelling wins a tie.
    return max(best, key=lambda i: len(set(normalize_names(rows[i], ())).intersection(expected)))
