"""Additive decomposition of predictions, by term or by main effect and interaction."""

from typing import Any

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.design.predictor import sum_effects
from shapeform.diagnostics import shapley
from shapeform.diagnostics.decomposition import get_label, lookup_random_effects
from shapeform.errors import ConfigError, DataError, check_choice, translate_memory_error
from shapeform.inference.covariance.complete_case_intercept import get_complete_case_effects
from shapeform.results.analysis import FitState, build_decomposition
from shapeform.results.base import ResultsBase
from shapeform.results.prediction import PredictionData

MIN_RANKED_COVARIATES = 4  # with fewer covariates, a report lists them all and needs no ranking
_REASON_SCORES = {"positive": np.positive, "negative": np.negative, "both": np.abs}

Contributions = list[tuple[str, Array]]


class ContributionResults(ResultsBase):
    """The decompositions of the predictions of `Results`."""

    @translate_memory_error("these predictions")
    def predict_terms(
        self, new: Any = None, unseen: str = "raise", by: str = "term"
    ) -> pd.DataFrame:
        """A column for the intercept, each term and the offset. They sum to the linear predictor.

        With ``by="covariate"`` there is instead a column for each main effect and interaction,
        centered on the training rows. With ``by="column"`` there is the Shapley value of each
        column of the data.
        """
        methods = {
            "term": decompose_by_term,
            "covariate": decompose_by_covariate,
            "column": decompose_by_column,
        }
        check_choice("by", by, methods)
        data = PredictionData.from_state(self.state, new, unseen)
        names, values = zip(*methods[by](self.state, data.inputs))
        return pd.DataFrame(data.expand_rows(np.column_stack(values)), data.index, list(names))

    @translate_memory_error("the importances")
    def get_importances(self, new: Any = None, unseen: str = "raise") -> pd.Series:
        """Each column's mean absolute Shapley value on the link scale, in descending order.

        The mean is over the weighted training rows, or over the rows of ``new``.
        """
        if new is not None:
            inputs = PredictionData.from_state(self.state, new, unseen).inputs
            if not len(inputs.offset):
                raise DataError("new has no row that the model can predict")
            weights = np.ones(len(inputs.offset))
            values = shapley.compute_importances(build_decomposition(self.state), inputs, weights)
        elif self.state.importances is None:
            raise DataError(
                "a model saved before release 0.3.0 has no importances; pass rows, as in "
                "get_importances(data)"
            )
        else:
            values = self.state.importances
        importances = pd.Series(values, dtype=float, name="importance")
        return importances.sort_values(ascending=False, kind="stable")

    @translate_memory_error("these reason codes")
    def get_reason_codes(
        self, new: Any = None, top: int = 4, sign: str = "positive", unseen: str = "raise"
    ) -> pd.DataFrame:
        """The columns of the data that raise each row's prediction most above the average one.

        Parameters
        ----------
        new, unseen
            As in `predict`.
        top : int
            The number of reasons for each row.
        sign : {"positive", "negative", "both"}
            Rank the columns that raise the prediction, those that lower it, or all by magnitude.

        Returns
        -------
        DataFrame
            ``reason_1`` to ``reason_{top}`` hold column names, and ``contribution_1`` and so on
            their Shapley values on the link scale. A row with fewer reasons has missing values.
        """
        if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
            raise ConfigError(f"top must be a whole number, 1 or more, not {top!r}")
        check_choice("sign", sign, _REASON_SCORES)
        data = PredictionData.from_state(self.state, new, unseen)
        by_name = shapley.compute_shapley_values(build_decomposition(self.state), data.inputs)
        # The last column is selected wherever a row has no further reason.
        names = np.array([*by_name, None], dtype=object)
        padding = np.full(len(data.valid_rows), np.nan)
        values = data.expand_rows(np.column_stack([*by_name.values(), padding]))
        scores = _REASON_SCORES[sign](values)
        order = np.argsort(-scores, axis=1, kind="stable")
        order[~(np.take_along_axis(scores, order, axis=1) > 0)] = -1
        order = order[:, np.arange(top).clip(max=len(by_name))]
        ranks = range(1, top + 1)
        reasons = {f"reason_{rank}": column for rank, column in zip(ranks, names[order].T)}
        selected = np.take_along_axis(values, order, axis=1).T
        contributions = {f"contribution_{rank}": column for rank, column in zip(ranks, selected)}
        return pd.DataFrame(reasons | contributions, data.index)


def decompose_by_term(state: FitState, inputs: Inputs) -> Contributions:
    """Return each term's label and contribution ``(row_count,)`` to ``eta`` at ``inputs``."""
    graph, predictor = state.design.graph, state.predictor
    term_ids = np.array([column.term_index for column in state.design.columns])
    shifts, shaped = (
        get_complete_case_effects(state.design, predictor.random),
        predictor.evaluate_terms(inputs),
    )
    random = lookup_random_effects(state.design, predictor, inputs)
    for (index, values), shift in zip(random.items(), shifts):
        shaped[index] = values - shift
    intercept = np.full(len(inputs.offset), predictor.intercept + shifts.sum())
    columns = [("Intercept", intercept)] * graph.intercept
    for index, term in enumerate(graph.terms):
        linear = inputs.linear[:, term_ids == index] @ predictor.coefficients[term_ids == index]
        columns.append((term.label, shaped.get(index, linear)))
    return columns + _get_offsets(state, inputs)


def decompose_by_covariate(state: FitState, inputs: Inputs) -> Contributions:
    """Return the label and contribution ``(row_count,)`` of each set of covariates at ``inputs``,
    summed over the terms that depend on that set.
    """
    names: dict[frozenset[str], str] = {}
    totals: dict[frozenset[str], Array] = {}
    for nodes, values in build_decomposition(state).iter_components(inputs):
        labels = list(dict.fromkeys(map(get_label, nodes)))
        key = frozenset(labels)
        names.setdefault(key, ":".join(labels))
        totals[key] = totals.get(key, 0) + values
    columns = [(names[key], totals[key]) for key in sorted(totals, key=len)]
    columns += _get_offsets(state, inputs)
    constant = state.predictor(inputs) - sum(values for _, values in columns)
    return [("Intercept", constant), *columns]


def decompose_by_column(state: FitState, inputs: Inputs) -> Contributions:
    """Return the name and Shapley value ``(row_count,)`` of each data column at ``inputs``."""
    columns = list(shapley.compute_shapley_values(build_decomposition(state), inputs).items())
    columns += [("offset", inputs.offset)] * bool(state.design.offset)
    return [("Intercept", state.predictor(inputs) - sum(v for _, v in columns)), *columns]


def rank_components(state: FitState, index: int) -> dict[tuple[int, ...], float]:
    """Return the variance fraction of each ANOVA component of the term at ``index``, in descending
    order. It is empty for a term with few covariates or one component.
    """
    if state.predictor.terms[index].ranges.shape[1] < MIN_RANKED_COVARIATES:
        return {}
    parts = state.component_sizes[index]
    total = sum(part.variance for part in parts)
    return {part.axes: part.variance / total for part in parts} if len(parts) > 1 and total else {}


def _get_offsets(state: FitState, inputs: Inputs) -> Contributions:
    effects = state.predictor.effects
    columns = [("fixed effects", sum_effects(effects, inputs.effects))] * bool(effects)
    return columns + [("offset", inputs.offset)] * bool(state.design.offset)
