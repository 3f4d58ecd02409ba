"""Parse text into syntax nodes with the LALR grammar ``formula.lark``."""

import re
from dataclasses import replace
from functools import cache, reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput, UnexpectedToken
from lark.visitors import Transformer_NonRecursive, v_args

from shapeform.errors import FormulaError, Span
from shapeform.formula.conditions import COMMA_HINT, DISJUNCTION_HINT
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
    Unary,
)

MAX_LENGTH = 200_000
MAX_NESTING = 50

_HINTS = {
    "and": "write & for 'and'",
    "or": "write | for 'or'",
    "=": "write == to compare",
    "~": "a formula has exactly one ~, and a second only before instruments",
    ";": "a term has at most one ;",
    "`": "a backtick opens a column name and another must close it",
    '"': "a quotation mark is not closed",
    "'": "a quotation mark is not closed",
    "|": "one | may come before the fixed effects; other conditions need parentheses",
    **dict.fromkeys(["<", ">", "<=", ">=", "==", "!=", "&", "!"], "put conditions in parentheses"),
}


def parse_nodes(text: str, start: str, subject: str = "the filter") -> list[Any]:
    """Parse ``text`` from the rule ``start`` ("formula" or "filter") and return its children.

    Error messages refer to the text as ``subject``.
    """
    if not isinstance(text, str):
        raise FormulaError(f"a {start} must be text, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"{subject} has {len(text):,} characters; the limit is {MAX_LENGTH:,}")
    depths = accumulate((char in "([") - (char in ")]") for char in _strip_quoted(text))
    if max(depths, default=0) > MAX_NESTING:
        raise FormulaError(f"brackets nest deeper than the limit of {MAX_NESTING}")
    try:
        tree = _load_grammar().parse(text, start)
    except UnexpectedInput as error:
        raise _make_syntax_error(text, start, subject, error) from None
    result: Tree = _NodeTransformer(text).transform(tree)
    return result.children


def has_response(text: str) -> bool:
    """Return whether ``text`` has a left-hand side. A ~ after a | only precedes instruments."""
    return "~" in _strip_quoted(text).partition("|")[0]


@cache
def _load_grammar() -> Lark:
    # The grammar is in this directory in a wheel, and in grammar/ in a source checkout.
    directory = Path(__file__).parent
    path = directory / "formula.lark"
    if not path.exists():
        path = directory.parents[1] / "grammar" / path.name
    return Lark(path.read_text("utf-8"), parser="lalr", start=["formula", "filter"])


def _get_token_span(text: str, token: Token) -> Span:
    return Span(text, token.start_pos or 0, token.end_pos or 0)


def _make_syntax_error(text: str, start: str, subject: str, error: UnexpectedInput) -> FormulaError:
    position = error.pos_in_stream or 0
    token = error.token if isinstance(error, UnexpectedToken) else text[position]
    if start == "formula" and "~" not in text:
        return FormulaError("a formula is 'response ~ terms'; the ~ is missing", Span(text, 0, 1))
    if getattr(token, "type", "") == "$END":
        cause = "a ) is missing" if text.count("(") > text.count(")") else "something must follow"
        return FormulaError(f"{subject} ends too soon: {cause}", Span(text, len(text), len(text)))
    hint = _get_constraint_hint(text[:position], str(token)) or _HINTS.get(str(token))
    if hint is None and token[0].isalnum():
        hint = "an operator or comma is missing, or a name needs backticks, as in `net pay`, `401k`"
    message = f"unexpected {str(token)!r}" + (f": {hint}" if hint else "")
    return FormulaError(message, Span(text, position, position + len(token)))


def _get_constraint_hint(prefix: str, token: str) -> str | None:
    """Return a hint for a syntax error after ``subject to``, where term hints would mislead."""
    _, *clauses = re.split(r"\bsubject\s+to\b", _strip_quoted(prefix), maxsplit=1)
    if not clauses:
        return None
    if token == "[" and re.search(r"\bcoef\s*\([^,]*$", clauses[0]):
        return 'quote the name of a coefficient that has brackets, as in coef("g[T.b]")'
    return {"and": COMMA_HINT, "&": COMMA_HINT, "or": DISJUNCTION_HINT, "|": DISJUNCTION_HINT}.get(
        token
    )


def _strip_quoted(text: str) -> str:
    """Return ``text`` without quoted strings and comments."""
    return re.sub(r"""`[^`]*`|"[^"]*"|'[^']*'|#.*""", "", text)


@v_args(inline=True)
class _NodeTransformer(Transformer_NonRecursive):
    """Converts a lark tree to syntax nodes. lark requires each callback to have its rule's name."""

    def __init__(self, source: str) -> None:
        super().__init__(visit_tokens=False)
        self.source = source

    def _get_span(self, *parts: Any) -> Span:
        spans = (_get_token_span(self.source, p) if isinstance(p, Token) else p.span for p in parts)
        return reduce(Span.__or__, spans)

    def number(self, token: Token) -> Node:
        return Number(float(token), span=self._get_span(token))

    def text(self, token: Token) -> Node:
        return Text(token[1:-1], span=self._get_span(token))

    def name(self, token: Token) -> Node:
        return Column(str(token), span=self._get_span(token))

    def quoted(self, token: Token) -> Node:
        return Column(token[1:-1].replace("``", "`"), quoted=True, span=self._get_span(token))

    def dot(self, token: Token) -> Node:
        return Dot(span=self._get_span(token))

    def unary(self, operator: Token, operand: Node) -> Node:
        return Unary(str(operator), operand, span=self._get_span(operator, operand))

    def binary(self, left: Node, operator: Token, right: Node) -> Node:
        symbol = "**" if operator == "^" else str(operator)
        return Binary(symbol, left, right, span=self._get_span(left, right))

    def comparison(self, *parts: Any) -> Node:
        comparisons = [self.binary(*parts[i : i + 3]) for i in range(0, len(parts) - 1, 2)]
        return reduce(lambda a, b: Binary("&", a, b, span=self._get_span(a, b)), comparisons)

    def group(self, inner: Node, close: Token) -> Node:
        span = self._get_span(inner, close)
        opening = self.source.rfind("(", 0, span.start)
        return replace(inner, span=replace(span, start=opening))

    def keyword(self, name: Token, value: Node) -> Node:
        column = self.quoted(name) if name.type == "QUOTED" else self.name(name)
        return Keyword(column.label, value, span=self._get_span(name, value))

    def arguments(self, *arguments: Node) -> tuple[Node, ...]:
        return arguments

    def conditions(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    condition = chain = loop = conditions

    def call(self, name: Token, arguments: Any, after: Any, close: Token) -> Node:
        function = str(name).removeprefix("np.")
        return Call(function, arguments or (), after or (), span=self._get_span(name, close))

    def items(self, opening: Token, items: Any, close: Token) -> Node:
        return ListLiteral(items or (), span=self._get_span(opening, close))
