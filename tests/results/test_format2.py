"""The files in format2/ are never written again: they pin the format.

Each was fitted to simulated rows. The predictions are those of the fits, before they were saved.
"""

import json
from pathlib import Path

import pandas as pd
import pytest

import shapeform as sf

FIXTURES = Path(__file__).parent / "format2"
FORMULAS = {
    "condition": "y ~ tc(a, increasing) + b subject to fit(a=2) - fit(a=1) == 1.4, fit >= 0",
    "many": "y ~ spline(a, b, c, gappy, price, knots=2) + re(g)",
    "joint": "y ~ joint(a, b)",
    "maxmin": "y ~ maxmin(a, pieces=2) + b",
    "instruments": "y ~ b | g | spline(price, decreasing) ~ cost + c",
    "quantiles": "y ~ tc(a) + b",
}


def list_fits(loaded):
    return list(loaded.values()) if isinstance(loaded, sf.Quantiles) else [loaded]


@pytest.mark.parametrize("name", FORMULAS)
def test_format_2_still_opens_and_predicts_the_same(name):
    path, new = FIXTURES / f"{name}.json", pd.read_csv(FIXTURES / "new.csv")
    assert json.loads(path.read_text())["format"] == 2
    expected = pd.read_csv(FIXTURES / "predictions.csv", index_col="row").query("model == @name")
    fits = list_fits(sf.load(path))
    assert [res.loss for res in fits] == list(expected.loss.unique())
    for res in fits:
        actual = res.get_prediction(new).summary_frame().select_dtypes(["number", "bool"])
        expected_rows = expected[expected.loss == res.loss].drop(columns=["model", "loss"])
        pd.testing.assert_frame_equal(actual, expected_rows, rtol=1e-9, check_names=False)
        assert res.graph.shaped == sf.parse(FORMULAS[name]).shaped


@pytest.mark.parametrize("name", FORMULAS)
def test_format_2_round_trips(tmp_path, name):
    old = sf.load(FIXTURES / f"{name}.json")
    old.save(tmp_path / "again.json")
    assert str(sf.load(tmp_path / "again.json").summary()) == str(old.summary())
