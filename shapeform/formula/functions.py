"""The allowlist of functions that a formula can call, and validation of expressions."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from shapeform.errors import FormulaError, format_suggestion
from shapeform.formula.nodes import (
    Binary,
    Call,
    Column,
    Dot,
    Keyword,
    ListLiteral,
    Node,
    Number,
    Text,
    get_constant,
    get_identifier,
)

MAX_DEPTH = 100
MAX_BASIS = 100
FACTOR_FUNCTIONS = ("C", "factor", "cut", "ordered")
BASIS_FUNCTIONS = ("poly", "bs", "cr")
_MGCV_SMOOTHS = ("s", "te", "ti", "t2")


@dataclass(frozen=True)
class FunctionSignature:
    """``operand_count`` expressions (None: two or more), then constants named ``option_names``."""

    operand_count: int | None = 1
    option_names: tuple[str, ...] = ()


_ELEMENTWISE = ("log", "log1p", "log2", "log10", "exp", "sqrt", "abs", "sin", "cos", "I")
FUNCTIONS = {
    **dict.fromkeys((*_ELEMENTWISE, "center", "scale", "isna"), FunctionSignature()),
    "fillna": FunctionSignature(2),
    **dict.fromkeys(("min", "max", "minimum", "maximum"), FunctionSignature(None)),
    **dict.fromkeys(("clip", "where"), FunctionSignature(3)),
    **dict.fromkeys(("C", "factor"), FunctionSignature(1, ("ref",))),
    "ordered": FunctionSignature(1, ("levels",)),
    "cut": FunctionSignature(1, ("breaks",)),
    "cyclic": FunctionSignature(1, ("period",)),
    "poly": FunctionSignature(1, ("degree", "raw")),
    "bs": FunctionSignature(1, ("df", "knots", "degree")),
    "cr": FunctionSignature(1, ("df", "knots")),
}


def is_survival_response(node: Node) -> bool:
    """Return whether ``node`` is a call of ``surv``, which can only be the whole response."""
    return isinstance(node, Call) and node.function == "surv"


def list_response_operands(node: Node) -> tuple[Node, ...]:
    """Return the numeric expressions of the response ``node``: those of ``surv``, or itself."""
    if not isinstance(node, Call) or not is_survival_response(node):
        return (node,)
    if node.after or len(node.arguments) not in (2, 3):
        raise FormulaError("write surv(time, event) or surv(start, stop, event)", node.span)
    return node.arguments


def get_operands(node: Node) -> tuple[Node, ...]:
    """Return the children of ``node`` that are expressions rather than a call's options."""
    if isinstance(node, Call) and not is_survival_response(node):
        return node.arguments[: FUNCTIONS[node.function].operand_count]
    return node.children


def parse_options(call: Call) -> dict[str, object]:
    """Return the validated options of ``call``, by name."""
    names = FUNCTIONS[call.function].option_names
    options: dict[str, object] = {}
    for index, argument in enumerate(call.arguments[len(get_operands(call)) :]):
        if isinstance(argument, Keyword):
            name, value = argument.name, argument.value
        elif index < len(names):
            name, value = names[index], argument
        else:
            raise FormulaError(f"{call.function}() has too many arguments", argument.span)
        if name not in names:
            message = f"{call.function}() has no option {name!r}{format_suggestion(name, names)}"
            raise FormulaError(message, argument.span)
        if name in options:
            raise FormulaError(f"{name} is given twice", argument.span)
        options[name] = _parse_option(name, value)
    return options


def parse_integer(node: Node, name: str, maximum: int) -> int:
    """Return ``node`` as an integer from 1 to ``maximum``; errors refer to it as ``name``."""
    value = get_constant(node)
    if value is None or not 1 <= value <= maximum or value != int(value):
        message = f"{name} must be a whole number from 1 to {maximum:,}, not {node}"
        raise FormulaError(message, node.span)
    return int(value)


def _parse_option(name: str, node: Node) -> object:
    if name == "ref":
        if isinstance(node, Text):
            return node.value
        if get_constant(node) is None:
            raise FormulaError("ref must be a number or quoted text, such as ref='a'", node.span)
        return get_constant(node)
    if name == "levels":
        texts = [child.value for child in node.children if isinstance(child, Text)]
        if not isinstance(node, ListLiteral) or not 2 <= len(set(texts)) == len(node.items):
            message = "levels must list two or more different texts, such as ['low', 'high']"
            raise FormulaError(message, node.span)
        return tuple(texts)
    if name == "raw":
        if (get_identifier(node) or "").lower() not in ("true", "false"):
            raise FormulaError(f"raw must be True or False, not {node}", node.span)
        return str(node).lower() == "true"
    if name == "knots" or (name == "breaks" and isinstance(node, ListLiteral)):
        points = [p for p in map(get_constant, node.children) if p is not None and math.isfinite(p)]
        minimum = 2 if name == "breaks" else 1
        valid = (
            isinstance(node, ListLiteral) and minimum <= len(points) == len(node.items) <= MAX_BASIS
        )
        if not valid or points != sorted(set(points)):
            message = f"{name} must list {minimum} to {MAX_BASIS} increasing numbers"
            raise FormulaError(f"{message}, such as [1, 2, 5]", node.span)
        return points
    return parse_integer(node, name, MAX_BASIS)


def check_depth(node: Node) -> None:
    """Raise `FormulaError` if ``node`` is deeper than ``MAX_DEPTH``, which bounds recursion."""
    frontier = [node]
    for _ in range(MAX_DEPTH):
        frontier = [child for parent in frontier for child in parent.children]
        if not frontier:
            return
    raise FormulaError(f"operations nest deeper than the limit of {MAX_DEPTH}", node.span)


def check_function_names(node: Node, kinds: Collection[str]) -> None:
    """Raise `FormulaError` if ``node`` calls a name outside ``FUNCTIONS``, such as one of
    ``kinds``.
    """
    if isinstance(node, Call) and node.function not in FUNCTIONS:
        name = node.function
        if name in kinds:
            message = f"{name}() can only be added to the other terms; for an interaction, name the"
            hint = "covariate after a ; inside the term, as in tc(x; z), or use by="
            raise FormulaError(f"{message} {hint}", node.span)
        raise FormulaError(f"unknown function {name!r}{_suggest_function(node, kinds)}", node.span)
    for child in node.children:
        check_function_names(child, kinds)


def _suggest_function(call: Call, kinds: Collection[str]) -> str:
    """Return a message suffix that suggests a replacement for the unknown function of ``call``."""
    if call.function.lower() == "surv":
        return "; surv(time, event) is written in lower case, and must be the whole response"
    if call.function == "ln":
        return "; did you mean 'log'?"
    if call.function in _MGCV_SMOOTHS and "spline" in kinds:
        # Of mgcv's options only by= means the same here.
        kept = (arg for arg in call.arguments if not isinstance(arg, Keyword) or arg.name == "by")
        return f"; for a smooth function, write {Call('spline', tuple(kept))}"
    return format_suggestion(call.function, [*kinds, *FUNCTIONS])


def check_expression(node: Node) -> None:
    """Validate that ``node``, which passed `check_function_names`, is arithmetic on columns."""
    match node:
        case Number(value) if not math.isfinite(value):
            raise FormulaError("this number is too large", node.span)
        case Binary(":"):
            raise FormulaError("':' joins terms; in arithmetic, multiply with *", node.span)
        case Dot():
            message = "'.' must stand alone, as a term or as a covariate of spline()"
            raise FormulaError(message, node.span)
        case ListLiteral() | Keyword():
            raise FormulaError(f"{node} is not allowed here", node.span)
        case Call("cyclic"):
            message = "cyclic() must be a covariate of spline(), before any ';'"
            raise FormulaError(f"{message}, as in spline(cyclic(hour, 24))", node.span)
        case Call():
            _check_call(node)
    for child in get_operands(node):
        if isinstance(child, Call) and child.function in BASIS_FUNCTIONS:
            message = f"{child.function}() makes several columns, so it must stand alone as a term"
            raise FormulaError(message, child.span)
        check_expression(child)


def _check_call(call: Call) -> None:
    name = call.function
    if call.after:
        raise FormulaError(f"{name}() takes no ';'", call.span)
    expected, actual = FUNCTIONS[name].operand_count, len(get_operands(call))
    if actual < (expected or 2):
        raise FormulaError(f"{name}() needs {expected or 'at least 2'} argument(s)", call.span)
    options = parse_options(call)
    if name == "cut" and not options:
        raise FormulaError("cut() needs a number of intervals or a list of breaks", call.span)
    if name == "ordered" and not options:
        raise FormulaError("ordered() needs a list of levels, from the lowest", call.span)
    if name == "cr" and not options:
        raise FormulaError("cr() needs df= or knots=", call.span)
    if {"df", "knots"} <= options.keys():
        raise FormulaError(f"give {name}() either df or knots, not both", call.span)


def get_input_columns(*nodes: Node) -> list[Column]:
    """Return the distinct columns that ``nodes`` read, in order of first occurrence."""
    columns: list[Column] = []
    for node in nodes:
        columns += [node] if isinstance(node, Column) else get_input_columns(*get_operands(node))
    return list(dict.fromkeys(columns))


def unwrap_factor(node: Node) -> Node:
    """Return ``node`` without an enclosing ``C()`` or ``factor()``."""
    is_factor = isinstance(node, Call) and node.function in ("C", "factor")
    return node.children[0] if is_factor else node
