"""Shapley values, importances, reason codes, and the summary of a term with many covariates."""

import math
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.cli import main


def make_table(row_count=600):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(row_count, 12))).add_prefix("measurement_")
    data["minutes"], data["income"] = rng.uniform(0, 3, size=(2, row_count))
    data["charge"] = (0.17 * data.minutes).round(2)
    data["region"] = rng.choice(["north", "south", "$east$", "_west"], row_count)
    data["region_code"] = data.region.map({"north": "b", "south": "a", "$east$": "d", "_west": "c"})
    data["plan"] = rng.choice(["basic", "gold"], row_count)
    data["y"] = data.minutes + 2 * data.income * (data.plan == "gold") + (data.region == "north")
    data["y"] += 0.3 * rng.normal(size=row_count)
    data.loc[::10, "income"] = np.nan
    return data


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    res = sf.fit("y ~ spline(., increasing=[income])", make_table(), missing="indicator")
    res.save(path := tmp_path_factory.mktemp("model") / "model.json")
    return res, sf.load(path), path


def compute_exact_shapley_values(res, row, background):
    """Average the marginal contributions over all orders of the columns."""
    values = dict.fromkeys(background, 0.0)
    for order in permutations(background):
        points, previous = background, res.predict(background).mean()
        for name in order:
            points = points.assign(**{name: row[name]})
            values[name] += (current := res.predict(points).mean()) - previous
            previous = current
    return pd.Series(values) / math.factorial(len(values))


@pytest.mark.parametrize(
    "rhs",
    [
        "spline(a, b, g, interactions=[a:b, a:b:g])",
        "a * b * g",
        "a * b | g",
        "a + b + re(g; a)",
        "spline(a, C(b), by=g)",
    ],
)
def test_shapley_values_equal_their_definition(rhs):
    levels = {"a": np.arange(10.0, 16), "b": np.arange(5.0), "g": list("uvw")}
    grid = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    noise = np.random.default_rng(0).normal(size=len(grid))
    res = sf.fit(f"y ~ {rhs}", grid.assign(y=grid.a * grid.b * (1 + (grid.g == "v")) + noise))
    values = res.predict_terms(grid, by="column")
    expected = compute_exact_shapley_values(res, grid.iloc[7], grid)
    assert_allclose(values.iloc[7][list(levels)], expected, atol=1e-8)
    assert_allclose(values.Intercept, res.fittedvalues.mean())


@pytest.mark.parametrize("by", ["", ", by=g"])
def test_a_term_without_anova_does_not_credit_an_irrelevant_covariate(by):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(-1, 1, size=(200, 2)), columns=["a", "b"])
    res = sf.fit(f"y ~ maxmin(a, b, K=2, L=1{by})", data.assign(y=data.a.abs(), g=data.index % 2))
    importances = res.get_importances()
    assert importances["a"] == pytest.approx(0.25, rel=0.1)
    assert importances.drop("a").max() < 0.02


def test_importances_are_mean_absolute_shapley_values(models):
    res, loaded, _ = models
    data = make_table()
    expected = res.predict_terms(by="column").drop(columns="Intercept").abs().mean()
    assert set(expected.index) == set(data) - {"y"}
    for importances in (
        res.get_importances(),
        loaded.get_importances(),
        loaded.get_importances(data),
    ):
        assert_allclose(importances, expected[importances.index], atol=1e-12)
        assert importances.is_monotonic_decreasing
        assert importances.index[0] == "plan"


def test_an_earlier_format_needs_rows_for_importances():
    directory = Path(__file__).parent / "format1"
    res = sf.load(directory / "tc.json")
    with pytest.raises(sf.DataError, match="pass rows"):
        res.get_importances()
    assert (res.get_importances(pd.read_csv(directory / "predictions.csv")) > 0).all()


@pytest.mark.parametrize(
    ("sign", "score"), [("positive", np.positive), ("negative", np.negative), ("both", np.abs)]
)
def test_reason_codes_are_the_largest_shapley_values(models, sign, score):
    _, loaded, _ = models
    new = make_table().iloc[:6].assign(region="unseen").set_axis(list("abcdef"))
    reasons = loaded.get_reason_codes(new, top=20, sign=sign)
    for index, values in loaded.predict_terms(new, by="column").iloc[:, 1:].iterrows():
        expected = values[score(values) > 0].sort_values(key=score, ascending=False, kind="stable")
        row = reasons.loc[index].dropna()
        assert row.filter(like="reason").tolist() == expected.index.tolist()
        assert row.filter(like="contribution").tolist() == expected.tolist()


def test_an_incomplete_row_has_no_reasons_and_options_are_checked(frame):
    res = sf.fit("y ~ a + b", frame)
    assert res.get_reason_codes({"a": [np.nan], "b": [1.0]}).isna().all(axis=None)
    for options in ({"top": 0}, {"top": 1.5}, {"sign": "up"}):
        with pytest.raises(sf.ConfigError, match=next(iter(options))):
            res.get_reason_codes(frame, **options)


def test_reason_codes_on_the_command_line(models, tmp_path):
    res, _, path = models
    new, output = make_table().iloc[:5], tmp_path / "out.csv"
    new.to_csv(rows := tmp_path / "rows.csv", index=False)
    assert main(["predict", str(path), str(rows), "--reasons", "1", "--out", str(output)]) == 0
    expected = res.get_reason_codes(new, top=1)
    pd.testing.assert_frame_equal(
        pd.read_csv(output).drop(columns="y"), expected, check_dtype=False
    )


def test_the_summary_is_short_and_names_near_duplicates(models):
    res, loaded, _ = models
    text = " ".join(str(res.summary()).split())
    assert str(loaded.summary()) == str(res.summary())
    assert "covariates: minutes and charge; region and region_code. " in text
    assert "15 numbers, 3 factors and 1 missing-value indicator Shape: increasing in income" in text
    for document in (res.summary(), sf.summary_table(loaded)):
        for output in (str(document), document.as_html(), document.as_latex()):
            assert "_10," not in output
            assert "...)" in output
    parts = res.predict_terms(by="column").std()
    assert parts["minutes"] + parts["charge"] == pytest.approx(make_table().minutes.std(), rel=0.1)


def test_the_table_names_levels():
    data = make_table()
    res = sf.fit("y ~ spline(region, minutes, s=1)", data)
    table = res.terms[0].table.dropna(subset="region").set_index("region")
    assert table.index.tolist() == [*sorted(set(data.region)), "(unseen)"]
    assert not table.linear.any()
    assert (
        np.ptp(res.predict({"region": table.index, "minutes": [1] * 5}) - table.constant.values)
        < 1e-9
    )
