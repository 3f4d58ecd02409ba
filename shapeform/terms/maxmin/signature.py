"""The options of ``maxmin``, and its traits."""

from typing import Any

from shapeform.errors import FormulaError
from shapeform.formula import DIRECTIONS, MaxMinSpec, Signature, TermSpec, Traits
from shapeform.formula.functions import parse_integer
from shapeform.formula.nodes import ListLiteral, Text, get_identifier
from shapeform.formula.signatures import Options, get_list_entries, parse_positive

MAX_PLANES = 500
MAX_AVERAGE = 200

_NOTE = (
    "maxmin is optimal for its assignment of rows to planes, but is not certified as the global "
    "optimum. Df counts its parameters and not its search, so adjusted R-squared, AIC and BIC are "
    "not available."
)


def _parse_options(term: TermSpec, values: Options) -> MaxMinSpec:
    limits = {"K": MAX_PLANES, "pieces": MAX_PLANES, "average": MAX_AVERAGE}
    parsed: dict[str, Any] = {
        n: parse_integer(values[n], n, limits[n]) for n in limits if n in values
    }
    if "L" in values:
        sizes = tuple(
            parse_integer(entry, "L", MAX_PLANES) for entry in get_list_entries(values["L"])
        )
        parsed["L"] = sizes if isinstance(values["L"], ListLiteral) else sizes[0]
        if isinstance(values["L"], ListLiteral) and parsed.setdefault("K", len(sizes)) != len(
            sizes
        ):
            message = f"L lists {len(sizes)} group sizes, but K={parsed['K']}"
            raise FormulaError(message, values["L"].span)
        planes = sum(sizes) if len(sizes) > 1 else sizes[0] * parsed.get("K", 1)
        if planes > MAX_PLANES:
            raise FormulaError(f"K x L is {planes:,} planes; the limit is {MAX_PLANES}", term.span)
    if "pieces" in values and (len(term.x) > 1 or parsed.keys() & {"K", "L"}):
        message = "pieces needs exactly one covariate, and takes the place of K and L"
        raise FormulaError(message, values["pieces"].span)
    if "truncate" in values:
        parsed["truncate"] = parse_positive(values["truncate"], "truncate")
    if "select" in values:
        node = values["select"]
        parsed["select"] = node.value if isinstance(node, Text) else get_identifier(node)
        if parsed["select"] not in ("validate", "split"):
            raise FormulaError(f"select must be validate or split, not {node}", node.span)
        if "pieces" in parsed or parsed.keys() >= {"K", "L"}:
            raise FormulaError("select chooses sizes, but every size is given", node.span)
    return MaxMinSpec(**vars(term), **parsed)


SIGNATURE = Signature(
    (*DIRECTIONS, "K", "L", "pieces", "select", "average", "truncate", "by"),
    Traits(is_nonconvex=True, note=_NOTE),
    option_parser=_parse_options,
)
