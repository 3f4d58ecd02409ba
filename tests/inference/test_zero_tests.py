"""The test that a term is zero, and the comparison of nested models."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import shapeform as sf


@pytest.fixture(scope="module")
def data():
    rng, row_count = np.random.default_rng(0), 300
    frame = pd.DataFrame(rng.random((row_count, 3)), columns=list("abc"))
    frame["f"], frame["g"] = rng.choice(list("pqrs"), row_count), np.arange(row_count) % 20
    frame["w"], frame["noise"] = rng.random(20)[frame.g], rng.normal(size=row_count)
    frame["effect"] = rng.normal(size=20)[frame.g]
    return frame.assign(y=2 * frame.a + frame.noise)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [("a", "a + f"), ("a + f", "a * f"), ("g", "C(g)"), ("1", "a + I(a ** 2)")],
)
def test_linear_models_match_the_f_test_of_statsmodels(data, smaller, larger):
    formulas = f"y ~ {smaller}", f"y ~ {larger}"
    null, full = (smf.ols(formula, data).fit() for formula in formulas)
    test = sf.compare_nested(*(sf.fit(formula, data) for formula in formulas))
    assert (test.statistic, test.pvalue) == pytest.approx(full.compare_f_test(null)[:2])


def test_a_factor_has_the_wald_test_of_statsmodels(data):
    res, expected = sf.fit("y ~ a + C(f)", data), smf.ols("y ~ a + C(f)", data).fit()
    pvalue = expected.wald_test_terms(scalar=True).table.pvalue["C(f)"]
    assert res.test("zero", "f").pvalue == pytest.approx(pvalue)
    assert res.test("zero", "a").pvalue == pytest.approx(res.pvalues["a"])
    assert f"p = {pvalue:.4g}" in str(res.summary())


def test_a_clustered_factor_has_hotellings_test(data):
    """With every level once in each cluster, it is the test of the clusters' differences."""
    panel = data[:80].assign(f=np.arange(80) // 20)
    differences = np.diff(panel.y.to_numpy().reshape(4, 20), axis=0)
    mean = differences.mean(axis=1)
    t_squared = 20 * mean @ np.linalg.solve(np.cov(differences), mean)
    test = sf.fit("y ~ C(f)", panel, cluster="g").test("zero", "f")
    assert test.name == "F(3, 17)"
    assert test.statistic == pytest.approx(t_squared * 17 / (19 * 3) * 76 / 79)


def test_a_straight_curve_has_stars_and_a_loaded_model_keeps_them(data, tmp_path):
    res = sf.fit("y ~ spline(a) + spline(b) + f", data)
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert res.test("curvature").pvalue > 0.1
    for model in (res, loaded):
        rows = {row[0]: row[1] for row in sf.summary_table(model).grids[0].rows}
        assert (rows["spline(a)"], rows["spline(b)"]) == ("yes***", "yes")
    for index in range(3):
        assert loaded.test("zero", index).pvalue == pytest.approx(res.test("zero", index).pvalue)


@pytest.mark.parametrize(
    ("term", "truth"),
    [
        ("spline(a)", "cos(12 * a)"),
        ("spline(a)", "sin(30 * a)"),
        ("spline(a, b)", "12 * (a - 0.5) * (b - 0.5)"),
        ("spline(a, by=f)", "3 * (a - 0.5) * (2 * (f < 'r') - 1)"),
        ("em(a)", "2 * (a > 0.9)"),
        ("re(g)", "effect"),
        ("re(g; a)", "4 * effect * (a - 0.5)"),
    ],
)
def test_effects_without_a_trend_are_detected(data, term, truth):
    sample = data.assign(y=data.eval(truth, engine="python") + data.noise)
    assert sf.fit(f"y ~ {term}", sample).test("zero").pvalue < 0.01


def test_a_direction_makes_the_test_one_sided(data):
    assert sf.fit("y ~ spline(a, decreasing)", data).test("zero").pvalue > 0.9


def test_a_covariate_of_the_levels_has_the_statistic_of_their_means(data):
    sample = data.assign(y=8 * data.w + data.effect + 0.3 * data.noise)
    means = sample.groupby("g")[["w", "y"]].mean()
    expected = stats.norm.isf(stats.linregress(means.w, means.y).pvalue / 2)
    test = sf.fit("y ~ spline(w) + re(g)", sample).test("zero")
    assert test.statistic == pytest.approx(expected, rel=0.15)


def test_a_random_intercept_is_close_to_the_analysis_of_variance(data):
    expected = stats.f_oneway(*(group for _, group in data.groupby("g").noise)).pvalue
    res = sf.fit("noise ~ re(g)", data)
    assert res.test("zero").pvalue == pytest.approx(expected, abs=0.05)
    assert sf.compare_nested(sf.fit("noise ~ 1", data), res).pvalue == pytest.approx(
        expected, abs=0.05
    )


def test_adding_one_term_is_its_zero_test(data):
    """The models order and merge their rows differently."""
    smaller, larger = (sf.fit(f"y ~ {terms}", data) for terms in ("f", "spline(a) + f"))
    expected = larger.test("zero").statistic
    assert sf.compare_nested(smaller, larger).statistic == pytest.approx(expected)


@pytest.mark.parametrize(
    ("smaller", "larger", "truth"),
    [
        ("a", "spline(a)", "cos(6 * a)"),
        ("spline(a) + spline(b)", "spline(a, b)", "12 * a * b"),
        ("a + re(g)", "a + re(g; a)", "4 * effect * (a - 0.5)"),
    ],
)
def test_only_the_added_structure_is_tested(data, smaller, larger, truth):
    pvalues = []
    for y in (data.y, data.y + data.eval(truth)):
        fits = (sf.fit(f"y ~ {terms}", data.assign(y=y)) for terms in (smaller, larger))
        pvalues.append(sf.compare_nested(*fits).pvalue)
    assert pvalues[0] > 0.05 > 0.01 > pvalues[1]


@pytest.mark.parametrize(
    ("smaller", "larger", "message"),
    [
        ("y ~ a", "y ~ b + c", "not nested: smaller has a"),
        ("y ~ a + f", "y ~ a", "not nested: smaller has f"),
        ("y ~ spline(a)", "y ~ a + b", "not nested: smaller has spline"),
        ("y ~ spline(a)", "y ~ spline(a, increasing) + b", "not nested"),
        ("y ~ spline(a, increasing)", "y ~ spline(a)", "only in their shapes"),
        ("y ~ I(b ** 2)", "y ~ spline(a; b)", "not nested"),
        ("y ~ spline(a, b)", "y ~ spline(a, b, c, interactions=[a:c])", "not nested"),
        ("y ~ a", "y ~ a", "the same model"),
        ("y ~ a", "b ~ a + c", "same response"),
        ("y ~ a", "y ~ a + b | g", "same fixed effects"),
    ],
)
def test_models_that_are_not_nested_are_rejected(data, smaller, larger, message):
    with pytest.raises(sf.ConfigError, match=message):
        sf.compare_nested(sf.fit(smaller, data), sf.fit(larger, data))


def test_different_data_are_rejected(data):
    smaller = sf.fit("y ~ a", data)
    with pytest.raises(sf.DataError, match="different rows: 300 for smaller and 299"):
        sf.compare_nested(smaller, sf.fit("y ~ a + b", data.assign(b=data.b.shift())))
    with pytest.raises(sf.DataError, match="different values of the column 'y'"):
        sf.compare_nested(smaller, sf.fit("y ~ a + b", data.assign(y=-data.y)))
    with pytest.raises(sf.DataError, match="without cluster="):
        sf.fit("y ~ re(g)", data, cluster="g").test("zero")
