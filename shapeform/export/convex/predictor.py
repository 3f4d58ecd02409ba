"""Split a fit into a constant and variable parts, and sum these with a common DCP curvature."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import cvxpy as cp
import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import powers
from shapeform.data.design import Design, Inputs
from shapeform.data.deviations import get_deviation_bases
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import select_columns
from shapeform.data.linear import get_linear_factors
from shapeform.design.predictor import FittedTerm, Predictor, sum_effects
from shapeform.errors import (
    ConfigError,
    DataError,
    InvalidRowsError,
    format_list,
    format_suggestion,
)
from shapeform.export.convex.atoms import (
    AtomBuilder,
    NotDcpError,
    Value,
    build_plane_function,
    evaluate_planes,
)
from shapeform.export.convex.lines import approximate_concave
from shapeform.formula import TermSpec
from shapeform.formula.functions import BASIS_FUNCTIONS, get_input_columns
from shapeform.formula.graph import Deviation, format_product
from shapeform.formula.nodes import Node, get_function_name
from shapeform.terms.curves import Curve, Product
from shapeform.terms.function import Function
from shapeform.terms.pooled import build_deviation_curves

_CONCAVE, _CONVEX = -1, 1
_MIN_TOLERANCE = 1e-7
_RANGE_RTOL = 1e-12  # relative to the residual scale; a curve with a smaller range is constant


@dataclass(frozen=True)
class _Part:
    """A summand. ``build`` takes a curvature sign, and ``label`` names it in errors."""

    label: str
    build: Callable[[int], Value]

    def try_build(self, sign: int) -> Value | None:
        with suppress(NotDcpError):
            value = self.build(sign)
            if value.is_convex() if sign == _CONVEX else value.is_concave():
                return value
        return None


def build_expression(
    design: Design, fit: Predictor, columns: Mapping[str, Any], tolerance: float, noise: float
) -> cp.Expression:
    """Return ``eta`` of ``fit``, with the offset, at ``columns`` (values or CVXPY expressions).

    ``tolerance`` is the relative approximation error, and ``noise`` the residual scale.
    """
    if not (isinstance(tolerance, float) and _MIN_TOLERANCE <= tolerance < 1):
        message = f"the tolerance must be a number from {_MIN_TOLERANCE:g} to 1, not {tolerance!r}"
        raise ConfigError(message)
    atoms, shape = _parse_columns(design, columns)
    try:
        return _sum_parts(_Splitter(design, fit, atoms, tolerance, _RANGE_RTOL * noise), fit, shape)
    except InvalidRowsError as error:  # the user gave values, and no rows
        raise DataError(error.reason + (f" at {error.example}" if error.example else "")) from None


def _sum_parts(splitter: "_Splitter", fit: Predictor, shape: tuple[int, ...]) -> cp.Expression:
    """The sum of the parts, in a curvature that they all have."""
    failures = []
    for sign in (_CONCAVE, _CONVEX):
        values: list[Value] = [part.try_build(sign) for part in splitter.parts]
        failures.append([part.label for part, v in zip(splitter.parts, values) if v is None])
        if not failures[-1]:
            total = sum(values, cp.Constant(np.full(math.prod(shape), splitter.constant)))
            eta = _clip_total(total, fit.bounds, sign) + splitter.get_offset()
            return cp.reshape(eta, shape, order="C")
    names = format_list(splitter.atoms.variables)
    raise ConfigError(
        f"by CVXPY's rules the model is not concave in {names} because of {format_list(failures[0])}, "
        f"and not convex because of {format_list(failures[1])}. Declare one curvature, make a "
        "transformed covariate a column of its own, or give some of these columns values"
    )


def _clip_total(total: Value, bounds: tuple[float, float], sign: int) -> Value:
    """Apply the one of ``bounds`` that preserves curvature. Neither is active on the training
    range.
    """
    clip, bound = (cp.maximum, bounds[0]) if sign == _CONVEX else (cp.minimum, bounds[1])
    return clip(total, bound) if np.isfinite(bound) and not total.is_affine() else total


def _compute_range(function: Function, ranges: Array) -> float:
    """Return the largest range of ``function`` along one covariate, with the others at their means."""
    lines = (np.where(mask, ranges, ranges[1]) for mask in np.eye(ranges.shape[1], dtype=bool))
    return float(max(np.ptp(function(line)) for line in lines))


def _parse_columns(
    design: Design, columns: Mapping[str, Any]
) -> tuple[AtomBuilder, tuple[int, ...]]:
    """Return the atom builder for ``columns``, and the variables' common shape."""
    names = [column.name for column in design.required_columns]
    if unknown := [name for name in columns if name not in names]:
        raise ConfigError(
            f"the model reads no column {unknown[0]!r}{format_suggestion(unknown[0], names)}"
        )
    if missing := [name for name in names if name not in columns]:
        raise ConfigError(f"give a value or a CVXPY variable for {format_list(missing)}")
    variables = {n: v for n, v in columns.items() if isinstance(v, cp.Expression)}
    values = {name: [v] for name, v in columns.items() if name not in variables}
    if non_scalar := [name for name, (v,) in values.items() if np.ndim(v)]:
        raise ConfigError(f"{non_scalar[0]} must be one value, or a CVXPY expression")
    shapes = {value.shape for value in variables.values()} - {()}
    if len(shapes) > 1:
        raise ConfigError(f"the variables must have one shape, not {format_list(map(str, shapes))}")
    shape = shapes.pop() if shapes else ()
    flat = {n: cp.vec(v + np.zeros(shape), order="C") for n, v in variables.items()}
    fixed = (column for column in design.required_columns if column.name in values)
    table = select_columns(pd.DataFrame(values, index=[0]), fixed, design.types)
    # Use the unstandardized columns, whose curvature CVXPY can verify.
    states = {key: state for key, state in design.states.items() if key != powers.ORIGINS}
    return AtomBuilder(
        flat, Evaluator(replace(table, types=design.types), states, design.fills)
    ), shape


class _Splitter:
    def __init__(
        self,
        design: Design,
        fit: Predictor,
        atoms: AtomBuilder,
        tolerance: float,
        negligible: float,
    ) -> None:
        self.design, self.atoms, self.tolerance = design, atoms, tolerance
        self.negligible = negligible
        self.factors = get_linear_factors(design.graph)
        self._check_factors()
        row = self._build_row()
        params = design.reparameterization.params_transform @ np.append(
            fit.intercept, fit.coefficients
        )
        self.constant = float(params[0] + sum_effects(fit.effects, row.effects)[0])
        self.parts = list(self._split_linear(params[1:] * row.linear[0]))
        self.deviations: dict[int, list[Curve]] = defaultdict(list)  # by term index
        self.parts += self._split_random(fit, row)
        for term_index, fitted in fit.terms.items():
            term, code = design.graph.terms[term_index], row.groups.get(term_index, [0])[0]
            assert isinstance(term, TermSpec)
            x, deviations = row.covariates[term_index][0], self.deviations[term_index]
            self.parts += self._split_shaped(term, fitted, code, x, deviations)
        if design.offset and atoms.is_variable(design.offset):
            offset = design.offset
            self.parts.append(_Part(f"the offset {offset}", lambda _: atoms.build_atom(offset)))

    def get_offset(self) -> float:
        """An offset that does not vary."""
        offset = self.design.offset
        return (
            self.atoms.build_atom(offset) if offset and not self.atoms.is_variable(offset) else 0.0
        )

    def _check_factors(self) -> None:
        design, graph = self.design, self.design.graph
        nodes = [node for text, node in self.factors.items() if text in design.levels]
        nodes += [
            node for node in self.factors.values() if get_function_name(node) in BASIS_FUNCTIONS
        ]
        nodes += [n for term in graph.shaped for n in term.covariates if design.get_type(n).order]
        nodes += [
            n for t in graph.shaped for n, count in zip(t.covariates, t.level_counts) if count
        ]
        if node := next(filter(self.atoms.is_variable, [*nodes, *graph.groupings]), None):
            names = format_list(column.name for column in get_input_columns(node))
            raise ConfigError(
                f"{node.label} has no form as a CVXPY expression, so give {names} a value"
            )

    def _build_row(self) -> Inputs:
        """The inputs, with a one in place of each expression that varies."""
        design, evaluator = self.design, self.atoms.evaluator
        varying = [*filter(self.atoms.is_variable, design.graph.expressions)]
        evaluator.cache |= dict.fromkeys(varying, np.ones(1))
        for effect, product in zip(design.effects, design.graph.effects):
            if effect.encode(product, evaluator, "nan")[0] < 0:
                raise DataError(f"the fixed effects of {format_product(product)} lack this level")
        return replace(design, states=evaluator.states, offset=None).evaluate(evaluator)

    def _split_linear(self, weights: Array) -> Iterator[_Part]:
        for column, weight in zip(self.design.columns, weights):
            nodes = [self.factors[text] for text, _ in column.components]
            varying = list(filter(self.atoms.is_variable, nodes))
            if not varying:
                self.constant += weight
            elif weight:
                yield _Part(column.name, partial(self._build_monomial, weight, varying))

    def _split_random(self, fit: Predictor, row: Inputs) -> Iterator[_Part]:
        for j, (term, estimate) in enumerate(zip(self.design.graph.random.values(), fit.random)):
            if (code := row.random[0, j]) < 0:
                continue
            intercept, *slopes = estimate.coefficients[code]
            self.constant += intercept
            if isinstance(term, Deviation):  # only its sum with the common curve has the shape
                bases = get_deviation_bases(self.design.graph, term, self.design.states)
                for basis, curve in zip(bases, build_deviation_curves(bases, np.array(slopes))):
                    self.deviations[basis.term_index].append(curve)
                continue
            for k, (node, slope) in enumerate(zip(term.slopes, slopes)):
                if self.atoms.is_variable(node):
                    yield _Part(term.label, partial(self._build_monomial, slope, [node]))
                else:
                    self.constant += slope * row.slopes[j][0, k]

    def _build_monomial(self, weight: float, nodes: list[Node], sign: int) -> Value:
        return weight * reduce(cp.multiply, map(self.atoms.build_atom, nodes))

    def _split_shaped(
        self, term: TermSpec, fitted: FittedTerm, code: int, x: Array, deviations: list[Curve]
    ) -> Iterator[_Part]:
        function = fitted.functions[code]
        varies = list(map(self.atoms.is_variable, term.covariates))
        self.constant += fitted.constants[code]
        if not any(varies):
            self.constant += function(x[None])[0] + sum(c(x[[c.axis]])[0] for c in deviations)
        elif (products := function.to_products()) is None:
            atol = self.tolerance * _compute_range(function, fitted.ranges)
            yield _Part(
                term.label, lambda _: build_plane_function(function, self._build_x(term, x), atol)
            )
        else:
            products += [(curve,) for curve in deviations]
            for axis, curves in self._collect_curves(term, products, varies, x).items():
                node, (low, _, high) = term.covariates[axis], fitted.ranges[:, axis]
                label = f"{node.label} in {term.label}" if len(varies) > 1 else term.label
                yield _Part(
                    label, partial(self._build_lines, Curve.from_sum(curves), node, low, high)
                )

    def _build_x(self, term: TermSpec, x: Array) -> list[Value]:
        pairs = zip(term.covariates, x)
        return [
            self.atoms.build_atom(node) if self.atoms.is_variable(node) else value
            for node, value in pairs
        ]

    def _collect_curves(
        self, term: TermSpec, products: list[Product], varies: list[bool], x: Array
    ) -> dict[int, list[Curve]]:
        """The curves of each covariate that varies, with the others at their values."""
        by_axis = defaultdict(list)
        for product in products:
            varying = [curve for curve in product if varies[curve.axis]]
            weight = math.prod(c(x[[c.axis]])[0] for c in product if not varies[c.axis])
            if not varying:
                self.constant += weight
            elif len(varying) == 1:
                by_axis[varying[0].axis].append(varying[0].scale(weight))
            elif weight:
                names = format_list(term.covariates[curve.axis].label for curve in varying)
                raise ConfigError(
                    f"{names} interact in {term.label}, which is then neither concave nor convex. "
                    "Give all but one of them values, or fit with s=1 or with joint()"
                )
        return by_axis

    def _build_lines(self, curve: Curve, node: Node, low: float, high: float, sign: int) -> Value:
        lines = approximate_concave(curve.scale(-sign), low, high, self.tolerance, self.negligible)
        if lines is None:
            raise NotDcpError
        affine = evaluate_planes(lines, [self.atoms.build_atom(node) - low])
        return -sign * (affine[0] if len(lines) == 1 else cp.min(affine, axis=0))
