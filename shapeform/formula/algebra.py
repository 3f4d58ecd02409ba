"""Wilkinson-Rogers term algebra: ``(a + b) * c - a:c`` expands to ``a, b, c, b:c``.

The operators have the same meaning as in formulaic. Where formulaic would silently drop part of the
input (``x**2``, ``- x`` with no ``x``), this module raises `FormulaError`.
"""

from collections.abc import Iterable
from itertools import chain

from shapeform.errors import FormulaError
from shapeform.formula.functions import check_expression, get_input_columns, parse_integer
from shapeform.formula.graph import Product, format_product
from shapeform.formula.nodes import Binary, Node, Number, Unary

MAX_PRODUCTS = 2_000

Products = dict[frozenset[Node], Product]


def split_summands(node: Node) -> list[tuple[int, Node]]:
    """Return the ``(sign, summand)`` pairs of ``node``. Iterative, since sums can be long."""
    trailing = []
    while isinstance(node, Binary) and node.operator in "+-":
        trailing.append((1 if node.operator == "+" else -1, node.right))
        node = node.left
    if isinstance(node, Unary) and node.operator in "+-":
        return [(1 if node.operator == "+" else -1, node.operand), *reversed(trailing)]
    return [(1, node), *reversed(trailing)]


def update_products(products: Products, sign: int, node: Node) -> None:
    """Add the expansion of ``node`` to ``products`` in place, or remove it if ``sign`` is -1."""
    for key, product in expand_products(node).items():
        if sign > 0:
            products.setdefault(key, product)
        elif products.pop(key, None) is None:
            message = f"there is no term {format_product(product)} to remove"
            raise FormulaError(f"{message}; for arithmetic, write I(a - b)", node.span)
    check_product_count(len(products), node)


def expand_products(node: Node) -> Products:
    """Expand ``node`` into products of factors, keyed by their sets of factors."""
    match node:
        case Binary("+" | "-") | Unary("+" | "-"):
            products: Products = {}
            for sign, summand in split_summands(node):
                update_products(products, sign, summand)
            return products
        case Binary("|", left, group) if isinstance(split_summands(left)[0][1], Number):
            # As a Boolean expression, lme4's (1 | g) would be true in every row.
            summands = (summand for _, summand in split_summands(left))
            if slopes := ", ".join(str(s) for s in summands if not isinstance(s, Number)):
                message = f"({node}) is not a term here; for a random intercept and slopes"
                raise FormulaError(f"{message} write re({group}; {slopes})", node.span)
            hint = f"write re({group}), or for fixed effects end the formula with | {group}"
            message = f"({node}) is not a term here; for a random intercept {hint}"
            raise FormulaError(message, node.span)
        case Binary("**", left, right):
            base = products = expand_products(left)
            if len(base) == 1:
                raise _make_arithmetic_error(node, "a power of one factor is not a term")
            for _ in range(
                min(parse_integer(right, "a power of terms", MAX_PRODUCTS), len(base)) - 1
            ):
                products = _compute_interactions(products, base, node)
            return dict(sorted(products.items(), key=lambda entry: len(entry[0])))
        case Binary("*" | ":" | "/" as operator, left, right):
            if isinstance(left, Number) or isinstance(right, Number):
                raise _make_arithmetic_error(node, f"'{operator}' joins terms, not numbers")
            first, second = expand_products(left), expand_products(right)
            if len(first) == 1 and first.keys() == second.keys():
                square = Binary("*", left, right, span=node.span)
                raise _make_arithmetic_error(square, "a term is crossed with itself")
            if operator == "/":
                outer = _index_products([chain.from_iterable(first.values())])
                return first | _compute_interactions(outer, second, node)
            interactions = _compute_interactions(first, second, node)
            return interactions if operator == ":" else first | second | interactions
    check_expression(node)
    if not get_input_columns(node):
        message = f"{node} is a constant, not a term; write column names bare or in backticks"
        raise FormulaError(message, node.span)
    return _index_products([[node]])


def check_product_count(count: int, node: Node) -> None:
    """Raise `FormulaError` at ``node`` if ``count`` exceeds ``MAX_PRODUCTS``."""
    if count > MAX_PRODUCTS:
        raise FormulaError(f"this expands past the limit of {MAX_PRODUCTS:,} terms", node.span)


def _index_products(products: Iterable[Iterable[Node]]) -> Products:
    unique: Products = {}
    for factors in products:
        product = tuple(dict.fromkeys(factors))
        unique.setdefault(frozenset(product), product)
    return unique


def _compute_interactions(first: Products, second: Products, node: Node) -> Products:
    products: Products = {}
    for key, product in first.items():
        for other_key, other in second.items():
            if key | other_key not in products:
                products[key | other_key] = tuple(dict.fromkeys(product + other))
        check_product_count(len(products), node)
    return products


def _make_arithmetic_error(node: Node, cause: str) -> FormulaError:
    return FormulaError(f"{cause}; for arithmetic, write I({node})", node.span)
