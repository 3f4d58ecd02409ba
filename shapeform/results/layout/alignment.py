"""Columns of estimates that line up on the decimal point, in text, HTML and LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_NUMBER = re.compile(r"(\(?-?[\d,]+(\.\d+)?)((?:e[+-]\d+)?\)?\**)")
_STARRED_WORD = re.compile(r"(yes)(\**)")


@dataclass(frozen=True)
class Cell:
    """Right-aligned ``text``, then a space as wide as ``padding`` that contains ``suffix``.

    Beside ``1.250***``, the error ``(0.5)`` has the text ``(0.5``, the suffix ``)`` and the padding
    ``00000``: two missing decimals and three stars.
    """

    text: str
    suffix: str
    padding: str
    is_number: bool = False


def align_column(column: Sequence[str], rules: Sequence[int]) -> list[Cell]:
    """Align ``column``. Headings end at the first of the ``rules``, and estimates at the last."""
    numbers = {
        i: match
        for i, text in enumerate(column)
        if i > rules[0] and (match := _NUMBER.fullmatch(text))
    }
    fractions = {i: match[2] or "" for i, match in numbers.items()}
    max_length = max(map(len, fractions.values()), default=0)
    zeros = ("." + "0" * max_length)[:max_length]
    overhangs = [len(fractions[i]) + len(match[3]) - max_length for i, match in numbers.items()]
    margin = "0" * max([len("***"), *overhangs])
    cells = []
    for i, text in enumerate(column):
        if i in numbers:
            is_count = i > rules[-1] and text.replace(",", "").isdigit()  # aligned like words
            padding = margin if is_count else zeros[len(fractions[i]) :] + margin
            cells.append(Cell(numbers[i][1], numbers[i][3], padding, is_number=True))
        elif word := _STARRED_WORD.fullmatch(text):
            cells.append(Cell(word[1], word[2], margin))
        else:
            cells.append(Cell(text, "", margin))
    return cells
