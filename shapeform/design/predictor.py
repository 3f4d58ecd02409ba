"""The fitted linear predictor, as a function of new rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.terms.function import Function
from shapeform.terms.random import RandomEffectEstimate


@dataclass(frozen=True)
class FittedTerm:
    """A fitted shaped term, with one of ``functions`` and ``constants`` per level of ``by``.

    ``ranges`` is ``(3, covariate_count)``: the minimum, mean and maximum training values.
    """

    functions: tuple[Function, ...]
    constants: Array
    ranges: Array

    def __call__(self, x: Array, codes: Array | None) -> Array:
        """Evaluate at ``x`` ``(row_count, covariate_count)`` and the ``by`` level ``codes``."""
        if codes is None:
            return self.functions[0](x) + self.constants[0]
        values = np.full(len(x), np.nan)
        for code, (function, constant) in enumerate(zip(self.functions, self.constants)):
            if (mask := codes == code).any():
                values[mask] = function(x[mask]) + constant
        return values


@dataclass(frozen=True)
class Predictor:
    """The ``intercept``, linear ``coefficients``, shaped ``terms``, fixed ``effects`` and
    ``random`` effects. Shaped terms and fixed effects are centered on the training rows.

    ``bounds`` are the lower and upper limits that constraints put on the fit without its offset.
    """

    intercept: float
    coefficients: Array
    terms: dict[int, FittedTerm]
    effects: tuple[Array, ...]
    random: tuple[RandomEffectEstimate, ...] = ()
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def evaluate_terms(self, inputs: Inputs) -> dict[int, Array]:
        """Return each shaped term's values ``(row_count,)`` at ``inputs``, by term index."""
        return {i: f(inputs.covariates[i], inputs.groups.get(i)) for i, f in self.terms.items()}

    def evaluate_random_terms(self, inputs: Inputs) -> list[Array]:
        """Return each random term's values ``(row_count,)`` at ``inputs``."""
        pairs = enumerate(zip(self.random, inputs.random.T))
        return [estimate.evaluate(codes, inputs.slopes.get(j)) for j, (estimate, codes) in pairs]

    def build_slope_columns(self, inputs: Inputs) -> dict[int, Array]:
        """Return the columns of each random term with slopes, keyed as ``inputs.slopes``."""
        return {j: self.random[j].build_columns(len(x), x) for j, x in inputs.slopes.items()}

    def sum_random_effects(self, inputs: Inputs) -> Array:
        """Return the sum ``(row_count,)`` of the random effects at ``inputs``."""
        return sum(self.evaluate_random_terms(inputs), np.zeros(len(inputs.random)))

    def __call__(self, inputs: Inputs) -> Array:
        linear = self.intercept + inputs.linear @ self.coefficients + inputs.offset
        effects = sum_effects(self.effects, inputs.effects) + self.sum_random_effects(inputs)
        values = sum(self.evaluate_terms(inputs).values(), linear + effects)
        return np.clip(values, self.bounds[0] + inputs.offset, self.bounds[1] + inputs.offset)


def sum_effects(effects: Sequence[Array], codes: Array) -> Array:
    """Sum ``effects`` at ``codes`` ``(row_count, factor_count)``. Code -1 is an average level."""
    factor_count = min(len(effects), codes.shape[1])
    if not factor_count:
        return np.zeros(len(codes))
    # One table holds a zero and then each factor's effects, so that one lookup serves all factors.
    table = np.concatenate([[0.0], *effects])
    starts = np.cumsum([1, *map(len, effects[: factor_count - 1])])
    codes = np.ascontiguousarray(codes.T[:factor_count])
    return np.asarray(table[np.where(codes < 0, 0, codes + starts[:, None])].sum(axis=0))
