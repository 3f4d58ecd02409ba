"""Immutable syntax nodes. Equality is structural and ignores source spans."""

import re
from dataclasses import dataclass, field

from shapeform.errors import Span

SHAPE_FLAGS = ("concave", "convex", "increasing", "decreasing")
MODE_FLAGS = ("unimodal", "ushaped", "sigmoid")  # flags only in a term that accepts them
COMPARISONS = ("==", "!=", "<=", ">=", "<", ">")
_PRECEDENCE = {"|": 1, "&": 2, "+": 5, "-": 5, "*": 6, "/": 6, ":": 7, "**": 9}
_PRECEDENCE |= dict.fromkeys(COMPARISONS, 4)


@dataclass(frozen=True)
class Node:
    """An expression. ``str`` gives its canonical text, with the spacing of statsmodels."""

    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)

    @property
    def children(self) -> tuple["Node", ...]:
        return ()

    @property
    def precedence(self) -> int:
        """The operator precedence; an operand of lower precedence needs parentheses."""
        return 10

    @property
    def label(self) -> str:
        """The name in tables and plots, where a bare column needs no backticks."""
        return str(self)

    @property
    def caption(self) -> str:
        """The name in prose and on axes, which omits the levels of ``ordered()``."""
        if isinstance(self, Call) and self.function == "ordered":
            return self.arguments[0].label
        return self.label

    def format_operand(self, min_precedence: int) -> str:
        """Return the text, parenthesized if ``precedence`` is below ``min_precedence``."""
        return f"({self})" if self.precedence < min_precedence else str(self)


@dataclass(frozen=True)
class Column(Node):
    name: str
    quoted: bool = field(default=False, compare=False)

    @property
    def label(self) -> str:
        return self.name

    def __str__(self) -> str:
        is_identifier = re.fullmatch(r"[^\W\d][\w.]*", self.name) and self.name not in SHAPE_FLAGS
        return self.name if is_identifier else f"`{self.name.replace('`', '``')}`"


@dataclass(frozen=True)
class Dot(Node):
    """The wildcard: every column that the model does not otherwise read, except ``excluded``."""

    excluded: tuple[Column, ...] = ()

    def __str__(self) -> str:
        return " - ".join([".", *map(str, self.excluded)])


@dataclass(frozen=True)
class Number(Node):
    value: float

    def __str__(self) -> str:
        return repr(self.value).removesuffix(".0")


@dataclass(frozen=True)
class Text(Node):
    value: str

    def __str__(self) -> str:
        return f'"{self.value}"' if "'" in self.value else f"'{self.value}'"


@dataclass(frozen=True)
class ListLiteral(Node):
    items: tuple[Node, ...]

    @property
    def children(self) -> tuple[Node, ...]:
        return self.items

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


@dataclass(frozen=True)
class Unary(Node):
    operator: str
    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.operand,)

    @property
    def precedence(self) -> int:
        return 3 if self.operator == "!" else 8

    def __str__(self) -> str:
        return self.operator + self.operand.format_operand(self.precedence)


@dataclass(frozen=True)
class Binary(Node):
    operator: str
    left: Node
    right: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.left, self.right)

    @property
    def precedence(self) -> int:
        return _PRECEDENCE[self.operator]

    def __str__(self) -> str:
        if self.operator == "**":
            return f"{self.left.format_operand(10)} ** {self.right.format_operand(8)}"
        left = self.left.format_operand(self.precedence + (self.operator in COMPARISONS))
        space = "" if self.operator == ":" else " "
        return (
            f"{left}{space}{self.operator}{space}{self.right.format_operand(self.precedence + 1)}"
        )


@dataclass(frozen=True)
class Keyword(Node):
    name: str
    value: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.value,)

    def __str__(self) -> str:
        return f"{self.name if self.name in SHAPE_FLAGS else Column(self.name)}={self.value}"


@dataclass(frozen=True)
class Call(Node):
    """``function(arguments; after)``. Only a term has anything after a semicolon."""

    function: str
    arguments: tuple[Node, ...]
    after: tuple[Node, ...] = ()

    @property
    def children(self) -> tuple[Node, ...]:
        return self.arguments + self.after

    def __str__(self) -> str:
        groups = (", ".join(map(str, group)) for group in (self.arguments, self.after) if group)
        return f"{self.function}({'; '.join(groups)})"


def get_function_name(node: Node) -> str | None:
    """Return the function name if ``node`` is a call, or else None."""
    return node.function if isinstance(node, Call) else None


def get_identifier(node: Node) -> str | None:
    """Return the name if ``node`` is an unquoted identifier. Backticks always denote a column."""
    return node.name if isinstance(node, Column) and not node.quoted else None


def get_constant(node: Node) -> float | None:
    """Return the value if ``node`` is a numeric literal with an optional sign, or else None."""
    match node:
        case Number(value):
            return value
        case Unary("-" | "+" as sign, Number(value)):
            return -value if sign == "-" else value
    return None
