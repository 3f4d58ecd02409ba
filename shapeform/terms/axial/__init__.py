"""``axial``: multilinear interpolation of lattice values, concave or convex along each axis.

This is appendix A of "Totally Concave Regression": constraints (46) and interpolation (47).
"""

from shapeform.formula import CURVATURES, DIRECTIONS, Signature, Traits
from shapeform.terms.axial.block import build_blocks
from shapeform.terms.axial.function import AxialFunction
from shapeform.terms.kind import TermKind
from shapeform.terms.lattice import LatticeFunction, use_tc_if_univariate
from shapeform.terms.smooth import SplineFunction

AXIAL = TermKind(
    Signature((*CURVATURES, *DIRECTIONS, "bins", "knots", "smooth", "by"), Traits(curvature=-1)),
    use_tc_if_univariate(build_blocks),
    (AxialFunction, LatticeFunction, SplineFunction),
)
