"""The public interface of each fitted term."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from shapeform.arrays import Array
from shapeform.data.dates import ColumnType
from shapeform.data.design import get_group_key
from shapeform.data.factors import Level
from shapeform.design.predictor import FittedTerm
from shapeform.errors import ConfigError, abbreviate_calls
from shapeform.formula import Linear, ModelGraph, Random, Term, TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.formula.graph import Deviation
from shapeform.inference.breakpoint_intervals import LineErrors, get_broken_lines
from shapeform.inference.covariance.complete_case_intercept import get_complete_case_codes
from shapeform.results.analysis import FitState
from shapeform.results.coefficients import CoefficientResults, build_level_index
from shapeform.selection.variation_bound import Path
from shapeform.terms.axes import make_unbounded_edges
from shapeform.terms.function import Covariates
from shapeform.terms.random import RandomEffectEstimate


class _Labeled:
    term: Term

    @property
    def label(self) -> str:
        return self.term.label

    def __repr__(self) -> str:
        return f"<term {abbreviate_calls(self.label)}>"


@dataclass(frozen=True, repr=False)
class LinearTerm(_Labeled):
    """An ordinary term or ``lin(...)``. Its ``table`` lists its coefficients."""

    term: Linear
    table: pd.DataFrame
    edf: float
    V = None


@dataclass(frozen=True, repr=False)
class RandomTerm(_Labeled):
    """``re(...)``: each level's effect and error in ``table``, and the effects' ``sd``.

    With slopes these are the intercept's, and ``table`` has two more columns per slope. ``cov`` is
    the covariance of the distribution of the intercept and slopes.
    """

    term: Random
    table: pd.DataFrame
    sd: float
    edf: float
    cov: pd.DataFrame
    V = None

    @property
    def corr(self) -> pd.DataFrame:
        """The correlations of the intercept and slopes."""
        std = np.sqrt(np.diag(self.cov))
        return (self.cov / np.outer(std, std)).clip(-1, 1)


@dataclass(frozen=True, repr=False)
class ShapedTerm(_Labeled):
    """A shaped ``term`` and its ``estimate``: one function for each of the ``levels`` of ``by=``.

    ``aliased`` names its unidentified unpenalized columns, ``cv_path`` is the cross-validation of
    ``V``, and ``types`` are the covariates' types. ``edf`` includes the slopes. ``line_errors``
    lazily computes breakpoint errors, which only ``table`` needs. ``covariate_levels`` has the
    levels of each unordered factor, by covariate index.
    """

    term: TermSpec
    estimate: FittedTerm
    levels: list[Level] | None
    cv_path: Path | None
    aliased: tuple[str, ...]
    types: list[ColumnType]
    edf: float
    line_errors: Callable[[], tuple[LineErrors, ...]]
    covariate_levels: dict[int, list[Level]]

    @property
    def smooth(self) -> bool:
        """Whether it was fitted in its smooth form."""
        return self.estimate.functions[0].is_penalized

    @property
    def names(self) -> list[str]:
        return [node.label for node in self.term.covariates]

    @property
    def covariates(self) -> Covariates:
        return Covariates(self.names, self.types, self.covariate_levels)

    @property
    def table(self) -> pd.DataFrame:
        """The knots or planes in original units; with ``by=``, indexed by level."""
        if self.term.by is None:
            return self._build_table(0, self.aliased)
        tables = []
        for code, level in enumerate(self.levels or []):
            tag = f":{self.term.by.label}[{level}]"
            aliased = {name.removesuffix(tag) for name in self.aliased}
            tables.append(self._build_table(code, aliased))
        return pd.concat(tables, keys=self.levels, names=[self.term.by.label, None])

    @property
    def edges(self) -> pd.DataFrame:
        """The range of each covariate in which ``table`` holds, and the slopes beyond it."""
        columns, tables = ["low", "high", "slope_below", "slope_above"], []
        for function in self.estimate.functions:
            edges = (
                make_unbounded_edges(len(self.names)) if function.edges is None else function.edges
            )
            tables.append(pd.DataFrame(edges.T, self.names, columns))
        if self.term.by is None:
            return tables[0]
        return pd.concat(tables, keys=self.levels, names=[self.term.by.label, None])

    def _build_table(self, code: int, aliased: Collection[str]) -> pd.DataFrame:
        function, constant = self.estimate.functions[code], self.estimate.constants[code]
        table = function.to_table(self.covariates, aliased, constant)
        lines = get_broken_lines(self.term, self.estimate)
        if not (lines and (errors := self.line_errors())):  # format 1 has none
            return table
        intervals = errors[code].to_frame(lines[code], self.term.direction[0], self.types[0])
        return pd.concat([table, intervals], axis=1)

    @property
    def V(self) -> float | None:
        """The sum of the weights on scaled covariates; with ``by=``, the largest level's."""
        variations = [function.V for function in self.estimate.functions]
        return None if variations[0] is None else float(np.max(np.array(variations)))

    @property
    def path(self) -> pd.DataFrame | None:
        """The bounds that cross-validation tried, their validation losses and ensemble weights."""
        if self.cv_path is None:
            return None
        path = self.cv_path
        return pd.DataFrame({"V": path.bounds, "loss": path.losses, "share": path.shares})


def find_term_index(
    graph: ModelGraph, term: int | str | None, random: bool = False, linear: bool = False
) -> int:
    """Return the index in ``graph`` of the shaped ``term``, given by index, text or kind.

    With ``random`` it may also be a random effect, and with ``linear`` a linear term. The default
    is the first term, or with ``linear`` the first shaped term if there is one.
    """
    linear &= term is not None or not graph.shaped
    classes = (TermSpec,) + (Random,) * (random or linear) + (Linear,) * linear
    terms = {index: t for index, t in enumerate(graph.terms) if isinstance(t, classes)}
    requested = _remove_spaces(term) if isinstance(term, str) else term
    keys = {i: (None, i, _remove_spaces(t.label), _get_short_name(t)) for i, t in terms.items()}
    matches = [index for index in keys if requested in keys[index][:-1]]
    matches = matches or [index for index in keys if requested == keys[index][-1]]
    if not matches or (len(matches) > 1 and term is not None):
        choices = "; ".join(f"{index}: {t.label}" for index, t in terms.items()) or "none"
        noun = "term" if linear else "shaped term"
        raise ConfigError(f"term={term!r} is not one {noun} of this model; they are {choices}")
    return matches[0]


def _get_short_name(term: Term) -> str:
    """Return the kind of a shaped or random ``term``, or the columns of a linear one."""
    if not isinstance(term, Linear):
        return term.kind
    return ":".join(column.name for column in get_input_columns(*term.expressions))


def _remove_spaces(text: str) -> str:
    return "".join(text.split())


def build_terms(state: FitState) -> list[LinearTerm | ShapedTerm | RandomTerm]:
    """Return all terms of ``state`` in formula order."""
    graph, params = state.design.graph, CoefficientResults(state).params
    others = build_shaped_terms(state) | build_random_terms(state)
    term_ids = np.array(
        [-1] * graph.reports_intercept + [c.term_index for c in state.design.columns]
    )
    return [
        LinearTerm(term, params[term_ids == index].to_frame("coef"), float(state.edf[index]))
        if isinstance(term, Linear)
        else others[index]
        for index, term in enumerate(graph.terms)
    ]


def build_random_terms(state: FitState) -> dict[int, RandomTerm]:
    """Return the random effects of ``state`` by term index."""
    design, terms = state.design, {}
    triples = zip(design.graph.random.items(), design.random, state.predictor.random, strict=True)
    for ((index, term), effect, blup), base in zip(triples, get_complete_case_codes(design)):
        effects, errors = blup.coefficients.T, blup.std_errors.reshape(blup.width, -1)
        intercepts = (effects[0], errors[0]) if base < 0 else _contrast_levels(blup, base)
        columns, names = (
            dict(zip(("effect", "std_err"), intercepts)),
            [] if isinstance(term, Deviation) else [n.label for n in term.slopes],
        )
        for name, slopes, slope_errors in zip(names, effects[1:], errors[1:]):
            columns |= {f"effect[{name}]": slopes, f"std_err[{name}]": slope_errors}
        table = pd.DataFrame(columns, build_level_index(design, term.product, effect))
        labels = ["Intercept", *names]
        cov = pd.DataFrame(blup.covariance[: len(labels), : len(labels)], labels, labels)
        terms[index] = RandomTerm(term, table, blup.sd, blup.edf, cov)
    return terms


def _contrast_levels(blup: RandomEffectEstimate, base: int) -> tuple[Array, Array]:
    """Return the contrasts of ``blup`` with the level ``base``, and their standard errors.

    Most of each level's variance is that of the common mean, which cancels in a contrast.
    """
    mean_variance = blup.sd**2 / len(blup.effects)
    level_se = np.sqrt((blup.std_errors**2 - mean_variance).clip(0))
    errors = level_se + level_se[base]  # exact for two levels, and an upper bound for more
    errors[base] = 0
    return blup.effects - blup.effects[base], errors


def build_shaped_terms(state: FitState) -> dict[int, ShapedTerm]:
    """Return the shaped terms of ``state`` by term index."""
    design, record = state.design, state.metadata
    return {
        index: ShapedTerm(
            term,
            state.predictor.terms[index],
            design.levels[get_group_key(term.by)] if term.by else None,
            record.paths.get(index),
            tuple(name for i, name in record.collinearity.lost if i == index),
            [design.get_type(node).covariate_type for node in term.covariates],
            float(state.edf[index]),
            partial(_get_line_errors, state, index),
            {
                j: design.get_covariate_levels(term.covariates[j])
                for j in np.flatnonzero(term.level_counts).tolist()
            },
        )
        for index, term in enumerate(design.graph.terms)
        if isinstance(term, TermSpec)
    }


def _get_line_errors(state: FitState, index: int) -> tuple[LineErrors, ...]:
    return state.line_errors[index]
