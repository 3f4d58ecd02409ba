"""``re``: random intercepts and slopes, with a covariance estimated from the data."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np

from shapeform.arrays import Array
from shapeform.terms.saved import Attribute, Floats, Real, Saved


@dataclass(frozen=True)
class RandomEffectEstimate:
    """One term's predicted ``effects`` (BLUPs), their ``std_errors``, ``sd`` and ``edf``.

    ``reliability`` is the weight that each level's prediction gives to that level's observations.

    With slopes in ``x``, the arrays are ``(width * level_count,)``, by column and then by level.
    ``effects`` and ``reliability`` refer to the columns ``[1, x] @ axes``, whose effects are
    independent. ``std_errors`` refer to ``[1, x]``, and ``sd`` to the intercept. ``cov_factors``
    ``(level_count + 1, width, width)`` are factors of the covariance of each level's ``effects``
    given the other terms, and then of a new level's. For ``re``, the former include the error of the
    estimated covariance.
    """

    effects: Array
    std_errors: Array
    reliability: Array
    sd: float
    edf: float
    axes: Array | None = None
    cov_factors: Array | None = None

    @property
    def width(self) -> int:
        return 1 if self.axes is None else len(self.axes)

    @property
    def coefficients(self) -> Array:
        """Each level's intercept and slopes ``(level_count, width)``."""
        effects = self.effects.reshape(self.width, -1).T
        return effects if self.axes is None else effects @ self.axes.T

    @property
    def covariance(self) -> Array:
        """The covariance ``(width, width)`` of the distribution of the intercept and slopes."""
        if self.axes is None or self.cov_factors is None:
            return np.full((1, 1), self.sd**2)
        factor = self.axes @ self.cov_factors[-1]
        return np.asarray(factor @ factor.T)

    def build_columns(self, row_count: int, slopes: Array | None) -> Array:
        """Return the columns ``(row_count, width)`` of ``effects`` at the covariates ``slopes``."""
        ones = np.ones((row_count, 1))
        if self.axes is None or slopes is None:
            return np.repeat(ones * (self.axes is None), self.width, axis=1)
        return np.asarray(np.hstack([ones, slopes]) @ self.axes)

    def evaluate(self, codes: Array, slopes: Array | None = None) -> Array:
        """Return the term at the level ``codes`` ``(row_count,)``, of which -1 is a new level, and
        the covariates ``slopes`` ``(row_count, width - 1)``.
        """
        effects = np.vstack([self.effects.reshape(self.width, -1).T, np.zeros(self.width)])
        return np.asarray((effects[codes] * self.build_columns(len(codes), slopes)).sum(axis=1))

    def compute_std(self, codes: Array, slopes: Array | None = None) -> Array:
        """Return the standard deviation of the error of ``evaluate``, given the other terms."""
        return np.asarray(np.linalg.norm(self.compute_loadings(codes, slopes), axis=1))

    def compute_loadings(self, codes: Array, slopes: Array | None = None) -> Array:
        """Return that error's loadings ``(row_count, width)`` on standard normals of its level."""
        if self.cov_factors is None:
            return np.asarray(self.sd * np.sqrt(1 - np.append(self.reliability, 0)[codes, None]))
        columns = self.build_columns(len(codes), slopes)
        loadings = sum(c[:, None] * self.cov_factors[codes, j] for j, c in enumerate(columns.T))
        return np.asarray(loadings)


class SavedRandomEffect(Saved):
    effects: Floats
    errors: Annotated[Floats, Attribute("std_errors")]
    credibility: Annotated[Floats, Attribute("reliability")]
    sd: Real
    edf: Real
    axes: Floats | None = None
    cov_factors: Floats | None = None

    def restore(self) -> RandomEffectEstimate:
        if not self.effects.shape == self.errors.shape == self.credibility.shape:
            raise ValueError("a random effect needs one error and credibility for each level")
        estimate = RandomEffectEstimate(**self.restore_attributes())
        width = estimate.width
        shapes = tuple(() if a is None else a.shape for a in (self.axes, self.cov_factors))
        if shapes not in (
            ((), ()),
            ((width, width), (len(self.effects) / width + 1, width, width)),
        ):
            raise ValueError("random slopes need square axes, and cov_factors for each level")
        return estimate
