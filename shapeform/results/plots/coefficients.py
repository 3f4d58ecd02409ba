"""Panels of varying coefficients: the slope of a covariate after ``;``, along one before it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from shapeform.arrays import Array
from shapeform.results.plots import curves
from shapeform.results.plots.canvas import Panel
from shapeform.results.plots.view import TermView
from shapeform.terms.smooth.sizing import has_varying_coefficients


def build_panels(view: TermView, covariates: Sequence[int] | None = None) -> list[Panel]:
    """Return a panel for each varying coefficient of ``view``, or for those of ``covariates``,
    along each covariate with which it varies.
    """
    term = view.term.term
    if not has_varying_coefficients(term):
        return []
    # The directions are those of the function, not of its coefficients.
    unshaped = replace(view.term, term=replace(term, direction=(0,) * len(term.x)))
    arguments = view.state, view.term_index, unshaped, replace(view.options, scale="link")
    pairs = dict.fromkeys((j, subset[-1]) for subset in term.interactions or () for j in subset)
    return [
        partial(_draw_panel, _CoefficientView(*arguments, k), j)
        for j, k in sorted(pairs, key=lambda pair: pair[::-1])
        if j < len(term.x) <= k and (covariates is None or k in covariates)
    ]


def _draw_panel(view: TermView, j: int, axes: Any) -> None:
    curves.draw_panel(view, j, False, axes)
    axes.axhline(0, color="0.5", linewidth=0.8, zorder=1)


@dataclass(frozen=True)
class _CoefficientView(TermView):
    """A `TermView` of the slope of the linear predictor in covariate ``k``.

    If another term has that covariate's line too, it is the change from the slope at the medians.
    """

    k: int

    has_centered_columns = is_centered = True

    def evaluate(self, x: Array, level: int) -> Array:
        return self._compute_slope(super().evaluate, x, level, self._is_identified)

    def build_matrix(self, x: Array, level: int) -> Array:
        return self._compute_slope(super().build_matrix, x, level, self._is_identified)

    def find_interacting(self, j: int) -> list[int]:
        triples = (s for s in self.term.term.interactions or () if {j, self.k} < set(s))
        return sorted({i for subset in triples for i in subset} - {j, self.k})

    def is_extrapolated(self, x: Array, level: int, covariates: Sequence[int]) -> Array:
        region = self.state.support.term_supports[self.term_index].regions[level]
        return region.is_outside(x, covariates)

    def clip_effects(self, effects: Array) -> Array:
        return effects

    @property
    def y_label(self) -> str:
        quantity = "slope" if self._is_identified else "change in the slope"
        return f"{quantity} of {self.response_label} in {self.get_caption(self.k)}"

    def format_title(
        self, plotted: Sequence[int], fixed: Sequence[int] = (), group: str = ""
    ) -> str:
        others = [j for j in range(len(self.term.term.x)) if j not in plotted]
        return super().format_title(plotted, others, group)

    def format_name(self, plotted: Sequence[int]) -> str:
        return f"coefficient of {self.get_caption(self.k)}"

    @cached_property
    def _is_identified(self) -> bool:
        matrix = self._compute_slope(super().build_matrix, self.get_quantile(0.5)[None], 0, True)
        return bool(self.state.covariance.is_identified(matrix).all())

    def _compute_slope(
        self, evaluate: Callable[[Array, int], Array], x: Array, level: int, is_absolute: bool
    ) -> Array:
        points, is_k = np.vstack([self.get_quantile(0.5), x]), np.arange(x.shape[1]) == self.k
        ends = self.quantiles[[0, -1], self.k]
        low, high = (evaluate(np.where(is_k, z, points), level) for z in ends)
        slopes = (high - low) / np.ptp(ends)
        return np.asarray(slopes[1:] if is_absolute else slopes[1:] - slopes[0])
