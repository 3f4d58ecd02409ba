"""Size the components of a product term by what each column is expected to gain.

A column whose prior sum of squares is ``r`` noise variances has ``r / (1 + r)`` effective degrees of
freedom (edf) if it is orthogonal to the others. It then lowers the expected loss by ``r * edf``
noise variances: by 3.2 at ``r = 4``, but only by 0.05 at ``r = 0.25``.
"""

from dataclasses import replace

import numpy as np

from shapeform.arrays import TINY, Array
from shapeform.selection.products.ridge import RidgeFit, find_collinear_components
from shapeform.selection.products.screening import Candidate
from shapeform.terms.products import ProductPrior
from shapeform.terms.products.features import Pool
from shapeform.terms.products.prior import INITIAL_LEVEL_COUNT, ComponentPrior

# The constants are empirical: they trade held-out loss on public tables against time.
_MAX_COLUMNS = 1_500  # in all, since time grows with its square
_MIN_RATIO = 0.3  # the ``r`` for which a column is added
_MAX_GROWTH, _MIN_GROWTH = 5, 1.25  # of a component in one round
_INITIAL_SIZES = 8, 64  # the limits for a new interaction
_MAX_RATIO = 100.0  # bound on an added column's expected gain, which is extrapolated
_MIN_EDF = 1.0  # of an interaction that is kept
_MIN_SHRINKAGE = 1e-6  # above the rounding error of an edf
# Pruning may add this share of the total edf, or of the deviance, to the expected loss.
_PRUNED_EDF_SHARE, _PRUNED_DEVIANCE_SHARE = 0.2, 0.003


def prune_columns(fit: RidgeFit, deviance: float) -> RidgeFit:
    """Drop the least useful columns of ``fit``, except those that a shape's main effect needs.

    ``deviance`` is in noise variances.
    """
    term, gains = fit.prior.term, fit.edf * _compute_ratios(fit.edf)
    for part, part_gains in zip(fit.prior.parts, fit.split_by_component(gains)):
        axis, *others = part.component.axes
        is_shaped = not others and (term.direction[axis] or term.curvature[axis])
        part_gains[: None if is_shaped else 1] = np.inf
    order, mask = np.argsort(gains, kind="stable"), np.empty(len(gains), dtype=bool)
    budget = min(_PRUNED_EDF_SHARE * fit.edf.sum(), _PRUNED_DEVIANCE_SHARE * deviance)
    mask[order] = np.cumsum(gains[order]) > budget
    return fit.select_columns(mask)


def restore_levels(fit: RidgeFit) -> tuple[ProductPrior, Array]:
    """Return the prior of ``fit`` with the pruned levels of its factors, and its coefficients.

    Those levels add little to the fit, but without a column their effects would seem certain.
    """
    prior, parts, coefficients = fit.prior, [], [fit.coefficients[:1]]
    for part, values in zip(prior.parts, fit.split_by_component(fit.coefficients[1:])):
        if Pool.LEVELS in part.pools:
            axes, levels = part.component.axes, part.component.features[:, 0]
            size = max(INITIAL_LEVEL_COUNT, levels.max() + 1)
            part = ComponentPrior.from_features(prior.features, axes, size, part.variances)
            values = np.bincount(levels, values, len(part.component))
        parts.append(part)
        coefficients.append(values)
    return replace(prior, parts=tuple(parts)), np.concatenate(coefficients)


def revise_prior(
    fit: RidgeFit, candidates: list[Candidate], protected_count: int
) -> tuple[ProductPrior, float]:
    """Drop the unused components after the first ``protected_count``, enlarge the others and add
    ``candidates``. Also return the expected decrease of the loss, in noise variances.
    """
    prior, total_weight = fit.prior, fit.gram[0, 0]
    parts, offers = {}, []
    # Collinear main effects divide their edf equally, but are as large as one effect would be.
    multiplicities = find_collinear_components(prior, fit.gram).sum(axis=1).clip(1)
    for index, (part, edf) in enumerate(zip(prior.parts, fit.split_by_component(fit.edf))):
        axes, count = part.component.axes, len(edf)
        if index >= protected_count and edf.sum() < _MIN_EDF:
            continue
        parts[axes] = part
        if count < part.max_size:
            # Collinearity lowers the ratios; the weakest columns show by how much.
            weakest = np.argsort(part.signals, kind="stable")[: 1 + count // 3]
            ratio = _compute_ratios(multiplicities[index] * edf[weakest].mean())
            weight = ratio / max(part.signals[weakest].mean(), TINY)
            size = max(_MAX_GROWTH * count, _INITIAL_SIZES[0])
            larger = ComponentPrior.from_features(prior.features, axes, size, part.variances)
            ratios = min(weight, total_weight) * larger.signals
            if (mask := _select_useful(ratios, 1)).sum() > _MIN_GROWTH * count:
                added = np.sort(ratios[mask])[:-count].clip(max=_MAX_RATIO)
                offers.append((np.sum(added**2 / (1 + added)), larger.select_columns(mask), count))
    for evidence, axes, variance in candidates:
        new = ComponentPrior.from_features(prior.features, axes, _INITIAL_SIZES[1], variance)
        mask = _select_useful(total_weight * new.signals, _INITIAL_SIZES[0])
        offers.append((evidence, new.select_columns(mask), 0))
    budget, total_gain = _MAX_COLUMNS - sum(len(part.component) for part in parts.values()), 0.0
    # A greedy knapsack: the offers by decreasing gain per added column.
    for gain, part, count in sorted(offers, key=lambda o: o[0] / (o[2] - len(o[1].component))):
        if len(part.component) - count <= budget:
            parts[part.component.axes] = part
            budget, total_gain = budget - len(part.component) + count, total_gain + gain
    return replace(prior, parts=tuple(parts.values())), total_gain


def _select_useful(ratios: Array, min_count: int) -> Array:
    """Return the mask of the first ``min_count`` columns and of those with sufficient ``ratios``."""
    return (ratios > _MIN_RATIO) | (np.arange(len(ratios)) < min_count)


def _compute_ratios(edf: Array) -> Array:
    return edf / np.maximum(1 - edf, _MIN_SHRINKAGE)
