"""Constraints hold between observations and match dense references; unverifiable ones raise."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit
from sklearn.model_selection import GridSearchCV

import shapeform as sf
from shapeform.cli import main
from shapeform.constraints.oracle import bernstein


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 200
    x, z = rng.uniform(0.1, 4, n), rng.uniform(1, 3, n)
    y = 1.3 * np.maximum(2 - x, 0) + 0.1 * z - 0.2 + 0.3 * rng.normal(size=n)
    others = {"g": rng.choice(list("abc"), n), "firm": rng.integers(0, 8, n), "w": rng.random(n)}
    counts = {"count": rng.poisson(np.exp(y)), "yes": 1.0 * (y + rng.logistic(size=n) > 0)}
    return pd.DataFrame({"x": x, "z": z, "y": y, "cost": np.exp(y), **others, **counts})


@pytest.fixture(scope="module")
def random_points(data):
    rng, n = np.random.default_rng(1), 100_000
    numbers = {name: rng.uniform(data[name].min(), data[name].max(), n) for name in "xzw"}
    return pd.DataFrame(numbers | {name: rng.choice(data[name], n) for name in ("g", "firm")})


def predict_unclipped(res, new):
    """Return the sum of the terms, which unlike ``predict`` is not clipped to constant bounds."""
    return res.predict_terms(new).sum(axis=1).to_numpy()


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("y ~ tc(x, convex) + z", "squared"),
        ("y ~ spline(x, z)", "squared"),
        ("y ~ spline(log(x), by=g)", "squared"),
        ("y ~ spline(x, ushaped)", "squared"),
        ("y ~ tc(x, convex, decreasing, smooth=none)", "squared"),
        ("y ~ tc(x, convex, V=cv, knots=8)", "squared"),
        ("y ~ em(x, z, decreasing, smooth=none, knots=5)", "squared"),
        ("y ~ mars(x, z, V=20, knots=4)", "squared"),
        ("y ~ hk(x, V=5, knots=10)", "squared"),
        ("y ~ hk(x, z, V=4)", "squared"),
        ("y ~ tc(x, z, convex, smooth=none)", "squared"),
        ("y ~ maxmin(x, pieces=3) + z", "squared"),
        ("y ~ maxmin(log(x), K=2, L=1, by=g)", "squared"),
        ("count ~ maxmin(x, pieces=2)", "poisson"),
        ("y ~ axial(x, z, convex)", "squared"),
        ("y ~ bs(x, df=6) + cr(z, df=4) + cut(w, 3) + abs(w - 0.5)", "squared"),
        ("y ~ poly(x, 3) * g + lin(z, increasing)", "squared"),
        ("y ~ spline(x) + C((x > 1) + (x > 3))", "squared"),
        ("y ~ spline(x, by=1 * (x > 1.5))", "squared"),
        ("y ~ spline(x) | firm", "squared"),
        ("y ~ spline(x) + re(firm)", "squared"),
        ("y ~ spline(x)", "quantile(0.3)"),
        ("y ~ tc(x, convex, V=9, knots=8)", "quantile(0.5)"),
        ("count ~ spline(x) + g", "poisson"),
        ("yes ~ spline(x, decreasing)", "binomial"),
        ("cost ~ spline(x)", "gamma"),
    ],
)
def test_a_lower_bound_holds_between_observations(formula, loss, data, random_points, monkeypatch):
    # The bound holds at any breakpoints, so their search need not converge.
    monkeypatch.setattr("shapeform.selection.breakpoint_search._MAX_EVALUATIONS", 12)
    res = sf.fit(f"{formula} subject to fit >= 0.3", data, loss=loss)
    response_scale = 1 if loss in ("poisson", "binomial", "gamma") else data.y.std()
    assert -1e-7 * response_scale < predict_unclipped(res, random_points).min() - 0.3 < 0.02


@pytest.mark.parametrize("terms", ["tc(x, convex)", "spline(log(x)) + x:z", "spline(x, z)"])
def test_slopes_and_bounds_survive_saving(terms, data, random_points, tmp_path):
    res = sf.fit(f"y ~ {terms} subject to slope(x) >= -0.5, 0.1 <= fit <= 1.5", data)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    shifted = random_points.assign(x=np.minimum(random_points.x + 0.01, data.x.max()))
    slopes = (predict_unclipped(loaded, shifted) - predict_unclipped(loaded, random_points)) / (
        shifted.x - random_points.x
    )
    assert slopes.min() == pytest.approx(-0.5, abs=1e-3)
    assert slopes.min() > -0.5 - 1e-7
    distant_points = pd.DataFrame({"x": [1e-3, 50, 1e-3, 50], "z": [-40, -40, 40, 40]})
    assert loaded.predict(distant_points).between(0.1, 1.5).all()
    np.testing.assert_allclose(loaded.predict(distant_points), res.predict(distant_points))


def test_bounds_clip_the_fit_and_not_its_offset(data):
    res = sf.fit("y ~ x subject to fit >= 0", data, offset="w")
    assert res.predict({"x": [100.0], "w": [-2.0]}).tolist() == [-2]


def test_a_convex_fit_agrees_with_a_dense_program(data):
    subset = data.head(40).sort_values("x")
    formula = "y ~ tc(x, convex, decreasing, smooth=none) subject to fit >= 0.1, slope(x) >= -0.9"
    values = cp.Variable(len(subset))
    slopes = cp.diff(values) / np.diff(subset.x)
    constraints = [cp.diff(slopes) >= 0, slopes <= 0, slopes >= -0.9, values >= 0.1]
    cp.Problem(cp.Minimize(cp.sum_squares(subset.y.to_numpy() - values)), constraints).solve(
        cp.CLARABEL
    )
    np.testing.assert_allclose(sf.fit(formula, subset).fittedvalues, values.value, atol=1e-5)


def test_a_poisson_cubic_agrees_with_a_dense_program(data):
    b, grid = cp.Variable(4), np.linspace(data.x.min(), data.x.max(), 400)
    linear = np.vander(data.x / 2 - 1, 4) @ b
    loss = cp.sum(cp.exp(linear)) - data["count"].to_numpy() @ linear
    cp.Problem(cp.Minimize(loss / len(data)), [np.vander(grid / 2 - 1, 4) @ b >= 0.2]).solve(
        cp.CLARABEL
    )
    res = sf.fit("count ~ x + I(x**2) + I(x**3) subject to fit >= 0.2", data, loss="poisson")
    np.testing.assert_allclose(np.log(res.fittedvalues), linear.value, atol=1e-3)


def test_restricted_coefficients_are_those_of_the_substituted_model(data):
    res = sf.fit("y ~ log(x) + log(z) subject to coef(log(x)) + coef(log(z)) == 1", data)
    reference = sf.fit("I(y - log(z)) ~ log(x / z)", data).params.to_numpy()
    np.testing.assert_allclose(res.params, [*reference, 1 - reference[1]], atol=1e-9)


def test_a_coefficient_is_the_one_in_params(data):
    conditions = "coef(x) == -1, coef('g[T.b]') >= 0.5"
    res = sf.fit(f"y ~ x + I(x**2) + g + tc(z, smooth=none) subject to {conditions}", data)
    np.testing.assert_allclose(res.params[["x", "g[T.b]"]], [-1, 0.5], atol=1e-9)


def test_a_known_point_may_lie_beyond_the_data(data, random_points):
    res = sf.fit("y ~ spline(x, z, decreasing=[x]) subject to fit(x=0) == 2.5", data)
    np.testing.assert_allclose(
        res.predict(random_points.assign(x=0)), 2.5, atol=1e-7 * data.y.std()
    )


def test_groups_are_ordered_over_a_range(data, random_points):
    condition = "fit(g='a') >= fit(g='b') + 0.3 for x in [2, 3]"
    res = sf.fit(f"y ~ spline(x, by=g) | firm subject to {condition}", data)
    differences = res.predict(random_points.assign(g="a")) - res.predict(
        random_points.assign(g="b")
    )
    assert 0.3 - 1e-7 * data.y.std() < differences[random_points.x.between(2, 3)].min() < 0.301
    assert differences.min() < 0.25


@pytest.mark.parametrize(("response", "loss"), [("y", "squared"), ("count", "poisson")])
def test_absorbed_effects_agree_with_dummies_under_a_condition(response, loss, data):
    terms, conditions = "poly(x, 3) + z", "subject to slope(x) >= -0.5, coef(z) == 0.4"
    absorbed = sf.fit(f"{response} ~ {terms} | firm {conditions}", data, loss=loss)
    dummies = sf.fit(f"{response} ~ {terms} + C(firm) {conditions}", data, loss=loss)
    np.testing.assert_allclose(absorbed.fittedvalues, dummies.fittedvalues, atol=1e-4)


def test_the_mode_moves_into_the_feasible_region(data):
    res = sf.fit("y ~ spline(x, unimodal) subject to fit(x=3) >= fit(x=2) + 0.1", data)
    values = res.predict({"x": np.linspace(0.2, 2, 50)})
    assert np.diff(values).min() > -1e-7


@pytest.mark.parametrize("terms", ["tc(x, convex) + g", "em(x, decreasing, smooth=none)"])
def test_an_inactive_constraint_preserves_the_fit(terms, data):
    model = sf.Model(f"y ~ {terms} subject to fit >= -9", data)
    assert model.fit().fittedvalues.equals(sf.fit(f"y ~ {terms}", data).fittedvalues)
    assert [status.is_active for status in model._estimates[0].conditions] == [False]
    assert "subject to fit >= -9" in model.explain()


def test_the_bound_on_a_polynomial_is_its_maximum():
    u, v = np.meshgrid(
        bernstein.get_chebyshev_points(2), bernstein.get_chebyshev_points(3), indexing="ij"
    )
    values = 1 - (u - 0.3) ** 2 - (v - 0.6) ** 2 * (1 + v)
    maxima, maximizers, bound = bernstein.maximize_polynomials(
        bernstein.compute_coefficients(values[None]), 1e-9
    )
    assert 1 - 1e-9 <= maxima[0] <= 1 <= bound <= 1 + 1e-9
    np.testing.assert_allclose(maximizers, [[0.3, 0.6]], atol=1e-4)


def test_the_text_parses_back():
    graph = sf.parse(
        "y ~ `a b` + subject + for subject to 0<=fit(`a b`=-1)/2<=log(3) for for in [1,2], "
        "slope(subject) == 2*coef(for)"
    )
    assert len(graph.constraints) == 3
    assert sf.parse(graph.text) == sf.parse(str(graph)) == graph


def test_constraints_work_in_scikit_learn_and_the_command_line(data, tmp_path, capsys):
    formulas = [f"spline(x) subject to fit >= {lower_bound}" for lower_bound in (0.3, 0.9)]
    search = GridSearchCV(sf.ShapeRegressor(formulas[0]), {"formula": formulas}, cv=2)
    assert search.fit(data[["x"]], data.y).predict(data[["x"]]).min() == pytest.approx(0.3)
    data.to_csv(tmp_path / "data.csv", index=False)
    main(["fit", "y ~ x + g subject to fit(x=0, g='a') == 7.25", str(tmp_path / "data.csv")])
    assert "7.25" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("formula", "message", "underlined"),
    [
        ("x subject to fit(age=1) >= 0", "no term reads a column 'age'", "age=1"),
        ("g subject to fit(g='d') >= 0", "no level 'd'", "g='d'"),
        ("x subject to fit(x='a') >= 0", "takes numbers", "x='a'"),
        ("x subject to coef(z) >= 0", "no coefficient 'z'", "z"),
        ("x subject to fit * fit(x=1) >= 0", "must be linear", "fit * fit(x=1)"),
        ("x subject to fit / 0 >= 0", "undefined", "fit / 0"),
        ("g subject to slope(g) >= 0", "is a factor", "g"),
        ("x subject to fit > 0", "takes <=, >= or ==", "fit > 0"),
        ("x subject to fit", "compares two sides", "fit"),
        ("x subject to 1 >= 0", "does not depend", "1 >= 0"),
        ("x subject to fit >= 0 for x in [3, 1]", "lower one first", "[3, 1]"),
        ("x | firm subject to fit(firm=1) >= 0", "absorbed", "firm=1"),
        ("x | firm subject to fit(x=1) == 0", "erase", "fit(x=1) == 0"),
        ("log(x) subject to fit(x=0) == 0", "undefined in its range", "fit(x=0) == 0"),
        ("cut(x, 3) subject to slope(x) <= 0", "jumps", "slope(x) <= 0"),
        ("spline(x / z) subject to fit >= 0", "x and z at once", "fit >= 0"),
        ("tc(x; z * w) subject to fit >= 0", "at once", "fit >= 0"),
        ("joint(x, z) subject to fit >= 0", "slanted", "fit >= 0"),
        ("axial(x, z, smooth=none) subject to fit >= 0", "no fixed columns", "fit >= 0"),
        ("tc(x, z, knots=all, smooth=none) subject to fit >= 0", "fewer knots", "fit >= 0"),
        ("x + g subject to slope(x) >= 1, coef(x) == 0", "conflict", "coef(x) == 0"),
        ("tc(x, decreasing) subject to slope(x) >= 1", "cannot hold", "slope(x) >= 1"),
        ("tc(x, decreasing, V=5) subject to slope(x) >= 1", "cannot hold", "slope(x) >= 1"),
        (
            "spline(x, unimodal) subject to fit(x=1) == 1, fit(x=2) == 0, fit(x=3) == 1",
            "conflict",
            "fit(x=3) == 1",
        ),
    ],
)
def test_errors_underline_the_source_span(formula, message, underlined, data):
    with pytest.raises(sf.FormulaError, match=message) as caught:
        sf.fit(f"y ~ {formula}", data)
    span = caught.value.span
    assert span.source[span.start : span.end] == underlined


def test_a_lower_bound_over_too_many_effects_is_rejected(data):
    panel = pd.concat([data] * 6, ignore_index=True).assign(firm=np.arange(1_200) // 2)
    with pytest.raises(sf.FormulaError, match="600 levels"):
        sf.fit("y ~ x | firm subject to fit >= 0", panel)


def test_infeasibility_error_names_an_irreducible_subset(data):
    conditions = "fit <= 9, fit(x=1) <= 0, slope(x) >= -5, fit(x=2) >= 1"
    with pytest.raises(sf.FormulaError, match=r"^fit\(x=1\) <= 0 and fit\(x=2\) >= 1 conflict"):
        sf.fit(f"y ~ tc(x, decreasing) subject to {conditions}", data)


@pytest.mark.parametrize(
    ("term", "condition"),
    [
        ("spline(x)", "fit >= -50 for x in [-3, 9]"),
        ("tc(x, z, convex, smooth=none)", "fit >= -50"),
        ("maxmin(x, pieces=3)", "slope(x) >= -50"),
    ],
)
def test_an_inactive_constraint_preserves_the_term_form(term, condition, data, random_points):
    unconstrained, constrained = (
        sf.fit(f"y ~ {term}{suffix}", data) for suffix in ("", f" subject to {condition}")
    )
    np.testing.assert_array_equal(
        constrained.predict(random_points), unconstrained.predict(random_points)
    )


def test_a_spline_of_many_covariates_takes_a_range(data, random_points):
    def add_covariates(frame):
        return frame.assign(u=frame.w**2 * frame.z, v=np.sin(9 * frame.w))

    res = sf.fit("y ~ spline(x, z, w, u, v, s=1) subject to slope(x) >= -0.5", add_covariates(data))
    line = (
        add_covariates(random_points).head(1).iloc[[0] * 500].assign(x=np.linspace(0.2, 3.9, 500))
    )
    assert (res.predict(line).diff() / line.x.diff()).min() == pytest.approx(-0.5, abs=1e-5)


def test_a_broken_line_through_the_origin_has_the_errors_of_nonlinear_least_squares():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 4, 300)

    def evaluate_line(x, first, second, knot):
        return first * np.minimum(x, knot) + second * np.maximum(x - knot, 0)

    y = evaluate_line(x, 1, -1, 2) + rng.normal(0, 0.1, 300)
    formula = "y ~ maxmin(x, pieces=2) subject to fit(x=0) == 0"
    res = sf.fit(formula, {"x": x, "y": y}, cov_type="classical")
    estimates, covariance = curve_fit(evaluate_line, x, y, [1, -1, 2])
    table, std_errors = res.terms[0].table, np.sqrt(covariance.diagonal())
    np.testing.assert_allclose(res.fittedvalues, evaluate_line(x, *estimates), atol=5e-3)
    np.testing.assert_allclose([*table.slope_std_err, table.to_std_err[0]], std_errors, rtol=0.03)


def test_the_smallest_infeasible_subset_is_reported(data):
    chain = "fit(x=1) <= fit(x=2), fit(x=2) <= fit(x=3), fit(x=3) <= fit(x=1) - 1"
    with pytest.raises(sf.FormulaError, match=r"^fit >= -9 and fit\(x=2.5\) <= -10 conflict"):
        sf.fit(f"y ~ spline(x) subject to {chain}, fit >= -9, fit(x=2.5) <= -10", data)


def test_an_upper_bound_on_many_steps_clips_the_unconstrained_fit():
    x = np.linspace(0, 1, 700)
    res = sf.fit("y ~ em(x, smooth=none, knots=700) subject to fit <= 0.9", {"x": x, "y": x})
    np.testing.assert_allclose(predict_unclipped(res, {"x": x}), np.minimum(x, 0.9), atol=1e-6)


def test_maxmin_infeasibility_error_mentions_the_fixed_segments(data):
    with pytest.raises(sf.FormulaError, match="pieces that the data alone give"):
        sf.fit("y ~ maxmin(x) subject to fit(x=1) == 0, fit(x=1.1) == 1, fit(x=1.2) == 0", data)
