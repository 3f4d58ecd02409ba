"""unimodal, ushaped and sigmoid, against a dense CVXPY problem for every candidate."""

from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.selection import mode_search
from shapeform.terms import parse
from tests import reference, spline_reference
from tests.solvers.test_losses import LOSSES, build_deviance, simulate_response
from tests.terms.test_smooth import get_blocks

# The order of the derivative that changes sign, and its initial sign.
SHAPES = {
    "unimodal": (1, 1),
    "ushaped": (1, -1),
    "sigmoid": (2, 1),
    "sigmoid, decreasing": (2, -1),
}


def make_data(loss="squared", n=120):
    """Sinusoids with a different phase per group, so that the objective has several local optima."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"x": rng.uniform(0, 1, n), "g": rng.integers(0, 2, n)})
    data["t"], data["h"] = data.x + rng.normal(0, 0.3, n), rng.integers(0, 8, n)
    mean = np.sin(11 * data.x + data.g) + 0.5 * data.t
    noisy = mean + rng.normal(0, 0.2, n)
    return data.assign(
        y=noisy if loss == "squared" else simulate_response(loss, mean, interior=True)
    )


def build_derivative_matrix(block, order):
    """Map a block's variables to the B-spline coefficients of a derivative, using SciPy."""
    (marginal,) = block.basis.components[0].marginals
    spline = spline_reference.build_bsplines(marginal.knots, marginal.degree).derivative(order)
    matrix = spline.c[: len(marginal) - order] @ block.prior.transform
    return matrix / np.abs(matrix).max(axis=1, keepdims=True)


def solve_dense_problem(model, data, shape, loss, levels):
    order, sign = SHAPES[shape]
    u, fit, penalty = (
        reference.scale_to_unit(data[["x"]].to_numpy()),
        cp.Variable() * data.t.to_numpy(),
        0,
    )
    constraints, signs = [], []
    for block, level_mask in zip(get_blocks(model), levels, strict=True):
        b, derivative_matrix = (
            cp.Variable(len(block.penalties)),
            build_derivative_matrix(block, order),
        )
        fit += cp.multiply(
            1.0 * level_mask, cp.Variable() + spline_reference.build_columns(block, u) @ b
        )
        penalty += cp.sum_squares(cp.multiply(np.sqrt(block.penalties), b))
        signs.append(cp.Parameter(len(derivative_matrix)))
        constraints.append(cp.multiply(signs[-1], derivative_matrix @ b) >= 0)
        constraints += [sign * build_derivative_matrix(block, 1) @ b >= 0] * (order == 2)
    total = build_deviance(loss, data.y.to_numpy(), fit) + penalty
    problem, solutions = cp.Problem(cp.Minimize(total), constraints), []
    for candidates in product(*(range(parameter.size + 1) for parameter in signs)):
        for parameter, candidate in zip(signs, candidates):
            parameter.value = np.where(np.arange(parameter.size) < candidate, sign, -sign)
        problem.solve(cp.CLARABEL, max_step_fraction=0.7, tol_gap_abs=1e-9, tol_gap_rel=1e-9)
        solutions.append((problem.value, fit.value))
    return min(solutions, key=lambda pair: pair[0])[1]


def assert_shape(res, data, shape):
    order, sign = SHAPES[shape]
    grid = np.linspace(-1, 2, 1501)
    for level in (0, 1):
        values = res.predict(data.iloc[[0] * len(grid)].assign(x=grid, g=level), scale="link")
        differences = sign * np.diff(values, order)
        signs = np.sign(differences[np.abs(differences) > 1e-9])
        assert (np.diff(signs) <= 0).all()
        assert order == 1 or (sign * np.diff(values) > -1e-9).all()


@pytest.mark.pairwise(loss=lambda loss: loss == "squared")
@pytest.mark.parametrize("loss", ["squared", *LOSSES])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_fit_is_the_best_of_all_candidates(shape, loss):
    data = make_data(loss)
    model = sf.Model(f"y ~ spline(x, {shape}, knots=6) + t", data, loss=loss)
    res = model.fit()
    assert res.certificate.status == "optimal"
    expected = solve_dense_problem(model, data, shape, loss, [np.ones(len(data))])
    np.testing.assert_allclose(res.predict(scale="link"), expected, atol=2e-4)
    assert_shape(res, data, shape)


@pytest.mark.parametrize("shape", SHAPES)
def test_levels_get_the_best_of_all_combinations(shape):
    data = make_data()
    model = sf.Model(f"y ~ spline(x, {shape}, knots=5, by=g) + t", data)
    expected = solve_dense_problem(model, data, shape, "squared", np.eye(2)[data.g].T)
    np.testing.assert_allclose(model.fit().predict(), expected, atol=2e-4)


def test_each_level_has_a_separate_mode():
    data = make_data(n=400)
    data["y"] = np.exp(-30 * (data.x - 0.3 - 0.4 * data.g) ** 2) + 0.02 * data.y.to_numpy()[::-1]
    res, grid = sf.fit("y ~ spline(x, unimodal, by=g)", data), np.linspace(0, 1, 201)
    peaks = [grid[np.argmax(res.predict({"x": grid, "g": [g] * 201}))] for g in (0, 1)]
    np.testing.assert_allclose(peaks, [0.3, 0.7], atol=0.02)


def test_a_truncated_search_is_reported_and_keeps_the_shape(monkeypatch):
    monkeypatch.setattr(mode_search, "_MAX_JOINT_FITS", 0)
    res = sf.fit("y ~ spline(x, unimodal, by=g) + t", make_data())
    assert res.certificate.status == "optimal for these turning points"
    assert_shape(res, make_data(), "unimodal")


@pytest.mark.parametrize(
    "other_terms",
    [
        "| h",
        "+ re(h)",
        "+ tc(t, V=[1, 5], knots=3)",
        "+ spline(t, sigmoid)",
        "+ maxmin(t, K=1, L=2)",
    ],
)
def test_the_shape_holds_with_other_terms_and_after_loading(other_terms, tmp_path):
    data = make_data()
    res = sf.fit(f"y ~ spline(x, unimodal, knots=5, by=g) {other_terms}", data)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.predict(data), res.predict(data), atol=1e-12)
    assert_shape(loaded, data, "unimodal")


def test_an_inactive_shape_constraint_preserves_the_fit():
    data = make_data()
    data["y"] = 0.01 * data.y - (data.x - 0.5) ** 2
    unconstrained, shaped = (sf.fit(f"y ~ spline(x{flag})", data) for flag in ("", ", unimodal"))
    np.testing.assert_allclose(shaped.predict(), unconstrained.predict(), atol=1e-7)


def test_a_column_may_have_the_name_of_a_shape():
    graph = parse("y ~ spline(`sigmoid`, sigmoid) + tc(unimodal)")
    assert [(t.x[0].name, t.mode_shape) for t in graph.terms] == [
        ("sigmoid", "sigmoid"),
        ("unimodal", None),
    ]
    assert parse(graph.text) == graph


@pytest.mark.parametrize(
    ("rhs", "message", "underlined"),
    [
        ("spline(x, t, unimodal)", "one covariate", "unimodal"),
        ("spline(x, unimodal=[x])", "takes no value", "unimodal=[x]"),
        ("spline(x, unimodal, ushaped)", "either unimodal or ushaped", "ushaped"),
        ("spline(x, increasing, ushaped)", "either ushaped or increasing", "increasing"),
        ("spline(x, sigmoid, concave)", "either sigmoid or concave", "concave"),
        ("tc(x, unimodal)", "belongs to spline", "unimodal"),
        ("spline(x, unimodal) + x", "cancels the unimodal shape", "spline(x, unimodal)"),
    ],
)
def test_misuse_is_underlined(rhs, message, underlined):
    with pytest.raises(sf.ShapeformError, match=message) as caught:
        sf.fit(f"y ~ {rhs}", make_data())
    *_, formula, marks = str(caught.value).splitlines()
    assert formula[marks.index("^") : len(marks)] == underlined


def test_constraints_that_exclude_the_best_mode_remain_feasible():
    """If the mode of a is at its unconstrained optimum, the upper bound, b must be U-shaped."""
    rng = np.random.default_rng(0)
    a, b = rng.uniform(0, 1, (2, 100))
    data = {"a": a, "b": b, "y": 3 * a + 16 * (b - 0.5) ** 2 + 0.1 * rng.normal(size=100)}
    res = sf.fit(
        "y ~ spline(a, unimodal, knots=4) + spline(b, unimodal, knots=4) subject to "
        "fit(a=0.1, b=0.1) >= fit(a=0.9, b=0.5) + 0.1, fit(a=0.1, b=0.9) >= fit(a=0.9, b=0.5) + 0.1",
        data,
    )
    *ends, middle = res.predict({"a": [0.1, 0.1, 0.9], "b": [0.1, 0.9, 0.5]})
    assert min(ends) - middle == pytest.approx(0.1, abs=1e-6)
    assert res.certificate.status == "optimal"
