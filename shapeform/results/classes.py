"""Class probabilities and thresholds of an ordinal model."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from shapeform.errors import ConfigError, translate_memory_error
from shapeform.losses.ordinal import Ordinal
from shapeform.results.analysis import FitState
from shapeform.results.base import ResultsBase
from shapeform.results.prediction import PredictionData


class ClassResults(ResultsBase):
    """The methods of `Results` for ``loss="ordinal"``."""

    @translate_memory_error("these probabilities")
    def predict_proba(self, new: Any = None, unseen: str = "raise") -> pd.DataFrame:
        """Return the probability of each class, for the rows of ``new`` or the training rows.

        Parameters
        ----------
        new, unseen
            As in `predict`.

        Returns
        -------
        DataFrame of shape (row_count, class_count)
            Its columns are the classes, from the lowest. One without training rows has zeros.

        Examples
        --------
        >>> import shapeform as sf
        >>> res = sf.fit("y ~ 1", {"y": [1, 2, 2, 5]}, loss="ordinal")
        >>> res.predict_proba().iloc[0].round(6).to_dict()
        {1: 0.25, 2: 0.5, 5: 0.25}
        """
        loss = _require_ordinal(self.state, "predict_proba")
        data = PredictionData.from_state(self.state, new, unseen)
        probabilities = loss.compute_probabilities(self.state.predictor(data.inputs))
        return pd.DataFrame(data.expand_rows(probabilities), data.index, list(loss.classes.labels))

    @property
    def thresholds(self) -> pd.DataFrame:
        """The ``threshold`` between each two classes, with its ``std_err`` and 95% interval.

        The probability of the lower class or less is ``expit(threshold - predict(scale="link"))``.
        """
        return tabulate_thresholds(self.state, 0.05)


def tabulate_thresholds(state: FitState, alpha: float) -> pd.DataFrame:
    """Return the thresholds of ``state``, with standard errors and ``1 - alpha`` intervals."""
    loss, covariance = _require_ordinal(state, "thresholds"), state.covariance
    assert covariance.thresholds
    contrasts, estimates = covariance.thresholds.contrasts, covariance.thresholds.estimates
    remainder = np.linalg.norm(covariance.thresholds.cov_factor, axis=1)
    margins = covariance.compute_half_widths(contrasts, estimates, remainder, alpha)
    values = np.array(loss.thresholds)
    columns = {
        "threshold": values,
        "std_err": np.hypot(covariance.compute_se(contrasts, estimates), remainder),
        "ci_lower": values - margins,
        "ci_upper": values + margins,
    }
    return pd.DataFrame(columns, [f"{low}/{high}" for low, high in pairwise(loss.observed_labels)])


def _require_ordinal(state: FitState, purpose: str) -> Ordinal:
    if not isinstance(loss := state.metadata.loss, Ordinal):
        raise ConfigError(f"{purpose} needs loss='ordinal', not {loss}")
    return loss
