"""`PenalizedLeastSquares` and `Absorption` against dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from shapeform.linalg.absorption import Absorption
from shapeform.linalg.factorizations import compute_pivoted_cholesky, factor_independent_columns
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares, whiten_equalities
from shapeform.program.linear_blocks import FixedEffects


@pytest.fixture
def normal_equations():
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(30, 5))
    return columns.T @ columns, np.array([0, 0, 1, 10, 100.0]), rng.normal(size=30) @ columns


def test_solution_variances_and_edf_match_the_dense_inverse(normal_equations):
    gram, penalty, rhs = normal_equations
    problem = PenalizedLeastSquares.from_gram(gram, penalty)
    covariance = np.linalg.inv(gram + np.diag(penalty))
    assert_allclose(problem.solve(rhs), covariance @ rhs)
    assert_allclose(problem.variances, covariance.diagonal())
    assert_allclose(problem.edf, np.diag(covariance @ gram))


def test_projection_on_whitened_equalities_matches_the_kkt_system(normal_equations):
    gram, penalty, rhs = normal_equations
    matrix, targets = np.random.default_rng(1).normal(size=(2, 5)), np.array([1.0, -2.0])
    problem = PenalizedLeastSquares.from_gram(gram, penalty)
    solution, factor = problem.solve(rhs), problem.covariance_factor
    combinations, normals = whiten_equalities(np.vstack([matrix, matrix]), factor, np.zeros((5, 0)))
    distances = combinations @ np.tile(targets - matrix @ solution, 2)

    kkt = np.block([[gram + np.diag(penalty), matrix.T], [matrix, np.zeros((2, 2))]])
    expected = np.linalg.solve(kkt, np.append(rhs, targets))[:5]
    assert len(normals) == 2
    assert_allclose(solution + factor @ (distances @ normals), expected)


@pytest.mark.parametrize("to_format", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("level_counts", "ridges"), [((7,), (2.0,)), ((4, 9), (0, 0.5)), ((30, 40, 3), (1, 2, 3.0))]
)
def test_absorption_matches_the_mixed_model_equations(level_counts, ridges, to_format):
    rng = np.random.default_rng(1)
    effects = FixedEffects(rng.integers(level_counts, size=(80, len(ridges))), level_counts)
    columns, weights = rng.normal(size=(80, 3)), rng.uniform(1, 2, 80)
    ridge = np.repeat(ridges, level_counts)
    absorption = Absorption(effects, np.sqrt(weights), ridge)
    sums = to_format(absorption.compute_cross_product(columns))
    gram = columns.T * weights @ columns - absorption.compute_explained_gram(sums)
    factor = PenalizedLeastSquares.from_gram(gram, np.ones(3)).covariance_factor

    design = np.hstack([effects.indicators.toarray(), columns])
    hessian = design.T * weights @ design + np.diag(np.append(ridge, np.ones(3)))
    variances = np.linalg.inv(hessian).diagonal()[:-3]
    traces = [edf.sum() for edf in effects.split_by_factor(1 - ridge * variances)]
    assert_allclose(absorption.compute_variances(sums, factor), variances)
    assert_allclose(absorption.compute_traces(sums, factor), traces)
    expected = np.linalg.solve(hessian[:-3, :-3], hessian[:-3, -1])
    assert_allclose(absorption.estimate_effects(columns[:, -1]), expected, atol=1e-12)


@pytest.mark.parametrize("rank", [0, 2, 4])
def test_pivoted_cholesky_reproduces_a_singular_matrix(rank):
    root = np.random.default_rng(2).normal(size=(rank, 4))
    factor, independent = compute_pivoted_cholesky(root.T @ root, 1e-10)
    assert len(independent) == rank
    assert_allclose(factor.T @ factor, root.T @ root)
    assert not np.tril(factor[:, independent], -1).any()
    triangle, indices = factor_independent_columns(root.T @ root, 1e-10)
    assert_allclose(triangle.T @ triangle, (root.T @ root)[np.ix_(indices, indices)])
