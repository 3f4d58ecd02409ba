"""Penalized least squares from a Gram matrix, by one Cholesky factorization.

    minimize  x @ gram @ x - 2 * rhs @ x + penalty @ x**2

The inverse Cholesky factor ``F`` of the Hessian ``gram + diag(penalty)`` gives the solution
``F @ F.T @ rhs``, the Bayesian covariance ``F @ F.T`` in units of the noise variance, and the
effective degrees of freedom (edf) (Wood, 2017, sections 6.1 and 6.10). One variable with a Gram
matrix of 3 and a penalty of 1 has the variance 0.25 and 0.75 edf.

In the whitened variables ``inv(F) @ x`` the Hessian is the identity, so imposing equalities is an
orthogonal projection, and `WhitenedDesign` gets the leverages as squared row norms. Grouped effects
are first eliminated from ``gram`` by `Absorption`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from shapeform.arrays import TINY, Array, Matrix, multiply_thresholded
from shapeform.linalg.factorizations import compute_inverse_cholesky
from shapeform.tolerances import CANCELLATION_RTOL

_RANK_RTOL = 1e-8  # singular value below which scaled equalities are dependent; about sqrt(eps)


@dataclass(frozen=True)
class PenalizedLeastSquares:
    """The ``covariance_factor`` ``F`` ``(n, n)`` under a ridge ``penalty`` ``(n,)``."""

    covariance_factor: Array
    penalty: Array

    @classmethod
    def from_gram(
        cls, gram: Array, penalty: Array, jitter: Array | float = 0.0
    ) -> "PenalizedLeastSquares":
        """Factor ``gram`` ``(n, n)`` under ``penalty``. ``jitter`` is a further ridge that
        dominates the rounding error of ``gram`` and does not count as a penalty in the edf.
        """
        hessian = np.array(gram.T, order="F")  # so that LAPACK factors it in place
        hessian.flat[:: len(hessian) + 1] += penalty + jitter
        return cls(compute_inverse_cholesky(hessian), penalty)

    def solve(self, rhs: Array) -> Array:
        """Return the solution for ``rhs`` ``(n, ...)``."""
        return self.covariance_factor @ (self.covariance_factor.T @ rhs)

    @cached_property
    def variances(self) -> Array:
        """The diagonal ``(n,)`` of the covariance."""
        return np.einsum("ij,ij->i", self.covariance_factor, self.covariance_factor)

    @property
    def edf(self) -> Array:
        """Each variable's edf ``(n,)``."""
        return 1 - self.penalty * self.variances


def eliminate_directions(matrix: Matrix, directions: Matrix) -> Array:
    """Return orthonormal combinations ``(any, count)`` of the rows of ``matrix`` ``(count, n)``
    that are orthogonal to the ``directions`` ``(n, direction_count)``.
    """
    loadings = multiply_thresholded(matrix, directions, _RANK_RTOL)
    if not loadings.any():
        return np.eye(len(loadings))
    return linalg.null_space(loadings[:, loadings.any(axis=0)].T, rcond=_RANK_RTOL).T


def whiten_equalities(
    matrix: Array, covariance_factor: Array, null_space: Array
) -> tuple[Array, Array]:
    """Return ``combinations`` ``(rank, count)`` of the equalities ``matrix`` ``(count, n)`` whose
    estimates are independent with unit variance, and their orthonormal ``normals``.

    ``normals == combinations @ matrix @ covariance_factor``, and of all such combinations these
    have the minimum norm. An equality is omitted if it depends on the others, or if it only selects
    among collinear columns, whose ``null_space`` is ``(n, any)``.
    """
    estimable = eliminate_directions(matrix, null_space)
    matrix = multiply_thresholded(estimable, matrix, CANCELLATION_RTOL)
    scales = np.maximum(np.abs(matrix) @ np.linalg.norm(covariance_factor, axis=1), TINY)
    loadings = matrix @ covariance_factor
    _, singular_values, normals = np.linalg.svd(loadings / scales[:, None], full_matrices=False)
    normals = normals[singular_values > _RANK_RTOL]
    return np.linalg.pinv(loadings @ normals.T, 0) @ estimable, normals
