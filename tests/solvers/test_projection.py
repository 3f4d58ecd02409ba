"""Projection onto a cone whose constraints are generated, against SciPy's NNLS on all of them."""

import numpy as np
import pytest
from scipy.optimize import nnls

from shapeform.solvers.qp.projection import ConeProjection


@pytest.mark.parametrize("constraint_count", [5, 300])
def test_warm_started_projections_equal_nnls(constraint_count):
    rng = np.random.default_rng(0)
    factor = np.triu(rng.normal(size=(20, 20))) + 5 * np.eye(20)
    cuts = rng.normal(0.5, 1, (constraint_count, 20))
    cuts = np.vstack([cuts, cuts[:2], cuts[0] + cuts[1]])  # dependent constraints
    projection = ConeProjection(factor, lambda x: cuts[np.argsort(cuts @ x)[:4]])
    for target in rng.normal(size=(4, 20)):
        expected = target + nnls((cuts @ factor).T, -target)[0] @ cuts @ factor
        np.testing.assert_allclose(projection.project(target, 1e-11), expected, atol=1e-8)
