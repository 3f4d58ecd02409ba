"""The sizes of the zero test and of ``compare_nested``, and the zero tests' share of a summary."""

import time

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import report

LOSSES = ("squared", "binomial", "poisson")
LEVEL_COUNT = 40


def simulate_sample(loss, seed, is_clustered=False, row_count=400):
    """Only ``a`` matters. ``b`` is correlated with it, and ``w`` is constant within ``g``."""
    rng = np.random.default_rng(seed)
    g, a = np.arange(row_count) % LEVEL_COUNT, rng.random(row_count)
    w, effects = rng.random(LEVEL_COUNT)[g], rng.normal(size=LEVEL_COUNT)[g]
    b, c = (a + w + rng.random(row_count)) / 3, rng.random(row_count)
    eta = np.sin(4 * a) - 0.5 + 0.5 * effects * is_clustered
    responses = {
        "squared": eta + rng.normal(size=row_count) * (0.5 + b),
        "binomial": rng.binomial(1, expit(eta)),
        "poisson": rng.poisson(np.exp(eta)),
    }
    factors = {"f": rng.choice(list("pqrstu"), row_count), "h": rng.integers(25, size=row_count)}
    return pd.DataFrame({"y": responses[loss], "a": a, "b": b, "c": c, "w": w, "g": g, **factors})


def report_sizes(name, pvalues):
    """Report the rejection rates at 5%; the target allows two Monte Carlo errors around 3% to 7%."""
    rates = (pd.DataFrame(pvalues) <= 0.05).mean()
    margin = 0.02 + 2 * np.sqrt(0.05 * 0.95 / len(pvalues))
    text = "; ".join(f"{label} {rate:.1%}" for label, rate in rates.items())
    report(name, text, (abs(rates - 0.05) <= margin).all())


def bench_sizes(replicate_count=200):
    """Rejection rates of true null hypotheses at 5%"""
    for loss in LOSSES:
        for cluster in (None, "g"):
            pvalues = []
            for seed in range(replicate_count):
                data = simulate_sample(loss, seed, bool(cluster))
                smaller, larger = (
                    sf.fit(f"y ~ spline(a){terms}", data, loss=loss, cluster=cluster)
                    for terms in ("", " + spline(b) + spline(c, increasing) + f")
                )
                tests = {term.label: larger.test("zero", term.label) for term in larger.terms[1:]}
                tests["nested"] = sf.compare_nested(smaller, larger)
                pvalues.append({label: test.pvalue for label, test in tests.items()})
            report_sizes(f"{loss}{', clusters' * bool(cluster)}", pvalues)


def bench_random_sizes(replicate_count=100):
    """The same beside re(g), for another random term and for a curve that is constant in g"""
    for loss in LOSSES:
        pvalues = []
        for seed in range(replicate_count):
            data = simulate_sample(loss, seed, is_clustered=True)
            res = sf.fit("y ~ spline(a) + re(g) + re(h) + spline(w)", data, loss=loss)
            pvalues.append({term: res.test("zero", term).pvalue for term in ("re(h)", "spline(w)")})
        report_sizes(loss, pvalues)


def bench_summary_time(row_counts=(2_000, 200_000)):
    """The zero tests' share of the CPU time of a summary"""
    for formula in (
        "spline(a) + f",
        "spline(a) + spline(b) + tc(c, w) + f",
        "spline(a, b, c, w, f)",
    ):
        for row_count in row_counts:
            res = sf.fit(f"y ~ {formula}", simulate_sample("squared", 0, row_count=row_count))
            start = time.process_time()
            assert res.state.curvature_tests  # these build what all tests share
            first = time.process_time()
            assert res.state.zero_tests
            seconds = time.process_time() - first
            res.summary()
            total = time.process_time() - start
            report(f"{formula}, {row_count:,} rows", f"{seconds / total:.0%} of {total:.2f} s")
