"""``spline``: a smooth function that has no shape unless it is given one.

Each shape constrains one covariate, at all values of the other covariates.
A univariate curve may instead be unimodal, U-shaped or sigmoid. A covariate after ``;`` enters
linearly, with a coefficient that is smooth in those before it (Hastie and Tibshirani, 1993).
"""

from dataclasses import replace
from itertools import combinations

from shapeform.errors import FormulaError
from shapeform.formula import CURVATURES, DIRECTIONS, Signature, TermSpec, Traits
from shapeform.formula.cycles import parse_cycle
from shapeform.formula.nodes import MODE_FLAGS, Binary, Dot, ListLiteral, Node
from shapeform.formula.signatures import Options, find_covariate
from shapeform.terms import products, smooth
from shapeform.terms.kind import TermKind

_FLAGS = (*CURVATURES, *DIRECTIONS, *MODE_FLAGS)
_OPTIONS = (*_FLAGS, "s", "interactions", "bins", "knots", "smooth", "by", "pooled")
_MAX_ORDER = 3  # of a listed interaction


def _parse_options(term: TermSpec, keywords: Options) -> TermSpec:
    for node, direction, curvature in zip(term.x, term.direction, term.curvature):
        if parse_cycle(node) and (direction or curvature or term.mode_shape):
            shape = term.mode_shape or ("", *DIRECTIONS)[direction] or ("", *CURVATURES)[curvature]
            hint = f"; list other covariates in {shape}=[...]" * (len(term.x) > 1)
            raise FormulaError(f"{node} is periodic, so it cannot be {shape}{hint}", node.span)
    if term.z and any(isinstance(node, Dot) for node in term.covariates):
        raise FormulaError("spline() takes either '.' or ';', not both", term.span)
    if "interactions" in keywords:
        return _parse_interactions(term, keywords)
    return (
        _list_coefficient_interactions(term, term.s if "s" in keywords else 2) if term.z else term
    )


def _list_coefficient_interactions(term: TermSpec, s: int) -> TermSpec:
    """Return ``term`` with the interactions up to order ``s`` that have at most one of ``z``."""
    if s > _MAX_ORDER:
        raise FormulaError(f"with ';', s must be at most {_MAX_ORDER}, not {s}", term.span)
    indices = range(len(term.covariates))
    subsets = (subset for order in range(2, s + 1) for subset in combinations(indices, order))
    return replace(term, interactions=tuple(c for c in subsets if c[-2] < len(term.x)), s=s)


def _parse_interactions(term: TermSpec, keywords: Options) -> TermSpec:
    """Return ``term`` with its listed interactions, and their highest order as ``s``."""
    if "s" in keywords:
        raise FormulaError("give either s or interactions, not both", keywords["s"].span)
    value = keywords["interactions"]
    subsets: list[tuple[int, ...]] = []
    for entry in value.items if isinstance(value, ListLiteral) else (value,):
        nodes = _split_product(entry)
        indices = {find_covariate(term.covariates, node, "interactions") for node in nodes}
        subset = tuple(sorted(indices))
        if not 2 <= len(subset) == len(nodes) <= _MAX_ORDER:
            message = f"an interaction joins 2 to {_MAX_ORDER} different covariates, as in a:b"
            raise FormulaError(f"{message}, not {entry}", entry.span)
        if subset in subsets:
            raise FormulaError(f"interactions lists {entry} twice", entry.span)
        subsets.append(subset)
    subsets.sort(key=lambda subset: (len(subset), subset))
    return replace(term, interactions=tuple(subsets), s=max(map(len, subsets), default=1))


def _split_product(node: Node) -> list[Node]:
    if isinstance(node, Binary) and node.operator == ":":
        return _split_product(node.left) + _split_product(node.right)
    return [node]


SPLINE = TermKind(
    Signature(
        _OPTIONS,
        Traits(limits_order=True, always_smooth=True, is_tabular=True),
        takes_z=True,
        option_parser=_parse_options,
    ),
    smooth.build_blocks,
    (smooth.SplineFunction, products.ProductFunction),
)
