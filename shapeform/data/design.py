"""Evaluate the right-hand side as arrays, identically for training rows and new rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from shapeform.arrays import Array, Matrix, has_negative
from shapeform.data import covariate_factors, factors, linear, missing_values, powers, transforms
from shapeform.data.dates import ColumnType
from shapeform.data.deviations import get_deviation_bases, learn_deviation_state
from shapeform.data.effects import Effect, check_random, check_size
from shapeform.data.encoders import DefaultCodes, Encoders, FactorEncoder
from shapeform.data.encoders import get_group_key as get_group_key
from shapeform.data.expressions import Evaluator, States
from shapeform.data.frames import Table, Types, as_frame, infer_type, select_columns
from shapeform.data.imputation import Fills
from shapeform.data.linear import Levels, LinearColumn
from shapeform.data.records import RecordReader, parse_records
from shapeform.formula import ModelGraph
from shapeform.formula.functions import get_input_columns, parse_options
from shapeform.formula.graph import Deviation
from shapeform.formula.nodes import Call, Column, Node


@dataclass(frozen=True)
class Inputs:
    """The evaluated right-hand side. ``covariates`` and ``groups`` are keyed by term index.

    ``linear`` is ``(row_count, column_count)``, each of ``covariates`` is
    ``(row_count, covariate_count)``, ``groups`` has the codes of ``by=``, and ``is_known`` is false
    at unseen levels. ``effects`` and ``random`` are level codes ``(row_count, factor_count)``.
    A factor covariate holds its level codes as floats, and -1 at an unseen level. ``slopes`` has the
    covariates ``(row_count, slope_count)`` of random slopes, keyed by their column of ``random``.
    """

    linear: Array
    covariates: dict[int, Array]
    groups: dict[int, Array]
    offset: Array
    is_known: Array
    effects: Array
    random: Array
    slopes: dict[int, Array] = field(default_factory=dict)

    @classmethod
    def from_covariates(
        cls, row_count: int, width: int, covariates: dict[int, Array], groups: dict[int, Array]
    ) -> "Inputs":
        """Return inputs that are zero outside the shaped terms, with ``width`` linear columns."""
        zeros, no_codes = np.zeros(row_count), np.zeros((row_count, 0), dtype=int)
        matrix = np.zeros((row_count, width))
        return cls(matrix, covariates, groups, zeros, zeros == 0, no_codes, no_codes.copy())

    def take(self, rows: Array | slice) -> "Inputs":
        """Return the subset ``rows``, given as a mask, as indices or as a slice."""
        return Inputs(
            self.linear[rows],
            {index: values[rows] for index, values in self.covariates.items()},
            {index: codes[rows] for index, codes in self.groups.items()},
            self.offset[rows],
            self.is_known[rows],
            self.effects[rows],
            self.random[rows],
            {index: values[rows] for index, values in self.slopes.items()},
        )


@dataclass(frozen=True)
class Design:
    """The state learned from the training rows: linear ``columns``, factor ``levels``, transform
    ``states``, fixed ``effects``, ``random`` effects and imputed ``fills``.

    ``types`` has each column's type. It is empty in a model that release 0.1.0 saved.
    """

    graph: ModelGraph
    columns: tuple[LinearColumn, ...]
    levels: Levels
    states: States
    offset: Node | None
    effects: tuple[Effect, ...]
    types: Types = field(default_factory=dict)
    random: tuple[Effect, ...] = ()
    fills: Fills = field(default_factory=dict)

    @classmethod
    def from_training(
        cls, graph: ModelGraph, evaluator: Evaluator, offset: Node | None
    ) -> "Design":
        """Learn the design of ``graph`` and ``offset`` from the training rows in ``evaluator``."""
        columns, levels = linear.learn_columns(graph, evaluator)
        powers.learn_origins(graph, columns, levels, evaluator)
        for term in graph.shaped:
            for node in term.covariates:
                evaluator.check_levels_listed(node)
            levels |= covariate_factors.learn_levels(term, evaluator)
            if term.by:
                levels[get_group_key(term.by)] = factors.learn_levels(
                    evaluator.evaluate_factor(term.by)
                )
        effects = tuple(Effect.from_training(product, evaluator) for product in graph.effects)
        check_size(effects)
        random = tuple(
            Effect.from_training(term.product, evaluator) for term in graph.random.values()
        )
        check_random(graph.random.values(), random, effects)
        types, states, fills = evaluator.table.types, evaluator.states, evaluator.fills
        graph = covariate_factors.with_level_counts(graph, levels)
        return cls(graph, columns, levels, states, offset, effects, types, random, fills)

    def read_table(self, data: Any) -> Table:
        """Return the columns of the user's ``data`` that a prediction needs."""
        if (records := parse_records(data)) is not None:
            return self._record_reader.read_table(records)
        return select_columns(as_frame(data), self.required_columns, self.types)

    def get_type(self, source: Node | str) -> ColumnType:
        """Return the training type of ``source``, an expression or a column name."""
        return infer_type(Column(source) if isinstance(source, str) else source, self.types)

    def get_covariate_levels(self, node: Node) -> list[factors.Level]:
        """Return the levels by code of the covariate ``node``; none unless it is a factor.

        An ordered factor's codes are its ranks.
        """
        levels = self.levels.get(covariate_factors.get_levels_key(node))
        return levels or list(self.get_type(node).order)

    def find_missing(self, table: Table) -> missing_values.MissingMasks:
        """Return the masks, by column of ``table``, of missing values that are not imputed."""
        missing = missing_values.find_missing(table, self._unimputed_expressions)
        return {name: mask for name, mask in missing.items() if name not in self.fills}

    def find_modal_codes(self, table: Table) -> DefaultCodes:
        """Return the code of the most frequent level in the training ``table`` of each factor
        whose unseen levels have no prediction: linear factors, ``by=`` and ordered covariates.
        """
        evaluator = Evaluator(table, self.states, self.fills)
        return {
            factor.key: int(np.bincount(factor.encode(evaluator, "raise")).argmax())
            for factor in self._encoders.list_factors()
            if not factor.is_shrunk
        }

    def build_inputs(
        self, table: Table, unseen: str = "raise", default_codes: DefaultCodes | None = None
    ) -> Inputs:
        """Evaluate the right-hand side on a complete ``table``; see `evaluate` for the rest."""
        evaluator = Evaluator(
            Table(table.columns, table.index, self.types), self.states, self.fills
        )
        return self.evaluate(evaluator, unseen, default_codes)

    def evaluate(
        self, evaluator: Evaluator, unseen: str = "raise", default_codes: DefaultCodes | None = None
    ) -> Inputs:
        """Evaluate the right-hand side with ``evaluator``. ``unseen`` is raise, nan or average.

        ``default_codes``, from `find_modal_codes`, replace unseen levels, with a warning.
        """
        table, encoders = evaluator.table, self._encoders
        is_known = np.ones(len(table), dtype=bool)
        # Only a fixed effect has an average level.
        policy = "nan" if unseen == "nan" or default_codes else "raise"

        def encode(factor: FactorEncoder) -> Array:
            codes = factor.encode(evaluator, policy)
            if factor.is_shrunk or not has_negative(codes):
                return codes
            if default_codes:
                return factor.replace_unseen(codes, default_codes[factor.key])
            is_known[codes < 0] = False
            return codes

        def evaluate_covariate(source: Node | FactorEncoder) -> Array:
            if isinstance(source, FactorEncoder):
                return encode(source)
            evaluator.check_ordered(source)
            return evaluator.evaluate_finite(source)

        values = {
            text: encode(source)
            if isinstance(source, FactorEncoder)
            else evaluator.evaluate_finite(source)
            for text, source in encoders.linear.items()
        }
        covariates = {
            index: np.array(list(map(evaluate_covariate, sources)), dtype=float).T
            for index, sources in encoders.covariates.items()
        }
        groups = {index: encode(factor) for index, factor in encoders.groups.items()}
        offset = evaluator.evaluate_finite(self.offset) if self.offset else np.zeros(len(table))
        matrix = self._matrix_builder.build_matrix(values, len(table))
        self.reparameterization.apply(matrix, values, evaluator)
        effects = np.empty((len(table), len(self.effects)), dtype=int)
        for index, (effect, product) in enumerate(zip(self.effects, self.graph.effects)):
            effects[:, index] = effect.encode(product, evaluator, unseen)
            is_known[effects[:, index] < 0] &= unseen == "average"
        random = np.empty((len(table), len(self.random)), dtype=int)
        for index, (effect, random_term) in enumerate(zip(self.random, self.graph.random.values())):
            random[:, index] = effect.encode(
                random_term.product, evaluator, "average", imputes_mode=False
            )
        slopes = self._evaluate_slopes(evaluator, covariates)
        return Inputs(matrix, covariates, groups, offset, is_known, effects, random, slopes)

    def _evaluate_slopes(
        self, evaluator: Evaluator, covariates: dict[int, Array]
    ) -> dict[int, Array]:
        slopes = {}
        for index, term in enumerate(self.graph.random.values()):
            if isinstance(term, Deviation):
                for i, pooled in self.graph.get_pooled_terms(term).items():
                    if pooled.label not in self.states:  # learned on first use, as by a transform
                        self.states[pooled.label] = learn_deviation_state(pooled, covariates[i])
                bases = get_deviation_bases(self.graph, term, self.states)
                slopes[index] = np.hstack([basis.evaluate_columns(covariates) for basis in bases])
            elif term.slopes:
                slopes[index] = np.column_stack(list(map(evaluator.evaluate_finite, term.slopes)))
        return slopes

    def verify(self) -> None:
        """Raise unless the learned state, which may come from a file, matches the formula."""
        factor_nodes, widths = linear.get_linear_factors(self.graph), {}
        nodes = self.expressions
        for node in nodes:  # the list grows as the loop runs
            nodes += node.children
            if isinstance(node, Call) and node.function in transforms.NAMES:
                if not self.states[str(node)]:
                    raise ValueError(f"{node} has learned nothing")
                values = transforms.apply(
                    node, np.arange(3.0), parse_options(node), self.states[str(node)]
                )
                widths[str(node)] = values.shape[1] if values.ndim > 1 else 1
        for text, index in (index for column in self.columns for index in column.components):
            width = len(self.levels[text]) if text in self.levels else widths.get(text, 1)
            if text not in factor_nodes or not 0 <= index < width:
                raise ValueError(f"the formula has no column {index} of {text}")

    @property
    def params_transform(self) -> Matrix:
        """The matrix from the reported intercept and the internal coefficients to ``params``."""
        transform = self.reparameterization.params_transform
        return transform if self.graph.reports_intercept else transform[1:, 1:]

    @cached_property
    def reparameterization(self) -> powers.Reparameterization:
        return powers.reparameterize(self.graph, self.columns, self.levels, self.states)

    @cached_property
    def _encoders(self) -> Encoders:
        return Encoders.from_graph(self.graph, self.levels, self.types)

    @cached_property
    def _matrix_builder(self) -> linear.MatrixBuilder:
        return linear.MatrixBuilder(self.columns)

    @cached_property
    def _record_reader(self) -> RecordReader:
        pairs = [(factor.node, factor.index.levels) for factor in self._encoders.list_factors()]
        for effect, product in zip(self.effects + self.random, self.graph.effect_products):
            pairs += zip(product, effect.levels)
        levels: dict[str, list[factors.Level]] = {}
        for node, node_levels in pairs:
            for column in get_input_columns(node):
                levels.setdefault(column.name, []).extend(node_levels)
        return RecordReader(self.required_columns, self.types, levels)

    @cached_property
    def _unimputed_expressions(self) -> list[Node]:
        """The expressions that read a column without a fill."""
        return [
            node
            for node in self.expressions
            if any(column.name not in self.fills for column in get_input_columns(node))
        ]

    @cached_property
    def required_columns(self) -> list[Column]:
        """The columns that a prediction needs."""
        return get_input_columns(*self.expressions)

    @property
    def expressions(self) -> list[Node]:
        """The expressions of the right-hand side, and the offset."""
        return self.graph.expressions + ([self.offset] if self.offset else [])
