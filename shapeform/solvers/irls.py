"""Minimize a penalized loss by iteratively reweighted least squares (IRLS) with step halving.

The method is that of Nelder and Wedderburn (1972), damped as in Marschner (2011). An inner solver
minimizes the least squares model of the loss, and the loop shortens steps that increase the loss.

For Poisson counts 1 and 3 and an intercept that starts at 0, the scores are 0 and 2 and both
curvatures are 1. So the working responses are 0 and 2, and the first iteration moves the intercept
to 1. The next three give 0.736, 0.694 and 0.693, which is the log of the mean.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import SolveError
from shapeform.losses import Loss, Squared
from shapeform.losses.base import WorkingValues
from shapeform.program.program import Program

_MAX_ITER = 100
_MIN_STEP_SIZE = 1e-10  # of a full step


@dataclass(frozen=True)
class SampleLoss:
    """A ``loss`` bound to ``response``, ``weights`` and ``offset``, all ``(row_count,)``.

    IRLS passes all rows to ``loss`` in one call, so a loss may couple rows by profiling out
    nuisance parameters.
    """

    loss: Loss
    response: Array
    weights: Array
    offset: Array | float = 0.0

    @classmethod
    def from_program(cls, program: Program) -> "SampleLoss":
        return cls(program.loss, program.response, program.weights, program.offset)

    def profile(self, eta: Array) -> Loss:
        """Return the loss with its profiled parameters at their optimum for ``eta``."""
        return self.loss.profile(self.response, eta + self.offset, self.weights)

    def compute_deviance(self, eta: Array) -> Array:
        """Return the unit deviances at ``eta`` ``(row_count,)``, which excludes the offset."""
        return self.profile(eta).compute_deviance(self.response, eta + self.offset)

    def compute_derivatives(self, eta: Array) -> tuple[Array, Array]:
        """Return the scores and curvatures at ``eta`` ``(row_count,)``."""
        return self.profile(eta).compute_derivatives(self.response, eta + self.offset)


@dataclass(frozen=True)
class IrlsIterate:
    """``eta`` ``(row_count,)`` without its offset, and the penalized ``coefficients``.

    ``step_size`` is the fraction of the proposed step that was taken in number ``iteration``.
    """

    sample_loss: SampleLoss
    eta: Array
    coefficients: Array | float = 0.0
    iteration: int = 0
    step_size: float = 1.0

    @cached_property
    def deviance(self) -> float:
        return float(self.sample_loss.weights @ self.sample_loss.compute_deviance(self.eta))

    @cached_property
    def derivatives(self) -> tuple[Array, Array]:
        return self.sample_loss.compute_derivatives(self.eta)

    def compute_objective(self, penalties: Array | float = 1.0) -> float:
        """Return the deviance plus the ridge ``penalties`` on the coefficients."""
        return self.deviance + float(np.sum(penalties * np.square(self.coefficients)))

    def build_working_values(self, damping: Array | None = None) -> WorkingValues:
        """Return Newton's model of the loss, with curvatures of at least ``damping``."""
        (score, curvature), sample_loss = self.derivatives, self.sample_loss
        if damping is not None:
            curvature = np.maximum(curvature, damping)
        return sample_loss.loss.build_working_values(
            self.eta, sample_loss.weights, score, curvature
        )


@dataclass(frozen=True)
class Proposal:
    """An inner solver's ``eta`` and ``coefficients``, and the ridge ``penalties`` that it used.

    A step may increase the objective by ``max_increase``. If that is infinite, as from an
    infeasible start, the full step is taken and the objective is not evaluated. If the solver
    changed its variables, ``start`` is the current iterate in the new ones.
    """

    eta: Array
    coefficients: Array | float = 0.0
    penalties: Array | float = 1.0
    max_increase: float = 0.0
    start: IrlsIterate | None = None


def run_irls(
    start: IrlsIterate,
    inner_solver: Callable[[IrlsIterate], Proposal],
    should_stop: Callable[[IrlsIterate, IrlsIterate], bool],
) -> IrlsIterate:
    """Minimize ``start.sample_loss`` by the steps that ``inner_solver`` proposes.

    Return the first iterate for which ``should_stop(previous, current)``, or raise `SolveError`.
    """
    current = start
    for _ in range(_MAX_ITER):
        proposal = inner_solver(current)
        previous, current = current, _take_damped_step(proposal.start or current, proposal)
        if should_stop(previous, current):
            return current
    raise SolveError(
        f"the {start.sample_loss.loss} fit did not converge in {_MAX_ITER} iterations; the last one "
        f"changed the linear predictor by {np.abs(current.eta - previous.eta).max():.3g}"
    )


def shorten_scoring_step(current: IrlsIterate, proposal: Proposal) -> tuple[Proposal, float]:
    """Return a Fisher scoring ``proposal`` cut at Newton's minimum along it, and its step size.

    Scoring oscillates where the observed curvature is over twice the expected one, as at a large
    gamma response with high leverage. Under a canonical link the step size is one.
    """
    bound = current.sample_loss
    if proposal.max_increase == np.inf or bound.loss.link.is_identity:
        return proposal, 1.0
    eta_step, step = proposal.eta - current.eta, proposal.coefficients - current.coefficients
    squares, penalty = bound.weights * eta_step**2, np.sum(proposal.penalties * np.square(step))
    loss = bound.profile(current.eta)
    information = loss.compute_information(bound.response, current.eta + bound.offset)[1]
    expected, observed = squares @ information + penalty, squares @ current.derivatives[1] + penalty
    if observed <= expected:
        return proposal, 1.0
    size = float(expected / observed)
    eta, coefficients = current.eta + size * eta_step, current.coefficients + size * step
    return replace(proposal, eta=eta, coefficients=coefficients), size


def _take_damped_step(current: IrlsIterate, proposal: Proposal) -> IrlsIterate:
    """Halve the step from ``current`` to ``proposal`` until the objective does not increase."""
    trial = IrlsIterate(
        current.sample_loss, proposal.eta, proposal.coefficients, current.iteration + 1
    )
    if proposal.max_increase == np.inf:
        return trial
    limit = current.compute_objective(proposal.penalties) + proposal.max_increase
    while trial.step_size > _MIN_STEP_SIZE:
        if trial.compute_objective(proposal.penalties) <= limit:  # false for NaN
            break
        trial = replace(
            trial,
            eta=(current.eta + trial.eta) / 2,
            coefficients=(current.coefficients + trial.coefficients) / 2,
            step_size=trial.step_size / 2,
        )
    return trial


def build_working_program(program: Program, working: WorkingValues) -> Program:
    """Return ``program`` with its loss replaced by the least squares model ``working``."""
    offset = np.zeros(len(working.weights))
    return replace(
        program, loss=Squared(), response=working.response, weights=working.weights, offset=offset
    )


def compute_null_eta(program: Program) -> Array:
    """Return a constant eta ``(row_count,)`` that approximates the mean response of ``program``."""
    if not program.intercept:
        return np.zeros(len(program.offset))
    arguments = program.response, program.offset, program.weights
    return np.full(len(program.offset), program.loss.approximate_intercept(*arguments))
