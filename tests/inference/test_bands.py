import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import shapeform as sf


@pytest.fixture
def doses():
    rng = np.random.default_rng(0)
    dose = rng.uniform(0, 10, 400)
    dead = rng.uniform(size=400) < stats.logistic.cdf(dose - 4)
    return pd.DataFrame({"dose": dose, "dead": dead * 1, "y": rng.normal(-((dose - 6) ** 2), 9)})


def compute_fieller_interval(estimates, covariance, critical_value):
    """Return the x at which the t statistic of ``a + b x`` equals ``critical_value``."""
    form = np.outer(estimates, estimates) - critical_value**2 * np.asarray(covariance)
    return np.sort(np.roots([form[1, 1], 2 * form[0, 1], form[0, 0]]))


def test_the_median_dose_of_a_logit_has_fiellers_interval(doses):
    reference_fit = smf.glm("dead ~ dose", doses, family=sm.families.Binomial()).fit()
    res = sf.fit("dead ~ dose", doses, loss="binomial")
    (point,) = res.crossings("dose", 0.5, alpha=0.1).itertuples()
    assert point.kind == "rising"
    assert point.at == pytest.approx(-reference_fit.params.Intercept / reference_fit.params.dose)
    expected = compute_fieller_interval(
        reference_fit.params, reference_fit.cov_params(), stats.norm.ppf(0.95)
    )
    assert [point.ci_lower, point.ci_upper] == pytest.approx(expected, abs=1e-3)
    assert res.crossings("dose", 0, scale="link")["at"].item() == pytest.approx(point.at)


def test_the_peak_of_a_parabola_has_fiellers_interval(doses):
    reference_fit = smf.ols("y ~ dose + I(dose**2 / 2)", doses).fit()
    (point,) = sf.fit("y ~ dose + I(dose**2)", doses).turning_points("dose").itertuples()
    critical_value = stats.t.ppf(0.975, reference_fit.df_resid)
    expected = compute_fieller_interval(
        reference_fit.params[1:], reference_fit.cov_params().iloc[1:, 1:], critical_value
    )
    assert [point.ci_lower, point.ci_upper] == pytest.approx(expected, abs=1e-3)


def test_a_curve_crosses_twice_or_never(doses):
    res = sf.fit("y ~ tc(dose)", doses)
    crossings = res.crossings("dose", -6)
    assert crossings.kind.tolist() == ["rising", "falling"]
    assert res.predict({"dose": crossings["at"]}).tolist() == pytest.approx([-6, -6])
    band = res.get_prediction({"dose": crossings.ci_lower}).summary_frame()
    assert [band.mean_ci_upper[0], band.mean_ci_lower[1]] == pytest.approx([-6, -6], abs=1e-3)
    no_crossings = res.crossings("dose", 100)
    assert no_crossings.empty
    assert list(no_crossings) == ["wrt", "at", "kind", "ci_lower", "ci_upper"]


def test_an_insignificant_peak_has_the_full_range_as_its_interval(doses):
    doses["y"] = np.tile([5.0, -5.0], 200)[doses.dose.argsort().argsort()]
    doses["y"] -= 0.01 * (doses.dose - 5) ** 2
    (point,) = sf.fit("y ~ dose + I(dose**2)", doses).turning_points("dose").itertuples()
    assert [point.ci_lower, point.ci_upper] == [doses.dose.min(), doses.dose.max()]
    assert point.note.startswith("open on both sides")


@pytest.mark.parametrize(("location", "note"), [(0.1, "open below"), (8.9, "open above")])
def test_a_crossing_interval_that_reaches_the_training_range_has_a_note(location, note):
    x = np.repeat(np.arange(10.0), 2)
    res = sf.fit("y ~ x", {"x": x, "y": x + np.tile([1, -1], 10)})
    (point,) = res.crossings("x", location).itertuples()
    assert point.note.startswith(note)
    assert "note" not in res.crossings("x", 5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("aa", 1), "covariate"), (("a", "1"), "finite number"), (("g", 1), "not numeric")],
)
def test_bad_crossings(frame, arguments, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit("y ~ a + g", frame).crossings(*arguments)


def test_a_simultaneous_band_of_a_line_matches_working_hotelling(doses):
    res = sf.fit("y ~ dose", doses[:20])
    new = {"dose": 5 + 3 * np.tan(np.linspace(-1.56, 1.56, 300))}
    band = res.get_prediction(new).summary_frame(simultaneous=True)
    ratios = (band.mean_ci_upper - band["mean"]) / band.mean_se
    np.testing.assert_allclose(ratios, np.sqrt(2 * stats.f.ppf(0.95, 2, 18)), rtol=0.03)
    assert band.equals(res.get_prediction(new).summary_frame(simultaneous=True))


def test_a_joint_band_includes_the_variance_of_estimated_planes():
    """Four planes have 12 parameters, so the total prediction variance is 12 noise variances."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(-1, 1, (2, 1000))
    data = {"a": a, "b": b, "y": -np.maximum(abs(a), abs(b)) + 0.05 * rng.normal(size=1000)}
    band = sf.fit("y ~ joint(a, b)", data).get_prediction(data).summary_frame()
    assert 12 < np.sum(band.mean_se**2) / 0.05**2 < 24
