"""``tc``, ``mars``, ``em`` and ``hk``: sums of products of hinges or steps on a lattice of knots."""

from shapeform.terms.lattice.function import LatticeFunction
from shapeform.terms.lattice.kinds import EM, HK, MARS, TC, use_tc_if_univariate
from shapeform.terms.lattice.sizing import build_blocks

__all__ = ["EM", "HK", "MARS", "TC", "LatticeFunction", "build_blocks", "use_tc_if_univariate"]
