"""Choose a block's unidentified variables, such as those of empty regions, by minimum distance.

The second-order cone program is solved by constraint generation.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from shapeform.arrays import Array, Matrix
from shapeform.errors import SolveError
from shapeform.solvers.qp.cvxpy_backend import run_clarabel

_MAX_ITER = 100
_ZERO_ATOL = 1e-12  # a matrix row that changes less along the directions is omitted
_MIN_SLACK = 1e-10  # added to each constraint, so that the feasible set has an interior
_PROXIMAL_WEIGHT = 1e-6  # weight of the step's norm, which makes the minimizer unique


def solve_minimum_norm(
    values: Array,
    directions: Matrix,
    distance: tuple[Matrix, Array],
    build_matrix: Callable[[Array], Matrix],
    find_violated: Callable[[Array], Array],
    ids: Array,
    fixed: Matrix | None = None,
) -> Array:
    """Move ``values`` ``(n,)`` along ``directions`` ``(n, k)`` to minimize a distance.

    ``distance = (D, target)`` means ``|D @ (values - target)|``, and ``fixed @ values`` is
    preserved. The constraints ``build_matrix(ids) @ values <= 0`` start from ``ids`` and grow by
    ``find_violated(values)``. ``values`` should be of order one.
    """
    if not directions.shape[1]:
        return values
    import cvxpy as cp

    metric, target = distance
    design, mask = _restrict_rows(metric, directions)
    step = cp.Variable(directions.shape[1])
    residuals = [design @ step + (metric @ (values - target))[mask]] if mask.any() else []
    # A solver's tolerance on a squared norm would leave the point uncertain by its square root.
    objective = cp.Minimize(cp.norm(cp.hstack([*residuals, _PROXIMAL_WEIGHT * step])))
    eq_matrix = None if fixed is None else _restrict_rows(fixed, directions)[0]
    equalities = [eq_matrix @ step == 0] if eq_matrix is not None and eq_matrix.shape[0] else []
    for _ in range(_MAX_ITER):
        matrix = build_matrix(ids)
        lhs, mask = _restrict_rows(matrix, directions)
        slack = np.maximum(-(matrix @ values)[mask], 0) + _MIN_SLACK
        run_clarabel(
            cp.Problem(objective, equalities + ([lhs @ step <= slack] if mask.any() else []))
        )
        updated = values + directions @ step.value
        new = np.setdiff1d(find_violated(updated), ids)
        if not len(new):
            return updated
        ids = np.union1d(ids, new)
    raise SolveError(f"the unidentified values did not converge in {_MAX_ITER} iterations")


def _restrict_rows(matrix: Matrix, directions: Matrix) -> tuple[Matrix, Array]:
    """Return the nonzero rows of ``matrix @ directions``, and their mask."""
    product = sparse.csr_array(matrix @ directions)
    mask = abs(product).sum(axis=1) > _ZERO_ATOL
    return product[mask], mask
