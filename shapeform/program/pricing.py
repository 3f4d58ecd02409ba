"""The inputs for pricing columns outside the working set. Only large blocks use them."""

from collections.abc import Callable
from dataclasses import dataclass

from shapeform.arrays import Array


@dataclass(frozen=True)
class PricingData:
    """A column ``c`` lowers the loss if ``c @ score``, minus the duals times its constraint
    coefficients, minus ``cost_multiplier`` times its cost, is positive.

    Attributes
    ----------
    score, weights : array of shape (row_count,)
        Each row's weighted residual, and its normalized weight.
    residual_atol : float
        The floating-point error of a residual.
    norm_bound_vector : callable
        Maps a column to a vector ``u``. ``u @ column`` is its norm after the unpenalized columns
        are projected out, and ``abs(u @ other)`` is at most that norm for every other column.
    cost_multiplier : float
        Zero, except during tie-breaking.
    relative_loss : float
        The loss as a fraction of the total sum of squares.
    is_exhaustive : bool
        If false, a block may use partial pricing, and then sets ``WorkingSet.is_partial``.
    min_candidates : int
        The minimum number of improving columns to propose, if that many exist.
    allows_truncation : bool
        Whether a block that exceeds its size limit may stop proposing columns.
    """

    score: Array
    weights: Array
    residual_atol: float
    norm_bound_vector: Callable[[Array], Array]
    cost_multiplier: float = 0.0
    relative_loss: float = 1.0
    is_exhaustive: bool = True
    min_candidates: int = 0
    allows_truncation: bool = True
