"""Knots of a plain column are used directly, and those of an expression are found by bisection."""

import numpy as np
import pytest

import shapeform as sf


@pytest.mark.parametrize("term", ["tc({}, smooth=none)", "em({}, smooth=none)", "spline({})"])
def test_a_column_and_its_multiple_give_the_same_constrained_fit(frame, term):
    plain, scaled = (
        sf.fit(f"y ~ {term.format(covariate)} subject to fit <= 7 for a in [2, 4]", frame)
        for covariate in ("a", "2 * a")
    )
    assert plain.state.constraint_costs[0].binds
    np.testing.assert_allclose(plain.fittedvalues, scaled.fittedvalues, atol=1e-6)
