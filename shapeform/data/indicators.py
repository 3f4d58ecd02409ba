"""Add indicators of missing values to a model under ``missing="indicator"``."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import pandas as pd

from shapeform.data import missing_values
from shapeform.data.covariate_factors import is_factor
from shapeform.data.expressions import Evaluator
from shapeform.errors import DataError
from shapeform.formula import ModelGraph, Random, TermSpec
from shapeform.formula.functions import unwrap_factor
from shapeform.formula.graph import MANY_COVARIATES, KnotSpacing
from shapeform.formula.nodes import Call, Column, Node


def with_indicators(graph: ModelGraph, evaluator: Evaluator) -> ModelGraph:
    """Return ``graph`` with ``isna(x)`` for each incomplete column, unless a level or a term
    already marks its missing values.

    It is a covariate of a tabular term that reads ``x`` and has many covariates or a factor, and
    otherwise the term ``re(isna(x))``.
    """
    for term in graph.shaped:
        has_many = term.traits.is_tabular and len(term.covariates) >= MANY_COVARIATES
        if not term.z and (has_many or any(is_factor(term, node, evaluator) for node in term.x)):
            names = _find_unmarked(
                graph, list(_iter_imputed_covariates(term, evaluator)), evaluator
            )
            graph = with_indicator_covariates(graph, {term.label: names})
    names = _find_unmarked(graph, list(_iter_imputed(graph, evaluator)), evaluator)
    added = [Random(f"re({call})", (call,)) for call in map(_build_indicator, names)]
    if added and not graph.intercept:
        raise DataError("missing='indicator' needs the intercept; remove the 0 or the - 1")
    if added and any(term.is_exclusive for term in graph.shaped):
        raise DataError("missing='indicator' adds terms, which truncate= and select=split forbid")
    return replace(graph, terms=(*graph.terms, *added))


def with_indicator_covariates(
    graph: ModelGraph, columns: Mapping[str, Sequence[str]]
) -> ModelGraph:
    """Return ``graph`` with ``isna`` of ``columns``, by term label, as the last covariates."""
    terms = (
        _append_indicators(term, tuple(columns[term.label]))
        if isinstance(term, TermSpec) and term.label in columns
        else term
        for term in graph.terms
    )
    return replace(graph, terms=tuple(terms))


def _append_indicators(term: TermSpec, names: tuple[str, ...]) -> TermSpec:
    unconstrained = (0,) * len(names)
    return replace(
        term,
        x=(*term.x, *map(_build_indicator, names)),
        curvature=term.curvature + unconstrained,
        direction=term.direction + unconstrained,
        spacing=term.spacing and term.spacing + (KnotSpacing("all"),) * len(names),
        indicator_columns=names,
    )


def _build_indicator(name: str) -> Call:
    return Call("isna", (Column(name),))


def _find_unmarked(graph: ModelGraph, nodes: Collection[Node], evaluator: Evaluator) -> list[str]:
    """Return the incomplete columns of ``nodes`` whose indicator is not in ``graph``."""
    existing = set(graph.expressions)
    names = missing_values.find_missing(evaluator.table, nodes)
    return [name for name in names if _build_indicator(name) not in existing]


def _iter_imputed_covariates(term: TermSpec, evaluator: Evaluator) -> Iterator[Node]:
    for node in term.covariates:
        if not (isinstance(unwrap_factor(node), Column) and is_factor(term, node, evaluator)):
            yield node


def _iter_imputed(graph: ModelGraph, evaluator: Evaluator) -> Iterator[Node]:
    """Yield the expressions in which a missing value is imputed, and is not a separate level."""
    for shaped in graph.shaped:
        yield from _iter_imputed_covariates(shaped, evaluator)
    yield from (node for node in graph.groupings if not isinstance(unwrap_factor(node), Column))
    yield from (node for term in graph.random.values() for node in term.slopes)
    columns = evaluator.table.columns
    for term in graph.terms:
        for node in () if isinstance(term, TermSpec | Random) else term.expressions:
            inner = unwrap_factor(node)
            if not isinstance(inner, Column) or (
                inner is node and not isinstance(columns[inner.name], pd.Categorical)
            ):
                yield node
