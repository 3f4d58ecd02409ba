"""``cyclic(x, period)`` as a covariate of ``spline``."""

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import CubicSpline

import shapeform as sf
from tests.export.test_sql import assert_agrees

HOURS = pd.DataFrame({"hour": np.linspace(0, 24, 97), "x": 0.5, "g": "a", "u": 0.0, "v": 0.0})


def compute_mean(data):
    return np.exp(np.sin(data.hour * np.pi / 12)) * (1 + data.x)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"hour": rng.uniform(0, 72, 600), "x": rng.uniform(size=600)})
    data["g"], (data["u"], data["v"]) = rng.choice(list("abc"), 600), rng.normal(size=(2, 600))
    return data.assign(y=compute_mean(data) + rng.normal(0, 0.2, 600))


def test_the_fit_is_the_periodic_cubic_spline_through_its_knots(data):
    res = sf.fit("y ~ spline(cyclic(hour, 24))", data)
    knots = np.unique(res.terms[0].table["cyclic(hour, 24)"])
    assert knots[[0, -1]].tolist() == [0, 24]
    expected = CubicSpline(knots, res.predict({"hour": knots}), bc_type="periodic")
    hours = np.linspace(-50, 100, 301)
    np.testing.assert_allclose(res.predict({"hour": hours}), expected(hours), atol=1e-10)
    # The finite difference at 24 and 48 spans the end of the period.
    slopes = res.margins("hour", at={"hour": [0, 5, 24, 48]}).effect
    np.testing.assert_allclose(slopes, expected([0, 5, 24, 48], 1), atol=1e-5)


@pytest.mark.parametrize(
    "terms",
    [
        "spline(cyclic(hour, 24), x, increasing=[x])",
        "spline(cyclic(hour, period=24), x, by=g, interactions=[hour:x])",
        "spline(cyclic(hour, 24); x) + re(g)",
        "spline(cyclic(hour, 24), x, g, increasing=[x])",
        "spline(cyclic(hour, 24), x, u, v, I(u * v))",
    ],
)
def test_an_interaction_is_periodic_and_exports(data, terms, tmp_path):
    res = sf.fit(f"y ~ {terms}", data)
    np.testing.assert_allclose(res.predict(HOURS), compute_mean(HOURS), atol=0.2)
    left, right = res.predict(HOURS[:2].assign(hour=[-1e-9, 1e-9], x=0.9))
    assert left == pytest.approx(right, abs=1e-8)
    new = data[:50].assign(hour=lambda frame: frame.hour - 120)
    res.save(tmp_path / "model.json")
    actual = sf.load(tmp_path / "model.json").get_prediction(new).summary_frame()
    pd.testing.assert_frame_equal(actual, res.get_prediction(data[:50]).summary_frame())
    assert_agrees(res, new)


def test_a_shape_holds_at_every_phase(data):
    sine = np.sin(data.hour * np.pi / 12)
    res = sf.fit("y ~ spline(cyclic(hour, 24), x, increasing=[x])", data.assign(y=data.x * sine))
    surface = np.array([res.predict(HOURS.assign(x=x)) for x in np.linspace(-1, 2, 31)])
    assert np.diff(surface, axis=0).min() > -1e-7
    assert np.ptp(surface[:, 24]) > 0.8


def test_a_constraint_on_one_period_binds_on_all(data):
    res = sf.fit("y ~ spline(cyclic(hour, 24)) subject to fit <= 3 for hour in [45, 69]", data)
    assert res.predict({"hour": np.linspace(0, 24, 5_000)}).max() == pytest.approx(3, abs=1e-5)


def test_the_fit_does_not_depend_on_the_origin_of_a_regular_grid(data):
    data = data.assign(hour=data.hour.round())
    expected = sf.fit("y ~ spline(cyclic(hour, 24))", data).fittedvalues
    actual = sf.fit("y ~ spline(cyclic(hour + 7, 24))", data).fittedvalues
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_only_unobserved_phases_are_extrapolated(data):
    data, new = data.assign(hour=data.hour.round() % 24), {"hour": [23.5, 1_000.0]}
    for rows, expected in [(data, [False, False]), (data[data.hour < 18], [True, False])]:
        frame = sf.fit("y ~ spline(cyclic(hour, 24))", rows).get_prediction(new).summary_frame()
        assert frame.extrapolated.tolist() == expected


def test_a_peak_between_the_last_and_the_first_value_is_found(data):
    month = data.hour // 2 % 12 + 1
    y = np.cos((month - 12.5) * np.pi / 6) + data.u / 4
    points = sf.fit("y ~ spline(cyclic(month, 12))", {"month": month, "y": y}).turning_points()
    assert points.kind.tolist() == ["trough", "peak"]
    assert (points.ci_lower < [6.5, 12.5]).all()
    assert (points.ci_upper > [6.5, 12.5]).all()


def test_dates_take_a_duration_as_the_period(data):
    dated = data.assign(time=pd.Timestamp("2024-03-01") + pd.to_timedelta(data.hour, "h"))
    actual = sf.fit("y ~ spline(cyclic(time, '24 hours'))", dated).fittedvalues
    expected = sf.fit("y ~ spline(cyclic(hour, 24))", dated).fittedvalues
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    with pytest.raises(sf.DataError, match="time holds dates or durations, so its period must"):
        sf.fit("y ~ spline(cyclic(time, 24))", dated)
    with pytest.raises(sf.DataError, match="hour holds numbers, so its period must"):
        sf.fit("y ~ spline(cyclic(hour, '1 day'))", dated)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("spline(cyclic(x, 0))", "must be a positive number, not 0"),
        ("spline(cyclic(x, -7))", "must be a positive number, not -7"),
        ("spline(cyclic(x, w))", "must be a positive number, not w"),
        ("spline(cyclic(x, '1 month'))", "must be a positive number, not '1 month'"),
        ("spline(cyclic(x))", "takes a covariate and its period"),
        ("spline(cyclic(x, 7), w, increasing)", "is periodic, so it cannot be increasing"),
        ("spline(cyclic(x, 7), concave=[x])", "is periodic, so it cannot be concave"),
        ("spline(cyclic(x, 7), unimodal)", "is periodic, so it cannot be unimodal"),
        ("cyclic(x, 7)", "must be a covariate of spline"),
        ("tc(cyclic(x, 7))", "must be a covariate of spline"),
        ("spline(w; cyclic(x, 7))", "must be a covariate of spline"),
        ("spline(log(cyclic(x, 7)))", "must be a covariate of spline"),
        ("spline(cyclic(bs(x), 7))", "makes several columns"),
    ],
)
def test_an_invalid_formula_names_the_cause(terms, message):
    with pytest.raises(sf.FormulaError, match=message):
        sf.parse(f"y ~ {terms}")
