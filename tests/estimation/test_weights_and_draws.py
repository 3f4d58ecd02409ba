"""Weighted Huber standard errors, beta outcome draws, and nested tests under AR(1) noise."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import shapeform as sf


@pytest.mark.parametrize("cov_type", ["HC1", "classical"])
def test_huber_std_errors_ignore_outliers_of_negligible_weight(cov_type):
    rng = np.random.default_rng(0)
    x, is_outlier = rng.normal(size=1000), np.arange(1000) < 300
    y = x + rng.normal(size=1000) + 20 * is_outlier
    data = pd.DataFrame({"x": x, "y": y, "w": np.where(is_outlier, 1e-6, 1)})
    weighted, subset = (
        sf.fit("y ~ x", rows, weights="w", loss="huber", cov_type=cov_type)
        for rows in (data, data[~is_outlier])
    )
    # As in weighted least squares, the classical variance is divided by the residual df of all rows.
    df_ratio = subset.df_resid / weighted.df_resid if cov_type == "classical" else 1
    np.testing.assert_allclose(weighted.bse, subset.bse * np.sqrt(df_ratio), rtol=0.01)
    assert weighted.scale * weighted.df_resid == pytest.approx(
        subset.scale * subset.df_resid, rel=0.01
    )


def test_beta_outcomes_follow_the_beta_distribution(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 2000)
    mean = special.expit(2 * x)
    res = sf.fit("y ~ x", {"x": x, "y": rng.beta(5 * mean, 5 * (1 - mean))}, loss="beta")
    new = {"x": [-1, 0, 1, 10]}
    draws = res.sample_predictions(new, outcomes=True).to_numpy()
    assert ((draws > 0) & (draws < 1)).all()
    phi = 1 / res.scale - 1
    for row, fitted in zip(draws[:3], res.predict(new)):
        assert stats.kstest(row, stats.beta(phi * fitted, phi * (1 - fitted)).cdf).pvalue > 0.01
    res.save(tmp_path / "model.json")
    loaded_draws = sf.load(tmp_path / "model.json").sample_predictions(new, outcomes=True)
    np.testing.assert_allclose(loaded_draws, draws, atol=1e-5)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_compare_nested_detects_a_strong_trend_under_ar1(loss):
    rng, t = np.random.default_rng(0), np.arange(200)
    y = rng.normal(0.15 * t) if loss == "squared" else rng.poisson(np.exp(4 + t / 100))
    smaller, larger = (
        sf.fit(f"y ~ {terms}", {"t": t, "y": y}, loss=loss, ar1="t") for terms in ("1", "spline(t)")
    )
    test = sf.compare_nested(smaller, larger)
    assert test.pvalue < 0.01
    if loss == "squared":  # under a link, the two tests linearize at different fits
        assert test.statistic == pytest.approx(larger.test("zero").statistic, rel=0.05)
