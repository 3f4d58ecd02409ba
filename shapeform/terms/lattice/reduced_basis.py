"""Select the lattice points that form a reduced basis for a large sample."""

import math
from collections.abc import Sequence

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.lattice.scan import LatticeAxis


def select_grid_indices(
    axes: Sequence[LatticeAxis], knot_axis_count: int, ranks: Array
) -> list[Array] | None:
    """Return knot indices per axis, or None if the sample is too small to gain from a reduction.

    A small lattice is used in full; a large one is refined around the working set's ``ranks``
    ``(variables, covariates)``. The first ``knot_axis_count`` of ``axes`` have knots; the rest are
    linear.
    """
    row_count, sizes = len(axes[0].values), [axis.max_index + 1 for axis in axes]
    indices = list(map(np.arange, sizes))
    if math.prod(sizes) <= min(row_count / 4, 100_000 if knot_axis_count > 1 else 4_000):
        return indices if row_count >= 5_000 else None
    if knot_axis_count > 2 or row_count < 20_000 * knot_axis_count:
        return None
    max_points = min(row_count / 6, 20_000) / 2 ** (len(axes) - knot_axis_count)
    max_knots, margin = 2_000, 3
    if knot_axis_count != 1:
        max_knots, margin = max(8, int(max(max_points**0.5, max_points / min(sizes[:2])))), 1
    for j, axis in enumerate(axes):
        if sizes[j] > max_knots:
            active = np.unique(ranks[ranks[:, j] >= 0, j])
            near = axis.select_near(active, max_knots // 4, max_knots + len(active) * margin, 2)
            indices[j] = np.union1d(near, np.searchsorted(axis.global_ranks, active))
    return indices if math.prod(map(len, indices)) <= row_count / 2 else None
