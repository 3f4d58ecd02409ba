"""Panels of a term's curves or slopes, one for each covariate."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from shapeform.arrays import Array
from shapeform.results.analysis import Analysis
from shapeform.results.plots import point_constraints, pooled
from shapeform.results.plots.canvas import (
    COLORS,
    Panel,
    add_panel_legend,
    get_colors,
    sample_indices,
    style_axes,
)
from shapeform.results.plots.lines import Line, Section
from shapeform.results.plots.time_axis import format_axis
from shapeform.results.plots.view import TermView

_MAX_PANELS = 9
_MAX_RUG_TICKS = 500
_MAX_X_LABELS = 6  # more long tick labels would overlap
_TAIL_FRACTION = 0.005  # of partial residuals, on each side, that may be outside the y limits
_DODGE = 0.06  # marker offset, relative to the spacing of a binary covariate's values


def build_panels(view: TermView, slopes: bool) -> list[Panel]:
    """Return the panels of the term of ``view``: its curves, or with ``slopes`` its derivatives."""
    term = view.term.term
    if slopes and term.traits.is_piecewise_constant and not term.smooth:
        return []
    # A covariate after the semicolon shows in the slices of the others, if it may interact.
    covariates = range(len(term.x if term.s > 1 else term.covariates))
    candidates = [j for j in covariates if not (slopes and view.is_binary(j))]
    return [
        partial(draw_panel, view, j, slopes) for j in view.select_largest(candidates, _MAX_PANELS)
    ]


def draw_panel(view: TermView, j: int, slopes: bool, axes: Any) -> None:
    """Draw the term of ``view``, or its ``slopes``, along covariate ``j`` on ``axes``."""
    section = Section(view, j, view.find_interacting(j))
    lines = section.compute_lines(slopes)
    handles = draw_lines(section, lines, axes)
    if slopes:
        axes.axhline(0, color="0.5", linewidth=0.8, zorder=1)
    elif len(view.term.names) == 1 and not view.is_binary(j):
        _draw_partial_residuals(axes, view, lines)
        _draw_knots(axes, view, lines, get_colors(len(lines)))
    if not slopes and all(line.chord is None for line in lines):
        point_constraints.draw_constraints(axes, view, j)
    quantity = f"slope of {view.response_label}" if slopes else view.y_label
    if any(line.chord is not None for line in lines):
        quantity = "curvature only: the slope is not identified"
    axes.set_ylabel(quantity)
    labels = [line.label for line in lines]
    if view.term.term.pooled_by:
        levels = pooled.draw_levels(axes, section, lines[0], slopes)
        handles, labels = [*handles, *levels.values()], ["common curve", *levels]
    add_panel_legend(axes, handles, labels)


def draw_lines(section: Section, lines: list[Line], axes: Any) -> list[Line2D]:
    """Draw the ``lines`` of ``section`` with a rug, x axis and title, and return their handles."""
    view, j, handles = section.view, section.j, []
    for i, (line, color) in enumerate(zip(lines, get_colors(len(lines)))):
        if view.is_binary(j):
            handles.append(_draw_markers(axes, line, color, i - (len(lines) - 1) / 2))
        else:
            handles.append(_draw_curve(axes, line, color, banded=len(lines) <= len(COLORS)))
    if not view.is_binary(j):
        values = view.get_training_data()[:, j]
        _draw_rug(axes, values[view.is_in_range(j, values)])
        axes.locator_params(axis="x", nbins=_MAX_X_LABELS)
    axes.set_xlabel(view.get_axis_label(j))
    format_axis(axes.xaxis, view.term.types[j])
    style_axes(axes, view.format_title([j, *section.sliced], section.fixed))
    return handles


def _draw_curve(axes: Any, line: Line, color: Any, banded: bool) -> Line2D:
    supported = np.where(line.extrapolated, np.nan, line.estimate)
    (handle,) = axes.plot(line.grid, supported, color=color, linewidth=2, zorder=3)
    if banded:
        axes.fill_between(
            line.grid,
            line.lower,
            line.upper,
            where=~line.extrapolated,
            color=color,
            alpha=0.18,
            lw=0,
        )
    draw_dotted(axes, line.grid, line.estimate, line.extrapolated, color)
    return handle


def draw_dotted(axes: Any, grid: Array, y: Array, extrapolated: Array, color: Any) -> None:
    """Draw ``y`` against ``grid`` ``(point_count,)`` dotted; a solid line covers all but the
    ``extrapolated`` points.
    """
    dotted = Line2D(grid, y, color=color, linestyle=":", linewidth=1.2)
    # An extrapolated curve may diverge, so it sets the limits only if nothing else does.
    add = axes.add_line if extrapolated.all() else axes.add_artist
    add(dotted)
    axes.update_datalim(np.column_stack([grid, y]), updatey=False)
    axes.autoscale_view()


def _draw_markers(axes: Any, line: Line, color: Any, shift: float) -> Line2D:
    spacing = np.ptp(line.grid) or 1.0
    x = line.grid + shift * _DODGE * spacing
    axes.vlines(x, line.lower, line.upper, color=color, linewidth=2)
    (handle,) = axes.plot(x, line.estimate, "o", color=color)
    axes.set(xticks=line.grid, xlim=(line.grid[0] - spacing / 2, line.grid[1] + spacing / 2))
    return handle


def _draw_rug(axes: Any, values: Array) -> None:
    ticks = values[sample_indices(len(values), _MAX_RUG_TICKS)]
    style = {"color": "0.2", "alpha": 0.35, "linewidth": 0.6}
    if len(ticks):
        axes.vlines(ticks, 0, 0.025, transform=axes.get_xaxis_transform(), **style)


def _draw_partial_residuals(axes: Any, view: TermView, lines: list[Line]) -> None:
    state = view.state
    # Under other losses the working residuals would dominate the y range.
    if not isinstance(state, Analysis) or not state.metadata.loss.is_quadratic:
        return
    rows = sample_indices(len(state.sample))
    inputs = state.sample.inputs.take(rows)
    x, codes = inputs.covariates[view.term_index], inputs.groups.get(view.term_index)
    effects = view.term.estimate(x, codes) + (state.sample.response - state.fit.fitted)[rows]
    if view.term.term.pooled_by:
        effects += pooled.evaluate_deviations(
            view, x, inputs.random[:, pooled.get_random_index(view)]
        )
    for level, line in enumerate(lines):
        in_level = True if codes is None else codes == level
        effects += in_level * view.evaluate_other_terms(x, level, [0], [])[0]
        if line.chord is not None:
            effects -= in_level * np.interp(x[:, 0], line.grid, line.chord)
    y = view.to_scale(effects)[0]
    # A few outliers would flatten the curve, so they do not set the limits.
    limits = axes.dataLim.frozen()
    axes.scatter(x[:, 0], y, 7, "0.6", alpha=0.4, linewidths=0, zorder=0)
    axes.dataLim.set(limits)
    y_range = np.quantile(y, [_TAIL_FRACTION, 1 - _TAIL_FRACTION], method="nearest")
    axes.update_datalim(np.column_stack([y_range, y_range]), updatex=False)


def _draw_knots(axes: Any, view: TermView, lines: list[Line], colors: list[Any]) -> None:
    for level, (line, color) in enumerate(zip(lines, colors)):
        knots = view.term.estimate.functions[level].get_breakpoints()
        knots = knots[(knots > line.grid[0]) & (knots < line.grid[-1])]
        if len(knots):
            effects = view.predict_effects(knots[:, None], level, [0])
            if line.chord is not None:
                effects = effects - np.interp(knots, line.grid, line.chord)
            axes.plot(knots, view.to_scale(effects)[0], "o", color=color, markersize=4)
