"""Give the curve of every level of a ``pooled`` term the term's shape.

The common curve is fitted under the shape, with the deviations integrated out. Given that fit, the
levels are independent, and each has a normal posterior. Its deviation is the mode of that posterior
among the deviations that keep the shape: a small quadratic program, solved as a least distance
problem (Lawson and Hanson, 1974, chapter 23). Zero is always feasible. If the common slope is 2 and
a level's predicted deviation is -3, an increasing shape moves it to -2.

A joint fit would let the levels' constraints bias the common curve wherever it is nearly flat.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import linalg
from scipy.interpolate import BSpline
from scipy.optimize import nnls

from shapeform.arrays import TINY, Array
from shapeform.data.deviations import DeviationBasis, get_deviation_bases
from shapeform.design.bound_model import BoundModel
from shapeform.design.predictor import Predictor
from shapeform.errors import SolveError
from shapeform.formula.graph import Deviation
from shapeform.terms.smooth import BSplineBasis, SplineFunction
from shapeform.tolerances import KKT_TOLERANCE

_FEASIBILITY_RTOL = 1e-11  # a smaller violation, relative to the response's scale, is rounding


@dataclass(frozen=True)
class _Conditions:
    """A level has the shape if ``pattern * (matrix @ coefficients + slack) >= 0`` for one of the
    sign ``patterns`` ``(pattern_count, condition_count)``. Rows of ``matrix`` have norm one.
    """

    matrix: Array
    slack: Array
    patterns: Array


def impose_level_shapes(
    model: BoundModel, predictor: Predictor, fitted: Array
) -> tuple[Predictor, Array, float]:
    """Return ``predictor`` and its ``fitted`` values ``(row_count,)`` with deviations that keep the
    shapes of ``model``, and their largest KKT violation relative to the response's scale.
    """
    design, inputs = model.design, model.sample.inputs
    random, violation = list(predictor.random), 0.0
    for j, term in enumerate(design.graph.random.values()):
        if not isinstance(term, Deviation):
            continue
        estimate, bases = random[j], get_deviation_bases(design.graph, term, design.states)
        assert estimate.axes is not None and estimate.cov_factors is not None
        conditions, scale = _build_conditions(bases, predictor), model.compute_response_scale()
        matrix = conditions.matrix @ estimate.axes[1:] / scale
        effects = estimate.effects.reshape(estimate.width, -1).T.copy()
        for effect, factor in zip(effects, estimate.cov_factors):
            values = matrix @ effect + conditions.slack / scale
            step, residual = _project_onto_union(matrix @ factor, values, conditions.patterns)
            effect += factor @ step
            violation = max(violation, residual)
        if not violation < KKT_TOLERANCE:
            raise SolveError(
                f"a level of {term.label} misses its optimality conditions by {violation:.1e} (the "
                f"limit is {KKT_TOLERANCE:g}); transform covariates that have extreme values"
            )
        random[j] = replace(estimate, effects=effects.T.ravel())
        rows = inputs.random[:, j], inputs.slopes[j]
        fitted = fitted + (random[j].evaluate(*rows) - estimate.evaluate(*rows))
    return replace(predictor, random=tuple(random)), fitted, violation


def _build_conditions(bases: Sequence[DeviationBasis], predictor: Predictor) -> _Conditions:
    """Return the shape conditions on the coefficients of all ``bases``, given the common curves."""
    matrices, slacks, patterns = [], [np.zeros(0)], []
    for basis in bases:
        (common,), rows = predictor.terms[basis.term_index].functions, [np.zeros((0, basis.size))]
        assert isinstance(common, SplineFunction)
        for order, sign, has_mode in _iter_shapes(basis):
            components, breaks = _iter_components(common, basis.axis), basis.breaks
            rows.append(sign * _compute_control_points(basis.spline, breaks, order))
            # An interaction counts with its least favorable value of the other covariates.
            points = (sign * _compute_control_points(c, breaks, order) for c in components)
            slacks.append(np.sum([p.min(axis=1) for p in points], axis=0))
            count = len(rows[-1])
            patterns.append(2 * np.tri(count + 1, count, -1) - 1 if has_mode else [np.ones(count)])
        matrices.append(np.vstack(rows))
    matrix = linalg.block_diag(*matrices)
    norms = np.linalg.norm(matrix, axis=1)
    combinations = np.array([np.concatenate([[], *parts]) for parts in product(*patterns)])
    return _Conditions(matrix / norms[:, None], np.concatenate(slacks) / norms, combinations)


def _iter_shapes(basis: DeviationBasis) -> Iterator[tuple[int, int, bool]]:
    """Yield the order and sign of each constrained derivative, and whether it may change sign once."""
    term, axis = basis.term, basis.axis
    if axis >= len(term.x):
        return
    if direction := term.direction[axis]:
        yield 1, direction, False
    if term.mode_shape in ("unimodal", "ushaped"):
        yield 1, 1 if term.mode_shape == "unimodal" else -1, True
    elif basis.spline.k > 1 and (sign := direction if term.mode_shape else term.curvature[axis]):
        yield 2, sign, bool(term.mode_shape)


def _iter_components(function: SplineFunction, axis: int) -> Iterator[BSpline]:
    """Yield the main effect of covariate ``axis`` and then its interactions, as splines along it
    with a column for each basis function of the other covariates.
    """
    box = function.basis.box
    for component, coefficients in function.basis.split_coefficients(function.coefficients):
        if axis in component.axes:
            index = component.axes.index(axis)
            marginal = component.marginals[index]
            assert isinstance(marginal, BSplineBasis)
            knots = box.start[axis] + box.width[axis] * marginal.padded_knots
            columns = np.moveaxis(coefficients, index, 0).reshape(len(marginal), -1)
            yield BSpline(knots, columns, marginal.degree)


def _compute_control_points(spline: BSpline, breaks: Array, order: int) -> Array:
    """Return the B-spline coefficients on ``breaks`` of the derivative of ``order`` 1 or 2.

    By variation diminishing, the derivative changes sign no more often than they do.
    """
    second = spline(breaks, 2) if spline.k > 1 else np.zeros((len(breaks), 1))
    if order == 2:
        return np.asarray(second)
    first = spline(breaks, 1)
    interior = first[:-1] + np.diff(breaks)[:, None] / 2 * second[:-1]
    return np.vstack([first[0], interior, first[-1]])


def _project_onto_union(matrix: Array, values: Array, patterns: Array) -> tuple[Array, float]:
    """Return the shortest ``step`` with ``pattern * (values + matrix @ step) >= 0`` for one of
    ``patterns``, and its KKT residual.

    The distance from the farthest single condition bounds that from a pattern, so most are pruned.
    """
    best, residual, shortest = np.zeros(matrix.shape[1]), np.inf, np.inf
    signed = patterns * values
    if (slack := signed.min(axis=1, initial=0).max()) >= -_FEASIBILITY_RTOL:
        return best, float(-slack)
    norms = np.maximum(np.linalg.norm(matrix, axis=1), TINY)
    bounds = (-signed / norms).max(axis=1)
    for index in np.argsort(bounds, kind="stable"):
        if bounds[index] >= shortest:
            break
        normals = (patterns[index] / norms)[:, None] * matrix
        duals = bounds[index] * _solve_least_distance(
            normals, -signed[index] / norms / bounds[index]
        )
        step = duals @ normals  # stationarity and dual feasibility hold by construction
        slacks = signed[index] + norms * (normals @ step)
        error = max(-slacks.min(), slacks[duals > 0].max(initial=0))
        if error < KKT_TOLERANCE and (length := np.linalg.norm(step)) < shortest:
            best, residual, shortest = step, float(error), float(length)
    return best, residual


def _solve_least_distance(normals: Array, limits: Array) -> Array:
    """Return the duals of minimizing ``|x|`` under ``normals @ x >= limits``; zero if infeasible."""
    target = np.append(np.zeros(normals.shape[1]), 1)
    multipliers = nnls(np.vstack([normals.T, limits]), target, maxiter=100 * len(limits))[0]
    remainder = 1 - limits @ multipliers
    return np.asarray(multipliers / remainder if remainder > 0 else 0 * multipliers)
