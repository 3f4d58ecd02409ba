"""Arrow dictionaries and Parquet indexes give the fit of the equivalent pandas frame."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shapeform as sf
from shapeform.data.files import Source
from shapeform.data.frames import as_frame

GRADES = ["low", "medium", "high"]
CONTAINERS = {
    "table": lambda table: table,
    "chunked": lambda table: pa.concat_tables([table[:7], table[7:]]),
    "arrays": lambda table: {name: table[name].chunk(0) for name in table.column_names},
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 3, 60)
    return pd.DataFrame(
        {
            "grade": pd.Categorical.from_codes(codes, GRADES, ordered=True),
            "store": pd.Categorical.from_codes(rng.integers(-1, 3, 60), [10, 20, 70]),
            "y": codes + rng.normal(size=60),
        }
    )


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("formula", ["y ~ spline(grade, increasing)", "y ~ grade + store"])
def test_dictionaries_match_categoricals(data, container, formula):
    converted = CONTAINERS[container](pa.Table.from_pandas(data))
    expected, actual = sf.fit(formula, data), sf.fit(formula, converted)
    pd.testing.assert_series_equal(actual.params, expected.params)
    np.testing.assert_allclose(actual.predict(converted), expected.predict(data))


@pytest.mark.parametrize(
    ("first_levels", "is_ordered"), [(["low", "high"], True), (["high", "low"], False)]
)
def test_chunks_must_agree_on_the_order(first_levels, is_ordered):
    chunks = [
        pa.DictionaryArray.from_arrays([0, 1], levels, ordered=True)
        for levels in (first_levels, GRADES)
    ]
    column = as_frame(pa.table({"grade": pa.chunked_array(chunks)})).grade
    assert column.tolist() == [*first_levels, "low", "medium"]
    assert column.cat.ordered == is_ordered
    assert column.cat.categories.tolist() == (GRADES if is_ordered else sorted(GRADES))


def test_null_in_a_dictionary_is_missing():
    array = pa.array([2**60 + 1, None, 2**60]).dictionary_encode(null_encoding="encode")
    column = as_frame({"id": array}).id
    assert column.cat.categories.tolist() == [2**60, 2**60 + 1]
    assert column.cat.codes.tolist() == [1, -1, 0]


@pytest.mark.parametrize("writer", ["pandas", "pandas with Arrow types", "pyarrow", "polars"])
def test_parquet_keeps_the_order_of_text_levels(data, tmp_path, writer):
    path, table = tmp_path / "data.parquet", pa.Table.from_pandas(data).replace_schema_metadata()
    if writer == "pyarrow":
        pq.write_table(table, path)
    elif writer == "polars":
        pl.DataFrame({"grade": pl.Series(list(data.grade), dtype=pl.Enum(GRADES))}).write_parquet(
            path
        )
    else:
        (data if writer == "pandas" else CONTAINERS["pandas"](table)).to_parquet(path)
    column = Source(str(path)).read(["grade"]).data.grade
    assert column.tolist() == data.grade.tolist()
    assert column.cat.ordered
    assert column.cat.categories.tolist() == GRADES


@pytest.mark.parametrize("index_names", [["y"], ["y", "grade"]])
def test_parquet_index_that_repeats_a_column(data, tmp_path, index_names):
    data.set_index(index_names).assign(y=data.y.to_numpy()).to_parquet(tmp_path / "data.parquet")
    actual = Source("data.parquet").read(list(data), tmp_path).data
    assert sorted(actual) == sorted(data)
    pd.testing.assert_series_equal(
        sf.fit("y ~ grade", actual).params, sf.fit("y ~ grade", data).params
    )
