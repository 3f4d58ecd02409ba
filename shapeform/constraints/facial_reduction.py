"""State what two tangent inequalities imply as equations (facial reduction).

``fit >= 0.2`` and ``fit(a=1.3) <= 0.2`` have no strictly feasible point, so their duals are
unbounded and a solver loses accuracy. They imply ``fit(a=1.3) == 0.2``. That is a minimum over
``a``, so a differentiable fit also has ``slope(a=1.3) == 0``. With both equations the feasible set
is the same, and it has a relative interior (Borwein and Wolkowicz 1981).
"""

from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.constraints.matrix import ConstraintBuilder, LinearConstraints
from shapeform.design.bound_constraint import BoundConstraint
from shapeform.tolerances import CANCELLATION_RTOL

# One-sided limits are taken at this fraction of a column's range. They are equal if they differ by
# no more than the relative tolerance, which exceeds a smooth function's change over that distance.
_SIDE_OFFSET, _CONTINUITY_RTOL = 1e-10, 1e-6


def find_contact_values(
    general: BoundConstraint, other: BoundConstraint
) -> dict[int, float] | None:
    """Return the values, by column index, at which ``other`` is the reverse of ``general``.

    The result is None if there are none, and empty if it is the reverse at every point.
    """
    if len(general.functionals) != len(other.functionals):
        return None
    first, second = (
        np.array([*(f.weight for f in c.functionals), *c.coefficients, c.limit])
        for c in (general, other)
    )
    if not np.allclose(first, -second, rtol=CANCELLATION_RTOL, atol=0):
        return None
    pairs = list(zip(general.functionals, other.functionals))
    values = {j: v for f, g in pairs for j, v in g.fixed_values.items() if j not in f.fixed_values}
    is_reverse = all(
        f.derivative_column == g.derivative_column and values | f.fixed_values == g.fixed_values
        for f, g in pairs
    )
    return values if is_reverse else None


def build_contact_equations(
    builder: ConstraintBuilder, index: int, points: Array, columns: list[int]
) -> LinearConstraints:
    """Return equations that hold if the inequality ``index`` is tight at ``points`` ``(n, any)``.

    Its slope is zero along each of ``columns`` in which a point is interior and differentiable.
    """
    oracle, parts = builder.oracles[index], [builder.build_at_points(index, points)]
    for column in oracle.constraint.ranges.keys() & columns:
        low, high = oracle.constraint.ranges[column]
        offset = _SIDE_OFFSET * (high - low) * np.eye(points.shape[1])[column]
        sides = points - offset, points + offset
        if not all(oracle.constraint.contains_points(side).all() for side in sides):
            continue
        values = [builder.build_at_points(index, side) for side in sides]
        left, right = (builder.build_slopes(index, side, column) for side in sides)
        is_smooth = _compare_rows(values[0], values[1], left) & _compare_rows(left, right, left)
        parts.append(builder.build_slopes(index, points, column).take(np.flatnonzero(is_smooth)))
    joined = LinearConstraints.concatenate(parts)
    return replace(joined, equal=np.ones_like(joined.equal))


def _compare_rows(
    left: LinearConstraints, right: LinearConstraints, slopes: LinearConstraints
) -> Array:
    """Return the mask ``(n,)`` of rows that are equal, relative to each block's ``slopes``."""
    masks = [
        np.abs(left.matrices[name] - right.matrices[name]).max(axis=1, initial=0)
        <= _CONTINUITY_RTOL * np.abs(slope).max(initial=0)
        for name, slope in slopes.matrices.items()
    ]
    return np.logical_and.reduce(masks)
