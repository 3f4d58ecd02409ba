"""Reparameterize polynomial columns around the center of the data, to improve conditioning.

Over the years 1990 to 2024, the lower powers match ``x**5`` to twelve digits, so it is numerically
collinear. With ``u = (x - 2007) / 16``, the columns ``1, u, ..., u**5`` have the same span and are
well conditioned. Each column is therefore expanded as a polynomial in ``u``, and the columns of
lower degree are subtracted from it in exact arithmetic::

    x    = 2007 + 16 u                     leaves u
    x**2 = 2007**2 + 64224 u + 256 u**2    leaves u**2

Only columns that the formula has are subtracted, so the span never changes, even if it skips a
power or has no intercept.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.data import linear
from shapeform.data.expressions import Evaluator, States
from shapeform.data.linear import Levels, LinearColumn
from shapeform.errors import DataError
from shapeform.formula import ModelGraph
from shapeform.formula.functions import BASIS_FUNCTIONS, get_operands, parse_options
from shapeform.formula.nodes import Binary, Call, Node, Number, get_function_name

# The key of the origins among the learned states. The other keys are calls, so none collides.
ORIGINS = "origins of powers"
# A column is unchanged if its estimated relative residual on the lower powers is at least this.
_SAFE_RESIDUAL = 1e-6
# Below this relative residual, the variances of the raw coefficients would overflow.
_MIN_RESIDUAL = 1e-100
# Expanding a higher power would lose more digits than it saves.
_MAX_DEGREE = 20

Component = tuple[str, int]
Monomial = tuple[Component, ...]  # sorted, with each component repeated by its power
Polynomial = dict[Monomial, Fraction]
Key = TypeVar("Key")


@dataclass(frozen=True)
class Product:
    """A multiple of a product of numeric ``variables`` and of ``others``, such as levels."""

    multiple: Fraction = Fraction(1)
    variables: tuple[Node, ...] = ()
    others: tuple[Component, ...] = ()

    def __mul__(self, other: "Product") -> "Product":
        return Product(
            self.multiple * other.multiple,
            self.variables + other.variables,
            self.others + other.others,
        )


@dataclass(frozen=True)
class Reparameterization:
    """The ``polynomials`` that replace columns, by column index, and the ``variables`` in them.

    ``params_transform`` maps the coefficients of the constant and the reparameterized columns to
    those of the constant and the original columns.
    """

    variables: frozenset[Node]
    polynomials: dict[int, Polynomial]
    params_transform: Matrix

    def apply(self, matrix: Array, values: dict[str, Array], evaluator: Evaluator) -> None:
        """Overwrite the reparameterized columns of ``matrix``, given the factors' ``values``."""
        shifted = dict(values)
        for node in self.variables:
            center, scale = evaluator.states[ORIGINS].get(str(node), (0, 1))
            shifted[str(node)] = (evaluator.evaluate_finite(node) - center) / scale
        for index, polynomial in self.polynomials.items():
            matrix[:, index] = 0
            for monomial, weight in polynomial.items():
                product = np.full(len(matrix), float(weight))
                linear.multiply(product, monomial, shifted)
                matrix[:, index] += product


def learn_origins(
    graph: ModelGraph, columns: tuple[LinearColumn, ...], levels: Levels, evaluator: Evaluator
) -> None:
    """Store in ``evaluator`` a center and scale for each variable with nearly collinear powers."""
    products = _build_products(graph, columns, levels)
    powers = {index: Counter(p.variables) for index, p in products.items() if p.variables}
    if all(exponents.total() == 1 for exponents in powers.values()):
        return
    used: dict[Node, set[int]] = defaultdict(set)
    for exponents in powers.values():
        for node, power in exponents.items():
            used[node].add(power)
    variation = {node: _compute_variation(evaluator.evaluate_finite(node)) for node in used}
    for index, exponents in powers.items():
        # Each power in the formula, up to this column's, scales the residual by the variation.
        counts = {node: sum(lower <= exponents[node] for lower in used[node]) for node in exponents}
        residual = math.prod(variation[node] ** count for node, count in counts.items())
        if residual < _MIN_RESIDUAL:
            raise DataError(f"{columns[index].name} varies too little for its size; use center()")
        if residual < _SAFE_RESIDUAL:
            origins = evaluator.states.setdefault(ORIGINS, {})
            origins |= {
                str(node): _choose_origin(evaluator.evaluate_finite(node)) for node in exponents
            }


def reparameterize(
    graph: ModelGraph, columns: tuple[LinearColumn, ...], levels: Levels, states: States
) -> Reparameterization:
    """Run Gaussian elimination on the polynomials of ``columns``, in order of increasing degree."""
    transform = sparse.eye_array(1 + len(columns), format="csr")
    if ORIGINS not in states:
        return Reparameterization(frozenset(), {}, transform)
    origins, products = states[ORIGINS], _build_products(graph, columns, levels)
    # Each entry has a leading monomial, a polynomial, and its weights on the original columns.
    reduced: list[tuple[Monomial, Polynomial, dict[int, Fraction]]] = []
    if graph.intercept:
        reduced.append(((), {(): Fraction(1)}, {0: Fraction(1)}))
    polynomials, transform = {}, transform.tolil()
    for index, product in sorted(products.items(), key=lambda item: len(item[1].variables)):
        polynomial, weights = _expand(product, origins, levels), {1 + index: Fraction(1)}
        for lead, pivot, pivot_weights in reduced:
            if multiplier := polynomial.get(lead):
                polynomial = _add(polynomial, pivot, -multiplier)
                weights = _add(weights, pivot_weights, -multiplier)
        if polynomial:  # empty for an aliased column
            lead, size = max(polynomial.items(), key=lambda item: abs(item[1]))
            polynomial, weights = _add({}, polynomial, 1 / size), _add({}, weights, 1 / size)
            reduced.append((lead, polynomial, weights))
        if any(str(node) in origins for node in product.variables):
            polynomials[index] = polynomial
            for source, weight in weights.items():
                transform[source, 1 + index] = float(weight)
    variables = frozenset(node for product in products.values() for node in product.variables)
    return Reparameterization(variables, polynomials, transform.tocsr())


def _compute_variation(values: Array) -> float:
    """Return the standard deviation of ``values`` over their root mean square; 1 if constant."""
    if values.min() == values.max():
        return 1.0
    scaled = values / np.abs(values).max()
    return float(scaled.std() / np.sqrt(np.mean(scaled**2)))


def _choose_origin(values: Array) -> list[float]:
    """Return a center and scale. The center is in ``values``, so even powers attain zero."""
    center = values[np.abs(values - values.mean()).argmin()]
    _, exponent = math.frexp(np.abs(values - center).mean())
    return [float(center), 2.0**exponent]


def _build_products(
    graph: ModelGraph, columns: tuple[LinearColumn, ...], levels: Levels
) -> dict[int, Product]:
    """Return the unconstrained columns by index. Mixing in others would alter a sign constraint."""
    nodes = linear.get_linear_factors(graph)

    def to_product(text: str, part: int) -> Product:
        node = nodes[text]
        if isinstance(node, Call) and node.function == "poly" and parse_options(node).get("raw"):
            return _expand_power(get_operands(node)[0], part + 1) or Product(others=((text, part),))
        if text in levels or get_function_name(node) in BASIS_FUNCTIONS:
            return Product(others=((text, part),))
        return _factorize(node)

    return {
        index: math.prod((to_product(*part) for part in column.components), start=Product())
        for index, column in enumerate(columns)
        if not column.sign
    }


def _factorize(node: Node) -> Product:
    match node:
        case Call("I", (inner,)):
            return _factorize(inner)
        case Number(value):
            return Product(Fraction(value))
        case Binary("*", left, right):
            return _factorize(left) * _factorize(right)
        case Binary("/", left, Number(value)) if value:
            return _factorize(left) * Product(1 / Fraction(value))
        case Binary("**", base, Number(value)) if value in range(1, _MAX_DEGREE + 1):
            return _expand_power(base, int(value)) or Product(variables=(node,))
    return Product(variables=(node,))


def _expand_power(base: Node, exponent: int) -> Product | None:
    product = _factorize(base)
    if max(len(product.variables), 1) * exponent > _MAX_DEGREE:
        return None
    return math.prod([product] * exponent, start=Product())


def _expand(product: Product, origins: dict[str, list[float]], levels: Levels) -> Polynomial:
    factors: list[Polynomial] = []
    for text in map(str, product.variables):
        center, scale = origins.get(text, (0, 1))
        factors.append({(): Fraction(center), ((text, 0),): Fraction(scale)})
    for text, index in product.others:
        if text in levels and index == 0:  # one minus the rest, so the levels sum to the constant
            others = range(1, len(levels[text]))
            rest: Polynomial = {((text, other),): Fraction(-1) for other in others}
            factors.append({(): Fraction(1), **rest})
        else:
            factors.append({((text, index),): Fraction(1)})
    polynomial: Polynomial = {(): product.multiple}
    for factor in factors:
        total: Polynomial = {}
        for monomial, multiplier in factor.items():
            raised = {tuple(sorted(key + monomial)): weight for key, weight in polynomial.items()}
            total = _add(total, raised, multiplier)
        polynomial = total
    return polynomial


def _add(
    first: dict[Key, Fraction], second: dict[Key, Fraction], multiplier: Fraction
) -> dict[Key, Fraction]:
    """Return ``first + multiplier * second``, without zero entries."""
    changed = {key: first.get(key, 0) + multiplier * weight for key, weight in second.items()}
    return {key: weight for key, weight in (first | changed).items() if weight}
