"""Grids as HTML."""

import html

from shapeform.results.layout.grid import Grid, align_cells, get_alignments

_TABLE = '<table style="border-collapse: collapse; margin: .5em 0; border-top: 1px solid">'


def render(title: str, grids: list[Grid], notes: list[str]) -> str:
    """Render ``title``, ``grids`` and ``notes`` as an HTML fragment."""
    tags = [f"<p><b>{html.escape(title)}</b></p>"] if title else []
    for grid in grids:
        rows = _render_estimates(grid) if grid.style == "estimates" else _render_rows(grid)
        tags += [_TABLE, *rows, "</table>"]
    tags.append(f"<p>{'<br>'.join(map(_escape, notes))}</p>")
    return '<div class="tex2jax_ignore mathjax_ignore">\n' + "\n".join(tags) + "\n</div>"


def _escape(text: str) -> str:
    return html.escape(text.strip())


def _render_rows(grid: Grid) -> list[str]:
    alignments = ["left" if align == "l" else "right" for align in get_alignments(grid)]
    rows = []
    for i, row in enumerate(grid.rows):
        span = ' colspan="2"' * (len(row) == 1)
        rule = "; border-bottom: 1px solid" * (i in grid.rules)
        cells = (
            f'<td{span} style="text-align: {align}; padding: .1em .7em{rule}">{_escape(cell)}</td>'
            for cell, align in zip(row, alignments)
        )
        rows.append(f"<tr>{''.join(cells)}</tr>")
    return rows


def _render_estimates(grid: Grid) -> list[str]:
    rows = []
    for i, (row, cells) in enumerate(zip(grid.rows, align_cells(grid))):
        style = "padding: .1em .7em; vertical-align: bottom"
        style += "; border-bottom: 1px solid" * (i in grid.rules)
        tags = [f'<td style="text-align: left; max-width: 22em; {style}">{_escape(row[0])}</td>']
        for cell in cells:
            digits = len(cell.padding) - cell.padding.count(".") / 2  # a point is half as wide
            box = f"display: inline-block; text-align: left; width: {digits:g}ch"
            wrap = "" if cell.is_number else "max-width: 8em; white-space: normal"
            text = f'<span style="display: inline-block; {wrap}">{_escape(cell.text)}</span>'
            suffix = f'<span style="{box}">{cell.suffix}</span>'
            tags.append(
                f'<td style="text-align: right; white-space: nowrap; {style}">{text}{suffix}</td>'
            )
        rows.append(f'<tr style="font-variant-numeric: tabular-nums">{"".join(tags)}</tr>')
    return rows
