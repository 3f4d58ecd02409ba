"""Fitted shaped terms and inverse links in SQL. The arguments must not be NULL."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.polynomial import Polynomial
from numpy.polynomial.chebyshev import chebpts1
from sqlglot import exp

from shapeform.arrays import TINY, Array
from shapeform.errors import ConfigError
from shapeform.export.sql import values
from shapeform.export.sql.query import Query
from shapeform.export.sql.values import (
    Sql,
    Value,
    build_exp,
    make_case,
    make_literal,
    multiply_values,
    sum_values,
)
from shapeform.losses import links
from shapeform.terms.curves import Curve
from shapeform.terms.function import Function
from shapeform.terms.joint.function import JointFunction
from shapeform.terms.maxmin import MaxMinFunction
from shapeform.terms.mean import MeanFunction

_MAX_BRANCHES = 40  # per CASE, which engines evaluate sequentially
_LINK_DEGREE, _LINK_ATOL = 10, 1e-12  # of the piecewise polynomial for a log probability
_MAX_ETA = 700.0  # near the limit of exp in double precision
_MIN_WIDTH = 1e-2  # a narrower piece means that the inverse link is not smooth


def build_function(query: Query, function: Function, x: Sequence[Sql]) -> Sql:
    """Return the fitted ``function`` of the covariates ``x``, adding subqueries to ``query``."""
    if (products := function.to_products()) is not None:
        return sum_values(
            [multiply_values([build_curve(c, x[c.axis]) for c in factors]) for factors in products]
        )
    match function:
        case MeanFunction(members, weights):
            return sum_values(
                [w * build_function(query, member, x) for member, w in zip(members, weights)]
            )
        case MaxMinFunction():
            return _build_maxmin(query, function, x)
        case JointFunction():
            return _build_joint(query, function, x)
    raise ConfigError(f"a {type(function).__name__} has no form in SQL")


def build_curve(spline: Curve, x: Sql) -> Sql:
    """Return the piecewise polynomial ``spline`` at ``x``."""
    branches = [
        build_polynomial(row, x - x0) for row, x0 in zip(spline.coefficients, spline.origins)
    ]
    return select_interval(x, spline.breaks, branches)


def build_polynomial(coefficients: Array, x: Sql) -> Value:
    """Evaluate ``coefficients`` ``(degree + 1,)``, constant first, at ``x`` by Horner's rule."""
    *lower, highest = np.trim_zeros(coefficients, "b").tolist() or [0.0]
    value: Value = highest
    for coefficient in reversed(lower):
        value = x if value == 1 else make_literal(value) * x
        value = value + coefficient if coefficient else value
    return value


def clip_value(query: Query, value: Sql, low: float, high: float) -> Sql:
    """Clip ``value`` to ``[low, high]``; either limit may be infinite."""
    if not np.isfinite([low, high]).any():
        return value
    value = query.bind_value(value)
    clips = [(value < low, low)] if np.isfinite(low) else []
    return make_case([*clips, (value > high, high)] if np.isfinite(high) else clips, value)


def apply_inverse_link(query: Query, link: links.Link, eta: Sql) -> Sql:
    """Return the inverse of ``link`` at ``eta``."""
    match link:
        case links.IDENTITY:
            return eta
        case links.LOG:
            return build_exp(query.bind_value(eta))
        case links.LOGIT:
            odds = build_exp(-1.0 * values.apply_function(exp.Abs, eta := query.bind_value(eta)))
            return values.divide(make_case([(eta < 0, odds)], 1.0), odds + 1.0)
    return build_exp(query.bind_value(build_curve(_fit_log_mean(link), query.bind_value(eta))))


@cache
def _fit_log_mean(link: links.Link) -> Curve:
    """Approximate the log of an inverse ``link`` that is a distribution function.

    Few engines have one. Pieces are bisected until a fit at Chebyshev points is accurate.
    """
    error = ConfigError(f"the {link.name} link has no SQL form; use scale='link'")
    grid = np.arange(-_MAX_ETA, _MAX_ETA)
    mean = link.mean(grid)[0]
    if link.range != (0, 1) or mean[0] > TINY or mean[-1] < 1:
        raise error
    inside = grid[(mean > TINY) & (mean < 1)]
    breaks, pending = [inside[0]], [inside[-1] + 1]
    rows = [np.append(-2 * _MAX_ETA, np.zeros(_LINK_DEGREE))]  # the mean underflows to zero
    while pending:
        width = pending[-1] - breaks[-1]
        offsets = width * (chebpts1(2 * _LINK_DEGREE) + 1) / 2
        log_mean = np.log(link.mean(breaks[-1] + offsets)[0])
        piece = Polynomial.fit(offsets, log_mean, _LINK_DEGREE).convert()
        if np.allclose(piece(offsets), log_mean, _LINK_ATOL / 10, _LINK_ATOL):
            rows.append(np.pad(piece.coef, (0, _LINK_DEGREE - piece.degree())))
            breaks.append(pending.pop())
        elif width < _MIN_WIDTH:
            raise error
        else:
            pending.append(breaks[-1] + width / 2)
    return Curve(0, np.array(breaks), np.array([*rows, np.zeros(1 + _LINK_DEGREE)]))


def select_interval(x: Sql, breaks: Array, branches: Sequence[Value]) -> Sql:
    """Return ``branches[i]`` where ``breaks[i - 1] <= x < breaks[i]``."""
    if len(breaks) > _MAX_BRANCHES:
        step = max(_MAX_BRANCHES, len(branches) // _MAX_BRANCHES + 1)
        batches = [slice(start, start + step) for start in range(0, len(branches), step)]
        inner = [
            select_interval(x, breaks[b][: len(branches[b]) - 1], branches[b]) for b in batches
        ]
        return select_interval(x, breaks[step - 1 :: step], inner)
    return make_case(((x < point, branch) for point, branch in zip(breaks, branches)), branches[-1])


def _build_affine(coefficients: Array, x: Sequence[Sql]) -> Sql:
    slopes = [slope * x_j for slope, x_j in zip(coefficients[1:], x) if slope]
    return sum_values([coefficients[0], *slopes])


def _build_maxmin(query: Query, function: MaxMinFunction, x: Sequence[Sql]) -> Sql:
    planes, centered = function.planes, [x_j - point for x_j, point in zip(x, function.center)]
    affine = [_build_affine(plane, centered) for plane in planes.coefficients]
    groups = np.split(planes.plane_index, np.cumsum(planes.sizes)[:-1])
    minima = [query.build_extremum(-1, [affine[index] for index in members]) for members in groups]
    return clip_value(query, query.build_extremum(1, minima), *function.limits)


def _build_joint(query: Query, function: JointFunction, x: Sequence[Sql]) -> Sql:
    basis = function.basis
    u = [values.divide(x_j - low, w) for x_j, low, w in zip(x, basis.box.start, basis.box.width)]
    linear, weights = np.split(function.coefficients, [1 + len(u)])
    terms = [_build_ridge(_build_affine(plane, u)) for plane in basis.ridges]
    terms += [_build_softmin(query, [_build_affine(row, u) for row in p]) for p in basis.minima]
    return sum_values([_build_affine(linear, u), *(w * term for w, term in zip(weights, terms))])


def _build_ridge(t: Sql) -> Sql:
    return make_case([(t < -1, 0.0), (t < 1, -0.25 * (t + 1.0) * (t + 1.0))], -1.0 * t)


def _build_softmin(query: Query, affine: Sequence[Sql]) -> Sql:
    affine = list(map(query.bind_value, affine))
    minimum = query.bind_value(query.build_extremum(-1, affine))
    return minimum - values.apply_function(
        exp.Ln, sum_values([build_exp(minimum - z) for z in affine])
    )
