"""The penalty of one covariate's B-splines: an unpenalized line, and penalized hinge functions.

The hinges' prior variance blends between one value at each endpoint, so smoothness adapts along the
covariate. A covariate with a curvature also has a parabola with a separate variance.

A function of a skewed covariate is more often smooth in its ranks than in its units. So unless a
curvature is declared, all are defined on a blend of the two scales. For Greville points with
spacings 1, 1 and 100 and equal bin masses, a blend of 0.5 gives the spacings 1, 1 and 10.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.smooth.marginal import MarginalPenalty

# A hinge's variance grows with the square root of its width, up to this many median widths, and is
# lower at the boundary. Otherwise an isolated extreme value would make the curve oscillate. Both
# are empirical.
_MAX_WIDTH_RATIO, _BOUNDARY_STD_FACTOR = 1.5, 0.5
_MIN_RANK_CORRELATION = 0.95  # empirical: a more uniform scale needs no further blending
_PSEUDO_MASS = 0.05  # added to each bin, as a fraction of a uniform bin mass
_TIE_RTOL = 1e-6  # of the smaller adjacent spacing: closer values tie with a Greville point
_OPPOSITE_END_STD = 0.1  # empirical: fraction of one endpoint's prior std at the other


def build_hinge_penalty(greville: Array, u: Array, weights: Array, blend: float) -> MarginalPenalty:
    """Return ``MarginalBasis.build_penalty`` for B-splines with the ``greville`` points.

    Its ``extra`` is a parabola, or on a rank-blended scale the linear function in original units.
    """
    points = (
        _blend_scale(greville, _bin_weights(greville, u, weights), blend) if blend else greville
    )
    widths = (points[2:] - points[:-2]) / 2
    widths = np.minimum(widths, _MAX_WIDTH_RATIO * np.median(widths)) if len(widths) else widths
    prior_std = widths**0.25
    if len(prior_std) > 2:
        prior_std[[0, -1]] *= _BOUNDARY_STD_FACTOR
    hinges = np.maximum(points[:, None] - points[1:-1], 0)
    position = np.linspace(0, 1, len(widths)) + _OPPOSITE_END_STD
    groups = np.array([position[::-1], position]) ** 2
    extra = greville if blend else hinges @ widths
    return MarginalPenalty(points[:, None], hinges * prior_std, groups, extra[:, None])


def find_uniform_blend(greville: Array, basis_matrix: Array, u: Array, weights: Array) -> float:
    """Return the smallest blend from units (0) to ranks (1) that makes ``u`` nearly uniform.

    ``u`` is strictly monotone, in either direction, and its ``weights`` sum to one.
    ``basis_matrix`` ``(len(u), len(greville))`` holds the B-splines at ``u``.
    """
    blends, mass = np.linspace(0, 1, 11), _bin_weights(greville, u, weights)
    scales = _blend_scale(greville, mass, blends[:, None])
    midranks = np.sign(u[-1] - u[0]) * (np.cumsum(weights) - weights / 2)
    values = np.vstack([scales @ basis_matrix.T, midranks])
    values -= (values @ weights)[:, None]
    with_ranks, variances = values[:-1] @ (weights * values[-1]), values**2 @ weights
    is_uniform = with_ranks >= _MIN_RANK_CORRELATION * np.sqrt(variances[:-1] * variances[-1])
    return float(blends[is_uniform.argmax()]) if is_uniform.any() else 1.0


def _bin_weights(points: Array, u: Array, weights: Array) -> Array:
    """Return the sum of ``weights`` in each bin between the Greville ``points``."""
    # A value tied with a Greville point counts half in each adjacent bin. Without the tolerance,
    # rounding errors, and so the covariate's units, would decide what is a tie.
    spacing = np.diff(points)
    tolerance = _TIE_RTOL * np.minimum(spacing[:-1], spacing[1:])
    bins = (np.searchsorted(points[1:-1] + shift, u) for shift in (tolerance, -tolerance))
    bin_mass = sum(np.bincount(index, weights, len(points) - 1) for index in bins) / 2
    return np.asarray(bin_mass + _PSEUDO_MASS / len(points))


def _blend_scale(points: Array, mass: Array, blend: Array | float) -> Array:
    """Return the Greville ``points`` on the scale of ``blend`` ``(..., 1)``, from 0 to 1."""
    scale = np.cumsum(np.diff(points) ** (1 - blend) * mass**blend, axis=-1)
    return np.concatenate([0 * scale[..., :1], scale / scale[..., -1:]], axis=-1)
