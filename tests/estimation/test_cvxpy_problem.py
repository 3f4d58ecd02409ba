"""The CVXPY problem has the fit's coefficients and terms, and restricting it equals an offset."""

import cvxpy as cp
import numpy as np
import pytest

import shapeform as sf
from shapeform.errors import ConfigError
from tests.solvers.test_losses import LOSSES, simulate_response


def solve_restricted(problem, constraint):
    restricted = cp.Problem(problem.objective, [*problem.constraints, constraint])
    restricted.solve("CLARABEL")
    return restricted


@pytest.mark.parametrize(
    "terms",
    [
        "a + I(a**2) + b + g",
        "0 + a + b",
        "tc(a, c) + lin(b, increasing)",
        "tc(a, increasing, by=g) + b | k + h",
        "tc(a, V=cv) + b",
        "axial(a, c) + b",
        "maxmin(a, pieces=2) + b",
    ],
)
def test_the_variables_are_the_fit(frame, terms):
    model = sf.Model(f"y ~ {terms}", frame, weights="w", offset="c")
    res, problem = model.fit(), model.to_cvxpy()
    problem.solve("CLARABEL")
    for name, value in res.params.items():
        assert problem.var_dict[name].value == pytest.approx(value, abs=1e-4)
    actual, expected = model.from_cvxpy(problem), res.predict_terms()
    assert list(actual) == list(expected)
    assert actual.index.equals(expected.index)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.pairwise(loss=lambda loss: loss == "squared")
@pytest.mark.parametrize("loss", ["squared", *LOSSES])
@pytest.mark.parametrize("terms", ["a + h", "tc(a, c, increasing, V=3) + h | g"])
def test_a_binding_constraint_is_an_offset(frame, terms, loss):
    data = frame.assign(
        y=simulate_response(loss, frame.y - frame.y.mean(), interior=True), o=-frame.b / 2
    )
    model = sf.Model(f"y ~ b + {terms}", data, weights="w", loss=loss)
    problem = model.to_cvxpy()
    problem.solve("CLARABEL")
    b = problem.var_dict["b"]
    assert b.value == pytest.approx(model.fit().params.b, abs=1e-4)
    linear = model.from_cvxpy(solve_restricted(problem, b <= -0.5)).sum(axis=1)
    expected = sf.fit(f"y ~ {terms}", data, weights="w", offset="o", loss=loss)
    assert b.value == pytest.approx(-0.5)
    np.testing.assert_allclose(linear, expected.predict(scale="link"), atol=1e-4)


def test_a_zero_intercept_is_none(frame):
    model = sf.Model("k ~ a + b", frame, loss="poisson")
    problem = model.to_cvxpy()
    terms = model.from_cvxpy(solve_restricted(problem, problem.var_dict["Intercept"] == 0))
    expected = sf.fit("k ~ 0 + a + b", frame, loss="poisson").predict(scale="link")
    np.testing.assert_allclose(terms.sum(axis=1), expected, atol=1e-6)


def test_an_unsolved_problem_is_rejected(frame):
    model = sf.Model("y ~ tc(a) + b", frame)
    assert set(model.to_cvxpy().var_dict) == {"Intercept", "tc(a)", "b"}
    with pytest.raises(ConfigError, match="no solution"):
        model.from_cvxpy(model.to_cvxpy())
