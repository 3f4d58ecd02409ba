"""The basis in which files of format 2 hold the covariance of a term with many covariates."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.saved import Floats, Ints, Saved, SavedBasis
from shapeform.terms.smooth.basis import SavedSplineBasis, SplineBasis


class _Products(Saved):
    """``factors`` holds ``(marginal_size, function_count)`` coefficients for each axis of an
    interaction. Each row of ``picks`` selects one function per axis to multiply.
    """

    factors: list[Floats]
    picks: Ints


class SavedTruncatedTensorBasis(SavedBasis):
    kind: Literal["products"] = "products"
    splines: SavedSplineBasis
    interactions: list[_Products]

    def restore(self) -> "TruncatedTensorBasis":
        return TruncatedTensorBasis(self.splines.restore(), self.interactions)


@dataclass(frozen=True)
class TruncatedTensorBasis:
    """The main effects of ``splines``, followed by the products of each of ``interactions``."""

    splines: SplineBasis
    interactions: list[_Products]

    form: ClassVar[type[SavedBasis]] = SavedTruncatedTensorBasis

    @property
    def size(self) -> int:
        main_size = self.splines.offsets[len(self.splines.main_marginals)]
        return int(main_size) + sum(len(products.picks) for products in self.interactions)

    def __call__(self, x: Array) -> Array:
        u, mains = self.splines.box.scale(x), self.splines.main_marginals
        blocks = [marginal.evaluate_dense(values) for marginal, values in zip(mains, u.T)]
        for component, products in zip(self.splines.components[len(mains) :], self.interactions):
            parts = zip(component.factors, products.factors, products.picks.T)
            factors = [m.evaluate_dense(u[:, axis]) @ f[:, i] for (axis, m), f, i in parts]
            blocks.append(np.prod(factors, axis=0))
        return np.hstack(blocks)
