"""Diagnostic panels: residuals, and the cross-validation path of the bound ``V``."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import ndtri

from shapeform.arrays import Array
from shapeform.diagnostics.quantile_residuals import compute_quantile_residuals
from shapeform.results.analysis import FitState, get_scales, require_training_data
from shapeform.results.plots.canvas import COLORS, Panel, sample_indices, style_axes
from shapeform.results.plots.view import TermView
from shapeform.selection.variation_bound import Path

_BINS = 15


def build_residual_panels(state: FitState) -> list[Panel]:
    """Return the residual, scale-location and normal Q-Q panels of ``state``."""
    analysis = require_training_data(state, "the plot of residuals")
    loss, sample, fitted = state.metadata.loss, analysis.sample, analysis.fit.fitted
    randomized = compute_quantile_residuals(loss, sample, fitted, state.metadata.seed)
    if randomized:
        residual = randomized.values
    elif loss.quantile_level:
        residual = sample.response - fitted
    else:
        working = analysis.build_working_model()
        sqrt_weights = np.sqrt(working.weights / working.weights.mean())
        residual = (working.response - working.fitted) * sqrt_weights
    # Quantile residuals have unit variance under the model, so their slope shows overdispersion.
    label, slope = ("quantile residual", 1.0) if randomized else ("residual", residual.std())
    name = f"fitted {get_scales(state).get_label('link')}"
    return [
        partial(_draw_scatter, fitted, residual, name, label),
        partial(_draw_scatter, fitted, np.abs(residual), name, f"absolute {label}"),
        partial(_draw_qq, residual, slope, label),
    ]


def build_path_panels(view: TermView) -> list[Panel]:
    """Return the cross-validation panel of the term of ``view``, if it has one."""
    cv_path, title = view.term.cv_path, view.format_title(range(len(view.term.names)))
    return [partial(_draw_path, cv_path, title)] if cv_path else []


def _draw_scatter(x: Array, y: Array, xlabel: str, ylabel: str, axes: Any) -> None:
    rows, bins = sample_indices(len(x)), np.array_split(np.argsort(x), min(_BINS, len(x)))
    axes.scatter(x[rows], y[rows], 6, COLORS[0], alpha=0.4, linewidths=0)
    axes.plot([x[b].mean() for b in bins], [y[b].mean() for b in bins], color=COLORS[1])
    axes.set(xlabel=xlabel, ylabel=ylabel)
    style_axes(axes)


def _draw_qq(residual: Array, slope: float, label: str, axes: Any) -> None:
    normal = ndtri((np.arange(len(residual)) + 0.5) / len(residual))
    axes.plot(normal, np.sort(residual), ".", color=COLORS[0], markersize=3, rasterized=True)
    axes.axline((0, 0), slope=slope, color=COLORS[1])
    axes.set(xlabel="normal quantile", ylabel=label)
    style_axes(axes)


def _draw_path(path: Path, title: str, axes: Any) -> None:
    axes.plot(path.bounds, path.losses, ".-", color="0.5")
    sizes = 400 * path.shares
    axes.scatter(path.bounds, path.losses, sizes, COLORS[0], zorder=3)
    axes.set(xscale="log", xlabel="bound V", ylabel="held-out loss")
    axes.set_xticks(path.bounds, [f"{bound:.3g}" for bound in path.bounds], rotation=45)
    axes.minorticks_off()
    style_axes(axes, f"{title}\nthe area of a point is its share of the fit")
