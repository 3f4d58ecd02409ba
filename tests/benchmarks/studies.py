"""The three studies of "Totally Concave Regression", from the files in examples/."""

import tomllib
from pathlib import Path

import shapeform as sf
from tests.benchmarks.measure import measure_time, report

EXAMPLES = Path(__file__).parents[2] / "examples"
NAMES = ("earnings", "housing", "401k")
ADDED = ["tc2_cv", "default"]  # the models that are not the paper's


def bench_all():
    """the three files on two workers, and what they find"""
    total = cpu = 0
    for name in NAMES:
        seconds, study = measure_time(lambda: sf.compare(EXAMPLES / f"{name}.toml", jobs=2), 1)
        published = study.scores[~study.scores.model.isin(ADDED)]
        total, cpu = total + seconds, cpu + published.seconds.sum()
        report(name, f"{seconds:.0f} s, {study.scores.score.isna().sum()} failures")
        if name == "earnings":
            best = study.select(["mincer", "murphy", "additive", "tc", "axial"]).summary().best
            print(best.unstack().round(2).to_string())
        else:
            print(
                study.summary()[["mean", "median", "worst", "mean_rank", "best"]]
                .round(4)
                .to_string()
            )
    report("in all", f"{total:.0f} s (target 300 s)", total < 300)
    report("the paper's own models", f"{cpu:.0f} CPU seconds (target 360)", cpu < 360)


def bench_workers():
    """40 splits of the housing study on one worker and on two"""
    config = tomllib.loads((EXAMPLES / "housing.toml").read_text())
    config["resampling"]["repeats"] = 40
    (serial_seconds, first), (parallel_seconds, second) = (
        measure_time(lambda: sf.compare(config, jobs=jobs), 1) for jobs in (1, 2)
    )
    assert first.scores.score.equals(second.scores.score)
    report(
        "speed-up",
        f"{serial_seconds:.0f} s over {parallel_seconds:.0f} s = "
        f"{serial_seconds / parallel_seconds:.2f} (target 1.6)",
        serial_seconds / parallel_seconds >= 1.6,
    )
