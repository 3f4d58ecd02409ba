"""Check that Cox's partial likelihood has a unique, finite maximum in the unpenalized columns.

It is flat along a combination that is constant within every risk set. It is monotone along one in
which every event has the largest value of its risk set (Jacobsen, 1989). A linear program finds
such a combination, with the pairs of an event and a row at risk added as cutting planes. Newton's
method cannot: if a covariate orders all the events, their hazard ratios overflow first.
"""

import numpy as np
from scipy.optimize import linprog

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.errors import DataError, SeparationError, format_list
from shapeform.losses.cox import Cox
from shapeform.validation.separation import collect_signed_columns

_INFORMATION_ATOL = 1e-10  # per event, along a combination of unit variance
_ORDER_ATOL = 1e-6  # in standard deviations; above the feasibility tolerance of the linear program
_PAIRS_PER_ROUND = 100
_MIN_CONTRIBUTION = 0.01  # a message omits columns below this fraction of the largest


def check_partial_likelihood(model: BoundModel, loss: Cox) -> None:
    """Raise if the partial likelihood of ``model`` is flat or monotone in some direction."""
    columns, names, signs = _collect_columns(model)
    y, zeros = model.sample.response, np.zeros(len(model.sample))
    weights = model.row_weights / (model.row_weights @ (y % 2))
    loss, pattern_index = loss.profile(y, zeros, weights), model.sample.pattern_index
    score, curvature = loss.compute_derivatives(y, zeros)

    # Ordinary collinearity, also with the strata, is reported with the fit.
    residualizer = model.build_residualizer(columns[:, model.unpenalized.shape[1] - 1 :])
    basis = (residualizer.basis[:, 1:] / residualizer.sqrt_weights[:, None])[pattern_index]
    products = (weights * curvature)[:, None] * basis - loss.apply_correction(
        y, zeros, weights, basis
    )
    values, vectors = np.linalg.eigh(basis.T @ products)
    std = columns.std(axis=0)
    if len(values) and values[0] < _INFORMATION_ATOL:
        direction = residualizer.coefficient_map[1:, 1:] @ vectors[:, 0] * std
        raise DataError(
            f"{_describe_direction(names, direction)} has one value among the rows at risk at each "
            "event, so the baseline hazard absorbs it; remove it, or keep only its interactions"
        )

    columns = ((columns - columns.mean(axis=0)) / np.where(std > 0, std, np.inf))[pattern_index]
    direction = _find_monotone_direction(loss, y, columns, weights * score @ columns, signs)
    if direction is not None:
        raise SeparationError(
            f"separation: {_describe_direction(names, direction)} ranks every event at one end of "
            "its risk set, so the partial likelihood is monotone and no cox fit exists; remove a "
            "column that is derived from the response, and merge levels without events or use re()"
        )


def _collect_columns(model: BoundModel) -> tuple[Array, list[str], Array]:
    """Return the columns ``(pattern_count, count)`` that have no penalty, without the intercept,
    their names, and the signs of their coefficients (1 if nonnegative, else 0).
    """
    names = [model.describe_column(index, name) for index, name in model.names[1:]]
    signed, signed_names = collect_signed_columns(model)
    signs = np.repeat([0, 1], [len(names), len(signed_names)])
    return np.hstack([model.unpenalized[:, 1:], signed]), names + signed_names, signs


def _find_monotone_direction(
    loss: Cox, y: Array, columns: Array, gradient: Array, signs: Array
) -> Array | None:
    """Return coefficients along which the likelihood increases indefinitely, if there are any.

    Among those that order the events, it increases if its ``gradient`` at zero is positive.
    """
    if not len(signs):
        return None
    assert loss.timeline
    events, rng = np.flatnonzero(y % 2), np.random.default_rng(0)
    bounds = np.column_stack([np.where(signs > 0, 0, -1), np.ones(len(signs))])
    # Random pairs usually exclude every direction at once. They do not affect the answer.
    partners = loss.timeline.find_last_at_risk(rng.permutation(len(y)))
    added, pairs = rng.permutation(events), np.zeros((0, len(signs)))
    while len(added := added[: _PAIRS_PER_ROUND + 2 * len(signs)]):
        pairs = np.vstack([pairs, columns[partners[added]] - columns[added]])
        solution = linprog(-gradient, pairs, np.zeros(len(pairs)), bounds=bounds)
        if not solution.success or -solution.fun <= _ORDER_ATOL * np.abs(gradient).max():
            return None
        values = columns @ solution.x
        partners = loss.timeline.find_last_at_risk(np.argsort(values))
        violations = values[partners[events]] - values[events]
        added = events[np.argsort(-violations)[: np.sum(violations > _ORDER_ATOL)]]
    return np.asarray(solution.x)


def _describe_direction(names: list[str], direction: Array) -> str:
    """Return the ``names`` of the standardized columns that contribute to ``direction``."""
    is_large = np.abs(direction) > _MIN_CONTRIBUTION * np.abs(direction).max()
    listed = [name for name, is_listed in zip(names, is_large) if is_listed]
    return "a combination of " * (len(listed) > 1) + format_list(listed)
