import numpy as np
import pandas as pd
import polars as pl
import pytest

import shapeform as sf

FORMULA = "y ~ tc(a, k) + g + d + b"
CONVERTERS = {
    "nullable": lambda f: f.convert_dtypes(),
    "arrow": lambda f: f.convert_dtypes(dtype_backend="pyarrow"),
    "categorical": lambda f: f.assign(g=pd.Categorical(f.g, ["east", "north", "unused", "west"])),
    "small": lambda f: f.astype({"k": "uint8", "d": "int8"}),
    "objects": lambda f: f.astype(object),
    "duplicate index": lambda f: f.set_axis([7] * len(f)),
    "multi-level index": lambda f: f.set_index(["h", "c"]),
    "polars": pl.from_pandas,
    "dict": lambda f: {name: f[name].to_numpy() for name in f},
}


@pytest.mark.parametrize("container", CONVERTERS)
def test_every_kind_of_frame_gives_one_fit(frame, container):
    frame = frame.assign(
        d=frame.h == "yes", b=frame.b.mask(frame.c > 0.9), g=frame.g.mask(frame.c < 0.05)
    )
    frame["id"] = np.arange(200) % 30
    expected = sf.fit(FORMULA, frame, "w", cluster="id")
    converted = CONVERTERS[container](frame)
    res = sf.fit(FORMULA, converted, frame.w.to_numpy(), cluster=frame.id.tolist())
    assert res.params.equals(expected.params)
    assert res.bse.equals(expected.bse)
    np.testing.assert_array_equal(res.predict(converted), expected.predict(frame))
    np.testing.assert_array_equal(res.resid, expected.resid)


def test_a_series_of_weights_is_aligned_by_its_index(frame):
    assert sf.fit("y ~ a", frame, frame.w[::-1]).ssr == sf.fit("y ~ a", frame, "w").ssr


@pytest.mark.parametrize("name", ["net pay", "401k", "x.1", "âge", "s", "convex", "C"])
def test_special_column_names(frame, name):
    quoted_name = f"`{name}`" if name in ("net pay", "401k", "convex") else name
    res = sf.fit(f"y ~ tc({quoted_name}, b, s=1) + C(g)", frame.rename(columns={"a": name}))
    assert res.ssr == sf.fit("y ~ tc(a, b, s=1) + C(g)", frame).ssr
    assert name in res.terms[0].table


def test_the_callers_frame_is_never_changed_or_kept(frame):
    before = frame.copy(deep=True)
    res = sf.fit("log(y) ~ tc(a) + center(b) + g", frame, "w", offset="c")
    res.margins(), res.get_prediction(frame).summary_frame()
    pd.testing.assert_frame_equal(frame, before)
    fitted = res.predict()
    frame.loc[:, "a"] = 0.0
    assert res.predict().equals(fitted)


def test_times_are_seconds(frame):
    times = pd.Timestamp("2024-01-01", tz="Europe/Paris") + pd.to_timedelta(frame.k * 1000, "s")
    assert sf.fit("y ~ t", frame.assign(t=times)).params.t == pytest.approx(
        sf.fit("y ~ k", frame).params.k / 1000
    )


def test_a_non_numeric_value_in_a_numeric_column(frame):
    with pytest.raises(sf.DataError, match="row 1004 holds 'oops'"):
        sf.fit("y ~ a", frame.assign(a=frame.a.astype(object).mask(frame.index == 1004, "oops")))


IDS = [2**60, 2**60, 2**60 + 1, 2**60 + 1, None]


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        pd.array(IDS, "Int64"),
        pd.array(IDS, "int64[pyarrow]"),
        pl.Series(IDS),
        pl.Series(IDS, dtype=pl.Int128),
    ],
    ids=["list", "nullable", "arrow", "polars", "128 bits"],
)
def test_long_identifiers_with_a_null_stay_distinct(ids):
    data = {"id": ids, "y": [1, 2, 5, 8, 9]}
    data = pl.DataFrame(data) if isinstance(ids, pl.Series) else data
    assert sf.fit("y ~ C(id)", data).params[f"C(id)[T.{2**60 + 1}]"] == pytest.approx(5)
    assert sf.fit("y ~ 1", data, cluster=ids).bse.iloc[0] == pytest.approx(2.5)


def test_unused_polars_columns_are_ignored():
    unused = {
        "wide": pl.Series([2**100, 1, None], dtype=pl.Int128),
        "unsigned": pl.Series([2**100, 1, None], dtype=pl.UInt128),
        "lists": [[1], [2], [3]],
        "arrays": pl.Series([[1, 2]] * 3, dtype=pl.Array(pl.Int8, 2)),
        "records": [{"a": 1}] * 3,
        "bytes": [b"a"] * 3,
        "nulls": [None] * 3,
    }
    data = pl.DataFrame({"x": [0, 1, 2], "y": [1, 3, 5], **unused})
    assert sf.fit("y ~ x", data).params.x == pytest.approx(2)
