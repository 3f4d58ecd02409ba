"""Fixed effects: a large panel, and the coverage of clustered intervals."""

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.coverage import has_nominal_coverage, report_rates, simulate
from tests.benchmarks.measure import measure_in_subprocess, report


def simulate_panel(firms, years, rng=None):
    """Covariates depend on the firm, and both z and the noise persist within it."""
    rng = rng or np.random.default_rng(1000)
    firm, year = np.divmod(np.arange(firms * years), years)
    size, drift = (
        rng.normal(size=firms)[firm],
        rng.normal(size=(2, firms, years)).cumsum(axis=2).reshape(2, -1) / years**0.5,
    )
    a, b = rng.uniform(size=(2, len(firm))) + 0.1 * size
    z = a**2 + drift[0]
    y = size + np.sin(year) - 2 * (a - 0.6) ** 2 - b**2 + z + drift[1]
    return pd.DataFrame({"firm": firm, "year": year, "a": a, "b": b, "z": z, "y": y})


def bench_large():
    """tc(a, b, knots=50, smooth=none) | firm + year, with 20 years"""
    for firms in (5_000, 50_000):
        seconds, _, peak = measure_in_subprocess(
            "y ~ tc(a, b, knots=50, smooth=none) | firm + year", simulate_panel, firms, 20
        )
        meets_target = seconds < 5 and peak < 1000 if firms == 5_000 else None
        report(f"{firms:,} firms", f"{seconds:.1f} s, {peak:.0f} MB in all", meets_target)


def run_replicate(rng, term):
    data = simulate_panel(50, 10, rng)
    res = sf.fit(f"y ~ {term} + z | firm + year", data, cluster="firm")
    low, high = res.conf_int().loc["z"]
    slope = res.margins("a").iloc[0]
    return {
        "coef": low <= 1 <= high,
        "slope": slope.ci_lower <= np.mean(-4 * (data.a - 0.6)) <= slope.ci_upper,
    }


def bench_coverage():
    """95% intervals clustered on 50 firms: percent covered"""
    for term in ("tc(a, b)", "tc(a, b, smooth=none)", "poly(a, 2) + poly(b, 2)"):
        rates = simulate(run_replicate, term)
        report_rates(term, rates, has_nominal_coverage(rates))
