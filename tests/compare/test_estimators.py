import numpy as np
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import shapeform as sf


def run_study(rows, models, **settings):
    return sf.compare({"models": models, "resampling": {"repeats": 2}, **settings}, rows, jobs=1)


def assert_equal_scores(study, rtol):
    assert not study.scores.error.any()
    actual, expected = study.scores.pivot(index="model", columns="split", values="score").to_numpy()
    np.testing.assert_allclose(actual, expected, rtol=rtol)


@pytest.mark.usefixtures("skip_rendering")
def test_a_pipeline_gets_named_columns_weights_and_the_offset(frame, tmp_path):
    encoder = make_column_transformer((OneHotEncoder(drop="first"), ["g"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LinearRegression())
    models = {"pipeline": pipeline, "formula": "log(y) ~ a + g"}
    study = run_study(frame, models, data={"weights": "w", "offset": "c"})
    assert_equal_scores(study, 1e-9)
    assert not hasattr(pipeline[-1], "coef_")
    assert list(study.refit("pipeline", 0).estimator.feature_names_in_) == ["a", "g"]
    study.report(tmp_path / "report.html")
    assert "LinearRegression()" in (tmp_path / "report.html").read_text()


def test_a_classifier_is_scored_by_its_probabilities(frame):
    data = frame[["a", "b", "k"]].assign(late=frame.y + frame.c > 8)
    classifier = {"estimator": LogisticRegression(C=1e12, tol=1e-10), "formula": "late ~ . - k"}
    models = {"classifier": classifier, "formula": "late ~ a + b"}
    assert_equal_scores(run_study(data, models, loss="binomial", metric="log_loss"), 1e-4)


def test_an_offset_under_a_log_link_is_an_exposure(frame):
    models = {"rate": PoissonRegressor(alpha=0, tol=1e-10), "formula": "k ~ a"}
    assert_equal_scores(run_study(frame, models, loss="poisson", data={"offset": "log(w)"}), 1e-5)


def test_the_seed_of_the_study_fills_random_state(frame):
    models = {name: {"estimator": RandomForestRegressor(3), "formula": "y ~ a"} for name in "pq"}
    assert_equal_scores(run_study(frame, models), 0)


def test_checkpoints_depend_on_the_parameters(frame):
    tasks = [run_study(frame, {"f": "y ~ a", "e": Ridge(alpha)})._task for alpha in (1, 1, 2)]
    first, same, other = (task.compute_fingerprint() for task in tasks)
    assert first == same != other


def test_a_config_file_cannot_name_an_estimator(frame, tmp_path):
    path = tmp_path / "study.toml"
    path.write_text('[models]\nm = { estimator = "sklearn.svm.SVR", formula = "y ~ a" }')
    with pytest.raises(sf.ConfigError, match="Only Python can pass one"):
        sf.compare(path, frame)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Ridge(), "no model names the response"),
        (Ridge, "an instance"),
        ({"estimator": Ridge(), "formula": "y ~ log(a)"}, "plain columns"),
        ({"estimator": LinearSVC(), "formula": "y ~ a"}, "no method predict_proba"),
        ({"estimator": KNeighborsRegressor(), "formula": "y ~ a"}, "no parameter sample_weight"),
    ],
)
def test_an_unusable_estimator_is_rejected_before_any_fit(frame, model, message):
    with pytest.raises(sf.ConfigError, match=message):
        run_study(frame, {"model": model}, data={"weights": "w"})
