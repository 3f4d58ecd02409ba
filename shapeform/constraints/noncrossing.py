"""Separation oracle for quantile crossing, over the whole bounding box of the training data."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.oracle.dc_bound import maximize_difference
from shapeform.constraints.oracle.max_violation import SeparationOracle
from shapeform.data.design import Inputs
from shapeform.design.bound_constraint import BoundConstraint
from shapeform.design.bound_model import BoundModel
from shapeform.design.domain import Domain
from shapeform.design.predictor import Predictor
from shapeform.formula.conditions import Constraint, FitReference
from shapeform.terms.base import PiecewiseStructure
from shapeform.terms.function import Function

_ORDER = Constraint("the order of the quantiles", ((FitReference(), 1.0),), (), 0.0, False, ())
# Minimum separation of adjacent quantiles at a cut, relative to the response scale, so that few
# cuts order them everywhere. A term with oblique breakpoints can cross between more cuts.
# Empirical.
_SEPARATION, _OBLIQUE_SEPARATION = 1e-4, 2e-3
_CLEARANCE = _SEPARATION / 50  # added to a difference, so that touching quantiles also get cuts
_BIG_M = 1e4  # in response scales; an offset that excludes the other levels of ``by``
_CONSTANT = PiecewiseStructure([()], [], [])
_PAIRED_POINTS = 3  # largest violations of the other terms, paired with the oblique term's


class NoncrossingOracle:
    """The oracle for differences of the fits of ``models``. Raises if they cannot be bounded."""

    def __init__(self, models: Sequence[BoundModel]) -> None:
        first = self.model = models[0]
        constraint = BoundConstraint(_ORDER, Domain(first.design, first.sample.table), first.sample)
        _check_bounded(first, constraint)
        structures = {
            index: PiecewiseStructure.merge(
                [
                    part.block.get_piecewise_structure()
                    for p in models
                    for part in p.get_layouts(index).values()
                ]
            )
            for index in first.shaped
        }
        oblique = [index for index, part in structures.items() if part is None]
        if len(oblique) > 1:
            raise constraint.make_error("two terms bend along slanted lines. Use spline() for one")
        self.oblique_index = oblique[0] if oblique else None
        self.oracle = SeparationOracle(constraint, structures | dict.fromkeys(oblique, _CONSTANT))
        self.response_scale = first.compute_response_scale()
        self.min_separation = self.response_scale * (
            _OBLIQUE_SEPARATION if oblique else _SEPARATION
        )

    def find_crossing(self, low: Predictor, high: Predictor) -> tuple[float, Inputs | None]:
        """Return a bound on ``low - high``, and the inputs at which cuts are needed, if any."""
        if self.oblique_index is None:
            bound, points = self._find_violation(low, high)
            return bound, self.oracle.build_stencil(points).inputs if len(points) else None
        index = self.oblique_index
        terms = (low.terms[self.oblique_index], high.terms[self.oblique_index])
        others = 1 - np.eye(len(terms[0].functions))
        high = _fix_term(high, index, np.zeros(len(others)))
        convex = self.model.shaped[index].curvature[0] > 0
        maxima = []
        for pair, mask in zip(zip(terms[0].functions, terms[1].functions), others):
            masked = _fix_term(low, index, -_BIG_M * self.response_scale * mask)
            rest_bound = self._find_violation(masked, high)[0]
            first, second = (partial(_evaluate_negated, f) for f in pair[::-1]) if convex else pair
            limits, atol = terms[0].ranges[::2], self.min_separation / 4
            maxima.append(maximize_difference(first, second, limits, -rest_bound - atol, atol))
        bounds, maximizers = zip(*maxima)
        bound, points = self._find_violation(_fix_term(low, index, np.array(bounds)), high)
        points = points[:_PAIRED_POINTS]
        return bound, self._pair_points(points, maximizers) if len(points) else None

    def _find_violation(self, low: Predictor, high: Predictor) -> tuple[float, Array]:
        def compute_excess(inputs: Inputs) -> Array:
            return low(inputs) - high(inputs) + _CLEARANCE * self.response_scale

        zeros = np.zeros(len(self.oracle.constraint.coefficients))
        bound, points = self.oracle.find_max_violation(
            compute_excess, zeros, self.response_scale, _CLEARANCE / 2
        )
        return (bound - _CLEARANCE) * self.response_scale, points

    def _pair_points(self, points: Array, maximizers: Sequence[Array]) -> Inputs:
        """Combine each of ``points`` with the oblique term's ``maximizers`` for its level."""
        assert self.oblique_index is not None
        inputs = self.oracle.build_stencil(points).inputs
        selected = [maximizers[i] for i in inputs.groups.get(self.oblique_index, [0] * len(points))]
        inputs = inputs.take(np.repeat(np.arange(len(points)), list(map(len, selected))))
        return replace(
            inputs, covariates=inputs.covariates | {self.oblique_index: np.vstack(selected)}
        )


def _check_bounded(model: BoundModel, order: BoundConstraint) -> None:
    if not model.graph.intercept:
        raise order.make_error("the formula has no intercept. Add one")
    for term in model.shaped.values():
        if term.traits.is_nonconvex:
            raise order.make_error(f"{term.label} is not a convex model. Use a smooth term")
    for name, layout in model.layouts.items():
        if not layout.block.supports_pointwise:
            raise order.make_error(
                f"{name} has no fixed columns between the rows. Use a smooth term"
            )
    for constraint in model.constraints:
        if constraint.condition.is_equality and constraint.constrains_intercept:
            raise order.make_error(f"all levels would meet where {constraint.condition.text}")


def _fix_term(predictor: Predictor, index: int, values: Array) -> Predictor:
    """Return ``predictor`` with the term ``index`` replaced by the constant ``values`` per
    level.
    """
    functions = tuple(partial(_evaluate_constant, value) for value in values)
    term = replace(predictor.terms[index], functions=functions)  # type: ignore[arg-type]
    return replace(predictor, terms=predictor.terms | {index: term})


def _evaluate_constant(value: float, x: Array) -> Array:
    return np.full(len(x), value)


def _evaluate_negated(function: Function, x: Array) -> Array:
    return -function(x)
