"""Maximize a conditional or marginal likelihood under a fit's constraints, by Fisher scoring.

Each iteration solves the least squares model of the likelihood, so the last one is a convex
program whose optimality conditions are the likelihood's, and it is certified like any other. The
estimating equations of AR(1) noise under a link are solved in the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel, Bounds
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import SolveError
from shapeform.likelihood.conditional import get_bernoulli_counts
from shapeform.likelihood.linearization import Likelihood, linearize_model, select_likelihood
from shapeform.solvers.solve import solve_program

_MAX_ITER = 200
# Tolerances on the root mean square change of eta. That of a marginal likelihood is near the
# precision of its variances, which are not updated here.
_ETA_ATOL, _MARGINAL_ETA_ATOL = 1e-6, 1e-3
_STALL_TOLERANCE = 1e-4  # a smaller change that stops decreasing is the error of cutting planes


def shrink_joint_fit(model: BoundModel, eta: Array) -> Array:
    """Return a starting value from the joint MLE ``eta`` ``(row_count,)`` of ``model``, which is
    too large by about ``T / (T - 1)`` with ``T`` trials in a level of the fixed effects.
    """
    assert model.effects
    trials = get_bernoulli_counts(model)
    return eta if trials is None else eta * (1 - max(model.effects.level_counts) / trials.sum())


def average_eta(members: Sequence[EnsembleMember]) -> Array:
    """Return the mean ``eta`` ``(row_count,)`` of ``members``, without the offset."""
    eta = np.asarray(sum(m.weight * m.candidate.build_solution().fitted for m in members))
    return members[0].model.unwhiten(eta)


def run_fisher_scoring(
    members: Sequence[EnsembleMember],
    bounds: Sequence[Bounds],
    model: BoundModel,
    eta: Array,
    constrain: Callable[[list[EnsembleMember]], list[EnsembleMember]],
) -> list[EnsembleMember]:
    """Refit ``members`` under their ``bounds`` to the likelihood of ``model``, starting at ``eta``.

    ``constrain`` imposes the ``subject to`` constraints. The result is not yet constrained or
    certified, but its least squares model is that at the constrained optimum.
    """
    is_marginal = select_likelihood(model) is Likelihood.MARGINAL
    tolerance, last_change, step_size = (
        _MARGINAL_ETA_ATOL if is_marginal else _ETA_ATOL,
        np.inf,
        1.0,
    )
    for _ in range(_MAX_ITER):
        model, weights = _update_linearization(model, eta)
        refitted = [_refit_member(member, bound, model) for member, bound in zip(members, bounds)]
        step = average_eta(constrain(refitted)) - eta
        change = np.sqrt(np.average(step**2, weights=weights))
        if change < tolerance or last_change <= change < _STALL_TOLERANCE:
            return refitted
        # The objective is not evaluated, so a step that grows is damped instead.
        step_size = step_size / 2 if change >= last_change else min(1.25 * step_size, 1.0)
        members, eta, last_change = refitted, eta + step_size * step, change
    raise SolveError(
        f"Fisher scoring of the {model.unwhitened.loss} fit did not converge in {_MAX_ITER} "
        f"iterations; the last one changed the linear predictor by {change:.3g}"
    )


def _update_linearization(model: BoundModel, eta: Array) -> tuple[BoundModel, Array]:
    """Return ``model`` linearized at ``eta`` ``(row_count,)``, and its working weights."""
    if model.whitening:
        whitening = model.build_whitening(eta, model.whitening.correlation)
        return replace(model, whitening=whitening), whitening.working_weights
    model = linearize_model(model, eta)
    assert model.linearization
    return model, model.row_weights * model.linearization.curvature


def _refit_member(member: EnsembleMember, bounds: Bounds, source: BoundModel) -> EnsembleMember:
    """Return ``member`` solved under ``bounds`` for the linearization of ``source``."""
    if source.whitening:
        model = member.model.with_whitening(source.whitening)
    else:
        model = member.model.with_least_squares(source.linearization)
    program = model.build_program(bounds, member.train_mask)
    candidate = solve_program(program, initial_sets=member.candidate.sets)
    return replace(member, model=model, candidate=candidate)
