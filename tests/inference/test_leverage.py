"""Absorbed factors have the leverages and robust errors of their dummies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.linalg.absorption import Absorption
from shapeform.program.linear_blocks import FixedEffects


def make_panel():
    rng = np.random.default_rng(0)
    row_index = np.arange(240)
    x, noise = rng.normal(size=(2, 240))
    return pd.DataFrame(
        {
            "firm": row_index % 40,
            "year": rng.permutation(row_index % 12),
            "region": rng.permutation(row_index % 5),
            "cluster": rng.permutation(row_index % 30),
            "is_first": (row_index == 0).astype(float),
            "w": rng.lognormal(0, 2.5, 240),
            "x": x,
            "y": x + noise,
        }
    )


@pytest.mark.parametrize("sizes", [(7,), (5, 30), (40, 50), (30, 4, 35)])
@pytest.mark.parametrize("ridge", [0.0, 0.3])
def test_absorbed_leverage_is_the_hat_diagonal(sizes, ridge, monkeypatch):
    monkeypatch.setattr("shapeform.linalg.design_matrix._CHUNK_ENTRIES", 1)
    monkeypatch.setattr("shapeform.linalg.design_matrix._MIN_CHUNK_ROWS", 8)
    rng = np.random.default_rng(0)
    codes = np.column_stack([rng.permutation(np.arange(150) % size) for size in sizes])
    effects, sqrt_weights = FixedEffects(codes, sizes), rng.lognormal(size=150)
    dummies = effects.indicators.toarray() * sqrt_weights[:, None]
    augmented = np.vstack([dummies, np.sqrt(ridge) * np.eye(sum(sizes))])
    expected = np.diag(augmented @ np.linalg.pinv(augmented, rcond=1e-10))[:150]
    actual = sqrt_weights**2 * Absorption(effects, sqrt_weights, ridge).unit_leverage
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.pairwise
@pytest.mark.parametrize("factors", [["firm", "year"], ["firm", "year", "region"]])
@pytest.mark.parametrize("options", [{"cov_type": "HC1"}, {"cluster": "cluster"}])
@pytest.mark.parametrize("terms", ["x", "x + is_first"])
def test_errors_under_unequal_weights_match_dummies(factors, options, terms):
    data = make_panel()
    formula = f"y ~ {terms} + " + " + ".join(f"C({factor})" for factor in factors)
    absorbed = sf.fit(f"y ~ {terms} | {' + '.join(factors)}", data, "w", **options)
    expected = sf.fit(formula, data, "w", **options).bse[absorbed.bse.index]
    np.testing.assert_allclose(absorbed.bse, expected, rtol=1e-7)
    if terms == "x":
        reference = smf.wls(formula, data, weights=data.w).fit()
        cov_type = options.get("cov_type", "cluster")
        groups = {"groups": data.cluster} if cov_type == "cluster" else {}
        expected_error = reference.get_robustcov_results(cov_type, **groups).bse[-1]
        assert absorbed.bse.x == pytest.approx(expected_error, rel=1e-7)


@pytest.mark.parametrize("terms", ["re(firm) + re(year)", "re(firm) | year"])
def test_leverage_with_random_effects_is_the_hat_diagonal(terms):
    data = make_panel()
    data["y"] += np.sin(data.firm) + np.cos(data.year)
    state = sf.fit(f"y ~ x + {terms}", data, "w").state
    working, inputs = state.unconstrained_model.working, state.sample.inputs
    codes = np.hstack([inputs.effects, inputs.random])
    dummies = [np.eye(column.max() + 1)[column] for column in codes.T]
    columns = np.column_stack([np.ones(240), inputs.linear, *dummies])
    penalties = np.repeat(working.random.penalties, working.random.level_counts)
    penalty_rows = np.eye(columns.shape[1])[-len(penalties) :] * np.sqrt(penalties)[:, None]
    sqrt_weights = np.sqrt(state.unconstrained_model.bound_model.row_weights)
    augmented = np.vstack([columns * sqrt_weights[:, None], penalty_rows])
    expected = np.diag(augmented @ np.linalg.pinv(augmented, rcond=1e-12))[:240]
    np.testing.assert_allclose(state.leverage, expected, atol=1e-7)


@pytest.mark.parametrize(("direction", "sign"), [("increasing", 1), ("decreasing", -1)])
def test_a_sign_constrained_linear_term_has_robust_errors(direction, sign):
    data = make_panel().eval(f"y = {sign} * 3 * x + x * (y - x)")
    result = sf.fit(f"y ~ lin(x, {direction})", data)
    expected = smf.ols("y ~ x", data).fit(cov_type="HC3").bse
    np.testing.assert_allclose(result.bse, expected, rtol=1e-7)
    assert sf.fit(f"y ~ lin(x, {direction}) | firm", data).cov_type == "HC1"
    assert sf.fit("y ~ lin(x)", data).cov_type == "classical"
