import numpy as np
import pandas as pd
import pytest

import shapeform as sf


def build_scored_study(frame, scores, metric="mse"):
    """A study with these scores, by model and split."""
    models = dict.fromkeys(scores, "hit ~ a\n    + b")
    repeats = len(next(iter(scores.values())))
    config = {"models": models, "metric": metric, "resampling": {"repeats": repeats}}
    study = sf.compare(config, frame.assign(hit=np.arange(len(frame)) % 2), jobs=1)
    assigned_scores = [scores[row.model][row.split] for row in study.scores.itertuples()]
    return sf.Study(study._task, study.scores.assign(score=assigned_scores))


@pytest.mark.parametrize(("metric", "sign"), [("mse", 1), ("auc", -1)])
def test_the_best_mean_ranks_first_and_is_the_reference(frame, metric, sign):
    losses = {"failing": [0, 0, np.nan], "erratic": [1, 1, 10], "steady": [2, 2, 2]}
    study = build_scored_study(
        frame, {name: sign * np.array(values) for name, values in losses.items()}, metric
    )
    assert study.summary().mean_rank.idxmax() == "steady"
    assert list(study.summary().index) == ["steady", "erratic", "failing"]
    differences = study.differences()
    assert set(differences.reference) == {"steady"}
    assert differences.difference["erratic"] == 2 * sign
    (axes,) = study.plot("differences").axes
    assert [label.get_text() for label in axes.get_yticklabels()] == list(study.summary().index)
    interval = axes.collections[0].get_segments()[1]
    assert interval.tolist() == [
        [differences.lower["erratic"], 1],
        [differences.upper["erratic"], 1],
    ]
    assert [note.get_text() for note in axes.texts] == ["reference", "failed on 1 split(s)"]


@pytest.mark.usefixtures("skip_rendering")
def test_the_report_rounds_and_the_files_do_not(frame, tmp_path):
    study = build_scored_study(frame, {"wild": [4000, 5000], "good": [1 / 30, 1 / 30]})
    study.report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "<td>0.03333</td>" in page
    assert " 0.03333 " in str(study)
    assert pd.read_csv(tmp_path / "summary.csv")["mean"][0] == pytest.approx(1 / 30, rel=1e-13)
    assert page.index("plot of differences") < page.index("<table") < page.index("plot of ranks")
    assert "hit ~ a\n    + b" in page
    assert "\\n" not in page


def test_many_models_get_a_panel_each(frame):
    study = build_scored_study(frame, {f"m{index}": [12 - index] for index in range(12)})
    panels = study.plot("ranks").axes
    assert [axes.get_title() for axes in panels] == list(study.summary().index)
    assert list(panels[2].lines[-1].get_ydata()) == [0] * 2 + [1] * 10


@pytest.mark.parametrize("scores", [{"alone": [1]}, {"p": [np.nan], "q": [np.nan]}])
def test_a_study_without_differences_is_reported(frame, tmp_path, scores):
    build_scored_study(frame, scores).report(tmp_path)
    assert (tmp_path / "report.html").read_text().count("<img") == 2


def test_a_failing_model_takes_one_line_of_the_report(frame, tmp_path):
    frame = frame.assign(key=range(len(frame)), a=frame.a.shift(2))
    models = {"plain": "y ~ a", "keyed": "y ~ C(key)"}
    sf.compare({"models": models, "resampling": {"repeats": 3}}, frame, jobs=1).report(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count("has the unseen level") == 1
    assert "unseen=" not in page
    assert "leaves out 2 row(s) with missing a" in page
