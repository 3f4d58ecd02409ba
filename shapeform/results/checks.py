"""The checks of ``Results.diagnose``. Each yields figures with the advice that they would justify."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shapeform.arrays import Array
from shapeform.data.expressions import Evaluator
from shapeform.data.spells import Spells
from shapeform.diagnostics.concurvity import compute_concurvity
from shapeform.diagnostics.cooks_distance import RowInfluence
from shapeform.diagnostics.quantile_residuals import compute_quantile_residuals
from shapeform.diagnostics.residual_structure import ResidualScores, sort_and_bin
from shapeform.errors import ConfigError
from shapeform.formula import TermSpec
from shapeform.formula.functions import get_input_columns, is_survival_response
from shapeform.results.analysis import Analysis
from shapeform.validation.autoregression import check_ar1_model

# On many rows, a significant departure below these sizes changes a standard error by about 5%.
_MIN_AUTOCORRELATION, _MIN_DISPERSION = 0.05, 1.1
_MAX_CONCURVITY = 0.8  # the customary limit, a variance inflation factor of 5
_MIN_SHIFT = 1.0  # in standard errors
_MAX_LISTED_ROWS = 10
_CLUSTER_ADVICE = (
    "Standard errors are then too small: {}set cluster= to blocks of time or to groups."
)
_AR1_ADVICE = (
    "These residuals are whitened, so ar1= does not account for it: add a seasonal term or a lagged "
    "covariate, or set cluster= to blocks of time."
)
_COARSER_CLUSTER_ADVICE = (
    "Clustered standard errors allow for correlation only within a cluster: set cluster= to a "
    "coarser grouping."
)


@dataclass(frozen=True)
class Figure:
    """The ``value`` of a ``statistic`` in a ``check`` of a ``subject``, with any ``pvalue``.

    ``message`` is the finding if the figure is significant. It is empty if the value is too small
    to matter. A figure with a message and no p-value is always a finding.
    """

    check: str
    subject: object
    statistic: str
    value: float
    pvalue: float = np.nan
    message: str = ""


def check_structure(analysis: Analysis) -> Iterator[Figure]:
    """Yield the lack of fit and k-index along each covariate, and the autocorrelation by row."""
    sample = analysis.sample
    scores = ResidualScores.from_working_model(
        analysis.build_working_model(), analysis.metadata.loss
    )
    is_clustered = analysis.metadata.cov_type == "cluster"
    can_add_ar1 = _can_add_ar1(analysis)
    cluster_advice = _CLUSTER_ADVICE.format("set ar1= to the column of times, or " * can_add_ar1)
    cluster_advice = _COARSER_CLUSTER_ADVICE if is_clustered else cluster_advice
    cluster_advice = _AR1_ADVICE if sample.time_index else cluster_advice
    permutation = np.random.default_rng(analysis.metadata.seed).permutation(len(sample))
    for name, (values, remedy) in _collect_covariates(analysis).items():
        order, bins = sort_and_bin(values, permutation)
        if bins.max() < 2:
            continue
        statistic, pvalue = scores.run_lack_of_fit_test(bins)
        message = (
            f"The residuals have a pattern along {name} (max t = {statistic:.1f}). {remedy} If "
            f"{name} is time or position, the cause may instead be serial correlation"
            f"{', which ar1= allows for' * can_add_ar1}."
        )
        yield Figure("lack of fit", name, "max t", statistic, pvalue, message)
        correlation, pvalue = scores.run_autocorrelation_test(order)
        message = (
            f"Rows that are adjacent in {name} have similar residuals (k-index "
            f"{1 - correlation:.2f}). {remedy} If that does not help, the noise is correlated. "
            + cluster_advice
        ) * (correlation >= _MIN_AUTOCORRELATION)
        yield Figure("autocorrelation", name, "k-index", 1 - correlation, pvalue, message)
    order = np.argsort(sample.position)
    evaluator = Evaluator(sample.table, analysis.design.states)
    response = analysis.design.graph.response
    keys = (
        Spells.from_call(response, evaluator)[1:]
        if is_survival_response(response)
        else [sample.response]
    )
    steps = [np.diff(key[order]) for key in keys if np.ptp(key)]
    # Sorting by the response induces autocorrelation.
    if steps and all((step > 0).any() and (step < 0).any() for step in steps):
        correlation, pvalue = scores.run_autocorrelation_test(order)
        message = (
            f"Consecutive rows have correlated residuals (autocorrelation {correlation:.2f}). Add "
            "the variable by which the rows are sorted, if the model lacks it. Otherwise the noise "
            f"is correlated. {cluster_advice}"
        ) * (correlation >= _MIN_AUTOCORRELATION)
        yield Figure("row order", "rows", "autocorrelation", correlation, pvalue, message)


def check_concurvity(analysis: Analysis) -> Iterator[Figure]:
    """Yield the observed and worst concurvity of each linear and shaped term."""
    terms = analysis.design.graph.terms
    columns = [set(get_input_columns(*term.expressions)) for term in terms]
    for index, concurvity in compute_concurvity(analysis.unconstrained_model).items():
        # Terms of one column, such as x and x ** 2, overlap by construction.
        is_shared = any(columns[index] & other for i, other in enumerate(columns) if i != index)
        label = terms[index].label
        message = (
            f"The rest of the model can reproduce {concurvity.observed:.0%} of the variance of "
            f"{label}, so its separate effect is poorly determined. Predictions within the data "
            "are not affected. Drop or combine the related terms, or interpret only their sum."
        ) * (concurvity.adjusted > _MAX_CONCURVITY and not is_shared)
        yield Figure("concurvity", label, "observed", concurvity.observed, message=message)
        yield Figure("concurvity", label, "worst", concurvity.worst)


def check_dispersion(analysis: Analysis) -> Iterator[Figure]:
    """Yield Pearson's dispersion of counts and proportions. Binary responses have none, and
    ``ar1`` already estimates it.
    """
    sample, loss, eta = analysis.sample, analysis.metadata.loss, analysis.fit.fitted
    if (
        sample.time_index
        or loss.has_known_variance
        or loss.compute_boundary_sign(sample.response).all()
    ):
        return
    residuals = compute_quantile_residuals(loss, sample, eta, analysis.metadata.seed)
    if residuals is None or not (df := analysis.statistics.df_resid) >= 1:
        return
    dispersion = float(residuals.trials @ loss.compute_pearson_squares(sample.response, eta) / df)
    remedy = loss.overdispersion_advice
    if analysis.metadata.cov_type == "classical":
        remedy += ' The classical standard errors are too small: set cov_type="HC3".'
    else:
        remedy += " The standard errors already allow for it."
    message = (
        f"The variance is {dispersion:,.1f} times what the {loss.name} loss assumes, so the "
        f"likelihood, AIC and BIC mislead. {remedy}"
    ) * (dispersion >= _MIN_DISPERSION)
    pvalue = residuals.compute_dispersion_pvalue(len(sample) - df)
    subject = analysis.design.graph.response.label
    yield Figure("overdispersion", subject, "dispersion", dispersion, pvalue, message)


def check_influence(analysis: Analysis, influence: RowInfluence) -> Iterator[Figure]:
    """Yield the row with the largest Cook's distance, and the most significant influential rows."""
    rows = np.flatnonzero((influence.shifts >= _MIN_SHIFT) & (influence.pvalues < 1))
    rows = rows[np.argsort(influence.pvalues[rows], kind="stable")][:_MAX_LISTED_ROWS]
    rows = np.union1d(rows, [influence.distances.argmax()])
    rows = rows[np.argsort(-influence.distances[rows], kind="stable")]
    for row, label in zip(rows, analysis.sample.table.index[rows].tolist()):
        distance, shift, pvalue = (
            float(values[row])
            for values in (influence.distances, influence.shifts, influence.pvalues)
        )
        message = (
            f"Row {label} is an outlier that moves the fit by up to {shift:,.1f} standard errors "
            f"(Cook's distance {distance:.2g}). Check its values, and compare a fit without it."
        ) * (shift >= _MIN_SHIFT and pvalue < 1)
        yield Figure("influence", label, "Cook's distance", distance, pvalue, message)


def check_shapes(analysis: Analysis) -> Iterator[Figure]:
    """Yield the shape test of each term that has one."""
    for index, test in analysis.shape_tests.items():
        if isinstance(test, str):
            continue
        term = analysis.shaped_terms[index]
        names = ", ".join(node.caption for node in term.covariates)
        message = (
            f"The data reject the shape of {term.label} along {test.covariate}. Relax the shape "
            f"in {test.covariate}, or compare the fit with spline({names}), which assumes none."
        )
        subject = f"{test.covariate} in {term.label}"
        yield Figure("shape", subject, test.name, test.statistic, test.pvalue, message)


def _can_add_ar1(analysis: Analysis) -> bool:
    """Return whether the model of ``analysis`` has no ``ar1`` and would accept it."""
    # The unconstrained model replaces every shaped term by a smooth one.
    if analysis.sample.time_index or not all(t.smooth for t in analysis.shaped_terms.values()):
        return False
    try:
        check_ar1_model(analysis.unconstrained_model.bound_model)
    except ConfigError:
        return False
    return True


def _collect_covariates(analysis: Analysis) -> dict[str, tuple[Array, str]]:
    """Return each exogenous numeric covariate by name, with the remedy for lack of fit in it."""
    graph, sample = analysis.design.graph, analysis.sample
    endogenous = {
        column
        for index in graph.endogenous
        for column in get_input_columns(*graph.terms[index].expressions)
    }
    covariates: dict[str, tuple[Array, str]] = {}
    for index, term in analysis.shaped_terms.items():
        for node, values in zip(term.covariates, sample.inputs.covariates[index].T):
            if endogenous.isdisjoint(get_input_columns(node)):
                is_linear = node in term.z
                remedy = f"Move it before the semicolon of {term.label}."
                covariates[node.caption] = values, remedy if is_linear else _suggest_remedy(term)
    covered = endogenous | {
        node for term in analysis.shaped_terms.values() for node in term.covariates
    }
    for index, linear in enumerate(graph.terms):
        if index in graph.random or isinstance(linear, TermSpec):
            continue
        for column in get_input_columns(*linear.expressions):
            values = sample.table.columns[column.name]
            if isinstance(values, np.ndarray) and column not in covered:
                covariates[column.caption] = values, f"Give it a curve, as in spline({column})."
    return covariates


def _suggest_remedy(term: TermSpec) -> str:
    """Return the advice for making ``term`` more flexible."""
    if term.traits.is_nonconvex:
        return f"Allow {term.label} more pieces, or use a smooth term."
    options = ["more knots (knots=)"] + ["a larger V"] * (term.V is not None)
    options += ["a weaker shape"] * bool(term.mode_shape or any(term.curvature + term.direction))
    return f"Try {' or '.join(options)} in {term.label}."
