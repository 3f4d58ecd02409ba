"""Test whether a larger model fits better than a smaller one that is nested in it."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import linalg

from shapeform.arrays import TINY, Array
from shapeform.data.linear import get_linear_factors
from shapeform.data.sample import Sample
from shapeform.design.bound_model import build_bound_model
from shapeform.design.whitening import Autocorrelation
from shapeform.errors import ConfigError, DataError, translate_memory_error
from shapeform.estimation.pipeline import limit_blas_threads
from shapeform.formula import Linear, Random, Term, TermSpec
from shapeform.formula.functions import get_input_columns
from shapeform.formula.nodes import Node
from shapeform.inference.hypotheses.omitted_terms import Candidates
from shapeform.inference.hypotheses.score_tests import TestResult, run_max_t_test, score_candidates
from shapeform.inference.hypotheses.variance_components import run_variance_test
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.inference.working_model import WorkingModel
from shapeform.results.analysis import Analysis, get_raw_coefficients, require_training_data
from shapeform.results.results import Results
from shapeform.results.zero_tests import run_restriction_test, split_random_effects
from shapeform.selection.smoothing import SmoothModel

_SPAN_RTOL = 1e-7  # relative residual norm of a column in the span of others


@translate_memory_error("this test")
def compare_nested(smaller: Results, larger: Results) -> TestResult:
    """Test the null hypothesis that ``larger`` adds nothing to ``smaller``.

    Parameters
    ----------
    smaller, larger : Results
        Fits to the same rows, with the same response, loss, weights, offset, clusters, fixed
        effects and conditions. Each term of ``smaller`` must be a special case of ``larger``.

    Returns
    -------
    TestResult
        With ``statistic`` and ``pvalue``.

    Examples
    --------
    >>> import shapeform as sf
    >>> data = sf.datasets.load("housing")
    >>> line, curve = (sf.fit(f"log(price) ~ {term}", data) for term in ("rooms", "spline(rooms)"))
    >>> compare_nested(line, curve).pvalue < 0.05
    True
    """
    for name, value in (("smaller", smaller), ("larger", larger)):
        if not isinstance(value, Results):
            raise ConfigError(f"{name} must be a fitted model, not {type(value).__name__}")
    small, large = (require_training_data(res.state, "compare_nested") for res in (smaller, larger))
    rows = _match_rows(small.sample, large.sample)
    _check_options(small, large, rows)
    added = {i: t for i, t in enumerate(large.design.graph.terms) if not _has_term(small, t)}
    replaced = [term for term in small.design.graph.terms if not _has_term(large, term)]
    for term in replaced:
        if not (isinstance(term, Linear) or any(_is_nested(term, t) for t in added.values())):
            raise _build_nesting_error(term.label)
    shaped = {index: term for index, term in added.items() if isinstance(term, TermSpec)}
    random = [index for index, term in added.items() if isinstance(term, Random)]
    hypothesis, tests = f"{large.design.graph.text} adds nothing to {small.design.graph.text}", []
    with limit_blas_threads():
        restrictions = _build_restrictions(small, large, rows, list(shaped.values()))
        null = _build_null_model(small, large) if shaped else small.unconstrained_model
        seed = large.metadata.seed
        if shaped:
            if not len(restrictions) and all(
                _has_same_structure(t, replaced) for t in shaped.values()
            ):
                raise ConfigError(
                    "the models differ only in their shapes; smaller.test('shape') tests those"
                )
            candidates = _build_candidates(large, added, rows, is_signed=not replaced)
            scores = score_candidates(null, null.regression, candidates)
            tests.append(run_max_t_test(scores, null.working.response, hypothesis, seed))
        elif len(restrictions):
            tests.append(run_restriction_test(large, restrictions, hypothesis))
        if random:
            tested = split_random_effects(large, random)[0].map_rows(lambda values: values[rows])
            tests.append(run_variance_test(null.regression, tested, hypothesis, seed))
    if not tests:
        raise ConfigError("larger adds no term to smaller: they are the same model")
    best = min(tests, key=lambda test: test.pvalue)
    return replace(best, pvalue=min(len(tests) * best.pvalue, 1.0))  # Bonferroni


def _match_rows(small: Sample, large: Sample) -> Array:
    """Return the index in ``large`` of each row of ``small``; raise unless they have equal rows."""
    small_order, large_order = np.argsort(small.position), np.argsort(large.position)
    if not small.table.index[small_order].equals(large.table.index[large_order]):
        raise DataError(
            f"the models were fitted to different rows: {len(small):,} for smaller and "
            f"{len(large):,} for larger. Fit both to one frame, without the rows that either drops"
        )
    return np.asarray(large_order[np.argsort(small_order)])


def _check_options(small: Analysis, large: Analysis, rows: Array) -> None:
    """Raise unless ``small`` and ``large``, whose ``rows`` match, differ only in their terms."""

    def describe_options(state: Analysis) -> dict[str, object]:
        graph, loss, serial = state.design.graph, state.metadata.loss, state.metadata.ar1
        return {
            "response": graph.response.label,
            "loss": loss.name if loss.estimated_nuisance else str(loss),
            "cluster": state.sample.cluster_name,
            "ar1": serial and serial.column,
            "fixed effects": sorted(":".join(map(str, effect)) for effect in graph.effects),
            "conditions": sorted(constraint.text for constraint in graph.constraints),
            "instruments": sorted(term.label for term in graph.instruments),
        }

    for (name, a), b in zip(describe_options(small).items(), describe_options(large).values()):
        if a != b:
            raise ConfigError(f"the models must have the same {name}, but have {a!r} and {b!r}")
    first, second = small.sample, large.sample
    pairs = {"weights": (first.weights, second.weights)}
    pairs["offset"] = first.inputs.offset, second.inputs.offset
    for name in sorted(first.table.columns.keys() & second.table.columns.keys()):
        pairs[f"column {name!r}"] = first.table.columns[name], second.table.columns[name]
    for name, (a, b) in pairs.items():
        if not pd.Series(np.asarray(a)).equals(pd.Series(np.asarray(b)[rows])):
            raise DataError(f"the models were fitted to different values of the {name}")


def _has_term(state: Analysis, term: Term) -> bool:
    """Return whether ``state`` has ``term``. A pooled term is its common curve."""

    def normalize_term(t: Term) -> Term:
        return (
            replace(t, label="", pooled_by=None)
            if isinstance(t, TermSpec)
            else replace(t, label="")
        )

    return normalize_term(term) in map(normalize_term, state.design.graph.terms)


def _is_nested(term: Term, other: Term) -> bool:
    """Return whether the shaped or random ``term`` is a special case of ``other``."""
    if isinstance(term, Random) and isinstance(other, Random):
        return set(term.product) == set(other.product) and set(term.slopes) <= set(other.slopes)
    if not (isinstance(term, TermSpec) and isinstance(other, TermSpec)):
        return False
    return (
        set(term.x) <= set(other.x)
        and set(term.z) <= set(other.covariates)
        and term.by in (None, other.by)
        and min(term.s, len(term.covariates)) <= other.s
        and _list_pairs(term) <= _list_pairs(other)
        and other.mode_shape in (None, term.mode_shape)
        and {shape for shape in _list_shapes(other) if shape[0] in term.x} <= _list_shapes(term)
    )


def _list_pairs(term: TermSpec) -> set[frozenset[Node]]:
    """Return the pairs of covariates that may interact in ``term``."""
    subsets = [range(len(term.covariates))] * (term.s > 1)
    return {
        frozenset(term.covariates[j] for j in pair)
        for subset in (subsets if term.interactions is None else term.interactions)
        for pair in combinations(subset, 2)
    }


def _list_shapes(term: TermSpec) -> set[tuple[object, int, int]]:
    """Return the covariate, derivative order and sign of each declared shape of ``term``."""
    by_order = enumerate((term.direction, term.curvature), 1)
    return {(x, k, sign) for k, signs in by_order for x, sign in zip(term.x, signs) if sign}


def _has_same_structure(term: TermSpec, replaced: list[Term]) -> bool:
    """Return whether one of ``replaced`` has the covariates, interactions and groups of ``term``."""
    keys = [
        (set(t.x), set(t.z), t.by, min(t.s, len(t.covariates)), t.interactions)
        for t in (term, *replaced)
        if isinstance(t, TermSpec)
    ]
    return keys[0] in keys[1:]


def _build_nesting_error(label: str) -> ConfigError:
    return ConfigError(
        f"the models are not nested: smaller has {label}, which is no special case of larger. "
        "Swap the arguments, or compare the models by AIC or by sf.compare"
    )


def _build_restrictions(
    small: Analysis, large: Analysis, rows: Array, shaped: list[TermSpec]
) -> Array:
    """Return the matrix that maps the coefficients of ``large`` to zero if they are in the span of
    the linear columns of ``small``. Raise if one of those is not in the span of ``large``, unless it
    is a function that one of the added ``shaped`` terms can fit.
    """
    graph = small.design.graph
    if graph.intercept and not large.design.graph.intercept:
        raise _build_nesting_error("an intercept")
    columns, targets = (
        np.column_stack([np.ones((len(rows), int(state.design.graph.intercept))), linear])
        for state, linear in (
            (large, large.sample.inputs.linear[rows]),
            (small, small.sample.inputs.linear),
        )
    )
    scales, norms = (np.linalg.norm(m, axis=0) + TINY for m in (columns, targets))
    columns, targets = columns / scales, targets / norms
    mapping = np.linalg.lstsq(columns, targets)[0]
    is_spanned = np.linalg.norm(targets - columns @ mapping, axis=0) < _SPAN_RTOL
    factors = get_linear_factors(graph)
    for column, is_linear in zip(small.design.columns, is_spanned[int(graph.intercept) :]):
        nodes = [factors[name] for name, _ in column.components]
        if not (is_linear or any(_can_fit(term, nodes) for term in shaped)):
            raise _build_nesting_error(graph.terms[column.term_index].label)
    # Restrictions are orthogonal to the collinear combinations too, which makes them estimable.
    collinear = linalg.null_space(np.linalg.qr(columns, mode="r"), rcond=_SPAN_RTOL)
    free = np.hstack([mapping[:, is_spanned], collinear])
    restrictions = linalg.null_space(free.T, rcond=_SPAN_RTOL).T * scales
    return np.asarray(restrictions[:, len(scales) - len(get_raw_coefficients(large)) :])


def _can_fit(term: TermSpec, nodes: list[Node]) -> bool:
    """Return whether ``term`` can fit the product of the linear factors ``nodes``."""
    sources = set(get_input_columns(*(node for node in nodes if node not in term.z)))
    curved = set(get_input_columns(*(node for node in term.expressions if node not in term.z)))
    return sources <= curved and len(set(get_input_columns(*nodes))) <= term.s + bool(term.by)


def _build_candidates(
    large: Analysis, added: dict[int, Term], rows: Array, is_signed: bool
) -> Candidates:
    """Return the columns of the ``added`` terms at ``rows``; one-sided only if ``is_signed``."""
    if large.design.graph.instruments:
        raise ConfigError("tests of a shaped term do not allow for instruments")
    model = large.unconstrained_model.bound_model
    is_added = np.isin([column.term_index for column in large.design.columns], list(added))
    parts = [Candidates(model.inputs.linear[:, is_added], model.signs[is_added])]
    parts += [Candidates.from_term(model, i, large.edf[i]) for i in added if i in model.bases]
    return Candidates(
        np.hstack([part.columns for part in parts])[large.sample.pattern_index[rows]],
        is_signed * np.concatenate([part.signs for part in parts]),
        sum(part.untested_count for part in parts),
    )


def _build_null_model(small: Analysis, large: Analysis) -> UnconstrainedModel:
    """Return the smooth model of ``small`` with a covariate pattern for each row, because the added
    covariates differ within its patterns.

    Any AR(1) correlation is that of ``large``. In ``small``, an omitted trend biases the estimate
    toward one, which removes the test's power (Vogelsang, 1999).
    """
    model = small.unconstrained_model
    source, row_count = model.bound_model, len(small.sample)
    if whitening := large.unconstrained_model.bound_model.whitening:
        assert small.sample.time_index
        rho, nugget = whitening.correlation.rho, whitening.correlation.nugget
        phi, eta = rho**small.sample.time_index.lags, source.unwhiten(model.working.fitted)
        correlation = Autocorrelation.from_sample(small.sample, rho, phi, nugget)
        smooth = SmoothModel.fit(source.with_whitening(source.build_whitening(eta, correlation)))
        working = WorkingModel.from_model(smooth.model, smooth.fitted, iid=False)
        return model.rebind(smooth.model, working)
    if len(source.weights) == row_count:
        return model
    sample = replace(source.sample, pattern_index=np.arange(row_count))
    bound_model = build_bound_model(source.design, sample, source.loss, source.bases)
    fitted = model.working.fitted
    if source.bases or source.random:
        smooth = SmoothModel.fit(bound_model, fitted)
        bound_model, fitted = smooth.model, smooth.fitted
    working = WorkingModel.from_model(bound_model, fitted + sample.inputs.offset, iid=False)
    return model.rebind(bound_model, working)
