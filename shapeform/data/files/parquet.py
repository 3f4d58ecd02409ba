"""Read Parquet files as frames."""

import base64
import io
import json
from collections.abc import Collection
from typing import Any

import pandas as pd

from shapeform.data.files import headers
from shapeform.errors import DataError, import_optional

_ARROW_SCHEMA = b"ARROW:schema"  # metadata key of the writer's Arrow types


def read(content: bytes, expected: Collection[str]) -> pd.DataFrame:
    """Read the file ``content``, matching column names to ``expected`` regardless of case."""
    try:
        file = _open(content)
    except NotImplementedError as error:
        if "more than 64 bits" not in str(error):
            raise
        raise DataError(
            f"the Parquet file has 128-bit integers in {', '.join(_find_int128_columns(content))}, and "
            "pyarrow reads no column of such a file; write it again with these left out, or cast "
            "to Int64 or String"
        ) from None
    table = _remove_dictionary_dtypes(file.read())
    frame = table.to_pandas(integer_object_nulls=True)  # floats would merge long identifiers
    for level, name in enumerate(frame.index.names):
        if name is not None and name not in frame.columns:  # a column overrides an index level
            frame[name] = frame.index.get_level_values(level)
    frame = frame.reset_index(drop=True)
    for name in frame.columns.intersection(_find_categoricals(file)):
        frame[name] = frame[name].astype("category")
    return frame.set_axis(headers.normalize_names(frame.columns, expected), axis=1)


def _open(content: bytes) -> Any:
    return import_optional("pyarrow.parquet", "parquet").ParquetFile(io.BytesIO(content))


def _remove_dictionary_dtypes(table: Any) -> Any:
    """Remove Arrow dictionary dtypes from the pandas metadata, since pandas cannot parse them."""
    metadata = table.schema.pandas_metadata
    if metadata is None:
        return table
    for column in metadata["columns"]:
        if str(column.get("numpy_type")).startswith("dictionary<"):
            column["numpy_type"] = "object"
    return table.replace_schema_metadata({"pandas": json.dumps(metadata)})


def _find_int128_columns(content: bytes) -> list[str]:
    """Return the untyped 16-byte columns, which pyarrow lists once the Arrow schema is hidden."""
    schema = _open(content.replace(_ARROW_SCHEMA, _ARROW_SCHEMA.lower())).schema
    return [c.path for c in schema if c.length == 16 and c.logical_type.type == "NONE"]


def _find_categoricals(file: Any) -> list[str]:
    """Return the columns written as categoricals. pyarrow restores only those of text."""
    import pyarrow as pa

    stored = (file.metadata.metadata or {}).get(_ARROW_SCHEMA)
    if stored is None:
        return []
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored)))
    return [field.name for field in schema if pa.types.is_dictionary(field.type)]
