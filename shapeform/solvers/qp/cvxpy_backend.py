"""Solve quadratic programs as one block-diagonal CVXPY problem, with Clarabel."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from shapeform.arrays import MAX_SMALL_ENTRIES, Array, Matrix
from shapeform.errors import SolveError
from shapeform.solvers.qp.quadratic_program import QuadraticProgram

if TYPE_CHECKING:
    import cvxpy

_TOLERANCE = 1e-11  # for Clarabel, on a problem whose objective is at most about one
# An interior point method drifts along null directions of the Gram matrix, which sparse
# blocks have. This ridge prevents that, and polishing removes its bias.
_RIDGE_EPSILON = 1e-15
# For a dense Gram matrix with auxiliary variables, which cause zero pivots.
_ZERO_PIVOT_SETTINGS = {
    "static_regularization_constant": 3e-7,  # at the default, half of the solves stall above 1e-9
    "iterative_refinement_enable": False,  # it takes half of the time, and then gains nothing
    "tol_feas": 1e-10,  # Clarabel aborts if a residual jumps to 100 times this
}
# Remote covariate values give constraint rows with norms from 1 to 1e8, on which Clarabel stalls.
# Scaling them to unit norm would put their small entries below its feasibility tolerance.
_MAX_ROW_NORM = 100.0
_ZERO_ATOL = 1e-12  # smaller entries of a standardized Gram matrix are zero
_MAX_DENSITY = 0.6  # a Gram matrix of lower density is kept sparse


def build_problem(parts: Sequence[QuadraticProgram], x: "cvxpy.Expression") -> "cvxpy.Problem":
    """Return the block-diagonal problem of ``parts`` in their concatenated variables ``x``.

    Its objective omits the constants. Its constraints are the inequalities, ending with the sign
    constraints, then the equalities.
    """
    import cvxpy as cp

    gram = _join_diagonal([_sparsify(part.gram) for part in parts])
    rhs = np.concatenate([part.linear_term for part in parts])
    loss = cp.quad_form(x, gram, assume_PSD=True)
    if rhs.any():  # canonicalizing a term takes as long as solving a small problem
        loss += (-2 * rhs) @ x

    nonnegative = np.concatenate([part.nonnegative for part in parts])
    matrix = _join_diagonal([part.matrix for part in parts])
    if len(indices := np.flatnonzero(nonnegative)):
        entries = -np.ones(len(indices)), indices, np.arange(len(indices) + 1)
        signs = sparse.csr_array(entries, (len(indices), len(nonnegative)))
        matrix = sparse.vstack([sparse.csr_array(matrix), signs], format="csr")
    limits = np.concatenate([*(part.limits for part in parts), np.zeros(nonnegative.sum())])
    is_eq = _get_equality_mask(parts)
    if not is_eq.any():
        return cp.Problem(cp.Minimize(loss), [matrix @ x <= limits] if len(limits) else [])
    constraints = [] if is_eq.all() else [matrix[~is_eq] @ x <= limits[~is_eq]]
    constraints.append(matrix[is_eq] @ x == limits[is_eq])
    return cp.Problem(cp.Minimize(loss), constraints)


def solve_qps(
    parts: Sequence[QuadraticProgram], rescale: bool = True, low_fill: bool = False
) -> list[tuple[Array, Array]]:
    """Return the variables and duals of each of ``parts``. The caller checks optimality.

    Constraint rows are scaled to a norm of at most ``_MAX_ROW_NORM``. ``rescale`` also enables
    Clarabel's equilibration, which can stall it on a penalized problem, whose columns are already
    scaled. ``low_fill`` selects QDLDL, which is twice as fast when the factors are sparse.
    """
    widths = [len(part.nonnegative) for part in parts]
    if not any(widths):  # presolve eliminated all variables
        return [(np.zeros(0), np.zeros(len(part.limits))) for part in parts]
    import cvxpy as cp

    x = cp.Variable(sum(widths))
    scaled_parts, row_scales = zip(*map(_limit_row_norms, parts))
    problem = build_problem(scaled_parts, x)
    settings: dict[str, object] = {"equilibrate_enable": rescale}
    if low_fill:
        settings["direct_solve_method"] = "qdldl"
    if not rescale and any(part.is_dense and part.has_auxiliaries for part in parts):
        settings |= _ZERO_PIVOT_SETTINGS
    elif not rescale and all(part.is_dense and not part.is_equality.any() for part in parts):
        # These have no zero pivots, and the default of 1e-8 can exceed their smallest eigenvalues.
        settings["static_regularization_constant"] = _TOLERANCE
    run_clarabel(problem, **settings)
    is_eq = _get_equality_mask(parts)
    duals = np.empty(len(is_eq))
    multipliers = [constraint.dual_value / 2 for constraint in problem.constraints]
    duals[np.argsort(is_eq, kind="stable")] = np.hstack([[], *multipliers])
    values = np.split(np.asarray(x.value), np.cumsum(widths))
    by_part = np.split(duals, np.cumsum([len(part.limits) for part in parts]))
    return list(zip(values, map(np.divide, by_part, row_scales)))


def add_diagonal_regularization(part: QuadraticProgram) -> QuadraticProgram:
    """Return ``part`` with a tiny ridge if it is sparse."""
    if part.is_dense:
        return part
    return replace(part, gram=part.gram + _RIDGE_EPSILON * sparse.eye_array(len(part.nonnegative)))


def run_clarabel(problem: "cvxpy.Problem", **settings: object) -> None:
    """Solve ``problem`` in place with Clarabel ``settings``; raise `SolveError` on failure."""
    import cvxpy as cp

    tolerances = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), _TOLERANCE)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # "may be inaccurate": the KKT check decides
        try:
            problem.solve(cp.CLARABEL, accept_unknown=True, max_threads=1, **tolerances | settings)
        except cp.SolverError as error:
            raise SolveError(f"the solver failed; look for extreme values ({error})") from None
    if any(variable.value is None for variable in problem.variables()):
        raise SolveError(f"the solver found no solution (status {problem.status})")


def _limit_row_norms(part: QuadraticProgram) -> tuple[QuadraticProgram, Array]:
    """Return ``part`` with row norms of at most ``_MAX_ROW_NORM``, and each row's divisor."""
    matrix = _join_diagonal([part.matrix])
    scales = np.maximum(np.sqrt((matrix**2).sum(axis=1)) / _MAX_ROW_NORM, 1)
    if (scales == 1).all():
        return replace(part, matrix=matrix), scales
    matrix = sparse.csr_array(matrix)
    data = matrix.data / np.repeat(scales, np.diff(matrix.indptr))
    matrix = sparse.csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
    return replace(part, matrix=matrix, limits=part.limits / scales), scales


def _sparsify(gram: Matrix) -> Matrix:
    """Zero the rounding error between columns of disjoint support, to preserve sparsity."""
    if sparse.issparse(gram):
        return gram
    is_nonzero = np.abs(gram) > _ZERO_ATOL
    return gram * is_nonzero if is_nonzero.mean() < _MAX_DENSITY else gram


def _join_diagonal(matrices: list[Matrix]) -> Matrix:
    """Return the block diagonal matrix in CSR format, or a single small dense one unchanged."""
    if len(matrices) == 1:
        (matrix,) = matrices
        is_small = isinstance(matrix, np.ndarray) and matrix.size <= MAX_SMALL_ENTRIES
        return matrix if is_small else sparse.csr_array(matrix)
    return sparse.block_diag([sparse.coo_array(matrix) for matrix in matrices], format="csr")


def _get_equality_mask(parts: Sequence[QuadraticProgram]) -> Array:
    """Return the equality mask of the assembled constraints."""
    signs = np.zeros(sum(part.nonnegative.sum() for part in parts), dtype=bool)
    return np.concatenate([*(part.is_equality for part in parts), signs])
