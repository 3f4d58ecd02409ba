"""Functional ANOVA of a shaped term: its main effects and interactions, and their variances."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.diagnostics.extrapolation import TermSupport
from shapeform.terms.separable import AnovaComponents

_CHUNK_ROWS = 20_000  # rows at a time


@dataclass(frozen=True)
class ComponentMoments:
    """The weighted ``mean`` and ``variance`` of the component in the covariates ``axes``."""

    axes: tuple[int, ...]
    mean: float
    variance: float


def decompose_term(support: TermSupport, x: Array, codes: Array | None) -> AnovaComponents:
    """Return a term's components at ``x`` with level ``codes``, each up to a constant."""
    parts: AnovaComponents = {}
    for rows, chunk in _iter_chunks(support, x, codes):
        for axes, values in chunk.items():
            if axes not in parts:
                parts[axes] = np.zeros(len(x))
            parts[axes][rows] = values
    return parts


def compute_component_moments(
    support: TermSupport, x: Array, codes: Array | None, weights: Array
) -> tuple[ComponentMoments, ...]:
    """Return each component's moments over ``x`` under ``weights``, by decreasing variance."""
    fractions, moments = weights / weights.sum(), dict[tuple[int, ...], Array]()
    for rows, chunk in _iter_chunks(support, x, codes):
        for axes, values in chunk.items():
            moments[axes] = moments.get(axes, 0) + np.array([values, values**2]) @ fractions[rows]
    results = (
        ComponentMoments(axes, mean, max(square - mean**2, 0.0))
        for axes, (mean, square) in moments.items()
    )
    return tuple(sorted(results, key=lambda result: -result.variance))


def _iter_chunks(
    support: TermSupport, x: Array, codes: Array | None
) -> Iterator[tuple[Array, AnovaComponents]]:
    reference = support.quantiles[1:-1]  # an extreme value should not move every main effect
    for level, function in enumerate(support.fitted_term.functions):
        indices = np.arange(len(x)) if codes is None else np.flatnonzero(codes == level)
        for rows in np.array_split(indices, 1 + len(indices) // _CHUNK_ROWS):
            yield rows, function.decompose(x[rows], reference)
