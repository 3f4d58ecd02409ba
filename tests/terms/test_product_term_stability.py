"""Product terms on responses that make the selection of columns numerically unstable."""

from functools import partial

import numpy as np
import pandas as pd

import shapeform as sf
from shapeform.linalg.penalized_least_squares import PenalizedLeastSquares
from shapeform.selection.products.gram import solve_with_jitter


def test_gamma_fit_recovers_a_mean_that_spans_orders_of_magnitude():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(800, 5)), columns=list("abcde"))
    eta = 3 * data.a + 0.5 * data.b
    data["y"] = np.exp(eta) * rng.gamma(25, 1 / 25, len(data))
    res = sf.fit("y ~ spline(.)", data, loss="gamma")
    errors = res.predict(data, scale="link") - eta
    assert np.sqrt(np.mean(errors**2)) < 0.06  # the noise has the standard deviation 0.2


def test_jitter_exceeds_the_summed_rounding_errors_of_collinear_columns():
    signs = np.resize([1.0, -1.0], 200)
    gram = np.ones((200, 200)) - 2e-7 * np.outer(signs, signs)  # has the eigenvalue -4e-5
    factor_gram = partial(PenalizedLeastSquares.from_gram, gram, np.zeros(200))
    solution = solve_with_jitter(factor_gram, gram, np.float32).solve(np.ones(200))
    np.testing.assert_allclose(solution, 1 / 200, rtol=1e-4)
