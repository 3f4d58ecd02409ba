"""The interface of a term's block, in addition to the solver's ``Block`` protocol."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.program.block import Block, BlockSolution
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.function import Function


@dataclass(frozen=True)
class PiecewiseStructure:
    """A sum of functions of ``covariate_sets``, each a polynomial of ``degrees`` between the
    ``knots`` (in original units).
    """

    covariate_sets: Sequence[tuple[int, ...]]
    degrees: Sequence[int]
    knots: Sequence[Array]

    @staticmethod
    def merge(structures: Sequence["PiecewiseStructure | None"]) -> "PiecewiseStructure | None":
        """Return the common refinement of ``structures``, or None if any of them is None."""
        present = [s for s in structures if s is not None]
        if len(present) < len(structures):
            return None
        return PiecewiseStructure(
            tuple(dict.fromkeys(axes for s in present for axes in s.covariate_sets)),
            tuple(map(max, zip(*(s.degrees for s in present)))),
            tuple(np.unique(np.concatenate(axis)) for axis in zip(*(s.knots for s in present))),
        )


class TermBlock(Block):
    """A block that also has unpenalized columns and converts coefficients to a function."""

    unpenalized_names: list[str]
    size: int  # the number of candidate columns
    description: str  # one line about the lattice or the planes, for ``explain``
    supports_pointwise = False  # whether it implements evaluate_columns

    @property
    def unpenalized_columns(self) -> Array:
        """The unpenalized, unconstrained columns, ``(row_count, len(unpenalized_names))``."""
        raise NotImplementedError

    def build_function(self, unpenalized_coef: Array, point: BlockSolution) -> Function:
        """Build the fitted function from ``unpenalized_coef`` and the block solution ``point``."""
        raise NotImplementedError

    def materialize(self) -> "TermBlock":
        """Return the block with all its variables in the initial working set."""
        return self

    def evaluate_columns(self, x: Array) -> tuple[Array, Array]:
        """Return a materialized block's unpenalized columns and variable columns at ``x``
        ``(row_count, covariate_count)``, which must lie in its box.
        """
        raise NotImplementedError

    def get_piecewise_structure(self) -> PiecewiseStructure | None:
        """Return the grid on which the block's functions are piecewise polynomial, if any."""
        return None

    def specialize_to(self, point: BlockSolution) -> "TermBlock":
        """Return the block whose columns and piecewise structure match the solution ``point``."""
        return self

    def revise_basis(self, point: BlockSolution) -> BasisSpec | None:
        """Return the basis to refit on if ``point`` exceeds the block's size limit, else None.

        Column generation stops at such a ``point``, so it need not be optimal.
        """
        return None

    def with_bound(self, bound: float | None) -> "TermBlock":
        """Return the block with ``V=bound``, if its term has that option."""
        return self

    def compute_holdout_correction(
        self, unpenalized_coef: Array, point: BlockSolution, train_mask: Array
    ) -> Array | float:
        """Return ``(row_count,)``: the function fitted on ``train_mask`` minus the columns' values.

        It is zero unless a held-out row has variables that the training rows do not determine.
        """
        return 0.0
