"""Figures that render user strings literally and that a notebook displays once."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.text import Text

from shapeform.arrays import Array
from shapeform.errors import ConfigError

# The Okabe-Ito palette, which is colorblind-safe.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
PANEL_INCHES = 5.0
_MAX_POINTS = 3_000
_MAX_LEGEND_ENTRIES = 12
_LEGEND_WIDTH, _HANDLE_WIDTH = 57, 6  # in characters: of a row, and of an entry without its name
_LEGEND_FONT_SIZE = 9
_LEGEND_OFFSET_RATIO = 1.06  # text is measured at one resolution, and may be saved at another

Panel = Callable[[Any], None]


class NotebookFigure(Figure):
    """A figure that closes on display, since a notebook also displays every open figure."""

    def _repr_mimebundle_(self, **_: Any) -> None:
        """IPython calls this before it shows the figure in its usual way."""
        if plt.get_backend().endswith("inline"):
            plt.close(self)


@contextmanager
def create_figure(
    panels: int = 1, width: float = PANEL_INCHES, projection: str | None = None
) -> Iterator[tuple[Figure, list[Any]]]:
    """Yield a figure and ``panels`` axes of ``width`` inches, up to three per row, without
    mathtext.
    """
    ncols = 2 if panels == 4 else min(panels, 3)
    nrows = math.ceil(panels / ncols)
    size = (width * ncols, 4 * nrows)
    figure = plt.figure(figsize=size, layout="constrained", FigureClass=NotebookFigure)
    axes = [figure.add_subplot(nrows, ncols, i + 1, projection=projection) for i in range(panels)]
    yield figure, axes
    _disable_mathtext(figure)


@contextmanager
def use_axes(ax: Any, panels: int, projection: str | None) -> Iterator[tuple[Figure, list[Any]]]:
    """Yield the figure of ``ax`` and its first ``panels`` axes; others are unchanged."""
    axes = list(np.ravel(ax))
    if not all(isinstance(subplot, Axes) for subplot in axes):
        raise ConfigError(f"ax must be matplotlib axes or a list of them, not {type(ax).__name__}")
    if len(axes) < panels:
        raise ConfigError(
            f"this plot has {panels} panels, so ax needs {panels} axes, not {len(axes)}"
        )
    axes = axes[:panels]
    if any((subplot.name == "3d") != (projection == "3d") for subplot in axes):
        raise ConfigError("a surface needs axes made with projection='3d', and no other plot does")
    figure = axes[0].figure.figure  # the first may be a subfigure
    existing = set(figure.axes)
    yield figure, axes
    for subplot in {*axes, *(set(figure.axes) - existing)}:  # a colorbar adds axes
        _disable_mathtext(subplot)


def draw_panels(
    panels: Sequence[Panel], ax: Any, projection: str | None = None, width: float = PANEL_INCHES
) -> Figure:
    """Draw ``panels`` on ``ax``, or else on new axes of ``width`` inches with ``projection``."""
    count = len(panels)
    scope = (
        create_figure(count, width, projection) if ax is None else use_axes(ax, count, projection)
    )
    with scope as (figure, axes):
        for panel, subplot in zip(panels, axes):
            panel(subplot)
    return figure


def style_axes(axes: Any, title: str = "") -> None:
    """Remove the top and right spines of ``axes`` and set its ``title``."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, fontsize=11)


def sample_indices(count: int, max_count: int = _MAX_POINTS) -> Array:
    """Return a reproducible sample of at most ``max_count`` indices below ``count``."""
    return np.random.default_rng(0).permutation(count)[:max_count]


def add_legend(figure: Figure, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend of ``handles`` and ``names`` to the right of ``figure``."""
    # Labels are set afterwards because matplotlib hides those that start with an underscore.
    box = figure.legend(handles, ["name"] * len(names), loc="outside right center", frameon=False)
    for text, name in zip(box.get_texts(), names):
        text.set_text(name)


def add_panel_legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    """Add a legend of ``handles`` and ``names`` under the x label of ``axes``, where it can cover
    no curve. A single entry needs none, and too many would be unreadable.
    """
    if not 1 < len(names) <= _MAX_LEGEND_ENTRIES:
        return
    widths = [len(name) + _HANDLE_WIDTH for name in names]
    ncols = len(names) if sum(widths) <= _LEGEND_WIDTH else max(_LEGEND_WIDTH // max(widths), 1)
    _disable_mathtext(axes)  # measuring the axis lays out its label
    points = (axes.bbox.y0 - axes.xaxis.get_tightbbox().y0) * 72 / axes.figure.dpi
    # The space keeps matplotlib from hiding a name that starts with an underscore.
    axes.legend(
        handles,
        [f" {name}" for name in names],
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=ncols,
        fontsize=_LEGEND_FONT_SIZE,
        frameon=False,
        borderaxespad=_LEGEND_OFFSET_RATIO * points / _LEGEND_FONT_SIZE,
        labelspacing=0.3,
        columnspacing=1,
        handlelength=1.5,
        handletextpad=0.2,
    )


def get_colors(count: int) -> list[Any]:
    """Return a color for each of ``count`` ordered curves."""
    if count > len(COLORS):
        return list(colormaps["viridis"](np.linspace(0, 0.9, count)))
    blue, red, green = COLORS[:3]
    return [blue, green, red] if count == 3 else list(COLORS[:count])  # from cold to warm


def truncate_label(text: str, max_length: int = 24) -> str:
    """Return ``text``, with an ellipsis for its middle if it exceeds ``max_length``."""
    half = (max_length - 1) // 2
    return (
        text if len(text) <= max_length else f"{text[:half]}\N{HORIZONTAL ELLIPSIS}{text[-half:]}"
    )


def _disable_mathtext(artist: Artist) -> None:
    for text in _find_labels(artist):
        text.set_usetex(False)
        if "$" in text.get_text():
            text.set_parse_math(False)


def _find_labels(artist: Artist) -> set[Text]:
    """Return all text in ``artist`` except tick labels, which may use mathtext."""
    labels = set(artist.findobj(Text))
    for axis in artist.findobj(Axis):
        labels -= set(axis.findobj(Text)) - {axis.label}
    return labels
