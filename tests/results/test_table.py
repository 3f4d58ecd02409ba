import re

import numpy as np
import pytest
from bs4 import BeautifulSoup

import shapeform as sf


@pytest.fixture
def fits(frame):
    frame = frame.assign(big=frame.y * -1e3, fine=frame.c * 1e7)
    return [sf.fit("y ~ a + b + fine", frame), sf.fit("big ~ tc(a) + b", frame)]


def parse_cells(table):
    rows = BeautifulSoup(table.as_html(), "html.parser").find_all("tr")
    return [[cell.get_text() for cell in row.find_all("td")] for row in rows]


@pytest.mark.parametrize("digits", [0, 2, 5])
def test_digits(fits, digits):
    rows = {label: rest for label, *rest in parse_cells(sf.summary_table(fits, digits=digits))}
    assert rows["b"][1] == f"{fits[1].params.b:.{digits}f}***"
    assert rows["R-squared"] == [f"{res.rsquared:.{max(digits, 2)}f}" for res in fits]
    assert float(rows["fine"][0].rstrip("*")) == pytest.approx(fits[0].params.fine, rel=0.05)


@pytest.mark.parametrize("digits", [-1, 2.5, "3", True, 99])
def test_bad_digits(fits, digits):
    with pytest.raises(sf.ConfigError, match="digits must be a whole number"):
        sf.summary_table(fits, digits=digits)


def test_one_fit_needs_no_list(fits):
    single_table = sf.summary_table(fits[0], labels="OLS")
    assert parse_cells(single_table) == parse_cells(sf.summary_table({"OLS": fits[0]}))


def test_margins_are_all_or_none(fits):
    with pytest.raises(sf.ConfigError, match="margins must be True or False"):
        sf.summary_table(fits, margins=["a"])


def test_factors_are_renamed_and_random_effects_listed(frame):
    frame = frame.assign(side=np.resize(["east", "north", "west"], len(frame)))
    fits = [sf.fit(f"y ~ a + {term}", frame) for term in ("side", "re(side)")]
    labels = {"side": "Side", "side[T.west]": "West", "re(side)": "Shrunk"}
    rows = {label: rest for label, *rest in parse_cells(sf.summary_table(fits, labels=labels))}
    assert {"Side: north", "West"} <= rows.keys()
    assert rows["Shrunk"] == ["", "yes"]


def test_decimals_are_aligned_with_a_long_label(fits):
    table = sf.summary_table(fits, labels={"b": "a very long label " * 8})
    lines = str(table).split("=" * 80)[1].splitlines()
    assert max(map(len, lines)) <= 80
    assert "".join(lines).count("label") == 8
    assert len({point.start() for line in lines for point in re.finditer(r"\.\d", line)}) == 2
    decimal_parts = re.findall(r"\.(\d+)(?:\\rlap\{[^}]*\})?\\hphantom\{(0+)\} &", table.as_latex())
    assert len(decimal_parts) == 9
    assert len({len(decimals + padding) for decimals, padding in decimal_parts}) == 1


def test_long_headings_stay_text(fits):
    table = sf.summary_table(fits, labels=[r"<i> \input{x} [1] and 100% more words", "-1.5"])
    assert r"\input" not in table.as_latex()
    assert r"100\%" in table.as_latex()
    assert parse_cells(table)[0][1:] == [r"<i> \input{x} [1] and 100% more words", "-1.5"]


def test_average_effects(fits):
    rows = parse_cells(sf.summary_table(fits, labels={"a": "Age"}, digits=3, margins=True))
    labels = [row[0] for row in rows]
    coefficient, effect = labels.index("Age"), labels.index("Age (slope)")
    assert [rows[effect + k][1] for k in (0, 1)] == [rows[coefficient + k][1] for k in (0, 1)]
    (expected,) = fits[1].margins("a").itertuples()
    assert rows[effect][2] == f"{expected.effect:.3f}***"
    assert rows[effect + 1][2] == f"({expected.std_err:.3f})"
    assert "b (slope)" not in labels


def test_a_loaded_model_has_no_average_effects(fits, tmp_path):
    fits[1].save(tmp_path / "model.json")
    loaded = [fits[0], sf.load(tmp_path / "model.json")]
    assert str(sf.summary_table(loaded)) == str(sf.summary_table(fits))
    with pytest.raises(sf.DataError, match=r"the loaded model \(2\) does not keep"):
        sf.summary_table(loaded, margins=True)
