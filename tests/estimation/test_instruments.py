from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pyfixest
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.arrays import to_dense
from shapeform.cli import main
from shapeform.estimation import pipeline
from shapeform.estimator import ShapeClassifier, ShapeRegressor
from tests.benchmarks.instruments import compute_demand_curve, simulate_demand


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    d = pd.DataFrame(rng.normal(size=(400, 5)), columns=["x", "z", "v", "u", "junk"])
    d["g"], d["w"] = rng.integers(25, size=400), rng.uniform(0.5, 2, 400)
    d["p"] = d.z + d.v + d.u + d.g / 10 + rng.normal(size=400)
    d["q"] = d.z + d.v + rng.normal(size=400)
    return d.assign(y=d.x - d.p + d.u + d.g / 5)


@pytest.mark.pairwise
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("effects", ["", "| g"])
@pytest.mark.parametrize(
    ("options", "vcov"),
    [
        ({"cov_type": "classical"}, "iid"),
        ({"cov_type": "HC1"}, "HC1"),
        ({"cluster": "g"}, {"CRV1": "g"}),
    ],
)
def test_linear_models_agree_with_pyfixest(data, weights, effects, options, vcov):
    formula = f"y ~ x {effects} | p ~ z + v"
    res = sf.fit(formula, data, weights, **options)
    reference_fit = pyfixest.feols(formula, data, vcov=vcov, weights=weights)
    assert np.allclose(res.params, reference_fit.coef()[res.params.index])
    assert np.allclose(res.bse, reference_fit.se()[res.params.index])
    assert np.allclose(res.pvalues, reference_fit.pvalue()[res.params.index])


def test_diagnostics_are_the_first_stage_f_and_basmanns(data):
    res = sf.fit("y ~ x | p ~ z + v", data)
    first_stage_f = smf.ols("p ~ x + z + v", data).fit().f_test("z = 0, v = 0").fvalue
    auxiliary_fit = smf.ols("e ~ x + z + v", data.assign(e=res.resid)).fit()
    assert res.instruments.strength["p"] == pytest.approx(first_stage_f)
    assert res.instruments.overidentification.statistic == pytest.approx(
        auxiliary_fit.ess / auxiliary_fit.scale
    )
    assert "weak" not in str(res.summary())
    assert "weak" in str(sf.fit("y ~ x | p ~ junk", data).summary())
    assert "weak" in str(sf.fit("y ~ x | p + q ~ z + v", data).summary())  # collinear first stages
    assert "disagree" in str(sf.fit("y ~ x | p ~ z + u", data).summary())


@pytest.mark.parametrize("term", ["spline(p, decreasing)", "tc(p, convex)"])
def test_a_curve_is_recovered_with_its_shape(term):
    data, grid = (
        simulate_demand(np.random.default_rng(1), 4000, 1.0),
        {"p": np.linspace(-1.5, 1.5, 50)},
    )
    res, baseline = sf.fit(f"y ~ 1 | {term} ~ z", data), sf.fit(f"y ~ {term}", data)
    errors = [
        np.mean((result.predict(grid) - compute_demand_curve(grid["p"])) ** 2)
        for result in (res, baseline)
    ]
    assert errors[0] < errors[1] / 10
    extrapolated = res.predict({"p": np.linspace(-9, 9, 200)})
    assert (
        (np.diff(extrapolated) <= 1e-9).all()
        if "spline" in term
        else (np.diff(extrapolated, 2) >= -1e-9).all()
    )


@pytest.mark.parametrize(
    "rhs",
    ["x | g | p", "spline(x) | p", "x | g | spline(p, decreasing)", "x | spline(p, by=(g > 9))"],
)
def test_a_saved_model_needs_no_instruments(data, rhs, tmp_path):
    res = sf.fit(f"y ~ {rhs} ~ z + v", data, "w", cluster="g")
    res.save(tmp_path / "model.json")
    loaded, new = sf.load(tmp_path / "model.json"), data[["x", "g", "p"]]
    assert str(loaded.summary()) == str(res.summary())
    assert np.allclose(loaded.predict(new), res.fittedvalues)
    assert loaded.get_prediction(new).summary_frame().obs_ci_lower.isna().all()
    slope = res.margins("p").iloc[0]
    assert slope.ci_lower < -1 < slope.ci_upper


@pytest.mark.parametrize(
    ("rhs", "options", "cause"),
    [
        ("x | p + q ~ z", {}, "too few instruments"),
        ("x | p ~ x", {}, "too few instruments"),
        ("x | spline(p) ~ (z > 0)", {}, "too few instruments"),
        ("x | p + I(2 * p) ~ z + v", {}, "cannot identify"),
        ("x | p ~ p", {}, "no instrument"),
        ("x:p | p ~ z", {}, "exogenous terms read"),
        ("x | p ~ spline(z)", {}, "ordinary terms"),
        ("x | tc(p, V=cv) ~ z", {}, "only linear and smooth"),
        ("x | tc(p, smooth=none) ~ z", {}, "only linear and smooth"),
        ("x | maxmin(p) ~ z", {}, "only linear and smooth"),
        ("x | spline(p, unimodal) ~ z", {}, "turning point"),
        ("x | spline(p, q) ~ z + v", {}, "one covariate"),
        ("re(g) | p ~ z", {}, "fixed effects"),
        ("x | spline(p, by=(g > 9)) ~ I(z * (g > 9))", {}, "its own rows"),
        ("spline(p, x) | spline(p, by=(g > 9)) ~ z", {}, "exogenous terms read"),
        ("x | p ~ z", {"loss": "quantile(0.5)"}, "squared loss"),
        ("x | p ~ z", {"cov_type": "HC3"}, "HC3"),
        ("x | p ~ z", {"missing": "indicator"}, "indicator"),
    ],
)
def test_unsupported_instrument_models_are_rejected(data, rhs, options, cause):
    with pytest.raises(sf.ShapeformError, match=cause):
        sf.fit(f"y ~ {rhs}", data, **options)


def test_term_tests_and_cvxpy_export_are_rejected(data):
    model = sf.Model("y ~ x | spline(p) ~ z", data)
    for call in (model.to_cvxpy, model.fit().test):
        with pytest.raises(sf.ConfigError, match="instruments"):
            call()


def test_few_clusters_do_not_inflate_instrument_strength(data):
    res = sf.fit("y ~ x | spline(p) ~ junk", data, cluster=np.arange(len(data)) % 11)
    assert res.instruments.strength["spline(p)"] < 3


def test_two_endogenous_columns_match_closed_form_2sls(data):
    res = sf.fit("y ~ x | p + q ~ z + v + g", data)
    X, Z = (data.assign(one=1)[["one", *names]].to_numpy() for names in ("xpq", "xzvg"))
    projected = Z @ np.linalg.lstsq(Z, X, rcond=None)[0]
    inverse = np.linalg.inv(projected.T @ projected)
    b = inverse @ projected.T @ data.y.to_numpy()
    noise_variance = np.sum((data.y - X @ b) ** 2) / (len(X) - 4)
    assert np.allclose(res.params, b)
    assert np.allclose(res.cov_params(), noise_variance * inverse)


@pytest.mark.parametrize("term", ["spline(x, v)", "tc(x, v)", "spline(x, by=(g > 9))"])
def test_a_smooth_control_is_no_instrument(data, term):
    """The coefficient equals that of 2SLS with all the term's columns as controls."""
    res = sf.fit(f"y ~ {term} | p ~ z", data)
    controls = res.state.unconstrained_model.model_matrix.build_model_matrix(
        res.state.sample.inputs
    )
    controls = to_dense(controls)[np.argsort(res.state.sample.position)]
    controls = np.delete(controls, 1, axis=1)  # p itself
    z = data.z - controls @ np.linalg.lstsq(controls, data.z, rcond=1e-11)[0]
    assert res.params["p"] == pytest.approx(z @ data.y / (z @ data.p), rel=1e-5)


def test_a_control_inherits_the_error_of_the_endogenous_term(data):
    """The true curve is a line, whose error two-stage least squares gives."""
    data = data.assign(p=data.p + 3 * data.x, y=data.y - 3 * data.x)
    line = sf.fit("y ~ x | p ~ z", data, cov_type="HC1")
    slope = sf.fit("y ~ spline(x) | p ~ z", data).margins("x").iloc[0]
    assert slope.effect == pytest.approx(line.params["x"], abs=line.bse["x"] / 2)
    assert slope.std_err == pytest.approx(line.bse["x"], rel=0.15)


def test_each_level_has_a_separate_endogenous_curve():
    data = pd.DataFrame(simulate_demand(np.random.default_rng(2), 4000, 1.0)).assign(
        g=np.arange(4000) % 2
    )
    data["y"] += data.g * (1 - data.p)
    grid = pd.DataFrame({"p": np.repeat(np.linspace(-1.2, 1.2, 25), 2), "g": [0, 1] * 25})
    truth, term = (
        compute_demand_curve(grid.p) + grid.g * (1 - grid.p),
        "spline(p, decreasing, by=g)",
    )
    res, baseline = sf.fit(f"y ~ 1 | {term} ~ z", data), sf.fit(f"y ~ {term}", data)
    errors = [np.mean((result.predict(grid) - truth) ** 2) for result in (res, baseline)]
    assert errors[0] < errors[1] / 10
    assert len(res.instruments.strength) == 2


def test_an_equality_is_a_merged_column(data):
    constrained = sf.fit(
        "y ~ x | p + q ~ z + v + g subject to coef(p) == coef(q)", data, cov_type="HC1"
    )
    merged = sf.fit("y ~ x | I(p + q) ~ z + v + g", data, cov_type="HC1")
    assert np.allclose(constrained.params[:3], merged.params, atol=1e-6)
    assert np.allclose(constrained.bse[:3], merged.bse)
    unconstrained = sf.fit("y ~ x | p + q ~ z + v + g", data)
    explained = [
        smf.ols("e ~ x + z + v + g", data.assign(e=r.resid)).fit().ess
        for r in (constrained, unconstrained)
    ]
    assert constrained.state.constraint_costs[0].rise == pytest.approx(
        explained[0] - explained[1], rel=1e-4
    )


@pytest.mark.parametrize("control", ["x", "spline(x)"])
def test_conditions_hold_on_the_curve_itself(data, control):
    formula = f"y ~ {control} | spline(p) ~ z + v subject to slope(p) >= -0.8"
    grid = {"p": np.linspace(data.p.min(), data.p.max(), 200), "x": np.zeros(200)}
    res = sf.fit(formula, data)
    slopes = np.diff(res.predict(grid)) / np.diff(grid["p"])
    assert slopes.min() == pytest.approx(-0.8, abs=1e-5)
    assert "Conditions" in str(res.summary())


def test_the_command_line_and_a_study(data, tmp_path):
    formula = "y ~ x | spline(p, decreasing) ~ z + v"
    train, new, model, output_path = (
        str(tmp_path / n) for n in ("d.csv", "n.csv", "m.json", "o.csv")
    )
    data.to_csv(train, index=False)
    data[["x", "p"]].to_csv(new, index=False)
    assert main(["fit", formula, train, "--save", model]) == 0
    assert main(["predict", model, new, "--out", output_path]) == 0
    assert np.allclose(pd.read_csv(output_path).iloc[:, 0], sf.fit(formula, data).fittedvalues)

    config = {"data": {"source": train}, "models": {"iv": formula}, "resampling": {"repeats": 1}}
    study = sf.compare(config, jobs=1)
    train_data, test_data = (data.iloc[rows] for rows in study.splits[0])
    errors = test_data.y - sf.fit(formula, train_data).predict(test_data)
    assert study.scores.score[0] == pytest.approx(np.mean(errors**2))


def test_scikit_learn_takes_instruments_as_columns(data):
    X, expected = data[["z", "x", "p"]], sf.fit("y ~ x | p ~ z", data).fittedvalues
    model = ShapeRegressor("x | p ~ z").fit(X, data.y)
    assert np.allclose(model.predict(X), expected)
    assert np.allclose(model.predict(X[["x", "p"]]), expected)
    on_array = ShapeRegressor("x1 | x2 ~ x0").fit(X.to_numpy(), data.y)
    assert np.allclose(on_array.predict(X.to_numpy()), expected)
    with pytest.raises(sf.ConfigError, match="instruments need the squared loss"):
        ShapeClassifier("x | p ~ z").fit(X, data.y > 0)
    with pytest.raises(sf.FormulaError, match="right-hand side"):
        ShapeRegressor("y ~ x | p ~ z").fit(X, data.y)


def test_a_restarted_fit_applies_the_first_stage_once(monkeypatch):
    rng = np.random.default_rng(0)
    z, x, noise = rng.normal(size=(3, 300))
    data = {"z": z, "x": x, "p": z + noise, "y": np.sin(2 * x) - z}
    formula = "y ~ spline(x) | p ~ z"
    baseline, estimate, calls = sf.fit(formula, data), pipeline._run_steps, count()

    def respecify_after_pilot(model, seed):
        if next(calls) == 1:
            return pipeline._Revision({0: replace(model.bases[0], extends_domain=True)})
        return estimate(model, seed)

    monkeypatch.setattr(pipeline, "_run_steps", respecify_after_pilot)
    np.testing.assert_allclose(sf.fit(formula, data).predict(), baseline.predict(), atol=1e-8)
