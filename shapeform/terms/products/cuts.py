"""Cutting planes for the shapes of a product term.

Along a monotone covariate, each increment is the main effect's plus those of its interactions, which
depend on other covariates. It suffices that the main effect's increment plus each interaction's
least increment is nonnegative, and likewise for a curvature. That sum is concave in the
coefficients, so fixing where each minimum is attained gives a valid linear cut (Kelley, 1960).

With a main increment of 3 and the interactions' increments (-1, 2) and (0, -4), the sum is -2, and
the cut adds the main increment, the first interaction's first and the second's second.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.formula import TermSpec
from shapeform.terms.products.basis import Component, ProductBasis

_DIRECTION_DIGITS = 11  # to which normalized differences must agree; above their rounding error


class _Summand:
    """The ``differences`` ``(bound_count, column_count)`` of some ``columns`` along a covariate, and
    their ``partners``, the factors ``(knot_count, column_count)`` of their other covariates.
    """

    def __init__(self, columns: Array, differences: Array, partners: list[Array]) -> None:
        self.columns, self.differences, self.partners = columns, differences, partners
        if partners:
            # Proportional differences have the same minimizer, and equal factors can be merged.
            units = differences / np.abs(differences).max(axis=1, keepdims=True).clip(TINY)
            first, self._direction_index = _group_rows(units.round(_DIRECTION_DIGITS) + 0.0)
            self._directions = differences[first]
            first, index = _group_rows(partners[-1].T)
            self._last, self._merge = partners[-1].T[first], np.eye(len(first))[index]

    def linearize(self, coefficients: Array) -> Array:
        """Return ``differences`` at the partners' knots that minimize each under ``coefficients``."""
        if not self.partners:
            return self.differences
        weighted = (self._directions * coefficients[self.columns])[..., None] * self._merge
        merged = self.partners[0] @ weighted if len(self.partners) > 1 else weighted.sum(axis=1)
        values = merged.reshape(-1, len(self._last)) @ self._last
        minimizers = values.reshape(len(weighted), -1).argmin(axis=1)[self._direction_index]
        rows = self.differences
        for partner in reversed(self.partners):
            minimizers, knots = np.divmod(minimizers, len(partner))
            rows = rows * partner[knots]
        return rows


def _group_rows(matrix: Array) -> tuple[Array, Array]:
    """Return the index of the first of each distinct row of ``matrix``, and each row's group."""
    groups: dict[bytes, int] = {}
    index = np.array([groups.setdefault(row.tobytes(), len(groups)) for row in matrix])
    return np.unique(index, return_index=True)[1], index


@dataclass(frozen=True)
class LowerBounds:
    """Lower bounds, over all other covariates, of ``count`` differences along one covariate."""

    count: int
    summands: list[_Summand]

    @classmethod
    def from_operator(cls, basis: ProductBasis, axis: int, operator: Array) -> Self:
        """Bound ``operator`` ``(count, knot_count)`` applied along covariate ``axis``."""
        pairs = [(c, s) for c, s in zip(basis.components, basis.spans) if axis in c.axes]
        groups: dict[frozenset[int], list[tuple[Component, slice]]] = {}
        # A pair is minimized jointly with a triple that contains it, which tightens the bound.
        for component, span in sorted(pairs, key=lambda pair: -len(pair[0].axes)):
            axes = frozenset(component.axes)
            groups.setdefault(next((g for g in groups if axes <= g), axes), []).append(
                (component, span)
            )
        summands = []
        for axes, members in groups.items():
            factors = {
                j: np.hstack([_get_factor(basis, c, j) for c, _ in members]) for j in sorted(axes)
            }
            columns = np.concatenate([np.arange(span.start, span.stop) for _, span in members])
            summands.append(_Summand(columns, operator @ factors.pop(axis), list(factors.values())))
        return cls(len(operator), summands)

    def linearize(self, coefficients: Array) -> Array:
        """Return rows ``(count, basis_size)`` whose products with ``coefficients`` are the bounds."""
        rows = np.zeros((self.count, len(coefficients)))
        for summand in self.summands:
            rows[:, summand.columns] = summand.linearize(coefficients)
        return rows


class CutPool:
    """The separation oracle of the shapes of ``term`` on ``basis``.

    A cut is a row whose product with the coefficients must be nonnegative. Its id is its index in
    the pool, which only grows.
    """

    def __init__(self, term: TermSpec, basis: ProductBasis) -> None:
        shapes = zip(basis.knots, term.direction, term.curvature)
        self._bounds = [
            LowerBounds.from_operator(basis, axis, _build_operator(knots, direction, curvature))
            for axis, (knots, direction, curvature) in enumerate(shapes)
            if direction or curvature
        ]
        self._rows: list[Array] = []
        self._ids: dict[bytes, int] = {}
        self._size, self.has_shapes = basis.size, bool(self._bounds)

    def find_tightest_cuts(self, coefficients: Array) -> Array:
        """Return one cut for each bound: the one that ``coefficients`` violate most."""
        rows = (bounds.linearize(coefficients) for bounds in self._bounds)
        return np.vstack([np.zeros((0, self._size)), *rows])

    def register_cuts(self, cuts: Array) -> Array:
        """Return the ids of ``cuts`` ``(count, basis_size)``, after adding the new ones."""
        ids = []
        for key in map(np.ndarray.tobytes, cuts):
            if key not in self._ids:
                self._ids[key] = len(self._rows)
                self._rows.append(np.frombuffer(key))
            ids.append(self._ids[key])
        return np.array(ids, dtype=np.int64)

    def get_cuts(self, ids: Array) -> Array:
        """Return the cuts ``(len(ids), basis_size)`` with ``ids``."""
        return np.array([self._rows[index] for index in ids]).reshape(len(ids), self._size)


def _get_factor(basis: ProductBasis, component: Component, axis: int) -> Array:
    """Return the factor ``(knot_count, column_count)`` of covariate ``axis``; ones if it has none."""
    if axis not in component.axes:
        return np.ones((len(basis.knots[axis]), len(component)))
    return basis.get_factors(component)[component.axes.index(axis)]


def build_slope_operator(knots: Array) -> Array:
    """Return the map ``(knot_count - 1, knot_count)`` from values at ``knots`` to slopes."""
    return np.asarray(np.diff(np.eye(len(knots)), axis=0) / np.diff(knots)[:, None])


def _build_operator(knots: Array, direction: int, curvature: int) -> Array:
    """Return the differences that the shape makes nonnegative, on the scale of the response."""
    slopes = build_slope_operator(knots)
    operator = direction * slopes
    if curvature:  # monotonicity then fails first at one end
        end = [0 if curvature == direction else -1] if direction else []
        operator = np.vstack([curvature * np.diff(slopes, axis=0), operator[end]])
    return np.asarray(operator / np.abs(operator).max(axis=1, keepdims=True))
