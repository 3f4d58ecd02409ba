"""Find aliased coefficients and the terms that cause the collinearity."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.errors import format_list
from shapeform.formula.graph import format_product
from shapeform.linalg.residualizer import Residualizer
from shapeform.terms.smooth.sizing import is_product_term

_RTOL = 1e-8  # relative to the summed magnitudes of terms that should cancel


@dataclass(frozen=True)
class Collinearity:
    """``lost`` has the term index (-1 for the intercept) and name of each aliased column, and
    ``groups`` describes each dependent set. ``pinned`` indexes the collinear linear columns that
    sign constraints fix at zero, which leaves the others identified.
    """

    lost: tuple[tuple[int, str], ...]
    groups: tuple[str, ...]
    pinned: tuple[int, ...] = ()


def diagnose_collinearity(
    model: BoundModel, residualizer: Residualizer, coefficients: Array
) -> Collinearity:
    """Find the aliased columns of ``model``, given the ``residualizer`` of its unpenalized columns
    and the fitted linear ``coefficients`` ``(column_count,)``.
    """
    graph, names, columns = model.graph, list(model.names), model.unpenalized
    # Sign-constrained columns are checked as unconstrained, unless they are fixed at zero.
    constrained = [
        (column.term_index, column.name) for column in model.design.columns if column.sign
    ]
    is_fixed = _find_fixed_zeros(model, coefficients[model.signs != 0])
    extra = [model.sign_constrained.matrix[:, ~is_fixed]]
    names += [name for name, is_zero in zip(constrained, is_fixed) if not is_zero]
    for index, term in model.shaped.items():
        if is_product_term(term):  # all its columns are penalized
            continue
        has_slope = term.smooth or term.traits.is_nonconvex or term.curvature
        monotone = np.multiply(term.direction, has_slope)
        axes = np.flatnonzero([True] if term.mode_shape else monotone)
        extra.append(model.whiten(model.inputs.covariates[index][:, axes]))
        names += [(index, term.x[j].label) for j in axes]
    if len(names) > len(model.names):
        columns, residualizer = np.hstack([columns, *extra]), model.build_residualizer(*extra)
    null = residualizer.compute_null_space()
    involved = null != 0
    if graph.intercept:  # shaped terms are centered, so only linear columns alias it
        means = residualizer.means * [index not in model.shaped for index, _ in names]
        affected = np.abs(means @ null) > _RTOL * (np.abs(means) @ np.abs(null))
        involved[0] = affected & graph.reports_intercept

    aliased, groups = [], []
    for combination, mask in zip(null.T, involved.T):
        group = [names[i] for i in np.flatnonzero(mask)]
        labels = [model.describe_column(index, name) for index, name in group]
        labels += _list_absorbing_effects(model, residualizer, columns[:, 1:] * combination[1:])
        aliased += group
        groups.append(format_list(labels, 12) + " (constant)" * (len(labels) == 1))
    indices = np.flatnonzero(model.signs)[is_fixed]
    return Collinearity(tuple(dict.fromkeys(aliased)), tuple(groups), tuple(indices.tolist()))


def _find_fixed_zeros(model: BoundModel, coefficients: Array) -> Array:
    """Return a mask of the sign-constrained collinear ``coefficients`` zero in every optimum."""
    is_fixed = coefficients == 0
    if not is_fixed.any():
        return is_fixed
    null = model.build_residualizer(model.sign_constrained.matrix).compute_null_space()
    cone = null[model.unpenalized.shape[1] :][is_fixed]
    rhs = np.zeros(len(cone))
    # A coefficient is not fixed if a null direction increases it and decreases no other.
    is_fixed[is_fixed] = [
        d.any() and linprog(-d, -cone, rhs, bounds=(-1, 1)).fun > -_RTOL for d in cone
    ]
    return is_fixed


def _list_absorbing_effects(
    model: BoundModel, residualizer: Residualizer, parts: Array
) -> list[str]:
    """Return labels of the fixed effects that absorb the sum of the columns of ``parts``."""
    if residualizer.absorption is None or model.effects is None:
        return []
    effects = model.effects.split_by_factor(
        residualizer.absorption.estimate_effects(parts.sum(axis=1))
    )
    sizes = [np.ptp(effect) for effect in effects]
    threshold = _RTOL * np.ptp(parts, axis=0).max()
    pairs = zip(model.graph.effects, sizes)
    return [f"the fixed effects of {format_product(p)}" for p, size in pairs if size > threshold]
