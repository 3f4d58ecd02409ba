"""The smooth forms of tc, em and axial, and spline."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import shapeform as sf
from shapeform.selection import reml, variance_groups
from tests import reference, spline_reference
from tests.optimality import assert_least_squares_fit, fit_linear_model
from tests.solvers.test_losses import LOSSES, build_deviance, get_loss_solver, simulate_response
from tests.terms.test_tc import make_ill_conditioned_data


@dataclass(frozen=True)
class Case:
    """A term and its explicit shape parameters, with one entry per covariate."""

    term: str
    names: str
    curvature: tuple
    direction: tuple

    @property
    def kind(self):
        return self.term.split("(")[0]


# z has two values, and k three.
CASES = [
    Case("tc(a)", "a", (-1,), (0,)),
    Case("tc(a, b)", "ab", (-1, -1), (0, 0)),
    Case("tc(a, b, convex)", "ab", (1, 1), (0, 0)),
    Case("tc(a, b, convex=[b])", "ab", (-1, 1), (0, 0)),
    Case("tc(a, b, increasing)", "ab", (-1, -1), (1, 1)),
    Case("tc(a, b, convex=[b], increasing=[b], decreasing=[a])", "ab", (-1, 1), (-1, 1)),
    Case("tc(a, b; z)", "abz", (-1, -1, 0), (0, 0, 0)),
    Case("tc(a; c, increasing)", "ac", (-1, 0), (1, 0)),
    Case("tc(a, b, c, s=3)", "abc", (-1, -1, -1), (0, 0, 0)),
    Case("tc(a, b, c, s=3, convex=[c], increasing=[a, c])", "abc", (-1, -1, 1), (1, 0, 1)),
    Case("tc(k, z, increasing)", "kz", (-1, -1), (1, 1)),
    Case("tc(a, b, by=g)", "ab", (-1, -1), (0, 0)),
    Case("em(a)", "a", (0,), (1,)),
    Case("em(a, b)", "ab", (0, 0), (1, 1)),
    Case("em(a, b, c, s=3, decreasing=[c])", "abc", (0, 0, 0), (1, 1, -1)),
    Case("em(k, z, by=g)", "kz", (0, 0), (1, 1)),
    Case("axial(a, b)", "ab", (-1, -1), (0, 0)),
    Case("axial(a, b, c, convex=[b], decreasing=[c])", "abc", (-1, 1, -1), (0, 0, -1)),
    Case("spline(a, b)", "ab", (0, 0), (0, 0)),
    Case("spline(a, increasing)", "a", (0,), (1,)),
    Case("spline(a, b, decreasing)", "ab", (0, 0), (-1, -1)),
    Case("spline(a, b, concave)", "ab", (-1, -1), (0, 0)),
    Case("spline(a, convex, increasing, by=g)", "a", (1,), (1,)),
    Case("spline(a, b, c, increasing=[a], convex=[b])", "abc", (0, 1, 0), (1, 0, 0)),
    Case("spline(a, k, z, s=3, increasing=[a, z], concave=[k])", "akz", (0, -1, 0), (1, 0, 1)),
]
KINDS = ["tc(a, b)", "em(a, b)", "axial(a, b)", "spline(a, b, increasing=[a])"]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.term)
parametrize_kinds = pytest.mark.parametrize("term", KINDS)
parametrize_losses = pytest.mark.parametrize("loss", ["squared", *LOSSES])


@cache
def make_data(loss="squared", n=150):
    """The true mean violates every shape, so that the constraints are active."""
    rng = np.random.default_rng(0)
    a, b, c, w = rng.uniform(size=(4, n))
    k, z, t = rng.integers(3, size=n), rng.integers(2, size=n), rng.normal(size=n)
    truth = np.sin(5 * a) + a + 3 * (b - 0.4) ** 2 * (1 + a) - a * c + 0.3 * t
    truth += np.sqrt(a * b) + 0.4 * (k == 1) * (1 - 2 * z) + 0.3 * k * a
    y = truth + 0.2 * rng.normal(size=n)
    data = {"a": 10 * a, "b": b - 3, "c": c, "k": k**2, "z": z, "t": t, "w": 0.5 + w}
    data["y"] = y if loss == "squared" else simulate_response(loss, truth, interior=True)
    return pd.DataFrame(data).assign(g=rng.choice(["p", "q"], n))


DATA = make_data()
NEW = DATA.assign(a=3 * DATA.a - 10, b=2 * DATA.b + 2.5, c=2 * DATA.c - 0.5, k=DATA.k - 0.5)


@cache
def build_term_model(term, loss):
    """A model caches its estimates, so the tests of one term and loss share a fit."""
    return sf.Model(f"y ~ {term} + t", make_data(loss), "w", loss=loss)


def build_model(case, loss="squared"):
    return build_term_model(case.term, loss)


def get_blocks(model):
    """Return the term's block for each level, with the selected penalties."""
    (member,) = model._estimates[1]
    return [layout.block for layout in member.model.layouts.values()]


def get_summary_text(res):
    return " ".join(str(res.summary()).split())


def assert_signs(case, res, fractions, orders_and_signs):
    """Assert the signs of divided differences, up to rounding error."""
    grids = [DATA[name].min() + fractions * np.ptp(DATA[name]) for name in case.names]
    values = reference.predict_on_grid(res, case.names, grids, t=0.0, g="q")
    alternating_signs = (-1.0) ** np.indices(values.shape).sum(axis=0)
    magnitudes = alternating_signs * (10 + np.abs(values))  # differences then sum the magnitudes
    for orders, sign in orders_and_signs:
        differences = reference.compute_divided_differences(
            values, [fractions] * len(grids), orders
        )
        error_scale = np.abs(
            reference.compute_divided_differences(magnitudes, [fractions] * len(grids), orders)
        )
        assert (sign * differences >= -1e-10 * error_scale).all(), orders


def assert_declared_shape(case, res):
    fractions = np.concatenate([[-1000, -20, -1], np.linspace(-0.1, 1.1, 25), [2, 20, 1000]])
    axes = np.eye(len(case.names), dtype=int)
    assert_signs(case, res, fractions, [*zip(axes, case.direction), *zip(2 * axes, case.curvature)])


@parametrize_cases
def test_the_declared_shape_holds_everywhere(case):
    assert_declared_shape(case, build_model(case).fit())


@pytest.mark.parametrize(
    "case",
    [c for c in CASES if c.kind == "tc" and len(set(c.curvature)) == 1],
    ids=lambda case: case.term,
)
def test_total_concavity_in_the_sense_of_popoviciu(case):
    fractions = np.linspace(0, 1, 12)
    if not any(case.direction):  # a monotone fit extrapolates only its axiswise shapes
        fractions = np.append(fractions, [1.5, 20, 1000])
    orders = [order for order in product(range(3), repeat=len(case.names)) if max(order) == 2]
    assert_signs(
        case, build_model(case).fit(), fractions, [(order, case.curvature[0]) for order in orders]
    )


@pytest.mark.parametrize("case", [c for c in CASES if c.kind == "em"], ids=lambda case: case.term)
def test_entire_monotonicity(case):
    fractions = np.concatenate([[-1000, -1], np.linspace(-0.1, 1.1, 25), [2, 1000]])
    orders = [order for order in product(range(2), repeat=len(case.names)) if any(order)]
    signs = [np.prod(np.power(case.direction, order)) for order in orders]
    assert_signs(case, build_model(case).fit(), fractions, zip(orders, signs))


def solve_dense_problem(case, loss):
    """Return the linear predictor that minimizes the penalized loss under reference constraints."""
    data = make_data(loss)
    reflection = case.direction if case.kind == "em" else 1
    u = reference.scale_to_unit(data[list(case.names)].to_numpy(float) * reflection)
    fit, penalty, constraints = cp.Variable() * data.t.to_numpy(), 0, []
    levels = [data.g == "p", data.g == "q"] if "by=" in case.term else [data.g != ""]
    for block, level_mask in zip(get_blocks(build_model(case, loss)), levels, strict=True):
        b = cp.Variable(len(block.penalties))
        fit += cp.multiply(
            1.0 * level_mask.to_numpy(),
            cp.Variable() + spline_reference.build_columns(block, u) @ b,
        )
        penalty += cp.sum_squares(cp.multiply(np.sqrt(block.penalties), b))
        constraints += spline_reference.build_constraints(
            case.kind, block, b, case.curvature, case.direction
        )
    total = build_deviance(loss, data.y.to_numpy(), fit, (data.w / data.w.max()).to_numpy())
    problem = cp.Problem(cp.Minimize(total + penalty), constraints)
    problem.solve(cp.CLARABEL, max_step_fraction=0.8, tol_gap_abs=1e-9, tol_gap_rel=1e-9)
    return fit.value


@pytest.mark.pairwise(case=lambda case: case.kind, loss=get_loss_solver)
@parametrize_losses
@parametrize_cases
def test_the_fit_is_the_dense_solution(case, loss):
    res = build_model(case, loss).fit()
    np.testing.assert_allclose(
        res.predict(scale="link"), solve_dense_problem(case, loss), atol=2e-4
    )
    assert_declared_shape(case, res)


class RestrictedLikelihood:
    """The REML likelihood of ``y ~ spline(a) + t``, from the dense covariance matrix."""

    def __init__(self):
        self.data = make_data(n=60)
        self.model = sf.Model("y ~ spline(a) + t", self.data)
        (block,) = get_blocks(self.model)
        self.groups, self.selected_variances = (
            block.groups,
            1 / block.penalties[block.penalized_variables],
        )
        u = reference.scale_to_unit(self.data[["a"]].to_numpy())
        self.random = spline_reference.build_columns(block, u)[:, block.penalized_variables]
        self.fixed = np.column_stack([np.ones(60), self.data.a, self.data.t])

    def compute_criterion(self, variances):
        """Return -2 log-likelihood, with the noise variance profiled out."""
        covariance = np.eye(60) + self.random * variances @ self.random.T
        contrasts = np.linalg.svd(self.fixed)[0][:, 3:]
        covariance, y = contrasts.T @ covariance @ contrasts, contrasts.T @ self.data.y
        return np.linalg.slogdet(covariance)[1] + 57 * np.log(y @ np.linalg.solve(covariance, y))

    def estimate_variances(self):
        start = np.zeros(len(self.groups))
        optimum = minimize(
            lambda log_variances: self.compute_criterion(np.exp(log_variances) @ self.groups),
            start,
            tol=1e-9,
        )
        return np.exp(optimum.x) @ self.groups


def test_the_update_converges_to_the_restricted_likelihoods_maximum(monkeypatch):
    monkeypatch.setattr(reml, "_PRIOR_SCALE", 0)
    monkeypatch.setattr(reml, "MIN_VARIANCE", 1e-9)
    monkeypatch.setattr(variance_groups, "MIN_VARIANCE", 1e-9)
    monkeypatch.setattr(reml, "_EDF_ATOL", 1e-9)
    monkeypatch.setattr(reml, "_UPDATE_BUDGET", 5000)
    likelihood = RestrictedLikelihood()
    np.testing.assert_allclose(
        likelihood.selected_variances, likelihood.estimate_variances(), rtol=1e-3
    )


def test_the_default_variances_are_near_that_maximum():
    likelihood = RestrictedLikelihood()
    assert (
        likelihood.compute_criterion(likelihood.selected_variances)
        < likelihood.compute_criterion(likelihood.estimate_variances()) + 1
    )


@pytest.mark.each_choice
@pytest.mark.parametrize("factor", [1e-7, 1e7])
@parametrize_losses
@parametrize_kinds
def test_fit_is_invariant_to_row_order_units_and_weight_scale(term, loss, factor):
    data, formula = make_data(loss), f"y ~ {term} + t"
    expected = build_term_model(term, loss).fit().predict(NEW, scale="link")
    shuffled = sf.fit(formula, data.sample(frac=1, random_state=0), "w", loss=loss)
    assert shuffled.predict(NEW, scale="link").equals(expected)

    def rescale_covariates(frame):
        return frame.assign(a=frame.a * 1e4 + 7, b=frame.b / 30 - 2, t=frame.t * 1e-5)

    res = sf.fit(formula, rescale_covariates(data), data.w * factor, loss=loss)
    np.testing.assert_allclose(
        res.predict(rescale_covariates(NEW), scale="link"), expected, atol=1e-5
    )


@pytest.mark.each_choice
@pytest.mark.parametrize("factor", [1e-9, 1e9])
@parametrize_kinds
@pytest.mark.parametrize("loss", ["squared", "gamma", "tweedie(1.4)", "poisson", "quantile(0.3)"])
def test_fit_is_equivariant_to_the_response_scale(term, loss, factor):
    data, formula = make_data(loss), f"y ~ {term} + t"
    expected = sf.fit(formula, data, loss=loss).fittedvalues
    res = sf.fit(formula, data.assign(y=data.y * factor), loss=loss)
    np.testing.assert_allclose(res.fittedvalues / factor, expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["tc", "em", "axial", "spline"])
def test_a_larger_factor_is_smoother(kind):
    factors = ["0.1", "1", "10", "1000"]
    models = [sf.Model(f"y ~ {kind}(a, b, smooth={factor}) + t", DATA) for factor in factors]
    fits = [model.fit() for model in models]
    assert (np.diff([res.ssr for res in fits]) > 0).all()
    assert fits[2].df_model < fits[1].df_model
    (unscaled,), (scaled,) = get_blocks(models[1]), get_blocks(models[2])
    np.testing.assert_allclose(
        scaled.penalties[unscaled.penalized_variables],
        10 * unscaled.penalties[unscaled.penalized_variables],
    )
    for option in ("", ", smooth=auto"):
        assert sf.fit(f"y ~ {kind}(a, b{option}) + t", DATA).ssr == fits[1].ssr


@pytest.mark.parametrize("kind", ["tc", "em", "axial"])
def test_V_none_is_smooth_none(kind):
    exact, same = (sf.fit(f"y ~ {kind}(a, k, {option}=none)", DATA) for option in ("smooth", "V"))
    assert exact.fittedvalues.equals(same.fittedvalues)
    assert exact.ssr < sf.fit(f"y ~ {kind}(a, k)", DATA).ssr


@pytest.mark.parametrize("kind", ["tc", "em", "axial", "spline"])
def test_knots_and_bins_set_the_main_effects(kind):
    (block,) = get_blocks(sf.Model(f"y ~ {kind}(a, b, bins=[4, 20])", DATA))
    first, second, pair = (component.marginals[-1].knots for component in block.basis.components)
    np.testing.assert_allclose(first, np.linspace(0, 1, 5))
    np.testing.assert_allclose(second, np.linspace(0, 1, 21))
    assert set(pair) < set(second)
    (block,) = get_blocks(sf.Model(f"y ~ {kind}(exp(a), knots=3)", DATA))
    knots, u = (
        block.basis.components[0].marginals[0].knots,
        reference.scale_to_unit(np.exp(DATA.a.to_numpy())),
    )
    assert (u[:, None] <= knots[1:-1]).mean(axis=0) == pytest.approx([0.25, 0.5, 0.75], abs=0.01)


@pytest.mark.each_choice
@pytest.mark.parametrize("option", ["knots=301", "knots=all", "bins=302"])
@pytest.mark.parametrize("kind", ["tc", "em"])
def test_over_300_knots_are_fitted_under_a_tuned_bound(kind, option):
    data = make_data(n=400)
    res = sf.fit(f"y ~ {kind}(a, {option})", data)
    assert res.fittedvalues.equals(sf.fit(f"y ~ {kind}(a, {option}, V=cv)", data).fittedvalues)
    assert "cubic" not in get_summary_text(res)


@pytest.mark.parametrize("kind", ["tc", "em"])
def test_up_to_300_knots_need_no_tuned_bound(kind):
    assert sf.fit(f"y ~ {kind}(a, knots=300)", make_data(n=400)).terms[0].path is None
    assert sf.fit(f"y ~ {kind}(a, knots=all)", DATA).terms[0].path is None


def test_spline_allows_axiswise_monotonicity_that_em_excludes():
    a, b = np.random.default_rng(0).uniform(size=(2, 600))
    data = {"a": a, "b": b, "y": np.maximum(a, b) + np.random.default_rng(1).normal(0, 0.05, 600)}
    axiswise, entire = (
        np.mean((sf.fit(f"y ~ {term}", data).fittedvalues - np.maximum(a, b)) ** 2)
        for term in ("spline(a, b, increasing)", "em(a, b)")
    )
    assert axiswise < entire / 5


@pytest.mark.parametrize(
    ("other", "truth"),
    [
        ("maxmin(b, pieces=2)", lambda b: 4 * np.abs(b - 0.3)),
        ("em(b, smooth=none)", lambda b: 1.0 * (b > 0.5)),
        ("hk(b, V=cv)", lambda b: 1.0 * (np.abs(b - 0.5) < 0.2)),
    ],
    ids=["maxmin", "exact", "bounded"],
)
def test_smooth_term_combines_with_a_nonsmooth_term(other, truth):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(2, 500))
    parts = {"tc(a)": np.sin(3 * a), other: truth(b)}
    data = {"a": a, "b": b, "y": sum(parts.values()) + rng.normal(0, 0.1, 500)}
    res = sf.fit(f"y ~ tc(a) + {other}", data)
    for name, expected in parts.items():
        assert np.var(res.predict_terms()[name] - expected) < 0.01 * expected.var()


@pytest.mark.each_choice
@pytest.mark.parametrize("loss", ["squared", "poisson", "quantile(0.3)"])
@pytest.mark.parametrize("term", [*KINDS, "tc(a, increasing, by=g)"])
def test_the_cvxpy_problem_is_the_fit(term, loss):
    model = build_term_model(term, loss)
    res, problem = model.fit(), model.to_cvxpy()
    problem.solve("CLARABEL")
    assert problem.var_dict["t"].value == pytest.approx(res.params.t, abs=1e-4)
    np.testing.assert_allclose(model.from_cvxpy(problem), res.predict_terms(), atol=1e-3)


def assert_dominates_linear_model(res, term, x, y):
    """Nonnegative slopes are feasible for each ``term`` that these tests use."""
    columns = x if "b" in term else x[:, :1]
    assert_least_squares_fit(res, y, fit_linear_model(columns, y, signs=1))


@pytest.mark.pairwise
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("term", [*KINDS, "tc(a, b, increasing)", "spline(a)"])
@pytest.mark.parametrize(
    "kind",
    [
        "outlier",
        "low outlier",
        "timestamps",
        "close values",
        "noise-free",
        "three rows",
    ],
)
def test_ill_conditioned_data(kind, term, seed):
    x, y = make_ill_conditioned_data(kind, np.random.default_rng(seed))
    data = {"a": x[:, 0], "b": x[:, 1], "y": y}
    res = sf.fit(f"y ~ {term}", data)
    assert_dominates_linear_model(res, term, x, y)
    assert res.rsquared >= (0.99 if kind == "noise-free" and "b" in term else -1e-9)
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, atol=1e-6)


@parametrize_kinds
@pytest.mark.parametrize("seed", range(2))
def test_outliers_in_two_covariates_are_fitted(term, seed):
    """Their products span twelve orders of magnitude."""
    x, y = make_ill_conditioned_data("two outliers", np.random.default_rng(seed))
    res = sf.fit(f"y ~ {term}", {"a": x[:, 0], "b": x[:, 1], "y": y})
    assert_dominates_linear_model(res, term, x, y)
    assert res.rsquared > 0.5


@parametrize_kinds
def test_an_outlier_in_the_response(term):
    data = DATA.assign(y=DATA.y.mask(DATA.index == 7, 1e6))
    res = sf.fit(f"y ~ {term}", data)
    assert_dominates_linear_model(res, term, data[["a", "b"]].to_numpy(), data.y)
    assert res.rsquared >= -1e-9


@parametrize_kinds
@pytest.mark.parametrize("loss", ["squared", "poisson", "quantile(0.3)"])
def test_a_constant_response(term, loss):
    res = sf.fit(f"y ~ {term}", DATA.assign(y=2.0), loss=loss)
    np.testing.assert_allclose(res.predict(NEW), 2, rtol=1e-6)


@pytest.mark.parametrize("term", ["tc(a)", "spline(a, b)", "axial(a, b)"])
def test_separation_error_names_the_unpenalized_slope(term):
    with pytest.raises(sf.DataError, match=r"separation: a in \w+\(a"):
        sf.fit(f"y ~ {term}", DATA.assign(y=DATA.a > 5), loss="binomial")


@pytest.mark.parametrize(
    ("term", "rule"),
    [
        ("em(a)", "a > 5"),
        ("spline(a, b, increasing)", "a > 5"),
        ("tc(a)", "3 < a < 7"),
        ("spline(a)", "3 < a < 7"),
    ],
)
def test_penalties_keep_a_separating_fit_finite(term, rule):
    data = DATA.assign(y=DATA.eval(rule))
    res = sf.fit(f"y ~ {term}", data, loss="binomial")
    assert np.isfinite(res.predict(NEW, scale="link")).all()
    assert np.mean((res.fittedvalues > 0.5) == data.y) > 0.95


@pytest.mark.parametrize(
    "term",
    [
        "tc(a)",
        "tc(a, b, convex=[b], increasing=[b], decreasing=[a])",
        "tc(a; c, increasing)",
        "em(k, z, by=g)",
        "axial(a, b)",
        "spline(a, b)",
        "spline(a, k, z, s=3, increasing=[a, z], concave=[k])",
    ],
)
def test_saving(term, tmp_path):
    res = build_term_model(term, "squared").fit()
    res.save(tmp_path / "model.json")
    restored = sf.load(tmp_path / "model.json")
    assert restored.predict(NEW).equals(res.predict(NEW))
    assert restored.terms[0].table.equals(res.terms[0].table)
    assert str(restored.summary()) == str(res.summary())


@parametrize_cases
def test_one_row_predicts_as_in_a_batch(case):
    res = build_model(case).fit()
    single_predictions = [res.predict(NEW[index : index + 1]).item() for index in range(8)]
    np.testing.assert_allclose(single_predictions, res.predict(NEW)[:8], rtol=1e-11)


@pytest.mark.parametrize("loss", ["squared", "poisson"])
@pytest.mark.parametrize("terms", ["tc(a) + I(a**2)", "em(a) + a", "spline(a, increasing) + a"])
def test_a_term_that_cancels_the_shape_is_rejected(terms, loss):
    with pytest.raises(sf.FormulaError, match="cancels"):
        sf.fit(f"y ~ {terms}", make_data(loss), loss=loss)


@pytest.mark.parametrize("seed", range(4))
def test_directions_that_the_data_all_contradict_give_a_constant(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.lognormal(size=(400, 3)).round(1), columns=list("abc"))
    data["y"] = data.rank(pct=True).sum(axis=1) + rng.normal(0, 0.1, 400)
    res = sf.fit("y ~ spline(a, b, c, decreasing)", data)
    assert res.fittedvalues.mean() == pytest.approx(data.y.mean())
    assert res.fittedvalues.std() < 0.02 * data.y.std()


def test_noise_shared_by_tied_rows_is_not_interpolated():
    rng = np.random.default_rng(0)
    routes, codes = rng.uniform(size=120), rng.integers(120, size=20_000)
    y = routes[codes] + rng.normal(0, 0.2, 120)[codes] + rng.normal(0, 0.1, 20_000)
    res = sf.fit("y ~ spline(x)", {"x": routes[codes], "y": y})
    grid = np.linspace(routes.min(), routes.max(), 2_000)
    assert np.abs(res.predict({"x": grid}) - grid).max() < 0.5
