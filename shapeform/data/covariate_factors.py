"""Unordered factors as the covariates of a shaped term."""

from dataclasses import replace

import pandas as pd

from shapeform.data import factors
from shapeform.data.expressions import Evaluator
from shapeform.data.linear import Levels
from shapeform.errors import DataError
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula.functions import unwrap_factor
from shapeform.formula.graph import KnotSpacing
from shapeform.formula.nodes import Node


def get_levels_key(node: Node) -> str:
    """Return the key in ``Design.levels`` of the factor covariate ``node``."""
    return f"covariate {node}"


def is_factor(term: TermSpec, node: Node, evaluator: Evaluator) -> bool:
    """Return whether ``term`` treats its covariate ``node`` as an unordered factor."""
    if not term.traits.is_tabular:
        return False
    if unwrap_factor(node) is not node:
        return True
    is_categorical = isinstance(evaluator.evaluate(node), pd.Categorical)
    return is_categorical and not evaluator.table.get_type(node).order


def learn_levels(term: TermSpec, evaluator: Evaluator) -> Levels:
    """Return the training levels of each factor covariate of ``term``, by `get_levels_key`."""
    levels = {}
    for node in term.covariates:
        if not is_factor(term, node, evaluator):
            continue
        if term.z:
            raise DataError(
                f"{node.label} is an unordered factor, but the covariates of a term with ';' must "
                f"be numeric or ordered; for groups, write by={unwrap_factor(node)}"
            )
        if unwrap_factor(node) is node:
            factors.check_mixed_text(node.label, evaluator.evaluate(node), evaluator.table)
            factors.check_dropped_text(node.label, evaluator.evaluate(node))
        levels[get_levels_key(node)] = factors.learn_levels(evaluator.evaluate_factor(node))
    return levels


def with_level_counts(graph: ModelGraph, levels: Levels) -> ModelGraph:
    """Return ``graph`` with the ``level_counts`` of each term that has a factor in ``levels``."""
    terms = (
        _bind_term(term, levels) if isinstance(term, TermSpec) else term for term in graph.terms
    )
    return replace(graph, terms=tuple(terms))


def _bind_term(term: TermSpec, levels: Levels) -> TermSpec:
    counts = tuple(len(levels.get(get_levels_key(node), ())) for node in term.covariates)
    if not (term.traits.is_tabular and any(counts)):
        return term
    for index, count in enumerate(counts):
        if count:
            _check_options(term, index, has_numeric_covariate=not all(counts))
    spacing = term.spacing and tuple(
        KnotSpacing("all") if count else rule for rule, count in zip(term.spacing, counts)
    )
    return replace(term, level_counts=counts, spacing=spacing)


def _check_options(term: TermSpec, index: int, has_numeric_covariate: bool) -> None:
    """Raise if ``term`` gives a shape or knots to the factor at ``index``."""
    node = term.x[index]
    shape = (
        term.mode_shape
        or ("", "increasing", "decreasing")[term.direction[index]]
        or ("", "convex", "concave")[term.curvature[index]]
    )
    if shape:
        advice = f"list its levels, as in ordered({unwrap_factor(node)}, ['low', 'high'])"
        if has_numeric_covariate:
            advice += f", or list only numeric covariates in {shape}=[...]"
        message = f"{node.label} is an unordered factor, so it cannot be {shape}; {advice}"
        raise DataError(message)
    spacing = term.spacing[index] if term.spacing else KnotSpacing("all")
    if spacing.rule != "all" and not (spacing.is_shared and has_numeric_covariate):
        raise DataError(
            f"{node.label} is an unordered factor, so {spacing.rule}={spacing.count} cannot apply "
            "to it; write all as its entry"
        )
