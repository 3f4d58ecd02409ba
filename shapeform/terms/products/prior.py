"""The prior of a product term: which components it has, their sizes and their variances.

An interaction's covariance is the product of its covariates' (a smoothing spline ANOVA; Gu, 2013),
truncated to the products of features that have the largest prior mean square.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.formula.cycles import get_periods
from shapeform.terms.products.basis import Component, ProductBasis
from shapeform.terms.products.features import Features, Pool, spread_indices

# Knots of a number, as rows per knot and limits. Under a shape each knot is a variable and a
# constraint, so there are fewer, and all shaped covariates share a budget. All are empirical.
_ROWS_PER_KNOT, _MIN_KNOTS, _MAX_KNOTS = 60, 32, 256
_SHAPED_ROWS_PER_KNOT, _SHAPED_KNOT_LIMITS = 800, (24, 72)
_SHAPED_KNOT_BUDGET, _MIN_BUDGETED_KNOTS = 420, 14
_KNOTS_PER_FEATURE = 3  # resolve the highest frequency that a fit uses
_INITIAL_CURVE_SIZE, INITIAL_LEVEL_COUNT, INITIAL_PRODUCT_COUNT = 7, 100, 10

Request = tuple[tuple[int, ...], int, float]  # a component's covariates, size and variance


@dataclass(frozen=True, eq=False)
class ComponentPrior:
    """The columns of ``component`` have the prior variances ``variances @ loadings``.

    ``pools`` gives the kind of each variance. The columns have ``mean_squares`` under independent
    covariates, and there can be up to ``max_size`` of them.
    """

    component: Component
    pools: tuple[Pool, ...]
    loadings: Array
    variances: Array
    mean_squares: Array
    max_size: int

    @classmethod
    def from_features(
        cls,
        features: Sequence[Features],
        axes: tuple[int, ...],
        size: int,
        variances: Array | float,
    ) -> Self:
        """Return the prior of the covariates ``axes`` with at most ``size`` columns."""
        factors = [features[axis] for axis in axes]
        if len(axes) == 1:
            pools, max_size = tuple(factors[0].loadings), factors[0].main_count
            indices = np.arange(min(size, max_size))[:, None]
            loadings = np.array([row[:size] for row in factors[0].loadings.values()])
        else:
            pools = (Pool.PAIR if len(axes) == 2 else Pool.TRIPLE,)
            max_size = math.prod(len(factor.ranking[0]) for factor in factors)
            indices = _rank_products(factors, size)
            pairs = zip(factors, indices.T)
            loadings = np.prod([f.interaction_variances[i] for f, i in pairs], axis=0)[None]
        variances = np.full(len(pools), variances)
        squares = np.prod([f.mean_squares[i] for f, i in zip(factors, indices.T)], axis=0)
        return cls(Component(axes, indices), pools, loadings, variances, squares, max_size)

    @property
    def signals(self) -> Array:
        """The prior mean square of each column times its coefficient."""
        return np.asarray(self.variances @ self.loadings * self.mean_squares)

    def select_columns(self, mask: Array) -> Self:
        """Return the prior of the columns in ``mask``."""
        component = Component(self.component.axes, self.component.features[mask])
        return replace(
            self,
            component=component,
            loadings=self.loadings[:, mask],
            mean_squares=self.mean_squares[mask],
        )


@dataclass(frozen=True, eq=False)
class ProductPrior:
    """Each covariate's ``features``, and the priors ``parts``, with the main effects first."""

    term: TermSpec
    features: tuple[Features, ...]
    parts: tuple[ComponentPrior, ...] = ()

    @classmethod
    def from_covariates(cls, term: TermSpec, x: Array, weights: Array, row_count: int) -> Self:
        """Return the small prior from which selection starts: the main effects and the formula's
        interactions, for ``x`` ``(pattern_count, covariate_count)`` under ``weights``.
        """
        features, sizes = [], []
        for axis, values in enumerate(x.T):
            if term.level_counts and term.level_counts[axis]:
                features.append(Features.from_levels(values, weights, term.level_counts[axis]))
                sizes.append(INITIAL_LEVEL_COUNT)
                continue
            is_shaped = bool(term.direction[axis] or term.curvature[axis])
            knot_count = min(max(row_count // _ROWS_PER_KNOT, _MIN_KNOTS), _MAX_KNOTS)
            spacing = term.spacing[axis] if term.spacing else None
            default = _count_shaped_knots(term, row_count) if is_shaped else knot_count
            has_curvature, (period,) = bool(term.curvature[axis]), get_periods([term.x[axis]])
            features.append(
                Features.from_numbers(values, weights, spacing or default, has_curvature, period)
            )
            # A truncated expansion cannot be flat on an interval, so a shape gets all features.
            sizes.append(features[-1].main_count if is_shaped else _INITIAL_CURVE_SIZE)
        requests: list[Request] = [((axis,), size, 1.0) for axis, size in enumerate(sizes)]
        requests += [(axes, INITIAL_PRODUCT_COUNT, 1.0) for axes in term.interactions or ()]
        return cls(term, tuple(features)).add_components(requests)

    @cached_property
    def basis(self) -> ProductBasis:
        knots, tables = zip(*((features.knots, features.table) for features in self.features))
        return ProductBasis(knots, tables, tuple(part.component for part in self.parts))

    @cached_property
    def loadings(self) -> Array:
        """The map ``(variance_count, basis.size - 1)`` from `variances` to those of the columns."""
        return linalg.block_diag(np.zeros((0, 0)), *(part.loadings for part in self.parts))

    @property
    def variances(self) -> Array:
        return np.concatenate([[], *(part.variances for part in self.parts)])

    @property
    def pools(self) -> Array:
        return np.array([pool for part in self.parts for pool in part.pools], dtype=int)

    def add_components(self, requests: Sequence[Request]) -> Self:
        """Add a component for each of ``requests`` whose covariates all vary."""
        added = (
            ComponentPrior.from_features(self.features, *request)
            for request in requests
            if all(self.features[axis].main_count for axis in request[0])
        )
        return replace(self, parts=(*self.parts, *added))

    def with_variances(self, variances: Array) -> Self:
        """Return the prior with other ``variances`` ``(variance_count,)``."""
        by_part = np.split(variances, np.cumsum([len(part.pools) for part in self.parts]))
        pairs = zip(self.parts, by_part)
        return replace(self, parts=tuple(replace(part, variances=v) for part, v in pairs))

    def build_compact_basis(self) -> ProductBasis:
        """Return `basis` with only the features that it uses, and the knots that those need."""
        kept_knots = []
        for features, used in zip(self.features, self.basis.find_used_features()):
            count = len(features.knots)
            if Pool.ROUGH_CURVE in features.loadings and not self.term.spacing:
                highest = used[used < features.main_count].max()
                count = max(_KNOTS_PER_FEATURE * highest, _MIN_KNOTS)
            kept_knots.append(spread_indices(len(features.knots), count))
        return self.basis.restrict_knots(kept_knots)


def _count_shaped_knots(term: TermSpec, row_count: int) -> int:
    shaped_count = int(np.logical_or(term.direction, term.curvature).sum())
    supported = int(np.clip(row_count // _SHAPED_ROWS_PER_KNOT, *_SHAPED_KNOT_LIMITS))
    return min(supported, max(_SHAPED_KNOT_BUDGET // shaped_count, _MIN_BUDGETED_KNOTS))


def _rank_products(factors: Sequence[Features], count: int) -> Array:
    """Return the feature indices ``(count, len(factors))`` of the highest-variance products."""
    ranks, squares = np.zeros((1, 0), dtype=int), np.ones(1)
    for factor in factors:
        indices, factor_squares = factor.ranking
        products = np.outer(squares, factor_squares[:count])
        best = np.argsort(-products, axis=None, kind="stable")[:count]
        previous, current = np.unravel_index(best, products.shape)
        ranks, squares = np.column_stack([ranks[previous], indices[current]]), products.flat[best]
    return ranks
