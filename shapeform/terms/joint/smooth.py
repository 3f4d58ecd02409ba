"""The smooth ``joint``: a plane plus a penalized nonnegative combination of concave functions.

A convex term is a negated concave one. All basis functions reach their minimum slope along a
covariate in the same limit, so one constraint per monotone covariate is exact.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.formula import TermSpec
from shapeform.terms import smooth
from shapeform.terms.axes import Box
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.joint.basis import JointBasis
from shapeform.terms.joint.families import FunctionGroup, build_ridges, build_soft_minima
from shapeform.terms.joint.function import JointFunction
from shapeform.terms.joint.pilot_geometry import PilotGeometry, make_standardizing_box
from shapeform.terms.lattice import TC
from shapeform.terms.smooth.block import Prior, SmoothBlock, build_basis_matrix
from shapeform.terms.smooth.conditions import MinSumConstraint, ShapeConstraints
from shapeform.terms.smooth.prior import subsample_rows

_AFFINE_ATOL = 1e-8  # a function with smaller residuals from a plane is affine
_SINGULAR_RTOL = 1e-4  # directions below it would get slopes too steep to use


def build_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> list[SmoothBlock]:
    """Build one block per index array in ``parts``, on a small basis until there are pilot
    estimates.
    """
    term = spec.term
    if len(term.x) == 1:
        return smooth.build_blocks(spec.with_options(traits=TC.signature.traits), x, weights, parts)
    Box.from_covariates(term, x)
    counts = np.ones(len(x), dtype=int) if spec.pattern_sizes is None else spec.pattern_sizes
    pilots = spec.pilot_estimates or (None,) * len(parts)
    return [
        _build_block(term, x[rows], counts[rows], pilot, len(parts))
        for rows, pilot in zip(parts, pilots)
    ]


def add_pilot_estimates(
    spec: BasisSpec, x: Array, response: Array, weights: Array, parts: Sequence[Array]
) -> BasisSpec:
    """Return ``spec`` with a ``PilotGeometry`` of ``response`` on ``x`` for each of ``parts``."""
    pilots = []
    for rows in parts:
        concave = -spec.term.curvature[0] * response[rows]
        pilots.append(PilotGeometry.from_response(x[rows], concave, weights[rows]))
    return replace(spec, pilot_estimates=tuple(pilots))


def _build_block(
    term: TermSpec, x: Array, counts: Array, pilot: PilotGeometry | None, levels: int
) -> SmoothBlock:
    sign, width = -term.curvature[0], 1 + x.shape[1]
    x_by_row = np.repeat(x, counts, axis=0)
    box = pilot.box if pilot else make_standardizing_box(x_by_row)
    sample = x_by_row[subsample_rows(x_by_row)]
    ridges, families = build_ridges(box.scale(sample), len(x_by_row), levels, pilot)
    minima, extra = build_soft_minima(pilot) if pilot else (np.zeros((0, 1, width)), [])
    basis = JointBasis(box, ridges, minima)
    prior = _build_prior(basis, families + extra, sample, sign)
    matrix = [
        sign * basis.compute_asymptotic_slopes(axis, direction * sign) @ prior.transform
        for axis, direction in enumerate(term.direction)
        if direction
    ]
    if pilot and pilot.planes:  # the unperturbed soft minimum's weight stays nonnegative
        matrix.append(sign * prior.transform[-len(extra[-1].weights)])
    constraints = [MinSumConstraint([(slice(None), np.array(matrix)[:, None])])] if matrix else []
    names = [covariate.label for covariate in term.x]
    constrained = np.array(term.direction) != 0
    to_function = partial(JointFunction.from_coefficients, sign, basis)
    label = f"smooth: {basis.size - width:,} {'concave' if sign > 0 else 'convex'} functions"
    shape = ShapeConstraints(constraints.copy, prior.transform.shape[1])
    basis_matrix = build_basis_matrix(basis, x)
    return SmoothBlock.from_basis(
        basis, prior, shape, basis_matrix, names, constrained, to_function, label
    )


def _build_prior(
    basis: JointBasis, families: list[FunctionGroup], sample: Array, sign: int
) -> Prior:
    """Build the prior, with each variable residualized on the affine functions over ``sample``."""
    width = basis.ridges.shape[1]
    affine, curved = np.split(basis(sample), [width], axis=1)
    planes = np.linalg.lstsq(affine, curved, _SINGULAR_RTOL)[0]
    families = _drop_affine_groups(families, curved - affine @ planes)
    weights = linalg.block_diag(np.zeros((0, 0)), *(family.weights for family in families))
    trends = planes @ weights
    slopes = np.eye(basis.size, width - 1, -1)
    transform = np.hstack([slopes, sign * np.vstack([-trends, weights])])
    groups = linalg.block_diag(np.zeros((0, width - 1)), *(family.groups for family in families))
    inflation = [
        np.broadcast_to(family.undersmoothing_factor, family.weights.shape[1])
        for family in families
    ]
    return Prior(
        transform,
        groups,
        slopes=np.arange(width - 1),
        constant=np.arange(basis.size) == 0,
        nonnegative=np.arange(transform.shape[1]) >= width - 1,
        undersmoothing_factor=np.concatenate([np.ones(width - 1), *inflation]),
    )


def _drop_affine_groups(families: list[FunctionGroup], residuals: Array) -> list[FunctionGroup]:
    """Remove the variables of a group that is affine, such as the minimum of duplicate covariates.

    Otherwise its variance would grow until it fitted rounding errors.
    """
    offsets = np.cumsum([len(family.weights) for family in families])
    return [
        f
        if np.abs(part).max() > _AFFINE_ATOL
        else FunctionGroup(f.weights[:, :0], np.zeros((0, 0)))
        for f, part in zip(families, np.split(residuals, offsets, axis=1))
    ]
