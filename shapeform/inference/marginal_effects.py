"""Slopes, elasticities and contrasts of the prediction with respect to the data's own columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from shapeform.arrays import TINY, Array, Matrix
from shapeform.data.design import Design, Inputs
from shapeform.data.expressions import Evaluator
from shapeform.data.frames import Table
from shapeform.data.imputation import is_missing_indicator
from shapeform.design.model_matrix import sum_scaled_rows
from shapeform.design.predictor import Predictor
from shapeform.errors import ConfigError, check_choice
from shapeform.formula import Random, TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node
from shapeform.inference.boundary import CovariateRanges
from shapeform.inference.covariance.absorbed_effects import AbsorbedEffectVariance
from shapeform.inference.covariance.coefficients import CoefficientCovariance
from shapeform.inference.covariance.random_contrasts import RandomContrasts
from shapeform.inference.perturbations import Perturbation, iter_perturbations, make_constant_column

_CHUNK_ROWS = 20_000  # rows per chunk
KINDS = ("slope", "elasticity", "contrast")

# Maps the linear predictor to the reported scale, and returns the derivative too.
Scale = Callable[[Array], tuple[Array, Array]]


@dataclass(frozen=True)
class MarginalEffects:
    """Marginal effects on the training ``table``, with delta-method standard errors.

    ``scale`` is the reported scale, and ``log_scale`` that of elasticities. ``shaped`` has the
    terms as fitted. ``get_random_effect_variance`` is needed only on a nonlinear scale. New rows
    take the fixed and random effects whose columns are all among the ``specified_columns``.
    """

    design: Design
    predictor: Predictor
    covariance: CoefficientCovariance
    table: Table
    weights: Array
    effect_codes: Array
    random_codes: Array
    scale: Scale
    log_scale: Scale
    flag_extrapolated: Callable[[Inputs, Inputs], Array]
    shaped: Sequence[TermSpec]
    get_random_effect_variance: Callable[[], AbsorbedEffectVariance]
    specified_columns: frozenset[str] = frozenset()
    is_link_scale: bool = False

    def tabulate(
        self, wrt: Any, kind: str, at: Any, groups: pd.Series | None, average: bool, alpha: float
    ) -> pd.DataFrame:
        """Return effects of ``kind`` for the columns ``wrt`` at each setting of ``at``, with
        intervals of coverage ``1 - alpha``: by row, or if ``average`` by ``groups``.
        """
        check_choice("kind", kind, KINDS)
        parts = []
        iter_changes = partial(iter_perturbations, self.design, self.shaped, self.table)
        for setting, table in self.expand_settings(at, self.table):
            effects = self._recode_random_effects(table) if setting else self
            row_flags = np.zeros(len(table), dtype=bool)  # no training row extrapolates
            if setting:
                row_flags = self._flag_rows(self.build_inputs(table))
            for name, endpoints in self._resolve_wrt(wrt).items():
                low_flags = None  # the contrasts of a column share their low value
                for change in iter_changes(table, name, kind, endpoints):
                    observed = ~pd.isna(change.low)  # a missing value cannot be moved
                    averaging, index = (
                        self._build_averaging(groups, observed) if average else (None, table.index)
                    )
                    pair, flags = effects._build_pair(table, change), row_flags
                    effect, gradient, eta, se = effects._compare_inputs(pair, change, averaging)
                    if not change.is_derivative:  # which is evaluated at the row itself
                        if low_flags is None:
                            low_flags = self._flag_rows(pair[1])
                        flags = low_flags | self._flag_rows(pair[0])
                    labels: dict[str, Any] = {"wrt": name, "kind": change.kind}
                    labels |= {f"at {column}": value for column, value in setting.items()}
                    if averaging is not None:
                        flags = averaging @ flags
                        labels |= {} if groups is None else {f"by {groups.name}": np.asarray(index)}
                    has_value = observed if averaging is None else averaging @ observed > 0
                    estimates = self._build_estimates(effect, gradient, eta, se, has_value, alpha)
                    parts.append(pd.DataFrame(labels | estimates | {"extrapolated": flags}, index))
        return pd.concat(parts, ignore_index=average)

    def compute_effects(
        self, table: Table, change: Perturbation, averaging: Matrix | None = None
    ) -> tuple[Array, Matrix, Array, Array]:
        """Return the effect of ``change`` on each row of ``table``, its gradient in the
        coefficients, the fit along that gradient, and the standard error from absorbed effects.

        The last is nonzero only on a nonlinear scale. ``averaging`` ``(group_count, row_count)``
        turns all four into group means.
        """
        return self._compare_inputs(self._build_pair(table, change), change, averaging)

    def _build_pair(self, table: Table, change: Perturbation) -> tuple[Inputs, ...]:
        """Return the inputs of ``table`` at the high and at the low value of ``change``."""
        pair = tuple(
            self.build_inputs(Table(table.columns | {change.column: values}, table.index))
            for values in (change.high, change.low)
        )
        return self._ranges.shift_inside(*pair) if change.is_derivative else pair

    def _compare_inputs(
        self, pair: Sequence[Inputs], change: Perturbation, averaging: Matrix | None
    ) -> tuple[Array, Matrix, Array, Array]:
        """Return `compute_effects` of ``change``, given its ``pair`` of inputs."""
        scale = self.log_scale if change.kind == "elasticity" else self.scale
        row_count, basis = len(pair[0].offset), self.covariance.basis
        scales, predictions, effect, eta = [], [], np.zeros(row_count), np.zeros(row_count)
        for perturbed, multiplier in zip(pair, (change.multiplier, -change.multiplier)):
            predicted = self.predictor(perturbed)
            offset = perturbed.offset + self.predictor.sum_random_effects(perturbed)
            value, slope = scale(predicted)
            effect = effect + value * multiplier
            eta = eta + (predicted - offset) * slope * multiplier
            scales.append(slope * multiplier)
            predictions.append(predicted)
        if averaging is None:
            averaging = sparse.eye_array(row_count, format="csr")
            gradient = sum_scaled_rows(map(basis.build_model_matrix, pair), scales)
        else:
            chunks = (slice(i, i + _CHUNK_ROWS) for i in range(0, row_count, _CHUNK_ROWS))
            parts = [
                basis.sum_paired_rows(
                    averaging[:, rows], [p.take(rows) for p in pair], [s[rows] for s in scales]
                )
                for rows in chunks
            ]
            gradient = np.sum(parts, axis=0)
        errors = self._separate_effects(gradient, averaging @ eta, pair, scales, averaging)
        thresholds = self.covariance.thresholds
        if thresholds and (change.kind == "elasticity" or not self.is_link_scale):
            loadings = sum(
                thresholds.build_loadings(predicted, averaging @ sparse.diags_array(slopes))
                for predicted, slopes in zip(predictions, scales)
            )
            errors = thresholds.split_contrasts(*errors, np.asarray(loadings))
        return averaging @ effect, *errors

    def _separate_effects(
        self,
        gradient: Matrix,
        eta: Array,
        pair: Sequence[Inputs],
        scales: Sequence[Array],
        averaging: Matrix,
    ) -> tuple[Matrix, Array, Array]:
        """Apply `separate_absorbed_effects` to the sum of the ``pair`` times its ``scales``."""
        loadings = scales[0] + scales[1]
        if not (loadings.any() or pair[0].slopes):
            return gradient, eta, np.zeros(len(eta))
        averaged = averaging @ sparse.diags_array(loadings)
        if not pair[0].slopes:
            return self.separate_absorbed_effects(gradient, eta, pair[1], averaged)
        random, fixed_errors = self._random_contrasts, np.zeros(len(eta))
        dummies = averaged @ random.build_dummies(pair[1])
        if self.covariance.levels:  # these absorb the random effects' part
            gradient, eta, fixed_errors = self.separate_absorbed_effects(
                gradient, eta, pair[1], averaged
            )
            dummies = 0 * dummies
        slope_loadings = averaging @ sparse.diags_array(scales[0])
        gradient, eta, errors = random.separate_slopes(gradient, eta, dummies, pair, slope_loadings)
        return gradient, eta, np.hypot(errors, fixed_errors)

    def separate_absorbed_effects(
        self, gradient: Matrix, eta: Array, inputs: Inputs, loadings: Matrix
    ) -> tuple[Matrix, Array, Array]:
        """Separate the absorbed effects of ``inputs`` from linear functionals of the fit.

        ``gradient`` is ``(count, column_count)``, ``eta`` is ``(count,)`` and ``loadings`` is
        ``(count, row_count)``. Return the adjusted first two, and the effects' standard errors.
        """
        if variance := self.covariance.levels:
            dummies = variance.build_dummies(inputs.effects)
        elif (inputs.random >= 0).any():
            variance = self._random_contrasts.variance
            dummies = self._random_contrasts.build_dummies(inputs)
        else:
            return gradient, eta, np.zeros(len(eta))
        return variance.split_contrasts(gradient, eta, sparse.csr_array(loadings @ dummies))

    @cached_property
    def _random_contrasts(self) -> RandomContrasts:
        return RandomContrasts(self.predictor, self.covariance, self.get_random_effect_variance())

    @cached_property
    def _design_without_effects(self) -> Design:
        return replace(self.design, effects=())  # cached, since it indexes every factor's levels

    def build_inputs(self, table: Table) -> Inputs:
        """Encode ``table``. Training rows keep their fixed and random effects under any change.

        Other rows have no effects, but for those of the ``specified_columns`` and those that say
        whether a value is missing.
        """
        design, graph = self._design_without_effects, self.design.graph
        if table.index is self.table.index:
            inputs = replace(design, random=()).build_inputs(table)
            return replace(inputs, effects=self.effect_codes, random=self.random_codes)
        inputs = design.build_inputs(table)
        flags = [
            is_missing_indicator(term) or self._is_specified(term.product)
            for term in graph.random.values()
        ]
        inputs = replace(inputs, random=np.asarray(np.where(flags, inputs.random, -1)))
        if not any(map(self._is_specified, graph.effects)):
            return inputs
        evaluator = Evaluator(replace(table, types=design.types), design.states, design.fills)
        codes = np.full((len(table), len(graph.effects)), -1)
        for index, (effect, nodes) in enumerate(zip(self.design.effects, graph.effects)):
            if self._is_specified(nodes):
                codes[:, index] = effect.encode(nodes, evaluator, "raise")
        return replace(inputs, effects=codes)

    def _is_specified(self, nodes: Sequence[Node]) -> bool:
        return all(column.name in self.specified_columns for column in get_input_columns(*nodes))

    @cached_property
    def _ranges(self) -> CovariateRanges:
        return CovariateRanges.from_inputs(self._training_inputs, self.design.graph)

    @cached_property
    def _training_inputs(self) -> Inputs:
        return self.build_inputs(self.table)

    def _flag_rows(self, inputs: Inputs) -> Array:
        """Return whether each training row is extrapolated after its change to ``inputs``."""
        return self.flag_extrapolated(inputs, self._training_inputs)

    def _recode_random_effects(self, table: Table) -> "MarginalEffects":
        """Return a copy whose rows have the random-effect levels that they have in ``table``."""
        return replace(
            self, random_codes=replace(self.design, effects=()).build_inputs(table).random
        )

    def _build_averaging(self, groups: pd.Series | None, observed: Array) -> tuple[Matrix, Any]:
        """Return the matrix of weighted group means over ``observed`` rows, and the labels."""
        codes, labels = pd.factorize(
            np.zeros(len(self.table)) if groups is None else groups,
            sort=True,
            use_na_sentinel=False,
        )
        weights = self.weights * observed
        normalized = weights / np.maximum(np.bincount(codes, weights), TINY)[codes]
        return sparse.csr_array((normalized, (codes, np.arange(len(codes))))), labels

    def _build_estimates(
        self, effect: Array, gradient: Matrix, eta: Array, se: Array, has_value: Array, alpha: float
    ) -> dict[str, Any]:
        covariance = self.covariance
        identified = covariance.is_identified(gradient)
        effect = np.where(identified & has_value & np.isfinite(effect), effect, np.nan)
        errors = np.where(
            np.isnan(effect), np.nan, np.hypot(covariance.compute_se(gradient, eta), se)
        )
        margin = (
            covariance.compute_critical_values(alpha, covariance.compute_df(gradient, se)) * errors
        )
        notes = np.select(
            [~has_value, ~identified, np.isnan(effect), np.isnan(errors)],
            [
                "the covariate is missing",
                "not identified",
                "undefined where the prediction is not positive",
                "too few rows nearby for an interval",
            ],
            "",
        )
        columns = {"effect": effect, "std_err": errors}
        columns |= {"ci_lower": effect - margin, "ci_upper": effect + margin}
        if covariance.basis.bases:
            bias = eta - gradient @ covariance.coefficients
            columns["spline_effect"] = np.where(np.isnan(errors), np.nan, effect - bias)
            spline_se = np.hypot(covariance.compute_se(gradient, eta - bias), se)
            columns["spline_std_err"] = np.where(np.isnan(errors), np.nan, spline_se)
        return columns | {"note": notes}

    def _resolve_wrt(self, wrt: Any) -> dict[str, Any]:
        graph = self.design.graph
        groups = (t.slopes if isinstance(t, Random) else t.expressions for t in graph.terms)
        names = [column.name for column in get_input_columns(*chain.from_iterable(groups))]
        if self.design.offset:
            names += [c.name for c in get_input_columns(self.design.offset) if c.name not in names]
        if wrt is None:
            wrt = names
        elif isinstance(wrt, str):
            wrt = [wrt]
        if not len(wrt):
            raise ConfigError("there is no covariate to take an effect of")
        for name in wrt:
            check_choice("covariate", name, names)
        return dict(wrt) if isinstance(wrt, Mapping) else dict.fromkeys(wrt)

    def expand_settings(self, at: Any, table: Table) -> Iterator[tuple[dict[str, Any], Table]]:
        """Yield each combination of the values in ``at``, and ``table`` set to those values."""
        if at is not None and not isinstance(at, Mapping):
            raise ConfigError("at must map columns to values, as in at={'age': [30, 50]}")
        grids = {name: [v] if np.ndim(v) == 0 else list(v) for name, v in (at or {}).items()}
        for name, grid in grids.items():
            check_choice(
                "covariate", name, [column.name for column in self.design.required_columns]
            )
            if not grid:
                raise ConfigError(f"at has no value for {name}")
        for values in product(*grids.values()):
            encoded = {n: self.design.get_type(n).encode_value(v, n) for n, v in zip(grids, values)}
            filled = {
                name: make_constant_column(value, len(table)) for name, value in encoded.items()
            }
            setting = {n: self.design.get_type(n).decode_values([v])[0] for n, v in encoded.items()}
            yield setting, Table(table.columns | filled, table.index)
