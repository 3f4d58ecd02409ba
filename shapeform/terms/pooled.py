"""``by=g, pooled``: a term's common curve, and a random deviation from it for each level of ``g``.

The formula has the term without ``by``, followed by a `Deviation`, which is a random term.
"""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import BSpline

from shapeform.arrays import Array
from shapeform.data.deviations import DeviationBasis
from shapeform.terms.curves import Curve, Extrapolation


def build_deviation_curves(bases: Sequence[DeviationBasis], coefficients: Array) -> list[Curve]:
    """Return a curve for each of ``bases``, given the ``coefficients`` of all their columns."""
    curves, ends = [], np.cumsum([basis.size for basis in bases])
    for basis, part in zip(bases, np.split(coefficients, ends)):
        spline = BSpline(basis.spline.t, basis.spline.c @ part, basis.spline.k)
        rule: Extrapolation = "tangent" if basis.has_tangents else "flat"
        curves.append(Curve.from_spline(basis.axis, spline, basis.breaks, (rule, rule)))
    return curves
