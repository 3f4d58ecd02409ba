import numpy as np
import pytest

from shapeform.linalg.absorption import Absorption
from shapeform.linalg.residualizer import compute_thin_qr
from shapeform.program.linear_blocks import FixedEffects


@pytest.mark.parametrize("shape", [(200, 40), (40, 60), (50, 3), (50, 0)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_thin_qr_factors_a_matrix_with_dependent_columns(shape, order):
    matrix = np.random.default_rng(0).normal(size=shape)
    matrix[:, 2:3] = matrix[:, :1]
    basis, r_factor = compute_thin_qr(matrix.copy(order))
    np.testing.assert_allclose(basis @ r_factor, matrix, atol=1e-13)
    np.testing.assert_allclose(basis.T @ basis, np.eye(min(shape)), atol=1e-13)
    assert not np.tril(r_factor, -1).any()


@pytest.mark.parametrize("sizes", [(1_500, 1_500), (10_000, 20), (50_000, 300, 20)])
def test_rounding_error_does_not_increase_the_absorbed_rank(sizes):
    """In a connected panel every factor but the first has one redundant level."""
    rng, row_count = np.random.default_rng(0), 1_000_000
    codes = np.column_stack([rng.permutation(row_count) % size for size in sizes])
    absorption = Absorption(FixedEffects(codes, sizes), np.full(row_count, row_count**-0.5))
    assert absorption.rank == sum(sizes) - len(sizes) + 1
