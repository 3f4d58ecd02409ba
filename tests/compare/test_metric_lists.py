import numpy as np
import pandas as pd
import pytest

import shapeform as sf

MODELS = {"small": "late ~ b", "large": "late ~ a + b"}
METRICS = ["log_loss", "auc", "mae"]


def run_study(frame, metric, **resampling):
    config = {"models": MODELS, "metric": metric, "loss": "binomial"}
    data = frame.assign(late=frame.y + frame.c > 8)
    return sf.compare(config | {"resampling": resampling or {"repeats": 3}}, data, jobs=1)


def test_each_metric_equals_a_study_of_its_own(frame):
    study = run_study(frame, METRICS, repeats=2, train=[0.8, 0.5])
    assert study.metric == "log_loss"
    for metric in METRICS:
        expected = run_study(frame, metric, repeats=2, train=[0.8, 0.5])
        selected = study.select(metric=metric)
        columns = ["score", "rank"]
        pd.testing.assert_frame_equal(selected.scores[columns], expected.scores[columns])
        pd.testing.assert_frame_equal(selected.differences(), expected.differences())
        means = study.summary()["mean" if metric == "log_loss" else metric]
        assert means.to_dict() == expected.summary()["mean"].to_dict()
    label = study.select(metric="auc").select(["large"]).plot("differences").axes[0].get_xlabel()
    assert label.startswith("auc") and "higher is better" in label


@pytest.mark.usefixtures("skip_rendering")
def test_the_report_has_every_metric(frame, tmp_path):
    study = run_study(frame, METRICS[:2])
    study.report(tmp_path)
    assert "Differences in auc (higher is better)" in (tmp_path / "report.html").read_text()
    written = pd.read_csv(tmp_path / "differences_auc.csv")
    np.testing.assert_allclose(written.lower, study.select(metric="auc").differences().lower)


def test_an_undefined_metric_leaves_the_others(frame):
    study = run_study(frame, METRICS, repeats=1, train=0.995)  # one test row has no auc
    assert study.scores.auc.isna().all() and study.scores.score.notna().all()
    assert study.scores.error.str.contains("no auc").all()


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ([], "at least 1"),
        (["mse", "mse"], "twice"),
        (["mse", "aucc"], "did you mean 'auc'"),
        (["mse", "pinball"], "goes with loss"),
    ],
)
def test_an_invalid_list_is_rejected(frame, metric, message):
    with pytest.raises(sf.ConfigError, match=message):
        run_study(frame, metric)


@pytest.mark.parametrize("settings", [{}, {"metric": "concordance"}, {"metric": ["concordance"]}])
def test_a_survival_study_is_ranked_by_concordance(frame, settings):
    models = {"noise": "surv(y, died) ~ c", "signal": "surv(y, died) ~ a + b"}
    config = {"models": models, "resampling": {"repeats": 1}, **settings}
    data = frame.assign(died=1)
    study = sf.compare(config, data, jobs=1)
    test = data.iloc[study.splits[0][1]]
    hazard, time = study.refit("signal", 0).predict(test).to_numpy(), test.y.to_numpy()
    expected = (hazard[:, None] > hazard)[time[:, None] < time].mean()
    assert study.summary().index[0] == "signal"
    assert study.summary()["mean"]["signal"] == pytest.approx(expected)
