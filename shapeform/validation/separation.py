"""Check for responses out of range, separation and extreme covariate spacing."""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.data.linear import get_linear_factors
from shapeform.data.sample import Sample
from shapeform.design.bound_model import SIGNED, BoundModel
from shapeform.errors import DataError, ExtremeValuesError, SeparationError, format_list
from shapeform.formula import ModelGraph
from shapeform.formula.functions import unwrap_factor
from shapeform.formula.graph import Deviation, format_product
from shapeform.losses import Loss
from shapeform.program.linear_blocks import LinearBlock
from shapeform.program.program import RANDOM
from shapeform.solvers.newton import solve_by_newton
from shapeform.solvers.presolve.pipeline import presolve_program
from shapeform.solvers.solve import CandidateSolution
from shapeform.terms.smooth.sizing import is_product_term

_LOSS_RTOL = 1e-10  # IRLS stops at a smaller decrease, relative to the initial loss
_DIVERGENT_STEP = 0.1  # a larger step in eta at that point indicates divergence
_MIN_CONTRIBUTION = 0.01  # the message omits columns below this fraction of the largest
_MAX_SPACING_RATIO = 1e4  # of a covariate's largest spacing to the lower quartile


def check_response(graph: ModelGraph, sample: Sample, loss: Loss) -> None:
    """Raise ``DataError`` if the response of ``sample`` is outside the domain of ``loss``."""
    invalid, allowed = loss.find_invalid_responses(sample.response)
    if invalid.any():
        raise DataError(
            f"under the {loss} loss {graph.response.label} must be {allowed}, but is not in "
            f"{sample.table.describe_rows(invalid)} (such as {sample.response[invalid][0]:g})"
        )


def check_replication(model: BoundModel) -> None:
    """Raise if no level of a random term of ``model`` has more rows than effects, unless the noise
    variance is known.
    """
    for term, codes in zip(model.graph.random.values(), model.sample.inputs.random.T):
        row_count = np.bincount(codes).max()
        slope_count = 0 if isinstance(term, Deviation) else len(term.slopes)
        if row_count > 1 + slope_count or model.compute_min_noise_variance():
            continue
        rows = "just one row" if row_count == 1 else f"at most {row_count} rows"
        hint = "remove a slope" if row_count > 1 else "remove it"
        if term.product[1:] and not term.slopes:
            hint += (
                f", or for slopes write re({format_product(term.product[:-1])}; {term.product[-1]})"
            )
        raise DataError(
            f"every level of {term.label} has {rows}, so its effects cannot be told from the "
            f"noise; {hint}"
        )


def check_separation(model: BoundModel) -> CandidateSolution | None:
    """Raise if terms of ``model`` without a bound or penalty let some rows' ``eta`` diverge.

    IRLS then keeps moving those rows by about one per iteration after the loss has converged. For a
    linear model this check is also the fit, so it is completed and returned.
    """
    sample, loss = model.sample, model.loss
    boundary_sign = loss.compute_boundary_sign(sample.response)
    if not (boundary_sign.any() or loss.absorbs_intercept):
        return None
    terms = {name: model.shaped[layout.term_index] for name, layout in model.layouts.items()}
    bounded = [name for name, term in terms.items() if term.V or term.smooth] + [RANDOM]
    blocks = {name: block for name, block in model.build_blocks({}).items() if name not in bounded}
    signed, signed_names = collect_signed_columns(model)
    if signed_names:
        blocks[SIGNED] = LinearBlock(signed, nonnegative=True)
    program, postsolve = presolve_program(model.assemble_program(blocks))
    sets = [block.get_initial_working_set() for block in program.blocks.values()]
    last = solve_by_newton(program, sets, None, _LOSS_RTOL)
    solution = postsolve(replace(last.solution, fitted=last.step))
    diverging = loss.find_diverging_rows(sample.response, solution.fitted, _DIVERGENT_STEP)
    if model.effects and not loss.is_stratified:
        # An effect whose level is fitted almost perfectly is finite but converges slowly. Unlike a
        # divergent direction, its step moves some of the level's rows away from their responses.
        codes = sample.inputs.effects[:, np.argmax(model.effects.level_counts)]
        diverging &= (
            np.bincount(codes, boundary_sign * solution.fitted < -_DIVERGENT_STEP)[codes] == 0
        )
    diverging |= abs(boundary_sign.sum()) == len(boundary_sign)
    if not diverging.any():
        if model.shaped or model.random:
            return None
        if not last.converged:
            last = solve_by_newton(program, last.iterate.sets, last.solution, 0.0)
        return CandidateSolution(last.iterate, postsolve)
    unbounded = [n for n, term in terms.items() if n in blocks and not term.traits.is_nonconvex]
    shaped = any(solution.block_solutions[name].coefficients.any() for name in unbounded)
    columns = [] if shaped else _find_separating_columns(model, solution.fitted)
    constants = "the fixed effects" if model.effects else "the intercept"
    cause = "the model" if shaped else format_list(columns) or constants
    remedy = (
        "leave out smooth=none, or set V=cv"
        if shaped
        else _suggest_random_effect(model, columns)
        + "remove or merge the columns that single them out"
    )
    raise SeparationError(
        f"separation: {cause} can fit {sample.table.describe_rows(diverging)} perfectly as weights "
        f"go to infinity, so no {loss} fit exists; {remedy}, or leave those rows out"
    )


def collect_signed_columns(model: BoundModel) -> tuple[Array, list[str]]:
    """Return the unpenalized columns ``(pattern_count, count)`` whose coefficients are nonnegative,
    and their names.

    Under a loss that absorbs the intercept, they include the slope of each monotone smooth
    covariate. The profiled parameters diverge with that slope, so its ridge does not bound it.
    """
    columns = [model.sign_constrained.matrix]
    names = [column.name for column in model.design.columns if column.sign]
    for index, term in model.shaped.items():
        if model.loss.absorbs_intercept and term.smooth and not is_product_term(term):
            for axis in np.flatnonzero(term.direction):
                x = model.inputs.covariates[index][:, axis, None]
                columns.append(term.direction[axis] * (x - x.mean()) / (x.std() or 1))
                names.append(model.describe_column(index, term.x[axis].label))
    return np.hstack(columns), names


def _find_separating_columns(model: BoundModel, step: Array) -> list[str]:
    """Return the names of the columns that contribute to the divergent ``step``."""
    signed, signed_names = collect_signed_columns(model)
    names = [model.describe_column(index, name) for index, name in model.names] + signed_names
    pattern_step = np.empty(len(model.unpenalized))
    pattern_step[model.sample.pattern_index] = step
    direction = model.build_residualizer(signed).compute_coefficients(pattern_step)
    contribution = np.abs(direction) * np.ptp(np.hstack([model.unpenalized, signed]), axis=0)
    order = np.argsort(-contribution, kind="stable")
    return [names[i] for i in order if contribution[i] > _MIN_CONTRIBUTION * contribution.max()]


def _suggest_random_effect(model: BoundModel, columns: list[str]) -> str:
    """Return advice to use ``re()`` if a factor's levels are among the separating ``columns``."""
    design = model.design
    for column in design.columns:
        factors = [text for text, _ in column.components]
        if column.name in columns and all(text in design.levels for text in factors):
            nodes = get_linear_factors(design.graph)
            product = format_product(tuple(unwrap_factor(nodes[text]) for text in factors))
            return f"write re({product}) in place of that factor to shrink its levels, "
    return ""


def check_covariate_spacing(model: BoundModel) -> None:
    """After a failed solve, raise if a covariate of ``model`` has extremely uneven spacing."""
    for index, term in model.shaped.items():
        for node, x in zip(term.covariates, model.inputs.covariates[index].T):
            spacing = np.diff(np.unique(x))
            if len(spacing) and spacing.max() > _MAX_SPACING_RATIO * np.quantile(
                spacing, 0.25, method="lower"
            ):
                raise ExtremeValuesError(
                    f"{term.label} cannot be fitted accurately, because {node.label} has a gap of "
                    f"{spacing.max():.3g} between its values and others of {spacing.min():.3g}; take its "
                    "log, clip it or round it"
                )
