"""Intervals for outcomes under weights and on few rows."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.cli import main
from shapeform.errors import ConfigError, DataError
from shapeform.export.files import compute_checksum

LIMITS = ["obs_ci_lower", "obs_ci_upper"]


def make_data(row_count, noise="precision", seed=0):
    rng = np.random.default_rng(seed)
    x, w = rng.random(row_count), rng.choice([1.0, 5.0, 25.0], row_count)
    if noise == "poisson":
        y = rng.poisson(w * np.exp(2 + x)) / w
    else:
        y = x + rng.normal(size=row_count) / (np.sqrt(w) if noise == "precision" else 1)
    return pd.DataFrame({"x": x, "w": w, "y": y})


def get_limits(result, new=None, alpha=0.05, **options):
    return result.get_prediction(new, **options).summary_frame(alpha)[LIMITS].to_numpy()


@pytest.mark.parametrize("noise", ["precision", "constant", "poisson"])
def test_outcomes_are_covered_at_each_weight(noise):
    data, new = make_data(3000, noise), make_data(9000, noise, seed=1)
    result = sf.fit("y ~ x", data, "w", loss="poisson" if noise == "poisson" else "squared")
    coverage = new.y.between(*get_limits(result, new).T).groupby(new.w).mean()
    np.testing.assert_allclose(coverage, 0.95, atol=0.025)


def test_all_sources_of_weights_agree():
    data = make_data(300)
    result, unnamed = sf.fit("y ~ x", data, "w"), sf.fit("y ~ x", data, 1000 * data.w.to_numpy())
    expected = get_limits(result, data)
    np.testing.assert_allclose(get_limits(result), expected)
    np.testing.assert_allclose(get_limits(result, data[["x"]], weights=data.w), expected)
    np.testing.assert_allclose(get_limits(unnamed, data, weights=1000 * data.w), expected)
    row_mask = data.w == 5
    np.testing.assert_allclose(
        get_limits(result, data[row_mask][["x"]], weights=5), expected[row_mask]
    )
    incomplete = data.assign(x=data.x.where(row_mask))
    np.testing.assert_allclose(get_limits(result, incomplete)[row_mask], expected[row_mask])


def test_rows_of_unknown_weight_are_covered_on_average():
    result, new = sf.fit("y ~ x", make_data(3000), "w"), make_data(9000, seed=1)
    limits = get_limits(result, new[["x"]])
    assert new.y.between(*limits.T).mean() == pytest.approx(0.95, abs=0.015)
    for weight in (0, np.nan):
        np.testing.assert_array_equal(get_limits(result, new.assign(w=weight)), limits)


def test_invalid_weights_are_rejected():
    data = make_data(50)
    with pytest.raises(DataError, match="weights are negative"):
        sf.fit("y ~ x", data, "w").get_prediction(data, weights=-1)
    with pytest.raises(ConfigError, match="new=None"):
        sf.fit("y ~ x", data, "w").get_prediction(weights=1)
    with pytest.raises(ConfigError, match="fitted with weights=None"):
        sf.fit("y ~ x", data).get_prediction(data, weights="w")


@pytest.mark.parametrize("row_count", [5, 12, 30])
@pytest.mark.parametrize("weighted", [False, True])
def test_small_samples_contain_the_normal_theory_interval(row_count, weighted):
    data, new = make_data(row_count), make_data(20, seed=1)
    result = sf.fit("y ~ x", data, "w" if weighted else None, cov_type="classical")
    reference = smf.wls("y ~ x", data, weights=data.w if weighted else 1.0).fit()
    prediction = reference.get_prediction(new, weights=new.w.to_numpy() if weighted else 1.0)
    limits, expected = get_limits(result, new), prediction.conf_int(obs=True)
    assert np.isfinite(limits).all()
    assert ((limits - expected) * [-1, 1] > -1e-9).all()
    # At this alpha, Student's quantile is beyond every residual.
    expected = prediction.conf_int(obs=True, alpha=1e-9)
    np.testing.assert_allclose(get_limits(result, new, alpha=1e-9), expected, rtol=1e-6)


def test_intervals_widen_as_alpha_decreases():
    data = make_data(60).eval("y = y ** 3")
    result = sf.fit("y ~ x", data)
    limits = [get_limits(result, alpha=alpha) for alpha in np.geomspace(0.2, 0.001, 15)]
    assert (np.diff(limits, axis=0) * [-1, 1] >= 0).all()


@pytest.mark.parametrize("row_count", [20, 300])
def test_a_saved_model_gives_the_same_intervals(row_count, tmp_path):
    result, new = sf.fit("y ~ x", make_data(row_count), "w"), make_data(10, seed=1)
    model_path, data_path, output_path = (str(tmp_path / name) for name in ("m", "a.csv", "b.csv"))
    result.save(model_path)
    for frame in (new, new[["x"]]):
        expected = get_limits(result, frame)
        np.testing.assert_allclose(get_limits(sf.load(model_path), frame), expected)
        frame.to_csv(data_path, index=False)
        main(["predict", model_path, data_path, "--interval", "--out", output_path])
        np.testing.assert_allclose(pd.read_csv(output_path)[LIMITS], expected)


def test_a_file_without_the_weighted_calibration_ignores_weights(tmp_path):
    data, path = make_data(300), tmp_path / "model.json"
    result = sf.fit("y ~ x", data, "w")
    result.save(path)
    document = json.loads(path.read_text())
    for key in ("tails", "weighted", "weight_column"):
        del document["model"]["conformal"][key]
    path.write_text(json.dumps(document | {"sha256": compute_checksum(document["model"])}))
    np.testing.assert_allclose(get_limits(sf.load(path), data), get_limits(result, data[["x"]]))
