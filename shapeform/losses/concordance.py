"""Harrell's concordance: how often the row that has the earlier event has the higher hazard.

An event is compared with each row of its stratum that is at risk at that time and has no event
then. Tied hazards count as one half. The pairs are counted by a sweep over time with a Fenwick
tree, in ``O(n log n)``, and are weighted as in R's ``survival::concordance``.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.data.spells import Spells
from shapeform.errors import DataError
from shapeform.losses.risk_sets import Timeline


def compute_concordance(
    spells: Spells, strata: Array, hazards: Array, weights: Array | None
) -> float:
    """Return the concordance of ``hazards`` with ``spells``. All arrays are ``(row_count,)``.

    >>> spells = Spells.from_columns(np.array([1.0, 2, 3]), np.array([1, 1, 0]))
    >>> compute_concordance(spells, np.zeros(3, int), np.array([2.0, 3, 2]), None)
    0.5
    """
    from shapeform.losses._risk_set_kernels import count_concordant_pairs

    if np.isnan(hazards).any():
        return np.nan
    weights = np.ones(len(hazards)) if weights is None else weights
    timeline, events = Timeline.from_spells(spells, strata), spells.event > 0
    ranks = np.unique(hazards, return_inverse=True)[1]
    # At each time index: rows leave (0), events are compared (1), and then rows enter (2).
    exits = 3 * (timeline.exits + ~events)
    keys = np.concatenate([3 * timeline.entries + 2, exits, 3 * timeline.exits[events] + 1])
    rows = np.concatenate([np.arange(len(ranks))] * 2 + [np.flatnonzero(events)])
    changes = np.repeat([1, -1, 0], [len(ranks), len(ranks), events.sum()])
    order = np.argsort(keys, kind="stable")
    rows = rows[order]
    concordant, total, count = count_concordant_pairs(ranks[rows], weights[rows], changes[order])
    if not count:
        raise DataError("no event has another row at risk, so there is no concordance")
    return float(concordant / total)
