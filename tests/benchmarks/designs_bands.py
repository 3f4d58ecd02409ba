"""Coverage and width of monotone bands, and of bands under a false shape or heavy tails."""

import os

import numpy as np
import pandas as pd
from scipy.special import expit

import shapeform as sf
from tests.benchmarks.measure import report

REPLICATES = int(os.environ.get("REPLICATES", 200))
LIMITS = ["mean_ci_lower", "mean_ci_upper"]


def measure_bands(name, formula, simulate, new, truth, target=0.92, **options):
    """Report the bands at ``new``, which is sorted so that the declared shape increases."""
    coverages, widths, decreases = [], [], []
    for seed in range(REPLICATES):
        res = sf.fit(formula, simulate(np.random.default_rng(seed)), **options)
        band = res.get_prediction(new).summary_frame()
        coverages.append(np.mean((band.mean_ci_lower <= truth) & (truth <= band.mean_ci_upper)))
        widths.append((band.mean_ci_upper - band.mean_ci_lower).mean())
        decreases.append(-band[LIMITS].diff().min().min())
    text = f"covers {np.mean(coverages):.3f}; width {np.mean(widths):.3f}; a limit decreases in "
    text += f"{np.sum(np.array(decreases) > 1e-6)} of {REPLICATES}, by up to {max(decreases):.1e}"
    report(name, text, np.mean(coverages) >= target)


def bench_risk_score():
    """A cohort whose risk rises with a skewed biomarker and with age, and then saturates."""

    def compute_risk(data):
        marker, age = np.tanh(data.marker / 2), expit((data.age - 55) / 6)
        return expit(-2 + 1.5 * marker + age + 0.5 * data.smoker)

    def simulate(rng):
        data = pd.DataFrame({"marker": rng.lognormal(0, 0.9, 800), "age": rng.uniform(30, 85, 800)})
        data["smoker"] = rng.integers(2, size=800)
        return data.assign(event=rng.binomial(1, compute_risk(data)))

    new = pd.DataFrame({"marker": np.linspace(0.1, 9, 60), "age": 75, "smoker": 1})
    formula = "event ~ spline(marker, age, increasing, s=1) + smoker"
    measure_bands("two monotone risks", formula, simulate, new, compute_risk(new), loss="binomial")


def bench_species_richness():
    """Species counts that saturate with patch area, and counts that peak against the shape."""
    new = pd.DataFrame({"area": np.linspace(0.1, 5, 60)})
    for name, compute_mean, target in [
        ("saturating richness", lambda area: 3 + 9 * area / (0.3 + area), 0.92),
        ("constant richness", lambda area: 8 + 0 * area, 0.92),
        ("slightly peaked richness", lambda area: 10 - 0.3 * (area - 2) ** 2, 0.92),
        ("peaked richness", lambda area: 3 + 9 * np.exp(-((area - 2) ** 2) / 2), 0.92),
    ]:

        def simulate(rng, compute_mean=compute_mean):
            area = 5 * rng.beta(1, 1.5, 150)
            return {"area": area, "species": rng.poisson(compute_mean(area))}

        formula, truth = "species ~ spline(area, increasing)", compute_mean(new.area)
        measure_bands(name, formula, simulate, new, truth, target, loss="poisson")


def bench_household_wealth():
    """Wealth with lognormal noise whose scale grows with income."""

    def simulate(rng):
        income = rng.lognormal(0, 0.6, 1000)
        noise = rng.lognormal(0, 1, 1000) - np.exp(0.5)
        return {"income": income, "wealth": income**2 + (0.5 + income) * noise}

    new = pd.DataFrame({"income": np.exp(np.linspace(-1.1, 1.1, 60))})
    formula = "wealth ~ spline(income, convex, increasing)"
    measure_bands("heavy-tailed wealth", formula, simulate, new, new.income**2)
