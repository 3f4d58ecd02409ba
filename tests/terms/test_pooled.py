"""``by=g, pooled``: a common curve, and a shrunk curve of the same shape for each level."""

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.estimation import pipeline
from tests.benchmarks.models_pooled import GRID, TRUTHS, simulate_curves
from tests.export.test_sql import assert_agrees

FORMULA = "y ~ spline(x, increasing, by=g, pooled)"
LEVEL_COUNT = 45


@pytest.fixture(scope="module")
def data():
    rows = simulate_curves("dose", LEVEL_COUNT, 8, 0)[0]
    return rows.assign(z=np.random.default_rng(1).uniform(size=len(rows)))


@pytest.fixture(scope="module")
def res(data):
    return sf.fit(FORMULA, data)


@pytest.fixture
def fit_unconstrained_levels(monkeypatch):
    def fit(formula, data):
        with monkeypatch.context() as patch:
            patch.setattr(pipeline, "impose_level_shapes", lambda _, *fit: (*fit, 0.0))
            return sf.fit(formula, data)

    return fit


def predict_curves(res, x, z=0.5):
    """Return each level's curve at ``x``, and then the common curve."""
    levels = np.arange(LEVEL_COUNT + 1)
    new = {"g": np.repeat(levels, len(x)), "x": np.tile(x, len(levels))}
    return res.predict(pd.DataFrame(new).assign(z=z)).to_numpy().reshape(len(levels), -1)


def measure_violation(curves, order, sign, has_mode):
    """Return the largest difference of ``order`` that has the wrong sign for the best mode."""
    differences = sign * np.diff(curves, order)
    if not has_mode:
        return -differences.min()
    before = np.maximum.accumulate(-differences, axis=1)
    after = np.maximum.accumulate(differences[:, ::-1], axis=1)[:, ::-1]
    padded = np.pad(before, ((0, 0), (1, 0))), np.pad(after, ((0, 0), (0, 1)))
    return np.maximum(*padded).min(axis=1).max()


@pytest.mark.parametrize(
    ("term", "order", "sign", "has_mode"),
    [
        ("spline(x, increasing", 1, 1, False),
        ("spline(x, z, increasing=[x]", 1, 1, False),
        ("tc(x, z", 2, -1, False),
        ("tc(x; z, convex, increasing", 2, 1, False),
        ("spline(x, unimodal", 1, 1, True),
        ("spline(x, sigmoid", 2, 1, True),
    ],
)
def test_every_level_keeps_the_shape(data, fit_unconstrained_levels, term, order, sign, has_mode):
    formula, shape = f"y ~ {term}, by=g, pooled)", (order, sign, has_mode)
    x = np.linspace(data.x.min(), data.x.max(), 200) if has_mode else np.linspace(-1, 2, 600)
    res = sf.fit(formula, data)
    assert res.certificate.optimal
    for z in (0.01, 0.99):
        assert measure_violation(predict_curves(res, x, z), *shape) < 1e-9
    assert (
        measure_violation(predict_curves(fit_unconstrained_levels(formula, data), x), *shape) > 1e-6
    )
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, atol=1e-12)


def test_a_level_is_the_constrained_posterior_mode(data, fit_unconstrained_levels):
    formula = "y ~ spline(x, concave, knots=5, by=g, pooled)"
    res = sf.fit(formula, data)
    design, (estimate,) = res.state.design, res.state.predictor.random
    x = np.linspace(data.x.min(), data.x.max(), 400)
    common, *levels = np.roll(predict_curves(res, x), 1, axis=0)
    unconstrained = predict_curves(fit_unconstrained_levels(formula, data), x)[:-1]
    level = int(np.abs(levels - unconstrained).max(axis=1).argmax())
    rows = data[data.g == level]

    def build_columns(values):
        inputs = design.build_inputs(design.read_table({"x": values, "g": 0 * values}))
        return estimate.build_columns(len(values), inputs.slopes[0])

    effects, columns = cp.Variable(estimate.width), build_columns(rows.x.to_numpy())
    residual = (rows.y - res.predict(rows.assign(g=-1))).to_numpy()
    penalties = res.state.fit.smooth.model.random.penalties
    objective = cp.sum_squares(residual - columns @ effects) + penalties @ effects**2
    curve = common + build_columns(x) @ effects
    cp.Problem(cp.Minimize(objective), [cp.diff(curve, 2) * len(x) ** 2 <= 0]).solve(cp.CLARABEL)
    assert np.abs(levels[level] - unconstrained[level]).max() > 0.03
    np.testing.assert_allclose(levels[level], curve.value, atol=1e-3)


@pytest.mark.parametrize("truth", ["dose", "peak"])
def test_pooling_has_the_least_error_and_its_bands_cover(truth):
    (data, new), shape = simulate_curves(truth, 40, 8, 1), TRUTHS[truth][0]
    bands = (
        sf.fit(f"y ~ spline(x, {shape}, by=g, pooled)", data).get_prediction(new).summary_frame()
    )
    for rhs in (f"spline(x, {shape}, by=g, knots=2)", f"spline(x, {shape}) + re(g)"):
        other_error = np.mean((sf.fit(f"y ~ {rhs}", data).predict(new) - new["mean"]) ** 2)
        assert np.mean((bands["mean"] - new["mean"]) ** 2) < other_error
    assert 0.92 < new["mean"].between(bands.mean_ci_lower, bands.mean_ci_upper).mean() < 0.98


def test_the_certificate_is_conditional_only_if_a_level_was_projected(data, res, tmp_path):
    res.save(tmp_path / "model.json")
    assert sf.load(tmp_path / "model.json").certificate.status == "optimal for these common terms"
    steep = data.assign(y=data.y + 20 * data.x)
    assert sf.fit(FORMULA, steep).certificate.status == "optimal"


def test_the_groups_test_ignores_intercepts_and_other_terms(data):
    shifted = data.assign(y=data.y + np.random.default_rng(0).normal(size=LEVEL_COUNT)[data.g])
    res = sf.fit(f"{FORMULA} + spline(z, by=g, pooled)", shifted)
    assert res.test("groups").pvalue < 0.01
    assert res.test("groups", "spline(z, by=g, pooled)").pvalue > 0.05


def test_an_unseen_level_gets_the_common_curve(res):
    terms = res.predict_terms({"x": GRID, "g": 0 * GRID})
    common = terms.drop(columns="deviations(g)").sum(axis=1)
    np.testing.assert_allclose(predict_curves(res, GRID)[-1], common, atol=1e-12)


def test_the_table_has_each_mean_deviation(res, data):
    curves = predict_curves(res, data.x.to_numpy())
    np.testing.assert_allclose(res.terms[1].table.effect, (curves[:-1] - curves[-1]).mean(axis=1))


def test_the_fit_does_not_depend_on_units(res, data):
    rescaled = sf.fit(FORMULA, data.assign(x=1e3 * data.x + 5, y=1e-3 * data.y))
    np.testing.assert_allclose(1e3 * rescaled.fittedvalues, res.fittedvalues, atol=1e-5)


def test_margins_are_the_slopes_of_the_levels(res, data):
    interior = data.x.between(0.01, 0.99)
    slopes = (res.predict(data.assign(x=data.x + 1e-6)) - res.predict(data)) / 1e-6
    effects = res.margins("x", average=False).effect
    np.testing.assert_allclose(effects[interior], slopes[interior], atol=1e-4)


def test_shapley_values_split_a_deviation_between_covariate_and_level(res, data):
    values, terms = res.predict_terms(by="column"), res.predict_terms()
    means = res.terms[1].table.effect.to_numpy()[data.g]
    expected = terms.iloc[:, 1] + (terms["deviations(g)"] - means) / 2
    assert np.ptp(values.x - expected) < 1e-9


def test_the_expression_of_a_level_is_its_curve():
    data = simulate_curves("peak", 10, 12, 0)[0]
    res, x = sf.fit("y ~ tc(x, by=g, pooled)", data), cp.Variable()
    problem = cp.Problem(cp.Maximize(res.to_expression(1e-4, x=x, g=3)))
    expected = res.predict({"x": np.linspace(0, 1, 500), "g": np.full(500, 3)}).max()
    assert problem.solve() == pytest.approx(expected, abs=1e-3)


def test_precise_levels_that_differ_only_in_height_are_recovered():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(size=240), np.arange(240) % 20
    mean = rng.lognormal(0, 0.5, 20)[g] * np.sqrt(x)
    data = {"x": x, "g": g, "y": mean + rng.normal(0, 0.01, len(x))}
    res = sf.fit("y ~ spline(x, increasing, concave, by=g, pooled)", data)
    assert np.sqrt(np.mean((res.fittedvalues - mean) ** 2)) < 0.01  # the noise


def test_a_level_can_be_flat_where_the_common_curve_is_steep():
    rng = np.random.default_rng(0)
    x, g = rng.uniform(size=1_200), np.arange(1_200) % 40
    y = (g % 2) / (1 + np.exp(40 * (0.5 - x))) + rng.normal(0, 0.05, len(x))
    res = sf.fit(FORMULA, {"x": x, "g": g, "y": y})
    assert np.sqrt(np.mean(res.fittedvalues[g % 2 == 0] ** 2)) < 0.025  # half the noise


def test_crossings_have_a_row_for_each_level(res):
    table = res.crossings("x", 0.5)
    assert table["by g"].tolist() == list(range(LEVEL_COUNT))
    rising = table[table.kind == "rising"]
    np.testing.assert_allclose(res.predict({"x": rising["at"], "g": rising["by g"]}), 0.5)
    interior = rising[rising.ci_lower > 0.1]
    bands = res.get_prediction({"x": interior.ci_lower, "g": interior["by g"]}).summary_frame()
    np.testing.assert_allclose(bands.mean_ci_upper, 0.5, atol=2e-3)
    assert res.crossings("x", 0.5, at={"g": 3})["at"].item() == pytest.approx(table["at"][3])
    common = res.crossings("x", 0.5, at={"g": -1})["at"]
    assert res.predict({"x": common, "g": [-1]}).item() == pytest.approx(0.5)


def test_turning_points_have_a_row_for_each_level():
    data = simulate_curves("peak", 10, 12, 0)[0]
    res = sf.fit("y ~ tc(x, by=g, pooled)", data)
    table, x = res.turning_points(), np.linspace(0, 1, 1001)
    expected = [x[res.predict({"x": x, "g": 0 * x + level}).argmax()] for level in range(10)]
    np.testing.assert_allclose(table["at"], expected, atol=1e-3)
    assert (table.ci_lower < table["at"]).all() and (table["at"] < table.ci_upper).all()


@pytest.mark.parametrize(
    "rhs",
    [
        "tc(x, by=g, pooled) + spline(z, increasing, by=g, pooled)",
        "spline(cyclic(x, 1), by=g, pooled) + z",
    ],
)
def test_saved_models_and_sql_agree(data, rhs, tmp_path):
    res, new = sf.fit(f"y ~ {rhs}", data[data.g < 6]), data[::7].assign(x=lambda d: 3 * d.x - 1)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    frames = (fit.get_prediction(new).summary_frame() for fit in (loaded, res))
    pd.testing.assert_frame_equal(*frames)
    assert_agrees(loaded, new)


def test_the_plot_draws_a_bounded_number_of_levels(res):
    figure = res.plot(scale="response")
    (axes,) = figure.axes
    lines = [line for line in axes.lines if line.get_linewidth() < 1]
    curves = predict_curves(res, lines[0].get_xdata())
    assert [text.get_text().strip() for text in axes.get_legend().get_texts()] == [
        "common curve",
        "40 of 45 levels of g",
    ]
    assert all(np.abs(curves - line.get_ydata()).max(axis=1).min() < 1e-9 for line in lines)
    plt.close(figure)


def test_a_column_named_pooled_remains_a_covariate():
    assert len(sf.parse("y ~ spline(x, pooled, by=g)").terms[0].x) == 2


@pytest.mark.parametrize(
    ("rhs", "options", "message"),
    [
        ("spline(x, pooled)", {}, "it follows by="),
        ("spline(x, by=g, pooled=1)", {}, "takes no value"),
        ("em(x, by=g, pooled)", {}, "no option 'pooled'"),
        ("tc(x, V=1, by=g, pooled)", {}, "needs a smooth term"),
        ("spline(x, C(z > 0.5), by=g, pooled)", {}, "has a factor"),
        ("spline(x, by=g, pooled, knots=50)", {}, "the limit is 40"),
        ("spline(x, by=g, pooled) + re(g)", {}, "includes a random intercept"),
        ("spline(x, by=g, pooled) subject to fit >= 0", {}, "keep only the term's shape"),
        ("spline(x, by=g, pooled)", {"loss": "quantile(0.2, 0.8)"}, "one quantile at a time"),
    ],
)
def test_errors_name_the_cause(data, rhs, options, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(f"y ~ {rhs}", data, **options)
