"""Summarize the support of the training data, without storing rows, to flag ``extrapolated``."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.design.predictor import FittedTerm
from shapeform.diagnostics.covariate_region import CovariateRegion
from shapeform.diagnostics.mahalanobis_envelope import MahalanobisEnvelope
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula.cycles import get_periods

_PROBABILITIES = np.linspace(0, 1, 21)
_RANGE_RTOL = 1e-12  # re-evaluating a basis such as poly() adds rounding errors
_OVERSHOOT = 0.1  # allowed excess, as a fraction of a term's training range
_PREDICTION_RTOL = 1e-9  # of the largest prediction: a constant term's apparent range


@dataclass(frozen=True)
class TermSupport:
    """The training support of one ``fitted_term``, with one of ``regions`` per level.

    ``heights`` holds the lower and upper limits of its values. ``quantiles`` is
    ``(probability_count, covariate_count)``, at evenly spaced probabilities from 0 to 1.
    """

    fitted_term: FittedTerm
    regions: tuple[CovariateRegion, ...]
    heights: Array
    quantiles: Array

    @classmethod
    def from_covariates(
        cls, term: FittedTerm, x: Array, codes: Array | None, atol: float, spec: TermSpec
    ) -> "TermSupport":
        levels = [x] if codes is None else [x[codes == code] for code in range(codes.max() + 1)]
        values = term(x, codes)
        margin = _OVERSHOOT * np.ptp(values) + atol
        limits = np.array([values.min() - margin, values.max() + margin])
        quantiles = np.quantile(x, _PROBABILITIES, axis=0, method="nearest")
        for q, column in zip(quantiles.T, x.T):
            interior = column[(column > q[0]) & (column < q[-1])]
            if len(interior) and len(np.unique(q)) == 2:
                # Two distinct quantiles must imply a binary covariate, so insert a third value.
                q[np.searchsorted(q, q[-1]).clip(1, len(q) - 2)] = np.median(interior)
        closed = (_close_cycles(rows, get_periods(spec.covariates)) for rows in levels)
        regions = tuple(CovariateRegion.from_covariates(v, _find_nominal(spec)) for v in closed)
        quantiles[0] = np.min([region.low for region in regions], axis=0)
        quantiles[-1] = np.max([region.high for region in regions], axis=0)
        return cls(term, regions, limits, quantiles)

    def is_outside(
        self,
        x: Array,
        level: int,
        axes: Sequence[int] | None = None,
        is_changed: Array | None = None,
    ) -> Array:
        """Return whether each row of ``x`` is extrapolated at ``level``. ``axes`` and
        ``is_changed`` are as in `CovariateRegion.is_outside`.
        """
        values = self.fitted_term(x, np.full(len(x), level))
        out_of_range = (values < self.heights[0]) | (values > self.heights[1])
        return np.asarray(out_of_range | self.regions[level].is_outside(x, axes, is_changed))


@dataclass(frozen=True)
class TrainingSupport:
    """The linear columns' range ``low`` to ``high``, ``term_supports`` and their joint
    ``envelope``.
    """

    low: Array
    high: Array
    term_supports: dict[int, TermSupport]
    envelope: MahalanobisEnvelope | None

    @classmethod
    def from_inputs(
        cls, inputs: Inputs, graph: ModelGraph, terms: dict[int, FittedTerm], fitted: Array
    ) -> "TrainingSupport":
        """Summarize training ``inputs``, given the fitted ``terms`` of ``graph`` by index and the
        ``fitted`` values.
        """
        atol = _PREDICTION_RTOL * np.abs(fitted).max()
        supports = {
            index: TermSupport.from_covariates(
                terms[index], x, inputs.groups.get(index), atol, term
            )
            for term, (index, x) in zip(graph.shaped, inputs.covariates.items())
        }
        columns = _stack_columns(inputs)
        is_nominal = np.concatenate([[], *map(_find_nominal, graph.shaped)])
        columns[:, np.flatnonzero(is_nominal)] = 0  # the envelope omits constant columns
        envelope = MahalanobisEnvelope.from_columns(columns, len(is_nominal))
        return cls(inputs.linear.min(axis=0), inputs.linear.max(axis=0), supports, envelope)

    def is_outside(self, inputs: Inputs, training: Inputs | None = None) -> Array:
        """Return whether each row of ``inputs`` is extrapolated.

        If they are the ``training`` inputs with a few columns changed, fewer checks are needed.
        """
        margin = _RANGE_RTOL * (self.high - self.low)
        out_of_range = (inputs.linear < self.low - margin) | (inputs.linear > self.high + margin)
        outside = out_of_range.any(axis=1)
        for index, x in inputs.covariates.items():
            support, is_changed = self.term_supports[index], None
            codes = inputs.groups.get(index, np.zeros(len(x), int))
            if training and np.all(codes == training.groups.get(index, 0)):
                is_changed = (x != training.covariates[index]).any(axis=0)
            for level in range(len(support.regions)):
                rows = codes == level
                outside[rows] |= support.is_outside(x[rows], level, is_changed=is_changed)
        if self.envelope is not None:
            columns = _stack_columns(inputs)
            outside |= self.envelope.is_outside(columns, np.ones(columns.shape[1], dtype=bool))
        return np.asarray(outside)

    def is_outside_term(self, index: int, x: Array, level: int, axes: Sequence[int]) -> Array:
        """Return whether each row of ``x`` is extrapolated in the covariates ``axes`` of term
        ``index``.
        """
        outside = self.term_supports[index].is_outside(x, level, axes)
        if self.envelope is not None:
            start = sum(s.quantiles.shape[1] for i, s in self.term_supports.items() if i < index)
            columns = np.tile(self.envelope.center, (len(x), 1))
            columns[:, start : start + x.shape[1]] = x
            mask = np.isin(np.arange(columns.shape[1]) - start, axes)
            outside |= self.envelope.is_outside(columns, mask)
        return outside


def _find_nominal(term: TermSpec) -> Array:
    """Return the mask of the covariates of ``term`` that are unordered factors of over two levels."""
    return np.array(term.level_counts or [0] * len(term.covariates)) > 2


def _close_cycles(x: Array, periods: Array) -> Array:
    """Return ``x`` with its first and last phases repeated at 0 and at the period, for each cyclic
    covariate whose gap between them is not its largest. ``periods`` is 0 for other covariates.
    """
    for axis in np.flatnonzero(periods):
        phases, period = np.unique(x[:, axis]), periods[axis]
        gap = phases[0] + period - phases[-1]
        if gap <= np.diff(phases).max(initial=0) + _RANGE_RTOL * period:
            rows, is_axis = x[np.isin(x[:, axis], phases[[0, -1]])], np.arange(x.shape[1]) == axis
            x = np.vstack([x, np.where(is_axis, 0, rows), np.where(is_axis, period, rows)])
    return x


def _stack_columns(inputs: Inputs) -> Array:
    return np.hstack([*(inputs.covariates[p] for p in sorted(inputs.covariates)), inputs.linear])
