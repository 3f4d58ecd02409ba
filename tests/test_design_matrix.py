"""Every `DesignMatrix` implementation agrees with dense NumPy."""

import numpy as np
import pytest
from scipy import sparse

import shapeform as sf
from shapeform.arrays import to_dense
from shapeform.linalg import design_matrix
from shapeform.linalg.design_matrix import DenseMatrix, IndexedMatrix, SparseMatrix, StackedMatrix
from shapeform.linalg.tensor_operator import TensorOperator
from shapeform.terms import smooth
from shapeform.terms.basis_spec import BasisSpec

ROW_COUNT = 2500


def build_dense(rng):
    array = rng.normal(size=(ROW_COUNT, 9))
    return DenseMatrix(array), array


def build_sparse(rng, density):
    array = sparse.random_array((ROW_COUNT, 40), density=density, format="csr", rng=rng)
    return SparseMatrix(array), array.toarray()


def build_indexed(rng, table):
    codes = rng.integers(table.shape[0] - 1, size=ROW_COUNT)  # the last code is unused
    return IndexedMatrix(design_matrix.as_design_matrix(table), codes), to_dense(table)[codes]


def build_tensor(rng, text):
    first, second = rng.uniform(size=(2, ROW_COUNT))
    columns = {"a": first, "skewed": np.exp(6 * second), "binary": 1.0 * (second > 0.5)}
    columns |= {"timestamp": 1.7e9 + 3e7 * first, "discrete": (5 * second).round()}
    (term,) = sf.parse(f"y ~ {text}").shaped
    x = np.column_stack([columns[node.label] for node in term.covariates])
    (block,) = smooth.build_blocks(BasisSpec(term), x, np.ones(ROW_COUNT), [np.arange(ROW_COUNT)])
    knots = block.get_piecewise_structure().knots
    return TensorOperator(block.basis, knots, x), block.basis(x).toarray()


BUILDERS = {
    "dense": build_dense,
    "sparse_scipy": lambda rng: build_sparse(rng, 0.02),
    "sparse_kernel": lambda rng: build_sparse(rng, 0.2),
    "sparse_blas": lambda rng: build_sparse(rng, 0.5),
    "patterns": lambda rng: build_indexed(rng, rng.normal(size=(30, 5))),
    "indicators": lambda rng: build_indexed(rng, sparse.eye_array(30)),
    "tensor_skewed": lambda rng: build_tensor(rng, "tc(a, skewed)"),
    "tensor_discrete": lambda rng: build_tensor(rng, "em(timestamp, discrete, decreasing)"),
    "tensor_linear": lambda rng: build_tensor(rng, "tc(a; binary)"),
}


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_operations_agree_with_dense_numpy(name, is_stacked, monkeypatch):
    monkeypatch.setattr(design_matrix, "_MIN_NNZ", 10_000)
    monkeypatch.setattr(design_matrix, "_CHUNK_ENTRIES", 1)
    monkeypatch.setattr(design_matrix, "_SPARSE_CHUNK_ROWS", 1000)
    rng = np.random.default_rng(0)
    matrix, dense = BUILDERS[name](rng)
    if is_stacked:
        left = rng.normal(size=(ROW_COUNT, 3))
        matrix, dense = StackedMatrix(left, matrix), np.hstack([left, dense])
    coefficients = rng.normal(size=(dense.shape[1], 4))
    form = coefficients * [1, -1, 1, -1] @ coefficients.T
    weights, rows = rng.random(ROW_COUNT), np.array([7, 2, 2])
    values = rng.normal(size=(ROW_COUNT, 2))
    sparse_values = sparse.random_array((ROW_COUNT, 6), density=0.1, format="csr", rng=rng)
    pairs = [
        (matrix, dense),
        (matrix[5:9], dense[5:9]),
        (matrix[rows], dense[rows]),
        (matrix.matvec(coefficients), dense @ coefficients),
        (matrix @ coefficients[:, 0], dense @ coefficients[:, 0]),
        (matrix.rmatvec(weights), dense.T @ weights),
        (matrix.compute_gram(weights), dense.T * weights @ dense),
        (matrix.compute_row_quadratic_forms(form), (dense @ form * dense).sum(axis=1)),
        (matrix.compute_squared_row_norms(coefficients), ((dense @ coefficients) ** 2).sum(axis=1)),
    ]
    for other in (values, sparse_values):
        transposed = to_dense(other).T
        pairs.append((other.T @ matrix, transposed @ dense))
        pairs.append((matrix.compute_cross_product(other, weights), transposed * weights @ dense))
    assert matrix.shape == dense.shape
    for actual, expected in pairs:
        tolerance = 1e-11 * np.abs(expected).max()
        np.testing.assert_allclose(to_dense(actual), expected, rtol=0, atol=tolerance, strict=True)
