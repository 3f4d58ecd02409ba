"""Variance components of the coefficients that are due to random effects.

A regressor that is constant in each of 8 levels is estimated from 8 means, so with an intercept
its t statistic has 6 degrees of freedom for any row count. Satterthwaite's approximation derives
that from each factor's fraction of a contrast's variance.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.data.imputation import is_missing_indicator
from shapeform.inference.penalized_regression import PenalizedRegression
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.linalg.factorizations import compute_psd_factor
from shapeform.terms.random import RandomEffectEstimate


@dataclass(frozen=True)
class VarianceComponent:
    """One factor's term ``cov_factor @ cov_factor.T`` of the covariance, estimated on ``df``."""

    cov_factor: Array
    df: float


def compute_variance_components(
    model: UnconstrainedModel,
    regression: PenalizedRegression,
    random: Sequence[RandomEffectEstimate],
) -> tuple[VarianceComponent, ...]:
    """Return a component per factor in ``random``, except those nested in the clusters.

    ``re(isna(x))`` has none either: its effects cancel from the reported intercept and the
    predictions, so its imprecise variance must not lower their degrees of freedom.
    """
    if not random:
        return ()
    components = []
    terms, effects = model.bound_model.design.graph.random.values(), regression.working.random
    assert effects
    for term, effect, block in zip(terms, random, effects.blocks):
        if is_missing_indicator(term) or regression.is_nested[block.start]:
            continue
        reliability = effect.reliability.reshape(effect.width, -1)
        dfs = np.maximum(effect.edf * (reliability**2).sum(axis=1) / reliability.sum(), TINY)
        # All axes are estimated from the same levels, so their variances' standard errors add up.
        scales = np.repeat((dfs.max() / dfs) ** 0.25, reliability.shape[1])
        loadings = scales[:, None] * regression.design.loadings[effects.get_variables(block)]
        factor = (
            loadings.T
            if len(loadings) <= loadings.shape[1]
            else compute_psd_factor(loadings.T @ loadings)
        )
        cov_factor = np.sqrt(regression.noise_variance) * model.expand_coefficients(
            regression.design.to_unpenalized @ factor, factor
        )
        components.append(VarianceComponent(cov_factor, float(dfs.max())))
    return tuple(components)
