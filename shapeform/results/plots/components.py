"""Choose the panels of a term's main effects and pairs, and draw the importances of columns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shapeform.errors import ConfigError
from shapeform.formula.graph import MANY_COVARIATES
from shapeform.results.analysis import FitState
from shapeform.results.contributions import ContributionResults, rank_components
from shapeform.results.plots import coefficients, curves, levels, maps
from shapeform.results.plots.canvas import COLORS, Panel, get_colors, style_axes, truncate_label
from shapeform.results.plots.lines import Section
from shapeform.results.plots.marginal import MarginalView, find_indicators, is_product_term
from shapeform.results.plots.view import TermView

_MAX_PANELS = 9
_MAX_BARS = 15
_MAX_NAME_LENGTH = 32
_MIN_PAIR_FRACTION = 0.005  # of a term's variance: a smaller pair gets no panel
_MISSING_OFFSET = 0.08  # of the marker for a missing value, relative to the range of the axis


def build_overview(view: TermView, has_importances: bool) -> list[Panel]:
    """Return the curves of ``view``, or its largest main effects and pairs if it has many.

    With ``has_importances`` the first panel ranks the columns, if there are many.
    """
    if coefficient_panels := coefficients.build_panels(view):
        return [*curves.build_panels(view, slopes=False), *coefficient_panels][:_MAX_PANELS]
    if not is_product_term(view) and (
        view.term.levels or not rank_components(view.state, view.term_index)
    ):
        return curves.build_panels(view, slopes=False)
    panels = [build_panels(view, "curves", subset)[0] for subset in _rank_subsets(view)]
    is_wide = is_product_term(view) and len(view.term.names) >= MANY_COVARIATES
    if has_importances and is_wide:
        panels.insert(0, build_importance_panel(view.state))
    return panels[:_MAX_PANELS]


def build_default_panels(view: TermView, kind: str) -> list[Panel]:
    """Return the panels of ``kind`` for the covariates of ``view`` with the largest effects."""
    is_univariate = kind in ("curves", "slopes")
    if not is_product_term(view):
        if kind == "slopes":
            return [*curves.build_panels(view, slopes=True), *coefficients.build_panels(view)]
        if is_univariate:
            return curves.build_panels(view, slopes=False)
        return maps.build_panels(view, kind)
    ranked = [subset[0] for subset in _rank_subsets(view) if len(subset) == 1]
    numeric = [j for j in ranked if not (view.is_factor(j) or view.is_binary(j))]
    if is_univariate:
        selected = sorted((numeric if kind == "slopes" else ranked)[:_MAX_PANELS])
        return [panel for j in selected for panel in build_panels(view, kind, [j])]
    pair = sorted((numeric if len(numeric) > 1 or kind == "surface" else ranked)[:2])
    return build_panels(view, kind, pair) if len(pair) == 2 and kind != "cells" else []


def build_panels(view: TermView, kind: str, subset: Sequence[int]) -> list[Panel]:
    """Return the panels of ``kind`` for ``view`` along the one or two covariates in ``subset``."""
    factors = [j for j in subset if view.is_factor(j)]
    if factors and kind in ("slopes", "surface"):
        raise ConfigError(
            f"the plot {kind!r} cannot show the factor {view.get_caption(factors[0])}"
        )
    if len(subset) == 1:
        if kind == "slopes" and (panels := coefficients.build_panels(view, subset)):
            return panels
        (j,) = subset
        indicator = find_indicators(view).get(j) if kind == "curves" else None
        if is_product_term(view):
            view = MarginalView.from_view(view, [j] if indicator is None else [j, indicator])
        if indicator is not None and not factors:
            return [partial(_draw_with_missing, view, j, indicator)]
        return [_build_section_panel(view, j, kind)]
    groups = range(len(view.term.estimate.functions))
    if is_product_term(view):
        view = MarginalView.from_view(view, subset)
        j, k = sorted(subset, key=lambda j: -_count_values(view, j))
        if kind != "surface" and _count_values(view, k) <= len(COLORS) and len(groups) == 1:
            return [_build_section_panel(view, j, kind)]
        if factors:
            j, k = (j, k) if view.is_factor(j) else (k, j)
            return [partial(levels.draw_heat_map, view, j, k, group) for group in groups]
    kind = "contour" if kind == "curves" else kind
    return [partial(maps.draw_panel, view, kind, list(subset), group) for group in groups]


def build_importance_panel(state: FitState) -> Panel:
    """Return a bar chart of the largest importances of ``state``."""
    importances = ContributionResults(state).get_importances()

    def draw_panel(axes: Any) -> None:
        largest = importances[:_MAX_BARS]
        names = [truncate_label(name, _MAX_NAME_LENGTH) for name in largest.index]
        axes.barh(range(len(largest)), largest, color=COLORS[0])
        axes.set_yticks(range(len(largest)), names, fontsize=9, parse_math=False, usetex=False)
        axes.invert_yaxis()
        axes.locator_params(axis="x", nbins=5)
        axes.set_xlabel("mean absolute Shapley value")
        suffix = f": top {len(largest)} of {len(importances):,} columns"
        style_axes(axes, "importance" + suffix * (len(largest) < len(importances)))

    return draw_panel


def _rank_subsets(view: TermView) -> list[tuple[int, ...]]:
    """Return each covariate and each notable pair of ``view``, by decreasing variance."""
    parts = view.state.component_sizes[view.term_index]
    threshold = _MIN_PAIR_FRACTION * sum(part.variance for part in parts)
    # The panel of a covariate also shows its missing-value indicator.
    owners = {indicator: j for j, indicator in find_indicators(view).items()}
    subsets: list[tuple[int, ...]] = []
    for part in parts:
        merged = tuple({owners.get(j, j) for j in part.axes})
        if len(merged) == 1:
            subsets.append(merged)
        elif len(part.axes) == 2 and part.variance > threshold:
            subsets.append(part.axes)
    return list(dict.fromkeys(subsets))


def _count_values(view: TermView, j: int) -> float:
    return view.count_levels(j) or (2 if view.is_binary(j) else np.inf)


def _build_section_panel(view: TermView, j: int, kind: str) -> Panel:
    if view.is_factor(j):
        return partial(levels.draw_effects, view, j)
    return partial(curves.draw_panel, view, j, kind == "slopes")


def _draw_with_missing(view: TermView, j: int, indicator: int, axes: Any) -> None:
    """Draw the curve of covariate ``j``, and beside it the effect of a missing value."""
    curves.draw_panel(view, j, False, axes)
    low, high = axes.get_xlim()
    ticks = [tick for tick in axes.get_xticks() if low <= tick <= axes.dataLim.x1]
    x = high + _MISSING_OFFSET * (high - low)
    # The covariate is at its median, which is the imputed value.
    lines = Section(view, indicator, []).compute_lines(slopes=False)
    for line, color in zip(lines, get_colors(len(lines))):
        axes.vlines(x, line.lower[1], line.upper[1], color=color, alpha=0.6)
        axes.plot(x, line.estimate[1], "o", color=color, markersize=4)
    axes.axvline(high, color="0.8", linewidth=0.8)
    axes.set_xticks(ticks)
    axes.set_xticks([x], ["missing"], minor=True, rotation=90, fontsize=8)
    axes.set_xlim(low, 2 * x - high)
