"""A product term in SQL.

An engine's planning time grows with the number of operators. So each covariate's interval is found
once, curves are looked up in tables, and the interactions share their features as subquery columns.
"""

from collections.abc import Mapping, Sequence

from shapeform.export.sql.functions import select_interval
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import Sql, Value, group_by_first, sum_values
from shapeform.terms.curves import Curve
from shapeform.terms.products import ProductBasis, ProductFunction


class ProductWriter:
    """Writes functions of the covariates ``x``, whose shared parts it adds to ``query``."""

    def __init__(self, query: Query, x: Sequence[Sql]) -> None:
        self.query, self.x = query, x
        self._intervals: dict[tuple[int, bytes], tuple[Sql, Sql]] = {}
        self._features: dict[tuple[int, bytes, bytes], Sql] = {}

    def build_function(self, function: ProductFunction) -> Sql:
        """Return the sum of the main effects and the interactions of ``function``."""
        basis, products = function.basis, function.to_products()
        summands: list[Value] = [self._build_curve(p[0]) for p in products if len(p) == 1]
        for component, span in zip(basis.components, basis.spans):
            if len(component.axes) > 1:
                table = dict(zip(map(tuple, component.features), function.coefficients[span]))
                summands.append(self._build_interaction(basis, component.axes, table))
        return sum_values(summands)

    def _build_interaction(
        self, basis: ProductBasis, axes: Sequence[int], table: Mapping[tuple[int, ...], float]
    ) -> Value:
        """Return the sum of the coefficients in ``table`` times the features that key them."""
        if not axes:
            return table[()]
        return sum_values(
            [
                self._bind_feature(basis, axes[0], index)
                * self._build_interaction(basis, axes[1:], subtable)
                for index, subtable in group_by_first(table).items()
            ]
        )

    def _bind_feature(self, basis: ProductBasis, axis: int, index: int) -> Sql:
        knots, values = basis.knots[axis], basis.tables[axis][:, index]
        if (key := (axis, knots.tobytes(), values.tobytes())) not in self._features:
            curve = Curve.from_points(axis, knots, values)
            self._features[key] = self.query.bind_value(self._build_curve(curve))
        return self._features[key]

    def _build_curve(self, curve: Curve) -> Sql:
        """Return ``curve`` by Horner's rule, with the coefficients of its covariate's interval."""
        query, x = self.query, self.x[curve.axis]
        if (key := (curve.axis, curve.breaks.tobytes())) not in self._intervals:
            keys = query.list_lookup_keys(len(curve.origins))
            index = query.bind_value(select_interval(x, curve.breaks, keys))
            distance = query.bind_value(x - query.build_lookup(curve.origins, index))
            self._intervals[key] = index, distance
        index, distance = self._intervals[key]
        value, *lower = (query.build_lookup(column, index) for column in curve.coefficients.T[::-1])
        for coefficient in lower:
            value = value * distance + coefficient
        return value
