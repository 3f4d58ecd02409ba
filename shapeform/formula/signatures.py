"""Term signatures, and conversion of a term's call into a node of the model graph."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shapeform.errors import FormulaError, format_list, format_suggestion
from shapeform.formula import algebra
from shapeform.formula.cycles import parse_cycle
from shapeform.formula.functions import (
    BASIS_FUNCTIONS,
    FACTOR_FUNCTIONS,
    check_expression,
    get_input_columns,
    parse_integer,
)
from shapeform.formula.graph import (
    MANY_COVARIATES,
    KnotSpacing,
    Linear,
    Random,
    Term,
    TermSpec,
    Traits,
)
from shapeform.formula.nodes import (
    MODE_FLAGS,
    SHAPE_FLAGS,
    Binary,
    Call,
    Column,
    Dot,
    Keyword,
    ListLiteral,
    Node,
    get_constant,
    get_function_name,
    get_identifier,
)
from shapeform.formula.wildcard import list_option_columns

MAX_COVARIATES = 100
MAX_TABULAR_COVARIATES = 500
MAX_KNOTS = 10_000_000
MAX_CANDIDATES = 100
MAX_SMOOTHING = 1e6

CURVATURES = ("convex", "concave")
DIRECTIONS = ("increasing", "decreasing")
_COLUMN_WRAPPERS = ("C", "factor", "ordered", "cyclic")

Options = dict[str, Node]


@dataclass(frozen=True)
class Signature:
    """The ``options`` that a kind of term accepts, its ``traits``, and whether it ``takes_z``.

    This module parses the flags, ``by``, ``s``, ``bins``, ``knots``, ``V`` and ``smooth``. A kind
    with further options supplies ``option_parser``, a function of the term and all keyword values.
    """

    options: tuple[str, ...]
    traits: Traits = field(default_factory=Traits)
    takes_z: bool = False
    option_parser: Callable[[TermSpec, Options], TermSpec] | None = None


Signatures = Mapping[str, Signature]
LINEAR = Signature(DIRECTIONS)
RANDOM = Signature((), takes_z=True)


def parse_term(call: Call, signatures: Signatures) -> Term:
    """Validate ``call`` against its entry in ``signatures`` and return the term."""
    signature = signatures[call.function]
    x, z, options = _split_arguments(call, signature)
    if z and not signature.takes_z:
        supported = format_list(f"{name}()" for name, other in signatures.items() if other.takes_z)
        message = f"only {supported} take covariates after ';', not {call.function}()"
        raise FormulaError(message, z[0].span)
    names = [[_format_covariate(node, signature) for node in group] for group in (x, z) if group]
    flags = [name if isinstance(node, Column) else str(node) for name, node in options.items()]
    label = f"{call.function}({', '.join(['; '.join(map(', '.join, names)), *flags])})"
    if signature is LINEAR:
        return _build_linear(label, call, x, options)
    if signature is RANDOM:
        return _build_random(label, call, x, z)
    has_wildcard = signature.traits.is_tabular and any(isinstance(node, Dot) for node in x)
    explicit = tuple(node for node in x + z if not (has_wildcard and isinstance(node, Dot)))
    _check_covariates(explicit, call, signature.traits)
    if has_wildcard:
        x += list_option_columns(call)
    term = TermSpec(label, call.function, x, z, traits=signature.traits, span=call.span)
    term = _apply_shape(term, options)
    keywords = {name: node.value for name, node in options.items() if isinstance(node, Keyword)}
    if "by" in keywords:
        check_expression(keywords["by"])
        if (
            not get_input_columns(keywords["by"])
            or get_function_name(keywords["by"]) in BASIS_FUNCTIONS
        ):
            raise FormulaError("by must name a column, as in by=region", keywords["by"].span)
        term = replace(term, by=keywords["by"])
    if not (term.traits.is_nonconvex or has_wildcard):  # these options need the covariate count
        term = _apply_lattice_options(term, keywords)
    if "V" in signature.options:
        term = replace(term, V=_parse_bound(term, keywords.get("V")))
    if "smooth" in signature.options:
        term = replace(term, smooth=_parse_smoothing(term, keywords))
    if "pooled" in options:
        term = _apply_pooling(term, options["pooled"])
    return signature.option_parser(term, keywords) if signature.option_parser else term


def _apply_pooling(term: TermSpec, flag: Node) -> TermSpec:
    if isinstance(flag, Keyword):
        raise FormulaError("pooled takes no value; write by=g, pooled", flag.span)
    if not term.smooth:
        raise FormulaError("pooled needs a smooth term; remove V= and smooth=none", flag.span)
    return replace(term, by=None, pooled_by=term.by)


def _split_arguments(
    call: Call, signature: Signature
) -> tuple[tuple[Node, ...], tuple[Node, ...], Options]:
    """Return the covariates before and after the semicolon, and the flags and keywords by name."""
    kind = call.function
    covariates: tuple[list[Node], list[Node]] = ([], [])
    options: Options = {}
    for group, arguments in zip(covariates, (call.arguments, call.after)):
        after_keyword = False
        for node in arguments:
            name = node.name if isinstance(node, Keyword) else get_identifier(node)
            # ``pooled`` follows ``by=``, so elsewhere it remains the name of a column.
            is_flag = name in SHAPE_FLAGS or (name == "pooled" and "by" in options)
            if isinstance(node, Keyword) or is_flag or _is_mode_flag(name, signature):
                if name is None or not (name in signature.options or _is_v_none(node, signature)):
                    hint = format_suggestion(name, signature.options)
                    if name in SHAPE_FLAGS:
                        hint = f"; for a column of that name, write `{name}`"
                    raise FormulaError(f"{kind}() has no option {name!r}{hint}", node.span)
                if name in options:
                    raise FormulaError(f"{name} is given twice", node.span)
                options[name], after_keyword = node, after_keyword or isinstance(node, Keyword)
            elif after_keyword:
                hint = format_suggestion(node, signature.options)
                message = f"{node} is not an option, and covariates come before options{hint}"
                raise FormulaError(message, node.span)
            else:
                group.append(node)
    x, z = map(tuple, covariates)
    if not x:
        raise FormulaError(f"{kind}() needs at least one covariate", call.span)
    return x, z, options


def _is_mode_flag(name: str | None, signature: Signature) -> bool:
    return name in MODE_FLAGS and name in signature.options


def _format_covariate(node: Node, signature: Signature) -> str:
    """Format a covariate, in backticks if it would be parsed as a flag."""
    if isinstance(node, Dot):
        return ", -".join([".", *map(str, node.excluded)])
    return f"`{node}`" if _is_mode_flag(str(node), signature) else str(node)


def _check_covariates(nodes: tuple[Node, ...], call: Call, traits: Traits) -> None:
    kind, limit = call.function, MAX_TABULAR_COVARIATES if traits.is_tabular else MAX_COVARIATES
    if len(nodes) > limit:
        message = f"{kind}() takes at most {limit} covariates, not {len(nodes):,}"
        raise FormulaError(message, call.span)
    allowed = FACTOR_FUNCTIONS if traits.is_tabular else ("ordered",)
    seen: set[Node] = set()
    for node in nodes:
        cycle = parse_cycle(node) if traits.is_tabular and node not in call.after else None
        # The call makes a function of several columns in the position an error.
        check_expression(Call("I", (cycle.position,)) if cycle else node)
        function = get_function_name(node)
        if function in FACTOR_FUNCTIONS + BASIS_FUNCTIONS and function not in allowed:
            message = f"a covariate of {kind}() must be one numeric column; for groups, use by="
            raise FormulaError(message, node.span)
        if not get_input_columns(node):
            message = f"{node} is a constant; options are written with their name, as in s=2"
            raise FormulaError(message, node.span)
        if node in seen:
            raise FormulaError(f"{node} is named twice in this term", node.span)
        seen.add(node)


def find_covariate(x: tuple[Node, ...], entry: Node, option: str) -> int:
    """Return the index in ``x`` of ``entry``, which is listed in ``option``.

    A factor or a cyclic covariate may be named by its column, so that its options are given once.
    """
    if entry in x:
        return x.index(entry)
    for index, node in enumerate(x):
        if get_function_name(node) in _COLUMN_WRAPPERS and node.children[0] == entry:
            return index
    message = f"{option} lists {entry}, which is not a covariate that it can apply to"
    raise FormulaError(message + format_suggestion(entry, map(str, x)), entry.span)


def _parse_signs(x: tuple[Node, ...], options: Options, flags: tuple[str, str]) -> tuple[int, ...]:
    """Return 1 for each of ``x`` under ``flags[0]``, -1 under ``flags[1]``, and otherwise 0."""
    signs = dict.fromkeys(x, 0)
    for name, sign in zip(flags, (1, -1)):
        option = options.get(name)
        if option is None:
            continue
        listed = x
        if isinstance(option, Keyword):
            entries = get_list_entries(option.value)
            listed = tuple(x[find_covariate(x, entry, name)] for entry in entries)
        for node in listed:
            if signs[node] == -sign:
                message = f"{node} cannot be both {flags[0]} and {flags[1]}; keep one, or give each"
                hint = f"its own covariates, as in {flags[0]}=[{node}]"
                raise FormulaError(f"{message} {hint}", option.span)
            signs[node] = sign
    return tuple(signs[node] for node in x)


def get_list_entries(node: Node) -> tuple[Node, ...]:
    """Return the elements of a nonempty list ``node``, or else ``(node,)``."""
    if isinstance(node, ListLiteral) and not node.items:
        raise FormulaError("this list is empty", node.span)
    return node.items if isinstance(node, ListLiteral) else (node,)


def _build_linear(label: str, call: Call, x: tuple[Node, ...], options: Options) -> Linear:
    by_factors: dict[frozenset[Node], tuple[Any, int]] = {}
    for node, sign in zip(x, _parse_signs(x, options, DIRECTIONS)):
        for key, product in algebra.expand_products(node).items():
            if by_factors.setdefault(key, (product, sign))[1] != sign:
                raise FormulaError(f"{node} repeats a column with another sign", node.span)
        algebra.check_product_count(len(by_factors), node)
    if not by_factors:
        raise FormulaError("nothing is left of this term", call.span)
    products, signs = zip(*by_factors.values())
    return Linear(label, products, signs, call.span)


def _build_random(label: str, call: Call, x: tuple[Node, ...], slopes: tuple[Node, ...]) -> Random:
    products = [product for node in x for product in algebra.expand_products(node).values()]
    if len(products) != 1:
        message = "re() takes one factor or product, as in re(g) or re(g:h)"
        raise FormulaError(
            f"{message}; for two, add re(g) + re(h); for a slope, write re(g; x)", call.span
        )
    for factor in products[0]:
        if get_function_name(factor) in BASIS_FUNCTIONS:
            raise FormulaError("a random effect must be a factor", factor.span)
    for index, node in enumerate(slopes):
        check_expression(node)
        is_sum = isinstance(node, Binary) and node.operator == "+"
        is_sum = is_sum and all(map(get_input_columns, node.children))
        if is_sum or not get_input_columns(node) or get_function_name(node) in BASIS_FUNCTIONS:
            message = (
                f"a random slope needs one numeric column, not {node}. The intercept is implied"
            )
            raise FormulaError(
                f"{message}: write re(g; x, z), or re(g; I(x + z)) for a sum", node.span
            )
        if node in products[0] + slopes[:index]:
            raise FormulaError(f"{node} is in {label} twice", node.span)
    return Random(label, products[0], call.span, slopes)


def _apply_shape(term: TermSpec, options: Options) -> TermSpec:
    curvature = _resolve_signs(term.x, options, CURVATURES, term.traits.curvature)
    direction = _resolve_signs(term.x, options, DIRECTIONS, term.traits.direction)
    if term.traits.has_joint_curvature and len(set(curvature)) > 1:
        span = next(options[name].span for name in CURVATURES if name in options)
        message = f"{term.kind}() has the same curvature in all covariates; use tc() or axial()"
        raise FormulaError(message, span)
    return _apply_mode_flag(replace(term, curvature=curvature, direction=direction), options)


def _apply_mode_flag(term: TermSpec, options: Options) -> TermSpec:
    flag = next((name for name in options if name in MODE_FLAGS), None)
    if flag is None:
        return term
    span = options[flag].span
    if isinstance(options[flag], Keyword):
        raise FormulaError(f"{flag} takes no value; write {term.kind}(x, {flag})", span)
    if len(term.covariates) > 1:
        message = f"{flag} needs a term of one covariate, as in {term.kind}({term.x[0]}, {flag})"
        raise FormulaError(message, span)
    allowed = (flag, *DIRECTIONS) if flag == "sigmoid" else (flag,)
    for name, node in options.items():
        if name in SHAPE_FLAGS + MODE_FLAGS and name not in allowed:
            raise FormulaError(f"give either {flag} or {name}, not both", node.span)
    is_increasing = flag == "sigmoid" and "decreasing" not in options
    return replace(term, mode_shape=flag, direction=(1,) if is_increasing else term.direction)


def _resolve_signs(
    x: tuple[Node, ...], options: Options, flags: tuple[str, str], default: int
) -> tuple[int, ...]:
    """Return the signs of ``x`` under ``flags``, with ``default`` for a covariate under neither."""
    signs = _parse_signs(x, options, flags)
    if not default:
        return signs
    default_flag, opposite = flags if default > 0 else flags[::-1]
    if default_flag in options and 0 in signs:
        message = f"every covariate is {default_flag} unless listed otherwise; write {opposite}="
        raise FormulaError(f"{message}[...] instead", options[default_flag].span)
    return tuple(sign or default for sign in signs)


def _apply_lattice_options(term: TermSpec, keywords: Options) -> TermSpec:
    count = len(term.covariates)
    default = 3 if term.traits.is_tabular and count >= MANY_COVARIATES else min(2, count)
    s = parse_integer(keywords["s"], "s", MAX_COVARIATES) if "s" in keywords else default
    if s > count:
        message = f"s={s} is more than the term's {count} covariate(s)"
        raise FormulaError(message, keywords["s"].span)
    if "bins" in keywords and "knots" in keywords:
        raise FormulaError("give either bins or knots, not both", keywords["knots"].span)
    term = replace(term, s=s)
    for rule in ("bins", "knots"):
        if rule in keywords:
            term = replace(term, spacing=_parse_spacing(rule, keywords[rule], len(term.x)))
    return term


def _parse_spacing(rule: Any, node: Node, count: int) -> tuple[KnotSpacing, ...]:
    listed = node.items if isinstance(node, ListLiteral) else (node,) * count
    is_shared = not isinstance(node, ListLiteral)
    if len(listed) != count:
        message = f"{rule} lists {len(listed)} entries for {count} covariate(s) before any ';'"
        raise FormulaError(message, node.span)
    return tuple(
        KnotSpacing("all")
        if get_identifier(entry) == "all"
        else KnotSpacing(rule, parse_integer(entry, f"{rule}, if not 'all',", MAX_KNOTS), is_shared)
        for entry in listed
    )


def _parse_bound(term: TermSpec, node: Node | None) -> Any:
    if node is None:
        return "cv" if term.traits.needs_bound else None
    if get_identifier(node) == "cv":
        return "cv"
    if _is_none(node):
        if term.traits.needs_bound:
            message = f"{term.kind}() would interpolate the noise without a bound"
            raise FormulaError(f"{message}; use V=cv or a number", node.span)
        return None
    bounds = {
        parse_positive(entry, "V", "a list of them, cv or none") for entry in get_list_entries(node)
    }
    if len(bounds) > MAX_CANDIDATES:
        raise FormulaError(f"V lists more than {MAX_CANDIDATES} values", node.span)
    return tuple(sorted(bounds))


def _is_none(node: Node) -> bool:
    return get_identifier(node) in ("none", "None")


def _is_v_none(node: Node, signature: Signature) -> bool:
    """Return whether ``node`` is ``V=none``, which means ``smooth=none`` even without a bound."""
    spelled = isinstance(node, Keyword) and node.name == "V" and _is_none(node.value)
    return spelled and "smooth" in signature.options


def _parse_smoothing(term: TermSpec, keywords: Options) -> float | None:
    node, bound = keywords.get("smooth"), keywords.get("V")
    if node and bound and not (_is_none(node) and _is_none(bound)):
        message = "give either smooth= for a smooth fit or V= for a piecewise linear one, not both"
        raise FormulaError(message, node.span)
    if disabling := bound or (node if node and _is_none(node) else None):
        if term.traits.always_smooth:
            message = f"{term.kind}() is always smooth; for lighter smoothing, write smooth=0.1"
            raise FormulaError(message, disabling.span)
        return None
    if node is None or get_identifier(node) == "auto":
        return 1.0
    factor = parse_positive(node, "smooth", "auto or none")
    if not 1 / MAX_SMOOTHING <= factor <= MAX_SMOOTHING:
        message = f"smooth must lie between {1 / MAX_SMOOTHING:g} and {MAX_SMOOTHING:g}"
        raise FormulaError(message, node.span)
    return factor


def parse_positive(node: Node, name: str, alternatives: str = "") -> float:
    """Return ``node`` as a finite positive number; errors cite ``name`` and ``alternatives``."""
    value = get_constant(node)
    if value is None or not 0 < value < math.inf:
        allowed = ", ".join(filter(None, ["a positive number", alternatives]))
        raise FormulaError(f"{name} must be {allowed}, not {node}", node.span)
    return value
