"""The cox loss, against statsmodels, pairwise counts and invariances."""

import pickle
import sqlite3

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import kstest
from statsmodels.duration.hazard_regression import PHReg

import shapeform as sf
from shapeform.data.spells import Spells
from shapeform.diagnostics.quantile_residuals import compute_quantile_residuals
from shapeform.errors import SeparationError
from shapeform.losses.concordance import compute_concordance
from tests.benchmarks.models_cox import simulate_sample

RESPONSE = "surv(start, stop, event)"


@pytest.fixture(scope="module")
def frame():
    """Spells with late entry, tied stop times and three strata."""
    rng, row_count = np.random.default_rng(0), 200
    frame = pd.DataFrame(rng.uniform(-1, 1, (row_count, 2)), columns=["a", "b"])
    frame["firm"] = np.arange(row_count) % 10
    eta = 2 * frame.a - frame.b + rng.normal(0, 0.7, 10)[frame.firm]
    frame["exact"] = 20 * (rng.exponential(size=row_count) / np.exp(eta)) ** 0.3
    frame["stop"] = np.ceil(frame.exact)
    frame["start"] = np.floor(frame.stop * rng.uniform(0, 0.7, row_count)) + 0.5
    frame["event"] = rng.binomial(1, 0.7, row_count)
    return frame.assign(site=rng.integers(3, size=row_count), w=rng.uniform(0.5, 2, row_count))


def test_strata_late_entry_and_ties_match_phreg(frame):
    result = sf.fit(f"{RESPONSE} ~ a + b | site + (firm > 4)", frame, loss="cox")
    options = {"entry": frame.start, "strata": 2 * frame.site + (frame.firm > 4), "ties": "efron"}
    expected = PHReg(frame.stop, frame[["a", "b"]], frame.event, **options).fit()
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(result.bse, expected.bse, rtol=1e-6)
    assert result.llf == pytest.approx(expected.llf)
    assert result.aic == pytest.approx(4 - 2 * expected.llf)
    assert f"{expected.llf:.6g}" in str(result.summary())


def test_survival_of_a_loaded_model_is_breslows_without_ties(frame, tmp_path):
    result = sf.fit("surv(exact, event) ~ a + b | site", frame, loss="cox")
    result.save(tmp_path / "model.json")
    times, risks = [0, 12.0, frame.exact[frame.event == 1].iloc[0], 1e3], result.predict()
    at_risk = (frame.site.values[:, None] == frame.site.values).astype(float)
    jumps = frame.event / ((at_risk * (frame.exact.values[:, None] <= frame.exact.values)) @ risks)
    baseline = at_risk @ (jumps.values[:, None] * (frame.exact.values[:, None] <= times))
    actual = sf.load(tmp_path / "model.json").predict_survival(frame, times)
    np.testing.assert_allclose(actual, np.exp(-risks.values[:, None] * baseline), atol=1e-12)
    pd.testing.assert_series_equal(pickle.loads(pickle.dumps(result)).bse, result.bse)
    survival = np.diag(result.predict_survival(frame, frame.exact))
    np.testing.assert_allclose(result.resid, frame.event + np.log(survival), atol=1e-9)
    assert result.predict_survival(frame[:1].assign(site=9), 5, "average").isna().all(axis=None)
    with pytest.raises(sf.ShapeformError, match="times must be nonnegative"):
        result.predict_survival(frame, [-1])


def test_frailty_errors_invert_the_penalized_information(frame):
    result = sf.fit("surv(stop, event) ~ a + b + re(firm)", frame, loss="cox")
    (frailty,) = result.state.predictor.random
    columns = np.column_stack([frame.a, frame.b, np.eye(10)[frame.firm]])
    model = PHReg(frame.stop, columns, frame.event, ties="efron")
    hessian = approx_fprime(np.append(result.params, frailty.effects), model.score, 1e-6)
    information = np.diag([0, 0] + [frailty.sd**-2] * 10) - hessian
    np.testing.assert_allclose(result.bse**2, np.linalg.inv(information).diagonal()[:2], rtol=1e-3)


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("lin(a, increasing)", {"cluster": "firm"}),
        ("spline(a, increasing)", {"weights": "w"}),
        ("tc(a, V=2)", {}),
        ("spline(a) + re(firm)", {"weights": "w"}),
        ("spline(cyclic(a, 3))", {"cluster": "firm"}),
        ("spline(a) subject to slope(a) >= 2.5", {}),
    ],
)
def test_fit_is_invariant_to_the_time_scale_and_exports(frame, term, options, tmp_path):
    term, _, condition = term.partition(" subject")
    formula = f"{RESPONSE} ~ {term} + b | site" + f" subject{condition}" * bool(condition)
    result = sf.fit(formula, frame, loss="cox", **options)
    rescaled = frame.assign(start=frame.start**2 + frame.site, stop=frame.stop**2 + frame.site)
    sf.fit(formula, rescaled, loss="cox", **options).save(tmp_path / "model.json")
    actual = sf.load(tmp_path / "model.json").get_prediction(frame).summary_frame()
    expected = result.get_prediction().summary_frame()
    np.testing.assert_allclose(actual.iloc[:, :4], expected.iloc[:, :4], rtol=1e-6, equal_nan=False)
    connection = sqlite3.connect(":memory:")
    frame.to_sql("spells", connection)
    scores = pd.read_sql(result.to_sql("spells", dialect="sqlite"), connection).iloc[:, -1]
    connection.close()
    np.testing.assert_allclose(scores, expected["mean"], rtol=1e-7)


def test_quantile_residuals_are_standard_normal():
    data = simulate_sample("line", 3_000)
    state = sf.fit("surv(time, event) ~ x + z", data, loss="cox").state
    residuals = compute_quantile_residuals(state.metadata.loss, state.sample, state.fit.fitted, 0)
    assert kstest(residuals.values, "norm").pvalue > 0.01


def test_chunks_do_not_change_the_fit(frame, monkeypatch):
    formula = f"{RESPONSE} ~ spline(a) + b | site"
    expected = sf.fit(formula, frame, loss="cox")
    expected_errors, expected_test = expected.bse, expected.test()
    monkeypatch.setattr("shapeform.losses.profiled._CHUNK_ENTRIES", 500)
    result = sf.fit(formula, frame, loss="cox")
    np.testing.assert_allclose(result.predict(), expected.predict(), rtol=1e-6)
    np.testing.assert_allclose(result.bse, expected_errors, rtol=1e-6)
    assert result.test().statistic == pytest.approx(expected_test.statistic, rel=1e-5)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("surv(stop - 15, event) ~ a", "the time stop - 15 is negative"),
        ("surv(stop, 0 * event) ~ a | site", "there are no events"),
        ("surv(stop, event + 1) ~ a", "must be 0 or 1"),
        ("surv(stop, start, event) ~ a", "the stop time start is not after the start time stop"),
        ("surv(stop) ~ a", r"write surv\(time, event\)"),
        ("stop ~ a", "needs the response surv"),
        ("surv(stop, event) ~ stop", "is also a covariate"),
        ("surv(start + 99 * site, stop + 99 * site, event) ~ a + site", "^site has one value"),
    ],
)
def test_bad_input_names_its_cause(frame, formula, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(formula, frame, loss="cox")


def test_surv_needs_the_cox_loss(frame):
    with pytest.raises(sf.ShapeformError, match="needs loss='cox'"):
        sf.fit(f"{RESPONSE} ~ a", frame)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ("a + censored", "censored"),
        ("a + early | site", "early"),
        ("a + I(a - exact)", "a combination of a and"),
        ("spline(exact, decreasing)", "exact in spline"),
    ],
)
def test_monotone_likelihood_is_separation(frame, terms, cause):
    data = frame.assign(censored=(frame.event == 0) & (frame.a > 0), early=frame.exact < 15)
    with pytest.raises(SeparationError, match=f"separation: {cause}"):
        sf.fit(f"surv(exact / 2, exact + 0, event) ~ {terms}", data, loss="cox")


def test_one_exception_or_a_sign_prevents_separation(frame):
    data = frame.assign(
        late=(frame.exact > 15) ^ (frame.exact == frame.exact[frame.event > 0].min())
    )
    result = sf.fit("surv(exact, event) ~ late", data, loss="cox")
    expected = PHReg(data.exact, 1.0 * data[["late"]], data.event).fit()
    np.testing.assert_allclose(result.params, expected.params, rtol=1e-5)
    result = sf.fit("surv(exact, event) ~ lin(stop, increasing)", data, loss="cox")
    assert result.params.item() == pytest.approx(0, abs=1e-8)


def test_concordance_counts_the_comparable_pairs(frame):
    frame = frame.assign(start=np.floor(frame.start), hazard=frame.a.round(1))
    pairs = frame[frame.event == 1].merge(frame, on="site", suffixes=("", "_other"))
    pairs = pairs.query("start_other < stop < stop_other + 1 - event_other")
    agreement = (1 + np.sign(pairs.hazard - pairs.hazard_other)) / 2
    spells = Spells(*frame[["start", "stop", "event"]].to_numpy().T)
    actual = compute_concordance(spells, *(frame[n].to_numpy() for n in ("site", "hazard", "w")))
    assert actual == pytest.approx(np.average(agreement, weights=pairs.w * pairs.w_other))


def test_study_and_regressor_score_by_concordance(frame):
    resampling = {"scheme": "group", "column": "part", "folds": 3, "repeats": 1}
    config = {"models": {"linear": f"{RESPONSE} ~ a + b | site"}, "resampling": resampling}
    study = sf.compare(config, data=frame.assign(part=np.minimum(frame.index // 60, 2)), jobs=1)
    train, test = frame[:120], frame[120:]
    features, target = ["a", "b", "site"], ["start", "stop", "event"]
    regressor = sf.ShapeRegressor("a + b | site", loss="cox").fit(train[features], train[target])
    spells, hazards = Spells(*test[target].to_numpy().T), regressor.predict(test[features])
    expected = compute_concordance(spells, test.site.to_numpy(), hazards, None)
    assert study.scores.query("n_test == 80").score.item() == pytest.approx(expected)
    regressor = pickle.loads(pickle.dumps(regressor))
    assert regressor.results_.state.metadata.loss.timeline is None
    assert regressor.score(test[features], test[target]) == pytest.approx(expected)
