"""Several quantiles, fitted together."""

from itertools import pairwise

import cvxpy as cp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.cli import main
from shapeform.estimation import multi_quantile
from tests.optimality import compute_pinball_loss

QUANTILES = [0.2, 0.45, 0.5, 0.55]
LOSS = "quantile(0.5, 0.2, 0.45, 0.55)"


def simulate_data(size, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(1, 2, (size, 3)), columns=["a", "b", "w"])
    data.loc[:1, ["a", "b"]] = [[1, 1], [2, 2]]
    data["g"] = np.resize(list("pqr"), size)
    return data.assign(y=np.sin(2 * data.a) + data.b + (data.a - 1) * rng.normal(size=size))


DATA = simulate_data(60)
GRID = pd.MultiIndex.from_product(
    [np.linspace(1, 2, 61), np.linspace(1, 2, 61), list("pqr")], names=["a", "b", "g"]
).to_frame(index=False)


@pytest.fixture(scope="module")
def quantiles():
    return sf.fit("y ~ tc(a) + b", DATA, loss=LOSS)


def test_a_linear_model_solves_the_joint_linear_program():
    quantiles = sf.fit("y ~ a + b", DATA, weights="w", offset="w", loss=LOSS)
    beta, q = cp.Variable((3, len(QUANTILES))), np.array([QUANTILES])
    residual = (DATA.y - DATA.w).to_numpy()[:, None] - np.c_[np.ones(60), DATA.a, DATA.b] @ beta
    losses = cp.maximum(cp.multiply(q, residual), cp.multiply(q - 1, residual))
    objective = cp.Minimize(cp.sum(DATA.w.to_numpy() @ losses))
    separations = cp.diff(np.array([[1, 1, 1], [1, 1, 2], [1, 2, 1], [1, 2, 2]]) @ beta, axis=1)
    unconstrained_loss, lower_bound, upper_bound = (
        cp.Problem(objective, rows).solve(cp.CLARABEL, canon_backend="SCIPY")
        for rows in ([], [separations >= 0], [separations >= 1e-4 * DATA.y.std() * 1.5])
    )
    assert unconstrained_loss < lower_bound - 1e-3
    assert (
        lower_bound - 1e-6 <= sum(res.deviance for res in quantiles.values()) <= upper_bound + 1e-6
    )


@pytest.mark.parametrize(
    "terms",
    [
        "tc(a, b)",
        "joint(a, b)",
        "joint(a, b, convex, by=g)",
        "mars(a, knots=5) + b",
        "spline(a, unimodal) + b",
        "spline(log(a), by=g) + b",
        "em(a, knots=5, V=2) + b + re(g)",
        "tc(a, knots=5, smooth=none) + b | g",
    ],
)
def test_the_joint_fit_removes_quantile_crossing(terms):
    separate = (  # lazy, so that fitting stops at the first pair that crosses
        sf.fit(f"y ~ {terms}", DATA, loss=f"quantile({q})").predict(GRID) for q in QUANTILES[::-1]
    )
    assert any((upper - lower).min() < -1e-3 for upper, lower in pairwise(separate))
    quantiles = sf.fit(f"y ~ {terms}", DATA, loss=LOSS)
    assert np.diff(quantiles.predict(GRID)).min() >= 0


def test_every_level_meets_the_conditions():
    formula = "y ~ spline(a) + b subject to fit >= 1.2, coef(b) == 0.5"
    quantiles = sf.fit(formula, DATA, loss=LOSS)
    sums = np.array([res.predict_terms(GRID).sum(axis=1) for res in quantiles.values()])
    assert sums.min() == pytest.approx(1.2, abs=1e-5)
    assert np.diff(sums, axis=0).min() >= 0
    np.testing.assert_allclose([res.params["b"] for res in quantiles.values()], 0.5)


def test_each_level_keeps_its_shape(quantiles):
    curves = quantiles.predict({"a": np.linspace(0, 3, 200), "b": np.ones(200)})
    assert list(curves) == QUANTILES
    assert np.diff(curves, 2, axis=0).max() < 1e-8


def test_noncrossing_quantiles_equal_the_separate_fits():
    quantiles = sf.fit("y ~ b", DATA, loss="quantile(0.1, 0.9)")
    assert quantiles[0.9].params.equals(sf.fit("y ~ b", DATA, loss="quantile(0.9)").params)
    assert len(quantiles.plot().axes) == 2
    plt.close("all")


def test_one_file_stores_every_quantile(quantiles, tmp_path):
    quantiles.save(tmp_path / "many.json")
    loaded = sf.load(tmp_path / "many.json")
    pd.testing.assert_frame_equal(loaded.predict(DATA), quantiles.predict())
    assert str(loaded.summary()) == str(quantiles.summary())
    curves = [line.get_ydata() for line in loaded.plot().axes[0].lines if line.get_ls() == ":"]
    assert len(curves) == len(QUANTILES)
    assert np.diff(curves, axis=0).min() >= 0
    plt.close("all")


def test_coefficients_are_tabulated_and_plotted_with_intervals():
    quantiles = sf.fit("y ~ a", DATA, loss="quantile(0.2, 0.8)")
    assert quantiles.params.loc["a", 0.8] == quantiles[0.8].params["a"]
    assert quantiles.bse.loc["a", 0.2] == quantiles[0.2].bse["a"]
    band = quantiles.plot().axes[1].collections[0].get_paths()[0].vertices[:, 1]
    endpoints = [res.conf_int().loc["a"] for res in quantiles.values()]
    np.testing.assert_allclose(np.unique(band), np.unique(endpoints))
    plt.close("all")


def test_the_summary_keeps_the_notes_and_conditions_of_the_levels():
    data = simulate_data(150)
    data = data.assign(y=data.y + 60 * (data.a - 1.5) ** 2, b=data.b.mask(data.index == 5))
    quantiles = sf.fit("y ~ tc(a) + b subject to coef(b) >= 9", data, loss="quantile(0.4, 0.6)")
    text = " ".join(str(quantiles.summary()).split())
    assert text.count("1 row dropped") == 1
    assert "reject the shape of tc(a)" in text
    assert "coef(b) >= 9 binds yes yes" in text


def test_a_fan_is_solid_only_where_its_group_has_data():
    data = DATA[(DATA.g == "p") | (DATA.g == "q") & (DATA.a < 1.5)]
    quantiles = sf.fit("y ~ tc(a, by=g)", data, loss="quantile(0.2, 0.8)")
    grid, values = quantiles.plot().axes[1].lines[0].get_data()
    assert 1.3 < grid[np.isfinite(values)].max() < 1.6
    plt.close("all")


def test_the_command_line(quantiles, tmp_path, capsys):
    data, model, out = (str(tmp_path / name) for name in ("data.csv", "model.json", "out.csv"))
    DATA.to_csv(data, index=False)
    assert main(["fit", "y ~ tc(a) + b", data, "--loss", LOSS, "--save", model]) == 0
    assert "quantile(0.45)" in capsys.readouterr().out
    assert main(["predict", model, data, "--out", out]) == 0
    table = pd.read_csv(out)
    assert list(table) == [f"y at {q}" for q in QUANTILES]
    np.testing.assert_allclose(table, quantiles.predict(), atol=1e-5)


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ("maxmin(a, b)", "maxmin"),
        ("axial(a, b, smooth=none)", "no fixed columns"),
        ("0 + a", "no intercept"),
        ("tc(a) subject to fit(a=1) == 0", "would meet"),
    ],
)
def test_an_unverifiable_quantile_order_is_an_error(terms, cause):
    with pytest.raises(sf.FormulaError, match=f"order of the quantiles.*{cause}"):
        sf.fit(f"y ~ {terms}", DATA, loss=LOSS)


@pytest.mark.each_choice
@pytest.mark.parametrize("terms", ["a + b", "spline(a) + b", "tc(a, knots=4) + b"])
@pytest.mark.parametrize(
    "limits",
    [
        ("fit >= 0.2", "fit <= 0.2"),
        ("fit(a=1.5, b=1.5) >= 0.2", "fit(a=1.5, b=1.5) <= 0.2"),
        ("fit >= 0.2", "fit(a=1.3) <= 0.2"),
    ],
)
def test_conditions_that_make_the_levels_meet_are_named(monkeypatch, terms, limits):
    monkeypatch.setattr(
        multi_quantile, "_MAX_ITER", 5
    )  # the cuts would converge to a point in every iteration
    formula = f"y ~ {terms} subject to coef(b) <= 0.1, {', '.join(limits)}"
    with pytest.raises(sf.FormulaError) as caught:
        sf.fit(formula, DATA, loss="quantile(0.3, 0.7)")
    assert str(caught.value).startswith(f"{' and '.join(limits)} would make the quantiles meet")


def test_bad_levels(quantiles):
    with pytest.raises(sf.ConfigError, match="twice"):
        sf.fit("y ~ a", DATA, loss="quantile(0.5, 0.5)")
    with pytest.raises(sf.ConfigError, match="between 0 and 1"):
        sf.fit("y ~ a", DATA, loss="quantile(0.5, 1)")
    with pytest.raises(sf.ConfigError, match="several quantiles"):
        sf.Model("y ~ a", DATA, loss=LOSS)
    with pytest.raises(KeyError, match="the levels are"):
        quantiles[0.3]


def test_a_noncrossing_quantile_keeps_its_penalized_fit():
    data = simulate_data(300).assign(y=lambda d: d.y + np.random.default_rng(1).normal(size=300))
    quantiles = sf.fit("y ~ tc(a)", data, loss="quantile(0.1, 0.8, 0.81)")
    separate = {q: sf.fit("y ~ tc(a)", data, loss=f"quantile({q})").predict() for q in quantiles}
    assert (separate[0.8] > separate[0.81]).any()
    np.testing.assert_allclose(quantiles[0.1].predict(), separate[0.1], atol=1e-4)


def test_an_unsmoothed_term_with_a_knot_at_every_row_is_certified():
    quantiles = sf.fit("y ~ tc(a, smooth=none)", DATA, loss=LOSS)
    # Parallel lines are feasible, so their total loss is an upper bound.
    slope = np.polyfit(DATA.a, DATA.y, 1)[0]
    detrended = DATA.y - slope * DATA.a
    bound = sum(compute_pinball_loss(detrended - detrended.quantile(q), q) for q in QUANTILES)
    assert sum(compute_pinball_loss(DATA.y - quantiles[q].predict(), q) for q in QUANTILES) < bound
    assert np.diff(quantiles.predict(GRID)).min() > 0


def test_steps_with_many_crossings_are_separated_in_few_iterations(monkeypatch):
    monkeypatch.setattr(multi_quantile, "_MAX_ITER", 10)
    data = simulate_data(100).assign(y=lambda d: d.a + 1e-3 * d.y)
    quantiles = sf.fit("y ~ em(a, smooth=none)", data, loss="quantile(0.45, 0.5)")
    assert np.diff(quantiles.predict(GRID)).min() > 0


def test_a_condition_binds_where_the_joint_fit_meets_it():
    formula = "y ~ a + b subject to fit >= 0.8"
    corners = {"a": [1, 1, 2, 2], "b": [1, 2, 1, 2]}
    quantiles = sf.fit(formula, DATA, loss=LOSS)
    is_active = [
        res.predict_terms(corners).sum(axis=1).min() < 0.8 + 1e-6 for res in quantiles.values()
    ]
    separate = [
        sf.fit(formula, DATA, loss=f"quantile({q})").state.constraint_costs[0].binds
        for q in QUANTILES
    ]
    costs = [res.state.constraint_costs[0] for res in quantiles.values()]
    assert [cost.binds for cost in costs] == is_active != separate
    assert [np.isnan(cost.rise) for cost in costs] == is_active


def test_a_tuned_path_shows_the_bound_of_the_joint_fit(tmp_path):
    formula = "y ~ mars(a, knots=5) + b"
    sf.fit(formula, DATA, loss="quantile(0.45, 0.5)").save(tmp_path / "many.json")
    joint = sf.load(tmp_path / "many.json")[0.5]
    term, separate = joint.terms[0], sf.fit(formula, DATA, loss=joint.loss).terms[0]
    assert (separate.path.share > 0).sum() > 1
    assert term.path.V[term.path.share > 0].item() == pytest.approx(
        separate.path.V @ separate.path.share
    )
    assert joint.plot(kind="path").axes
    plt.close("all")
