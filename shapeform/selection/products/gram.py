"""Single-precision Gram matrices of a growing basis, which reuse the entries of the last one.

While the IRLS weights change little, the old weights serve as well: a step under them has the same
gradient and nearly the same Hessian (the chord method).
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.errors import SolveError
from shapeform.linalg.product_matrix import GRAM_RTOL, ProductMatrix
from shapeform.terms.products import ProductBasis

_MAX_DIVERGENCE = 0.2  # chi-squared, of new weights from reusable ones; it also inflates the noise

T = TypeVar("T")


def solve_with_jitter(solve: Callable[[Array], T], gram: Array, dtype: type) -> T:
    """Return ``solve(jitter)`` for the smallest ridge ``jitter`` ``(n,)`` under which it can factor
    ``gram`` ``(n, n)``, computed in ``dtype`` (Nocedal and Wright, 2006, algorithm 3.3).

    The rounding errors of collinear columns add up, at worst to ``n`` times that of one column.
    """
    jitter, multiple = GRAM_RTOL[dtype] * gram.diagonal(), 1
    while multiple < len(gram):
        with suppress(SolveError):
            return solve(multiple * jitter)
        multiple *= 10
    return solve(multiple * jitter)


@dataclass(frozen=True)
class CachedGram:
    """The Gram ``matrix`` under ``weights``, and the ``indices`` of its columns by their features."""

    weights: Array
    matrix: Array
    indices: dict[tuple[int, ...], int]

    def update(self, basis: ProductBasis, positions: Array, weights: Array) -> Self:
        """Return the Gram matrix of ``basis`` at ``positions``, under about ``weights``."""
        squares = (weights - self.weights) ** 2 / np.maximum(self.weights, TINY**0.5)
        is_reusable = squares.sum() < _MAX_DIVERGENCE * weights.sum()
        weights, known = (self.weights, self.indices) if is_reusable else (weights, {})
        keys = [(), *((*c.axes, *row) for c in basis.components for row in c.features.tolist())]
        order = np.argsort([key not in known for key in keys], kind="stable")
        reused = np.array([known[key] for key in keys if key in known], dtype=int)
        layout = basis.layout._replace(products=basis.layout.products[order])
        columns = ProductMatrix(layout, positions, np.float32)
        matrix = columns.extend_gram(self.matrix[np.ix_(reused, reused)], weights)
        inverse = order.argsort()
        indices = {key: index for index, key in enumerate(keys)}
        return type(self)(weights, matrix[np.ix_(inverse, inverse)], indices)
