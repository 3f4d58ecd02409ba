"""Plots of a fit."""

from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure

from shapeform.diagnostics.decomposition import get_label
from shapeform.errors import ConfigError, check_choice, format_suggestion
from shapeform.results.analysis import FitState
from shapeform.results.plots import calibration, caterpillar, components, diagnostics, ratios
from shapeform.results.plots.canvas import PANEL_INCHES, Panel, draw_panels
from shapeform.results.plots.levels import LEVEL_INCHES, MARGIN_INCHES
from shapeform.results.plots.view import PlotOptions, TermView
from shapeform.results.terms import build_random_terms, build_shaped_terms

__all__ = ["PlotOptions", "plot_fit"]

_COVARIATE_KINDS = ("curves", "slopes", "contour", "surface")
_DATA_KINDS = ("calibration", "lift")
KINDS = (*_COVARIATE_KINDS, "cells", "effects", "residuals", "path", "importances", *_DATA_KINDS)
_MAX_INCHES = 20  # of the only panel of a figure, which widens to name every level
_REQUIREMENTS = {
    "curves": "a shaped term",
    "slopes": "a shaped term without steps, of a covariate with more than two values",
    "contour": "a shaped term of two or more covariates",
    "surface": "a shaped term of two or more covariates",
    "cells": "a maxmin or unsmoothed joint term of two covariates",
    "effects": "a term re(...)",
    "path": "V=cv or a list of V",
}


def plot_fit(
    state: FitState,
    kind: str | None,
    index: int | None,
    ax: Any,
    options: PlotOptions,
    covariates: Any = None,
    data: Any = None,
    reference: Any = None,
) -> Figure:
    """Plot ``kind`` for the term of ``state`` at ``index``, or all terms, on ``ax`` or a new
    figure. ``covariates``, ``data`` and ``reference`` are those of `Results.plot`.
    """
    overview = kind is None
    graph = state.design.graph
    if covariates is not None and reference is not None:
        raise ConfigError("reference= names the covariates to draw, so leave out covariates=")
    if covariates is not None or reference is not None:
        kind = kind or "curves"
    if kind is None and graph.random and (index in graph.random or not graph.shaped):
        kind = "effects"
    kind = kind or ("curves" if graph.shaped else "residuals")
    check_choice("plot", kind, KINDS)
    for name, value, kinds in (
        ("covariates", covariates, _COVARIATE_KINDS),
        ("data", data, _DATA_KINDS),
        ("reference", reference, ("curves",)),
    ):
        if value is not None and kind not in kinds:
            raise ConfigError(f"{name}= is for the plots {', '.join(kinds)}, not {kind!r}")
    terms = build_shaped_terms(state).items()
    views = [TermView(state, i, term, options) for i, term in terms if index in (None, i)]
    panels: list[Panel]
    width = PANEL_INCHES
    if kind in _DATA_KINDS:
        panels = [calibration.build_panel(state, kind, data, options.alpha)]
    elif kind == "importances":
        panels = [components.build_importance_panel(state)]
    elif kind == "residuals":
        panels = diagnostics.build_residual_panels(state)
    elif kind == "effects":
        random = build_random_terms(state).items()
        pairs = [(t, j) for i, t in random if index in (None, i) for j in range(len(t.cov))]
        panels = [caterpillar.build_panel(term, options.alpha, j) for term, j in pairs]
    elif kind == "path":
        panels = [panel for view in views for panel in diagnostics.build_path_panels(view)]
    elif reference is not None:
        panels = ratios.build_panels(views, reference) if views else []
    elif covariates is not None:
        subsets = _find_subsets(views, covariates, is_pair=kind in ("contour", "surface"))
        panels = [p for view, axes in subsets for p in components.build_panels(view, kind, axes)]
        if len(panels) == 1:
            view, axes = subsets[0]
            count = max(len(view.term.covariate_levels.get(j, ())) for j in axes)
            width = max(
                width, min(MARGIN_INCHES * len(axes) + LEVEL_INCHES * (count + 1), _MAX_INCHES)
            )
    elif overview:
        panels = [p for view in views for p in components.build_overview(view, view is views[0])]
    else:
        panels = [panel for view in views for panel in components.build_default_panels(view, kind)]
    if not panels:
        raise ConfigError(f"the plot {kind!r} needs {_REQUIREMENTS[kind]}")
    return draw_panels(panels, ax, "3d" if kind == "surface" else None, width)


def _find_subsets(
    views: Sequence[TermView], covariates: Any, is_pair: bool
) -> list[tuple[TermView, list[int]]]:
    """Return the term and the covariate indices of each name or pair in ``covariates``.

    With ``is_pair`` every entry must be a pair, or ``covariates`` must be the two names of one.
    """
    indices = [_index_covariates(view) for view in views]
    known = [name for by_name in indices for name in by_name]

    def split_entry(entry: Any) -> list[Any]:
        if isinstance(entry, str) and entry not in known:
            return [name.strip() for name in entry.split(":")]
        return list(entry) if isinstance(entry, list | tuple) else [entry]

    is_single = isinstance(covariates, str) or not isinstance(covariates, Iterable)
    entries = list(map(split_entry, [covariates] if is_single else covariates))
    if not entries:
        raise ConfigError("covariates is empty; name a covariate, or leave the option out")
    if is_pair and list(map(len, entries)) == [1, 1]:
        entries = [entries[0] + entries[1]]
    subsets = []
    for names in entries:
        for name in names:
            if not isinstance(name, str) or name not in known:
                hint = format_suggestion(name, dict.fromkeys(known))
                raise ConfigError(f"covariates names {name!r}, which no shaped term has{hint}")
        matches = [
            (view, [by_name[name] for name in names])
            for view, by_name in zip(views, indices)
            if set(names) <= set(by_name)
        ]
        if not (matches and 1 + is_pair <= len(set(matches[0][1])) == len(names) <= 2):
            expected = "one covariate or " * (not is_pair) + "two covariates of one term"
            raise ConfigError(f"an entry of covariates must be {expected}, not {':'.join(names)!r}")
        subsets += matches
    return subsets


def _index_covariates(view: TermView) -> dict[str, int]:
    """Return the index of each covariate of ``view`` by its text, and by its only column's name."""
    nodes = list(enumerate(view.term.term.covariates))
    by_column = {get_label(node): j for j, node in reversed(nodes)}
    return by_column | {text: j for j, node in nodes for text in (node.caption, node.label)}
