import copy
import pickle
import pydoc
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import shapeform as sf


@parametrize_with_checks([sf.ShapeRegressor("tc(x0)")])
def test_scikit_learns_checks(estimator, check):
    if check.func.__name__ == "check_regressors_train":
        # The check requires a good fit to data whose signal is in the fifth of ten columns.
        estimator = sf.ShapeRegressor("tc(x4)")
    if check.func.__name__ == "check_sample_weight_equivalence_on_dense_data":
        # Weights are precisions. Repeated rows increase the sample size, which reduces smoothing.
        estimator = sf.ShapeRegressor("tc(x0, smooth=none)")
    check(estimator)


def test_it_is_the_same_fit(frame):
    model = sf.ShapeRegressor("tc(a) + g").fit(
        frame[["a", "g", "y"]], frame.b, sample_weight=frame.w
    )
    expected = sf.fit("b ~ tc(a) + g", frame, "w").predict(frame)
    np.testing.assert_array_equal(model.predict(frame[["a", "g", "y"]]), expected)
    assert list(model.feature_names_in_) == ["a", "g", "y"]


def test_in_a_pipeline_under_a_search(frame):
    scale = make_column_transformer((StandardScaler(), ["a", "b"]))
    formulas = {"shaperegressor__formula": ["x0", "tc(x0) + x1"]}
    search = GridSearchCV(make_pipeline(scale, sf.ShapeRegressor()), formulas, cv=3).fit(
        frame, frame.y
    )
    assert search.best_estimator_[-1].formula == "tc(x0) + x1"


def test_a_formula_with_a_response_is_rejected(frame):
    with pytest.raises(sf.FormulaError, match="right-hand side"):
        sf.ShapeRegressor("y ~ a").fit(frame, frame.y)


def test_the_package_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps(sf)) is sf


def test_a_missing_value_in_a_frame_at_predict(frame):
    features = frame[["a", "g"]]
    new = features.assign(a=features.a.mask(features.index == 1003))
    with pytest.raises(ValueError, match="a is missing in row 1003"):
        sf.ShapeRegressor("a + g").fit(features, frame.y).predict(new)
    predicted = sf.ShapeRegressor("a + g", missing="drop").fit(features, frame.y).predict(new)
    assert np.flatnonzero(np.isnan(predicted)).tolist() == [3]


@parametrize_with_checks([sf.ShapeClassifier()])
def test_scikit_learns_checks_of_a_classifier(estimator, check):
    if check.func.__name__ == "check_classifiers_train":
        estimator = sf.ShapeClassifier("spline(x0, x1)")  # the signal is in both columns
    if check.func.__name__ == "check_sample_weight_equivalence_on_dense_data":
        estimator = sf.ShapeClassifier("x0")  # as above
    check(estimator)


def test_the_classifier_is_the_binomial_fit(frame):
    X, late = frame[["a", "g"]], frame.y > 7.3
    labels, formula = np.where(late, "late", "early"), "spline(a, increasing) + g"
    model = sf.ShapeClassifier(formula).fit(X, labels)
    expected = sf.fit(f"late ~ {formula}", X.assign(late=late), loss="binomial").fittedvalues
    np.testing.assert_allclose(model.predict_proba(X)[:, 1], expected)
    assert list(model.predict(X)) == list(np.where(expected > 0.5, "late", "early"))
    calibrated = CalibratedClassifierCV(model, cv=2)
    assert cross_val_score(calibrated, X, labels, scoring="roc_auc", cv=2).min() > 0.8


def test_missing_values_that_the_formula_fills(frame):
    X = frame[["a"]].mask(frame[["a"]] > 4).to_numpy()
    model = sf.ShapeRegressor("fillna(x0, 0) + isna(x0)").fit(X, frame.y)
    assert np.isfinite(model.predict(X)).all()


def test_a_level_without_events_still_gets_a_classifier(frame):
    event = (frame.h == "yes") & (frame.g != "west")
    model = sf.ShapeClassifier("g").fit(frame[["g"]], event)
    assert model.separated_
    proportions = event.groupby(frame.g).transform("mean")
    np.testing.assert_allclose(model.predict_proba(frame[["g"]])[:, 1], proportions, atol=0.01)


def test_a_tilde_in_a_comment_is_no_response():
    X = np.arange(5.0).reshape(-1, 1)
    fitted = sf.ShapeRegressor("x0  # was y ~ tc(x0)").fit(X, 2 * X[:, 0])
    np.testing.assert_allclose(fitted.predict([[10]]), 20)


@pytest.mark.parametrize("estimator_class", [sf.ShapeRegressor, sf.ShapeClassifier])
def test_the_default_formula_reads_the_first_column(frame, estimator_class):
    features, y = frame[["a", "b"]].rename(columns={"a": "floor area"}), 1 * (frame.y > 7.5)
    expected = estimator_class().fit(features.to_numpy(), y)
    actual = estimator_class().fit(features, y)
    np.testing.assert_allclose(actual.results_.predict(), expected.results_.predict())
    np.testing.assert_allclose(actual.predict(features), expected.predict(features.to_numpy()))


def test_introspection_works_without_scikit_learn(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "shapeform.estimator")
    assert not hasattr(sf, "ShapeClassifier")
    assert "summary_table" in pydoc.render_doc(sf)
    with pytest.raises(sf.ConfigError, match="'sklearn' extra"):
        sf.ShapeRegressor()


@pytest.mark.parametrize(
    "formula", ["a * g", "spline(a, by=g) + g", "spline(ordered(g, ['east', 'north', 'west']))"]
)
def test_an_unseen_level_is_predicted_as_the_most_frequent(frame, formula):
    X = frame[["a", "g"]]
    model = sf.ShapeRegressor(formula).fit(X, frame.y)
    new = X[:3].assign(g=["south", "east", "west"])
    expected = model.results_.predict(new.replace({"south": X.g.mode()[0]}))
    with pytest.warns(UserWarning, match="g has an unseen level"):
        np.testing.assert_allclose(model.predict(new), expected)
    assert np.isnan(model.set_params(unseen="nan").predict(new)).tolist() == [True, False, False]
    with pytest.raises(sf.DataError, match="unseen level 'south'"):
        model.set_params(unseen="raise").predict(new)


def test_an_unseen_fixed_effect_is_the_average(frame):
    model = sf.ShapeRegressor("a | g").fit(frame[["a", "g"]], frame.y)
    new = {"a": 2.0, "g": "south"}
    np.testing.assert_allclose(model.predict(new), model.results_.predict(new, unseen="average"))


def test_a_rare_level_leaves_a_search_finite(frame):
    X = frame[["a", "g"]].assign(g=["south", *frame.g[1:]])
    search = GridSearchCV(sf.ShapeRegressor(), {"formula": ["a", "a + g"]}, cv=3)
    with pytest.warns(UserWarning, match="unseen level"):
        search.fit(X, frame.y)
    assert search.best_params_ == {"formula": "a + g"}
    with pytest.raises(sf.ConfigError, match="unseen"):
        sf.ShapeRegressor("a", unseen="ignore").fit(X, frame.y)


def test_a_class_label_is_never_derived_from_nan(frame):
    model = sf.ShapeClassifier("g", unseen="nan").fit(frame[["g"]], frame.y > 7.3)
    assert np.isnan(model.predict_proba({"g": "south"})).all()
    with pytest.raises(sf.DataError, match="unseen level 'south'"):
        model.predict({"g": "south"})


@pytest.mark.parametrize("estimator_class", [sf.ShapeRegressor, sf.ShapeClassifier])
def test_a_pickle_has_no_training_rows(frame, estimator_class):
    X, y = frame[["a", "b", "g"]], 1 * (frame.y + frame.c > 8)
    model = estimator_class("spline(a, increasing) + b + re(g)").fit(X, y)
    model.results_.summary()
    content = pickle.dumps(model)
    assert not any(np.float64(value).tobytes() in content for value in X.b)
    repeated = estimator_class(model.formula).fit(pd.concat([X] * 20), np.tile(y, 20))
    assert len(pickle.dumps(repeated)) < 2 * len(content)
    restored = pickle.loads(pickle.dumps(pickle.loads(content)))
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    assert restored.results_.to_sql("rows") == model.results_.to_sql("rows")
    pd.testing.assert_frame_equal(
        restored.results_.predict_terms(X), model.results_.predict_terms(X)
    )
    with pytest.raises(sf.DataError, match="unpickled estimator"):
        restored.results_.summary()
    for original in (model, copy.copy(model), copy.deepcopy(model)):
        assert len(original.results_.resid) == len(X)
