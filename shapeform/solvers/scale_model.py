"""Model the scale of residuals by a ridge gamma regression of their magnitudes, with log link.

The estimate is a fixed number of Fisher scoring steps from a constant scale (a k-step estimator;
Robinson, 1988). The Fisher information of this model is constant, so one inverse serves all steps.
"""

from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.losses import Loss
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls
from shapeform.tolerances import CANCELLATION_RTOL


@dataclass(frozen=True)
class _RobustGamma(Loss):
    """The gamma deviance, continued linearly where the score exceeds ``max_score``.

    ``y`` is the log of the response, and the curvature is the Fisher information.
    """

    name = "residual scale"
    max_score: float

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        capped = np.minimum(y - eta, np.log1p(self.max_score))
        return 2 * (np.exp(capped) - 1 - capped + self.max_score * (y - eta - capped))

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        return np.exp(np.minimum(y - eta, np.log1p(self.max_score))) - 1, np.ones(len(y))


def fit_k_step_log_scale(
    columns: Array,
    magnitudes: Array,
    ridge: float,
    max_score: float,
    step_count: int,
    weights: Array | None = None,
) -> Array:
    """Return the coefficients of the log scale after ``step_count`` scoring steps from zero.

    ``step_count`` defines the estimator and is not an iteration limit: there is no convergence test.
    ``magnitudes`` ``(row_count,)`` are positive with a mean near 1. The first of ``columns``
    ``(row_count, column_count)`` is the intercept, and the others have the penalty ``ridge``.
    ``weights`` ``(row_count,)`` are frequency weights, which default to 1.
    """
    row_count, column_count = columns.shape
    penalties = ridge * (np.arange(column_count) > 0)
    weights = np.ones(row_count) if weights is None else weights
    inverse = np.linalg.inv(columns.T * weights @ columns + np.diag(penalties))

    def propose_step(current: IrlsIterate) -> Proposal:
        gradient = weights * current.derivatives[0] @ columns - penalties * current.coefficients
        coefficients = current.coefficients + inverse @ gradient
        return Proposal(
            columns @ coefficients, coefficients, penalties, CANCELLATION_RTOL * row_count
        )

    sample_loss = SampleLoss(_RobustGamma(max_score), np.log(magnitudes), weights)
    start = IrlsIterate(sample_loss, np.zeros(row_count))
    last = run_irls(start, propose_step, lambda _, current: current.iteration == step_count)
    return np.asarray(last.coefficients)
