"""How a formula uses a column of the data, which decides what kind of effect the column has."""

from collections.abc import Sequence

from shapeform.data import factors
from shapeform.data.design import Design
from shapeform.data.frames import Values
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula.functions import FACTOR_FUNCTIONS, get_input_columns
from shapeform.formula.nodes import COMPARISONS, Column, Node, get_function_name


def classify_usage(graph: ModelGraph, shaped: Sequence[TermSpec], column: Column) -> str:
    """Return the least smooth use of ``column`` in ``graph``: ``factor``, ``step`` or ``smooth``.

    ``shaped`` has the shaped terms as they were fitted.
    """

    def collect_usages(node: Node) -> set[str]:
        if column not in get_input_columns(node):
            return set()
        if get_function_name(node) in FACTOR_FUNCTIONS:
            return {"step" if get_function_name(node) == "cut" else "factor"}
        is_step = getattr(node, "operator", "") in (*COMPARISONS, "&", "|", "!")
        return ({"step"} if is_step else set()).union(*map(collect_usages, node.children))

    nodes = (node for term in graph.terms for node in term.expressions)
    kinds = {kind for node in nodes for kind in collect_usages(node)}
    for term in shaped:
        if term.by and column in get_input_columns(term.by):
            kinds.add("factor")
        if (
            term.traits.is_piecewise_constant
            and not term.smooth
            and column in get_input_columns(*term.x)
        ):
            kinds.add("step")
    return min(kinds | {"smooth"}, key=["factor", "step", "smooth"].index)


def get_ordered_levels(design: Design, name: str, values: Values) -> list[factors.Level]:
    """Return the distinct ``values`` of column ``name``, in any order that ``ordered()`` sets."""
    levels = factors.learn_levels(values)
    calls = (node for node in design.graph.expressions if node.children[:1] == (Column(name),))
    order = [level for node in calls for level in design.get_type(node).order]
    ranks = {level: rank for rank, level in enumerate(dict.fromkeys([*order, *levels]))}
    return sorted(levels, key=ranks.__getitem__)
