"""axial, mars, em and joint versus their peers."""

import warnings

import cvxpy as cp
import numpy as np
import pandas as pd

import shapeform as sf
from tests import reference
from tests.benchmarks.measure import measure_in_subprocess, measure_time, report, report_speedup


def fit_pygam_tensor(x, y, model="LinearGAM"):
    import pygam

    with warnings.catch_warnings(action="ignore"):
        return getattr(pygam, model)(pygam.te(0, 1, constraints=("concave", "concave"))).fit(x, y)


def bench_axial():
    """axial and tc on the earnings data, versus pyGAM's concave tensor term"""
    data = sf.datasets.load("earnings")
    x = data[["education", "experience"]].to_numpy()
    peer_seconds, _ = measure_time(lambda: fit_pygam_tensor(x, np.log(data.wage)), 3)
    for kind, target_speedup in [("axial", 20), ("tc", 50)]:
        seconds, _ = measure_time(
            lambda: sf.fit(f"log(wage) ~ {kind}(education, experience, smooth=none)", data), 9
        )
        report_speedup(kind, seconds, peer_seconds, "pyGAM", target_speedup)


def bench_lattices():
    """mars and em at 2,000 rows and 50 x 50 knots, versus building the columns and calling nnls"""
    rng = np.random.default_rng(1000)
    x, knots = rng.uniform(size=(2000, 2)), [np.linspace(0, 1, 51)] * 2
    noise = 0.3 * rng.normal(size=2000)

    def solve_mars(y):
        unpenalized, hinges = reference.build_hinge_design(x, x[:, :0], 2, knots)
        return reference.solve_least_squares(
            unpenalized, np.hstack([hinges, -hinges]), y, bound=100
        )

    def solve_em(y):
        return reference.solve_least_squares(
            np.ones((2000, 1)), reference.build_step_design(x, 2, knots), y
        )

    for term, solve_dense, y in [
        (
            "mars(a, b, bins=50, V=100)",
            solve_mars,
            np.sin(5 * x[:, 0]) * np.cos(4 * x[:, 1]) + noise,
        ),
        ("em(a, b, bins=50, smooth=none)", solve_em, 3 * x.prod(axis=1) + np.sqrt(x[:, 0]) + noise),
    ]:
        data = {"a": x[:, 0], "b": x[:, 1], "y": y}
        seconds, res = measure_time(lambda: sf.fit(f"y ~ {term}", data))
        peer_seconds, fitted = measure_time(lambda: solve_dense(y), 1)
        assert abs(res.ssr / np.sum((y - fitted) ** 2) - 1) < 1e-7
        report_speedup(term, seconds, peer_seconds, "dense", 10)


def simulate_paraboloid(n):
    rng = np.random.default_rng(1000)
    x = rng.uniform(-1, 1, (n, 3))
    return pd.DataFrame(x, columns=list("abc")).assign(
        y=0.3 * rng.normal(size=n) - (x**2).sum(axis=1)
    )


def solve_all_pairs(data):
    x, n = data[list("abc")].to_numpy(), len(data)
    i, j = np.nonzero(~np.eye(n, dtype=bool))
    values, slopes = cp.Variable(n), cp.Variable((n, 3))
    planes = values[i] + cp.sum(cp.multiply(slopes[i], x[j] - x[i]), axis=1)
    loss = cp.sum_squares(data.y.to_numpy() - values)
    return cp.Problem(cp.Minimize(loss), [values[j] <= planes]).solve(cp.CLARABEL)


def bench_joint():
    """joint with 3 covariates, versus the all-pairs CVXPY problem"""
    data = simulate_paraboloid(300)
    seconds, res = measure_time(lambda: sf.fit("y ~ joint(a, b, c, smooth=none)", data), 3)
    peer_seconds, ssr = measure_time(lambda: solve_all_pairs(data), 1)
    assert abs(res.ssr / ssr - 1) < 1e-5
    report_speedup("300 rows", seconds, peer_seconds, "all pairs", 50)


def bench_joint_sizes():
    """joint with 3 covariates, up to its limit"""
    for n in (1000, 2000, 3000):
        seconds, _, peak = measure_in_subprocess(
            "y ~ joint(a, b, c, smooth=none)", simulate_paraboloid, n
        )
        report(
            f"{n:,} rows",
            f"{seconds:.1f} s, {peak:.0f} MB in all",
            None if n > 1000 else seconds < 30 and peak < 1000,
        )
