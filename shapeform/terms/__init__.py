"""The kinds of shaped term. A new kind is one module here and one row of ``KINDS``."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shapeform.arrays import Array
from shapeform.formula import ModelGraph, TermSpec
from shapeform.formula import parse_formula as parse_with
from shapeform.terms import axial, joint, lattice, maxmin, products, spline
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.kind import TermKind
from shapeform.terms.smooth.sizing import count_requested_knots, is_product_term
from shapeform.terms.smooth.splines import MAX_KNOTS

_MAX_ORDER, _MAX_INTERACTIONS = 3, 45  # bound a smooth surrogate's cost

KINDS: dict[str, TermKind] = {
    "tc": lattice.TC,
    "mars": lattice.MARS,
    "em": lattice.EM,
    "hk": lattice.HK,
    "axial": axial.AXIAL,
    "joint": joint.JOINT,
    "spline": spline.SPLINE,
    "maxmin": maxmin.MAXMIN,
}


def parse(formula: str) -> ModelGraph:
    """Parse and check a formula without any data.

    Examples
    --------
    >>> print(parse("log(y) ~ tc(a, b, convex=[b]) + x*z - x"))
    log(y) ~ tc(a, b, convex=[b]) + z + x:z
    # |- response log(y)
    # |- intercept
    # |- tc(a, b, convex=[b])
    # |     a: concave
    # |     b: convex
    # |- z
    # `- x:z
    """
    return parse_with(formula, {name: kind.signature for name, kind in KINDS.items()})


def build_term_blocks(
    spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
) -> Sequence[TermBlock]:
    """Build one block per ``by`` level from ``x`` ``(row_count, covariate_count)``, ``weights``
    ``(row_count,)`` and the row indices of each level in ``parts``.
    """
    if is_product_term(spec.term):
        return products.build_blocks(spec, x, weights, parts)
    kind = KINDS[spec.term.kind]
    builder = kind.build_smooth_blocks if spec.term.smooth else kind.build_blocks
    return builder(spec, x, weights, parts)


def resolve_term_form(term: TermSpec, x: Array) -> TermSpec:
    """Return ``term``, with ``V="cv"`` instead of smoothing if ``x`` gives it too many knots."""
    takes_bound = "V" in KINDS[term.kind].signature.options
    if term.smooth and takes_bound and count_requested_knots(term, x) > MAX_KNOTS:
        return replace(term, smooth=None, V="cv")
    return term


def get_smooth_surrogate(term: TermSpec) -> TermSpec:
    """Return the penalized spline term that replaces ``term`` in inference."""
    if term.smooth:
        return term
    order = min(len(term.covariates), term.s if term.traits.limits_order else 2, _MAX_ORDER)
    if math.comb(len(term.covariates), order) > _MAX_INTERACTIONS:
        order = 2 if math.comb(len(term.covariates), 2) <= _MAX_INTERACTIONS else 1
    kind = "spline" if term.traits.has_joint_curvature else term.kind
    return replace(term, kind=kind, smooth=1.0, V=None, spacing=None, s=order)
