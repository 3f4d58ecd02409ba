"""The design columns of a lattice term: signed products of hinges or steps, addressed by ID."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from shapeform.arrays import Array
from shapeform.formula.graph import TermSpec
from shapeform.terms.axes import make_grid_points
from shapeform.terms.lattice import products, scan
from shapeform.terms.lattice.components import (
    ColumnEncoding,
    InteractionComponent,
    build_components,
)
from shapeform.terms.lattice.scan import LatticeAxis


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lattice:
    """The columns of a term on the knot ``grids``, at the scaled and ``padded`` covariates.

    The first ``linear_count`` variables are the multilinear products of covariates. The others
    have knots and are nonnegative.
    """

    grids: list[Array]
    steps: bool
    linear_count: int
    padded: Array
    axes: list[LatticeAxis]
    components: list[InteractionComponent]
    encoding: ColumnEncoding
    signs: Array  # of each component

    @classmethod
    def from_term(
        cls, term: TermSpec, grids: list[Array], u: Array, subsets: list[tuple[int, ...]]
    ) -> "Lattice":
        """Return the lattice at ``u`` ``(rows, d)``, with a multilinear product per ``subsets``."""
        steps, padded = term.traits.is_piecewise_constant, products.pad_covariates(u)
        linear = [InteractionComponent((), subset, 1) for subset in subsets]
        components = linear + build_components(term)
        return cls(
            grids=grids,
            steps=steps,
            linear_count=len(subsets),
            padded=padded,
            axes=[LatticeAxis(grid, values, steps) for grid, values in zip(grids, padded)],
            components=components,
            encoding=ColumnEncoding(components, list(map(len, grids))),
            signs=np.array([component.sign for component in components]),
        )

    @property
    def factor(self) -> products.Factor:
        return "step" if self.steps else "hinge"

    def enumerate_knot_components(self) -> Iterator[tuple[int, InteractionComponent]]:
        """Yield the index and the component of each component that has knots."""
        return enumerate(self.components[self.linear_count :], self.linear_count)

    def count_columns(self) -> int:
        """Return the number of columns with knots that are nonzero on the data."""
        count = 0
        for _, component in self.enumerate_knot_components():
            mask = self.multiply_linear(component, self.padded[-1]) > 0
            axes = [self.axes[j] for j in component.axes]
            count += max(0, scan.count_nonzero_columns(axes, mask) - (not self.steps))
        return count

    def list_variables(self) -> Array:
        """Return the IDs of all columns."""
        ids = [np.arange(self.linear_count)]
        for index, component in self.enumerate_knot_components():
            ranks = make_grid_points(
                [np.arange(self.axes[j].max_index) + self.steps for j in component.axes]
            )
            ids.append(self.encoding.encode_ranks(index, list(ranks[ranks.any(axis=1)].T)))
        return np.unique(np.concatenate(ids))

    def get_signs(self, variables: Array) -> Array:
        """Return the sign of the column of each of ``variables``."""
        return self.signs[self.encoding.decode_component(variables)]

    def get_knots(self, variables: Array) -> Array:
        """Return the scaled knots ``(variables, covariates)``, with NaN for an absent covariate."""
        return lookup_knots(self.grids, self.encoding.decode_ranks(variables))

    def build_columns(self, variables: Array) -> Array:
        """Return the design matrix ``(rows, variables)``."""
        values = products.evaluate_products(self.get_knots(variables), self.padded, self.factor)
        if (signs := self.get_signs(variables)).min(initial=1) < 0:
            values *= signs[:, None]
        return values.T

    def multiply_linear(self, component: InteractionComponent, values: Array) -> Array:
        """Return ``values`` ``(rows,)`` times the linear covariates of ``component``."""
        return reduce(np.multiply, (self.padded[j] for j in component.linear), values)

    def get_prediction_ranks(self, variables: Array) -> Array:
        """Return the knot ranks ``(variables, covariates)`` for prediction.

        Of the steps that are equal on the data, the highest has the smallest support on new data.
        """
        ranks = self.encoding.decode_ranks(variables)
        if not self.steps:
            return ranks
        for rank, variable in zip(ranks, variables):
            axes = np.flatnonzero(rank >= 0)
            if len(axes) > 1 or not self._occupied[axes[0]][rank[axes[0]]]:
                covered = self.build_columns(np.array([variable]))[:, 0] != 0
                selected = [self.axes[j] for j in axes]
                rank[axes] = [
                    axis.interval_index[covered].min(initial=axis.max_index) for axis in selected
                ]
        return ranks

    def restrict_to_grid(self, indices: list[Array]) -> "Lattice":
        """Return the lattice on the knots ``indices`` of each axis, with their grid as the data."""
        grids = [axis.knots[i] for axis, i in zip(self.axes, indices)]
        ids = [axis.global_ranks[i] for axis, i in zip(self.axes, indices)]
        padded = products.pad_covariates(make_grid_points(grids))
        axes = [LatticeAxis(g, v, self.steps, i) for g, v, i in zip(grids, padded, ids)]
        return replace(self, padded=padded, axes=axes)

    @cached_property
    def _occupied(self) -> list[Array]:
        return [
            np.bincount(axis.interval_index, minlength=axis.max_index + 1) > 0 for axis in self.axes
        ]


def lookup_knots(grids: list[Array], ranks: Array) -> Array:
    """Return the knots of ``grids`` at ``ranks`` ``(products, d)``. A negative rank gives NaN."""
    knots = np.empty(ranks.shape)
    for j, grid in enumerate(grids):
        knots[:, j] = grid[ranks[:, j]]
    knots[ranks < 0] = np.nan
    return knots
