"""The syntax of the wildcard ``.`` and its exclusions ``-name``.

A formula with a wildcard is parsed twice: without data, and again with the columns that replace it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shapeform.errors import FormulaError
from shapeform.formula.algebra import split_summands
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import (
    SHAPE_FLAGS,
    Binary,
    Call,
    Column,
    Dot,
    Keyword,
    ListLiteral,
    Node,
    Unary,
)

Summands = list[tuple[int, Node]]


@dataclass(frozen=True)
class WildcardSyntax:
    """A right-hand side's ``dot``, its ``excluded`` columns, and the ``summands`` without them.

    The dot is the summand at ``index``, or one of that summand's arguments.
    """

    summands: Summands
    index: int
    dot: Dot
    excluded: tuple[Column, ...]

    def substitute(self, nodes: Sequence[Node] | None) -> Summands:
        """Return the summands with ``nodes`` in place of the dot.

        If ``nodes`` is None the dot remains, and carries the exclusions.
        """
        if nodes is None:
            nodes = [replace(self.dot, excluded=self.excluded)]
        nodes = [replace(node, span=self.dot.span) for node in nodes]
        _, owner = self.summands[self.index]
        if isinstance(owner, Call):
            index = owner.arguments.index(self.dot)
            arguments = (*owner.arguments[:index], *nodes, *owner.arguments[index + 1 :])
            if not nodes and not index and not any(map(_is_covariate, arguments)):
                message = "'.' matches no column: each is used elsewhere, excluded or constant"
                raise FormulaError(message, self.dot.span)
            nodes = [replace(owner, arguments=arguments)]
        before, after = self.summands[: self.index], self.summands[self.index + 1 :]
        return [*before, *((1, node) for node in nodes), *after]


def find_wildcard(summands: Summands, kinds: Sequence[str]) -> WildcardSyntax | None:
    """Return the wildcard among ``summands`` or in a call to one of ``kinds``, if there is one."""
    dots: list[tuple[int, Dot]] = []
    excluded: list[Column] = []
    remaining = list(summands)
    for index, (sign, summand) in enumerate(summands):
        if sign > 0 and isinstance(summand, Dot):
            dots.append((index, summand))
        elif sign > 0 and isinstance(summand, Call) and summand.function in kinds:
            arguments = [part for node in summand.arguments for part in _split_argument(node)]
            if call_dots := [(index, node) for node in arguments if isinstance(node, Dot)]:
                dots += call_dots
                excluded += [column for node in arguments for column in _get_exclusions(node)]
                kept = tuple(node for node in arguments if not _get_exclusions(node))
                remaining[index] = (sign, replace(summand, arguments=kept))
    if not dots:
        return None
    if len(dots) > 1:
        raise FormulaError("a formula takes at most one '.'", dots[1][1].span)
    for sign, summand in summands:
        excluded += list_subtracted_columns(sign, summand)
    ((index, dot),) = dots
    return WildcardSyntax(remaining, index, dot, tuple(dict.fromkeys(excluded)))


def list_subtracted_columns(sign: int, summand: Node) -> list[Column]:
    """Return the columns of a summand ``- a`` or ``- (a + b)``, and none for any other summand."""
    return _list_columns(summand) if sign < 0 else []


def list_option_columns(call: Node) -> tuple[Column, ...]:
    """Return the columns that the options of ``call`` name, and that no covariate of it reads."""
    arguments = call.children
    options = (*SHAPE_FLAGS, "interactions")
    listed = [node for node in arguments if isinstance(node, Keyword) and node.name in options]
    covariates = [node for node in arguments if not isinstance(node, Keyword)]
    unavailable = set(get_input_columns(*covariates))
    unavailable.update(*(node.excluded for node in covariates if isinstance(node, Dot)))
    named = (column for node in listed for column in _iter_listed_columns(node.value))
    return tuple(column for column in dict.fromkeys(named) if column not in unavailable)


def _is_covariate(node: Node) -> bool:
    is_flag = isinstance(node, Column) and not node.quoted and node.name in SHAPE_FLAGS
    return not (is_flag or isinstance(node, Keyword))


def _iter_listed_columns(node: Node) -> Iterator[Column]:
    if isinstance(node, Column):
        yield node
    elif isinstance(node, ListLiteral) or (isinstance(node, Binary) and node.operator == ":"):
        for child in node.children:
            yield from _iter_listed_columns(child)


def _split_argument(node: Node) -> list[Node]:
    """Return the argument ``. - a - b`` as ``., -a, -b``, and any other argument alone."""
    (first_sign, first), *rest = split_summands(node)
    if first_sign > 0 and isinstance(first, Dot) and all(list_subtracted_columns(*x) for x in rest):
        return [first, *(Unary("-", operand, span=operand.span) for _, operand in rest)]
    return [node]


def _get_exclusions(node: Node) -> list[Column]:
    return _list_columns(node.operand) if isinstance(node, Unary) and node.operator == "-" else []


def _list_columns(node: Node) -> list[Column]:
    """Return the summands of ``node`` if it is a sum of columns, and otherwise none."""
    summands = split_summands(node)
    columns = [column for sign, column in summands if sign > 0 and isinstance(column, Column)]
    return columns if len(columns) == len(summands) else []
