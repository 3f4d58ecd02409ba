"""Average an ensemble of solutions into one predictor. Most ensembles have one member."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import SIGNED, BoundModel
from shapeform.design.predictor import FittedTerm, Predictor, sum_effects
from shapeform.errors import SolveError
from shapeform.formula import MaxMinSpec
from shapeform.linalg.residualizer import Residualizer
from shapeform.program.block import BlockSolution
from shapeform.program.program import EFFECTS, RANDOM, UNPENALIZED, Solution
from shapeform.solvers.solve import CandidateSolution
from shapeform.terms.function import Function
from shapeform.terms.random import RandomEffectEstimate
from shapeform.terms.smooth import SmoothBlock

# Tolerated difference between the fitted functions and the solution, relative to the solution's
# scale and, for rounding error, to its magnitude.
_DRIFT_RTOL, _ROUNDING_RTOL = 1e-5, 1e-12


@dataclass(frozen=True)
class EnsembleMember:
    """A ``model``, its ``train_mask`` (None for all rows), its ``candidate`` solution and its
    ensemble ``weight``.
    """

    model: BoundModel
    train_mask: Array | None
    candidate: CandidateSolution
    weight: float

    @cached_property
    def block_solutions(self) -> Mapping[str, BlockSolution]:
        return self.candidate.build_solution().block_solutions

    def get_residualizer(self) -> Residualizer:
        """Return the residualizer of the unpenalized columns, reusing the solver's if possible."""
        model, master = self.model, self.candidate.iterate.master
        reusable = (
            master.program.projected is model.unpenalized
            and master.program.absorbed is model.effects
        )
        return (
            master.space.residualizer
            if reusable and model.loss.is_quadratic
            else model.build_residualizer()
        )

    def compute_objective(self, solution: Solution) -> float:
        """Return the weighted deviance plus the penalties at ``solution``."""
        program = self.model.build_program({}, self.train_mask)
        used = program.weights > 0
        eta = solution.fitted + program.offset
        loss = program.loss.profile(program.response, eta, program.weights)
        objective = program.weights[used] @ loss.compute_deviance(program.response[used], eta[used])
        for name, block in program.blocks.items():
            result = solution.block_solutions[name]
            objective += block.get_penalty(result.working_set.variables) @ result.coefficients**2
        return float(objective)


def average_members(
    members: Sequence[EnsembleMember], random: Sequence[RandomEffectEstimate] = ()
) -> tuple[Predictor, Array]:
    """Return the weighted mean of ``members`` as a predictor, and its ``eta`` ``(row_count,)``.

    ``random`` has the random effects of the unconstrained model. Their standard errors are kept,
    and their values are replaced by the members' mean.
    """
    model = members[0].model.unwhitened
    inputs = model.inputs
    solutions = [member.candidate.build_solution() for member in members]
    weights = np.array([member.weight for member in members])

    def average_block(name: str) -> Array:
        return weights @ np.array(
            [solution.block_solutions[name].coefficients for solution in solutions]
        )

    unpenalized, has_sign = average_block(UNPENALIZED), model.signs != 0
    intercept = unpenalized[0] if model.graph.intercept else 0.0
    coefficients = np.zeros(len(has_sign))
    coefficients[~has_sign] = unpenalized[model.linear_slice]
    if has_sign.any():
        coefficients[has_sign] = average_block(SIGNED) * model.signs[has_sign]
    effects = model.effects.split_by_factor(average_block(EFFECTS)) if model.effects else []
    fitted = intercept + inputs.linear @ coefficients + sum_effects(effects, inputs.effects)
    for effect, codes in zip(effects, inputs.effects.T):
        center = np.average(effect[codes], weights=model.weights)
        effect -= center
        intercept += center

    if (source := members[0].model).random:
        blups = average_block(RANDOM)
        variables = map(source.random.get_variables, source.random.blocks)
        random = [replace(estimate, effects=blups[s]) for estimate, s in zip(random, variables)]
        fitted = fitted + source.unwhiten(source.random.indicators @ blups)

    terms = {}
    for term_index in model.shaped:
        term = _average_term(term_index, members, solutions, weights, unpenalized)
        values = _evaluate_term(model, term_index, term)
        center = np.average(values, weights=model.weights)
        terms[term_index] = replace(term, constants=term.constants - center)
        intercept, fitted = intercept + center, fitted + values
    fitted = fitted[model.sample.pattern_index]
    predictor = Predictor(float(intercept), coefficients, terms, tuple(effects), tuple(random))
    projected = members[0].model.whiten(fitted) - model.compute_first_stage_residuals(predictor)
    solved = weights @ np.array([solution.fitted for solution in solutions])
    _check_drift(members, projected, solved, solutions[0].scale)
    return predictor, fitted + model.sample.inputs.offset


def _average_term(
    index: int,
    members: Sequence[EnsembleMember],
    solutions: list[Solution],
    weights: Array,
    coefs: Array,
) -> FittedTerm:
    model, functions, constants = members[0].model.unwhitened, [], []
    for name, layout in model.get_layouts(index).items():
        fits = [_build_function(m.model, name, s) for m, s in zip(members, solutions)]
        functions.append(fits[0].average(fits, weights) if len(fits) > 1 else fits[0])
        constants.append(0.0 if layout.constant_index is None else coefs[layout.constant_index])
    x = model.inputs.covariates[index]
    ranges = [x.min(axis=0), model.weights @ x / model.weights.sum(), x.max(axis=0)]
    return FittedTerm(tuple(functions), np.array(constants), np.array(ranges))


def _evaluate_term(model: BoundModel, index: int, term: FittedTerm) -> Array:
    """Return ``term`` at each pattern. A tensor basis interpolates it from far fewer points."""
    inputs, (layout, *_) = model.inputs, model.get_layouts(index).values()
    x, evaluate = inputs.covariates[index], partial(term, codes=inputs.groups.get(index))
    if isinstance(layout.block, SmoothBlock) and index not in inputs.groups:
        return layout.block.basis_matrix.evaluate_in_span(evaluate, x)
    return evaluate(x)


def _build_function(model: BoundModel, name: str, solution: Solution) -> Function:
    layout, coefs = model.layouts[name], solution.block_solutions[UNPENALIZED].coefficients
    function = layout.block.build_function(
        coefs[layout.unpenalized], solution.block_solutions[name]
    )
    term = model.shaped[layout.term_index]
    if isinstance(term, MaxMinSpec) and (bound := term.truncate):  # includes the constants
        constant = coefs[0] + (
            0.0 if layout.constant_index is None else coefs[layout.constant_index]
        )
        return replace(function, limits=np.array([-bound, bound]) - constant)  # type: ignore[type-var]
    return function


def _check_drift(
    members: Sequence[EnsembleMember], fitted: Array, solved: Array, scale: float
) -> None:
    """Raise unless ``fitted`` matches the certified ``solved`` on all members' training rows."""
    model = members[0].model
    if any(isinstance(term, MaxMinSpec) and term.truncate for term in model.graph.shaped):
        return
    weights = model.row_weights / model.row_weights.sum()
    for member in members:
        weights = weights if member.train_mask is None else weights * member.train_mask
    drift = np.sqrt(weights @ (fitted - solved) ** 2)
    if not drift <= _DRIFT_RTOL * scale + _ROUNDING_RTOL * np.abs(fitted).max():
        raise SolveError(
            "the fitted function cannot be evaluated accurately; extreme covariate values can "
            "cause this, so transform them or set a bound V"
        )
