"""Intervals for the mode of a unimodal curve and for the ED50 of a sigmoid."""

import numpy as np

import shapeform as sf
from tests.benchmarks.measure import report

REPETITIONS = 100
MIN_COVERAGE = 0.9


def estimate_peak(rng, n):
    x = rng.uniform(0, 10, n)
    data = {"x": x, "y": x / 3 * np.exp(1 - x / 3) + rng.normal(0, 0.15, n)}
    return sf.fit("y ~ spline(x, unimodal)", data).turning_points("x")


def estimate_ed50(rng, n):
    dose = 10 ** rng.uniform(-1, 2, n)
    data = {"dose": dose, "y": dose**2 / (9 + dose**2) + rng.normal(0, 0.15, n)}
    return sf.fit("y ~ spline(log(dose), sigmoid)", data).crossings("dose", 0.5)


def estimate_binary_ed50(rng, n):
    dose = 10 ** rng.uniform(-1, 2, n)
    data = {"dose": dose, "y": rng.binomial(1, 0.1 + 0.8 * dose**2 / (9 + dose**2))}
    return sf.fit("y ~ spline(log(dose), sigmoid)", data, loss="binomial").crossings("dose", 0.5)


def bench_coverage():
    """How often a 95% interval covers the true value 3. An empty table counts as not covered."""
    for estimate in (estimate_peak, estimate_ed50, estimate_binary_ed50):
        for n in (100, 500):
            tables = [estimate(np.random.default_rng([n, seed]), n) for seed in range(REPETITIONS)]
            covered = np.mean([((f.ci_lower <= 3) & (f.ci_upper >= 3)).any() for f in tables])
            width = np.median(np.concatenate([f.ci_upper - f.ci_lower for f in tables]))
            text = f"covers {covered:.0%} of {REPETITIONS}; median width {width:.2f}"
            report(
                f"{estimate.__name__.removeprefix('estimate_')}, {n} rows",
                text,
                covered >= MIN_COVERAGE,
            )
