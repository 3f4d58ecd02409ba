"""Absorption of factors with slopes agrees with the dense mixed model equations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, sparse

from shapeform.linalg.absorption import Absorption
from shapeform.linalg.factor_codes import FactorCodes


@pytest.mark.parametrize("to_matrix", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("level_counts", "widths"),
    [((9,), (3,)), ((4, 9), (2, 3)), ((30, 4), (1, 2)), ((40, 25, 3), (2, 1, 2))],
)
def test_block_absorption_matches_dense_equations(level_counts, widths, to_matrix):
    rng = np.random.default_rng(0)
    codes = np.repeat(rng.integers(level_counts, size=(90, len(widths))), widths, axis=1)
    counts = tuple(np.repeat(level_counts, widths).tolist())
    effects = FactorCodes(codes, counts, values=1 + rng.normal(size=codes.shape), widths=widths)
    sqrt_weights, columns = rng.lognormal(size=90), rng.normal(size=(90, 3))
    ridge = np.repeat(rng.lognormal(size=len(counts)), counts)
    absorption = Absorption(effects, sqrt_weights, ridge)

    dummies = effects.indicators.toarray() * sqrt_weights[:, None]
    weighted = columns * sqrt_weights[:, None]
    solution = np.linalg.solve(dummies.T @ dummies + np.diag(ridge), dummies.T)
    hat = dummies @ solution
    assert_allclose(absorption.estimate_effects(columns[:, 0]), solution @ weighted[:, 0])
    assert_allclose(absorption.unit_leverage * sqrt_weights**2, hat.diagonal())
    log_determinant = np.linalg.slogdet(np.eye(90) + dummies / ridge @ dummies.T)[1]
    assert absorption.compute_log_determinant() == pytest.approx(log_determinant)
    sums = to_matrix(absorption.compute_cross_product(columns))
    assert_allclose(absorption.compute_explained_gram(sums), weighted.T @ hat @ weighted)

    joint = np.hstack([dummies, weighted])
    inverse = np.linalg.inv(joint.T @ joint + np.diag(np.pad(ridge, (0, 3))))
    factor, variances = linalg.cholesky(inverse[-3:, -3:]).T, inverse.diagonal()[:-3]
    assert_allclose(absorption.compute_variances(sums, factor), variances)
    traces = list(map(np.sum, effects.split_by_factor(1 - ridge * variances)))
    assert_allclose(absorption.compute_traces(sums, factor), traces)
    for block, width in zip(effects.blocks, widths):
        indices = np.arange(len(ridge))[effects.get_variables(block)].reshape(width, -1).T
        expected = inverse[indices[:, :, None], indices[:, None]]
        assert_allclose(absorption.compute_covariances(sums, factor, block), expected, atol=1e-12)
