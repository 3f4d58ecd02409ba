"""Bias and coverage of linear coefficients whose regressors follow a smooth term's curve."""

import os

import numpy as np
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import report

REPLICATES = int(os.environ.get("REPLICATES", 200))


def report_coefficient(label, simulate, formula, name, truth, **options):
    rng, records = np.random.default_rng(0), []
    for _ in range(REPLICATES):
        result = sf.fit(formula, simulate(rng), **options)
        lower, upper = result.conf_int().loc[name]
        records.append([result.params[name] - truth, result.bse[name], lower <= truth <= upper])
    bias, std_error, coverage = np.mean(records, axis=0)
    text = f"bias {bias:+.3f}; standard error {std_error:.3f}; coverage {coverage:.2f}"
    margin = 2.5 * np.sqrt(0.05 * 0.95 / REPLICATES)
    report(label, f"{text} ({REPLICATES} replicates)", coverage >= 0.95 - margin)


def simulate_air_pollution(rng):
    day = np.arange(1461)
    season = np.cos(2 * np.pi * day / 365.25)
    pollution = season + rng.normal(0, 0.4, len(day))
    deaths = rng.poisson(np.exp(1 + 0.08 * season + 0.03 * pollution))
    return {"day": day, "pollution": pollution, "weekday": day % 7, "deaths": deaths}


def bench_air_pollution():
    """Daily counts whose exposure shares the seasonal cycle of the outcome."""
    formula = "deaths ~ spline(day) + pollution + C(weekday)"
    label = "seasonal pollution and daily deaths"
    report_coefficient(label, simulate_air_pollution, formula, "pollution", 0.03, loss="poisson")


def simulate_indication(rng):
    severity = rng.random(800)
    indication = expit(25 * (severity - 0.55))
    treated = 1 * (rng.random(800) < 0.04 + 0.92 * indication)
    died = 1 * (rng.random(800) < expit(-1.2 + 1.5 * indication - 0.5 * treated))
    return {"severity": severity, "treated": treated, "died": died}


def bench_confounding_by_indication():
    """A binary treatment whose propensity follows the risk curve."""
    formula = "died ~ spline(severity, increasing) + treated"
    label = "treatment by indication, binary outcome"
    report_coefficient(label, simulate_indication, formula, "treated", -0.5, loss="binomial")


def simulate_field_plots(rng):
    east, north = rng.random((2, 300))
    site = np.arange(300) % 30
    fertility = np.sin(7 * east) * np.cos(5 * north)
    nitrogen = fertility + rng.normal(0, 0.2, 300) + rng.normal(0, 0.5, 30)[site]
    biomass = 0.3 * nitrogen + 0.8 * fertility + rng.normal(size=30)[site] + rng.normal(size=300)
    return {"east": east, "north": north, "site": site, "nitrogen": nitrogen, "biomass": biomass}


def bench_spatial_confounding():
    """A soil covariate that follows an unmeasured spatial field."""
    formula = "biomass ~ spline(east, north) + nitrogen + re(site)"
    label = "spatial confounding with random sites"
    report_coefficient(label, simulate_field_plots, formula, "nitrogen", 0.3)


def simulate_wage_panel(rng):
    worker, age = np.repeat(np.arange(100), 5), rng.uniform(20, 65, 500)
    profile = np.minimum(age - 20, 12) / 12
    training = 2 * profile + rng.normal(0, 0.2, 500)
    weight = rng.uniform(0.5, 2, 500)
    noise = rng.normal(size=100)[worker] + rng.normal(size=500) / np.sqrt(weight)
    wage = 0.5 * training + 1.2 * profile + noise
    return {"worker": worker, "age": age, "training": training, "weight": weight, "wage": wage}


def bench_wage_panel():
    """Training that follows the concave age profile of wages."""
    formula = "wage ~ tc(age, concave) + training | worker"
    label = "weighted panel with fixed effects"
    report_coefficient(label, simulate_wage_panel, formula, "training", 0.5, weights="weight")
