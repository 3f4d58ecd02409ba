"""Fan charts of several quantiles."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from shapeform.errors import ConfigError
from shapeform.results.analysis import Analysis, FitState
from shapeform.results.coefficients import CoefficientResults
from shapeform.results.plots import point_constraints
from shapeform.results.plots.canvas import (
    COLORS,
    Panel,
    add_panel_legend,
    draw_panels,
    sample_indices,
    style_axes,
)
from shapeform.results.plots.curves import draw_dotted
from shapeform.results.plots.levels import label_levels
from shapeform.results.plots.marginal import MarginalView, is_product_term
from shapeform.results.plots.time_axis import format_axis
from shapeform.results.plots.view import PlotOptions, TermView
from shapeform.results.terms import build_shaped_terms

_OPTIONS = PlotOptions("response", 0.05, False)
_MAX_PANELS = 9
_GRID_SIZE = 200


def plot_quantiles(levels: Mapping[float, FitState], ax: Any) -> Figure:
    """Plot the fits in ``levels``, keyed by quantile, on ``ax`` or a new figure."""
    panels = (_build_fans(levels) or _build_coefficient_panels(levels))[:_MAX_PANELS]
    if not panels:
        raise ConfigError("a plot of several quantiles needs a shaped term or a coefficient")
    return draw_panels(panels, ax)


def _build_fans(levels: Mapping[float, FitState]) -> list[Panel]:
    terms = {level: build_shaped_terms(state) for level, state in levels.items()}
    panels: list[Panel] = []
    for i, term in terms[min(levels)].items():
        views = {q: TermView(state, i, terms[q][i], _OPTIONS) for q, state in levels.items()}
        first, groups = views[min(views)], range(len(term.estimate.functions))
        for j in first.select_largest(range(len(term.names)), _MAX_PANELS):
            sections: Mapping[float, TermView] = views
            if all(map(is_product_term, views.values())):
                sections = {q: MarginalView.from_view(view, [j]) for q, view in views.items()}
            draw = _draw_factor_fan if first.is_factor(j) else _draw_fan
            panels += [partial(draw, sections, j, group) for group in groups]
    return panels


def _draw_fan(views: Mapping[float, TermView], j: int, group: int, axes: Any) -> None:
    first = views[min(views)]
    grid = first.build_grid(j, 2 if first.is_binary(j) else _GRID_SIZE)
    x = first.build_points({j: grid})
    fixed = [k for k in range(len(first.term.names)) if k != j]
    curves = [
        view.to_scale(view.clip_effects(view.predict_effects(x, group, [j], fixed)))[0]
        for view in views.values()
    ]
    interacting = {k for view in views.values() for k in view.find_interacting(j)}
    outside = first.mask_isolated(
        j, grid, first.is_extrapolated(x, group, [j, *sorted(interacting)])
    )
    for i in range(len(curves) // 2):
        lower, upper = curves[i], curves[-1 - i]
        axes.fill_between(grid, lower, upper, where=~outside, color=COLORS[0], alpha=0.12, lw=0)
    colors = colormaps["viridis"](np.linspace(0, 0.85, len(curves)))
    handles = []
    for curve, color in zip(curves, colors):
        supported = np.where(outside, np.nan, curve)
        handles += axes.plot(grid, supported, color=color, linewidth=1.8)
        draw_dotted(axes, grid, curve, outside, color)
    point_constraints.draw_constraints(axes, first, j)
    if isinstance(first.state, Analysis) and len(first.state.design.graph.predictors) == 1:
        _draw_data(first, first.state, j, axes)
    axes.set(xlabel=first.get_axis_label(j), ylabel=first.y_label)
    format_axis(axes.xaxis, first.term.types[j])
    style_axes(axes, first.format_title([j], fixed, first.format_level(group)))
    add_panel_legend(axes, handles, [f"quantile {level:g}" for level in views])


def _draw_factor_fan(views: Mapping[float, TermView], j: int, group: int, axes: Any) -> None:
    first = views[min(views)]
    x = first.build_points({j: np.arange(len(first.term.covariate_levels[j]))})
    values = np.array([v.to_scale(v.predict_effects(x, group, [j]))[0] for v in views.values()])
    values = values[:, label_levels(first, j, values, axes.xaxis)]
    axes.vlines(range(values.shape[1]), values[0], values[-1], color=COLORS[0], alpha=0.3)
    axes.set_prop_cycle(color=colormaps["viridis"](np.linspace(0, 0.85, len(values))))
    handles = axes.plot(values.T, "o", markersize=4)
    axes.set_ylabel(first.y_label)
    style_axes(axes, first.format_title([j], group=first.format_level(group)))
    add_panel_legend(axes, handles, [f"quantile {level:g}" for level in views])


def _draw_data(view: TermView, state: Analysis, j: int, axes: Any) -> None:
    """Scatter the training data, which match the curves only if there is no other predictor."""
    x, y = view.get_training_data()[:, j], state.sample.response
    indices = sample_indices(len(x))
    indices = indices[view.is_in_range(j, x[indices])]
    if not state.sample.inputs.offset.any():
        axes.scatter(x[indices], y[indices], s=6, color="0.5", alpha=0.5, linewidths=0)


def _build_coefficient_panels(levels: Mapping[float, FitState]) -> list[Panel]:
    tables = {level: CoefficientResults(state) for level, state in levels.items()}

    def draw_panel(name: str, axes: Any) -> None:
        lower, upper = np.array([t.conf_int(_OPTIONS.alpha).loc[name] for t in tables.values()]).T
        axes.fill_between(list(tables), lower, upper, color=COLORS[0], alpha=0.18, lw=0)
        axes.plot(list(tables), [t.params[name] for t in tables.values()], "o-", color=COLORS[0])
        axes.set(xlabel="quantile", ylabel="coefficient")
        style_axes(axes, name)

    return [partial(draw_panel, name) for name in tables[min(tables)].params.index]
