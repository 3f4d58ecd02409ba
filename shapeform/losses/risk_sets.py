"""The risk sets of Cox's partial likelihood, under Efron's (1977) approximation for ties.

Of ``d`` events at one time, number ``j`` (from 0) has the risk set from which the fraction
``j / d`` of each tied row has left. With risks 1, 1 and 2, of which the first two are tied events,
the totals are 4 and 3, so the cumulative hazard increases by 1/4 + 1/3.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix, to_dense
from shapeform.data.spells import Spells
from shapeform.losses.links import compute_capped_exp
from shapeform.losses.profiled import iter_slices

_MIN_TOTAL = 1e-130  # so that the squared reciprocal of a risk set's total is finite


@dataclass(frozen=True)
class Timeline:
    """The distinct event ``times`` of each stratum in turn, each run led by minus infinity.

    Spell ``i`` is at risk at the indices ``entries[i] < k <= exits[i]``.
    """

    times: Array
    entries: Array
    exits: Array
    _last: list["RiskSets"] = field(default_factory=list, repr=False)

    @classmethod
    def from_spells(cls, spells: Spells, strata: Array) -> Self:
        """Index ``spells`` by the event times of their ``strata`` ``(row_count,)``."""
        is_event = spells.event > 0
        times = np.append(-np.inf, np.unique(spells.stop[is_event]))
        start_keys, stop_keys = (
            strata * len(times) + times.searchsorted(values, "right") - 1 for values in spells[:2]
        )
        keys = np.union1d(np.arange(strata.max() + 1) * len(times), stop_keys[is_event])
        entries, exits = (keys.searchsorted(k, "right") - 1 for k in (start_keys, stop_keys))
        return cls(times[keys % len(times)], entries, exits)

    @cached_property
    def is_origin(self) -> Array:
        return self.times == -np.inf

    def build_risk_sets(self, y: Array, eta: Array, weights: Array) -> "RiskSets":
        """Return the risk sets, reusing the last ones: an iteration asks for them several times."""
        if not (
            self._last and all(map(np.array_equal, self._last[0].arguments, (y, eta, weights)))
        ):
            self._last[:] = [RiskSets(self, y, eta.copy(), weights.copy())]
        return self._last[0]

    def find_last_at_risk(self, order: Array) -> Array:
        """Return for each spell the last spell in ``order`` that is at risk at its exit.

        Each spell's time indices are the union of two blocks of one power-of-two length. The
        maxima of the longer blocks are passed down to their halves.
        """
        entries, exits = self.entries[order], self.exits[order]
        levels, maxima = np.frexp(exits - entries)[1] - 1, np.zeros(len(self.times), int)
        for level in range(levels.max(), -1, -1):
            length, ranks = 1 << level, np.flatnonzero(levels == level)
            maxima[length:] = np.maximum(maxima[length:], maxima[:-length])
            for starts in (entries[ranks] + 1, exits[ranks] + 1 - length):
                np.maximum.at(maxima, starts, ranks)
        return order[maxima[self.exits]]

    def locate(self, y: Array) -> tuple[Array, Array, Array]:
        """Return the entries, exits and events of ``y``, twice a spell's index plus its event."""
        codes = y.astype(np.int64)
        return self.entries[codes >> 1], self.exits[codes >> 1], (codes & 1).astype(bool)


class RiskSets:
    """One risk set for each event among the spells ``y``, with log hazard ratios ``eta``.

    ``totals`` are the sums of the weighted risks in each set, and ``hazards`` its hazard increment.
    """

    def __init__(self, timeline: Timeline, y: Array, eta: Array, weights: Array) -> None:
        self.timeline, self.rows = timeline, timeline.locate(y)
        self.arguments, (_, exits, events) = (y, eta, weights), self.rows
        observed, time_count = events & (weights > 0), len(timeline.times)
        self.counts = np.bincount(exits[observed], minlength=time_count)
        event_weights = np.bincount(exits[observed], weights[observed], time_count)
        self.time_index = index = np.repeat(np.arange(time_count), self.counts)
        tie_ranks = np.arange(len(index)) - (np.cumsum(self.counts) - self.counts)[index]
        self.fractions = tie_ranks / self.counts[index]
        self.risks = weights * compute_capped_exp(eta)
        at_risk, tied = (sums[index, 0] for sums in self._sum_at_risk(np.ones((len(y), 1))))
        # Subtracting late entries can leave a rounding error above the risks that remain.
        self.totals = np.maximum(np.maximum(at_risk, tied) - self.fractions * tied, _MIN_TOTAL)
        self.hazards = event_weights[index] / self.counts[index] / self.totals
        increments, self._tied_hazards = self._sum_ties(self.hazards, 2)
        self.cumulative_hazard = self._kernels.accumulate_times(timeline.is_origin, increments)

    def compute_expected_events(self, y: Array, eta: Array) -> Array:
        """Return the cumulative hazard ``(row_count,)`` of the spells ``y`` at ``eta``."""
        rows, tables = self._locate(y), (self.cumulative_hazard, self._tied_hazards)
        return self._kernels.integrate_spells(*rows, compute_capped_exp(eta), *tables)[:, 0]

    def average_ties(self, values: Array, y: Array) -> Array:
        """Return the mean of ``values``, one per risk set, at each event in ``y``; else zero."""
        _, exits, events = self._locate(y)
        means = self._sum_ties(values / self.counts[self.time_index], 1)[0]
        return np.asarray(events * means[exits, 0])

    def integrate_means(self, columns: Array) -> Array:
        """Return the integral of the risk sets' means of ``columns`` ``(row_count, column_count)``
        over each row's weighted hazard.
        """
        at_risk, tied = self._sum_at_risk(np.ascontiguousarray(columns))
        zeroth, first, second = self._moments
        increments, jumps = zeroth * at_risk - first * tied, first * at_risk - second * tied
        cumulative = self._kernels.accumulate_times(self.timeline.is_origin, increments)
        return self._kernels.integrate_spells(*self.rows, self.risks, cumulative, jumps)

    def compute_means_gram(self, columns: Matrix, transform: Array) -> Array:
        """Return the Gram matrix of the risk sets' means of ``columns @ transform``, weighted by
        their events. It runs backward over chunks of times, so sparse ``columns`` stay sparse.
        """
        (entries, exits, events), is_origin = self.rows, self.timeline.is_origin
        zeroth, first, second = self._moments
        # With the tied rows' risks reduced by their mean fraction, one sum is the main term.
        fractions = first / np.where(zeroth > 0, zeroth, 1)
        changes = self._tabulate(exits, entries < exits) - self._tabulate(
            entries, (entries < exits) & ~is_origin[entries]
        )
        tied = self._tabulate(exits, events & (self.counts[exits] > 1))
        width = transform.shape[1]
        gram, carry = np.zeros((width, width)), np.zeros(width)
        for chunk in iter_slices(len(is_origin), max(transform.shape)):
            times = np.append(0, np.arange(len(is_origin))[::-1][chunk])
            increments = to_dense(changes[times] @ columns) @ transform
            increments[1] += carry
            sums = self._kernels.accumulate_times(is_origin[times], increments)
            carry, has_ties = sums[-1].copy(), self.counts[times] > 1
            tied_times = times[has_ties]
            tied_sums = to_dense(tied[tied_times] @ columns) @ transform
            sums[has_ties] -= fractions[tied_times] * tied_sums
            sums *= np.sqrt(zeroth[times])
            gram += sums.T @ sums
            gram += tied_sums.T @ ((second - first * fractions)[tied_times] * tied_sums)
        return gram

    def _tabulate(self, times: Array, mask: Array) -> sparse.csr_array:
        """Return the risks ``(time_count, row_count)`` of the rows in ``mask`` at their ``times``."""
        entries = self.risks[mask], times[mask], np.append(0, np.cumsum(mask))
        return sparse.csc_array(entries, (len(self.counts), len(mask))).tocsr()

    def compute_event_means(self, columns: Array) -> Array:
        """Return the mean of ``columns`` over the risk sets of each row's event; else zero."""
        at_risk, tied = self._sum_at_risk(np.ascontiguousarray(columns))
        zeroth, first = self._sum_ties(1 / self.totals / self.counts[self.time_index], 2)
        _, exits, events = self.rows
        return np.asarray(events[:, None] * (zeroth * at_risk - first * tied)[exits])

    @property
    def _kernels(self) -> Any:
        from shapeform.losses import _risk_set_kernels  # numba is slow to import

        return _risk_set_kernels

    @cached_property
    def _moments(self) -> list[Array]:
        return self._sum_ties(self.hazards / self.totals, 3)

    def _locate(self, y: Array) -> tuple[Array, Array, Array]:
        return self.rows if y is self.arguments[0] else self.timeline.locate(y)

    def _sum_at_risk(self, columns: Array) -> tuple[Array, Array]:
        return self._kernels.sum_at_risk(*self.rows, self.timeline.is_origin, self.risks, columns)

    def _sum_ties(self, values: Array, power_count: int) -> list[Array]:
        """Return the sums ``(time_count, 1)`` of ``values`` times each power of ``fractions``."""
        return [
            np.bincount(self.time_index, values * self.fractions**power, len(self.counts))[:, None]
            for power in range(power_count)
        ]
