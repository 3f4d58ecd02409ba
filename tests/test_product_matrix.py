"""The implicit matrix of products of tabulated functions, against its explicit definition."""

import numpy as np
import pytest
from scipy import sparse

from shapeform.linalg.product_matrix import KnotGrid, ProductLayout, ProductMatrix

ROW_COUNT = 2_300  # more than a chunk, and no multiple of a batch


@pytest.fixture(scope="module")
def matrices():
    rng = np.random.default_rng(0)
    knots = [np.sort(rng.normal(size=count)) for count in (2, 5, 40)]
    x, axes = rng.normal(size=(ROW_COUNT, 3)), np.array([0, 1, 1, 2, 2])
    features = [rng.normal(size=len(knots[axis])) for axis in axes]
    products = rng.integers(0, 6, (30, 3))
    values = [np.interp(x[:, axis], knots[axis], f) for axis, f in zip(axes, features)]
    expected = np.array([np.ones(ROW_COUNT), *values])[products].prod(axis=1).T
    layout = ProductLayout.from_features(axes, features, products)
    return ProductMatrix(layout, KnotGrid(knots).locate_rows(x)), expected


def test_products_equal_those_of_the_explicit_matrix(matrices):
    (matrix, expected), rng = matrices, np.random.default_rng(1)
    right, left = rng.normal(size=(30, 30)), rng.normal(size=(ROW_COUNT, 2))
    pairs = [
        (matrix.toarray(), expected),
        (matrix[5:900:7].toarray(), expected[5:900:7]),
        (matrix @ right[0], expected @ right[0]),
        (matrix @ right, expected @ right),
        (left[:, 0] @ matrix, left[:, 0] @ expected),
        (matrix.rmatvec(sparse.csr_array(left)), expected.T @ left),
        (matrix.compute_row_quadratic_forms(right), np.sum(expected @ right * expected, axis=1)),
    ]
    for actual, reference in pairs:
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-9)


def test_cached_and_extended_gram_matrices_follow_the_weights(matrices):
    matrix, expected = matrices
    first, second = np.random.default_rng(2).random((2, ROW_COUNT))
    for weights in (first, 3 * first, second):
        gram = expected.T * weights @ expected
        np.testing.assert_allclose(matrix.compute_gram(weights), gram, rtol=1e-9, atol=1e-9)
    np.testing.assert_allclose(matrix.extend_gram(gram[:11, :11], second), gram, atol=1e-9)


def test_mismatched_shapes_never_reach_the_compiled_loops(matrices):
    with pytest.raises(ValueError, match=r"coefficients of shape \(30,\), not \(29,\)"):
        matrices[0].matvec(np.ones(29))
    with pytest.raises(ValueError, match="values of shape"):
        matrices[0].rmatvec(np.ones(ROW_COUNT + 1))
    with pytest.raises(ValueError, match=r"x of shape \(4, 1\), not \(4, 2\)"):
        KnotGrid([np.arange(2.0)]).locate_rows(np.ones((4, 2)))
