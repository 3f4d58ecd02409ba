"""Losses that profile out nuisance parameters, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.miscmodels.ordinal_model import OrderedModel

import shapeform as sf

SPELL = "surv(start, stop, event)"


def simulate_frame(row_count=400):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(row_count, 2)), columns=["a", "b"])
    eta = 3 * frame.a - frame.b
    frame["grade"] = np.digitize(eta + rng.logistic(size=row_count), [-3, 0, 1, 4])
    frame["stop"] = np.ceil(20 * (rng.exponential(size=row_count) / np.exp(eta)) ** 0.2)
    frame["start"] = np.floor(frame.stop * rng.uniform(0, 0.7, row_count)) + 0.5
    frame["event"] = rng.binomial(1, 0.7, row_count)
    return frame.assign(stratum=rng.integers(3, size=row_count), spell=np.arange(row_count))


@pytest.fixture
def frame():
    return simulate_frame()


@pytest.mark.parametrize("cov_type", ["classical", "HC1"])
def test_ordinal_matches_ordered_model(frame, cov_type):
    result = sf.fit("grade ~ a + b", frame, loss="ordinal", cov_type=cov_type)
    model = OrderedModel(frame.grade, frame[["a", "b"]], distr="logit")
    expected = model.fit(method="newton", disp=False)
    covariance = expected.cov_params().to_numpy()
    if cov_type == "HC1":
        influence = model.score_obs(expected.params.to_numpy()) @ covariance
        covariance = influence.T @ influence * len(frame) / (len(frame) - 3)
    np.testing.assert_allclose(result.params[["a", "b"]], expected.params[:2], rtol=1e-5)
    np.testing.assert_allclose(result.bse[["a", "b"]], covariance.diagonal()[:2] ** 0.5, rtol=1e-5)


@pytest.mark.parametrize(("response", "loss"), [(SPELL, "cox"), ("grade", "ordinal")])
def test_monotone_spline_recovers_a_linear_effect(frame, response, loss):
    result = sf.fit(f"{response} ~ spline(a, increasing) + b", frame, loss=loss)
    linear = sf.fit(f"{response} ~ a + b", frame, loss=loss)
    grid = pd.DataFrame({"a": np.linspace(-1.5, 1.5, 7), "b": 0.0})
    slopes = np.diff(result.predict(grid, scale="link")) / 0.5
    np.testing.assert_allclose(slopes, linear.params["a"], atol=3 * linear.bse["a"])
    np.testing.assert_allclose(result.bse["b"], linear.bse["b"], rtol=0.1)


@pytest.mark.parametrize(("response", "loss"), [(SPELL, "cox"), ("grade", "ordinal")])
def test_predictions_are_contrasts_with_the_mean_row(frame, response, loss, tmp_path):
    sf.fit(f"{response} ~ a + b", frame, loss=loss).save(tmp_path / "model.json")
    result, centered = sf.load(tmp_path / "model.json"), (frame - frame.mean())[["a", "b"]]
    assert list(result.bse.index) == ["a", "b"]
    table = result.get_prediction(frame, scale="link").summary_frame()
    np.testing.assert_allclose(table["mean"], centered @ result.params, atol=1e-9)
    variances = (centered @ result.cov_params() * centered).sum(axis=1)
    np.testing.assert_allclose(table.mean_se**2, variances, rtol=1e-6)


@pytest.mark.parametrize("terms", ["0 + a", "a subject to fit >= 0"])
def test_restricting_the_absorbed_intercept_raises(frame, terms):
    with pytest.raises(sf.ShapeformError, match="does not identify the intercept"):
        sf.fit(f"grade ~ {terms}", frame, loss="ordinal")


def test_cox_clustered_errors_match_the_infinitesimal_jackknife(frame):
    clusters, step = frame.spell % 5, 1e-4
    result = sf.fit(f"{SPELL} ~ a + b", frame, loss="cox", cluster=clusters)
    refits = [
        sf.fit(f"{SPELL} ~ a + b", frame, loss="cox", weights=1 + step * (clusters == index))
        for index in range(5)
    ]
    influence = np.array([(refit.params - result.params)[["a", "b"]] / step for refit in refits])
    expected = np.sqrt(np.sum(influence**2, axis=0) * 5 / 4 * 399 / 397)
    np.testing.assert_allclose(result.bse[["a", "b"]], expected, rtol=1e-3)
