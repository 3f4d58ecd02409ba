"""The error that random effects add to a marginal effect.

Within one level, a marginal effect is that level's own, and has the error of its random slope. An
average over several levels stands for their population, so it also has the variance of sampling
them. In a balanced design the two parts add up to the variance of the fixed slope.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.data.design import Inputs
from shapeform.design.predictor import Predictor
from shapeform.inference.covariance.absorbed_effects import AbsorbedEffectVariance
from shapeform.inference.covariance.coefficients import CoefficientCovariance


@dataclass(frozen=True)
class RandomContrasts:
    """Functionals of the random effects of ``predictor``, whose errors are in ``variance``."""

    predictor: Predictor
    covariance: CoefficientCovariance
    variance: AbsorbedEffectVariance

    def build_dummies(self, inputs: Inputs) -> Matrix:
        """Return each row's loadings on the random effects at ``inputs``; zero for a new level."""
        columns = self.predictor.build_slope_columns(inputs)
        return self.variance.build_observed_dummies(inputs.random, columns)

    def separate_slopes(
        self,
        gradient: Matrix,
        eta: Array,
        dummies: Matrix,
        pair: Sequence[Inputs],
        loadings: Matrix,
    ) -> tuple[Matrix, Array, Array]:
        """Return ``gradient`` and ``eta`` without the random effects, and those effects' errors.

        The functionals load on the effects by ``dummies``, plus ``loadings`` ``(count, row_count)``
        times the change in the slopes' columns from the second of ``pair`` to the first.
        """
        (high, low), changes, level_changes, sampling_variance = pair, [dummies], [dummies], 0.0
        base = self.build_dummies(low)
        for index, slopes in high.slopes.items():
            changed = self.build_dummies(replace(low, slopes=low.slopes | {index: slopes}))
            changes.append(change := loadings @ (changed - base))
            estimate = self.predictor.random[index]
            is_average = (change != 0).sum(axis=1) > estimate.width
            level_changes.append(sparse.diags_array(1.0 - is_average) @ change)
            sampling_variance += is_average * (change.power(2) @ self.variance.prior_variances)
        split = self.variance.split_contrasts
        all_gradient, all_eta, all_errors = split(gradient, eta, sparse.csr_array(sum(changes)))
        total = self.covariance.compute_se(all_gradient, all_eta) ** 2 + all_errors**2
        # An average keeps its gradient, whose degrees of freedom are those of the levels.
        gradient, eta, errors = split(gradient, eta, sparse.csr_array(sum(level_changes)))
        excess = total + sampling_variance - self.covariance.compute_se(gradient, eta) ** 2
        return gradient, eta, np.sqrt(np.fmax(excess, errors**2))
