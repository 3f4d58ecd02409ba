"""The sandwich estimator and the whitened regression agree with their dense definitions."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.inference.covariance.sandwich import Scores, compute_sandwich
from shapeform.linalg.design_matrix import DenseMatrix


@pytest.mark.parametrize("clustering_count", [0, 1, 2])
def test_sandwich_sums_the_products_of_rows_that_share_a_cluster(clustering_count):
    rng = np.random.default_rng(0)
    clusterings = [rng.permutation(np.arange(200) % 25) for _ in range(clustering_count)]
    first, second, *_ = *clusterings, None, None
    patterns = rng.permutation(np.arange(200) % 60)
    sample = SimpleNamespace(
        pattern_index=patterns, clusters=first, second_clusters=second, cluster_index=first
    )
    multipliers, columns, transform = (rng.normal(size=s) for s in (200, (60, 4), (4, 3)))
    factor = compute_sandwich(Scores(sample, multipliers, DenseMatrix(columns), transform))

    is_dependent = np.eye(200, dtype=bool)
    for clusters in clusterings:
        is_dependent |= clusters[:, None] == clusters
    row_scores = multipliers[:, None] * columns[patterns] @ transform
    np.testing.assert_allclose(factor.T @ factor, row_scores.T @ is_dependent @ row_scores)


def test_residuals_with_random_effects_are_those_of_the_fit():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(3, 1, 120), "g": np.arange(120) % 12})
    data["y"] = 2 * data.x + rng.normal(size=12)[data.g] + rng.normal(size=120)
    result = sf.fit("y ~ x + re(g)", data)
    regression = result.state.unconstrained_model.regression
    residual = regression.residual / np.sqrt(regression.weights)
    expected = result.state.sample.response - result.state.fit.fitted  # in the order of the sample
    np.testing.assert_allclose(residual, expected, atol=1e-6)
