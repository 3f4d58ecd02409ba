"""A loss that is defined in one module and registered works with every feature."""

import cvxpy as cp
import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats

import shapeform as sf
from shapeform.losses import LOSSES
from tests.solvers.loglog import LogLog, invert_link

LOSS = LogLog.name
FAMILY = sm.families.Binomial(sm.families.links.LogLog())


@pytest.fixture(autouse=True)
def register_loss(monkeypatch):
    monkeypatch.setitem(LOSSES, LOSS, LogLog)


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 400
    frame = pd.DataFrame({name: rng.integers(9, size=row_count) / 8 for name in "ab"})
    frame["z"], frame["firm"] = rng.normal(size=row_count), rng.integers(8, size=row_count)
    eta = 2 * np.sqrt(frame.a) + 0.5 * frame.b + 0.4 * frame.z + 0.15 * frame.firm - 1.5
    frame["mean"], frame["trials"] = invert_link(eta)[0], 30
    frame["y"] = 1 * (rng.random(row_count) < frame["mean"])
    frame["share"] = rng.binomial(frame.trials, frame["mean"]) / frame.trials
    return frame


def fit_reference(formula, data):
    return smf.glm(formula, data, family=FAMILY).fit(tol=1e-13)


@pytest.mark.parametrize("dummies", ["", "+ C(firm)"])
def test_linear_fit_matches_statsmodels(data, dummies):
    result = sf.fit(f"y ~ a + z {dummies}", data, loss=LOSS, cov_type="classical")
    expected, names = fit_reference(f"y ~ a + z {dummies}", data), ["a", "z"]
    np.testing.assert_allclose(result.params[names], expected.params[names], rtol=1e-6)
    np.testing.assert_allclose(result.bse[names], expected.bse[names], rtol=1e-5)
    np.testing.assert_allclose(result.predict(data), expected.fittedvalues, rtol=1e-6)
    assert (result.deviance, result.llf) == pytest.approx((expected.deviance, expected.llf))
    assert "loglog link" in str(result.summary())


def test_margins_match_statsmodels(data):
    margins = sf.fit("y ~ a + z", data, loss=LOSS, cov_type="classical").margins("z")
    expected = fit_reference("y ~ a + z", data).get_margeff()
    np.testing.assert_allclose(
        margins.select_dtypes("float").iloc[0, :2],
        [expected.margeff[1], expected.margeff_se[1]],
        1e-4,
    )


def test_equality_constraint_matches_an_offset(data):
    result = sf.fit("y ~ a + z subject to fit(a=0, z=0) == -0.5", data, loss=LOSS)
    offset = np.full(len(data), -0.5)
    expected = smf.glm("y ~ 0 + a + z", data, family=FAMILY, offset=offset).fit(tol=1e-13)
    np.testing.assert_allclose(result.predict(data), expected.fittedvalues, rtol=1e-5)


@pytest.mark.parametrize(
    "terms",
    [
        "spline(a, increasing) + b + z + re(firm)",
        "spline(a, unimodal) + b + z | firm",
        "spline(a) + b + z + firm subject to slope(a) >= 0",
        "tc(a, b) + z + firm",
        "tc(a, V=cv) + b + z | firm",
        "em(a, b, smooth=none) + z + firm",
        "axial(a, b) + z + firm",
        "joint(a, b) + z + firm",
        "mars(a, b, V=8, knots=5) + z + firm",
        "hk(a, b, V=4) + z + firm",
        "maxmin(a, pieces=2) + b + z + firm",
        "lin(a, b, increasing) + I(a**2) + I(a**3) + z + firm",
    ],
)
def test_term_recovers_the_mean_and_exports_it(data, terms, tmp_path):
    result = sf.fit(f"share ~ {terms}", data, loss=LOSS, weights="trials")
    predicted, noise = result.predict(data), (data.share - data["mean"]).std()
    assert np.sqrt(np.mean((predicted - data["mean"]) ** 2)) < noise / 2

    result.save(tmp_path / "model.json")
    np.testing.assert_allclose(sf.load(tmp_path / "model.json").predict(data), predicted)
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("new", data)
        queried = connection.execute(result.to_sql("new")).df().prediction
    np.testing.assert_allclose(queried, predicted, rtol=1e-9)


def test_sql_is_accurate_in_both_tails(data):
    result = sf.fit("y ~ z", data, loss="cloglog")
    new = pd.DataFrame({"z": np.arange(-900, 60, 0.7)})
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("new", new)
        queried = connection.execute(result.to_sql("new")).df().prediction
    np.testing.assert_allclose(queried, result.predict(new), rtol=1e-9)


def test_expression_is_the_linear_predictor(data):
    result, a = sf.fit("y ~ tc(a, smooth=none) + z", data, loss=LOSS), cp.Variable()
    problem = cp.Problem(cp.Maximize(result.to_expression(a=a, z=1.0)), [a == 0.4])
    expected = FAMILY.link(result.predict({"a": [0.4], "z": [1.0]}))
    np.testing.assert_allclose(problem.solve(), expected, atol=1e-6)


def test_inherited_distribution_allows_an_asymmetric_link():
    loss, eta, step = LogLog(), np.linspace(-1.5, 4, 12), 1e-6
    counts, trials = np.arange(12.0), np.full(12, 11.0)
    expected = stats.binom(11, FAMILY.link.inverse(eta))
    np.testing.assert_allclose(
        loss.compute_count_cdf(counts, eta, trials), [expected.cdf(counts), expected.sf(counts)]
    )
    above, below = (FAMILY.variance(FAMILY.link.inverse(eta + h)) for h in (step, -step))
    slopes = np.log(above / below) / (2 * step)
    np.testing.assert_allclose(loss.compute_variance_slope(eta), slopes, rtol=1e-6)
