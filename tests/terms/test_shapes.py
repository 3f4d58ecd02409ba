"""Behavior specific to the term kinds other than tc and maxmin."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf


def get_summary_text(res):
    return " ".join(str(res.summary()).split())


def test_summary_reports_a_flat_tail():
    price = np.linspace(1, 9, 81)
    data = {"price": price, "sold": (price - 6) ** 2}
    assert "flat in price above about" in get_summary_text(
        sf.fit("sold ~ tc(price, convex, decreasing, smooth=none)", data)
    )
    data["sold"] = 1 / price
    assert "flat" not in get_summary_text(
        sf.fit("sold ~ tc(price, convex, decreasing, smooth=none)", data)
    )


def test_axial_interpolates_empty_cells_with_minimum_curvature():
    a, b = (g.ravel() for g in np.meshgrid(np.arange(6.0), np.arange(6.0)))
    data = pd.DataFrame({"a": a, "b": b, "y": 1 + a - 2 * b + a * b})
    res = sf.fit("y ~ axial(a, b, smooth=none)", data[a + b < 8])
    np.testing.assert_allclose(res.predict(data), data.y, atol=1e-3)


def test_axial_thins_its_lattice_on_continuous_data():
    data = sf.datasets.load("housing")
    res = sf.fit("log(price) ~ axial(crime, rooms, convex, smooth=none)", data)
    assert "thinned" in get_summary_text(res)
    assert res.predict(data.assign(rooms=data.rooms.to_numpy()[::-1])).between(5, 30).all()


def test_joint_selects_the_minimum_norm_slopes():
    # The slopes of supporting planes at the pyramid's corners are unbounded.
    data = {"a": [0, 1, 1, -1, -1], "b": [0, 1, -1, 1, -1], "y": [1, 0, 0, 0, 0]}
    res = sf.fit("y ~ joint(a, b, smooth=none)", data)
    assert res.predict({"a": [3], "b": [3]}).item() == pytest.approx(-2, abs=1e-6)


def test_identical_steps_take_the_highest_knots():
    data = {"a": [0, 1, 2, 3, 0], "b": [3, 0, 0, 3, 0], "y": [0, 0, 0, 1, 0]}
    res = sf.fit("y ~ em(a, b, smooth=none)", data)
    assert res.predict({"a": [2.5, 3], "b": [3, 3]}).tolist() == pytest.approx([0, 1])


@pytest.mark.parametrize("kind", ["mars", "hk"])
def test_either_sign_is_tuned_by_default(kind):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 300)
    res = sf.fit(f"y ~ {kind}(x)", {"x": x, "y": np.sin(x) + 0.3 * rng.normal(size=300)})
    assert np.mean((res.fittedvalues - np.sin(x)) ** 2) < 0.02
    assert len(res.terms[0].path) > 1


def test_by_equals_separate_fits_per_level(frame):
    res = sf.fit("y ~ tc(a, by=g, smooth=none)", frame)
    level_ssrs = [sf.fit("y ~ tc(a, smooth=none)", part).ssr for _, part in frame.groupby("g")]
    assert res.ssr == pytest.approx(sum(level_ssrs))
    with pytest.raises(sf.DataError, match="unseen level 'south'"):
        res.predict({"a": [1], "g": ["south"]})


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("em(a) + a", "a cancels the increasing shape"),
        ("em(a) + tc(a)", "cancels"),
        ("axial(a, b) + I(b**2)", "cancels the concave shape of b"),
        ("tc(a, by=(b > 8))", "level 1 of b > 8 is too small"),
        ("tc(a, by=c)", "200 levels; the limit is 100"),
        ("tc(k, by=k)", "k is constant in it"),
        ("axial(a, b, c, knots=all, smooth=none)", "8,000,000 points; the limit"),
        ("lin(g, increasing)", "single columns only"),
    ],
)
def test_bad_input(frame, terms, message):
    frame.loc[1000, "b"] = 9
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(f"y ~ {terms}", frame)


def test_joint_rejects_too_many_points():
    a, b = np.random.default_rng(0).uniform(size=(2, 10_000))
    with pytest.raises(sf.DataError, match="10,000 distinct points.*maxmin"):
        sf.fit("y ~ joint(a, b, smooth=none)", {"a": a, "b": b, "y": a})
