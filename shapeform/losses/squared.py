"""Least squares."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.losses.base import Loss, Strategy


@dataclass(frozen=True)
class Squared(Loss):
    name = "squared"
    title = "OLS"
    strategy = Strategy.LEAST_SQUARES
    rsquared_label, deviance_label = "R-squared", "sum sq. resid"
    summary_groups = ("anova", "likelihood")
    is_mean_sufficient = True

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        return (y - eta) ** 2

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return y - eta, np.ones(len(y))

    def uses_t(self, cov_type: str) -> bool:
        return cov_type == "classical"

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        variance = weights @ self.compute_deviance(y, eta) / len(y)
        if not variance:
            return np.inf
        return float(np.log(weights).sum() - len(y) * (np.log(2 * np.pi * variance) + 1)) / 2

    def fit_intercept(self, y: Array, offset: Array, weights: Array) -> float:
        return float(np.average(y - offset, weights=weights))
