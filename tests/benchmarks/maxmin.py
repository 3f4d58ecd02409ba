"""maxmin versus its peers. The search was tuned on seeds below 100; these start at 1000."""

import warnings
from unittest import mock

import numpy as np
from scipy.optimize import minimize
from scipy.stats import gmean

import shapeform as sf
from tests.benchmarks.measure import measure_time, report, report_speedup
from tests.benchmarks.surfaces import (
    FIGURES,
    evaluate_single_index,
    format_covariates,
    make_planted_function,
    simulate_data,
)

FIRST_SEED = 1000
PROBLEMS = FIGURES | {"single index": (evaluate_single_index, 10, 3000, 0.5)}
REFERENCE = np.array([53, 44, 46, 7.4, 2.5, 1.6, 17]) / 1000  # the errors to stay within 1.25 of


def warm_up():
    for d in (1, 2):
        sf.fit(
            f"y ~ maxmin({format_covariates(d)})",
            simulate_data(np.random.default_rng(0), evaluate_single_index, d, 99, 1),
        )


def bench_planted():
    """planted functions, 2,000 rows, noise 0.1: how often ssr is at or below the truth's"""
    warm_up()
    for K, L, d, has_other_terms in [
        (2, 2, 2, 0),
        (3, 3, 3, 0),
        (5, 3, 5, 0),
        (3, 3, 3, 1),
        (5, 3, 5, 1),
    ]:
        wins, seconds = 0, []
        for seed in range(FIRST_SEED, FIRST_SEED + 20):
            rng = np.random.default_rng(seed)
            data = simulate_data(rng, make_planted_function(rng, K, L, d), d, 2000, 0.1)
            truth = ((data.y - data["mean"]) ** 2).sum()
            formula = f"y ~ maxmin({format_covariates(d)}, K={K}, L={L})"
            if has_other_terms:
                a, b = rng.uniform(size=(2, 2000))
                z = data["mean"] / data["mean"].std() + 0.5 * rng.normal(size=2000)
                data = data.assign(a=a, b=b, z=z, y=data.y + 1.5 * z - 2 * (a + b + a * b) ** 2)
                formula += " + tc(a, b, smooth=none) + z"
            elapsed, res = measure_time(lambda: sf.fit(formula, data), 1)
            wins, seconds = wins + (res.ssr <= truth), [*seconds, elapsed]
        name = f"K={K}, L={L}, d={d}" + " with tc and a linear term" * has_other_terms
        report(name, f"{wins} of 20 (target 19); {np.median(seconds):.2f} s a fit", wins >= 19)


def fit_lbfgs(data, K, L, rng):
    x, y = np.column_stack([np.ones(len(data)), data.x0, data.x1]), data.y.to_numpy()
    row_indices = np.arange(len(y))

    def compute_objective(flat):
        plane_values = (flat.reshape(K * L, 3) @ x.T).reshape(K, L, -1)
        group = plane_values.min(axis=1).argmax(axis=0)
        plane = group * L + plane_values[group, :, row_indices].argmin(axis=1)
        residuals = plane_values.reshape(K * L, -1)[plane, row_indices] - y
        slopes = [np.bincount(plane, 2 * residuals * column, K * L) for column in x.T]
        return residuals @ residuals, np.array(slopes).T.ravel()

    starts = rng.normal(size=(20, K * L * 3))
    return min(
        minimize(compute_objective, start, jac=True, method="L-BFGS-B").fun for start in starts
    )


def bench_fixed():
    """K=5, L=4 versus 20 random starts of L-BFGS-B, and versus a search twenty times longer"""
    warm_up()
    for name in ("fig. 5", "fig. 6", "fig. 7"):
        rng = np.random.default_rng(FIRST_SEED)
        data, formula = simulate_data(rng, *FIGURES[name]), "y ~ maxmin(x0, x1, K=5, L=4)"
        seconds, res = measure_time(lambda: sf.fit(formula, data), 1)
        peer_seconds, ssr = measure_time(lambda: fit_lbfgs(data, 5, 4, rng), 1)
        from shapeform.terms.maxmin import sizes

        with mock.patch.object(sizes, "MOVES", 20 * sizes.MOVES):
            long_search_ssr = sf.fit(formula, data).ssr
        text = f"ssr {res.ssr:.1f} in {seconds:.2f} s; "
        text += f"L-BFGS-B {ssr:.1f} in {peer_seconds:.2f} s; long {long_search_ssr:.1f}"
        report(
            name, text, res.ssr < min(ssr, 1.05 * long_search_ssr) and seconds <= peer_seconds / 2
        )


def measure_errors(fit, problem, seeds=5):
    """The median squared error against the truth, and the longest fit's seconds."""
    errors, seconds = [], []
    for seed in range(FIRST_SEED, FIRST_SEED + seeds):
        rng = np.random.default_rng(seed)
        data, new = simulate_data(rng, *problem), simulate_data(rng, *problem[:2], 10_000, 0)
        elapsed, predict = measure_time(lambda: fit(data, problem[1]), 1)
        errors.append(np.mean((predict(new) - new["mean"]) ** 2))
        seconds.append(elapsed)
    return np.median(errors), max(seconds)


def make_maxmin_fitter(options=""):
    return lambda data, d: sf.fit(f"y ~ maxmin({format_covariates(d)}{options})", data).predict


def report_errors(name, fit):
    errors, seconds = np.array([measure_errors(fit, problem) for problem in PROBLEMS.values()]).T
    report(name, " ".join(f"{1000 * e:7.2f}" for e in errors) + f"   slowest {seconds.max():.2f} s")
    return errors, seconds


def bench_chosen():
    """sizes chosen from the data: error x 1000 on figures 2-7 and the single index"""
    warm_up()
    errors, seconds = report_errors("one fit", make_maxmin_fitter())
    ratio = gmean(errors / REFERENCE)
    report(
        "over the reference errors",
        f"{ratio:.2f} (target 1.25)",
        ratio <= 1.25 and seconds.max() < 2,
    )


def bench_averaged():
    """average=10 versus scikit-learn, untuned: error x 1000 on the same problems"""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.neural_network import MLPRegressor

    def make_peer_fitter(model):
        def fit(data, d):
            with warnings.catch_warnings(action="ignore"):
                model.fit(data.iloc[:, :d], data.y)
            return lambda new: model.predict(new.iloc[:, :d])

        return fit

    errors, _ = report_errors("average=10", make_maxmin_fitter(", average=10"))
    for name, model in [
        ("MLP, 64 x 64", MLPRegressor(hidden_layer_sizes=(64, 64), random_state=0)),
        ("boosting", HistGradientBoostingRegressor(random_state=0)),
    ]:
        ratio = gmean(errors / report_errors(name, make_peer_fitter(model))[0])
        report(f"ours over {name}", f"{ratio:.2f} (target 0.5)", ratio <= 0.5)


def bench_pieces():
    """pieces=6 on 500 rows versus pwlf"""
    import pwlf

    warm_up()
    wins, seconds = 0, []
    for seed in range(FIRST_SEED, FIRST_SEED + 15):
        data = simulate_data(np.random.default_rng(seed), *FIGURES[f"fig. {2 + seed % 3}"])
        elapsed, res = measure_time(lambda: sf.fit("y ~ maxmin(x0, pieces=6)", data), 3)
        peer = pwlf.PiecewiseLinFit(data.x0, data.y, seed=seed)
        peer_seconds, _ = measure_time(lambda: peer.fit(6), 1)
        wins += res.ssr <= peer.ssr * (1 + 1e-9)
        seconds.append((elapsed, peer_seconds))
    report("ssr no worse", f"{wins} of 15 (target 14)", wins >= 14)
    report_speedup("mean time", *np.mean(seconds, axis=0), "pwlf", 50)


def bench_rates():
    """the single index: how the error falls with n, and 100,000 rows"""
    warm_up()
    sizes, slopes = [1000, 2000, 4000, 8000, 16000, 32000], {}
    for d in (1, 10):
        errors = [
            measure_errors(make_maxmin_fitter(), (evaluate_single_index, d, n, 0.5))[0]
            for n in sizes
        ]
        slopes[d] = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
        report(f"d={d}", " ".join(f"{1000 * e:6.1f}" for e in errors) + f"   slope {slopes[d]:.2f}")
    rng = np.random.default_rng(FIRST_SEED)
    data = simulate_data(rng, make_planted_function(rng, 5, 3, 5), 5, 100_000, 0.1)
    seconds, res = measure_time(
        lambda: sf.fit(f"y ~ maxmin({format_covariates(5)}, K=5, L=3)", data), 1
    )
    ratio = res.ssr / ((data.y - data["mean"]) ** 2).sum()
    report(
        "100,000 rows",
        f"{seconds:.1f} s (target 10 s); ssr {ratio:.4f} of the truth's",
        seconds < 10,
    )


def bench_breakpoints():
    """slopes 0.5 and 3 that meet at 0.6, 200 rows, noise 0.2, 100 samples: coverage at 95%"""
    for options in ("pieces=2", "pieces=2, increasing"):
        hits = []
        for seed in range(FIRST_SEED, FIRST_SEED + 100):
            rng = np.random.default_rng(seed)
            x = rng.uniform(size=200)
            y = 0.5 * x + 2.5 * np.maximum(x - 0.6, 0) + 0.2 * rng.normal(size=200)
            table = sf.fit(f"y ~ maxmin(x, {options})", {"x": x, "y": y}).terms[0].table
            lower = [table.to_ci_lower[0], *table.slope_ci_lower]
            upper = [table.to_ci_upper[0], *table.slope_ci_upper]
            hits.append(
                [a <= true <= b for a, true, b in zip(lower, (0.6, 0.5, 3), upper, strict=True)]
            )
        point, first, second = np.mean(hits, axis=0)
        text = f"breakpoint {point:.0%} (target 90%); slopes {first:.0%} and {second:.0%}"
        report(options, text, point >= 0.9)
