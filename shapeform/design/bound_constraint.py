"""A ``subject to`` constraint bound to data: its linear functionals and its covariate range."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.domain import Domain
from shapeform.errors import FormulaError, InvalidRowsError
from shapeform.formula.conditions import Constraint, FitReference
from shapeform.formula.nodes import Node

_CANCELLATION_RTOL = 1e-12  # a sum of weights below this fraction of their absolute sum is zero
_GRID_SIZE = 257  # grid on which a covariate's range is measured; empirical


@dataclass(frozen=True)
class LinearFunctional:
    """``weight`` times the fit, or its derivative in the column ``derivative_column``, with the
    columns in ``fixed_values`` fixed.
    """

    weight: float
    derivative_column: int | None
    fixed_values: dict[int, float]

    def apply_fixed_values(self, points: Array) -> Array:
        """Return a copy of ``points`` ``(point_count, column_count)`` with ``fixed_values`` set."""
        points = points.copy()
        points[:, list(self.fixed_values)] = list(self.fixed_values.values())
        return points


class BoundConstraint:
    """The constraint ``sum(functionals) + coefficients @ (intercept, linear) <= limit``.

    Both sides are scaled to the units of the fit. ``ranges`` and ``levels`` hold each column's
    values by column index, and ``base_point`` is one point among them.
    """

    def __init__(self, condition: Constraint, domain: Domain, sample: Sample) -> None:
        self.condition, self.domain = condition, domain
        self._check_not_absorbed()
        raw = [self._bind_functional(fit, weight) for fit, weight in condition.fits]
        coefficients = _build_coefficient_weights(condition, domain.design)
        widths = {index: float(np.ptp(span)) or 1.0 for index, span in domain.ranges.items()}
        sizes = [
            abs(r.weight) / (1 if r.derivative_column is None else widths[r.derivative_column])
            for r in raw
        ]
        maxima = np.append(1, np.abs(sample.inputs.linear).max(axis=0))
        scale = max([*sizes, *(np.abs(coefficients) / np.where(maxima > 0, maxima, 1))])
        self.functionals = [
            LinearFunctional(r.weight / scale, r.derivative_column, r.fixed_values) for r in raw
        ]
        self.coefficients, self.limit = coefficients / scale, condition.rhs / scale

        self.ranges, self.missing_columns = dict(domain.ranges), set(domain.missing_columns)
        self.levels = {index: np.arange(len(x), dtype=float) for index, x in domain.levels.items()}
        for setting in condition.ranges:
            index, values = domain.encode_setting(setting)
            if index in self.ranges and (len(values) != 2 or values[0] > values[1]):
                message = f"a range of {setting.column} has two ends, the lower one first"
                raise FormulaError(message, setting.span)
            (self.ranges if index in self.ranges else self.levels)[index] = values
            self.missing_columns.discard(index)
        self.base_point = domain.median_point.copy()
        for index, span in self.ranges.items():
            self.base_point[index] = np.clip(self.base_point[index], *span)
        for index, levels in self.levels.items():
            self.base_point[index] = levels[0]

    @property
    def constrains_intercept(self) -> bool:
        """Whether adding a constant to the fit changes the left-hand side."""
        functionals = [
            functional for functional in self.functionals if functional.derivative_column is None
        ]
        return bool(self.coefficients[0]) or not _has_zero_sum(functionals)

    def get_functionals(self, nodes: Iterable[Node]) -> list[LinearFunctional]:
        """Return the functionals that involve a function of ``nodes``, except those that cancel."""
        columns = self.domain.get_column_indices(nodes)
        groups: dict[tuple, list[LinearFunctional]] = {}
        for func in self.functionals:
            if func.derivative_column is None or func.derivative_column in columns:
                fixed = tuple(pair for pair in func.fixed_values.items() if pair[0] in columns)
                groups.setdefault((func.derivative_column, fixed), []).append(func)
        return [func for group in groups.values() if not _has_zero_sum(group) for func in group]

    def build_line(self, functional: LinearFunctional, column: int, values: Array) -> Array:
        """Return points ``(len(values), column_count)`` with ``values`` in ``column``, and
        elsewhere the base point under the fixed values of ``functional``.
        """
        points = functional.apply_fixed_values(np.tile(self.base_point, (len(values), 1)))
        points[:, column] = values
        return points

    def contains_points(self, points: Array) -> Array:
        """Return the mask of ``points`` ``(point_count, column_count)`` within this range."""
        inside = np.ones(len(points), dtype=bool)
        for index, (low, high) in self.ranges.items():
            inside &= (low <= points[:, index]) & (points[:, index] <= high)
        for index, levels in self.levels.items():
            inside &= np.isin(points[:, index], levels)
        return inside

    def get_named_points(self, others: Iterable["BoundConstraint"]) -> Array:
        """Return the base point and the distinct points in this constraint's range that ``others``
        fix, as ``(point_count, column_count)``.
        """
        named = (func for other in others for func in other.functionals if func.fixed_values)
        points = np.vstack(
            [self.base_point, *(func.apply_fixed_values(self.base_point[None]) for func in named)]
        )
        inside = self.contains_points(points)
        # Points that differ only in columns that all functionals fix give duplicate constraints.
        overridden = [
            column
            for column in range(len(self.base_point))
            if all(column in func.fixed_values for func in self.functionals)
        ]
        points[:, overridden] = self.base_point[overridden]
        return np.unique(points[inside], axis=0)

    def make_error(self, reason: str) -> FormulaError:
        """Return an error that gives ``reason`` and points at this constraint in the formula."""
        return FormulaError(
            f"{self.condition.text} cannot be imposed: {reason}", self.condition.span
        )

    @contextmanager
    def translate_row_errors(self) -> Iterator[None]:
        """Convert a ``InvalidRowsError`` at an evaluation point to an error about this constraint."""
        try:
            yield
        except InvalidRowsError as error:
            example = f" (such as at {error.example})" if error.example else ""
            raise self.make_error(f"{error.reason} in its range{example}") from None

    def _bind_functional(self, fit: FitReference, weight: float) -> LinearFunctional:
        fixed = {
            index: values[0] for index, values in map(self.domain.encode_setting, fit.fixed_values)
        }
        if fit.slope_column is None:
            return LinearFunctional(weight, None, fixed)
        column = self.domain.names.index(fit.slope_column.name)
        if column in self.domain.levels:
            raise FormulaError(
                f"{fit.slope_column} is a factor, so it has no slope; compare its levels, as in "
                f"fit({fit.slope_column}='b') >= fit({fit.slope_column}='a')",
                fit.slope_column.span,
            )
        return LinearFunctional(weight, column, fixed)

    def _check_not_absorbed(self) -> None:
        effects = self.domain.design.graph.effects
        absorbed = self.domain.get_column_indices(node for product in effects for node in product)
        for setting in self.condition.settings:
            if self.domain.names.index(setting.column.name) in absorbed & set(self.domain.levels):
                raise FormulaError(
                    f"the effects of {setting.column} are absorbed, so a condition cannot name its "
                    f"levels; write C({setting.column}) as a term instead",
                    setting.column.span,
                )


def bind_constraints(design: Design, sample: Sample) -> list[BoundConstraint]:
    """Return the constraints of ``design``, with their domain taken from ``sample``."""
    if not design.graph.constraints:
        return []
    domain = Domain(design, sample.table)
    return [BoundConstraint(condition, domain, sample) for condition in design.graph.constraints]


def extend_domain(constraints: Iterable[BoundConstraint], term_index: int, x: Array) -> Array:
    """Return the corners of the bounding box of a term's covariates ``x``
    ``(row_count, covariate_count)`` and of the points at which ``constraints`` evaluate the term.

    Only corners outside the bounding box of ``x`` are returned, so there are at most two.
    """
    data_box = np.array([x.min(axis=0), x.max(axis=0)])
    visited = [data_box]
    for bound in constraints:
        term = bound.domain.design.graph.terms[term_index]
        named = {bound.domain.names.index(s.column.name) for s in bound.condition.settings}
        for column in bound.domain.get_column_indices(term.expressions) & named & set(bound.ranges):
            for func in bound.get_functionals(term.expressions):
                low, high = bound.ranges[column]
                points = bound.build_line(func, column, np.linspace(low, high, _GRID_SIZE))
                with bound.translate_row_errors():
                    visited.append(
                        bound.domain.build_inputs(func.apply_fixed_values(points)).covariates[
                            term_index
                        ]
                    )
    corners = np.array([np.vstack(visited).min(axis=0), np.vstack(visited).max(axis=0)])
    return corners[(corners != data_box).any(axis=1)]


def _has_zero_sum(functionals: list[LinearFunctional]) -> bool:
    weights = np.array([functional.weight for functional in functionals])
    return bool(abs(weights.sum()) <= _CANCELLATION_RTOL * np.abs(weights).sum())


def _build_coefficient_weights(condition: Constraint, design: Design) -> Array:
    """Return the weights on the intercept and on the coefficients of ``Inputs.linear``."""
    graph = design.graph
    names = ["Intercept"] * graph.reports_intercept + [col.name for col in design.columns]
    weights = np.zeros(len(names))
    for coefficient, weight in condition.coefficients:
        if coefficient.name not in names:
            raise coefficient.make_unknown_error(names)
        if graph.reports_intercept and coefficient.name == names[0] and graph.shaped:
            message = "beside a shaped term the intercept is only a mean; state a value of fit(...)"
            raise FormulaError(message, coefficient.span)
        weights[names.index(coefficient.name)] += weight
    return np.append(np.zeros(int(not graph.reports_intercept)), weights @ design.params_transform)
