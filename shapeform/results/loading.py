"""Load a saved model and check that it is internally consistent."""

import os

import numpy as np
import pandas as pd

from shapeform.data.design import Inputs, get_group_key
from shapeform.export import files
from shapeform.formula import TermSpec
from shapeform.results.prediction import Prediction, PredictionData
from shapeform.results.quantiles import Quantiles
from shapeform.results.results import Results


def load(path: str | os.PathLike[str]) -> Results | Quantiles:
    """Open a model that ``Results.save`` or ``Quantiles.save`` wrote.

    It predicts, gives intervals and prints its summary. What needs the training rows, such as
    residuals, margins and further tests, raises ``DataError``.
    """
    saved = files.read_model(path)
    with files.report_inconsistency(path), np.errstate(all="ignore"):
        if not isinstance(saved, list):
            _validate(res := Results(saved))
            return res
        quantiles = Quantiles(map(Results, saved))
        if len(quantiles) < 2 or list(quantiles) != sorted(quantiles):
            raise ValueError("it needs two or more rising levels")
        for res in quantiles.values():
            _validate(res)
        return quantiles


def _validate(res: Results) -> None:
    """Evaluate every component of ``res`` once, so that an inconsistent file fails at load time."""
    design, fitted = res.state.design, res.state.predictor.terms
    design.verify()
    terms = {p: t for p, t in enumerate(design.graph.terms) if isinstance(t, TermSpec)}
    if fitted.keys() != terms.keys():
        raise ValueError("the fitted terms do not match the formula")
    counts = {p: len(design.levels[get_group_key(t.by)]) for p, t in terms.items() if t.by}
    row_count = max([1, *counts.values()])
    covariates = {p: np.tile(fitted[p].ranges[1], (row_count, 1)) for p in terms}
    groups = {p: np.arange(row_count) % count for p, count in counts.items()}
    inputs = Inputs.from_covariates(row_count, len(design.columns), covariates, groups)
    sizes = [len(effects) for effects in res.fixed_effects.values()]
    if sizes != [len(effect.combinations) for effect in design.effects]:
        raise ValueError("the fixed effects do not match their levels")
    new = PredictionData(pd.RangeIndex(row_count), np.arange(row_count), inputs)
    Prediction(res.state, new, "response").summary_frame()
    res.summary()
    for term in res.terms:
        len(term.table)
