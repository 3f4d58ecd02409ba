"""Random slopes versus mgcv's ``bs="re"``, which needs ``Rscript`` on the path."""

import shutil
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import report

FORMULA = "y ~ spline(x) + re(g; x)"
# Each design has a loss, and the correlation of the intercepts at x = 0 with the slopes.
DESIGNS = [("squared", 0.0), ("squared", -0.7), ("poisson", -0.7), ("binomial", -0.7)]
R_SCRIPT = """
suppressMessages(library(mgcv)); arguments <- commandArgs(TRUE)
samples <- transform(read.csv(arguments[1]), g = factor(g)); samples <- split(samples, samples$seed)
fit <- function(data) predict(gam(y ~ s(x) + s(g, bs = "re") + s(g, x, bs = "re"), data = data,
                                  family = arguments[2], method = "REML"))
invisible(fit(samples[[1]]))
seconds <- system.time(errors <- sapply(samples, function(data) mean((fit(data) - data$truth)^2)))
cat(mean(errors), (seconds[[1]] + seconds[[2]]) / length(samples))
"""


def simulate_sample(loss, correlation, level_count, seed):
    """Return 12 rows per level, with the linear predictor ``truth`` and its ``curve``."""
    rng = np.random.default_rng(seed)
    g, x = np.arange(12 * level_count) % level_count, rng.uniform(0, 2, 12 * level_count)
    effects = 0.7 * rng.multivariate_normal(
        [0, 0], [[1, correlation], [correlation, 1]], level_count
    )
    curve = np.sin(2 * x)
    truth = curve + effects[g, 0] + effects[g, 1] * x
    y = {"poisson": rng.poisson(np.exp(truth)), "binomial": rng.binomial(1, expit(truth))}.get(
        loss, truth + rng.normal(size=len(x))
    )
    return pd.DataFrame({"g": g, "x": x, "y": y, "curve": curve, "truth": truth, "seed": seed})


def run_mgcv(loss, samples):
    """Return mgcv's mean squared error and its CPU seconds per fit."""
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "fit.R"), Path(directory, "samples.csv")
        script_path.write_text(R_SCRIPT)
        pd.concat(samples).to_csv(data_path)
        command = ["Rscript", script_path, data_path, loss.replace("squared", "gaussian")]
        return map(float, subprocess.run(command, capture_output=True, check=True).stdout.split())


def bench_mgcv(level_count=40, replicate_count=20):
    """Squared error and CPU time relative to mgcv's, and the coverage of 95% bands"""
    for loss, correlation in DESIGNS:
        samples = [
            simulate_sample(loss, correlation, level_count, i) for i in range(replicate_count)
        ]
        sf.fit(FORMULA, samples[0], loss=loss)  # imports
        start = time.process_time()
        fits = [sf.fit(FORMULA, sample, loss=loss) for sample in samples]
        seconds = (time.process_time() - start) / replicate_count
        bands = pd.concat(
            res.get_prediction(s, "link").summary_frame() for res, s in zip(fits, samples)
        )
        truth = pd.concat(samples).truth.to_numpy()
        error = np.mean((bands["mean"] - truth) ** 2)
        coverage = np.mean((bands.mean_ci_lower <= truth) & (truth <= bands.mean_ci_upper))
        text, meets_target = f"coverage {coverage:.1%}, {seconds:.3f} s", 0.92 <= coverage <= 0.98
        if shutil.which("Rscript"):
            peer_error, peer_seconds = run_mgcv(loss, samples)
            text += (
                f"; of mgcv's: error {error / peer_error:.2f}, time {seconds / peer_seconds:.2f}"
            )
            meets_target &= error <= peer_error and seconds <= peer_seconds / 2
        report(f"{loss}, correlation {correlation}", text, meets_target)


def bench_curve_coverage(level_count=20, replicate_count=150):
    """Coverage of 95% intervals for the population curve's change over half and all of its range"""
    for term in ("re(g; x)", "re(g)"):
        covered = []
        for seed in range(replicate_count):
            res = sf.fit(
                f"y ~ spline(x) + {term}", simulate_sample("squared", -0.7, level_count, seed)
            )
            for low, high in ((0.1, 1.0), (1.0, 1.9), (0.1, 1.9)):
                change = res.margins({"x": (low, high)}).iloc[0]
                covered.append(
                    change.ci_lower <= np.sin(2 * high) - np.sin(2 * low) <= change.ci_upper
                )
        coverage = np.mean(covered)
        report(term, f"{coverage:.1%}", 0.92 <= coverage <= 0.98 if ";" in term else None)


def bench_levels(level_counts=(2_000, 20_000)):
    """CPU seconds and peak memory at ten times the levels and rows"""
    for loss in ("squared", "poisson"):
        sf.fit(FORMULA, simulate_sample(loss, -0.7, 20, 0), loss=loss)  # imports
        for level_count in level_counts:
            sample = simulate_sample(loss, -0.7, level_count, 0)
            tracemalloc.start()
            start = time.process_time()
            sf.fit(FORMULA, sample, loss=loss)
            seconds, peak_bytes = time.process_time() - start, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            report(f"{loss}, {level_count:,} levels", f"{seconds:.2f} s, {peak_bytes / 1e6:.0f} MB")
