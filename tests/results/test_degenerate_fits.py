"""Summaries and saved files of fits with extreme data or many conditions."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf


@pytest.mark.parametrize(("count", "row_index"), [(3, 0), (1, 150), (50, 299)])
def test_a_single_nonzero_count_is_summarized_and_saved(count, row_index, tmp_path):
    x = np.sort(np.random.default_rng(0).random(300))
    data = pd.DataFrame({"x": x, "y": count * (np.arange(300) == row_index)})
    result = sf.fit("y ~ spline(x, unimodal)", data, loss="negbin")
    result.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    assert str(loaded.summary()) == str(result.summary())
    np.testing.assert_allclose(loaded.predict(data), result.fittedvalues, atol=1e-9)
    # The intercept is unpenalized, so its score is zero.
    mean, alpha = result.fittedvalues, result.state.metadata.loss.alpha
    assert np.sum((data.y - mean) / (1 + alpha * mean)) == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("levels", [[-np.inf, 1.5, np.inf], ["-inf", "a", "inf"]])
@pytest.mark.parametrize("terms", ["x + C(g)", "x | g", "x + re(g)", "spline(x, by=g)"])
def test_an_infinite_level_is_saved(levels, terms, tmp_path):
    rng, codes = np.random.default_rng(0), np.arange(90) % 3
    data = pd.DataFrame({"x": rng.random(90), "g": np.array(levels)[codes]})
    result = sf.fit(f"y ~ {terms}", data.assign(y=codes + rng.normal(size=90)))
    result.save(tmp_path / "model.json")
    np.testing.assert_allclose(sf.load(tmp_path / "model.json").predict(data), result.fittedvalues)


def test_each_point_condition_adds_one_row():
    rng, points = np.random.default_rng(0), np.arange(80) / 80
    x = np.append([0, 1], rng.random(298))
    conditions = ", ".join(f"fit(x={point}) >= 2" for point in points)
    data = {"x": x, "y": rng.normal(size=300) / 10}
    model = sf.Model(f"y ~ spline(x) subject to {conditions}", data)
    constraints = model._bound_model.constraints
    assert {len(constraint.get_named_points(constraints)) for constraint in constraints} == {1}
    result = model.fit()
    # The data are far below the bound, so the fit lies on it.
    np.testing.assert_allclose(result.predict({"x": points}), 2, atol=0.01)
    assert str(result.summary()).count(">= 2") >= len(points)
