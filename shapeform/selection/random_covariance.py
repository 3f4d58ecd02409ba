"""Estimate the covariance of a random intercept and slopes, by Fisher scoring for REML.

The covariance is held as variances along its principal axes, so that every other stage sees
independent effects under a diagonal ridge. Each step maximizes the scoring model over the positive
semidefinite cone, and then rotates the axes. A singular covariance is a point of that cone like
any other. The information (Jennrich and Schluchter, 1986) treats the levels as independent, which
affects the step but not the fixed point.

Matrices here are relative to the current standard deviations: the current covariance is ``I``.
"""

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.linalg.factorizations import compute_symmetric_sqrt
from shapeform.selection.deviation_prior import compute_deviation_step
from shapeform.selection.mixed_model import MixedModel, MixedModelFit

# The scoring model needs no exact maximizer: its step is zero only at the REML estimate.
_MAX_PROJECTIONS, _PROJECTION_RTOL = 50, 1e-3
# The covariance of deviations only weights the levels' curves. Its tolerance is this multiple of the
# usual one, in the standard errors of one level, so that more levels need no more iterations.
_DEVIATION_TOLERANCE_RATIO = 20.0


class CovarianceSearch:
    """The scoring iteration for the terms of ``model`` that have slopes.

    ``rotation`` is the last update's change of axes. ``step_norms`` has, for each random factor,
    the length of its term's last step, undamped and in about standard errors; zero without slopes.
    """

    def __init__(self, model: MixedModel) -> None:
        count = len(model.random.level_counts)
        self.model, self.rotation, self.step_norms = model, np.eye(count), np.zeros(count)
        self._last_steps, self._damping = np.zeros((count, count)), np.ones(count)

    def update_variances(
        self, fit: MixedModelFit, variances: Array, scale: float, lower: Array, upper: float
    ) -> Array:
        """Return the variances along the new axes, or NaN for the terms without slopes.

        ``fit`` has the ``variances`` ``(random_factor_count,)`` relative to the noise variance
        ``scale``. The new covariances have at least ``diag(lower)``, and eigenvalues to ``upper``.
        """
        updated, blocks = np.full(len(variances), np.nan), self.model.random.blocks
        for block in (block for block in blocks if block.stop - block.start > 1):
            std = np.sqrt(variances[block])
            units, identity = np.outer(std, std), np.eye(len(std))
            grams = self.model.compute_level_grams(block) * units
            shrinkage = np.linalg.solve(identity + grams, grams)
            effects = np.array(fit.effects[block]) / std[:, None]
            edf = (identity - self.model.compute_error_covariances(fit, block) / units).sum(axis=0)
            information = _compute_information(shrinkage, np.trace(edf), len(blocks))
            gradient = effects @ effects.T / scale - edf
            random, tolerance_ratio = self.model.random, 1.0
            assert random.axes is not None and random.prior_groups is not None
            if (groups := random.prior_groups[block]).any():
                factor = random.axes[block, block] * std / np.sqrt(len(grams))
                tolerance_ratio = _DEVIATION_TOLERANCE_RATIO * np.sqrt(len(grams))
                step = compute_deviation_step(gradient, information, factor, groups)
            else:
                floor = np.diag(lower[block] / variances[block] - 1)
                step = compute_scoring_step(gradient, information, shrinkage.sum(axis=0), floor)

            # Aitken's relaxation, as for a single variance, in the metric of the information.
            last = (self._last_steps[block, block] / units).ravel()
            ratio = step.ravel() @ information @ last / max(last @ information @ last, TINY)
            self._damping[block] = np.minimum(self._damping[block] / max(1 - ratio, 0.5), 1)
            values, axes = np.linalg.eigh((identity + self._damping[block] * step) * units)
            values, axes = values[::-1].clip(max=upper), axes[:, ::-1]
            change = (axes * values @ axes.T / units - identity).ravel()
            self.step_norms[block] = max(abs(change @ information @ change) / 2, TINY) ** 0.5
            self.step_norms[block] /= self._damping[block] * tolerance_ratio
            self._last_steps[block, block] = axes.T @ (step * units) @ axes
            updated[block], self.rotation[block, block] = values, axes
        return updated


def compute_scoring_step(gradient: Array, information: Array, total: Array, floor: Array) -> Array:
    """Return the symmetric ``step`` that maximizes ``<gradient, step> - step' information step / 2``
    with ``step - floor`` positive semidefinite, by accelerated projected gradient ascent.

    ``information`` is ``(width**2, width**2)``, and the rest are ``(width, width)``. The sum of the
    levels' shrinkage matrices, ``total``, preconditions the problem.
    """
    root = compute_symmetric_sqrt(total)
    inverse = np.linalg.inv(root)
    scaling = np.kron(inverse, inverse)
    hessian = scaling @ information @ scaling
    gradient, floor = inverse @ gradient @ inverse, root @ floor @ root
    step_size = 1 / np.linalg.eigvalsh(hessian)[-1]
    step = point = np.zeros(floor.shape)
    for iteration in range(_MAX_PROJECTIONS):
        ascent = gradient - (hessian @ point.ravel()).reshape(floor.shape)
        values, vectors = np.linalg.eigh(point + step_size * ascent - floor)
        previous, step = step, floor + vectors * values.clip(0) @ vectors.T
        if np.linalg.norm(step - point) <= _PROJECTION_RTOL * np.linalg.norm(step):
            break
        point = step + iteration / (iteration + 3) * (step - previous)
    return np.asarray(inverse @ step @ inverse)


def add_covariance_error(roots: Array, grams: Array) -> Array:
    """Return factors of the levels' mean squared prediction errors under an estimated covariance.

    ``roots`` are those under a known one, given the levels' ``grams``; all are ``(level_count, width,
    width)``. The estimate's error adds a variance to the predictions, and biases ``roots`` down by as
    much (Prasad and Rao, 1990). That variance remains where the estimate is singular.
    """
    width = grams.shape[1]
    shrinkage = roots @ roots.swapaxes(1, 2) @ grams
    whitening = np.linalg.pinv(compute_symmetric_sqrt(shrinkage.sum(axis=0)), hermitian=True)
    whitened = whitening @ shrinkage @ whitening
    inverse = np.linalg.pinv(_sum_kronecker_squares(whitened), hermitian=True).reshape((width,) * 4)
    moments = np.tensordot(whitened, inverse + inverse.swapaxes(2, 3), ((1, 2), (1, 2)))
    loadings = roots.swapaxes(1, 2) @ whitening
    values, vectors = np.linalg.eigh(loadings @ moments @ loadings.swapaxes(1, 2))
    return np.asarray(roots @ vectors * np.sqrt(1 + 2 * values.clip(0))[:, None])


def _sum_kronecker_squares(matrices: Array) -> Array:
    width, flat = matrices.shape[1], matrices.reshape(len(matrices), -1)
    return np.asarray((flat.T @ flat).reshape((width,) * 4).swapaxes(1, 2).reshape(width**2, -1))


def _compute_information(shrinkage: Array, edf: float, term_count: int) -> Array:
    """Return the sum of the Kronecker squares of ``shrinkage`` ``(level_count, width, width)``.

    As for a single variance, it is reduced to the term's ``edf``, and increased where
    ``term_count`` random terms may explain the same variation.
    """
    products, total = _sum_kronecker_squares(shrinkage), np.trace(shrinkage.sum(axis=0))
    multiple = min(term_count, total / np.vdot(shrinkage, shrinkage))
    return np.asarray(products * multiple * max(edf / total, 1 / len(shrinkage)))
