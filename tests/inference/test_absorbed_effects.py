"""Under fixed effects, intervals for means and effects against those of the fit with dummies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf
from shapeform.export import covariance


@pytest.fixture(scope="module")
def panel():
    rng = np.random.default_rng(0)
    firm, year = np.divmod(np.arange(160), 8)
    size = rng.normal(size=20)[firm]
    x = 3 + size / 2 + rng.uniform(-1, 1, 160)
    data = pd.DataFrame({"firm": firm, "year": year, "x": x, "big": 1.0 * (size > 0)})
    data["y"] = size + 2 * np.sqrt(x) + 0.1 * year + 0.3 * rng.normal(size=160)
    return data.assign(count=rng.poisson(np.exp(0.5 * x)), w=rng.uniform(1, 3, 160))


def get_mean_std_errors(res, data, **options):
    return res.get_prediction(data, **options).summary_frame().mean_se


def test_two_balanced_factors_equal_statsmodels_with_dummies(panel):
    res = sf.fit("y ~ x + big | firm + year", panel)
    reference = smf.ols("y ~ x + C(firm) + C(year)", panel).fit()
    np.testing.assert_allclose(
        get_mean_std_errors(res, panel), reference.get_prediction(panel).se_mean
    )
    assert get_mean_std_errors(res, panel.assign(big=1 - panel.big)).isna().all()


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("y ~ tc(x)", "squared"),
        ("y ~ tc(x, smooth=none)", "squared"),
        ("count ~ x", "poisson"),
        ("count ~ spline(x, by=big)", "poisson"),
    ],
)
@pytest.mark.usefixtures("disable_confounding_prior")
def test_means_and_slopes_equal_those_with_dummies(panel, formula, loss):
    options = {"weights": "w", "loss": loss, "cov_type": "classical"}
    absorbed = sf.fit(f"{formula} | firm", panel, **options)
    dummies = sf.fit(f"{formula} + C(firm)", panel, **options)
    np.testing.assert_allclose(
        get_mean_std_errors(absorbed, panel), get_mean_std_errors(dummies, panel), rtol=1e-4
    )
    slopes = [res.margins("x").std_err.item() for res in (absorbed, dummies)]
    assert slopes[0] == pytest.approx(slopes[1], rel=1e-4)


def test_clusters_within_levels_widen_the_intervals(panel):
    copies = pd.concat([panel] * 9).rename_axis("row").reset_index()
    unreplicated = get_mean_std_errors(sf.fit("y ~ x | firm", panel), panel)
    clustered = get_mean_std_errors(sf.fit("y ~ x | firm", copies, cluster="row"), panel)
    assert clustered.mean() == pytest.approx(unreplicated.mean(), rel=0.15)


def test_a_crossing_is_that_of_the_average_level(panel):
    res = sf.fit("y ~ tc(x) | firm", panel, cluster="firm")
    (crossing,) = res.crossings("x", 4).itertuples()
    endpoints = pd.DataFrame({"x": [crossing.ci_lower, crossing.ci_upper], "firm": -1})
    band = res.get_prediction(endpoints, unseen="average").summary_frame()
    assert [band.mean_ci_upper[0], band.mean_ci_lower[1]] == pytest.approx([4, 4], abs=1e-3)


def test_a_band_over_more_levels_is_wider(panel):
    res = sf.fit("y ~ x | firm", panel)
    bands = [res.get_prediction(panel[:n]).summary_frame(simultaneous=n > 1) for n in (1, 8, 160)]
    assert np.all(np.diff([band.mean_ci_upper[0] for band in bands]) > 0)


def test_a_file_keeps_the_errors_unless_they_are_too_many(panel, tmp_path, monkeypatch):
    res, path = sf.fit("y ~ tc(x) | firm + year", panel), tmp_path / "model.json"
    res.save(path)
    np.testing.assert_allclose(
        get_mean_std_errors(sf.load(path), panel), get_mean_std_errors(res, panel), equal_nan=False
    )
    monkeypatch.setattr(covariance, "MAX_STORED_MEANS", 10)
    res.save(path)
    frame = sf.load(path).get_prediction(panel).summary_frame()
    assert frame.mean_se.isna().all()
    assert "leaves out" in frame.note[0]
    assert (frame.obs_ci_lower < frame.obs_ci_upper).all()


def test_outcome_intervals_are_invariant_to_level_shifts(panel):
    panel = panel[:112]  # few rows, so the scale model uses only the prediction
    shifted = panel.assign(x=panel.x + 100 * panel.firm)
    original_band, shifted_band = (
        sf.fit("y ~ x | firm", data).get_prediction(data).summary_frame()
        for data in (panel, shifted)
    )
    widths = [
        (band.obs_ci_upper - band.obs_ci_lower).mean() for band in (original_band, shifted_band)
    ]
    assert widths[1] == pytest.approx(widths[0])


def test_a_summary_without_coefficients_has_no_table_of_them(panel):
    assert "std err" not in str(sf.fit("y ~ tc(x) | firm", panel).summary())


def test_quantile_standard_error_exceeds_that_with_known_effects():
    rng = np.random.default_rng(0)
    x, z, noise = rng.normal(size=(3, 600))
    data = pd.DataFrame({"firm": np.arange(600) // 6, "x": x, "z": z, "y": x + z + noise})
    res = sf.fit("y ~ tc(x) + z | firm", data, loss="quantile(0.5)")
    oracle_std_error = np.sqrt(np.pi / 2 / 600)  # the error of a median's slope under normal noise
    assert oracle_std_error < res.bse.z < 1.5 * oracle_std_error
