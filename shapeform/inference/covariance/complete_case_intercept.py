"""The complete-case effects that the reported intercept includes.

The two levels of ``re(isna(x))`` barely identify their mean, so the intercept alone is
imprecise. Its sum with the effect of the level ``False`` is estimated from the complete rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.imputation import is_missing_indicator
from shapeform.inference.covariance.absorbed_effects import AbsorbedEffectVariance
from shapeform.inference.covariance.sandwich import Scores
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.terms.random import RandomEffectEstimate


@dataclass(frozen=True)
class CompleteCaseIntercept:
    """The summed effects on the columns (``means``) and the fit (``height``), and their standard
    ``error``. The field names are saved keys.
    """

    means: Array
    height: float
    error: float

    @classmethod
    def from_model(
        cls, model: UnconstrainedModel, levels: AbsorbedEffectVariance, codes: Array, robust: bool
    ) -> Self:
        regression, absorption = model.regression, model.regression.design.absorption
        assert absorption is not None
        (indicators,) = levels.build_observed_dummies(codes[None]).toarray()
        contrast = np.zeros(len(absorption.norms))
        blocks = absorption.effects.blocks[-len(codes) :]
        starts = absorption.effects.offsets[[block.start for block in blocks]]
        selected = (starts + codes)[codes >= 0]
        contrast[selected] = 1 / absorption.norms[selected]
        solution = absorption.solve_normal_equations(contrast)
        variance = regression.noise_variance * (contrast @ solution)
        if robust:
            influence = absorption.dummies @ solution
            column = influence / absorption.sqrt_weights
            scores = Scores.from_regression(regression, regression.residual, column).sum_by_unit()
            variance += max(
                scores @ scores - regression.noise_variance * (influence @ influence), 0
            )
        return cls(
            indicators @ levels.means,
            float(indicators @ levels.fit_effects),
            float(np.sqrt(variance)),
        )


def get_complete_case_codes(design: Design) -> Array:
    """Return each random factor's complete-case level, or -1 if the intercept excludes it."""
    codes = np.full(len(design.random), -1)
    for index, (term, effect) in enumerate(zip(design.graph.random.values(), design.random)):
        if is_missing_indicator(term) and design.graph.reports_intercept:
            flags = np.array(
                effect.get_labels([design.get_type(variable) for variable in term.product])
            )
            codes[index] = next(iter(np.flatnonzero(~flags.astype(bool).any(axis=0))), -1)
    return codes


def get_complete_case_effects(design: Design, random: Sequence[RandomEffectEstimate]) -> Array:
    """Return the contribution of each factor in ``random`` to the reported intercept."""
    pairs = zip(random, get_complete_case_codes(design))
    return np.array([estimate.effects[code] if code >= 0 else 0.0 for estimate, code in pairs])
