"""Parquet and Stata files keep the meaning that their writers gave each column."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

import shapeform as sf
from shapeform.cli import main
from shapeform.data.files import DataRequirements, Source

LABELS = {
    "voted": {0: "no", 1: "yes"},
    "region": {1: "west", 2: "east", 3: "north"},
    "job": {1: "farm", 2: "other", 3: "other"},
    "kids": {0: "none", 1: "one"},
}


def fit_file(path, formula, where=None, **options):
    data = (
        Source(str(path))
        .read_training(DataRequirements.from_graphs([sf.parse(formula)], where, []))
        .data
    )
    return sf.fit(formula, data, **options)


def test_parquet_identifiers_with_a_null(tmp_path):
    ids = [2**60, 2**60 + 1, None]
    pl.DataFrame({"id": ids, "y": [1, 4, 9]}).write_parquet(tmp_path / "a.parquet")
    assert fit_file(tmp_path / "a.parquet", "y ~ C(id)").params.tolist() == pytest.approx([1, 3])


def test_parquet_128_bit_integers_are_named(tmp_path):
    table = pl.DataFrame({"x": [1, 2, 3], "y": [1, 4, 9]})
    table.with_columns(key=pl.col("x").cast(pl.Int128)).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(sf.DataError, match="128-bit integers in key, and.*Int64 or String"):
        fit_file(tmp_path / "a.parquet", "y ~ x")


@pytest.mark.parametrize("codes", [[1, 2, 3, 3], [1, 2, 3, None]])
def test_parquet_integer_categoricals(tmp_path, codes):
    pd.DataFrame({"G": pd.Categorical(codes), "y": [1, 7, 2, 2]}).to_parquet(tmp_path / "a.parquet")
    params = fit_file(tmp_path / "a.parquet", "y ~ g").params
    assert params.to_dict() == pytest.approx({"Intercept": 1, "g[T.2]": 6, "g[T.3]": 1})


@pytest.fixture
def survey(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({name: rng.integers(1, 4, 60) for name in ("region", "job")})
    data = data.assign(voted=rng.integers(0, 2, 60), kids=rng.integers(0, 4, 60))
    data = data.assign(y=rng.normal(size=60), year=pd.date_range("1960", periods=60, freq="YS"))
    data["day"] = data.year
    formats = {"year": "ty", "day": "td"}
    data.to_stata(tmp_path / "a.dta", convert_dates=formats, value_labels=LABELS)
    return data


@pytest.mark.parametrize("where", ["year >= 2000", "day >= '2000-01-01'"])
def test_stata_years_and_days(survey, tmp_path, where):
    assert fit_file(tmp_path / "a.dta", "y ~ year", where).nobs == 20


def test_a_labeled_outcome(survey, tmp_path):
    res = fit_file(tmp_path / "a.dta", "voted ~ y", loss="binomial")
    assert res.params.equals(sf.fit("voted ~ y", survey, loss="binomial").params)


def test_labels_name_the_levels_even_if_repeated(survey, tmp_path):
    params = fit_file(tmp_path / "a.dta", "y ~ job").params
    assert params.index.tolist() == ["Intercept", "job[T.other (2)]", "job[T.other (3)]"]
    np.testing.assert_allclose(params, sf.fit("y ~ C(job)", survey).params)


@pytest.mark.parametrize("where", ["region != 0", "region != 'south'"])
def test_a_filter_leaves_a_factor_a_factor(survey, tmp_path, where):
    params = fit_file(tmp_path / "a.dta", "y ~ region", where).params
    np.testing.assert_allclose(params, sf.fit("y ~ C(region)", survey).params)


def test_new_rows_with_only_labeled_values(survey, tmp_path, capsys):
    old, new, model = (str(tmp_path / name) for name in ("a.dta", "new.dta", "model.json"))
    labeled_rows = survey[survey.kids < 2]
    labeled_rows.to_stata(new, value_labels=LABELS)
    assert main(["fit", "y ~ kids + region", old, "--save", model]) == 0
    capsys.readouterr()
    assert main(["predict", model, new]) == 0
    predicted = pd.read_csv(io.StringIO(capsys.readouterr().out)).y
    np.testing.assert_allclose(
        predicted, sf.fit("y ~ kids + C(region)", survey).predict(labeled_rows)
    )
