"""Breakpoints under a loss or conditions, against grid searches that use SciPy and statsmodels."""

from itertools import combinations

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import linprog, lsq_linear

import shapeform as sf

GRID = np.linspace(0.5, 9.5, 91)[:, None]


@pytest.fixture(autouse=True)
def reduced_search_budget(monkeypatch):
    """The smallest budget that keeps the default grid size for two breakpoints."""
    monkeypatch.setattr("shapeform.selection.breakpoint_search._MAX_EVALUATIONS", 256)


def simulate_line(knots=(0, 6, 10), values=(0, 3, 19), seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, 100)
    return {"x": x, "y": np.interp(x, knots, values) + rng.normal(size=100)}


def build_design(x, breakpoints):
    """An intercept column, then one column per segment whose coefficient is its slope."""
    edges = np.array([-np.inf, *breakpoints, np.inf])
    return np.column_stack([np.ones(len(x)), x[:, None].clip(edges[:-1], edges[1:])])


def compute_bounded_ssr(x, y, breakpoints, lower, upper):
    bounds = np.append(-np.inf, lower), np.append(np.inf, upper)
    return 2 * lsq_linear(build_design(x, breakpoints), y, bounds, method="bvls").cost


def compute_flat_ssr(x, y, breakpoints, start, stop):
    """The segments that overlap the interval from ``start`` to ``stop`` have slope zero."""
    edges = np.array([-np.inf, *breakpoints, np.inf])
    is_flat = (edges[:-1] < stop) & (edges[1:] > start)
    design = build_design(x, breakpoints)[:, np.append(True, ~is_flat)]
    return np.sum((y - design @ np.linalg.lstsq(design, y)[0]) ** 2)


def compute_pinball_loss(x, y, breakpoints, tau):
    """The optimum of the dual linear program of quantile regression."""
    design = build_design(x, breakpoints)
    return -linprog(-y, A_eq=design.T, b_eq=np.zeros(design.shape[1]), bounds=(tau - 1, tau)).fun


def assert_matches_grid(objective, grid_objectives):
    """A continuous search can beat the grid, but only by the grid's discretization error."""
    assert 0.99 * min(grid_objectives) <= objective <= min(grid_objectives) * (1 + 1e-6)


@pytest.mark.parametrize("seed", [0, 1])
def test_slope_bounds_move_the_breakpoint(seed):
    data = simulate_line(seed=seed)
    result = sf.fit("y ~ maxmin(x, pieces=2) subject to 0 <= slope(x) <= 3", data)
    expected = [compute_bounded_ssr(*data.values(), point, [0, 0], [3, 3]) for point in GRID]
    assert_matches_grid(result.ssr, expected)
    assert result.terms[0].table.x.between(0, 3 + 1e-7).all()


def test_flat_first_segment_matches_grid_search_and_survives_saving(tmp_path):
    data = simulate_line()
    result = sf.fit("y ~ maxmin(x, pieces=2) subject to slope(x) == 0 for x in [0, 1]", data)
    assert_matches_grid(result.ssr, [compute_flat_ssr(*data.values(), p, 0, 1) for p in GRID])
    assert np.ptp(result.predict({"x": np.linspace(0, 1, 9)})) < 1e-9
    result.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert loaded.certificate.given == ("breakpoints",)
    np.testing.assert_allclose(loaded.predict(data), result.fittedvalues, atol=1e-9)


def test_breakpoints_equal_the_endpoints_of_a_flat_interval():
    data = simulate_line((0, 10), (20, 0))
    formula = "y ~ maxmin(x, pieces=3, decreasing) subject to slope(x) == 0 for x in [4, 6]"
    result = sf.fit(formula, data)
    pairs = combinations(np.arange(1, 20) / 2, 2)
    assert_matches_grid(result.ssr, [compute_flat_ssr(*data.values(), p, 4, 6) for p in pairs])
    np.testing.assert_allclose(result.terms[0].table["to"][:2], [4, 6])
    assert result.df_model == pytest.approx(4)  # two slopes and two breakpoints


@pytest.mark.parametrize("tau", [0.5, 0.9])
def test_quantile_breakpoint_matches_grid_search(tau):
    x, y = simulate_line(values=(0, 3, 9)).values()
    y[np.argsort(x)[:4]] += 25  # outliers that attract the least squares breakpoint
    result = sf.fit("y ~ maxmin(x, pieces=2)", {"x": x, "y": y}, loss=f"quantile({tau})")
    coarse_grid = np.sort(x)[1:-1]
    index = np.argmin([compute_pinball_loss(x, y, [point], tau) for point in coarse_grid])
    fine_grid = np.linspace(*np.sort(x)[[index, index + 2]], 41)[:, None]
    assert_matches_grid(result.deviance, [compute_pinball_loss(x, y, p, tau) for p in fine_grid])


def test_poisson_breakpoint_matches_grid_search():
    x = simulate_line()["x"]
    y = np.random.default_rng(1).poisson(np.exp(np.interp(x, [0, 3, 10], [2, -1, 3])))
    result = sf.fit("y ~ maxmin(x, pieces=2)", {"x": x, "y": y}, loss="poisson")
    models = (sm.GLM(y, build_design(x, point), sm.families.Poisson()) for point in GRID)
    assert_matches_grid(result.deviance, [model.fit().deviance for model in models])


def test_each_level_has_a_separate_constrained_breakpoint():
    levels = [simulate_line(), simulate_line((0, 3, 10), (0, 14, 16), seed=1)]
    data = {name: np.concatenate([level[name] for level in levels]) for name in "xy"}
    data["g"] = np.repeat(["a", "b"], 100)
    result = sf.fit("y ~ maxmin(x, pieces=2, by=g) subject to slope(x) <= 3", data)
    expected = sum(
        min(compute_bounded_ssr(*level.values(), p, [-np.inf] * 2, [3, 3]) for p in GRID)
        for level in levels
    )
    assert_matches_grid(result.ssr, [expected])


def test_condition_that_only_moves_the_breakpoint_is_reported_as_binding():
    x = np.linspace(0, 10, 101)
    y = np.abs(x - 4) + 0.01 * np.cos(40 * x)
    y[-2:] += [12, 24]  # the unconstrained breakpoint is at these outliers
    formula = "y ~ maxmin(x, pieces=2) subject to slope(x) <= 2.5"
    assert sf.fit("y ~ maxmin(x, pieces=2)", {"x": x, "y": y}).terms[0].table.x.max() > 2.5
    result = sf.fit(formula, {"x": x, "y": y})
    assert result.terms[0].table.x.max() < 2.4
    assert result.state.constraint_costs[0].binds


def test_partial_slope_range_requires_pieces():
    with pytest.raises(sf.FormulaError, match="Give pieces="):
        sf.fit("y ~ maxmin(x) subject to slope(x) == 0 for x in [0, 1]", simulate_line())
