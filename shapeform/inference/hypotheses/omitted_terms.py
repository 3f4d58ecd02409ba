"""The columns that stand for a shaped term in a score test against a null model without it.

They are a line in each covariate, and cosines of its rank as in Neyman's (1937) smooth test. They
do not follow the fitted function, whose selection would otherwise invalidate the test. A declared
direction gives increasing ramps and a one-sided test instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.design.bound_model import BoundModel
from shapeform.inference.hypotheses.candidate_columns import (
    build_indicators,
    cross_columns,
    list_linear_columns,
    scale_covariates,
    select_pairs,
    subsample_rows,
)

_PERCENTILES = np.linspace(0, 1, 101)
_RAMPS = ((0, 0.1), (0.1, 0.4), (0.3, 0.7), (0.6, 0.9), (0.9, 1))  # between these quantiles
_COSINE_COUNT = 6  # three periods
# These bound the time and memory. A term keeps at least two columns per covariate.
_MAX_CURVED_COLUMNS, _MAX_PAIRS = 60, 15


@dataclass(frozen=True)
class Candidates:
    """``columns`` ``(pattern_count, count)`` and the ``signs`` of their coefficients under the
    alternative, or 0. They were selected, using the response, over ``untested_count`` others.
    """

    columns: Array
    signs: Array
    untested_count: int = 0

    @classmethod
    def from_term(cls, model: BoundModel, term_index: int, edf: float) -> "Candidates":
        """Represent the shaped term at ``term_index``. A large ``edf`` adds higher frequencies."""
        spec, weights = model.bases[term_index], model.weights / model.weights.sum()
        term, u = spec.term, scale_covariates(model, term_index)
        lines = [line - weights @ line for line in list_linear_columns(model, term_index, u)]
        directions = term.direction + (0,) * (len(lines) - len(term.direction))
        levels = build_indicators(model, term_index)
        function_count = len(term.x) * levels.shape[1]
        count = max(_COSINE_COUNT, int(2 * np.nan_to_num(edf) / function_count))
        count = min(count, max(_MAX_CURVED_COLUMNS // function_count, 1))
        parts = [(column, sign) for line, sign in zip(lines, directions) for column in line.T]
        for values, sign in zip(u.T[: len(term.x)], directions):
            parts += [(column, sign) for column in _iter_curves(values, sign, count)]
        pairs, untested_count = select_pairs(spec, [line.shape[1] for line in lines])
        untested_count += sum(lines[j].shape[1] * lines[k].shape[1] for j, k in pairs[_MAX_PAIRS:])
        for j, k in pairs[:_MAX_PAIRS]:
            parts += [(column, 0) for column in cross_columns(lines[j], lines[k]).T]
        if levels.shape[1] > 1:
            parts += [(mask, 0) for mask in levels.T] + [
                (mask * (column - np.average(column, weights=weights * mask)), sign)
                for mask in levels.T
                for column, sign in parts
            ]
        columns, signs = zip(*parts)
        return cls(np.array(columns).T, np.array(signs), untested_count * levels.shape[1])


def _iter_curves(values: Array, direction: int, count: int) -> Iterator[Array]:
    """Yield up to ``count`` nonlinear functions of ``values``, increasing under a ``direction``."""
    knots, inverse = np.unique(
        np.quantile(subsample_rows(values), _PERCENTILES), return_inverse=True
    )
    if len(knots) < 3:
        return
    ranks = np.interp(values, knots, np.bincount(inverse, _PERCENTILES) / np.bincount(inverse))
    if direction:
        yield from (ranks.clip(low, high) - low for low, high in _RAMPS[:count])
    else:  # the first cosine is nearly the line, so it is the last to be added
        angles = np.pi * ranks.astype(np.float32)  # several times faster, and any function will do
        yield from (np.cos(k * angles) for k in [*range(2, max(count, 2) + 1), 1][:count])
