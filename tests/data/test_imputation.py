import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.cli import main


@pytest.fixture
def incomplete_frame(frame):
    is_missing = frame.c < 0.2
    return frame.assign(
        a=frame.a.mask(is_missing), g=frame.g.mask(frame.c > 0.9), y=frame.y + 2 * is_missing
    )


def test_indicator_mode_equals_manual_imputation(incomplete_frame):
    res = sf.fit("y ~ tc(log(a)) + b + g", incomplete_frame, missing="indicator")
    assert res.graph.text == "y ~ tc(log(a)) + b + g + re(isna(a))"
    imputed = incomplete_frame.assign(gap=incomplete_frame.a.isna()).fillna(
        {"a": incomplete_frame.a.median(), "g": "(missing)"}
    )
    expected = sf.fit("y ~ tc(log(a)) + b + g + re(gap)", imputed).fittedvalues
    assert_allclose(res.predict(incomplete_frame), expected, 1e-5)
    assert list(res.predict_terms(by="covariate")) == ["Intercept", "a", "b", "g"]
    assert "shares a covariate" not in str(res.summary())
    assert np.isfinite(res.margins().effect).all()


def test_new_missing_values_are_imputed_by_median_or_mode(frame, tmp_path):
    sf.fit("y ~ a + g + C(k)", frame, missing="indicator").save(tmp_path / "model.json")
    res = sf.load(tmp_path / "model.json")
    typical = {"a": [frame.a.median()], "g": frame.g.mode()[:1], "k": frame.k.mode()[:1]}
    assert_allclose(res.predict({name: [None] for name in typical}), res.predict(typical))


@pytest.mark.parametrize(
    ("rhs", "has_indicator"),
    [
        ("C(k)", False),
        ("b | k", False),
        ("b + re(k)", False),
        ("tc(b, by=k)", False),
        ("k + isna(k)", False),
        ("grade", False),
        ("C(day)", False),
        ("b | day", False),
        ("day", True),
        ("spline(grade)", True),
        ("(grade == 'b')", True),
        ("cut(k, 2)", True),
    ],
)
def test_every_use_of_a_column(frame, rhs, has_indicator, tmp_path):
    k = frame.k.mask(frame.c < 0.2)
    grade = pd.cut(k, 4, labels=list("dcba"))
    data = frame.assign(k=k, grade=grade, day=pd.to_datetime(k, unit="D"))
    res = sf.fit(f"y ~ {rhs}", data, missing="indicator")
    assert res.nobs == len(data)
    assert ("re(isna(" in res.graph.text) == has_indicator
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(data), res.fittedvalues)
    assert_allclose(loaded.predict(data[k.isna()]), res.fittedvalues[k.isna()])


def test_a_rare_missing_indicator_without_events_is_shrunk(frame):
    event = frame.h == "yes"
    data = frame.assign(event=event, a=frame.a.mask(frame.index.isin(frame.index[~event][:2])))
    res = sf.fit("event ~ a", data, loss="binomial", missing="indicator")
    assert res.predict({"a": [None]}).iloc[0] > 0.1


def test_responses_and_exposures_are_not_imputed(incomplete_frame):
    assert sf.fit("a ~ b", incomplete_frame, missing="indicator").nobs == incomplete_frame.a.count()
    res = sf.fit("y ~ a", incomplete_frame, offset="log(a)", missing="indicator")
    assert res.nobs == incomplete_frame.a.count()
    with pytest.raises(sf.DataError, match="missing in every row"):
        sf.fit("y ~ b", incomplete_frame.assign(b=np.nan), missing="indicator")


def test_imputation_in_cli_estimator_and_compare(incomplete_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = sf.fit("y ~ a + g", incomplete_frame, missing="indicator").fittedvalues
    incomplete_frame.to_csv("rows.csv", index=False)
    assert main(["fit", "y ~ a + g", "rows.csv", "--missing", "indicator", "--save", "m.json"]) == 0
    assert main(["predict", "m.json", "rows.csv", "--out", "out.csv"]) == 0
    assert_allclose(pd.read_csv("out.csv").y, expected, 1e-6)
    X = incomplete_frame[["a", "g"]]
    assert_allclose(
        sf.ShapeRegressor("a + g", missing="indicator").fit(X, incomplete_frame.y).predict(X),
        expected,
    )
    trees = {"baseline": "decision_tree", "formula": "y ~ lin(a, increasing) + g"}
    models = {"line": "y ~ a + g", "trees": trees}
    config = {"data": {"missing": "indicator"}, "resampling": {"repeats": 2}, "models": models}
    study = sf.compare(config, incomplete_frame, jobs=1)
    assert len(study.data) == len(incomplete_frame)
    assert study.scores.score.notna().all()


@pytest.mark.parametrize("loss", ["squared", "binomial"])
def test_imputation_with_explicit_random_effects(incomplete_frame, loss, tmp_path):
    data = (
        incomplete_frame.assign(y=incomplete_frame.y > incomplete_frame.y.median())
        if loss == "binomial"
        else incomplete_frame
    )
    res = sf.fit("y ~ re(g) + a + re(k) + b", data, loss=loss, missing="indicator")
    imputed = data.assign(gap=data.a.isna()).fillna({"a": data.a.median(), "g": "(missing)"})
    expected = sf.fit("y ~ re(g) + a + re(k) + b + re(gap)", imputed, loss=loss)
    assert "(missing)" in res.terms[0].table.index
    assert_allclose(res.conf_int()[1:], expected.conf_int()[1:], 1e-3)
    complete = expected.params.Intercept + expected.terms[-1].table.effect.iloc[0]
    assert_allclose(res.params.Intercept, complete, 1e-3)
    assert_allclose(res.margins("b").std_err, expected.margins("b").std_err, 1e-3)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    predictions = loaded.get_prediction(data), expected.get_prediction(imputed)
    assert_allclose(*(prediction.summary_frame().mean_ci_upper for prediction in predictions), 1e-3)


def test_a_new_missing_value_in_a_random_factor_is_an_unseen_level(frame):
    data = frame.assign(y=frame.y + frame.k)
    res = sf.fit("y ~ a + re(k)", data, missing="indicator")
    assert_allclose(res.predict({"a": [1], "k": [None]}), res.predict({"a": [1], "k": [-99]}))


def test_an_average_slope_excludes_imputed_rows(incomplete_frame):
    res = sf.fit("y ~ a + b", incomplete_frame, missing="indicator")
    assert_allclose(res.margins("a").effect, res.params.a)
    assert_allclose(res.margins("a", kind="contrast").std_err, res.bse.a)
    assert res.margins("a", by=incomplete_frame.a.isna()).effect.isna().tolist() == [False, True]
    assert (res.margins("a", average=False).effect.isna() == incomplete_frame.a.isna()).all()


@pytest.mark.parametrize("fixed_values", [{"a": 1.0}, {"k": 2}])
def test_margins_at_a_value_take_its_random_effect(incomplete_frame, fixed_values):
    data = incomplete_frame.assign(y=np.exp((incomplete_frame.y + incomplete_frame.k) / 4))
    res = sf.fit("y ~ a + b + re(k)", data, loss="gamma", missing="indicator")
    expected = res.params.b * res.predict(data.assign(**fixed_values)).mean()
    assert_allclose(res.margins("b", at=fixed_values).effect, expected, 1e-6)


def test_crossings_use_complete_rows(incomplete_frame):
    res = sf.fit("y ~ a", incomplete_frame, missing="indicator")
    level = res.predict({"a": [incomplete_frame.a.median()]}).item()
    (crossing,) = res.crossings("a", level).itertuples()
    assert crossing.at == pytest.approx(incomplete_frame.a.median())
    band = res.get_prediction({"a": [crossing.ci_lower, crossing.ci_upper]}).summary_frame()
    assert_allclose((band.mean_ci_upper - band["mean"]).abs(), (band["mean"] - level).abs(), 0.01)


@pytest.mark.each_choice
@pytest.mark.parametrize("term", ["a", "spline(a)", "tc(a, V=5)", "a + re(team)"])
@pytest.mark.parametrize("cluster", [None, "team"])
def test_the_intercept_is_that_of_complete_rows(term, cluster, tmp_path):
    rng = np.random.default_rng(0)
    a, is_missing, team = rng.uniform(size=900), rng.uniform(size=900) < 0.3, np.arange(900) % 45
    y = 1 + a + 3 * is_missing + rng.normal(size=45)[team] + rng.normal(size=900)
    data = pd.DataFrame({"a": np.where(is_missing, np.nan, a), "team": team, "y": y})
    res = sf.fit(f"y ~ {term}", data, missing="indicator", cluster=cluster)
    # Shrinkage of so large an effect is negligible, so an unpenalized dummy is the reference.
    imputed = data.fillna({"a": data.a.median()}).assign(gap=1.0 * is_missing)
    reference = sf.fit(f"y ~ {term} + gap", imputed, cluster=cluster)
    assert_allclose(res.params.Intercept, reference.params.Intercept, atol=0.01)
    assert_allclose(res.bse.Intercept, reference.bse.Intercept, rtol=0.1)
    assert_allclose(res.conf_int().iloc[0], reference.conf_int().iloc[0], atol=0.04)
    assert_allclose(res.wald_test("Intercept = 0").statistic, res.tvalues.Intercept**2)
    table = res.terms[-1].table
    assert_allclose(table.effect, [0, reference.params.gap], atol=0.01)
    if not cluster:
        assert_allclose(table.std_err, [0, reference.bse.gap], rtol=0.1)
    contributions = res.predict_terms(data)
    assert_allclose(contributions.Intercept, res.params.Intercept)
    assert_allclose(contributions["re(isna(a))"], table.effect.to_numpy()[is_missing.astype(int)])
    assert_allclose(contributions.sum(axis=1), res.predict(data))
    res.save(tmp_path / "model.json")
    assert_allclose(sf.load(tmp_path / "model.json").conf_int(), res.conf_int(), rtol=1e-5)
