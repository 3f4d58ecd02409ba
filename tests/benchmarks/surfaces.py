"""Seeded regression problems for maxmin: planted functions, and the paper's figures 2 to 7."""

import numpy as np
import pandas as pd

# Each has its function of the covariates, their number, the rows and the noise.
FIGURES = {
    "fig. 2": (lambda x: 4 * abs(x[0]) * np.sin(x[0] * np.pi / 2), 1, 500, 1.0),
    "fig. 3": (lambda x: 8.0 * (x[0] > 0), 1, 500, 1.0),
    "fig. 4": (lambda x: abs((8 * x[0] - 2 * x[0] ** 2) / (0.5 + x[0] ** 2)), 1, 500, 1.0),
    "fig. 5": (lambda x: x[0] * np.sin(x[0] ** 2) - x[1] * np.sin(x[1] ** 2), 2, 5000, 0.2),
    "fig. 6": (lambda x: 4 / (1 + 4 * x[0] ** 2 + 4 * x[1] ** 2), 2, 5000, 0.2),
    "fig. 7": (lambda x: 6 - 2 * np.minimum(3, 4 * x[0] ** 2 + 4 * abs(x[1])), 2, 5000, 0.2),
}


def evaluate_single_index(x):
    u = x.sum(axis=0) / np.sqrt(len(x))
    return 2 * np.sin(2 * u) + abs(u)


def make_planted_function(rng, K, L, d):
    planes = rng.normal(size=(K, L, d + 1))
    return lambda x: (planes[..., :1] + planes[..., 1:] @ x).min(axis=1).max(axis=0)


def simulate_data(rng, function, d, n, noise):
    """Columns x0, x1, ... uniform on [-2, 2], the response y, and its mean."""
    x = rng.uniform(-2, 2, (d, n))
    data = pd.DataFrame(x.T, columns=[f"x{j}" for j in range(d)]).assign(mean=function(x))
    return data.assign(y=data["mean"] + noise * rng.normal(size=n))


def format_covariates(d):
    return ", ".join(f"x{j}" for j in range(d))
