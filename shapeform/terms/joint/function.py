"""A fitted smooth ``joint``."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.terms.function import Covariates, Function, SavedFunction
from shapeform.terms.joint.basis import JointBasis, SavedJointBasis
from shapeform.terms.mean import MeanFunction
from shapeform.terms.saved import Floats

_CHUNK_ROWS = 20_000


class SavedJoint(SavedFunction):
    kind: Literal["joint"] = "joint"
    basis: SavedJointBasis
    coefficients: Floats

    def restore(self) -> "JointFunction":
        return JointFunction(self.basis.restore(), self.coefficients)


@dataclass(frozen=True)
class JointFunction(Function):
    """``coefficients`` ``(basis.size,)`` on the functions of ``basis``."""

    basis: JointBasis
    coefficients: Array

    form: ClassVar[type[SavedFunction]] = SavedJoint
    is_penalized: ClassVar[bool] = True

    @classmethod
    def from_coefficients(
        cls, sign: int, basis: JointBasis, coefficients: Array
    ) -> "JointFunction":
        """Drop the functions with zero ``coefficients``. ``sign`` is 1 if concave and
        -1 if convex.
        """
        width = basis.ridges.shape[1]
        used = (np.arange(basis.size) < width) | (sign * coefficients > 0)
        ridges, minima = np.split(used[width:], [len(basis.ridges)])
        kept = JointBasis(basis.box, basis.ridges[ridges], basis.minima[minima])
        return cls(kept, coefficients[used])

    def __call__(self, x: Array) -> Array:
        parts = np.array_split(x, 1 + len(x) // _CHUNK_ROWS)
        return np.concatenate([self.basis(part) @ self.coefficients for part in parts])

    def to_table(
        self, covariates: Covariates, aliased: Collection[str], constant: float
    ) -> pd.DataFrame:
        basis, (count, planes, width) = self.basis, self.basis.minima.shape
        affine = self.coefficients[:width]
        rows = np.vstack([affine, basis.ridges, basis.minima.reshape(-1, width)])
        slopes = rows[:, 1:] / basis.box.width
        entries = np.column_stack([rows[:, 0] - slopes @ basis.box.start, slopes])
        entries[0, 0] += constant
        unidentified = [name in aliased for name in covariates.names]
        entries[0, [any(unidentified), *unidentified]] = np.nan
        repeats = [1] * (1 + len(basis.ridges)) + [planes] * count
        factors = ["plane"] + ["bend"] * len(basis.ridges) + ["soft minimum"] * count
        labels = pd.DataFrame({"factor": factors, "coef": np.append(1, self.coefficients[width:])})
        labels = labels.rename_axis("piece").reset_index()
        labels = labels.loc[labels.index.repeat(repeats)].reset_index(drop=True)
        entries = pd.DataFrame(entries, columns=["intercept", *covariates.names])
        return pd.concat([labels, entries], axis=1)

    def describe(self, covariates: Covariates) -> dict[str, str]:
        ridges, count = len(self.basis.ridges), len(self.basis.minima)
        form = f"smooth: a plane with {ridges} bend{'s' * (ridges != 1)}"
        return {"Form": form + f" and {count} soft minim{'a' if count > 1 else 'um'}" * bool(count)}

    @classmethod
    def average(cls, functions: Sequence["JointFunction"], ensemble_weights: Array) -> Function:
        return MeanFunction.average(functions, ensemble_weights)
