"""The other terms that read a plotted covariate's column, as ``(x >= 0)`` does beside ``spline(x)``.

A plot of the prediction evaluates them along the axis, where it fixes all others at their means.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data import factors, linear
from shapeform.data.dates import MISSING_LEVEL
from shapeform.data.design import get_group_key
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table, Values
from shapeform.data.inversion import invert_expression
from shapeform.formula import TermSpec
from shapeform.formula.functions import get_input_columns, unwrap_factor
from shapeform.formula.nodes import Column, Node
from shapeform.inference.inverse_prediction import get_typical_value
from shapeform.results.analysis import FitState, get_linear_means, require_training_data


@dataclass(frozen=True)
class DependentTerms:
    """The terms of a fit but the plotted one, which has the index ``term_index`` in the formula."""

    state: FitState
    term_index: int

    def get_reference_values(self, axis_columns: set[str], given: set[str]) -> dict[str, Values]:
        """One value for each column, not ``given``, that shares a term with the ``axis_columns``."""
        groups = [*self._linear_inputs.values(), *self._shaped_inputs.values()]
        names = {name for group in groups if group & axis_columns for name in group}
        return {name: self._get_reference_value(name) for name in sorted(names - given)}

    def get_level_column(self, node: Node, key: str, code: int) -> dict[str, Values]:
        """The column under a factor at one of ``design.levels[key]``, if the factor is a column."""
        design, column = self.state.design, unwrap_factor(node)
        if not isinstance(column, Column):
            return {}
        level = design.levels[key][code]
        if level == MISSING_LEVEL and column.name in design.fills:
            return {column.name: np.r_[np.nan]}
        value = design.get_type(column).encode_value(level)
        return {column.name: pd.Categorical([value]) if isinstance(value, str) else np.r_[value]}

    def evaluate(self, columns: Mapping[str, Values], row_count: int) -> tuple[Array, Array]:
        """The sum of the centered terms that ``columns`` determine, and its model matrix."""
        design, predictor, cov = self.state.design, self.state.predictor, self.state.covariance
        basis, indices = cov.basis, np.arange(row_count)
        broadcast = {name: values[indices % len(values)] for name, values in columns.items()}
        table = Table(broadcast, pd.RangeIndex(row_count), design.types)
        evaluator = Evaluator(table, design.states, design.fills)
        effects, features = np.zeros(row_count), np.zeros((row_count, basis.column_count))
        if subset := [i for i, names in self._linear_inputs.items() if names <= set(columns)]:
            matrix = self._build_linear_columns(subset, evaluator)
            effects += (matrix - get_linear_means(self.state)[subset]) @ predictor.coefficients[
                subset
            ]
            positions = np.add(subset, int(basis.intercept))
            centered = matrix - cov.means[positions]
            features[:, positions] = centered * ~np.isin(subset, basis.fixed_at_zero)
        for index, names in self._shaped_inputs.items():
            if names <= set(columns):
                x, codes = self._evaluate_covariates(index, evaluator)
                effects += predictor.terms[index](x, codes)
                features += basis.build_term_matrix(index, x, codes) - cov.means * (
                    basis.term_indices == index
                )
        return effects, features

    @property
    def _linear_inputs(self) -> dict[int, set[str]]:
        """The names of the data columns under each linear column."""
        nodes = linear.get_linear_factors(self.state.design.graph)
        return {
            index: {
                source.name
                for text, _ in column.components
                for source in get_input_columns(nodes[text])
            }
            for index, column in enumerate(self.state.design.columns)
        }

    @property
    def _shaped_inputs(self) -> dict[int, set[str]]:
        return {
            index: {source.name for source in get_input_columns(*term.expressions)}
            for index, term in enumerate(self.state.design.graph.terms)
            if isinstance(term, TermSpec) and index != self.term_index
        }

    def _build_linear_columns(self, subset: list[int], evaluator: Evaluator) -> Array:
        design, table = self.state.design, evaluator.table
        columns = tuple(design.columns[index] for index in subset)
        nodes, values = linear.get_linear_factors(design.graph), {}
        for text in {text for column in columns for text, _ in column.components}:
            if text in design.levels:
                level_index = factors.LevelIndex(design.levels[text])
                values[text] = evaluator.encode_factor(nodes[text], level_index, "nan")
            else:
                values[text] = evaluator.evaluate_numeric(nodes[text])
        matrix = linear.MatrixBuilder(columns).build_matrix(values, len(table))
        restatement = design.reparameterization
        variables = frozenset(
            node
            for node in restatement.variables
            if all(source.name in table.columns for source in get_input_columns(node))
        )
        polynomials = {
            position: restatement.polynomials[index]
            for position, index in enumerate(subset)
            if index in restatement.polynomials
        }
        restatement = replace(restatement, variables=variables, polynomials=polynomials)
        restatement.apply(matrix, values, evaluator)
        return matrix

    def _evaluate_covariates(self, index: int, evaluator: Evaluator) -> tuple[Array, Array | None]:
        design = self.state.design
        graph = replace(design.graph, terms=(design.graph.terms[index],), effects=())
        single = replace(design, graph=graph, columns=(), offset=None, effects=(), random=())
        evaluated = single.evaluate(evaluator, "nan")
        return evaluated.covariates[0], evaluated.groups.get(0)

    def _get_reference_value(self, name: str) -> Values:
        """A factor's first level, a shaped covariate's median or a linear term's mean.

        A saved model has those. Any other column takes its median from the training rows.
        """
        state, design = self.state, self.state.design
        nodes = linear.get_linear_factors(design.graph)
        keyed = {text: node for text, node in nodes.items() if text in design.levels}
        keyed |= {get_group_key(term.by): term.by for term in design.graph.shaped if term.by}
        candidates = [self.get_level_column(node, key, 0) for key, node in keyed.items()]
        for index, extent in state.support.term_supports.items():
            medians = extent.quantiles[[len(extent.quantiles) // 2]].T
            for node, median in zip(design.graph.terms[index].expressions, medians):
                candidates.append(invert_expression(design, node, median))
        for index, (column, mean) in enumerate(zip(design.columns, get_linear_means(state))):
            (text, _), *others = column.components
            has_mean = (
                state.covariance.basis.intercept
                and index not in state.covariance.basis.fixed_at_zero
            )
            restated = index in design.reparameterization.polynomials
            if has_mean and not (others or restated or text in design.levels):
                candidates.append(invert_expression(design, nodes[text], np.r_[mean]))
        for candidate in candidates:
            if name in candidate:
                return candidate[name]
        analysis = require_training_data(
            state, f"a plot of the prediction at a typical value of {name}"
        )
        return get_typical_value(analysis.sample.table.columns[name])
