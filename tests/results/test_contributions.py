from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import shapeform as sf
from shapeform.cli import main


@pytest.mark.parametrize(
    ("rhs", "names"),
    [
        ("tc(a, b) + g", ["a", "b", "g", "a:b"]),
        ("spline(log(a), b, increasing) + c + I(c**2)", ["a", "b", "c", "a:b"]),
        ("tc(a; b, smooth=none)", ["a", "b", "a:b"]),
        ("em(a, b, smooth=none, knots=4)", ["a", "b", "a:b"]),
        ("tc(a, by=h) + b | g", ["h", "b", "a:h", "fixed effects"]),
        ("a + re(g)", ["g", "a"]),
        ("joint(a, b, smooth=none)", ["a:b"]),
    ],
)
def test_centered_contributions_sum_to_the_prediction(frame, rhs, names, tmp_path):
    frame = frame.iloc[:80]
    res = sf.fit(f"y ~ {rhs}", frame, weights="w")
    contributions = res.predict_terms(by="covariate")
    assert list(contributions) == ["Intercept", *names]
    assert_allclose(frame.w @ contributions[names], 0, atol=1e-6)
    res.save(tmp_path / "model.json")
    extrapolated_rows = frame.assign(a=frame.a**2 / 3, b=3 * frame.b)
    extrapolated_contributions = sf.load(tmp_path / "model.json").predict_terms(
        extrapolated_rows, by="covariate"
    )
    assert_allclose(extrapolated_contributions.sum(axis=1), res.predict(extrapolated_rows))
    assert_allclose(extrapolated_contributions.Intercept, contributions.Intercept.iloc[0])


def test_contributions_of_a_known_function():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.uniform(size=(1500, 4)), columns=list("abcd"))
    data["y"] = 4 * data.a * data.b + 3 * data.c + data.a + 0.05 * rng.normal(size=len(data))
    res = sf.fit("y ~ spline(a, b, c, d, increasing=[a])", data)
    contributions, centered = res.predict_terms(by="covariate"), data - data.mean()
    assert_allclose(contributions["a"], 3 * centered.a, atol=0.06)
    assert_allclose(contributions["a:b"], 4 * centered.a * centered.b, atol=0.06)
    assert (np.diff(contributions["a"].to_numpy()[data.a.argsort()]) >= 0).all()
    parts = str(res.summary()).partition("Largest parts")[2]
    assert parts.index("% c\n") < parts.index("% b\n") < parts.index("% a:b\n")
    assert " 0.0%" not in str(res.summary())
    assert ("a", "b") in [(axes.get_xlabel(), axes.get_ylabel()) for axes in res.plot().axes]


def test_a_model_of_format_1():
    directory = Path(__file__).parent / "format1"
    res, new = sf.load(directory / "tc.json"), pd.read_csv(directory / "predictions.csv")
    contributions = res.predict_terms(new, by="covariate")
    assert_allclose(contributions.sum(axis=1), res.predict(new, "link"))
    assert_allclose(contributions.Intercept, contributions.Intercept.iloc[0])


def test_parts_on_the_command_line(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("rows.csv", index=False)
    sf.fit("y ~ tc(a) + g", frame).save("model.json")
    assert main(["predict", "model.json", "rows.csv", "--parts", "--out", "out.csv"]) == 0
    out = pd.read_csv("out.csv")
    assert_allclose(out[["part Intercept", "part a", "part g"]].sum(axis=1), out.y)
