"""The registry entry for one kind of term."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shapeform.arrays import Array
from shapeform.formula import Signature
from shapeform.terms import products, smooth
from shapeform.terms.base import TermBlock
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.function import Function
from shapeform.terms.smooth.block import Basis
from shapeform.terms.smooth.cyclic import CyclicBasis
from shapeform.terms.smooth.format2 import TruncatedTensorBasis
from shapeform.terms.smooth.marginal import MarginalBasis
from shapeform.terms.smooth.splines import LineBasis

# (spec, x, weights, row indices of each level) -> one block per level
Builder = Callable[[BasisSpec, Array, Array, Sequence[Array]], Sequence[TermBlock]]
# (spec, x, response, weights, row indices of each level) -> the spec with pilot estimates
Refiner = Callable[[BasisSpec, Array, Array, Array, Sequence[Array]], BasisSpec]


@dataclass(frozen=True)
class TermKind:
    """A term's formula ``signature``, its block builders, and its function and basis classes."""

    signature: Signature
    build_blocks: Builder
    function_types: tuple[type[Function], ...]
    build_smooth_blocks: Builder = (
        smooth.build_blocks
    )  # also builds the smooth surrogate for inference
    refine: Refiner | None = None  # if the smooth basis depends on the response
    # The basis and marginal basis classes of its smooth blocks.
    basis_types: tuple[type[Basis | MarginalBasis], ...] = (
        smooth.SplineBasis,
        products.ProductBasis,
        TruncatedTensorBasis,
        smooth.BSplineBasis,
        CyclicBasis,
        LineBasis,
    )
