"""Caterpillar plot: sorted random effects with their intervals."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtri

from shapeform.results.plots.canvas import COLORS, Panel, style_axes
from shapeform.results.terms import RandomTerm

_MAX_LABELS = 25  # more level labels would overlap
_MAX_LEVELS = 300  # with more levels, evenly spaced ranks are drawn


def build_panel(term: RandomTerm, alpha: float, index: int = 0) -> Panel:
    """Return a panel of the intercepts of ``term``, or of its slopes number ``index``, with
    ``1 - alpha`` intervals.
    """
    return partial(_draw_effects, term, index, alpha)


def _draw_effects(term: RandomTerm, index: int, alpha: float, axes: Any) -> None:
    table = term.table.iloc[:, 2 * index : 2 * index + 2]
    table = table.sort_values(table.columns[0], kind="stable")
    ranks = np.unique(np.linspace(0, len(table) - 1, _MAX_LEVELS).round().astype(int))
    effects, errors = table.iloc[ranks].to_numpy().T
    half_width = ndtri(1 - alpha / 2) * errors
    axes.axvline(0, color="0.6", linewidth=0.8)
    axes.hlines(ranks + 1, effects - half_width, effects + half_width, COLORS[0], alpha=0.4)
    axes.plot(effects, ranks + 1, ".", color=COLORS[0])
    axes.set_xlabel(f"slope in {term.cov.index[index]}" if index else "effect", parse_math=False)
    axes.set_ylabel("rank of the level")
    if len(table) <= _MAX_LABELS:
        levels = table.index.to_frame().astype(str).agg(":".join, axis=1)
        axes.set_yticks(ranks + 1, list(levels), parse_math=False)
        axes.set_ylabel("")
    style_axes(axes, term.label)
