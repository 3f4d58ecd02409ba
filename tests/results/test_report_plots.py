"""Plots of product terms, `covariates=`, and the calibration and lift charts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from tests.results.test_plots import get_band, get_curve


def make_table(row_count=800, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(size=(row_count, 3)), columns=["a", "b", "c"])
    codes = rng.integers(45, size=row_count)
    data["city"], data["plan"] = [f"$city {c}" for c in codes], rng.choice(["_x", "y"], row_count)
    data["y"] = data.a + 4 * data.b * (data.plan == "y") + np.sin(codes) * (1 + 2 * data.c)
    data["y"] += 0.2 * rng.normal(size=row_count) + 2 * (data.index % 10 == 0)
    data.loc[::10, "a"] = np.nan
    return data


@pytest.fixture(scope="module")
def res(tmp_path_factory):
    """A loaded model, which must draw all that a live one does."""
    formula = "y ~ spline(., increasing=[a], interactions=[b:plan, c:city])"
    path = tmp_path_factory.mktemp("model") / "model.json"
    sf.fit(formula, make_table(), missing="indicator").save(path)
    return sf.load(path)


def get_tick_names(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def predict_parts(res, **columns):
    rows = pd.DataFrame({"a": 0.5, "b": 0.5, "c": 0.5, "city": "new", "plan": "y"} | columns)
    return res.predict_terms(rows, by="covariate")


def test_a_curve_is_the_main_effect_and_marks_a_missing_value(res):
    (axes,) = res.plot(covariates=["a"]).axes
    (grid, values), (lower, upper) = get_curve(axes), get_band(axes)
    assert_allclose(values, predict_parts(res, a=grid).a, atol=1e-8)
    assert np.all((lower < values) & (values < upper) & (upper - lower < 0.5))
    (marker,) = (line for line in axes.lines if line.get_marker() == "o")
    assert_allclose(marker.get_ydata(), predict_parts(res, a=[np.nan]).a, atol=1e-8)


def test_every_level_is_named_beside_its_effect(res):
    (axes,) = res.plot(covariates="city").axes
    names = get_tick_names(axes.xaxis)
    assert sorted(names) == sorted(set(make_table().city))
    assert_allclose(axes.lines[0].get_ydata(), predict_parts(res, city=names).city, atol=1e-8)


def test_a_pair_shows_the_sum_of_its_parts(res):
    lines, heat_map, _ = res.plot(covariates=["plan:b", ("city", "c")]).axes
    assert [text.get_text() for text in lines.get_legend().texts] == [" plan = _x", " plan = y"]
    grid, values = get_curve(lines, 1)
    assert np.ptp(values - predict_parts(res, b=grid)[["b", "plan", "b:plan"]].sum(axis=1)) < 1e-8
    parts = predict_parts(res, city=get_tick_names(heat_map.xaxis), c=make_table().c.min())
    values = heat_map.collections[0].get_array()[0]
    assert np.ptp(values - parts[["c", "city", "c:city"]].sum(axis=1)) < 1e-8
    assert "of 45 levels" in heat_map.get_xlabel()


def test_the_overview_ranks_columns_and_keeps_legends_outside(res):
    figure = res.plot()
    figure.draw_without_rendering()
    assert get_tick_names(figure.axes[0].yaxis) == res.get_importances().index.tolist()
    (axes,) = (axes for axes in figure.axes if axes.get_legend())
    legend = axes.get_legend().get_window_extent()
    assert 0 <= legend.y0 < legend.y1 <= axes.xaxis.label.get_window_extent().y0 + 1


def test_covariates_select_panels_of_any_shaped_term(frame):
    res = sf.fit("y ~ tc(log(a), b) + spline(c)", frame)
    assert [axes.get_xlabel() for axes in res.plot(covariates=["c", "a"]).axes] == ["c", "log(a)"]
    axes = res.plot("contour", covariates=["b", "a"]).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("b", "log(a)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["citty"]}, "no shaped term has.*city"),
        ({"covariates": []}, "empty"),
        ({"covariates": ["a:b:c"]}, "two covariates"),
        ({"covariates": ["a"], "kind": "contour"}, "two covariates"),
        ({"covariates": ["plan"], "kind": "slopes"}, "factor plan"),
        ({"covariates": ["a"], "kind": "lift"}, "covariates= is for"),
        ({"data": {}}, "data= is for"),
        ({"kind": "lift"}, "without data="),
    ],
)
def test_invalid_options(res, options, message):
    with pytest.raises(sf.ShapeformError, match=message):
        res.plot(**options)


def test_calibration_compares_means_by_decile(res):
    new = make_table(201, seed=1)
    new.loc[0, "y"] = np.nan
    rows = new.assign(predicted=res.predict(new)).dropna(subset="y")
    expected = rows.groupby(pd.qcut(rows.predicted, 10, labels=False))[["predicted", "y"]].mean()
    assert_allclose(res.plot("calibration", data=new).axes[0].lines[0].get_xydata(), expected)


def test_lift_is_of_rates_under_an_offset():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"g": rng.choice(list("uvw"), 300), "years": rng.uniform(0.1, 3, 300)})
    data["claims"] = rng.poisson(data.years * data.g.map({"u": 4, "v": 1, "w": 2}))
    res = sf.fit("claims ~ g", data, loss="poisson", offset="log(years)")
    sums = data.groupby("g").sum()
    expected = np.sort(sums.claims / sums.years) * data.years.sum() / data.claims.sum()
    for rows in (None, data):
        assert_allclose(res.plot("lift", data=rows).axes[0].lines[0].get_ydata(), expected)


def test_calibration_of_a_quantile_is_its_coverage(frame):
    res = sf.fit("y ~ a + b", frame, loss="quantile(0.8)")
    coverage = res.plot("calibration").axes[0].lines[0].get_ydata()
    assert coverage.mean() == pytest.approx(0.8, abs=0.02)
