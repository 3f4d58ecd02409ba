"""Average a quantile's working responses, so that REML with random effects does not cycle.

The score is a step function of the residual, and the fit nearly interpolates a row in many levels.
A small variance leaves those rows above the fit, whose scores call for a large one, and conversely.
So the working models' sufficient statistics are averaged, as in stochastic approximation EM
(Delyon, Lavielle and Moulines, 1999).
By Kesten's (1958) rule the newest response has the weight ``1 / (1 + k)`` after ``k`` reversals of
the effects' edf, so a monotone iteration is not slowed.
"""

from dataclasses import dataclass, field

import numpy as np

from shapeform.arrays import Array


@dataclass
class ResponseAveraging:
    """The mean ``response`` and the ``variances`` ``(row_count,)`` of the working responses, and the
    ``edf_history`` of their fits. The variances count as noise, or averaging would reduce it.
    """

    response: Array | float = 0.0
    variances: Array | float = 0.0
    edf_history: list[float] = field(default_factory=list)

    def average_scores(self, eta: Array, score: Array, density: Array) -> Array:
        """Add the working response at ``eta`` to the average, and return the average's scores."""
        changes = np.diff(self.edf_history)
        weight = 1 / (1 + np.count_nonzero(changes[1:] * changes[:-1] < 0))
        deviation = eta + score / density - self.response
        self.response = self.response + weight * deviation
        self.variances = (1 - weight) * (self.variances + weight * deviation**2)
        return np.asarray(density * (self.response - eta))
