"""Intervals for a level's mean under fixed effects, clusters and serially correlated noise."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import toeplitz

import shapeform as sf


def simulate_panel(correlation, period_count, firm_count=300):
    """Return a panel with AR(1) noise, and the exact standard error of a firm's mean."""
    rng, covariance = np.random.default_rng(0), toeplitz(correlation ** np.arange(period_count))
    noise = rng.normal(size=(firm_count, period_count)) @ np.linalg.cholesky(covariance).T
    firm, year = np.divmod(np.arange(noise.size), period_count)
    x = rng.random(noise.size)
    y = x**2 + rng.normal(size=firm_count)[firm] + noise.ravel()
    return pd.DataFrame({"firm": firm, "year": year, "x": x, "y": y}), np.sqrt(covariance.mean())


def compute_mean_se(formula, training_data, data):
    result = sf.fit(formula, training_data, cluster="firm")
    return result.get_prediction(data).summary_frame().mean_se.to_numpy()


@pytest.mark.each_choice
@pytest.mark.parametrize("formula", ["y ~ spline(x) | firm + year", "y ~ x + year | firm"])
@pytest.mark.parametrize(("correlation", "period_count"), [(0.0, 10), (0.5, 6), (0.8, 20)])
def test_mean_se_matches_the_exact_ar1_value(formula, correlation, period_count):
    data, expected = simulate_panel(correlation, period_count)
    assert compute_mean_se(formula, data, data).mean() == pytest.approx(expected, rel=0.1)


def test_mean_se_is_invariant_to_row_order():
    data, formula = simulate_panel(0.8, 8, 40)[0], "y ~ x | firm + year"
    actual = compute_mean_se(formula, data.sample(frac=1, random_state=0), data)
    np.testing.assert_allclose(actual, compute_mean_se(formula, data, data))
