"""Linear terms in SQL. A factor's columns become one coefficient looked up by level."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
from numpy.polynomial import Polynomial
from scipy.interpolate import BSpline, CubicSpline

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.linear import get_linear_factors
from shapeform.data.powers import ORIGINS, Monomial
from shapeform.errors import ConfigError
from shapeform.export.sql.expressions import ExpressionWriter
from shapeform.export.sql.functions import build_curve, build_polynomial
from shapeform.export.sql.values import (
    Sql,
    Value,
    divide,
    group_by_first,
    make_case,
    make_literal,
    multiply_values,
    sum_values,
)
from shapeform.formula.functions import BASIS_FUNCTIONS, parse_options
from shapeform.formula.nodes import Call, Node
from shapeform.terms.curves import Curve

MAX_DEGREE = 12  # above it, the power basis loses the documented accuracy


class LinearWriter:
    """``require`` makes a value a subquery column whose NULL makes the prediction NULL."""

    def __init__(
        self, design: Design, expressions: ExpressionWriter, require: Callable[[Sql], Sql]
    ) -> None:
        self.design, self.expressions, self.require = design, expressions, require
        self.nodes = {str(node): node for node in design.reparameterization.variables}
        self.nodes |= get_linear_factors(design.graph)
        self.inputs: dict[str, Sql] = {}
        for text in get_linear_factors(design.graph):  # also those whose coefficients are all zero
            self._get_input(text)

    def build_sum(self, coefficients: Array) -> Sql:
        """Return the sum of the linear columns times ``coefficients`` ``(column_count,)``."""
        levels = self.design.levels
        tables: dict[tuple, dict[tuple[int, ...], float]] = defaultdict(lambda: defaultdict(float))
        for keys, weight, restated in self._expand_monomials(coefficients):
            factors = [key for key in keys if key[0] in levels]
            numbers = tuple(key for key in keys if key[0] not in levels)
            group = tuple(text for text, _ in factors), numbers, restated and bool(numbers)
            tables[group][tuple(code for _, code in factors)] += weight
        summands = []
        for (texts, numbers, restated), table in tables.items():
            columns = [self._build_column(text, index, restated) for text, index in numbers]
            summands.append(multiply_values([self._build_lookup(texts, table), *columns]))
        return sum_values(summands)

    def _expand_monomials(self, coefficients: Array) -> Iterator[tuple[Monomial, float, bool]]:
        """Yield monomials with their weights, and whether their variables are standardized."""
        restated = self.design.reparameterization.polynomials
        for index, (column, coefficient) in enumerate(zip(self.design.columns, coefficients)):
            for keys, weight in restated.get(index, {column.components: 1}).items():
                yield keys, coefficient * float(weight), index in restated

    def _build_lookup(self, texts: Sequence[str], table: Mapping[tuple[int, ...], float]) -> Value:
        if not texts:
            return table[()]
        subtables = group_by_first(table).items()
        branches = ((code, self._build_lookup(texts[1:], rest)) for code, rest in subtables)
        return make_case(branches, 0.0, of=self._get_input(texts[0]))

    def _get_input(self, text: str) -> Sql:
        """A factor's code, a basis's argument, or a number."""
        if text not in self.inputs:
            node = self.nodes[text]
            if text in self.design.levels:
                codes = {level: code for code, level in enumerate(self.design.levels[text])}
                value = self.expressions.build_lookup(node, codes)
            else:
                value = self.expressions.build_number(node.children[0] if _is_basis(node) else node)
            self.inputs[text] = self.require(value)
        return self.inputs[text]

    def _build_column(self, text: str, index: int, restated: bool) -> Sql:
        node, x = self.nodes[text], self._get_input(text)
        if isinstance(node, Call) and _is_basis(node):
            return _build_basis_column(node, self.design.states[text], index, x)
        if restated and text in self.design.states[ORIGINS]:
            center, scale = self.design.states[ORIGINS][text]
            return divide(x - center, scale)
        return x


def _is_basis(node: Node) -> bool:
    return isinstance(node, Call) and node.function in BASIS_FUNCTIONS


def _build_basis_column(call: Call, state: dict, index: int, x: Sql) -> Sql:
    if state.get("raw"):
        return multiply_values([x] * (index + 1))
    degree = parse_options(call).get("degree", 1 if call.function == "poly" else 3)
    assert isinstance(degree, int)
    if degree > MAX_DEGREE:
        raise ConfigError(
            f"{call} cannot be written accurately in SQL; the limit is degree {MAX_DEGREE}"
        )
    if call.function == "poly":
        return make_literal(
            build_polynomial(_expand_orthogonal(state, index + 1), x - state["alpha"][0])
        )
    knots = np.array(state["knots"])
    if call.function == "cr":
        spline = CubicSpline(knots, np.eye(len(knots))[index], bc_type="natural")
        return build_curve(Curve.from_spline(0, spline, knots, ("tangent", "tangent")), x)
    spline = BSpline(knots, np.eye(len(knots) - degree - 1)[index + 1], degree)
    return build_curve(
        Curve.from_spline(0, spline, np.unique(knots), ("polynomial", "polynomial")), x
    )


def _expand_orthogonal(state: dict, degree: int) -> Array:
    """The coefficients of an orthonormal polynomial around the mean, from its recurrence."""
    alpha, norms = state["alpha"], state["norms2"]
    previous, current = Polynomial([0.0]), Polynomial([1.0])
    for k in range(degree):
        shifted = Polynomial([alpha[0] - alpha[k], 1])
        previous, current = current, shifted * current - norms[k] / norms[k - 1] * previous
    return current.coef / np.sqrt(norms[degree])
