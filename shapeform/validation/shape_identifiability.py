"""Detect terms that make a shape constraint vacuous.

A concave function plus a large enough multiple of a strictly convex one can be any function, so the
fit would interpolate the noise. The check is numerical, because a column such as ``agesq`` cancels
``tc(age)`` just as ``I(age**2)`` does.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.data.design import Design, Inputs
from shapeform.errors import DataError, FormulaError, ShapeformError
from shapeform.formula import Linear, Random, TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node
from shapeform.terms.smooth.sizing import is_product_term

_SCREEN_VALUES = 24  # distinct values in the preliminary check of a column
_SCREEN_ROWS = 500  # rows from which those values are taken
_SUBSAMPLE_SIZE = 5_000  # rows in the preliminary check of a large sample
# Relative to a column's range: a difference above rounding error, and the error of a float32.
_CURVATURE_RTOL, _FLOAT32_RTOL = 1e-9, 1e-6
_MIN_ROWS = 12  # with fewer rows, unrelated columns look convex by chance
_SHAPES = {(1, 1): "increasing", (1, -1): "decreasing", (2, 1): "convex", (2, -1): "concave"}


@dataclass(frozen=True)
class CandidateColumns:
    """Unbounded ``columns`` of ``expressions``, nonneg in the fit unless ``either_sign``.

    ``source`` is their label, and ``owner`` their term index and covariate.
    """

    source: str
    owner: tuple[int, Node | None]
    expressions: tuple[Node, ...]
    columns: Array
    either_sign: bool


def check_shape_identifiability(
    design: Design, data: Inputs, V: Mapping[int, object], row_count: int
) -> None:
    """Raise if a column of ``design`` on ``data`` cancels a shape that has no bound in ``V``."""
    targets = [
        (index, term, j)
        for index, term in enumerate(design.graph.terms)
        if isinstance(term, TermSpec) and V[index] is None and not term.traits.is_nonconvex
        for j in range(len(term.x))
        if term.curvature[j] or term.direction[j] or term.mode_shape
    ]
    # Cancellation on all rows implies it on a subsample, so check a subsample first.
    if targets and len(data.offset) > 2 * _SUBSAMPLE_SIZE:
        subsample = data.take(np.arange(0, len(data.offset), len(data.offset) // _SUBSAMPLE_SIZE))
        if all(_count_intervals(x) > _SCREEN_VALUES for x in subsample.covariates.values()):
            with suppress(ShapeformError):
                return check_shape_identifiability(design, subsample, V, row_count)
    candidates = list(_list_candidates(design, data, V)) if targets else []
    for index, term, j in targets:
        node, x = term.x[j], data.covariates[index][:, j]
        order, sign = (2, term.curvature[j]) if term.curvature[j] else (1, term.direction[j])
        if term.mode_shape and not sign:  # an increasing curve satisfies every unimodal shape
            sign = 1
        stride = max(1, len(x) // _SCREEN_ROWS)
        first = np.unique(x[::stride], return_index=True)[1] * stride
        if len(first) <= order:
            first = np.unique(x, return_index=True)[1]
        screen = first[:: max(1, len(first) // _SCREEN_VALUES)]
        for candidate in candidates if len(screen) > order else ():
            related = set(get_input_columns(*candidate.expressions)) <= set(get_input_columns(node))
            # Penalties prevent cancellation among a smooth term's covariates.
            same = candidate.owner == (index, node) or (term.smooth and candidate.owner[0] == index)
            if same or not (related or row_count >= _MIN_ROWS):
                continue
            if _can_cancel(candidate, x, screen, order, sign, related):
                shape = term.mode_shape or _SHAPES[order, 1 if sign > 0 else -1]
                message = (
                    f"{candidate.source} cancels the {shape} shape of {node.label} in "
                    f"{term.label}, so together they would interpolate the noise; remove one, "
                    "or set a bound V"
                )
                raise FormulaError(message, term.span) if related else DataError(message)


def _count_intervals(x: Array) -> int:
    """Return the minimum over columns of the number of intervals between distinct values."""
    return int((np.diff(np.sort(x, axis=0), axis=0) > 0).sum(axis=0).min())


def _list_candidates(
    design: Design, data: Inputs, V: Mapping[int, object]
) -> Iterator[CandidateColumns]:
    term_indices = np.array([column.term_index for column in design.columns])
    signs = np.array([column.sign for column in design.columns])
    for index, term in enumerate(design.graph.terms):
        if isinstance(term, Random) or (isinstance(term, TermSpec) and is_product_term(term)):
            continue  # penalties bound all its columns
        if isinstance(term, Linear):
            for nonneg in (False, True):
                if (mask := (term_indices == index) & ((signs != 0) == nonneg)).any():
                    columns = data.linear[:, mask] * signs[mask] if nonneg else data.linear[:, mask]
                    yield CandidateColumns(
                        term.label, (index, None), term.expressions, columns, not nonneg
                    )
            continue
        for j, (node, x) in enumerate(zip(term.covariates, data.covariates[index].T)):
            curvature = term.curvature[j] if j < len(term.x) else 0
            direction = term.direction[j] if j < len(term.x) else 0
            u = (x - x.min()) / (x.max() - x.min())
            rays = (
                []
                if term.traits.is_piecewise_constant
                else [direction * u, *[-u, u] * (not direction)]
            )
            if V[index] is None and (curvature or direction) and not term.traits.is_nonconvex:
                # Curves that have the term's shape; em has both a convex and a concave one.
                curvatures = (curvature,) if curvature else (-1, 1)
                rays += [b * u * u + 2 * direction * u for b in curvatures]
            if rays:
                source = f"{node.label} in {term.label}"
                yield CandidateColumns(source, (index, node), (node,), np.array(rays).T, False)


def _can_cancel(
    extra: CandidateColumns, x: Array, screen: Array, order: int, sign: int, related: bool
) -> bool:
    columns = extra.columns
    if related and extra.either_sign and columns.shape[1] > 1:
        # A basis such as bs(x) or C(x) cancels through a combination of its columns.
        u = (x - x.mean()) / x.std()
        scaled = columns / np.abs(columns).max(axis=0).clip(TINY)
        basis = np.column_stack([np.vander(u, order), scaled])
        columns = np.column_stack([columns, basis @ np.linalg.lstsq(basis, u**order)[0]])
    differences = _compute_differences(x[screen], columns[screen], order) * -sign
    for flip in (1, -1) if extra.either_sign else (1,):
        for column in np.flatnonzero((flip * differences > _CURVATURE_RTOL).all(axis=0)):
            values = columns[:, column]
            distinct, first, inverse = np.unique(x, return_index=True, return_inverse=True)
            noise = _FLOAT32_RTOL * np.ptp(values)
            single_valued = np.abs(values - values[first][inverse]).max() <= noise
            if not single_valued:
                continue
            opposing = -sign * flip * _compute_differences(distinct, values[first, None], order)
            if (opposing > -_FLOAT32_RTOL).all():
                return True
    return False


def _compute_differences(x: Array, values: Array, order: int) -> Array:
    """Return first differences (order 1) or distances below the chord (2), relative to the range."""
    values = (values - values[0]) / np.ptp(values, axis=0).clip(TINY)
    if order == 1:
        return np.diff(values, axis=0)
    fraction = ((x[1:-1] - x[:-2]) / (x[2:] - x[:-2]))[:, None]
    return (1 - fraction) * values[:-2] + fraction * values[2:] - values[1:-1]
