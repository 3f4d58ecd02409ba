"""Files as people save them give the clean file's fit, or a message that names the cause."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.data.files import Source

CLEAN = pd.DataFrame(
    {
        "âge": [21.0, 35, 47, 58],
        "pay": [1200.5, -0.25, np.nan, 31000.75],
        "city": ["Köln", "None", "Köln", "Bonn"],
    }
)
TEXT = "âge,pay,city\n21,1200.5,Köln\n35,-0.25,None\n47,,Köln\n58,31000.75,Bonn\n"
GERMAN = TEXT.replace(",", ";").replace(".", ",")


def read_table(tmp_path, content, name="data.csv", columns=tuple(CLEAN), **options):
    if content is not None:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Source(name, **options).read(columns, tmp_path)[0]


def assert_clean(frame):
    actual = (
        frame[list(CLEAN)].reset_index(drop=True).astype({"âge": float, "pay": float, "city": str})
    )
    pd.testing.assert_frame_equal(actual, CLEAN.astype({"city": str}))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.replace(",", "\t"),
        GERMAN,
        GERMAN.replace("1200", "1.200").replace("31000", "31.000"),
        "sep=;\n" + GERMAN,
        TEXT.replace("31000.75", '"31,000.75"'),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("cp1252"),
        TEXT.replace("\n", "\r").encode("utf-16"),
        unicodedata.normalize("NFD", TEXT),
        'Survey of pay, by city and âge, "2024\n\n' + TEXT,
        TEXT.replace("\n47", "\n\n,,\n47") + "\n\n",
        TEXT.replace(",", " , "),
        TEXT + "161,32201,Total\n",
        *(
            TEXT.replace(",,", f",{missing},")
            for missing in ("NA", "n/a", ".", "NULL", "#N/A", "?")
        ),
    ],
    ids=range(20),
)
def test_text_files(tmp_path, content):
    assert_clean(read_table(tmp_path, content))


def test_workbooks_parquet_and_stata(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as writer:
        pd.DataFrame({"About": ["a survey"]}).to_excel(writer, sheet_name="notes")
        CLEAN.fillna({"pay": 0}).astype({"pay": object}).replace({0: "n/a"}).to_excel(
            writer, startrow=3, startcol=1
        )
    CLEAN.set_index("city").to_parquet(tmp_path / "data.parquet")
    CLEAN.to_stata(tmp_path / "data.dta", version=118, value_labels={"âge": {21: "youngest"}})
    for name in ("data.xlsx", "data.parquet", "data.dta"):
        assert_clean(read_table(tmp_path, None, name))


def test_two_matching_sheets_are_ambiguous(tmp_path):
    with pd.ExcelWriter(tmp_path / "data.xlsx") as writer:
        CLEAN[:2].to_excel(writer, sheet_name="2023")
        CLEAN.to_excel(writer, sheet_name="2024")
    with pytest.raises(sf.DataError, match="--sheet"):
        read_table(tmp_path, None, "data.xlsx")
    assert_clean(read_table(tmp_path, None, "data.xlsx", sheet="2024"))


@pytest.mark.parametrize(
    ("cell", "as_point", "as_comma"), [("1,234", 1234, 1.234), ("1.234", 1.234, 1234)]
)
def test_an_ambiguous_decimal_mark(tmp_path, cell, as_point, as_comma):
    content = f"x;z\n{cell};3\n17;4\n"
    with pytest.raises(sf.DataError, match=f"'{cell}' in row 2.*--decimal"):
        read_table(tmp_path, content, columns=["x"])
    for mark, value in [(".", as_point), (",", as_comma)]:
        assert read_table(tmp_path, content, columns=["x"], decimal=mark).x.iloc[0] == value
        assert (
            read_table(tmp_path, content.replace(";3", f";0{mark}5"), columns=["x"]).x.iloc[0]
            == value
        )


@pytest.mark.parametrize("text", [TEXT, GERMAN])
def test_a_non_numeric_cell_does_not_make_a_factor(tmp_path, text):
    data = read_table(tmp_path, text.replace("-0.25", "unpaid").replace("-0,25", "unpaid"))
    with pytest.raises(sf.DataError, match="'unpaid' in row 3"):
        sf.fit("âge ~ pay", data)
    assert sf.fit("âge ~ C(pay)", data).nobs == 3


def test_long_identifiers_stay_distinct(tmp_path):
    data = read_table(
        tmp_path, "id,y\n9007199254740993,1\n9007199254740992,2\n", columns=["id", "y"]
    )
    assert sf.fit("y ~ C(id)", data).ssr == pytest.approx(0)


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        ("", "data.csv", {}, "is empty"),
        (TEXT + "1,2,3,4,5\n", "data.csv", {}, "line 6"),
        (TEXT, "data.xlsx", {}, "cannot read data.xlsx"),
        (TEXT, "data.parquet", {}, "cannot read data.parquet"),
        (TEXT, "data.dta", {}, "cannot read data.dta"),
        (b"\x81\x8d\x00\xff\x90", "data.csv", {}, "--encoding"),
        (TEXT.replace("Bonn", "Bo\0nn"), "data.csv", {}, "NUL character in line 5"),
        (TEXT, "data.csv", {"sheet": "a"}, "sheet does not apply"),
        (TEXT, "data.csv", {"decimal": ","}, "but the decimal mark is"),
    ],
)
def test_files_that_cannot_be_read(tmp_path, content, name, options, message):
    with pytest.raises(sf.ShapeformError, match=message):
        read_table(tmp_path, content, name, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encoding_detection_with_ambiguous_bytes(tmp_path, encoding):
    content = "band,y\n" + "€10-20,1\nother,2\n" * 50
    assert set(read_table(tmp_path, content.encode(encoding), columns=["band"]).band) == {
        "€10-20",
        "other",
    }


def test_a_named_encoding(tmp_path):
    content = "g\nŁódź\n".encode("cp1250")
    assert read_table(tmp_path, content, columns=["g"], encoding="cp1250").g.tolist() == ["Łódź"]


def test_a_header_in_another_case(tmp_path):
    assert_clean(read_table(tmp_path, TEXT.replace("âge,pay", "ÂGE,Pay")))
    assert read_table(tmp_path, "X,x\n1,2\n", columns=["x"]).x.tolist() == [2]
    assert "pay" not in read_table(tmp_path, "PAY,Pay\n1,2\n", columns=["pay"])
    assert list(read_table(tmp_path, "X,z\n1,2\n", columns=["x", "X"])) == ["X", "z"]


@pytest.mark.parametrize("columns", [["y", "x"], ["price, EUR"], ["absent"]])
@pytest.mark.parametrize("sep", ";\t|")
def test_commas_in_a_header(tmp_path, sep, columns):
    content = "y;x;price, EUR;size, m2\n1;2;3,5;4,5\n".replace(";", sep)
    assert list(read_table(tmp_path, content, columns=columns)) == [
        "y",
        "x",
        "price, EUR",
        "size, m2",
    ]


@pytest.mark.parametrize("notes", [['"big', "b", '"small'], ['"', "b", '"'], ['"a', "b", '5"']])
def test_unbalanced_quotation_marks(tmp_path, notes):
    content = "note,y\n" + "".join(f"{note},{y}\n" for y, note in enumerate(notes))
    data = read_table(tmp_path, content.replace(",", "\t"), columns=["note", "y"])
    assert (data.note.tolist(), data.y.tolist()) == (notes, [0, 1, 2])
    with pytest.raises(sf.DataError, match="line 2 is not closed until line 4"):
        read_table(tmp_path, content, columns=["y"])


@pytest.mark.parametrize("sep", ",\t")
@pytest.mark.parametrize(("note", "lines"), [('say "a"', [2, 3]), ("two\nlines, a\ttab", [2, 4])])
def test_quoted_cells(tmp_path, sep, note, lines):
    content = pd.DataFrame({"note": [note, "b"], "y": [1, 2]}).to_csv(sep=sep, index=False)
    assert read_table(tmp_path, content, columns=["note"]).note.to_dict() == dict(
        zip(lines, [note, "b"])
    )


@pytest.mark.parametrize("first", [2**60, 10**20, -(10**20)])
@pytest.mark.parametrize("missing_text", ["", "NaN"])
def test_long_identifiers_with_a_missing_value(tmp_path, first, missing_text):
    data = read_table(
        tmp_path, f"id,y\n{first},1\n{first + 1},4\n{missing_text},9\n", columns=["id", "y"]
    )
    assert sf.fit("y ~ C(id)", data).params.tolist() == pytest.approx([1, 3])
