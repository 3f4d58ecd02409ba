"""The interface of one covariate's basis. A smooth term is sums of tensor products of these.

They are the marginal bases of Wood (2006), "Low-rank scale-invariant tensor product smooths". Each
is a function of the scaled covariate ``u``, which is 0 and 1 at the ends of the training range.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, ClassVar, Protocol, Self

import numpy as np
from pydantic import BeforeValidator, SerializeAsAny

from shapeform.arrays import Array
from shapeform.terms.axes import Box
from shapeform.terms.curves import Curve, Extrapolation
from shapeform.terms.saved import Saved, read_form


@dataclass(frozen=True)
class MarginalPenalty:
    """A penalty in mixed-model form. Each column holds one function's basis coefficients.

    ``line`` is the unpenalized function besides the constant. The ``penalized`` functions get
    independent Gaussian coefficients, and ``groups`` ``(group_count, penalized_count)`` maps a main
    effect's variance components to their variances. ``extra`` is a function with a separate
    variance, for a main effect with a curvature or a rank blend. ``line`` and ``extra`` have one
    column or none: a cyclic or indexed basis has neither. In an interaction, the ``leading_count``
    largest principal components of ``penalized`` replace a missing line.
    """

    line: Array
    penalized: Array
    groups: Array
    extra: Array
    leading_count: int = 0


class MarginalBasis(Protocol):
    """Nonnegative functions of one covariate that sum to one, hashed by identity.

    They are polynomials of ``degree`` between the ``knots``. A fitted function evaluates them on
    ``domain``, and follows its term's extrapolation rule outside it.
    """

    form: ClassVar[type["SavedMarginal"]]
    name: ClassVar[str]  # a plural noun, for the summary
    domain: ClassVar[tuple[float, float]] = (0.0, 1.0)  # unbounded for a line

    knots: Array
    degree: int

    @property
    def abscissae(self) -> Array:
        """The ``u`` at which each coefficient approximates the function, ``(len(self),)``."""

    def __len__(self) -> int:
        return len(self.abscissae)

    @property
    def nonzeros_per_row(self) -> int:
        """The number of functions that are nonzero at one point."""
        return self.degree + 1

    def compute_nonzeros(self, u: Array) -> tuple[Array, Array]:
        """Return the increasing indices and the values of the nonzero functions at ``u``, both
        ``(nonzeros_per_row, len(u))``.
        """

    def evaluate_dense(self, u: Array) -> Array:
        """Return the dense basis matrix ``(len(u), len(self))``."""
        indices, values = self.compute_nonzeros(u)
        matrix = np.zeros((len(u), len(self)))
        matrix[np.arange(len(u)), indices] = values
        return matrix

    def build_penalty(self, u: Array, weights: Array, blend: float) -> MarginalPenalty:
        """Return the penalty for the distinct values ``u``, whose ``weights`` sum to one.

        The rank ``blend`` suggests a scale on which to measure roughness.
        """

    def choose_rank_blend(self, u: Array, weights: Array, minimum: float) -> float:
        """Return a scale between units (0) and ranks (1) for ``build_penalty``: at least
        ``minimum``, or 0 if the penalty has no scale.
        """
        return 0.0

    def make_difference_matrix(self, order: int) -> Array:
        """Return rows ``(row_count, len(self))``, ordered along ``u``, whose nonnegative products
        with the coefficients make the function increasing (``order`` 1) or convex (2).

        For ``order`` 1, the first and last rows give the slopes for extrapolation. Only a covariate
        with a shape needs this method.
        """
        raise NotImplementedError

    def coarsen(self, knot_count: int) -> Self:
        """Return a subspace with at most ``knot_count`` interior knots, for interactions."""
        return self

    def make_refinement_matrix(self, refined: Self) -> Array:
        """Return the map ``(len(refined), len(self))`` to coefficients on the basis ``refined``, of
        which this basis is a coarsening.
        """
        return np.eye(len(self))

    def to_curve(
        self, box: Box, axis: int, coefficients: Array, ends: tuple[Extrapolation, Extrapolation]
    ) -> Curve:
        """Return the function with ``coefficients`` in the original units of covariate ``axis`` of
        ``box``, with the extrapolation rules ``ends``. Tables and exports use this form.
        """


class SavedMarginal(Saved):
    """A serialized marginal basis of ``covariate``. Each subclass has a unique default ``kind``."""

    kind: str | None
    covariate: int


_READ = BeforeValidator(partial(read_form, SavedMarginal, "marginal basis"))
AnyMarginal = Annotated[SerializeAsAny[SavedMarginal], _READ]
