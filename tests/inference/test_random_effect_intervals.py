"""Random-effect intervals, against the regression on group means and the fixed-effect fit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import shapeform as sf


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    g = np.arange(400) // 50
    z, v, effect = rng.normal(size=(3, 8))[:, g]
    x = rng.normal(size=400)
    x -= pd.Series(x).groupby(g).transform("mean").to_numpy()
    data = pd.DataFrame({"g": g, "h": np.arange(400) % 7, "x": x, "z": z, "v": v})
    data["y"] = x + z + effect + rng.normal(size=400)
    return data.assign(cost=rng.gamma(10, np.exp(0.3 * x + 0.2 * z + effect) / 10))


def test_a_group_level_regressor_matches_the_regression_on_group_means(panel, tmp_path):
    res = sf.fit("y ~ x + z + v + re(g)", panel)
    means_fit = smf.ols("y ~ z + v", panel.groupby("g").mean()).fit()
    margin = res.margins("z").iloc[0]
    assert_allclose([margin.ci_lower, margin.ci_upper], means_fit.conf_int().loc["z"], atol=0.01)
    res.save(tmp_path / "model.json")
    for result in (res, sf.load(tmp_path / "model.json")):
        for null in ("z = 0", "z = 1, v = 0"):
            assert result.wald_test(null).pvalue == pytest.approx(
                means_fit.f_test(null).pvalue, rel=0.03
            )
        assert result.wald_test("x = 1").pvalue == pytest.approx(res.wald_test("x = 1").pvalue)
        new = pd.DataFrame({"x": 0, "z": [-1, 2], "v": 0, "g": -1})
        band = result.get_prediction(new).summary_frame()
        expected = means_fit.get_prediction(new).summary_frame()
        assert_allclose(band.mean_ci_upper, expected.obs_ci_upper, rtol=0.02)


@pytest.mark.parametrize("term", ["x", "tc(x, smooth=none)"])
@pytest.mark.parametrize("crossed", ["", " + re(h)"])
def test_reliable_random_effects_give_the_margins_of_fixed_effects(panel, term, crossed):
    options = {"loss": "gamma", "cov_type": "classical"}
    random = sf.fit(f"cost ~ {term} + z + re(g){crossed}", panel, **options).margins("x")
    fixed = sf.fit(f"cost ~ {term} | g", panel, **options).margins("x")
    assert_allclose(random[["effect", "std_err"]], fixed[["effect", "std_err"]], rtol=0.05)


def test_the_error_of_a_mean_is_that_of_the_mixed_model_equations(panel):
    res = sf.fit("y ~ x + z + v + re(g)", panel)
    columns = np.column_stack([np.ones(400), panel[["x", "z", "v"]], np.eye(8)[panel.g]])
    prior = np.diag([0] * 4 + [res.terms[3].sd ** -2] * 8)
    covariance = np.linalg.inv(columns.T @ columns / res.scale + prior)
    expected = np.sqrt(np.sum(columns @ covariance * columns, axis=1))
    assert_allclose(res.get_prediction(panel).summary_frame().mean_se, expected, rtol=1e-3)


def test_prediction_errors_under_a_rejected_shape_ignore_a_shift_of_the_response():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.random(200), "g": rng.integers(20, size=200)})
    response = 2 * data.x + rng.normal(size=20)[data.g] + rng.normal(0, 0.3, 200)
    actual, expected = (
        sf.fit("y ~ spline(x, decreasing) + re(g)", data.assign(y=response + shift))
        .get_prediction(data)
        .summary_frame()["mean_se"]
        for shift in (100, 0)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
