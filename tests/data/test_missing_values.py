"""isna and fillna, ordered covariates, and offsets that are expressions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.cli import main

GRADES = ["poor", "fair", "good", "$top$"]


@pytest.fixture
def incomplete_frame(frame):
    return frame.assign(a=frame.a.mask(frame.c < 0.2), g=frame.g.mask(frame.c > 0.9))


@pytest.fixture
def ordinal_frame(frame):
    grade = pd.Categorical.from_codes(frame.k - 1, GRADES, ordered=True)
    return frame.assign(grade=grade, y=frame.y + np.sqrt(frame.k))


def test_isna_and_fillna_match_pandas(incomplete_frame):
    res = sf.fit(
        "y ~ tc(fillna(a, 3)) + isna(a) + fillna(g, 'other')", incomplete_frame, missing="raise"
    )
    imputed = incomplete_frame.assign(gap=incomplete_frame.a.isna()).fillna({"a": 3, "g": "other"})
    assert_allclose(
        res.predict(incomplete_frame), sf.fit("y ~ tc(a) + gap + g", imputed).fittedvalues, 1e-6
    )
    assert np.isfinite(res.margins().effect).all()
    assert np.isfinite(res.predict({"a": [None], "g": [None]})).all()
    assert len(res.crossings("a", 7)) >= 1


def test_rows_are_dropped_only_where_a_value_is_needed(incomplete_frame):
    incomplete_frame["b"] = incomplete_frame.b.mask(incomplete_frame.k == 1)
    assert (
        sf.fit("y ~ fillna(a, b)", incomplete_frame).nobs
        == incomplete_frame.a.fillna(incomplete_frame.b).count()
    )
    assert sf.fit("y ~ a + isna(a)", incomplete_frame).nobs == incomplete_frame.a.count()
    with pytest.raises(sf.DataError, match="undefined"):
        sf.fit("y ~ fillna(log(b), 0)", incomplete_frame)
    with pytest.raises(sf.DataError, match="fills numbers with text"):
        sf.fit("y ~ fillna(a, 'none')", incomplete_frame)


def test_an_ordered_covariate_enters_by_rank(ordinal_frame, tmp_path):
    res = sf.fit("y ~ spline(grade, increasing) + a", ordinal_frame)
    assert_allclose(
        res.fittedvalues, sf.fit("y ~ spline(k, increasing) + a", ordinal_frame).fittedvalues
    )
    res.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert_allclose(loaded.predict(ordinal_frame.astype({"grade": str})), res.fittedvalues)
    assert list(res.margins("grade").kind) == [f"{level} vs poor" for level in GRADES[1:]]
    assert [t.get_text() for t in loaded.plot().axes[0].get_xticklabels()] == GRADES
    with pytest.raises(sf.DataError, match="unseen level 'odd'"):
        res.predict({"grade": ["odd"], "a": [1]})
    assert res.predict({"grade": ["odd"], "a": [1]}, unseen="nan").isna().all()


@pytest.mark.parametrize("name", ["log(w)", "a - b", "it`s (odd"])
def test_a_column_takes_precedence_over_an_expression(frame, name, tmp_path):
    data = frame.assign(**{name: frame.c})
    sf.fit("y ~ a", data, offset=name).save(tmp_path / "model.json")
    expected = sf.fit("y ~ a", frame, offset="c").fittedvalues
    assert_allclose(sf.load(tmp_path / "model.json").predict(data), expected)


def test_through_the_command_line(ordinal_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = ordinal_frame.assign(a=ordinal_frame.a.mask(ordinal_frame.c < 0.2))
    data.to_parquet("train.parquet")
    data.to_csv("new.csv", index=False)
    formula = "y ~ spline(grade) + fillna(a, 0) + isna(a)"
    assert main(["fit", formula, "train.parquet", "--offset", "log(w)", "--save", "m.json"]) == 0
    assert main(["predict", "m.json", "new.csv", "--out", "out.csv"]) == 0
    expected = sf.fit(formula, data.assign(o=np.log(data.w)), offset="o").fittedvalues
    assert_allclose(pd.read_csv("out.csv").y, expected, 1e-6)


def test_through_a_study(incomplete_frame, tmp_path):
    incomplete_frame.to_csv(tmp_path / "rows.csv", index=False)
    config = {
        "data": {"source": str(tmp_path / "rows.csv"), "offset": "b / 2"},
        "resampling": {"repeats": 2},
        "models": {"filled": "y ~ fillna(a, 3) + isna(g)"},
    }
    study = sf.compare(config, jobs=1)
    assert len(study.data) == len(incomplete_frame)
    assert study.scores.score.notna().all()
