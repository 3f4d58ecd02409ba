"""The form of a smooth term with many covariates or with factors: sums of products of features.

Every column is penalized, and `selection.products` chooses the columns and their variances.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.products.basis import ProductBasis
from shapeform.terms.products.block import ProductBlock
from shapeform.terms.products.cuts import CutPool
from shapeform.terms.products.function import ProductFunction
from shapeform.terms.products.prior import ProductPrior
from shapeform.terms.smooth.block import Prior
from shapeform.terms.smooth.conditions import ShapeConstraints

__all__ = ["ProductBasis", "ProductBlock", "ProductFunction", "ProductPrior", "build_blocks"]


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> list[ProductBlock]:
    """Build one block per index array in ``parts``, on a basis shared by all rows of ``x``
    ``(row_count, covariate_count)`` under ``weights``.
    """
    term, selected = spec.term, spec.product_prior
    row_count = len(x) if spec.pattern_sizes is None else int(spec.pattern_sizes.sum())
    selected = selected or ProductPrior.from_covariates(term, x, weights, row_count)
    basis, pools = selected.build_compact_basis(), selected.pools
    # REML may rescale each pool of variances, but keeps the selected ratios within it.
    groups = np.equal.outer(np.unique(pools), pools) * selected.variances @ selected.loadings
    no_slopes, constant = np.zeros(0, dtype=int), np.arange(basis.size) == 0
    make_block = partial(
        ProductBlock.from_basis,
        basis,
        Prior(
            np.eye(basis.size, basis.size - 1, -1), groups[groups.any(axis=1)], no_slopes, constant
        ),
        ShapeConstraints(list, basis.size - 1),
        names=[],
        constrained=no_slopes > 0,
        to_function=partial(ProductFunction.from_coefficients, term, basis),
        description=f"smooth: {basis.size - 1:,} penalized features and products",
        product_prior=selected,
        cuts=CutPool(term, basis),
    )
    return [make_block(basis.build_matrix(x if len(r) == len(x) else x[r])) for r in parts]
