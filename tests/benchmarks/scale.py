"""Many rows, many knots, many covariates, prediction, and the command line."""

import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd

import shapeform as sf
from tests.benchmarks.fits import iter_models
from tests.benchmarks.measure import measure_in_subprocess, measure_time, report

LINEAR = " + ".join(f"z{j}" for j in range(10))
TEN_COVARIATES = ", ".join(f"x{j}" for j in range(10))


def simulate_surface(n, linear=0, noise=0.3):
    rng = np.random.default_rng(1000)
    a, b = rng.uniform(size=(2, n))
    y = np.log(0.2 + a) + np.sqrt(b) - (a * b) ** 2 + noise * rng.normal(size=n)
    extra = {f"z{j}": rng.normal(size=n) + a for j in range(linear)}
    return pd.DataFrame({"a": a, "b": b, "y": y + sum(extra.values()), **extra})


def simulate_ten_covariates(n):
    rng = np.random.default_rng(1000)
    x = rng.uniform(size=(n, 10))
    y = (
        np.sqrt(x).sum(axis=1)
        - (x[:, :5] * x[:, 5:]).sum(axis=1) ** 2 / 3
        + 0.3 * rng.normal(size=n)
    )
    return pd.DataFrame(x, columns=TEN_COVARIATES.split(", ")).assign(y=y)


def run(name, formula, make_data, *arguments, limit=None, memory=np.inf):
    seconds, extra_memory, _ = measure_in_subprocess(formula, make_data, *arguments)
    target = f" (target {limit:.3g} s{f', {memory} MB' * (memory < np.inf)})" if limit else ""
    report(
        name,
        f"{seconds:.2f} s, {extra_memory:.0f} MB above the frame{target}",
        limit and seconds <= limit and extra_memory <= memory,
    )
    return seconds


def bench_rows():
    """tc(a, b, knots=250)"""
    formula = "y ~ tc(a, b, knots=250, smooth=none)"
    seconds = run("1e6 rows", formula, simulate_surface, 10**6, limit=1.5, memory=500)
    data = simulate_surface(10**6)
    repeat_seconds, _ = measure_time(lambda: sf.fit(formula, data), 3)
    report("1e6 rows, repeated in one process", f"{repeat_seconds:.2f} s")
    run(
        "1e6 rows, ten linear columns",
        f"{formula} + {LINEAR}",
        simulate_surface,
        10**6,
        10,
        limit=3,
    )
    run("1e7 rows", formula, simulate_surface, 10**7, limit=12 * seconds)


def bench_knots():
    """exact lattices"""
    run(
        "tc(a, b), 5,000 rows",
        "y ~ tc(a, b, knots=all, smooth=none)",
        simulate_surface,
        5_000,
        limit=1.5,
    )
    run(
        "tc(a, b), 20,000 rows",
        "y ~ tc(a, b, knots=all, smooth=none)",
        simulate_surface,
        20_000,
        limit=15,
        memory=500,
    )
    for kind in ("tc", "em"):
        run(
            f"{kind}(a), 1e6 rows",
            f"y ~ {kind}(a, knots=all, smooth=none)",
            simulate_surface,
            10**6,
            limit=3,
        )


def bench_covariates():
    """ten covariates, s=2, 50 knots"""
    run(
        "20,000 rows",
        f"y ~ tc({TEN_COVARIATES}, knots=50, smooth=none)",
        simulate_ten_covariates,
        20_000,
        limit=3,
    )


def bench_defaults():
    """a bare term on its default lattice"""
    for n in (2_000, 20_000, 200_000, 2_000_000):
        run(f"tc(a, b), {n:,} rows", "y ~ tc(a, b, smooth=none)", simulate_surface, n)
    run(
        "tc(a, b), 20,000 rows, noise 1e-4",
        "y ~ tc(a, b, smooth=none)",
        simulate_surface,
        20_000,
        0,
        1e-4,
    )
    run(
        "tc(a, b), 2,000 rows, no noise", "y ~ tc(a, b, smooth=none)", simulate_surface, 2_000, 0, 0
    )
    run(
        "tc of ten covariates, 20,000 rows",
        f"y ~ tc({TEN_COVARIATES}, smooth=none)",
        simulate_ten_covariates,
        20_000,
    )
    for kind in ("em", "mars", "hk", "axial", "maxmin"):
        exact = ", smooth=none" * (kind in ("em", "axial"))
        run(f"{kind}(a, b), 20,000 rows", f"y ~ {kind}(a, b{exact})", simulate_surface, 20_000)


def bench_cv():
    """V=cv over one unbounded fit"""
    for name, formula, data, _ in iter_models():
        single_fit_seconds, _ = measure_time(lambda: sf.fit(formula, data), 9)
        tuned, _ = measure_time(lambda: sf.fit(formula.replace("smooth=none", "V=cv"), data), 3)
        report(
            name,
            f"{tuned:.2f} s, {tuned / single_fit_seconds:.0f} times (target 20)",
            tuned <= 20 * single_fit_seconds,
        )


def bench_predict():
    """predict from tc(a, b) fitted to 20,000 rows"""
    res, new = (
        sf.fit("y ~ tc(a, b, smooth=none)", simulate_surface(20_000)),
        simulate_surface(10**6),
    )
    for name, rows, limit in [("1e6 rows", new, 0.3), ("one row", new[:1], 0.002)]:
        seconds, _ = measure_time(lambda: res.predict(rows), 5)
        report(name, f"{1000 * seconds:.1f} ms (target {1000 * limit:.0f} ms)", seconds <= limit)


def bench_features():
    """seconds for what follows a fit of tc(a, b) + z0, and for other fits, at two sizes"""
    calls = {
        "summary": lambda res, data: res.summary(),
        "shape test": lambda res, data: res.test("shape"),
        "margins": lambda res, data: res.margins(),
        "plot": lambda res, data: res.plot().canvas.draw(),
        "intervals": lambda res, data: res.get_prediction(data).summary_frame(),
        "fit, poisson, V=10": lambda res, data: sf.fit(
            "abs(y) ~ tc(a, b, V=10)", data, loss="poisson"
        ),
        "fit, median": lambda res, data: sf.fit(
            "y ~ tc(a, b, smooth=none)", data, loss="quantile(0.5)"
        ),
        "fit, increasing": lambda res, data: sf.fit("y ~ tc(a, b, increasing, smooth=none)", data),
        "fit, ten values a covariate": lambda res, data: sf.fit(
            "y ~ tc(a, b, smooth=none)", data.round(1)
        ),
    }
    frames = [simulate_surface(n, 1) for n in (20_000, 200_000)]
    report("", " ".join(f"{len(data):9,}" for data in frames))
    fits = [sf.fit("y ~ tc(a, b, smooth=none) + z0", data) for data in frames]
    for name, call in calls.items():
        report(
            name,
            " ".join(
                f"{measure_time(lambda: call(*pair), 1)[0]:9.2f}" for pair in zip(fits, frames)
            ),
        )


def bench_commands():
    """whole commands, imports included"""
    with tempfile.TemporaryDirectory() as directory:
        small, large = simulate_surface(1000), simulate_surface(10**6)
        for name, data in [("small", small), ("large", large)]:
            data.to_csv(f"{directory}/{name}.csv", index=False)
        large.to_parquet(f"{directory}/large.parquet")
        large.to_stata(f"{directory}/large.dta")
        large[:50_000].to_excel(f"{directory}/50000.xlsx")
        sf.fit("y ~ tc(a, b, smooth=none)", small).save(f"{directory}/model.json")
        commands = [
            ["--help"],
            ["predict", "model.json", "small.csv"],
            ["predict", "model.json", "large.csv"],
        ]
        commands += [
            ["fit", "y ~ tc(a, b, smooth=none)", f]
            for f in ("small.csv", "large.csv", "large.parquet", "large.dta", "50000.xlsx")
        ]
        for command in commands:
            call = [sys.executable, "-m", "shapeform", *command]
            seconds, _ = measure_time(
                lambda: subprocess.run(call, cwd=directory, check=True, capture_output=True), 1
            )
            report(
                " ".join(command),
                f"{seconds:.2f} s",
                seconds <= 0.3 if command == ["--help"] else None,
            )
