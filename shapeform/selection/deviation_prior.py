"""The scoring step for the covariance of the deviations of a ``pooled`` term.

Many levels determine that covariance, as in functional principal components for sparse curves
(James, Hastie and Sugar, 2000). Few levels do not, so it has an inverse Wishart prior (Bouriga and
Féron, 2013) around a diagonal target with one variance per group of columns: the intercept, and each
covariate's line and its other columns. The target's variances are profiled out. With few levels the
model is then a factor-smooth interaction, with those variances estimated by REML.

Matrices here are relative to the current standard deviations: the current covariance is ``I``.
"""

import numpy as np

from shapeform.arrays import Array

_PRIOR_DF_PER_COLUMN = 2.0  # the target counts as this many observed levels per column
# A target variance over that which shrinks a typical level by half has a weak beta prime prior, with
# these degrees of freedom in its tails. The lower keeps it from zero, where bands would be too narrow
# (Chung et al., 2013). The upper keeps it finite where other terms span the columns.
_LOWER_DF, _UPPER_DF = 1.0, 0.25
# The profiled target is a harmonic mean, which vanishes with the noise if the levels differ in few
# directions. This share of the arithmetic mean leaves a level other directions to reach its shape.
_MEAN_SHARE = 0.003
_MAX_RATIO = 10.0  # of a variance to its previous value, and the inverse


def compute_deviation_step(
    gradient: Array, information: Array, factor: Array, groups: Array
) -> Array:
    """Return the Fisher scoring step ``(width, width)`` for the posterior of the covariance.

    ``gradient`` and ``information`` ``(width**2, width**2)`` are those of the restricted likelihood.
    The current covariance is ``factor @ factor.T``, relative to the variance of a typical level's
    mean. ``groups`` ``(width,)`` labels its columns.
    """
    width, inverse = len(factor), np.linalg.inv(factor)
    prior_df, scalings = _PRIOR_DF_PER_COLUMN * width, []
    gradient = gradient - prior_df * np.eye(width)
    for mask in groups == np.unique(groups)[:, None]:
        target = inverse[:, mask] @ inverse[:, mask].T
        variance = mask.sum() / np.trace(target)
        hyperprior_score = (_LOWER_DF - _UPPER_DF * variance) / (1 + variance)
        gradient += (prior_df + hyperprior_score / mask.sum()) * variance * target
        if mask.sum() > 1:
            gradient += prior_df * _MEAN_SHARE * np.sum(factor[mask] ** 2) / mask.sum() * target
        scaling = inverse[:, mask] @ factor[mask]
        scalings.append((scaling + scaling.T).ravel())
    # Scaling a group's columns scales its target too, so the prior has no curvature along that step.
    span = np.linalg.qr(np.transpose(scalings))[0]
    curvature = prior_df * np.eye(width**2) - (prior_df - _UPPER_DF) * span @ span.T
    step = np.linalg.solve(information + curvature, gradient.ravel()).reshape(width, width)
    values, vectors = np.linalg.eigh(step)
    return np.asarray(vectors * values.clip(1 / _MAX_RATIO - 1, _MAX_RATIO - 1) @ vectors.T)
