"""Convert Arrow dictionary arrays to pandas categoricals, without importing pyarrow."""

from typing import Any

import numpy as np
import pandas as pd


def is_dictionary(values: Any) -> bool:
    """Whether ``values`` is a pyarrow array, chunked or not, of a dictionary type."""
    return hasattr(getattr(values, "type", None), "index_type")


def convert_dictionary(array: Any) -> pd.Categorical:
    """Return ``array`` as a categorical, with sorted categories unless its type is ordered.

    Each chunk has its own dictionary. The result is ordered only if the longest dictionary
    contains all the others in the same order. pyarrow's ``to_pandas`` does not check this, and
    rejects a dictionary that contains a null.
    """
    dictionaries = [
        list(dict.fromkeys(filter(pd.notna, chunk.dictionary.to_pylist())))
        for chunk in getattr(array, "chunks", [array])
    ]
    largest: list[Any] = max(dictionaries, key=len, default=[])
    is_ordered = array.type.ordered and all(
        _is_subsequence(dictionary, largest) for dictionary in dictionaries
    )
    categories = largest if is_ordered else sorted(set().union(*dictionaries))
    codes = {category: code for code, category in enumerate(categories)}
    row_codes = np.array([codes.get(value, -1) for value in array.to_pylist()], dtype=int)
    return pd.Categorical.from_codes(row_codes, categories, ordered=is_ordered)


def convert_series(column: pd.Series) -> pd.Series:
    """Return ``column`` as a categorical if it is backed by an Arrow dictionary, else unchanged."""
    if not hasattr(getattr(column.dtype, "pyarrow_dtype", None), "index_type"):
        return column
    values = convert_dictionary(column.array.__arrow_array__())
    return pd.Series(values, column.index, name=column.name)


def _is_subsequence(values: list[Any], sequence: list[Any]) -> bool:
    remaining = iter(sequence)
    return all(value in remaining for value in values)
