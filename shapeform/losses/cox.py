"""Cox's (1972) proportional hazards model, with strata, late entry and Efron's ties.

The hazard is ``baseline(t) * exp(eta)``. Profiling out the baseline gives the partial likelihood,
whose scores are the martingale residuals. The response ``y`` is twice the row's index in the
`Timeline` plus its event, so any subset of the rows keeps its times and strata.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from shapeform.arrays import Array, Matrix
from shapeform.data.design import Design
from shapeform.data.expressions import Evaluator
from shapeform.data.sample import Sample
from shapeform.data.spells import Spells
from shapeform.errors import FormulaError
from shapeform.formula.functions import is_survival_response
from shapeform.losses.base import LossState
from shapeform.losses.links import LOG
from shapeform.losses.profiled import ProfiledLoss
from shapeform.losses.risk_sets import RiskSets, Timeline


@dataclass(frozen=True, eq=False)
class Cox(ProfiledLoss):
    """``baseline`` has the timeline's times and the cumulative hazard at
    ``eta = 0``. It is all that a loaded model has.
    """

    name = "cox"
    title = "Proportional Hazards"
    link = LOG
    is_stratified = True
    prediction_label = ratio_name = "hazard ratio"
    likelihood_label = "Partial Log-Lik."
    timeline: Timeline | None = field(default=None, repr=False)
    risk_sets: RiskSets | None = field(default=None, repr=False)
    baseline: tuple[Array, Array] = field(default=(np.zeros(0), np.zeros(0)), repr=False)

    def bind_response(self, design: Design, sample: Sample) -> tuple[Self, Array]:
        if not is_survival_response(response := design.graph.response):
            raise FormulaError(
                "the cox loss needs the response surv(time, event) or surv(start, stop, event)",
                response.span,
            )
        spells = Spells.from_call(response, Evaluator(sample.table, design.states))
        timeline = Timeline.from_spells(spells, sample.inputs.effects.sum(axis=1))  # one or none
        return replace(self, timeline=timeline), 2.0 * np.arange(len(sample)) + spells.event

    def profile(self, y: Array, eta: Array, weights: Array) -> Self:
        assert self.timeline
        risk_sets = self.timeline.build_risk_sets(y, eta, weights)
        baseline = self.timeline.times, risk_sets.cumulative_hazard[:, 0]
        return replace(self, risk_sets=risk_sets, baseline=baseline)

    @property
    def _sets(self) -> RiskSets:
        assert self.risk_sets, "call profile() first"
        return self.risk_sets

    def get_state(self) -> LossState:
        return {"times": self.baseline[0].tolist(), "hazards": self.baseline[1].tolist()}

    def with_state(self, state: LossState) -> Self:
        times, hazards = np.array([state["times"], state["hazards"]], dtype=float)
        return replace(self, baseline=(times, hazards))

    def compute_baseline_hazard(self, times: Array, strata: Array) -> Array:
        """Return the cumulative hazard ``(row_count, time_count)`` at ``times`` in ``strata``."""
        origins = np.flatnonzero(self.baseline[0] == -np.inf)[1:]
        steps, hazards = (np.split(values, origins) for values in self.baseline)
        levels, inverse = np.unique(strata, return_inverse=True)
        table = [hazards[s][steps[s].searchsorted(times, "right") - 1] for s in levels]
        return np.reshape(table, (len(levels), len(times)))[inverse]

    def compute_boundary_sign(self, y: Array) -> Array:
        return (y % 2).astype(int) - 1

    def compute_residuals(self, y: Array, eta: Array) -> Array:
        """Return the martingale residuals: the events minus their expectations."""
        return self.compute_derivatives(y, eta)[0]

    def compute_outcome_tails(self, y: Array, eta: Array) -> Array:
        """An earlier event is a higher outcome, so a censored one is anywhere in the lower tail."""
        expected = self._sets.compute_expected_events(y, eta)
        tails = np.array([np.exp(-expected), -np.expm1(-expected)])
        return np.array([np.where(y % 2, tails, [[0.0], [1.0]]), tails])

    def compute_derivatives(self, y: Array, eta: Array) -> tuple[Array, Array]:
        expected = self._sets.compute_expected_events(y, eta)
        return (y.astype(np.int64) & 1) - expected, expected

    def compute_deviance(self, y: Array, eta: Array) -> Array:
        """Return unit deviances whose sum is zero if the events alone make up their risk sets."""
        sets, score = self._sets, self.compute_residuals(y, eta)
        hazards = sets.hazards * sets.counts[sets.time_index] * (1 - sets.fractions)
        events = y.astype(np.int64) & 1
        return np.asarray(-2 * (score + events * eta + sets.average_ties(np.log(hazards), y)))

    def compute_log_likelihood(
        self, y: Array, eta: Array, weights: Array, dispersion: float
    ) -> float:
        log_totals = self._sets.average_ties(np.log(self._sets.totals), y)
        return float(weights @ (y % 2 * eta - log_totals))

    def apply_correction(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        return self._sets.integrate_means(columns)

    def compute_correction_gram(
        self, y: Array, eta: Array, weights: Array, columns: Matrix, transform: Array
    ) -> Array:
        return self._sets.compute_means_gram(columns, transform)

    def project_scores(self, y: Array, eta: Array, weights: Array, columns: Array) -> Array:
        expected = self._sets.integrate_means(columns) / weights[:, None]
        return np.asarray(self._sets.compute_event_means(columns) - expected)
