"""Calibration and lift charts: observed against predicted means, in bins of the prediction.

Under a log link an offset is an exposure, so both means are rates per unit of it.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from scipy.special import ndtri

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.data.expressions import Evaluator
from shapeform.data.factors import LevelIndex
from shapeform.data.frames import as_frame, select_columns
from shapeform.errors import ConfigError, DataError
from shapeform.formula.functions import get_input_columns
from shapeform.losses.ordinal import Ordinal
from shapeform.results.analysis import FitState, get_scales, require_training_data
from shapeform.results.plots.canvas import COLORS, Panel, add_panel_legend, style_axes
from shapeform.results.prediction import PredictionData, read_outcome_weights

_BIN_COUNT = 10


@dataclass(frozen=True)
class BinnedMeans:
    """The total ``weights``, the ``predicted`` and ``observed`` means, and the standard errors of
    the latter, each ``(bin_count,)``.
    """

    weights: Array
    predicted: Array
    observed: Array
    std_errors: Array

    @classmethod
    def from_rows(
        cls, bins: Array, predicted: Array, observed: Array, weights: Array, variances: Array | None
    ) -> Self:
        """Average the rows of each of ``bins``. ``variances`` are the model's, of ``weights *
        observed``; they keep a bin without events from seeming precise.
        """
        totals = np.bincount(bins, weights)
        means = [np.bincount(bins, weights * values) / totals for values in (predicted, observed)]
        squares = np.bincount(bins, (weights * (observed - predicted)) ** 2)
        if variances is not None:
            squares = np.fmax(squares, np.bincount(bins, variances))
        return cls(totals, means[0], means[1], np.sqrt(squares) / totals)


def build_panel(state: FitState, kind: str, data: Any, alpha: float) -> Panel:
    """Return the panel ``kind`` of ``state`` on ``data``, or on its training rows if that is None."""
    loss, scales = state.metadata.loss, get_scales(state)
    if loss.prediction_label or (kind == "lift" and loss.quantile_level):
        raise ConfigError(f"the plot {kind!r} needs a predicted mean, which loss={loss} lacks")
    inputs, observed, weights = _read_rows(state, kind, data)
    label, title = scales.get_label("response"), f"{kind} on {len(weights):,} "
    title += "training rows" if data is None else "rows"
    eta, variances = state.predictor(inputs), None
    if isinstance(loss, Ordinal):
        variances = weights * loss.compute_variance(eta)
    elif not loss.link.is_identity:
        with np.errstate(divide="ignore", invalid="ignore"):
            unit_variances = loss.link.mean(eta)[0] ** 2 / loss.compute_pearson_squares(
                0 * eta, eta
            )
        variances = state.statistics.scale * weights * unit_variances
    if loss.link.name == "log" and state.design.offset:
        exposure, label = np.exp(inputs.offset), f"rate of {label}"
        observed, weights = observed / exposure, weights * exposure
        eta = state.predictor(replace(inputs, offset=np.zeros(len(eta))))
    bins, critical = _assign_bins(eta, weights), ndtri(1 - alpha / 2)
    means = BinnedMeans.from_rows(bins, loss.link.mean(eta)[0], observed, weights, variances)
    if kind == "lift":
        is_ratio = bool(observed.min() >= 0 and observed.any()) and scales.log_transform is None
        return partial(_draw_lift, means, is_ratio, critical, label, title)
    x, labels = means.predicted, (f"predicted {label}", f"observed {label}")
    if level := loss.quantile_level:
        means = BinnedMeans.from_rows(
            bins, np.full(len(eta), level), observed <= eta, weights, None
        )
        labels = labels[0], "fraction at or below the prediction"
    return partial(_draw_calibration, means, x, critical, labels, title)


def _assign_bins(scores: Array, weights: Array) -> Array:
    """Return each row's bin of ``scores``. Bins have equal ``weights``, but ties share a bin."""
    inverse = np.unique(scores, return_inverse=True)[1]
    masses = np.bincount(inverse, weights) / weights.sum()
    bins = ((np.cumsum(masses) - masses / 2) * _BIN_COUNT).astype(int)
    return np.asarray(np.unique(bins, return_inverse=True)[1][inverse])


def _read_rows(state: FitState, kind: str, data: Any) -> tuple[Inputs, Array, Array]:
    """Return the inputs, response and weight of each complete row of ``data``."""
    if data is None:
        sample = require_training_data(state, f"the plot {kind!r} without data=").sample
        return sample.inputs, sample.response, sample.weights
    design, frame = state.design, as_frame(data)
    rows = PredictionData.from_design(design, frame, "nan")
    table = select_columns(frame, get_input_columns(design.graph.response), design.types)
    evaluator, loss = Evaluator(table, dict(design.states)), state.metadata.loss
    if isinstance(loss, Ordinal) and table.get_type(design.graph.response).order:
        index = LevelIndex(loss.classes.labels)
        codes = index.get_codes(evaluator.evaluate(design.graph.response))
        response = np.where(codes < 0, np.nan, loss.classes.values[codes.clip(0)])
    else:
        response = evaluator.evaluate_numeric(design.graph.response)
    weights = read_outcome_weights(state, frame, None)
    weights = (np.ones(len(frame)) if weights is None else weights)[rows.valid_rows]
    response = response[rows.valid_rows]
    mask = np.isfinite(response) & (weights > 0)
    if not mask.any():
        raise DataError("data has no row with both a response and a prediction")
    return rows.inputs.take(mask), response[mask], weights[mask]


def _draw_calibration(
    means: BinnedMeans, x: Array, critical: float, labels: tuple[str, str], title: str, axes: Any
) -> None:
    handles = _draw_observed(axes, x, means.observed, critical * means.std_errors)
    handles += axes.plot(x, means.predicted, "--", color="0.5", linewidth=1, zorder=1)
    axes.set(xlabel=labels[0], ylabel=labels[1])
    axes.locator_params(axis="x", nbins=6)
    style_axes(axes, title)
    add_panel_legend(axes, handles, ["observed", "perfect calibration"])


def _draw_lift(
    means: BinnedMeans, is_ratio: bool, critical: float, label: str, title: str, axes: Any
) -> None:
    percents = 100 * means.weights / means.weights.sum()
    x, overall = np.cumsum(percents) - percents / 2, percents @ means.observed / 100
    scale = overall if is_ratio else 1.0
    observed, half_widths = means.observed / scale, critical * means.std_errors / scale
    handles = _draw_observed(axes, x, observed, half_widths)
    handles += axes.plot(x, means.predicted / scale, ".-", color=COLORS[1], zorder=2)
    handles.append(axes.axhline(overall / scale, color="0.5", linestyle="--", linewidth=1))
    ylabel = f"{label}, relative to its mean" if is_ratio else label
    axes.set(xlabel=f"percentile of predicted {label}", ylabel=ylabel, xlim=(0, 100))
    style_axes(axes, title)
    add_panel_legend(axes, handles, ["observed", "predicted", "overall mean"])


def _draw_observed(axes: Any, x: Array, y: Array, half_widths: Array) -> list[Any]:
    axes.vlines(x, y - half_widths, y + half_widths, color=COLORS[0], alpha=0.6)
    return list(axes.plot(x, y, "o", color=COLORS[0], zorder=3))
