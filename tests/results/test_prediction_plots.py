"""Plots of the prediction follow every term that reads the covariate's column."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.data.inversion import invert_expression
from tests.results.test_plots import get_band, get_curve


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(-1, 1, 300), rng.uniform(1, 2, 300)
    y = np.sin(2 * x) + 2 * (x >= 0) + z + rng.normal(0, 0.2, 300)
    return pd.DataFrame({"x": x, "z": z, "y": y, "group": np.tile(["a", "b"], 150)})


def assert_matches_prediction(result, axes, new):
    expected = result.get_prediction(new).summary_frame()
    values = get_curve(axes)[1]
    assert np.isfinite(values).mean() > 0.5
    assert_allclose(values[np.isfinite(values)], expected["mean"][np.isfinite(values)])
    if np.isfinite(values).all():
        assert_allclose(get_band(axes), expected[["mean_ci_lower", "mean_ci_upper"]].T, rtol=1e-6)


@pytest.mark.parametrize(
    "terms",
    [
        "(x >= 0)",
        "(x >= 0) + z",
        "(x >= 0) * z",
        "(x >= 0) * group",
        "cut(x, [-2, 0, 2])",
        "x + (x >= 0)",
        "em(I(x > 0), smooth=none)",
    ],
)
def test_curve_and_band_are_the_prediction(data, terms, tmp_path):
    result = sf.fit(f"y ~ spline(x) + {terms}", data)
    result.save(tmp_path / "model.json")
    for model in (result, sf.load(tmp_path / "model.json")):
        axes = model.plot(term=0, scale="response").axes[0]
        new = pd.DataFrame({"x": get_curve(axes)[0], "z": data.z.mean(), "group": "a"})
        assert_matches_prediction(result, axes, new)


def test_control_indicator_with_a_transformed_covariate(data):
    data["dose"] = data.x.clip(0)
    result = sf.fit("y ~ spline(log(dose + 0.1)) + (dose > 0)", data)
    (axes,) = result.plot(scale="response").axes
    doses = np.r_[0, np.exp(get_curve(axes)[0][1:]) - 0.1]
    assert_matches_prediction(result, axes, {"dose": doses})


def test_reparameterized_powers_follow_the_axis(data):
    data["year"] = 2000 + data.x
    result = sf.fit("y ~ spline(year) + year + I(year**2) + I(year**3)", data)
    (axes,) = result.plot(scale="response").axes
    assert_matches_prediction(result, axes, {"year": get_curve(axes)[0]})


def test_levels_include_their_main_effects(data):
    data["y"] += 3 * (data.group == "b")
    result = sf.fit("y ~ spline(x, by=group) + group", data)
    (axes,) = result.plot(scale="response").axes
    for index, group in enumerate("ab"):
        grid, values = get_curve(axes, index)
        expected = result.predict(pd.DataFrame({"x": grid, "group": group}))
        assert_allclose(values[20:-20], expected[20:-20])


def test_slopes_follow_other_terms_but_not_their_jumps(data):
    data["x"] = data.x.clip(0)
    result = sf.fit("y ~ spline(x) + (x > 0) + I(x**2):z + z", data)
    grid, slopes = get_curve(result.plot("slopes", scale="response").axes[0])
    above, below = (
        result.predict(pd.DataFrame({"x": grid[:-1] + step, "z": data.z.mean()}))
        for step in (2e-7, 1e-7)
    )
    assert_allclose(slopes[:-1], (above - below) / 1e-7, atol=1e-3)


def test_slopes_at_the_boundary_are_those_of_margins(data):
    result = sf.fit("y ~ spline(x)", data)
    (axes,) = result.plot("slopes").axes
    grid, slopes = get_curve(axes)
    expected = result.margins("x", at={"x": grid[[0, -1]]})
    assert_allclose(slopes[[0, -1]], expected.effect, atol=1e-3)
    assert_allclose(get_band(axes)[1, [0, -1]], expected.ci_upper, atol=1e-3)


@pytest.mark.parametrize(
    "expression", ["log10(z)", "I(1 / z)", "I(3 - 2 * z)", "scale(sqrt(z))", "I(2**z)", "I(-z**3)"]
)
def test_inversion_recovers_the_column(data, expression):
    state = sf.fit(f"y ~ spline({expression})", data).state
    (node,), sample = state.design.graph.shaped[0].covariates, state.sample
    columns = invert_expression(state.design, node, sample.inputs.covariates[0][:, 0])
    assert_allclose(columns["z"], sample.table.columns["z"])
