"""Proportional odds versus mgcv's ``ocat``, which needs ``Rscript`` on the path."""

import shutil
import time

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import measure_in_subprocess, report, run_r_script
from tests.benchmarks.models_cox import LOG_HAZARDS as CURVES

FORMULA = "y ~ spline(x, increasing) + z"
THRESHOLDS = np.array([-1.5, -0.5, 0.7, 2.0])
R_SCRIPT = """
suppressMessages(library(mgcv)); samples <- read.csv(commandArgs(TRUE)[1])
samples <- split(samples, samples$replicate)
fit <- function(data) gam(y ~ s(x) + z, ocat(R = 5), data)$linear.predictors
invisible(fit(samples[[1]]))
seconds <- system.time(errors <- sapply(samples, function(data) var(fit(data) - data$truth)))
cat(mean(errors), (seconds[[1]] + seconds[[2]]) / length(samples))
"""


def simulate_sample(name, row_count, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=row_count), rng.normal(size=row_count)
    truth = 1.5 * CURVES[name](x) + z / 2
    truth -= truth.mean()
    y = 1 + np.digitize(truth + rng.logistic(size=row_count), THRESHOLDS)
    return pd.DataFrame({"x": x, "z": z, "y": y, "truth": truth, "replicate": seed})


def run_mgcv(samples):
    """Return mgcv's mean squared error in the centered predictor, and its CPU seconds per fit."""
    return run_r_script(R_SCRIPT, pd.concat(samples))


def measure_coverage(result, sample):
    """Return the coverage of the curve's band, of the expected class's, and of the thresholds'."""
    curve = sample.truth - (sample.z - sample.z.mean()) / 2
    means = 1 + expit(sample.truth.to_numpy()[:, None] - THRESHOLDS).sum(axis=1)
    intervals = [
        (curve, result.get_prediction(sample.assign(z=sample.z.mean()), "link").summary_frame()),
        (means, result.get_prediction(sample).summary_frame()),
        (THRESHOLDS, result.thresholds),
    ]
    return [np.mean((t.iloc[:, 2] <= truth) & (truth <= t.iloc[:, 3])) for truth, t in intervals]


def bench_simulated(sizes=((400, 30), (4_000, 10))):
    """Squared error and CPU time relative to mgcv's, and the coverage of 95% intervals"""
    for name in CURVES:
        for row_count, replicate_count in sizes:
            samples = [simulate_sample(name, row_count, seed) for seed in range(replicate_count)]
            sf.fit(FORMULA, samples[0], loss="ordinal")  # imports
            start = time.process_time()
            fits = [sf.fit(FORMULA, sample, loss="ordinal") for sample in samples]
            seconds = (time.process_time() - start) / replicate_count
            coverage = np.mean(list(map(measure_coverage, fits, samples)), axis=0)
            errors = [(r.predict(scale="link") - s.truth).var() for r, s in zip(fits, samples)]
            text = "coverage of curve {:.1%}, mean {:.1%}, thresholds {:.1%}".format(*coverage)
            text, meets_target = f"{text}; {seconds:.3f} s", 0.92 <= coverage[0] <= 0.98
            if shutil.which("Rscript"):
                peer_error, peer_seconds = run_mgcv(samples)
                ratios = np.mean(errors) / peer_error, seconds / peer_seconds
                text += "; of mgcv's: error {:.2f}, time {:.2f}".format(*ratios)
                meets_target &= ratios[0] <= 1 and ratios[1] <= 0.5
            report(f"{name}, {row_count:,} rows", text, meets_target)


def bench_rows(row_counts=(100_000, 1_000_000)):
    """Time and memory as the rows grow"""
    for row_count in row_counts:
        seconds, megabytes, _ = measure_in_subprocess(
            FORMULA, simulate_sample, "sigmoid", row_count, loss="ordinal"
        )
        report(f"{row_count:,} rows", f"{seconds:.1f} s, {megabytes:,.0f} MB")
