"""Approach the constrained fit of a product term on one Gram matrix.

This is the proximal Newton method with its first Hessian held fixed, under Anderson acceleration
(Mai and Johansson, 2020). An iteration costs two passes over the rows. From its result and its
active cuts, the exact solver usually needs one iteration.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import linalg

from shapeform.arrays import TINY, Array
from shapeform.design.bound_model import BoundModel
from shapeform.linalg.design_matrix import IndexedMatrix
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.linalg.product_matrix import ProductMatrix
from shapeform.selection.products.gram import solve_with_jitter
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls
from shapeform.solvers.qp.projection import ConeProjection
from shapeform.terms.products import ProductBlock
from shapeform.terms.products.block import CUT_RTOL
from shapeform.tolerances import CANCELLATION_RTOL

_STEP_RTOL = 3e-5  # of eta, in working residuals; a Newton step then squares the error
_CUT_SHARE = 1e-2  # of the last step in eta: the violation of a cut that the next may leave
_MAX_STEP_COUNT, _HISTORY_LENGTH = 30, 8


class WarmStart(NamedTuple):
    """The ``block`` with its active cuts, its basis ``coefficients``, ``eta``, and its variables'
    ``edf`` without the cuts.
    """

    block: ProductBlock
    coefficients: Array
    eta: Array
    edf: Array


def approach_optimum(
    model: BoundModel,
    name: str,
    block: ProductBlock,
    rows: SampleLoss,
    coefficients: Array,
    dtype: type,
) -> WarmStart:
    """Minimize the loss of ``rows`` over ``block``, which has ``name`` in ``model``, from its basis
    ``coefficients`` ``(basis_size,)``. The Gram matrix has the precision ``dtype``.
    """
    columns = block.basis_matrix
    if isinstance(columns, ProductMatrix) and columns.dtype is not dtype:
        columns = ProductMatrix(columns.layout, columns.positions, dtype)
    matrix = IndexedMatrix(model.scatter_to_patterns(name, columns), model.sample.pattern_index)
    start = IrlsIterate(rows, matrix @ coefficients, coefficients)
    working = start.build_working_values()
    penalties = np.append(0, block.penalties)[: matrix.shape[1]]
    gram = matrix.compute_gram(working.weights)
    hessian = solve_with_jitter(
        partial(PenalizedLeastSquares.from_gram, gram, penalties), gram, dtype
    )
    factor = hessian.covariance_factor
    projection = ConeProjection(factor, block.cuts.find_tightest_cuts)
    # The deviance of an exact fit is zero, or negative by rounding.
    scale = np.sqrt(max(start.deviance / working.weights.sum(), TINY))
    change, target = scale, np.zeros(0)
    history: deque[tuple[Array, Array]] = deque(maxlen=_HISTORY_LENGTH)

    def propose_step(current: IrlsIterate) -> Proposal:
        nonlocal target
        point = np.asarray(current.coefficients)
        gradient = matrix.rmatvec(rows.weights * current.derivatives[0]) - penalties * point
        update = linalg.solve_triangular(factor, point, check_finite=False) + gradient @ factor
        if current.iteration and current.step_size == 1:
            history.append((target, update))
        else:
            history.clear()
        target = _extrapolate(history) if history else update
        proposed = factor @ projection.project(target, _CUT_SHARE * change)
        # Restoring feasibility may increase the objective, by about the violation times the duals.
        allowance = (change / scale + CANCELLATION_RTOL) * abs(current.deviance)
        max_increase = allowance if current.iteration else np.inf
        return Proposal(matrix @ proposed, proposed, penalties, max_increase)

    def should_stop(previous: IrlsIterate, current: IrlsIterate) -> bool:
        nonlocal change
        change = np.sqrt(np.mean((current.eta - previous.eta) ** 2))
        is_converged = rows.loss.is_quadratic or not change > _STEP_RTOL * scale
        return is_converged or current.iteration == _MAX_STEP_COUNT

    last = run_irls(start, propose_step, should_stop)
    projection.project(target, CUT_RTOL * scale)
    cut_ids = np.unique(block.cuts.register_cuts(projection.active_cuts))
    block = replace(block, initial_cut_ids=cut_ids)
    return WarmStart(block, np.asarray(last.coefficients), last.eta, hessian.edf[1:])


def _extrapolate(history: Iterable[tuple[Array, Array]]) -> Array:
    """Return Anderson's estimate of a map's fixed point, from its inputs and outputs so far."""
    inputs, outputs = map(np.array, zip(*history))
    residuals = outputs - inputs
    weights = np.linalg.lstsq(np.diff(residuals, axis=0).T, residuals[-1])[0]
    return np.asarray(outputs[-1] - weights @ np.diff(outputs, axis=0))
