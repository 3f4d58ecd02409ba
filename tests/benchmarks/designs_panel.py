"""Binary and count panels with few rows in each level of a fixed or random effect."""

import os

import numpy as np
from scipy.special import expit, ndtr

import shapeform as sf
from tests.benchmarks.measure import report

REPLICATES = int(os.environ.get("REPLICATES", 200))
GRID = np.linspace(0.05, 0.95, 10)


def report_design(name, simulate, formula, truth, curve=None, **options):
    """Report the coefficient of ``z``, each ``sd``, and the range of the ``curve`` in ``x``."""
    rng, records = np.random.default_rng(0), []
    for _ in range(REPLICATES):
        result = sf.fit(formula, simulate(rng), **options)
        low, high = result.conf_int().loc["z"]
        record = [result.params["z"], result.bse["z"], low <= truth <= high, np.nan, np.nan]
        if curve:
            ends, expected = GRID[[0, -1]], np.diff(curve(GRID[[0, -1]]))[0]
            effect = result.margins({"x": tuple(ends)}, scale="link").iloc[0]
            record[3:] = effect.effect / expected, effect.ci_lower <= expected <= effect.ci_upper
        records.append(record + [term.sd for term in result.terms if term.label.startswith("re(")])
    estimate, std_err, coverage, ratio, curve_coverage, *stds = np.mean(records, axis=0)
    text = f"{estimate:.3f} (truth {truth}), covers {coverage:.0%}, standard error "
    text += f"{std_err / np.std(np.array(records)[:, 0], ddof=1):.2f} of the actual one"
    if curve:
        text += f"; range of the curve {ratio:.2f} of the truth, covers {curve_coverage:.0%}"
    text += "".join(f"; sd {std:.2f}" for std in stds)
    report(name, f"{text} ({REPLICATES} replicates)", coverage > 0.9)


def bench_participation():
    """Probit of employment in an unbalanced panel, with person and year effects."""

    def simulate(rng):
        person = np.repeat(np.arange(400), rng.integers(2, 9, 400))
        year = np.arange(len(person)) % 8
        effect = rng.normal(0, 0.7, 400)[person] + np.sin(year) / 3
        z, x = effect / 2 + rng.normal(size=len(person)), rng.random(len(person))
        y = rng.random(len(person)) < ndtr(effect + z / 2 + np.sqrt(x) - 0.7)
        return {"person": person, "year": year, "x": x, "z": z, "y": 1 * y}

    formula = "y ~ spline(x, increasing) + z | person + year"
    report_design("probit", simulate, formula, 0.5, np.sqrt, loss="probit", cluster="person")


def bench_matched_pairs():
    """A case-control study with one control for each case, and a convex dose response."""

    def simulate(rng):
        x, z = rng.random((2, 500, 2))
        log_odds = 2 * x**2 + (z < 0.4) * 0.7
        is_first = rng.random(500) < expit(log_odds[:, 0] - log_odds[:, 1])
        y = np.column_stack([is_first, ~is_first]).ravel()
        return {
            "pair": np.arange(1000) // 2,
            "x": x.ravel(),
            "z": 1 * (z < 0.4).ravel(),
            "y": 1 * y,
        }

    formula = "y ~ spline(x, convex) + z | pair"
    report_design("logit", simulate, formula, 0.7, lambda x: 2 * x**2, loss="binomial")


def bench_germination():
    """Shares of three seeds that germinate, in two pots of each maternal plant."""

    def simulate(rng):
        plant, z = np.arange(600) // 2, rng.normal(size=600)
        y = rng.binomial(3, expit(z + rng.normal(0, 1.5, 300)[plant])) / 3
        return {"plant": plant, "z": z, "y": y, "seeds": np.full(600, 3)}

    for formula in ("y ~ z | plant", "y ~ z + re(plant)"):
        report_design(formula, simulate, formula, 1, loss="binomial", weights="seeds")


def bench_seizures():
    """Counts with a mean near 0.5 at three visits, and a treatment of the patient (sd 1)."""

    def simulate(rng):
        patient, x = np.arange(900) // 3, rng.random(900)
        eta = rng.normal(size=300)[patient] - patient % 2 / 2 + np.sqrt(x) - 1.6
        return {"patient": patient, "x": x, "z": patient % 2, "y": rng.poisson(np.exp(eta))}

    formula = "y ~ spline(x, increasing) + z + re(patient)"
    report_design("poisson", simulate, formula, -0.5, np.sqrt, loss="poisson")


def bench_crossed_raters():
    """Probit of four ratings of each item (sd 1), by raters (sd 0.5) crossed with the items."""

    def simulate(rng):
        item, rater, z = np.arange(1200) // 4, rng.integers(40, size=1200), rng.normal(size=1200)
        eta = z / 2 + rng.normal(size=300)[item] + rng.normal(0, 0.5, 40)[rater]
        return {"item": item, "rater": rater, "z": z, "y": 1 * (rng.random(1200) < ndtr(eta))}

    report_design("probit", simulate, "y ~ z + re(item) + re(rater)", 0.5, loss="probit")
