"""The levels' curves of a ``pooled`` term, drawn behind its common curve."""

from typing import Any

import numpy as np

from shapeform.arrays import Array
from shapeform.data.deviations import get_deviation_bases
from shapeform.results.plots.canvas import COLORS
from shapeform.results.plots.lines import Line, Section
from shapeform.results.plots.view import TermView
from shapeform.results.terms import build_random_terms

_MAX_CURVES = 40  # with more levels, those at evenly spaced ranks of the mean deviation are drawn


def evaluate_deviations(view: TermView, x: Array, codes: Array) -> Array:
    """Return the deviations ``(row_count,)`` of the pooled term of ``view`` at its covariates ``x``
    and the level ``codes``. Those of other pooled terms are at their means.
    """
    design, j = view.state.design, get_random_index(view)
    deviation = list(design.graph.random.values())[j]
    columns = [
        basis.evaluate_columns({view.term_index: x})
        if basis.term_index == view.term_index
        else np.zeros((len(x), basis.size))
        for basis in get_deviation_bases(design.graph, deviation, design.states)
    ]
    return view.state.predictor.random[j].evaluate(codes, np.hstack(columns))


def get_random_index(view: TermView) -> int:
    """Return the index among the random terms of the deviations of the term of ``view``."""
    products: list[tuple] = [term.product for term in view.state.design.graph.random.values()]
    return products.index((view.term.term.pooled_by,))


def draw_levels(axes: Any, section: Section, line: Line, slopes: bool) -> dict[str, Any]:
    """Draw the levels' curves or ``slopes`` around the common ``line`` of ``section``, and return
    the legend's handles by label.
    """
    view, handles = section.view, {}
    table = list(build_random_terms(view.state).values())[get_random_index(view)].table
    codes, name = np.arange(len(table)), str(view.term.term.pooled_by)
    if len(codes) > _MAX_CURVES:
        ranks = np.linspace(0, len(codes) - 1, _MAX_CURVES).round().astype(int)
        codes = np.argsort(table["effect"].to_numpy(), kind="stable")[ranks]
    x = view.build_points({section.j: line.grid})
    common = view.predict_effects(x, 0, [section.j], section.interacting)
    common -= 0 if line.chord is None else line.chord
    for code in codes:
        effects = common + evaluate_deviations(view, x, np.full(len(x), code))
        change = view.to_scale(effects)[0] - view.to_scale(common)[0]
        y = line.estimate + (np.gradient(change, line.grid) if slopes else change)
        if len(table) < len(COLORS):
            label, style = f"{name} = {table.index[code]}", {"color": COLORS[1 + code]}
        else:
            count = f"{len(codes)} of {len(table):,}" if len(codes) < len(table) else len(codes)
            label, style = f"{count} levels of {name}", {"color": "0.45"}
        (handles[label],) = axes.plot(line.grid, y, linewidth=0.8, alpha=0.7, zorder=2, **style)
    return handles
