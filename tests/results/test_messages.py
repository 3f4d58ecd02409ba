"""Text of summaries, plots and errors for ordered covariates, clusters and instruments."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import shapeform as sf

GRADE = "ordered(grade, ['poor', 'fair', 'good'])"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(120, 3)), columns=["y", "x", "z"])
    return data.assign(
        x=data.x + data.z,
        grade=np.resize(["poor", "fair", "good"], 120),
        sold=np.resize(["no", "yes"], 120),
        firm=np.arange(120) // 10,
        year=np.arange(120) % 10,
    )


def test_an_ordered_covariate_is_labeled_by_its_column(data):
    res = sf.fit(f"y ~ spline({GRADE}, increasing)", data)
    assert "grade: increasing" in str(res.summary())
    (axes,) = res.plot().axes
    assert (axes.get_xlabel(), axes.get_title()) == ("grade", "spline(grade)")
    plt.close("all")


def test_two_way_clusters_are_not_counted_as_one_clustering(data):
    assert "(10 clusters)" in str(sf.fit("y ~ x", data, cluster="year").summary())
    two_way = sf.fit("y ~ x", data, cluster=["firm", "year"])
    assert "(at least 10 clusters each way)" in " ".join(str(two_way.summary()).split())


def test_a_table_shows_which_models_have_instruments(data):
    fits = [sf.fit(formula, data) for formula in ("y ~ x", "y ~ 1 | x ~ z")]
    first_stage = sf.fit("x ~ z", data).fvalue
    assert sf.summary_table(fits).grids[0].rows[-1] == ["First-stage F", "", f"{first_stage:.2f}"]


@pytest.mark.parametrize(
    ("formula", "options", "advice"),
    [
        ("y ~ spline(ordered(grade, ['poor', 'fair']))", {}, "grade also holds 'good'; list every"),
        ("sold ~ x", {"loss": "probit"}, "write (sold == 'yes')"),
        ("y ~ x", {"cluster": "firm + year"}, "write cluster=['firm', 'year']"),
    ],
)
def test_common_errors_suggest_a_correction(data, formula, options, advice):
    with pytest.raises(sf.DataError) as caught:
        sf.fit(formula, data, **options)
    assert advice in str(caught.value)


def test_contrasts_start_from_the_lowest_ordered_level():
    data = {"g": list("abc") * 20, "y": np.random.default_rng(0).random(60)}
    margins = sf.fit("y ~ spline(ordered(g, ['c', 'a', 'b']))", data).margins("g")
    assert margins.kind.tolist() == ["a vs c", "b vs c"]


@pytest.mark.parametrize(
    ("cluster", "count"),
    [("town and county", "(3 clusters)"), (["g", "k"], "(at least 3 clusters each way)")],
)
def test_a_name_does_not_make_clusters_two_way(frame, tmp_path, cluster, count):
    res = sf.fit("y ~ a", frame.assign(**{"town and county": frame.g}), cluster=cluster)
    res.save(tmp_path / "model.json")
    for model in (res, sf.load(tmp_path / "model.json")):
        assert count in " ".join(model.summary().notes)
