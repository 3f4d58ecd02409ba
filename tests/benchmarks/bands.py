"""Coverage of bands, and of the intervals for a peak and for a median dose."""

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import report

RUNS = 500
TARGET = 0.9
# Each truth with the location of its maximum.
UNIMODAL_CURVES = {
    "parabola": (lambda x: -4 * (x - 0.6) ** 2, 0.6),
    "lopsided": (lambda x: 3 * np.sqrt(x + 0.02) - 2.5 * x, 0.34),
}
# Concave functions of points in the unit cube, which are given as columns.
SURFACES = {
    "bowl": lambda x: -((x - 0.45) ** 2).sum(axis=0),
    "least": lambda x: x.min(axis=0),
    "pyramid": lambda x: -abs(x - 0.5).max(axis=0),
    "cone": lambda x: -np.linalg.norm(x - 0.5, axis=0),
    "Cobb-Douglas": lambda x: np.prod(x + 0.02, axis=0) ** (1 / len(x)),
    "flat top": lambda x: -(((x - 0.5) ** 2).sum(axis=0) ** 2),
}
SURFACE_RUNS = 100


def run_replicates(replicate, *arguments, count=RUNS):
    return pd.DataFrame(
        [replicate(np.random.default_rng(seed), *arguments) for seed in range(count)]
    )


def check_coverage(points, truth):
    """An empty `points` counts as not covered. Otherwise the point nearest `truth` is used."""
    if points.empty:
        return {"covered": False}
    point = points.loc[(points["at"] - truth).abs().idxmin()]
    return {
        "covered": point.ci_lower <= truth <= point.ci_upper,
        "width": point.ci_upper - point.ci_lower,
    }


def report_coverage(name, results):
    coverage = results.covered.mean()
    report(
        name,
        f"{100 * coverage:5.1f}% covered, width {results.width.mean():.3f}",
        coverage >= TARGET,
    )


def fit_unimodal(rng, term, truth, row_count):
    x = rng.uniform(size=row_count)
    return sf.fit(
        f"y ~ {term}",
        {"x": x, "y": UNIMODAL_CURVES[truth][0](x) + 0.2 * rng.normal(size=row_count)},
    )


def simulate_peak(rng, term, truth, row_count):
    points = fit_unimodal(rng, term, truth, row_count).turning_points("x")
    return check_coverage(points[points.kind == "peak"], UNIMODAL_CURVES[truth][1])


def simulate_band(rng, term, truth, row_count):
    grid = np.linspace(0.02, 0.98, 100)
    band = (
        fit_unimodal(rng, term, truth, row_count)
        .get_prediction({"x": grid})
        .summary_frame(simultaneous=True)
    )
    true_values = pd.Series(UNIMODAL_CURVES[truth][0](grid))
    return {
        "covered": true_values.between(band.mean_ci_lower, band.mean_ci_upper).all(),
        "width": (band.mean_ci_upper - band.mean_ci_lower).mean(),
    }


def simulate_ed50(rng, term, row_count):
    dose = rng.uniform(0.02, 1, row_count)
    dead = rng.uniform(size=row_count) < expit(2 * np.log(dose / 0.3))
    res = sf.fit(f"dead ~ {term}", {"dose": dose, "dead": dead * 1}, loss="binomial")
    return check_coverage(res.crossings("dose", 0.5), 0.3)


def simulate_surface(rng, truth, covariates, row_count):
    """The noise has half of the truth's standard deviation."""
    names = list("abcd"[:covariates])
    x, new = rng.uniform(size=(covariates, row_count)), rng.uniform(size=(covariates, 200))
    mean = SURFACES[truth](x)
    y = mean + mean.std() / 2 * rng.normal(size=row_count)
    res = sf.fit(f"y ~ joint({', '.join(names)})", dict(zip(names, x), y=y))
    band = res.get_prediction(dict(zip(names, new))).summary_frame()
    true_values = pd.Series(SURFACES[truth](new))
    return {
        "covered": true_values.between(band.mean_ci_lower, band.mean_ci_upper).mean(),
        "width": (band.mean_ci_upper - band.mean_ci_lower).mean(),
    }


def bench_joint():
    """95% bands of a smooth joint: the fraction of new points covered, 500 rows"""
    for truth in SURFACES:
        for covariates in (2, 4):
            results = run_replicates(simulate_surface, truth, covariates, 500, count=SURFACE_RUNS)
            report_coverage(f"{truth}, {covariates} covariates", results)


def bench_peaks():
    """95% intervals for the location of a peak, 300 rows"""
    for term in ("tc(x)", "spline(x)", "tc(x, smooth=none)"):
        for truth in UNIMODAL_CURVES:
            report_coverage(f"{term}, {truth}", run_replicates(simulate_peak, term, truth, 300))


def bench_doses():
    """95% intervals for the dose that affects half, 300 binary rows"""
    for term in ("spline(dose, increasing)", "tc(dose, increasing)", "tc(dose, V=5)"):
        report_coverage(term, run_replicates(simulate_ed50, term, 300))


def bench_simultaneous():
    """95% simultaneous bands: runs in which the whole curve is inside, 300 rows"""
    for term in ("tc(x)", "spline(x)"):
        for truth in UNIMODAL_CURVES:
            report_coverage(f"{term}, {truth}", run_replicates(simulate_band, term, truth, 300))
