"""What ``subject to`` gains in accuracy, and what it costs in time."""

import numpy as np
import pandas as pd
from scipy.stats import norm

import shapeform as sf
from tests.benchmarks.measure import measure_time, report

REPLICATES = 100
ARBITRAGE_RTOL = 1e-7  # relative to the response's standard deviation


def compute_call_value(strike):
    moneyness = np.log(100 / strike) / 0.2
    return 100 * norm.cdf(moneyness + 0.1) - strike * norm.cdf(moneyness - 0.1)


def simulate_option_chain(rng, n):
    strike = np.linspace(50, 170, n)
    return pd.DataFrame({"strike": strike, "truth": compute_call_value(strike)})


def simulate_assay(rng, n):
    dose = np.linspace(0, 10, n)
    return pd.DataFrame({"dose": dose, "truth": dose**3 / (27 + dose**3)})


def simulate_production(rng, n):
    labor = rng.uniform(0, 10, n)
    return pd.DataFrame({"labour": labor, "truth": 4 * np.log1p(labor)})


def simulate_cobb_douglas(rng, n):
    k, m, t = rng.normal(size=(3, n))
    return pd.DataFrame({"k": k, "m": m, "t": t, "truth": 0.3 * k + 0.7 * m + np.tanh(t)})


# Data generator, noise standard deviation, unconstrained formula and true conditions.
CASES = {
    "options": (
        simulate_option_chain,
        0.5,
        "y ~ tc(strike, convex, decreasing)",
        "fit >= 0, slope(strike) >= -1",
    ),
    "dose": (simulate_assay, 0.1, "y ~ spline(dose, increasing)", "fit(dose=0) == 0, fit <= 1"),
    "origin": (
        simulate_production,
        0.8,
        "y ~ tc(labour, concave, increasing)",
        "fit(labour=0) == 0",
    ),
    "returns": (
        simulate_cobb_douglas,
        0.3,
        "y ~ k + m + spline(t, increasing)",
        "coef(k) + coef(m) == 1",
    ),
}


def simulate_case(name, seed, n):
    """Return noisy data, the unconstrained formula and the constrained one."""
    make_data, noise, unconstrained, conditions = CASES[name]
    rng = np.random.default_rng(seed)
    data = make_data(rng, n)
    data["y"] = data.truth + rng.normal(0, noise, n)
    return data, unconstrained, f"{unconstrained} subject to {conditions}"


def bench_accuracy():
    """The mean squared error against the truth on 60 rows, with true conditions over without."""
    for name in CASES:
        errors = np.empty((REPLICATES, 2))
        for seed in range(REPLICATES):
            data, *formulas = simulate_case(name, seed, 60)
            for index, formula in enumerate(formulas):
                errors[seed, index] = np.mean(
                    (sf.fit(formula, data).predict(data) - data.truth) ** 2
                )
        unconstrained, constrained = errors.mean(axis=0)
        std_error = np.diff(errors).std(ddof=1) / np.sqrt(REPLICATES) / unconstrained
        report(
            name,
            f"{constrained / unconstrained:.3f} (standard error {std_error:.3f})",
            constrained <= unconstrained,
        )


def has_arbitrage(res, response_std):
    """Whether a call, a spread or a butterfly has a price that it cannot have."""
    strike, step = np.linspace(50, 170, 1201, retstep=True)
    price = np.asarray(res.predict({"strike": strike}))
    margins = price, -np.diff(price), step + np.diff(price), np.diff(price, 2)
    return min(margin.min() for margin in margins) < -ARBITRAGE_RTOL * response_std


def bench_arbitrage():
    """Chains of 41 quotes whose fitted prices allow arbitrage, on a grid of 1,201 strikes."""
    counts = np.zeros(2, dtype=int)
    for seed in range(REPLICATES):
        data, *formulas = simulate_case("options", seed, 41)
        counts += [has_arbitrage(sf.fit(formula, data), data.y.std()) for formula in formulas]
    report("shape alone", f"{counts[0]} of {REPLICATES}")
    report("with conditions", f"{counts[1]} of {REPLICATES}", counts[1] == 0)


def bench_time():
    """The time of a constrained fit over that of the unconstrained one (target 3)."""
    for name in CASES:
        for n in 100, 10_000:
            data, *formulas = simulate_case(name, 0, n)
            unconstrained, constrained = (
                measure_time(lambda f=f, d=data: sf.fit(f, d))[0] for f in formulas
            )
            text = (
                f"{constrained:.3f} s over {unconstrained:.3f} s: {constrained / unconstrained:.1f}"
            )
            report(f"{name}, {n:,} rows", text, constrained <= 3 * unconstrained)


def bench_coverage():
    """How often 95% intervals cover a curve through the origin, near it and far from it."""
    curves = {
        "logarithm": lambda x: np.log1p(10 * x) / np.log(11),
        "saturating": lambda x: 1 - np.exp(-4 * x),
        "wave": lambda x: np.sin(5 * x) / 2,
        "line": lambda x: x,
    }
    points = np.array([0.01, 0.03, 0.1, 0.5, 0.9])
    for name, curve in curves.items():
        rng, covered = np.random.default_rng(1), np.zeros(len(points))
        for _ in range(REPLICATES):
            x = rng.uniform(size=100)
            data = {"x": x, "y": curve(x) + rng.normal(0, 0.1, 100)}
            res = sf.fit("y ~ spline(x) subject to fit(x=0) == 0", data)
            frame = res.get_prediction({"x": points}).summary_frame()
            covered += (frame.mean_ci_lower <= curve(points)) & (
                curve(points) <= frame.mean_ci_upper
            )
        text = ", ".join(
            f"{coverage:.0%} at {x}" for x, coverage in zip(points, covered / REPLICATES)
        )
        report(name, text, covered.min() >= 0.9 * REPLICATES)
