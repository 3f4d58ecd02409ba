"""Find the optimal mode or inflection point of unimodal and sigmoid terms by branch and bound.

Each candidate is a convex program. A range of candidates shares the sign constraints outside it, so
the fit under only those is a lower bound. If candidate 4 of 0 to 9 has objective 10, and the ranges
0 to 3 and 5 to 9 have bounds 12 and 11, then three fits prove that 4 is optimal.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shapeform import progress
from shapeform.arrays import Array
from shapeform.constraints.infeasibility import InfeasibleError, make_infeasibility_error
from shapeform.design.bound_model import BoundModel
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import SolveError
from shapeform.selection.maxmin_planes import Replicate
from shapeform.solvers.kkt import certify_solutions
from shapeform.terms.smooth.modes import ModeBlock

_OBJECTIVE_RTOL = 1e-8  # a smaller relative decrease is within the certificate's tolerance
# The combinations of several curves' candidates grow exponentially, so their search has a limit.
_MAX_JOINT_FITS = 300

Ranges = dict[str, range]
Solver = Callable[[Sequence[Replicate]], list[EnsembleMember]]


def select_modes(
    replicates: Sequence[Replicate], solve: Solver
) -> tuple[Sequence[Replicate], bool]:
    """Return ``replicates`` with fixed modes, and whether ``solve`` proved these optimal.

    All ensemble members share the modes, since a mean of unimodal curves can be bimodal.
    """
    model = replicates[0].model
    blocks = {n: t.block for n, t in model.layouts.items() if isinstance(t.block, ModeBlock)}
    if not blocks:
        return replicates, True
    full_ranges = {name: block.candidates for name, block in blocks.items()}
    search = _BranchAndBound(replicates, solve, blocks, full_ranges)
    search.search_sequentially()
    complete = len(blocks) == 1 or _is_separable(model) or search.search_jointly(full_ranges)
    if search.is_feasible:
        return search.restrict_modes(search.best), complete
    if complete:
        raise make_infeasibility_error(model, range(len(model.constraints)))
    raise SolveError(
        f"no turning points that meet the conditions were found in {_MAX_JOINT_FITS} fits. "
        "The conditions may conflict; if not, use fewer knots or fewer curves that turn"
    )


@dataclass(frozen=True)
class _Relaxation:
    """A relaxation's minimum ``cost``, and each curve's ``violations`` per candidate."""

    cost: float
    violations: dict[str, Array]


@dataclass
class _BranchAndBound:
    """``best`` has the ranges of the lowest objective so far, ``incumbent``."""

    replicates: Sequence[Replicate]
    solve: Solver
    blocks: dict[str, ModeBlock]
    best: Ranges
    incumbent: float = np.inf
    max_fits: float = np.inf
    fits: dict[tuple[range, ...], _Relaxation] = field(default_factory=dict)

    @property
    def is_feasible(self) -> bool:
        return bool(self.incumbent < np.inf)

    def search_sequentially(self) -> None:
        """Fix the mode of one curve at a time, with the later modes relaxed."""
        for name in self.blocks:
            self.incumbent = np.inf
            self.search_ranges(self.best, [name])
            if not self.is_feasible:  # under constraints, one mode can make the next infeasible
                break

    def search_jointly(self, ranges: Ranges) -> bool:
        """Search all combinations of candidates. Return False if ``max_fits`` is reached."""
        if self.is_feasible:  # prune each curve's candidates once, not in every combination
            for name in self.blocks:
                ranges = ranges | {name: self.trim_range(ranges, name)}
        self.max_fits = len(self.fits) + _MAX_JOINT_FITS
        return self.search_ranges(ranges, list(self.blocks))

    def search_ranges(self, ranges: Ranges, names: list[str]) -> bool:
        """Reduce the ranges of ``names`` to one candidate each; False if ``max_fits`` is reached."""
        stack = [(-np.inf, ranges)]
        while stack:
            lower_bound, ranges = stack.pop()
            if not self._can_improve(lower_bound):
                continue
            if len(self.fits) >= self.max_fits:
                return False
            relaxation = self._get_bound(ranges)
            if not self._can_improve(relaxation.cost):
                continue
            if undecided := [name for name in names if len(ranges[name]) > 1]:
                parts = _split_range(ranges, undecided, relaxation)
                stack += [(relaxation.cost, part) for part in parts]
            else:
                self.best, self.incumbent = ranges, relaxation.cost
        return True

    def trim_range(self, ranges: Ranges, name: str) -> range:
        """Return one curve's range without the end candidates that cannot improve the incumbent."""
        span, best = ranges[name], self.best[name][0]

        def can_improve(first: int, last: int) -> bool:
            return self._can_improve(self._get_bound(ranges | {name: range(first, last + 1)}).cost)

        earlier, later = range(span[0], best), range(span[-1], best, -1)
        start = bisect_left(earlier, True, key=lambda last: can_improve(span[0], last))
        end = bisect_left(later, True, key=lambda first: can_improve(first, span[-1]))
        return span[start : len(span) - end]

    def restrict_modes(self, ranges: Ranges) -> list[Replicate]:
        replicates = []
        for replicate in self.replicates:
            model = replicate.model
            for name, block in self.blocks.items():
                model = model.with_block(name, block.restrict_to(ranges[name]))
            replicates.append(Replicate(model, replicate.train_mask))
        return replicates

    def _can_improve(self, cost: float) -> bool:
        return cost + _OBJECTIVE_RTOL * max(cost, 0) < self.incumbent

    def _get_bound(self, ranges: Ranges) -> _Relaxation:
        key = tuple(ranges.values())
        if key not in self.fits:
            progress.report_step("finding turning points")
            self.fits[key] = self._solve_relaxation(ranges)
        return self.fits[key]

    def _solve_relaxation(self, ranges: Ranges) -> _Relaxation:
        try:
            members = self.solve(self.restrict_modes(ranges))
        except InfeasibleError:
            return _Relaxation(np.inf, {})
        certified, _ = certify_solutions([member.candidate for member in members])
        solutions = [candidate.build_solution() for candidate in certified]
        cost = sum(
            m.weight * m.compute_objective(solution) for m, solution in zip(members, solutions)
        )
        points = solutions[0].block_solutions
        violations = {
            name: block.compute_violations(points[name]) for name, block in self.blocks.items()
        }
        return _Relaxation(cost, violations)


def _split_range(ranges: Ranges, names: list[str], relaxation: _Relaxation) -> list[Ranges]:
    """Branch on the curve with the largest violation. The least violated candidate comes last."""
    name = max(names, key=lambda key: relaxation.violations[key][ranges[key]].min())
    span = ranges[name]
    nearest = int(relaxation.violations[name][span].argmin())
    parts = span[:nearest], span[nearest + 1 :], span[nearest : nearest + 1]
    return [ranges | {name: part} for part in parts if part]


def _is_separable(model: BoundModel) -> bool:
    """Return whether the curves are levels of the only term, so that the objective separates."""
    return len(model.graph.terms) == 1 and not model.effects and not model.constraints
