"""Fits under the other losses: their speed, and the coverage of their intervals."""

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.coverage import (
    check_jump_coverage,
    has_nominal_coverage,
    report_rates,
    simulate,
)
from tests.benchmarks.measure import measure_time, report, report_speedup
from tests.benchmarks.shapes import fit_pygam_tensor


def simulate_data(rng, n, loss, jump=0):
    """z is confounded with the curvature in a, and has a coefficient of one half."""
    a, b = rng.uniform(size=(2, n))
    z = a**2 + 0.3 * rng.normal(size=n)
    linear = 2 * np.sqrt(a + 0.1) - 2 * (b - 0.4) ** 2 - 1.3 + 0.5 * z + jump * (a > 0.5)
    samplers = {
        "squared": lambda: linear + 0.5 * rng.normal(size=n),
        "binomial": lambda: rng.binomial(1, 1 / (1 + np.exp(-linear))),
        "poisson": lambda: rng.poisson(np.exp(linear)),
        "gamma": lambda: rng.gamma(2, np.exp(linear) / 2),
        "tweedie": lambda: rng.gamma(rng.poisson(2 * np.exp(linear / 2)), np.exp(linear / 2) / 2),
        "quantile": lambda: linear + (0.5 + a) * (rng.exponential(size=n) - np.log(4)),
    }
    return pd.DataFrame(
        {"a": a, "b": b, "z": z, "d": (a > 0.5) * 1, "y": samplers[loss.split("(")[0]]()}
    )


def bench_speed():
    """tc(a, b, V=10) on 20,000 rows versus the squared loss and pyGAM; a quantile on 10,000"""
    for loss, peer in [("poisson", "PoissonGAM"), ("binomial", "LogisticGAM")]:
        data = simulate_data(np.random.default_rng(1000), 20_000, loss)
        squared, _ = measure_time(lambda: sf.fit("y ~ tc(a, b, V=10)", data), 3)
        loss_seconds, _ = measure_time(lambda: sf.fit("y ~ tc(a, b, V=10)", data, loss=loss), 3)
        report(
            f"{loss} over squared",
            f"{loss_seconds:.2f} s over {squared:.2f} s = {loss_seconds / squared:.1f} (target 10)",
            loss_seconds <= 10 * squared,
        )
        report_speedup(
            loss,
            loss_seconds,
            measure_time(
                lambda: fit_pygam_tensor(data[["a", "b"]].to_numpy(), data.y.to_numpy(), peer), 1
            )[0],
            "pyGAM",
            5,
        )
    data = simulate_data(np.random.default_rng(1000), 10_000, "quantile")
    for term in ("tc(a, b, smooth=none)", "tc(a, b, V=10)"):
        seconds, _ = measure_time(lambda: sf.fit(f"y ~ {term} + z", data, loss="quantile(0.75)"), 1)
        report(f"quantile, {term}", f"{seconds:.2f} s (target 5 s)", seconds < 5)


def run_replicate(rng, loss):
    data = simulate_data(rng, 500, loss)
    res = sf.fit("y ~ tc(a, b) + z", data, loss=loss)
    low, high = res.conf_int().loc["z"]
    slope = res.margins("a", scale="link").iloc[0]
    rates = {
        "coef": low <= 0.5 <= high,
        "slope": slope.ci_lower <= np.mean((data.a + 0.1) ** -0.5) <= slope.ci_upper,
        "interaction": res.test("interaction").pvalue <= 0.05,
        "shape": res.test("shape").pvalue <= 0.05,
    }
    stepped = simulate_data(rng, 500, loss, jump=0.5)
    return rates | check_jump_coverage(stepped, 0.5, loss=loss)


def bench_coverage():
    """500 rows: percent covered at 95%, and percent of true nulls rejected at 5%"""
    for loss in ("binomial", "poisson", "gamma", "tweedie(1.5)", "quantile(0.75)"):
        rates = simulate(run_replicate, loss)
        report_rates(
            loss,
            rates,
            has_nominal_coverage(rates) and rates[["interaction", "shape"]].max() <= 0.08,
        )
