"""How a model uses each column, which determines how a file's cells are parsed.

A Stata column that labels 0 and 1 as no and yes is a factor in ``y ~ voted``, and a number in
``voted ~ x``.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from shapeform.data.design import Design
from shapeform.data.wildcard import list_candidates
from shapeform.formula import Linear, ModelGraph, Random, parse_filter, parse_offset
from shapeform.formula.functions import get_operands
from shapeform.formula.nodes import COMPARISONS, Binary, Call, Column, Node, Number, Text


class ColumnUse(IntEnum):
    """A column's use, from least to most restrictive. A column with several takes the maximum."""

    GROUPS = 0  # only equality matters, as inside C()
    ANY = 1  # a factor or a number, whichever the column is
    CODES = 2  # compared with a number
    NUMBERS = 3  # numbers or dates
    TEXT = 4  # text in the fitted model


@dataclass(frozen=True)
class DataRequirements:
    """Column ``uses``, the ``implicit_factors`` without ``C()``, the filter ``where``, and
    ``offset``. The ``wildcard_graphs`` read further columns, which depend on the file.
    """

    uses: dict[str, ColumnUse]
    implicit_factors: frozenset[str]
    where: str | None
    offset: str | None = None
    wildcard_graphs: tuple[ModelGraph, ...] = ()

    @classmethod
    def from_graphs(
        cls,
        graphs: Iterable[ModelGraph],
        where: str | None,
        options: Iterable[tuple[str | None, ColumnUse]],
        offset: str | None = None,
    ) -> "DataRequirements":
        """Collect the uses in ``graphs``, and in ``options``, such as the weight column."""
        graphs = list(graphs)
        roots = [root for graph in graphs for root in _iter_expressions(graph)]
        bare = {
            node.name for node, use in roots if isinstance(node, Column) and use < ColumnUse.NUMBERS
        }
        # NUMBERS keeps text that is not numeric, which a tabular term then treats as a factor.
        tabular = [term for graph in graphs for term in graph.shaped if term.traits.is_tabular]
        bare |= {node.name for term in tabular for node in term.x if isinstance(node, Column)}
        roots += [(Column(name), use) for name, use in options if name]
        roots += [(Column(offset), ColumnUse.NUMBERS)] if offset else []
        if where is not None:
            roots.append((parse_filter(where), ColumnUse.CODES))
        wildcard_graphs = tuple(graph for graph in graphs if graph.wildcard)
        return cls(_merge_uses(roots), frozenset(bare), where, offset, wildcard_graphs)

    @property
    def excluded_uses(self) -> dict[str, ColumnUse]:
        """The columns that a wildcard excludes. Read as text, their values cannot be invalid."""
        wildcards = [graph.wildcard for graph in self.wildcard_graphs if graph.wildcard]
        return {column.name: ColumnUse.TEXT for item in wildcards for column in item.excluded}

    def with_wildcard_columns(self, names: Collection[str]) -> "DataRequirements":
        """Return the requirements with those of a file's column ``names`` that a wildcard matches."""
        matched = {name for graph in self.wildcard_graphs for name in list_candidates(graph, names)}
        added = [name for name in names if name in matched and name not in self.uses]
        uses = self.uses | dict.fromkeys(added, ColumnUse.ANY)
        return replace(self, uses=uses, implicit_factors=self.implicit_factors.union(added))

    def with_offset_expression(self) -> dict[str, ColumnUse]:
        """Return the uses if ``offset`` is an expression and not a column name."""
        assert self.offset
        roots = [(Column(name), use) for name, use in self.uses.items() if name != self.offset]
        return _merge_uses([*roots, (parse_offset(self.offset, ()), ColumnUse.NUMBERS)])


def get_prediction_uses(design: Design) -> dict[str, ColumnUse]:
    """Return the uses that parse new rows as the training rows of ``design`` were parsed."""
    formula_uses = _merge_uses(_iter_expressions(design.graph))
    uses = {
        column.name: formula_uses.get(column.name, ColumnUse.NUMBERS)
        for column in design.required_columns
    }
    for name in uses.keys() & design.types.keys():
        fitted = design.types[name]
        is_text = fitted.kind == "text" or any(isinstance(level, str) for level in fitted.order)
        uses[name] = ColumnUse.TEXT if is_text else ColumnUse.NUMBERS
    return uses


def _iter_expressions(graph: ModelGraph) -> Iterator[tuple[Node, ColumnUse]]:
    yield graph.response, ColumnUse.NUMBERS
    for term in graph.terms + graph.instruments:
        if isinstance(term, Linear):
            yield from ((node, ColumnUse.ANY) for node in term.expressions)
        elif isinstance(term, Random):
            yield from ((node, ColumnUse.GROUPS) for node in term.product)
            yield from ((node, ColumnUse.NUMBERS) for node in term.slopes)
        else:
            yield from ((node, ColumnUse.NUMBERS) for node in term.covariates)
            if term.by:
                yield term.by, ColumnUse.GROUPS
    yield from ((node, ColumnUse.GROUPS) for product in graph.effects for node in product)


def _merge_uses(roots: Iterable[tuple[Node, ColumnUse]]) -> dict[str, ColumnUse]:
    uses: dict[str, ColumnUse] = {}
    for root in roots:
        for name, use in _iter_uses(*root):
            uses[name] = max(use, uses.get(name, use))
    return uses


def _iter_uses(node: Node, use: ColumnUse) -> Iterator[tuple[str, ColumnUse]]:
    """Yield the name and use of each column in ``node``, given the ``use`` of ``node`` itself."""
    match node:
        case Column(name):
            yield name, use
        case Call(function="C" | "factor"):
            by_code = isinstance(getattr(node.arguments[-1], "value", None), Number)  # ref=2
            yield from _iter_uses(
                node.arguments[0], ColumnUse.CODES if by_code else ColumnUse.GROUPS
            )
        case Call(function="ordered"):
            yield from _iter_uses(node.arguments[0], ColumnUse.TEXT)
        case Call(function="I"):
            yield from _iter_uses(node.arguments[0], use)
        case Call(function="isna"):
            yield from _iter_uses(node.arguments[0], ColumnUse.ANY)
        case Call(function="fillna"):
            first, second = node.arguments
            yield from _iter_uses(first, ColumnUse.CODES if isinstance(second, Number) else use)
            yield from _iter_uses(second, use)
        case Call(function="where"):
            test, yes, no = node.arguments
            yield from _iter_uses(test, ColumnUse.NUMBERS)
            yield from _iter_uses(yes, use)
            yield from _iter_uses(no, use)
        case Binary(symbol, left, right) if symbol in COMPARISONS:
            for side, other in ((left, right), (right, left)):
                side_use = ColumnUse.ANY if isinstance(other, Text | Column) else ColumnUse.CODES
                yield from _iter_uses(side, side_use)
        case _:
            for child in get_operands(node):
                yield from _iter_uses(child, ColumnUse.NUMBERS)
