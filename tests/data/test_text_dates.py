"""Covariates whose dates are ISO 8601 text."""

import duckdb
import numpy as np
import pandas as pd
import pytest

import shapeform as sf


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=60), "x": rng.random(60)})
    frame.loc[3, "day"] = pd.NaT
    return frame.assign(y=np.arange(60) / 30 + frame.x + rng.normal(0, 0.1, 60))


@pytest.mark.parametrize(
    ("rhs", "date_format"),
    [("spline(., increasing=[day])", "%Y-%m-%d"), ("day + x", "%Y-%m-%dT%H:%M:%SZ")],
)
def test_iso_text_gives_the_fit_of_dates(data, rhs, date_format):
    text_data = data.assign(day=data.day.dt.strftime(date_format))
    expected = sf.fit(f"y ~ {rhs}", data, missing="indicator").predict(data)
    res = sf.fit(f"y ~ {rhs}", text_data, missing="indicator")
    np.testing.assert_allclose(res.predict(text_data), expected)
    scored = duckdb.from_df(text_data).query("t", res.to_sql("t", dialect="duckdb")).df()
    np.testing.assert_allclose(scored.prediction, expected)


def test_other_date_formats_raise_with_advice_to_convert(data):
    text_data = data.assign(day=data.day.dt.strftime("%d/%m/%Y"))
    with pytest.raises(
        sf.DataError, match="day looks like .* convert the text to numbers or dates"
    ):
        sf.fit("y ~ spline(.)", text_data)
