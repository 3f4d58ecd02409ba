"""Build the model matrix columns of linear terms, with treatment contrasts.

formulaic decides which factor of each product drops its reference level. It receives only aliases
on a two-row frame, never a user's text or data, and its result is stored as column specifications
that this module evaluates. It therefore cannot run code, drop rows, recode an unseen level or carry
state between fits.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import factors
from shapeform.data.expressions import Evaluator
from shapeform.data.factors import Level
from shapeform.errors import DataError, FormulaError, format_suggestion, translate_memory_error
from shapeform.formula import Linear, ModelGraph
from shapeform.formula.functions import parse_options
from shapeform.formula.nodes import Binary, Call, Column, Node, get_function_name

MAX_COLUMNS = 5_000
MAX_ENTRIES = 500_000_000
_MIN_COPIES = 2  # of the distinct rows, which every fit allocates

Levels = dict[str, list[Level]]


@dataclass(frozen=True)
class LinearColumn:
    """A column's ``name``, ``term_index`` and ``sign`` constraint (0 for none).

    It is the product of ``components``, each a factor's text and a level or basis column index.
    """

    name: str
    term_index: int
    sign: int
    components: tuple[tuple[str, int], ...]


def get_linear_factors(graph: ModelGraph) -> dict[str, Node]:
    """Return the factors of the linear terms of ``graph``, keyed by their text."""
    terms = (term for term in graph.terms if isinstance(term, Linear))
    return {str(node): node for term in terms for node in term.expressions}


def learn_columns(
    graph: ModelGraph, evaluator: Evaluator
) -> tuple[tuple[LinearColumn, ...], Levels]:
    """Return the linear columns of ``graph`` without the intercept, and each factor's levels."""
    nodes = get_linear_factors(graph)
    for node in itertools.chain(nodes.values(), *graph.effect_products):
        _check_logical_or(node, evaluator)
    levels: Levels = {}
    for text, node in nodes.items():
        if isinstance(values := evaluator.evaluate(node), pd.Categorical):
            if isinstance(node, Column):
                factors.check_mixed_text(node.label, values, evaluator.table)
            levels[text] = factors.learn_levels(evaluator.evaluate_factor(node))
    products = [
        (index, sign, tuple(map(str, product)))
        for index, term in enumerate(graph.terms)
        if isinstance(term, Linear)
        for product, sign in zip(term.products, term.signs)
    ]
    # A cubic regression spline sums to one, so it needs a reference column as a factor does.
    categorical = {*levels, *(t for t, node in nodes.items() if get_function_name(node) == "cr")}
    codings = _get_coding(
        tuple(texts for *_, texts in products), frozenset(categorical), graph.intercept
    )
    columns: list[LinearColumn] = []
    for (index, sign, _), parts in zip(products, codings):
        for part in parts:
            choices = [_expand(nodes[t], reduced, levels.get(t), evaluator) for t, reduced in part]
            count = math.prod(map(len, choices))
            _check_size(len(columns) + count, len(evaluator.table), graph.terms[index].label)
            if sign and count != 1:
                raise DataError(
                    f"{graph.terms[index].label} can fix the sign of single columns only; for "
                    "ordered levels, write spline(grade, increasing)"
                )
            for selection in itertools.product(*reversed(choices)):  # first factor varies fastest
                names, components = zip(*reversed(selection))
                columns.append(LinearColumn(":".join(names), index, sign, components))
    return tuple(columns), levels


class MatrixBuilder:
    """Builds the linear ``columns``. The adjacent columns of one factor are filled together."""

    def __init__(self, columns: Sequence[LinearColumn]) -> None:
        self._column_count = len(columns)
        self._products = [(i, c) for i, c in enumerate(columns) if len(c.components) != 1]
        self._blocks: list[tuple[str, slice, Array]] = []
        start = 0
        for texts, group in itertools.groupby(columns, lambda c: [t for t, _ in c.components]):
            components = [column.components for column in group]
            if len(texts) == 1:
                indices = np.array([index for ((_, index),) in components])
                self._blocks.append((texts[0], slice(start, start + len(indices)), indices))
            start += len(components)

    def build_matrix(self, values: dict[str, Array], row_count: int) -> Array:
        """Return the matrix ``(row_count, column_count)`` from the factors' ``values`` or codes."""
        matrix = np.ones((row_count, self._column_count), order="F")
        for text, block, indices in self._blocks:
            factor = values[text]
            if factor.dtype.kind == "i":
                matrix.T[block] = indices[:, None] == factor
            else:
                matrix.T[block] = factor.T[indices] if factor.ndim > 1 else factor
        with np.errstate(over="ignore", invalid="ignore"):
            for index, column in self._products:
                multiply(matrix[:, index], column.components, values)
                if not np.isfinite(matrix[:, index]).all():
                    raise DataError(f"{column.name} overflows; rescale its columns")
        return matrix


def check_memory(column_count: int, row_count: int, pattern_count: int) -> None:
    """Raise early if a fit's minimum memory cannot be allocated. No page is written."""
    with translate_memory_error(f"{column_count:,} linear columns on {row_count:,} rows"):
        np.empty((row_count + _MIN_COPIES * pattern_count, column_count))


def multiply(out: Array, components: tuple[tuple[str, int], ...], values: dict[str, Array]) -> None:
    """Multiply ``out`` ``(row_count,)`` in place by each component's ``values`` or indicator."""
    for text, index in components:
        factor = values[text]
        if factor.dtype.kind == "i":
            out *= factor == index
        else:
            out *= factor[:, index] if factor.ndim > 1 else factor


def _check_logical_or(node: Node, evaluator: Evaluator) -> None:
    """Reject a factor ``(left | right)`` with a non-Boolean operand, as in lme4's ``(x | g)``.

    Only the data show whether a column is Boolean, so the parser cannot check this.
    """
    if not (isinstance(node, Binary) and node.operator == "|"):
        return
    for operand in node.children:
        _check_logical_or(operand, evaluator)
        # A column is read before imputation, whose fill value may lie between 0 and 1.
        is_column = isinstance(operand, Column)
        values = (
            evaluator.table.columns[operand.label] if is_column else evaluator.evaluate(operand)
        )
        is_factor = isinstance(values, pd.Categorical)
        if is_factor or not np.isin(values[~pd.isna(values)], (0, 1)).all():
            raise FormulaError(
                f"({node}) is a logical OR, but {operand} has values other than 0 and 1. For "
                f"random slopes write re({node.right}; {str(node.left).replace(' + ', ', ')}), or "
                f"I({node}) to treat nonzero values as true",
                node.span,
            )


def _expand(
    node: Node, reduced: bool, levels: list[Level] | None, evaluator: Evaluator
) -> list[tuple[str, tuple[str, int]]]:
    """Return the name and component of each column of the factor ``node``."""
    text = str(node)
    label = node.label if node.precedence == 10 else f"({node})"
    if levels is None:
        values = evaluator.evaluate(node)
        if values.ndim == 1:
            return [(label, (text, 0))]
        return [(f"{label}[{i + 1}]", (text, i)) for i in range(reduced, values.shape[1])]
    reference = parse_options(node).get("ref", levels[0]) if isinstance(node, Call) else levels[0]
    if reference not in levels:
        hint = format_suggestion(reference, map(str, levels))
        raise DataError(f"{label}: the data have no level {reference!r}{hint}")
    return [
        (f"{label}[{'T.' * reduced}{level}]", (text, i))
        for i, level in enumerate(levels)
        if not (reduced and level == reference)
    ]


def _check_size(columns: int, rows: int, label: str) -> None:
    if columns > MAX_COLUMNS or columns * rows > MAX_ENTRIES:
        raise DataError(
            f"{label} brings the model to {columns:,} linear columns on {rows:,} rows; the limits "
            f"are {MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. Absorb a factor with many "
            "levels as a fixed effect: y ~ x | firm"
        )


@lru_cache(maxsize=256)
def _get_coding(
    products: tuple[tuple[str, ...], ...], categorical: frozenset[str], intercept: bool
) -> list[list[list[tuple[str, bool]]]]:
    """Return each product's parts, and each part's factors with whether they are reduced rank."""
    texts = list(dict.fromkeys(text for product in products for text in product))
    if products == tuple((text,) for text in texts if text not in categorical):
        return [[[(text, False)]] for text in texts]  # distinct numbers need no contrasts
    from formulaic import Formula
    from formulaic.parser.types import Factor, Term

    if (max_order := max(len(categorical.intersection(product)) for product in products)) > 8:
        raise DataError(f"a term crosses {max_order} categorical factors; the limit is 8")
    alias = {text: f"f{index}" for index, text in enumerate(texts)}
    sample = {alias[t]: pd.Categorical([0, 1]) if t in categorical else [0.0, 1.0] for t in texts}
    terms = [
        Term([Factor(alias[t], eval_method="lookup") for t in product]) for product in products
    ]
    constant = [Term([Factor("1", eval_method="literal")])] * intercept
    spec = Formula(constant + terms).get_model_matrix(pd.DataFrame(sample), context={}).model_spec
    parts = {entry.term: entry.scoped_terms for entry in spec.structure}
    return [
        [[(texts[int(f.factor.expr[1:])], f.reduced) for f in part.factors] for part in parts[term]]
        for term in terms
    ]
