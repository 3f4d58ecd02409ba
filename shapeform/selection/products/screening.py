"""Screen all pairs of covariates, and triples that extend a pair, by their marginal likelihood.

A candidate is the products of its covariates' leading features, with independent Gaussian
coefficients. For features ``Z``, ``Z' diag(score) Z`` has every product's score and
``(Z**2)' diag(information) Z**2`` its variance. Taking the products as orthogonal, the evidence is
twice the log marginal likelihood ratio at the best prior variance. The threshold grows with the
number of candidates, as in the extended BIC of Chen and Chen (2008).
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shapeform.arrays import Array
from shapeform.linalg.product_matrix import ProductMatrix
from shapeform.selection.interactions import drop_collinear
from shapeform.selection.products.ridge import RidgeFit, find_collinear_components
from shapeform.terms.products.basis import Component

_WIDTH = 5  # features of a covariate, or columns of a pair, that are screened
_MAX_COVARIATES, _MAX_PAIRS = 50, 10  # that are screened, those of highest edf; bounds the time
_SIGNAL_GRID = 4.0 ** np.arange(1, 8)  # a candidate's expected sum of squares, in noise variances
_MIN_INFORMATION = 1e-12  # of a candidate whose products vanish on every row
# The threshold is the slope times the log of the candidate count over a free count. Empirical.
_THRESHOLD_SLOPE, _FREE_COUNTS, _MIN_EVIDENCE = 4.0, {2: 20, 3: 12}, 0.5


class Candidate(NamedTuple):
    """An interaction of the covariates ``axes``, and the prior ``variance`` with most evidence."""

    evidence: float
    axes: tuple[int, ...]
    variance: float


@dataclass(frozen=True)
class _Factors:
    """``values`` ``(column_count, row_count)``: up to ``_WIDTH`` columns for each covariate set in
    ``axes``. The mask ``is_used`` ``(len(axes) * _WIDTH,)`` marks those that exist.
    """

    axes: list[tuple[int, ...]]
    values: Array
    is_used: Array

    @cached_property
    def squares(self) -> Array:
        return self.values**2


def screen_interactions(
    fit: RidgeFit, positions: Array, scores: Array, information: Array
) -> list[Candidate]:
    """Return the new interactions that have evidence beside ``fit``, by decreasing evidence.

    ``scores`` and ``information`` ``(row_count,)`` are the weighted derivatives of the loss at the
    rows of ``positions``.
    """
    prior, singles, pairs = fit.prior, [], []
    edfs = fit.split_by_component(fit.edf)
    for index in sorted(_drop_duplicates(fit), key=lambda index: (-edfs[index].sum(), index)):
        part, edf = prior.parts[index], edfs[index]
        axes = part.component.axes
        if len(axes) == 1:
            features = prior.features[axes[0]]
            leading = features.ranking[0][:_WIDTH]
            variances = features.interaction_variances[leading]
            singles.append((Component(axes, leading[:, None]), variances))
        elif len(axes) == 2 and prior.term.s > 2:
            leading = np.argsort(-edf, kind="stable")[:_WIDTH]
            pairs.append((Component(axes, part.component.features[leading]), np.ones(len(leading))))
    if len(singles) < 2:
        return []
    noise_std = np.sqrt(fit.noise_variance)
    rows = (scores / noise_std).astype(np.float32), information.astype(np.float32)
    covariates = _evaluate_factors(fit, positions, singles[:_MAX_COVARIATES])
    candidates = _score_products(covariates, covariates, *rows)
    if pairs:
        extended = _evaluate_factors(fit, positions, pairs[:_MAX_PAIRS])
        candidates += _score_products(extended, covariates, *rows)
    existing = {part.component.axes for part in prior.parts}
    best = {candidate.axes: candidate for candidate in sorted(candidates)}
    return sorted((c for c in best.values() if c.axes not in existing), reverse=True)


def _drop_duplicates(fit: RidgeFit) -> list[int]:
    """Return the indices of the components, with one of any collinear main effects: the one whose
    covariate already interacts, or else the largest.
    """
    parts = fit.prior.parts
    interacting = {axis for p in parts if len(p.component.axes) > 1 for axis in p.component.axes}
    priorities = [
        np.inf if part.component.axes[0] in interacting else part.mean_squares @ coefficients**2
        for part, coefficients in zip(parts, fit.split_by_component(fit.coefficients[1:]))
    ]
    return drop_collinear(find_collinear_components(fit.prior, fit.gram), np.array(priorities))


def _evaluate_factors(
    fit: RidgeFit, positions: Array, parts: list[tuple[Component, Array]]
) -> _Factors:
    """Evaluate each component of ``parts``, with its columns scaled to their prior variances."""
    components, variances = zip(*parts)
    layout = replace(fit.prior.basis, components=components).layout
    is_used = (np.arange(_WIDTH) < np.array([list(map(len, components))]).T).ravel()
    values = ProductMatrix(layout, positions, np.float32).explicit_matrix.T[1:]
    values *= np.sqrt(np.concatenate(variances), dtype=np.float32)[:, None]
    return _Factors([component.axes for component in components], values, is_used)


def _score_products(
    left: _Factors, right: _Factors, scores: Array, information: Array
) -> list[Candidate]:
    """Return the unions of a set of ``left`` and one of ``right`` whose evidence suffices."""
    first, second = np.nonzero([[b[0] not in a for b in right.axes] for a in left.axes])
    if left is right:
        first, second = first[first < second], second[first < second]
    if not len(first):
        return []

    def sum_products(a: Array, b: Array, weights: Array) -> Array:
        sums = np.zeros((len(left.is_used), len(right.is_used)), dtype=np.float32)
        if a is b and weights.min() >= 0:  # BLAS computes only one triangle of this product
            scaled = a * np.sqrt(weights)
            sums[np.ix_(left.is_used, right.is_used)] = scaled @ scaled.T
        else:
            sums[np.ix_(left.is_used, right.is_used)] = a @ (b * weights).T
        by_set = sums.reshape(len(left.axes), _WIDTH, -1, _WIDTH)
        return np.asarray(by_set[first, :, second].reshape(len(first), -1))

    squared_scores = sum_products(left.values, right.values, scores) ** 2
    # The sandwich variance allows for uneven noise, and the model's for cells with no events.
    squares = left.squares, right.squares
    variances = np.maximum(sum_products(*squares, scores**2), sum_products(*squares, information))
    totals = variances.sum(axis=1, dtype=float).clip(_MIN_INFORMATION)
    priors = _SIGNAL_GRID[:, None] / totals
    evidence = np.empty(priors.shape)
    for index, prior in enumerate(priors[..., None].astype(np.float32)):
        ratios = prior * variances
        evidence[index] = (prior * squared_scores / (1 + ratios) - np.log1p(ratios)).sum(axis=1)
    free_count = _FREE_COUNTS[len(left.axes[0]) + 1]
    threshold = max(_THRESHOLD_SLOPE * np.log(len(first) / free_count), _MIN_EVIDENCE)
    return [
        Candidate(
            float(evidence[:, k].max()),
            tuple(sorted(left.axes[first[k]] + right.axes[second[k]])),
            float(priors[evidence[:, k].argmax(), k]),
        )
        for k in np.flatnonzero(evidence.max(axis=0) > threshold)
    ]
