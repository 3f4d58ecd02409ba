"""Shapley values of the linear predictor, for each column of the data.

If a function is a sum of centered main effects and interactions of independent covariates, a
covariate's Shapley value is its main effect plus an equal share of each of its interactions
(Harsanyi, 1963; Owen, 2014). Of ``a + 6 * a * b`` at ``a = b = 1``, ``a`` gets 4 and ``b`` gets 3.
"""

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from shapeform.arrays import Array
from shapeform.data.design import Inputs
from shapeform.data.deviations import get_deviation_bases
from shapeform.data.linear import get_linear_factors
from shapeform.design.predictor import sum_effects
from shapeform.diagnostics.decomposition import Component, Decomposition, get_label
from shapeform.diagnostics.extrapolation import TermSupport
from shapeform.formula import TermSpec
from shapeform.formula.graph import Deviation
from shapeform.terms.products.features import spread_indices

_CHUNK_ROWS = 20_000
_MAX_LEVELS = 20  # of ``by=`` in a mean over levels, which evaluates each at every row


def compute_shapley_values(model: Decomposition, inputs: Inputs) -> dict[str, Array]:
    """Return the values ``(row_count,)`` at ``inputs``, by column name in formula order.

    They sum to the linear predictor without its offset, up to a constant.
    """
    graph = model.design.graph
    totals = {get_label(node): np.zeros(len(inputs.offset)) for node in graph.expressions}
    for nodes, values in _iter_dividends(model, inputs):
        labels = set(map(get_label, nodes))
        for label in labels:
            totals[label] += values / len(labels)
    return totals


def compute_importances(model: Decomposition, inputs: Inputs, weights: Array) -> dict[str, float]:
    """Return each column's mean absolute Shapley value at ``inputs``, under ``weights``."""
    totals: dict[str, float] = {}
    for rows in np.array_split(np.arange(len(weights)), 1 + len(weights) // _CHUNK_ROWS):
        for name, values in compute_shapley_values(model, inputs.take(rows)).items():
            totals[name] = totals.get(name, 0.0) + float(np.abs(values) @ weights[rows])
    return {name: total / float(weights.sum()) for name, total in totals.items()}


def _iter_dividends(model: Decomposition, inputs: Inputs) -> Iterator[Component]:
    """Yield the summands of the linear predictor, each with the expressions that share it."""
    graph = model.design.graph
    for index, term in enumerate(graph.terms):
        if isinstance(term, TermSpec):
            yield from _iter_term_dividends(model, inputs, index, term)
    yield from _iter_random_dividends(model, inputs)
    yield from _iter_linear_dividends(model, inputs)
    for product, effect, codes in zip(graph.effects, model.predictor.effects, inputs.effects.T):
        yield product, sum_effects([effect], codes[:, None])


def _iter_term_dividends(
    model: Decomposition, inputs: Inputs, index: int, term: TermSpec
) -> Iterator[Component]:
    components = model.split_term(inputs, index, term)
    support, x = model.support.term_supports[index], inputs.covariates[index]
    if x.shape[1] > 1 and len(components) == 1 + bool(term.by):
        # The function has no ANOVA, and equal shares would credit a covariate without an effect.
        values = _sample_permutations(support, x, inputs.groups.get(index))
        yield from (([node], column) for node, column in zip(term.expressions, values))
        yield term.expressions, sum(part for _, part in components) - values.sum(axis=0)  # constant
        return
    yield from components
    if term.by:  # the mean over levels of each component is no interaction with ``by``
        by_level = support.fitted_term.functions
        functions = [by_level[level] for level in spread_indices(len(by_level), _MAX_LEVELS)]
        for function in functions:
            for axes, part in function.decompose(x, support.quantiles[1:-1]).items():
                nodes = [term.covariates[j] for j in axes]
                yield nodes, part / len(functions)
                yield [*nodes, term.by], -part / len(functions)


def _sample_permutations(support: TermSupport, x: Array, codes: Array | None) -> Array:
    """Return Shapley values of a term at ``x``, with a row for each covariate and for any level
    ``codes``, against a Latin hypercube of its training quantiles and levels.

    Each permutation is also reversed, which is exact for pairs (Mitchell et al., 2022).
    """
    rng, term = np.random.default_rng(0), support.fitted_term
    references = support.quantiles[1:-1]
    if codes is not None:
        levels = np.arange(len(references)) * len(term.functions) // len(references)
        x, references = np.column_stack([x, codes]), np.column_stack([references, levels])

    def evaluate(points: Array) -> Array:
        if codes is None:
            return term(points, None)
        return term(points[:, :-1], points[:, -1].astype(int))

    values, final = np.zeros(x.shape[::-1]), evaluate(x)
    for reference in rng.permuted(references, axis=0):
        permutation, initial = rng.permutation(x.shape[1]), evaluate(reference[None])
        for order in (permutation, permutation[::-1]):
            points, previous = np.tile(reference, (len(x), 1)), initial
            for axis in order:
                points[:, axis] = x[:, axis]
                current = final if axis == order[-1] else evaluate(points)
                values[axis] += current - previous
                previous = current
    return values / (2 * len(references))


def _iter_random_dividends(model: Decomposition, inputs: Inputs) -> Iterator[Component]:
    """Yield the random effects. A slope is an interaction with its covariate, which is centered if
    it is a linear column too; the rest belongs to the factor alone.
    """
    columns = zip(model.design.columns, model.linear_means)
    means = {c.components[0][0]: mean for c, mean in columns if len(c.components) == 1}
    terms = zip(model.design.graph.random.values(), model.iter_random_components(inputs))
    for j, (term, (nodes, remainder)) in enumerate(terms):
        covariates, centers = nodes[len(term.product) :], means
        sizes = [1] * len(covariates)
        if isinstance(term, Deviation):  # each covariate has several columns, which are centered
            bases = get_deviation_bases(model.design.graph, term, model.design.states)
            sizes, centers = [basis.size for basis in bases], {}
        coefficients = np.pad(model.predictor.random[j].coefficients[:, 1:], ((0, 1), (0, 0)))
        for node, size, stop in zip(covariates, sizes, np.cumsum(sizes)):
            span = slice(stop - size, stop)
            centered = inputs.slopes[j][:, span] - centers.get(str(node), 0)
            values = np.einsum("ij,ij->i", coefficients[inputs.random[:, j], span], centered)
            remainder = remainder - values
            yield [*term.product, node], values
        yield term.product, remainder


def _iter_linear_dividends(model: Decomposition, inputs: Inputs) -> Iterator[Component]:
    """Yield the linear columns. A product is expanded around the means of its factors, if those are
    columns too: ``a * b`` includes the main effect ``(a - mean(a)) * mean(b)``.
    """
    columns, means = model.design.columns, model.linear_means
    nodes = get_linear_factors(model.design.graph)
    indices = {c.components[0]: j for j, c in enumerate(columns) if len(c.components) == 1}
    triples = zip(columns, model.predictor.coefficients, model.iter_linear_components(inputs))
    for column, coefficient, (all_nodes, remainder) in triples:
        factors = column.components
        for size in range(1, len(factors) if set(factors) <= set(indices) else 0):
            for subset in combinations(factors, size):
                values = coefficient * math.prod(
                    inputs.linear[:, indices[f]] - means[indices[f]]
                    if f in subset
                    else means[indices[f]]
                    for f in factors
                )
                remainder = remainder - values
                yield [nodes[text] for text, _ in subset], values
        yield all_nodes, remainder
