"""Tables that render as text, HTML or LaTeX, with user strings escaped."""

import math
from dataclasses import dataclass

from shapeform.results.layout import html, latex, text
from shapeform.results.layout.grid import Grid


@dataclass(frozen=True, repr=False)
class Document:
    """``str()`` or ``print`` gives text, a notebook shows HTML, and ``as_latex()`` gives LaTeX."""

    title: str
    grids: list[Grid]
    notes: list[str]

    def as_text(self) -> str:
        return text.render(self.title, self.grids, self.notes)

    def as_html(self) -> str:
        return html.render(self.title, self.grids, self.notes)

    def as_latex(self) -> str:
        return latex.render(self.title, self.grids, self.notes)

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def format_number(value: float, decimals: int = 4) -> str:
    """Format ``value`` with fixed ``decimals``, or significant digits if very small or large."""
    if math.isnan(value):
        return "n/a"
    if value and not 10.0 ** (2 - decimals) <= abs(value) < 10.0 ** (8 - decimals):
        return f"{value:.{max(decimals, 3)}g}"
    return f"{value + 0.0:.{decimals}f}"
