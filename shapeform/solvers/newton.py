"""Solve a program with a smooth loss by the proximal Newton method (Lee, Sun and Saunders, 2014).

This is IRLS whose inner solver is column generation, under all constraints of the program.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from shapeform.arrays import Array
from shapeform.losses.profiled import GramCorrection
from shapeform.program.block import WorkingSet
from shapeform.program.program import Program, Solution
from shapeform.solvers import irls
from shapeform.solvers.column_generation import solve_with_reduced_basis
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss
from shapeform.solvers.master_problem import Iterate, MasterProblem, Subproblem
from shapeform.solvers.qp import dispatch
from shapeform.solvers.warm_start import estimate_initial_eta
from shapeform.tolerances import CANCELLATION_RTOL

_SCORE_RTOL = 1e-9  # between the loss's scores and its model's, relative to the working response
# The forcing term of the inexact Newton step of a profiled loss, and its limit on inner solves.
_FORCING_RTOL, _MAX_INNER_SOLVES = 0.01, 20
_MAX_PROBE = 30.0  # bound on the step over which the empirical curvature is measured


@dataclass(frozen=True)
class NewtonResult:
    """The last full ``step`` in eta, with its ``iterate`` and ``solution``.

    ``converged`` is false if the iteration stopped only because of ``gain``.
    """

    iterate: Iterate
    solution: Solution
    step: Array
    converged: bool


def solve_by_newton(
    program: Program, sets: Sequence[WorkingSet], start: Solution | Array | None, gain: float
) -> NewtonResult:
    """Solve ``program`` from the working ``sets``.

    ``start`` is a feasible solution, or a linear predictor ``(row_count,)`` that may be infeasible.
    With ``gain=0`` it stops when the loss's scores agree with those of the working model, so that
    certifying that model certifies the fit. Otherwise it also stops once an iteration lowers the
    loss by less than ``gain`` times the null loss.
    """
    solver = _NewtonSolver(program, sets, start, gain)
    irls.run_irls(solver.start, solver.propose_step, solver.should_stop)
    assert solver.result
    return solver.result


class _NewtonSolver:
    """The inner solver and stopping rule. Each solve starts from the previous active set."""

    def __init__(
        self,
        program: Program,
        sets: Sequence[WorkingSet],
        start: Solution | Array | None,
        gain: float,
    ) -> None:
        self.program, self.sets, self.gain = program, sets, gain
        null = IrlsIterate(SampleLoss.from_program(program), irls.compute_null_eta(program))
        if start is None:
            start = estimate_initial_eta(program, null.eta)
        if isinstance(start, Solution):
            self.start = IrlsIterate(null.sample_loss, *self._unpack_solution(start))
            self.is_feasible = True
        elif start is None:
            self.start, self.is_feasible = null, not program.shared
        else:
            self.start, self.is_feasible = IrlsIterate(null.sample_loss, start), False
        unit = program.loss.eta_unit
        self.eta_size = unit + np.abs(self.start.eta).max()
        magnitude = program.weights @ self.start.derivatives[1] * unit * self.eta_size
        self.null_loss = null.deviance
        self.rounding_error = CANCELLATION_RTOL * (null.deviance + magnitude)
        self.qp_solver: Callable[[Subproblem, bool], Iterate] = dispatch.solve_qp
        self.damping = _compute_majorizer(self.start)
        self.result: NewtonResult | None = None

    def propose_step(self, current: IrlsIterate) -> Proposal:
        self.working = current.build_working_values(self.damping)
        self._solve_working_model(current, 0.0)
        program, master = self.program, self.master
        rows = program.response, current.eta + program.offset, program.weights
        if correction := GramCorrection.from_loss(program.loss, *rows, self.working.weights):
            self._correct_step(current, correction)
        eta, coefficients = self._unpack_solution(self.solution)
        solver_error = 10 * self.iterate.kkt_residual * master.scale**2 * self.working.weights.sum()
        max_increase = self.rounding_error + solver_error if self.is_feasible else np.inf
        return Proposal(eta, coefficients, max_increase=max_increase)

    def _solve_working_model(self, current: IrlsIterate, shift: Array | float) -> None:
        """Solve the least squares model at ``current``, with ``shift`` added to its response."""
        working = self.working._replace(response=self.working.response + shift)
        working_program = irls.build_working_program(self.program, working)
        self.master = MasterProblem.from_program(working_program, self.qp_solver)
        self.iterate = solve_with_reduced_basis(self.master, self.sets)
        self.solution, self.sets = self.iterate.build_solution(), self.iterate.sets
        self.qp_solver = partial(dispatch.solve_qp, warm_start=self.solution)
        self.step = np.where(self.program.weights > 0, self.solution.fitted, 0) - current.eta
        self.shift = shift

    def _correct_step(self, current: IrlsIterate, correction: GramCorrection) -> None:
        """Replace the step under the information ``W`` by Newton's under ``W - C``.

        That is the step whose response is shifted by ``inv(W) C step``. The fixed point is found by
        Anderson acceleration (Walker and Ni, 2011), so the solvers need only diagonal weights.
        """
        weights = self.working.weights / self.working.weights.sum()
        divisor, shifts, errors = np.where(weights > 0, weights, 1), [], []
        tolerance = _FORCING_RTOL * np.sqrt(weights @ self.step**2)
        for _ in range(_MAX_INNER_SOLVES):  # the outer iteration checks convergence
            shifts.append(correction.apply(self.step) / divisor)
            errors.append(np.sqrt(weights) * (shifts[-1] - self.shift))
            if np.linalg.norm(errors[-1]) <= tolerance + CANCELLATION_RTOL:
                return
            mixture = np.linalg.lstsq(np.diff(errors, axis=0).T, errors[-1])[0]
            self._solve_working_model(current, shifts[-1] - mixture @ np.diff(shifts, axis=0))

    def should_stop(self, previous: IrlsIterate, current: IrlsIterate) -> bool:
        """Record a full step as the result. After a shortened step, increase the damping."""
        loss = previous.compute_objective() if self.is_feasible else np.inf
        self.is_feasible = True
        if current.step_size < 1:
            mean_curvature = self.working.weights.sum() / self.program.weights.sum()
            self.damping = _compute_majorizer(current)
            if self.damping is None:
                self.damping = np.minimum(_measure_curvature(previous, self.step), mean_curvature)
            # If no step size helps, the step is solver error on rows whose eta has diverged.
            return bool(self.gain and self.result and current.compute_objective() >= loss)
        if self.damping is not None:
            self.damping = self.damping / 10
        master = self.master
        mismatch = (current.derivatives[0] - previous.derivatives[0]) / self.working.curvature
        mismatch_norm = np.sqrt(master.space.weights @ (mismatch + self.step - self.shift) ** 2)
        converged = mismatch_norm <= _SCORE_RTOL * master.scale + CANCELLATION_RTOL * self.eta_size
        # Under separation the loss decreases indefinitely, but it is bounded by zero.
        converged = converged or loss <= CANCELLATION_RTOL * self.null_loss
        self.result = NewtonResult(self.iterate, self.solution, self.step, converged)
        return converged or bool(
            self.gain and loss - current.compute_objective() <= self.gain * self.null_loss
        )

    def _unpack_solution(self, solution: Solution) -> tuple[Array, Array]:
        """Return eta, and the penalized coefficients times the square roots of their penalties."""
        penalty = self.program.absorbed_penalty
        scaled = [(np.sqrt(penalty) * solution.absorbed)[penalty > 0]]
        for name, block in self.program.blocks.items():
            part = solution.block_solutions[name]
            penalty = block.get_penalty(part.working_set.variables)
            scaled.append((np.sqrt(penalty) * part.coefficients)[penalty > 0])
        # A row of weight zero has no response, and its fitted value may be anything.
        return np.where(self.program.weights > 0, solution.fitted, 0), np.concatenate(scaled)


def _compute_majorizer(iterate: IrlsIterate) -> Array | None:
    rows = iterate.sample_loss
    return rows.loss.compute_majorizer(rows.response, iterate.eta + rows.offset)


def _measure_curvature(iterate: IrlsIterate, step: Array) -> Array:
    """Return the empirical curvature of the loss from ``iterate`` along a rejected ``step``."""
    probe = step.clip(-_MAX_PROBE, _MAX_PROBE)
    rows = iterate.sample_loss
    loss, eta = rows.profile(iterate.eta), iterate.eta + rows.offset
    compute_deviance = partial(loss.compute_deviance, rows.response)
    change = compute_deviance(eta + probe) - compute_deviance(eta)
    excess = change / 2 + iterate.derivatives[0] * probe
    return np.where(np.abs(probe) > 1, 2 * excess / np.maximum(probe**2, 1), 0)
