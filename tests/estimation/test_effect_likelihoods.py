"""Conditional and marginal likelihoods against direct maximization."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, ndtr, ndtri
from scipy.stats import nbinom
from statsmodels.discrete.conditional_models import ConditionalLogit
from statsmodels.tools.numdiff import approx_hess

import shapeform as sf

MEANS = {"binomial": expit, "probit": ndtr, "poisson": np.exp}


def simulate_panel(loss, sizes, intercept=0.0):
    rng, g = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    x, z = rng.normal(size=(2, len(g)))
    mean = MEANS[loss](intercept + x / 2 + z / 2 + rng.normal(size=len(sizes))[g])
    y = rng.poisson(mean) if loss == "poisson" else rng.binomial(1, mean)
    return pd.DataFrame({"g": g, "x": x, "z": z, "y": y})


def fit_conditional_logit(data, columns):
    data = data[data.groupby("g").y.transform("nunique") > 1]
    return ConditionalLogit(data.y, data[columns], groups=data.g).fit(method="newton", disp=0)


def test_fixed_effect_logit_is_the_conditional_mle():
    data = simulate_panel("binomial", [2, 3, 5] * 20 + [40])
    result, expected = (
        sf.fit("y ~ x + z | g", data, loss="binomial"),
        fit_conditional_logit(data, ["x", "z"]),
    )
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-5)
    np.testing.assert_allclose(result.bse, expected.bse, rtol=0.02)
    np.testing.assert_allclose(result.resid.groupby(data.g).sum(), 0, atol=1e-4)

    constrained = sf.fit("y ~ x + z | g subject to coef(z) <= 0", data, loss="binomial")
    expected = fit_conditional_logit(data, ["x"])
    assert constrained.params["x"] == pytest.approx(expected.params["x"], rel=1e-5)


@pytest.mark.parametrize("loss", ["binomial", "probit"])
def test_shares_with_fixed_effects_equal_their_trials(loss):
    data = simulate_panel(loss, [6] * 50).assign(x=lambda frame: frame.x.round())
    shares = data.groupby(["g", "x"]).y.agg(y="mean", trials="size").reset_index()
    shares = shares[shares.groupby("g").y.transform("size") > 1]
    actual = sf.fit("y ~ x | g", shares, "trials", loss=loss, cov_type="classical")
    expected = sf.fit("y ~ x | g", data[data.g.isin(shares.g)], loss=loss)
    np.testing.assert_allclose([actual.params, actual.bse], [expected.params, expected.bse], 1e-5)


@pytest.mark.parametrize(("loss", "intercept"), [("binomial", 0), ("probit", 0), ("poisson", -1)])
def test_random_effects_match_quadrature(loss, intercept):
    data = simulate_panel(loss, [3] * 400, intercept)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    x, y = (data[name].to_numpy().reshape(-1, 3, 1) for name in "xy")
    z = data.z.to_numpy().reshape(x.shape)

    def compute_negative_log_likelihood(params):
        eta = params[0] + params[1] * x + params[2] * z + params[3] * nodes
        is_count = loss == "poisson"
        density = np.exp(y * eta - np.exp(eta)) if is_count else MEANS[loss]((2 * y - 1) * eta)
        return -np.log(density.prod(axis=1) @ weights).sum()

    expected = minimize(compute_negative_log_likelihood, [intercept, 0.5, 0.5, 1]).x
    covariance = np.linalg.inv(approx_hess(expected, compute_negative_log_likelihood))
    std_errors = np.sqrt(covariance.diagonal())
    result = sf.fit("y ~ x + z + re(g)", data, loss=loss, cov_type="classical")
    assert (np.abs([*result.params, result.terms[2].sd] - expected) < std_errors / 2).all()
    np.testing.assert_allclose(result.bse, std_errors[:3], rtol=0.05)
    robust = sf.fit("y ~ x + z + re(g)", data, loss=loss, cov_type="HC1")
    assert robust.bse["Intercept"] == pytest.approx(std_errors[0], rel=0.05)


def test_negbin_alpha_with_random_effects_matches_quadrature():
    rng, g = np.random.default_rng(0), np.arange(900) // 3
    y = rng.negative_binomial(2, 2 / (2 + np.exp(rng.normal(size=300)[g] - 0.5)))
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)

    def compute_negative_log_likelihood(params):
        mean, alpha = np.exp(params[0] + params[1] * nodes), abs(params[2])
        density = nbinom.pmf(np.arange(y.max() + 1)[:, None], 1 / alpha, 1 / (1 + alpha * mean))
        return -np.log(density[y.reshape(-1, 3)].prod(axis=1) @ weights).sum()

    expected = minimize(compute_negative_log_likelihood, [-0.5, 1, 0.5]).x
    covariance = np.linalg.inv(approx_hess(expected, compute_negative_log_likelihood))
    std_errors = np.sqrt(covariance.diagonal())
    result = sf.fit("y ~ re(g)", {"y": y, "g": g}, loss="negbin", cov_type="classical")
    actual = result.params.iloc[0], result.terms[0].sd, result.state.metadata.loss.alpha
    assert (np.abs(actual - expected) < std_errors / 2).all()
    np.testing.assert_allclose([result.bse.iloc[0], result.alpha_std_err], std_errors[::2], 0.05)


def test_almost_perfectly_fitted_levels_are_not_separation():
    rng, g = np.random.default_rng(0), np.arange(1500) // 3
    x = rng.normal(size=1500)
    data = {"g": g, "x": x, "y": rng.binomial(1, ndtr(3 * x + rng.normal(size=500)[g]))}
    result = sf.fit("y ~ x | g", data, loss="probit")
    assert abs(result.params["x"] - 3) < 3 * result.bse["x"] < 1.5
    with pytest.raises(sf.DataError, match="separation"):
        sf.fit("y ~ x | g", data | {"y": 1 * (x > 0)}, loss="probit")


@pytest.mark.parametrize("effect_std", [1, 2])
def test_fixed_effect_probit_has_little_asymptotic_bias_with_two_rows(effect_std):
    # Each discordant pair is weighted by its exact probability, so there is no sampling error.
    differences = ndtri((np.arange(100) + 0.5) / 100)
    x = np.outer(differences, [0.7, -0.7])
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(30)
    eta = x[:, :, None] + effect_std * nodes
    probabilities = (ndtr(eta[:, 0]) * ndtr(-eta[:, 1])) @ node_weights
    data = {"g": np.arange(200) // 2, "x": x.ravel(), "y": np.tile([1, 0], 100)}
    result = sf.fit("y ~ x | g", data | {"w": probabilities.repeat(2)}, "w", loss="probit")
    assert result.params["x"] == pytest.approx(1, abs=0.03)


def test_independent_sampling_weights_do_not_inflate_binary_random_effect_std():
    data = simulate_panel("binomial", [4] * 2000)
    data["w"] = np.random.default_rng(1).lognormal(0, 0.8, len(data))
    expected = sf.fit("y ~ x + z + re(g)", data, loss="binomial")
    actual = sf.fit("y ~ x + z + re(g)", data, "w", loss="binomial")
    assert actual.terms[2].sd == pytest.approx(expected.terms[2].sd, abs=0.15)
    rescaled = sf.fit("y ~ x + z + re(g)", data.assign(w=100 * data.w), "w", loss="binomial")
    np.testing.assert_allclose([rescaled.params, rescaled.bse], [actual.params, actual.bse], 1e-6)
