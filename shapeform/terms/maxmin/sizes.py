"""Fit one block's planes, at the formula's sizes or at sizes selected by validation loss.

The search budgets are empirical: they trade the quality of the optimum against run time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from shapeform.formula import MaxMinSpec
from shapeform.terms.maxmin.planes import Planes
from shapeform.terms.maxmin.search import PlaneSearch, SizeLimits
from shapeform.terms.maxmin.segments import BreakpointSearch
from shapeform.terms.maxmin.signature import MAX_PLANES
from shapeform.terms.maxmin.task import SearchData
from shapeform.tolerances import OBJECTIVE_RTOL

MOVES = 600  # at fixed sizes; the other budgets are fractions of it
MAX_SELECTED_PLANES = 64  # when sizes are chosen
_MAX_STALLS = 150  # moves without improvement before a restart
_MAX_STALLED_SIZES = 5  # sizes without improvement before selection stops
_SEARCH_ROWS = 4_000
_MAX_GRID_SIZE = 6


@dataclass(frozen=True)
class PlaneFit:
    """Fitted ``planes`` and their size ``limits``: with one covariate, a number of pieces."""

    planes: Planes
    limits: SizeLimits | int


@dataclass(frozen=True)
class PlaneSelector:
    """Fits the planes of ``term`` with the generator ``rng``, calling ``report_progress``
    per move.
    """

    term: MaxMinSpec
    rng: np.random.Generator
    report_progress: Callable[[], object]

    @property
    def selects_sizes(self) -> bool:
        return self.term.pieces is None and None in (self.term.K, self.term.L)

    def fit_fixed_sizes(self, data: SearchData) -> PlaneFit:
        """Fit ``data`` at the sizes in the formula."""
        limits = self.term.pieces or self._make_limits(0.0, MAX_PLANES)
        return self.fit_planes(data, limits, None, 1.0)

    def fit_planes(
        self, data: SearchData, limits: SizeLimits | int, start: Planes | None, effort: float
    ) -> PlaneFit:
        """Fit ``data`` within ``limits`` from ``start``, with the fraction ``effort`` of
        the moves.
        """
        moves = int(MOVES * effort)
        if isinstance(limits, int):
            self.report_progress()
            return PlaneFit(BreakpointSearch(data).run(start, limits, moves, self.rng), limits)
        # Moves are evaluated on a subsample that is large enough to rank them.
        max_count = max(_SEARCH_ROWS, 25 * limits.total * len(data.x))
        if len(data) > 1.5 * max_count:
            subsample = data.draw_subsample(max_count, self.rng)
            search = PlaneSearch(subsample, limits, self.rng, self.report_progress)
            start, moves = search.run(start, moves, _MAX_STALLS), moves // 40
        search = PlaneSearch(data, limits, self.rng, self.report_progress)
        return PlaneFit(search.run(start, moves, _MAX_STALLS), limits)

    def select_sizes(self, data: SearchData, compute_loss: Callable[[Planes], float]) -> PlaneFit:
        """Return the fit to ``data`` whose sizes minimize the validation loss ``compute_loss``."""
        if self.term.select == "split":
            return min(self._fit_size_grid(data), key=lambda fit: compute_loss(fit.planes))
        univariate = len(data.x) == 2 and self.term.K is None and self.term.L is None
        best, min_loss, stalls = None, np.inf, 0
        for fit in self._fit_segment_path(data) if univariate else self._fit_penalty_path(data):
            loss, stalls = compute_loss(fit.planes), stalls + 1
            if best is None or loss < min_loss * (1 - OBJECTIVE_RTOL):
                best, min_loss, stalls = fit, loss, 0
            if stalls >= _MAX_STALLED_SIZES:
                break
        assert best is not None
        return best

    def refit(self, data: SearchData, fit: PlaneFit) -> PlaneFit:
        """Refit ``fit`` to ``data`` without increasing its size."""
        limits = fit.limits
        if isinstance(limits, SizeLimits):
            limits = replace(limits, total=len(fit.planes.coefficients), penalty=0.0)
        return self.fit_planes(
            data, limits, fit.planes, 0.07 if isinstance(limits, SizeLimits) else 0.2
        )

    def _make_limits(self, penalty: float, max_count: int) -> SizeLimits:
        K, L = self.term.K or max_count, self.term.L or max_count
        sizes = tuple(sorted(L, reverse=True)) if isinstance(L, tuple) else (L,) * K
        return SizeLimits(sizes, min(sum(sizes), max_count), penalty)

    def _fit_segment_path(self, data: SearchData) -> Iterator[PlaneFit]:
        fit = None
        for pieces in range(1, max(1, min(MAX_SELECTED_PLANES, len(data) // 2)) + 1):
            start = fit.planes if fit else None
            fit = self.fit_planes(data, pieces, start, min(0.07, 0.5 / pieces))
            yield fit

    def _fit_penalty_path(self, data: SearchData) -> Iterator[PlaneFit]:
        """Yield fits as the penalty per plane halves, until it is below the gain from noise."""
        width = len(data.x)
        max_count = max(1, min(MAX_SELECTED_PLANES, len(data) // (2 * width)))
        fit = self.fit_planes(data, self._make_limits(0.0, 1), None, 0)
        yield fit
        for penalty in data.compute_loss(fit.planes) / 25 / 2.0 ** np.arange(14):
            fit = self.fit_planes(data, self._make_limits(penalty, max_count), fit.planes, 0.065)
            yield fit
            noise = data.compute_loss(fit.planes) / len(data)
            if penalty < 2 * width * noise or len(fit.planes.coefficients) >= max_count:
                return

    def _fit_size_grid(self, data: SearchData) -> Iterator[PlaneFit]:
        """Yield a warm-started fit for every K and common L (Bagirov, Clausen and Kohler, 2009)."""
        term, fits = self.term, dict[tuple[int, int], Planes]()
        assert not isinstance(term.L, tuple)
        for K in [term.K] if term.K else range(1, _MAX_GRID_SIZE + 1):
            for L in [term.L] if term.L else range(1, _MAX_GRID_SIZE + 1):
                if not fits or K * L * len(data.x) <= len(data):
                    smaller = [fits[key] for key in ((K - 1, L), (K, L - 1)) if key in fits]
                    start = min(smaller, key=data.compute_loss, default=None)
                    fit = self.fit_planes(data, SizeLimits((L,) * K, K * L), start, 0.06)
                    fits[K, L] = fit.planes
                    yield fit
