"""Read a covariate of ISO 8601 text as dates, as `pandas.read_csv` leaves them by default."""

import re

import pandas as pd

from shapeform.data.dates import ColumnType
from shapeform.data.frames import Table, Values
from shapeform.formula import ModelGraph
from shapeform.formula.graph import Linear
from shapeform.formula.nodes import Column

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*(Z|[-+]\d\d:?\d\d)?)?")


def convert_text_dates(graph: ModelGraph, table: Table) -> Table:
    """Return ``table`` with dates in place of each column of ISO text that is itself a covariate or
    a linear term of ``graph``. Other columns, such as one that is only in ``C()``, remain text.
    """
    nodes = [node for term in graph.shaped for node in term.covariates]
    nodes += [node for term in graph.terms if isinstance(term, Linear) for node in term.expressions]
    columns, types = dict(table.columns), dict(table.types)
    for name in (node.name for node in nodes if isinstance(node, Column)):
        if types[name] == ColumnType("text") and _is_iso_text(columns[name]):
            types[name] = ColumnType("dates")
            columns[name] = types[name].to_seconds(pd.Series(columns[name], name=name))
    return Table(columns, table.index, types)


def _is_iso_text(values: Values) -> bool:
    return all(map(_ISO_DATE.fullmatch, values.categories))
