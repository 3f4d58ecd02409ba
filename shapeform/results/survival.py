"""Survival curves of a proportional hazards model."""

from typing import Any

import numpy as np
import pandas as pd

from shapeform.errors import ConfigError, translate_memory_error
from shapeform.losses.cox import Cox
from shapeform.results.base import ResultsBase
from shapeform.results.prediction import PredictionData


class SurvivalResults(ResultsBase):
    """The methods of `Results` for ``loss="cox"``."""

    @translate_memory_error("these survival curves")
    def predict_survival(self, new: Any, times: Any, unseen: str = "raise") -> pd.DataFrame:
        """Return the probability of no event up to each of ``times``, for the rows of ``new``.

        Parameters
        ----------
        new : DataFrame, dict of arrays or None
            As in `predict`. None stands for the training rows.
        times : number, timedelta or a sequence of them
            Nonnegative times. A curve is constant after the last event of its stratum.
        unseen : {"raise", "nan", "average"}
            As in `predict`, but an unseen stratum has no baseline hazard, so it gets NaN.

        Returns
        -------
        DataFrame of shape (row_count, time_count)
        """
        loss = self.state.metadata.loss
        if not isinstance(loss, Cox):
            raise ConfigError(f"predict_survival needs loss='cox', not {loss}")
        columns, values = _read_times(times)
        data = PredictionData.from_state(self.state, new, unseen)
        strata = data.inputs.effects.sum(axis=1)
        ratios = loss.link.mean(self.state.predictor(data.inputs))[0]
        survival = np.exp(-ratios[:, None] * loss.compute_baseline_hazard(values, strata))
        survival[strata < 0] = np.nan
        return pd.DataFrame(data.expand_rows(survival), data.index, columns)


def _read_times(times: Any) -> tuple[pd.Index, np.ndarray]:
    """Return the labels of ``times``, and their values. Durations are converted to seconds."""
    labels = pd.Index(np.atleast_1d(times).ravel(), name="time")
    values = labels.total_seconds() if isinstance(labels, pd.TimedeltaIndex) else labels
    if np.ndim(times) > 1 or values.dtype.kind not in "iuf" or not (values >= 0).all():
        raise ConfigError(f"times must be nonnegative numbers or durations, not {times!r:.60}")
    return labels, values.to_numpy(float)
