"""The saved forms for prediction intervals and the ``extrapolated`` flag."""

from typing import Annotated

import numpy as np

from shapeform.design.predictor import FittedTerm
from shapeform.diagnostics.covariate_region import CovariateRegion
from shapeform.diagnostics.extrapolation import TermSupport
from shapeform.diagnostics.mahalanobis_envelope import Ellipsoid, MahalanobisEnvelope
from shapeform.inference.prediction_intervals import ConformalCalibration, ScaleModel, StudentTails
from shapeform.terms.saved import Attribute, Bools, Floats, Ints, Real, Saved

_QUANTILE_COUNT = 21


class SavedScaleModel(Saved, runtime_type=ScaleModel):
    grids: Floats
    coefficients: Floats


class SavedStudentTails(Saved, runtime_type=StudentTails):
    std: SavedScaleModel
    df: Real


class SavedConformal(Saved, runtime_type=ConformalCalibration):
    noise: SavedScaleModel
    levels: Annotated[Floats, Attribute("probabilities")]
    scores: Floats
    adds_mean: Annotated[bool, Attribute("includes_mean_error")]
    tails: SavedStudentTails | None = None
    weighted: "SavedConformal | None" = None
    weight_column: str | None = None


class SavedRegion(Saved, runtime_type=CovariateRegion):
    low: Floats
    high: Floats
    directions: Floats
    reach: Floats
    pairs: Ints
    sides: Ints
    occupied: Bools


class SavedSpan(Saved):
    """The values that a term may take unflagged, and the quantiles of its covariates."""

    heights: Floats
    quantiles: Floats


def restore_extent(
    term: FittedTerm, saved: list[SavedRegion], span: SavedSpan | None
) -> TermSupport:
    """Return the extent of ``term`` from its ``saved`` regions and ``span``.

    Format 1 has no span, so its terms' values are unbounded and their covariates count as uniform.
    """
    regions = tuple(region.restore() for region in saved)
    if span is not None:
        return TermSupport(term, regions, span.heights, span.quantiles)
    low, _, high = term.ranges
    quantiles = np.linspace(low, high, _QUANTILE_COUNT)
    # A covariate with fewer bins than the occupancy grid allows has one bin for each value.
    bin_counts = np.max([region.sides for region in regions], axis=0)
    two_valued = (bin_counts == 2) & (max(region.occupied.shape[1] for region in regions) > 2)
    endpoints = np.where(quantiles > (low + high) / 2, high, low)
    quantiles = np.where(two_valued, endpoints, quantiles)
    return TermSupport(term, regions, np.array([-np.inf, np.inf]), quantiles)


class SavedEllipsoid(Saved, runtime_type=Ellipsoid):
    factors: Ints
    centre: Floats
    covariance: Floats
    limit: Real


class SavedMahalanobisEnvelope(Saved, runtime_type=MahalanobisEnvelope):
    centre: Annotated[Floats, Attribute("center")]
    scale: Floats
    ellipsoids: list[SavedEllipsoid]
