"""The view of a product term along one or two covariates, averaged over all others.

Every feature of such a term has mean zero on the training rows. Averaging over a covariate thus
drops the columns that have it, and leaves main effects and interactions that keep each direction.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from textwrap import fill
from typing import Self, cast

import numpy as np

from shapeform.arrays import Array
from shapeform.data.frames import Values
from shapeform.formula.functions import get_input_columns
from shapeform.results.plots.view import TermView
from shapeform.terms.products import ProductBasis, ProductFunction

_NAME_WIDTH = 40


def is_product_term(view: TermView) -> bool:
    """Return whether the term of ``view`` is a sum of products of centered features."""
    return isinstance(view.term.estimate.functions[0], ProductFunction)


def find_indicators(view: TermView) -> dict[int, int]:
    """Return the index of the added covariate ``isna(x)``, by the index of each covariate of x."""
    term = view.term.term
    start = len(term.x) - len(term.indicator_columns)
    indices = {name: start + i for i, name in enumerate(term.indicator_columns)}
    inputs = enumerate(map(get_input_columns, term.x[:start]))
    return {j: indices[c[0].name] for j, c in inputs if len(c) == 1 and c[0].name in indices}


@dataclass(frozen=True)
class MarginalView(TermView):
    """A `TermView` of the components that have only the covariates ``retained``."""

    retained: tuple[int, ...]

    @classmethod
    def from_view(cls, view: TermView, retained: Sequence[int]) -> Self:
        """Average the product term of ``view`` over the covariates that are not ``retained``."""
        estimate, is_grouped = view.term.estimate, bool(view.term.levels)
        is_retained = np.isin(np.arange(len(view.term.names)), retained)
        functions = tuple(
            replace(
                f,
                coefficients=f.coefficients * _mask_columns(f.basis, retained, is_grouped),
                extrapolation_slopes=f.extrapolation_slopes * is_retained,
            )
            for f in cast(tuple[ProductFunction, ...], estimate.functions)
        )
        estimate = replace(estimate, functions=functions, constants=estimate.constants * is_grouped)
        term = replace(view.term, estimate=estimate)
        return cls(view.state, view.term_index, term, view.options, tuple(retained))

    @property
    def has_centered_columns(self) -> bool:
        return not self.term.levels

    def count_levels(self, j: int) -> int:
        return super().count_levels(j) or len(self.term.types[j].order)

    def build_matrix(self, x: Array, level: int) -> Array:
        matrix, model_matrix = super().build_matrix(x, level), self.state.covariance.basis
        for term, start in zip(model_matrix.bases, model_matrix.offsets):
            if term.term_index == self.term_index:
                basis = cast(ProductBasis, term.basis)
                mask = _mask_columns(basis, self.retained, bool(self.term.levels))
                matrix[:, start : start + len(mask)] *= mask
        return matrix

    def build_points(self, varied: dict[int, Array]) -> Array:
        observed = dict.fromkeys(find_indicators(self).values(), np.zeros(1))
        return super().build_points(observed | varied)

    def find_interacting(self, j: int) -> list[int]:
        return [k for k in self.retained if k != j and find_indicators(self).get(j) != k]

    def is_extrapolated(self, x: Array, level: int, covariates: Sequence[int]) -> Array:
        region = self.state.support.term_supports[self.term_index].regions[level]
        return region.is_outside(x, self._select_numeric(covariates))

    def format_title(
        self, plotted: Sequence[int], fixed: Sequence[int] = (), group: str = ""
    ) -> str:
        return super().format_title(plotted, (), group)

    def format_name(self, plotted: Sequence[int]) -> str:
        names = " and ".join(map(self.get_caption, plotted))
        return fill(f"{'joint' if len(plotted) > 1 else 'main'} effect of {names}", _NAME_WIDTH)

    def _get_columns(
        self, x: Array, level: int, axes: Sequence[int], fixed: Sequence[int]
    ) -> tuple[dict[str, Values], dict[str, Values]]:
        return super()._get_columns(x, level, *map(self._select_numeric, (axes, fixed)))

    def _select_numeric(self, covariates: Sequence[int]) -> list[int]:
        return [j for j in covariates if j in self.retained and not self.is_factor(j)]


def _mask_columns(basis: ProductBasis, retained: Collection[int], has_constant: bool) -> Array:
    """Return the mask ``(size,)`` of the columns of ``basis`` with only ``retained`` covariates."""
    masks = [set(component.axes) <= set(retained) for component in basis.components]
    return np.repeat([has_constant, *masks], [1, *map(len, basis.components)])
