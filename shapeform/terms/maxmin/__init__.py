"""``maxmin``: a maximum of minima of planes (Bagirov, Clausen and Kohler, 2009).

The fit is not a convex problem. A local search finds the planes; the assignment of observations to
planes is then fixed, which makes the term a convex block.
"""

from shapeform.terms.kind import TermKind
from shapeform.terms.maxmin.block import PlanesBlock, build_blocks
from shapeform.terms.maxmin.function import MaxMinFunction
from shapeform.terms.maxmin.signature import SIGNATURE
from shapeform.terms.mean import MeanFunction

MAXMIN = TermKind(SIGNATURE, build_blocks, (MaxMinFunction, MeanFunction))

__all__ = ["MAXMIN", "MaxMinFunction", "PlanesBlock", "build_blocks"]
