"""Dense references, written from the paper's equations and sharing no code with the package."""

from itertools import combinations, product

import cvxpy as cp
import numpy as np
from scipy.optimize import nnls


def scale_to_unit(x):
    return (x - x.min(axis=0)) / np.ptp(x, axis=0)


def build_hinge_design(x, z, s, knots=None, curvature=None):
    """Equations (20) and (42): unpenalized products, and hinge products with signs applied."""
    u, p = scale_to_unit(np.column_stack([x, z])), x.shape[1]
    knots = knots or [np.unique(u[:, j]) for j in range(p)]
    curvature = curvature or [-1] * p
    unpenalized, hinges = [np.ones(len(u))], []
    for order in range(1, s + 1):
        for subset in combinations(range(u.shape[1]), order):
            unpenalized.append(u[:, subset].prod(axis=1))
            for t in product(*(knots[j] if j < p else [0] for j in subset)):
                signs = {curvature[j] for j, knot in zip(subset, t) if knot > 0}
                column = np.maximum(u[:, subset] - t, 0).prod(axis=1)
                if len(signs) == 1 and column.any():
                    hinges.append(signs.pop() * column)
    return np.array(unpenalized).T, np.array(hinges).reshape(-1, len(u)).T


def build_step_design(x, s, knots=None):
    u = scale_to_unit(x)
    knots = knots or [np.unique(column) for column in u.T]
    steps = [
        (u[:, subset] >= t).all(axis=1)
        for order in range(1, s + 1)
        for subset in combinations(range(u.shape[1]), order)
        for t in product(*(knots[j][1:] for j in subset))
    ]
    return np.array([column for column in steps if column.any()], dtype=float).T


def solve_least_squares(unpenalized, nonnegative, y, weights=None, bound=None):
    """Fitted values with ``nonnegative``'s coefficients >= 0 and summing to at most ``bound``."""
    sqrt_weights = np.sqrt(np.ones(len(y)) if weights is None else weights)
    unpenalized = unpenalized * sqrt_weights[:, None]
    left_vectors, singular_values, _ = np.linalg.svd(
        unpenalized / np.linalg.norm(unpenalized, axis=0).clip(1e-300), False
    )
    basis = left_vectors[:, singular_values > 1e-12]

    def project(v):
        v = v - basis @ (basis.T @ v)
        return v - basis @ (basis.T @ v)

    target, columns = project(y * sqrt_weights), project(nonnegative * sqrt_weights[:, None])
    norms = np.linalg.norm(columns, axis=0)
    is_nonzero = norms > 1e-11 * np.linalg.norm(nonnegative * sqrt_weights[:, None], axis=0)
    columns, norms = columns[:, is_nonzero], norms[is_nonzero]
    if not is_nonzero.any():
        return y - target / sqrt_weights
    if bound is None:
        b = nnls(columns / norms, target, maxiter=10**6)[0] / norms
    else:  # equation (25) is the nearest point in the hull of zero and the scaled columns
        vertices = np.column_stack([bound * columns, 0 * target]) - target[:, None]
        size = np.linalg.norm(target) or 1
        matrix = np.vstack([vertices / size, np.ones(vertices.shape[1])])
        convex_weights = nnls(matrix, np.append(0 * target, 1), maxiter=10**6)[0]
        b = bound * convex_weights[:-1] / convex_weights.sum()
    return y - (target - columns @ b) / sqrt_weights


def solve_problem(objective, constraints):
    problem = cp.Problem(cp.Minimize(objective), constraints)
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    assert problem.status.startswith("optimal")
    return problem.value


def compute_divided_differences(values, grids, orders):
    """Definition 2.1, applied to all consecutive grid points."""
    for axis, (grid, order) in enumerate(zip(grids, orders)):
        for step in range(1, order + 1):
            shape = [1] * values.ndim
            shape[axis] = -1
            values = np.diff(values, axis=axis) / (grid[step:] - grid[:-step]).reshape(shape)
    return values


def predict_on_grid(res, names, grids, **fixed):
    mesh = np.meshgrid(*grids, indexing="ij")
    new = {name: m.ravel() for name, m in zip(names, mesh)}
    new |= {name: [value] * mesh[0].size for name, value in fixed.items()}
    return res.predict(new, scale="link").to_numpy().reshape(mesh[0].shape)


def build_term_expression(kind, x, curvature=None, direction=None, s=2, bound=None):
    """A term's values at the rows as a CVXPY expression, with its constraints."""
    d = x.shape[1]
    u, s = scale_to_unit(x), min(s, d)
    curvature, direction = curvature or [-1] * d, direction or [0] * d
    grids = [np.unique(column) for column in u.T]
    if kind == "lin":
        b = cp.Variable(d)
        return x @ b, [cp.multiply(direction, b) >= 0]
    if kind == "joint":  # equation (1), through a supporting plane at each row
        u, point_index = np.unique(u, axis=0, return_inverse=True)
        values, slopes = cp.Variable(len(u)), cp.Variable(u.shape)
        i, k = np.nonzero(~np.eye(len(u), dtype=bool))
        plane_residuals = (
            values[k] - values[i] - cp.sum(cp.multiply(u[k] - u[i], slopes[i]), axis=1)
        )
        monotonicity = [
            monotone_sign * slopes[:, j] >= 0
            for j, monotone_sign in enumerate(direction)
            if monotone_sign
        ]
        # An inactive bound on the slopes, which are otherwise unbounded at the boundary.
        return values[point_index], [
            curvature[0] * plane_residuals >= 0,
            *monotonicity,
            cp.abs(slopes) <= 2000,
        ]
    grid_points = np.array(list(product(*grids)))
    grid_indices = [np.flatnonzero((grid_points == row).all(axis=1))[0] for row in u]
    if kind == "axial":
        values, constraints = cp.Variable(len(grid_points)), []
    else:
        if kind in ("em", "hk"):
            reflection = np.where(np.array(direction) < 0, -1, 1)
            unpenalized, basis = (
                np.ones((len(grid_points), 1)),
                build_step_design(grid_points * reflection, s),
            )
        else:
            unpenalized, basis = build_hinge_design(
                grid_points, grid_points[:, :0], s, None, curvature
            )
        b = cp.Variable(basis.shape[1], nonneg=kind in ("tc", "em"))
        values = unpenalized @ cp.Variable(unpenalized.shape[1]) + basis @ b
        constraints = [cp.norm1(b) <= bound] if bound else []
    identity = np.eye(len(grid_points)).reshape(*map(len, grids), -1)
    for j in range(d if kind in ("tc", "axial") else 0):  # equation (46), and monotonicity
        for order, sign in [(1, direction[j]), (2, curvature[j] * (kind == "axial"))]:
            differences = compute_divided_differences(
                identity, grids, order * np.eye(d, dtype=int)[j]
            )
            constraints += (
                [sign * differences.reshape(-1, len(grid_points)) @ values >= 0] if sign else []
            )
    return values[grid_indices], constraints
