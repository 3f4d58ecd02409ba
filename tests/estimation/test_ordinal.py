"""The proportional odds loss, against statsmodels' OrderedModel."""

import sqlite3

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime

import shapeform as sf
from shapeform.cli import main
from shapeform.estimator import ShapeClassifier
from shapeform.losses.ordinal import MAX_CLASSES

LABELS = ["poor", "fair", "good", "it's best"]
STARS = np.array([1, 2, 4, 5])


def simulate_frame(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(1, 1, (row_count, 2)), columns=["a", "b"])
    frame["g"] = np.arange(row_count) % 5
    frame["latent"] = 2 * frame.a - frame.b + frame.g / 2 + rng.logistic(size=row_count)
    codes = np.digitize(frame.latent, [0, 2, 4])
    grade = pd.Categorical.from_codes(codes, LABELS, ordered=True)
    return frame.assign(stars=STARS[codes], grade=grade, text=grade.astype(str))


FRAME = simulate_frame()


def fit_ordinal(formula, data=FRAME, **options):
    return sf.fit(formula, data, loss="ordinal", **options)


def fit_reference(columns):
    """Return OrderedModel's fit to the centered columns, and its delta method."""
    model = OrderedModel(FRAME.stars, columns - columns.mean(), distr="logit")
    reference = model.fit(method="newton", disp=False)

    def compute_std_errors(function, covariance=None):
        gradient = np.atleast_2d(
            approx_fprime(reference.params.to_numpy(), function, centered=True)
        )
        covariance = reference.cov_params().to_numpy() if covariance is None else covariance
        return np.sqrt(np.sum(gradient @ covariance * gradient, axis=1))

    return model, reference, compute_std_errors


@pytest.mark.parametrize("terms", ["a + b", "a + b + C(g)"])
def test_linear_model_matches_ordered_model(terms, tmp_path):
    dummies = pd.get_dummies(FRAME.g, drop_first=True, dtype=float, prefix="g")
    columns = FRAME[["a", "b"]].join(dummies if "g" in terms else [])
    model, reference, compute_std_errors = fit_reference(columns)
    live = fit_ordinal(f"stars ~ {terms}", cov_type="classical")
    live.save(tmp_path / "model.json")

    def get_thresholds(params):
        return model.transform_threshold_params(params)[1:-1]

    for result in (live, sf.load(tmp_path / "model.json")):
        np.testing.assert_allclose(result.params, reference.params[: columns.shape[1]], rtol=1e-5)
        np.testing.assert_allclose(result.bse, reference.bse[: columns.shape[1]], rtol=1e-5)
        np.testing.assert_allclose([result.llf, result.aic], [reference.llf, reference.aic])
        table = result.thresholds
        assert list(table.index) == ["1/2", "2/4", "4/5"]
        np.testing.assert_allclose(table.threshold, get_thresholds(reference.params), atol=1e-5)
        np.testing.assert_allclose(table.std_err, compute_std_errors(get_thresholds), rtol=1e-4)
        np.testing.assert_allclose(result.predict_proba(FRAME), reference.predict(), atol=1e-6)
        np.testing.assert_allclose(result.predict(FRAME), reference.predict() @ STARS, atol=1e-5)
        errors = result.get_prediction(FRAME).summary_frame().mean_se
        expected = compute_std_errors(lambda params: model.predict(params) @ STARS)
        np.testing.assert_allclose(errors, expected, rtol=1e-4)


def test_margins_allow_for_the_thresholds():
    model, reference, compute_std_errors = fit_reference(FRAME[["a", "b"]])

    def compute_slope(params):
        high, low = (model.predict(params, np.add(model.exog, [step, 0])) for step in (1e-3, -1e-3))
        return np.mean((high - low) @ STARS, keepdims=True) / 2e-3

    table = fit_ordinal("stars ~ a + b").margins("a")
    np.testing.assert_allclose(table.effect, compute_slope(reference.params.to_numpy()), rtol=1e-5)
    np.testing.assert_allclose(table.std_err, compute_std_errors(compute_slope), rtol=1e-3)
    ratios = fit_ordinal("stars ~ a + b").margins("a", kind="ratio")
    odds_ratio = np.exp(reference.params.a)
    np.testing.assert_allclose(ratios.effect, odds_ratio, rtol=1e-5)
    np.testing.assert_allclose(ratios.std_err, odds_ratio * reference.bse.a, rtol=1e-4)


def test_clustered_thresholds_match_the_sandwich():
    clusters = np.argsort(np.argsort(FRAME.latent)) // 4  # correlates the scores within clusters
    model, reference, compute_std_errors = fit_reference(FRAME[["b"]])
    sums = pd.DataFrame(model.score_obs(reference.params.to_numpy())).groupby(clusters).sum()
    influence = sums.to_numpy() @ reference.cov_params().to_numpy()
    expected = compute_std_errors(
        lambda params: model.transform_threshold_params(params)[1:-1], influence.T @ influence
    )
    result = fit_ordinal("stars ~ b", cluster=clusters, cov_type="cluster")
    np.testing.assert_allclose(result.thresholds.std_err, expected, rtol=0.05)


@pytest.mark.parametrize("response", ["grade", f"ordered(text, {LABELS})"])
def test_ordered_factors_match_integers(response):
    result, expected = fit_ordinal(f"{response} ~ a + b"), fit_ordinal("stars ~ a + b")
    probabilities = result.predict_proba(FRAME)
    assert list(probabilities) == LABELS
    np.testing.assert_allclose(probabilities, expected.predict_proba(), atol=1e-9)
    np.testing.assert_allclose(result.predict(), probabilities @ np.arange(4))
    assert "poor/fair" in str(result.summary())


def test_two_classes_match_the_binomial_loss():
    data = FRAME.assign(y=FRAME.stars > 2)
    result, expected = fit_ordinal("y ~ a + b", data), sf.fit("y ~ a + b", data, loss="binomial")
    tables = [fit.get_prediction(data).summary_frame().iloc[:, :4] for fit in (result, expected)]
    np.testing.assert_allclose(*tables, atol=1e-6)


def test_class_without_rows_has_probability_zero():
    weights = 1.0 * (FRAME.grade != "fair")
    result = fit_ordinal("grade ~ a", weights=weights)
    expected = fit_ordinal("stars ~ a", FRAME[weights > 0]).predict_proba(FRAME)
    assert list(result.thresholds.index) == ["poor/good", "good/it's best"]
    np.testing.assert_allclose(result.predict_proba(FRAME), np.insert(expected, 1, 0, axis=1))
    assert "'fair' has no rows" in " ".join(str(result.summary()).split())


def test_class_with_one_row_is_cross_validated():
    data = FRAME[:80].assign(stars=np.r_[3, 9, FRAME.stars[2:80]])
    result = fit_ordinal("stars ~ em(a, V=cv)", data)
    assert np.isfinite(result.terms[0].cv_path.bounds).any()
    np.testing.assert_allclose(result.predict_proba().sum(axis=1), 1)
    assert result.predict_proba()[[3, 9]].to_numpy().min() > 0


def test_one_class_per_row_recovers_the_slopes():
    result = fit_ordinal("rank ~ a + b + g", FRAME.assign(rank=FRAME.latent.rank()))
    assert len(result.thresholds) == len(FRAME) - 1
    assert (np.abs(result.params - [2, -1, 0.5]) < 3 * result.bse).all()


@pytest.mark.parametrize(
    "terms",
    [
        "spline(a, increasing) + b + re(g)",
        "tc(a) + b + re(g; b)",
        "spline(a) + spline(cyclic(b, 10)) subject to slope(a) >= 1",
    ],
)
def test_terms_agree_live_loaded_and_in_sql(terms, tmp_path):
    data = FRAME[:200]
    result = fit_ordinal(f"grade ~ {terms}", data, weights=1 + data.index % 3)
    result.save(tmp_path / "model.json")
    loaded, new = sf.load(tmp_path / "model.json"), FRAME[["a", "b", "g"]][200:220].copy()
    new.iloc[0, 0] = np.nan
    pd.testing.assert_frame_equal(loaded.thresholds, result.thresholds)
    assert result.thresholds.std_err.between(0.1, 1).all()
    cumulative = expit(
        loaded.thresholds.threshold.values - loaded.predict(new, "link").values[:, None]
    )
    np.testing.assert_allclose(result.predict_proba(new).cumsum(axis=1).iloc[:, :-1], cumulative)
    connection = sqlite3.connect(":memory:")
    new.to_sql("new", connection)
    table = pd.read_sql(loaded.to_sql("new"), connection)
    connection.close()
    assert list(table) == ["prediction", *(f"probability_{label}" for label in LABELS)]
    expected = np.column_stack([result.predict(new), result.predict_proba(new)])
    np.testing.assert_allclose(table, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("I(0 * stars) ~ a", "has only the class 0"),
        ("text ~ a", r"unordered levels.*ordered\(text"),
        ("ordered(text, ['poor', 'fair']) ~ a", "list every level"),
        ("day ~ a", "holds dates"),
        ("latent ~ a", "must be integers or an ordered factor"),
        ("surv(stars, g > 1) ~ a", "needs loss='cox'"),
        ("stars ~ latent", "separation: latent"),
        ("stars ~ a + I(latent > 4)", "separation: .*latent > 4"),
        ("stars ~ a + I(latent > 2)", "separation: .*latent > 2"),
        ("stars ~ a | g", r"no fixed effects.*re\(g\)"),
    ],
)
def test_invalid_data_raises(formula, message):
    with pytest.raises(sf.ShapeformError, match=message):
        fit_ordinal(formula, FRAME.assign(day=pd.to_datetime(FRAME.stars, unit="D")))


def test_ordered_factor_under_another_loss_raises():
    with pytest.raises(sf.DataError, match="use loss='ordinal'"):
        sf.fit("grade ~ a", FRAME)


def test_random_intercepts_add_their_mean_variance_to_the_thresholds():
    fixed, random = (fit_ordinal(f"stars ~ a + b + {term}") for term in ("C(g)", "re(g)"))
    expected = np.sqrt(fixed.thresholds.std_err**2 + random.terms[-1].sd ** 2 / 5)
    np.testing.assert_allclose(random.thresholds.std_err, expected, rtol=0.03)


def test_too_many_classes_raise():
    values = np.arange(MAX_CLASSES + 1)
    with pytest.raises(sf.DataError, match=f"{MAX_CLASSES + 1} classes"):
        fit_ordinal("y ~ x", {"y": values, "x": values % 7})


def test_study_scores_held_out_probabilities():
    from sklearn.linear_model import LogisticRegression

    models = {
        "linear": "grade ~ a + b",
        "null": "grade ~ 1",
        "tree": {
            "formula": "grade ~ a + b",
            "baseline": "decision_tree",
            "params": {"max_depth": 1},
        },
        "multinomial": LogisticRegression(),
    }
    resampling = {"scheme": "time", "column": "time", "folds": 2}
    config = {"loss": "ordinal", "metric": ["log_loss", "mse"], "resampling": resampling}
    data = FRAME.assign(time=FRAME.index)
    scores = sf.compare({**config, "models": models}, data, jobs=1).scores
    scores = scores[scores.split == 0].set_index("model")
    train_count, test_count = scores.loc["linear", ["n_train", "n_test"]]
    test, result = data[train_count:][:test_count], fit_ordinal("grade ~ a + b", data[:train_count])
    codes = test.grade.cat.codes
    probabilities = result.predict_proba(test).to_numpy()[np.arange(test_count), codes]
    expected = [-np.log(probabilities).mean(), np.mean((result.predict(test) - codes) ** 2)]
    np.testing.assert_allclose(scores.loc["linear", ["log_loss", "mse"]].astype(float), expected)
    assert scores.log_loss["multinomial"] == pytest.approx(expected[0], rel=0.1)
    assert expected[0] < scores.log_loss["tree"] < scores.log_loss["null"]


@pytest.mark.parametrize(("column", "labels"), [("grade", LABELS), ("stars", STARS)])
def test_classifier_keeps_the_order_of_the_classes(column, labels):
    from sklearn.metrics import log_loss

    X, y = FRAME[["a", "b"]], FRAME[column]
    classifier = ShapeClassifier("a + b", ordered=column == "stars").fit(X, y)
    expected = fit_ordinal(f"{column} ~ a + b")
    probabilities = pd.DataFrame(classifier.predict_proba(X), columns=classifier.classes_)
    np.testing.assert_allclose(probabilities[labels], expected.predict_proba(), atol=1e-9)
    assert (classifier.predict(X) == expected.predict_proba().idxmax(axis=1)).all()
    assert log_loss(y, classifier.predict_proba(X)) == pytest.approx(-expected.llf / len(y))


def test_command_line_predicts_probabilities(tmp_path):
    data_path, model_path, output_path = (str(tmp_path / n) for n in ("a.csv", "m.json", "p.csv"))
    FRAME.to_csv(data_path)
    formula = f"ordered(text, {LABELS}) ~ a"
    main(["fit", formula, data_path, "--loss", "ordinal", "--save", model_path])
    main(["predict", model_path, data_path, "--out", output_path])
    expected = fit_ordinal(formula).predict_proba()
    np.testing.assert_allclose(pd.read_csv(output_path).iloc[:, 1:], expected, atol=1e-6)
