"""Bivariate panels of a term: contours, a surface, or the partition by active plane."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib import colormaps, colors

from shapeform.arrays import Array
from shapeform.results.plots.canvas import Panel, sample_indices, style_axes
from shapeform.results.plots.time_axis import format_axis
from shapeform.results.plots.view import TermView

_GRAY = "0.92"
_GRID_SIZES = {"surface": 50, "contour": 150, "cells": 150}
_CONTOUR_COUNT = 14


def build_panels(view: TermView, kind: str) -> list[Panel]:
    """Return a panel of ``kind`` for each level of ``view``, over its two main covariates."""
    term = view.term
    planar = term.estimate.functions[0].assign_planes(term.estimate.ranges) is not None
    if len(term.names) < 2 or (kind == "cells" and not planar):
        return []
    pair = view.select_largest(range(max(len(term.term.x), 2)), 2)
    return [
        partial(draw_panel, view, kind, pair, level)
        for level in range(len(term.estimate.functions))
    ]


def draw_panel(view: TermView, kind: str, pair: list[int], level: int, axes: Any) -> None:
    """Draw ``kind`` for ``level`` of ``view`` over the covariate indices ``pair`` on ``axes``."""
    x1, x2 = np.meshgrid(*(view.build_grid(j, _GRID_SIZES[kind]) for j in pair))
    x = view.build_points(dict(zip(pair, (x1.ravel(), x2.ravel()))))
    interacting = {k for j in pair for k in view.find_interacting(j)}
    outside = view.is_extrapolated(x, level, [*pair, *interacting]).reshape(x1.shape)
    effects = view.predict_effects(x, level, pair, [k for k in range(x.shape[1]) if k not in pair])
    values = np.ma.array(view.to_scale(effects)[0].reshape(x1.shape), mask=outside)
    if kind == "surface":
        _draw_surface(axes, x1, x2, values)
        axes.set_zlabel(view.y_label)
    else:
        axes.set_facecolor(_GRAY)
        if kind == "cells":
            planes = np.reshape(
                np.asarray(view.term.estimate.functions[level].assign_planes(x)), x1.shape
            )
            # The stride gives adjacent planes different hues.
            axes.pcolormesh(x1, x2, np.ma.array(planes * 7 % 20, mask=outside), cmap="tab20")
        elif not outside.all():
            axes.figure.colorbar(axes.contourf(x1, x2, values, _CONTOUR_COUNT), label=view.y_label)
        rows = view.get_training_data(level)
        for j in pair:
            rows = rows[view.is_in_range(j, rows[:, j])]
        axes.scatter(*rows[sample_indices(len(rows))][:, pair].T, 3, "k", alpha=0.3, linewidths=0)
    for axis, j in zip((axes.xaxis, axes.yaxis), pair):
        axis.set_label_text(view.get_axis_label(j))
        format_axis(axis, view.term.types[j])
    fixed = [k for k in range(x.shape[1]) if k not in pair]
    style_axes(axes, view.format_title(pair, fixed, view.format_level(level)))


def _draw_surface(axes: Any, x1: Array, x2: Array, values: Any) -> None:
    facecolors = colormaps["viridis"].with_extremes(bad=_GRAY)(colors.Normalize()(values))
    axes.plot_surface(
        x1, x2, values.data, facecolors=facecolors, rstride=1, cstride=1, linewidth=0, shade=False
    )
    axes.set_box_aspect(None, zoom=0.85)
