"""Construct the basis functions of a smooth ``joint``, in groups that share variance components.

Narrow ridge functions lie along each covariate and the trend, parabolas along the covariates and
the principal axes of curvature, and wider oblique ridges along quasi-random directions. Each spans
two quantiles of the data. A cone is centered on the apex of a quadratic fit. The soft minima are of
the covariates and of the pilot planes.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from shapeform.arrays import TINY, Array
from shapeform.terms.joint.pilot_geometry import PilotGeometry

# Ridge counts, empirical: a multiple of the cube root of the row count, its maximum, and a total
# budget.
_AXIAL_RATE, _MAX_AXIAL, _TOTAL_AXIAL = 1.2, 20, 240
_OBLIQUE_RATE, _MAX_OBLIQUE, _TOTAL_OBLIQUE = 3.0, 120, 600
_MAX_DISTINCT = 34  # up to this many distinct values, each interior one gets a ridge
_PILOT_OBLIQUE, _MIN_RIDGES = 10, 3
_RADIUS = 0.2  # fraction of rows that an oblique ridge covers on each side of its center
# Ridges extend past the outer deciles by at most this fraction of the interdecile range. Curvature
# between the bulk of the data and a few outliers would make the fit unstable there.
_FENCE = 0.5
_MIN_HALF_WIDTH = 0.05  # in standard deviations
_RAYS_PER_AXIS, _MAX_RAYS = 16, 48  # of a cone: per covariate after the first, and in total
_APEX_HALF_WIDTH = 0.15  # of a cone's rounded apex, in standard deviations
# The oblique ridges span only part of the concave functions. Confidence bands allow for that by
# multiplying their prior variance by this empirical factor.
_OBLIQUE_UNDERSMOOTHING = 16.0
_OPPOSITE_END_STD = 0.1  # empirical: fraction of one endpoint's prior std at the other
_TEMPERATURES = np.array([0.5, 1.5, 4.0])  # of the covariate minimum, in standard deviations
_STEP_SIZE = 0.25  # finite-difference step in a soft minimum's parameter, in temperatures


@dataclass(frozen=True)
class FunctionGroup:
    """``weights`` ``(function_count, variable_count)`` maps variables to functions. ``groups`` and
    ``undersmoothing_factor`` are as in ``Prior``.
    """

    weights: Array
    groups: Array
    undersmoothing_factor: Array | float = 1.0


def build_ridges(
    u: Array, row_count: int, levels: int, pilot: PilotGeometry | None
) -> tuple[Array, list[FunctionGroup]]:
    """Return ridges ``(ridge_count, 1 + covariate_count)`` and their groups, from a standardized
    sample ``u`` of the ``row_count`` rows of one of ``levels`` levels.
    """
    count, growth = u.shape[1], row_count ** (1 / 3)
    budget = _TOTAL_AXIAL // (count * levels)
    axial = max(min(round(_AXIAL_RATE * growth), _MAX_AXIAL, budget), _MIN_RIDGES)
    max_distinct = min(_MAX_DISTINCT, budget + 2)
    oblique = min(round(_OBLIQUE_RATE * growth * (count - 1)), _MAX_OBLIQUE)
    oblique = min(oblique, _TOTAL_OBLIQUE // levels)
    oblique = max(oblique if pilot else min(oblique, _PILOT_OBLIQUE * count), _MIN_RIDGES)
    parts = [_build_oblique_ridges(u, oblique)]
    # A binary covariate has no curvature along its axis.
    axes = np.eye(count)[[len(np.unique(values)) > 2 for values in u.T]]
    if len(axes):
        ridges, separate = _build_parabolas(u, axes)
        pooled = FunctionGroup(separate.weights.sum(axis=1, keepdims=True), np.ones((1, 1)))
        weights = np.hstack([pooled.weights, separate.weights])
        parts.append(
            (ridges, FunctionGroup(weights, linalg.block_diag(pooled.groups, separate.groups)))
        )
        parts.append(_build_axial(u, axes, axial, max_distinct))
    if pilot:
        trend = np.array([pilot.trend]) / max(np.linalg.norm(pilot.trend), TINY)
        parts += [_build_parabolas(u, np.array(pilot.axes)), _build_axial(u, trend, axial)]
        parts += [_build_cone(pilot)] if np.count_nonzero(pilot.curvatures) > 1 else []
    return np.vstack([ridges for ridges, _ in parts]), [family for _, family in parts]


def build_soft_minima(pilot: PilotGeometry) -> tuple[Array, list[FunctionGroup]]:
    """Return soft minima ``(minimum_count, plane_count, 1 + covariate_count)`` and their groups.

    The first are of the covariates, signed to increase with the trend of ``pilot``, which models
    complementary inputs.
    """
    signs = np.diag(np.where(np.array(pilot.trend) < 0, -1.0, 1.0))
    parts = [np.pad(signs, ((0, 0), (1, 0))) / _TEMPERATURES[:, None, None]]
    families = [FunctionGroup(np.diag(_TEMPERATURES), np.ones((1, len(_TEMPERATURES))))]
    if pilot.planes:
        fitted, family = _perturb_planes(np.array(pilot.planes), pilot.plane_prior_std)
        parts, families = [*parts, fitted], [*families, family]
    count = max(part.shape[1] for part in parts)
    return np.concatenate([_pad_planes(part, count) for part in parts]), families


def _perturb_planes(planes: Array, prior_std: float) -> tuple[Array, FunctionGroup]:
    """Return the soft minimum of ``planes``, and one perturbation per parameter and the
    temperature.

    A perturbation's variable shifts weight to it from the unperturbed function. All share one
    variance, which lets a plane move by about one temperature. The pilot fit could move the planes
    by ``prior_std``, and standard errors must allow for that.
    """
    steps = np.eye(planes.size)[planes.shape[1] :].reshape(-1, *planes.shape)
    minima = np.concatenate([[planes], planes + _STEP_SIZE * steps, [(1 - _STEP_SIZE) * planes]])
    weights = np.eye(len(minima))
    weights[0, 1:] = -1
    weights[-1, -1] /= 1 - _STEP_SIZE
    weights[:, 1:] /= _STEP_SIZE
    inflation = np.ones(len(minima))
    inflation[1:-1] = max(prior_std, 1) ** 2
    return minima, FunctionGroup(weights, np.ones((1, len(minima))), inflation)


def _pad_planes(minima: Array, count: int) -> Array:
    """Return the same ``minima`` with ``count`` planes, by repeating and offsetting the last."""
    copies = count - minima.shape[1] + 1
    last = np.repeat(minima[:, -1:], copies, axis=1)
    last[..., 0] += np.log(copies)
    return np.concatenate([minima[:, :-1], last], axis=1)


def _build_parabolas(u: Array, directions: Array) -> tuple[Array, FunctionGroup]:
    count = len(directions)
    ridges, widths = _make_ridges(u, directions, np.zeros(count), np.ones(count))
    return ridges, FunctionGroup(np.diag(widths**2), np.ones((1, count)))


def _build_axial(
    u: Array, axes: Array, count: int, max_distinct: int = 0
) -> tuple[Array, FunctionGroup]:
    """Return ``count`` ridges along each of ``axes``, with variances blended between the endpoints.

    Given ``max_distinct``, quantiles are of the distinct values, so that ties do not duplicate
    ridges, and an axis with at most that many values has a ridge at each interior one.
    """
    parts = []
    for axis in axes:
        points = u[np.unique(u @ axis, return_index=True)[1]] if max_distinct else u
        has_few_values = len(points) <= max_distinct
        ridge_count = len(points) - 2 if has_few_values else count
        probs = np.linspace(0, 1, ridge_count + 2)
        directions = np.tile(axis, (ridge_count, 1))
        parts.append((*_make_ridges(points, directions, probs[:-2], probs[2:]), probs[1:-1]))
    ridges, widths, centers = map(np.concatenate, zip(*parts))
    groups = (np.array([1 - centers, centers]) + _OPPOSITE_END_STD) ** 2
    return ridges, FunctionGroup(np.diag(widths), groups)


def _build_oblique_ridges(u: Array, count: int) -> tuple[Array, FunctionGroup]:
    points = _make_kronecker_sequence(count, u.shape[1] + 1)
    directions = _map_to_sphere(points[:, 1:])
    centers = _RADIUS / 2 + (1 - _RADIUS) * points[:, 0]
    ridges, widths = _make_ridges(u, directions, centers - _RADIUS, centers + _RADIUS)
    return ridges, FunctionGroup(np.diag(widths), np.ones((1, count)), _OBLIQUE_UNDERSMOOTHING)


def _build_cone(pilot: PilotGeometry) -> tuple[Array, FunctionGroup]:
    """Return ridges through the apex that sum to a cone with the quadratic fit's contours."""
    dimension = len(pilot.axes)
    count = min(_RAYS_PER_AXIS * (dimension - 1), _MAX_RAYS)
    rays = _map_to_sphere(_make_kronecker_sequence(count, dimension))
    directions = rays * np.sqrt(pilot.curvatures) @ np.array(pilot.axes)
    lengths = np.linalg.norm(directions, axis=1)
    directions /= lengths[:, None]
    ridges = np.column_stack([-directions @ pilot.apex, directions]) / _APEX_HALF_WIDTH
    return ridges, FunctionGroup(
        _APEX_HALF_WIDTH * lengths[:, None] / lengths.sum(), np.ones((1, 1))
    )


def _make_ridges(u: Array, directions: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """Return ridges between quantiles ``lower`` and ``upper`` of ``directions``, and half widths.

    A ridge times its half width changes the slope by one.
    """
    ordered = np.sort(directions @ u.T, axis=1)
    indices = np.rint(np.clip([lower, upper], 0, 1) * (len(u) - 1)).astype(int)
    first, last = ordered[:, len(u) // 10], ordered[:, -1 - len(u) // 10]
    fences = first - _FENCE * (last - first), last + _FENCE * (last - first)
    low, high = np.clip(ordered[np.arange(len(directions)), indices], *fences)
    widths = np.maximum((high - low) / 2, _MIN_HALF_WIDTH)
    return np.column_stack([-(low + high) / 2, directions]) / widths[:, None], widths


def _map_to_sphere(points: Array) -> Array:
    """Map uniform ``points`` in the unit cube to uniform unit vectors."""
    normal = special.ndtri(points)
    return np.asarray(normal / np.linalg.norm(normal, axis=1, keepdims=True))


def _make_kronecker_sequence(count: int, dimension: int) -> Array:
    """Return ``count`` low-discrepancy points in the unit cube, from the generalized
    golden ratio.
    """
    ratio = np.abs(np.roots([1, *[0] * (dimension - 1), -1, -1])).max()
    return (0.5 + np.arange(1, count + 1)[:, None] / ratio ** np.arange(1, dimension + 1)) % 1
