from itertools import product

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import linalg

import shapeform as sf
from shapeform.arrays import to_dense
from shapeform.inference.covariance.sandwich import inflate_residuals

STATISTIC_NAMES = """params bse tvalues pvalues rsquared rsquared_adj df_model df_resid scale llf aic bic
fvalue f_pvalue ess centered_tss"""


@pytest.mark.pairwise
@pytest.mark.parametrize("terms", ["a + b + g", "0 + a + b", "a * h"])
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.parametrize("cov_type", ["classical", "HC1", "HC3", "cluster"])
def test_agrees_with_statsmodels(frame, terms, weights, cov_type):
    frame["id"] = np.arange(200) % 17
    cluster = {"groups": frame.id} if cov_type == "cluster" else None
    model = smf.wls(f"y ~ {terms}", frame, weights=frame.w if weights else 1.0)
    reference_fit = model.fit(cov_type=cov_type.replace("classical", "nonrobust"), cov_kwds=cluster)
    result = sf.fit(f"y ~ {terms}", frame, weights, cov_type=cov_type, cluster=cluster and "id")
    for name in STATISTIC_NAMES.split():
        actual, expected = getattr(result, name), getattr(reference_fit, name)
        actual = actual[expected.index] if isinstance(expected, pd.Series) else actual
        np.testing.assert_allclose(actual, expected, rtol=1e-8, err_msg=name)
    np.testing.assert_allclose(
        result.conf_int(0.1).loc[reference_fit.params.index], reference_fit.conf_int(0.1), rtol=1e-8
    )
    names = ["mean", "mean_se", "mean_ci_lower", "mean_ci_upper"]
    frames = (
        res.get_prediction(frame[:5]).summary_frame()[names] for res in (result, reference_fit)
    )
    np.testing.assert_allclose(*frames, rtol=1e-8)
    text = {
        "a + b + g": "a = 2*b - 0.3, g[T.west] = 1",
        "0 + a + b": "a - b = 1",
        "a * h": "a:h[T.yes]",
    }[terms]
    actual, expected = result.wald_test(text), reference_fit.wald_test(text, scalar=True)
    assert (actual.statistic, actual.pvalue) == pytest.approx(
        (expected.statistic, expected.pvalue), rel=1e-8
    )


def test_robust_errors_are_the_default_with_weights_or_shapes(frame):
    fits = [sf.fit("y ~ a", frame), sf.fit("y ~ a", frame, "w"), sf.fit("y ~ tc(a)", frame)]
    assert [res.cov_type for res in fits] == ["classical", "HC3", "HC3"]


def test_inference_ignores_row_order_units_and_the_scale_of_weights(frame):
    formula, frame["id"] = "y ~ tc(a, c) + b", np.arange(200) % 40
    base = sf.fit(formula, frame, "w", cluster="id")
    rescaled = sf.fit(
        formula, frame.assign(w=frame.w * 1e6, a=frame.a * 1e3 + 5)[::-1], "w", cluster="id"
    )
    np.testing.assert_allclose(rescaled.bse, base.bse, rtol=1e-6)
    for kind in ("curvature", "interaction", "shape"):
        assert rescaled.test(kind).pvalue == base.test(kind).pvalue


def test_fit_and_predict_compute_no_inference(frame):
    res = sf.fit("y ~ tc(a) + b", frame)
    res.predict(frame)
    assert not {"covariance", "unconstrained_model", "statistics", "curvature_tests"} & set(
        vars(res.state)
    )


@pytest.mark.parametrize(
    ("term", "mean", "rejected"),
    [
        ("tc(a, c)", "a + c", ""),
        ("tc(a, c)", "2 * log(a)", "curvature"),
        ("tc(a, c)", "a * c", "interaction"),
        ("tc(a, c)", "a ** 2", "shape"),
        ("tc(a, c)", "-9 * abs(a - 2.7)", "curvature"),
        ("axial(a, c, increasing)", "a - c", "shape"),
        ("em(a, c)", "9 * c - a * c + a", "interaction shape"),
        ("joint(a, c)", "2 * a * c", "interaction shape"),
        ("tc(a, c, by=h)", "3 * log(a)", "curvature"),
    ],
)
def test_each_test_detects_its_alternative(frame, term, mean, rejected):
    frame["y"] = frame.eval(mean) + 0.1 * np.random.default_rng(1).normal(size=200)
    res = sf.fit(f"y ~ b + {term}", frame)
    for kind in ("curvature", "interaction", "shape"):
        assert (res.test(kind, term=1).pvalue < 0.01) == (kind in rejected), kind
    assert res.test("shape", term) == res.test("shape")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda res: res.test("shape"), "declares no shape"),
        (lambda res: res.test("interaction"), "no interactions"),
        (lambda res: res.test("groups"), "needs by="),
        (lambda res: res.test("curvatur"), "did you mean 'curvature'"),
        (lambda res: res.test(term=1), "not one shaped term"),
        (lambda res: res.wald_test("bb = 0"), "no coefficient 'bb'"),
        (lambda res: res.wald_test("b * c = 0"), "linear"),
        (lambda res: res.wald_test("b = 0, 2*b = 1"), "redundant"),
        (lambda res: res.margins("w"), "unknown covariate"),
        (lambda res: res.conf_int(95), "alpha"),
        (lambda res: res.plot("cells"), "needs a maxmin"),
    ],
)
def test_unsupported_requests_raise_errors(frame, call, message):
    with pytest.raises(sf.ShapeformError, match=message):
        call(sf.fit("y ~ mars(a, V=1) + b + c", frame))


def test_margins_of_a_linear_model_have_closed_forms(frame):
    res = sf.fit("log(y) ~ log(a) + b + g", frame)
    coef, error = res.params["log(a)"], res.bse["log(a)"]
    elasticity = res.margins("a", "elasticity").iloc[0]
    assert (elasticity.effect, elasticity.std_err) == pytest.approx((coef, error))
    assert res.margins("a").effect[0] == pytest.approx((coef / frame.a).mean())
    assert res.margins("a", at={"a": [2, 4]}).effect.tolist() == pytest.approx([coef / 2, coef / 4])
    assert res.margins({"a": (1, 3)}).effect[0] == pytest.approx(coef * np.log(3))
    levels = res.margins("g").set_index("kind")
    assert levels.ci_lower["west vs east"] == pytest.approx(res.conf_int()[0]["g[T.west]"])
    in_units = res.margins("b", scale="original").effect[0]
    assert in_units == pytest.approx(res.params.b * res.predict(scale="original").mean())


def test_margins_follow_the_predictions(frame):
    frame["d"] = frame.h == "yes"
    res = sf.fit("y ~ tc(k, a; d, smooth=none) + b", frame, "w")
    contrast = res.predict(frame.assign(d=True)) - res.predict(frame.assign(d=False))
    assert res.margins("d").effect[0] == pytest.approx(np.average(contrast, weights=frame.w))
    # At a knot the slope is the mean of those on either side.
    rows = res.margins("k", average=False)
    central = (
        res.predict(frame.assign(k=frame.k + 0.5)) - res.predict(frame.assign(k=frame.k - 0.5))
    )[frame.k.isin([2, 3])]
    np.testing.assert_allclose(rows.effect[central.index], central, atol=1e-6)
    west = frame.g == "west"
    grouped = sf.fit("y ~ a * g", frame).margins("a", by="g").set_index("by g")
    rows = sf.fit("y ~ log(a)", frame).margins("a", average=False)
    outside = sf.fit("y ~ log(a)", frame).margins("a", by=frame.g).set_index("by g")
    assert outside.effect["west"] == pytest.approx(rows.effect[west].mean())
    assert grouped.effect["west"] == pytest.approx(sf.fit("y ~ a", frame[west]).params.a)


def test_steps_get_contrasts_and_collinear_effects_are_not_identified(frame):
    assert sf.fit("y ~ em(a, smooth=none) + (b > 0)", frame).margins().kind.tolist() == ["+1", "+1"]
    res = sf.fit("y ~ tc(a) + twin + b", frame.assign(twin=2 * frame.a))
    assert res.margins().note.tolist() == ["not identified", "not identified", ""]
    assert res.turning_points().kind.tolist() == ["not identified"]
    assert "not identified" in res.plot().axes[0].get_ylabel()


def test_turning_points():
    x = np.arange(1.0, 41)
    (peak,) = (
        sf.fit("y ~ tc(log(x), smooth=none)", {"x": x, "y": -abs(np.log(x / 12))})
        .turning_points()
        .itertuples()
    )
    assert (peak.at, peak.kind) == (pytest.approx(12), "peak")
    assert sf.fit("y ~ x + I(x**2)", {"x": x, "y": (x - 7.3) ** 2}).turning_points("x")["at"][
        0
    ] == pytest.approx(7.3)


def test_prediction_intervals_adapt_to_skewed_heteroskedastic_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=6000)
    data = pd.DataFrame({"x": x, "y": np.sqrt(x) + (0.1 + x) * (rng.exponential(size=6000) - 1)})
    new = data[2000:]
    band = sf.fit("y ~ tc(x)", data[:2000]).get_prediction(new).summary_frame()
    is_covered = new.y.between(band.obs_ci_lower, band.obs_ci_upper)
    assert is_covered.groupby(new.x > 0.5).mean().between(0.92, 0.98).all()
    assert (band.obs_ci_upper - band["mean"]).mean() > 2 * (band["mean"] - band.obs_ci_lower).mean()


def test_an_empty_corner_inside_the_box_is_extrapolation():
    a, b = np.random.default_rng(0).uniform(size=(2, 1500))
    data = pd.DataFrame({"a": a, "b": b, "y": a * b})[(a < 0.4) | (b < 0.4)]
    res = sf.fit("y ~ tc(a, b, knots=5)", data)
    new = {"a": [0.2, 0.9, 0.9, 0.6, 1.2, np.nan], "b": [0.2, 0.2, 0.9, 0.6, 0.1, 0.1]}
    assert res.get_prediction(new).summary_frame().extrapolated.tolist() == [0, 0, 1, 1, 1, 1]
    assert not res.get_prediction().summary_frame().extrapolated.any()


def test_between_the_values_of_an_integer_covariate_is_not_extrapolation():
    x = np.arange(3000) % 5
    res = sf.fit("y ~ tc(x)", {"x": x, "y": np.sin(np.arange(3000))})
    assert not res.get_prediction({"x": np.linspace(0, 4, 50)}).summary_frame().extrapolated.any()


def test_folds_do_not_split_clusters(frame):
    sample = sf.Model("y ~ tc(a)", frame, cluster=np.arange(200) % 12)._bound_model.sample
    folds = pd.Series(sample.assign_folds(5, np.random.default_rng(0)))
    assert folds.groupby(sample.clusters).nunique().eq(1).all()


def test_maxmin_slopes_are_compared_with_an_unconstrained_spline(frame):
    piecewise, smooth = (
        sf.fit(f"y ~ {term} + b", frame).margins("a").iloc[0]
        for term in ("maxmin(a, pieces=4)", "mars(a, V=1)")
    )
    assert piecewise.spline_effect == pytest.approx(smooth.spline_effect)
    assert piecewise.std_err >= abs(piecewise.effect - smooth.spline_effect)


def build_dense_model(res):
    """Return the unconstrained model's columns with dummies, its penalty and coefficient map."""
    unconstrained, sample = res.state.unconstrained_model, res.state.sample
    bound_model, model_matrix = unconstrained.bound_model, unconstrained.model_matrix
    maps, penalties = [np.eye(model_matrix.offsets[0])], [np.zeros(model_matrix.offsets[0])]
    for level, layout in enumerate(bound_model.layouts.values()):
        block = layout.block
        maps += [np.column_stack([block.prior.transform, *[block.prior.constant] * bool(level)])]
        is_penalized = block.prior.groups.any(axis=0)
        penalties += [np.where(is_penalized, block.penalties, 0), np.zeros(int(level > 0))]
    coefficient_map = linalg.block_diag(*maps)
    dummies = [np.eye(codes.max() + 1)[codes][:, 1:] for codes in sample.inputs.effects.T]
    columns = np.hstack(
        [to_dense(model_matrix.build_model_matrix(sample.inputs)) @ coefficient_map, *dummies]
    )
    extra = columns.shape[1] - coefficient_map.shape[1]
    penalty = np.diag(np.pad(np.concatenate(penalties), (0, extra)))
    return columns, penalty, np.pad(coefficient_map, ((0, 0), (0, extra)))


@pytest.mark.parametrize("max_dense_entries", [0, 10**6], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("terms", "cov_type"),
    [
        *product(["tc(a, c) + b", "em(a, by=h) + b", "tc(k) + h"], ["classical", "HC1", "HC3"]),
        *product(["tc(a) + b | g"], ["classical", "HC1"]),
    ],
)
def test_the_covariance_is_the_dense_sandwich(
    frame, terms, cov_type, max_dense_entries, monkeypatch
):
    monkeypatch.setattr("shapeform.arrays.MAX_DENSE_ENTRIES", max_dense_entries)
    monkeypatch.setattr("shapeform.linalg.design_matrix.MAX_DENSE_ENTRIES", max_dense_entries)
    res = sf.fit(f"y ~ {terms}", frame, "w", cov_type=cov_type)
    columns, penalty, coefficient_map = build_dense_model(res)
    sqrt_weights = np.sqrt(res.state.unconstrained_model.bound_model.row_weights)
    x, y = columns * sqrt_weights[:, None], res.state.sample.response * sqrt_weights
    bread = np.linalg.inv(x.T @ x + penalty)
    residual, leverage = y - x @ bread @ x.T @ y, np.sum(x @ bread * x, axis=1)
    df = 200 - leverage.sum()
    noise_variance = residual @ residual / df
    squares = {
        "classical": np.full(200, noise_variance),
        "HC1": residual**2 * 200 / df,
        "HC3": (residual / (1 - leverage)) ** 2,
    }[cov_type]
    covariance = bread @ (x.T * squares @ x + noise_variance * penalty) @ bread
    estimator = res.state.covariance
    contrasts = np.diff(
        to_dense(estimator.basis.build_model_matrix(res.state.sample.inputs))[::20], axis=0
    )
    expected = np.sqrt(
        np.diag(contrasts @ coefficient_map @ covariance @ coefficient_map.T @ contrasts.T)
    )
    np.testing.assert_allclose(estimator.compute_se(contrasts, np.zeros(9)), expected, 1e-6, 1e-12)
    np.testing.assert_allclose(res.state.leverage, leverage, rtol=1e-6)
    regression = res.state.unconstrained_model.regression
    jackknife_values = inflate_residuals(regression, 1) / np.sqrt(regression.weights)
    np.testing.assert_allclose(
        jackknife_values * sqrt_weights, residual / (1 - leverage), atol=1e-7
    )


def test_clustered_errors_of_a_shaped_model_are_near_the_jackknife(frame):
    frame["id"] = np.arange(200) % 20
    res = sf.fit("y ~ tc(a) + b", frame, cluster="id")
    (x, penalty, _), sample = build_dense_model(res), res.state.sample

    def estimate_slope(row_mask):
        return np.linalg.solve(
            x[row_mask].T @ x[row_mask] + penalty, sample.response[row_mask] @ x[row_mask]
        )[1]

    jackknife_values = np.array([estimate_slope(sample.clusters != k) for k in range(20)])
    jackknife = np.linalg.norm(jackknife_values - estimate_slope(sample.clusters >= 0))
    assert res.bse.b == pytest.approx(jackknife, rel=0.03)


@pytest.mark.parametrize(("extra", "differ"), [("5", False), ("a", True), ("(a - 3) ** 2", True)])
def test_groups_may_differ_by_constants(frame, extra, differ):
    noise = 0.1 * np.random.default_rng(1).normal(size=200)
    frame["y"] = (
        3 * np.log(frame.a) - (frame.h == "yes") * frame.eval(f"0 * a + {extra}") / 5 + noise
    )
    assert (sf.fit("y ~ tc(a, by=h)", frame).test("groups").pvalue < 0.01) == differ


@pytest.mark.parametrize("options", ["", ", smooth=none"])
def test_term_edfs_sum_to_df_model(frame, options):
    frame["twin"] = 2 * frame.b
    res = sf.fit(f"y ~ tc(a{options}) + g + b + twin + lin(c, increasing)", frame)
    assert sum(term.edf for term in res.terms) == pytest.approx(res.df_model)
    assert [term.edf for term in res.terms[1:4]] == [frame.g.nunique() - 1, 1, 0]
    assert ("piecewise linear" in str(res.summary())) == bool(options)


def test_scale_uses_the_effective_residual_df(frame):
    res = sf.fit("y ~ tc(a) + b", frame)
    assert res.scale == pytest.approx(res.ssr / res.df_resid)


def test_many_covariates_still_get_errors():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(300, 25))).add_prefix("x")
    term = f"maxmin({', '.join(data)}, K=1, L=1)"
    res = sf.fit(f"y ~ {term} + z", data.assign(y=rng.normal(size=300), z=rng.normal(size=300)))
    assert res.bse.z == pytest.approx(300**-0.5, rel=0.5)
