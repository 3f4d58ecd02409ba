"""Functional ANOVA decomposition of a sum of products of univariate factors.

Write each factor as its mean plus a deviation, and multiply out. With means m and n,

    f(a) g(b) = m n + n (f(a) - m) + m (g(b) - n) + (f(a) - m) (g(b) - n).

So a main effect is the function averaged over the other covariates, and stays monotone.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import combinations
from operator import mul

from shapeform.arrays import Array
from shapeform.terms.curves import Product

# The values of each component, keyed by the indices of its covariates.
AnovaComponents = dict[tuple[int, ...], Array]


def decompose_products(products: Iterable[Product], x: Array, reference: Array) -> AnovaComponents:
    """Return the components of the sum of ``products`` at ``x`` ``(row_count, covariate_count)``.

    The means are over the rows of ``reference`` ``(point_count, covariate_count)``.
    """
    return sum_components(part for p in products for part in _expand_product(p, x, reference))


def _expand_product(
    product: Product, x: Array, reference: Array
) -> Iterator[tuple[tuple[int, ...], Array]]:
    means = {curve.axis: curve(reference[:, curve.axis]).mean() for curve in product}
    deviations = {curve.axis: curve(x[:, curve.axis]) - means[curve.axis] for curve in product}
    for order in range(1, len(product) + 1):
        for axes in combinations(means, order):
            yield axes, reduce(mul, (deviations[j] if j in axes else means[j] for j in means))


def sum_components(components: Iterable[tuple[tuple[int, ...], Array]]) -> AnovaComponents:
    """Sum the ``components`` that have the same covariates, with main effects first."""
    total: AnovaComponents = {}
    for axes, values in components:
        key = tuple(sorted(axes))
        total[key] = total.get(key, 0) + values
    return {axes: total[axes] for axes in sorted(total, key=lambda axes: (len(axes), axes))}
