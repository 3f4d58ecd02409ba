"""Grids as LaTeX that needs no package."""

from shapeform.results.layout.alignment import Cell
from shapeform.results.layout.grid import (
    Grid,
    align_cells,
    compute_widths,
    get_alignments,
    sanitize,
    wrap_cell,
    wrap_text,
)

_PAGE_WIDTH = 66  # about the digits in a line of LaTeX's article class
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # else they may follow a \\
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
}


def render(title: str, grids: list[Grid], notes: list[str]) -> str:
    """Render ``title``, ``grids`` and ``notes`` as a LaTeX fragment."""
    lines = [r"\begin{center}"]
    if title:
        lines.append(rf"\textbf{{{_escape(title)}}}\par\medskip")
    for grid in grids:
        alignments = r"lp{0.6\linewidth}" if grid.style == "words" else get_alignments(grid)
        lines.append(rf"\begin{{tabular}}{{{alignments}}}\hline")
        for i, row in enumerate(_render_rows(grid)):
            cells = " & ".join(row)
            if grid.style == "words" and i == 0:
                cells = rf"\multicolumn{{2}}{{p{{0.8\linewidth}}}}{{{cells}}}"
            lines.append(cells + r" \\" + r" \hline" * (i in grid.rules))
        lines.append(r"\hline\end{tabular}\par\medskip")
    lines.append(r"\end{center}")
    lines += [rf"\noindent{{\footnotesize {_escape(note)}\par}}" for note in notes]
    return "\n".join(lines)


def _escape(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in sanitize(text).strip())


def _render_rows(grid: Grid) -> list[list[str]]:
    if grid.style != "estimates":
        return [list(map(_escape, row)) for row in grid.rows]
    label_width, _ = compute_widths(grid, _PAGE_WIDTH, spacing=2)
    return [
        [_stack_lines(wrap_text(row[0], label_width), "l"), *map(_render_cell, cells)]
        for row, cells in zip(grid.rows, align_cells(grid))
    ]


def _render_cell(cell: Cell) -> str:
    """Align ``cell`` with TeX boxes, so that the table needs no package."""
    text = cell.text.replace("-", "$-$") if cell.is_number else _stack_lines(wrap_cell(cell), "r")
    suffix = rf"\rlap{{{cell.suffix}}}" * bool(cell.suffix)
    return rf"{text}{suffix}\hphantom{{{cell.padding}}}" if text else ""


def _stack_lines(lines: list[str], align: str) -> str:
    body = r" \\ ".join(map(_escape, lines))
    if len(lines) == 1:
        return body
    return rf"\begin{{tabular}}[b]{{@{{}}{align}@{{}}}}{body}\end{{tabular}}"
