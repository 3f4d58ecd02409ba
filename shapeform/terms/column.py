"""A fitted function as a basis of one column. Models of format 1 have one for each ``maxmin``."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from shapeform.arrays import Array
from shapeform.terms.function import AnyFunction, Function
from shapeform.terms.saved import Real, SavedBasis


class SavedFittedColumn(SavedBasis):
    kind: Literal["column"] = "column"
    function: AnyFunction
    constant: Real

    def restore(self) -> "FittedColumn":
        return FittedColumn(self.function.restore(), self.constant)


@dataclass(frozen=True)
class FittedColumn:
    function: Function
    constant: float

    form: ClassVar[type[SavedBasis]] = SavedFittedColumn
    size: ClassVar[int] = 1

    def __call__(self, x: Array) -> Array:
        return self.function(x)[:, None] + self.constant
