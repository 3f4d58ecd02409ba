"""Validation of formulas with instrumental variables."""

from shapeform.errors import FormulaError
from shapeform.formula.functions import get_input_columns
from shapeform.formula.graph import Linear, ModelGraph, Random, Term, TermSpec

IV_SYNTAX_HINT = (
    "with instruments a formula is 'y ~ exogenous | effects | endogenous ~ instruments'"
)


def check_instruments(graph: ModelGraph) -> None:
    """Raise `FormulaError` if ``graph`` has an unsupported term or an endogenous instrument."""
    for term_index, term in enumerate(graph.terms):
        if reason := _get_unsupported_reason(term, term_index in graph.endogenous):
            raise FormulaError(f"{term.label} cannot be used with instruments: {reason}", term.span)
    exogenous = graph.terms[: graph.endogenous.start]
    exogenous_columns = set(
        get_input_columns(*(node for term in exogenous for node in term.expressions))
    )
    endogenous_sets = [{graph.response}]
    for term in graph.terms[graph.endogenous.start :]:
        regressors = term.covariates if isinstance(term, TermSpec) else term.expressions
        if exogenous_columns.issuperset(get_input_columns(*regressors)):
            message = f"{term.label} is endogenous, but exogenous terms read all of its columns"
            raise FormulaError(message, term.span)
        endogenous_sets += map(set, term.products if isinstance(term, Linear) else [regressors])
    for instrument in graph.instruments:
        if set(instrument.expressions) in endogenous_sets:
            message = f"{instrument.label} is endogenous, so it is no instrument"
            raise FormulaError(message, instrument.span)


def _get_unsupported_reason(term: Term, endogenous: bool) -> str | None:
    if isinstance(term, Random):
        return "write fixed effects instead"
    if not isinstance(term, TermSpec):
        return None
    if term.pooled_by:
        return "its deviations are random effects; remove pooled"
    if not term.smooth:
        return "only linear and smooth terms can, such as spline(x, decreasing)"
    if term.mode_shape:
        return "the search for its turning point does not allow for them"
    if endogenous and len(term.covariates) > 1:
        return (
            "an endogenous term must have one covariate, since splines of single instruments do "
            "not identify interactions; write a term for each, or use by="
        )
    return None
