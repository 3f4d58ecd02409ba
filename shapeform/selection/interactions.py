"""Forward selection of interactions by marginal likelihood ratio.

Each candidate is a few products of orthogonal polynomials in its covariates' ranks, treated as
random effects. Its statistic is twice the log-likelihood ratio on the main effects' residuals,
maximized over their variance. The best candidate is added and the others are adjusted for it, until
none exceeds the threshold.
"""

from itertools import combinations, product

import numpy as np
import pandas as pd
from scipy import linalg

from shapeform.arrays import TINY, Array

Subset = tuple[int, ...]

_MAX_ROWS = 12_000  # size of the systematic subsample; bounds the time
_VARIANCES = np.array([1.0, 0.35, 0.12])  # prior variances of degrees 1, 2 and 3 (empirical)
_PRODUCTS = 6
# Candidate signal sums of squares, relative to the noise variance.
_SIGNAL_GRID = np.logspace(0, 5, 11)
_MIN_LRT = {2: 1.0, 3: 4.0}  # by order; empirical: power against false selections
_MAX_COUNT = {2: 25, 3: 6}
_MAX_CANDIDATES = 80  # per order, ranked by the statistic against the main effects only
# Of two covariates with a higher rank correlation, only one interacts. The difference of their
# interactions is barely identified, and would be extreme on a row where the two differ.
MAX_CORRELATION = 0.95
_RANK_RTOL = 1e-8
# A regressor's interaction matters only if it explains over 1% of the variance. On this many rows
# that is a statistic of 10, which also excludes nearly all false selections.
_MAX_REGRESSOR_ROWS, _MIN_REGRESSOR_LRT = 1_000, 10.0


def choose_interactions(
    x: Array,
    main_edf: Array,
    residual: Array,
    weights: Array,
    noise: float,
    order: int,
    max_count: int,
) -> tuple[Subset, ...]:
    """Return subsets of up to ``order`` columns of ``x`` ``(row_count, covariate_count)``.

    There are at most ``max_count`` of each size. ``main_edf`` is ``(covariate_count,)``,
    ``residual`` and ``weights`` are ``(row_count,)``, and ``noise`` is the variance at unit weight.
    """
    rows = slice(None, None, 1 + len(x) // _MAX_ROWS)
    search = _ForwardSelection(x[rows], residual[rows], weights[rows], noise)
    chosen: list[Subset] = []
    for size in range(2, min(order, max(_MAX_COUNT)) + 1):
        # A larger set is a candidate if it adds one covariate to a chosen one.
        subsets = combinations(sorted(drop_collinear(search.is_collinear, main_edf)), size)
        candidates = [s for s in subsets if size == 2 or {*chosen} & {*combinations(s, size - 1)}]
        chosen += search.add_best(candidates, min(_MAX_COUNT[size], max_count), _MIN_LRT[size])
    return tuple(chosen)


def choose_confounding_pairs(
    x: Array, main_edf: Array, regressors: Array, weights: Array, max_count: int
) -> tuple[Subset, ...]:
    """Return at most ``max_count`` pairs of columns of ``x`` whose interaction predicts one of the
    ``regressors`` ``(row_count, regressor_count)``. Other parameters are as in
    ``choose_interactions``.

    A regressor absorbs such an interaction in the response, so selection on the residuals misses it.
    This is the double selection of Belloni, Chernozhukov and Hansen (2014).
    """
    rows = slice(None, None, 1 + len(x) // _MAX_REGRESSOR_ROWS)
    weights = weights[rows]
    selections: list[tuple[int, Subset]] = []
    for column in regressors[rows].T[np.ptp(regressors[rows], axis=0) > 0]:
        centered = column - np.average(column, weights=weights)
        search = _ForwardSelection(x[rows], centered, weights, np.mean(weights * centered**2))
        axes = sorted(drop_collinear(search.is_collinear, main_edf))
        candidates: list[Subset] = list(combinations(axes, 2))
        selections += enumerate(search.add_best(candidates, max_count, _MIN_REGRESSOR_LRT))
    return tuple(dict.fromkeys(pair for _, pair in sorted(selections)))[:max_count]


def drop_collinear(is_collinear: Array, priorities: Array) -> list[int]:
    """Return the indices by decreasing ``priorities`` ``(count,)``, without any that
    ``is_collinear`` ``(count, count)`` with an earlier one.
    """
    kept: list[int] = []
    for index in np.argsort(-priorities, kind="stable").tolist():
        if not is_collinear[index, kept].any():
            kept.append(index)
    return kept


class _ForwardSelection:
    """``hat_factor.T @ hat_factor`` is the hat matrix of the current model."""

    def __init__(self, x: Array, residual: Array, weights: Array, noise: float) -> None:
        self.sqrt_weights = np.sqrt(weights)
        normalized = weights / weights.sum()
        self.polynomials = np.array([_build_polynomials(column, normalized) for column in x.T])
        linear = self.polynomials[:, 0]
        self.is_collinear = np.abs(linear * weights @ linear.T) > MAX_CORRELATION * weights.sum()
        main_effects = np.vstack([np.ones(len(x)), *self.polynomials]) * self.sqrt_weights
        eigenvalues, vectors = np.linalg.eigh(main_effects @ main_effects.T)
        nonzero = eigenvalues > _RANK_RTOL * eigenvalues.max()
        self.hat_factor = (vectors[:, nonzero] / np.sqrt(eigenvalues[nonzero])).T @ main_effects
        self.residual = self.sqrt_weights * residual / np.sqrt(max(noise, TINY))
        self.total_ss = self.residual @ self.residual
        self.residual -= (self.hat_factor @ self.residual) @ self.hat_factor

    def add_best(self, candidates: list[Subset], max_count: int, threshold: float) -> list[Subset]:
        if len(candidates) > _MAX_CANDIDATES:
            marginal = (self._compute_gram(self._build_columns(s)[None]) for s in candidates)
            statistics = np.concatenate([_compute_statistics(*pair)[0] for pair in marginal])
            shortlist = np.argsort(-statistics, kind="stable")[:_MAX_CANDIDATES]
            candidates = [candidates[index] for index in shortlist]
        if not candidates:
            return []
        columns = np.array([self._build_columns(subset) for subset in candidates])
        flat = columns.reshape(-1, columns.shape[2])
        grams, rhs = self._compute_gram(columns)
        loadings = (flat @ self.hat_factor.T).reshape(*rhs.shape, -1)
        grams -= loadings @ loadings.transpose(0, 2, 1)
        chosen: list[int] = []
        while len(chosen) < min(max_count, len(candidates)):
            # Re-estimate the noise variance without the signal of the selected subsets.
            noise = max(self.residual @ self.residual / max(self.total_ss, TINY), _RANK_RTOL)
            statistics, variances = _compute_statistics(grams, rhs / np.sqrt(noise))
            statistics[chosen] = -np.inf
            best = int(statistics.argmax())
            if statistics[best] < threshold:
                break
            chosen.append(best)
            adjusted = columns[best] - (columns[best] @ self.hat_factor.T) @ self.hat_factor
            factor = linalg.cholesky(grams[best] + np.eye(_PRODUCTS) / variances[best], lower=True)
            new_factor = linalg.solve_triangular(factor, adjusted, lower=True)
            scores = linalg.solve_triangular(factor, rhs[best], lower=True)
            loadings = (flat @ new_factor.T).reshape(*rhs.shape, -1)
            grams -= loadings @ loadings.transpose(0, 2, 1)
            rhs -= loadings @ scores
            self.hat_factor = np.vstack([self.hat_factor, new_factor])
            self.residual = self.residual - scores @ new_factor
        return [candidates[index] for index in chosen]

    def _build_columns(self, subset: Subset) -> Array:
        """Return the lowest-degree products ``(product_count, row_count)``, weighted and scaled."""
        degrees = np.array(list(product(range(len(_VARIANCES)), repeat=len(subset))))
        variances = _VARIANCES[degrees].prod(axis=1)
        kept = np.argsort(-variances, kind="stable")[:_PRODUCTS]
        columns = np.sqrt(variances[kept])[:, None] * self.sqrt_weights
        for axis, degree in zip(subset, degrees[kept].T):
            columns *= self.polynomials[axis, degree]
        return columns

    def _compute_gram(self, columns: Array) -> tuple[Array, Array]:
        return columns @ columns.transpose(0, 2, 1), columns @ self.residual


def _compute_statistics(grams: Array, rhs: Array) -> tuple[Array, Array]:
    """Return each candidate's likelihood ratio statistic and the variance that maximizes it."""
    eigenvalues, vectors = np.linalg.eigh(grams)
    eigenvalues, squares = eigenvalues.clip(0), np.einsum("cij,ci->cj", vectors, rhs) ** 2
    variances = _SIGNAL_GRID[:, None] / np.maximum(eigenvalues.sum(axis=1), _RANK_RTOL)
    snr = variances[..., None] * eigenvalues
    statistics = (variances[..., None] * squares / (1 + snr) - np.log1p(snr)).sum(axis=2)
    return statistics.max(axis=0), variances[statistics.argmax(axis=0), np.arange(len(grams))]


def _build_polynomials(x: Array, weights: Array) -> Array:
    """Return orthonormal polynomials ``(3, row_count)`` in the ranks; zero if rank-deficient."""
    ranks, basis = pd.Series(x).rank().to_numpy() / len(x) - 0.5, [np.ones(len(x))]
    for degree in range(1, len(_VARIANCES) + 1):
        column = ranks**degree
        column -= (np.array(basis) @ (weights * column)) @ basis
        norm = np.sqrt(weights @ column**2)
        basis.append(column / norm if norm > _RANK_RTOL else 0 * column)
    return np.array(basis[1:])
