"""Warnings and assumptions that are listed under a summary."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from shapeform.arrays import Array
from shapeform.errors import abbreviate_calls, format_list
from shapeform.formula.functions import get_input_columns
from shapeform.formula.graph import MANY_COVARIATES, Deviation
from shapeform.formula.nodes import Node, get_function_name
from shapeform.inference.hypotheses.instruments import WEAK_INSTRUMENT_F, Diagnostics
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.losses.ordinal import Ordinal
from shapeform.results.analysis import FitState
from shapeform.results.terms import ShapedTerm, build_shaped_terms

_ALPHA = 0.05  # the conventional significance level
_MAX_GROUPS = 8  # of collinear columns, to keep the note short
_FLAT_RTOL = 1e-7  # a slope below this times the function's range over the covariate's is zero
_MAX_CORNER_DIMENSION = 6  # with more covariates, only two corners of the box are evaluated
# Fractions of a covariate's range from its boundary. The small first step detects short tails.
_FRACTIONS = np.concatenate([[0, 1e-5], np.linspace(0, 1, 201)[1:]])


def collect_notes(state: FitState) -> list[str]:
    """Return the distinct notes on ``state``, in order."""
    return list(dict.fromkeys(map(abbreviate_calls, _iter_notes(state))))


def number_notes(notes: list[str]) -> list[str]:
    """Prefix ``notes`` with ``[1]``, ``[2]`` and so on."""
    return [f"[{count}] {note}" for count, note in enumerate(notes, 1)]


def is_rejected(test: TestResult | str) -> bool:
    """Return whether ``test`` is available and significant at the 5% level."""
    return not isinstance(test, str) and test.pvalue <= _ALPHA


def _iter_notes(state: FitState) -> Iterator[str]:
    graph, record, shaped = state.design.graph, state.metadata, build_shaped_terms(state)
    if state.instruments:
        yield from _describe_instruments(state.instruments)
    for term_index, fitted in shaped.items():
        test = state.shape_tests[term_index]
        if isinstance(test, TestResult) and is_rejected(test):
            location = f", most clearly along {test.covariate}" * bool(test.covariate)
            yield (
                f"The data reject the shape of {fitted.label} at the {_ALPHA:.0%} level{location}. "
                "The fit has that shape all the same, so it and its intervals may mislead. Compare "
                f"it with spline({', '.join(fitted.names)}), which assumes none."
            )
    for reason, count in record.dropped.items():
        yield f"{count:,} row{'s' * (count > 1)} dropped: {reason}."
    if isinstance(loss := record.loss, Ordinal):
        for label in loss.classes.labels:
            if label not in loss.observed_labels:
                yield f"The class {label!r} has no rows, so its probability is zero."
    if noise := record.ar1:
        yield (
            f"The noise is AR(1) in {noise.column}, with the correlation {noise.correlation:.3f} "
            f"at a lag of {noise.step}"
            + f", apart from an independent {noise.nugget:.0%} of its variance" * bool(noise.nugget)
            + "."
        )
    yield _describe_errors(state)
    if graph.constraints:
        yield (
            "A condition's cost is against the fit with all the other conditions. Standard errors "
            "take equalities as true, and ignore inequalities."
        )
    if graph.random:
        yield "Standard errors allow for the random effects. The fit statistics are given those effects."
    if graph.shaped and not record.loss.link.is_identity:
        bounded = any(fitted.V is not None for fitted in shaped.values())
        yield f"Shapes{' and V' * bounded} are on the {record.loss.link.name} scale."
    if groups := record.collinearity.groups:
        suffix = "; and more" * (len(groups) > _MAX_GROUPS)
        listed = "; ".join(groups[:_MAX_GROUPS])
        yield f"Collinear columns: {listed}{suffix}. Their separate effects are not identified."
    for term_index, fitted in shaped.items():
        yield from _describe_near_duplicates(fitted, state.near_duplicates[term_index])
    for term in graph.shaped:
        if term.traits.note:
            yield term.traits.note
        if term.traits.interaction_note and term.s > 1:
            yield term.traits.interaction_note
        columns = set(get_input_columns(*term.x))
        others = [
            t.label
            for t in graph.terms
            if t is not term and not isinstance(t, Deviation)  # its pooled terms are listed
            if columns & set(get_input_columns(*_drop_isna(t.expressions)))
        ]
        if others and (term.mode_shape or any(term.curvature + term.direction)):
            yield (
                f"{term.label} shares a covariate with {format_list(others)}, so their sum need not "
                "have its shape."
            )
    for fitted in shaped.values():
        yield from _describe_flat_tails(fitted)


def _describe_near_duplicates(
    fitted: ShapedTerm, groups: tuple[tuple[int, ...], ...]
) -> Iterator[str]:
    if groups and len(fitted.names) >= MANY_COVARIATES:
        captions = [node.caption for node in fitted.term.covariates]
        listed = "; ".join(format_list(captions[j] for j in g) for g in groups[:_MAX_GROUPS])
        suffix = "; and more" * (len(groups) > _MAX_GROUPS)
        yield (
            f"Near-duplicate covariates: {listed}{suffix}. Each group shares one effect, so read "
            "the sum of its parts, or keep one covariate of each."
        )


def _describe_errors(state: FitState) -> str:
    record = state.metadata
    if record.cov_type == "classical":
        variance = "constant variance" if record.loss.link.is_identity else "the family's variance"
        variance += ", times an estimated dispersion" * bool(
            record.ar1 and not record.loss.is_quadratic
        )
        text = f"assume {'AR(1)' if record.ar1 else 'independent'} noise of {variance}"
    elif record.cov_type == "cluster":
        count = f"{record.cluster_count:,} clusters"  # of the clustering with fewer groups
        count = f"at least {count} each way" if state.has_two_way_clusters else count
        text = f"are clustered by {record.cluster_name} ({count})"
    else:
        text = "are robust to heteroskedasticity"
    if state.design.graph.shaped:
        text += ", and allow for the shaped terms being estimated"
    return f"Standard errors {text}."


def _drop_isna(nodes: tuple[Node, ...]) -> list[Node]:
    """Return ``nodes`` without isna(x), which is constant where x is observed."""
    return [node for node in nodes if get_function_name(node) != "isna"]


def _describe_instruments(diagnostics: Diagnostics) -> Iterator[str]:
    for name, f_statistic in diagnostics.strength.items():
        if np.isnan(f_statistic):
            yield f"There are too few rows to tell if the instruments for {name} are weak."
        elif f_statistic < WEAK_INSTRUMENT_F:
            yield (
                f"The instruments for {name} are weak: the first-stage F is under {WEAK_INSTRUMENT_F:g}. "
                "The fit leans toward the one without instruments, and its intervals may mislead."
            )
    if is_rejected(diagnostics.overidentification):
        yield (
            f"The instruments disagree at the {_ALPHA:.0%} level: one may be related to the "
            "noise, or the model may have the wrong form."
        )


def _describe_flat_tails(fitted: ShapedTerm) -> Iterator[str]:
    """Yield a note for each flat tail of a monotone covariate with a curvature constraint."""
    term = fitted.term
    levels = [f" for {term.by} = {level}" for level in fitted.levels or []] or [""]
    for axis, (curvature_sign, monotone_sign) in enumerate(zip(term.curvature, term.direction)):
        if not (curvature_sign and monotone_sign):
            continue
        side = "below" if curvature_sign == monotone_sign else "above"
        lines = _build_transects(fitted.estimate.ranges, axis, from_top=side == "above")
        for function, level in zip(fitted.estimate.functions, levels):
            values = function(lines.reshape(-1, len(fitted.names))).reshape(lines.shape[:2])
            steps = _count_flat_steps(values, fitted.smooth)
            if not steps.any():
                continue
            line = 0 if steps[0] else steps.argmax()
            location = (
                fitted.types[axis].format_value(lines[line, steps[line], axis], ".4g") + level
            )
            if len(fitted.names) > 1:
                location += f" with the other covariates at their {'extremes' if line else 'means'}"
            yield (
                f"{fitted.label} is flat in {fitted.names[axis]} {side} about {location}. The "
                "constraint binds there, so do not optimise over that tail."
            )


def _build_transects(ranges: Array, axis: int, from_top: bool) -> Array:
    """Return points ``(line_count, step_count, covariate_count)`` along ``axis``, through the mean
    and then through the corners of ``ranges``.
    """
    low, mean, high = ranges
    corners = list(product(*zip(low, high))) if len(low) <= _MAX_CORNER_DIMENSION else [low, high]
    lines = np.repeat(np.array([mean, *corners])[:, None], len(_FRACTIONS), axis=1)
    start, stop = (high[axis], low[axis]) if from_top else (low[axis], high[axis])
    lines[..., axis] = start + _FRACTIONS * (stop - start)
    return lines


def _count_flat_steps(values: Array, smooth: bool) -> Array:
    """Return the number of leading constant steps in each row of ``values``."""
    flat = np.abs(values - values[:, :1]) <= _FLAT_RTOL * np.ptp(values) * _FRACTIONS
    steps = flat.cumprod(axis=1).sum(axis=1) - 1
    if smooth:  # a zero slope at the boundary alone is not a flat tail
        steps[steps == 1] = 0
    return np.asarray(steps)
