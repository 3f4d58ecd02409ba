"""What a fit with AR(1) noise reports about that noise."""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.inference.unconstrained_model import UnconstrainedModel


@dataclass(frozen=True)
class SerialNoise:
    """The noise has ``correlation`` between rows that are one ``step`` apart in ``column``,
    apart from the independent fraction ``nugget`` of its variance.
    """

    column: str
    step: str
    correlation: float
    nugget: float

    @classmethod
    def from_model(cls, model: BoundModel) -> "SerialNoise | None":
        """Return the noise of ``model``, or None if it is not whitened."""
        if not (model.whitening and (time_index := model.sample.time_index)):
            return None
        correlation = model.whitening.correlation
        return cls(time_index.column, time_index.step, correlation.rho, correlation.nugget)


def compute_whitened_statistics(model: BoundModel, eta: Array, df: float) -> tuple[float, float]:
    """Return the noise variance on ``df`` degrees of freedom, and the Gaussian log-likelihood, of
    the whitened ``model`` at the unwhitened ``eta`` ``(row_count,)``, which excludes the offset.
    """
    assert model.whitening
    sample, fitted = model.sample, model.whiten(eta)
    variance = sample.weights @ (sample.response - fitted) ** 2 / df if df > 0 else np.nan
    llf = model.loss.compute_log_likelihood(sample.response, fitted, sample.weights, variance)
    jacobian = np.log(np.abs(model.whitening.matrix.diagonal())).sum()
    return float(variance), float(llf + jacobian)


def compute_marginal_leverage(model: UnconstrainedModel) -> Array:
    """Return the fraction ``(row_count,)`` of each original row's noise variance that the fit
    removes from its residual. For independent rows this is the leverage.
    """
    regression, bound_model = model.regression, model.bound_model
    if not bound_model.whitening:
        return regression.leverage
    rows = regression.build_rows(slice(None))
    original = bound_model.unwhiten(rows)
    # The effects are constant within a series, so only the terms' part changes.
    change = np.einsum("ij,ij->i", original, original) - np.einsum("ij,ij->i", rows, rows)
    unit_leverage = regression.leverage / regression.weights + change
    weights = bound_model.whitening.working_weights / bound_model.sample.weights.sum()
    return np.asarray((weights * unit_leverage).clip(0, 1))
