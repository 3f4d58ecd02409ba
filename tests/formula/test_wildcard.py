"""The wildcard ``.``, its exclusions, and errors about long formulas."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.cli import main
from shapeform.data.sample import prepare_sample
from shapeform.export.design import SavedDesign


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(80), "a": rng.uniform(1, 2, 80), "b": rng.random(80)})
    return frame.assign(
        g=rng.choice(["north", "east"], 80),
        constant=3.0,
        empty=np.nan,
        y=frame.a + rng.normal(0, 0.1, 80),
    )


def expand_formula(formula, data, **options):
    return prepare_sample(sf.parse(formula), data, **options)[0].graph


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        (".", "id + a + b + g"),
        (". - id", "a + b + g"),
        ("0 + . - (id + g)", "0 + a + b"),
        (". - id + tc(a) | g", "b + tc(a) | g"),
        (". - id + a*b - a", "g + b + a:b"),
        (". - g | a ~ id", "b | a ~ id"),
        ("spline(., -id, increasing=[b])", "spline(a, b, g, increasing=[b])"),
        ("spline(. - id - g, s=1)", "spline(a, b, s=1)"),
        ("spline(.) - id + b", "spline(a, g) + b"),
        ("spline(., log(a), -id)", "spline(b, g, log(a))"),
        ("spline(., -id, by=g, knots=[3, 4])", "spline(a, b, by=g, knots=[3, 4])"),
        ("spline(., C(id), interactions=[id:a])", "spline(a, b, g, C(id), interactions=[id:a])"),
        ("spline(., -id, convex=constant)", "spline(a, b, g, constant, convex=constant)"),
        (". - id subject to fit(a=1) >= 0", "a + b + g subject to fit(a=1) >= 0"),
    ],
)
def test_the_wildcard_equals_the_listed_columns(data, rhs, expected):
    graph = sf.parse(f"y ~ {rhs}")
    assert sf.parse(graph.text) == graph == sf.parse(str(graph))
    expanded = expand_formula(f"y ~ {rhs}", data)
    assert expanded.text == f"y ~ {expected}"
    assert expanded == expand_formula(f"y ~ {expected}", data)


def test_the_wildcard_omits_weights_offsets_and_clusters(data):
    options = {"weights": "b", "offset": "log(a)", "cluster": ["id"]}
    assert expand_formula("y ~ .", data, **options).text == "y ~ g"
    assert expand_formula("y ~ . - id", data, weights=data.b).text == "y ~ a + g"
    assert expand_formula("y ~ . - id", data, weights=1 / data.b).text == "y ~ a + b + g"


def test_only_rows_with_a_response_decide_whether_a_column_is_constant(data):
    data.loc[:9, ["y", "constant"]] = [np.nan, 4.0]
    assert expand_formula("y ~ . - id", data).text == "y ~ a + b + g"


def test_a_column_of_one_value_or_missing_is_an_indicator(data):
    data.loc[:9, "constant"] = np.nan
    assert expand_formula("y ~ . - id", data).text == "y ~ a + b + g"
    graph = expand_formula("y ~ . - id", data, missing="indicator")
    assert graph.text == "y ~ a + b + g + isna(constant)"


@pytest.mark.parametrize("rhs", [".", "spline(.)"])
def test_any_column_name_survives_saving(rhs):
    names = ["net pay", "a.b", ".", "increasing", "unimodal", "for", "in", "subject to", "a`b"]
    names += [7, 2.5, ("x", 1), "# 1", "it's", "a\nb", "s", "log", "-a", "np.log"]
    values = np.random.default_rng(0).random((40, len(names) + 1))
    frame = pd.DataFrame(values, columns=["y", *names])
    design, _ = prepare_sample(sf.parse(f"y ~ {rhs}"), frame)
    restored = SavedDesign.from_attributes(design).restore()
    assert [column.name for column in restored.graph.predictors] == list(map(str, names))
    inputs = restored.build_inputs(restored.read_table(frame))
    np.testing.assert_array_equal(inputs.covariates.get(0, inputs.linear), values[:, 1:])


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ spline(., -idd)", "no column 'idd'; did you mean 'id'"),
        ("y ~ . - idd", "did you mean 'id'"),
        ("y ~ spline(., increasing=[constnt])", "did you mean 'constant'"),
        ("y ~ spline(., -a, increasing=[a])", "not a covariate"),
        ("y ~ spline(., -id, -a, -b, -g)", "matches no column"),
        ("y ~ spline(., nope(a), increasing=[b])", "unknown function"),
        ("y ~ spline(.) + .", "at most one"),
        ("y ~ . subject to fit(z=1) >= 0", "no term reads"),
        ("y ~ . subject to . >= 0", r"\."),
        *[
            (formula, "must stand alone")
            for formula in (". ~ a", "y ~ tc(.)", "y ~ .:a", "y ~ log(.)", "y ~ a | .", "y ~ a - .")
        ],
    ],
)
def test_invalid_wildcards_are_rejected(data, formula, message):
    with pytest.raises(sf.FormulaError, match=message):
        expand_formula(formula, data)


def test_a_negated_covariate_without_a_wildcard_is_arithmetic():
    assert str(sf.parse("y ~ spline(-a, b)").shaped[0].x[0]) == "-a"


def test_the_command_line_parses_every_matched_column(data, tmp_path):
    data.assign(ID=["1,234", "x"] * 40).drop(columns="id").to_csv(tmp_path / "data.csv")
    arguments = ["fit", "y ~ . - id", str(tmp_path / "data.csv"), "--offset", "log(b)"]
    main([*arguments, "--save", str(tmp_path / "model.json")])
    expected = sf.fit("y ~ a + g", data, offset="log(b)").params
    pd.testing.assert_series_equal(sf.load(tmp_path / "model.json").params, expected)


def test_an_estimator_expands_the_wildcard_on_an_array(data):
    X = data[["a", "b"]].to_numpy()
    actual = sf.ShapeRegressor("spline(., increasing=[x0], s=1)").fit(X, data.y).predict(X)
    expected = sf.fit("y ~ spline(a, b, increasing=[a], s=1)", data).fittedvalues
    np.testing.assert_allclose(actual, expected)


def test_a_study_expands_the_wildcard_without_its_group_column(data):
    tree = {"baseline": "random_forest", "params": {"n_estimators": 2}}
    models = {"dot": "y ~ . - id", "listed": "y ~ a + b + g"}
    models |= {f"tree {name}": {"formula": text, **tree} for name, text in models.items()}
    config = {"models": models, "resampling": {"scheme": "group", "column": "site", "folds": 2}}
    study = sf.compare(config, data=data.assign(site=data.id % 4))
    scores = study.scores.pivot(index="split", columns="model", values="score").to_dict("list")
    assert np.isfinite(list(scores.values())).all()
    assert (scores["dot"], scores["tree dot"]) == (scores["listed"], scores["tree listed"])


def test_spline_takes_500_covariates():
    frame = pd.DataFrame(np.random.default_rng(0).random((5, 502))).add_prefix(
        "a long column name "
    )
    formula = "`a long column name 0` ~ spline(.)"
    assert len(expand_formula(formula, frame.iloc[:, :501]).shaped[0].x) == 500
    with pytest.raises(sf.FormulaError, match="at most 500 covariates, not 501"):
        expand_formula(formula, frame)


def test_an_error_shows_only_the_relevant_part_of_a_long_formula():
    names = [f"column_{index}" for index in range(60)]
    term = f"spline({', '.join(names)}, increasing=[column_3, `a)`], by=g)"
    with pytest.raises(sf.FormulaError) as raised:
        sf.parse(f"y ~ {term}")
    cause, excerpt, carets = str(raised.value).splitlines()
    assert cause.startswith("increasing lists `a)`")
    assert excerpt[carets.index("^") : len(carets)] == "`a)`"
    assert excerpt.startswith("    ...")
    assert len(excerpt) < 80
    term = term.replace("spline(", "spline(`a)`, log(b), ")
    with pytest.raises(sf.FormulaError) as raised:
        sf.parse(f"y ~ {term} + {term}")
    cause = str(raised.value).splitlines()[0]
    assert cause == "spline(`a)`, log(b), column_0, ...) is in the formula twice"


def test_the_wildcard_omits_a_text_identifier(data):
    data["id"] = "policy " + data.id.astype(str)
    assert expand_formula("y ~ spline(.)", data).text == "y ~ spline(a, b, g)"
    assert expand_formula("y ~ spline(., C(id))", data).text == "y ~ spline(a, b, g, C(id))"
    data["id"] = pd.Categorical(data.id, ordered=True)
    assert expand_formula("y ~ spline(.)", data).text == "y ~ spline(id, a, b, g)"
