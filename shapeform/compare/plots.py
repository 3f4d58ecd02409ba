"""Plots of paired differences, and the two figures of "Totally Concave Regression", section 7."""

import math
import textwrap
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shapeform.compare.metrics import is_higher_better
from shapeform.results.plots.canvas import COLORS, add_legend, create_figure, style_axes

_WIDTH = 5.5  # inches; narrow enough to be read on a phone
_NAME_WIDTH = 20  # characters on a line
_MAX_CURVES = 9  # the maximum that the paper draws on one pair of axes
_PANEL_COLUMNS = 3
_MAX_EXTENT_RATIO = 10  # a larger ratio of maximum to median extent switches to a symlog axis


def plot_differences(
    scores: pd.DataFrame, summary: pd.DataFrame, paired: pd.DataFrame, metric: str
) -> Figure:
    """Plot ``paired`` differences from the first model of ``summary``, at one training fraction."""
    paired = paired.reindex(summary.index)
    positions = np.arange(len(paired))
    names = [textwrap.fill(name, _NAME_WIDTH) for name in paired.index]
    line_count = max(name.count("\n") + 1 for name in names)
    better = "higher" if is_higher_better(metric) else "lower"
    label = f"{metric} less that of the reference\n({better} is better)"
    with create_figure() as (figure, (axes,)):
        figure.set_size_inches(_WIDTH, 1.3 + len(names) * (0.1 + 0.17 * line_count))
        axes.axvline(0, color="0.6", linewidth=1)
        axes.hlines(positions, paired["lower"], paired["upper"], color=COLORS[0])
        axes.plot(paired["difference"], positions, "o", color=COLORS[0])
        for index, failed in enumerate(summary["failed"]):
            if failed or not index:
                note = f"failed on {failed:,} split(s)" if failed else "reference"
                axes.annotate(note, (0, index), (6, 0), textcoords="offset points", va="center")
        extent = paired[["difference", "lower", "upper"]].abs().max(axis=1)
        extent = extent[extent > 0]
        if extent.max() > _MAX_EXTENT_RATIO * extent.median():
            threshold = 10.0 ** round(math.log10(extent.median()))
            axes.set_xscale("symlog", linthresh=threshold)
            axes.xaxis.get_major_locator().set_params(numticks=8)
            axes.xaxis.set_major_formatter("{x:g}")
            label += f"\nlogarithmic beyond ±{threshold:g}"
        else:
            axes.locator_params(axis="x", nbins=5)
        axes.set_yticks(positions, names, parse_math=False, usetex=False)
        axes.set(xlabel=label, ylim=(len(names) - 0.5, -0.7))
        axes.grid(axis="y", color="0.93")
        axes.set_axisbelow(True)
        style_axes(axes, _format_train_size(scores))
    return figure


def plot_ranks(scores: pd.DataFrame, models: list[str], metric: str) -> Figure:
    """Plot the empirical CDF of each model's rank in ``scores`` at one training fraction."""
    positions = np.arange(1, len(models) + 1)
    curves = {}
    for name in models:
        model_ranks = scores.loc[scores["model"] == name, "rank"].to_numpy()
        curves[name] = (model_ranks[:, None] <= positions).mean(axis=0)
    xlabel, ylabel = f"rank by {metric}", "share of splits at this rank or better"
    title = _format_train_size(scores)
    if len(models) > _MAX_CURVES:
        return _plot_panels(pd.DataFrame(curves, positions), title, xlabel, ylabel)
    with create_figure(width=8) as (figure, (axes,)):
        for name, style in zip(models, _generate_styles()):
            axes.plot(positions, curves[name], **style)
        axes.set(xlabel=xlabel, ylabel=ylabel, xticks=positions, ylim=(0, 1.02), title=title)
        add_legend(figure, axes.lines, models)
    return figure


def _plot_panels(curves: pd.DataFrame, title: str, xlabel: str, ylabel: str) -> Figure:
    """Plot one panel per column of ``curves``, best first, with the other curves in gray."""
    order = curves.sum().sort_values(ascending=False, kind="stable").index
    with create_figure(len(order)) as (figure, panels):
        figure.set_size_inches(_WIDTH, 0.7 + 1.3 * math.ceil(len(order) / _PANEL_COLUMNS))
        for index, (axes, name) in enumerate(zip(panels, order)):
            axes.plot(curves.index, curves.drop(columns=name), color="0.85", linewidth=0.7)
            axes.plot(curves.index, curves[name], "o-", color=COLORS[0], markersize=3)
            axes.set(ylim=(-0.05, 1.05), yticks=[0, 0.5, 1])
            axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            axes.tick_params(labelleft=index % _PANEL_COLUMNS == 0)
            style_axes(axes, textwrap.fill(name, _NAME_WIDTH))
        figure.suptitle(title, fontsize=11)
        figure.supxlabel(xlabel, fontsize=10)
        figure.supylabel(ylabel, fontsize=10)
    return figure


def plot_win_rates(scores: pd.DataFrame, win_rates: pd.Series, models: list[str]) -> Figure:
    """Plot ``win_rates``, the fraction of splits that each of ``models`` wins, by training size."""
    sizes = scores.groupby("train")["n_train"].mean()
    with create_figure(width=8) as (figure, (axes,)):
        for name, style in zip(models, _generate_styles()):
            curve = win_rates.xs(name, level="model") if len(sizes) > 1 else win_rates[name]
            axes.plot(sizes, curve, **style)
        axes.set(xscale="log", xlabel="training rows")
        axes.set(ylabel="share of splits won", ylim=(-0.02, 1.02))
        axes.set_xticks(sizes, [f"{size:,.0f}" for size in sizes])
        axes.minorticks_off()
        add_legend(figure, axes.lines, models)
    return figure


def _format_train_size(scores: pd.DataFrame) -> str:
    return f"{scores['n_train'].mean():,.0f} training rows"


def _generate_styles() -> Any:
    colors = cycle(f"C{index}" for index in range(10))
    return ({"color": c, "marker": m, "markersize": 5} for c, m in zip(colors, cycle("os^vD<>")))
