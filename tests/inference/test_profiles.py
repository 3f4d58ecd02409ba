"""Crossings and turning points for the levels of ``by=`` and the settings of ``at=``."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    x, z, code = rng.uniform(0, 10, 450), rng.uniform(0, 2, 450), np.arange(450) % 3
    noise = rng.normal(0, 0.1, 450)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "code": code,
            "group": np.array(["a", "b", "c"])[code],
            "line": x + z - 2 * code + noise,
            "hump": np.where(code == 2, x, -0.2 * (x - 3 - 4 * code) ** 2) + noise,
        }
    )


@pytest.mark.parametrize("other_terms", ["", "+ group", "+ re(group)", "| group"])
def test_crossings_of_each_level_and_setting_reproduce_the_prediction(data, other_terms):
    result = sf.fit(f"line ~ spline(x, by=group) + z {other_terms}", data)
    points = result.crossings("x", 4, at={"z": [0.5, 1.5]})
    assert points["by group"].tolist() == ["a", "b", "c"] * 2
    assert_allclose(points["at"], [3.5, 5.5, 7.5, 2.5, 4.5, 6.5], atol=0.1)
    for bound, column in [("at", "mean"), ("ci_lower", "mean_ci_upper")]:
        new = {"x": points[bound], "z": points["at z"], "group": points["by group"]}
        assert_allclose(result.get_prediction(new).summary_frame()[column], 4, atol=2e-3)


@pytest.mark.parametrize("factor", ["group", "code", "cut(code, [-1, 0, 1, 2])"])
def test_turning_points_have_a_row_for_each_level(data, factor):
    points = sf.fit(f"hump ~ spline(x, by={factor})", data).turning_points()
    assert points.kind.tolist() == ["peak", "peak", "none"]
    assert points.iloc[:, 1].nunique() == 3
    assert_allclose(points["at"], [3, 7, np.nan], atol=0.2)


def test_at_selects_a_level(data):
    result = sf.fit("hump ~ spline(x, by=group)", data)
    selected = result.turning_points("x", at={"group": "b"})
    assert selected["by group"].tolist() == ["b"]
    assert selected["at"].item() == result.turning_points("x")["at"][1]


@pytest.mark.parametrize("other_terms", ["+ re(group)", "| group"])
def test_at_selects_an_effect(data, other_terms):
    result = sf.fit(f"line ~ x + z {other_terms}", data)
    points = result.crossings("x", 4, at={"group": ["a", "c"], "z": 1})
    new = {"x": points["at"], "z": points["at z"], "group": points["at group"]}
    assert_allclose(result.predict(new), [4, 4])


def test_crossings_of_levels_that_fixed_effects_absorb_are_not_identified(data):
    result = sf.fit("line ~ spline(x, by=group) | unit", data.assign(unit=np.arange(450) % 9))
    assert result.crossings("x", 4).kind.tolist() == ["not identified"] * 3


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ({"x": 1}, "at cannot set x"),
        ({"w": 1}, "unknown covariate"),
        ({"group": "d"}, "unseen level 'd'"),
        ([1], "at must map"),
    ],
)
def test_invalid_settings_are_rejected(data, at, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit("line ~ spline(x, by=group)", data).crossings("x", 4, at=at)
