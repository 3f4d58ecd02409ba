"""Grids as plain text."""

import textwrap

from shapeform.results.layout.grid import (
    Grid,
    align_cells,
    compute_widths,
    pad_cell,
    sanitize,
    wrap_text,
)

_WIDTH = 80
_LEFT_WIDTH, _RIGHT_WIDTH = 38, 36  # characters for a label and its value
_NAME_WIDTH = 18  # before running text
_MIN_WIDTH, _LABEL_WIDTH, _MAX_PADDING = 8, 16, 4


def render(title: str, grids: list[Grid], notes: list[str]) -> str:
    """Render ``title``, ``grids`` and ``notes`` as fixed-width text."""
    styles = {"numbers": _render_numbers, "pairs": _render_pairs}
    styles |= {"words": _render_words, "estimates": _render_estimates}
    blocks = [styles[grid.style](grid) for grid in grids]
    width = max(_WIDTH, *(len(line) for block in blocks for line in block))
    lines = [title.center(width).rstrip()] if title else []
    for block in blocks:
        lines += ["=" * width, *block]
    lines.append("=" * width)
    for note in notes:
        lines += textwrap.wrap(sanitize(note), _WIDTH, subsequent_indent="    ")
    return "\n".join(lines)


def _sanitize_rows(grid: Grid) -> list[list[str]]:
    return [list(map(sanitize, row)) for row in grid.rows]


def _render_words(grid: Grid) -> list[str]:
    (title,), *rows = _sanitize_rows(grid)
    lines = textwrap.wrap(title, _WIDTH)
    for name, text in rows:
        indent, hanging = f"  {name:{_NAME_WIDTH}}", "  " + " " * _NAME_WIDTH
        lines += textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=hanging)
    return lines


def _render_pairs(grid: Grid) -> list[str]:
    lines = []
    for row in _sanitize_rows(grid):
        left, right = _justify(row[0], row[1], _LEFT_WIDTH), _justify(row[2], row[3], _RIGHT_WIDTH)
        line = f"{left}   {right}"
        if len(line) <= _WIDTH:
            lines.append(line.rstrip())
        else:
            lines += [*textwrap.wrap(left, _WIDTH), right.rjust(_WIDTH)]
    return lines


def _justify(label: str, value: str, width: int) -> str:
    return f"{label} {value.rjust(width - len(label))}"


def _render_numbers(grid: Grid) -> list[str]:
    rows = _sanitize_rows(grid)
    labels, *columns = zip(*rows)
    widths = [max(_MIN_WIDTH, *map(len, column)) + 1 for column in columns]
    slack = max(_WIDTH - sum(widths) - max(_LABEL_WIDTH, *map(len, labels)), 0)
    padding = min(slack // len(columns), _MAX_PADDING)
    widths = [width + padding for width in widths]
    indent = max(_WIDTH - sum(widths), _MIN_WIDTH)
    lines = []
    for i, (label, *cells) in enumerate(rows):
        if len(label) > indent:  # a long label is wrapped on separate lines, never truncated
            lines += textwrap.wrap(label, _WIDTH)
            label = ""
        lines.append((label.ljust(indent) + "".join(map(str.rjust, cells, widths))).rstrip())
        lines += ["-" * (indent + sum(widths))] * (i in grid.rules)
    return lines


def _render_estimates(grid: Grid) -> list[str]:
    indent, widths = compute_widths(grid, _WIDTH, spacing=1)
    lines = []
    for i, (row, cells) in enumerate(zip(grid.rows, align_cells(grid))):
        stacks = [wrap_text(row[0], indent), *map(pad_cell, cells)]
        height = max(map(len, stacks))
        # Bottom-align the cells, so that a standard error is directly under its estimate.
        for label, *texts in zip(*([""] * (height - len(stack)) + stack for stack in stacks)):
            lines.append((label.ljust(indent) + "".join(map(str.rjust, texts, widths))).rstrip())
        lines += ["-" * (indent + sum(widths))] * (i in grid.rules)
    return lines
