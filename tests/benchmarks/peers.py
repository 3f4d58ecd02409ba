"""A factor of many levels."""

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.measure import measure_time, report


def bench_levels(rows=4_000, levels=1_000, repeats=5):
    """A Poisson model with re(g)"""
    rng = np.random.default_rng(1000)
    x, g = rng.uniform(size=rows), rng.permutation(rows) % levels
    mean = np.exp(np.sqrt(x) + rng.normal(0, 0.5, levels)[g])
    data = pd.DataFrame({"x": x, "g": g, "y": rng.poisson(mean)})
    for term in ("x", "spline(x, increasing)"):
        seconds, _ = measure_time(
            lambda: sf.fit(f"y ~ {term} + re(g)", data, loss="poisson"), repeats
        )
        name = f"{term}, {levels:,} levels, {rows:,} rows"
        report(name, f"{seconds:.3f} s (target 1 s)", seconds < 1)
