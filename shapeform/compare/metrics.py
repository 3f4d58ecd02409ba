"""Evaluation metrics for predictions on the test rows."""

import numpy as np
import pandas as pd
from scipy.special import entr

from shapeform.arrays import Array
from shapeform.errors import DataError
from shapeform.losses import Loss, parse_loss
from shapeform.losses.ordinal import Ordinal

_BOUNDARY_MARGIN = 1e-15  # keeps means off the link's boundary, where deviance is infinite


def is_higher_better(metric: str) -> bool:
    """Whether a higher value of ``metric`` is a better score."""
    return metric in ("auc", "concordance")


def needs_probabilities(metric: str, study_loss: str) -> bool:
    """Whether ``metric`` scores the probabilities of ordered classes, and not their mean."""
    return metric in ("log_loss", "deviance") and isinstance(parse_loss(study_loss), Ordinal)


def get_scoring_loss(metric: str, study_loss: str) -> Loss:
    """Return the loss whose mean is ``metric``, up to a factor or a square root.

    For ``auc`` and ``concordance`` the loss only defines the valid responses.
    """
    loss_by_metric = {
        "mse": "squared",
        "rmse": "squared",
        "mae": "quantile(0.5)",
        "log_loss": "binomial",
        "auc": "binomial",
        "concordance": "binomial",
    }
    if needs_probabilities(metric, study_loss):
        return parse_loss(study_loss)
    return parse_loss(loss_by_metric.get(metric, study_loss))


def compute_score(
    metric: str, study_loss: str, y_true: Array, y_pred: Array, weights: Array | None
) -> float:
    """Return ``metric`` of ``y_true``, ``y_pred`` and ``weights``, each ``(row_count,)``."""
    if metric == "auc":
        return compute_auc(y_true, y_pred, weights)
    loss = get_scoring_loss(metric, study_loss)
    lower, upper = loss.link.range  # a model without that link may predict an impossible mean
    y_pred = np.clip(y_pred, lower + _BOUNDARY_MARGIN, upper - _BOUNDARY_MARGIN)
    losses = loss.compute_deviance(y_true, loss.link.compute_eta(y_pred))
    if metric == "log_loss":
        losses = losses / 2 + entr(y_true) + entr(1 - y_true)
    mean = float(np.average(losses, weights=weights))
    if metric == "rmse":
        return abs(mean) ** 0.5
    return 2 * mean if metric == "mae" else mean


def compute_class_score(
    metric: str, y_true: Array, probabilities: pd.DataFrame, weights: Array | None
) -> float:
    """Return the ``log_loss`` or ``deviance`` of ``probabilities``, whose columns are the numbers
    of the classes. A class in ``y_true`` without a column has probability zero.
    """
    is_observed = y_true[:, None] == probabilities.columns.to_numpy(float)
    observed = np.sum(probabilities.to_numpy() * is_observed, axis=1).clip(_BOUNDARY_MARGIN)
    return float(np.average(-np.log(observed), weights=weights)) * (1 + (metric == "deviance"))


def compute_auc(y_true: Array, y_pred: Array, weights: Array | None) -> float:
    """Return the area under the ROC curve: the Mann-Whitney statistic, with ties counted as 1/2.

    All arguments are ``(row_count,)``, and ``y_true`` may contain proportions.

    >>> compute_auc(np.array([0, 1, 0, 1]), np.array([0.1, 0.5, 0.5, 0.9]), None)
    0.875
    """
    if np.isnan(y_pred).any():
        return np.nan
    weights = np.ones(len(y_true)) if weights is None else weights
    ranks = np.unique(y_pred, return_inverse=True)[1]
    positives = np.bincount(ranks, weights * y_true)
    negatives = np.bincount(ranks, weights * (1 - y_true))
    if not positives.any() or not negatives.any():
        raise DataError("the test rows hold only one class, so they have no auc")
    negatives_below = np.cumsum(negatives) - negatives / 2
    return float(positives @ negatives_below / (positives.sum() * negatives.sum()))
