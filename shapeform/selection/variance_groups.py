"""Map between the variance components that REML estimates and the penalties of the variables."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import linalg

from shapeform.arrays import Array
from shapeform.selection.equalities import PseudoObservations
from shapeform.selection.reml import (
    INITIAL_VARIANCE,
    MIN_VARIANCE,
    RemlResult,
    estimate_augmented,
    estimate_variances,
)
from shapeform.selection.working_gram import WorkingGram
from shapeform.terms.smooth import SmoothBlock


class VarianceGroups:
    """The variance groups of smooth variables, and random factors with ``sizes`` levels.

    They use the units of the ``initial`` working model, so variances compare across iterations.
    """

    def __init__(
        self, blocks: dict[str, SmoothBlock], sizes: Sequence[int], initial: WorkingGram
    ) -> None:
        design = linalg.block_diag(np.zeros((0, 0)), *(block.groups for block in blocks.values()))
        self.count, self.sizes = len(design), sizes
        self.weights, self.total = initial.weights, initial.weight_sum
        # Scale each group so that unit variance adds one noise variance to the sum of squares.
        self.squares = design @ initial.column_ss
        self.design = design / self.squares[:, None]
        floors = [np.full(len(b.groups), b.prior.min_variances) for b in blocks.values()]
        scaled = np.concatenate([[], *floors]) * self.squares / self.total
        self.min_variances = np.pad(scaled, (0, len(sizes))).clip(MIN_VARIANCE)
        self.design_effects, self.nuggets = np.ones(self.count), np.zeros(self.count)

    def get_initial_variances(self, start: Array | None) -> Array:
        if start is not None and len(start) == self.count + len(self.sizes):
            return start
        # A random factor starts with a shrinkage factor of one half for a typical level.
        return np.append(np.full(self.count, INITIAL_VARIANCE), self.sizes)

    def estimate_variances(
        self,
        working: WorkingGram,
        variances: Array,
        pseudo: PseudoObservations | None,
        fixed: Array | None,
    ) -> tuple[RemlResult, Array]:
        """Return the REML result for ``working``, and its variances in the initial units."""
        if fixed is not None:
            variances = np.append(fixed * self.squares, variances[self.count :])
        ratios = np.full(len(self.sizes), working.weight_sum / self.total)
        scales = np.append(np.ones(self.count), ratios)
        design, noise = self.design * working.column_ss, working.build_noise_model(self.total)
        noise = replace(noise, min_group_variance=self.min_variances)
        nuggets = self.nuggets / working.unit
        noise = replace(noise, design_effects=self.design_effects, nuggets=nuggets)
        arguments = working.qp.qp, design, variances * scales, noise
        if pseudo:
            reml = estimate_augmented(*arguments, *working.scale_observations(pseudo))
        else:
            reml = estimate_variances(*arguments, working.mixed_model, fixed is not None)
        self.inflation = noise.compute_inflation(reml.noise_variance)
        return reml, reml.variances / scales

    def compute_variable_inflation(self, variances: Array) -> Array:
        """Return each smooth variable's design effect: its groups' mean, by prior variance."""
        variances = variances[: self.count]
        return np.asarray(self.inflation * variances @ self.design / (variances @ self.design))

    def compute_ridges(self, variances: Array) -> Array:
        """Each random factor's penalty."""
        return self.total / variances[self.count :]

    def compute_penalties(self, variances: Array) -> Array:
        """Return the penalties of the smooth variables and then of the random effect levels."""
        smooth = 1 / (variances[: self.count] @ self.design)
        return np.append(smooth, np.repeat(self.compute_ridges(variances), self.sizes))
