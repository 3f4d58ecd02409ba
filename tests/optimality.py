"""Optimality checks that read only a fit's values, for data too large for a dense reference."""

import numpy as np
from scipy import sparse
from scipy.optimize import linprog

from tests import reference


def compute_pinball_loss(residuals, tau):
    return np.sum(np.maximum(tau * residuals, (tau - 1) * residuals))


def solve_linear_quantile(x, y, tau, slope_bounds):
    """The minimum pinball loss of a linear model, by Koenker and Bassett's linear program."""
    row_count, column_count = x.shape
    identity = sparse.eye_array(row_count)
    matrix = sparse.hstack([np.column_stack([np.ones(row_count), x]), identity, -identity])
    costs = np.repeat([0, tau, 1 - tau], [1 + column_count, row_count, row_count])
    bounds = [(None, None)] + [slope_bounds] * column_count + [(0, None)] * (2 * row_count)
    return linprog(costs, A_eq=matrix, b_eq=y, bounds=bounds).fun


def assert_quantile_fit(res, x, y, tau, slope_bounds=(None, None)):
    """The intercept is optimal, and the loss is at most that of the linear submodel in ``x``."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    residuals, tolerance = y - np.asarray(res.fittedvalues), 1e-6 * y.std()
    assert np.mean(residuals < -tolerance) <= tau <= np.mean(residuals <= tolerance)
    linear_loss = solve_linear_quantile(x, y, tau, slope_bounds)
    assert compute_pinball_loss(residuals, tau) <= linear_loss + tolerance * len(y)


def assert_least_squares_fit(res, y, submodel_values):
    """Necessary conditions for least squares over a convex cone, with or without a penalty.

    ``submodel_values`` are the fitted values of a feasible model that has no penalty.
    """
    y, fitted = np.asarray(y, float), np.asarray(res.fittedvalues)
    residuals, tolerance = y - fitted, 1e-6 * len(y) * y.var()
    assert abs(residuals.mean()) <= 1e-6 * y.std()
    # The loss cannot decrease in the direction of the submodel, since the penalty does not increase.
    assert residuals @ (np.asarray(submodel_values) - fitted) <= tolerance


def fit_linear_model(x, y, signs=0):
    """Least squares fitted values, with the slopes' ``signs`` (1, -1, or 0 for unconstrained)."""
    x = reference.scale_to_unit(np.asarray(x, float))
    signs = np.broadcast_to(signs, x.shape[1])
    unpenalized = np.column_stack([np.ones(len(x)), x[:, signs == 0]])
    return reference.solve_least_squares(
        unpenalized, (x * signs)[:, signs != 0], np.asarray(y, float)
    )
