"""Concurvity, as mgcv defines it: the fraction of a term's variance in the span of the other terms.

Rows are unweighted. Fixed effects count among the other terms, and random effects do not. For one
linear column, concurvity is its R-squared on the other columns.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from shapeform.arrays import Array, to_dense
from shapeform.inference.unconstrained_model import UnconstrainedModel
from shapeform.linalg.absorption import Absorption
from shapeform.linalg.design_matrix import hstack_columns

_RANK_RTOL = 1e-9  # eigenvalue of a term's scaled Gram matrix below which it is rounding error
_RIDGE = 1e-8  # keeps the Gram matrix of collinear terms invertible


@dataclass(frozen=True)
class Concurvity:
    """The fraction for the fitted function (``observed``) and its maximum over the term's basis
    (``worst``). ``adjusted`` corrects ``observed`` for chance, as adjusted R-squared does.
    """

    observed: float
    worst: float
    adjusted: float


def compute_concurvity(model: UnconstrainedModel) -> dict[int, Concurvity]:
    """Return the concurvity of the terms of ``model`` by term index; empty for a single term."""
    bound_model, term_indices = model.bound_model, model.model_matrix.term_indices.copy()
    linear_indices = [column.term_index for column in bound_model.design.columns]
    term_indices[int(model.model_matrix.intercept) :][: len(linear_indices)] = linear_indices
    terms = np.unique(term_indices[term_indices >= 0])
    if not len(terms) or len(terms) + bool(bound_model.effects) < 2:
        return {}
    gram, within_gram, means, effects_rank = _compute_grams(model)
    coefficients = model.get_coefficients(model.regression)
    transforms, functions = [], []
    for term in terms:
        mask = term_indices == term
        scales = np.sqrt(gram.diagonal()[mask].clip(0) + means[mask] ** 2)
        scales[scales == 0] = 1
        values, vectors = linalg.eigh(gram[np.ix_(mask, mask)] / np.outer(scales, scales))
        is_kept = values > _RANK_RTOL
        transform = np.zeros((len(gram), is_kept.sum()))
        transform[mask] = vectors[:, is_kept] / np.sqrt(values[is_kept]) / scales[:, None]
        transforms.append(transform)
        functions.append(transform.T @ (gram[:, mask] @ coefficients[mask]))
    transform = np.hstack(transforms)
    # A diagonal block of the inverse is the inverse Gram matrix of that term's residuals.
    values, vectors = np.linalg.eigh(transform.T @ within_gram @ transform)
    factor = vectors / np.sqrt(values.clip(0) + _RIDGE)
    blocks = np.split(factor, np.cumsum([len(function) for function in functions])[:-1])
    row_count, result = len(bound_model.sample), {}
    for term, function, block in zip(terms, functions, blocks):
        if not function.any():
            continue
        vectors, singular_values, _ = linalg.svd(block, full_matrices=False)
        unexplained = (singular_values**-2.0 - _RIDGE).clip(0, 1)
        observed = float(np.average(unexplained, weights=(function @ vectors) ** 2))
        df = row_count - effects_rank - (len(factor) - len(block))
        adjusted = 1 - observed * (row_count - 1) / df if df > 0 else np.nan
        result[int(term)] = Concurvity(1 - observed, float(1 - unexplained.min()), adjusted)
    return result


def _compute_grams(model: UnconstrainedModel) -> tuple[Array, Array, Array, int]:
    """Return the covariance matrix of the columns of ``model``, that of their residuals on the fixed
    effects, the means of the bases, and the rank of the effects with the constant.
    """
    index, effects = model.working.sample.pattern_index, model.bound_model.effects
    weights = np.bincount(index) / len(index)
    parametric, *bases = model.build_column_blocks()
    parametric = parametric - parametric[:1]  # a constant column becomes exactly zero
    parametric -= weights @ parametric
    columns = hstack_columns(np.column_stack([np.ones(len(weights)), parametric]), *bases)
    moments = to_dense(columns.compute_gram(weights))
    means = moments[0, 1:]
    gram = moments[1:, 1:] - np.outer(means, means)
    if not effects:
        return gram, gram, means, 1
    absorption = Absorption(effects, np.sqrt(weights))
    sums = to_dense(absorption.compute_cross_product(columns))
    within_gram = moments - sums.T @ absorption.solve_normal_equations(sums)
    return gram, within_gram[1:, 1:], means, absorption.rank
