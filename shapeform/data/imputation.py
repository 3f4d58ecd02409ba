"""Impute missing covariates under ``missing="indicator"``."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shapeform.data import dates
from shapeform.data.dates import MISSING_LEVEL, Level
from shapeform.data.frames import Table, Values, find_nulls
from shapeform.errors import DataError
from shapeform.formula import Random
from shapeform.formula.nodes import Call, Column


@dataclass(frozen=True)
class Fill:
    """``typical`` is a column's median, or the mode of unordered categories.

    ``level`` is imputed where the column is a factor: a separate level if the training rows had
    missing values, and otherwise the mode.
    """

    typical: Level
    level: Level


Fills = dict[str, Fill]


def learn_fills(table: Table, names: Collection[str]) -> Fills:
    """Return the values to impute for the columns ``names`` of ``table``."""
    return {name: _learn_fill(table, name) for name in names}


def fill_missing(values: Values, fill: Level) -> Values:
    """Return ``values`` with ``fill`` in place of missing entries."""
    missing = find_nulls(values)
    if not np.count_nonzero(missing):
        return values
    if not isinstance(values, pd.Categorical) and not isinstance(fill, str):
        return np.where(missing, fill, values)
    values = pd.Categorical(values)
    if fill not in values.categories.tolist():
        values = values.rename_categories(values.categories.astype(object)).add_categories([fill])
    return values.fillna(fill)


def is_missing_indicator(term: Random) -> bool:
    """Whether the levels of ``term`` only indicate which values are missing."""
    return all(isinstance(node, Call) and node.function == "isna" for node in term.product)


def _learn_fill(table: Table, name: str) -> Fill:
    column_type, values = table.get_type(Column(name)), table.columns[name]
    present = values[~pd.isna(values)]
    if not len(present):
        raise DataError(f"{name} is missing in every row, so nothing can stand in for it")
    if isinstance(present, pd.Categorical):
        modes = present.categories[[np.bincount(present.codes).argmax()]]
    else:
        uniques, counts = np.unique(present, return_counts=True)
        modes = column_type.decode_values(uniques[[counts.argmax()]])
    mode = dates.normalize_level(modes.tolist()[0])
    typical: Level = mode
    if not isinstance(present, pd.Categorical):
        typical = float(np.median(present))
    elif column_type.is_time:
        typical = float(np.median(column_type.to_seconds(pd.Series(present))))
    elif column_type.order:
        typical = column_type.order[int(np.median(present.codes))]
    return Fill(typical, MISSING_LEVEL if len(present) < len(values) else mode)
