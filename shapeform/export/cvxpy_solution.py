"""Read a fit back from its named CVXPY problem, to which a user may have added constraints.

A constraint on the coefficients can change the active knots and the quadratic approximation. So two
steps alternate: column generation with the restricted coefficients fixed, and a solve on the
resulting working sets.
"""

from collections.abc import Sequence
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd

from shapeform.design.bound_model import SIGNED
from shapeform.design.ensemble import EnsembleMember
from shapeform.errors import ConfigError, SolveError
from shapeform.export.cvxpy_problem import (
    INTERCEPT,
    MemberProblem,
    Variables,
    build_coefficients,
    build_member_problems,
    build_problem,
    select_pattern_values,
)
from shapeform.likelihood.linearization import Likelihood, linearize_model, select_likelihood
from shapeform.losses import Strategy
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.program import EFFECTS, RANDOM, UNPENALIZED
from shapeform.program.row_mapping import RepeatedRowsBlock
from shapeform.solvers.qp.cvxpy_backend import run_clarabel
from shapeform.solvers.solve import solve_program

_MAX_ITER = 100
_ETA_ATOL = 1e-6  # RMS change in eta whose square is below the solver's tolerance


def from_cvxpy(members: Sequence[EnsembleMember], solved: cp.Problem) -> pd.DataFrame:
    """Return each term's values on the training rows, from ``solved``, the problem of ``members``.

    If constraints on coefficients were added, the fit is first iterated to their optimum.
    """
    parts, variables = build_member_problems(members), dict(solved.var_dict)
    original, values = build_problem(parts, variables)
    if any(variable.value is None for variable in original.variables()):
        raise ConfigError(
            f"the problem has no solution for this model's variables (status {solved.status}); "
            "solve a problem from its to_cvxpy() first"
        )
    # CVXPY's expressions have no test of equality, but the same ones print alike.
    existing = set(map(str, original.constraints))
    added = [constraint for constraint in solved.constraints if str(constraint) not in existing]
    restricted = {variable.name() for constraint in added for variable in constraint.variables()}
    same_objective = str(solved.objective) == str(original.objective)
    if (
        restricted
        and same_objective
        and restricted <= set(build_coefficients(parts[0].bound_model).names)
    ):
        values = _solve_restricted(parts, values, variables, added, restricted)

    sample = parts[0].bound_model.sample
    weights = np.array([member.weight for member in members])
    means = {term: weights @ np.array([v[term].value for v in values]) for term in values[0]}
    terms = {term: sample.to_series(mean[sample.pattern_index]) for term, mean in means.items()}
    if parts[0].bound_model.design.offset:
        terms["offset"] = sample.to_series(sample.inputs.offset)
    return pd.DataFrame(terms)


def _solve_restricted(
    parts: list[MemberProblem],
    values: list[dict[str, cp.Expression]],
    variables: Variables,
    added: list[cp.Constraint],
    restricted: set[str],
) -> list[dict[str, cp.Expression]]:
    """Return the term values at the optimum under ``added`` constraints on ``restricted`` names."""
    loss = parts[0].bound_model.loss
    if INTERCEPT in restricted and parts[0].blocks and not loss.is_quadratic:
        raise ConfigError(f"under the {loss} loss, shaped terms allow no constraint on Intercept")
    for _ in range(_MAX_ITER):
        previous = parts
        parts = [_extend_working_sets(p, v, variables, restricted) for p, v in zip(parts, values)]
        problem, values = build_problem(parts, variables)
        run_clarabel(cp.Problem(problem.objective, problem.constraints + added))
        if all(map(_has_converged, previous, parts)):
            return values
    raise SolveError(f"the restricted fit did not converge in max_iter={_MAX_ITER} iterations")


def _extend_working_sets(
    part: MemberProblem,
    values: dict[str, cp.Expression],
    variables: Variables,
    restricted: set[str],
) -> MemberProblem:
    """Return ``part`` after column generation with the ``restricted`` coefficients fixed."""
    model = part.bound_model
    coef, patterns = build_coefficients(model), model.sample.pattern_index
    if select_likelihood(model) is Likelihood.CONDITIONAL:  # one step of Fisher scoring
        model = linearize_model(model, part.eta[patterns])
        part = replace(part, member=replace(part.member, model=model))
    # Shaped terms are centered, so under least squares the intercept has no bearing on them.
    fixed = np.isin(coef.names, list(restricted - {INTERCEPT}))
    current = np.array([variables[name + part.suffix].value for name in coef.names])
    offset = coef.columns[:, fixed] @ current[fixed]
    bounded = ~fixed & (coef.signs != 0)
    slopes = model.unpenalized[:, model.graph.intercept : model.linear_slice.start]
    blocks = dict(part.blocks)
    blocks[UNPENALIZED] = LinearBlock(np.hstack([coef.columns[:, ~fixed & ~bounded], slopes]))
    if bounded.any():
        blocks[SIGNED] = LinearBlock(
            coef.columns[:, bounded] * coef.signs[bounded], nonnegative=True
        )
    if model.effects:
        blocks[EFFECTS] = model.effects
    if model.random:
        blocks[RANDOM] = model.random
    if not part.blocks and (INTERCEPT in restricted or fixed.all()):  # nothing to search
        return replace(part, eta=np.array([term.value for term in values.values()]).sum(axis=0))

    program = model.build_program({}, part.member.train_mask)
    row_blocks = {name: RepeatedRowsBlock(block, patterns) for name, block in blocks.items()}
    program = replace(program, offset=program.offset + offset[patterns], blocks=row_blocks)
    result = solve_program(
        program, initial_sets={name: part.working_sets[name] for name in part.blocks}
    )
    sets = {name: part.working_sets[name] | result.sets[name] for name in part.blocks}
    return replace(
        part,
        working_sets=sets,
        eta=offset + select_pattern_values(model, result.build_solution().fitted),
    )


def _has_converged(previous: MemberProblem, part: MemberProblem) -> bool:
    def count_working(p: MemberProblem) -> int:
        return sum(
            len(p.working_sets[name].variables) + len(p.working_sets[name].constraint_ids)
            for name in p.blocks
        )

    change = np.average((part.eta - previous.eta) ** 2, weights=part.bound_model.weights) ** 0.5
    is_stationary = part.bound_model.loss.strategy is not Strategy.IRLS or change < _ETA_ATOL
    return count_working(part) == count_working(previous) and is_stationary
