"""Monotone bands, and the continuous widening of bands under a false shape."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import shapeform as sf

LIMITS = ["mean_ci_lower", "mean_ci_upper"]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(3)
    x, w, z = rng.exponential(size=300), rng.exponential(size=300), rng.normal(size=300)
    g = rng.integers(12, size=300)
    eta = np.minimum(x, 1) - np.minimum(w, 1) + z / 2 + rng.normal(0, 0.3, 12)[g]
    y, count = eta + rng.normal(0, 0.4, 300), rng.poisson(np.exp(eta))
    return pd.DataFrame({"x": x, "w": w, "z": z, "g": g, "arm": g % 2, "y": y, "count": count})


def make_profile(data, name, row_count=400, **settings):
    values = np.linspace(data[name].min(), data[name].max(), row_count)
    return pd.DataFrame(
        {"x": 0.7, "w": 0.7, "z": 1.0, "g": 3, "arm": 1} | settings | {name: values}
    )


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("y ~ spline(x, increasing, by=arm) + w + z", "squared"),
        ("y ~ spline(x, increasing) + w + z + re(g)", "squared"),
        ("y ~ spline(x, z, increasing=[x]) + w | g", "squared"),
        ("y ~ em(x, smooth=none) + w + z", "squared"),
        ("count ~ spline(x, increasing) + w + z", "poisson"),
    ],
)
def test_band_is_monotone_and_independent_of_other_rows(data, formula, loss, tmp_path):
    res, new = sf.fit(formula, data, loss=loss), make_profile(data, "x")
    band = res.get_prediction(new).summary_frame()
    assert band[LIMITS].diff().min().min() > -1e-6
    assert band["mean"].between(band.mean_ci_lower, band.mean_ci_upper).all()
    res.save(tmp_path / "model.json")
    subset = sf.load(tmp_path / "model.json").get_prediction(new[::-57]).summary_frame()
    np.testing.assert_allclose(subset[LIMITS], band[LIMITS][::-57], atol=1e-9)


def test_band_is_the_running_maximum_over_both_covariates(data):
    res = sf.fit("y ~ spline(x, increasing) + spline(w, decreasing) + z", data)
    x, w = np.meshgrid(*(np.linspace(0, data[name].max(), 90) for name in "xw"), indexing="ij")
    new = {"x": x.ravel(), "w": w[:, ::-1].ravel(), "z": np.zeros(x.size)}
    band = res.get_prediction(new).summary_frame()
    symmetric = band["mean"] - stats.t.ppf(0.975, res.df_resid) * band.mean_se
    expected = np.maximum.accumulate(np.maximum.accumulate(symmetric.values.reshape(x.shape)), 1)
    assert np.abs(expected.ravel() - symmetric).max() > 0.1
    np.testing.assert_allclose(band.mean_ci_lower, expected.ravel(), atol=0.005)


def test_simultaneous_bands_plots_and_crossings_are_monotone(data):
    res = sf.fit("y ~ spline(x, increasing)", data)
    new = make_profile(data, "x")
    band = res.get_prediction(new).summary_frame(simultaneous=True)
    assert band[LIMITS].diff().min().min() > -1e-6
    (point,) = res.crossings("x", -0.2).itertuples()
    ends = res.get_prediction({"x": [point.ci_lower, point.ci_upper]}).summary_frame()
    assert [ends.mean_ci_upper[0], ends.mean_ci_lower[1]] == pytest.approx([-0.2, -0.2], abs=1e-3)
    vertices = np.vstack(
        [p.vertices for p in res.plot(scale="response").axes[0].collections[0].get_paths()]
    )
    plotted = pd.Series(vertices[:, 1]).groupby(vertices[:, 0]).agg(["min", "max"])
    expected = res.get_prediction({"x": plotted.index.values}).summary_frame()
    np.testing.assert_allclose(plotted, expected[LIMITS], atol=0.005)


def test_band_stays_symmetric_if_another_term_reads_the_covariate(data):
    res = sf.fit("y ~ spline(x, increasing) + (x > 2)", data)
    band = res.get_prediction(make_profile(data, "x")).summary_frame()
    np.testing.assert_allclose(band[LIMITS].mean(axis=1), band["mean"])


def test_errors_widen_continuously_as_the_shape_becomes_false():
    rng = np.random.default_rng(0)
    x, noise = rng.random(200), rng.normal(0, 0.3, 200)

    def predict_band(slope):
        res = sf.fit("y ~ spline(x, increasing)", {"x": x, "y": noise - slope * x})
        return res.get_prediction({"x": [0.95]}).summary_frame().iloc[0]

    slopes, bands = [0, 0.6], [predict_band(0), predict_band(0.6)]
    assert bands[1].mean_se > 3 * bands[0].mean_se
    assert bands[1].mean_ci_lower < -0.6 * 0.95 < bands[1].mean_ci_upper
    for _ in range(8):  # bisection towards the steepest change would converge to any jump
        middle = predict_band(np.mean(slopes))
        side = int(middle.mean_se**2 > bands[0].mean_se * bands[1].mean_se)
        slopes[side], bands[side] = np.mean(slopes), middle
    assert bands[1].mean_se / bands[0].mean_se < 1.05


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("y ~ maxmin(x, pieces=2) subject to slope(x) == 0 for x in [3, 4]", [2]),
        ("y ~ x + w + z subject to slope(z) == 1", [1, 1, 0]),
        ("y ~ x + z subject to slope(z) >= 1", [1, 0]),
        ("y ~ x + z subject to slope(z) <= 1", [1, 1]),
    ],
)
def test_an_active_condition_removes_one_degree_of_freedom(data, formula, expected):
    res = sf.fit(formula, data)
    assert [term.edf for term in res.terms] == pytest.approx(expected)
    assert res.df_model == pytest.approx(sum(expected))
    assert res.df_resid == pytest.approx(len(data) - 1 - sum(expected))


@pytest.mark.parametrize("other_terms", ["z", "z + re(g)"])
def test_band_of_two_interacting_covariates_is_their_running_maximum(data, other_terms):
    res = sf.fit(f"y ~ spline(x, w, increasing=[x], decreasing=[w]) + {other_terms}", data)
    x, w = np.meshgrid(*(np.linspace(0, data[name].max(), 40) for name in "xw"), indexing="ij")
    new = pd.DataFrame({"x": x.ravel(), "w": w[:, ::-1].ravel(), "z": 1.0, "g": 3})
    band = res.get_prediction(new).summary_frame()
    limits = band[LIMITS].to_numpy().reshape(*x.shape, 2)
    assert min(np.diff(limits, axis=0).min(), np.diff(limits, axis=1).min()) > -1e-9
    subset = res.get_prediction(new[::-57]).summary_frame()
    np.testing.assert_allclose(subset[LIMITS], band[LIMITS][::-57], atol=1e-9)
    res.state.covariance = replace(res.state.covariance, monotone_weight=0.0)
    lower = res.get_prediction(new).summary_frame().mean_ci_lower.to_numpy().reshape(x.shape)
    expected = np.maximum.accumulate(np.maximum.accumulate(lower), axis=1).ravel()
    assert np.abs(expected - lower.ravel()).max() > 0.1
    np.testing.assert_allclose(band["mean"] - band.mean_ci_lower, band["mean"] - expected, rtol=0.1)


@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_monotone_band_covers_a_violation_that_the_shape_test_misses(direction, sign, tmp_path):
    x = np.linspace(0, 1, 200)
    truth, noise = -0.17 * sign * x, np.tile([0.3, -0.3, -0.3, 0.3], 50)
    res = sf.fit(f"y ~ spline(x, {direction})", {"x": x, "y": truth + noise})
    assert 0.05 < res.test("shape").pvalue < 0.2
    band = res.get_prediction({"x": x}).summary_frame()
    assert (sign * band[LIMITS].diff()).min().min() > -1e-6
    assert np.all((band.mean_ci_lower <= truth) & (truth <= band.mean_ci_upper))
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json").get_prediction({"x": x}).summary_frame()
    np.testing.assert_allclose(loaded[LIMITS], band[LIMITS], atol=1e-9)
    vertices = res.plot(scale="response").axes[0].collections[0].get_paths()[0].vertices
    expected = [band.mean_ci_lower.min(), band.mean_ci_upper.max()]
    assert [vertices[:, 1].min(), vertices[:, 1].max()] == pytest.approx(expected, abs=0.005)
