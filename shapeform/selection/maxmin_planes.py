"""Fit the planes of ``maxmin`` terms by alternating minimization with the other terms.

Backfitting on partial residuals stalls where terms are confounded. So the search may also move the
other terms within their active sets, and the joint convex program accepts or rejects its proposal.
The search is by least squares; under another loss it uses the IRLS working model.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg, sparse

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.errors import DataError
from shapeform.formula import MaxMinSpec
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.program import EFFECTS, UNPENALIZED, Solution
from shapeform.selection.variation_bound import get_default_bounds
from shapeform.solvers.presolve.duplicate_rows import compute_pattern_means
from shapeform.solvers.solve import CandidateSolution, solve_program
from shapeform.terms.base import TermBlock
from shapeform.terms.maxmin import PlanesBlock
from shapeform.terms.maxmin.planes import Planes
from shapeform.terms.maxmin.task import SearchData

if TYPE_CHECKING:
    from shapeform.terms.maxmin.sizes import PlaneFit, PlaneSelector

_MAX_SWEEPS = 4
_WARM_EFFORT = 0.25  # fraction of a full search, when warm-started from an earlier sweep
_FOLD_COUNT = 5  # one fold is held out to select K and L
_SWEEP_RTOL = 1e-3  # a sweep with a smaller relative decrease of the loss is the last
_MAX_NUISANCE = 200  # columns optimized with the planes; further ones are fixed
# Under a link a plane can separate its rows and diverge. This ridge per unit of weight bounds it
# near nine on the link scale, and changes other fits by about 1e-5 relative.
_LINK_RIDGE = 1e-5


@dataclass(frozen=True)
class Replicate:
    """A ``model`` with a fixed row partition, its ``train_mask`` and its ``candidate`` solution.

    If constraints moved its breakpoints, ``violated_conditions`` has the indices of those that the
    earlier breakpoints violated, and ``breakpoint_counts`` the number now fixed in each block.
    """

    model: BoundModel
    train_mask: Array | None = None
    candidate: CandidateSolution | None = None
    violated_conditions: frozenset[int] = frozenset()
    breakpoint_counts: dict[str, int] = field(default_factory=dict)

    @property
    def scaled_model(self) -> BoundModel:
        """The model with each ``maxmin`` block as one column, for fast cross-validation."""
        model = self.model
        if self.candidate is None:
            return model
        points = self.candidate.build_solution().block_solutions
        for name in _get_maxmin_terms(model):
            values = model.layouts[name].block.compute_fitted(points[name])
            model = model.with_block(name, _ScaledTerm(values[:, None], nonnegative=True))
        return model


class _ScaledTerm(LinearBlock, TermBlock):
    """A fitted term whose only variable is a nonnegative scale factor."""


def fit_replicates(model: BoundModel, seed: int) -> list[Replicate]:
    """Return the ``average=`` replicates of ``model`` for ``seed``; one if it has no ``maxmin``."""
    terms = _get_maxmin_terms(model)
    if not terms:
        return [Replicate(model)]
    from tqdm import tqdm

    from shapeform.terms.maxmin.sizes import PlaneSelector

    for name in terms:
        _check_size(model, name)
    count, replicates = max(term.average for term in terms.values()), list[Replicate]()
    with tqdm(desc="maxmin", unit=" moves", delay=1, disable=None, leave=False) as bar:
        for index, rng in enumerate(np.random.default_rng(seed).spawn(count)):
            bar.set_postfix_str(f"fit {index + 1} of {count}", refresh=False)
            initial, selectors = model, {}
            for name, term in terms.items():
                if index < term.average:
                    selectors[name] = PlaneSelector(term, rng, bar.update)
                else:
                    earlier = replicates[index % term.average].model
                    initial = initial.with_block(name, earlier.layouts[name].block)
            replicates.append(_fit_planes(initial, selectors, rng))
    return replicates


def _get_maxmin_terms(model: BoundModel) -> dict[str, MaxMinSpec]:
    """Return the term of each ``maxmin`` block of ``model``, by block name."""
    terms = {name: model.shaped[layout.term_index] for name, layout in model.layouts.items()}
    return {name: term for name, term in terms.items() if isinstance(term, MaxMinSpec)}


def _check_size(model: BoundModel, name: str) -> None:
    layout = model.layouts[name]
    term, row_count = (
        _get_maxmin_terms(model)[name],
        np.bincount(model.sample.pattern_index)[layout.pattern_selector].sum(),
    )
    plane_count = sum(term.L) if isinstance(term.L, tuple) else (term.K or 1) * (term.L or 1)
    if (parameters := (term.pieces or plane_count) * (len(term.x) + 1)) > row_count:
        raise DataError(
            f"{term.label} has {parameters:,} parameters for {row_count:,} rows"
            f"{' in one level' * (layout.patterns is not None)}; lower K, L or pieces"
        )


def _fit_planes(
    model: BoundModel, selectors: dict[str, "PlaneSelector"], rng: np.random.Generator
) -> Replicate:
    is_split = any(selector.term.select == "split" for selector in selectors.values())
    train_mask = model.sample.assign_folds(2 if is_split else _FOLD_COUNT, rng) > 0
    rows, bounds = train_mask if is_split else None, get_default_bounds(model)
    ridge = 0.0 if model.loss.link.is_identity else _LINK_RIDGE * model.weights.sum()
    # One sweep suffices if the search optimizes the exact loss over all variables.
    is_only_term = list(model.build_blocks({})) == [*selectors, UNPENALIZED] and len(selectors) == 1
    candidate = solve_program(model.build_program(bounds, rows))
    solution, plane_fits = candidate.build_solution(), dict[str, "PlaneFit"]()
    for sweep in range(
        1 if model.loss.is_quadratic and (is_only_term or is_split) else _MAX_SWEEPS
    ):
        previous_loss = _sum_loss(model, solution, rows)
        for name, selector in selectors.items():
            subproblem = _Subproblem(model, solution, name)
            task = subproblem.build_task(rows)
            # The first working model, from a single plane, can be too inaccurate to select sizes.
            restart = sweep < (2 if selector.selects_sizes and not model.loss.is_quadratic else 1)
            if not restart:
                initial = subproblem.block.compute_planes(solution.block_solutions[name])
                plane_fit = selector.fit_planes(
                    task, plane_fits[name].limits, initial, _WARM_EFFORT
                )
            elif not selector.selects_sizes:
                plane_fit = selector.fit_fixed_sizes(task)
            else:
                plane_fit = subproblem.select_sizes(selector, train_mask)
                plane_fit = plane_fit if is_split else selector.refit(task, plane_fit)
            block = subproblem.block.fix_assignment(plane_fit.planes, task.train_indices, ridge)
            trial = model.with_block(name, block)
            warm_sets = {other: sets for other, sets in candidate.sets.items() if other != name}
            trial_fit = solve_program(trial.build_program(bounds, rows), initial_sets=warm_sets)
            proposed = trial_fit.build_solution()
            if restart or _sum_loss(model, proposed, rows) < _sum_loss(model, solution, rows):
                model, candidate, solution, plane_fits[name] = trial, trial_fit, proposed, plane_fit
        if _sum_loss(model, solution, rows) > previous_loss * (1 - _SWEEP_RTOL):
            break
    return Replicate(model, rows, candidate)


def _sum_loss(model: BoundModel, solution: Solution, rows: Array | None) -> float:
    sample = model.sample
    y, eta = sample.response, solution.fitted + sample.inputs.offset
    losses = model.loss.profile(y, eta, sample.weights).compute_deviance(y, eta)
    used = slice(None) if rows is None else rows
    return float(sample.weights[used] @ losses[used])


class _Subproblem:
    """The least squares problem of one block, given ``other_fit`` and ``nuisance`` columns."""

    def __init__(self, model: BoundModel, solution: Solution, name: str) -> None:
        sample, layout, blocks = model.sample, model.layouts[name], model.build_blocks({})
        assert isinstance(layout.block, PlanesBlock)
        self.block, self.cell, self.cells = (
            layout.block,
            sample.pattern_index,
            layout.pattern_selector,
        )
        eta = solution.fitted + sample.inputs.offset
        loss = model.loss.profile(sample.response, eta, sample.weights)
        score, curvature = loss.compute_derivatives(sample.response, eta)
        self.response, self.weights, _ = model.loss.build_working_values(
            solution.fitted, model.row_weights, score, curvature
        )
        pattern_fit = np.empty(len(model.unpenalized))
        pattern_fit[sample.pattern_index] = solution.fitted
        self.other_fit = (
            pattern_fit - blocks[name].compute_fitted(solution.block_solutions[name])
        )[self.cells]
        self.nuisance = _build_nuisance_columns(model, solution, name)[self.cells]

    def merge_rows(self, rows: Array | None) -> tuple[Array, Array]:
        weights = self.weights if rows is None else self.weights * rows
        response, weights = compute_pattern_means(self.cell, self.response, weights)
        return response[self.cells] - self.other_fit, weights[self.cells]

    def build_task(self, rows: Array | None) -> SearchData:
        response, weights = self.merge_rows(rows)
        if not weights.any():
            label = self.block.term.label
            raise DataError(f"{label} has too few rows to choose sizes; give K and L")
        return SearchData(
            self.block.design, response, weights, self.nuisance, self.block.monotone_mask
        )

    def select_sizes(self, selector: "PlaneSelector", train_mask: Array) -> "PlaneFit":
        task, (response, weights) = self.build_task(train_mask), self.merge_rows(~train_mask)
        bound = selector.term.truncate

        def compute_test_loss(planes: Planes) -> float:
            values, nuisance = task.predict(planes)
            if bound:
                values = np.clip(values + self.other_fit, -bound, bound) - self.other_fit
            else:
                values = np.clip(
                    values, *planes.compute_clip_limits(task.design[task.train_indices])
                )
            return float(weights @ (response - values - nuisance) ** 2)

        return selector.select_sizes(task, compute_test_loss)


def _build_nuisance_columns(model: BoundModel, solution: Solution, name: str) -> Array:
    """Return the directions in which the other terms can move within their active sets."""
    columns = [model.unpenalized[:, :_MAX_NUISANCE]]
    if model.effects:  # too many levels for a column each, so one column per factor
        effects = model.effects.split_by_factor(solution.block_solutions[EFFECTS].coefficients)
        columns += [effect[codes, None] for effect, codes in zip(effects, model.effects.codes.T)]
    for other, block in model.build_blocks(get_default_bounds(model)).items():
        if other in (name, UNPENALIZED, EFFECTS):
            continue
        point = solution.block_solutions[other]
        constraints = block.build_constraints(point.working_set)
        inactive = np.flatnonzero(~constraints.nonnegative | (point.coefficients > 0))
        if 0 < len(inactive) <= _MAX_NUISANCE - sum(part.shape[1] for part in columns):
            active = sparse.csr_array(constraints.matrix)[constraints.find_active(point)]
            active = active[:, inactive].toarray()
            directions = block.build_columns(point.working_set.variables)[:, inactive]
            columns.append(directions @ linalg.null_space(active))
    return np.hstack(columns)
