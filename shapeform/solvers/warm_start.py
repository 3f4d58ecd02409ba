"""A warm start for IRLS, in a model with only unpenalized columns and fixed effects.

It runs undamped IRLS by normal equations, which cost a third of a QR factorization but lose
precision. So the result is only a starting value, returned only on convergence. One exact iteration
from there usually suffices.
"""

import numpy as np
from scipy import linalg

from shapeform.arrays import TINY, Array
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.factorizations import factor_independent_columns
from shapeform.program.linear_blocks import FixedEffects
from shapeform.program.program import Program
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls

_STEP_BUDGET = 12  # more steps suggest separation, where a warm start does not help
# Thresholds on the maximum change of eta, for convergence and for divergence.
_ETA_TOL, _DIVERGENCE_THRESHOLD = 0.01, 30.0
_PIVOT_RTOL = 1e-10  # a smaller relative Cholesky pivot means collinearity, and no warm start


def estimate_initial_eta(program: Program, null_eta: Array) -> Array | None:
    """Return a starting eta ``(row_count,)`` without offset, iterating from ``null_eta``.

    Return None if ``program`` has blocks or random effects, or the iteration does not converge.
    """
    if program.blocks or program.projected is None or program.absorbed_penalty.any():
        return None
    columns, observed = np.array(program.projected, order="F"), program.weights > 0
    if program.intercept:
        columns[:, 1:] -= columns[:, 1:].mean(axis=0)
    if program.absorbed and program.intercept:  # the effects span the intercept
        columns = columns[:, 1:]

    def propose_step(current: IrlsIterate) -> Proposal:
        majorizer = program.loss.compute_majorizer(program.response, current.eta + program.offset)
        working = current.build_working_values(majorizer)
        sqrt_w = np.sqrt(working.weights)
        eta = _fit_wls(columns, program.absorbed, sqrt_w, sqrt_w * working.response)
        return Proposal(eta * observed, max_increase=np.inf)

    change = np.inf

    def should_stop(previous: IrlsIterate, current: IrlsIterate) -> bool:
        nonlocal change
        change = np.abs(current.eta - previous.eta).max()  # NaN if the columns are collinear
        change /= program.loss.eta_unit
        return not _ETA_TOL < change < _DIVERGENCE_THRESHOLD or current.iteration == _STEP_BUDGET

    eta = program.loss.compute_initial_eta(program.response, null_eta + program.offset, share=0.5)
    eta = null_eta if eta is None else eta - program.offset
    start = IrlsIterate(SampleLoss.from_program(program), eta)
    eta = run_irls(start, propose_step, should_stop).eta
    return eta if change <= _ETA_TOL else None


def _fit_wls(columns: Array, effects: FixedEffects | None, sqrt_w: Array, target: Array) -> Array:
    """Return the weighted least squares fit. ``target`` is the response times ``sqrt_w``."""
    weighted = columns.T * sqrt_w
    gram, rhs = weighted @ weighted.T, weighted @ target
    norms = np.sqrt(np.maximum(gram.diagonal(), TINY))
    if effects is None:
        return columns @ _solve_normal_equations(gram, rhs, norms)
    absorption = Absorption(effects, sqrt_w)
    sums = np.column_stack([absorption.multiply_weighted(row) for row in (*weighted, target)])
    solved = absorption.solve_normal_equations(sums)
    explained = sums[:, :-1].T @ solved
    slopes = _solve_normal_equations(gram - explained[:, :-1], rhs - explained[:, -1], norms)
    level_effects = (solved[:, -1] - solved[:, :-1] @ slopes) / absorption.norms
    return columns @ slopes + effects.indicators @ level_effects


def _solve_normal_equations(gram: Array, rhs: Array, norms: Array) -> Array:
    """Solve the normal equations. Collinear columns get NaN: omitting them gives a poor start."""
    upper, kept = factor_independent_columns(gram / norms / norms[:, None], _PIVOT_RTOL)
    solution = np.full(len(rhs), np.nan)
    solution[kept] = linalg.cho_solve((upper, False), (rhs / norms)[kept], check_finite=False)
    return solution / norms
