"""Square roots of Gram and covariance matrices, by Cholesky factorization or eigendecomposition."""

import numpy as np
from scipy.linalg import lapack

from shapeform.arrays import Array
from shapeform.errors import SolveError

_ROUNDOFF = np.finfo(float).eps / 2
_MIN_PIVOT = 2e-15  # the rounding error in a pivot of a small Gram matrix with unit diagonal


def compute_pivoted_cholesky(gram: Array, min_pivot: float = _MIN_PIVOT) -> tuple[Array, Array]:
    """Return ``R`` ``(rank, n)`` with ``R.T @ R == gram`` ``(n, n)``, and the indices ``(rank,)``
    of the independent columns, whose pivots exceed ``min_pivot``. ``R`` is triangular on those.
    """
    upper, pivots = _run_dpstrf(gram, min_pivot)
    return np.triu(upper)[:, np.argsort(pivots)], pivots[: len(upper)]


def factor_independent_columns(gram: Array, min_pivot: float = _MIN_PIVOT) -> tuple[Array, Array]:
    """As `compute_pivoted_cholesky`, but return only the triangle ``(rank, rank)`` of ``R``.

    It is in Fortran order and needs no permuted copy, which matters for a large ``gram``.
    """
    upper, pivots = _run_dpstrf(gram, min_pivot)
    return np.tril(upper[:, : len(upper)].T).T, pivots[: len(upper)]


def _run_dpstrf(gram: Array, min_pivot: float) -> tuple[Array, Array]:
    if not gram.diagonal().max(initial=0) > min_pivot:  # LAPACK always takes its first pivot
        return np.zeros((0, len(gram))), np.arange(len(gram))
    upper, pivots, rank, _ = lapack.dpstrf(gram, tol=min_pivot)
    return upper[:rank], pivots - 1


def compute_psd_factor(gram: Array) -> Array:
    """Return ``F`` ``(n, rank)`` with ``F @ F.T == gram`` ``(n, n)``, whatever its scaling."""
    scale = np.sqrt(gram.diagonal().clip(0))
    if not scale.any():
        return np.zeros((len(gram), 1))
    divisor = np.where(scale > 0, scale, 1)
    factor, _ = compute_pivoted_cholesky(gram / divisor / divisor[:, None], len(gram) * _ROUNDOFF)
    return factor.T * scale[:, None]


def compute_symmetric_sqrt(gram: Array) -> Array:
    """Return the symmetric square root of ``gram`` ``(n, n)``, with eigenvalues clipped at zero.

    Unlike a pivoted factor, it is continuous in ``gram``.
    """
    values, vectors = np.linalg.eigh(gram)
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def solve_upper(upper: Array, rhs: Array, transpose: bool = False) -> Array:
    """Return the solution for ``rhs`` ``(n, ...)`` of the nonsingular triangle ``upper`` ``(n, n)``,
    or of its ``transpose``. SciPy's argument checks take ten times as long as a small solve.
    """
    return lapack.dtrtrs(upper, rhs, trans=transpose)[0] if rhs.size else rhs


def compute_inverse_cholesky(matrix: Array) -> Array:
    """Return the inverse upper Cholesky factor of a positive definite ``matrix`` ``(n, n)``.

    A ``matrix`` in Fortran order is overwritten.
    """
    if not matrix.size:
        return matrix
    upper, failed_order = lapack.dpotrf(matrix, overwrite_a=True)
    if failed_order:
        raise SolveError(
            f"the penalized Hessian is singular to rounding error (leading minor {failed_order}); "
            "transform extreme covariate values, or use fewer knots"
        )
    return lapack.dtrtri(upper, overwrite_c=True)[0]
