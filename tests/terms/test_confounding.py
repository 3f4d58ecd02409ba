"""Linear regressors that follow a curve in a smooth term's covariates."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.selection import basis_size


def simulate_data(seed=0, row_count=400):
    """``z`` has no effect. The noise is orthogonal to ``z`` and its curve, so error is bias."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.random((row_count, 5)), columns=list("xuabc"))
    data["curve"] = 8 * np.minimum(data.x, 0.25)
    data["z"] = data.curve + rng.normal(0, 0.15, row_count)
    data["g"] = np.arange(row_count) % 2
    data["site"] = np.arange(row_count) % 20
    data["y"] = data.curve / 2 + draw_orthogonal_noise(rng, data.x, data.curve, data.z)
    return data


def draw_orthogonal_noise(rng, *columns):
    matrix = np.column_stack([np.ones(len(columns[0])), *columns])
    noise = rng.normal(size=len(matrix))
    return noise - matrix @ np.linalg.lstsq(matrix, noise)[0]


def fit_unadjusted(monkeypatch, formula, data):
    with monkeypatch.context() as patch:
        patch.setattr(basis_size, "fit_regressor_curves", lambda *_: None)
        return sf.fit(formula, data)


@pytest.mark.parametrize(
    "terms",
    [
        "spline(x) + z",
        "spline(x, increasing, by=g) + z",
        "spline(x, unimodal) + z + re(site)",
        "tc(x, u) + z | site",
    ],
)
def test_confounded_coefficient_is_near_the_oracle_estimate(terms):
    data = simulate_data()
    result, oracle = sf.fit(f"y ~ {terms}", data), sf.fit("y ~ x + curve + z", data)
    assert abs(result.params["z"] - oracle.params["z"]) < oracle.bse["z"] / 2
    assert result.bse["z"] == pytest.approx(oracle.bse["z"], rel=0.2)


def test_interaction_that_predicts_the_regressor_is_selected():
    data, rng = simulate_data(), np.random.default_rng(1)
    curve = 12 * (data.a - 0.5) * (data.b - 0.5)
    data["z"] = curve + rng.normal(0, 0.3, len(data))
    data["y"] = curve / 3 + draw_orthogonal_noise(rng, curve, data.z)
    result = sf.fit("y ~ spline(x, u, a, b, c) + z", data)
    assert abs(result.params["z"]) < result.bse["z"] / 2


def test_shape_holds_where_the_regressor_violates_it():
    data = simulate_data()
    data["z"] += np.sin(12 * data.x)
    data["y"] += np.sin(12 * data.x)
    grid = pd.DataFrame({"x": np.linspace(0, 1, 200), "u": 0.5, "z": 0.0})
    increasing = sf.fit("y ~ spline(x, increasing) + z", data).predict(grid)
    concave = sf.fit("y ~ joint(x, u, concave) + z", data).predict(grid)
    assert np.diff(increasing).min() > -1e-8
    assert np.diff(concave, 2).max() < 1e-8


def test_fit_is_invariant_to_the_coding_of_regressors():
    data = simulate_data()
    data["level"] = np.digitize(np.sin(9 * data.x) + 2 * data.u, [0.5, 1, 1.5])
    recoded = data.assign(level=-data.level, z=1000 * data.z + 500 * (data.level == 1) + 7)
    results = [sf.fit("y ~ spline(x) + z + C(level)", frame) for frame in (data, recoded)]
    np.testing.assert_allclose(results[0].fittedvalues, results[1].fittedvalues, atol=1e-7)


@pytest.mark.parametrize("regressor", ["u", "(x > 0.5)", "I(abs(x - 0.5))", "I(x ** 2)"])
def test_independent_or_deterministic_regressor_keeps_the_prior(regressor, monkeypatch):
    formula, data = f"y ~ spline(x) + {regressor}", simulate_data()
    expected = fit_unadjusted(monkeypatch, formula, data).fittedvalues
    np.testing.assert_array_equal(sf.fit(formula, data).fittedvalues, expected)
