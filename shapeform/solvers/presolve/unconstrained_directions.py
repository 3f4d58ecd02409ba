"""Eliminate the directions of a strictly convex QP that no constraint involves.

In whitened variables the QP projects its unconstrained optimum onto a polyhedron. The step lies in
the span of the constraints' normals, so it needs only one variable per constraint (Lawson and
Hanson, 1974, chapter 23).
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from shapeform.arrays import Array
from shapeform.linalg.factorizations import solve_upper
from shapeform.solvers.qp.quadratic_program import QuadraticProgram


def reduce_qp(qp: QuadraticProgram) -> tuple[QuadraticProgram, Callable[[Array], Array]]:
    """Return an equivalent QP, and the map from its solution to that of ``qp``.

    That is ``qp`` itself unless it is dense and positive definite, with at most one constraint
    per variable.
    """
    count = len(qp.limits)
    is_narrow = count <= len(qp.nonnegative) and not qp.nonnegative.any()
    if not (qp.is_dense and is_narrow):
        return qp, lambda x: x
    factor, is_singular = lapack.dpotrf(qp.gram)
    if factor is None or is_singular:
        return qp, lambda x: x
    stacked = np.vstack([qp.matrix, qp.linear_term]).T
    whitened = solve_upper(factor, stacked, transpose=True)
    normals, target = whitened[:, :-1], whitened[:, -1]
    # Whitening lengthens the normals along weak directions, on which Clarabel would stall.
    norms = np.linalg.norm(normals, axis=0).clip(1)
    span, coordinates = np.linalg.qr(normals / norms)
    limits, is_signed = (qp.limits - target @ normals) / norms, np.zeros(count, dtype=bool)
    objective = np.eye(count), np.zeros(count), qp.constant - target @ target
    reduced = QuadraticProgram(*objective, is_signed, coordinates.T, limits, qp.is_equality)
    return reduced, lambda step: solve_upper(factor, target + span @ step)
