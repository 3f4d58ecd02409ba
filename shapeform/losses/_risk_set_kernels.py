"""Numba kernels for sums over risk sets. NumPy has no cumulative sum that restarts in each stratum.

A row is at risk at the time indices ``entries < k <= exits``. Each stratum begins with an index
that has no event, which ``is_origin`` ``(time_count,)`` marks.
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel


@compile_kernel
def sum_at_risk(
    entries: Array, exits: Array, events: Array, is_origin: Array, risks: Array, columns: Array
) -> tuple[Array, Array]:
    """Return the sums ``(time_count, column_count)`` of ``risks * columns`` over the rows at risk,
    and over the rows with an event.
    """
    at_risk = np.zeros((len(is_origin), columns.shape[1]))
    tied = np.zeros_like(at_risk)
    for row in range(len(exits)):
        entry, exit_ = entries[row], exits[row]
        if entry < exit_:
            for j in range(columns.shape[1]):
                value = risks[row] * columns[row, j]
                at_risk[exit_, j] += value
                at_risk[entry, j] -= value
                if events[row]:
                    tied[exit_, j] += value
    for k in range(len(is_origin) - 1, 0, -1):
        if not is_origin[k]:
            for j in range(columns.shape[1]):
                at_risk[k - 1, j] += at_risk[k, j]
    return at_risk, tied


@compile_kernel
def accumulate_times(is_origin: Array, increments: Array) -> Array:
    """Return the cumulative sums of ``increments`` ``(time_count, column_count)`` by stratum."""
    sums = np.zeros_like(increments)
    for k in range(1, len(is_origin)):
        if not is_origin[k]:
            for j in range(increments.shape[1]):
                sums[k, j] = sums[k - 1, j] + increments[k, j]
    return sums


@compile_kernel
def integrate_spells(
    entries: Array, exits: Array, events: Array, risks: Array, cumulative: Array, jumps: Array
) -> Array:
    """Return ``risks`` times each row's increase in ``cumulative``, less ``jumps`` at an event."""
    result = np.empty((len(exits), cumulative.shape[1]))
    for row in range(len(exits)):
        entry, exit_ = entries[row], exits[row]
        for j in range(cumulative.shape[1]):
            value = cumulative[exit_, j] - cumulative[entry, j]
            if events[row]:
                value -= jumps[exit_, j]
            result[row, j] = risks[row] * value
    return result


@compile_kernel
def count_concordant_pairs(
    ranks: Array, weights: Array, changes: Array
) -> tuple[float, float, int]:
    """Return the weights of the concordant pairs and of all pairs, and the number of pairs.

    Each entry adds its row to the risk set (1), removes it (-1) or compares it with the set (0).
    """
    tree = np.zeros(ranks.max() + 2)
    concordant, total, weight_at_risk, count_at_risk, pair_count = 0.0, 0.0, 0.0, 0, 0
    for i in range(len(ranks)):
        if changes[i]:
            weight_at_risk += changes[i] * weights[i]
            count_at_risk += changes[i]
            node = ranks[i] + 1
            while node < len(tree):
                tree[node] += changes[i] * weights[i]
                node += node & -node
            continue
        total += weights[i] * weight_at_risk
        pair_count += count_at_risk
        for node in (ranks[i], ranks[i] + 1):  # the lower ranks without and with the ties
            while node:
                concordant += weights[i] * tree[node] / 2
                node -= node & -node
    return concordant, total, pair_count
