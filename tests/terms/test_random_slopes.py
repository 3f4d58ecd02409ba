"""re(g; x): REML estimates, invariances, intervals and exports of random slopes."""

import sqlite3

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.polynomial.hermite_e import hermegauss
from numpy.testing import assert_allclose
from scipy import linalg, optimize, special

import shapeform as sf
from shapeform.selection.mixed_model import MixedModel
from tests.benchmarks.models_slopes import simulate_sample

FORMULA = "y ~ x + z + re(g; x)"


def simulate_panel(level_count=20, row_count=140, factor=((1, 0), (0.3, 0.6)), seed=0):
    rng = np.random.default_rng(seed)
    g, h = rng.integers(level_count, size=row_count), rng.integers(7, size=row_count)
    x, z = rng.uniform(-1, 2, (2, row_count))
    effects = rng.normal(size=(level_count, 2)) @ np.transpose(factor)
    eta = 0.5 * x - 0.3 * z + effects[g, 0] + effects[g, 1] * x
    y = eta + rng.normal(0, 0.5, row_count)
    return pd.DataFrame({"g": g, "h": h, "x": x, "z": z, "eta": eta, "y": y})


def build_random_columns(data, group, slopes):
    """Return the dense columns of a term, by level and then by intercept and slope."""
    dummies, columns = pd.get_dummies(data[group]), data.assign(one=1)[["one", *slopes]]
    return np.einsum("il,ij->ilj", dummies, columns).reshape(len(data), -1)


def compute_plug_in_variance(columns, covariance, noise_variance):
    """Return the variance that estimating ``covariance`` adds to each level's predicted effects, by
    the delta method on dense matrices (Prasad and Rao's third term).
    """
    identity = np.eye(columns.shape[1] // 2)
    prior = np.kron(identity, covariance)
    marginal = columns @ prior @ columns.T + noise_variance * np.eye(len(columns))
    precision = columns.T @ np.linalg.solve(marginal, columns)
    directions = np.array(
        [np.kron(identity, d) for d in (np.diag([1, 0]), np.diag([0, 1]), 1 - np.eye(2))]
    )
    information = np.einsum("aij,bji->ab", precision @ directions, precision @ directions) / 2
    jacobians = directions - prior @ precision @ directions
    return np.einsum("ab,aij,bkj->ik", np.linalg.inv(information), jacobians @ precision, jacobians)


@pytest.fixture(scope="module")
def panel():
    return simulate_panel()


@pytest.fixture(scope="module")
def res(panel):
    return sf.fit(FORMULA, panel, cov_type="classical")


def test_estimates_match_statsmodels(panel, res):
    expected = smf.mixedlm("y ~ x + z", panel, groups="g", re_formula="~x").fit(gtol=1e-9)
    term = res.terms[2]
    assert_allclose(res.params, expected.fe_params, rtol=1e-4)
    assert_allclose(res.bse, expected.bse_fe, rtol=1e-2)  # statsmodels inverts a joint Hessian
    assert_allclose(term.cov, expected.cov_re, rtol=1e-3)
    effects = pd.DataFrame(expected.random_effects).T
    assert_allclose(term.table[["effect", "effect[x]"]], effects, atol=1e-4)
    assert_allclose(res.fittedvalues, expected.fittedvalues, atol=1e-4)
    row = next(line for line in str(res.summary()).splitlines() if line.startswith("slope in x"))
    std = np.sqrt(np.diag(expected.cov_re))
    printed = [float(word) for word in row.split()[-2:]]
    assert_allclose(printed, [std[1], expected.cov_re.iloc[0, 1] / std.prod()], atol=1e-3)


@pytest.mark.parametrize(
    ("factor", "terms"),
    [
        (((1, 0), (0.5, 0)), {"g": ["x"]}),
        (((0, 0), (0, 0)), {"g": ["x"]}),
        (((1, 0), (0, 0.5)), {"g": ["x", "z"]}),
        (((1, 0), (0, 0.5)), {"g": ["x"], "h": ["z"]}),
    ],
)
def test_singular_and_crossed_covariances_maximize_the_restricted_likelihood(factor, terms):
    data = simulate_panel(12, 70, factor, seed=1)
    labels = [f"re({group}; {', '.join(slopes)})" for group, slopes in terms.items()]
    res = sf.fit(f"y ~ x + {' + '.join(labels)}", data)
    columns = np.hstack([build_random_columns(data, *term) for term in terms.items()])
    covariances = [term.cov / res.state.fit.smooth.noise_variance for term in res.terms[1:]]
    assert min(np.linalg.eigvalsh(covariance)[0] for covariance in covariances) < 1e-3

    def compute_deviance(roots):
        parts = np.split(roots, len(terms))
        roots = [part.reshape(covariance.shape) for part, covariance in zip(parts, covariances)]
        blocks = [np.kron(np.eye(data[g].nunique()), root) for g, root in zip(terms, roots)]
        loadings = columns @ linalg.block_diag(*blocks)
        lower = np.linalg.cholesky(np.eye(len(data)) + loadings @ loadings.T)
        whitened = np.linalg.solve(lower, data.assign(one=1.0)[["one", "x", "y"]].to_numpy())
        logs = np.log(np.abs(np.linalg.qr(whitened, mode="r").diagonal()))
        return 2 * (np.log(lower.diagonal()).sum() + logs @ [1, 1, len(data) - 2])

    estimate = np.concatenate([np.linalg.cholesky(c).ravel() for c in covariances])
    optimum = optimize.minimize(compute_deviance, estimate + 0.1, tol=1e-2)
    assert compute_deviance(estimate) < optimum.fun + 5e-3


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_fit_is_invariant_to_the_origin_and_units_of_the_covariate(panel, loss):
    data = panel.assign(y=np.random.default_rng(0).poisson(np.exp(panel.eta)))
    shifted = data.assign(x=1.7e9 - 86_400 * data.x)
    expected, res = (sf.fit(FORMULA, frame, loss=loss) for frame in (data, shifted))
    assert 86_400 * res.bse.x == pytest.approx(expected.bse.x, rel=1e-6)
    bands = (r.get_prediction(d).summary_frame() for r, d in ((res, shifted), (expected, data)))
    assert_allclose(*(band.iloc[:, :4] for band in bands), rtol=1e-6, atol=1e-8)


def test_errors_are_those_of_the_mixed_model_equations(panel, res):
    term, noise_variance = res.terms[2], res.state.fit.smooth.noise_variance
    fixed = panel.assign(one=1)[["one", "x", "z"]].to_numpy()
    columns = np.hstack([fixed, build_random_columns(panel, "g", ["x"])])
    prior = linalg.block_diag(np.zeros((3, 3)), *[np.linalg.inv(term.cov)] * 20)
    covariance = np.linalg.inv(columns.T @ columns / noise_variance + prior)
    errors = np.sqrt(covariance.diagonal()[3:]).reshape(-1, 2)
    assert_allclose(term.table[["std_err", "std_err[x]"]], errors, rtol=1e-6)
    covariance[3:, 3:] += 2 * compute_plug_in_variance(columns[:, 3:], term.cov, noise_variance)
    variances = np.einsum("ij,jk,ik->i", columns, covariance, columns)
    assert_allclose(res.get_prediction(panel).summary_frame().mean_se ** 2, variances, rtol=1e-2)

    new = res.get_prediction(panel.assign(g=-1)).summary_frame()
    total = covariance[:3, :3] + np.pad(term.cov, (0, 1))
    assert_allclose(new["mean"], fixed @ res.params)
    assert_allclose(new.mean_se**2, np.einsum("ij,jk,ik->i", fixed, total, fixed), rtol=1e-2)

    by_level = res.margins("x", by="g")
    contrasts = np.eye(len(covariance))[4::2] + np.eye(len(covariance))[1]
    assert_allclose(by_level.effect, res.params.x + term.table["effect[x]"], rtol=1e-6)
    assert_allclose(
        by_level.std_err**2, (contrasts @ covariance @ contrasts.T).diagonal(), rtol=1e-2
    )
    shares = panel.g.value_counts(normalize=True).sort_index().to_numpy()
    sampling_variance = shares @ shares * term.cov.x.x
    expected = shares @ contrasts @ covariance @ contrasts.T @ shares + sampling_variance
    assert res.margins("x").std_err.item() ** 2 == pytest.approx(expected, rel=1e-4)


def test_band_of_a_smooth_term_includes_the_variation_of_the_slopes(panel, res):
    smooth = sf.fit("y ~ spline(x) + z + re(g; x)", panel, cov_type="classical")
    changes = [r.margins({"x": (-0.5, 1.5)}).std_err.item() for r in (smooth, res)]
    assert 1 <= changes[0] / changes[1] < 1.15


def test_more_levels_need_no_more_eliminations(monkeypatch):
    level_counts, fit = [], MixedModel.fit

    def record_fit(model, *arguments):
        level_counts.append(model.random.level_counts[0])
        return fit(model, *arguments)

    monkeypatch.setattr(MixedModel, "fit", record_fit)
    for level_count in (50, 2_000):
        sf.fit("y ~ spline(x) + re(g; x)", simulate_sample("squared", -0.7, level_count, 0))
    assert level_counts.count(2_000) <= min(level_counts.count(50) + 1, 10)


def test_poisson_estimates_match_quadrature():
    data = simulate_panel(60, 360, ((0.6, 0), (0.1, 0.35)))
    data["y"] = np.random.default_rng(0).poisson(np.exp(data.eta / 1.2))
    res = sf.fit("y ~ x + re(g; x)", data, loss="poisson", cov_type="classical")
    nodes, weights = hermegauss(25)
    grid, log_weights = np.meshgrid(nodes, nodes), np.log(np.outer(weights, weights)).ravel()
    columns = np.column_stack([np.ones(len(data)), data.x])
    y, dummies = data.y.to_numpy()[:, None], pd.get_dummies(data.g).to_numpy(float)

    def compute_deviance(p):
        effects = np.array([[p[2], 0], [p[3], p[4]]]) @ np.reshape(grid, (2, -1))
        eta = columns @ (p[:2, None] + effects)
        return -special.logsumexp(dummies.T @ (y * eta - np.exp(eta)) + log_weights, axis=1).sum()

    expected = optimize.minimize(compute_deviance, [0, 0.4, 0.5, 0, 0.3], tol=1e-2).x
    assert_allclose(res.params, expected[:2], atol=0.02)
    std = np.sqrt(np.diag(res.terms[1].cov))
    assert_allclose(std, [expected[2], np.hypot(*expected[3:])], rtol=0.07)


def test_ar1_estimates_maximize_the_restricted_likelihood():
    rng, times = np.random.default_rng(0), np.arange(8)
    lags, columns = np.abs(times[:, None] - times), np.column_stack([np.ones(8), times])
    y = rng.normal(size=(25, 2)) * [2, 0.5] @ columns.T + rng.multivariate_normal(
        0 * times, 0.4**lags, 25
    )
    data = {"y": y.ravel(), "t": np.tile(times, 25), "g": np.repeat(np.arange(25), 8)}
    res = sf.fit("y ~ t + re(g; t)", data, ar1="t", cluster="g")

    def compute_deviance(p):
        loadings = columns @ [[p[0], 0], [p[1], p[2]]]
        covariance = loadings @ loadings.T + p[3] ** 2 * np.tanh(p[4]) ** lags
        precision = np.linalg.inv(covariance)
        hessian = columns.T @ precision @ columns
        residuals = y - columns @ np.linalg.solve(hessian, columns.T @ precision @ y.mean(axis=0))
        determinants = 25 * np.linalg.slogdet(covariance)[1] + np.linalg.slogdet(hessian)[1]
        return determinants + np.vdot(residuals @ precision, residuals)

    p = optimize.minimize(compute_deviance, [2, 0, 0.5, 1, 0.4]).x
    assert_allclose(np.sqrt(np.diag(res.terms[1].cov)), [p[0], np.hypot(*p[1:3])], rtol=2e-3)


def test_slope_condition_holds_at_every_level(panel, res):
    assert res.margins("x", by="g").effect.min() < -0.1
    constrained = sf.fit(f"{FORMULA} subject to slope(x) >= 0", panel)
    assert constrained.margins("x", by="g").effect.min() == pytest.approx(0, abs=1e-6)


def test_saved_model_and_exports_reproduce_the_predictions(panel, res, tmp_path):
    new = panel.assign(g=panel.g + 3, x=2 * panel.x)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(*(r.get_prediction(new).summary_frame() for r in (loaded, res)))
    assert str(loaded.summary()) == str(res.summary())
    x = cp.Variable(value=0.7)
    expected = res.predict({"x": [0.7], "z": [0.5], "g": [3]}).item()
    assert res.to_expression(x=x, z=0.5, g=3).value == pytest.approx(expected)
    assert_allclose(res.predict_terms(new).sum(axis=1), res.predict(new))
    connection = sqlite3.connect(":memory:")
    new.to_sql("new", connection)
    predicted = pd.read_sql(res.to_sql(dialect="sqlite", table="new"), connection).iloc[:, -1]
    connection.close()
    assert_allclose(predicted, res.predict(new))


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("re(g:x)", r"write re\(g; x\)"),
        ("(x | g)", r"write re\(g; x\)"),
        ("(1 + x + z | g)", r"write re\(g; x, z\)"),
        ("re(g; x + z)", r"write re\(g; x, z\)"),
        ("re(g; 1, x)", "intercept is implied"),
        ("re(g; x, x)", "twice"),
        ("re(g; I(2 * g))", "constant within each level of g"),
        ("re(g; x, I(1 - x))", "collinear"),
        ("re(g; label)", "must be numeric"),
        ("C(g) + re(g; x)", "its own intercept"),
        ("x:C(g) + re(g; x)", "its own slope in x"),
        ("re(pair; x)", "at most 2 rows"),
    ],
)
def test_invalid_term_names_its_cause(panel, term, message):
    data = panel.assign(label=np.resize(["a", "b"], len(panel)), pair=panel.index // 2)
    with pytest.raises((sf.FormulaError, sf.DataError), match=message):
        sf.fit(f"y ~ x + {term}", data)
