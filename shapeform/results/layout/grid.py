"""A table of strings, and the layout computations that its renderers share."""

import textwrap
from dataclasses import dataclass
from typing import Literal

from shapeform.results.layout.alignment import Cell, align_column

_HEADING_WIDTH = 14
_MIN_LABEL_WIDTH = 20


@dataclass(frozen=True)
class Grid:
    """Rows of cells, with a rule under each of the rows in ``rules``.

    ``numbers`` has a label and then numbers; ``pairs`` has two label-value pairs across; ``words``
    has a title row, and then a label and running text. ``estimates`` has headings down to the first
    rule, and then a label and numbers that line up on the decimal point.
    """

    style: Literal["numbers", "pairs", "words", "estimates"]
    rows: list[list[str]]
    rules: tuple[int, ...] = ()


def get_alignments(grid: Grid) -> str:
    """Return the alignment of each column of ``grid``: ``l`` or ``r``."""
    return {"pairs": "lrlr", "words": "ll"}.get(grid.style, "l" + "r" * (len(grid.rows[0]) - 1))


def sanitize(text: str) -> str:
    """Replace the unprintable characters of ``text`` with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)


def align_cells(grid: Grid) -> list[tuple[Cell, ...]]:
    """Return the aligned rows of a ``grid`` of estimates, without their labels."""
    columns = list(zip(*grid.rows))[1:]
    return list(zip(*(align_column(column, grid.rules) for column in columns)))


def wrap_text(text: str, width: int) -> list[str]:
    """Wrap ``text`` to ``width``, in at least one line."""
    return textwrap.wrap(sanitize(text), width) or [""]


def wrap_cell(cell: Cell) -> list[str]:
    """Return the lines of ``cell`` without its suffix. Numbers are never wrapped."""
    return [cell.text] if cell.is_number else wrap_text(cell.text, _HEADING_WIDTH)


def pad_cell(cell: Cell) -> list[str]:
    """Return the lines of ``cell`` with its suffix and padding."""
    return [line + cell.suffix.ljust(len(cell.padding)) for line in wrap_cell(cell)]


def compute_widths(grid: Grid, page_width: int, spacing: int) -> tuple[int, list[int]]:
    """Return the label width and the column widths, with ``spacing``, to fill ``page_width``."""
    widths = [
        max(len(line) for cell in column for line in pad_cell(cell)) + spacing
        for column in zip(*align_cells(grid))
    ]
    return max(page_width - sum(widths), _MIN_LABEL_WIDTH), widths
