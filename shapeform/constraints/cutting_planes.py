"""Solve a semi-infinite program by the cutting-plane method (Kelley 1960).

Each iteration adds linear constraints at the points of largest violation and solves again.
Throughout, ``bounds`` has each member's variation bounds and ``random`` the random effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import is_
from typing import Protocol

import numpy as np

from shapeform.arrays import Array, Matrix
from shapeform.constraints.condition_oracle import ConditionOracle, build_equations
from shapeform.constraints.infeasibility import (
    InfeasibleError,
    find_minimal_infeasible_subset,
    make_infeasibility_error,
)
from shapeform.constraints.matrix import ConstraintBuilder, LinearConstraints
from shapeform.constraints.preparation import (
    build_oracles,
    get_constraints_on_term,
    materialize_blocks,
)
from shapeform.data.design import Inputs
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.design.ensemble import EnsembleMember, average_members
from shapeform.errors import SolveError
from shapeform.program.program import Program
from shapeform.solvers.kkt import certify_solutions
from shapeform.solvers.solve import CandidateSolution, solve_program
from shapeform.terms.base import TermBlock
from shapeform.terms.random import RandomEffectEstimate

_MAX_ITER = 200
_MAX_CUTS = 500  # above this, inactive cuts are dropped
# A larger KKT residual, or a loss above that of a constant, suggests infeasibility.
_KKT_RTOL, _MAX_RELATIVE_LOSS = 1e-10, 1.0


@dataclass(frozen=True)
class Equations:
    """``weights @ fit(inputs) + coefficients @ [intercept, *linear coefficients] == value``.

    ``weights`` is ``(equations, points)``. The equations are independent and span their condition.
    """

    inputs: Inputs
    weights: Matrix
    coefficients: Array
    value: float


@dataclass(frozen=True)
class ConstraintStatus:
    """A constraint's ``text`` and activity. An equality is always active, and has ``equations``."""

    text: str
    is_active: bool
    equations: Equations | None


class CutOracle(Protocol):
    """A family of constraints, evaluated at the current solution of a `Relaxation`."""

    def find_cuts(self) -> LinearConstraints | None:
        """Return constraints that the solution violates, or None if there are none."""

    def check_satisfied(self) -> None:
        """Raise ``SolveError`` unless the last ``find_cuts`` proved that all constraints hold."""


class Relaxation(Protocol):
    """A program with finitely many of its constraints, and its current solution."""

    def solve(self, cuts: LinearConstraints) -> CandidateSolution:
        """Return the optimum under ``cuts``."""

    def set_solution(self, candidate: CandidateSolution) -> None:
        """Make ``candidate`` the solution that the oracles evaluate."""


def run_cutting_planes(
    oracles: Sequence[CutOracle],
    relaxation: Relaxation,
    equations: Sequence[LinearConstraints],
    max_iter: int,
    candidate: CandidateSolution | None = None,
    needs_certificate: bool = True,
) -> float:
    """Add the cuts of ``oracles`` to ``relaxation`` until none is violated; return its KKT residual.

    Every solve includes ``equations``. The initial solution counts as certified, unless it is
    passed as ``candidate``. Without ``needs_certificate`` the residual is not computed, and is zero.
    """
    cuts, residual, is_certified = list(equations), 0.0, candidate is None
    for _ in range(max_iter):
        if new_cuts := [part for oracle in oracles if (part := oracle.find_cuts())]:
            cuts = [LinearConstraints.concatenate(_prune_cuts(cuts, candidate) + new_cuts)]
            candidate, is_certified = relaxation.solve(cuts[0]), False
        elif candidate and needs_certificate and not is_certified:
            # Certification may select another optimum, so the oracles run again.
            (candidate,), residual = certify_solutions([candidate])
            is_certified = True
        else:
            for oracle in oracles:
                oracle.check_satisfied()
            return residual
        relaxation.set_solution(candidate)
    try:
        for oracle in oracles:
            oracle.check_satisfied()
    except SolveError as error:
        raise SolveError(f"{error} (cutting planes reached max_iter={max_iter})") from None
    raise SolveError(f"cutting planes reached max_iter={max_iter} before a certified solution")


def impose_constraints(
    members: Sequence[EnsembleMember],
    bounds: Sequence[Bounds],
    random: Sequence[RandomEffectEstimate],
) -> tuple[list[EnsembleMember], float, tuple[ConstraintStatus, ...]]:
    """Return certified constrained ``members``, the largest violation and each constraint's status.

    Every member satisfies the constraints, so their mean does.
    """
    solved, violations, active = [], [], set()
    for member, bound in zip(members, bounds):
        relaxation = _MemberRelaxation(member, bound, random)
        try:
            residual, oracles = relaxation.impose(relaxation.indices)
        except InfeasibleError:
            conflict = find_minimal_infeasible_subset(relaxation.indices, relaxation.is_infeasible)
            raise make_infeasibility_error(relaxation.model, conflict) from None
        solved.append(relaxation.member)
        violations += [residual, *(oracle.violation for oracle in oracles)]
        active |= {oracle.index for oracle in oracles if oracle.is_active}
    return solved, max(violations), tuple(_build_status(o, o.index in active) for o in oracles)


def solve_constrained(
    members: Sequence[EnsembleMember],
    bounds: Sequence[Bounds],
    random: Sequence[RandomEffectEstimate],
) -> list[EnsembleMember]:
    """Return the constrained ``members``. Raises ``InfeasibleError``, which a search can catch."""
    relaxations = [
        _MemberRelaxation(member, bound, random) for member, bound in zip(members, bounds)
    ]
    for relaxation in relaxations:
        relaxation.impose(relaxation.indices)
    return [relaxation.member for relaxation in relaxations]


def find_violated_conditions(
    member: EnsembleMember, bounds: Bounds, random: Sequence[RandomEffectEstimate]
) -> frozenset[int]:
    """Return the indices of the conditions that ``member`` does not satisfy."""
    relaxation = _MemberRelaxation(member, bounds, random)
    oracles = (ConditionOracle(relaxation, index) for index in relaxation.indices)
    return frozenset(oracle.index for oracle in oracles if len(oracle.find_violated_points()))


def solve_uncertified(
    member: EnsembleMember, bounds: Bounds, random: Sequence[RandomEffectEstimate]
) -> EnsembleMember:
    """Return the constrained ``member``, uncertified. Raises ``InfeasibleError`` if infeasible."""
    relaxation = _MemberRelaxation(member, bounds, random)
    relaxation.impose(relaxation.indices, needs_certificate=False)
    return relaxation.member


def _build_status(oracle: ConditionOracle, is_active: bool) -> ConstraintStatus:
    constraint, points, equations = oracle.constraint, oracle.cut_points, None
    if oracle.is_equality:
        points = points if len(points) else constraint.base_point[None]
        stencil = oracle.fit.oracles[oracle.index].build_stencil(points)
        fields = stencil.inputs, stencil.weights, constraint.coefficients, constraint.limit
        equations = Equations(*fields)
    return ConstraintStatus(constraint.condition.text, is_active, equations)


def _prune_cuts(
    cuts: list[LinearConstraints], candidate: CandidateSolution | None
) -> list[LinearConstraints]:
    """Return ``cuts`` without the older ones inactive in ``candidate``, if there are too many."""
    count = sum(len(part.limits) for part in cuts)
    if count <= _MAX_CUTS or candidate is None:
        return cuts
    joined, recent = LinearConstraints.concatenate(cuts), np.arange(count) >= count - _MAX_CUTS // 2
    needed = joined.equal | (candidate.iterate.shared_duals != 0)
    return [joined.take(np.flatnonzero(needed | recent))]


class _MemberRelaxation:
    """The `Relaxation` and `RelaxedFit` of a ``member``, from its certified unconstrained fit."""

    def __init__(
        self, member: EnsembleMember, bounds: Bounds, random: Sequence[RandomEffectEstimate]
    ) -> None:
        model = member.model
        self.initial, self.bounds, self.random = member, bounds, random
        self.response_scale = model.compute_response_scale()
        self.names = [
            name
            for name, layout in model.layouts.items()
            if get_constraints_on_term(model, layout.term_index)
        ]
        self.indices = range(len(model.constraints))
        self.cached_blocks: list[TermBlock] | None = None
        self._set_member(member)

    @cached_property
    def model(self) -> BoundModel:
        """The materialized model, built lazily so that inactive constraints change nothing."""
        return materialize_blocks(self.initial.model, self.names)

    @cached_property
    def program(self) -> Program:
        return self.model.build_program(self.bounds, self.initial.train_mask)

    def impose(
        self, indices: Sequence[int], needs_certificate: bool = True
    ) -> tuple[float, list[ConditionOracle]]:
        """Solve under the conditions ``indices``; return the KKT residual and their oracles."""
        oracles, candidate = [ConditionOracle(self, index) for index in indices], None
        equations = build_equations(oracles)
        if any(len(part.limits) for part in equations):
            candidate = self.solve(LinearConstraints.concatenate(equations))
            self.set_solution(candidate)
        residual = run_cutting_planes(
            oracles, self, equations, _MAX_ITER, candidate, needs_certificate
        )
        return residual, oracles

    def is_infeasible(self, indices: Sequence[int]) -> bool:
        self._set_member(self.initial)
        try:
            self.impose(indices)
        except InfeasibleError:
            return True
        return False

    def make_builder(self) -> ConstraintBuilder:
        model = self._update_model(self.model)
        return ConstraintBuilder(model, self.oracles, self.names)

    def set_solution(self, candidate: CandidateSolution) -> None:
        self._set_member(replace(self.member, model=self.model, candidate=candidate))

    def solve(self, cuts: LinearConstraints) -> CandidateSolution:
        # Least squares fails quickly if infeasible, so its feasibility LP is deferred.
        if not self.program.loss.is_quadratic:
            self._check_feasible(cuts)
        initial_eta = self.member.candidate.build_solution().fitted + self.program.offset
        try:
            candidate = solve_program(cuts.apply_to(self.program), initial_eta=initial_eta)
        except SolveError:
            self._check_feasible(cuts)  # a lattice may have generated more constraints
            raise
        if (
            not candidate.iterate.kkt_residual < _KKT_RTOL
            or candidate.iterate.loss > _MAX_RELATIVE_LOSS
        ):
            self._check_feasible(cuts)
        return candidate

    def _set_member(self, member: EnsembleMember) -> None:
        self.member = member
        self.predictor, _ = average_members([replace(member, weight=1.0)], self.random)
        self._update_model(member.model)

    def _update_model(self, model: BoundModel) -> BoundModel:
        """Return ``model`` with the breakpoints of ``member``, and update ``oracles`` to match."""
        for name in self.names:
            point = self.member.block_solutions[name]
            model = model.with_block(name, model.layouts[name].block.specialize_to(point))
        blocks = [model.layouts[name].block for name in self.names]
        if self.cached_blocks is None or not all(map(is_, blocks, self.cached_blocks)):
            self.cached_blocks, self.oracles = blocks, build_oracles(model)
        return model

    def _check_feasible(self, cuts: LinearConstraints) -> None:
        if not cuts.is_feasible(self.program, self.response_scale):
            raise InfeasibleError from None
