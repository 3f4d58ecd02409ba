"""The columns of the null models and the alternatives of score tests, by covariate pattern."""

from dataclasses import replace
from functools import reduce
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.formula.cycles import get_periods
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.products import ProductBasis, ProductPrior
from shapeform.terms.products.basis import Component
from shapeform.terms.smooth.sizing import list_interactions

_MAX_QUANTILE_ROWS = 50_000
# These bound the number of scores, whose square the time grows with.
_MAX_TESTED_LEVELS, _MAX_TESTED_PRODUCTS = 8, 500

Subset = tuple[int, ...]


def list_subsets(spec: BasisSpec) -> tuple[Subset, ...]:
    """Return the covariate indices of each interaction of ``spec``."""
    return list_interactions(convert_to_spline(spec))


def select_pairs(spec: BasisSpec, widths: list[int]) -> tuple[list[Subset], int]:
    """Return the pairs of covariates whose interaction is tested, given each one's column count in
    ``widths``, and the column count of the other pairs that the fit could have selected.
    """
    term = convert_to_spline(spec).term
    pairs: list[Subset] = [
        pair for subset in list_subsets(spec) for pair in combinations(subset, 2)
    ]
    if term.interactions is None and term.s > 1:
        pairs += combinations(range(len(widths)), 2)
    counts = {pair: count for pair in pairs if (count := widths[pair[0]] * widths[pair[1]])}
    totals = np.cumsum(list(counts.values()))
    tested = list(counts)[: totals.searchsorted(_MAX_TESTED_PRODUCTS, side="right")]
    return tested, sum(counts.values()) - sum(counts[pair] for pair in tested)


def convert_to_spline(spec: BasisSpec) -> BasisSpec:
    """Return ``spec``, as a spline with all pairwise interactions if it has joint curvature."""
    if not spec.term.traits.has_joint_curvature:
        return spec
    return spec.with_options(kind="spline", s=min(len(spec.term.covariates), 2), spacing=None)


def remove_interactions(spec: BasisSpec) -> BasisSpec:
    """Return the basis of the main effects of ``spec``."""
    if prior := spec.product_prior:
        prior = replace(prior, parts=tuple(p for p in prior.parts if len(p.component.axes) == 1))
    additive = convert_to_spline(spec).with_options(s=1, interactions=None)
    return replace(additive, interactions=None, product_prior=prior)


def scale_covariates(bound_model: BoundModel, term_index: int) -> Array:
    """Return the covariates scaled to [0, 1]. The column of a factor or a constant is zero."""
    x = bound_model.inputs.covariates[term_index]
    ranges = np.ptp(x, axis=0)
    ranges[np.flatnonzero(bound_model.bases[term_index].term.level_counts)] = 0
    return (x - x.min(axis=0)) / np.where(ranges > 0, ranges, np.inf)


def list_linear_columns(bound_model: BoundModel, term_index: int, u: Array) -> list[Array]:
    """Return each covariate's column of the scaled ``u``, the indicators of a factor's most
    frequent levels, or a cyclic covariate's sine and cosine.
    """
    x, columns = bound_model.inputs.covariates[term_index], list(u.T[..., None])
    term = bound_model.bases[term_index].term
    for j in np.flatnonzero(term.level_counts).tolist():
        levels = np.argsort(-np.bincount(x[:, j].astype(int), bound_model.weights), kind="stable")
        columns[j] = np.equal.outer(x[:, j], levels[:_MAX_TESTED_LEVELS]).astype(float)
    for j, period in enumerate(get_periods(term.x)):
        if period:
            columns[j] = np.sin(2 * np.pi * (x[:, j, None] / period + [0, 0.25]))
    return columns


def build_multilinear_columns(bound_model: BoundModel, term_index: int, u: Array) -> Array:
    """Return the term's main effects and interactions, with each number linear, as in ``u``."""
    spec = bound_model.bases[term_index]
    if spec.product_prior:
        return _linearize_basis(spec.product_prior)(bound_model.inputs.covariates[term_index])[
            :, 1:
        ]
    linear = list_linear_columns(bound_model, term_index, u)
    products = (reduce(cross_columns, (linear[j] for j in s)) for s in list_subsets(spec))
    return np.hstack([*linear, *products])


def _linearize_basis(prior: ProductPrior) -> ProductBasis:
    """Return the basis of ``prior`` with one centered line for all the features of a number."""
    is_factor = np.array(prior.term.level_counts or (0,) * len(prior.features)) > 0
    tables = tuple(
        f.table if is_kept else (f.knots[:, None] - f.masses @ f.knots) / np.ptp(f.knots)
        for f, is_kept in zip(prior.features, is_factor)
    )
    components = tuple(
        Component(c.axes, np.unique(c.features * is_factor[list(c.axes)], axis=0))
        for c in prior.basis.components
    )
    return ProductBasis(prior.basis.knots, tables, components)


def build_indicators(bound_model: BoundModel, term_index: int) -> Array:
    """Return indicators ``(pattern_count, level_count)`` of ``by``, or one column of ones."""
    codes = bound_model.inputs.groups.get(term_index)
    if codes is None:
        return np.broadcast_to(1.0, (len(bound_model.weights), 1))
    return np.eye(codes.max() + 1)[codes]


def expand_by_level(columns: Array, levels: Array) -> Array:
    return columns if levels.shape[1] == 1 else cross_columns(columns, levels)


def cross_columns(columns: Array, levels: Array) -> Array:
    return (levels.T[:, None] * columns.T).reshape(-1, len(columns)).T


def build_hinges(values: Array, quantiles: tuple[float, ...], out: Array | None = None) -> Array:
    hinges = np.subtract(values, np.quantile(subsample_rows(values), quantiles)[:, None], out=out)
    return np.maximum(hinges, 0, out=hinges).T


def subsample_rows(values: Array) -> Array:
    """Return a systematic subsample of ``values`` for computing quantiles."""
    return values[:: 1 + len(values) // _MAX_QUANTILE_ROWS]
