"""The smooth form of a term: penalized marginal bases with shape constraints on the coefficients.

``tc``, ``em``, ``axial`` and ``spline`` share the basis and penalties, and differ in constraints.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth.basis import SplineBasis
from shapeform.terms.smooth.block import Prior, SmoothBlock, build_basis_matrix
from shapeform.terms.smooth.conditions import ShapeConstraints
from shapeform.terms.smooth.function import SplineFunction
from shapeform.terms.smooth.modes import ModeBlock
from shapeform.terms.smooth.prior import build_component_priors
from shapeform.terms.smooth.shapes import build_mode_differences, build_shape_constraints
from shapeform.terms.smooth.sizing import (
    MarginalBuilder,
    build_basis,
    compute_distributions,
)
from shapeform.terms.smooth.splines import BSplineBasis

__all__ = [
    "BSplineBasis",
    "SmoothBlock",
    "SplineBasis",
    "SplineFunction",
    "build_blocks",
]


def build_blocks(
    spec: BasisSpec,
    x: Array,
    weights: Array,
    parts: Sequence[Array],
    build_marginal: MarginalBuilder = BSplineBasis.from_distribution,
) -> list[SmoothBlock]:
    """Build one block per index array in ``parts``, on knots shared by all rows of ``x``
    ``(row_count, covariate_count)`` under ``weights``. ``build_marginal`` gives each covariate's
    marginal basis.
    """
    term = spec.term
    row_count = len(x) if spec.pattern_sizes is None else int(spec.pattern_sizes.sum())
    box, distributions = compute_distributions(spec, x, weights)
    basis = build_basis(spec, box, distributions, row_count, len(parts), build_marginal)
    components = build_component_priors(spec, basis, distributions)
    expand = [c.transform for c in components]
    conditions = partial(build_shape_constraints, term, basis, expand)
    starts = np.cumsum([0, *(matrix.shape[1] for matrix in expand)]).tolist()
    mains = components[: len(term.covariates)]
    with_slope = [axis for axis, main in enumerate(mains) if not main.groups[:, 0].any()]
    prior = Prior(
        linalg.block_diag(*expand),
        linalg.block_diag(*(c.groups for c in components)),
        slopes=np.array(starts)[with_slope],
        constant=np.arange(basis.size) < basis.offsets[1],
        components=dict(zip(basis.components, map(slice, starts, starts[1:]))),
    )
    names = [term.covariates[axis].label for axis in with_slope]
    constrained = np.array(term.direction + (0,) * len(term.z))[with_slope] != 0
    constrained |= term.mode_shape is not None
    to_function = partial(SplineFunction.from_coefficients, term, basis)
    label = f"smooth: {basis.size:,} spline coefficients"
    make_block: Callable[..., SmoothBlock] = SmoothBlock.from_basis
    if term.mode_shape:
        make_block = partial(
            ModeBlock.from_basis, differences=build_mode_differences(term, basis, prior.transform)
        )
    shape = ShapeConstraints(conditions, prior.transform.shape[1])
    matrices = (build_basis_matrix(basis, x if len(rows) == len(x) else x[rows]) for rows in parts)
    return [
        make_block(basis, prior, shape, m, names, constrained, to_function, label) for m in matrices
    ]
