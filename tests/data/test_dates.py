"""Inputs and outputs keep their date type, although the fit uses seconds."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import shapeform as sf

MONTHS = pd.date_range("2020-01-01", periods=25, freq="MS")
PEAK = pd.Timestamp("2021-01-01")
REPRESENTATIONS = {
    "timestamps": lambda days: days,
    "seconds": lambda days: days.astype("datetime64[s]"),
    "text": lambda days: days.dt.strftime("%Y-%m-%d"),
    "periods": lambda days: days.dt.to_period("M"),
    "objects": lambda days: days.dt.date,
    "categories": lambda days: days.astype("category"),
    "arrow": lambda days: days.astype("date32[pyarrow]"),
}


@pytest.fixture
def data():
    day = pd.Series(MONTHS.repeat(4))
    x = np.random.default_rng(0).normal(size=len(day))
    return pd.DataFrame({"day": day, "x": x, "y": x - (day - PEAK).dt.days.abs() / 100})


@pytest.mark.parametrize(
    "formula", ["y ~ tc(day, smooth=none) + x", "y ~ x + C(day)", "y ~ x | day"]
)
def test_every_date_representation_gives_the_same_prediction(data, formula, tmp_path):
    sf.fit(formula, data).save(tmp_path / "model.json")
    res = sf.load(tmp_path / "model.json")
    for convert in REPRESENTATIONS.values():
        np.testing.assert_allclose(
            res.predict(data.assign(day=convert(data.day))), data.y, atol=1e-5
        )
    with pytest.raises(sf.DataError, match="day takes dates, but was given numbers such as 2021"):
        res.predict({"day": [2021], "x": [0]})
    with pytest.raises(sf.DataError, match="day takes dates.*05/06/2021"):
        res.predict({"day": ["05/06/2021"], "x": [0]})
    with pytest.raises(sf.DataError, match="x takes numbers, but was given dates"):
        res.predict({"day": [PEAK], "x": [PEAK]})
    assert res.predict({"day": [None], "x": [0]}).isna().all()


@pytest.mark.parametrize(
    "representation", ["timestamps", "periods", "objects", "categories", "arrow"]
)
def test_levels_are_dates(data, representation):
    converted = data.assign(day=REPRESENTATIONS[representation](data.day))
    res = sf.fit("y ~ x + C(day, ref='2021-01-01')", converted)
    assert res.params["C(day, ref='2021-01-01')[T.2021-02-01]"] == pytest.approx(-0.31)
    assert res.margins("day").kind[0] == "2020-02-01 vs 2020-01-01"
    effects = sf.fit("y ~ x | day", converted).fixed_effects["day"]
    assert effects.index.tolist() == MONTHS.tolist()
    assert effects.idxmax() == PEAK


@pytest.mark.parametrize("value", [PEAK, "2021-01-01", pd.Period("2021-01"), PEAK.to_datetime64()])
def test_margins_at_a_date(data, value):
    res = sf.fit("y ~ x * day", data.assign(y=data.x * (data.day - MONTHS[0]).dt.days))
    row = res.margins("x", at={"day": value}).iloc[0]
    assert (row["at day"], row.effect) == (PEAK, pytest.approx(366))
    row = res.margins({"day": ("2020-01-01", value)}, at={"x": 1}).iloc[0]
    assert (row.kind, row.effect) == ("2021-01-01 vs 2020-01-01", pytest.approx(366))
    assert res.margins("x", by="day")["by day"].tolist() == MONTHS.tolist()
    with pytest.raises(sf.DataError, match="day takes dates"):
        res.margins("x", at={"day": 2021})


def test_knots_peaks_and_axes_are_dates(data):
    res = sf.fit("y ~ tc(day, smooth=none) + x", data)
    table = res.terms[0].table
    assert table.day[table.coef.idxmin()] == PEAK
    assert abs(res.turning_points()["at"][0] - PEAK) < pd.Timedelta("1 min")
    ticks = {t.get_text(): t.get_position()[0] for t in res.plot().axes[0].get_xticklabels()}
    assert ticks["2021-01-01"] == PEAK.timestamp()
    pieces = sf.fit("I(y - x) ~ maxmin(day, pieces=2)", data)
    assert abs(pieces.terms[0].table["to"].min() - PEAK) < pd.Timedelta("1 min")
    assert "2021-01-01" in str(pieces.summary())


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas])
def test_a_date_without_a_zone_is_in_the_training_zone(data, form):
    res = sf.fit("y ~ x | day", form(data.assign(day=data.day.dt.tz_localize("Asia/Tokyo"))))
    assert res.fixed_effects["day"].idxmax() == PEAK.tz_localize("Asia/Tokyo")
    for days in ([PEAK] * 2, ["2021-01-01", "2020-12-31T15:00Z"]):
        np.testing.assert_allclose(res.predict({"day": days, "x": [1, 1]}), 1)


def test_durations(data):
    data = data.assign(wait=data.day - MONTHS[0])
    res = sf.fit("y ~ tc(wait, smooth=none) + x", data)
    assert res.predict({"wait": ["366 days"], "x": [1]})[0] == pytest.approx(1, abs=1e-5)
    assert pd.Timedelta("366 days") in res.terms[0].table.wait.tolist()
    for invalid_value in (366, "366", PEAK):
        with pytest.raises(sf.DataError, match="wait takes durations"):
            res.predict({"wait": [invalid_value], "x": [1]})


def test_a_date_is_compared_with_a_date(data):
    res = sf.fit("y ~ I(day >= '2021-01-01')", data.assign(y=(data.day >= PEAK) * 3.0))
    assert res.params.iloc[1] == pytest.approx(3)
    with pytest.raises(sf.DataError, match="day takes dates"):
        sf.fit("y ~ I(day >= 2021)", data)


def test_tables_of_planes_and_of_values_show_dates_as_dates(frame):
    data = frame.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(100 * frame.a, "D"))
    table = sf.fit("y ~ maxmin(day, pieces=2)", data).terms[0].table
    assert data.day.min() < table["to"][0] == table["from"][1] < data.day.max()
    table = sf.fit("y ~ axial(day, b, knots=2)", data).terms[0].table
    assert abs(table.day.min() - data.day.min()) < pd.Timedelta("1s")
