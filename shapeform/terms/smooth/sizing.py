"""Choose a smooth term's initial knots. Penalties control smoothness, so the basis only needs to be
large enough.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import DataError
from shapeform.formula.cycles import get_periods
from shapeform.formula.graph import KnotSpacing, TermSpec
from shapeform.terms.axes import Box
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth.basis import SplineBasis, TensorComponent
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution
from shapeform.terms.smooth.cyclic import CyclicBasis
from shapeform.terms.smooth.marginal import MarginalBasis
from shapeform.terms.smooth.splines import BSplineBasis, LineBasis

MAX_COEFFICIENTS = 5_000
_MAX_UNSCREENED = 6  # with more candidate interactions, the data select among them
# Initial knot counts, empirical, as (multiple of the cube root of the row count, maximum). A
# covariate with no more distinct values than the maximum has a knot at each.
_MAIN_KNOTS, _SCREENED_MAIN_KNOTS = (2.0, 32), (1.5, 16)
_PAIR_KNOTS = (0.7, 4)
_MAIN_BUDGET, _INTERACTION_BUDGET = 700, 700  # basis functions for all components and levels
_MIN_MAIN_KNOTS = 6

# (distribution, box, covariate index, knot spacing) -> the basis of that covariate's main effect
MarginalBuilder = Callable[[CovariateDistribution, Box, int, KnotSpacing], MarginalBasis]


def compute_distributions(
    spec: BasisSpec, x: Array, weights: Array
) -> tuple[Box, list[CovariateDistribution]]:
    """Return the box of ``spec``, and the distribution of each column of ``x``."""
    box = _compute_box(spec.term, x)
    distributions = [CovariateDistribution.from_rows(values, weights) for values in x.T]
    for axis in spec.subdivided_axes:
        distributions[axis] = distributions[axis].subdivide()
    return box, distributions


def build_basis(
    spec: BasisSpec,
    box: Box,
    distributions: list[CovariateDistribution],
    row_count: int,
    levels: int,
    build_marginal: MarginalBuilder,
) -> SplineBasis:
    """Build the spline basis of ``spec`` for ``row_count`` observations in ``levels`` groups."""
    term = spec.term
    many_covariates, counts = is_screened(term), dict(spec.knot_counts)
    growth = (row_count / levels) ** (1 / 3)
    rate, limit = _SCREENED_MAIN_KNOTS if many_covariates else _MAIN_KNOTS
    budget = max(_MAIN_BUDGET // (len(term.x) * levels), _MIN_MAIN_KNOTS)
    max_count = min(limit, budget)

    def choose_spacing(axis: int) -> KnotSpacing:
        distribution = distributions[axis]
        if len(distribution) - 2 <= max_count or axis in spec.subdivided_axes:
            return KnotSpacing("all")
        supported = max(distribution.count_regular_values(), rate * len(distribution) ** (1 / 3))
        default = round(min(rate * growth, supported, max_count))
        return KnotSpacing("knots", counts.get((axis,), default))

    spacing = term.spacing or [choose_spacing(axis) for axis in range(len(term.x))]
    builders = [CyclicBasis.from_distribution if p else build_marginal for p in get_periods(term.x)]
    mains = [builders[j](distributions[j], box, j, rule) for j, rule in enumerate(spacing)]
    for j, (main, breaks) in enumerate(zip(mains, spec.pooled_breaks)):
        assert isinstance(main, BSplineBasis)
        knots = np.concatenate([[0], (breaks[1:-1] - box.start[j]) / box.width[j], [1]])
        mains[j] = replace(main, knots=knots, degree=3 if len(knots) > 2 else 1)
    # A shape in x holds only within the range of z, so beyond it the term's extrapolation applies.
    is_unbounded = has_varying_coefficients(term) and not any(term.direction + term.curvature)
    mains += [LineBasis() if is_unbounded else BSplineBasis(np.arange(2.0), 1) for _ in term.z]
    components = [TensorComponent((j,), (main,)) for j, main in enumerate(mains)]

    subsets, coarsen = (
        list_interactions(spec),
        cache(lambda axis, count: mains[axis].coarsen(count)),
    )
    for subset in subsets:
        axes = get_knot_axes(term, subset)
        count = counts.get(axes) or _count_interaction_knots(
            max(len(axes), 2), growth, levels * len(subsets)
        )
        marginals = (coarsen(j, count) if len(axes) > 1 else mains[j] for j in subset)
        components.append(TensorComponent(subset, tuple(marginals)))
    size = levels * sum(component.size for component in components)
    if size > MAX_COEFFICIENTS:
        raise DataError(
            f"{term.label} needs {size:,} spline coefficients; the limit is "
            f"{MAX_COEFFICIENTS:,}. Use fewer knots, covariates or levels, or a lower s"
        )
    return SplineBasis(box, tuple(components))


def has_varying_coefficients(term: TermSpec) -> bool:
    """Return whether ``term`` is a ``spline`` with covariates after ``;``."""
    return bool(term.z) and term.traits.is_tabular


def get_knot_axes(term: TermSpec, axes: tuple[int, ...]) -> tuple[int, ...]:
    """Return the covariate indices of the component whose knots the component ``axes`` has.

    A varying coefficient has the knots of the function of the same covariates without ``z``.
    """
    smooth_axes = tuple(axis for axis in axes if axis < len(term.x))
    return smooth_axes if smooth_axes and has_varying_coefficients(term) else axes


def is_screened(term: TermSpec) -> bool:
    """Return whether ``term`` has so many covariates that its interactions are selected
    from data.
    """
    count = len(term.covariates)
    orders = range(2, max(term.s, 2) + 1)
    return sum(math.comb(count, order) for order in orders) > _MAX_UNSCREENED


def is_product_term(term: TermSpec) -> bool:
    """Return whether ``term`` is fitted by `terms.products`, and not on tensor product splines."""
    is_separable = term.smooth and not (
        term.traits.has_total_shape or term.traits.has_joint_curvature
    )
    is_large = is_screened(term) and not has_varying_coefficients(term)
    return bool(is_separable and (is_large or term.level_counts))


def list_interactions(spec: BasisSpec) -> tuple[tuple[int, ...], ...]:
    """Return the covariate indices of each interaction of ``spec``; initially none if screened."""
    term = spec.term
    if term.interactions is not None:
        return term.interactions
    if spec.interactions is not None or is_screened(term):
        return spec.interactions or ()
    indices, orders = range(len(term.covariates)), range(2, term.s + 1)
    return tuple(subset for order in orders for subset in combinations(indices, order))


def count_requested_knots(term: TermSpec, x: Array) -> int:
    """Return the largest interior knot count that ``knots=`` or ``bins=`` gives a
    column of ``x``.
    """
    counts = [0]
    for rule, values in zip(term.spacing or (), x.T):
        interior = len(np.unique(values)) - 2
        by_rule = {"all": interior, "knots": min(rule.count, interior), "bins": rule.count - 1}
        counts.append(by_rule[rule.rule])
    return max(counts)


def _compute_box(term: TermSpec, x: Array) -> Box:
    """Return the covariates' range or whole period, mirrored where a total shape decreases."""
    is_mirrored = term.traits.is_piecewise_constant and term.traits.has_total_shape
    box = Box.from_covariates(term, x, np.array(term.direction) < 0 if is_mirrored else None)
    periods = get_periods(term.covariates)
    return Box(np.where(periods, 0, box.start), np.where(periods, periods, box.width))


def _count_interaction_knots(order: int, growth: float, component_count: int) -> int:
    rate, limit = _PAIR_KNOTS
    target = min(round(rate * growth), limit) // (order - 1)
    budget = int((_INTERACTION_BUDGET / component_count) ** (1 / order)) - 4
    return min(target, max(budget, 1 if order == 2 else 0))
