"""Find the rows at which missing values leave an expression undefined."""

from collections.abc import Iterable

import numpy as np

from shapeform.arrays import Array
from shapeform.data.frames import Table, find_nulls
from shapeform.formula.functions import get_operands
from shapeform.formula.nodes import Call, Column, Node

MissingMasks = dict[str, Array]


def find_missing(table: Table, nodes: Iterable[Node]) -> MissingMasks:
    """Return the missing mask ``(row_count,)`` of each incomplete column that ``nodes`` need."""
    masks: MissingMasks = {}
    for node in nodes:
        for name, mask in _find_in_node(table, node).items():
            if np.count_nonzero(mask):
                masks[name] = mask | masks.get(name, False)
    return masks


def combine_masks(table: Table, masks: MissingMasks) -> Array:
    """Return the union ``(len(table),)`` of ``masks``."""
    return np.logical_or.reduce([np.zeros(len(table), dtype=bool), *masks.values()])


def find_undefined_rows(table: Table, node: Node) -> Array:
    """Return the mask ``(len(table),)`` of the rows that lack a value that ``node`` needs."""
    if isinstance(node, Column):
        return find_nulls(table.columns[node.name])
    return combine_masks(table, _find_in_node(table, node))


def _find_in_node(table: Table, node: Node) -> MissingMasks:
    match node:
        case Column(name):
            return {name: find_nulls(table.columns[name])}
        case Call("isna"):
            return {}
        case Call("fillna", (first, second)):
            needed = find_undefined_rows(table, first)
            return {name: mask & needed for name, mask in _find_in_node(table, second).items()}
    return find_missing(table, get_operands(node))
