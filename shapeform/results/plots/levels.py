"""Panels along a factor covariate: an effect for each level, or a heat map with a second covariate."""

from typing import Any

import numpy as np

from shapeform.arrays import Array
from shapeform.results.plots.canvas import add_panel_legend, get_colors, style_axes, truncate_label
from shapeform.results.plots.lines import Line, Section
from shapeform.results.plots.time_axis import format_axis
from shapeform.results.plots.view import TermView

LEVEL_INCHES = 0.13  # along an axis, for one label
MARGIN_INCHES = 1.6  # of a panel, for its title, the other axis and a colorbar
_CHARACTER_INCHES = 0.09
_GRID_SIZE = 100
_DODGE = 0.5  # the spread of one level's markers, relative to the spacing of levels


def draw_effects(view: TermView, j: int, axes: Any) -> None:
    """Draw the effect and interval of each level of the factor ``j`` of ``view`` on ``axes``."""
    section = Section(view, j, view.find_interacting(j))
    draw_lines(section, section.compute_lines(slopes=False), axes)


def draw_lines(section: Section, lines: list[Line], axes: Any) -> None:
    """Draw the ``lines`` of ``section``, whose covariate is a factor, on ``axes``."""
    view, j = section.view, section.j
    codes = label_levels(view, j, np.array([line.estimate for line in lines]), axes.xaxis)
    handles = []
    for i, (line, color) in enumerate(zip(lines, get_colors(len(lines)))):
        x = np.arange(len(codes)) + _DODGE * ((i + 0.5) / len(lines) - 0.5)
        axes.vlines(x, line.lower[codes], line.upper[codes], color=color, alpha=0.6)
        handles += axes.plot(x, line.estimate[codes], "o", color=color, markersize=4)
    if view.is_centered:
        axes.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    axes.set_ylabel(view.y_label)
    style_axes(axes, view.format_title([j, *section.sliced], section.fixed))
    add_panel_legend(axes, handles, [line.label for line in lines])


def draw_heat_map(view: TermView, j: int, k: int, level: int, axes: Any) -> None:
    """Draw ``level`` of ``view`` over the factor ``j`` and covariate ``k`` on ``axes``."""
    columns, rows = (
        np.arange(len(view.term.covariate_levels[i]))
        if view.is_factor(i)
        else view.build_grid(i, _GRID_SIZE)
        for i in (j, k)
    )
    x = view.build_points(dict(zip((j, k), map(np.ravel, np.meshgrid(columns, rows)))))
    values = view.to_scale(view.predict_effects(x, level, [j, k]))[0].reshape(len(rows), -1)
    values = values[:, label_levels(view, j, values, axes.xaxis)]
    if view.is_factor(k):
        values = values[label_levels(view, k, values.T, axes.yaxis)]
        rows = np.arange(len(values))
    mesh = axes.pcolormesh(np.arange(values.shape[1]), rows, values)
    if not view.is_factor(k):
        axes.set_ylabel(view.get_axis_label(k))
        format_axis(axes.yaxis, view.term.types[k])
    axes.figure.colorbar(mesh, label=view.y_label)
    style_axes(axes, view.format_title([j, k], group=view.format_level(level)))


def label_levels(view: TermView, j: int, values: Array, axis: Any) -> Array:
    """Name the levels of the factor ``j`` at 0, 1, ... on ``axis``, and return their codes.

    They are sorted by their mean of ``values`` ``(any, level_count)``. If the axis cannot hold all,
    it shows those that differ most from the median level.
    """
    levels, axes = view.term.covariate_levels[j], axis.axes
    is_horizontal, grid = axis is axes.xaxis, axes.get_gridspec()
    width, height = axes.figure.bbox.size / axes.figure.dpi
    row_count, column_count = grid.get_geometry() if grid else (1, 1)
    inches = (width / column_count if is_horizontal else height / row_count) - MARGIN_INCHES
    deviations = np.abs(values - np.median(values, axis=1, keepdims=True)).max(axis=0)
    codes = np.sort(np.argsort(-deviations, kind="stable")[: max(int(inches / LEVEL_INCHES), 2)])
    if len(codes) > 2:
        codes = codes[np.argsort(values.mean(axis=0)[codes], kind="stable")]
    names = [truncate_label(view.format_value(j, code)) for code in codes]
    has_overlap = (max(map(len, names)) + 1) * len(names) * _CHARACTER_INCHES > inches
    style: dict[str, Any] = {"fontsize": 8} if has_overlap else {}
    if has_overlap and is_horizontal:
        rotation = 35 if 3 * LEVEL_INCHES * len(names) < inches else 90
        style |= {"rotation": rotation, "rotation_mode": "anchor", "ha": "right", "va": "center"}
    axis.set_ticks(range(len(codes)), names, parse_math=False, usetex=False, **style)
    (axes.set_xlim if is_horizontal else axes.set_ylim)(-0.5, len(codes) - 0.5)
    suffix = f"\n(the {len(codes)} most extreme of {len(levels):,} levels)"
    axis.set_label_text(view.get_caption(j) + suffix * (len(codes) < len(levels)))
    return codes
