"""Convert a user's frame to float64 columns (NaN for missing) and pandas categoricals.

No other dtype passes this module, so that later code never overflows an int8 or meets ``pd.NA``.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, cast

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from shapeform.arrays import Array
from shapeform.data import arrow
from shapeform.data.dates import ColumnType
from shapeform.errors import DataError, UnknownColumnError, format_list, format_suggestion
from shapeform.formula.functions import parse_options
from shapeform.formula.nodes import MODE_FLAGS, SHAPE_FLAGS, Call, Column, Node

Values: TypeAlias = Any  # a float array (int64 for integers past 2**53) or a pd.Categorical
Types: TypeAlias = dict[str, ColumnType]

MAX_EXACT_INTEGER = 2**53  # past this, floats merge neighboring identifiers
_NUMBERS = ColumnType()


@dataclass(frozen=True)
class Table:
    """``columns`` and their ``types`` by name, and the user's row ``index`` for messages and
    results.
    """

    columns: dict[str, Values]
    index: pd.Index
    types: Types = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.index)

    def take(self, rows: Array) -> "Table":
        """Return the subset ``rows``, given as a mask or as indices."""
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, columns=columns, index=self.index[rows])

    def get_type(self, node: Node) -> ColumnType:
        """Return the type of the expression ``node``."""
        return infer_type(node, self.types)

    def describe_rows(self, mask: Array) -> str:
        """Format the labels of the rows in ``mask`` for a message."""
        labels = self.index[mask]
        labels = labels.sort_values() if labels.dtype.kind in "iu" else labels
        text = format_list([*labels[:3], *[f"{len(labels) - 3:,} more"] * (len(labels) > 3)])
        return f"row{'s' * (len(labels) > 1)} {text}"


def infer_type(node: Node, types: Types) -> ColumnType:
    """Return the type of ``node`` from the column ``types``. Arithmetic on dates gives numbers."""
    if isinstance(node, Call) and node.function in ("C", "factor", "I", "fillna"):
        return infer_type(node.arguments[0], types)
    if isinstance(node, Call) and node.function == "ordered":
        return ColumnType("text", order=cast(tuple[str, ...], parse_options(node)["levels"]))
    return types.get(node.name, _NUMBERS) if isinstance(node, Column) else _NUMBERS


def find_nulls(values: Values) -> Array:
    """Return the mask of the missing entries of ``values``, without the overhead of ``pd.isna``."""
    return np.isnan(values) if isinstance(values, np.ndarray) else np.asarray(values.isna())


def as_frame(data: Any) -> pd.DataFrame:
    """Return ``data``, any frame that narwhals supports or a dict of arrays, as a pandas frame.

    Column names that are not text are converted to text, so that a formula can name them.
    """
    frame = _convert_frame(data)
    if frame.columns.inferred_type == "string":
        return frame
    return frame.set_axis(list(map(str, frame.columns)), axis=1)


def _convert_frame(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return pd.DataFrame(
            {column.name: _from_narwhals(column) for column in frame.iter_columns()}
        )
    if isinstance(data, Mapping):
        try:
            return pd.DataFrame({name: _to_pandas(values) for name, values in data.items()})
        except (ValueError, TypeError) as error:
            message = f"data must map names to one-dimensional arrays of one length: {error}"
            raise DataError(message) from None
    raise DataError(
        f"data must be a pandas or polars DataFrame or a dict of arrays, not {type(data).__name__}"
    )


def _to_pandas(values: Any) -> Any:
    """Convert ``values`` so that pandas will not round integers to floats because of a null."""
    if isinstance(values, pd.Series):
        return arrow.convert_series(values)
    if arrow.is_dictionary(values):
        return arrow.convert_dictionary(values)
    if isinstance(values, list | tuple):
        return np.array(values, dtype=object) if any(v is None for v in values) else values
    column = nw.from_native(values, series_only=True, pass_through=True)
    return _from_narwhals(column) if isinstance(column, nw.Series) else values


def _from_narwhals(column: nw.Series[Any]) -> Any:
    """Convert through NumPy, since ``to_pandas`` needs pyarrow and rounds nullable integers."""
    if arrow.is_dictionary(column.to_native()):
        return arrow.convert_dictionary(column.to_native())
    dtype = column.dtype
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(column.to_numpy(), dtype.categories, ordered=True)
    if dtype == nw.Categorical:
        return pd.Categorical(column.to_list())
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.DatetimeIndex(column.to_numpy(), tz="UTC").tz_convert(dtype.time_zone).array
    if dtype.is_nested() or dtype in (nw.Int128, nw.UInt128, nw.Unknown):  # NumPy has no such type
        return np.fromiter(column.to_list(), dtype=object)
    if dtype.is_integer() and column.null_count():
        return pd.arrays.IntegerArray(column.fill_null(0).to_numpy(), column.is_null().to_numpy())
    return column.to_numpy()


def select_columns(
    frame: pd.DataFrame, requested: Iterable[Column], types: Types | None = None
) -> Table:
    """Return the ``requested`` columns of ``frame``, with inferred types or the fitted ``types``."""
    raw = {column.name: get_series(frame, column) for column in requested}
    if types is None:
        types = {name: ColumnType.from_series(column) for name, column in raw.items()}
        columns = {name: _as_inferred(column, types[name]) for name, column in raw.items()}
    else:
        columns = {name: convert_as_fitted(column, types.get(name)) for name, column in raw.items()}
    return Table(columns, frame.index, types)


def check_column(frame: pd.DataFrame, column: Column) -> None:
    """Raise ``UnknownColumnError``, with a suggestion, unless ``frame`` has ``column``."""
    if column.name not in frame.columns:
        names = [name for name in frame.columns if isinstance(name, str)]
        hint = format_suggestion(column.name, [*names, *SHAPE_FLAGS, *MODE_FLAGS])
        if "did you mean" not in hint:
            hint = format_suggestion(column.name, names)
        if column.name in MODE_FLAGS:
            hint = f"; as a shape it belongs to spline(), as in spline(x, {column.name})"
        if column.name == "pooled":
            hint = "; as an option it follows by=, as in spline(x, by=g, pooled)"
        if column.name in frame.index.names:
            hint = "; it is a level of the index, so call frame.reset_index() first"
        raise UnknownColumnError(f"the data have no column {column.name!r}{hint}", column.span)


def get_series(frame: pd.DataFrame, column: Column) -> pd.Series:
    """Return ``column`` of ``frame``. Raise if it is absent or duplicated."""
    check_column(frame, column)
    values = frame[column.name]
    if values.ndim > 1:
        raise DataError(f"the data have several columns named {column.name!r}; rename all but one")
    return arrow.convert_series(values)


def read_aligned(frame: pd.DataFrame, source: Any, option: str) -> Values:
    """Return a value per row of ``frame`` from ``source``, a column name or an array.

    ``option`` names the argument in messages.
    """
    if isinstance(source, str):
        return select_columns(frame, [Column(source)]).columns[source]
    if isinstance(source, pd.Series) and not source.index.equals(frame.index):
        if not (source.index.is_unique and frame.index.isin(source.index).all()):
            raise DataError(f"the index of {option} does not match the data's")
        source = source.reindex(frame.index)
    source = _to_pandas(source)
    if np.ndim(source) != 1 or len(source) != len(frame):
        raise DataError(
            f"{option} must name a column or hold one value for each of the {len(frame):,} rows"
        )
    column = pd.Series(source, name=option).set_axis(frame.index)
    return _as_inferred(column, ColumnType.from_series(column))


def _as_inferred(column: pd.Series, column_type: ColumnType) -> Values:
    if not column_type.is_time:
        return _convert_column(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        seconds = column_type.to_seconds(pd.Series(column.cat.categories))
        return column.array.rename_categories(column_type.decode_values(seconds))
    return column_type.to_seconds(column)


def convert_as_fitted(column: pd.Series, fitted: ColumnType | None) -> Values:
    """Return the values of a new ``column`` whose type in the training rows was ``fitted``."""
    if fitted is None:  # release 0.1.0 saved no types, and named categories of dates by str()
        inferred = ColumnType.from_series(column)
        if inferred.is_time and isinstance(column.dtype, pd.CategoricalDtype):
            return column.array.rename_categories(str)
        return _as_inferred(column, inferred)
    if fitted.is_time:
        return fitted.to_seconds(column)
    fitted.check(column)
    return _convert_column(column)


def _convert_column(column: pd.Series) -> Values:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf":  # it has no pd.NA
        values = column.to_numpy()
        is_long = column.dtype.kind in "iu" and _has_long_integers(values)
        return values if is_long else values.astype(float, copy=False)
    inferred = "integer" if column.dtype.kind in "iu" else infer_dtype(column, skipna=True)
    if inferred in ("integer", "integer-na") and _has_long_integers(column.dropna()):
        if column.hasnans or column.dtype.kind == "O":
            return pd.Categorical(column.astype(object))
        return column.to_numpy()
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype=float, na_value=np.nan)
    if inferred == "string":
        codes, texts = column.array.factorize()  # only the distinct values become objects
        return pd.Categorical(np.asarray(texts, dtype=object)).take(codes, allow_fill=True)
    values = column.to_numpy(dtype=object, na_value=np.nan)
    if inferred in ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"):
        return values.astype(float)
    return _convert_mixed(column, values)


def _has_long_integers(column: pd.Series | Array) -> bool:
    return len(column) > 0 and max(int(column.max()), -int(column.min())) > MAX_EXACT_INTEGER


def _convert_mixed(column: pd.Series, values: Array) -> Values:
    """Convert object ``values`` of several classes, which must be all numbers or all text."""
    present = np.flatnonzero(~pd.isna(values))
    kinds = ["text" if isinstance(values[i], str) else _get_kind(values[i]) for i in present]
    if set(kinds) <= {"numbers"}:
        return values.astype(float)
    if set(kinds) == {"text"}:
        return pd.Categorical(values)
    majority = Counter(kinds).most_common(1)[0][0]
    mismatch = next(i for i, kind in zip(present, kinds) if kind != majority or kind == "other")
    raise DataError(
        f"column {column.name!r} must hold all numbers or all text, but row "
        f"{column.index[mismatch]} holds {values[mismatch]!r}"
    )


def _get_kind(value: object) -> str:
    return "numbers" if isinstance(value, int | float | np.integer | np.floating) else "other"
