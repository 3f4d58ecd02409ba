"""The influence of one response on a default fit: its size versus mgcv's, and its continuity."""

import itertools
import os
import shutil
import subprocess

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.measure import report

REPLICATES = int(os.environ.get("REPLICATES", 10))
NOISE_STD = 0.5
POSITIONS = {"interior": 0.5, "boundary": 1.02, "remote": 1.6}  # the other rows are in [0, 1]
MEANS = {"line": lambda x: x, "wave": lambda x: np.sin(5 * np.minimum(x, 1))}
DEVIATIONS = [0, 3, 6, 12, 40]  # of the last row from its mean, in noise standard deviations
MAX_EXCESS = 0.25  # over mgcv's influence, in noise standard deviations
MAX_SLOPE = 4.0  # of a row's prediction in its response
R_SCRIPT = """
suppressMessages(library(mgcv)); rows <- read.csv(file("stdin"))
fit_last <- function(sample) tail(fitted(gam(y ~ s(x), data = sample, method = "REML")), 1)
cat(sapply(split(rows, rows$id), fit_last))
"""


def simulate_contaminated(row_count, mean, position):
    """Yield, for each replicate, one sample for each of DEVIATIONS."""
    for seed in range(REPLICATES):
        rng = np.random.default_rng(seed)
        x = np.append(rng.random(row_count - 1), position)
        noise = rng.normal(size=row_count - 1)
        for deviation in DEVIATIONS:
            y = mean(x) + NOISE_STD * np.append(noise, (-1) ** seed * deviation)
            yield pd.DataFrame({"x": x, "y": y})


def compute_influence(fitted):
    """Return the mean absolute change of `fitted` at each nonzero deviation, in noise deviations."""
    fitted = np.reshape(fitted, (REPLICATES, len(DEVIATIONS)))
    return np.abs(fitted[:, 1:] - fitted[:, :1]).mean(axis=0) / NOISE_STD


def bench_influence():
    """Change of an outlier's fitted value at 3, 6, 12 and 40 noise deviations, versus mgcv by REML"""
    rscript = shutil.which("Rscript")
    if rscript is None:
        return report("influence", "Rscript is not on PATH, so mgcv is skipped")
    for row_count, mean, position in itertools.product((100, 600), MEANS, POSITIONS):
        samples = list(simulate_contaminated(row_count, MEANS[mean], POSITIONS[position]))
        csv = pd.concat(sample.assign(id=index) for index, sample in enumerate(samples)).to_csv()
        output = subprocess.check_output([rscript, "-e", R_SCRIPT], input=csv, text=True)
        peer = compute_influence(np.array(output.split(), dtype=float))
        actual = compute_influence(
            [sf.fit("y ~ spline(x)", sample).fittedvalues.iloc[-1] for sample in samples]
        )
        text = f"{actual.round(2)}; mgcv {peer.round(2)}"
        report(f"{row_count} rows, {mean}, {position}", text, all(actual <= peer + MAX_EXCESS))


def compute_max_slope(formula, data, responses, loss):
    """Return the steepest change of the last row's log prediction in its log response."""
    predictions = []
    for data.loc[data.index[-1], "y"] in responses:
        predictions.append(sf.fit(formula, data, loss=loss).fittedvalues.iloc[-1])
    return np.abs(np.diff(np.log(predictions)) / np.diff(np.log(responses))).max()


def report_slopes(name, slopes):
    text = f"median {np.median(slopes):.2f}, maximum {max(slopes):.2f} in {len(slopes)} replicates"
    report(name, text, max(slopes) <= MAX_SLOPE)


def bench_hospital_costs():
    """Continuity in the cost of the longest stay, under the gamma loss"""
    slopes = []
    for seed in range(REPLICATES):
        rng = np.random.default_rng(seed)
        days = np.append(1 + rng.gamma(2, 2, 249), 45)
        data = pd.DataFrame({"days": days, "y": rng.gamma(3, days**0.7 / 3)})
        costs = np.geomspace(3, 600, 40)
        slopes.append(compute_max_slope("y ~ spline(days, increasing)", data, costs, "gamma"))
    report_slopes("slope of the prediction", slopes)


def bench_species_counts():
    """Continuity in the species count of the largest and highest island, under the Poisson loss"""
    slopes = []
    for seed in range(REPLICATES):
        rng = np.random.default_rng(seed)
        area, height = np.vstack([rng.random((149, 2)), [1.3, 1.3]]).T
        data = pd.DataFrame({"area": area, "height": height})
        data["y"] = rng.poisson(np.exp(2 + np.sqrt(area) + 0.5 * height))
        counts = np.unique(np.geomspace(15, 400, 40).round().astype(int))
        slopes.append(compute_max_slope("y ~ spline(area, height)", data, counts, "poisson"))
    report_slopes("slope of the prediction", slopes)
