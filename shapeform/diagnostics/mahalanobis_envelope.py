"""Detect hidden extrapolation by Mahalanobis distance, over all covariates and linear columns.

A row can be typical in each value and each pair, yet outside the training data jointly. It then has
more leverage than any training row, on the columns or on the columns and their products.
"""

from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy import linalg

from shapeform.arrays import Array

_MAX_COLUMNS = 100
_MAX_PRODUCTS = 80
_ROWS_PER_PRODUCT = 10  # with fewer, a typical new row would exceed all training leverages
_MIN_FREQUENCY = 0.05  # a rarer indicator's leverage would mask all others
_RIDGE = 1e-6  # of each feature's variance, since columns may be collinear
_SLACK = 1.2  # times the largest squared distance of a training row
_CHUNK_ROWS = 20_000


@dataclass(frozen=True)
class Ellipsoid:
    """Bounds the squared Mahalanobis distance of some features by ``limit``.

    Each row of ``factors`` names the two columns whose product is a feature; -1 is the constant.
    """

    factors: Array
    centre: Array
    covariance: Array
    limit: float

    @classmethod
    def from_columns(cls, u: Array, factors: Array) -> "Ellipsoid":
        chunks = _split_rows(u)
        center = np.sum([_expand(part, factors).sum(axis=0) for part in chunks], axis=0) / len(u)
        centered = (_expand(part, factors) - center for part in chunks)
        covariance = sum(part.T @ part for part in centered) / len(u)
        covariance += np.diag(_RIDGE * np.maximum(np.diag(covariance), 1))
        distances = cls(factors, center, covariance, np.inf).compute_distances(
            u, np.ones(u.shape[1], bool)
        )
        return cls(factors, center, covariance, _SLACK * float(distances.max()))

    def compute_distances(self, u: Array, mask: Array) -> Array:
        """Return squared distances of ``u`` in the columns ``mask``, minimized over the others."""
        kept = np.append(mask, True)[self.factors].all(axis=1)
        cholesky = np.linalg.cholesky(self.covariance[np.ix_(kept, kept)])
        whitening = linalg.inv(cholesky).T if kept.any() else cholesky
        centered = (
            _expand(part, self.factors[kept]) - self.centre[kept] for part in _split_rows(u)
        )
        return np.concatenate([((part @ whitening) ** 2).sum(axis=1) for part in centered])


@dataclass(frozen=True)
class MahalanobisEnvelope:
    """``ellipsoids`` on columns standardized by ``center`` and ``scale``."""

    center: Array
    scale: Array
    ellipsoids: tuple[Ellipsoid, ...]

    @classmethod
    def from_columns(cls, x: Array, shaped_count: int) -> "MahalanobisEnvelope":
        """Enclose ``x``. Only its first ``shaped_count`` columns, of shaped terms, get products."""
        center, scale = x.mean(axis=0), x.std(axis=0)
        scale[scale == 0] = 1
        above_min, below_max = (x > x.min(axis=0)).mean(axis=0), (x < x.max(axis=0)).mean(axis=0)
        used = np.flatnonzero(np.minimum(above_min, below_max) > _MIN_FREQUENCY)[:_MAX_COLUMNS]
        if len(used) < 2:
            return cls(center, scale, ())
        linear = [(j, -1) for j in used]
        products = [
            (j, k)
            for j, k in combinations_with_replacement(used[used < shaped_count], 2)
            if j != k or len(np.unique(x[:, j])) > 2
        ]
        sets = [linear]
        if 1 < len(products) <= min(_MAX_PRODUCTS, len(x) / _ROWS_PER_PRODUCT):
            sets.append(linear + products)
        u = (x - center) / scale
        return cls(center, scale, tuple(Ellipsoid.from_columns(u, np.array(s)) for s in sets))

    def is_outside(self, x: Array, mask: Array) -> Array:
        """Return whether each row of ``x`` is outside, for all values of columns not in
        ``mask``.
        """
        outside = np.zeros(len(x), dtype=bool)
        for ellipsoid in self.ellipsoids:
            outside |= (
                ellipsoid.compute_distances((x - self.center) / self.scale, mask) > ellipsoid.limit
            )
        return outside


def _expand(u: Array, factors: Array) -> Array:
    padded = np.column_stack([u, np.ones(len(u))])
    return padded[:, factors[:, 0]] * padded[:, factors[:, 1]]


def _split_rows(u: Array) -> list[Array]:
    return np.split(u, range(_CHUNK_ROWS, len(u), _CHUNK_ROWS))
