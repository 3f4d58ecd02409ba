"""Measure the deviance increase that each ``subject to`` constraint causes, by refitting."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Design
from shapeform.data.sample import Sample
from shapeform.design.bound_model import BoundModel, build_bound_model
from shapeform.errors import ShapeformError
from shapeform.estimation.pipeline import Fit, estimate_model
from shapeform.losses import Loss

MAX_REFITS = 10


@dataclass(frozen=True)
class ConstraintCost:
    """Whether a constraint ``binds``, and ``rise``, the deviance increase due to it (NaN if
    unknown).
    """

    binds: bool
    rise: float


def compute_constraint_costs(
    design: Design, sample: Sample, loss: Loss, fit: Fit, seed: int
) -> Iterator[ConstraintCost]:
    """Yield the cost of each constraint of ``fit``, refitting only if at most ``MAX_REFITS`` bind.

    A jointly fitted quantile gets NaN, because a separate refit would also drop non-crossing.
    """
    graph = design.graph
    should_refit = (
        sum(report.is_active for report in fit.conditions) <= MAX_REFITS and not fit.is_joint
    )

    def compute_deviance(fitted: Array, model: BoundModel) -> float:
        """With instruments, return the projected RSS, which is the 2SLS objective."""
        if model.whitening:  # under the constrained fit's correlation
            assert fit.smooth
            model = fit.smooth.model
            residual = model.sample.response - model.whiten(fitted - sample.inputs.offset)
            return float(model.sample.weights @ residual**2)
        if model.first_stage is None:
            profiled = loss.profile(sample.response, fitted, sample.weights)
            return float(sample.weights @ profiled.compute_deviance(sample.response, fitted))
        weight_sums = np.bincount(sample.pattern_index, sample.weights)
        means = (
            np.bincount(sample.pattern_index, sample.weights * (sample.response - fitted))
            / weight_sums
        )
        return float(weight_sums @ model.first_stage.predict(means) ** 2)

    def compute_increase(index: int) -> float:
        others = replace(
            graph, constraints=graph.constraints[:index] + graph.constraints[index + 1 :]
        )
        try:
            relaxed, members = estimate_model(
                build_bound_model(replace(design, graph=others), sample, loss), seed
            )
        except ShapeformError:  # the model may be unfittable without the constraint
            return np.nan
        full, reduced = (compute_deviance(f.fitted, members[0].model) for f in (fit, relaxed))
        return max(full - reduced, 0.0)  # penalties can leave it just below zero

    for index, report in enumerate(fit.conditions):
        if report.is_active:
            yield ConstraintCost(True, compute_increase(index) if should_refit else np.nan)
        else:
            yield ConstraintCost(False, 0.0)
