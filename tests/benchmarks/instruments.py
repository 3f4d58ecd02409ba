"""A curved demand whose price is endogenous. Both sides are logs, so a slope is an elasticity."""

import numpy as np

import shapeform as sf
from tests.benchmarks.measure import report

REPETITIONS = 50
ROWS = 4000
MIN_COVERAGE = 0.9
MAX_ERROR_RATIO = 0.1  # of the error without instruments


def compute_demand_curve(p):
    return 2 * np.exp(-p / 2)


def simulate_demand(rng, n, strength):
    z, shock, other = rng.normal(size=(3, n))
    p = 0.7 * strength * z + 0.5 * shock
    return {"z": z, "p": p, "y": compute_demand_curve(p) + 0.5 * shock + 0.3 * other}


def bench_demand():
    """Squared error against the fit without instruments, and 95% intervals for the mean slope."""
    for name, strength in (("strong", 1.0), ("weak", 0.05)):
        results = []
        for seed in range(REPETITIONS):
            data = simulate_demand(np.random.default_rng(seed), ROWS, strength)
            res = sf.fit("y ~ 1 | spline(p, decreasing) ~ z", data)
            uninstrumented, truth = (
                sf.fit("y ~ spline(p, decreasing)", data),
                compute_demand_curve(data["p"]),
            )
            errors = [np.mean((fit.fittedvalues - truth) ** 2) for fit in (res, uninstrumented)]
            slope = res.margins("p").iloc[0]
            covers = slope.ci_lower <= -truth.mean() / 2 <= slope.ci_upper
            results.append([*errors, covers, *res.instruments.strength.values()])
        error, uninstrumented_error, covered, first_stage_f = np.mean(results, axis=0)
        text = f"error ratio {error / uninstrumented_error:.3f}; "
        text += f"covers {covered:.0%}; mean F {first_stage_f:.1f}"
        meets_target = error < MAX_ERROR_RATIO * uninstrumented_error and covered >= MIN_COVERAGE
        report(name, text, meets_target if name == "strong" else None)
