"""Piecewise polynomials of one covariate. Splines and lattices are sums of products of them.

The hinge ``max(x - 2, 0)`` has the one break 2, and the coefficients (0, 0) before it and (0, 1) from
it on. This is the form in which such functions are tabulated and exported.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.interpolate import BSpline, CubicSpline

from shapeform.arrays import Array

Extrapolation = Literal["flat", "tangent", "polynomial"]
_DEGREES = {"flat": 0, "tangent": 1, "polynomial": math.inf}
_SINGULAR_RTOL = 1e-14  # relative to the largest singular value


@dataclass(frozen=True)
class Curve:
    """A piecewise polynomial of covariate ``axis``.

    ``coefficients`` is ``(1 + len(breaks), degree + 1)``, in increasing powers of the distance from
    the interval's origin. Interval 0 precedes the first break, which is its origin; every other
    interval starts at its origin.
    """

    axis: int
    breaks: Array
    coefficients: Array

    @classmethod
    def from_spline(
        cls, axis: int, spline: BSpline | CubicSpline, breaks: Array, ends: Sequence[Extrapolation]
    ) -> "Curve":
        """Convert ``spline`` on the sorted ``breaks``, with the extrapolation rules ``ends``."""
        powers = np.arange(1 + (spline.k if isinstance(spline, BSpline) else 3))
        origins = np.append(breaks[0], breaks)
        taylor = np.column_stack([spline(origins, k) / math.factorial(k) for k in powers.tolist()])
        taylor[[0, -1]] *= powers <= np.array([[_DEGREES[end]] for end in ends])
        return cls(axis, breaks, taylor)

    @classmethod
    def from_slopes(cls, axis: int, origin: float, below: float, above: float) -> "Curve":
        """Return the curve that is zero at ``origin``, with slopes ``below`` and ``above`` it."""
        return cls(axis, np.array([origin]), np.array([[0, below], [0, above]], dtype=float))

    @classmethod
    def from_points(cls, axis: int, knots: Array, values: Array) -> "Curve":
        """Return the curve that is linear between ``values`` at ``knots``, and flat outside."""
        slopes = np.pad(np.diff(values) / np.diff(knots), 1)
        return cls(axis, knots, np.column_stack([np.append(values[0], values), slopes]))

    @property
    def origins(self) -> Array:
        return np.append(self.breaks[0], self.breaks)

    def __call__(self, x: Array) -> Array:
        intervals = np.searchsorted(self.breaks, x, side="right")
        return polyval(x - self.origins[intervals], self.coefficients.T[:, intervals], tensor=False)

    def scale(self, factor: float) -> "Curve":
        """Return the curve multiplied by ``factor``."""
        return replace(self, coefficients=factor * self.coefficients)

    def clamp(self, low: float, high: float) -> "Curve":
        """Return the curve with its argument clipped to ``[low, high]``; either may be infinite."""
        ends = np.array([low, high])
        breaks = np.union1d(self.breaks.clip(low, high), ends[np.isfinite(ends)])
        coefficients = self._rebase(breaks)
        if np.isfinite(low):
            coefficients[0] = coefficients[1]
        coefficients[np.array([0, -1])[np.isfinite(ends)], 1:] = 0
        return Curve(self.axis, breaks, coefficients)

    @classmethod
    def from_sum(cls, curves: Sequence["Curve"]) -> "Curve":
        """Return the sum of ``curves``, which share one covariate."""
        breaks = np.unique(np.concatenate([curve.breaks for curve in curves]))
        summed = np.zeros((1 + len(breaks), max(c.coefficients.shape[1] for c in curves)))
        for curve in curves:
            summed[:, : curve.coefficients.shape[1]] += curve._rebase(breaks)
        return cls(curves[0].axis, breaks, summed)

    def _rebase(self, breaks: Array) -> Array:
        """Return the coefficients of the same function on other ``breaks``."""
        following = np.searchsorted(self.breaks, breaks, side="right")
        first = np.searchsorted(self.breaks, breaks[0], side="left")
        return self._expand_taylor(np.append(breaks[0], breaks), np.append(first, following))

    def _expand_taylor(self, x: Array, intervals: Array) -> Array:
        """Re-expand the polynomials of ``intervals`` around ``x``, by Horner's rule."""
        shifted, offsets = self.coefficients[intervals], x - self.origins[intervals]
        for lowest in range(shifted.shape[1] - 1):
            for power in reversed(range(lowest, shifted.shape[1] - 1)):
                shifted[:, power] += offsets * shifted[:, power + 1]
        return shifted


Product = tuple[Curve, ...]


def merge_main_effects(products: Sequence[Product]) -> list[Product]:
    """Return ``products`` with the main effects first, summed to one curve per covariate."""
    mains = [product[0] for product in products if len(product) == 1]
    axes = sorted({curve.axis for curve in mains})
    summed = [(Curve.from_sum([c for c in mains if c.axis == axis]),) for axis in axes]
    return summed + [product for product in products if len(product) > 1]


def make_extrapolation_curves(edges: Array) -> Iterator[Product]:
    """Yield the linear extrapolation curves for ``edges``, as from ``Box.get_edges``."""
    (low, high), slopes = edges[:2], edges[2:]
    for axis in np.flatnonzero(slopes.any(axis=0)).tolist():
        yield (Curve.from_slopes(axis, low[axis], slopes[0, axis], 0),)
        yield (Curve.from_slopes(axis, high[axis], 0, slopes[1, axis]),)


def decompose_tensor(tensor: Array) -> Iterator[list[Array]]:
    """Yield rank-one terms that sum to ``tensor``, one vector per axis, by recursive SVD."""
    if tensor.ndim == 1:
        yield [tensor]
        return
    left, singular, right = np.linalg.svd(tensor.reshape(len(tensor), -1), full_matrices=False)
    for k in np.flatnonzero(singular > _SINGULAR_RTOL * singular[0]):
        for others in decompose_tensor(right[k].reshape(tensor.shape[1:])):
            yield [singular[k] * left[:, k], *others]
