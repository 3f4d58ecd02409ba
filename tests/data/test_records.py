from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shapeform as sf

FORMULAS = [
    "y ~ a * g + poly(b, 2) + C(k) + flag + (h == 'yes') + C(day)",
    "y ~ spline(a, by=h) + h + spline(grade) + log(b) + day | g:k",
    "y ~ spline(a, b, g, flag, grade) + re(identifier) + fillna(h, 'no')",
]
DAYS = list(pd.date_range("2024-01-01", periods=3))
IDENTIFIERS = [2**60, 2**60 + 1, 2**60 + 2]
VALUES = {
    "a": st.floats(-1, 3) | st.integers(0, 2),
    "b": st.floats(0.5, 3),
    "g": st.sampled_from(["east", "north", "west", "unseen"]),
    "h": st.sampled_from(["no", "yes"]),
    "k": st.sampled_from([1, 2, 2.0, np.int64(1), 9]),
    "flag": st.booleans(),
    "grade": st.sampled_from(["low", "medium", "high", "unseen"]),
    "day": st.sampled_from(DAYS),
    "identifier": st.sampled_from([*IDENTIFIERS, 2**60 + 3]),
}
NULLS = st.sampled_from([None, np.nan, pd.NA])
ROWS = st.builds(
    lambda values, nulls: values | nulls,
    st.fixed_dictionaries(VALUES),
    st.dictionaries(st.sampled_from(list(VALUES)), NULLS, max_size=2),
)


@cache
def fit_model(formula, missing):
    rng, row_count = np.random.default_rng(0), 300
    grades = ["low", "medium", "high"]
    data = pd.DataFrame(
        {
            "a": rng.uniform(0, 2, row_count),
            "b": rng.uniform(1, 2, row_count),
            "g": rng.choice(["east", "north", "west"], row_count),
            "h": rng.choice(["no", "yes"], row_count),
            "k": rng.integers(1, 3, row_count),
            "flag": rng.random(row_count) < 0.5,
            "grade": pd.Categorical(rng.choice(grades, row_count), grades, ordered=True),
            "day": rng.choice(DAYS, row_count),
            "identifier": rng.choice(IDENTIFIERS, row_count),
        }
    )
    signal = data.a + (data.g == "west") + data.grade.cat.codes + data.identifier % 4 + data.flag
    data["y"] = signal + rng.normal(0, 0.3, row_count)
    for name in ("a", "g"):
        data[name] = data[name].mask(rng.random(row_count) < 0.1)
    return sf.fit(formula, data, missing=missing)


@pytest.mark.each_choice
@pytest.mark.parametrize("missing", ["drop", "indicator"])
@pytest.mark.parametrize("formula", FORMULAS)
@settings(max_examples=10, deadline=None, derandomize=True)
@given(rows=st.lists(ROWS, min_size=1, max_size=4))
def test_single_rows_equal_the_predictions_of_a_frame(formula, missing, rows):
    res = fit_model(formula, missing)
    # Repeated, so that the frame's levels are factorized and not looked up by row.
    frame = pd.DataFrame(rows * 201, dtype=object)
    frame = frame.where(frame.notna(), None)
    expected = res.predict(frame, unseen="nan")[: len(rows)]
    pd.testing.assert_series_equal(res.predict(rows, unseen="nan"), expected, rtol=1e-12)
    for row, value in zip(rows, expected):
        for new in (row, pd.Series(row)):
            np.testing.assert_allclose(res.predict(new, unseen="nan"), [value], rtol=1e-12)


def test_records_have_the_values_of_the_coefficients(frame, tmp_path):
    res = sf.fit("y ~ a + g", frame, weights="w")
    res.save(tmp_path / "model.json")
    expected = res.params["Intercept"] + 2 * res.params["a"] + res.params["g[T.west]"]
    row = {"a": 2, "g": "west", "w": 1.5, "note": "unused"}
    for model in (res, sf.load(tmp_path / "model.json")):
        assert model.predict(row).item() == pytest.approx(expected)
        np.testing.assert_allclose(model.predict([row, {"a": 1}]), [expected, np.nan])
        pd.testing.assert_frame_equal(
            model.get_prediction(row).summary_frame(),
            model.get_prediction(pd.DataFrame([row])).summary_frame(),
        )
    pd.testing.assert_series_equal(res.predict(frame.loc[1003]), res.predict(frame.loc[[1003]]))
    assert res.predict([]).empty


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ({"g": "west"}, "no column 'a'"),
        ({"a": "2", "g": "west"}, "a must be numeric"),
        ({"a": np.inf, "g": "west"}, "a is infinite"),
        ({"a": pd.Timestamp("2024-01-01"), "g": "west"}, "a takes numbers"),
        ({"a": 2, "g": "south"}, "unseen level 'south'"),
        ([{"a": 2, "g": ["west"]}], "all numbers or all text"),
        (pd.Series([1, 2, "west"], ["a", "a", "g"]), "repeats the column name 'a'"),
    ],
)
def test_an_invalid_record_names_the_cause(frame, new, message):
    with pytest.raises(sf.ShapeformError, match=message):
        sf.fit("y ~ a + g", frame).predict(new)
