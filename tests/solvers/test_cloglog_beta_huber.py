"""The cloglog, beta and huber losses, against statsmodels, CVXPY and invariances."""

import cvxpy as cp
import duckdb
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit
from statsmodels.othermod.betareg import BetaModel

import shapeform as sf
from shapeform.errors import DataError
from shapeform.losses import parse_loss

ROW_COUNT = 240


@pytest.fixture(scope="module")
def data():
    """Each response is named after its loss."""
    rng = np.random.default_rng(0)
    x, z = rng.integers(9, size=ROW_COUNT) / 8, rng.normal(size=ROW_COUNT)
    firm, count = np.arange(ROW_COUNT) % 8, rng.integers(1, 4, ROW_COUNT)
    eta = 2 * np.sqrt(x) + z / 2 + firm / 10 - 2.3
    responses = {
        "cloglog": 1 * (rng.exponential(size=ROW_COUNT) < np.exp(eta)),
        "beta": rng.beta(8 * expit(eta), 8 * expit(-eta)),
        "huber": eta + rng.standard_t(2, ROW_COUNT) / 2,
    }
    return pd.DataFrame({"x": x, "z": z, "firm": firm, "count": count, "eta": eta, **responses})


def test_cloglog_matches_statsmodels(data):
    family = sm.families.Binomial(sm.families.links.CLogLog())
    expected = smf.glm("cloglog ~ x + z", data, family=family).fit(tol=1e-13)
    result = sf.fit("cloglog ~ x + z", data, loss="cloglog")
    for name in ["params", "bse", "fittedvalues", "deviance", "llf", "aic"]:
        np.testing.assert_allclose(getattr(result, name), getattr(expected, name), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
def test_beta_matches_statsmodels(data):
    expected = BetaModel.from_formula("beta ~ x + z", data).fit(method="newton", disp=False)
    result, phi = sf.fit("beta ~ x + z", data, loss="beta"), np.exp(expected.params.iloc[-1])
    np.testing.assert_allclose(result.params, expected.params[:-1], rtol=1e-6)
    np.testing.assert_allclose(result.bse, expected.bse[:-1], rtol=1e-6)
    assert (result.llf, result.aic) == pytest.approx((expected.llf, expected.aic))
    assert result.scale == pytest.approx(1 / (1 + phi))


def test_huber_matches_statsmodels(data):
    expected = smf.rlm("huber ~ x + z", data).fit(tol=1e-13, conv="coefs")
    result = sf.fit("huber ~ x + z", data, loss="huber")
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(result.bse, expected.bse, rtol=1e-6)
    assert f"huber({expected.scale:.6g})" in str(result.summary())


@pytest.mark.parametrize("phi", [0.3, 8, 5000])
def test_beta_deviance_is_relative_to_each_row_maximum(phi):
    loss, eta = parse_loss(f"beta({phi})"), np.linspace(-12, 12, 100_001)
    for y in [1e-9, 0.2, 0.5, 0.97]:
        log_density = stats.beta.logpdf(y, phi * expit(eta), phi * expit(-eta))
        deviance = (1 + phi) * loss.compute_deviance(np.full(len(eta), y), eta)
        np.testing.assert_allclose(deviance, 2 * (log_density.max() - log_density), atol=1e-4)


@pytest.mark.parametrize("value", [0, 1])
def test_beta_rejects_a_boundary_proportion(data, value):
    frame = data.assign(beta=data.beta.mask(data.firm == 0, value))
    with pytest.raises(DataError, match=r"beta loss .* strictly between 0 and 1 .*'binomial'"):
        sf.fit("beta ~ x | firm", frame, loss="beta")


def test_monotone_huber_matches_cvxpy(data):
    result = sf.fit("huber ~ em(x, smooth=none) + z", data, loss="huber(0.4)")
    levels, slope = cp.Variable(9), cp.Variable()
    residual = data.huber.values - levels[(8 * data.x.values).astype(int)] - slope * data.z.values
    problem = cp.Problem(cp.Minimize(cp.sum(cp.huber(residual, 0.538))), [cp.diff(levels) >= 0])
    assert result.deviance == pytest.approx(problem.solve(cp.CLARABEL), rel=1e-7)


@pytest.mark.parametrize("terms", ["x + z | firm", "spline(x, increasing) + z + re(firm)"])
def test_huber_is_equivariant(data, terms):
    expected = sf.fit(f"huber ~ {terms}", data, loss="huber")
    for unit in [1e-12, 1e12]:
        result = sf.fit(f"y ~ {terms}", data.assign(y=unit * (data.huber + 1e3)), loss="huber")
        np.testing.assert_allclose(result.predict() / unit - 1e3, expected.predict(), atol=1e-5)
        assert result.bse.z / unit == pytest.approx(expected.bse.z, rel=1e-5)


@pytest.mark.parametrize("terms", ["x + z", "spline(x, increasing) + z"])
def test_huber_ignores_the_size_of_outliers(data, terms):
    moderate, extreme = (
        sf.fit(f"y ~ {terms}", data.assign(y=data.huber + size * (data.index < 9)), loss="huber")
        for size in [1e2, 1e9]
    )
    np.testing.assert_allclose(extreme.predict(), moderate.predict(), atol=1e-4)
    assert extreme.bse.z == pytest.approx(moderate.bse.z, rel=1e-3)


@pytest.mark.parametrize("terms", ["x", "spline(x, increasing)"])
@pytest.mark.parametrize("outlier_count", [0, 40])
def test_huber_recovers_an_exact_line_with_zero_mad(data, terms, outlier_count):
    frame = data.assign(y=1 + 2 * data.x + 9 * data.z * (data.index < outlier_count))
    result = sf.fit(f"y ~ {terms}", frame, loss="huber")
    np.testing.assert_allclose(result.predict(), 1 + 2 * data.x, atol=1e-5)


@pytest.mark.parametrize("loss", ["beta", "huber"])
def test_integer_weights_repeat_rows(data, loss):
    result = sf.fit(f"{loss} ~ x + z", data, "count", loss=loss)
    expected = sf.fit(f"{loss} ~ x + z", data.loc[data.index.repeat(data["count"])], loss=loss)
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-6)


@pytest.mark.each_choice
@pytest.mark.parametrize("loss", ["cloglog", "beta", "huber"])
@pytest.mark.parametrize("terms", ["tc(x) + z | firm", "spline(x, increasing) + z + re(firm)"])
@pytest.mark.parametrize("options", [{"weights": "count"}, {"cluster": "firm"}])
def test_fit_recovers_the_truth_and_exports_it(data, loss, terms, options, tmp_path):
    result = sf.fit(f"{loss} ~ {terms}", data, loss=loss, **options)
    assert np.var(result.predict(scale="link") - data.eta) < data.eta.var() / 3
    result.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert str(loaded.summary()) == str(result.summary())
    pd.testing.assert_frame_equal(
        *(model.get_prediction(data).summary_frame() for model in (loaded, result))
    )
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("new", data)
        queried = connection.execute(result.to_sql("new")).df().prediction
    np.testing.assert_allclose(queried, result.predict(data), rtol=1e-9)
