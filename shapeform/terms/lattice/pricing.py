"""Pricing for column generation: score the columns outside the working set without building
them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.program.block import BlockSolution
from shapeform.terms.lattice import scan
from shapeform.terms.lattice.columns import Lattice
from shapeform.terms.lattice.components import InteractionComponent
from shapeform.terms.lattice.monotone import BUDGET_ID, SlopeConstraints
from shapeform.terms.lattice.scan import AxisView

_PASS_RTOL = 1e-8  # a column whose score is bounded by this is not examined further
_FAIL_RTOL = 10 * _PASS_RTOL  # a larger score fails the certificate, which ends the scan
_PEAKS_PER_AXIS, _MAX_PEAKS = 4, 100  # columns added in an early iteration: per axis, and in total
# active columns of one component above which a solve costs more than a full scan
_FULL_SCAN_COLUMNS = 150


@dataclass(frozen=True)
class LatticePricer:
    """Prices the columns of ``lattice`` at the solution ``point``, under ``slope_constraints``."""

    lattice: Lattice
    slope_constraints: SlopeConstraints
    point: BlockSolution

    def extend_variables(self, kept: Array) -> tuple[Array, bool]:
        """Return the IDs ``kept`` with the best new columns, and whether the scan omitted knots."""
        lattice, ids = self.lattice, self.lattice.encoding
        ranks, component_index = ids.decode_ranks(kept), ids.decode_component(kept)
        axis_count = sum(len(component.axes) for component in lattice.components)
        per_axis = min(_PEAKS_PER_AXIS, max(1, _MAX_PEAKS // axis_count))
        is_large = len(kept) > _FULL_SCAN_COLUMNS * len(lattice.components) ** 0.5
        selected, partial = [kept], False
        for index, component in lattice.enumerate_knot_components():
            axes = [lattice.axes[j] for j in component.axes]
            active = ranks[component_index == index]
            if self.point.pricing.is_exhaustive or is_large:
                slabs = self._iterate_slabs(component)
            else:
                views = scan.make_local_views(axes, active[:, component.axes])
                partial |= any(view.count <= axis.max_index for view, axis in zip(views, axes))
                slabs = iter([views])
            count = max(per_axis * len(axes), len(active), self.point.pricing.min_candidates)
            selected.append(self._select_columns(index, slabs, count))
        return np.unique(np.concatenate(selected)), partial

    def bound_violation(self, bound: float) -> float:
        """Return the maximum of ``bound`` and a bound on each column's score over its projected
        norm.

        The norm-bound vector of one column bounds all other norms from below, tightly for its
        neighbors, so a few scans resolve every column whose score exceeds rounding error.
        """
        lattice, point = self.lattice, self.point
        for index, component in lattice.enumerate_knot_components():
            for views in self._iterate_slabs(component):
                gains = self.compute_gains(component, views)
                if gains.max() <= 0:
                    continue
                candidates = np.nonzero(gains > 0)
                gains, norms = gains[candidates] / point.scale, np.zeros(len(candidates[0]))
                while (unresolved := gains > max(bound, _PASS_RTOL) * norms).any():
                    best = np.argmax(np.where(unresolved, gains, 0))
                    ranks = [view.ranks[i[[best]]] for view, i in zip(views, candidates)]
                    column = lattice.build_columns(lattice.encoding.encode_ranks(index, ranks))[
                        :, 0
                    ]
                    vector = point.pricing.norm_bound_vector(column)
                    if (norm := vector @ column) > 0:
                        bound = max(bound, gains[best] / norm)
                    if bound > _FAIL_RTOL:
                        return bound
                    gains[best] = 0
                    products = scan.compute_scores(
                        views, lattice.multiply_linear(component, vector)
                    )[candidates]
                    norms = np.maximum(norms, np.abs(products))
                bound = max(bound, (gains[gains > 0] / norms[gains > 0]).max(initial=0))
        return float(bound)

    def compute_gains(self, component: InteractionComponent, views: Sequence[AxisView]) -> Array:
        """Return the scores of ``component`` on ``views``, net of rounding error, duals and
        cost.
        """
        table = scan.compute_scores(views, self._compute_row_scores(component))
        cost = self.point.pricing.cost_multiplier
        for constraint_id, dual in zip(self.point.working_set.constraint_ids, self.point.duals):
            if constraint_id == BUDGET_ID:
                cost += dual
            elif dual:
                self.slope_constraints.add_dual_scores(table, constraint_id, dual, component, views)
        if cost:
            table -= cost
        if not self.lattice.steps:
            table[(-1,) * table.ndim] = 0  # all knots at 0 give the unpenalized product
        return table

    def _select_columns(self, index: int, slabs: Iterator[list[AxisView]], count: int) -> Array:
        """Return the best column IDs of component ``index``, from up to ``count`` peaks per
        slab.
        """
        ids, gains = [np.zeros(0, dtype=int)], [np.zeros(0)]
        for views in slabs:
            table = self.compute_gains(self.lattice.components[index], views)
            peaks = np.unravel_index(scan.find_local_maxima(table, count), table.shape)
            ranks = [view.ranks[i] for view, i in zip(views, peaks)]
            ids.append(self.lattice.encoding.encode_ranks(index, ranks))
            gains.append(table[peaks])
        return np.concatenate(ids)[np.argsort(-np.concatenate(gains))[: 2 * count]]

    def _compute_row_scores(self, component: InteractionComponent) -> Array:
        """Return the scores ``(rows,)`` net of rounding error, signed and weighted for
        ``component``.
        """
        pricing = self.point.pricing
        scores = component.sign * pricing.score - pricing.residual_atol * pricing.weights
        return self.lattice.multiply_linear(component, scores)

    def _iterate_slabs(self, component: InteractionComponent) -> Iterator[list[AxisView]]:
        point, axes = self.point, [self.lattice.axes[j] for j in component.axes]
        budget = point.working_set.constraint_ids == BUDGET_ID
        # the pruning bound omits the duals of slope constraints
        if point.duals[~budget].any():
            return scan.iterate_slabs(axes)
        cost = point.pricing.cost_multiplier + point.duals[budget].sum()
        return scan.iterate_slabs(axes, self._compute_row_scores(component), cost)
