import pickle

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.solvers.qp import cvxpy_backend
from shapeform.terms.lattice.block import LatticeBlock


@pytest.mark.parametrize(
    "terms",
    ["tc(a, c, smooth=none) + b", "tc(a, V=1) + tc(c, smooth=none) + g", "tc(a, c, V=cv)", "a + b"],
)
def test_the_cvxpy_problem_is_the_fit(frame, terms):
    model = sf.Model(f"y ~ {terms}", frame)
    res, problem = model.fit(), model.to_cvxpy()
    value = problem.solve("CLARABEL")
    if "cv" in terms:  # the mean of the members' losses is at least the loss of their mean
        assert 1 - res.rsquared <= value < 1.02 * (1 - res.rsquared)
    else:
        assert value == pytest.approx(1 - res.rsquared, rel=1e-6)


def test_a_suboptimal_solution_raises_solve_error(frame, monkeypatch):
    monkeypatch.setattr(
        LatticeBlock, "update_working_set", lambda self, solution: solution.working_set
    )
    with pytest.raises(sf.SolveError, match="optimality conditions"):
        sf.fit("y ~ tc(a, smooth=none)", frame)


@pytest.mark.parametrize(
    "terms", ["tc(a, c)", "tc(a, c, smooth=none)", "axial(a, k, smooth=none)", "lin(a, increasing)"]
)
def test_the_fit_uses_the_cvxpy_solution(frame, terms, monkeypatch):
    def solve_and_zero(problem, original=cvxpy_backend.run_clarabel, **options):
        original(problem, **options)
        for variable in problem.variables():
            variable.value = np.zeros(variable.shape)

    monkeypatch.setattr(cvxpy_backend, "run_clarabel", solve_and_zero)
    with pytest.raises(sf.SolveError):
        sf.fit(f"y ~ {terms}", frame)


@pytest.mark.parametrize(
    "term", ["joint(a, b, smooth=none)", "axial(a, b, knots=all, smooth=none)"]
)
def test_held_out_rows_are_scored_by_the_fitted_function(term):
    a, b, c = np.random.default_rng(0).uniform(size=(3, 60))
    data = pd.DataFrame({"a": (4 * a).round() / 4, "b": (4 * b).round() / 4, "c": c})
    data["y"] = np.minimum(data.a, data.b) + np.sqrt(c)
    path = sf.fit(f"y ~ {term} + tc(c, V=[0.001, 10])", data).terms[1].path
    assert path.loss[1] < 0.05 * data.y.var()
    assert path.share.tolist() == [0, 1]


def test_terms_sum_to_the_prediction(frame):
    res = sf.fit("y ~ tc(a, c) + lin(b) + g", frame, weights="w", offset="k")
    contributions = res.predict_terms(frame)
    assert list(contributions) == ["Intercept", "tc(a, c)", "lin(b)", "g", "offset"]
    np.testing.assert_allclose(contributions.sum(axis=1), res.fittedvalues)
    assert np.average(contributions["tc(a, c)"], weights=frame.w) == pytest.approx(0, abs=1e-10)


def test_an_offset_is_evaluated_at_prediction(frame):
    res = sf.fit("y ~ tc(a) + b", frame, offset="k")
    assert res.ssr == pytest.approx(sf.fit("y - k ~ tc(a) + b", frame).ssr)
    np.testing.assert_allclose(res.predict(frame.assign(k=frame.k + 2)), res.fittedvalues + 2)


def test_results_pickle(frame):
    res = sf.fit("y ~ tc(a, c, V=cv, knots=4) + bs(b, df=4) + g", frame)
    restored = pickle.loads(pickle.dumps(res))
    assert restored.predict(frame).equals(res.predict(frame))
    assert str(restored.summary()) == str(res.summary())


def test_degrees_of_freedom_count_the_active_columns(frame):
    for options, binding in [(", smooth=none", 0), (", V=1", 1)]:
        res = sf.fit(f"y ~ tc(a, c{options}) + b", frame)
        assert res.df_model == len(res.terms[0].table) + 1 - binding


def test_collinear_columns_are_named_and_get_no_coefficient(frame):
    res = sf.fit("y ~ tc(a) + a + b + c + I(b - c) + k", frame)
    assert res.params.isna().tolist() == [True, True, True, True, True, False]
    text = " ".join(str(res.summary()).split())
    assert "a in tc(a) and a; b, c and I(b - c)" in text
    assert "not identified" in text
    full_rank = sf.fit("y ~ tc(a) + b + c + k", frame)
    assert (res.ssr, res.params.k, res.df_model) == pytest.approx(
        (full_rank.ssr, full_rank.params.k, full_rank.df_model)
    )


@pytest.mark.parametrize(
    "other",
    [
        "I(a**2)",
        "log(a)",
        "tc(a, convex)",
        "tc(log(a))",
        "bs(a, df=5)",
        "poly(a, 2)",
        "square",
        "em(a)",
    ],
)
def test_terms_that_cancel_a_shape(frame, other):
    with pytest.raises(sf.ShapeformError, match="cancels") as caught:
        sf.fit(f"y ~ tc(a) + {other}", frame.assign(square=(frame.a**2).astype("float32")))
    assert "tc(a)" in str(caught.value).splitlines()[0]
    assert other.replace("**", " ** ") in str(caught.value).splitlines()[0]


@pytest.mark.parametrize(
    "terms",
    ["tc(a) + (a > 3)", "tc(a, V=2) + I(a**2)", "tc(a) + tc(a, convex, V=1)", "tc(a) + tc(a, c)"],
)
def test_terms_that_may_share_a_covariate(frame, terms):
    assert "need not have its shape" in " ".join(
        str(sf.fit(f"y ~ {terms}", frame).summary()).split()
    )


def test_a_list_of_bounds_selects_one(frame):
    term = sf.fit("y ~ tc(a, V=[0.01, 5]) + b + g", frame).terms[0]
    assert term.path.share.tolist() == [0, 1]
    assert term.path.loss.idxmin() == 1


def test_the_path_starts_low_for_a_response_that_varies_little_on_the_links_scale():
    rng = np.random.default_rng(0)
    x = rng.random(300)
    mean = 2000 + 5 * (x > 0.5)
    res = sf.fit("y ~ hk(x)", {"x": x, "y": mean + rng.normal(size=300)}, loss="gamma")
    assert np.mean((res.fittedvalues - mean) ** 2) < 0.2  # interpolation gives 1


def test_the_path_of_a_term_without_a_shape_stops_soon_after_its_best_bound():
    noise = pd.DataFrame(np.random.default_rng(1).normal(size=(60, 2)), columns=["x", "y"])
    path = sf.fit("y ~ mars(x)", noise).terms[0].path
    assert len(path) <= path.loss.argmin() + 3


def test_hk_defaults_to_few_knots_under_a_quantile_loss():
    data = pd.DataFrame(np.random.default_rng(2).random((60, 3)), columns=["a", "b", "y"])
    default, limited, all_knots = (
        sf.fit(f"y ~ hk(a, b, V=0.5{knots})", data, loss="quantile(0.5)").certificate.lattice_size
        for knots in ("", ", knots=20", ", knots=all")
    )
    assert default == limited < all_knots


def test_the_path_includes_the_unbounded_fit_when_noise_is_small():
    x = np.linspace(0, 1, 300) ** 4
    y = np.log(x + 1e-4) + 0.001 * np.random.default_rng(0).normal(size=300)
    res = sf.fit("y ~ tc(x, V=cv)", {"x": x, "y": y})
    assert res.terms[0].V > 2000 * y.std()
    assert res.ssr < 2 * sf.fit("y ~ tc(x, smooth=none)", {"x": x, "y": y}).ssr + 300e-6


@pytest.mark.parametrize("terms", ["tc(a, c)", "tc(a, V=cv)", "a"])
def test_a_constant_response(frame, terms):
    res = sf.fit(f"y ~ {terms}", frame.assign(y=0.1))
    np.testing.assert_allclose(res.predict(frame.assign(a=99)), 0.1)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"a": np.nan}, {}, "no rows are left to fit: 200 with missing a"),
        ({"w": 0}, {"weights": "w"}, "no rows are left"),
        ({"w": -1}, {"weights": "w"}, "weights are negative in rows 1000, 1001, 1002 and 197 more"),
        ({"y": np.inf}, {}, "y is infinite"),
        ({"y": "high"}, {}, "y must be numeric"),
        ({"a": 1e200}, {}, "rescale"),
        ({}, {"weights": [1, 2]}, "one value for each of the 200 rows"),
        ({}, {"weights": pd.Series(np.ones(200))}, "index of weights"),
        ({}, {"missing": "dorp"}, "did you mean 'drop'"),
    ],
)
def test_bad_input(frame, change, options, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit("y ~ tc(a)", frame.assign(**change), **options)
