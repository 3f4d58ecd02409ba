"""Constraints with random and absorbed effects, and with no strictly feasible point."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls

import shapeform as sf


def make_panel(seed=0, row_count=120):
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(1, 2, (2, row_count))
    firm, year = rng.integers(0, 10, row_count), rng.integers(0, 4, row_count)
    linear = np.log(a) + b + 0.5 * rng.normal(size=10)[firm] + 0.2 * year
    y, count = linear + 0.3 * rng.normal(size=row_count), rng.poisson(np.exp(linear))
    return pd.DataFrame({"a": a, "b": b, "firm": firm, "year": year, "y": y, "count": count})


@pytest.mark.each_choice
@pytest.mark.parametrize("condition", ["slope(b) <= 0.3", "slope(b) == 0.3"])
@pytest.mark.parametrize(
    ("response", "loss"), [("y", "squared"), ("count", "poisson"), ("y", "quantile(0.4)")]
)
def test_absorbed_effects_match_dummies_with_random_effects(response, loss, condition):
    data, terms = make_panel(), f"{response} ~ lin(a, increasing) + b + re(firm)"
    actual = sf.fit(f"{terms} | year subject to {condition}", data, loss=loss)
    expected = sf.fit(f"{terms} + C(year) subject to {condition}", data, loss=loss)
    assert actual.params["b"] == pytest.approx(0.3)
    assert actual.params["a"] == pytest.approx(expected.params["a"], rel=1e-4)
    if not loss.startswith("quantile"):  # whose estimate of the random variance depends on the form
        np.testing.assert_allclose(actual.predict(), expected.predict(), rtol=1e-4)


def test_equality_fixed_coefficient_has_a_point_interval_with_random_effects():
    result = sf.fit("y ~ spline(a) + b + re(firm) subject to slope(b) == 0.2", make_panel())
    np.testing.assert_allclose(result.conf_int().loc["b"], 0.2)


@pytest.mark.parametrize("seed", range(2))
def test_quantile_fit_under_tangent_conditions_is_shift_equivariant(seed):
    data = make_panel(seed, 60)
    formula = "y ~ spline(a) subject to fit >= {0}, fit(a=1.3) <= {0}"
    actual = sf.fit(formula.format(1.5), data, loss="quantile(0.7)")
    shifted = sf.fit(formula.format(5.5), data.assign(y=data.y + 4), loss="quantile(0.7)")
    np.testing.assert_allclose(actual.predict(), shifted.predict() - 4, atol=1e-3)


TANGENT = "subject to fit >= 0.2, fit(a=1.3) <= 0.2"


def make_wave(seed, row_count=150):
    rng = np.random.default_rng(seed)
    a, g = rng.uniform(0, 3, row_count), rng.integers(0, 6, row_count)
    y = np.sin(2 * a) + 0.5 * rng.normal(size=6)[g] + 0.3 * rng.normal(size=row_count)
    return pd.DataFrame({"a": a, "g": [f"g{level}" for level in g], "y": y})


@pytest.mark.pairwise(seed=lambda _: None)
@pytest.mark.parametrize("loss", ["squared", "quantile(0.5)"])
@pytest.mark.parametrize("effects", ["+ re(g)", "| g"])
@pytest.mark.parametrize("seed", range(3))
def test_tangent_conditions_beside_effects_have_their_minimum_at_the_contact(seed, effects, loss):
    data = make_wave(seed)
    result = sf.fit(f"y ~ spline(a) {effects} {TANGENT}", data, loss=loss)
    left, contact, right = (result.predict(data.assign(a=1.3 + h)) for h in (-1e-4, 0, 1e-4))
    np.testing.assert_allclose(contact, 0.2, atol=1e-8)
    np.testing.assert_allclose((right - left) / 2e-4, 0, atol=1e-5)
    assert result.predict().min() > 0.2 - 1e-7


@pytest.mark.parametrize(
    ("terms", "build_generators"),
    [
        ("a + I(a**2)", lambda d: [d**2]),
        ("a + abs(a - 1.3)", lambda d: [d.clip(min=0), (-d).clip(min=0)]),  # no slope at a kink
    ],
)
def test_tangent_conditions_match_least_squares_on_the_feasible_cone(terms, build_generators):
    data = make_wave(0).assign(y=lambda d: d.y + d.a + (d.a - 1.3) ** 2)
    generators = np.column_stack(build_generators(data.a.to_numpy() - 1.3))
    expected = 0.2 + generators @ nnls(generators, data.y - 0.2)[0]
    actual = sf.fit(f"y ~ {terms} | g {TANGENT}", data).predict()
    np.testing.assert_allclose(actual, expected, atol=1e-6)
