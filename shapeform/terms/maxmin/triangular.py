"""Cholesky factorization and triangular solves of small banded systems, for compiled loops."""

from typing import Any

from shapeform.compiled import compile_kernel

_MIN_PIVOT = 1e-14  # so that a singular matrix has a factor too


@compile_kernel
def factor_cholesky(matrix: Any, band: int) -> None:
    """Overwrite the lower triangle of ``matrix`` ``(n, n)``, of bandwidth ``band``, with its
    factor.

    At these sizes the overhead of a LAPACK call exceeds the arithmetic.
    """
    for i in range(len(matrix)):
        first = max(0, i - band)
        for j in range(first, i + 1):
            value = matrix[i, j]
            for k in range(first, j):
                value -= matrix[i, k] * matrix[j, k]
            matrix[i, j] = value / matrix[j, j] if j < i else max(value, _MIN_PIVOT) ** 0.5


@compile_kernel
def solve_forward(factor: Any, vector: Any, band: int) -> None:
    """Overwrite ``vector`` ``(n,)`` with ``inv(factor) @ vector``, for bandwidth ``band``."""
    for i in range(len(vector)):
        for k in range(max(0, i - band), i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]


@compile_kernel
def solve_backward(factor: Any, vector: Any, band: int) -> None:
    """Overwrite ``vector`` ``(n,)`` with ``inv(factor.T) @ vector``, for bandwidth ``band``."""
    for i in range(len(vector) - 1, -1, -1):
        vector[i] /= factor[i, i]
        for k in range(max(0, i - band), i):
            vector[k] -= factor[i, k] * vector[i]
