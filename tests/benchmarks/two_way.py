"""A panel in which the covariates and the noise share shocks by firm and by year."""

import numpy as np

import shapeform as sf
from tests.benchmarks.measure import report

REPETITIONS = 200
FIRMS, YEARS = 40, 30
CLUSTER_COLUMNS = ["firm", "year"]


def simulate_panel(rng, firms=FIRMS, years=YEARS):
    """The response is linear in x and w, so every null hypothesis about their shape is true."""
    firm, year = np.divmod(np.arange(firms * years), years)

    def draw_shocks():
        shared = rng.normal(size=firms)[firm] + rng.normal(size=years)[year]
        return shared + rng.normal(size=len(firm))

    x, w, noise = draw_shocks(), draw_shocks(), draw_shocks()
    return {"firm": firm, "year": year, "x": x, "w": w, "y": x + w + noise}


def bench_two_way():
    """Coverage of 95% intervals, and the size of 5% tests, versus clusters by year alone."""
    for name, cluster in (("two ways", CLUSTER_COLUMNS), ("by year", "year")):
        results = []
        for seed in range(REPETITIONS):
            data = simulate_panel(np.random.default_rng(seed))
            res = sf.fit("y ~ spline(x, concave) + w", data, cluster=cluster)
            (low, high), slope = res.conf_int().loc["w"], res.margins("x").iloc[0]
            band = res.get_prediction({"x": [-2, 0, 2], "w": [0, 0, 0]}).summary_frame()
            means = np.mean((band.mean_ci_lower <= [-2, 0, 2]) & (band.mean_ci_upper >= [-2, 0, 2]))
            rejects = [res.test(kind).pvalue <= 0.05 for kind in ("curvature", "shape")]
            results.append(
                [low <= 1 <= high, slope.ci_lower <= 1 <= slope.ci_upper, means, *rejects]
            )
        labels = "coefficient", "average slope", "mean", "curvature test", "shape test"
        rates = zip(labels, np.mean(results, axis=0))
        report(name, "; ".join(f"{label} {rate:.1%}" for label, rate in rates), None)
