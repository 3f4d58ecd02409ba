"""Default fits versus the tools that people would use instead, on one thread each and without imports."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import shapeform as sf
from tests.benchmarks.losses import simulate_data
from tests.benchmarks.measure import measure_in_subprocess, measure_time, report, report_speedup

SURFACE = "y ~ tc(a, b) + z"
TENSOR = "y ~ s(a) + s(b) + ti(a, b) + z"
FAMILIES = {"squared": "gaussian", "binomial": "binomial"}
# R times itself, so that neither its start nor reading the rows counts. The first run is on few rows.
R_SCRIPT = """
suppressMessages(library({package}))
everything <- read.csv("{rows}")
once <- function(rows) system.time(summary({call}))[["elapsed"]]
invisible(once(head(everything, 500)))
cat(median(replicate({repeats}, once(everything))))
"""


def simulate_rows(count, loss):
    return simulate_data(np.random.default_rng(1000), count, loss).drop(columns="d")


def time_fit_and_summary(formula, data, repeats, **options):
    """The seconds of a fit with its summary."""
    str(sf.fit(formula, data.head(100_000), **options).summary())  # imports, and compiled loops
    with threadpool_limits(1):
        return measure_time(lambda: str(sf.fit(formula, data, **options).summary()), repeats)[0]


def compare_with_r(name, seconds, package, call, data, repeats, target_speedup):
    rscript = shutil.which("Rscript")
    if rscript is None:
        return report(name, f"{seconds:.4f} s; Rscript is not on PATH, so {package} is skipped")
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        script, rows = Path(directory, "peer.R"), Path(directory, "rows.csv")
        data.to_csv(rows, index=False)
        substitutions = {
            "package": package,
            "rows": rows.as_posix(),
            "call": call,
            "repeats": repeats,
        }
        script.write_text(R_SCRIPT.format(**substitutions))
        peer_seconds = float(subprocess.check_output([rscript, script], env=one_thread, text=True))
    return report_speedup(name, seconds, peer_seconds, call.partition("(")[0], target_speedup)


def bench_gam(count=2_000, repeats=9):
    """tc(a, b) + z with its summary, versus mgcv's s(a) + s(b) + ti(a, b) + z by REML with its own"""
    for loss, family in FAMILIES.items():
        data = simulate_rows(count, loss)
        call = f'gam({TENSOR}, family = {family}, data = rows, method = "REML")'
        seconds = time_fit_and_summary(SURFACE, data, repeats, loss=loss)
        compare_with_r(f"{loss}, {count:,} rows", seconds, "mgcv", call, data, repeats, 2)


def bench_bam(repeats=3):
    """The same on many rows, versus bam(discrete=TRUE); and the memory above the frame"""
    for (loss, family), count in zip(FAMILIES.items(), (1_000_000, 200_000)):
        data, name = simulate_rows(count, loss), f"{loss}, {count:,} rows"
        call = f"bam({TENSOR}, family = {family}, data = rows, discrete = TRUE)"
        compare_with_r(
            name,
            time_fit_and_summary(SURFACE, data, repeats, loss=loss),
            "mgcv",
            call,
            data,
            repeats,
            2,
        )
        _, extra_memory, _ = measure_in_subprocess(
            SURFACE, simulate_rows, count, loss, loss=loss, summary=True
        )
        report(name, f"{extra_memory:.0f} MB (target 400)", extra_memory <= 400)


def bench_growth():
    """The same on ten million rows, over the time on one million, each in a new process"""
    (small_seconds, _, _), (large_seconds, extra_memory, _) = (
        measure_in_subprocess(SURFACE, simulate_rows, count, "squared", summary=True)
        for count in (10**6, 10**7)
    )
    text = f"{large_seconds:.1f} s and {extra_memory:.0f} MB, "
    text += f"over {small_seconds:.2f} s = {large_seconds / small_seconds:.1f} (target 12)"
    report("10,000,000 rows", text, large_seconds <= 12 * small_seconds)


def bench_monotone(count=20_000, repeats=3):
    """spline(x, increasing) with its summary, versus scam, and pyGAM with its grid search"""
    from pygam import LinearGAM, s

    rng = np.random.default_rng(1000)
    x = rng.uniform(size=count)
    data = pd.DataFrame({"x": x, "y": np.tanh(8 * (x - 0.4)) + x + rng.normal(0, 0.5, count)})
    seconds = time_fit_and_summary("y ~ spline(x, increasing)", data, 3 * repeats)
    compare_with_r(
        f"{count:,} rows",
        seconds,
        "scam",
        'scam(y ~ s(x, bs = "mpi"), data = rows)',
        data,
        repeats,
        10,
    )

    def run_grid_search():
        model = LinearGAM(s(0, constraints="monotonic_inc"))
        return model.gridsearch(x[:, None], data.y.to_numpy(), progress=False)

    with threadpool_limits(1):
        report_speedup(
            f"{count:,} rows", seconds, measure_time(run_grid_search, repeats)[0], "pyGAM", 10
        )


def bench_glm(count=1_000_000, repeats=3):
    """Linear logit and Poisson models with their summaries, versus statsmodels' quickest classes"""
    import statsmodels.formula.api as smf

    formula = "y ~ a + b + z"
    for loss, peer in [("binomial", smf.logit), ("poisson", smf.poisson)]:
        data = simulate_rows(count, loss)
        seconds = time_fit_and_summary(formula, data, repeats, loss=loss)
        with threadpool_limits(1):
            peer_seconds, _ = measure_time(
                lambda: str(peer(formula, data).fit(disp=0).summary()), repeats
            )
        report_speedup(f"{loss}, {count:,} rows", seconds, peer_seconds, "statsmodels", 1)


def simulate_firm_counts(count, firms=10_000, years=20):
    rng = np.random.default_rng(1000)
    firm, year = rng.integers(firms, size=count), rng.integers(years, size=count)
    effects = rng.normal(0, 0.5, firms)[firm] + rng.normal(0, 0.2, years)[year]
    a, b = rng.normal(size=(2, count)) + effects
    y = rng.poisson(np.exp(0.3 * a - 0.2 * b + effects))
    return pd.DataFrame({"y": y, "a": a, "b": b, "firm": firm, "year": year})


def bench_effects(count=1_000_000, repeats=3):
    """A Poisson model with two fixed effects and robust errors, versus pyfixest"""
    import pyfixest

    formula, data = "y ~ a + b | firm + year", simulate_firm_counts(count)
    pyfixest.fepois(formula, simulate_firm_counts(2_000, 20))
    seconds = time_fit_and_summary(formula, data, repeats, loss="poisson")
    with threadpool_limits(1):
        peer_seconds, _ = measure_time(
            lambda: pyfixest.fepois(formula, data, vcov="hetero").tidy(), repeats
        )
    report_speedup(f"{count:,} rows", seconds, peer_seconds, "pyfixest", 1)


def bench_median(count=200_000, repeats=3):
    """A smooth median, over the same fit under squared loss"""
    data = simulate_rows(count, "squared")
    squared, median = (
        measure_time(lambda: sf.fit(SURFACE, data, loss=loss), repeats)[0]
        for loss in ("squared", "quantile(0.5)")
    )
    text = f"{median:.2f} s over {squared:.2f} s = {median / squared:.1f} (target 10)"
    report(f"{count:,} rows", text, median <= 10 * squared)


def simulate_level_curves(count=20_000, levels=100):
    rng = np.random.default_rng(1000)
    x, g = rng.uniform(size=count), rng.integers(levels, size=count)
    y = rng.uniform(1, 3, levels)[g] * np.sqrt(x) + rng.normal(0, 0.3, count)
    return pd.DataFrame({"x": x, "g": g, "y": y})


def simulate_production(count=100_000):
    rng = np.random.default_rng(1000)
    x = pd.DataFrame(rng.uniform(size=(count, 4)), columns=list("abcd"))
    return x.assign(y=(x + 0.1).prod(axis=1) ** 0.2 + rng.normal(0, 0.1, count))


def bench_limits(repeats=3):
    """A curve for each of 100 levels, and a joint surface of four covariates"""
    cases = [
        ("y ~ tc(x, by=g)", simulate_level_curves(), 1),
        ("y ~ joint(a, b, c, d)", simulate_production(), 3),
    ]
    for formula, data, max_seconds in cases:
        seconds, _ = measure_time(lambda: sf.fit(formula, data), repeats)
        report(
            f"{formula}, {len(data):,} rows",
            f"{seconds:.2f} s (target {max_seconds} s)",
            seconds <= max_seconds,
        )


def bench_save(repeats=3):
    """Saving a fit, before and after its summary, versus fitting it"""
    for count in (2_000, 200_000):
        data, seconds = simulate_rows(count, "squared"), []
        with tempfile.TemporaryDirectory() as directory:
            for _ in range(repeats):
                fit_seconds, res = measure_time(lambda: sf.fit(SURFACE, data), 1)
                first, second = (
                    measure_time(lambda: res.save(f"{directory}/m.json"), 1)[0] for _ in "12"
                )
                seconds.append((fit_seconds, first, second))
        fit_seconds, first, second = np.median(seconds, axis=0)
        text = f"{first:.3f} s, then {second:.3f} s; the fit {fit_seconds:.3f} s"
        report(f"{count:,} rows", text, first <= fit_seconds)
