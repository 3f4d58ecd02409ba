"""Size and coverage with rare events, and with few rows of grouped counts."""

import os

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

import shapeform as sf
from tests.benchmarks.measure import report

REPLICATES = int(os.environ.get("REPLICATES", 400))


def compute_figures(result, coefficient, new, expected, kinds):
    """Whether each test in ``kinds`` rejects, and the coverage of ``z`` and of the band."""
    figures = {f"{kind} size": result.test(kind).pvalue < 0.05 for kind in kinds}
    if coefficient is not None:
        low, high = result.conf_int().loc["z"]
        figures["coefficient coverage"] = low <= coefficient <= high
    band = result.get_prediction(new).summary_frame()
    is_covered = (band.mean_ci_lower <= expected) & (expected <= band.mean_ci_upper)
    return figures | {"band coverage": is_covered.mean()}


def report_means(name, records):
    means = pd.DataFrame(records).mean()
    text = ", ".join(f"{label} {value:.3f}" for label, value in means.items())
    is_valid = (means.filter(like="size") < 0.09).all()
    is_valid &= (means.filter(like="coverage") > 0.9).all()
    report(name, f"{text} ({len(records)} replicates)", is_valid)


def bench_adverse_events():
    """About 20 adverse events among 600 patients of 60 hospitals, under a probit link."""
    rng, records, grid = np.random.default_rng(0), [], np.linspace(0.1, 0.9, 9)
    for _ in range(REPLICATES):
        x, z, hospital = rng.beta(2, 2, 600), rng.normal(size=600), np.arange(600) // 10
        eta = 0.4 * x + 0.2 * z - 2.1
        latent = 0.3 * rng.normal(size=60)[hospital] + np.sqrt(0.91) * rng.normal(size=600)
        data = {"x": x, "z": z, "hospital": hospital, "y": 1 * (latent < eta)}
        result = sf.fit("y ~ tc(x) + z", data, loss="probit", cluster="hospital")
        new, expected = {"x": grid, "z": 0 * grid}, ndtr(0.4 * grid - 2.1)
        records.append(compute_figures(result, 0.2, new, expected, ("curvature", "shape")))
    report_means("adverse events, clustered probit", records)


def bench_insurance_claims():
    """About 25 gamma claims on 800 policies."""
    rng, records, grid = np.random.default_rng(0), [], np.linspace(0.1, 0.9, 9)
    for _ in range(REPLICATES):
        x, z = rng.random(800), rng.normal(size=800)
        claims = rng.poisson(0.03 * np.exp(0.15 * z))
        data = {"x": x, "z": z, "y": rng.gamma(claims, 1000 * np.exp(0.15 * z))}
        result = sf.fit("y ~ spline(x, increasing) + z", data, loss="tweedie(1.5)")
        new = {"x": grid, "z": 0 * grid}
        records.append(compute_figures(result, 0.3, new, 30, ("curvature", "shape")))
    report_means("insurance claims, tweedie", records)


def bench_rare_species():
    """About 25 sightings on 400 plots of two habitats, in overdispersed counts."""
    rng, records, grid = np.random.default_rng(0), [], np.linspace(0.1, 0.9, 9)
    for _ in range(REPLICATES):
        x, habitat = rng.random(400), np.arange(400) % 2
        data = {"x": x, "h": habitat, "y": rng.poisson(np.exp(x - 3.3) * rng.gamma(0.5, 2, 400))}
        result = sf.fit("y ~ spline(x, by=h)", data, loss="poisson")
        new, expected = {"x": grid, "h": np.zeros(9, int)}, np.exp(grid - 3.3)
        records.append(compute_figures(result, None, new, expected, ("curvature", "groups")))
    report_means("rare species, poisson", records)


def bench_mortality_table():
    """Deaths in eight age groups, with person-years as the exposure."""
    rng, records, x = np.random.default_rng(0), [], np.arange(8.0)
    years, rate = np.geomspace(20_000, 1_000, 8).round(), np.exp(0.6 * x - 8)
    for _ in range(REPLICATES):
        data = {"x": x, "years": years, "y": rng.poisson(years * rate) / years}
        result = sf.fit("y ~ tc(x, convex)", data, loss="poisson", weights="years")
        records.append(compute_figures(result, None, data, rate, ("curvature", "shape")))
    report_means("mortality table, poisson", records)


def bench_germination_trays():
    """Trays of 50 seeds, whose variance is three times the binomial one."""
    rng = np.random.default_rng(0)
    for tray_count in (12, 36):
        records, x = [], np.tile(np.linspace(0, 1, 6), tray_count // 6)
        z, trials = np.arange(tray_count) // 6 % 2, np.full(tray_count, 50)
        mean = expit(2 * x + 0.5 * z - 1)
        for _ in range(REPLICATES):
            y = rng.binomial(trials, rng.beta(23.5 * mean, 23.5 * (1 - mean))) / trials
            data = {"x": x, "z": z, "y": y, "trials": trials}
            result = sf.fit("y ~ tc(x) + z", data, loss="binomial", weights="trials")
            records.append(compute_figures(result, 0.5, data, mean, ("curvature", "shape")))
        report_means(f"{tray_count} overdispersed trays, binomial", records)
