"""The summary of one fit, in the layout of statsmodels."""

from itertools import zip_longest

import numpy as np

from shapeform.data.sample import SINGLETONS
from shapeform.errors import ConfigError, abbreviate_calls, format_list
from shapeform.formula.graph import MANY_COVARIATES, TermSpec
from shapeform.inference.hypotheses.instruments import Diagnostics
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.losses.ordinal import Ordinal
from shapeform.results.analysis import FitState, get_scales
from shapeform.results.classes import tabulate_thresholds
from shapeform.results.coefficients import CoefficientResults
from shapeform.results.contributions import rank_components
from shapeform.results.document import Document, format_number
from shapeform.results.layout.grid import Grid
from shapeform.results.notes import collect_notes, is_rejected, number_notes
from shapeform.results.terms import RandomTerm, ShapedTerm, build_random_terms, build_shaped_terms
from shapeform.results.zero_tests import run_factor_tests

_MAX_T_VALUE = 1e4  # from here, three decimals would overflow the column of t or z
_MAX_COMPONENTS = 10
_MAX_THRESHOLDS = 12
_MIN_FRACTION = 0.0005  # a smaller component would print as 0.0%


def build_summary(state: FitState, alpha: float, exponentiate: bool = False) -> Document:
    """Build the summary of ``state``, with ``1 - alpha`` confidence intervals, and with ratios in
    place of the coefficients if ``exponentiate``.
    """
    if exponentiate not in (True, False):
        raise ConfigError(f"exponentiate must be True or False, not {exponentiate!r}")
    ratio_name = get_scales(state).ratio_name if exponentiate else ""
    # These come first, to free their memory before computing the covariance.
    zero, curvature = state.zero_tests, state.curvature_tests
    grids, estimates = [_tabulate_fit(state)], CoefficientResults(state)
    if len(estimates.params):
        grids.append(_tabulate_coefficients(estimates, alpha, ratio_name))
    if tests := run_factor_tests(state):
        rows = [["Zero test:", f"{label}: {_format_test(test)}"] for label, test in tests.items()]
        grids.append(Grid("words", [["Factors"], *rows], (0,)))
    if isinstance(state.metadata.loss, Ordinal):
        grids.append(_tabulate_thresholds(state, alpha))
    if effects := estimates.fixed_effects:
        rows = [[f"{name}:", f"{len(values):,} levels"] for name, values in effects.items()]
        rows.append(["Singletons:", f"{state.metadata.dropped.get(SINGLETONS, 0):,} rows dropped"])
        heading = "Strata" if state.metadata.loss.is_stratified else "Fixed effects"
        grids.append(Grid("words", [[heading], *rows], (0,)))
    if random := build_random_terms(state).values():
        grids.append(_tabulate_random(list(random)))
    grids += [
        _tabulate_term(term, zero[i], curvature[i], state.shape_tests[i], rank_components(state, i))
        for i, term in build_shaped_terms(state).items()
    ]
    if state.design.graph.constraints:
        grids.append(_tabulate_constraints(state))
    if state.instruments:
        grids.append(_tabulate_instruments(state, state.instruments))
    notes = list(collect_notes(state))
    if exponentiate and len(estimates.params):
        notes.append(
            f"Each {ratio_name} is tested against 1, and its standard error is by the delta method."
            + " The intercept's row is the baseline, not a ratio."
            * state.design.graph.reports_intercept
        )
    return Document(f"{_get_title(state)} Regression Results", grids, number_notes(notes))


def _tabulate_thresholds(state: FitState, alpha: float) -> Grid:
    """Tabulate the thresholds, or evenly spaced ones if there are many."""
    table = tabulate_thresholds(state, alpha)
    subset = table.iloc[np.linspace(0, len(table) - 1, min(len(table), _MAX_THRESHOLDS), dtype=int)]
    heading = "Thresholds" + f" ({len(subset)} of {len(table)})" * (len(subset) < len(table))
    rows = [[heading, "estimate", "std err", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]]
    for name, estimate, *others in subset.itertuples():
        rows.append([name, format_number(estimate), *(format_number(x, 3) for x in others)])
    return Grid("numbers", rows, (0,))


def _tabulate_random(terms: list[RandomTerm]) -> Grid:
    """Tabulate ``terms``. A slope's row has its correlations with the effects above it."""
    rows = [["Random effects", "std dev", "levels", "edf", "correlation"]]
    for term in terms:
        rows.append(
            [term.label, format_number(term.sd), f"{len(term.table):,}", f"{term.edf:,.1f}", ""]
        )
        for j, name in enumerate(term.cov.index[1:], 1):
            correlations = ", ".join(f"{value:.3f}" for value in term.corr.iloc[j, :j])
            std = format_number(term.cov.iloc[j, j] ** 0.5)
            rows.append([f"slope in {name}", std, "", "", correlations])
    has_slopes = any(len(term.cov) > 1 for term in terms)
    return Grid("numbers", rows if has_slopes else [row[:-1] for row in rows], (0,))


def _get_title(state: FitState) -> str:
    if state.instruments:
        return "Instrumental Variables"
    if state.predictor.terms:
        return "Shape-Constrained"
    if state.predictor.random:
        return "Mixed"
    loss = state.metadata.loss
    return "WLS" if state.metadata.weighted and loss.is_quadratic else loss.title


def _tabulate_fit(state: FitState) -> Grid:
    graph, record, statistics = state.design.graph, state.metadata, state.statistics
    loss = record.loss
    given = " and ".join(state.certificate.given)
    show_link = not loss.link.is_identity and loss.link.name != str(loss)
    left = {
        "Dep. Variable:": graph.response.caption,
        "Loss:": f"{loss}" + f", {loss.link.name} link" * show_link,
        "No. Observations:": f"{record.nobs:,}",
        "Df Residuals:": f"{round(statistics.df_resid, 1):,.10g}",
        "Df Model:": f"{round(statistics.df_model, 1):,.10g}",
        "Covariance Type:": record.cov_type,
        "Certificate:": f"optimal for its {given}" if given else "optimal",
    }
    right = {name: "n/a" if s == "nan" else s for name, s in _format_statistics(state).items()}
    pairs = zip_longest(left.items(), right.items(), fillvalue=("", ""))
    return Grid("pairs", [[*first, *second] for first, second in pairs])


def _format_statistics(state: FitState) -> dict[str, str]:
    """Format the goodness-of-fit statistics that apply to the loss of ``state``."""
    graph, loss, statistics = state.design.graph, state.metadata.loss, state.statistics
    entries = {f"{loss.rsquared_label}:": f"{statistics.rsquared:.3f}"}
    if "anova" in loss.summary_groups:
        entries["Adj. R-squared:"] = f"{statistics.rsquared_adj:.3f}"
        if not graph.shaped:
            entries["F-statistic:"] = f"{state.overall_test.statistic:.4g}"
            entries["Prob (F-statistic):"] = f"{state.overall_test.pvalue:.3g}"
        if graph.effects:
            entries["Within R-squared:"] = f"{statistics.rsquared_within:.3f}"
    entries[f"{loss.deviance_label.capitalize()}:"] = f"{statistics.deviance:.6g}"
    if "dispersion" in loss.summary_groups:
        pearson = statistics.pearson_dispersion
        entries["Dispersion:"] = f"{statistics.scale if pearson is None else pearson:.4g}"
    if state.alpha_std_err is not None:
        entries[f"Std err of {loss.nuisance_name}:"] = f"{state.alpha_std_err:.4g}"
    if noise := state.metadata.ar1:
        entries["AR(1) correlation:"] = f"{noise.correlation:.3f}"
    if "likelihood" in loss.summary_groups:
        entries |= {
            f"{loss.likelihood_label}:": f"{statistics.llf:.6g}",
            "AIC:": f"{statistics.aic:.6g}",
            "BIC:": f"{statistics.bic:.6g}",
        }
    if graph.shaped or graph.constraints:
        entries["Largest violation:"] = f"{state.certificate.violation:.0e}"
    return entries


def _tabulate_coefficients(estimates: CoefficientResults, alpha: float, ratio_name: str) -> Grid:
    letter = "t" if estimates.state.covariance.use_t else "z"
    interval = f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"
    rows = [["", ratio_name or "coef", "std err", letter, f"P>|{letter}|", *interval]]
    columns = [estimates.params, estimates.bse, estimates.tvalues, estimates.pvalues]
    columns.extend(estimates.conf_int(alpha).T.to_numpy())
    if ratio_name:
        scales = get_scales(estimates.state)
        columns[0], columns[4], columns[5] = (scales.compute_ratios(columns[i]) for i in (0, 4, 5))
        columns[1] = columns[1] * scales.log_base * columns[0]
    for name, coef, error, statistic, p, low, high in zip(estimates.params.index, *columns):
        if np.isnan(coef):
            rows.append([name, "not identified", *[""] * 5])
        else:
            ratio = f"{statistic:.3f}" if abs(statistic) < _MAX_T_VALUE else f"{statistic:.2g}"
            test = ["n/a", "n/a"] if np.isnan(p) else [ratio, f"{p:.3f}"]
            limits = [format_number(low, 3), format_number(high, 3)]
            rows.append([name, format_number(coef), format_number(error, 3), *test, *limits])
    return Grid("numbers", rows, (0,))


def _tabulate_term(
    fitted: ShapedTerm,
    zero: TestResult | str,
    curvature: TestResult | str,
    shape: TestResult | str,
    fractions: dict[tuple[int, ...], float],
) -> Grid:
    rows = _describe_shape(fitted.term)
    if not fitted.smooth:
        rows["Form"] = (
            f"piecewise {'constant' if fitted.term.traits.is_piecewise_constant else 'linear'}"
        )
    descriptions = [function.describe(fitted.covariates) for function in fitted.estimate.functions]
    for name in dict.fromkeys(name for fields in descriptions for name in fields):
        values = [fields.get(name, "none") for fields in descriptions]
        by_level = "; ".join(f"{level}: {v}" for level, v in zip(fitted.levels or [], values))
        rows[name] = values[0] if len(set(values)) == 1 else by_level
    if fitted.V is not None:
        rows["V"] = f"{fitted.V:.6g} ({_format_bound(fitted)})"
    if np.isfinite(fitted.edf):
        rows["Effective df"] = f"{fitted.edf:,.1f}"
    if zero:  # files of formats 1 and 2 have none
        rows["Zero test"] = _format_test(zero)
    rows["Curvature test"] = _format_test(curvature)
    if any(fitted.term.curvature + fitted.term.direction):
        rows["Shape test"] = _format_test(shape) + ": the data reject this shape" * is_rejected(
            shape
        )
    body = [[f"{name}:", text] for name, text in rows.items()]
    largest = [part for part in fractions.items() if part[1] >= _MIN_FRACTION][:_MAX_COMPONENTS]
    for rank, (axes, fraction) in enumerate(largest):
        name = ":".join(fitted.term.covariates[j].caption for j in axes)
        body.append(["" if rank else "Largest parts:", f"{fraction:.1%} {name}"])
    return Grid("words", [[abbreviate_calls(fitted.label)], *body], (0,))


def _describe_shape(term: TermSpec) -> dict[str, str]:
    """Return the summary's lines on the covariates of ``term``, grouped if there are many."""
    if len(term.x) < MANY_COVARIATES or not term.traits.is_tabular:
        return {"Shape": "; ".join(term.describe())}
    factor_count, indicator_count = sum(map(bool, term.level_counts)), len(term.indicator_columns)
    counts = {
        "number": len(term.x) - factor_count - indicator_count,
        "factor": factor_count,
        "missing-value indicator": indicator_count,
    }
    kinds = [f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
    shapes = []
    for signs, sign, name in (
        (term.direction, 1, "increasing"),
        (term.direction, -1, "decreasing"),
        (term.curvature, 1, "convex"),
        (term.curvature, -1, "concave"),
    ):
        if captions := [node.caption for node, value in zip(term.x, signs) if value == sign]:
            shapes.append(f"{name} in {format_list(captions, _MAX_COMPONENTS)}")
    shapes += term.describe()[len(term.x) :]
    return {"Covariates": format_list(kinds), "Shape": "; ".join(shapes) or "any shape"}


def _tabulate_constraints(state: FitState) -> Grid:
    rows = [["Conditions", "binds", f"added {state.metadata.loss.deviance_label}"]]
    for condition, cost in zip(state.design.graph.constraints, state.constraint_costs):
        increase = "n/a" if np.isnan(cost.rise) else f"{cost.rise:.4g}"
        rows.append([condition.text, "yes" if cost.binds else "no", increase])
    return Grid("numbers", rows, (0,))


def _tabulate_instruments(state: FitState, diagnostics: Diagnostics) -> Grid:
    excluded = format_list(term.label for term in state.design.graph.instruments)
    rows = [["Instruments"], ["Excluded:", excluded]]
    for name, f_statistic in diagnostics.strength.items():
        rows.append(["First-stage F:", f"{format_first_stage_f(f_statistic)} for {name}"])
    rows.append(["Overid. test:", _format_test(diagnostics.overidentification)])
    return Grid("words", rows, (0,))


def format_first_stage_f(f_statistic: float) -> str:
    """Format the first-stage ``f_statistic``, which may be NaN."""
    return "n/a" if np.isnan(f_statistic) else f"{f_statistic:,.2f}"


def _format_test(test: TestResult | str) -> str:
    if isinstance(test, str):
        return test
    return f"{test.name} = {test.statistic:.4g}, p = {test.pvalue:.4g}"


def _format_bound(fitted: ShapedTerm) -> str:
    path, given = fitted.cv_path, fitted.term.V
    if path is None:
        return f"bound {given[0]:g}" if isinstance(given, tuple) else "no bound"
    used = path.bounds[path.shares > 0]
    if len(used) == 1:
        return f"bound {used[0]:.4g}, chosen by cross-validation"
    return f"cross-validated mean of {len(used)} fits, bounds {used[0]:.4g} to {used[-1]:.4g}"
