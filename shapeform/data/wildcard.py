"""Replace the wildcard ``.`` of a formula by columns of the data."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from shapeform.data import missing_values
from shapeform.data.factors import is_text_identifier
from shapeform.data.frames import Table, Values, check_column, select_columns
from shapeform.formula import ModelGraph
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Call, Column, Node


def list_candidates(graph: ModelGraph, names: Iterable[str]) -> list[str]:
    """Return those of the column ``names`` that the wildcard of ``graph`` can match."""
    if graph.wildcard is None:
        return []
    used = get_input_columns(graph.response, *graph.expressions, *graph.instrument_expressions)
    omitted = {"", *(column.name for column in (*used, *graph.wildcard.excluded))}
    omitted -= {column.name for column in graph.wildcard.named}
    return [name for name in dict.fromkeys(names) if name not in omitted]


def expand_wildcard(
    graph: ModelGraph, frame: pd.DataFrame, reserved: Iterable[Column], missing: str
) -> tuple[ModelGraph, Table]:
    """Return ``graph`` with its wildcard, if any, replaced by columns of ``frame``, and the table
    of the columns that this converted.

    Unless an option names it, a column is omitted if it is ``reserved``, as the weights are, or if
    in the rows that have a response it has fewer than two values or is a text identifier, whose
    effects would be confounded with the noise.
    """
    if graph.wildcard is None:
        return graph, Table({}, frame.index)
    for column in (*graph.wildcard.excluded, *graph.wildcard.named):
        check_column(frame, column)
    named = set(graph.wildcard.named)
    omitted = set(reserved) - named
    # Quoted, so that a column such as `increasing` is not parsed as a flag.
    candidates = (Column(name, quoted=True) for name in list_candidates(graph, frame.columns))
    columns = [column for column in candidates if column not in omitted]
    table = select_columns(frame, [*get_input_columns(graph.response), *columns])
    masks = missing_values.find_missing(table, [graph.response])
    rows = ~missing_values.combine_masks(table, masks) if masks else slice(None)
    nodes: list[Node] = []
    for column in columns:
        values = table.columns[column.name][rows]
        is_missing = pd.isna(values)
        present = values[~is_missing]
        if column in named or (_has_variation(present) and not is_text_identifier(present)):
            nodes.append(column)
        elif missing == "indicator" and _has_variation(is_missing):  # a flag that is 1 or missing
            nodes.append(Call("isna", (column,)))
    return graph.wildcard.expand(tuple(nodes)), table


def iter_source_columns(frame: pd.DataFrame, *sources: Any) -> Iterator[Column]:
    """Yield the columns of ``frame`` that the ``sources`` of weights or clusters name or equal."""
    for source in sources:
        if isinstance(source, str):
            yield Column(source)
        elif isinstance(source, pd.Series):
            if (name := str(source.name)) in frame.columns and source.equals(frame[name]):
                yield Column(name)
        elif isinstance(source, list | tuple) and len(source) != len(frame):
            yield from (Column(name) for name in source if isinstance(name, str))


def _has_variation(values: Values) -> bool:
    array = values.codes if isinstance(values, pd.Categorical) else values
    return bool(np.any(array != array[:1]))
