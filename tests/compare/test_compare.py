import json
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from scipy import stats

import shapeform as sf
from shapeform.cli import main
from shapeform.compare import runner
from shapeform.compare.task import ComparisonTask

MODELS = {"line": "y ~ a + b", "curve": "y ~ tc(a, V=[0.5, 5]) + scale(b)"}
TOML = """
[data]
source = "data.csv"
[resampling]
repeats = 6
[models]
line = "y ~ a + b"
"=cmd|<b>$x^$" = "y ~ tc(a) + b"
"""


def run_study(frame, models=MODELS, metric="mse", settings=None, **resampling):
    config = {"models": models, "metric": metric, "data": settings or {}, "resampling": resampling}
    return sf.compare(config, data=frame, jobs=1)


def create_local_cluster(thread_count, processes):
    return LocalCluster(
        n_workers=1,
        threads_per_worker=thread_count,
        processes=processes,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # the usual port may be taken
    )


@pytest.fixture
def study_directory(frame, tmp_path):
    frame.to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "study.toml").write_text(TOML)
    return tmp_path


@pytest.mark.parametrize("metric", ["mse", "rmse", "mae"])
def test_scores_equal_a_plain_loop(frame, metric):
    models = MODELS if metric == "mse" else {"curve": "y ~ tc(a)"}  # tuning is tested once
    study = run_study(frame, models, metric, {"weights": "w"}, repeats=2, train=[0.8, 0.3])
    assert study.scores.n_train.unique().tolist() == [160, 60]
    for row in study.scores.itertuples():
        train, test = (frame.iloc[rows] for rows in study.splits[row.split])
        errors = (test.y - sf.fit(models[row.model], train, weights="w").predict(test)).abs()
        mean = np.average(errors if metric == "mae" else errors**2, weights=test.w)
        assert row.score == (mean**0.5 if metric == "rmse" else mean)
    assert study.refit("curve", 3).nobs == 60


def test_all_models_use_the_same_rows(frame):
    frame.loc[1000:1009, "c"] = np.nan
    study = run_study(
        frame, {"p": "y ~ a", "q": "y ~ c"}, settings={"where": "g != 'west'"}, repeats=1
    )
    assert study.data.index.equals(frame.dropna().query("g != 'west'").index)


def test_a_transformed_response_is_learned_on_the_training_rows(frame):
    study = run_study(frame, {"mean": "center(y) ~ 1"}, repeats=1)
    train, test = (frame.y.iloc[rows] for rows in study.splits[0])
    assert study.scores.score[0] == pytest.approx(np.mean((test - train.mean()) ** 2))


def test_folds_groups_and_times(frame):
    frame["id"] = np.arange(200) % 23
    tests = [test for _, test in run_study(frame, {"p": "y ~ a"}, scheme="kfold", folds=4).splits]
    assert sorted(np.concatenate(tests)) == list(range(200))
    for train, test in run_study(
        frame, {"p": "y ~ a"}, scheme="group", column="id", repeats=2
    ).splits:
        assert not set(frame.id.iloc[train]) & set(frame.id.iloc[test])
    frame["day"] = (pd.Timestamp("2020-01-25") + pd.to_timedelta(frame.id, "D")).astype(str)
    for train, test in run_study(frame, {"p": "y ~ a"}, scheme="time", column="day").splits:
        assert frame.id.iloc[train].max() + 1 == frame.id.iloc[test].min()


def test_a_failure_is_recorded_and_ranks_last(frame):
    frame.loc[1000, "g"] = "rare"
    study = run_study(frame, {"poor": "y ~ 1", "good": "y ~ a + b + g"}, scheme="kfold")
    (failed,) = study.scores[study.scores.score.isna()].itertuples()
    assert (failed.model, failed.rank) == ("good", 2)
    assert "unseen level 'rare'" in failed.error
    good = study.summary().loc["good"]
    assert (good["mean"], good.failed, good.best, good.mean_rank) == (np.inf, 1, 0.8, 1.2)
    assert study.differences().difference.isna().all()


def test_differences_are_corrected_for_overlap(frame):
    study = run_study(frame, {"line": "y ~ a + b", "log": "y ~ log(a) + b"}, repeats=10, train=0.75)
    wide = study.scores.pivot(index="split", columns="model", values="score")
    differences = wide["line"] - wide["log"]
    half_width = stats.t.ppf(0.975, 9) * differences.std() * np.sqrt(1 / 10 + 1 / 3)
    assert study.differences("log").upper["line"] == pytest.approx(differences.mean() + half_width)


@pytest.mark.parametrize("alpha", [0.0, 1.0, 95, -0.05, np.nan, "0.05"])
def test_differences_check_alpha(frame, alpha):
    with pytest.raises(sf.ConfigError, match="alpha must lie between 0 and 1"):
        run_study(frame, {"p": "y ~ a", "q": "y ~ b"}, repeats=2).differences(alpha=alpha)


def test_a_learning_curve_is_drawn_and_reported(frame, tmp_path):
    study = run_study(frame, {"mean": "y ~ 1", "line": "y ~ a + b"}, repeats=2, train=[0.3, 0.8])
    wins = [line.get_xydata().tolist() for line in study.plot().axes[0].lines]
    assert wins == [[[60, 0], [160, 0]], [[60, 1], [160, 1]]]
    (axes,) = study.plot("ranks", train=0.3).axes
    assert axes.get_title() == "60 training rows"
    assert [list(line.get_ydata()) for line in axes.lines] == [[0, 1], [1, 1]]
    study.report(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") == 3


def test_select_ranks_again(frame):
    study = run_study(frame, {"a": "y ~ 1", "b": "y ~ a", "c": "y ~ a + b + g"}, repeats=3)
    assert study.select(["a", "b"]).summary().mean_rank.to_dict() == {"b": 1, "a": 2}


def test_baselines(frame):
    names = ["gradient_boosting", "random_forest", "decision_tree", "mlp"]
    models = {name: {"baseline": name, "formula": "y ~ a + b + g"} for name in names}
    study = run_study(frame, models | {"mean": "y ~ 1"}, settings={"weights": "w"}, repeats=1)
    assert study.summary().index[-1] == "mean"
    assert not study.summary().failed.any()


def test_any_number_of_workers_and_a_cluster_give_the_same_scores(frame):
    config = {"models": MODELS, "resampling": {"repeats": 6}}  # more splits than the 4 Dask threads
    scores = [sf.compare(config, data=frame[:60], jobs=jobs).scores.score for jobs in (1, 2)]
    with create_local_cluster(4, processes=True) as cluster:
        scores.append(
            sf.compare(config, data=frame[:60], scheduler=cluster.scheduler_address).scores.score
        )
    assert scores[0].equals(scores[1])
    assert scores[0].equals(scores[2])


def test_a_study_survives_a_worker_restart_and_reports_a_cluster_restart(frame, monkeypatch):
    config = {"models": {"line": "y ~ a + b"}, "resampling": {"repeats": 40}}
    expected = sf.compare(config, data=frame, jobs=1).scores.score
    pending_faults = []
    monkeypatch.setattr(
        runner.tqdm, "update", lambda bar: pending_faults and pending_faults.pop()()
    )
    with create_local_cluster(1, processes=False) as cluster:

        def replace_worker():
            cluster.sync(cluster.workers[0].close)
            cluster.scale(2)  # the closed worker still counts

        pending_faults.append(replace_worker)
        study = sf.compare(config, data=frame, scheduler=cluster.scheduler_address)
        assert not pending_faults
        assert study.scores.score.equals(expected)

        config["resampling"]["repeats"] = 500
        pending_faults.append(lambda: client.restart(wait_for_workers=False))
        with (
            Client(cluster, set_as_default=False) as client,
            pytest.raises(sf.ConfigError, match="stopped or dropped the study"),
        ):
            sf.compare(config, data=frame, scheduler=cluster.scheduler_address)


@pytest.mark.parametrize("change", [None, "data", "config"])
@pytest.mark.usefixtures("skip_rendering")
def test_an_interrupted_study_resumes_unless_anything_changed(study_directory, monkeypatch, change):
    command = [
        "compare",
        str(study_directory / "study.toml"),
        "--out",
        str(study_directory / "out"),
        "--jobs",
        "1",
    ]
    score, calls = ComparisonTask.score_split, []

    def interrupt_fourth_split(self, split):
        calls.append(split)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return score(self, split)

    monkeypatch.setattr(ComparisonTask, "score_split", interrupt_fourth_split)
    assert main(command) == 130
    (journal,) = (study_directory / "out").iterdir()
    journal.write_text(journal.read_text() + json.dumps([{"split": 4}])[:-3])
    if change == "data":
        pd.read_csv(study_directory / "data.csv").eval("y = y + a").to_csv(
            study_directory / "data.csv", index=False
        )
    if change == "config":
        (study_directory / "study.toml").write_text("seed = 1\n" + TOML)
    assert main(command) == 0
    assert calls[4:] == list(range(0 if change else 3, 6))
    expected = sf.compare(study_directory / "study.toml", jobs=1).scores.score
    np.testing.assert_allclose(
        pd.read_csv(study_directory / "out/scores.csv").score, expected, rtol=1e-13
    )


def test_model_names_are_escaped(study_directory):
    sf.compare(study_directory / "study.toml", jobs=1).report(study_directory / "out")
    page = (study_directory / "out/report.html").read_text()
    assert "<b>" not in page
    assert "=cmd|&lt;b&gt;$x^$" in page
    assert "http" not in page.split("base64,")[0]
    for name in ("scores", "summary", "differences"):
        text = (study_directory / f"out/{name}.csv").read_text()
        assert text.count("=cmd") == text.count("'=cmd") > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sead": 1}, "unknown key 'sead'; did you mean 'seed'"),
        ({"resampling": {"repeat": 3}}, "'resampling.repeat'; did you mean 'repeats'"),
        ({"resampling": {"scheme": "kfolds"}}, "did you mean 'kfold'"),
        ({"resampling": {"folds": 3}}, "does not apply"),
        ({"resampling": {"train": 1.5}}, "less than 1"),
        ({"resampling": {"train": 0.001}}, "leaves 0 of 200 rows"),
        ({"resampling": {"scheme": "group", "column": "g"}}, "too many for 3 distinct values"),
        ({"resampling": {"scheme": "time", "column": "g", "folds": 2}}, "order is ambiguous"),
        ({"models": {"ok": "y ~ a", "bad": "y ~ tc(a, s=0)"}}, "model 'bad': s must be"),
        ({"models": {"bad": "y ~ aa"}}, "model 'bad': the data have no column 'aa'"),
        ({"models": {"bad": "y ~ tc(g)"}}, "model 'bad': g must be numeric"),
        ({"models": {"p": "y ~ a", "q": "log(y) ~ a"}}, "share one response"),
        ({"models": {"p": {"formla": "y ~ a"}}}, "did you mean 'formula'"),
        ({"models": {"p": {"formula": "y ~ a", "baseline": "forest"}}}, "random_forest"),
        ({"models": {"p": {"formula": "y ~ tc(a)", "baseline": "mlp"}}}, "plain covariates"),
        ({"models": {"p": "y ~ I(__import__('os'))"}}, "unknown function"),
        ({"data": {"source": "nowhere.csv"}}, "cannot read nowhere.csv"),
    ],
)
def test_config_errors_are_reported_before_any_fit(frame, monkeypatch, change, message):
    monkeypatch.setattr(ComparisonTask, "score_split", None)
    with pytest.raises(sf.ShapeformError, match=message):
        sf.compare({"models": MODELS} | change, data=None if "data" in change else frame)


@pytest.mark.parametrize(
    ("name", "train"), [("earnings", [0.1125, 0.003515625]), ("housing", 0.3), ("401k", 0.03)]
)
def test_the_papers_studies_run(name, train):
    config = tomllib.loads((Path(__file__).parents[2] / f"examples/{name}.toml").read_text())
    config["resampling"] |= {"repeats": 1, "train": train}
    assert sf.compare(config, jobs=1).scores.score.notna().all()
