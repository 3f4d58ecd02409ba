"""``re``: against MixedLM and dense linear algebra, and combined with other features."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.selection import smoothing
from shapeform.solvers.presolve import (
    duplicate_rows,
    fixed_effects,
    random_effects,
    reduced_basis,
    unpenalized_columns,
)
from tests.solvers.test_losses import LOSSES, simulate_response


def make_data(seed=0, row_count=400, level_count=40, sd=0.7):
    rng = np.random.default_rng(seed)
    g, h, f = (
        rng.integers(level_count, size=row_count),
        rng.integers(9, size=row_count),
        np.arange(row_count) % 5,
    )
    x, z = rng.uniform(-1, 1, row_count), rng.normal(size=level_count)[g]
    signal = x + z / 2 + sd * rng.normal(size=level_count)[g] + rng.normal(0, 0.5, 9)[h]
    y, w = signal + rng.normal(size=row_count), rng.uniform(0.5, 2, row_count)
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g, "h": h, "f": f, "w": w})


@pytest.mark.parametrize("sd", [0.3, 3])
def test_agrees_with_mixedlm(sd):
    data = make_data(sd=sd)
    res = sf.fit("y ~ x + z + re(g)", data)
    reference_fit = smf.mixedlm("y ~ x + z", data, groups="g").fit(method="powell")
    np.testing.assert_allclose(res.params, reference_fit.fe_params, atol=1e-4)
    np.testing.assert_allclose(res.bse, reference_fit.bse_fe, rtol=1e-2)
    assert res.terms[2].sd ** 2 == pytest.approx(reference_fit.cov_re.iloc[0, 0], rel=1e-4)
    assert res.scale == pytest.approx(reference_fit.scale, rel=1e-4)
    expected = pd.DataFrame(reference_fit.random_effects).iloc[0]
    np.testing.assert_allclose(res.terms[2].table.effect, expected, atol=1e-4)


@pytest.mark.parametrize("fixed", ["", " | f"])
def test_crossed_factors_solve_the_mixed_model_equations(fixed):
    data = make_data()
    res = sf.fit(f"y ~ z + re(g) + re(h){fixed}", data, weights="w", cov_type="classical")
    g, h = res.terms[1:]
    constants = np.eye(5)[data.f] if fixed else np.ones(400)
    columns = np.column_stack([np.eye(40)[data.g], np.eye(9)[data.h], data.z, constants])
    ridge = np.zeros(columns.shape[1])
    ridge[:49] = res.scale / np.repeat([g.sd, h.sd], [40, 9]) ** 2
    inverse = np.linalg.inv(columns.T * data.w.to_numpy() @ columns + np.diag(ridge))
    b, std_errors = inverse @ (data.w * data.y @ columns), np.sqrt(res.scale * inverse.diagonal())
    table = pd.concat([g.table, h.table])
    np.testing.assert_allclose([*table.effect, res.params.z], b[:50], atol=1e-7)
    np.testing.assert_allclose(table.std_err, std_errors[:49], rtol=1e-6)
    assert res.bse.z == pytest.approx(std_errors[49], rel=5e-3)
    edf = 1 - ridge * inverse.diagonal()
    for term, level_slice in ((g, slice(40)), (h, slice(40, 49))):
        assert term.edf == pytest.approx(edf[level_slice].sum(), rel=1e-6)
        assert term.sd**2 == pytest.approx(
            b[level_slice] @ b[level_slice] / term.edf, rel=1e-4
        )  # REML's condition


def test_levels_that_do_not_differ_get_no_variance():
    data = make_data()
    data["y"] -= data.groupby("g").y.transform("mean")
    res = sf.fit("y ~ re(g)", data)
    assert res.terms[0].sd < 0.01
    assert res.bse.Intercept == pytest.approx(sf.fit("y ~ 1", data).bse.Intercept, rel=1e-2)


@pytest.mark.each_choice
@pytest.mark.parametrize("loss", ["squared", *LOSSES])
@pytest.mark.parametrize("other_terms", ["x", "tc(x) + re(h) | f"])
def test_each_presolve_reduction_preserves_the_fit(other_terms, loss, monkeypatch):
    data = make_data(row_count=120, level_count=12).iloc[np.arange(150) % 120]
    data = data.assign(y=simulate_response(loss, data.y / 2, interior=True))
    formula = f"y ~ re(g) + {other_terms}"
    expected = sf.fit(formula, data, "w", loss=loss)
    assert np.isfinite(expected.bse).all() and "re(g)" in str(expected.summary())
    for disabled in (
        [random_effects],
        [duplicate_rows, fixed_effects, unpenalized_columns, reduced_basis],
    ):
        with monkeypatch.context() as patch:
            for reduction in disabled:
                patch.setattr(reduction, "applies", lambda *_: False)
            res = sf.fit(formula, data, "w", loss=loss)
        np.testing.assert_allclose(res.terms[0].table, expected.terms[0].table, atol=1e-5)
        assert res.deviance == pytest.approx(expected.deviance, rel=1e-6)


@pytest.mark.parametrize(
    "term",
    [
        "lin(x, z, increasing)",
        "tc(x, z, smooth=none)",
        "mars(x, V=cv)",
        "em(x, smooth=none)",
        "axial(x, w, smooth=none)",
        "joint(x, w)",
        "maxmin(x, pieces=2)",
        "spline(x, by=f)",
    ],
)
def test_random_effects_combine_with_every_term(term):
    data = make_data(row_count=120, level_count=12)
    res = sf.fit(f"y ~ {term} + re(g)", data)
    table, sums = res.terms[1].table, res.resid.groupby(data.g).sum()
    # At the optimum each effect is the same multiple of its level's residuals.
    penalty = sums @ table.effect / (table.effect @ table.effect)
    np.testing.assert_allclose(sums, penalty * table.effect, atol=1e-6)
    np.testing.assert_allclose(res.predict_terms(data).sum(axis=1), res.fittedvalues, atol=1e-9)
    assert res.get_prediction(data).summary_frame().mean_se.gt(0).all()
    assert "Random effects" in str(res.summary())


@pytest.mark.parametrize("unseen", ["raise", "nan", "average"])
def test_an_unseen_level_gets_zero(unseen):
    res = sf.fit("y ~ x + re(g:h)", make_data())
    new = {"x": [1.0, 1.0], "g": [99, 0], "h": [0, 99]}
    np.testing.assert_allclose(res.predict(new, unseen=unseen), res.params.sum())
    std_errors = res.get_prediction(new, unseen=unseen).summary_frame().mean_se
    np.testing.assert_allclose(std_errors**2, res.terms[1].sd ** 2 + res.cov_params().sum().sum())
    assert res.terms[1].table.index.names == ["g", "h"]


def test_saves_plots_margins_and_tests(tmp_path):
    data = make_data().assign(h=lambda frame: "$" + frame.h.astype(str) + "_$x")
    res = sf.fit("y ~ tc(x) + z + re(g) + re(h)", data)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert str(loaded.summary()) == str(res.summary())
    frames = (result.get_prediction(data).summary_frame() for result in (res, loaded))
    pd.testing.assert_frame_equal(*frames)
    assert len(loaded.plot("effects").axes) == 2
    figure = loaded.plot(term="re(h)")
    figure.canvas.draw()
    assert {label.get_text() for label in figure.axes[0].get_yticklabels()} == set(data.h)
    margins = res.margins().set_index("wrt")
    assert list(margins.index) == ["x", "z"]
    assert margins.std_err.z == pytest.approx(res.bse.z, rel=1e-6)
    assert res.test("shape").pvalue > 0.01


def test_the_cvxpy_problem_has_the_same_optimum():
    model = sf.Model("y ~ tc(x) + re(g)", make_data(row_count=120, level_count=12))
    problem = model.to_cvxpy()
    problem.solve("CLARABEL")
    np.testing.assert_allclose(model.from_cvxpy(problem), model.fit().predict_terms(), atol=1e-4)


@pytest.mark.parametrize("options", [{"cov_type": "HC1"}, {"cluster": "g"}])
def test_robust_errors_count_the_levels_once(options):
    data = make_data(row_count=3000, level_count=600)
    classical = sf.fit("y ~ x + z + re(g)", data).bse
    np.testing.assert_allclose(
        sf.fit("y ~ x + z + re(g)", data, **options).bse, classical, rtol=0.1
    )


def test_a_regressor_of_few_levels_is_tested_as_on_their_means():
    data = make_data(level_count=8, row_count=800).groupby("g").head(20)
    res = sf.fit("y ~ z + re(g)", data)
    reference_fit = smf.ols("y ~ z", data.groupby("g").mean()).fit()
    np.testing.assert_allclose(res.conf_int(), reference_fit.conf_int(), rtol=1e-3)
    np.testing.assert_allclose(res.pvalues, reference_fit.pvalues, rtol=1e-2)


@pytest.mark.parametrize("loss", ["poisson", "quantile(0.9)"])
def test_small_levels_are_not_interpolated(loss):
    rng = np.random.default_rng(0)
    g = np.arange(4000) // 4
    truth = rng.normal(0, 0.5, 1000)
    y = rng.poisson(np.exp(truth[g] - 2)) if loss == "poisson" else rng.normal(truth[g])
    term = sf.fit("y ~ re(g)", {"y": y, "g": g}, loss=loss).terms[0]
    assert 0.35 < term.sd < 0.65 and term.edf < 500
    assert np.var(term.table.effect - truth) < truth.var()


@pytest.mark.parametrize("seed", [5, 12, 16])  # these cycle without averaging
def test_quantile_variance_does_not_depend_on_the_iteration_limit(seed, monkeypatch):
    rng, g = np.random.default_rng(seed), np.arange(240) % 60
    x = rng.normal(size=240)
    data = {"y": x + rng.normal(0, 0.5, 60)[g] + rng.normal(size=240), "x": x, "g": g}
    expected = sf.fit("y ~ x + re(g)", data, loss="quantile(0.9)").terms[1].sd
    monkeypatch.setattr(smoothing, "_SELECTION_STEP_COUNT", 20)
    assert sf.fit("y ~ x + re(g)", data, loss="quantile(0.9)").terms[1].sd == expected


def test_a_hundred_thousand_levels_match_the_analysis_of_variance():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(100_000, 1)) + rng.normal(size=(100_000, 2))
    res = sf.fit("y ~ re(g)", {"y": y.ravel(), "g": np.arange(200_000) // 2})
    between_variance = y.mean(axis=1).var(ddof=1) - y.var(axis=1, ddof=1).mean() / 2
    assert res.terms[0].sd ** 2 == pytest.approx(between_variance, rel=1e-4)


def test_without_noise_the_deviation_is_that_of_the_levels():
    data = make_data().assign(y=lambda frame: frame.x + frame.z)
    term = sf.fit("y ~ x + re(g)", data).terms[1]
    assert term.sd == pytest.approx(data.groupby("g").z.first().std(), rel=1e-5)


def test_a_factor_that_other_columns_span_adds_nothing():
    res, without_random = (
        sf.fit(f"y ~ x + C(g){other_terms}", make_data()) for other_terms in (" + re(g)", "")
    )
    np.testing.assert_allclose(res.bse, without_random.bse, rtol=1e-4)


def test_separation_error_suggests_random_effects():
    data = make_data().assign(y=lambda frame: (frame.y > 0) & (frame.g > 0))
    with pytest.raises(sf.DataError, match=r"write re\(g\)"):
        sf.fit("y ~ x + C(g)", data, loss="binomial")
    assert sf.fit("y ~ x + re(g)", data, loss="binomial").terms[1].table.effect[0] < 0


@pytest.mark.parametrize(
    ("rhs", "message"),
    [
        ("re(g, h)", "one factor or product"),
        ("re(g*h)", "one factor or product"),
        ("0 + x + re(g)", "needs the intercept"),
        ("re(g) | g", "already has an effect"),
        ("re(g:h) + re(h:g)", "already has an effect"),
        ("x:re(g)", "can only be added"),
        ("re(x)", "just one row"),
        ("re(g > 99)", "only one level"),
    ],
)
def test_invalid_random_effects_are_rejected(rhs, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit(f"y ~ {rhs}", make_data())


def test_too_many_secondary_levels_are_rejected():
    row_indices = np.arange(12_000)
    with pytest.raises(sf.DataError, match="limit is 5,000"):
        sf.Model(
            "y ~ re(g) + re(h)", {"y": row_indices, "g": row_indices // 2, "h": row_indices % 5_001}
        )
