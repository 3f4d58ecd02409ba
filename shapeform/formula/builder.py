"""Build and validate a model graph from syntax nodes."""

from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from shapeform.errors import ConfigError, FormulaError
from shapeform.formula import algebra
from shapeform.formula.conditions import parse_constraints
from shapeform.formula.functions import (
    BASIS_FUNCTIONS,
    FACTOR_FUNCTIONS,
    check_depth,
    check_expression,
    check_function_names,
    get_input_columns,
    list_response_operands,
)
from shapeform.formula.graph import (
    Deviation,
    Linear,
    ModelGraph,
    Product,
    Random,
    Term,
    TermSpec,
    Wildcard,
    format_product,
)
from shapeform.formula.instruments import IV_SYNTAX_HINT, check_instruments
from shapeform.formula.nodes import Binary, Call, Column, Dot, Node, Number, get_function_name
from shapeform.formula.parser import MAX_LENGTH, parse_nodes
from shapeform.formula.signatures import LINEAR, RANDOM, Signature, Signatures, parse_term
from shapeform.formula.wildcard import (
    Summands,
    find_wildcard,
    list_option_columns,
    list_subtracted_columns,
)

MAX_SHAPED_TERMS = 100


def parse_formula(formula: str, signatures: Signatures) -> ModelGraph:
    """Parse and validate ``formula``; ``signatures`` has the shaped kinds of term, by name."""
    if not isinstance(formula, str):
        raise FormulaError(f"a formula must be text, not {type(formula).__name__}")
    return _parse_cached(formula, tuple(signatures.items()))


def parse_filter(text: str) -> Node:
    """Parse a row filter such as ``age >= 25 & region != 'west'``."""
    return _parse_expression(text, "the filter")


def _parse_expression(text: str, subject: str) -> Node:
    (node,) = parse_nodes(text, "filter", subject)
    check_depth(node)
    check_function_names(node, ())
    check_expression(node)
    return node


def parse_offset(text: str, columns: Container[str]) -> Node:
    """Return the column ``text`` if it is in ``columns``, or else parse it as an expression."""
    if not isinstance(text, str):
        message = "offset must name a column or be an expression, as predict reads it again"
        raise ConfigError(message)
    if text in columns:
        return Column(text)
    try:
        node = _parse_expression(text, "it")
    except FormulaError as error:
        raise FormulaError(f"the offset {text!r} is no column or expression: {error}") from None
    if not _is_numeric(node):
        raise FormulaError("the offset must be one numeric column or expression", node.span)
    return node


def _is_numeric(node: Node) -> bool:
    """Return whether ``node`` evaluates to one numeric column that depends on the data."""
    return (
        bool(get_input_columns(node))
        and get_function_name(node) not in FACTOR_FUNCTIONS + BASIS_FUNCTIONS
    )


@lru_cache(maxsize=256)
def _parse_cached(
    formula: str,
    signature_items: tuple[tuple[str, Signature], ...],
    expansion: tuple[Node, ...] | None = None,
) -> ModelGraph:
    """Return the graph of ``formula``, with the nodes ``expansion``, if given, as its wildcard."""
    signatures = {"lin": LINEAR, "re": RANDOM, **dict(signature_items)}
    sections = parse_nodes(formula, "formula", "the formula")
    response, rhs, effects, endogenous, instruments, clauses = sections
    if instruments and not effects:
        raise FormulaError(f"a formula has exactly one ~, but {IV_SYNTAX_HINT}", instruments.span)
    if endogenous and not instruments:
        raise FormulaError(
            f"one | may come before the fixed effects, but {IV_SYNTAX_HINT}", endogenous.span
        )
    if instruments and not endogenous:
        effects, endogenous = None, effects
    check_depth(response)
    for node in list_response_operands(response):
        check_function_names(node, signatures)
        check_expression(node)
        is_ordered = node is response and isinstance(node, Call) and node.function == "ordered"
        if not (_is_numeric(node) or is_ordered):
            raise FormulaError("the response must be one numeric column or expression", node.span)
    summands = _flatten_summands(rhs)
    kinds = [name for name, signature in signatures.items() if signature.traits.is_tabular]
    if syntax := find_wildcard(summands, kinds):
        summands = syntax.substitute(expansion)
    terms, intercept = _parse_terms(summands, signatures, has_wildcard=syntax is not None)
    fixed_effects = _parse_fixed_effects(effects, signatures) if effects else ()
    graph = ModelGraph(response, terms, intercept, fixed_effects)
    if instruments:
        graph = _add_instruments(graph, endogenous, instruments, signatures)
    _check_term_compatibility(graph, rhs)
    if syntax and expansion is None:
        named = list_option_columns(summands[syntax.index][1])
        expand = partial(_parse_cached, formula, signature_items)
        graph = replace(graph, wildcard=Wildcard(syntax.excluded, named, expand))
    elif syntax and len(graph.text) > MAX_LENGTH:  # a saved model could not be parsed again
        message = f"'.' expands the formula past the limit of {MAX_LENGTH:,} characters"
        raise FormulaError(message, syntax.dot.span)
    predictors = None if graph.wildcard else graph.predictors
    graph = replace(graph, constraints=parse_constraints(clauses or (), predictors))
    if instruments:
        check_instruments(graph)
    return graph


def _add_instruments(graph: ModelGraph, lhs: Node, rhs: Node, signatures: Signatures) -> ModelGraph:
    sides = []
    for node in (lhs, rhs):
        terms, intercept = _parse_terms(_flatten_summands(node), signatures)
        if not (terms and intercept):
            raise FormulaError(
                f"this part needs terms, and takes no 0 or - 1; {IV_SYNTAX_HINT}", node.span
            )
        sides.append(terms)
    endogenous, instruments = sides
    linear = tuple(term for term in instruments if isinstance(term, Linear) and not any(term.signs))
    if linear != instruments:
        raise FormulaError("instruments are ordinary terms, with no shape or sign", rhs.span)
    terms = graph.terms + endogenous
    term_indices = range(len(graph.terms), len(terms))
    return replace(graph, terms=terms, endogenous=term_indices, instruments=linear)


def _flatten_summands(node: Node) -> Summands:
    """Return the ``(sign, summand)`` pairs of ``node``, flattening groups such as ``+ (a + b)``."""
    summands = []
    for sign, summand in algebra.split_summands(node):
        if sign > 0 and isinstance(summand, Binary) and summand.operator == "+":
            nested = _flatten_summands(summand)
            if all(sign > 0 for sign, _ in nested):
                summands += nested
                continue
        check_depth(summand)
        summands.append((sign, summand))
    return summands


def _parse_terms(
    summands: Summands, signatures: Signatures, has_wildcard: bool = False
) -> tuple[tuple[Term, ...], bool]:
    intercept = True
    entries: dict[Any, Any] = {}  # products and term calls share one dict, to keep formula order
    for sign, summand in summands:
        if isinstance(summand, Number) and summand.value in (0, 1):
            intercept = (summand.value == 1) == (sign > 0)
        elif has_wildcard and sign > 0 and isinstance(summand, Dot):
            entries[summand] = (summand,)
        elif has_wildcard and (excluded := list_subtracted_columns(sign, summand)):
            for column in excluded:
                entries.pop(frozenset([column]), None)
        elif isinstance(summand, Call) and summand.function in signatures:
            if sign < 0:
                raise FormulaError(f"{summand.function}() cannot be subtracted", summand.span)
            for argument in summand.children:
                check_function_names(argument, signatures)
            term = parse_term(summand, signatures)
            if entries.setdefault(term.label, term) is not term:
                raise FormulaError(f"{term.label} is in the formula twice", summand.span)
        else:
            check_function_names(summand, signatures)
            algebra.update_products(entries, sign, summand)
    terms = (
        Linear(format_product(term), (term,), (0,), term[0].span)
        if isinstance(term, tuple)
        else term
        for term in entries.values()
    )
    return tuple(_insert_deviations(list(terms))), intercept


def _insert_deviations(terms: list[Term]) -> Iterator[Term]:
    """Yield ``terms``, with a `Deviation` after the first one that is pooled by each factor."""
    shaped = [term for term in terms if isinstance(term, TermSpec)]
    for term in terms:
        yield term
        if isinstance(term, TermSpec) and (factor := term.pooled_by):
            pooled = [other for other in shaped if other.pooled_by == factor]
            covariates = tuple(node for other in pooled for node in other.covariates)
            if term is pooled[0]:
                yield Deviation(f"deviations({factor})", (factor,), term.span, covariates)


def _parse_fixed_effects(node: Node, signatures: Signatures) -> tuple[Product, ...]:
    products: algebra.Products = {}
    for sign, summand in _flatten_summands(node):
        check_function_names(summand, signatures)
        algebra.update_products(products, sign, summand)
    for factor in (factor for product in products.values() for factor in product):
        if get_function_name(factor) in BASIS_FUNCTIONS:
            raise FormulaError("a fixed effect must be a factor", factor.span)
    return tuple(products.values())


def _check_term_compatibility(graph: ModelGraph, rhs: Node) -> None:
    if not graph.intercept and (graph.shaped or graph.effects or not graph.terms):
        cause = "shaped terms and fixed effects need" if graph.terms else "an empty model needs"
        raise FormulaError(f"{cause} the intercept; remove the 0 or the - 1", rhs.span)
    if graph.random and not graph.intercept:
        raise FormulaError("re() needs the intercept; remove the 0 or the - 1", rhs.span)
    groupings = {frozenset(product) for product in graph.effects}
    for effect in graph.random.values():
        if frozenset(effect.product) in groupings:
            message = f"{format_product(effect.product)} already has an effect for each level"
            if graph.get_pooled_terms(effect):
                message += "; pooled includes a random intercept, so remove the other effect"
            raise FormulaError(message, effect.span)
        groupings.add(frozenset(effect.product))
    if len(graph.shaped) > MAX_SHAPED_TERMS:
        raise FormulaError(f"a formula takes at most {MAX_SHAPED_TERMS} shaped terms", rhs.span)
    term_by_product: dict[frozenset[Node], Term] = {}
    for term in graph.terms:
        for node in list_response_operands(graph.response)[-2:]:  # an entry time can be one
            if node in term.expressions:
                raise FormulaError(f"the response {node} is also a covariate", term.span)
        if isinstance(term, Random):
            continue
        if isinstance(term, TermSpec):
            if term.is_exclusive and (len(graph.terms) > 1 or graph.effects):
                message = f"truncate= and select=split need {term.kind}() to be the only term"
                raise FormulaError(message, term.span)
            continue
        for product in term.products:
            if (prior := term_by_product.setdefault(frozenset(product), term)) is not term:
                message = f"{format_product(product)} is in both {prior.label} and {term.label}"
                if prior.label == term.label:
                    message = f"{term.label} cannot be both exogenous and endogenous"
                raise FormulaError(message, term.span)
        algebra.check_product_count(len(term_by_product), rhs)
