"""Iterated local search for the planes. Its budget counts moves, so a seed fixes the result."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.maxmin.descent import compute_deletion_costs, optimize_planes
from shapeform.terms.maxmin.moves import SearchState, propose_move
from shapeform.terms.maxmin.planes import Planes
from shapeform.terms.maxmin.task import SearchData

_MIN_PLANE_GAIN = 1e-9  # relative to the loss; a plane that gains less is redundant
_MSE_ATOL = 1e-20  # a smaller mean squared residual is rounding error
_MIN_PROGRESS = 2e-3  # relative to the cost; a move that gains less is a stall (empirical)
_TRIAL_STEPS, _FINAL_STEPS = 25, 200  # maximum iterations of a descent


@dataclass(frozen=True)
class SizeLimits:
    """The maximum group ``sizes`` (descending), the maximum ``total``, and a ``penalty``
    per plane.
    """

    sizes: tuple[int, ...]
    total: int
    penalty: float = 0.0


class PlaneSearch:
    """A search on ``data`` within ``limits``, which calls ``report_progress`` at each move."""

    def __init__(
        self,
        data: SearchData,
        limits: SizeLimits,
        rng: np.random.Generator,
        report_progress: Callable[[], object],
    ) -> None:
        self.data, self.limits, self.rng, self.report_progress = data, limits, rng, report_progress

    def run(self, start: Planes | None, moves: int, max_stalls: int | None = None) -> Planes:
        """Return the best planes in ``moves`` moves from ``start``; restart after
        ``max_stalls``.
        """
        data, limits = self.data, self.limits
        constant = np.zeros((1, len(data.x))), np.zeros(1, dtype=int)
        initial = data.standardize_planes(start) if start else None
        first = (initial.coefficients, initial.group) if initial else constant
        best = current = self._optimize(first[0], first[1], np.inf)
        use_max, use_min = len(limits.sizes) > 1, limits.sizes[0] > 1
        best_cost, stalls = self._compute_cost(current), 0
        for _ in range(moves if (use_max or use_min) and not data.is_constant else 0):
            if best.loss < _MSE_ATOL * len(data):
                break
            self.report_progress()
            # Metropolis acceptance of a slightly worse state escapes shallow local minima.
            temperature = len(data.x) * current.loss / len(data)
            target = self._compute_cost(current) + self.rng.exponential(temperature)
            trial = self._optimize(*propose_move(data, current, self.rng, use_max, use_min), target)
            stalls += 1
            if self._compute_cost(trial) < target:
                current = trial
                if self._compute_cost(trial) < best_cost * (1 - _MIN_PROGRESS):
                    best_cost, stalls = self._compute_cost(trial), 0
                best = min(best, trial, key=self._compute_cost)
            if max_stalls and stalls > max_stalls:
                current = self._optimize(*constant, np.inf)
                best_cost, stalls = self._compute_cost(current), 0
        best = self._optimize(best.planes, best.group, np.inf)
        return data.unstandardize_planes(Planes.from_labels(best.planes, best.group))

    def _compute_cost(self, state: SearchState) -> float:
        return state.loss + (self.limits.penalty + _MIN_PLANE_GAIN * state.loss) * len(state.planes)

    def _run_descent(self, planes: Array, group: Array, steps: int, target: float) -> SearchState:
        data, grouped = self.data, Planes.from_labels(planes, group)
        start = np.where(data.monotone_mask, grouped.coefficients.clip(0), grouped.coefficients)
        arrays, group = (data.x, data.y, data.nuisance_basis, data.stacked), grouped.group
        planes, loss, index, residual = optimize_planes(
            *arrays, start, group, data.monotone_mask, steps, target
        )
        return SearchState(planes, loss, index, residual, group)

    def _optimize(self, planes: Array, group: Array, target: float) -> SearchState:
        """Descend, deleting planes until the rest satisfy the limits and outweigh their penalty."""
        penalty, steps = self.limits.penalty, _TRIAL_STEPS if target < np.inf else _FINAL_STEPS
        state = self._run_descent(planes, group, steps, target - penalty * (len(planes) - 2))
        while state.loss + penalty * (len(state.planes) - 3) < target:
            kept, cost = self._select_deletion(state)
            if kept is None:
                return state
            max_iter = steps if cost > _MIN_PLANE_GAIN * state.loss else 0
            loss_target = target - penalty * (kept.sum() - 1)
            state = self._run_descent(state.planes[kept], state.group[kept], max_iter, loss_target)
        return SearchState(state.planes, np.inf, state.assignment, state.residual, state.group)

    def _select_deletion(self, state: SearchState) -> tuple[Array | None, float]:
        """Return the mask of planes kept by the next deletion (None for no deletion) and
        its cost.
        """
        limits, group = self.limits, state.group
        if len(group) == 1:
            return None, 0.0
        by_plane, by_group = compute_deletion_costs(
            self.data.x, state.planes, group, state.residual
        )
        sizes, penalty = np.bincount(group), limits.penalty + _MIN_PLANE_GAIN * state.loss
        plane, label = by_plane.argmin(), (by_group - penalty * sizes).argmin()
        if by_group[label] < penalty * sizes[label] or len(sizes) > len(limits.sizes):
            return group != label, by_group[label]
        if by_plane[plane] >= penalty:
            ranked = np.sort(sizes)[::-1]
            oversized = ranked[ranked > limits.sizes[: len(ranked)]]
            if len(oversized):
                plane = np.where(sizes[group] >= oversized[0], by_plane, np.inf).argmin()
            elif len(group) <= limits.total:
                return None, 0.0
            elif by_group[label] < by_plane[plane]:
                return group != label, by_group[label]
        return np.arange(len(group)) != plane, by_plane[plane]
