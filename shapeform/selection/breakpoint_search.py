"""Optimize the breakpoints of ``maxmin(x, pieces=k)`` under the model's loss and conditions.

At fixed breakpoints the model is a convex program, whose minimum is the profile objective. It is
minimized by a grid search over one breakpoint at a time (Lerman, 1980), refined by Brent's method
and then jointly by the Nelder-Mead method. The least squares breakpoints are the starting point.
Breakpoints are parameterized by fractional rank, which suits skewed covariates.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from scipy import optimize

from shapeform import progress
from shapeform.arrays import Array
from shapeform.constraints.cutting_planes import find_violated_conditions, solve_uncertified
from shapeform.constraints.infeasibility import InfeasibleError
from shapeform.constraints.preparation import get_constraints_on_term
from shapeform.design.bound_model import BoundModel
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import SolveError
from shapeform.selection.maxmin_planes import Replicate
from shapeform.selection.variation_bound import get_default_bounds
from shapeform.solvers.solve import solve_program
from shapeform.terms.maxmin import PlanesBlock
from shapeform.terms.random import RandomEffectEstimate
from shapeform.tolerances import OBJECTIVE_RTOL

_MAX_EVALUATIONS = 1_000  # of the profile objective, which bounds the time for many breakpoints
_GRID_SIZE = 32  # candidates for each breakpoint; fewer if one sweep would exceed the budget
# Several are refined, since the lowest grid point can be in another basin than the optimum.
_MAX_REFINED_MINIMA = 3
_SUBGRID_SIZE = 11  # within a bracket, since the objective can have a minimum between any two rows
_MIN_SEPARATION = 0.5  # in ranks, as in the least squares search
_RANK_TOLERANCE = 1e-3
_SWEEP_TOLERANCE = 1e-4  # a sweep with a smaller relative decrease is the last

Ranks = dict[str, Array]


def optimize_breakpoints(
    replicate: Replicate, random: Sequence[RandomEffectEstimate] | None
) -> Replicate:
    """Return ``replicate`` with the best breakpoints found, given the ``random`` effects.

    The loss is optimized first, so that constraints which its optimum satisfies change nothing.
    Constraints are ignored if ``random`` is None.
    """
    model = replicate.model
    if (model.loss.is_quadratic and not model.constraints) or not _get_segmented_blocks(model):
        return replicate
    if not model.loss.is_quadratic:
        search = _ProfileSearch(replicate, None)
        if search.minimize_objective():
            replicate = min(replicate, search.release_breakpoints(), key=_compute_objective)
    if random is None or not model.constraints:
        return replicate
    violated = find_violated_conditions(_build_member(replicate), get_default_bounds(model), random)
    if not violated:
        return replicate
    search = _ProfileSearch(replicate, random)
    initial_objective = _compute_constrained_objective(replicate, random)
    if not (search.minimize_objective() and search.objective < initial_objective):
        return replicate
    counts = {name: len(ranks) for name, ranks in search.ranks.items()}
    return replace(search.best, violated_conditions=violated, breakpoint_counts=counts)


def _get_segmented_blocks(model: BoundModel) -> dict[str, PlanesBlock]:
    """The blocks that have ``pieces`` above 1 and more than two distinct covariate values."""
    return {
        name: block
        for name, layout in model.layouts.items()
        if isinstance(block := layout.block, PlanesBlock)
        and (block.term.pieces or 1) > 1
        and block.design.shape[1] == 2
        and len(np.unique(block.design[:, 1])) > 2
    }


def _build_member(replicate: Replicate) -> EnsembleMember:
    assert replicate.candidate
    return EnsembleMember(replicate.model, replicate.train_mask, replicate.candidate, 1.0)


def _compute_objective(replicate: Replicate) -> float:
    member = _build_member(replicate)
    return member.compute_objective(member.candidate.build_solution())


def _compute_constrained_objective(
    replicate: Replicate, random: Sequence[RandomEffectEstimate]
) -> float:
    """The minimum under the conditions; infinite if they are infeasible or the solver fails."""
    try:
        member = solve_uncertified(
            _build_member(replicate), get_default_bounds(replicate.model), random
        )
    except (InfeasibleError, SolveError):
        return np.inf
    return member.compute_objective(member.candidate.build_solution())


def _find_condition_values(model: BoundModel, name: str, block: PlanesBlock) -> Array:
    """Whitened range ends and points of the conditions, where the objective can be discontinuous."""
    term_index, values = model.layouts[name].term_index, [np.zeros(0)]
    expressions = model.shaped[term_index].expressions
    for constraint in get_constraints_on_term(model, term_index):
        for column in constraint.domain.get_column_indices(expressions) & constraint.ranges.keys():
            for functional in constraint.get_functionals(expressions):
                line = constraint.build_line(functional, column, constraint.ranges[column])
                points = functional.apply_fixed_values(line)
                with constraint.translate_row_errors():
                    x = constraint.domain.build_inputs(points).covariates[term_index]
                values.append(((x - block.center) @ block.whitening)[:, 0])
    whitened, candidates = block.design[:, 1], np.concatenate(values)
    return np.unique(candidates[(whitened.min() < candidates) & (candidates < whitened.max())])


def _bracket_minima(
    objective: Callable[[float], float], grid: Array, bounds: tuple[float, float]
) -> list[tuple[float, float]]:
    """The neighbors of each local minimum of ``objective`` on ``grid``, lowest minimum first."""
    values = np.array([np.inf, *map(objective, grid), np.inf])
    points = [bounds[0], *grid, bounds[1]]
    minima = 1 + np.flatnonzero((values[1:-1] < values[:-2]) & (values[1:-1] <= values[2:]))
    return [(points[index - 1], points[index + 1]) for index in minima[values[minima].argsort()]]


class _ProfileSearch:
    """``ranks``, ``objective`` and ``best`` describe the best breakpoints evaluated so far.

    Constraints are ignored if ``random`` is None. ``best`` is always the unconstrained fit.
    """

    def __init__(self, replicate: Replicate, random: Sequence[RandomEffectEstimate] | None) -> None:
        self.initial, self.best, self.random = replicate, replicate, random
        self.blocks = _get_segmented_blocks(replicate.model)
        self.objective, self.evaluation_count = np.inf, 0
        self.support: dict[str, Array] = {}
        self.condition_ranks: Ranks = {}
        self.ranks: Ranks = {}
        for name, block in self.blocks.items():
            values = np.zeros(0)
            if random is not None:
                values = _find_condition_values(replicate.model, name, block)
            self.support[name] = np.union1d(block.design[:, 1], values)
            self.condition_ranks[name] = np.searchsorted(self.support[name], values)
            self.ranks[name] = self._initialize_ranks(name)
        breakpoint_count = sum(map(len, self.ranks.values()))
        self.grid_size = int(np.clip(_MAX_EVALUATIONS // (4 * breakpoint_count), 2, _GRID_SIZE))

    def minimize_objective(self) -> bool:
        """Sweep until the objective converges. Return whether any breakpoints were feasible."""
        self._evaluate_profile(*next(iter(self.ranks.items())))
        while True:
            previous_objective = self.objective
            for name in self.blocks:
                for rank in self.ranks[name]:
                    self._relocate_breakpoint(name, int(np.abs(self.ranks[name] - rank).argmin()))
            for name in self.blocks:
                if len(self.ranks[name]) > 1 and np.isfinite(self.objective):
                    self._refine_jointly(name)
            is_single = sum(map(len, self.ranks.values())) == 1
            if is_single or not self.objective < previous_objective * (1 - _SWEEP_TOLERANCE):
                return bool(np.isfinite(self.objective))

    def release_breakpoints(self) -> Replicate:
        """Refit with only the assignment of rows fixed, which optimizes between adjacent rows."""
        model, points = self.best.model, _build_member(self.best).block_solutions
        for name, block in self.blocks.items():
            planes = model.layouts[name].block.compute_planes(points[name])  # type: ignore[attr-defined]
            model = model.with_block(
                name, block.fix_assignment(planes, block.train_indices, block.ridge)
            )
        return self._solve_problem(model)

    def _initialize_ranks(self, name: str) -> Array:
        """The ranks of the initial breakpoints, with any unused ones put in the widest segments."""
        block, support = self.blocks[name], self.support[name]
        max_rank = len(support) - 1
        count = min(block.term.pieces or 1, max_rank) - 1
        breakpoints = block.compute_planes(
            _build_member(self.initial).block_solutions[name]
        ).find_segments()[0]
        ranks = [0.0]
        for rank in np.interp(breakpoints, support, np.arange(len(support)))[:count]:
            if ranks[-1] + _MIN_SEPARATION <= rank <= max_rank - _MIN_SEPARATION:
                ranks.append(rank)
        ranks.append(max_rank)
        while len(ranks) < count + 2:
            index = int(np.diff(ranks).argmax())
            ranks.insert(index + 1, (ranks[index] + ranks[index + 1]) / 2)
        return np.array(ranks[1:-1])

    def _relocate_breakpoint(self, name: str, index: int) -> None:
        """Minimize over one breakpoint on the covariate's whole range, with the others fixed."""
        others, max_rank = np.delete(self.ranks[name], index), len(self.support[name]) - 1
        grid = np.linspace(1, max_rank - 1, self.grid_size).round()
        grid = np.unique([*grid, *self.condition_ranks[name], self.ranks[name][index]])

        def evaluate_rank(rank: float) -> float:
            return self._evaluate_profile(name, np.append(others, rank))

        bounds = _MIN_SEPARATION, max_rank - _MIN_SEPARATION
        brackets = _bracket_minima(evaluate_rank, grid, bounds)
        # With other breakpoints, the joint refinement follows and needs only the best bracket.
        if not len(others):
            brackets = [
                subbracket
                for bracket in brackets[:_MAX_REFINED_MINIMA]
                for subbracket in _bracket_minima(
                    evaluate_rank, np.linspace(*bracket, _SUBGRID_SIZE + 2)[1:-1], bracket
                )[:2]
            ]
        for bracket in brackets[:1] if len(others) else brackets:
            with np.errstate(invalid="ignore"):  # an infinite objective forces a golden section
                options = {"xatol": _RANK_TOLERANCE, "maxiter": self.grid_size}
                optimize.minimize_scalar(evaluate_rank, bounds=bracket, options=options)

    @np.errstate(invalid="ignore")  # every vertex is infinite once _MAX_EVALUATIONS is reached
    def _refine_jointly(self, name: str) -> None:
        ranks, max_rank = self.ranks[name], len(self.support[name]) - 1
        steps = np.diff(ranks, append=max_rank) / 4  # keeps the initial simplex in sorted order
        optimize.minimize(
            lambda trial: self._evaluate_profile(name, trial),
            ranks,
            method="Nelder-Mead",
            options={
                "initial_simplex": np.vstack([ranks, ranks + np.diag(steps)]),
                "xatol": _RANK_TOLERANCE,
                "fatol": np.inf,
                "maxfev": 2 * self.grid_size * len(ranks),
            },
        )

    def _evaluate_profile(self, name: str, ranks: Array) -> float:
        """The objective with these ``ranks`` for block ``name``; infinite if the fit fails."""
        # Imported here because it loads numba, which only models with maxmin need.
        from shapeform.terms.maxmin.fixed_breakpoints import FixedBreakpointsBlock

        ranks = np.sort(ranks)
        spacing = np.diff(ranks, prepend=0, append=len(self.support[name]) - 1)
        if spacing.min() < _MIN_SEPARATION or self.evaluation_count >= _MAX_EVALUATIONS:
            return np.inf
        self.evaluation_count += 1
        progress.report_step("optimizing breakpoints")
        model, trial_ranks = self.initial.model, self.ranks | {name: ranks}
        for block_name, block in self.blocks.items():
            support = self.support[block_name]
            breakpoints = np.interp(trial_ranks[block_name], np.arange(len(support)), support)
            model = model.with_block(block_name, FixedBreakpointsBlock(block, breakpoints))
        try:
            replicate = self._solve_problem(model)
        except SolveError:
            return np.inf
        objective = _compute_objective(replicate)
        # Conditions only increase the objective, so a candidate that is already worse skips them.
        if self.random is not None and objective < self.objective:
            objective = _compute_constrained_objective(replicate, self.random)
        if objective < self.objective * (1 - OBJECTIVE_RTOL):
            self.ranks, self.objective, self.best = trial_ranks, objective, replicate
        return objective

    def _solve_problem(self, model: BoundModel) -> Replicate:
        """Fit without conditions, warm-started from the best fit so far."""
        previous, rows = _build_member(self.best).candidate, self.initial.train_mask
        warm_sets = {name: sets for name, sets in previous.sets.items() if name not in self.blocks}
        program = model.build_program(get_default_bounds(model), rows)
        eta = previous.build_solution().fitted + program.offset
        return Replicate(
            model, rows, solve_program(program, initial_sets=warm_sets, initial_eta=eta)
        )
