"""Side-by-side regression tables of several fits."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from shapeform.errors import ConfigError, DataError, abbreviate_calls, format_suggestion
from shapeform.export.snapshot import Snapshot
from shapeform.formula.functions import get_input_columns
from shapeform.inference.hypotheses.score_tests import TestResult
from shapeform.results.document import Document, format_number
from shapeform.results.layout.grid import Grid
from shapeform.results.results import Results
from shapeform.results.summary import format_first_stage_f

T = TypeVar("T")

_STAR_LEVELS = (0.1, 0.05, 0.01)
_MAX_DIGITS = 15
_MIN_R2_DIGITS = 2  # with none, an R-squared of 0.58 would read as 1


def summary_table(
    results: Results | Sequence[Results] | Mapping[str, Results],
    keep: Sequence[str] | None = None,
    labels: Mapping[str, str] | Sequence[str] | None = None,
    digits: int | None = None,
    margins: bool = False,
) -> Document:
    """Set fits side by side, with standard errors and stars.

    Parameters
    ----------
    results : Results, a list of them, or a dict of them by column heading
    keep : list of str, optional
        The coefficients to show, in this order. A factor's name selects all its levels.
    labels : dict, optional
        New names for coefficients, factors, terms and responses. A list instead gives the column
        headings.
    digits : int, optional
        The decimals of every number. One that would round to zero keeps two significant digits, and
        an R-squared at least two decimals. By default there are four decimals, or four significant
        digits in a very small or large number.
    margins : bool
        Add the average effect of each column that a shaped term reads, on the scale of the
        coefficients. This needs the training rows, so a loaded model is an error.

    Examples
    --------
    >>> import shapeform as sf
    >>> data = sf.datasets.load("housing")
    >>> fits = [sf.fit(f"log(price) ~ {rooms} + nox", data) for rooms in ("rooms", "tc(rooms, convex)")]
    >>> latex = summary_table(fits, keep=["nox"], labels={"nox": "Nitric oxides"}).as_latex()
    """
    results = [results] if isinstance(results, Results) else results
    fits = list(results.values() if isinstance(results, Mapping) else results)
    if not fits or not all(isinstance(res, Results) for res in fits):
        raise ConfigError("summary_table needs a list of fitted models")
    if digits is not None and (isinstance(digits, bool) or digits not in range(_MAX_DIGITS + 1)):
        raise ConfigError(f"digits must be a whole number from 0 to {_MAX_DIGITS}, not {digits!r}")
    if margins not in (True, False):
        raise ConfigError(f"margins must be True or False, not {margins!r}")
    digits = None if digits is None else int(digits)
    headings = [f"({i + 1})" for i in range(len(fits))]
    headings = list(map(str, results)) if isinstance(results, Mapping) else headings
    if labels is not None and not isinstance(labels, Mapping):
        labels = [labels] if isinstance(labels, str) else labels
        if len(labels) != len(fits):
            raise ConfigError(f"labels lists {len(labels)} headings for {len(fits)} models")
        headings, labels = list(map(str, labels)), None
    names = _merge_unique(res.params.index for res in fits)
    shaped = [node for res in fits for term in res.graph.shaped for node in term.covariates]
    columns = [column.name for column in get_input_columns(*shaped)] if margins else []
    renamed = dict(labels or {})
    _check_labels(renamed, fits, names, columns)

    responses = [res.graph.response.caption for res in fits]
    rows = [["", *headings], ["", *(renamed.get(name, name) for name in responses)]]
    for name in _select_names(names, keep):
        cells = [_format_coef(res, name, digits) for res in fits]
        rows += _stack_rows(_get_label(name, renamed), cells)
    rules: tuple[int, ...] = (1, len(rows) - 1)
    if columns:
        effects = [_format_effects(*pair, columns, digits) for pair in zip(fits, headings)]
        rows.append(["Average effects", *[""] * len(fits)])
        for name, kind in sorted(_merge_unique(effects), key=lambda key: columns.index(key[0])):
            cells = [table.get((name, kind), ("", "")) for table in effects]
            rows += _stack_rows(f"{renamed.get(name, name)} ({kind})", cells)
        rules += (len(rows) - 1,)
    rows += [*_iter_term_rows(fits, renamed), *_iter_statistic_rows(fits, digits)]
    note = "Standard errors in parentheses. * p<0.1, ** p<0.05, *** p<0.01."
    note += " Stars on a shaped term are for the test that it is zero." * bool(shaped)
    note += " Average effects are on the scale of the coefficients." * bool(columns)
    return Document("", [Grid("estimates", rows, rules)], [note])


def _merge_unique(groups: Iterable[Iterable[T]]) -> list[T]:
    """Return the distinct elements of ``groups``, in order of first appearance."""
    return list(dict.fromkeys(chain.from_iterable(groups)))


def _check_labels(
    renamed: Iterable[str], fits: list[Results], names: list[str], columns: list[str]
) -> None:
    shaped = _merge_unique([term.label for term in res.graph.shaped] for res in fits)
    valid = {*names, *shaped, *columns}
    for res in fits:
        valid |= {res.graph.response.caption, *res.fixed_effects, *_list_random(res)}
    for name in renamed:
        if name not in valid and not any(_is_level(coef, name) for coef in names):
            hint = format_suggestion(name, names + shaped)
            raise ConfigError(f"labels names {name!r}, which no model has{hint}")


def _list_random(res: Results) -> list[str]:
    return [term.label for term in res.graph.random.values()]


def _iter_term_rows(fits: list[Results], renamed: Mapping[str, str]) -> Iterator[list[str]]:
    """Which models have each shaped term, random effect and fixed effect."""
    tests = [
        {res.graph.terms[i].label: test for i, test in res.state.zero_tests.items()} for res in fits
    ]
    for label in _merge_unique(tests):
        name = renamed.get(label, abbreviate_calls(label))
        yield [name, *(_format_test(column.get(label)) for column in tests)]
    random, fixed = [_list_random(res) for res in fits], [list(res.fixed_effects) for res in fits]
    for by_model, suffix in ((random, ""), (fixed, " fixed effects")):
        for label in _merge_unique(by_model):
            marks = ("yes" if label in column else "" for column in by_model)
            yield [f"{renamed.get(label, label)}{suffix}", *marks]


def _iter_statistic_rows(fits: list[Results], digits: int | None) -> Iterator[list[str]]:
    decimals = 3 if digits is None else max(digits, _MIN_R2_DIGITS)
    labels = {res.state.metadata.loss.rsquared_label for res in fits}
    r2_label = "R-squared" if labels == {"R-squared"} else "(Pseudo) R-squared"

    def format_statistics(res: Results) -> dict[str, str]:
        record, within = res.state.metadata, res.rsquared_within
        return {
            "Standard errors": f"by {record.cluster_name}" if record.cluster_name else res.cov_type,
            "Observations": f"{res.nobs:,}",
            r2_label: f"{res.rsquared:.{decimals}f}",
            "Within R-squared": "" if np.isnan(within) else f"{within:.{decimals}f}",
            "Clusters": f"{record.cluster_count:,}" if record.cluster_name else "",
            "First-stage F": _format_min_f(res),
        }

    columns = [format_statistics(res) for res in fits]
    for name in columns[0]:
        cells = [column[name] for column in columns]
        if any(cells):
            yield [name, *cells]


def _select_names(names: list[str], keep: Sequence[str] | None) -> list[str]:
    selected = []
    for query in names if keep is None else [keep] if isinstance(keep, str) else keep:
        matches = [name for name in names if name == query or _is_level(name, query)]
        if not matches:
            raise ConfigError(
                f"keep names {query!r}, which no model has{format_suggestion(query, names)}"
            )
        selected += matches
    return list(dict.fromkeys(selected))


def _is_level(coefficient: str, factor: str) -> bool:
    return coefficient.startswith(f"{factor}[") and "]:" not in coefficient


def _get_label(coefficient: str, renamed: Mapping[str, str]) -> str:
    """Return the label of ``coefficient`` in ``renamed``, or its factor's label and its level."""
    if coefficient in renamed:
        return renamed[coefficient]
    for factor, label in renamed.items():
        if _is_level(coefficient, factor):
            level = coefficient.removeprefix(f"{factor}[").removeprefix("T.").removesuffix("]")
            return f"{label}: {level}"
    return coefficient


def _format_min_f(res: Results) -> str:
    """Format the minimum first-stage F of the endogenous variables."""
    return (
        format_first_stage_f(np.min([*res.instruments.strength.values()]))
        if res.instruments
        else ""
    )


def _stack_rows(label: str, cells: list[tuple[str, str]]) -> list[list[str]]:
    return [[label, *(estimate for estimate, _ in cells)], ["", *(error for _, error in cells)]]


def _format_stars(pvalue: float) -> str:
    return "*" * sum(pvalue < level for level in _STAR_LEVELS)


def _format_value(value: float, digits: int | None) -> str:
    if digits is None or np.isnan(value):
        return format_number(value)
    if value and not round(value, digits):
        return f"{value:#.2g}"
    return f"{value + 0.0:.{digits}f}"


def _format_cell(value: float, error: float, stars: str, digits: int | None) -> tuple[str, str]:
    if np.isnan(value):
        return "not identified", ""
    return _format_value(value, digits) + stars, f"({_format_value(error, digits)})"


def _format_coef(res: Results, name: str, digits: int | None) -> tuple[str, str]:
    if name not in res.params:
        return "", ""
    return _format_cell(res.params[name], res.bse[name], _format_stars(res.pvalues[name]), digits)


def _format_effects(
    res: Results, heading: str, columns: list[str], digits: int | None
) -> dict[tuple[str, str], tuple[str, str]]:
    """The cells of a model's average effects, by column and kind, for the columns that it reads."""
    terms = [term for i, term in enumerate(res.graph.terms) if i not in res.graph.random]
    sources = get_input_columns(*(node for term in terms for node in term.expressions))
    requested = [column.name for column in sources if column.name in columns]
    if not requested:
        return {}
    if isinstance(res.state, Snapshot):
        raise DataError(
            f"average effects need the training rows, which the loaded model {heading} does not "
            "keep; fit it again, or leave out margins=True"
        )
    # One star for each significance level at which the interval excludes zero.
    frames = [res.margins(requested, scale="link", alpha=level) for level in _STAR_LEVELS]
    stars = sum((frame["ci_lower"] > 0) | (frame["ci_upper"] < 0) for frame in frames)
    return {
        (row["wrt"], row["kind"]): _format_cell(row["effect"], row["std_err"], "*" * count, digits)
        for row, count in zip(frames[0].to_dict("records"), np.asarray(stars))
    }


def _format_test(test: TestResult | str | None) -> str:
    if test is None:
        return ""
    return "yes" if isinstance(test, str) else "yes" + _format_stars(test.pvalue)
