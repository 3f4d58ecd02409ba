"""``by=g, pooled`` on simulated curves: error, coverage and time, beside mgcv's factor smooths."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import ndtr

import shapeform as sf
from tests.benchmarks.measure import measure_in_subprocess, report

GRID = np.linspace(0.05, 0.95, 19)
NOISE_STD = 0.1
# The shape, and a level's curve given x and four standard normal parameters.
TRUTHS = {
    "dose": (
        "increasing",
        lambda x, z: 0.1 * z[2] + np.exp(0.2 * z[0]) / (1 + np.exp(12 * (0.5 + 0.1 * z[1] - x))),
    ),
    "saturation": (
        "increasing, concave",
        lambda x, z: 0.2 * z[2] + np.exp(0.3 * z[0]) * (1 - np.exp(-4 * x * np.exp(0.4 * z[1]))),
    ),
    "peak": (
        "concave",
        lambda x, z: 0.2 * z[2] - 3 * np.exp(0.3 * z[0]) * (x - 0.5 - 0.1 * z[1]) ** 2,
    ),
}
MGCV_SCRIPT = """
suppressMessages(library(mgcv))
paths <- commandArgs(TRUE)
data <- read.csv(paths[1]); new <- read.csv(paths[2])
data$g <- factor(data$g); new$g <- factor(new$g)
seconds <- system.time(model <- suppressWarnings(
  bam(y ~ s(x) + s(x, g, bs = "fs"), data = data, discrete = TRUE)))
cat(seconds[["user.self"]] + seconds[["sys.self"]], predict(model, new, discrete = FALSE))
"""


def simulate_curves(truth, level_count, rows_per_level, seed):
    """Training rows, and each level's true curve on ``GRID`` in the column ``mean``."""
    rng, curve = np.random.default_rng(seed), TRUTHS[truth][1]
    parameters, g = rng.normal(size=(4, level_count)), np.arange(level_count)
    data = pd.DataFrame({"g": np.repeat(g, rows_per_level)})
    data["x"] = rng.uniform(size=len(data))
    data["y"] = curve(data.x, parameters[:, data.g]) + rng.normal(0, NOISE_STD, len(data))
    new = pd.DataFrame({"g": np.repeat(g, len(GRID)), "x": np.tile(GRID, level_count)})
    return data, new.assign(mean=curve(new.x, parameters[:, new.g]))


def simulate_rows(level_count):
    return simulate_curves("dose", level_count, 20, 0)[0]


def fit_timed(formula, data):
    start = time.process_time()
    return sf.fit(formula, data), time.process_time() - start


def fit_mgcv(data, new):
    """The predictions at ``new`` and CPU seconds of mgcv's fastest fit, or None without R."""
    if not (rscript := shutil.which("Rscript")):
        return None
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, name)) for name in ("data.csv", "new.csv")]
        for frame, path in zip((data, new), paths):
            frame.to_csv(path, index=False)
        output = subprocess.check_output([rscript, "-e", MGCV_SCRIPT, *paths], text=True)
    seconds, *predictions = map(float, output.split())
    return np.array(predictions), seconds


def compute_common_coverage(res, truth, new):
    """The probability that the plotted band covers the population's mean curve, over ``GRID``.

    Most of the error is that of the sampled levels' mean curve, from the true curves in ``new``. It
    is nearly one number per sample, so a count of covered points needs hundreds of samples. Its
    normal distribution is known, and is integrated out, as independent of the remaining error.
    """
    parameters = np.random.default_rng(0).normal(size=(4, 100_000, 1))
    curves = new["mean"].to_numpy().reshape(-1, len(GRID))
    std = TRUTHS[truth][1](GRID, parameters).std(axis=0) / np.sqrt(len(curves))
    figure = res.plot(scale="response")
    vertices = np.vstack([path.vertices for path in figure.axes[0].collections[0].get_paths()])
    plt.close(figure)
    band = pd.Series(vertices[:, 1]).groupby(vertices[:, 0]).agg(["min", "max"])
    lower, upper = (np.interp(GRID, band.index, band[side]) - curves.mean(axis=0) for side in band)
    return np.mean(ndtr(upper / std) - ndtr(lower / std))


def bench_error(level_count=50, rows_per_level=8, replicates=3):
    """Root mean squared error and CPU seconds, versus separate curves, re(g) and mgcv"""
    fit_timed("y ~ spline(x, increasing, by=g, pooled)", simulate_rows(5))  # imports
    for truth, (shape, _) in TRUTHS.items():
        formulas = {
            "pooled": f"y ~ spline(x, {shape}, by=g, pooled)",
            "separate": f"y ~ spline(x, {shape}, by=g)",
            "re(g)": f"y ~ spline(x, {shape}) + re(g)",
        }
        records = []
        for seed in range(replicates):
            data, new = simulate_curves(truth, level_count, rows_per_level, seed)
            fits = {name: fit_timed(formula, data) for name, formula in formulas.items()}
            runs = {name: (res.predict(new), seconds) for name, (res, seconds) in fits.items()}
            if mgcv := fit_mgcv(data, new):
                runs["mgcv"] = mgcv
            records += [(n, np.mean((p - new["mean"]) ** 2), s) for n, (p, s) in runs.items()]
        means = pd.DataFrame(records, columns=["name", "mse", "seconds"]).groupby("name").mean()
        text = "; ".join(
            f"{r.Index} {r.mse**0.5:.4f}, {r.seconds:.2f} s" for r in means.itertuples()
        )
        is_fast = "mgcv" not in means.index or means.seconds.pooled <= means.seconds.mgcv / 2
        report(truth, text, means.mse.idxmin() == "pooled" and is_fast)


def bench_coverage(sizes=((12, 8, 40), (50, 8, 20), (300, 8, 10))):
    """Coverage of 95% bands for the levels' curves and for the common curve"""
    for level_count, rows_per_level, replicates in sizes:
        for truth, (shape, _) in TRUTHS.items():
            coverages = []
            for seed in range(replicates):
                data, new = simulate_curves(truth, level_count, rows_per_level, seed)
                res = sf.fit(f"y ~ spline(x, {shape}, by=g, pooled)", data)
                bands = res.get_prediction(new).summary_frame()
                is_covered = new["mean"].between(bands.mean_ci_lower, bands.mean_ci_upper)
                coverages.append([is_covered.mean(), compute_common_coverage(res, truth, new)])
            levels, common = np.mean(coverages, axis=0)
            name = f"{truth}, {level_count} levels of {rows_per_level} rows"
            is_met = 0.92 <= min(levels, common) and max(levels, common) <= 0.98
            report(name, f"levels {levels:.1%}, common {common:.1%}", is_met)


def bench_scale(level_counts=(2_000, 8_000)):
    """Seconds and memory for levels of 20 rows"""
    for level_count in level_counts:
        formula = "y ~ spline(x, increasing, by=g, pooled)"
        seconds, megabytes, _ = measure_in_subprocess(formula, simulate_rows, level_count)
        text = f"{seconds:.1f} s, {megabytes:,.0f} MB"
        report(f"{level_count:,} levels", text, seconds < level_count / 200)
