"""The four steps of a fit: validate, select, solve and assemble."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from shapeform.arrays import Array
from shapeform.constraints.cutting_planes import (
    ConstraintStatus,
    find_violated_conditions,
    impose_constraints,
    solve_constrained,
    solve_uncertified,
)
from shapeform.constraints.infeasibility import InfeasibleError
from shapeform.constraints.preparation import (
    build_oracles,
    build_smooth_equalities,
    revise_for_constraints,
)
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.design.ensemble import EnsembleMember, average_members
from shapeform.design.predictor import Predictor
from shapeform.errors import SolveError
from shapeform.estimation.fisher_scoring import average_eta, run_fisher_scoring, shrink_joint_fit
from shapeform.estimation.pooled_shapes import impose_level_shapes
from shapeform.formula.conditions import get_constant_bounds
from shapeform.likelihood.linearization import Likelihood, select_likelihood
from shapeform.program.program import EFFECTS, RANDOM, UNPENALIZED
from shapeform.selection.autocorrelation import select_whitened_model
from shapeform.selection.basis_size import select_smooth_model
from shapeform.selection.breakpoint_search import optimize_breakpoints
from shapeform.selection.joint_basis import adapt_joint_bases
from shapeform.selection.maxmin_planes import Replicate, fit_replicates
from shapeform.selection.mode_search import select_modes
from shapeform.selection.products import add_initial_cuts
from shapeform.selection.smoothing import SmoothModel, get_smooth_blocks
from shapeform.selection.variation_bound import Path, choose_bounds, get_default_bounds
from shapeform.solvers.effective_df import ActiveSet
from shapeform.solvers.kkt import Certificate, certify_solutions
from shapeform.solvers.solve import CandidateSolution, solve_program
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.random import RandomEffectEstimate
from shapeform.tolerances import KKT_TOLERANCE
from shapeform.validation.collinearity import Collinearity, diagnose_collinearity
from shapeform.validation.model_checks import validate_model
from shapeform.validation.separation import (
    check_covariate_spacing,
)

_SPAN_ATOL = 1e-10  # residual norm below which the unpenalized columns span the constant


@dataclass(frozen=True)
class Fit:
    """``fitted`` is ``eta`` ``(row_count,)``; ``rank`` is that of the unpenalized columns.

    ``has_constant`` is also true if they span the constant without an intercept, as in
    ``0 + C(g)``.
    ``active`` and ``member_weights`` are per ensemble member, and ``smooth`` selected any
    penalties. ``block_terms`` and ``unpenalized_terms`` give the term index of each block and
    independent unpenalized column. ``is_joint`` marks a quantile fitted under non-crossing
    constraints. ``breakpoint_counts`` counts each block's estimated breakpoints that are not
    variables of it.
    """

    predictor: Predictor
    fitted: Array
    certificate: Certificate
    collinearity: Collinearity
    paths: dict[int, Path]
    rank: int
    has_constant: bool
    active: tuple[ActiveSet, ...]
    member_weights: Array
    smooth: SmoothModel | None
    block_terms: dict[str, int]
    unpenalized_terms: tuple[int, ...]
    conditions: tuple[ConstraintStatus, ...] = ()
    is_joint: bool = False
    breakpoint_counts: dict[str, float] = field(default_factory=dict)
    column_terms: tuple[int, ...] = ()  # of every unpenalized column; -1 for the intercept

    def compute_edf(self) -> dict[str, float]:
        """Return the ensemble mean edf by block, without unpenalized columns and effects."""
        member_edf = [active.compute_edf() for active in self.active]
        names = [name for name in member_edf[0] if name not in (UNPENALIZED, EFFECTS, RANDOM)]
        mean_edf = {
            name: float(self.member_weights @ [edf[name] for edf in member_edf]) for name in names
        }
        return {name: df + self.breakpoint_counts.get(name, 0) for name, df in mean_edf.items()}

    def compute_edf_reductions(self) -> dict[int, float]:
        """Return the ensemble mean edf that active conditions remove from the unpenalized columns,
        by term index.
        """
        reductions: dict[int, float] = {}
        for weight, active in zip(self.member_weights, self.active):
            if UNPENALIZED in active.block_slices and self.column_terms:  # not projected out
                for index, df in zip(self.column_terms, active.compute_edf_reductions(UNPENALIZED)):
                    reductions[index] = reductions.get(index, 0.0) + float(weight * df)
        return reductions


Estimates = tuple[Fit, list[EnsembleMember]]


@dataclass(frozen=True)
class _Revision:
    """A step's result if the fit must be repeated on other ``bases``, by term index."""

    bases: dict[int, BasisSpec]


@dataclass(frozen=True)
class _Selection:
    """The penalized ``model``, with its ``replicates`` and its ``bounds`` and their ``weights``.

    ``constraint_bases`` has the bases that must replace the model's if a constraint binds.
    """

    model: BoundModel
    smooth: SmoothModel | None
    replicates: Sequence[Replicate]
    bounds: Sequence[Bounds]
    weights: Array
    paths: dict[int, Path]
    constraint_bases: dict[int, BasisSpec]
    with_modes: Sequence[Replicate] = ()  # ``replicates`` with their modes fixed
    has_optimal_modes: bool = True

    @property
    def random(self) -> tuple[RandomEffectEstimate, ...]:
        return self.smooth.random if self.smooth else ()

    @property
    def member_bounds(self) -> list[Bounds]:
        return list(self.bounds) * len(self.replicates)


@dataclass(frozen=True)
class _Solution:
    """Certified ``members``, their largest KKT ``violation`` and the constraints' ``statuses``."""

    members: list[EnsembleMember]
    violation: float
    statuses: tuple[ConstraintStatus, ...] = ()


@cache
def _get_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, which makes sums reproducible at little cost for these sizes."""
    with _get_controller().limit(limits=1, user_api="blas"):
        yield


def estimate_model(model: BoundModel, seed: int) -> Estimates:
    """Fit ``model`` under ``seed``. Return the fit, and its members, which keep the solver state.

    The loop ends because no revision (domain extension, level sets, thinning) recurs indefinitely.
    """
    run = _run_instrumented if model.first_stage and model.shaped else _run_steps
    try:
        while isinstance(result := run(model, seed), _Revision):
            model = model.with_bases(model.bases | result.bases)
    except SolveError:
        check_covariate_spacing(model)
        raise
    return result


def _run_steps(model: BoundModel, seed: int) -> Estimates | _Revision:
    linear_fit = validate_model(model)
    selection = _select_model(model, seed)
    if isinstance(selection, _Revision):
        return selection
    solution = _solve_model(selection, linear_fit)
    if isinstance(solution, _Revision):
        return solution
    return _assemble_fit(selection, solution), solution.members


def _select_model(initial: BoundModel, seed: int) -> _Selection | _Revision:
    """Select the bases, penalties, planes, breakpoints, bounds and modes, in that order."""
    model = adapt_joint_bases(initial)
    needs_reml = get_smooth_blocks(model) or model.random or model.sample.time_index
    smooth = _select_penalties(model) if needs_reml else None
    model = smooth.apply_penalties(model) if smooth else model
    # Searches ignore the constraints until the bases can represent them.
    constraint_bases = revise_for_constraints(model, initial.bases)
    random = None if constraint_bases else smooth.random if smooth else ()
    replicates = [optimize_breakpoints(r, random) for r in fit_replicates(model, seed)]
    bounds, weights, paths = choose_bounds(replicates[0].scaled_model, seed)
    selection = _Selection(model, smooth, replicates, bounds, weights, paths, constraint_bases)
    is_constrained = bool(build_oracles(replicates[0].model)) and not constraint_bases

    def solve(replicates: Sequence[Replicate]) -> list[EnsembleMember]:
        members = _solve_members(selection, replicates)
        if is_constrained:
            return solve_constrained(members, selection.member_bounds, selection.random)
        return members

    # The mode search certifies each of its fits, so an oversized lattice is revised before it.
    terms = model.shaped.values()
    is_mixed = any(term.mode_shape for term in terms) and not all(term.smooth for term in terms)
    if is_mixed and (bases := _revise_oversized(_solve_members(selection, replicates))):
        return _Revision(bases)
    with_modes, is_optimal = select_modes(replicates, solve)
    return replace(selection, with_modes=with_modes, has_optimal_modes=is_optimal)


def _solve_model(
    selection: _Selection, linear_fit: CandidateSolution | None
) -> _Solution | _Revision:
    """Solve and certify each member, then impose the constraints. ``linear_fit`` is reused."""
    model, bounds, random = selection.model, selection.member_bounds, selection.random
    if linear_fit and not model.whitening:
        members = [EnsembleMember(model, selection.replicates[0].train_mask, linear_fit, 1.0)]
    else:
        members = _solve_members(selection, _linearize_replicates(selection))
    if bases := _revise_oversized(members):
        return _Revision(bases)
    is_working_model = model.whitening and not model.unwhitened.loss.is_quadratic
    if is_working_model or select_likelihood(model) is not Likelihood.JOINT:
        members = _rescore_members(selection, members)
        if bases := _revise_oversized(members):
            return _Revision(bases)
    certified, violation = certify_solutions([member.candidate for member in members])
    members = [replace(member, candidate=c) for member, c in zip(members, certified)]
    if not model.constraints:
        return _Solution(members, violation)
    if selection.constraint_bases and (
        any(constraint.condition.is_equality for constraint in model.constraints)
        or any(find_violated_conditions(m, bound, random) for m, bound in zip(members, bounds))
    ):
        return _Revision(selection.constraint_bases)
    members, excess, statuses = impose_constraints(members, bounds, random)
    if bases := _revise_oversized(members):
        return _Revision(bases)
    if not any(status.is_active for status in statuses):
        # A condition can move a breakpoint to another local optimum, where it is inactive.
        violated = {i for replicate in selection.replicates for i in replicate.violated_conditions}
        statuses = tuple(replace(s, is_active=i in violated) for i, s in enumerate(statuses))
    return _Solution(members, max(violation, excess), statuses)


def _linearize_replicates(selection: _Selection) -> Sequence[Replicate]:
    """Return the replicates, with any linearization of the smooth model in the unsolved ones."""
    if not (selection.smooth and (local := selection.smooth.model.linearization)):
        return selection.with_modes
    return [
        r if r.candidate else replace(r, model=r.model.with_least_squares(local))
        for r in selection.with_modes
    ]


def _rescore_members(
    selection: _Selection, members: Sequence[EnsembleMember]
) -> list[EnsembleMember]:
    """Refit ``members`` to the conditional or marginal likelihood, or the estimating equations."""
    model, smooth, bounds = selection.model, selection.smooth, selection.member_bounds

    def constrain(members: list[EnsembleMember]) -> list[EnsembleMember]:
        if model.constraints and not selection.constraint_bases:
            with suppress(InfeasibleError):  # ``impose_constraints`` then names the conflict
                return [solve_uncertified(*pair, selection.random) for pair in zip(members, bounds)]
        return members

    eta = average_eta(members)
    if smooth:
        is_linearized = members[0].model.is_linearized or model.whitening
        model, eta = smooth.model, eta if is_linearized else smooth.fitted
    else:
        eta = shrink_joint_fit(model, eta)
    return run_fisher_scoring(members, bounds, model, eta, constrain)


def _assemble_fit(selection: _Selection, solution: _Solution) -> Fit:
    """Average the members of ``solution``, and collect what inference and the summary need."""
    model, replicates, members = selection.model, selection.replicates, solution.members
    predictor, solved_eta = average_members(members, selection.random)
    predictor, fitted, violation = impose_level_shapes(model, predictor, solved_eta)
    predictor = replace(predictor, bounds=get_constant_bounds(model.graph.constraints))
    maxmin_names = [
        n for n, p in model.layouts.items() if model.shaped[p.term_index].traits.is_nonconvex
    ]
    is_fixed = [name in r.breakpoint_counts for r in replicates for name in maxmin_names]
    unproved = {
        "planes": not all(is_fixed),
        "breakpoints": any(is_fixed),
        "turn": not selection.has_optimal_modes,
        "common terms": not np.array_equal(fitted, solved_eta),
    }
    given = tuple(name for name, applies in unproved.items() if applies)
    size = sum(layout.block.size for layout in model.layouts.values())
    residualizer = members[0].get_residualizer()
    return Fit(
        predictor,
        fitted,
        Certificate(max(solution.violation, violation), size, given),
        diagnose_collinearity(model, residualizer, predictor.coefficients),
        selection.paths,
        residualizer.rank,
        bool(
            np.linalg.norm(residualizer.residualize(residualizer.sqrt_weights.copy())) < _SPAN_ATOL
        ),
        tuple(ActiveSet.from_iterate(member.candidate.iterate) for member in members),
        np.array([member.weight for member in members]),
        selection.smooth,
        {name: layout.term_index for name, layout in model.layouts.items()},
        tuple(model.names[index][0] for index in residualizer.kept),
        conditions=solution.statuses,
        column_terms=tuple(index for index, _ in model.names),
        breakpoint_counts={
            name: sum(r.breakpoint_counts.get(name, 0) for r in replicates) / len(replicates)
            for name in maxmin_names
        },
    )


def _run_instrumented(model: BoundModel, seed: int) -> Estimates | _Revision:
    """Fit the response minus the first-stage residuals of a pilot fit's endogenous terms.

    REML then sees only the structural error, and exogenous curves only their own signal. At fixed
    penalties the endogenous terms are unchanged. A pilot biased by penalties or constraints is
    refitted once if exogenous curves depend on it.
    """
    assert model.first_stage
    response, graph = model.sample.response, model.graph
    is_biased = bool(graph.constraints or model.shaped.keys() & graph.endogenous)
    for _ in range(2 if is_biased and model.first_stage.has_controls else 1):
        pilot = _run_steps(model, seed)
        if isinstance(pilot, _Revision):
            return pilot
        residuals = model.compute_first_stage_residuals(pilot[0].predictor)
        model = model.with_response(response - residuals)
    return _run_steps(model, seed)


def _select_penalties(model: BoundModel) -> SmoothModel:
    """Return the smooth model, with penalties reselected under any equalities on its terms."""
    smooth = (select_whitened_model if model.sample.time_index else select_smooth_model)(model)
    equalities = build_smooth_equalities(model, smooth.model)
    if equalities:
        smooth = SmoothModel.fit(smooth.model, smooth.fitted, equalities)
    return add_initial_cuts(smooth)


def _solve_members(selection: _Selection, replicates: Sequence[Replicate]) -> list[EnsembleMember]:
    """Return an uncertified member for each of ``replicates`` and each bound of ``selection``."""
    bounds, weights, members = selection.bounds, selection.weights, []
    eta = selection.smooth.fitted if selection.smooth else None
    for replicate in replicates:
        model, train_mask, candidate = replicate.model, replicate.train_mask, replicate.candidate
        for bound, weight in zip(bounds, weights):
            if candidate is None or len(bounds) > 1 or bound != get_default_bounds(model):
                candidate = solve_program(
                    model.build_program(bound, train_mask), candidate, initial_eta=eta
                )
            members.append(EnsembleMember(model, train_mask, candidate, weight / len(replicates)))
    return members


def _revise_oversized(members: Sequence[EnsembleMember]) -> dict[int, BasisSpec]:
    """Return a cheaper basis, by term index, for each term that reached its size limit."""
    bases = {}
    for member in members:
        model, iterate = member.model, member.candidate.iterate
        if all(term.smooth for term in model.shaped.values()):
            continue
        blocks = iterate.master.program.blocks
        for position, (name, point) in enumerate(zip(blocks, iterate.split_by_block())):
            layout = model.layouts.get(name)
            if layout is None or (revised := layout.block.revise_basis(point)) is None:
                continue
            if model.bases[layout.term_index].uses_level_sets:  # these may converge in one step
                point = iterate.split_by_block(iterate.build_full_pricing())[position]
                if blocks[name].compute_violation(point) < KKT_TOLERANCE:
                    continue
            bases[layout.term_index] = revised
    return bases
