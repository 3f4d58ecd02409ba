"""The basis of a smooth term on tied covariates, and its invariance to units and exposure."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import shapeform as sf
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution

TERMS = ["spline(x)", "em(x)", "tc(x, z)", "axial(x, z)", "joint(x, z)"]


def compute_sigmoid(x):
    return expit(25 * (x - 0.55))


def compute_plateau(x):
    return -np.logaddexp(0, 25 * (0.55 - x)) / 5


@pytest.mark.parametrize("dose_count", [24, 60])
@pytest.mark.parametrize("term", TERMS)
def test_replicated_doses_are_fitted_better_than_by_group_means(term, dose_count):
    x = np.repeat(np.linspace(0, 1, dose_count), 100)
    expected = compute_plateau(x) if "z" in term else compute_sigmoid(x)
    y = expected + np.random.default_rng(0).normal(0, 0.05, len(x))
    data = pd.DataFrame({"x": x, "z": np.arange(len(x)) % 2, "y": y})
    fitted = sf.fit(f"y ~ {term}", data).fittedvalues
    group_means = data.groupby("x").y.transform("mean")
    assert np.mean((fitted - expected) ** 2) < np.mean((group_means - expected) ** 2)


def test_few_distinct_values_each_have_a_knot():
    rng = np.random.default_rng(0)
    x = np.repeat([0, 0, 10, 20, 40, 80, 160, 320, 640], 8)
    data = {"x": x, "y": 3 / (1 + (x / 50) ** 2.7) + rng.normal(0, 0.3, len(x))}
    default, expected = (
        sf.fit(f"y ~ spline(log(x + 1), sigmoid, decreasing{option})", data).fittedvalues
        for option in ("", ", knots=all")
    )
    np.testing.assert_allclose(default, expected)


def test_a_point_mass_does_not_collapse_the_knots():
    rng = np.random.default_rng(0)
    x = np.append(np.zeros(3_000), rng.random(200))
    expected = np.sin(15 * x)
    result = sf.fit("y ~ spline(x)", {"x": x, "y": expected + rng.normal(0, 0.1, len(x))})
    assert np.sqrt(np.mean((result.fittedvalues - expected)[x > 0] ** 2)) < 0.05


def test_capped_weights_are_the_water_filling_solution():
    marginal = CovariateDistribution.from_rows(
        np.array([0.0] * 6 + [1, 2, 0.3, 0.1 + 0.2]), np.ones(10)
    )
    np.testing.assert_allclose(marginal.weights, [6, 2, 1, 1])
    np.testing.assert_allclose(marginal.cap_weights(2).weights, [4, 2, 1, 1])


@pytest.mark.parametrize("term", TERMS)
def test_the_units_of_a_tied_covariate_do_not_change_the_fit(term):
    rng = np.random.default_rng(1)
    for _ in range(4):
        x, z = 50.0 + np.append([16, 19, 20], rng.binomial(20, 0.3, 197)), rng.random(200)
        y = np.sin(x / 3) + rng.normal(size=200)
        fits = [
            sf.fit(f"y ~ {term}", {"x": scaled, "z": z, "y": y}).fittedvalues
            for scaled in (x, 0.01 * x, 1.8 * x + 32)
        ]
        assert np.ptp(fits, axis=0).max() < 1e-6


@pytest.mark.parametrize("decimals", [1, 8])
@pytest.mark.parametrize(
    ("term", "loss", "power"),
    [*((term, "poisson", 1) for term in TERMS), ("spline(x)", "tweedie(1.5)", 1.5)],
)
def test_a_count_with_an_offset_equals_its_rate_with_weights(term, loss, power, decimals):
    rng = np.random.default_rng(0)
    x, z = rng.random((2, 600)).round(decimals)
    exposure = rng.lognormal(1, 1.2, 600)
    count = rng.poisson(exposure * np.exp(-3 * (x - 0.7) ** 2 - z**2))
    data = {"x": x, "z": z, "exposure": exposure, "count": count, "rate": count / exposure}
    with_offset = sf.fit(f"count ~ {term}", data, loss=loss, offset="log(exposure)")
    with_weights = sf.fit(f"rate ~ {term}", data, loss=loss, weights=exposure ** (2 - power))
    np.testing.assert_allclose(with_offset.fittedvalues / exposure, with_weights.fittedvalues, 1e-4)
