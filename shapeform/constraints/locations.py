"""The values of a covariate at which the conditions of ``subject to`` evaluate the fit."""

import numpy as np
import pandas as pd

from shapeform.data.design import Design
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table
from shapeform.formula.conditions import FitReference
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node


def get_locations(design: Design, node: Node) -> list[float]:
    """Return the values of the covariate ``node`` in the point conditions of ``design``."""
    fits = [fit for constraint in design.graph.constraints for fit, _ in constraint.fits]
    return [x for fit in fits if (x := get_location(design, node, fit)) is not None]


def get_location(design: Design, node: Node, fit: FitReference) -> float | None:
    """Return the covariate ``node`` at ``fit``, or None unless that sets its columns to numbers."""
    if fit.slope_column or design.get_type(node).order:
        return None
    given = {setting.column.name: setting.values[0] for setting in fit.fixed_values}
    columns = {}
    for name in (column.name for column in get_input_columns(node)):
        value = design.get_type(name).encode_value(given[name], name) if name in given else None
        if value is None or isinstance(value, str):
            return None
        columns[name] = np.array([value], dtype=float)
    table = Table(columns, pd.RangeIndex(1), design.types)
    return float(Evaluator(table, design.states, design.fills).evaluate_finite(node)[0])
