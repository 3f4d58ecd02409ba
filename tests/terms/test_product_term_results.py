"""Exports, intervals and hypothesis tests of a product term with a factor and a constant covariate."""

import json
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.export.files import compute_checksum
from shapeform.inference.covariance.direction_violation import DirectionViolation
from shapeform.inference.monotone_bands import MonotoneBand
from shapeform.terms.products import ProductBasis
from tests.export.test_sql import assert_agrees

FORMULA = "y ~ spline(a, b, g, constant, increasing=[a])"


def make_data(row_count=400):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, row_count))
    g, h = rng.choice(list("uvw"), row_count), rng.choice(list("pq"), row_count)
    y = a + (g == "v") * (1 + b) + 0.3 * noise
    return pd.DataFrame({"a": a, "b": b, "g": g, "h": h, "constant": 1.0, "y": y})


@pytest.mark.parametrize("missing", [{}, {"missing": "indicator"}])
def test_sql_equals_predict_with_unseen_levels_and_nulls(missing):
    data = make_data()
    data.loc[:20, "b"] = np.nan
    new = data[15:40].assign(a=3 * data.a)
    new.loc[30, "g"], new.loc[31, "g"] = "unseen", None
    res = sf.fit(FORMULA, data if missing else data.dropna(), **missing)
    for unseen in ("nan", "average"):
        assert_agrees(res, new, unseen=unseen)


def test_score_tests_do_not_depend_on_the_level_order():
    data = make_data()
    relabeled = data.assign(g=data.g.replace({"v": "z"}))
    first, second = (sf.fit(FORMULA, frame) for frame in (data, relabeled))
    assert first.test("curvature").statistic == pytest.approx(second.test("curvature").statistic)
    assert first.test("interaction").pvalue < 0.01 < first.test("shape").pvalue


def test_by_accepts_a_constant_covariate():
    data = make_data()
    data["y"] += (data.h == "p") * data.a
    res = sf.fit(FORMULA[:-1] + ", by=h)", data)
    assert res.resid.std() == pytest.approx(0.3, rel=0.2)
    assert res.test("groups").pvalue < 0.01


def test_a_factor_cannot_be_a_cvxpy_variable():
    with pytest.raises(sf.ConfigError, match="give g a value"):
        sf.fit(FORMULA, make_data()).to_expression(a=0, b=0, constant=1, g=cp.Variable())


@pytest.mark.parametrize(
    "terms",
    [
        "spline(a, b, c, g, increasing=[a, c], concave=[c], interactions=[a:c, a:b:g])",
        "spline(a, c, g, increasing=[a], decreasing=[c], by=h) + spline(b, increasing)",
        "spline(a, c, g, increasing=[a, c], interactions=[a:g]) + b + re(h)",
    ],
)
def test_product_scan_equals_the_scan_of_the_whole_basis(terms, monkeypatch):
    data = make_data(200)
    data["c"] = np.random.default_rng(1).normal(size=200)
    res, new = sf.fit(f"y ~ {terms}", data), data[:12].assign(a=2 * data.a, c=2 * data.c)
    violation = DirectionViolation(0, 0, 0, np.arange(3.0), np.array([[0, 0.02, 0], [0, 0, 0.03]]))
    res.state.covariance = replace(
        res.state.covariance, monotone_weight=1.0, bias_weight=0.5, violations=(violation,)
    )
    assert isinstance(res.state.covariance.basis.bases[0].basis, ProductBasis)
    actual = res.get_prediction(new).summary_frame()
    # A function that is not a product term, as beside a smooth surrogate, is evaluated directly.
    monkeypatch.setattr("shapeform.inference.monotone_products.ProductFunction", type(None))
    pd.testing.assert_frame_equal(actual, res.get_prediction(new).summary_frame(), rtol=1e-8)
    monkeypatch.setattr(MonotoneBand, "_get_scans", lambda *_: [])
    pd.testing.assert_frame_equal(actual, res.get_prediction(new).summary_frame(), rtol=1e-8)
    assert not np.allclose(actual.mean_ci_upper + actual.mean_ci_lower, 2 * actual["mean"])


@pytest.mark.parametrize("by", [None, "g"])
def test_average_margins_equal_those_of_the_dense_basis(by, monkeypatch):
    data = make_data().assign(y=lambda frame: frame.y > 0.5)
    res = sf.fit("y ~ spline(a, b, g, interactions=[b:g], by=h)", data, loss="binomial")
    actual = res.margins(by=by)
    monkeypatch.setattr("shapeform.design.model_matrix.ProductBasis", type(None))
    pd.testing.assert_frame_equal(actual, res.margins(by=by), rtol=1e-7)


def test_interaction_test_allows_for_the_selection_of_pairs():
    def compute_pvalue(seed, strength):
        *x, noise = np.random.default_rng(seed).normal(size=(21, 300))
        data = {f"x{j}": column for j, column in enumerate(x)}
        data["y"] = x[0] + np.tanh(2 * x[1]) + strength * x[18] * x[19] + noise
        return sf.fit("y ~ spline(.)", pd.DataFrame(data)).test("interaction").pvalue

    assert sum(compute_pvalue(seed, 0) < 0.05 for seed in range(10)) <= 2
    assert compute_pvalue(0, 1) < 0.01


def test_a_saved_file_stores_the_basis_once(tmp_path):
    data, path = make_data(), tmp_path / "model.json"
    res = sf.fit("y ~ spline(a, b, g, by=h)", data)
    res.save(path)
    assert path.read_text().count('"tables"') == 1
    actual, expected = (m.get_prediction(data).summary_frame() for m in (sf.load(path), res))
    pd.testing.assert_frame_equal(actual, expected)
    document = json.loads(path.read_text())
    document["model"]["terms"][0]["functions"][1]["basis"] = -1
    path.write_text(json.dumps(document | {"sha256": compute_checksum(document["model"])}))
    with pytest.raises(sf.DataError, match="no earlier basis has the index -1"):
        sf.load(path)


def test_extrapolation_does_not_depend_on_the_level_order():
    data = make_data(1_000)
    data["a"] += 2 * data.g.map({"u": 0, "v": 1, "w": 2})
    new, flags = data.assign(g=data.g.to_numpy()[::-1]), []
    for names in ({}, {"u": "v", "v": "u"}):
        res = sf.fit(FORMULA, data.replace(names))
        flags.append(res.get_prediction(new.replace(names)).summary_frame().extrapolated)
    assert flags[0].any()
    pd.testing.assert_series_equal(*flags)


@pytest.mark.parametrize("at", [{}, {"a": 2.0}, {"h": "q"}])
def test_margins_flag_the_rows_that_predictions_flag(at):
    data = make_data().assign(b=lambda frame: frame.a + frame.b * (1 + (frame.h == "p")))
    res = sf.fit("y ~ spline(a, b, g, by=h)", data)
    actual = res.margins({"b": (0.0, 1.0)}, at=at or None, average=False).extrapolated
    low, high = (res.get_prediction(data.assign(b=b, **at)).summary_frame() for b in (0.0, 1.0))
    assert 0 < actual.mean() < 1
    np.testing.assert_array_equal(actual, low.extrapolated | high.extrapolated)
