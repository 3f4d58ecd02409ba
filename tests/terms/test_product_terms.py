"""The fit of a term with many covariates or with factors."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.selection.smoothing import get_smooth_blocks


def make_table(row_count, seed=0, noise=0.3):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.random((row_count, 5)), columns=list("abcde"))
    data["g"] = rng.choice(list("pqrs"), row_count)
    truth = (
        data.a * (1 + 2 * (data.g == "q")) + np.maximum(data.b, data.c) + 0.1 * np.sin(9 * data.d)
    )
    return data.assign(y=truth + noise * rng.normal(size=row_count)), truth


@pytest.mark.parametrize("loss", ["squared", "poisson"])
def test_cutting_planes_reach_the_optimum_under_all_constraints(loss):
    data, truth = make_table(300)
    if loss == "poisson":
        data["y"] = np.random.default_rng(1).poisson(np.exp(truth))
    formula = "y ~ spline(a, b, d, g, increasing=[a, d], convex=[b], interactions=[a:g, a:b, d:g])"
    res = sf.fit(formula, data, loss=loss)
    model = res.state.fit.smooth.model
    (block,) = get_smooth_blocks(model).values()
    basis, coefficients, constraints = block.basis, cp.Variable(block.basis.size), []
    for axis, order in ((0, 1), (2, 1), (1, 2)):
        slopes = (
            np.diff(np.eye(len(basis.knots[axis])), axis=0) / np.diff(basis.knots[axis])[:, None]
        )
        operator, bound = np.diff(slopes, order - 1, axis=0), 0
        for component, span in zip(basis.components, basis.spans):
            if axis in component.axes:
                factors = basis.get_factors(component)
                differences = operator @ factors.pop(component.axes.index(axis))
                (partner,) = factors or [np.ones((1, len(component)))]
                bound += cp.min(differences @ cp.diag(coefficients[span]) @ partner.T, axis=1)
        constraints.append(bound >= 0)
    eta, y = basis(model.sample.inputs.covariates[0]) @ coefficients, model.sample.response
    deviance = (
        cp.sum_squares(y - eta) if loss == "squared" else 2 * cp.sum(cp.exp(eta)) - 2 * y @ eta
    )
    objective = deviance + block.penalties @ cp.square(coefficients[1:])
    cp.Problem(cp.Minimize(objective), constraints).solve(cp.CLARABEL)
    assert len(res.state.fit.active[0].duals)
    np.testing.assert_allclose(res.state.fit.fitted, eta.value, atol=1e-4)


def test_shapes_hold_everywhere_and_at_unseen_levels():
    formula = "y ~ spline(., increasing=[a, b, d], decreasing=[e], convex=[c])"
    res, rng = sf.fit(formula, make_table(1_500)[0]), np.random.default_rng(2)
    points = pd.DataFrame(rng.uniform(-0.5, 1.5, (20_000, 5)), columns=list("abcde"))
    points["g"], steps = rng.choice(list("pqrsz"), len(points)), rng.exponential(0.2, len(points))

    def predict_shifted(name, multiple):
        return res.predict(points.assign(**{name: points[name] + multiple * steps}))

    base = res.predict(points)
    for name, sign in {"a": 1, "b": 1, "d": 1, "e": -1}.items():
        assert (predict_shifted(name, sign) - base).min() > -1e-9
    assert (predict_shifted("c", 1) + predict_shifted("c", -1) - 2 * base).min() > -1e-8


def test_degenerate_columns_barely_change_a_separable_fit():
    data, truth = make_table(800)
    data["y"] = np.random.default_rng(3).logistic(size=800) < 2 * (truth - truth.mean())
    messy = data.assign(constant=1.0, copy=data.a, flag=data.index == data.y.idxmax(), text="x")
    clean = sf.fit("y ~ spline(.)", data, loss="binomial")
    res = sf.fit("y ~ spline(a, b, c, d, e, g, constant, copy, flag, text)", messy, loss="binomial")
    assert np.abs(res.fittedvalues - clean.fittedvalues).mean() < 0.02
    parts = res.predict_terms(messy, by="covariate")
    np.testing.assert_allclose(parts["a"], parts["copy"], atol=0.05)
    assert np.ptp(parts["flag"]) < 1


def test_fit_is_invariant_to_units_and_row_order():
    data, formula = make_table(600)[0], "y ~ spline(., increasing=[a, b])"
    changed = data.assign(a=1e4 * data.a - 7, d=data.d / 1e3, y=50 * data.y + 3)[::-1]
    expected = 50 * sf.fit(formula, data).fittedvalues + 3
    np.testing.assert_allclose(sf.fit(formula, changed).fittedvalues[::-1], expected, atol=0.05)


def test_a_weak_curve_is_found_once_interactions_have_lowered_the_noise():
    data, _ = make_table(1_500)
    data["y"] = 20 * (data.a - 0.5) * (data.b - 0.5) + 0.03 * np.sin(9 * data.d)
    data["y"] += 0.01 * np.random.default_rng(4).normal(size=len(data))
    curve = sf.fit("y ~ spline(.)", data).predict_terms(data, by="covariate")["d"]
    assert np.std(curve - 0.03 * np.sin(9 * data.d)) < 0.005


def test_a_spike_at_zero_causes_no_jump():
    (data, _), rng = make_table(3_000), np.random.default_rng(5)
    data["share"] = np.where(rng.random(3_000) < 0.03, rng.random(3_000), rng.random(3_000) < 0.2)
    data["y"] += data.share
    res, row = sf.fit("y ~ spline(.)", data), data.iloc[[0, 0, 0]]
    zero_value, near_zero, one_value = res.predict(row.assign(share=[0, 0.005, 1]))
    assert abs(near_zero - zero_value) < 0.03 * (one_value - zero_value)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_near_duplicates_share_their_main_effect_evenly(seed):
    (data, _), rng = make_table(1_500, seed), np.random.default_rng(seed)
    data["y"] += 2 * np.sin(14 * data.e)
    data["copy"] = (-17 * data.e).round(2) + 1e-3 * rng.normal(size=len(data))
    res = sf.fit("y ~ spline(.)", data)
    (block,) = get_smooth_blocks(res.state.fit.smooth.model).values()
    variances = {part.component.axes: part.variances for part in block.product_prior.parts}
    np.testing.assert_array_equal(variances[4,], variances[6,])
    parts = res.predict_terms(data, by="covariate")
    assert parts["e"].std() == pytest.approx(parts["copy"].std(), rel=0.1)


@pytest.mark.parametrize("other_terms", ["", "+ z"])
def test_constant_covariates_have_no_effect(other_terms):
    data = make_table(50)[0].assign(z=lambda frame: frame.a, a=1.0, b=2.0, g="p")
    res = sf.fit(f"y ~ spline(a, b, g, increasing=[a]) {other_terms}", data)
    expected = sf.fit(f"y ~ 1 {other_terms}", data).fittedvalues
    np.testing.assert_allclose(res.fittedvalues, expected)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("loss", ["squared", "gamma"])
def test_a_constant_response_is_reproduced(loss):
    res = sf.fit("y ~ spline(., increasing=[a])", make_table(400)[0].assign(y=3.0), loss=loss)
    np.testing.assert_allclose(res.fittedvalues, 3)


def test_selection_on_a_subsample_keeps_the_risk_sets_of_cox(monkeypatch):
    (data, truth), rng = make_table(1_500), np.random.default_rng(6)
    data = data.assign(y=rng.exponential(np.exp(-truth)), event=rng.random(len(data)) < 0.8)
    monkeypatch.setattr("shapeform.selection.products._MAX_SEARCH_ROWS", 1_000)
    res = sf.fit("surv(y, event) ~ spline(., increasing=[a])", data, loss="cox")
    assert np.std(np.log(res.predict(data)) - truth) < 0.5 * truth.std()


@pytest.mark.parametrize("covariates", ["a, b, c, d, proxy", "proxy, a, b, c, d"])
def test_of_two_collinear_covariates_the_causal_one_interacts(covariates):
    (data, _), rng = make_table(1_500), np.random.default_rng(7)
    data["proxy"] = data.a + 0.06 * rng.normal(size=len(data))
    data["y"] = 6 * data.a * data.b + 0.3 * rng.normal(size=len(data))
    parts = sf.fit(f"y ~ spline({covariates})", data).predict_terms(data, by="covariate")
    assert "a:b" in parts
    assert not any("proxy" in name and ":" in name for name in parts)
