import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.export.files import compute_checksum

FIXTURES = Path(__file__).parent / "format1"
# Each fixture's formula and options. The files are never written again: they pin the format.
MODELS = {
    "linear": ("log(y) ~ poly(a, 2) + bs(b, df=4) + cut(c, 2) + scale(k):C(g, ref='west')", {}),
    "tc": (
        "y ~ tc(a, c; k, increasing=[a], V=cv) + lin(b, increasing)",
        {"weights": "w", "offset": "c"},
    ),
    "mars": ("y ~ mars(a, V=[1, 5], by=h)", {"cluster": "k"}),
    "em": ("y ~ em(a, c, decreasing=[c], knots=5)", {}),
    "hk": ("y ~ hk(a, V=2) + g", {}),
    "axial": ("y ~ axial(a, k, bins=[4, all])", {}),
    "joint": ("y ~ joint(k, min(a, 2))", {}),
    "poisson": ("k ~ tc(a, V=2) + b", {"loss": "poisson"}),
    "effects": ("y ~ tc(a) + b | g:h + k", {}),
    "maxmin": ("y ~ maxmin(a, b, K=2, L=2) + maxmin(c, pieces=2, average=2)", {}),
}


@pytest.fixture
def model_path(frame, tmp_path):
    sf.fit("log(y) ~ tc(a) + b", frame).save(tmp_path / "model.json")
    return tmp_path / "model.json"


@pytest.mark.parametrize("name", MODELS)
def test_a_loaded_model_is_the_model(frame, tmp_path, name, monkeypatch):
    monkeypatch.setattr("shapeform.terms.maxmin.sizes.MOVES", 30)
    formula, options = MODELS[name]
    res = sf.fit(formula, frame[:120], **options)
    res.save(tmp_path / "model.json")
    loaded, new = sf.load(tmp_path / "model.json"), frame[120:].assign(a=frame.a * 1.3)
    assert loaded.predict(new, scale="original").equals(res.predict(new, scale="original"))
    pd.testing.assert_frame_equal(
        *(r.get_prediction(new).summary_frame() for r in (loaded, res)), rtol=1e-11
    )
    assert str(loaded.summary()) == str(res.summary())
    assert [term.edf for term in loaded.terms] == [term.edf for term in res.terms]
    loaded.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == (tmp_path / "model.json").read_bytes()


@pytest.mark.parametrize("name", MODELS)
def test_format_1_still_opens(name):
    expected = pd.read_csv(FIXTURES / "predictions.csv").query("model == @name")
    res = sf.load(FIXTURES / f"{name}.json")
    actual = res.get_prediction(expected).summary_frame().select_dtypes(["number", "bool"])
    pd.testing.assert_frame_equal(actual, expected[list(actual)], rtol=1e-9)
    assert res.graph == sf.parse(MODELS[name][0])
    assert "Regression Results" in str(res.summary())


def test_format_1_describes_the_form_that_it_fitted():
    text = str(sf.load(FIXTURES / "effects.json").summary())
    assert "piecewise linear" in text
    assert "Lattice:" in text
    assert "smooth" not in text


def test_the_file_contains_no_training_rows(frame, model_path):
    text = model_path.read_text()
    for name in ("y", "b"):  # no more than the extremes that the range needs
        assert sum(repr(value) in text for value in frame[name]) <= 2


@pytest.mark.parametrize(
    "call",
    [
        lambda r: r.resid,
        lambda r: r.margins(),
        lambda r: r.test(),
        lambda r: r.predict(),
        lambda r: r.plot("residuals"),
    ],
)
def test_methods_that_need_training_rows_raise_after_loading(model_path, call):
    with pytest.raises(sf.DataError, match="needs the training rows"):
        call(sf.load(model_path))


def test_a_loaded_model_still_plots_and_tests_coefficients(model_path):
    res = sf.load(model_path)
    assert res.plot().axes[0].get_xlabel() == "a"
    assert res.wald_test("b = 0").pvalue == pytest.approx(res.pvalues.b)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text[:900], "cut short"),
        (lambda text: text.replace('"nobs":200', '"nobs":201'), "edited or damaged"),
        (lambda text: text.replace('"format":3', '"format":4'), "upgrade shapeform"),
        (lambda text: "[1, 2]", "not a model"),
        (lambda text: "[" * 100_000, "not valid JSON"),
    ],
)
def test_damaged_files(model_path, edit, message):
    model_path.write_text(edit(model_path.read_text()))
    with pytest.raises(sf.DataError, match=message):
        sf.load(model_path)


@pytest.mark.parametrize(
    "code",
    ["__import__('os').mkdir('{}')", "I(open('{}', 'w'))", "I(a.tofile('{}'))", "np.save('{}', a)"],
)
def test_a_formula_in_a_file_cannot_run_code(model_path, code):
    document = json.loads(model_path.read_text())
    document["model"]["design"]["formula"] = "y ~ " + code.format(model_path.parent / "proof")
    model_path.write_text(json.dumps(document | {"sha256": compute_checksum(document["model"])}))
    with pytest.raises(sf.DataError, match="FormulaError"):
        sf.load(model_path)
    assert os.listdir(model_path.parent) == ["model.json"]


def test_a_failed_save_leaves_the_old_file(frame, model_path, monkeypatch):
    before = model_path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(sf.DataError, match="No space left"):
        sf.fit("y ~ a", frame).save(model_path)
    assert model_path.read_bytes() == before
    assert os.listdir(model_path.parent) == ["model.json"]


def test_smearing_removes_the_bias_of_exponentiating():
    rng = np.random.default_rng(0)
    x = rng.uniform(size=20_000)
    res = sf.fit("log(y) ~ x", {"x": x, "y": np.exp(x + rng.normal(size=20_000))})
    predicted = res.predict({"x": [0.5]}, scale="original")
    assert (predicted.name, predicted[0]) == ("y", pytest.approx(np.exp(1), rel=0.03))


def write_with_checksum(document, path):
    path.write_text(json.dumps(document | {"sha256": compute_checksum(document["model"])}))
    return path


@pytest.mark.parametrize("name", MODELS)
def test_format_1_is_saved_again_in_the_current_format(frame, tmp_path, name):
    old = sf.load(FIXTURES / f"{name}.json")
    old.save(tmp_path / "new.json")
    assert json.loads((tmp_path / "new.json").read_text())["format"] == 3
    new = sf.load(tmp_path / "new.json")
    assert str(new.summary()) == str(old.summary())
    assert new.predict(frame).equals(old.predict(frame))


def test_the_migration_keeps_a_loss_parameter_and_columns_named_like_an_array(tmp_path):
    document = json.loads((FIXTURES / "poisson.json").read_text())
    levels = {"shape": ["round"], "int": [1, 2]}
    document["model"]["design"]["levels"] = levels
    document["model"]["record"]["loss"] = {"name": "tweedie", "parameter": 1.23456789}
    res = sf.load(write_with_checksum(document, tmp_path / "old.json"))
    assert (res.loss, res.state.design.levels) == ("tweedie(1.23456789)", levels)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model["record"].update(nobs="200"), r"model\.record\.nobs"),
        (lambda model: model["linear"].pop("intercept"), r"model\.linear\.intercept"),
        (lambda model: model.update(extra=1), r"model\.extra"),
        (lambda model: model["terms"][0]["functions"][0].update(kind="os"), "of the kind 'os'"),
        (lambda model: model["terms"][0]["regions"].clear(), "for each level"),
        (lambda model: model["terms"].clear(), "no earlier basis has the index 0"),
        (lambda model: model["terms"][0].update(position=9), "do not match the formula"),
    ],
)
def test_a_file_that_violates_the_schema_is_rejected(model_path, edit, message):
    document = json.loads(model_path.read_text())
    edit(document["model"])
    with pytest.raises(sf.DataError, match=message):
        sf.load(write_with_checksum(document, model_path))
