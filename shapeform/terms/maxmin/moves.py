"""Perturbations of the iterated local search. Each proposes new planes and group labels.

The probabilities and sizes of the moves are empirical.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from shapeform.arrays import Array
from shapeform.terms.maxmin.descent import fit_best_hinge, fit_plane
from shapeform.terms.maxmin.task import SearchData

Proposal = tuple[Array, Array]

_TIE_OFFSET = 1e-3  # keeps a copied plane from tying with its original
_DROP_PROBABILITY = 0.3  # of deleting a group when regrouping


@dataclass(frozen=True)
class SearchState:
    """A local minimum: ``planes`` sorted by ``group``, the ``loss``, and each observation's plane
    ``assignment`` and ``residual``.
    """

    planes: Array
    loss: float
    assignment: Array
    residual: Array
    group: Array


def propose_move(
    data: SearchData, state: SearchState, rng: Generator, use_max: bool, use_min: bool
) -> Proposal:
    """Return a random perturbation of ``state``.

    ``use_max`` allows new groups, and ``use_min`` allows new planes in a group.
    """
    losses = np.cumsum(state.residual**2)
    row = min(int(np.searchsorted(losses, rng.random() * losses[-1])), len(losses) - 1)
    uniform = rng.random()
    if uniform < 0.45:
        return _split_plane(data, state, row, rng, use_max, use_min)
    if uniform < 0.75:
        return _add_local_plane(data, state, row, rng, use_max, use_min)
    if uniform < 0.85 or not (use_max and use_min) or state.group[-1] == 0:
        return _add_random_plane(data, state, row, rng, use_max, use_min)
    return _regroup_planes(state, row, rng)


def _split_plane(
    data: SearchData, state: SearchState, row: int, rng: Generator, use_max: bool, use_min: bool
) -> Proposal:
    """Replace the plane of observation ``row`` by the two planes of its residuals' best hinge."""
    plane = state.assignment[row]
    rows = np.flatnonzero(state.assignment == plane)
    rows = rows[:: len(rows) // (60 * len(data.x)) + 1]
    pivots = data.x[:, rows[rng.integers(len(rows), size=6)]]
    cuts = rng.standard_normal((6, len(data.x)))
    cuts[:3, 1:] += (
        3 * (state.planes[rng.integers(len(state.planes), size=3)] - state.planes[plane])[:, 1:]
    )
    cuts[:, 0] = -(cuts[:, 1:].T * pivots[1:]).sum(axis=0) / pivots[0]
    first, second, convex = fit_best_hinge(data.x, state.residual, rows, cuts)
    planes = state.planes.copy()
    planes[plane] += first
    new = state.planes[plane] + second
    return _insert(planes, state.group, plane, new, use_max and (convex or not use_min))


def _add_local_plane(
    data: SearchData, state: SearchState, row: int, rng: Generator, use_max: bool, use_min: bool
) -> Proposal:
    """Fit a new plane to the ball or slab of observations around ``row``."""
    x, plane = data.x, state.assignment[row]
    offsets = x[1:] / x[0] - (x[1:, row] / x[0, row])[:, None]
    if rng.random() < 0.4:
        normal = state.planes[rng.integers(len(state.planes)), 1:] - state.planes[plane, 1:]
        distance = np.abs((normal + 0.1 * rng.standard_normal(len(normal))) @ offsets)
    else:
        distance = np.einsum("ij,ij->j", offsets, offsets)
    count = min(len(data) - 1, int(len(x) * 3 * 10 ** rng.random()))
    rows = np.sort(np.argpartition(distance, count)[: count + 1])
    targets = np.zeros(len(data))
    differences = state.planes[state.assignment[rows]] - state.planes[plane]
    targets[rows] = state.residual[rows] + np.einsum("ij,ji->i", differences, x[:, rows])
    new = state.planes[plane] + fit_plane(x, targets, rows)
    above = (new - state.planes[plane]) @ x[:, row] > 0
    return _insert(state.planes, state.group, plane, new, use_max and (above or not use_min))


def _add_random_plane(
    data: SearchData, state: SearchState, row: int, rng: Generator, use_max: bool, use_min: bool
) -> Proposal:
    """Add a plane with random slopes that interpolates observation ``row``."""
    point, plane = data.x[:, row] / data.x[0, row], state.assignment[row]
    residual = state.residual[row] / data.x[0, row]
    change = rng.standard_normal(len(point)) * abs(residual) * 10 ** rng.uniform(-0.5, 0.7)
    change[0] = residual - change[1:] @ point[1:]
    new = state.planes[plane] + change
    return _insert(state.planes, state.group, plane, new, use_max and (residual > 0 or not use_min))


def _regroup_planes(state: SearchState, row: int, rng: Generator) -> Proposal:
    """Copy a plane to the group of observation ``row``, or delete a random group."""
    other = rng.integers(len(state.planes))
    if rng.random() < _DROP_PROBABILITY:
        kept = state.group != state.group[other]
        return state.planes[kept], state.group[kept]
    plane = state.assignment[row]
    is_above = state.residual[row] > 0
    return _insert(state.planes, state.group, plane, state.planes[other] + _TIE_OFFSET, is_above)


def _insert(planes: Array, group: Array, index: int, new: Array, use_max: bool) -> Proposal:
    """``min(plane, new)`` is one more plane in the group; ``max`` is a copy of the group."""
    if not use_max:
        return np.vstack([planes, new]), np.append(group, group[index])
    siblings = group == group[index]
    siblings[index] = False
    added = np.vstack([planes[siblings], new])
    return np.vstack([planes, added]), np.append(group, np.full(len(added), group[-1] + 1))
