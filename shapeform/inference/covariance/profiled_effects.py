"""Allow for the information that fixed and random effects share with a loss's profiled parameters.

A regression eliminates the effects under the diagonal information ``W``, and its ``bread`` then
subtracts ``C``. Eliminating them under ``W - C`` removes a further ``R' inv(A - D'CD) R`` from the
Hessian, where ``D`` are the dummies, ``A`` is their penalized Gram matrix and ``R = D'C rows``.
Conjugate gradients solve that system in a few steps, preconditioned by ``A``.
"""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import LinearOperator, cg

from shapeform.arrays import Array
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.linalg.factorizations import compute_symmetric_sqrt

_RESIDUAL_ATOL = 1e-6  # in coordinates whose Hessian is at most the identity
_MAX_ITER = 100  # each iterate gives a lower bound on the correction


def compute_effects_inflation(regression: PenalizedRegression) -> Array:
    """Return the matrix that maps a factor of ``regression.bread`` to one of the exact inverse
    Hessian. Both are ``(coordinate_count, coordinate_count)``.
    """
    correction, absorption = regression.working.correction, regression.design.absorption
    assert correction and absorption
    weighted, transform = absorption.dummies, regression.design.transform
    dummies = (sparse.diags_array(1 / absorption.sqrt_weights) @ weighted)[regression.pattern_index]
    ridge = (absorption.ridge / absorption.norms**2)[:, None]

    def apply_information(effects: Array) -> Array:
        shared = dummies.T @ correction.apply(dummies @ effects)
        return np.asarray(weighted.T @ (weighted @ effects) + ridge * effects - shared)

    def solve_effects(rhs: Array) -> Array:
        operator, preconditioner = (
            LinearOperator((rhs.size,) * 2, lambda v, f=f: f(v.reshape(rhs.shape)), dtype=float)
            for f in (apply_information, absorption.solve_normal_equations)
        )
        effects, _ = cg(
            operator, rhs.ravel(), atol=_RESIDUAL_ATOL, maxiter=_MAX_ITER, M=preconditioner
        )
        return np.asarray(effects.reshape(rhs.shape))

    sums = [
        dummies.T @ correction.apply(regression.row_columns @ transform[:, chunk])
        for chunk in correction.iter_column_chunks(transform.shape[1])
    ]
    hessian = linalg.pinvh(regression.bread)
    exact = linalg.pinvh(hessian - np.hstack(sums).T @ np.hstack(list(map(solve_effects, sums))))
    return compute_symmetric_sqrt(exact) @ compute_symmetric_sqrt(hessian)
