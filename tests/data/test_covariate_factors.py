"""Factors, listed interactions and missing-value indicators among the covariates of ``spline``."""

import sqlite3

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.data.sample import prepare_sample
from shapeform.export.design import SavedDesign
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.smooth.sizing import list_interactions


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.uniform(size=(120, 5)), columns=list("abcde"))
    return frame.assign(
        y=frame.a + rng.normal(0, 0.1, 120),
        g=rng.choice(["north", "east", "west"], 120),
        k=rng.choice([10, 30], 120),
        flag=rng.random(120) < 0.5,
        day=pd.date_range("2024-01-01", periods=120),
        grade=pd.Categorical(rng.choice(["low", "high"], 120), ["low", "high"], ordered=True),
    )


def restore_design(design):
    text = SavedDesign.from_attributes(design).model_dump_json()
    return SavedDesign.model_validate_json(text).restore()


def test_factors_are_coded_by_their_sorted_levels(data):
    design, sample = prepare_sample(sf.parse("y ~ spline(a, g, C(k), flag, day, grade)"), data)
    (term,) = design.graph.shaped
    assert term.level_counts == (0, 3, 2, 0, 0, 0)
    assert design.get_covariate_levels(term.x[1]) == ["east", "north", "west"]
    assert restore_design(design).graph == design.graph
    for index, name in ((1, "g"), (2, "k")):
        expected = np.unique(data[name], return_inverse=True)[1][sample.position]
        np.testing.assert_array_equal(sample.inputs.covariates[0][:, index], expected)


def test_a_term_without_factors_has_no_level_counts(data):
    design, _ = prepare_sample(sf.parse("y ~ spline(a, grade, flag) + g"), data)
    assert design.graph.shaped[0].level_counts == ()


def test_an_unseen_level_has_the_code_minus_one(data):
    design, _ = prepare_sample(sf.parse("y ~ spline(a, g)"), data)
    inputs = design.build_inputs(design.read_table({"a": [0.5, 0.5], "g": ["south", "west"]}))
    assert inputs.covariates[0][:, 1].tolist() == [-1, 2]
    assert inputs.is_known.all()


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("spline(a, g, increasing)", "g is an unordered factor, so it cannot be increasing"),
        ("spline(a, C(k), convex=[k])", "cannot be convex"),
        ("spline(g, unimodal)", "cannot be unimodal"),
        ("spline(a, g, knots=[4, 4])", "knots=4 cannot apply"),
        ("spline(g, bins=3)", "bins=3 cannot apply"),
        ("tc(a, g)", "must be numeric or ordered"),
        ("spline(a, damaged)", "looks like numbers"),
        ("spline(a, b, s=2, interactions=[a:b])", "either s or interactions"),
        ("spline(a, b, interactions=[a:c])", "lists c, which is not a covariate"),
        ("spline(a, b, interactions=[a:a])", "2 to 3 different"),
        ("spline(a, b, c, d, interactions=[a:b:c:d])", "2 to 3 different"),
        ("spline(a, b, interactions=[a:b, b:a])", "twice"),
    ],
)
def test_invalid_terms_are_rejected(data, term, message):
    data["damaged"] = ["1.5o", *data.b.astype(str)[1:]]
    with pytest.raises(sf.ShapeformError, match=message):
        prepare_sample(sf.parse(f"y ~ {term}"), data)


@pytest.mark.parametrize("knots", ["4", "[4, all]"])
def test_knots_apply_to_the_numeric_covariates(data, knots):
    design, _ = prepare_sample(sf.parse(f"y ~ spline(a, g, knots={knots})"), data)
    assert [spacing.rule for spacing in design.graph.shaped[0].spacing] == ["knots", "all"]


def test_listed_interactions_replace_the_default_ones():
    (term,) = sf.parse("y ~ spline(a, log(b), C(k), d, interactions=[d:k:a, log(b):a])").shaped
    assert list_interactions(BasisSpec(term)) == ((0, 1), (0, 2, 3))
    assert term.s == 3
    terms = ("spline(a, b, c, d)", "spline(a, b, c, d, e)", "tc(a, b, c, d, e)")
    assert [sf.parse(f"y ~ {term}").shaped[0].s for term in terms] == [2, 3, 2]


def test_no_listed_interaction_gives_the_additive_fit(data):
    actual = sf.fit("y ~ spline(a, b, interactions=[])", data).fittedvalues
    np.testing.assert_allclose(actual, sf.fit("y ~ spline(a, b, s=1)", data).fittedvalues)


@pytest.mark.parametrize(
    ("term", "indicator_columns", "added_labels"),
    [
        ("spline(a, b, c, d, e, increasing=[a])", ("a",), []),
        ("spline(log(a), g, knots=4)", ("a",), []),
        ("spline(b, g)", (), []),
        ("spline(a, g, isna(a))", (), []),
        ("spline(a, b)", (), ["re(isna(a))"]),
    ],
)
def test_missing_indicators_are_covariates_of_a_tabular_term(
    data, term, indicator_columns, added_labels
):
    data.loc[:9, "a"], data.loc[5:19, "g"] = np.nan, None
    design, sample = prepare_sample(sf.parse(f"y ~ {term}"), data, missing="indicator")
    assert [term.label for term in design.graph.terms] == [term, *added_labels]
    assert design.graph.terms[0].indicator_columns == indicator_columns
    assert restore_design(design).graph == design.graph
    if indicator_columns:
        expected = data.a.isna().to_numpy()[sample.position]
        np.testing.assert_array_equal(sample.inputs.covariates[0][:, -1], expected)


@pytest.mark.parametrize(("missing_count", "expected"), [(0, -1), (10, 3)])
def test_a_missing_factor_is_a_level_if_training_rows_had_it(data, missing_count, expected):
    data.loc[data.index < missing_count, "g"] = None
    design, _ = prepare_sample(sf.parse("y ~ spline(a, g)"), data, missing="indicator")
    inputs = design.build_inputs(design.read_table({"a": [0.5, 0.5], "g": [None, "east"]}))
    assert inputs.covariates[0][:, 1].tolist() == [expected, 0]


@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_sql_agrees_with_predict_at_seen_unseen_and_missing_levels(data, missing):
    results = sf.fit("y ~ spline(a, g, C(k), s=1)", data, missing=missing)
    new = pd.DataFrame({"a": 0.5, "g": ["west", "east", "south", None], "k": [10, 20, 30, 10]})
    connection = sqlite3.connect(":memory:")
    new.to_sql("new", connection)
    actual = pd.read_sql(results.to_sql("new", dialect="sqlite"), connection).iloc[:, -1]
    connection.close()
    np.testing.assert_allclose(actual, results.predict(new), atol=1e-9)
