"""Find an irreducible infeasible subset of the constraints by the deletion filter, and
report it.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, islice

from shapeform.constraints.preparation import get_constraints_on_term
from shapeform.design.bound_model import BoundModel
from shapeform.errors import FormulaError, format_list
from shapeform.formula import MaxMinSpec

_MAX_SUBSETS = 100  # tested in the search for a smaller infeasible subset


class InfeasibleError(Exception):
    """No coefficients satisfy the constraints generated so far."""


def find_minimal_infeasible_subset(
    indices: Sequence[int], is_infeasible: Callable[[Sequence[int]], bool]
) -> Sequence[int]:
    """Reduce ``indices`` to an irreducible subset that ``is_infeasible``, then try smaller ones."""
    needed = list(indices)
    for index in reversed(indices):
        others = [i for i in needed if i != index]
        if others and is_infeasible(others):
            needed = others
    smaller = (subset for size in range(1, len(needed)) for subset in combinations(indices, size))
    untried = (subset for subset in smaller if not set(subset) <= set(needed))
    return next(filter(is_infeasible, islice(untried, _MAX_SUBSETS)), needed)


def make_infeasibility_error(model: BoundModel, indices: Sequence[int]) -> FormulaError:
    """Return the error for the jointly infeasible constraints ``indices`` of ``model``."""
    verb = "cannot hold" if len(indices) == 1 else "conflict: they cannot hold together"
    terms = format_list(term.label for term in model.graph.terms) or "a constant"
    reason = f"{verb} for {terms}"
    searched = [
        t
        for i, t in model.shaped.items()
        if isinstance(t, MaxMinSpec) and get_constraints_on_term(model, i)
    ]
    if any(term.pieces is None for term in searched):
        reason += ", with the pieces that the data alone give. A smooth term may allow more"
    elif searched:
        reason += ", at any breakpoints that were tried. Increase pieces, or use a smooth term"
    return make_condition_error(model, indices, reason)


def make_condition_error(model: BoundModel, indices: Iterable[int], reason: str) -> FormulaError:
    """Return an error that lists and underlines the constraints ``indices``, with ``reason``."""
    conditions = [model.graph.constraints[index] for index in indices]
    texts = format_list((condition.text for condition in conditions), len(conditions))
    spans = [condition.span for condition in conditions if condition.span]
    lines = [f"{texts} {reason}", *(span.format_excerpt() for span in spans[:-1])]
    return FormulaError("\n".join(lines), spans[-1])
