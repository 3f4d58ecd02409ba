"""End-to-end ``sf.fit`` calls on the paper's data, compared with dense solvers."""

import multiprocessing

import cvxpy as cp
import numpy as np
from scipy.optimize import nnls

import shapeform as sf
from tests.benchmarks.measure import measure_time, report, report_speedup
from tests.reference import scale_to_unit

FORMULA_401K = "nettfa ~ tc(inc, age; e401k, s=2, convex, smooth=none) + lin(fsize)"


def iter_models():
    """Each model's formula and data, and its arrays for the dense baselines."""
    e, k, h = (sf.datasets.load(name) for name in ("earnings", "401k", "housing"))
    yield (
        "earnings",
        "log(wage) ~ tc(education, experience, smooth=none)",
        e,
        (np.log(e.wage), e[["education", "experience"]], None, [], -1, None),
    )
    yield (
        "401(k)",
        "nettfa ~ tc(inc, age; e401k, convex, bins=[50, all], smooth=none) + lin(fsize)",
        k,
        (k.nettfa, k[["inc", "age"]], k.e401k, [k.fsize], 1, 50),
    )
    yield (
        "housing",
        "log(price) ~ tc(crime, rooms; log(nox), convex, smooth=none) + lin(log(dist), stratio)",
        h,
        (
            np.log(h.price),
            h[["crime", "rooms"]],
            np.log(h.nox),
            [np.log(h.dist), h.stratio],
            1,
            None,
        ),
    )


def build_dense_problem(y, x, z, linear, sign, bins):
    """The response and the nonzero hinge columns, with the unpenalized columns projected out."""
    u = scale_to_unit(x.to_numpy(float))
    knots = [np.arange(bins) / bins if bins else np.unique(u[:, 0])[:-1], np.unique(u[:, 1])[:-1]]
    a, b = (np.maximum(u[:, j] - knots[j][:, None], 0) for j in range(2))
    unpenalized = [np.ones(len(u)), *u.T, u.prod(axis=1), *linear]
    first, second = np.nonzero(a @ b.T)
    hinges = [a[1:], b[1:], a[first[1:]] * b[second[1:]]]
    if z is not None:
        z = scale_to_unit(z.to_numpy(float))
        unpenalized += [z, z * u[:, 0], z * u[:, 1]]
        hinges += [a[1:] * z, b[1:] * z]
    basis = np.linalg.qr(np.column_stack(unpenalized))[0]
    columns, y = sign * np.vstack(hinges), y.to_numpy(float)
    columns -= (columns @ basis) @ basis.T
    return columns.T, y - basis @ (y @ basis)


def bench_nnls():
    """sf.fit versus building the dense matrix and calling SciPy's nnls"""
    for (name, formula, data, arrays), target_speedup in zip(iter_models(), (25, 50, 100)):
        sf.fit(formula, data)
        seconds, res = measure_time(lambda: sf.fit(formula, data), 15)
        peer_seconds, (_, norm) = measure_time(
            lambda: nnls(*build_dense_problem(*arrays), maxiter=10**6), 3
        )
        assert abs(res.ssr / norm**2 - 1) < 1e-7
        report_speedup(name, seconds, peer_seconds, "dense nnls", target_speedup)


def bench_cvxpy():
    """sf.fit versus the dense matrix in CVXPY with Clarabel, which is stopped after 60 s"""
    for name, formula, data, arrays in iter_models():
        seconds, _ = measure_time(lambda: sf.fit(formula, data), 15)
        job = multiprocessing.get_context("fork").Process(target=solve_dense_cvxpy, args=arrays)
        peer_seconds, _ = measure_time(lambda: (job.start(), job.join(60)), 1)
        report_speedup(
            name + ", unfinished" * job.is_alive(), seconds, peer_seconds, "dense CVXPY", 300
        )
        job.kill()


def solve_dense_cvxpy(*arrays):
    columns, y = build_dense_problem(*arrays)
    weights = cp.Variable(columns.shape[1], nonneg=True)
    cp.Problem(cp.Minimize(cp.sum_squares(y / y.std() - columns @ weights))).solve(cp.CLARABEL)


def bench_interfaces():
    """the 401(k) model through the library and through scikit-learn"""
    data = sf.datasets.load("401k")
    model = sf.ShapeRegressor(FORMULA_401K.split("~")[1])
    for name, call in [
        ("sf.fit", lambda: sf.fit(FORMULA_401K, data)),
        ("ShapeRegressor.fit", lambda: model.fit(data, data.nettfa)),
    ]:
        report(name, f"{measure_time(call)[0]:.3f} s")


def bench_flagship():
    """the exact 401(k) fit"""
    data = sf.datasets.load("401k")
    seconds, res = measure_time(lambda: sf.fit(FORMULA_401K, data))
    report(
        f"{res.certificate.lattice_size:,} columns",
        f"{seconds:.3f} s (target 0.3 s)",
        seconds < 0.3,
    )
