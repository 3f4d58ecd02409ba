"""Tests for structure in the scores of a fit: lack of fit along a covariate, and autocorrelation.

Each sum is divided by the larger of its sandwich and its model-based standard deviation. The first
allows for heteroskedasticity and clusters, and the second for a region with no events. Neither
subtracts the variance that fitting removed, so the tests are conservative and need no refit.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from shapeform.arrays import TINY, Array
from shapeform.inference.working_model import WorkingModel
from shapeform.losses import Loss

_BIN_COUNT = 64  # finer structure is left to the autocorrelation


@dataclass(frozen=True)
class ResidualScores:
    """Each row's centered score and its model-based variance ``(row_count,)``, in canonical order.

    ``clusterings`` has the cluster codes of each clustering.
    """

    scores: Array
    variances: Array
    clusterings: tuple[Array, ...]

    @classmethod
    def from_working_model(cls, working: WorkingModel, loss: Loss) -> "ResidualScores":
        """Return the scores of ``working``, scaled to a mean squared Pearson residual of one."""
        sample = working.sample
        scores = working.weights * (working.response - working.fitted)
        # The score of a quantile is a weighted sign, whose variance does not depend on the density.
        # A profiled loss's curvature depends on the response, so it would bias Pearson residuals.
        has_constant_variance = loss.quantile_level or working.correction
        weights = sample.weights if has_constant_variance else working.weights
        scores, weights = scores / weights.max(), weights / weights.max()
        scores -= weights * scores.sum() / weights.sum()
        variances = np.maximum(weights**2 if has_constant_variance else weights, TINY)
        scores /= np.sqrt(np.mean(scores**2 / variances)) or 1.0
        clusterings = (sample.clusters, sample.second_clusters)
        return cls(scores, variances, tuple(codes for codes in clusterings if codes is not None))

    def run_lack_of_fit_test(self, bins: Array) -> tuple[float, float]:
        """Return the largest t statistic of the cosine contrasts of the ordered ``bins``
        ``(row_count,)``, and its p-value.

        The p-value has a weighted Bonferroni correction, with weight ``1 / k`` for frequency ``k``.
        """
        variances = np.bincount(bins, self.variances)
        count = len(variances)
        frequencies = np.arange(1, count)
        contrasts = np.cos(np.pi * np.outer(np.arange(count) + 0.5, frequencies) / count)
        contrasts -= variances @ contrasts / variances.sum()
        sandwich = np.bincount(bins, self.scores**2) @ contrasts**2
        if self.clusterings:
            tables = [sparse.csr_array((self.scores, (codes, bins))) for codes in self.clusterings]
            meat = sum((table.T @ table).toarray() for table in tables)
            sandwich = np.sum(contrasts * (meat @ contrasts), axis=0)
        variance = np.maximum(sandwich, variances @ contrasts**2).clip(TINY)
        statistics = np.abs(np.bincount(bins, self.scores) @ contrasts) / np.sqrt(variance)
        pvalues = 2 * ndtr(-statistics) * frequencies * np.sum(1 / frequencies)
        return float(statistics.max()), float(min(pvalues.min(), 1))

    def run_autocorrelation_test(self, order: Array) -> tuple[float, float]:
        """Return the lag-one autocorrelation of the Pearson residuals in ``order`` ``(row_count,)``,
        and its one-sided p-value. Pairs within a cluster are omitted; both are NaN if all are.
        """
        residual = self.scores / np.sqrt(self.variances)
        first, second = order[:-1], order[1:]
        for codes in self.clusterings:
            is_between = codes[first] != codes[second]
            first, second = first[is_between], second[is_between]
        if not len(first):
            return np.nan, np.nan
        products = residual[first] * residual[second]
        sandwich = 0.0 if self.clusterings else products @ products
        for codes in self.clusterings:  # products of the same two clusters are dependent
            low, high = np.sort([codes[first], codes[second]], axis=0)
            sandwich += np.sum(sparse.csr_array((products, (low, high))).data ** 2)
        statistic = products.sum() / np.sqrt(max(sandwich, len(products)))
        return float(products.mean()), float(ndtr(-statistic))


def sort_and_bin(values: Array, permutation: Array) -> tuple[Array, Array]:
    """Return the sort order of ``values`` ``(row_count,)``, and each row's quantile bin.

    Ties share a bin. They are ordered by ``permutation``, since the canonical order sorts them by
    the response.
    """
    order = permutation[np.argsort(values[permutation], kind="stable")]
    ordered = values[order]
    ranks = np.searchsorted(ordered, ordered) + np.searchsorted(ordered, ordered, side="right")
    sorted_bins = ranks * _BIN_COUNT // (2 * len(values))
    bins = np.empty_like(order)
    bins[order] = np.cumsum(np.diff(sorted_bins, prepend=sorted_bins[0]) > 0)
    return order, bins
