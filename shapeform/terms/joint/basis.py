"""A dictionary of concave functions with bounded slopes: ridge functions and soft minima.

A ridge function (a "bend" in tables) is a negated Huberized hinge of a projection of the
covariates: zero up to -1, quadratic up to 1, then linear. It is 0, -1/4, -1 and -2 at -1, 0, 1 and
2. A soft minimum of planes is ``-log(sum(exp(-planes)))``; it has corners that no sum of ridge
functions can represent.
"""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.axes import Box
from shapeform.terms.saved import Attribute, Floats, SavedBasis, SavedBox

_CHUNK_ENTRIES = 40_000  # sized for the CPU cache
_MIN_EXPONENT = -40.0  # exp of less is negligible beside 1, and slow to compute


class SavedJointBasis(SavedBasis):
    kind: Literal["bends"] = "bends"
    box: SavedBox
    bends: Annotated[Floats, Attribute("ridges")]
    minima: Floats

    def restore(self) -> "JointBasis":
        return JointBasis(self.box.restore(), self.bends, self.minima)


@dataclass(frozen=True)
class JointBasis:
    """The constant, the covariates scaled by ``box``, the ridge functions and the soft minima.

    ``ridges`` is ``(ridge_count, 1 + covariate_count)`` and ``minima`` is ``(minimum_count,
    plane_count, 1 + covariate_count)``, with intercepts first.
    """

    box: Box
    ridges: Array
    minima: Array

    form: ClassVar[type[SavedBasis]] = SavedJointBasis

    @property
    def size(self) -> int:
        return self.ridges.shape[1] + len(self.ridges) + len(self.minima)

    def __call__(self, x: Array) -> Array:
        """Return the basis matrix ``(row_count, size)`` at ``x`` in original units."""
        values = np.empty((len(x), self.size))
        step = 1 + _CHUNK_ENTRIES // self.size
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            z = add_intercept(self.box.scale(x[rows]))
            planes = self.minima.transpose(1, 0, 2) @ z
            values[rows] = np.vstack(
                [z, _evaluate_ridge(self.ridges @ z), compute_soft_minimum(planes)[0]]
            ).T
        return values

    def compute_asymptotic_slopes(self, axis: int, sign: int) -> Array:
        """Return each function's limiting slope ``(size,)`` along ``axis`` in direction
        ``sign``.
        """
        affine = sign * np.eye(self.ridges.shape[1])[1 + axis]
        ridges = np.minimum(-sign * self.ridges[:, 1 + axis], 0)
        return np.concatenate([affine, ridges, (sign * self.minima[..., 1 + axis]).min(axis=1)])


def add_intercept(u: Array) -> Array:
    """Return ``u`` transposed below a row of ones, ``(1 + covariate_count, row_count)``."""
    return np.vstack([np.ones(len(u)), u.T])


def compute_soft_minimum(planes: Array) -> tuple[Array, Array]:
    """Return the soft minimum of ``planes`` over axis 0, and each plane's softmin weight."""
    minimum = planes.min(axis=0)
    weights = np.exp(np.maximum(minimum - planes, _MIN_EXPONENT))
    total = weights.sum(axis=0)
    weights /= total
    return minimum - np.log(total), weights


def _evaluate_ridge(projections: Array) -> Array:
    clipped = np.clip(projections, -1, 1)
    return (clipped + 1) * (clipped - 1 - 2 * projections) / 4
