"""AR(1) noise versus independent fits, and versus mgcv, which needs ``Rscript`` on the path."""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal, stats

import shapeform as sf
from tests.benchmarks.measure import report

# Each design has its loss, its terms in shapeform and in mgcv, and its linear predictor.
DESIGNS = {
    "trend": ("squared", "spline(day)", "s(day)", lambda u, x: np.sin(2 * np.pi * u)),
    "covariate": ("squared", "spline(x, increasing)", "s(x)", lambda u, x: np.tanh(x)),
    "both": (
        "squared",
        "spline(day) + spline(x)",
        "s(day) + s(x)",
        lambda u, x: 2 * u**2 + np.sin(1.5 * x) / 2,
    ),
    "counts": (
        "poisson",
        "spline(day) + spline(x)",
        "s(day) + s(x)",
        lambda u, x: 3 + 0.3 * np.cos(2 * np.pi * u) + 0.05 * x**2,
    ),
    "latent counts": ("poisson", "spline(day)", "s(day)", lambda u, x: 4 + 0.3 * np.cos(6 * u)),
}
R_SCRIPT = """
suppressMessages(library(mgcv)); arguments <- commandArgs(TRUE)
samples <- read.csv(arguments[1]); samples <- split(samples, samples$replicate)
formula <- as.formula(arguments[2]); rho <- as.numeric(arguments[4])
family <- if (arguments[3] == "poisson") quasipoisson() else gaussian()
fits <- list(
  function(data) gamm(formula, data = data, family = family, correlation = corAR1(form = ~day),
                      method = "REML", verbosePQL = FALSE)$gam,
  function(data) bam(formula, data = data, family = family, rho = rho, discrete = TRUE))
for (fit in fits) {
  invisible(fit(samples[[1]][1:100, ]))
  figures <- sapply(samples, function(data) tryCatch({
    seconds <- system.time(model <- fit(data), gcFirst = FALSE)
    band <- predict(model, data, se.fit = TRUE); error <- band$fit - data$truth
    c(mean(error^2), mean(abs(error) <= 1.96 * band$se.fit), seconds[[1]] + seconds[[2]])
  }, error = function(condition) rep(NA, 3)))
  cat(rowMeans(figures, na.rm = TRUE), "")
}
"""


def simulate_ar1(rng, rho, row_count):
    """Return a stationary Gaussian AR(1) series of unit variance."""
    innovations = rng.normal(size=row_count)
    innovations[1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], innovations)


def simulate_sample(name, rho, row_count, seed):
    rng, (loss, *_, compute_eta) = np.random.default_rng(seed), DESIGNS[name]
    day, x = np.arange(row_count), simulate_ar1(rng, 0.9, row_count)
    truth, noise = compute_eta(day / row_count, x), simulate_ar1(rng, rho, row_count)
    if name == "latent counts":  # the log rate is autoregressive
        y = rng.poisson(np.exp(truth + noise / 5 - 0.02))
    elif loss == "poisson":  # a Gaussian copula keeps the margins Poisson
        y = stats.poisson.ppf(stats.norm.cdf(noise), np.exp(truth))
    else:
        y = truth + noise / 2
    return pd.DataFrame({"day": day, "x": x, "truth": truth, "y": y, "replicate": seed})


def run_shapeform(name, samples, ar1):
    """Return the mean squared error, the coverage and the CPU seconds per fit."""
    loss, terms, *_ = DESIGNS[name]
    start = time.process_time()
    fits = [sf.fit(f"y ~ {terms}", sample, loss=loss, ar1=ar1) for sample in samples]
    seconds = (time.process_time() - start) / len(samples)
    bands = pd.concat(res.get_prediction(scale="link").summary_frame() for res in fits)
    truth = pd.concat(samples).truth.to_numpy()
    coverage = np.mean((bands.mean_ci_lower <= truth) & (truth <= bands.mean_ci_upper))
    return np.mean((bands["mean"] - truth) ** 2), coverage, seconds


def run_mgcv(name, samples, rho):
    """Return the figures of `run_shapeform` for gamm, and for bam with the true ``rho``."""
    loss, _, terms, _ = DESIGNS[name]
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "fit.R"), Path(directory, "samples.csv")
        script_path.write_text(R_SCRIPT)
        pd.concat(samples).to_csv(data_path)
        command = ["Rscript", script_path, data_path, f"y ~ {terms}", loss, str(rho)]
        output = subprocess.run(command, capture_output=True, check=True).stdout
    return np.array(output.split(), dtype=float).reshape(2, 3)


def bench_mgcv(row_count=400, replicate_count=20, correlations=(0.8, 0.0), names=DESIGNS):
    """Squared error, coverage of 95% bands and CPU seconds, with ar1= and by other methods"""
    run_shapeform("trend", [simulate_sample("trend", 0, 100, 0)], "day")  # imports
    for name in names:
        for rho in correlations:
            samples = [simulate_sample(name, rho, row_count, s) for s in range(replicate_count)]
            figures = {
                "ar1=": run_shapeform(name, samples, "day"),
                "independent": run_shapeform(name, samples, None),
            }
            if shutil.which("Rscript"):
                figures |= dict(zip(["gamm", "bam, true rho"], run_mgcv(name, samples, rho)))
            for method, (error, coverage, seconds) in figures.items():
                text = f"error {error:.3g}, coverage {coverage:.1%}, {seconds:.3f} s"
                meets_target = coverage >= 0.9 if method == "ar1=" else None
                report(f"{name}, rho {rho}, {method}", text, meets_target)
