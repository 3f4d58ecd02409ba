"""Ordinary terms agree with statsmodels, and known formulaic defects are avoided."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf


@pytest.mark.pairwise(terms=lambda terms: terms.startswith("0"))
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "a + b",
        "0 + a + g",
        "a*g",
        "g*h",
        "g:h",
        "a:g",
        "g/a",
        "(a + b + g)**2",
        "C(k) + I(a**2)",
        "center(a)*b",
        "0 + a",
    ],
)
def test_agrees_with_statsmodels(frame, terms, weighted):
    expected = smf.wls(f"y ~ {terms}", frame, weights=frame.w if weighted else 1.0).fit()
    actual = sf.fit(f"y ~ {terms}", frame, weights="w" if weighted else None)
    assert set(actual.params.index) == set(expected.params.index)
    np.testing.assert_allclose(actual.params[expected.params.index], expected.params, rtol=1e-8)
    for name in ("fittedvalues", "resid", "ssr", "rsquared", "nobs", "df_model"):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-10
        )
    np.testing.assert_allclose(actual.predict(frame[:9]), expected.predict(frame[:9]), rtol=1e-8)


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize(
    ("terms", "reference_terms"),
    [
        ("bs(a, df=5)", "bs(a, df=5)"),
        ("cr(a, df=4)", "cr(a, df=4)"),
        ("poly(a, 3)", "a + I(a**2) + I(a**3)"),
        ("poly(a, 2, raw=True):g", "(a + I(a**2)):g"),
        ("scale(a) + lin(b, log(c))", "a + b + np.log(c)"),
        ("C(g, ref='west') + factor(min(k, 3))", "g + C(np.minimum(k, 3))"),
        ("cut(a, [1, 2, 4, 5])", "I(a > 2) + I(a > 4)"),
        ("where(g == 'east' | !(b < 0), a, 0)", "np.where((g == 'east') | (b >= 0), a, 0)"),
        ("clip(a, 2, 3) + (2 < a <= 3)", "np.clip(a, 2, 3) + I((a > 2) & (a <= 3))"),
    ],
)
def test_functions_replay_on_new_rows(frame, terms, reference_terms):
    expected = smf.ols(f"y ~ {reference_terms}", frame).fit().fittedvalues
    res = sf.fit(f"y ~ {terms}", frame)
    np.testing.assert_allclose(res.predict(frame[:3]), expected[:3], rtol=1e-8)
    assert res.predict(frame[:1]).item() == pytest.approx(expected.iloc[0])
    assert res.predict(frame[:0]).empty
    assert res.params.notna().all()


def test_reference_level(frame):
    names = sf.fit("y ~ C(k, ref=3)", frame).params.index
    assert [name[-5:] for name in names[1:]] == ["[T.1]", "[T.2]", "[T.4]"]
    with pytest.raises(sf.DataError, match="no level 'wset'.*'west'"):
        sf.fit("y ~ C(g, ref='wset')", frame)


def test_an_unseen_level_is_not_the_reference(frame):
    res, new = sf.fit("y ~ g", frame), pd.DataFrame({"g": ["east", "south"]})
    with pytest.raises(sf.DataError, match="unseen level 'south' in row 1"):
        res.predict(new)
    assert res.predict(new, unseen="nan").isna().tolist() == [False, True]


def test_missing_values_predict_nan_on_the_callers_index(frame):
    new = pd.DataFrame({"g": ["east", None, "west"], "a": [2, 2, np.nan]}, index=["p", "q", "p"])
    res = sf.fit("log(y) ~ g + tc(a)", frame)
    predicted = res.predict(new)
    assert predicted.isna().tolist() == [False, True, True]
    assert (predicted.name, list(predicted.index)) == ("log(y)", ["p", "q", "p"])
    assert res.predict(new[1:]).isna().all()
    assert res.predict(new[:0]).empty


def test_one_nan_under_center_drops_one_row(frame):
    frame.loc[1003, "a"] = np.nan
    res = sf.fit("y ~ center(a) + scale(b)", frame)
    assert res.params.equals(sf.fit("y ~ center(a) + scale(b)", frame.dropna()).params)
    assert res.nobs == 199
    assert "1 row dropped: missing a" in str(res.summary())
    with pytest.raises(sf.DataError, match="a is missing in row 1003"):
        sf.fit("y ~ a", frame, missing="raise")


@pytest.mark.parametrize(
    ("terms", "value"), [("log(a)", 0), ("tc(sqrt(a))", -1), ("a", np.inf), ("I(log(a) > 0)", -1)]
)
def test_undefined_values_are_errors(frame, terms, value):
    frame.loc[1007, "a"] = value
    with pytest.raises(sf.DataError, match="infinite or undefined in row 1007"):
        sf.fit(f"y ~ {terms}", frame)


def test_a_column_cannot_change_kind(frame):
    with pytest.raises(sf.DataError, match="unseen level 1.5"):
        sf.fit("y ~ g", frame).predict({"g": [1.5]})
    with pytest.raises(sf.DataError, match="a must be numeric"):
        sf.fit("y ~ a", frame).predict({"a": ["east"]})


def test_levels_match_across_dtypes(frame):
    res = sf.fit("y ~ C(k)", frame)
    assert res.predict({"k": [2.0]}).equals(res.predict({"k": np.array([2], "int8")}))


@pytest.mark.parametrize("dtype", ["string", "string[pyarrow]", "category", object])
def test_every_kind_of_text_is_encoded(frame, dtype):
    assert sf.fit("y ~ g", frame.astype({"g": dtype})).params.equals(sf.fit("y ~ g", frame).params)


def test_small_integers_do_not_overflow(frame):
    frame["k"] *= 30
    formula = "y ~ I(k * k) + k:I(k + 100)"
    assert sf.fit(formula, frame.astype({"k": "int8"})).params.equals(sf.fit(formula, frame).params)


def test_repeated_transforms_replay_and_fits_share_no_state(frame):
    formula = "y ~ I(center(a) * center(a)) + poly(b, 2)"
    first = sf.fit(formula, frame)
    second = sf.fit(formula, frame.assign(a=frame.a + 100, b=frame.b * 7))
    np.testing.assert_allclose(first.predict(frame[:2]), first.fittedvalues[:2])
    np.testing.assert_allclose(second.params, first.params)


def test_division_in_a_covariate_is_one_column(frame):
    ratio = sf.fit("y ~ tc(r)", frame.assign(r=frame.b / frame.a))
    assert sf.fit("y ~ tc(b/a)", frame).ssr == pytest.approx(ratio.ssr)


def test_columns_may_share_a_functions_name(frame):
    renamed = frame.rename(columns={"g": "C", "a": "log"})
    assert sf.fit("y ~ C(C) + log(log)", renamed).ssr == sf.fit("y ~ C(g) + log(a)", frame).ssr


def test_a_column_name_is_never_code(frame):
    name = "__import__('sys').exit(3)"
    assert name in sf.fit(f"y ~ `{name}`", frame.rename(columns={"a": name})).params


def test_a_shared_expression_is_evaluated_once(frame, monkeypatch):
    from shapeform.data import expressions

    calls = []
    monkeypatch.setitem(expressions._FUNCTIONS, "log", lambda v: calls.append(1) or np.log(v))
    sf.fit("y ~ tc(log(a)) + log(a):b + I(log(a) * c)", frame)
    assert len(calls) == 1


@pytest.mark.parametrize(
    "terms",
    [
        "a + (a | k)",
        "a + (a | g)",
        "(a + b | k)",
        "(a > 3 | k)",
        "(a | k > 2 | b > 0)",
        "b:(a | k)",
        "lin((a | k))",
        "b + re((a | k))",
        "b | (a | k)",
        "1 | b ~ (a | k)",
    ],
)
def test_a_bar_with_a_non_boolean_operand_is_rejected(frame, terms):
    with pytest.raises(sf.FormulaError, match="logical OR"):
        sf.fit(f"y ~ {terms}", frame)


@pytest.mark.parametrize(
    "term", ["(a > 3 | b > 0)", "(large | positive)", "I(large | 2 * positive)"]
)
def test_a_bar_between_conditions_is_a_logical_or(frame, term):
    data = frame.assign(large=frame.a > 3, positive=1 * (frame.b > 0))
    expected = data.y.groupby((data.a > 3) | (data.b > 0)).transform("mean")
    np.testing.assert_allclose(sf.fit(f"y ~ {term}", data).predict(data), expected)
