"""Cyclic splines and varying coefficients versus mgcv, which needs ``Rscript`` on the path."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.measure import report

CYCLIC = "spline(cyclic(x, 1))", "s(x, bs='cc', k=20)"
SURFACE = "spline(cyclic(x, 1), z)", "te(x, z, bs=c('cc', 'cr'), k=c(10, 5))"
VARYING = "spline(x; z)", "s(x) + s(x, by=z)"
# Each design has its terms, in shapeform and in mgcv, and its mean as a function of an angle and z.
DESIGNS = {
    "sinusoid": (CYCLIC, lambda t, z: np.sin(t + 1)),
    "two harmonics": (CYCLIC, lambda t, z: np.sin(t) + 0.6 * np.cos(2 * t + 1)),
    "peak": (CYCLIC, lambda t, z: 3 * np.exp(6 * (np.cos(t - 0.5) - 1))),
    "cyclic surface": (SURFACE, lambda t, z: np.exp(np.sin(t)) * (1 + z / 2) + z**2 / 2),
    "constant slope": (VARYING, lambda t, z: np.sin(t) + z),
    "monotone slope": (VARYING, lambda t, z: np.sqrt(1 + t) + np.tanh(t - 3) * z),
    "oscillating slope": (VARYING, lambda t, z: t**2 / 20 + np.sin(1.5 * t) * z),
    "peaked slope": (VARYING, lambda t, z: t / 3 + 2 * np.exp(-4 * (t - 2) ** 2) * z),
}
R_SCRIPT = """
suppressMessages(library(mgcv)); arguments <- commandArgs(TRUE)
samples <- read.csv(arguments[1]); samples <- split(samples, samples$replicate)
fit <- function(data) fitted(gam(as.formula(arguments[2]), data = data, method = "REML",
                                 knots = if (grepl("cc", arguments[2])) list(x = c(0, 1))))
invisible(fit(samples[[1]][1:200, ]))
seconds <- system.time(errors <- sapply(samples, function(data) mean((fit(data) - data$truth)^2)))
cat(mean(errors), (seconds[[1]] + seconds[[2]]) / length(samples))
"""


def simulate_sample(compute_mean, row_count, seed):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=row_count), rng.uniform(-1.7, 1.7, row_count)
    truth = compute_mean(2 * np.pi * x, z)
    y = truth + rng.normal(size=row_count)
    return pd.DataFrame({"x": x, "z": z, "truth": truth, "y": y, "replicate": seed})


def run_mgcv(terms, samples):
    """Return mgcv's mean squared error and its CPU seconds per fit."""
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "fit.R"), Path(directory, "samples.csv")
        script_path.write_text(R_SCRIPT)
        pd.concat(samples).to_csv(data_path)
        command = ["Rscript", script_path, data_path, f"y ~ {terms}"]
        return map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())


def bench_mgcv(sizes=((300, 40), (3_000, 15)), names=DESIGNS):
    """Squared error and CPU time relative to mgcv's, and the coverage of 95% bands"""
    for name in names:
        (terms, peer_terms), compute_mean = DESIGNS[name]
        for row_count, replicate_count in sizes:
            samples = [
                simulate_sample(compute_mean, row_count, seed) for seed in range(replicate_count)
            ]
            sf.fit(f"y ~ {terms}", samples[0])  # imports
            start = time.process_time()
            fits = [sf.fit(f"y ~ {terms}", sample) for sample in samples]
            seconds = (time.process_time() - start) / replicate_count
            bands = pd.concat(
                res.get_prediction(s).summary_frame() for res, s in zip(fits, samples)
            )
            truth = pd.concat(samples).truth.to_numpy()
            error = np.mean((bands["mean"] - truth) ** 2)
            coverage = np.mean((bands.mean_ci_lower <= truth) & (truth <= bands.mean_ci_upper))
            text, meets_target = (
                f"coverage {coverage:.1%}, {seconds:.3f} s",
                0.92 <= coverage <= 0.98,
            )
            if shutil.which("Rscript"):
                peer_error, peer_seconds = run_mgcv(peer_terms, samples)
                text += f"; of mgcv's: error {error / peer_error:.2f}, time {seconds / peer_seconds:.2f}"
                meets_target &= error <= peer_error and seconds <= peer_seconds / 2
            report(f"{name}, {row_count:,} rows", text, meets_target)
