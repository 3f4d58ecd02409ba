"""The report of ``Results.diagnose``: findings in words, and the figures behind them."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shapeform.diagnostics.cooks_distance import compute_influence
from shapeform.errors import check_alpha, format_list
from shapeform.estimation.pipeline import limit_blas_threads
from shapeform.losses import Squared
from shapeform.results import checks
from shapeform.results.analysis import Analysis
from shapeform.results.document import Document
from shapeform.results.layout.grid import Grid
from shapeform.solvers.quantile.density import is_fit_on_point_mass

_EXACT_FIT_RTOL = 1e-7  # of the response's range: smaller residuals are solver error


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Document):
    """A report that prints as text, and shows as HTML in a notebook.

    Attributes
    ----------
    findings : list of str
        Each problem that was detected, with what to do about it.
    table : DataFrame
        A row for each figure: ``check``, ``subject``, ``statistic``, ``value``, ``pvalue``,
        ``adjusted_pvalue`` and ``flagged``.
    cooks_distance : Series
        For each training row, on the index of the data.
    """

    findings: list[str]
    table: pd.DataFrame
    cooks_distance: pd.Series


def build_diagnosis(analysis: Analysis, alpha: float) -> Diagnosis:
    """Run every check that applies to ``analysis``, at the familywise error rate ``alpha``."""
    check_alpha(alpha)
    loss, obstacle = analysis.metadata.loss, _find_obstacle(analysis)
    with limit_blas_threads():
        model = analysis.unconstrained_model
        influence = compute_influence(
            model.regression, Squared() if analysis.metadata.ar1 else loss
        )
        figures = list(checks.check_concurvity(analysis))
        if not obstacle:
            figures = [
                *checks.check_shapes(analysis),
                *checks.check_structure(analysis),
                *checks.check_dispersion(analysis),
                *checks.check_influence(analysis, influence),
                *figures,
            ]
    figures = [figure for figure in figures if not np.isnan(figure.value)]
    table = _build_table(figures, alpha)
    flagged = [figure for figure, is_flagged in zip(figures, table["flagged"]) if is_flagged]
    # Lack of fit also makes adjacent residuals similar, which is not a second finding.
    misfitted = [figure.subject for figure in flagged if figure.check == "lack of fit"]
    flagged = [f for f in flagged if not (f.check == "autocorrelation" and f.subject in misfitted)]
    count = len(flagged)
    heading = f"{count} finding{'s' * (count > 1)}" if count else "No problem was found."
    rows = [[heading], *([f"{f.check.capitalize()}:", f.message] for f in flagged)]
    findings, notes = [figure.message for figure in flagged], []
    if obstacle:
        notes.append(f"The residuals were not tested, because {obstacle}.")
    elif analysis.metadata.ar1:
        notes.append("The residuals were whitened by the estimated AR(1) correlation.")
    if names := list(dict.fromkeys(table["check"])):
        notes.append(f"Checked: {format_list(names, len(names))}.")
    title = f"Diagnostics of {analysis.design.graph.response.caption}, {loss} loss"
    distances = analysis.sample.to_series(influence.distances, "cooks_distance")
    return Diagnosis(title, [Grid("words", rows, (0,))], notes, findings, table, distances)


def _build_table(figures: list[checks.Figure], alpha: float) -> pd.DataFrame:
    """Tabulate ``figures``. Bonferroni's correction divides ``alpha`` equally among the checks, and
    then among each check's tests.
    """
    names = ["check", "subject", "statistic", "value", "pvalue"]
    table = pd.DataFrame([[getattr(f, name) for name in names] for f in figures], columns=names)
    counts = Counter(figure.check for figure in figures if not np.isnan(figure.pvalue))
    if "influence" in counts:  # its p-values are already corrected over all rows
        counts["influence"] = 1
    adjusted = np.array([f.pvalue * counts[f.check] * len(counts) for f in figures]).clip(max=1)
    has_message = np.array([bool(figure.message) for figure in figures], dtype=bool)
    return table.assign(adjusted_pvalue=adjusted, flagged=has_message & ~(adjusted > alpha))


def _find_obstacle(analysis: Analysis) -> str:
    """Return the reason why the residuals of ``analysis`` cannot be tested, or an empty string."""
    loss, y, eta = analysis.metadata.loss, analysis.sample.response, analysis.fit.fitted
    if np.abs(y - loss.link.mean(eta)[0]).max() <= _EXACT_FIT_RTOL * (np.ptp(y) or np.inf):
        return "the fit is exact"
    return "the quantile rests on tied responses" if is_fit_on_point_mass(loss, y, eta) else ""
