"""Draw the point equalities and constant bounds of ``subject to`` on a curve."""

from typing import Any

import numpy as np
from matplotlib.lines import Line2D

from shapeform.constraints.locations import get_location
from shapeform.formula.functions import get_input_columns
from shapeform.results.analysis import get_scales
from shapeform.results.plots.view import TermView


def draw_constraints(axes: Any, view: TermView, j: int) -> None:
    """Draw on ``axes`` the constant bounds, and the equalities that set only covariate ``j``."""
    if view.is_centered:  # constraints refer to the prediction
        return
    scales, scale = get_scales(view.state), view.options.scale
    bounds = np.array(view.state.predictor.bounds)
    for y in scales.compute_mean(bounds[np.isfinite(bounds)], scale)[0]:
        # A distant bound would flatten the curve, so it does not set the limits.
        line = Line2D([0, 1], [y, y], color="0.4", linestyle="--", linewidth=0.8)
        line.set_transform(axes.get_yaxis_transform())
        axes.add_artist(line)
    columns = {column.name for column in get_input_columns(view.term.term.covariates[j])}
    for constraint in view.state.design.graph.constraints:
        if not constraint.is_equality or constraint.coefficients or len(constraint.fits) > 1:
            continue
        ((fit, weight),) = constraint.fits
        x = get_location(view.state.design, view.term.term.covariates[j], fit)
        if x is not None and {setting.column.name for setting in constraint.settings} == columns:
            y = scales.compute_mean(np.array([constraint.rhs / weight]), scale)[0]
            axes.plot([x], y, "D", color="0.1", markersize=5, zorder=4)
