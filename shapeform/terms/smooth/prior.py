"""Construct a smooth term's penalized variables and their variance components.

A main effect has the penalty of its marginal basis. An interaction multiplies the marginal bases'
lines and penalized functions (hinges, for B-splines). It has one variance for its first product,
that of the lines, and another for all other products.
"""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth.basis import SplineBasis
from shapeform.terms.smooth.covariate_distribution import CovariateDistribution
from shapeform.terms.smooth.marginal import MarginalBasis, MarginalPenalty
from shapeform.terms.smooth.sizing import get_knot_axes, is_screened

_MAX_SAMPLE_SIZE = 2_000  # rows or distinct values that estimate a distribution
# With many covariates nearly every sample has an outlier, so these rank blends are imposed.
_MIN_MAIN_BLEND, _SCREENED_INTERACTION_BLEND = 0.7, 1.0
_EXPONENT = 0.8  # empirical: of the hinge variances in an interaction, as ridges are not smooth
_PRODUCT_VARIANCE = 4.0  # empirical: of hinge times hinge, relative to hinge times slope
_EIGENVALUE_RTOL = 1e-9  # relative to the largest variance


@dataclass(frozen=True)
class ComponentPrior:
    """One component's ``transform`` and variance ``groups``, as in ``Prior``."""

    transform: Array
    groups: Array


@dataclass(frozen=True)
class _Margin:
    """A marginal basis's ``penalty``, and its ``gram`` matrix on the data."""

    penalty: MarginalPenalty
    gram: Array

    def normalize(self, columns: Array) -> Array:
        """Scale ``columns`` so that their mean squares on the data sum to one."""
        return columns / (np.sqrt(np.sum(columns * (self.gram @ columns))) or 1.0)


def subsample_rows(x: Array) -> Array:
    """Return indices of a subsample of ``x`` with each column's extremes, so no hinge
    is all zero.
    """
    indices = np.arange(0, len(x), 1 + len(x) // _MAX_SAMPLE_SIZE)
    return np.unique(np.concatenate([indices, x.argmin(0), x.argmax(0)]))


def build_component_priors(
    spec: BasisSpec, basis: SplineBasis, distributions: list[CovariateDistribution]
) -> list[ComponentPrior]:
    """Return the prior of each component of ``basis``, given the covariates' ``distributions``."""
    term = spec.term
    samples = [d.downsample(_MAX_SAMPLE_SIZE) for d in distributions]
    u = basis.box.scale_knots([sample.values for sample in samples])
    weights = [sample.weights / sample.weights.sum() for sample in samples]
    count, screening = len(term.covariates), is_screened(term)
    signs = term.curvature + (0,) * len(term.z)
    priors, blend = [], np.zeros(count)
    for j, marginal in enumerate(basis.main_marginals):
        if not signs[j]:
            blend[j] = marginal.choose_rank_blend(u[j], weights[j], _MIN_MAIN_BLEND * screening)
        penalty = _build_margin(marginal, u[j], weights[j], blend[j], centered=True).penalty
        priors.append(_build_main_prior(penalty, bool(signs[j] or (blend[j] and not screening))))

    if screening:
        blend[blend > 0] = _SCREENED_INTERACTION_BLEND
    used = {factor for c in basis.components[count:] for factor in c.factors}
    # Total shape constraints refer to the lower corner, so those interactions are zero there.
    centered = not term.traits.has_total_shape
    coarse = {(j, m): _build_margin(m, u[j], weights[j], blend[j], centered) for j, m in used}
    for component in basis.components[count:]:
        margins = [coarse[factor] for factor in component.factors]
        if len(get_knot_axes(term, component.axes)) == 1 and len(margins) == 2:
            priors.append(_build_coefficient_prior(*margins))
        elif centered:
            priors.append(_build_centered_prior(margins))
        else:
            priors.append(_build_corner_prior(margins, [signs[axis] for axis in component.axes]))
    return priors


def _build_margin(
    marginal: MarginalBasis,
    u: Array,
    weights: Array,
    blend: float,
    centered: bool,
) -> _Margin:
    """Return the penalty of ``marginal``. If ``centered``, its line has mean zero on the data, and
    its other functions are orthogonal to the constant and the line.
    """
    penalty, values = marginal.build_penalty(u, weights, blend), marginal.evaluate_dense(u)
    gram = values.T * weights @ values
    if not centered:
        return _Margin(penalty, gram)
    null = np.column_stack([np.ones(len(marginal)), penalty.line])
    others = np.hstack([penalty.penalized, penalty.extra])
    others -= null @ np.linalg.lstsq(null.T @ gram @ null, null.T @ gram @ others)[0]
    penalized, extra = np.hsplit(others, [penalty.penalized.shape[1]])
    line = penalty.line - weights @ values @ penalty.line
    return _Margin(replace(penalty, line=line, penalized=penalized, extra=extra), gram)


def _build_main_prior(penalty: MarginalPenalty, has_extra: bool) -> ComponentPrior:
    parts = [(penalty.line, np.zeros((0, penalty.line.shape[1])))]
    if penalty.penalized.size:
        parts.append((penalty.penalized, penalty.groups))
        if has_extra:
            parts.append((penalty.extra, np.eye(penalty.extra.shape[1])))
    columns, groups = zip(*parts)
    return ComponentPrior(np.hstack(columns), linalg.block_diag(*groups))


def _build_coefficient_prior(x: _Margin, z: _Margin) -> ComponentPrior:
    """Return the prior of a main effect of ``x``, with its line penalized, times the line of ``z``."""
    line, penalized = x.penalty.line, x.penalty.penalized
    columns = np.hstack([x.normalize(line), x.normalize(penalized)])
    groups = linalg.block_diag(np.eye(line.shape[1]), x.penalty.groups)
    return ComponentPrior(np.kron(columns, z.normalize(z.penalty.line)), groups[groups.any(axis=1)])


def _build_corner_prior(margins: list[_Margin], signs: list[int]) -> ComponentPrior:
    """Return all products of lines and hinges; the shape constrains their coefficients' signs."""
    columns = []
    for is_hinge in product((False, True), repeat=len(margins)):
        # A concave hinge times a convex one has neither shape.
        if len({sign for sign, hinged in zip(signs, is_hinge) if hinged}) <= 1:
            factors = [
                m.normalize(m.penalty.penalized if hinged else m.penalty.line)
                for m, hinged in zip(margins, is_hinge)
            ]
            columns.append(reduce(np.kron, factors))
    expand = np.hstack(columns)
    return ComponentPrior(expand, _make_two_groups(np.arange(expand.shape[1]) > 0))


def _build_centered_prior(margins: list[_Margin]) -> ComponentPrior:
    """Return the products of lines and hinge principal components, by decreasing variance."""
    factors, variances = zip(*map(_compute_components, margins))
    variance = reduce(np.kron, variances)
    is_hinge = [
        np.arange(len(v)) >= (m.penalty.leading_count or 1) for m, v in zip(margins, variances)
    ]
    hinge_counts = np.sum(np.meshgrid(*is_hinge, indexing="ij"), axis=0).ravel()
    order = np.lexsort([-variance, hinge_counts > 0])
    std = np.sqrt(variance * np.where(hinge_counts > 1, _PRODUCT_VARIANCE, 1))
    groups = _make_two_groups(hinge_counts[order] > 0)
    return ComponentPrior((reduce(np.kron, factors) * std)[:, order], groups)


def _compute_components(margin: _Margin) -> tuple[Array, Array]:
    """Return the line and the hinges' principal components (mean square one), and their
    variances.
    """
    line, hinges = margin.penalty.line, margin.penalty.penalized
    values, vectors = np.linalg.eigh(hinges.T @ margin.gram @ hinges)
    # A component that vanishes on the data would be scaled up without limit.
    largest = max(values.max(initial=0), np.trace(line.T @ margin.gram @ line))
    nonzero = np.flatnonzero(values > _EIGENVALUE_RTOL * largest)[::-1]
    components = hinges @ vectors[:, nonzero] / np.sqrt(values[nonzero])
    variances = values[nonzero] ** _EXPONENT
    for part in np.split(variances, [margin.penalty.leading_count]):
        part /= part.sum() or 1.0
    return np.hstack([margin.normalize(line), components]), np.append(
        np.ones(line.shape[1]), variances
    )


def _make_two_groups(hinged: Array) -> Array:
    """Return one variance group for the variables outside the mask ``hinged``, and one for those in it."""
    groups = np.array([~hinged, hinged], dtype=float)
    return groups[groups.any(axis=1)]
