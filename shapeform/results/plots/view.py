"""Evaluate a shaped term for plots: reference points, dominant effects and interactions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.design import get_group_key
from shapeform.data.frames import Values
from shapeform.data.imputation import is_missing_indicator
from shapeform.data.inversion import invert_expression
from shapeform.results.analysis import Analysis, FitState, compute_baseline, get_scales
from shapeform.results.plots.dependent_terms import DependentTerms
from shapeform.results.terms import ShapedTerm

_PROBE_COUNT = 128
_MIN_EFFECT = 0.05  # of a covariate's effect: a smaller interaction would draw parallel curves
_MAX_TAIL_RATIO = 20  # tail length over the central 90% range; longer tails are truncated
_CENTRAL_RANGE = (0.05, 0.95)
_MAX_SETTINGS = 3
_TITLE_WIDTH = 48


@dataclass(frozen=True)
class PlotOptions:
    scale: str
    alpha: float
    simultaneous: bool


@dataclass(frozen=True)
class TermView:
    """The ``term`` at ``term_index`` of ``state``, under ``options``. ``j`` indexes covariates."""

    state: FitState
    term_index: int
    term: ShapedTerm
    options: PlotOptions

    @property
    def quantiles(self) -> Array:
        """Evenly spaced training quantiles ``(quantile_count, covariate_count)``, from 0 to 1."""
        return self.state.support.term_supports[self.term_index].quantiles

    def get_caption(self, j: int) -> str:
        return self.term.term.covariates[j].caption

    def get_quantile(self, q: float) -> Array:
        """Return the training quantile ``q`` of each covariate ``(covariate_count,)``."""
        return self.quantiles[round(q * (len(self.quantiles) - 1))]

    def is_factor(self, j: int) -> bool:
        """Return whether covariate ``j`` holds the level codes of an unordered factor."""
        return j in self.term.covariate_levels

    def count_levels(self, j: int) -> int:
        """Return the level count of covariate ``j`` if each level is a slice, and otherwise 0."""
        return len(self.term.covariate_levels.get(j, ()))

    def is_binary(self, j: int) -> bool:
        """Return whether covariate ``j`` has at most two distinct values."""
        return len(np.unique(self.quantiles[:, j])) <= 2

    def build_grid(self, j: int, count: int) -> Array:
        """Return ``count`` uniform points over covariate ``j``, truncating outlying tails."""
        minimum, low, high, maximum = (self.get_quantile(q)[j] for q in (0, *_CENTRAL_RANGE, 1))
        width = high - low
        start = low - width if 0 < _MAX_TAIL_RATIO * width < low - minimum else minimum
        stop = high + width if 0 < _MAX_TAIL_RATIO * width < maximum - high else maximum
        return np.linspace(start, stop, count)

    def is_in_range(self, j: int, values: Array) -> Array:
        """Return the mask of ``values`` inside the plotted range of covariate ``j``."""
        start, stop = self.build_grid(j, 2)
        return (values >= start) & (values <= stop)

    def get_axis_label(self, j: int) -> str:
        """Return the name of covariate ``j``, with the limits of any truncated tail."""
        limits = self.quantiles[[0, -1], j]
        hidden = [
            self.term.types[j].format_value(x, ".4g") for x in limits[~self.is_in_range(j, limits)]
        ]
        name = self.get_caption(j)
        return f"{name} (data reach {' and '.join(hidden)})" if hidden else name

    def build_points(self, varied: dict[int, Array]) -> Array:
        """Return points ``(point_count, covariate_count)``: ``varied`` by index, else medians."""
        x = np.tile(self.get_quantile(0.5), (max(map(np.size, varied.values())), 1))
        for j, values in varied.items():
            x[:, j] = values
        return x

    def evaluate(self, x: Array, level: int) -> Array:
        """Evaluate ``level`` of the term at ``x`` ``(point_count, covariate_count)``."""
        return self.term.estimate(x, np.full(len(x), level))

    def build_matrix(self, x: Array, level: int) -> Array:
        """Return the model matrix of `evaluate`, with zeros in the columns of other terms."""
        codes = np.full(len(x), level)
        return self.state.covariance.basis.build_term_matrix(self.term_index, x, codes)

    @property
    def has_centered_columns(self) -> bool:
        """Whether `evaluate` and `build_matrix` need no centering."""
        return False

    def evaluate_other_terms(
        self, x: Array, level: int, axes: Sequence[int], fixed: Sequence[int]
    ) -> tuple[Array, Array]:
        """What other terms add to a prediction along the covariates ``axes``, and its matrix.

        They also follow the ``fixed`` covariates and the level of ``by=``.
        """
        columns, references = self._get_columns(x, level, axes, fixed)
        return DependentTerms(self.state, self.term_index).evaluate(columns | references, len(x))

    def predict_effects(
        self, x: Array, level: int, axes: Sequence[int], fixed: Sequence[int] = ()
    ) -> Array:
        """The term's values, plus those of `evaluate_other_terms`."""
        return self.evaluate(x, level) + self.evaluate_other_terms(x, level, axes, fixed)[0]

    def _get_columns(
        self, x: Array, level: int, axes: Sequence[int], fixed: Sequence[int]
    ) -> tuple[dict[str, Values], dict[str, Values]]:
        """The data columns that ``x`` and ``level`` determine, and reference values for others."""
        if self.is_centered:
            return {}, {}
        term, others = self.term.term, DependentTerms(self.state, self.term_index)
        inverted = {
            j: invert_expression(self.state.design, term.covariates[j], x[:, j])
            for j in [*fixed, *axes]
        }
        columns = others.get_level_column(term.by, get_group_key(term.by), level) if term.by else {}
        for column in inverted.values():
            columns |= column
        axis_columns = {name for j in axes for name in inverted[j]}
        return columns, others.get_reference_values(axis_columns, set(columns))

    def is_extrapolated(self, x: Array, level: int, covariates: Sequence[int]) -> Array:
        """Return the mask of rows of ``x`` outside the support of ``level`` in ``covariates``."""
        return self.state.support.is_outside_term(self.term_index, x, level, covariates)

    def mask_isolated(self, j: int, grid: Array, outside: Array) -> Array:
        """Extend the mask ``outside`` on ``grid`` to isolated segments in the tails of covariate
        ``j``, whose wide bands would dominate the plot.
        """
        segments = np.cumsum(outside)
        low, high = (self.get_quantile(q)[j] for q in _CENTRAL_RANGE)
        central = segments[~outside & (grid >= low) & (grid <= high)]
        return outside | ~np.isin(segments, central) if len(central) else outside

    def get_training_data(self, level: int | None = None) -> Array:
        """Return the training covariates ``(row_count, covariate_count)`` of ``level``, or of all
        levels. A loaded model has no rows.
        """
        if not isinstance(self.state, Analysis):
            return np.zeros((0, len(self.term.names)))
        inputs = self.state.sample.inputs
        x, codes = inputs.covariates[self.term_index], inputs.groups.get(self.term_index)
        return x if level is None or codes is None else x[codes == level]

    def select_largest(self, candidates: Sequence[int], count: int) -> list[int]:
        """Return the ``count`` ``candidates`` with the largest effects, in formula order."""
        if len(candidates) <= count:
            return list(candidates)
        sizes = {j: np.abs(self._compute_changes(self._probes[0], j)).mean() for j in candidates}
        return sorted(sorted(sizes, key=lambda j: -sizes[j])[:count])

    def find_interacting(self, j: int) -> list[int]:
        """Return the covariates that visibly interact with covariate ``j``, strongest first."""
        first, second = self._probes
        changes, sizes = self._compute_changes(first, j), {}
        for k in range(first.shape[1]):
            if k != j:
                varied = np.where(np.arange(first.shape[1]) == k, second, first)
                sizes[k] = np.abs(self._compute_changes(varied, j) - changes).mean()
        threshold = _MIN_EFFECT * np.abs(changes).mean() + np.spacing(self._scale) * _PROBE_COUNT
        return sorted((k for k in sizes if sizes[k] > threshold), key=lambda k: -sizes[k])

    @cached_property
    def mean_point(self) -> tuple[float, Array]:
        return compute_baseline(self.state)

    @property
    def random_codes(self) -> Array:
        """Level codes ``(1, factor_count)``: the complete-case level of indicators, else -1."""
        terms = self.state.design.graph.random.values()
        return np.array([[0 if is_missing_indicator(term) else -1 for term in terms]], dtype=int)

    @property
    def is_centered(self) -> bool:
        """Whether the plot shows the centered term instead of the prediction."""
        conditions = self.state.design.graph.constraints
        reads_fit = any(fit.slope_column is None for c in conditions for fit, _ in c.fits)
        return self.options.scale == "link" and not reads_fit

    @property
    def baseline(self) -> float:
        """The linear predictor where the term's effect is zero."""
        pairs = zip(self.state.predictor.random, self.random_codes.T)
        return self.mean_point[0] + sum(blup.evaluate(codes).item() for blup, codes in pairs)

    def clip_effects(self, effects: Array) -> Array:
        """Clip ``effects`` so that the prediction satisfies the constant bounds on the fit."""
        lower, upper = self.state.predictor.bounds
        return np.clip(effects, lower - self.baseline, upper - self.baseline)

    def to_scale(self, effects: Array) -> tuple[Array, Array]:
        """Return ``effects`` ``(point_count,)`` on the plot's scale, and the derivative."""
        if self.is_centered:
            return effects, np.ones(len(effects))
        return get_scales(self.state).compute_mean(self.baseline + effects, self.options.scale)

    @property
    def response_label(self) -> str:
        return get_scales(self.state).get_label(self.options.scale)

    @property
    def y_label(self) -> str:
        return f"{'effect on' if self.is_centered else 'predicted'} {self.response_label}"

    def format_value(self, j: int, value: float) -> str:
        if not self.is_factor(j):
            return self.term.types[j].format_value(value, ".4g")
        level = self.term.covariate_levels[j][round(value)]
        is_boolean = self.term.types[j].boolean and level in (0, 1)
        return str(bool(level) if is_boolean else level)

    def format_setting(self, j: int, value: float) -> str:
        return f"{self.get_caption(j)} = {self.format_value(j, value)}"

    def format_name(self, plotted: Sequence[int]) -> str:
        names = ", ".join(self.get_caption(j) for j in sorted(plotted))
        return shorten(f"{self.term.term.kind}({names})", _TITLE_WIDTH, placeholder="...)")

    def format_level(self, level: int) -> str:
        return f"{self.term.term.by} = {self.term.levels[level]}" if self.term.levels else ""

    def format_title(
        self, plotted: Sequence[int], fixed: Sequence[int] = (), group: str = ""
    ) -> str:
        """Return a title with the ``plotted`` covariates, the ``fixed`` values and ``group``."""
        settings = [self.format_setting(k, self.get_quantile(0.5)[k]) for k in sorted(fixed)]
        if len(fixed) > _MAX_SETTINGS or len(", ".join(settings)) > _TITLE_WIDTH:
            settings = ["the others' medians"]
        for name, values in self._get_columns(self.quantiles, 0, plotted, fixed)[1].items():
            value = "missing" if pd.isna(values[0]) else values[0]
            style = "" if isinstance(value, str) else ".4g"
            settings.append(
                f"{name} = {self.state.design.get_type(name).format_value(value, style)}"
            )
        if group:
            settings.append(group)
        name = self.format_name(plotted)
        suffix = f"at {', '.join(settings)}" if settings else ""
        separator = " " if len(name + suffix) < _TITLE_WIDTH else "\n"
        return (name + separator + suffix).strip()

    @cached_property
    def _probes(self) -> Array:
        """Two sets of points, with each covariate sampled independently from its quantiles."""
        indices = np.random.default_rng(0).integers(
            len(self.quantiles), size=(2, _PROBE_COUNT, self.quantiles.shape[1])
        )
        return self.quantiles[indices, np.arange(self.quantiles.shape[1])]

    @cached_property
    def _scale(self) -> float:
        return float(np.abs(self._evaluate_probes(self._probes[0])).max())

    def _evaluate_probes(self, x: Array) -> Array:
        return self.term.estimate(x, np.arange(len(x)) % len(self.term.estimate.functions))

    def _compute_changes(self, x: Array, j: int) -> Array:
        """The effects of moving one covariate to its values in the second set of probes."""
        varied = np.where(np.arange(x.shape[1]) == j, self._probes[1], x)
        return self._evaluate_probes(varied) - self._evaluate_probes(x)
