"""The cloglog, beta and huber losses versus mgcv's families, which need ``Rscript`` on the path."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import measure_in_subprocess, report

FORMULA = "y ~ spline(x, increasing) + z"
FAMILIES = {"cloglog": "binomial('cloglog')", "beta": "betar()", "huber": "scat()"}
CURVES = [
    lambda x: 2 * x,
    lambda x: 2 * (1 - np.exp(-5 * x)),
    lambda x: 8 * np.maximum(x - 0.5, 0) ** 2,
    lambda x: 1 + np.tanh(8 * (x - 0.5)),
]
R_SCRIPT = """
suppressMessages(library(mgcv)); arguments <- commandArgs(TRUE)
samples <- read.csv(arguments[1]); samples <- split(samples, samples$replicate)
fit <- function(data) {
  gam(y ~ s(x) + z, eval(parse(text = arguments[2])), data, method = "REML")$linear.predictors
}
invisible(fit(samples[[1]]))
seconds <- system.time(errors <- sapply(samples, function(data) mean((fit(data) - data$truth)^2)))
cat(mean(errors), (seconds[[1]] + seconds[[2]]) / length(samples))
"""


def simulate_sample(loss, row_count, seed=0):
    """``seed`` cycles through ``CURVES``. Huber's noise is Student's t(3), as ``scat`` assumes."""
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=row_count), rng.normal(size=row_count)
    truth = CURVES[seed % len(CURVES)](x) + z / 2 - 1.5
    if loss == "cloglog":
        y = 1 * (rng.exponential(size=row_count) < np.exp(truth))
    elif loss == "beta":
        y = rng.beta(10 * expit(truth), 10 * expit(-truth))
    else:
        y = truth + rng.standard_t(3, row_count) / 2
    return pd.DataFrame({"x": x, "z": z, "y": y, "truth": truth, "replicate": seed})


def run_mgcv(family, samples):
    """Return mgcv's mean squared error on the link scale, and its CPU seconds per fit."""
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "fit.R"), Path(directory, "samples.csv")
        script_path.write_text(R_SCRIPT)
        pd.concat(samples).to_csv(data_path)
        command = ["Rscript", script_path, data_path, family]
        return map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())


def compute_coverage(result, sample):
    """At ``z = 0``, the error of its slope does not dilute the coverage of the curve."""
    band = result.get_prediction(sample.assign(z=0.0), "link").summary_frame()
    return (sample.truth - sample.z / 2).between(band.mean_ci_lower, band.mean_ci_upper).mean()


def bench_simulated(sizes=((400, 60), (4_000, 20)), losses=tuple(FAMILIES)):
    """Squared error and CPU time relative to mgcv's, and the coverage of 95% bands"""
    for loss in losses:
        for row_count, replicate_count in sizes:
            samples = [simulate_sample(loss, row_count, seed) for seed in range(replicate_count)]
            sf.fit(FORMULA, samples[0], loss=loss)  # imports
            start = time.process_time()
            fits = [sf.fit(FORMULA, sample, loss=loss) for sample in samples]
            seconds = (time.process_time() - start) / replicate_count
            coverage = np.mean(list(map(compute_coverage, fits, samples)))
            errors = [(r.predict(scale="link") - s.truth) ** 2 for r, s in zip(fits, samples)]
            text = f"coverage {coverage:.1%}, {seconds:.3f} s"
            meets_target = 0.92 <= coverage <= 0.98
            if shutil.which("Rscript"):
                peer_error, peer_seconds = run_mgcv(FAMILIES[loss], samples)
                ratios = np.mean(errors) / peer_error, seconds / peer_seconds
                text += "; of mgcv's: error {:.2f}, time {:.2f}".format(*ratios)
                meets_target &= ratios[0] <= 1 and ratios[1] <= 0.5
            report(f"{loss}, {row_count:,} rows", text, meets_target)


def bench_rows(row_counts=(40_000, 400_000)):
    """Time and memory as the rows grow"""
    for loss in FAMILIES:
        for row_count in row_counts:
            seconds, megabytes, _ = measure_in_subprocess(
                FORMULA, simulate_sample, loss, row_count, loss=loss
            )
            report(f"{loss}, {row_count:,} rows", f"{seconds:.1f} s, {megabytes:,.0f} MB")
