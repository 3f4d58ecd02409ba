"""``spline(x; z)``: ``z`` enters linearly, with a slope that is smooth in ``x``."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from tests.export.test_sql import assert_agrees

GRID = pd.DataFrame({"x": np.linspace(0.05, 0.95, 19), "z": 0.0, "w": 0.0})


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.uniform(size=500), "g": rng.choice(list("ab"), 500)})
    data["z"], data["w"], data["v"] = rng.normal(size=(3, 500))
    return data.assign(y=4 * data.x**2 + np.sin(6 * data.x) * data.z + rng.normal(0, 0.2, 500))


def test_a_light_penalty_gives_least_squares_on_the_product_basis(data):
    res = sf.fit("y ~ spline(x; z, bins=3, smooth=1e-6)", data)
    knots = np.linspace(data.x.min(), data.x.max(), 4)[1:-1].tolist()
    expected = smf.ols(f"y ~ bs(x, knots={knots}) * z", data).fit().fittedvalues
    np.testing.assert_allclose(res.fittedvalues, expected, atol=1e-4)


@pytest.mark.parametrize("term", ["spline(x; z, w)", "spline(x; z, w, v, I(w * v))"])
def test_the_fit_is_linear_in_z_beyond_its_range(data, term, tmp_path):
    res = sf.fit(f"y ~ {term}", data)
    grid = GRID.assign(v=0.0)
    slope = res.predict(grid.assign(z=1.0)) - res.predict(grid)
    np.testing.assert_allclose(slope, np.sin(6 * grid.x), atol=0.15)
    new = grid.assign(z=-20.0, w=9.0)
    np.testing.assert_allclose(res.predict(new) - res.predict(new.assign(z=0.0)), -20 * slope)
    res.save(tmp_path / "model.json")
    np.testing.assert_allclose(sf.load(tmp_path / "model.json").predict(new), res.predict(new))
    assert_agrees(res, new)


def test_a_shape_in_x_holds_at_every_z(data):
    res = sf.fit("y ~ spline(x; z, increasing)", data)
    surface = np.array([res.predict(GRID.assign(z=z)) for z in np.linspace(-9, 9, 19)])
    assert np.diff(surface, axis=1).min() > -1e-7


def test_the_plot_shows_the_slope_and_band_of_margins(data):
    res = sf.fit("y ~ spline(x; z)", data)
    (axes,) = res.plot("slopes", covariates=["z"]).axes
    grid, slope = axes.lines[0].get_xydata()[::50].T
    expected = res.margins("z", at={"x": grid})
    np.testing.assert_allclose(slope, expected.effect, atol=1e-6)
    band = pd.DataFrame(axes.collections[0].get_paths()[0].vertices).groupby(0)[1]
    np.testing.assert_allclose(band.max()[grid], expected.ci_upper, atol=1e-4)
    plt.close("all")


def test_the_interaction_test_detects_a_varying_slope(data):
    assert sf.fit("y ~ spline(x; z)", data).test("interaction").pvalue < 0.01
    assert sf.fit("v ~ spline(x; z)", data).test("interaction").pvalue > 0.01


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        ("spline(x; g)", sf.DataError, "for groups, write by=g"),
        ("spline(x, g; z)", sf.DataError, "for groups, write by=g"),
        ("spline(.; z)", sf.FormulaError, "either '.' or ';'"),
        ("spline(x; z, unimodal)", sf.FormulaError, "needs a term of one covariate"),
        ("spline(x; z, increasing=[z])", sf.FormulaError, "not a covariate that it can apply to"),
    ],
)
def test_an_invalid_term_names_the_cause(data, term, error, message):
    with pytest.raises(error, match=message):
        sf.fit(f"y ~ {term}", data)
