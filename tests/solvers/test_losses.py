"""The other losses, against statsmodels and against dense CVXPY problems over every convex term."""

import pickle
from functools import cache

import cvxpy as cp
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import metrics

import shapeform as sf
from tests.terms import test_conformance as conformance

LOSSES = ["binomial", "poisson", "gamma", "tweedie(1.4)", "quantile(0.3)"]
FAMILIES = {
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
    "tweedie(1.4)": sm.families.Tweedie(var_power=1.4),
}


def get_loss_solver(loss):
    """The key for ``pairwise``: losses that share a solver differ only in their derivatives."""
    return loss if loss == "squared" or loss.startswith("quantile") else "irls"


def simulate_response(loss, eta, interior=False):
    """Draw a response. An ``interior`` one has no zeros or ones, so no shape can separate it."""
    rng, eta = np.random.default_rng(0), np.asarray(eta - eta.mean())
    if loss == "binomial":
        probability = 1 / (1 + np.exp(-eta))
        return (rng.binomial(6, probability) + 1) / 8 if interior else rng.binomial(1, probability)
    if loss.startswith("beta"):
        return rng.beta(5 / (1 + np.exp(-eta)), 5 / (1 + np.exp(eta))).clip(1e-6, 1 - 1e-6)
    if loss in ("poisson", "tweedie(1.4)"):
        return rng.poisson(2 * np.exp(eta)) + interior
    return rng.gamma(3, np.exp(eta))


@pytest.mark.parametrize("has_weights_and_offset", [False, True])
@pytest.mark.parametrize("loss", FAMILIES)
def test_agrees_with_glm(frame, loss, has_weights_and_offset):
    frame["y"] = simulate_response(loss, frame.y)
    options = {"var_weights": frame.w, "offset": frame.c} if has_weights_and_offset else {}
    reference_fit = smf.glm("y ~ g + a + b", frame, family=FAMILIES[loss], **options).fit(tol=1e-13)
    result = sf.fit(
        "y ~ g + a + b",
        frame,
        *(("w", "c") if has_weights_and_offset else ()),
        loss=loss,
        cov_type="classical",
    )
    names = [
        "params",
        "bse",
        "pvalues",
        "fittedvalues",
        "deviance",
        "null_deviance",
        "scale",
        "df_resid",
    ]
    for name in names + ["llf", "aic"] * (loss != "tweedie(1.4)" and not has_weights_and_offset):
        np.testing.assert_allclose(
            getattr(result, name), getattr(reference_fit, name), rtol=2e-5, err_msg=name
        )
    np.testing.assert_allclose(result.params, reference_fit.params, rtol=1e-6)
    np.testing.assert_allclose(
        result.predict(frame, scale="link"),
        FAMILIES[loss].link(reference_fit.fittedvalues),
        atol=1e-6,
    )


@pytest.mark.parametrize("tau", [0.1, 0.5, 0.93])
def test_agrees_with_quantreg(frame, tau):
    reference_fit = smf.quantreg("y ~ a + b + c", frame).fit(tau, p_tol=1e-10, max_iter=50_000)
    result = sf.fit("y ~ a + b + c", frame, loss=f"quantile({tau})")
    np.testing.assert_allclose(result.params, reference_fit.params, atol=1e-5)
    assert result.rsquared == pytest.approx(reference_fit.prsquared, abs=1e-3)


def build_deviance(loss, y, fit, weights=1.0):
    return cp.sum(cp.multiply(weights, build_unit_deviances(loss, y, fit)))


def build_unit_deviances(loss, y, fit):
    if loss == "squared":
        return cp.square(y - fit)
    if loss == "binomial":
        return 2 * (
            cp.logistic(fit) - cp.multiply(y, fit) + y * np.log(y) + (1 - y) * np.log(1 - y)
        )
    if loss == "poisson":
        return 2 * (cp.exp(fit) - cp.multiply(y, fit) + y * np.log(y) - y)
    if loss == "gamma":
        return 2 * (cp.multiply(y, cp.exp(-fit)) + fit - np.log(y) - 1)
    if loss == "tweedie(1.4)":
        return 2 * (
            cp.multiply(y, cp.exp(-0.4 * fit)) / 0.4 + cp.exp(0.6 * fit) / 0.6 - y**0.6 / 0.24
        )
    return cp.maximum(0.3 * (y - fit), -0.7 * (y - fit))


@cache
def fit_case(case, loss):
    data = conformance.make_data(0, 50 if case.kind == "joint" else 90)
    data["y"] = simulate_response(loss, data.y, interior=True)
    formula = case.build_formula()
    return data, formula, sf.fit(formula, data, loss=loss)


@pytest.mark.pairwise(case=lambda case: case.kind, loss=get_loss_solver)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("case", conformance.CASES[:-1], ids=lambda case: case.term)
class TestConformance:
    def test_objective(self, case, loss):
        data, _, res = fit_case(case, loss)
        fit, constraints = conformance.build_dense_model(case, data)
        dense = cp.Problem(cp.Minimize(build_deviance(loss, data.y.to_numpy(), fit)), constraints)
        # With its default steps Clarabel stalls on joint's exponential cones.
        expected = dense.solve(cp.CLARABEL, max_step_fraction=0.7)
        assert res.deviance == pytest.approx(expected, rel=1e-6)

    def test_shape_on_the_link_scale(self, case, loss):
        conformance.assert_shape(case, fit_case(case, loss)[2])

    def test_row_order_units_weights_and_pickling(self, case, loss):
        data, formula, res = fit_case(case, loss)
        predicted = res.predict(conformance.NEW)
        assert sf.fit(formula, data[::-1], loss=loss).predict(conformance.NEW).equals(predicted)
        assert pickle.loads(pickle.dumps(res)).predict(conformance.NEW[:1]).item() == pytest.approx(
            predicted[0]
        )
        counts = np.arange(len(data)) % 3 + 1
        copies = sf.fit(formula, data.loc[data.index.repeat(counts)], loss=loss)
        weighted = sf.fit(formula, data.assign(a=data.a * 1e3 + 7), counts, loss=loss)
        assert weighted.deviance == pytest.approx(copies.deviance, rel=1e-6)


def test_pooling_rows_changes_no_quantile_fit():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=1500)
    y = np.sqrt(x) + x * rng.exponential(size=1500)
    model = sf.Model("y ~ tc(x, bins=20, smooth=none)", {"x": x, "y": y}, loss="quantile(0.3)")
    hinges = np.maximum(((x - x.min()) / np.ptp(x))[:, None] - np.arange(1, 20) / 20, 0)
    fit = cp.Variable() + cp.Variable() * x - hinges @ cp.Variable(19, nonneg=True)
    expected = cp.Problem(cp.Minimize(build_deviance("quantile", y, fit))).solve(cp.CLARABEL)
    assert model.fit().deviance == pytest.approx(expected, rel=1e-7)
    assert model.to_cvxpy().solve("CLARABEL") == pytest.approx(
        2 * expected / 1500 / y.std(), rel=1e-6
    )


@pytest.mark.parametrize("loss", LOSSES)
def test_tuning_margins_saving_and_plots_use_the_loss(frame, tmp_path, loss):
    frame["y"] = simulate_response(loss, frame.y)
    res = sf.fit(f"y ~ tc(a, V={'[1, 3]' if 'quantile' in loss else 'cv'}) + b", frame, loss=loss)
    assert res.terms[0].path is not None
    assert loss in str(res.summary())
    central_difference = (
        res.predict(frame.assign(b=frame.b + 1e-5)) - res.predict(frame.assign(b=frame.b - 1e-5))
    ) / 2e-5
    assert res.margins("b").effect[0] == pytest.approx(central_difference.mean(), rel=1e-5)
    assert res.margins("b", scale="link").std_err[0] == pytest.approx(res.bse.b, rel=1e-5)
    res.save(tmp_path / "model.json")
    band = sf.load(tmp_path / "model.json").get_prediction(frame).summary_frame()
    np.testing.assert_allclose(band["mean"], res.fittedvalues)
    assert ("note" in band) == (loss == "binomial")
    assert res.plot().axes[0].get_ylabel() == f"effect on {res.predict(scale='link').name}"


@pytest.mark.parametrize(
    ("terms", "loss"),
    [
        ("tc(a, V=none)", "binomial"),
        ("axial(a, k, smooth=none)", "binomial"),
        ("em(a, V=none)", "poisson"),
        ("tc(b) + (a < 1.05)", "poisson"),
    ],
)
def test_separation_names_the_rows(frame, terms, loss):
    frame = frame.assign(y=simulate_response(loss, frame.c)).sort_values("a")
    frame.loc[frame.a < 1.05, "y"] = 0
    with pytest.raises(sf.DataError, match=r"separation: .* can fit rows? 1\d\d\d"):
        sf.fit(f"y ~ {terms}", frame, loss=loss)


def test_a_bounded_fit_or_an_outlier_is_not_separation(frame):
    frame["y"] = frame.a > 3
    assert sf.fit("y ~ em(a, V=60)", frame, loss="binomial").deviance < 1e-5
    frame["y"] = simulate_response("binomial", frame.b)
    frame.loc[1000, ["b", "y"]] = 500, 1
    assert sf.fit("y ~ b", frame, loss="binomial").fittedvalues[1000] == 1


@pytest.mark.parametrize(
    ("loss", "terms", "message"),
    [
        ("binomial", "a", "between 0 and 1, but is not in rows"),
        ("poisson", "a", r"zero or more, but is not in row 1003 \(such as -2\)"),
        ("gamma", "a", "positive"),
        ("tweedie(3)", "a", "between 1 and 2.*tweedie\\(3\\)"),
        ("quantile(1)", "a", "between 0 and 1"),
        ("quantile", "a", "needs a number"),
        ("poison", "a", "did you mean 'poisson'"),
    ],
)
def test_bad_input(frame, loss, terms, message):
    frame.loc[1003, "y"] = -2
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(f"y ~ {terms}", frame, loss=loss)


@pytest.mark.parametrize(
    ("loss", "metric", "expected"),
    [
        ("binomial", "log_loss", metrics.log_loss),
        ("poisson", "deviance", metrics.mean_poisson_deviance),
        ("quantile(0.3)", "pinball", lambda y, p: metrics.mean_pinball_loss(y, p, alpha=0.3)),
    ],
)
def test_comparisons_and_the_estimator(frame, loss, metric, expected):
    frame["y"] = simulate_response(loss, frame.y)
    models = {
        "line": "y ~ a + b",
        "trees": {
            "formula": "y ~ a + b",
            "baseline": "gradient_boosting",
            "params": {"max_iter": 3},
        },
    }
    config = {"loss": loss, "metric": metric, "models": models, "resampling": {"repeats": 1}}
    study = sf.compare(config, data=frame, jobs=1)
    train, test = (frame.iloc[rows] for rows in study.splits[0])
    predicted = (
        sf.ShapeRegressor("a + b", loss).fit(train[["a", "b"]], train.y).predict(test[["a", "b"]])
    )
    assert study.scores.score[0] == pytest.approx(expected(test.y, predicted))
    assert study.scores.score[1] == pytest.approx(
        expected(test.y, study.refit("trees", 0).predict(test))
    )
