"""The four kinds of lattice term: hinges or steps, each with a shape or under a bound."""

from collections.abc import Sequence
from dataclasses import replace

from shapeform.arrays import Array
from shapeform.formula import CURVATURES, DIRECTIONS, Signature, Traits
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.kind import Builder, TermKind
from shapeform.terms.lattice.function import LatticeFunction
from shapeform.terms.lattice.sizing import build_blocks
from shapeform.terms.smooth import SplineFunction

_TC_NOTE = (
    "tc bends along each axis, not jointly, and its curvature strengthens as each other covariate "
    "rises: recoding z as 1 - z is a different model (by= assumes no order)."
)


def _make_kind(flags: tuple[str, ...], traits: Traits) -> TermKind:
    options = (*flags, "s", "bins", "knots", "V", "by", *["smooth"] * (not traits.needs_bound))
    signature = Signature(
        options, replace(traits, limits_order=True), takes_z=not traits.is_piecewise_constant
    )
    return TermKind(signature, build_blocks, (LatticeFunction, SplineFunction))


_TC_TRAITS = Traits(curvature=-1, has_total_shape=True, interaction_note=_TC_NOTE)
TC = _make_kind((*CURVATURES, *DIRECTIONS, "pooled"), _TC_TRAITS)
MARS = _make_kind((), Traits(needs_bound=True))
EM = _make_kind(DIRECTIONS, Traits(direction=1, has_total_shape=True, is_piecewise_constant=True))
HK = _make_kind((), Traits(needs_bound=True, is_piecewise_constant=True))


def use_tc_if_univariate(general: Builder) -> Builder:
    """Wrap the builder ``general`` to use ``tc``, equivalent and faster, for one covariate."""

    def build(
        spec: BasisSpec, x: Array, weights: Array, parts: Sequence[Array]
    ) -> Sequence[TermBlock]:
        if len(spec.term.x) > 1:
            return general(spec, x, weights, parts)
        return build_blocks(spec.with_options(traits=TC.signature.traits), x, weights, parts)

    return build
