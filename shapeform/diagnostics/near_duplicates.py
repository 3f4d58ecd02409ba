"""Find covariates that carry nearly the same information, so that a fit shares their effect."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components
from scipy.special import entr

from shapeform.arrays import Array

_MIN_ASSOCIATION = 0.98  # an R-squared of 0.96: two measurements of one quantity
_MAX_ROWS = 20_000  # enough to estimate an association near one
_MIN_ROWS_PER_LEVEL = 4  # with fewer, any two factors nearly determine each other


def find_near_duplicates(x: Array, level_counts: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Return the groups of near-duplicate columns of ``x`` ``(row_count, covariate_count)``.

    ``level_counts`` is that of `TermSpec`. Numbers and binary factors are compared by Spearman's
    correlation, and other factors by their normalized mutual information.
    """
    if x.shape[1] < 2:
        return ()
    x = x[:: 1 + len(x) // _MAX_ROWS]
    counts = np.array(level_counts or [0] * x.shape[1])
    ranks = pd.DataFrame(x).rank().to_numpy() - (len(x) + 1) / 2
    ranks *= (counts <= 2) / np.linalg.norm(ranks, axis=0).clip(np.finfo(float).eps)
    association = np.abs(ranks.T @ ranks)
    factors = np.flatnonzero((counts > 2) & (counts * _MIN_ROWS_PER_LEVEL <= len(x)))
    entropies = {j: _compute_entropy(x[:, j]) for j in factors}
    for j, k in combinations(factors, 2):
        smaller, larger = sorted([entropies[j], entropies[k]])
        if smaller > _MIN_ASSOCIATION * larger:  # the mutual information is at most ``smaller``
            joint = _compute_entropy(x[:, j] * (counts[k] + 1) + x[:, k])
            association[j, k] = (smaller + larger - joint) / larger
    if not (is_edge := np.triu(association, 1) >= _MIN_ASSOCIATION).any():
        return ()
    _, labels = connected_components(is_edge, directed=False)
    groups = np.flatnonzero(np.bincount(labels) > 1)
    return tuple(tuple(np.flatnonzero(labels == group).tolist()) for group in groups)


def _compute_entropy(codes: Array) -> float:
    return float(entr(np.unique(codes, return_counts=True)[1] / len(codes)).sum())
