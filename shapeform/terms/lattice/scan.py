"""Compute the score of every lattice column by cumulative sums, without building the columns.

The score of the hinge at ``t`` is ``sum_i r_i (x_i - t)+``. Linear binning of each ``r_i`` onto the
two knots around ``x_i`` changes no score. From the top knot down, the score then grows by the knot
spacing times the sum of the bins above. With knots 1, 0.5, 0 and bins 2, -1, 3 the cumulative sums
are 2, 1, so the scores are 1.0 at 0.5 and 1.5 at 0. Products of hinges repeat this along each axis,
and steps need only the cumulative sums.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.axes import locate_intervals

SLAB = 1_000_000


@dataclass(frozen=True)
class AxisView:
    """A subset of ``count`` knots of an axis, in descending order, with ``spacing`` between them.

    ``lower_index`` is the knot at or below each observation, and ``fraction`` its relative distance
    toward the next (None if all are zero). ``ranks`` identifies the knots that are scored.
    """

    ranks: Array
    count: int
    spacing: Array | None
    lower_index: Array
    fraction: Array | None


class LatticeAxis:
    """One covariate's scaled ``knots``, increasing from 0 to 1, and its observed ``values``.

    If these are a subset of the term's knots, ``global_ranks`` has their ranks in the full set.
    """

    def __init__(
        self, knots: Array, values: Array, steps: bool, global_ranks: Array | None = None
    ) -> None:
        self.knots, self.values, self.steps = knots, values, steps
        self.max_index = len(knots) - 1
        self.global_ranks = np.arange(len(knots)) if global_ranks is None else global_ranks

    @cached_property
    def interval_index(self) -> Array:
        return locate_intervals(self.knots, self.values)

    @property
    def support_count(self) -> Array:
        """The number of this axis's factors that are nonzero at each observation."""
        return (
            self.interval_index
            if self.steps
            else self.interval_index + (self.values > self.knots[self.interval_index])
        )

    @cached_property
    def full_view(self) -> AxisView:
        return self.make_view(np.arange(self.max_index))

    def make_view(self, indices: Array) -> AxisView:
        """Return the view of the knots at ``indices`` and the two endpoints."""
        chosen = np.zeros(self.max_index + 1, dtype=bool)
        chosen[indices] = chosen[0] = chosen[-1] = True
        indices = np.flatnonzero(chosen)[::-1]
        lower = (len(indices) - np.cumsum(chosen))[self.interval_index]
        ranks = self.global_ranks[indices]
        if self.steps:  # the step at 0 is a constant
            return AxisView(ranks[:-1], len(ranks), None, lower, None)
        knots = self.knots[indices]
        spacing = knots[:-1] - knots[1:]
        fraction = (self.values - knots[lower]) / np.append(1, spacing)[lower]
        return AxisView(ranks[1:], len(ranks), spacing, lower, fraction if fraction.any() else None)

    def select_near(self, ranks: Array, coarse: int, max_knots: int, growth: int = 3) -> Array:
        """Return up to ``max_knots`` indices: ``coarse`` uniform, the rest geometric around
        ``ranks``.
        """
        stride = self.max_index / coarse
        steps = growth ** np.arange(math.ceil(math.log(max(stride, 2), growth)))
        offsets = np.append(0, np.column_stack([steps, -steps]))
        near = (
            np.append(np.searchsorted(self.global_ranks, ranks), self.max_index) + offsets[:, None]
        ).ravel()
        return np.append(
            near[: max_knots - coarse].clip(0, self.max_index),
            (np.arange(coarse) * stride).astype(int),
        )


def compute_scores(views: Sequence[AxisView], values: Array) -> Array:
    """Return ``values @ column`` for every column on ``views``, indexed like their ``ranks``."""
    bins = views[0].lower_index
    for view in views[1:]:
        bins = bins * view.count + view.lower_index
    table = _bin_linearly(views, bins, values, 0)
    for axis, view in enumerate(views):
        table = table[(slice(None),) * axis + (slice(-1),)]
        _accumulate_axis(table, axis)
        if view.spacing is not None:
            table *= view.spacing.reshape(-1, *[1] * (len(views) - axis - 1))
            _accumulate_axis(table, axis)
    return table


def _bin_linearly(views: Sequence[AxisView], bins: Array, values: Array, axis: int) -> Array:
    if axis == len(views):
        shape = [view.count for view in views]
        return np.bincount(bins, values, math.prod(shape)).reshape(shape)
    fraction = views[axis].fraction
    if fraction is None:
        return _bin_linearly(views, bins, values, axis + 1)
    upper = values * fraction
    table = _bin_linearly(views, bins, values - upper, axis + 1)
    before = (slice(None),) * axis
    upper_table = _bin_linearly(views, bins, upper, axis + 1)
    table[(*before, slice(-1))] += upper_table[(*before, slice(1, None))]
    return table


def _accumulate_axis(table: Array, axis: int) -> None:
    if axis == 0 and table[0].size > 400:  # adding rows vectorizes; cumsum does not
        for earlier, row in zip(table, table[1:]):
            row += earlier
    else:
        np.cumsum(table, axis=axis, out=table)


def iterate_slabs(
    axes: Sequence[LatticeAxis], values: Array | None = None, cost: float = 0
) -> Iterator[list[AxisView]]:
    """Yield views of bounded size that cover the lattice of ``axes``.

    Given ``values`` ``(rows,)``, regions where no score can exceed ``cost`` are omitted.
    """
    split_axis = max(range(len(axes)), key=lambda j: axes[j].max_index)
    max_size = max(SLAB, 2 * len(axes[0].values))
    size = math.prod(axis.max_index + 1 for axis in axes)
    if size <= max_size:
        yield [axis.full_view for axis in axes]
        return
    coarse = int((max_size / 4) ** (1 / len(axes)))
    edges = [np.unique(np.linspace(0, axis.max_index, coarse + 1).astype(int)) for axis in axes]
    active = np.ones([len(index) - 1 for index in edges], dtype=bool)
    if values is not None and not axes[0].steps:
        views = [axis.make_view(index) for axis, index in zip(axes, edges)]
        active = np.flip(_bound_scores(views, values) > cost)
    other_axes = [tuple(k for k in range(len(axes)) if k != j) for j in range(len(axes))]
    strips = np.flatnonzero(active.any(axis=other_axes[split_axis]))
    group_count = math.ceil(size * len(strips) / active.shape[split_axis] / max_size / 4)
    for group in np.array_split(strips, min(len(strips), group_count) or 1):
        bins = np.zeros_like(active)
        bins.swapaxes(0, split_axis)[group] = active.swapaxes(0, split_axis)[group]
        masks = [bins.any(axis=other) for other in other_axes]
        indices = [np.flatnonzero(np.repeat(m, np.diff(e))) for m, e in zip(masks, edges)]
        views = [axis.make_view(index) for axis, index in zip(axes, indices)]
        part_count = max(1, min(len(indices[split_axis]), math.prod(map(len, indices)) // max_size))
        for part in np.array_split(indices[split_axis], part_count):
            if len(part):
                yield [
                    *views[:split_axis],
                    axes[split_axis].make_view(part),
                    *views[split_axis + 1 :],
                ]


def _bound_scores(views: Sequence[AxisView], values: Array) -> Array:
    """Return an upper bound on the hinge scores in each box of the coarse lattice ``views``.

    As a function of its knot, an observation's hinge lies below its chord across the box, and on it
    unless the observation is in the box's strip. So a score can exceed those at the corners only
    through the negative ``values`` in the strips.
    """
    bound = compute_scores(views, values)
    for axis in range(len(views)):
        above = np.roll(bound, 1, axis)
        above.swapaxes(0, axis)[0] = 0
        bound = np.maximum(bound, above)
    for axis, view in enumerate(views):
        if view.fraction is not None and view.spacing is not None:
            strip = np.maximum(view.lower_index - 1, 0)
            chord_errors = (
                np.maximum(-values, 0) * view.spacing[strip] * view.fraction * (1 - view.fraction)
            )
            strip_views = list(views)
            strip_views[axis] = AxisView(view.ranks, view.count, None, strip, None)
            bound += np.diff(compute_scores(strip_views, chord_errors), axis=axis, prepend=0)
    return bound


def make_local_views(axes: Sequence[LatticeAxis], active: Array) -> list[AxisView]:
    """Return views of a coarse sublattice, refined around the ranks ``active`` ``(n, axes)``."""
    if math.prod(axis.max_index + 1 for axis in axes) <= max(5_000, len(axes[0].values)):
        return [axis.full_view for axis in axes]
    max_knots, coarse = int(200_000 ** (1 / len(axes))), max(3, int(600 ** (1 / len(axes))))
    return [
        axis.full_view
        if axis.max_index <= min(max_knots, 2 * coarse)
        else axis.make_view(axis.select_near(ranks, coarse, max(max_knots, coarse)))
        for axis, ranks in zip(axes, active.T)
    ]


def find_local_maxima(table: Array, count: int) -> Array:
    """Return flat indices of up to ``count`` positive local maxima of ``table``, one per tile.

    The largest scores alone would be nearly collinear neighbors, which waste iterations.
    """
    is_peak = table > 0
    if not is_peak.any():
        return np.zeros(0, dtype=int)
    for axis in range(table.ndim):
        scores, mask = table.swapaxes(0, axis), is_peak.swapaxes(0, axis)
        increases = scores[1:] > scores[:-1]
        mask[1:] &= increases
        mask[:-1] &= ~increases
    indices = np.flatnonzero(is_peak)
    if len(indices) > count:
        index = np.unravel_index(indices, table.shape)
        order = np.argsort(-table[index], kind="stable")
        indices, tile_count = indices[order], int((4 * count) ** (1 / table.ndim)) + 1
        tiles = np.ravel_multi_index(
            [i[order] * tile_count // n for i, n in zip(index, table.shape)],
            [tile_count] * table.ndim,
        )
        indices = indices[np.sort(np.unique(tiles, return_index=True)[1])[:count]]
    return indices


def count_nonzero_columns(axes: Sequence[LatticeAxis], mask: Array) -> int:
    """Return the number of columns on ``axes`` that are nonzero within ``mask`` ``(rows,)``."""
    if len(axes) == 1:
        return int((axes[0].support_count * mask).max())
    order = sorted(axes, key=lambda axis: axis.max_index)
    counts = np.zeros([axis.max_index + 1 for axis in order[:-1]], dtype=np.int32)
    index = np.zeros(len(mask), dtype=np.intp)
    for axis in order[:-1]:
        index = index * (axis.max_index + 1) + (axis.max_index - axis.support_count)
    np.maximum.at(counts.reshape(-1), index, order[-1].support_count * mask)
    for j in range(len(axes) - 1):
        counts = np.maximum.accumulate(counts, j)[(slice(None),) * j + (slice(-1),)]
    return int(counts.sum())
