"""The size of the tests and the coverage of the intervals, by simulation."""

import os
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import shapeform as sf
from tests.benchmarks.fits import FORMULA_401K
from tests.benchmarks.measure import measure_time, report

REPLICATES = int(os.environ.get("REPLICATES", 500))
FIRST_SEED = int(os.environ.get("FIRST_SEED", 1000))
TRUTHS = {
    "linear": lambda a, b: a + 0.5 * b,
    "curved": lambda a, b: 2 * np.sqrt(a + 0.1) - 2 * (b - 0.4) ** 2,
    "twisted": lambda a, b: 4 * (a - 0.5) ** 2 - 4 * (b - 0.5) ** 2 + 2 * a * b,  # a is not concave
    "rising": lambda a, b: 2 * np.sqrt(a + 0.1) + b,
}
NOISES = ("normal", "uneven", "clustered")


def simulate_data(rng, n, truth, noise):
    """z is confounded with the curvature in a, and has a coefficient of one."""
    group = np.arange(n) % 50
    a, b = rng.uniform(size=(2, n))
    error = rng.normal(size=n)
    if noise == "clustered":
        a = (a + rng.uniform(size=50)[group]) / 2
        error = (error + rng.normal(size=50)[group]) / np.sqrt(2)
    elif noise == "uneven":
        error *= 0.2 + 2 * a**2
    elif noise == "skewed":
        error = (rng.exponential(size=n) - 1) * (0.2 + 2 * a**2)
    z = a**2 + 0.1 * rng.normal(size=n)
    mean = TRUTHS[truth](a, b) + z
    return pd.DataFrame({"a": a, "b": b, "z": z, "g": group, "mean": mean, "y": mean + 0.5 * error})


def simulate(replicate, *scenario):
    seeds = range(FIRST_SEED, FIRST_SEED + REPLICATES)
    key = [sum(map(ord, str(part))) for part in scenario]
    runs = Parallel(-1, batch_size=25)(
        delayed(replicate)(np.random.default_rng([s, *key]), *scenario) for s in seeds
    )
    return pd.DataFrame(runs).mean()


def run_replicate(rng, term, n, truth, noise, tests=True):
    data = simulate_data(rng, n, truth, noise)
    res = sf.fit(f"y ~ {term} + z", data, cluster="g" if noise == "clustered" else None)
    rates = {
        kind: res.test(kind).pvalue <= 0.05
        for kind in ("curvature", "interaction", "shape")
        if tests
    }
    low, high = res.conf_int().loc["z"]
    margin = res.margins("a").iloc[0]
    step = 1.0 if margin.kind == "+1" else 1e-6
    slope = np.mean(TRUTHS[truth](data.a + step, data.b) - TRUTHS[truth](data.a, data.b)) / step
    inner = data[data.a.between(*data.a.quantile([0.1, 0.9])) & data.b.between(0.1, 0.9)][:100]
    band = res.get_prediction(inner).summary_frame()
    rates |= {
        "coef": low <= 1 <= high,
        "mean": inner["mean"].between(band.mean_ci_lower, band.mean_ci_upper).mean(),
    }
    if margin.kind == "slope":
        rates |= {"slope": margin.ci_lower <= slope <= margin.ci_upper}
    return rates


def report_rates(name, rates, meets_target=None):
    report(
        name, "  ".join(f"{key} {100 * value:5.1f}" for key, value in rates.items()), meets_target
    )


def has_nominal_coverage(rates):
    """A band covers across the function; every other interval must be near its level."""
    single = rates[rates.index.isin(["coef", "slope", "jump", "jump by side"])]
    return rates.get("mean", 1) >= 0.92 and single.between(0.92, 0.98).all()


def bench_tc():
    """y ~ tc(a, b) + z: percent rejected at 5%, and percent covered at 95%"""
    boundary = {"curvature": [], "interaction": [], "shape": []}
    for truth, n, noise in product(("linear", "curved"), (200, 1000), NOISES):
        rates = simulate(run_replicate, "tc(a, b)", n, truth, noise)
        nulls = list(boundary) if truth == "linear" else ["interaction"]
        for kind in nulls:
            boundary[kind].append(rates[kind])
        has_nominal_size = rates[nulls].between(0.02, 0.08).all() and rates["shape"] <= 0.08
        report_rates(
            f"{truth}, {n} rows, {noise}", rates, has_nominal_size and has_nominal_coverage(rates)
        )
    pooled = pd.Series({kind: np.mean(sizes) for kind, sizes in boundary.items()})
    report_rates("pooled at the boundary", pooled, pooled.between(0.03, 0.07).all())
    for n in (200, 1000):
        report_rates(
            f"power: twisted, {n} rows, normal",
            simulate(run_replicate, "tc(a, b)", n, "twisted", "normal")[:3],
        )


def bench_kinds():
    """other terms, 300 rows with uneven noise: percent covered at 95%"""
    for term, truth in [
        ("tc(a) + b", "linear"),
        ("spline(a, b)", "twisted"),
        ("tc(a, b, smooth=none)", "curved"),
        ("tc(a, b, V=5)", "curved"),
        ("mars(a, b, V=5)", "curved"),
        ("em(a) + b", "rising"),
        ("hk(a, V=2) + b", "rising"),
        ("axial(a, b)", "curved"),
        ("joint(a, b)", "curved"),
        ("maxmin(a) + b", "rising"),
        ("maxmin(a, b, K=2, L=2)", "curved"),
    ]:
        rates = simulate(run_replicate, term, 300, truth, "uneven", False)
        report_rates(f"{term}, {truth}", rates, has_nominal_coverage(rates))


def check_jump_coverage(data, size, **options):
    """Whether two models of a discontinuity at a = 0.5 cover its size, on the link's scale."""
    low, high = sf.fit("y ~ spline(a) + d + z + poly(b, 2)", data, **options).conf_int().loc["d"]
    sides = sf.fit("y ~ spline(a, by=d) + z + poly(b, 2)", data, **options)
    jump = sides.margins("d", at={"a": 0.5}, scale="link").iloc[0]
    return {"jump": low <= size <= high, "jump by side": jump.ci_lower <= size <= jump.ci_upper}


def simulate_discontinuity(rng, n, noise):
    data = simulate_data(rng, n, "curved", noise)
    data["d"] = (data.a > 0.5).astype(int)
    data["y"] += 0.5 * data.d
    return check_jump_coverage(data, 0.5, cluster="g" if noise == "clustered" else None)


def bench_jumps():
    """a discontinuity's jump, 500 rows: percent covered at 95%"""
    for noise in NOISES:
        rates = simulate(simulate_discontinuity, 500, noise)
        report_rates(noise, rates, has_nominal_coverage(rates))


def simulate_group_test(rng, noise, difference):
    """The groups differ in level, and in where their covariate lies."""
    data = simulate_data(rng, 400, "curved", noise)
    data["h"] = (rng.uniform(size=400) < 0.25 + 0.5 * data.a).astype(int)
    data["y"] += data.h * (1 + difference * (data.a - 0.5) ** 2)
    res = sf.fit(
        "y ~ tc(a, by=h) + z + poly(b, 2)", data, cluster="g" if noise == "clustered" else None
    )
    return {"groups": res.test("groups").pvalue <= 0.05}


def bench_groups():
    """tc(a, by=h), 400 rows: percent rejected at 5%"""
    for noise in NOISES:
        rates = simulate(simulate_group_test, noise, 0)
        report_rates(noise, rates, 0.02 <= rates.groups <= 0.08)
    report_rates("power, normal", simulate(simulate_group_test, "normal", -3))


def simulate_prediction(rng, term, n, noise):
    data, new = (simulate_data(rng, rows, "curved", noise) for rows in (n, 200))
    res = sf.fit(f"y ~ {term} + z", data, cluster="g" if noise == "clustered" else None)
    band = res.get_prediction(new).summary_frame()
    inside = new.y.between(band.obs_ci_lower, band.obs_ci_upper)
    return {
        "all": inside.mean(),
        "low a": inside[new.a < 0.4].mean(),
        "high a": inside[new.a > 0.6].mean(),
    }


def bench_outcomes():
    """95% prediction intervals: percent of new outcomes covered"""
    scenarios = [
        ("tc(a, b)", n, noise) for n, noise in product((200, 1000), ("skewed", "clustered"))
    ]
    for scenario in [
        *scenarios,
        ("em(a, b, bins=10)", 300, "skewed"),
        ("maxmin(a, pieces=3) + b", 300, "skewed"),
    ]:
        rates = simulate(simulate_prediction, *scenario)
        report_rates("{}, {} rows, {}".format(*scenario), rates, 0.93 <= rates["all"] <= 0.97)


def bench_401k():
    """seconds on the 401(k) model, and its prediction intervals on a held-out fifth"""
    data = sf.datasets.load("401k")
    for name, call, limit in [
        ("summary", lambda res: str(res.summary()), 0.2),
        ("shape test", lambda res: res.test("shape"), 3),
        ("margins", lambda res: res.margins(), 3),
        ("plot", lambda res: res.plot().canvas.draw(), 3),
    ]:
        fits = [sf.fit(FORMULA_401K, data) for _ in range(3)]
        seconds, _ = measure_time(lambda: call(fits.pop()), 3)
        report(name, f"{seconds:.2f} s (target {limit} s)", seconds < limit)
    new = data.sample(frac=0.2, random_state=FIRST_SEED)
    band = sf.fit(FORMULA_401K, data.drop(new.index)).get_prediction(new).summary_frame()
    inside = new.nettfa.between(band.obs_ci_lower, band.obs_ci_upper).mean()
    low, *_, high = (band.obs_ci_upper - band.obs_ci_lower).groupby(pd.qcut(new.inc, 4)).median()
    text = f"{100 * inside:.1f}% covered; width {low:.0f} to {high:.0f} from lowest to top income quartile"
    report("prediction intervals", text, 0.93 <= inside <= 0.97 and low < high)
