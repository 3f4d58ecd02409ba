"""Panels of odds, rate or hazard ratios along a covariate, relative to a reference value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker

from shapeform.arrays import Array
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table
from shapeform.errors import ConfigError, DataError, check_choice
from shapeform.formula.functions import get_input_columns
from shapeform.inference.perturbations import make_constant_column
from shapeform.results.analysis import get_scales
from shapeform.results.plots import curves, levels
from shapeform.results.plots.canvas import Panel, add_panel_legend
from shapeform.results.plots.lines import Line, Section
from shapeform.results.plots.marginal import MarginalView, is_product_term
from shapeform.results.plots.view import TermView

_MAX_LINEAR_RANGE = 3  # of the ratios on an axis with evenly spaced tick values


@dataclass(frozen=True)
class _RatioSection(Section):
    """The prediction's ratio to its value where covariate ``j`` is at ``reference``."""

    reference: float

    def _compute_line(self, label: str, level: int, fixed: dict[int, Array], slopes: bool) -> Line:
        view, grid = self.view, np.union1d(self._build_grid(), self.reference)
        x, index = view.build_points({self.j: grid} | fixed), grid.searchsorted(self.reference)
        others, matrix = view.evaluate_other_terms(x, level, [self.j], self.interacting)
        effects = view.clip_effects(view.evaluate(x, level) + others)
        matrix = matrix + view.build_matrix(x, level)
        effects, matrix = effects - effects[index], matrix - matrix[index]
        if not view.state.covariance.is_identified(matrix).all():
            raise DataError(f"the ratios along {view.get_caption(self.j)} are not identified")
        outside = view.is_extrapolated(x, level, [self.j, *self.interacting])
        outside = view.mask_isolated(self.j, grid, outside)
        margin = self._get_half_width(matrix, effects, np.zeros(len(grid)), outside)
        ratios = get_scales(view.state).compute_ratios(effects + np.outer([0, -1, 1], margin))
        return Line(label, grid, ratios[0], ratios[1], ratios[2], outside, None)


def build_panels(views: Sequence[TermView], reference: Any) -> list[Panel]:
    """Return a panel for each covariate of ``views`` that ``reference`` maps to a value."""
    if not isinstance(reference, Mapping) or not reference:
        raise ConfigError(
            f"reference must map covariates to values, as in {{'age': 50}}, not {reference!r}"
        )
    covariates = [(view, j) for view in views for j in range(len(view.term.names))]
    names = [_list_names(view, j) for view, j in covariates]
    panels: list[Panel] = []
    for name, value in reference.items():
        check_choice("covariate of a shaped term", name, dict.fromkeys(chain(*names)))
        view, j = next(pair for pair, known in zip(covariates, names) if name in known)
        # Off the link scale, a view follows the covariate through the other terms too.
        view = replace(view, options=replace(view.options, scale="response"))
        view = MarginalView.from_view(view, [j]) if is_product_term(view) else view
        encoded, ratio_name = _encode_value(view, j, name, value), get_scales(view.state).ratio_name
        section = _RatioSection(view, j, view.find_interacting(j), encoded)
        label = f"{ratio_name} relative to {name} = {value}"
        panels.append(partial(_draw_panel, section, section.compute_lines(slopes=False), label))
    return panels


def _list_names(view: TermView, j: int) -> list[str]:
    """Return the name of the only column of covariate ``j``, if it has one, and its text."""
    node = view.term.term.covariates[j]
    columns = [column.name for column in get_input_columns(node)]
    return [*columns[: len(columns) == 1], node.caption]


def _encode_value(view: TermView, j: int, name: str, value: Any) -> float:
    """Return covariate ``j`` of ``view`` where the column or covariate ``name`` has ``value``."""
    design, node = view.state.design, view.term.term.covariates[j]
    if known := design.get_covariate_levels(node):
        labels = [view.format_value(j, code) for code in range(len(known))]
        if value in known:
            return known.index(value)
        check_choice(f"level of {name}", str(value), labels)
        return labels.index(str(value))
    is_column = name in design.types
    column = make_constant_column(design.get_type(name).encode_value(value, name), 1)
    if isinstance(column, pd.Categorical) and not is_column:
        raise ConfigError(f"the reference of {name} must be a number, not {value!r}")
    table = Table({name: column}, pd.Index(["reference"]), design.types)
    evaluator = Evaluator(table, design.states, design.fills)
    return float((evaluator.evaluate_finite(node) if is_column else column)[0])


def _draw_panel(section: _RatioSection, lines: list[Line], label: str, axes: Any) -> None:
    view = section.view
    axes.set_yscale("log")
    if view.is_factor(section.j):
        levels.draw_lines(section, lines, axes)
    else:
        handles = curves.draw_lines(section, lines, axes)
        axes.plot([section.reference], [1], "D", color="0.1", markersize=5, zorder=4)
        add_panel_legend(axes, handles, [line.label for line in lines])
    axes.axhline(1, color="0.5", linewidth=0.8, zorder=1)
    axes.set_ylabel(label)
    low, high = axes.get_ylim()
    is_narrow = high < _MAX_LINEAR_RANGE * low
    subs = (1, 2, 5) if high < _MAX_LINEAR_RANGE**6 * low else (1,)
    axes.yaxis.set_major_locator(
        ticker.AutoLocator() if is_narrow else ticker.LogLocator(subs=subs)
    )
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_locator(ticker.NullLocator())
