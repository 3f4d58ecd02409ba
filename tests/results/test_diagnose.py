"""``Results.diagnose`` and randomized quantile residuals."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import linalg, stats

import shapeform as sf
from shapeform.arrays import to_dense
from shapeform.cli import main
from shapeform.diagnostics.quantile_residuals import compute_quantile_residuals


def get_flagged(res):
    table = res.diagnose().table
    return set(zip(table.check[table.flagged], table.subject[table.flagged]))


def get_value(res, subject, statistic):
    table = res.diagnose().table
    return table.value[(table.subject == subject) & (table.statistic == statistic)].item()


def get_quantile_residuals(res):
    state = res.state
    residuals = compute_quantile_residuals(state.metadata.loss, state.sample, state.fit.fitted, 0)
    return state.sample.to_series(residuals.values)


def test_lack_of_fit_is_detected_only_without_the_curve(frame):
    assert get_flagged(sf.fit("y ~ a + b + g", frame)) >= {("lack of fit", "a")}
    assert "spline(a)" in sf.fit("y ~ a + b + g", frame).diagnose().findings[0]
    report = sf.fit("y ~ tc(a) + b | g", frame).diagnose()
    assert not report.findings
    assert "No problem was found." in repr(report)


def test_too_few_knots_are_detected(frame):
    data = frame.assign(y=np.sin(9 * frame.a) + 0.2 * frame.b)
    (finding,) = sf.fit("y ~ spline(a, knots=3)", data).diagnose().findings
    assert "knots=" in finding


def test_autocorrelation_matches_durbin_watson_and_respects_clusters(frame):
    block = np.arange(len(frame)) // 5
    data = frame.assign(y=frame.y + np.random.default_rng(1).normal(size=40)[block])
    res = sf.fit("y ~ log(a) + b + g", data)
    assert get_flagged(res) == {("row order", "rows")}
    for subject, statistic, residual in [
        ("rows", "autocorrelation", res.resid.to_numpy()),
        ("a", "k-index", res.resid.to_numpy()[np.argsort(data.a)]),
    ]:
        expected = np.mean(residual[1:] * residual[:-1]) / np.mean(residual**2)
        expected = 1 - expected if statistic == "k-index" else expected
        assert get_value(res, subject, statistic) == pytest.approx(expected)
    assert not get_flagged(sf.fit("y ~ log(a) + b + g", data, cluster=block))


def test_ties_and_sorting_by_the_response_are_not_serial_correlation(frame):
    assert not get_flagged(sf.fit("b ~ k", frame.sort_values("b")))


def test_cooks_distance_matches_statsmodels_and_names_the_row(frame):
    data = frame.set_axis([f"<id {i}>" for i in range(len(frame))])
    data.loc["<id 7>", "y"] += 10
    res = sf.fit("y ~ log(a) + b + g", data, weights="w")
    design = smf.ols("y ~ np.log(a) + b + g", data).exog * np.sqrt(data[["w"]].to_numpy())
    scaled = {"y": data.y * np.sqrt(data.w), "X": design}
    expected = smf.ols("y ~ 0 + X", scaled).fit().get_influence().cooks_distance[0]
    report = res.diagnose()
    np.testing.assert_allclose(report.cooks_distance[data.index], expected, atol=1e-12)
    assert get_flagged(res) == {("influence", "<id 7>")}
    assert "Row &lt;id 7&gt;" in report._repr_html_()


@pytest.mark.parametrize("effects", ["", " | g"])
def test_concurvity_matches_a_direct_projection(frame, effects):
    data = frame.assign(c=(frame.a - 3) ** 2 + 0.3 * frame.c)
    res = sf.fit("y ~ spline(a, knots=5) + c + b" + effects, data)
    model = res.state.unconstrained_model
    matrix = to_dense(model.model_matrix.build_model_matrix(res.state.sample.inputs))
    is_spline = model.model_matrix.term_indices == 0
    others = np.hstack([matrix[:, ~is_spline], *np.eye(3)[res.state.sample.inputs.effects.T]])
    basis = matrix[:, is_spline] - matrix[:, is_spline].mean(axis=0)
    function = basis @ model.get_coefficients(model.regression)[is_spline]
    observed = np.sum((function @ linalg.orth(others)) ** 2) / np.sum(function**2)
    worst = np.cos(linalg.subspace_angles(linalg.orth(basis, 1e-8), others).min()) ** 2
    assert get_value(res, "spline(a, knots=5)", "observed") == pytest.approx(observed, abs=1e-6)
    assert get_value(res, "spline(a, knots=5)", "worst") == pytest.approx(worst, abs=1e-6)
    assert ("concurvity", "c") in get_flagged(res)


def test_overdispersion_is_detected_and_negbin_removes_it(frame):
    counts = np.random.default_rng(2).negative_binomial(2, 2 / (2 + np.exp(2 + frame.c)))
    data = frame.assign(y=counts)
    res = sf.fit("y ~ c", data, loss="poisson")
    expected = np.sum(res.resid**2 / res.fittedvalues) / res.df_resid
    assert get_value(res, "y", "dispersion") == pytest.approx(expected)
    assert get_flagged(res) == {("overdispersion", "y")}
    assert not get_flagged(sf.fit("y ~ c", data, loss="negbin"))


def test_a_rejected_shape_names_its_covariate(frame, tmp_path):
    res = sf.fit("y ~ tc(c, a, convex, s=1) + b + g", frame)
    assert ("shape", "a in tc(c, a, convex, s=1)") in get_flagged(res)
    res.save(tmp_path / "model.json")
    assert "most clearly along a." in sf.load(tmp_path / "model.json").summary().notes[0]


@pytest.mark.parametrize(
    ("loss", "build_distribution"),
    [
        ("binomial", lambda mean, n: stats.binom(n, mean)),
        ("probit", lambda mean, n: stats.binom(n, mean)),
        ("poisson", lambda mean, n: stats.poisson(n * mean)),
        ("negbin(0.5)", lambda mean, n: stats.nbinom(2 * n, 2 / (2 + mean))),
    ],
)
def test_quantile_residuals_follow_the_distribution_in_any_row_order(
    frame, loss, build_distribution
):
    counts = build_distribution(stats.norm.cdf(frame.b / 3), frame.k).rvs(random_state=3)
    data = frame.assign(y=counts / frame.k)
    res, reversed_res = (sf.fit("y ~ b", d, "k", loss=loss) for d in (data, data[::-1]))
    residual = get_quantile_residuals(res)
    distribution = build_distribution(res.fittedvalues, frame.k)
    lower, upper = distribution.cdf(counts - 1), distribution.cdf(counts)
    uniform = (stats.norm.cdf(residual) - lower) / (upper - lower)
    assert 0 < uniform.min() < uniform.max() < 1
    assert stats.kstest(uniform, "uniform").pvalue > 0.01
    pd.testing.assert_series_equal(get_quantile_residuals(reversed_res)[::-1], residual)
    plotted = res.plot("residuals").axes[2].lines[0].get_ydata()
    np.testing.assert_allclose(plotted, np.sort(residual))


def test_an_exact_fit_is_not_tested_and_a_loaded_model_raises(tmp_path):
    res = sf.fit("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 5, 7]})
    assert "the fit is exact" in str(res.diagnose())
    res.save(tmp_path / "model.json")
    with pytest.raises(sf.DataError, match="diagnose needs the training rows"):
        sf.load(tmp_path / "model.json").diagnose()


def test_the_command_line_diagnoses_all_quantiles(capsys):
    arguments = ["lprice ~ rooms", "dataset:housing", "--loss", "quantile(0.25, 0.75)"]
    assert main(["fit", *arguments, "--diagnose"]) == 0
    assert capsys.readouterr().out.count("Row order:") == 2


def test_correlation_between_clusters_recommends_a_coarser_grouping():
    rng = np.random.default_rng(0)
    index = np.arange(800)
    data = pd.DataFrame({"x": rng.normal(size=800), "pair": index // 2})
    data["y"] = data.x + rng.normal(size=40)[index // 20] + rng.normal(size=800)
    unclustered = sf.fit("y ~ x", data).diagnose()
    clustered = sf.fit("y ~ x", data, cluster="pair").diagnose()
    assert "coarser" in str(clustered)
    assert "coarser" not in str(unclustered) and "cluster=" in str(unclustered)
