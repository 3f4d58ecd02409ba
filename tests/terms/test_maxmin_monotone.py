"""Monotone maxmin, and the standard errors of a piecewise linear fit."""

from unittest import mock

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import curve_fit, lsq_linear
from scipy.special import expit

import shapeform as sf
from shapeform.terms.maxmin import PlanesBlock


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(-1, 1, (240, 3)), columns=["a", "b", "c"])
    frame["z"] = frame.a + rng.normal(size=240)
    frame["g"] = rng.choice(["p", "q"], 240)
    mean = frame.a + np.sin(4 * frame.a) - np.abs(frame.b + 0.4) + frame.c**2
    frame["y"] = mean + 0.3 * frame.z + 0.2 * rng.normal(size=240)
    frame["count"] = rng.poisson(np.exp(mean))
    frame["yes"] = rng.binomial(1, expit(mean))
    frame["bent"] = frame.a + 3 * (frame.a - 0.2).clip(0) + frame.z + 0.2 * rng.normal(size=240)
    return frame


@pytest.mark.each_choice
@pytest.mark.parametrize(
    ("response", "loss"),
    [
        ("y", "squared"),
        ("y", "quantile(0.3)"),
        ("count", "poisson"),
        ("yes", "binomial"),
        ("exp(y)", "gamma"),
        ("count", "tweedie(1.5)"),
    ],
)
@pytest.mark.parametrize(
    "term", ["a, b, c, K=2, L=2, increasing=[a], decreasing=[b]", "a, pieces=4, increasing"]
)
def test_monotone_on_random_points(data, term, response, loss, monkeypatch):
    # Monotonicity holds at any breakpoints, so their search need not converge.
    monkeypatch.setattr("shapeform.selection.breakpoint_search._MAX_EVALUATIONS", 40)
    res = sf.fit(f"{response} ~ maxmin({term})", data, loss=loss)
    rng = np.random.default_rng(1)
    points = pd.DataFrame(rng.standard_cauchy((20_000, 3)), columns=["a", "b", "c"])
    shifted = points + rng.exponential(0.2, points.shape) * [1, -1, 0]
    increments = (res.predict_terms(shifted) - res.predict_terms(points))[res.terms[0].label]
    assert increments.min() >= -1e-12
    assert increments.max() > 0.1


@pytest.mark.parametrize("loss", ["squared", "quantile(0.5)"])
def test_agrees_with_a_dense_problem_on_its_assignment(data, loss):
    formula = "y ~ maxmin(a, b, K=3, L=2, increasing=[a], decreasing=[b]) + z"
    with mock.patch.object(
        PlanesBlock, "build_function", autospec=True, side_effect=PlanesBlock.build_function
    ) as spy:
        res = sf.fit(formula, data, loss=loss)
    # The table omits the plane assignment of rows at which two planes are equal.
    block, row_indices = spy.call_args.args[0], np.arange(240)
    table, x = res.terms[0].table, np.column_stack([np.ones(240), data.a, data.b])
    whitened = np.column_stack([x[:, 0], (x[:, 1:] - block.center) @ block.whitening])
    active_planes, group_minimizers = block.planes.assign_rows(whitened)
    planes = cp.Variable((3, len(table)))
    plane_values = x @ planes
    active_values = plane_values[row_indices, active_planes]
    constraints = [
        planes[1] >= 0,
        planes[2] <= 0,
        *(plane_values[row_indices, minimizer] <= active_values for minimizer in group_minimizers),
    ]
    for plane, group in enumerate(table.group):
        group_rows = np.flatnonzero(table.group.to_numpy()[active_planes] == group)
        constraints += (
            [plane_values[group_rows, plane] >= active_values[group_rows]]
            if len(group_rows)
            else []
        )
    power = 2 if loss == "squared" else 1
    residual = data.y.to_numpy() - active_values - cp.Variable() * data.z.to_numpy()
    minimum = cp.Problem(cp.Minimize(cp.norm(residual, power)), constraints).solve(cp.CLARABEL)
    assert np.abs(table[["a", "b"]].to_numpy()).min() < 1e-8  # a sign constraint is active
    assert np.linalg.norm(res.resid, power) == pytest.approx(minimum, rel=1e-6)


def test_breakpoints_are_optimized_under_monotonicity(data):
    def compute_ssr(knots):
        segments = data.a.to_numpy()[:, None].clip([-1, *knots], [*knots, 1])
        columns = np.column_stack([segments, np.ones(240), data.z])
        return 2 * lsq_linear(columns, data.y, ([0, 0, 0, -np.inf, -np.inf], np.inf), "bvls").cost

    grid = np.linspace(-0.95, 0.95, 30)
    minimum = min(compute_ssr([lower, upper]) for lower in grid for upper in grid[grid > lower])
    assert sf.fit("y ~ maxmin(a, pieces=3, increasing) + z", data).ssr <= minimum
    assert sf.fit("y ~ maxmin(I(-a), pieces=3, decreasing) + z", data).ssr <= minimum


@pytest.mark.parametrize("term", ["a", "a, pieces=3", "a, K=2, L=2"])
def test_the_wrong_direction_gives_a_constant(data, term):
    res = sf.fit(f"I(a + a**3) ~ maxmin({term}, decreasing)", data)
    assert np.ptp(res.fittedvalues) < 1e-8


def test_errors_are_those_of_nonlinear_least_squares(data):
    data = data[(data.a - 0.2).abs() > 0.08]  # the fit is not differentiable at a knot

    def evaluate_line(_, constant, left_slope, right_slope, knot, z):
        distance = data.a - knot
        return (
            constant
            + left_slope * distance.clip(upper=0)
            + right_slope * distance.clip(0)
            + z * data.z
        )

    estimates, covariance = curve_fit(evaluate_line, None, data.bent, [0, 1, 4, 0.2, 1])
    std_errors = np.sqrt(covariance.diagonal())
    table = sf.fit("bent ~ maxmin(a, pieces=2) + z", data, cov_type="classical").terms[0].table
    np.testing.assert_allclose(table.slope_std_err, std_errors[1:3], rtol=1e-4)
    assert table.to_std_err[0] == pytest.approx(std_errors[3], rel=1e-4)
    assert table.to[0] == pytest.approx(estimates[3], rel=1e-4)


@pytest.mark.parametrize("bound_column", ["to_ci_lower", "to_ci_upper"])
def test_an_interval_ends_where_the_f_test_rejects(data, bound_column):
    res = sf.fit("bent ~ maxmin(a, pieces=2) + z", data, cov_type="classical")
    hinge = (data.a - res.terms[0].table[bound_column][0]).clip(0)
    ssr = np.linalg.lstsq(np.column_stack([np.ones(240), data.a, data.z, hinge]), data.bent)[1][0]
    assert (ssr / res.ssr - 1) * 235 == pytest.approx(stats.f.ppf(0.95, 1, 235), rel=0.02)


def test_errors_by_level_survive_saving(data, tmp_path):
    res = sf.fit("bent ~ maxmin(a, pieces=2, increasing, by=g) + z", data)
    res.save(tmp_path / "model.json")
    table = sf.load(tmp_path / "model.json").terms[0].table
    pd.testing.assert_frame_equal(table, res.terms[0].table)
    assert table.slope_std_err.notna().all()
    assert table.to_std_err.notna().sum() == 2


def test_aliased_slopes_have_no_standard_errors(data):
    table = sf.fit("bent ~ maxmin(a, pieces=2, increasing) + a + z", data).terms[0].table
    assert table[["a", "slope_std_err"]].isna().all(axis=None)
    assert table.to[0] == pytest.approx(0.2, abs=3 * table.to_std_err[0])
