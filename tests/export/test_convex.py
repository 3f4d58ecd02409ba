"""CVXPY expressions follow its rules, and agree with ``predict``."""

import cvxpy as cp
import numpy as np
import pytest

import shapeform as sf
from tests.export.models import NEW, TRAIN, fit_cached

FIXED = {"c": 2.2, "d": 1.4, "g": "it's", "k": 3, "year": 2001, "grade": "B"}
INTERIOR_ROWS = NEW[NEW[["a", "b"]].gt(1.05).all(axis=1) & NEW[["a", "b"]].lt(2.95).all(axis=1)]


def evaluate_expression(res, points, *tolerance, variable_names=("a", "b")):
    """The expression, its values at some points, and the predictions there."""
    names = [column.name for column in res.state.design.required_columns]
    variables = {name: cp.Variable(len(points)) for name in variable_names if name in names}
    fixed = {name: FIXED.get(name, 2.0) for name in names if name not in variables}
    expression = res.to_expression(*tolerance, **variables, **fixed)
    for name, variable in variables.items():
        variable.value = points[name].to_numpy(float)
    return expression, expression.value, res.predict(points.assign(**fixed), scale="link")


@pytest.mark.parametrize(
    ("terms", "curvature"),
    [
        ("joint(a, b, smooth=none) + spline(c, d)", "CONCAVE"),
        ("maxmin(a, b, K=1, L=3, average=2) | k", "CONCAVE"),
        ("maxmin(a, b, c, K=2, L=1) + re(g)", "CONVEX"),
        ("tc(a, b, s=1, smooth=none) + em(grade)", "CONCAVE"),
        ("tc(a, c; d, V=9) + b:g", "CONCAVE"),
        ("scale(a) * g + I(b / 2 - c) + year + I(year ** 2) + I(year ** 4)", "AFFINE"),
    ],
)
def test_piecewise_linear_terms_are_exact_everywhere(terms, curvature):
    expression, actual, expected = evaluate_expression(fit_cached(f"y ~ {terms}"), NEW)
    assert expression.curvature == curvature
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize(
    "terms",
    [
        "joint(a, b, c) + g",
        "joint(a, b, convex, by=g) + k",
        "tc(a, c) + b",
        "spline(a, b, concave, s=1)",
        "tc(log(a), increasing) + sqrt(b)",
        "tc(a + b, convex)",
    ],
)
@pytest.mark.parametrize("tolerance", [1e-2, 1e-5])
def test_curves_are_within_the_tolerance(terms, tolerance):
    res = fit_cached(f"y ~ {terms}")
    points = INTERIOR_ROWS[
        INTERIOR_ROWS.eval("a + b").between(*TRAIN.eval("a + b").agg(["min", "max"]))
    ]
    expression, actual, expected = evaluate_expression(res, points, tolerance)
    assert expression.is_dcp()
    assert np.abs(actual - expected).max() <= tolerance * np.ptp(TRAIN.y)


def test_a_declared_curvature_is_extrapolated():
    _, actual, expected = evaluate_expression(
        fit_cached("n ~ tc(a) + b", loss="poisson", offset="d"), NEW
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_curve_extends_to_the_points_of_a_condition():
    _, actual, expected = evaluate_expression(fit_cached("y ~ tc(a) subject to fit(a=6) <= 2"), NEW)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_flat_fit_is_affine():
    expression, actual, expected = evaluate_expression(fit_cached("y ~ tc(a, decreasing) + b"), NEW)
    assert expression.is_affine()
    np.testing.assert_allclose(actual, expected)


def test_a_variable_is_never_missing():
    res = fit_cached("y ~ tc(gappy) + b", missing="indicator")
    _, actual, expected = evaluate_expression(res, NEW.dropna(), variable_names=["gappy"])
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_an_even_power_takes_negative_values():
    x = cp.Variable()
    res = sf.fit("y ~ I(x ** 6)", {"x": [-1, 0, 1, 2], "y": [1, 0, 1, 64]})
    problem = cp.Problem(cp.Minimize(res.to_expression(x=x)), [x <= -1])
    assert problem.solve(cp.CLARABEL) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("exponent", [0.0004, -0.0004, 0.9996, 1.0004, 0.31831, 0.5, 2.0])
def test_an_exponent_is_not_rounded(exponent):
    # The derivative of this concave function is zero at x = 4.
    grid = np.linspace(1, 9, 50)
    response = (grid**exponent / exponent - 4 ** (exponent - 1) * grid) / (1 - exponent)
    result = sf.fit(f"y ~ I(x ** {exponent}) + x", {"x": grid, "y": response})
    x = cp.Variable(bounds=[1, 9])
    # The objective is about 1 / exponent, so the default relative gap leaves x imprecise.
    problem = cp.Problem(cp.Maximize(result.to_expression(x=x)))
    problem.solve(cp.CLARABEL, tol_gap_rel=1e-10, tol_gap_abs=1e-10, tol_feas=1e-10)
    assert x.value == pytest.approx(4, abs=0.01)


@pytest.mark.parametrize(("direction", "x"), [("increasing", [1, 2, 3]), ("decreasing", [3, 2, 1])])
def test_a_jump_at_the_end_of_the_range_is_rejected(direction, x):
    res = sf.fit(f"y ~ em(x, {direction}, smooth=none)", {"x": x, "y": [0, 0, 1]})
    with pytest.raises(sf.ConfigError, match=r"because of em\(x"):
        res.to_expression(x=cp.Variable())


def test_the_optimum_is_the_best_point_of_a_grid():
    res, (a, b) = fit_cached("y ~ joint(a, b)"), cp.Variable(2, bounds=[1, 3])
    best = cp.Problem(cp.Maximize(res.to_expression(1e-5, a=a, b=b)), [a + b == 4]).solve(
        cp.CLARABEL
    )
    grid = np.linspace(1, 3, 2001)
    assert best == pytest.approx(res.predict({"a": grid, "b": 4 - grid}).max(), abs=1e-4)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ("tc(a, b)", r"a and b interact in tc\(a, b\)"),
        ("a * b", "because of a:b"),
        ("maxmin(a, b, K=2, L=2)", r"because of maxmin\(a, b"),
        ("em(a, smooth=none)", r"because of em\(a"),
        ("joint(a, c) + maxmin(b, K=2, L=1)", r"not concave.*maxmin.*not convex.*joint"),
        ("cut(a, 3) + b", r"cut\(a, 3\) has no form"),
        ("I(a ** 3)", r"because of I\(a \*\* 3\)"),
    ],
)
def test_the_non_dcp_term_is_named(terms, cause):
    with pytest.raises(sf.ConfigError, match=cause):
        evaluate_expression(fit_cached(f"y ~ {terms}"), NEW)


def test_bad_columns():
    res, x = fit_cached("y ~ a + g"), cp.Variable()
    with pytest.raises(sf.ConfigError, match="value or a CVXPY variable for g"):
        res.to_expression(a=x)
    with pytest.raises(sf.ConfigError, match="no column 'aa'"):
        res.to_expression(aa=x, g="it's")


@pytest.mark.parametrize(
    ("terms", "values", "message"),
    [
        ("a + g", {"g": "new"}, "g has the unseen level 'new'"),
        ("a + log(b)", {"b": -1}, "log(b) is infinite or undefined at b = -1.0"),
        ("a | k:year", {"k": 1, "year": 1800}, "the fixed effects of k:year lack this level"),
    ],
)
def test_an_error_about_a_value_names_no_row(terms, values, message):
    with pytest.raises(sf.DataError) as caught:
        fit_cached(f"y ~ {terms}").to_expression(a=cp.Variable(), **values)
    assert str(caught.value) == message
