"""Rare events, grouped binomial data and the dispersion of counts."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import shapeform as sf
from shapeform.inference.covariance.moderation import Moderation
from shapeform.inference.hypotheses.score_moments import normalize_statistics
from shapeform.losses import parse_loss

DOSES = pd.DataFrame({"x": np.arange(6.0), "deaths": [4, 15, 33, 80, 118, 139], "trials": 150})
DOSES["y"] = DOSES.deaths / DOSES.trials


@pytest.mark.parametrize("terms", ["x", "C(x)", "spline(x, increasing)"])
def test_proportions_have_the_intervals_of_individual_trials(terms):
    outcomes = np.arange(150) < DOSES.deaths.to_numpy()[:, None]
    trials = {"x": np.repeat(DOSES.x.to_numpy(), 150), "y": 1 * outcomes.ravel()}
    grouped = sf.fit(f"y ~ {terms}", DOSES, loss="binomial", weights="trials")
    expected = sf.fit(f"y ~ {terms}", trials, loss="binomial").get_prediction(DOSES).summary_frame()
    actual = grouped.get_prediction(DOSES).summary_frame()
    for column in ("mean", "mean_se", "mean_ci_lower", "mean_ci_upper"):
        np.testing.assert_allclose(actual[column], expected[column], rtol=0.1)


def test_errors_grow_continuously_from_model_based_to_robust():
    x, noise = np.arange(8.0), np.array([1, -1, -1, 1, 1, -1, -1, 1])
    errors = []
    for amplitude in range(0, 300, 10):
        data = {"x": x, "y": 1000 + amplitude * noise}
        errors.append(sf.fit("y ~ x", data, loss="poisson").bse["x"])
    assert errors[0] == pytest.approx((1000 * 8 * x.var()) ** -0.5, rel=0.05)
    assert errors[-1] == pytest.approx(
        sf.fit("y ~ x", data, loss="poisson", cov_type="HC3").bse["x"]
    )
    assert np.all(np.diff(errors) > 0)
    assert np.diff(np.log(errors)).max() < 0.5


def test_summary_shows_the_pearson_dispersion(tmp_path):
    rng = np.random.default_rng(0)
    data = {"x": rng.random(60), "y": rng.negative_binomial(2, 0.05, 60)}
    reference = sm.GLM(data["y"], sm.add_constant(data["x"]), sm.families.Poisson()).fit()
    result = sf.fit("y ~ x", data, loss="poisson")
    result.save(tmp_path / "model.json")
    for model in (result, sf.load(tmp_path / "model.json")):
        assert f"{reference.pearson_chi2 / 58:.4g}" in str(model.summary())


def test_a_tail_without_events_is_weak_evidence_and_a_concentration_is_strong():
    x, pvalues = np.linspace(0, 1, 1000), []
    for first, last in ((0, 870), (400, 600)):
        y = np.isin(np.arange(1000), np.linspace(first, last, 15).round())
        result = sf.fit("y ~ spline(x, increasing)", {"x": x, "y": 1 * y}, loss="binomial")
        pvalues.append([result.test(kind).pvalue for kind in ("curvature", "shape")])
    assert min(pvalues[0]) > 0.05  # a constant risk leaves that tail empty with probability 0.12
    assert pvalues[1][0] < 0.01


def test_a_plateau_in_proportions_is_fitted_as_in_individual_trials():
    x, deaths = np.arange(6.0), np.array([2, 42, 40, 80, 105, 122])
    outcomes = np.arange(150) < deaths[:, None]
    trials = {"x": np.repeat(x, 150), "y": 1 * outcomes.ravel()}
    grouped = {"x": x, "y": deaths / 150, "trials": np.full(6, 150)}
    actual = sf.fit("y ~ spline(x)", grouped, loss="binomial", weights="trials").predict(grouped)
    expected = sf.fit("y ~ spline(x)", trials, loss="binomial").predict(grouped)
    np.testing.assert_allclose(actual, expected, rtol=0.05)


def test_normalized_statistics_match_gamma_quantiles():
    z = np.linspace(1, 3, 5)
    statistics = (stats.gamma.ppf(stats.norm.cdf(z), 4) - 4) / 2
    np.testing.assert_allclose(normalize_statistics(statistics, np.ones(5), 1e-9), z, atol=0.03)


@pytest.mark.parametrize("name", ["binomial", "probit", "poisson", "negbin(0.7)", "tweedie(1.4)"])
def test_variance_slope_is_the_derivative_of_the_log_variance(name):
    loss, eta = parse_loss(name), np.linspace(-3, 2, 6)

    def compute_log_variance(eta):
        return np.log(loss.link.mean(eta)[1] ** 2 / loss.compute_information(0 * eta, eta)[1])

    expected = (compute_log_variance(eta + 1e-5) - compute_log_variance(eta - 1e-5)) / 2e-5
    np.testing.assert_allclose(loss.compute_variance_slope(eta), expected, atol=1e-6)


@pytest.mark.parametrize("df", [4, 8, 30])
def test_normalized_statistics_match_student_quantiles(df):
    z = np.linspace(1, 2.5, 4)
    statistics = stats.t.ppf(stats.norm.cdf(z), df)
    np.testing.assert_allclose(normalize_statistics(statistics, np.zeros(4), 1 / df), z, atol=0.02)


def test_twelve_overdispersed_proportions_have_the_quasi_binomial_dispersion():
    x = np.tile(np.linspace(0, 1, 6), 2)
    y = (15 + 20 * x + np.repeat([4, -4], 6)) / 50
    trials = np.full(12, 50)
    model = sm.GLM(y, sm.add_constant(x), sm.families.Binomial(), var_weights=trials)
    reference = model.fit(scale="X2")
    assert 1.5 < reference.scale < 2
    result = sf.fit("y ~ x", {"x": x, "y": y, "n": trials}, loss="binomial", weights="n")
    moderation = Moderation.from_regression(result.state.unconstrained_model.regression)
    assert moderation.dispersion == pytest.approx(reference.scale, rel=0.01)
    assert moderation.df == pytest.approx(reference.df_resid)
