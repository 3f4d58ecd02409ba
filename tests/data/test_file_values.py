"""Identifiers, currency amounts, footnotes and long lines in text files and workbooks."""

import csv

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.cli import main
from shapeform.data.files import DataRequirements, Source

TABLE = "age,city,y\n53,Bonn,1\n60,Rome,4\n71,Bonn,5\n85,Rome,9\n"


def read_training_data(tmp_path, content, formula, where=None):
    path = tmp_path / "data.csv"
    path.write_text(content, "utf-8")
    return (
        Source(str(path))
        .read_training(DataRequirements.from_graphs([sf.parse(formula)], where, []))
        .data
    )


def read_amounts(tmp_path, amounts, formula="y ~ pay"):
    content = pd.DataFrame({"pay": amounts, "y": range(len(amounts))}).to_csv(index=False)
    return read_training_data(tmp_path, content, formula)


@pytest.mark.parametrize("formula", ["y ~ id", "y ~ C(id)"])
def test_identifiers_with_underscores_stay_distinct(tmp_path, formula):
    data = read_training_data(tmp_path, "id,y\n1_11,1\n11_1,5\n1_11,3\n11_1,9\n", formula)
    np.testing.assert_allclose(sf.fit(formula, data).predict(data), [2, 7, 2, 7])


@pytest.mark.parametrize(
    "amounts",
    [
        ["$7717.48", "-$5.50", "NA", "$0"],
        ["$7,717.48", "($5.50)", "-", "$0.00"],
        ["$ 7,717.48", "$ (5.50)", "", "$ 0"],
        ["£7717.48", "£-5.5", "", "£0"],
        ["7.717,48\N{NO-BREAK SPACE}€", "-5,50 €", "", "0 €"],
        ["R$ 7.717,48", "-R$ 5,50", "", "R$ 0"],
        ["₹7717.48", "-₹5.5", "", "₹0"],
    ],
)
def test_currency_amounts_are_numbers(tmp_path, amounts):
    np.testing.assert_array_equal(read_amounts(tmp_path, amounts).pay, [7717.48, -5.5, np.nan, 0])


@pytest.mark.parametrize(
    ("amounts", "message"),
    [
        (["$1", "$2", "€3"], r"'\$1' in row 2 and '€3' in row 4"),
        (["$1", "2", "$3"], r"'\$1' in row 2 and '2' in row 3"),
        (["¥1", "free", "¥3"], "'free' in row 3"),
        (["€1.234", "€950", "€20"], "--decimal"),
    ],
)
def test_ambiguous_amounts_are_rejected(tmp_path, amounts, message):
    with pytest.raises(sf.DataError, match=message):
        read_amounts(tmp_path, amounts)


def test_amounts_as_levels_keep_their_symbol(tmp_path):
    assert read_amounts(tmp_path, ["$1", "€1"], "y ~ C(pay)").pay.tolist() == ["$1", "€1"]


def test_total_of_amounts_is_removed(tmp_path):
    data = read_training_data(tmp_path, "item,pay\na,$1.50\nb,$2\nTotal,$3.50\n", "pay ~ 1")
    assert data.pay.tolist() == [1.5, 2]


@pytest.mark.parametrize(
    "footer",
    [
        "Source: survey\n",
        "\nFigures are provisional,,\n2024\n",
        ",* estimated,\n",
        "269,Total,19\n\nProvisional\n",
    ],
)
def test_footnotes_are_removed(tmp_path, footer):
    expected = read_training_data(tmp_path, TABLE, "y ~ age + city")
    actual = read_training_data(tmp_path, TABLE + footer, "y ~ age + city")
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("row", ["90,,\n", ",New York,\n", "NA,NA,NA\n"])
def test_incomplete_last_row_is_kept(tmp_path, row):
    assert len(read_training_data(tmp_path, TABLE + row, "y ~ age + city")) == 5


@pytest.mark.parametrize("formula", ["y ~ age", "y ~ spline(age)", "age ~ y"])
@pytest.mark.parametrize(("row", "where"), [("old,Bonn,\n", None), ("old,Bonn,0\n", "y > 0")])
def test_text_in_an_unused_row_is_reported(tmp_path, formula, row, where):
    with pytest.raises(sf.DataError, match="'old' in row 6"):
        read_training_data(tmp_path, TABLE + row, formula, where)


@pytest.mark.parametrize("formula", ["y ~ spline(age)", "age ~ y"])
def test_footnote_in_a_frame_is_reported(formula):
    data = {"age": ["53", "60", "71", "Source: survey"], "y": [1, 4, 5, None]}
    with pytest.raises(sf.DataError, match="'Source: survey'"):
        sf.fit(formula, data)


@pytest.mark.parametrize("level", ["BONN", "Bonn.", "\N{FULLWIDTH LATIN CAPITAL LETTER B}onn"])
def test_second_spelling_of_a_level_is_reported(tmp_path, level):
    content = f"{TABLE}90,{level},2\n"
    with pytest.raises(sf.DataError, match=f"'Bonn' in row 2 and '{level}' in row 6"):
        read_training_data(tmp_path, content, "y ~ city")
    assert read_training_data(tmp_path, content, "y ~ C(city)").city.nunique() == 3


@pytest.mark.parametrize("separator", ["", "\n"])
def test_field_longer_than_the_csv_limit(tmp_path, separator):
    limit = csv.field_size_limit()
    text = "a" * limit + separator + "b"
    data = read_training_data(tmp_path, f'text,y\n"{text}",1\nc,2\n', "y ~ text")
    assert (data.text.tolist(), data.y.tolist()) == ([text, "c"], [1, 2])
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("suffix", [".xlsx", ".XLS", ".parquet", ".dta", ".tsv", ".csv.gz"])
@pytest.mark.parametrize(
    "command",
    [
        ["fit", "y ~ age", "data.csv", "--save"],
        ["predict", "model.json", "data.csv", "--out"],
        ["export", "model.json", "--table", "people", "--out"],
        ["compare", "study.toml", "--out"],
    ],
)
def test_output_suffix_of_another_format_is_rejected(tmp_path, capsys, command, suffix):
    assert main([*command, str(tmp_path / f"result{suffix}")]) == 1
    assert f"{command[-1]} writes" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_compare_writes_an_html_path_as_a_file(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda name: str(tmp_path / "cache"))
    frame.to_csv("data.csv", index=False)
    (tmp_path / "study.toml").write_text(
        '[data]\nsource = "data.csv"\n[resampling]\nscheme = "holdout"\nrepeats = 2\n'
        '[models]\nlinear = "y ~ a"\n'
    )
    assert main(["compare", "study.toml", "--out", "report.html", "--jobs", "1"]) == 0
    assert "y ~ a" in (tmp_path / "report.html").read_text("utf-8")
