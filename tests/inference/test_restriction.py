import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import shapeform as sf

CONSTANT_RETURNS_FORMULA = "y ~ a + b + c subject to coef(a) + coef(b) == 1"


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(0, 1, (120, 3)), columns=list("abc"))
    mean = 0.3 * data.a + 0.9 * data.b + np.sqrt(data.c)
    noisy = {"y": mean + rng.normal(0, 0.3, 120), "count": rng.poisson(np.exp(mean))}
    return data.assign(g=np.arange(120) % 12, **noisy)


def save_and_load(res, tmp_path):
    res.save(tmp_path / "model.json")
    return sf.load(tmp_path / "model.json")


@pytest.mark.parametrize("cov_type", ["classical", "HC1", "HC3", "cluster"])
def test_errors_are_those_of_the_substituted_regression(data, cov_type, tmp_path):
    clustered = cov_type == "cluster"
    res = sf.fit(
        CONSTANT_RETURNS_FORMULA, data, cov_type=cov_type, cluster="g" if clustered else None
    )
    expected = smf.ols("I(y - b) ~ I(a - b) + c", data).fit(
        cov_type=cov_type.replace("classical", "nonrobust"),
        cov_kwds={"groups": data.g} if clustered else None,
    )
    for result in res, save_and_load(res, tmp_path):
        assert_allclose(result.bse, expected.bse.iloc[[0, 1, 1, 2]], 1e-5)
        assert_allclose(result.conf_int().loc["c"], expected.conf_int().loc["c"], 1e-5)
        assert_allclose([result.df_resid, result.scale], [expected.df_resid, expected.scale], 1e-6)


def test_errors_under_a_link_are_those_of_fit_constrained(data):
    res = sf.fit(
        CONSTANT_RETURNS_FORMULA.replace("y ~", "count ~"),
        data,
        loss="poisson",
        cov_type="classical",
    )
    model = smf.glm("count ~ a + b + c", data, family=sm.families.Poisson())
    assert_allclose(res.cov_params(), model.fit_constrained("a + b = 1").cov_params(), 1e-4)


def test_errors_under_fixed_effects(data):
    res = sf.fit(
        CONSTANT_RETURNS_FORMULA.replace(" subject", " | g subject"), data, cov_type="classical"
    )
    expected = smf.ols("I(y - b) ~ I(a - b) + c + C(g)", data).fit()
    assert_allclose(res.bse, expected.bse[["I(a - b)", "I(a - b)", "c"]], 1e-6)


def test_an_imposed_restriction_cannot_be_tested(data):
    res = sf.fit(CONSTANT_RETURNS_FORMULA + ", coef(c) == 1", data)
    assert res.bse.c == 0
    assert np.isnan(res.pvalues.c)
    with pytest.raises(sf.DataError, match="a condition imposes it"):
        res.wald_test("a + b = 1")


@pytest.mark.parametrize("term", ["c", "spline(c)", "tc(c, increasing)", "tc(c, knots=8, V=5)"])
def test_the_band_has_no_width_at_a_known_point(data, term, tmp_path):
    res = sf.fit(f"y ~ {term} subject to fit(c=0) == 0.7", data)
    for result in res, save_and_load(res, tmp_path):
        frame = result.get_prediction({"c": [0, 0.5]}).summary_frame(simultaneous=True)
        assert_allclose(frame.loc[0, ["mean_ci_lower", "mean_ci_upper"]].astype(float), 0.7, 1e-6)
        assert frame.mean_se[1] > 0.01


def test_the_summary_gives_each_condition_its_cost(data, tmp_path):
    res = sf.fit(CONSTANT_RETURNS_FORMULA + ", coef(c) >= 0", data)
    ssr_increase = smf.ols("I(y - b) ~ I(a - b) + c", data).fit().ssr
    ssr_increase -= smf.ols("y ~ a + b + c", data).fit().ssr
    for result in res, save_and_load(res, tmp_path):
        lines = [" ".join(line.split()) for line in str(result.summary()).splitlines()]
        assert f"coef(a) + coef(b) == 1 yes {ssr_increase:.4g}" in lines
        assert "coef(c) >= 0 no 0" in lines


def test_the_interval_for_a_mean_stays_within_constant_bounds(data):
    res = sf.fit("y ~ spline(c) subject to 1 <= fit <= 1.4", data)
    frame = res.get_prediction(data).summary_frame()
    assert (frame.mean_ci_lower.min(), frame.mean_ci_upper.max()) == (1, 1.4)


def test_the_band_allows_for_bias_near_a_known_point():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(20):
        x = rng.uniform(0, 10, 60)
        data = {"x": x, "y": 4 * np.log1p(x) + rng.normal(0, 0.8, 60)}
        res = sf.fit("y ~ tc(x) subject to fit(x=0) == 0", data)
        row = res.get_prediction({"x": [0.3]}).summary_frame().iloc[0]
        covered += row.mean_ci_lower <= 4 * np.log1p(0.3) <= row.mean_ci_upper
    assert covered >= 16


@pytest.mark.each_choice
@pytest.mark.parametrize("term", ["b", "spline(b)"])
@pytest.mark.parametrize("slope, shift", [(1, 1), (2, 0), (-3, 100)])
def test_a_collinear_column_does_not_change_intervals_under_an_equality(data, term, slope, shift):
    data = data.assign(d=slope * data.a + shift)
    res = sf.fit(f"y ~ a + d + {term} subject to fit(a=0, b=0.5, d={shift}) == 1", data)
    reference = sf.fit(f"y ~ a + {term} subject to fit(a=0, b=0.5) == 1", data)
    actual, expected = (fit.get_prediction().summary_frame() for fit in (res, reference))
    assert_allclose(actual[["mean", "mean_se"]], expected[["mean", "mean_se"]], 1e-5)
