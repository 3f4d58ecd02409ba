"""Odds, rate and hazard ratios, and random draws of predictions."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import shapeform as sf

DRAW_COUNT = 10_000


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 400
    frame = pd.DataFrame({"x": rng.uniform(1, 5, row_count), "z": rng.normal(size=row_count)})
    frame["f"], frame["g"] = rng.choice(list("pqr"), row_count), np.arange(row_count) % 12
    eta = np.log(frame.x) - 1 + 0.3 * frame.z
    return frame.assign(
        event=rng.binomial(1, expit(eta)),
        count=rng.poisson(np.exp(eta + 1) * rng.gamma(2, 0.5, row_count)),
        share=rng.binomial(20, expit(eta)) / 20,
        trials=20,
        time=rng.exponential(np.exp(-eta)),
        y=eta + rng.normal(size=12)[frame.g] + rng.gamma(2, size=row_count),
    )


def test_odds_ratios_match_statsmodels(data):
    res = sf.fit("event ~ z + f", data, loss="binomial")
    reference = smf.logit("event ~ z + f", data).fit(disp=0)
    expected = np.exp(reference.conf_int().assign(ratio=reference.params))
    expected = expected.loc[["z", "f[T.q]", "f[T.r]"], ["ratio", 0, 1]].to_numpy()
    table = res.margins(kind="ratio")
    assert table[["effect", "ci_lower", "ci_upper"]].to_numpy() == pytest.approx(expected, rel=1e-5)
    assert set(table.measure) == {"odds ratio"}
    header, *rows = res.summary(exponentiate=True).grids[1].rows
    (row,) = (row for row in rows if row[0] == "z")
    assert header[1] == "odds ratio"
    assert [float(row[i]) for i in (1, 5, 6)] == pytest.approx(expected[0], abs=1e-3)


@pytest.mark.parametrize(
    ("formula", "loss", "name"),
    [
        ("count ~ spline(log(x), increasing) + (x > 3) + z", "poisson", "rate ratio"),
        ("surv(time, event) ~ spline(x) + z", "cox", "hazard ratio"),
        ("count ~ spline(x) + z", "ordinal", "odds ratio"),
        ("log10(time) ~ spline(x, f)", "squared", "geometric mean ratio"),
    ],
)
def test_a_ratio_curve_is_one_at_its_reference_and_matches_margins(data, formula, loss, name):
    res, is_logged = sf.fit(formula, data, loss=loss), "log(x)" in formula
    (axes,) = res.plot(reference={"x": 2.8}).axes
    grid, ratios = axes.lines[0].get_data()
    band = np.vstack([path.vertices for path in axes.collections[0].get_paths()])
    is_reference = grid == (np.log(2.8) if is_logged else 2.8)
    assert ratios[is_reference].tolist() == [1]
    assert set(band[band[:, 0] == grid[is_reference], 1]) == {1}
    assert axes.get_ylabel() == f"{name} relative to x = 2.8"
    point = grid[250]
    row = res.margins({"x": (2.8, np.exp(point) if is_logged else point)}, kind="ratio").iloc[0]
    limits = np.sort(band[band[:, 0] == point, 1])
    assert [ratios[250], *limits] == pytest.approx(
        [row.effect, row.ci_lower, row.ci_upper], rel=1e-3
    )


@pytest.mark.parametrize("loss", ["squared", "probit"])
def test_a_link_without_ratios_is_rejected(data, loss):
    res = sf.fit("event ~ spline(x)", data, loss=loss)
    for call in (
        lambda: res.margins(kind="ratio"),
        lambda: res.summary(exponentiate=True),
        lambda: res.plot(reference={"x": 2}),
    ):
        with pytest.raises(sf.ConfigError, match=f"loss='{loss}' gives no ratio"):
            call()


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("y ~ spline(x) + z | g", "squared"),
        ("y ~ spline(x) + re(g; z)", "squared"),
        ("y ~ tc(x, smooth=none)", "squared"),
        ("event ~ spline(x) + re(g)", "binomial"),
        ("surv(time, event) ~ spline(x)", "cox"),
        ("count ~ spline(x)", "ordinal"),
    ],
)
def test_draws_have_the_intervals_of_get_prediction(data, formula, loss, tmp_path):
    res = sf.fit(formula, data, loss=loss)
    new = data[:4].assign(g=[0, 1, 2, 99], x=[1.2, np.nan, 3, 4.5])
    draws = res.sample_predictions(new, DRAW_COUNT, unseen="average")
    frame = res.get_prediction(new, unseen="average").summary_frame()
    expected = frame[["mean_ci_lower", "mean", "mean_ci_upper"]].T.to_numpy()
    errors = (np.quantile(draws, [0.025, 0.5, 0.975], axis=1) - expected) / frame.mean_se.to_numpy()
    assert np.isnan(errors[:, 1]).all()
    assert np.abs(errors[:, [0, 2, 3]]).max() < 0.12
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.sample_predictions(new, DRAW_COUNT, unseen="average"), draws)


def test_rows_share_the_error_of_their_level(data):
    res = sf.fit("y ~ z + re(g)", data)
    new = {"z": [0, 1, 0, 1, 0], "g": [3, 3, 98, 98, 99]}
    draws = res.sample_predictions(new, DRAW_COUNT).to_numpy()
    assert (draws[[1, 3]] - draws[[0, 2]]).std(axis=1) == pytest.approx(res.bse["z"], rel=0.15)
    assert (draws[4] - draws[2]).std() == pytest.approx(2**0.5 * res.terms[1].sd, rel=0.15)


def test_outcomes_have_the_intervals_of_get_prediction(data):
    res = sf.fit("y ~ spline(x) + re(g)", data)
    draws = res.sample_predictions(data[:3], DRAW_COUNT, outcomes=True)
    expected = res.get_prediction(data[:3]).summary_frame(0.2)[["obs_ci_lower", "obs_ci_upper"]]
    assert np.quantile(draws, [0.1, 0.9], axis=1).T == pytest.approx(expected.to_numpy(), abs=0.15)


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("event", {"loss": "binomial"}),
        ("share", {"loss": "binomial", "weights": "trials"}),
        ("count", {"loss": "poisson"}),
        ("count", {"loss": "negbin"}),
        ("count", {"loss": "ordinal"}),
    ],
)
def test_discrete_outcomes_resemble_the_responses(data, response, options):
    res = sf.fit(f"{response} ~ log(x) + z", data, **options)
    draws = res.sample_predictions(data, 200, outcomes=True).to_numpy()
    assert 20 * draws == pytest.approx(np.round(20 * draws))
    expected = data[response].mean(), data[response].std()
    assert (draws.mean(), draws.std()) == pytest.approx(expected, rel=0.1)


def test_bad_options_are_named(data):
    res = sf.fit("surv(time, event) ~ spline(x)", data, loss="cox")
    for call, message in (
        (lambda: res.sample_predictions(data, draw_count=0), "draw_count must be"),
        (lambda: res.sample_predictions(data, outcomes=True), "not available for this cox"),
        (lambda: res.plot(reference=2.8), "reference must map"),
        (lambda: res.plot(reference={"w": 1}), "'w'"),
        (lambda: res.plot("slopes", reference={"x": 1}), "reference= is for"),
    ):
        with pytest.raises(sf.ConfigError, match=message):
            call()
