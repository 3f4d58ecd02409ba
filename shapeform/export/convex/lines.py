"""Approximate a concave curve by a minimum of affine functions."""

import numpy as np
from scipy.optimize import isotonic_regression

from shapeform.arrays import Array
from shapeform.terms.curves import Curve

_RTOL = 1e-10  # rounding error, relative to a curve's magnitude or domain


def approximate_concave(
    curve: Curve, low: float, high: float, tolerance: float, negligible: float
) -> Array | None:
    """Return ``(line_count, 2)`` values at ``low`` and slopes; None if ``curve`` is not concave.

    Their minimum is within ``tolerance`` times the curve's range on ``[low, high]``, and exact for
    a piecewise linear curve. A curve whose range is at most ``negligible`` counts as constant.
    """
    smooth = curve.coefficients[:, 2:].any()
    steps = int(np.ceil(tolerance**-0.5)) if smooth else 2
    # A condition can take the knots beyond the training range.
    x = _sample_grid(curve, min(low, curve.breaks[0]), max(high, curve.breaks[-1]), steps)
    y = curve(x)
    if np.ptp(y) <= negligible:
        return np.array([[y[0], 0.0]])
    floor = _RTOL * np.abs(y).max()
    atol = tolerance * np.ptp(curve(x.clip(low, high))) / 2 + floor
    hull = _compute_majorant(x, y)
    # A discontinuity is visible on only one side of its break.
    checked = np.concatenate([x, curve.breaks, np.nextafter(curve.breaks, -np.inf)]).clip(x[0])
    if np.abs(np.interp(checked, x, hull) - curve(checked)).max() > atol:
        return None
    vertices = _simplify_polyline(x, hull, atol if smooth else floor)
    x, hull = x[vertices], hull[vertices]
    slopes = np.diff(hull) / np.diff(x)
    # Use the extrapolation slopes where they preserve concavity.
    below, above = np.pad(curve.coefficients, ((0, 0), (0, 1)))[[0, -1], 1]
    slopes = np.concatenate([[max(below, slopes[0])], slopes, [min(above, slopes[-1])]])
    x, hull = np.append(x[0], x), np.append(hull[0], hull)
    return np.unique(np.column_stack([hull - slopes * (x - low), slopes]), axis=0)


def _compute_majorant(x: Array, y: Array) -> Array:
    """Return the least concave majorant of the points ``(x, y)`` at ``x``."""
    widths = np.diff(x)
    slopes = isotonic_regression(np.diff(y) / widths, weights=widths, increasing=False).x
    return y[0] + np.append(0, np.cumsum(slopes * widths))


def _sample_grid(curve: Curve, low: float, high: float, steps: int) -> Array:
    edges = np.union1d(curve.breaks.clip(low, high), [low, high])
    inner = edges[:-1, None] + np.diff(edges)[:, None] * np.arange(steps) / steps
    x = np.append(inner, high)
    return x[np.diff(x, prepend=-np.inf) > _RTOL * (high - low)]


def _simplify_polyline(x: Array, y: Array, atol: float) -> list[int]:
    """Return vertex indices of a concave polyline within ``atol`` (Douglas-Peucker algorithm)."""
    vertices, stack = [0], [len(x) - 1]
    while stack:
        span = slice(vertices[-1], stack[-1] + 1)
        errors = y[span] - np.interp(x[span], x[span][[0, -1]], y[span][[0, -1]])
        if errors.max() > atol:
            stack.append(vertices[-1] + int(errors.argmax()))
        else:
            vertices.append(stack.pop())
    return vertices
