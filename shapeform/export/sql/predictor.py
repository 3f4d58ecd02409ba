"""The prediction of a fit in SQL."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from sqlglot import exp

from shapeform.arrays import Array
from shapeform.data.dates import MISSING_LEVEL
from shapeform.data.design import Design, get_group_key
from shapeform.data.deviations import get_deviation_bases
from shapeform.data.effects import Effect
from shapeform.design.predictor import FittedTerm, Predictor
from shapeform.export.sql import functions
from shapeform.export.sql.expressions import ExpressionWriter
from shapeform.export.sql.linear import LinearWriter
from shapeform.export.sql.products import ProductWriter
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import (
    Sql,
    Value,
    cast,
    group_by_first,
    is_null,
    join_values,
    make_case,
    sum_values,
)
from shapeform.formula import TermSpec
from shapeform.formula.functions import unwrap_factor
from shapeform.formula.graph import Deviation, Product, Random
from shapeform.formula.nodes import Column, Node
from shapeform.losses.links import LOGIT, Link
from shapeform.losses.ordinal import Ordinal
from shapeform.terms.pooled import build_deviation_curves
from shapeform.terms.products import ProductFunction


def build_prediction(
    query: Query, design: Design, fit: Predictor, link: Link, average: bool
) -> Sql:
    """Return the inverse ``link`` of ``fit``. With ``average``, an unseen fixed effect is zero."""
    writer, graph = _Writer(query, design), design.graph
    summands: list[Value] = [fit.intercept, writer.linear.build_sum(fit.coefficients)]
    for term_index, fitted_term in fit.terms.items():
        term = graph.terms[term_index]
        assert isinstance(term, TermSpec)
        summands.append(writer.build_shaped(term, fitted_term))
    for factors, effect, values in zip(graph.effects, design.effects, fit.effects):
        summands.append(writer.build_effect(factors, effect, values, 0.0 if average else None))
    for random, effect, estimate in zip(graph.random.values(), design.random, fit.random):
        columns: list[Value] = [1, *writer.build_slope_columns(random)]
        for j, values in enumerate(estimate.coefficients.T):
            by_level = writer.build_random(random.product, effect, values)
            summands.append(by_level * columns[j] if j else by_level)
    eta = functions.clip_value(query, sum_values(summands), *fit.bounds)
    if design.offset:
        eta = eta + writer.require(writer.expressions.build_number(design.offset))
    for node in design.expressions:
        if tests := writer.expressions.find_masked_nulls(node):
            writer.require(make_case([(join_values(exp.Or, tests), None)], 1))
    is_missing = [is_null(column) for column in writer.required]
    guard = [(join_values(exp.Or, is_missing), None)] if is_missing else []
    return cast(make_case(guard, functions.apply_inverse_link(query, link, eta)), "double")


def build_class_columns(query: Query, loss: Ordinal, eta: Sql) -> tuple[Sql, list[Sql]]:
    """Return the mean under ``loss`` at ``eta``, and the probability of each of its classes."""
    eta = query.bind_value(eta)
    cumulative = [
        query.bind_value(functions.apply_inverse_link(query, LOGIT, eta - threshold))
        for threshold in loss.thresholds
    ]
    steps = [gap * value for gap, value in zip(np.diff(loss.support).tolist(), cumulative)]
    zero = 0.0 * cumulative[0]  # NULL where eta is
    differences = (low - high for low, high in pairwise([zero + 1.0, *cumulative, zero]))
    probabilities = dict(zip(loss.observed_labels, differences))
    mean = sum_values([loss.support[0], *steps])
    return mean, [probabilities.get(label, zero) for label in loss.classes.labels]


class _Writer:
    """``required`` has the values whose NULL makes the prediction NULL."""

    def __init__(self, query: Query, design: Design) -> None:
        self.query, self.design, self.expressions = query, design, ExpressionWriter(query, design)
        self.required: list[Sql] = []
        self.linear = LinearWriter(design, self.expressions, self.require)

    def require(self, value: Sql) -> Sql:
        self.required.append(self.query.bind_value(value))
        return self.required[-1]

    def build_shaped(self, term: TermSpec, fitted_term: FittedTerm) -> Sql:
        counts = term.level_counts or (0,) * len(term.covariates)
        x = [
            self.require(self._build_code(node) if count else self._build_covariate(node))
            for node, count in zip(term.covariates, counts)
        ]
        products, by_level = ProductWriter(self.query, x), []
        for function, constant in zip(fitted_term.functions, fitted_term.constants):
            if isinstance(function, ProductFunction):
                by_level.append(products.build_function(function) + constant)
            else:
                by_level.append(functions.build_function(self.query, function, x) + constant)
        if term.by is None:
            return by_level[0]
        codes = {
            level: code for code, level in enumerate(self.design.levels[get_group_key(term.by)])
        }
        return make_case(
            enumerate(by_level), of=self.require(self.expressions.build_lookup(term.by, codes))
        )

    def build_effect(
        self, factors: Product, effect: Effect, values: Array, new: float | None
    ) -> Sql:
        codes = np.unravel_index(effect.combinations, [len(levels) for levels in effect.levels])
        table = dict(zip(zip(*(code.tolist() for code in codes)), values))
        for node in factors[1:] if new is not None else ():  # an unseen first level skips these
            self.require(self.expressions.build_lookup(node, {}, 0))
        return self.require(cast(self._build_lookup(factors, effect.levels, table, new), "double"))

    def build_slope_columns(self, term: Random) -> list[Sql]:
        x = [self.require(self._build_covariate(node)) for node in term.slopes]
        if not isinstance(term, Deviation):
            return x
        bases = get_deviation_bases(self.design.graph, term, self.design.states)
        return [
            functions.build_curve(build_deviation_curves([basis], unit)[0], values)
            for basis, values in zip(bases, x)
            for unit in np.eye(basis.size)
        ]

    def build_random(self, factors: Product, effect: Effect, values: Array) -> Sql:
        result = self.build_effect(factors, effect, values, 0.0)
        tests = self._build_unseen_missing_tests(factors)
        return (
            result * self.require(make_case([(join_values(exp.Or, tests), 0)], 1))
            if tests
            else result
        )

    def _build_unseen_missing_tests(self, factors: Product) -> list[Sql]:
        """A missing value in a filled column that was complete in training is an unseen level."""
        fills = self.design.fills
        filled = [
            n for n in map(unwrap_factor, factors) if isinstance(n, Column) and n.name in fills
        ]
        return [
            self.expressions.is_missing(n) for n in filled if fills[n.name].level != MISSING_LEVEL
        ]

    def _build_code(self, node: Node) -> Sql:
        """Return the level code of the factor covariate ``node``, or -1 at an unseen level."""
        codes = {level: code for code, level in enumerate(self.design.get_covariate_levels(node))}
        unseen = [(test, -1) for test in self._build_unseen_missing_tests((node,))]
        return cast(make_case(unseen, self.expressions.build_lookup(node, codes, -1)), "double")

    def _build_lookup(
        self,
        factors: Sequence[Node],
        levels: Sequence[list],
        table: Mapping[tuple[int, ...], float],
        new: float | None,
    ) -> Value:
        if not factors:
            return table[()]
        values = {
            levels[0][code]: self._build_lookup(factors[1:], levels[1:], subtable, new)
            for code, subtable in group_by_first(table).items()
        }
        return self.expressions.build_lookup(factors[0], values, new)

    def _build_covariate(self, node: Node) -> Sql:
        if order := self.design.get_type(node).order:
            ranks = {level: rank for rank, level in enumerate(order)}
            return cast(self.expressions.build_lookup(node, ranks, factor=False), "double")
        return self.expressions.build_number(node)
