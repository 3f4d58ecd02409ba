"""Lawson and Hanson's NNLS on a Gram matrix, from a warm start, which SciPy's does not take.

It updates the upper Cholesky factor of the positive variables' Gram matrix (Bro and De Jong, 1997).
"""

import numpy as np

from shapeform.arrays import Array
from shapeform.compiled import compile_kernel

_RIDGE = 1e-14  # on a unit diagonal; keeps the pivots of nearly dependent variables positive
_STEPS_PER_VARIABLE = 10


@compile_kernel
def _solve_transposed(factor: Array, values: Array) -> Array:
    for i in range(len(values)):
        values[i] /= factor[i, i]
        row, rest, value = factor[i, i + 1 :], values[i + 1 :], values[i]
        for j in range(len(rest)):
            rest[j] -= value * row[j]
    return values


@compile_kernel
def _solve(factor: Array, values: Array) -> Array:
    for i in range(len(values) - 1, -1, -1):
        row, rest, total = factor[i, i + 1 :], values[i + 1 :], 0.0
        for j in range(len(rest)):
            total += row[j] * rest[j]
        values[i] = (values[i] - total) / factor[i, i]
    return values


@compile_kernel
def _append(gram: Array, factor: Array, order: Array, count: int, variable: int) -> None:
    column, square = _solve_transposed(factor, gram[variable][order[:count]]), 0.0
    for i in range(count):
        factor[i, count] = column[i]
        square += column[i] ** 2
    factor[count, count] = np.sqrt(max(gram[variable, variable] - square, 0.0) + _RIDGE)
    order[count] = variable


@compile_kernel
def _delete(factor: Array, order: Array, count: int, index: int) -> None:
    """Remove column ``index``, and restore the triangle by Givens rotations."""
    for i in range(count):
        row = factor[i, index:count]
        for j in range(len(row) - 1):
            row[j] = row[j + 1]
    for i in range(index, count - 1):
        order[i] = order[i + 1]
        upper, lower = factor[i, i : count - 1], factor[i + 1, i : count - 1]
        norm = np.hypot(upper[0], lower[0])
        cosine, sine = upper[0] / norm, lower[0] / norm
        for j in range(len(upper)):
            a, b = upper[j], lower[j]
            upper[j], lower[j] = cosine * a + sine * b, cosine * b - sine * a


@compile_kernel
def run_nnls(gram: Array, rhs: Array, x: Array, atol: float) -> None:
    """Minimize ``x @ gram @ x - 2 * rhs @ x`` over ``x >= 0``, in place, until no zero variable has
    a score above ``atol``. At the step limit ``x`` is only feasible.
    """
    factor, order, count = np.zeros(gram.shape), np.empty(len(x), np.int64), 0
    for variable in range(len(x)):
        if x[variable] > 0:
            _append(gram, factor, order, count, variable)
            count += 1
    for _ in range(_STEPS_PER_VARIABLE * len(x)):
        optimum = _solve(factor, _solve_transposed(factor, rhs[order[:count]]))
        step, blocking = 1.0, -1
        for i in range(count):
            if optimum[i] < 0 and x[order[i]] < step * (x[order[i]] - optimum[i]):
                step, blocking = x[order[i]] / (x[order[i]] - optimum[i]), i
        for i in range(count):
            x[order[i]] = max(x[order[i]] + step * (optimum[i] - x[order[i]]), 0.0)
        if blocking >= 0:
            x[order[blocking]] = 0.0
            _delete(factor, order, count, blocking)
            count -= 1
            continue
        scores = rhs.copy()
        for variable in order[:count]:
            value, row = x[variable], gram[variable]
            for j in range(len(scores)):
                scores[j] -= value * row[j]
            scores[variable] = -np.inf
        if scores.max() <= atol:
            return
        _append(gram, factor, order, count, scores.argmax())
        count += 1
