"""What selection chose for a term: the value between its ``TermSpec`` and its ``FittedTerm``."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shapeform.arrays import Array
from shapeform.formula import TermSpec

if TYPE_CHECKING:
    from shapeform.terms.products.prior import ProductPrior


@dataclass(frozen=True)
class BasisSpec:
    """The data-dependent choices from which the blocks of ``term`` are built.

    Attributes
    ----------
    term : TermSpec
        The formula's term, or a substitute such as its smooth surrogate or a coarser lattice.
    knot_counts : tuple of (covariate indices, int)
        The refined knot counts of the main effects and interactions that need more knots.
    subdivided_axes : tuple of int
        The covariates that have knots between their distinct values as well as at them.
    nuggets : tuple of float
        By covariate, what noise shared at its repeated values adds to the noise variance.
    interactions : tuple of covariate indices, optional
        The selected interactions of a smooth term; None before selection.
    pilot_estimates : tuple, optional
        For ``joint``, a pilot fit's geometry by level.
    product_prior : ProductPrior, optional
        The selected columns and variances of a product term; None before selection.
    extends_domain : bool
        Whether the term covers the out-of-range values that constraints name.
    uses_level_sets : bool
        Whether an isotonic term is parameterized by its values instead of its steps.
    pattern_sizes : array of shape (pattern_count,), optional
        The row count of each covariate pattern, if rows were merged.
    pooled_breaks : tuple of arrays
        By covariate, the knots that a pooled term shares with its deviations, in original units.
    """

    term: TermSpec
    knot_counts: tuple[tuple[tuple[int, ...], int], ...] = ()
    subdivided_axes: tuple[int, ...] = ()
    nuggets: tuple[float, ...] = ()
    interactions: tuple[tuple[int, ...], ...] | None = None
    pilot_estimates: tuple[Any, ...] | None = field(default=None, repr=False)
    product_prior: "ProductPrior | None" = field(default=None, repr=False)
    extends_domain: bool = False
    uses_level_sets: bool = False
    pattern_sizes: Array | None = field(default=None, compare=False, repr=False)
    pooled_breaks: tuple[Array, ...] = field(default=(), compare=False, repr=False)

    def with_options(self, **options: Any) -> "BasisSpec":
        """Return the same choices for ``term`` with other formula ``options``."""
        return replace(self, term=replace(self.term, **options))
