"""Marginal effects and inverse predictions of `Results`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from shapeform.errors import ConfigError, check_choice, translate_memory_error
from shapeform.estimation.pipeline import limit_blas_threads
from shapeform.formula.functions import get_input_columns
from shapeform.inference.inverse_prediction import tabulate_profiles
from shapeform.inference.marginal_effects import KINDS
from shapeform.results.analysis import get_scales, require_training_data
from shapeform.results.base import ResultsBase
from shapeform.results.scales import Scales


class MarginsResults(ResultsBase):
    """How the prediction changes along the columns of the data."""

    @translate_memory_error("these margins")
    def margins(
        self,
        wrt: Any = None,
        kind: str = "slope",
        at: dict[str, Any] | None = None,
        by: Any = None,
        average: bool = True,
        scale: str = "response",
        alpha: float = 0.05,
    ) -> pd.DataFrame:
        """Effects of the data's columns on the prediction, with intervals.

        Parameters
        ----------
        wrt : str, list or dict, optional
            Columns; all by default. ``{"x": (10, 20)}`` asks for the contrast from 10 to 20.
        kind : {"slope", "elasticity", "contrast", "ratio"}
            A factor, a two-valued column and a column under a step always get contrasts. A ratio
            is the odds, rate or hazard ratio of a contrast, and its average is a geometric mean.
        at : dict, optional
            Set these columns to each of these values, in all combinations, on every row.
        by : str or array, optional
            Average within groups: a column of the formula, or values for all the rows of the data.
        average : bool
            Average over the training rows, by their weights, or else give each row's effect.
        scale : {"response", "original", "link"}
            As in `predict`. Elasticities are always those of the response in original units.
            Ratios do not depend on it.
        """
        if by is not None and not average:
            raise ConfigError("by= averages within groups, so it needs average=True")
        check_choice("kind", kind, (*KINDS, "ratio"))
        scales, is_ratio = get_scales(self.state), kind == "ratio"
        scales.get_label(scale)
        analysis = require_training_data(self.state, "margins")
        measure = scales.ratio_name if is_ratio else ""
        margins = analysis.build_margins("link" if is_ratio else scale)
        groups = None if by is None else analysis.sample.get_groups(by)
        with limit_blas_threads():
            table = margins.tabulate(
                wrt, "contrast" if is_ratio else kind, at, groups, average, alpha
            )
        return _convert_to_ratios(table, scales, measure) if is_ratio else table

    def turning_points(
        self, wrt: str | None = None, alpha: float = 0.05, at: dict[str, Any] | None = None
    ) -> pd.DataFrame:
        """Local maxima and minima along ``wrt``; by default, the columns of univariate terms.

        Each level of ``by=`` has its rows. Other columns are at their medians, unless ``at`` sets them.
        """
        sources = [get_input_columns(*term.covariates) for term in self.graph.shaped]
        univariate = [columns[0].name for columns in sources if len(columns) == 1]
        fixed = at if isinstance(at, Mapping) else {}
        names = [wrt] if wrt else [name for name in dict.fromkeys(univariate) if name not in fixed]
        if not names:
            raise ConfigError("no shaped term has just one covariate to vary, so name a column")
        check_choice("covariate", names[0], [column.name for column in self.graph.predictors])
        margins = require_training_data(self.state, "turning_points").build_margins("link")
        return tabulate_profiles(margins, names, at, lambda curve: curve.find_turning_points(alpha))

    def crossings(
        self,
        wrt: str,
        level: float,
        scale: str = "response",
        alpha: float = 0.05,
        at: dict[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Where the prediction crosses a level along a column, such as the dose that affects half.

        Each level of ``by=`` has its rows. Other columns are at their medians, unless ``at`` sets them.
        """
        check_choice("covariate", wrt, [column.name for column in self.graph.predictors])
        if not isinstance(level, Real) or not np.isfinite(level):
            raise ConfigError(f"level must be a finite number, not {level!r}")
        get_scales(self.state).get_label(scale)
        margins = require_training_data(self.state, "crossings").build_margins(scale)
        return tabulate_profiles(
            margins, [wrt], at, lambda curve: curve.find_crossings(level, alpha)
        )


def _convert_to_ratios(table: pd.DataFrame, scales: Scales, measure: str) -> pd.DataFrame:
    """Convert ``table`` of contrasts in ``eta`` to ratios, with delta-method standard errors."""
    for name in table.columns.intersection(["effect", "spline_effect", "ci_lower", "ci_upper"]):
        table[name] = scales.compute_ratios(table[name].to_numpy())
    for name in table.columns.intersection(["std_err", "spline_std_err"]):
        table[name] *= scales.log_base * table[name.replace("std_err", "effect")]
    table.insert(table.columns.get_loc("kind") + 1, "measure", measure)
    return table
