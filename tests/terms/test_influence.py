"""One outlier has a limited and continuous influence, and a trend on several rows is kept."""

from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.estimation import pipeline
from shapeform.selection import influence


def make_data(loss="squared", row_count=800):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(row_count, 5)), columns=list("abcde"))
    truth = np.sin(1.5 * data.a) + data.b * data.c
    responses = {
        "squared": truth + 0.5 * rng.normal(size=row_count),
        "binomial": 1.0 * (rng.logistic(size=row_count) < truth - 3.5),
        "poisson": rng.poisson(np.exp(truth - 1)),
        "gamma": rng.gamma(4, np.exp(truth) / 4),
    }
    return data.assign(y=responses[loss], g=np.arange(row_count) % 2)


def add_outlier(data, a, y):
    return data.assign(a=data.a.mask(data.index == 0, a), y=data.y.mask(data.index == 0, y))


@pytest.mark.parametrize(
    ("term", "loss", "position", "responses"),
    [
        ("spline(a)", "squared", 1.6, np.arange(1, 7, 0.4)),
        ("spline(a, increasing)", "squared", -0.4, -np.arange(0, 6, 0.4)),
        ("spline(b, c)", "squared", 1.3, np.arange(2, 8, 0.4)),
        ("spline(a)", "poisson", 1.3, np.arange(2, 14)),
        ("spline(a)", "gamma", 1.5, np.geomspace(10, 300, 10)),
    ],
)
def test_a_remote_prediction_is_continuous_in_its_response(term, loss, position, responses):
    """With fixed penalties the slope is the leverage, in [0, 1]; their selection adds little."""
    data, predictions = make_data(loss, row_count=200), []
    data.loc[0, list("abc")] = position
    for data.loc[0, "y"] in responses:
        predictions.append(sf.fit(f"y ~ {term}", data, loss=loss).fittedvalues.iloc[0])
    slopes = np.diff(predictions) / np.diff(responses)
    assert -0.5 < slopes.min() <= slopes.max() < 1.5


@pytest.mark.parametrize("term", ["spline(a, increasing)", "spline(a, by=g) + re(h)", "tc(a) | h"])
def test_leverage_is_the_derivative_of_the_fit_in_the_response(term, monkeypatch):
    fits, select = [], pipeline.select_smooth_model
    monkeypatch.setattr(
        pipeline, "select_smooth_model", lambda m: fits.append(select(m)) or fits[0]
    )
    data = make_data(row_count=120).assign(h=np.arange(120) % 7, w=lambda frame: 1 + frame.e)
    sf.fit(f"y ~ {term}", data.assign(a=data.a.round(2), y=data.y + data.h), weights="w")
    smooth, rows, step = fits[0], [0, 60, 119], 1e-3
    expected = []
    for row in rows:
        model = smooth.model.with_response(smooth.model.sample.response + step * np.eye(120)[row])
        refit = smooth.fit(model, fixed_variances=smooth.unscaled_variances)
        expected.append((refit.fitted[row] - smooth.fitted[row]) / step)
    leverage = influence._compute_leverage(smooth, influence.whiten_fit(smooth))
    assert_allclose(leverage[rows], expected, rtol=0.01)


@pytest.mark.parametrize(
    ("term", "loss", "a", "y", "tolerance"),
    [
        ("spline(a, increasing)", "squared", 1.05, 15, 0.5),
        ("spline(a, increasing)", "squared", -0.05, -15, 0.5),
        ("spline(a, by=g) + re(g)", "squared", 1.05, 15, 1.5),
        ("spline(a, b, c, increasing=[a])", "squared", 1.05, 15, 1.5),
        ("spline(a, b, c, d, e)", "squared", 1.05, 15, 1.5),
        ("em(a, b)", "squared", 1.05, 15, 1.5),
        ("spline(a)", "poisson", 1.05, 40, 2.0),
    ],
)
def test_one_boundary_outlier_is_not_interpolated(term, loss, a, y, tolerance):
    data = make_data(loss)
    contaminated = add_outlier(data, a, y)
    clean, perturbed = (
        sf.fit(f"y ~ {term}", frame, loss=loss).predict(contaminated[:1]).item()
        for frame in (data, contaminated)
    )
    assert perturbed == pytest.approx(clean, abs=tolerance)


def test_a_saved_model_with_a_clamped_tail_predicts_and_exports_as_in_release_0_2():
    path = Path(__file__).parents[1] / "results" / "format2" / "clamped_tail.json"
    res, expected = sf.load(path), pd.read_csv(path.with_suffix(".csv"))
    actual = res.get_prediction(expected).summary_frame()
    assert_allclose(actual[["mean", "mean_se"]], expected[["mean", "mean_se"]], rtol=1e-9)
    scored = duckdb.from_df(expected).query("points", res.to_sql("points")).df()
    assert_allclose(scored.prediction, expected["mean"], rtol=1e-9)


@pytest.mark.parametrize(("term", "y"), [("tc(a)", -15), ("spline(a, b, convex=[a])", 15)])
def test_one_outlier_has_bounded_influence_under_curvature(term, y):
    contaminated = add_outlier(make_data(), 1.05, y)
    clean, perturbed = (
        sf.fit(f"y ~ {term}", frame).predict(contaminated[:1])
        for frame in (make_data(), contaminated)
    )
    assert_allclose(perturbed, clean, atol=1.5)


@pytest.mark.parametrize("term", ["spline(a, b, increasing=[a])", "em(m, decreasing)"])
def test_a_fit_with_an_outlier_supports_prediction_saving_and_rescaling(term, tmp_path):
    contaminated = add_outlier(make_data(), 1.05, 15).assign(m=lambda source: -source.a)
    res = sf.fit(f"y ~ {term}", contaminated)
    assert_allclose(res.predict(contaminated), res.fittedvalues, atol=1e-8)
    assert res.resid.sum() == pytest.approx(0, abs=1e-6)  # the row keeps its weight
    grid = pd.DataFrame({"a": np.linspace(-1, 2, 300), "b": 0.5}).assign(m=lambda source: -source.a)
    assert np.diff(res.predict(grid)).min() > -1e-9
    assert res.predict(grid).max() < 3

    res.save(tmp_path / "model.json")
    bands = [
        source.get_prediction(grid).summary_frame()[["mean", "mean_ci_upper"]]
        for source in (res, sf.load(tmp_path / "model.json"))
    ]
    assert_allclose(*bands, atol=1e-6)

    rescaled = contaminated.assign(
        a=1e3 * contaminated.a + 7, m=contaminated.m / 50, y=contaminated.y / 10
    ).iloc[::-1]
    assert_allclose(
        10 * sf.fit(f"y ~ {term}", rescaled).predict(rescaled)[::-1], res.predict(), atol=1e-4
    )


def test_a_steep_increase_on_several_rows_is_fitted():
    data = make_data()
    data["y"] += 300 * np.maximum(data.a - data.a.nlargest(30).min(), 0)
    largest = data.nlargest(3, "a")
    assert_allclose(sf.fit("y ~ spline(a, increasing)", data).predict(largest), largest.y, atol=1.5)


def test_a_high_leverage_row_on_the_trend_is_fitted():
    rng = np.random.default_rng(0)
    a = np.append(rng.lognormal(size=800), 200)
    res = sf.fit("y ~ spline(a)", {"a": a, "y": a + 0.5 * rng.normal(size=len(a))})
    assert res.predict({"a": [200]})[0] == pytest.approx(200, abs=2)


@pytest.mark.parametrize("term", ["spline(a)", "spline(a, b)", "em(a)"])
@pytest.mark.parametrize("a", [1.01, 3, 100])
def test_one_wrong_label_among_separated_rows(term, a):
    data = make_data().assign(y=lambda frame: 1.0 * (frame.a > 0.5))
    res = sf.fit(f"y ~ {term}", add_outlier(data, a, 0), loss="binomial")
    low, high = res.predict({"a": [0.2, 0.8], "b": [0.5, 0.5]})
    assert low < 0.1 < 0.9 < high


def test_a_misclassified_row_is_not_reported_as_separation():
    data = add_outlier(make_data().assign(y=lambda frame: 1.0 * (frame.a > 0.5)), 3, 0)
    expected = sm.Logit(data.y, sm.add_constant(data.a)).fit(disp=0).params
    assert_allclose(sf.fit("y ~ a", data, loss="binomial").params, expected, rtol=1e-6)


def test_one_corner_outlier_adds_no_interaction():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.lognormal(0, 0.5, (1_000, 5)), columns=list("abcde"))
    corner = data.median().to_frame().T.assign(**data[["a", "b"]].quantile(0.995))
    data["y"] = np.log(data).sum(axis=1) + rng.normal(size=1_000)
    clean, perturbed = (
        sf.fit("y ~ spline(a, b, c, d, e, increasing)", frame).predict(corner).item()
        for frame in (data, pd.concat([data, corner.assign(y=45.0)]))
    )
    assert perturbed - clean < (45 - clean) / 8


def test_an_outlier_may_have_the_maximum_weight():
    """A second row with the maximum weight fixes the weight scale and barely changes the edf."""
    rng = np.random.default_rng(0)
    a = np.append([0.5, 0.2], rng.uniform(size=2_000))
    data = pd.DataFrame({"a": a, "y": np.sin(12 * a) + rng.normal(0, 0.2, len(a)), "w": 1.0})
    data.loc[0, ["y", "w"]], data.loc[1, "y"] = (4, 20), np.sin(2.4)
    single_max, tied_max = (
        sf.fit("y ~ spline(a)", data.assign(w=data.w.mask(data.index == 1, w)), weights="w")
        for w in (1, 20)
    )
    assert single_max.terms[0].edf == pytest.approx(tied_max.terms[0].edf, abs=0.5)


def test_an_extreme_outlier_increases_smoothing():
    data = make_data()
    contaminated = data.assign(y=data.y.mask(data.index == 0, 300))
    errors = [
        (sf.fit(formula, contaminated).predict(data) - data.y).std()
        for formula in ("y ~ spline(a, b, c, d, e)", "y ~ a + b + c + d + e")
    ]
    assert errors[0] < 1.1 * errors[1]


def test_rescaled_variances_are_positive_when_deviances_round_below_zero(monkeypatch):
    rng = np.random.default_rng(0)
    data = {"a": rng.random(60), "y": rng.gamma(5, size=60)}
    smooth = sf.fit("y ~ spline(a)", data, loss="gamma").state.fit.smooth
    monkeypatch.setattr(type(smooth.model.loss), "compute_deviance", lambda *_: np.full(60, -1e-16))
    variances = influence.rescale_variances(smooth, np.linspace(0.5, 1, 60))
    assert_allclose(variances, smooth.unscaled_variances)
