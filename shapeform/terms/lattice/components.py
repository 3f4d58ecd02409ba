"""The interaction components of a lattice term, and an integer ID for each of their columns."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import DataError
from shapeform.formula import TermSpec

MAX_INTERACTIONS = 2_000
MAX_ORDER = 10


@dataclass(frozen=True)
class InteractionComponent:
    """The columns ``sign * prod (x_j - t_j)+`` over ``axes``, times the ``linear`` covariates.

    With no axes it is a single multilinear product whose coefficient has no sign constraint.
    """

    axes: tuple[int, ...]
    linear: tuple[int, ...]
    sign: int


def list_interactions(term: TermSpec) -> list[tuple[int, ...]]:
    """Return the covariate subsets of ``term`` up to order ``term.s``."""
    count, orders = len(term.covariates), range(1, term.s + 1)
    total = sum(math.comb(count, order) for order in orders)
    if total > MAX_INTERACTIONS or term.s > MAX_ORDER:
        raise DataError(
            f"{term.label} has {total:,} interactions, up to order {term.s}; the limits are "
            f"{MAX_INTERACTIONS:,} and order {MAX_ORDER}. Lower s, or move covariates to lin()"
        )
    return [subset for order in orders for subset in combinations(range(count), order)]


def build_components(term: TermSpec) -> list[InteractionComponent]:
    """Return the components of ``term``. Covariates of the opposite curvature enter linearly."""
    components = []
    for subset in list_interactions(term):
        for sign in (
            (1,) if term.traits.is_piecewise_constant and term.traits.has_total_shape else (-1, 1)
        ):
            axes = tuple(j for j in subset if j < len(term.x) and term.curvature[j] in (0, sign))
            if axes:
                components.append(
                    InteractionComponent(axes, tuple(j for j in subset if j not in axes), sign)
                )
    return components


def count_grid_points(components: list[InteractionComponent], sizes: list[int]) -> list[int]:
    """Return the number of grid points of each of ``components``, given the axis ``sizes``."""
    return [math.prod(sizes[axis] for axis in component.axes) for component in components]


class ColumnEncoding:
    """Numbers the columns by component, and within a component by the ranks of their knots."""

    def __init__(self, components: list[InteractionComponent], sizes: list[int]) -> None:
        self.offsets = np.cumsum([0, *count_grid_points(components, sizes)])
        self._strides = np.ones((len(components), len(sizes)), dtype=np.int64)
        self._sizes = np.ones_like(self._strides)
        self._absent = np.ones(self._strides.shape, dtype=bool)
        for index, component in enumerate(components):
            self._absent[index, component.axes + component.linear] = False
            stride = 1
            for axis in reversed(component.axes):
                self._strides[index, axis], self._sizes[index, axis] = stride, sizes[axis]
                stride *= sizes[axis]
        self._axes = [list(component.axes) for component in components]

    def encode_ranks(self, component: int, ranks: list[Array]) -> Array:
        """Return the IDs of the columns of ``component`` at ``ranks``, one array per axis."""
        strides = self._strides[component, self._axes[component]]
        return self.offsets[component] + strides @ np.array(ranks)

    def decode_component(self, ids: Array) -> Array:
        """Return the component index of each of ``ids``."""
        return np.searchsorted(self.offsets, ids, side="right") - 1

    def decode_ranks(self, ids: Array) -> Array:
        """Return the knot ranks ``(ids, covariates)``, with -1 for an absent covariate."""
        component = self.decode_component(ids)
        local_ids = (ids - self.offsets[component])[:, None]
        ranks = local_ids // self._strides[component] % self._sizes[component]
        ranks[self._absent[component]] = -1
        return ranks
