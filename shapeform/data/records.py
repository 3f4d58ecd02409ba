"""Read new rows that are given as records: a dict of scalars, a Series or a list of dicts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar

from shapeform.data import frames
from shapeform.data.dates import Level
from shapeform.data.frames import MAX_EXACT_INTEGER, Table, Types, Values
from shapeform.errors import DataError
from shapeform.formula.nodes import Column

_FLOAT_TYPES = frozenset({float, bool, type(None), np.float64, np.float32, np.bool_})
_INTEGER_TYPES = frozenset({int, np.int64, np.int32})


@dataclass(frozen=True)
class Records:
    """``rows`` that map column names to scalars, and their ``index``."""

    rows: Sequence[Mapping[Any, Any]]
    index: pd.Index

    def get_series(self, name: Any) -> pd.Series:
        """Return the column ``name`` as objects. A row without that key has a missing value."""
        values = np.fromiter((row.get(name) for row in self.rows), dtype=object)
        values[pd.isna(values)] = None
        return pd.Series(values, self.index, dtype=object, name=name)

    def to_frame(self) -> pd.DataFrame:
        """Return a frame with a column for each key of any row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = {name: self.get_series(name) for name in names}
        return frames.as_frame(pd.DataFrame(columns, self.index))


def parse_records(data: Any) -> Records | None:
    """Return ``data`` as records, or None if it has another form, such as a dict of arrays."""
    if isinstance(data, Mapping):
        is_record = data and all(map(is_scalar, data.values()))
        return Records([data], pd.RangeIndex(1)) if is_record else None
    if isinstance(data, pd.Series):
        row = dict(zip(data.index.to_numpy(), data.tolist()))
        if len(row) < len(data):
            name = data.index[data.index.duplicated()][0]
            raise DataError(f"a Series is one row, but its index repeats the column name {name!r}")
        index = pd.RangeIndex(1) if data.name is None else pd.Index([data.name])
        return Records([row], index)
    if isinstance(data, list | tuple) and all(isinstance(row, Mapping) for row in data):
        return Records(data, pd.RangeIndex(len(data)))
    return None


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Return ``data``, which is records or any form that ``as_frame`` accepts, as a frame."""
    records = parse_records(data)
    return frames.as_frame(data) if records is None else records.to_frame()


class RecordReader:
    """Converts records to a table of ``columns`` with the training ``types``.

    Building a Series costs more than a whole column's prediction. Numbers, and text that is among
    a column's training ``levels``, are therefore copied directly. Other values are converted as
    the column of a frame.
    """

    def __init__(
        self, columns: Sequence[Column], types: Types, levels: Mapping[str, Iterable[Level]]
    ) -> None:
        self._columns, self._types = columns, types
        self._numeric_names = {name for name in types if types[name].kind == "numbers"}
        self._categories: dict[str, tuple[pd.CategoricalDtype, dict[str, int]]] = {}
        for name in levels.keys() & {name for name in types if types[name].kind == "text"}:
            texts = sorted({level for level in levels[name] if isinstance(level, str)})
            dtype = pd.CategoricalDtype(pd.Index(texts, dtype=object))
            self._categories[name] = dtype, {text: code for code, text in enumerate(texts)}

    def read_table(self, records: Records) -> Table:
        """Return the table of ``records``. Raise if a column is in none of the rows."""
        rows, columns = records.rows, {}
        if rows and not {column.name for column in self._columns} <= set().union(*rows):
            return frames.select_columns(records.to_frame(), self._columns, self._types)
        for column in self._columns:
            name = column.name
            values = self._copy_values(name, [row.get(name) for row in rows])
            if values is None:
                values = frames.convert_as_fitted(records.get_series(name), self._types.get(name))
            columns[name] = values
        return Table(columns, records.index, self._types)

    def _copy_values(self, name: str, values: list[Any]) -> Values | None:
        """Return the ``values`` of the column ``name``, or None if any needs conversion."""
        if name in self._numeric_names:
            return np.array(values, dtype=float) if all(map(_is_exact_float, values)) else None
        if name not in self._categories:
            return None
        dtype, codes_by_text = self._categories[name]
        codes = []
        for value in values:
            if isinstance(value, str) and value in codes_by_text:
                codes.append(codes_by_text[value])
            elif pd.isna(value) is True:
                codes.append(-1)
            else:
                return None
        return pd.Categorical.from_codes(np.array(codes, dtype=int), dtype=dtype, validate=False)


def _is_exact_float(value: Any) -> bool:
    """Whether a float64 represents ``value`` exactly, with NaN for None."""
    value_type = type(value)
    return value_type in _FLOAT_TYPES or (
        value_type in _INTEGER_TYPES and abs(int(value)) <= MAX_EXACT_INTEGER
    )
