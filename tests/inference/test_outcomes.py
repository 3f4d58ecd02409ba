import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.inference.prediction_intervals import ScaleModel


def compute_coverage(res, new):
    band = res.get_prediction(new).summary_frame()
    return new.y.between(band.obs_ci_lower, band.obs_ci_upper).mean()


@pytest.mark.parametrize(("formula", "cluster"), [("y ~ a + b", None), ("y ~ a + b | id", "id")])
def test_residuals_are_those_of_leaving_each_row_out(frame, formula, cluster, monkeypatch):
    monkeypatch.setattr(ScaleModel, "__call__", lambda self, features: np.ones(len(features)))
    frame["id"] = np.arange(200) % 40
    reference_fit = smf.ols(formula.replace("| id", "+ C(id)"), frame).fit()
    expected = np.sort(reference_fit.get_influence().resid_press)
    scores = sf.fit(formula, frame, cluster=cluster).state.conformal.scores
    np.testing.assert_allclose(scores, expected, atol=1e-9)


def test_extrapolated_interval_matches_normal_theory():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000))
    data, new = pd.DataFrame({"x": x, "y": x + noise}), pd.DataFrame({"x": [0, 50, 1000]})
    result = sf.fit("y ~ x", data).get_prediction(new).summary_frame()
    reference_fit = smf.ols("y ~ x", data).fit().get_prediction(new).summary_frame()
    widths = [band.obs_ci_upper - band.obs_ci_lower for band in (result, reference_fit)]
    np.testing.assert_allclose(*widths, rtol=0.08)


@pytest.mark.parametrize(
    "term", ["tc(a, b)", "tc(a, b, convex)", "em(a, b, smooth=none)", "maxmin(a, b, K=2, L=3)"]
)
def test_new_outcomes_are_covered(term):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(2, 4500))
    data = pd.DataFrame({"a": a, "b": b, "y": np.sqrt(a * b) + 0.1 * rng.normal(size=4500)})
    assert 0.925 < compute_coverage(sf.fit(f"y ~ {term}", data[:500]), data[500:]) < 0.985


@pytest.mark.parametrize("terms", ["x", "tc(x)", "tc(x, V=2)"])
@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_counts_under_fixed_effects_are_covered(terms, loss):
    rng = np.random.default_rng(0)
    ids, x = np.arange(3000) % 100, rng.uniform(size=3000)
    y = rng.poisson(np.exp(rng.normal(size=100)[ids] + np.sqrt(x)))
    data = pd.DataFrame({"id": ids, "x": x, "y": y})
    res = sf.fit(f"y ~ {terms} | id", data[:600], loss=loss)
    new = data[600:][data.id[600:].isin(data.id[res.resid.index])]
    assert 0.925 < compute_coverage(res, new) < 0.985


def test_a_median_on_tied_rows_has_intervals_that_cover_and_no_tests():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=4_000)
    y = rng.poisson(0.15 + 0.2 * x)
    res = sf.fit("y ~ spline(x, increasing)", {"x": x[::2], "y": y[::2]}, loss="quantile(0.5)")
    band = res.get_prediction({"x": x[1::2]}).summary_frame()
    assert np.mean((band.obs_ci_lower <= y[1::2]) & (y[1::2] <= band.obs_ci_upper)) > 0.93
    assert "rests on tied responses" in str(res.summary())
