"""AR(1) noise, against generalized least squares with dense covariance matrices."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, stats

import shapeform as sf
from shapeform.cli import main
from shapeform.estimator import ShapeRegressor

ROW_COUNT = 120


def build_correlation_matrix(data, rho):
    times, series = data["t"].to_numpy(), data["series"].to_numpy()
    return rho ** np.abs(np.subtract.outer(times, times)) * np.equal.outer(series, series)


def simulate_data(rho=0.7, series_count=1, is_irregular=False, row_count=ROW_COUNT, seed=0):
    rng = np.random.default_rng(seed)
    gaps = rng.exponential(size=row_count) if is_irregular else rng.geometric(0.7, row_count)
    data = pd.DataFrame(
        {"t": gaps.cumsum(), "series": np.arange(row_count) * series_count // row_count}
    )
    data["x"], data["z"] = rng.uniform(size=(2, row_count))
    data["w"] = rng.uniform(0.5, 2, row_count)
    noise = np.linalg.cholesky(build_correlation_matrix(data, rho)) @ rng.normal(size=row_count)
    data["y"] = 1 + 2 * data["x"] - data["z"] + noise / 2
    data["count"] = rng.poisson(data["w"] * np.exp(2 + data["y"] / 2))
    return data.sample(frac=1, random_state=seed)


def fit_gls(columns, response, covariance):
    """Return the coefficients, their covariance, the variance and the restricted deviance."""
    factor, df = np.linalg.cholesky(covariance), len(response) - columns.shape[1]
    columns, response = (
        linalg.solve_triangular(factor, values, lower=True) for values in (columns, response)
    )
    hessian = columns.T @ columns
    coefficients = np.linalg.solve(hessian, columns.T @ response)
    residual = response - columns @ coefficients
    variance = residual @ residual / df
    log_determinants = 2 * np.log(factor.diagonal()).sum() + np.linalg.slogdet(hessian)[1]
    deviance = df * np.log(variance) + log_determinants
    return coefficients, variance * np.linalg.inv(hessian), variance, deviance


def fit_reml(data, columns, response, weights, lower=0.0):
    """Return the REML correlation, the noise covariance up to scale, and `fit_gls` under it."""

    def build_covariance(rho):
        return build_correlation_matrix(data, rho) / np.sqrt(np.outer(weights, weights))

    def compute_deviance(rho):
        return fit_gls(columns, response, build_covariance(rho))[-1]

    rho = optimize.minimize_scalar(
        compute_deviance, bounds=(lower, 0.99), options={"xatol": 1e-8}
    ).x
    return rho, build_covariance(rho), fit_gls(columns, response, build_covariance(rho))


def build_columns(data):
    return np.column_stack([np.ones(len(data)), data["x"], data["z"]])


@pytest.mark.parametrize(
    ("simulation", "options"),
    [
        ({}, {}),
        ({"rho": -0.5}, {}),
        ({"is_irregular": True}, {}),
        ({}, {"weights": "w"}),
        ({"series_count": 4}, {"cluster": "series"}),
    ],
)
def test_linear_model_matches_dense_reml(simulation, options):
    data = simulate_data(**simulation)
    res = sf.fit("y ~ x + z", data, ar1="t", cov_type="classical", **options)
    weights = data["w"].to_numpy() if "weights" in options else np.ones(len(data))
    columns, response = build_columns(data), data["y"].to_numpy()
    lower = -0.99 * ("rho" in simulation)
    rho, noise, (params, covariance, variance, _) = fit_reml(
        data, columns, response, weights, lower
    )
    assert res.ar1 == pytest.approx(rho ** float(res.state.metadata.ar1.step), abs=1e-5)
    np.testing.assert_allclose(res.params, params, atol=1e-5)
    np.testing.assert_allclose(res.bse, np.sqrt(covariance.diagonal()), rtol=1e-4)
    np.testing.assert_allclose(res.fittedvalues, columns @ params, atol=1e-5)
    assert res.scale == pytest.approx(variance, rel=1e-4)
    ml_covariance = noise * variance * (len(data) - 3) / len(data)
    expected = stats.multivariate_normal.logpdf(response, columns @ params, ml_covariance)
    assert res.llf == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("has_nugget", [False, True])
def test_counts_solve_the_estimating_equations(has_nugget):
    data = simulate_data(0.9, row_count=200)
    mean = data["w"] * np.exp(data["y"] / 2 + (1.5 if has_nugget else 8))
    data["count"] = np.random.default_rng(0).poisson(mean)
    offset = "log(w)" if has_nugget else None
    data["count"] /= 1 if has_nugget else data["w"]
    res = sf.fit(
        "count ~ x + z", data, offset=offset, loss="poisson", cov_type="classical", ar1="t"
    )
    columns, mean = build_columns(data), res.fittedvalues.to_numpy()
    working = columns @ res.params.to_numpy() + data["count"].to_numpy() / mean - 1

    def fit_reference(rho, nugget=0.0):
        correlation = (1 - nugget) * build_correlation_matrix(data, rho) + nugget * np.eye(
            len(data)
        )
        return fit_gls(columns, working, correlation / np.sqrt(np.outer(mean, mean)))

    noise = res.state.metadata.ar1
    assert bool(noise.nugget) == has_nugget and np.isnan(res.aic)
    estimate = np.array([res.ar1, noise.nugget][: 1 + has_nugget])
    params, covariance, _, deviance = fit_reference(*estimate)
    np.testing.assert_allclose(res.params, params, atol=1e-4)
    np.testing.assert_allclose(res.bse, np.sqrt(covariance.diagonal()), rtol=1e-3)
    steps = 3e-3 * np.eye(len(estimate))
    assert all(fit_reference(*estimate + step)[-1] > deviance for step in [*steps, *-steps])


def test_fixed_effects_match_dummies():
    data = simulate_data(series_count=6)
    options = {"ar1": "t", "cluster": "series", "cov_type": "classical"}
    absorbed, dummies = (
        sf.fit(f"y ~ x {rest}", data, **options) for rest in ("| series", "+ C(series)")
    )
    assert absorbed.ar1 == pytest.approx(dummies.ar1, abs=1e-5)
    assert absorbed.bse["x"] == pytest.approx(dummies.bse["x"], rel=1e-4)
    np.testing.assert_allclose(absorbed.fittedvalues, dummies.fittedvalues, atol=1e-5)


def test_random_effects_match_dense_reml():
    data = simulate_data(0.5, series_count=12)
    data["y"] += np.sin(3.0 * data["series"])
    res = sf.fit("y ~ x + z + re(series)", data, ar1="t", cluster="series")
    same_series = np.equal.outer(*[data["series"].to_numpy()] * 2)

    def fit_reference(parameters):
        covariance = build_correlation_matrix(data, parameters[0]) + parameters[1] * same_series
        return fit_gls(build_columns(data), data["y"].to_numpy(), covariance)

    best = optimize.minimize(lambda p: fit_reference(p)[-1], [0.5, 1], bounds=[(0, 0.99), (0, 99)])
    assert res.ar1 == pytest.approx(best.x[0], abs=1e-3)
    np.testing.assert_allclose(res.params, fit_reference(best.x)[0], atol=1e-3)


def test_random_slopes_match_dense_reml():
    data = simulate_data(0.5, series_count=12)
    data["y"] += np.sin(3.0 * data["series"]) + 2 * np.cos(2.0 * data["series"]) * data["x"]
    res = sf.fit("y ~ x + z + re(series; x)", data, ar1="t", cluster="series")
    same_series, columns = np.equal.outer(*[data["series"].to_numpy()] * 2), build_columns(data)

    def fit_reference(parameters):
        loadings = columns[:, :2] @ [[parameters[1], 0], parameters[2:]]
        between = loadings @ loadings.T * same_series
        covariance = build_correlation_matrix(data, parameters[0]) + between
        return fit_gls(columns, data["y"].to_numpy(), covariance)

    bounds = [(0, 0.99), *[(-9, 9)] * 3]
    best = optimize.minimize(lambda p: fit_reference(p)[-1], [0.5, 1, 0, 2], bounds=bounds)
    params, covariance, *_ = fit_reference(best.x)
    assert res.ar1 == pytest.approx(best.x[0], abs=1e-3)
    np.testing.assert_allclose(res.params, params, atol=1e-3)
    np.testing.assert_allclose(res.bse, np.sqrt(covariance.diagonal()), rtol=1e-2)
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, atol=1e-9)


def test_constrained_fit_is_the_gls_projection():
    data = simulate_data()
    res = sf.fit("y ~ x + z subject to coef(x) <= 1", data, ar1="t")
    covariance = build_correlation_matrix(data, res.ar1)
    expected = fit_gls(build_columns(data)[:, ::2], (data["y"] - data["x"]).to_numpy(), covariance)
    np.testing.assert_allclose(res.params, np.insert(expected[0], 1, 1), atol=1e-6)


@pytest.mark.parametrize(("response", "loss"), [("y", "squared"), ("count", "poisson")])
def test_shaped_fit_is_centered_certified_and_saved(response, loss, tmp_path):
    data = simulate_data(0.8, row_count=300)
    offset = "log(w)" if loss == "poisson" else None
    res = sf.fit(f"{response} ~ spline(x, increasing) + z", data, offset=offset, loss=loss, ar1="t")
    assert res.certificate.violation < 1e-7
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, rtol=1e-9)
    assert res.predict_terms(data).filter(like="spline").mean().item() == pytest.approx(0, abs=1e-9)
    expected = res.get_prediction(data).summary_frame()
    res.save(tmp_path / "model.json")
    for restored in sf.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(res)):
        assert restored.ar1 == res.ar1
        assert str(restored.summary()) == str(res.summary())
        pd.testing.assert_frame_equal(restored.get_prediction(data).summary_frame(), expected)


def test_independent_noise_keeps_an_oscillating_curve():
    times = np.arange(400)
    mean = np.sin(times / 12)
    data = {"t": times, "y": mean + np.random.default_rng(0).normal(0, 0.3, len(times))}
    res, independent = sf.fit("y ~ spline(t)", data, ar1="t"), sf.fit("y ~ spline(t)", data)
    assert abs(res.ar1) < 0.15 and independent.ar1 is None
    np.testing.assert_allclose(res.fittedvalues, independent.fittedvalues, atol=0.03)


@pytest.mark.parametrize(
    ("frequency", "step"), [("D", "1 day"), ("W", "7 days"), ("MS", "1 month"), ("QE", "3 months")]
)
def test_dates_match_their_period_numbers(frequency, step):
    data = simulate_data(-0.5)
    data["date"] = pd.date_range("1990-01-01", periods=500, freq=frequency)[data["t"]]
    res = sf.fit("y ~ x + z", data, ar1="date")
    assert res.ar1 == pytest.approx(sf.fit("y ~ x + z", data.sort_index(), ar1="t").ar1, abs=1e-9)
    assert res.state.metadata.ar1.step == step


def test_diagnose_suggests_ar1_and_then_whitens():
    data = simulate_data(0.8, row_count=300).sort_values("t")
    assert any("ar1=" in finding for finding in sf.fit("y ~ x + z", data).diagnose().findings)
    assert sf.fit("y ~ x + z", data, ar1="t").diagnose().findings == []


def test_clusters_are_robust_only_if_many():
    few, many = (
        sf.fit("y ~ x", simulate_data(series_count=count), ar1="t", cluster="series")
        for count in (3, 30)
    )
    assert (few.cov_type, many.cov_type) == ("classical", "cluster")


def test_study_passes_ar1_to_its_models():
    data = simulate_data(series_count=3)
    models = {"linear": {"formula": "y ~ x + z"}}
    with pytest.raises(sf.ShapeformError, match="repeated times"):
        sf.compare({"data": {"ar1": "series"}, "models": models}, data)


def test_entry_points_agree(tmp_path):
    data = simulate_data()
    expected = sf.fit("y ~ x + z", data, ar1="t").ar1
    estimator = ShapeRegressor("x + z", ar1="t").fit(data[["t", "x", "z"]], data["y"])
    assert estimator.results_.ar1 == pytest.approx(expected)
    data.to_csv(source := tmp_path / "data.csv", index=False)
    main(["fit", "y ~ x + z", str(source), "--ar1", "t", "--save", str(tmp_path / "model.json")])
    assert sf.load(tmp_path / "model.json").ar1 == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"ar1": "series"}, r"repeated times: 0, 1 and 2\. Set cluster="),
        ("y ~ x", {"ar1": "series", "cluster": "series"}, "repeated times within a cluster"),
        ("y ~ x", {"ar1": "label"}, "numbers or dates"),
        ("y ~ x", {"ar1": "absent"}, "absent"),
        ("y ~ x", {"ar1": 0.8}, "name of a column"),
        ("y ~ x", {"cluster": "t"}, "2 or more rows"),
        ("y ~ x", {"cluster": ["series", "label"]}, "one cluster column"),
        ("y ~ x", {"loss": "quantile(0.5)"}, "models the mean"),
        ("y ~ tc(x, smooth=none)", {}, "is not smooth"),
        ("y ~ spline(x, z, w, t, count)", {}, "sum of smaller terms"),
        ("y ~ x | series", {}, "constant within each series"),
        ("y ~ x + re(series)", {}, "constant within each series"),
        ("count ~ x + re(series)", {"loss": "poisson", "cluster": "series"}, "would bias"),
        ("y ~ z | x ~ w", {}, "instruments"),
        ("count ~ x + z", {"loss": "poisson", "offset": "4 * log(w)"}, "diverges"),
    ],
)
def test_unsupported_input_names_its_cause(formula, options, message):
    data = simulate_data(series_count=3).assign(label=lambda frame: frame["t"].astype(str))
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(formula, data, **{"ar1": "t"} | options)
