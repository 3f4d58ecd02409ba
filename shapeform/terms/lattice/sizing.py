"""Choose the knots of a lattice term, and enforce the limits on its size."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import DataError
from shapeform.formula.graph import KnotSpacing, TermSpec
from shapeform.terms.axes import Box, select_term_knots
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.lattice.block import LatticeBlock
from shapeform.terms.lattice.components import build_components, count_grid_points
from shapeform.terms.lattice.levels import LevelSetBlock

MAX_LATTICE_POINTS = 2_000_000_000
MAX_SLAB_POINTS = 20_000_000
_QUANTILE_KNOTS = 20  # per axis; empirical: resolution against the cost of tie-breaking
# Limits of a default lattice (empirical: resolution against run time). Steps and unconstrained
# signs keep many more columns active, so they cost more per knot than the one-signed hinges of tc.
_MAX_POINTS, _MAX_TC_POINTS = 1_000_000, 25_000_000
_MAX_EXACT_KNOTS = 300_000  # along all the axes together
_UNIVARIATE_KNOTS, _TC_KNOTS, _OTHER_KNOTS = 2_000, 250, 60  # per axis, after thinning


def limit_quantile_knots(term: TermSpec) -> TermSpec:
    """Return ``term`` with fewer default knots if it is a multivariate ``hk``.

    Under a quantile loss, nearby steps of either sign tie, and breaking the ties takes minutes.
    """
    is_hk = term.traits.is_piecewise_constant and term.traits.needs_bound
    if not is_hk or term.spacing or len(term.x) == 1:
        return term
    return replace(term, spacing=(KnotSpacing("knots", _QUANTILE_KNOTS),) * len(term.x))


def compute_thinned_spacing(term: TermSpec, columns: int) -> tuple[KnotSpacing, ...]:
    """Return the finest uniform spacing under which ``term`` has at most ``columns`` columns."""
    components, axes = build_components(term), len(term.covariates)
    knots = bisect(
        range(1, columns), columns, key=lambda k: sum(count_grid_points(components, [k + 2] * axes))
    )
    return (KnotSpacing("knots", max(knots, 1)),) * len(term.x)


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> Sequence[TermBlock]:
    """Return a block per index array in ``parts``, on knots shared by all of ``x`` ``(rows,
    d)``.
    """
    term = spec.term
    mirrored = (
        np.array(term.direction) < 0
        if term.traits.is_piecewise_constant and term.traits.has_total_shape
        else None
    )
    box, components = Box.from_covariates(term, x, mirrored), build_components(term)

    def is_within_budget(sizes: list[int], exact: bool) -> bool:
        is_tc = term.traits.has_total_shape and not term.traits.is_piecewise_constant
        total = sum(count_grid_points(components, sizes)) * len(parts)
        if exact:
            max_points = _MAX_TC_POINTS if is_tc else _MAX_POINTS
            return total <= max_points and sum(sizes) <= _MAX_EXACT_KNOTS
        knots = _UNIVARIATE_KNOTS if len(sizes) == 1 else _TC_KNOTS if is_tc else _OTHER_KNOTS
        return total <= _MAX_POINTS and max(sizes) <= knots + 2

    def check_size(sizes: list[int]) -> None:
        counts = count_grid_points(components, sizes)
        total = sum(counts) * len(parts)
        slab = max(n // max(sizes[j] for j in c.axes) for c, n in zip(components, counts))
        if (
            total > MAX_LATTICE_POINTS
            or slab > MAX_SLAB_POINTS
            or sum(sizes) > MAX_SLAB_POINTS + len(x) * len(sizes)
        ):
            raise DataError(
                f"{term.label} has a lattice of {total:,} points; the limits are {MAX_LATTICE_POINTS:,}, "
                f"and {MAX_SLAB_POINTS:,} in one slice or along the axes. Use fewer knots or bins, or a "
                "lower s"
            )

    knots, summary = select_term_knots(term, x, weights, box, is_within_budget, check_size)
    knots += [box.start[j] + np.array([0, box.width[j]]) for j in range(len(term.x), x.shape[1])]
    built = [
        LatticeBlock.from_knots(
            spec, box, knots, summary, box.scale(x if len(rows) == len(x) else x[rows])
        )
        for rows in parts
    ]
    return list(map(LevelSetBlock, built)) if spec.uses_level_sets else built
