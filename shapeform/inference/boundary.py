"""Keep a difference quotient of a shaped term inside the training range of its covariates.

Outside that range a term follows its extrapolation rule, which is often a constant. A central
difference at the boundary would average that rule's slope with the slope of the basis.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.formula import ModelGraph
from shapeform.formula.cycles import get_periods


@dataclass(frozen=True)
class CovariateRanges:
    """Arrays of shape ``(levels of by, covariates)``, keyed by the term's index in the formula."""

    minima: dict[int, Array]
    maxima: dict[int, Array]

    @classmethod
    def from_inputs(cls, training: Inputs, graph: ModelGraph) -> "CovariateRanges":
        """Return the range of the covariates of each shaped term of ``graph`` in the ``training``
        inputs. That of a cyclic covariate, which has no boundary, is NaN.
        """
        minima, maxima = {}, {}
        for term, (index, x) in zip(graph.shaped, training.covariates.items()):
            groups = pd.DataFrame(x).groupby(_get_level_codes(training, index))
            periods = get_periods(term.covariates)
            minima[index], maxima[index] = np.where(periods, np.nan, [groups.min(), groups.max()])
        return cls(minima, maxima)

    def shift_inside(self, first: Inputs, second: Inputs) -> tuple[Inputs, Inputs]:
        """Translate each pair of values in ``first`` and ``second`` that straddles a boundary into
        the range, keeping its difference.
        """
        first_covariates, second_covariates = dict(first.covariates), dict(second.covariates)
        for index, x in first.covariates.items():
            other, codes = second.covariates[index], _get_level_codes(first, index)
            axes = np.flatnonzero((x != other).any(axis=0))
            lower, upper = np.sort([x[:, axes], other[:, axes]], axis=0)
            minimum, maximum = (ends[index][:, axes][codes] for ends in (self.minima, self.maxima))
            shift = np.where((lower < minimum) & (minimum <= upper), minimum - lower, 0)
            shift += np.where((lower <= maximum) & (maximum < upper), maximum - upper, 0)
            for covariates, values in (first_covariates, x), (second_covariates, other):
                covariates[index] = values.copy(order="K")
                covariates[index][:, axes] += shift
        shifted = replace(first, covariates=first_covariates)
        return shifted, replace(second, covariates=second_covariates)


def _get_level_codes(inputs: Inputs, term_index: int) -> Array:
    return inputs.groups.get(term_index, np.zeros(len(inputs.offset), dtype=int))
