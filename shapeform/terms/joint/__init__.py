"""``joint``: concave in the ordinary sense, along every line."""

from shapeform.formula import CURVATURES, DIRECTIONS, Signature, Traits
from shapeform.terms.joint import exact, smooth
from shapeform.terms.joint.basis import JointBasis
from shapeform.terms.joint.function import JointFunction
from shapeform.terms.kind import TermKind
from shapeform.terms.lattice import LatticeFunction, use_tc_if_univariate
from shapeform.terms.maxmin import MaxMinFunction
from shapeform.terms.smooth import SplineFunction
from shapeform.terms.smooth.basis import SplineBasis

JOINT = TermKind(
    Signature(
        (*CURVATURES, *DIRECTIONS, "smooth", "by"), Traits(curvature=-1, has_joint_curvature=True)
    ),
    use_tc_if_univariate(exact.build_blocks),
    (MaxMinFunction, LatticeFunction, SplineFunction, JointFunction),
    smooth.build_blocks,
    smooth.add_pilot_estimates,
    (SplineBasis, JointBasis),
)
