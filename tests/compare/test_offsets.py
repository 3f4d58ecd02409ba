"""Baselines read the offset on the scale of the study's link."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.compare import config
from shapeform.compare.task import ComparisonTask


@pytest.fixture
def policies():
    rng = np.random.default_rng(0)
    x, years = rng.integers(2, size=400), rng.uniform(0.1, 10, 400)
    claims = 1 + rng.poisson(years * (1 + 2 * x))
    return pd.DataFrame({"x": x, "years": years, "y": claims, "w": rng.uniform(1, 3, 400)})


def prepare_study(data, loss, models):
    settings = {"loss": loss, "data": {"offset": "log(years)", "weights": "w"}, "models": models}
    return ComparisonTask.from_config(*config.load_config(settings), data)


@pytest.mark.parametrize(
    ("study_loss", "baseline", "baseline_loss"),
    [
        ("poisson", "gradient_boosting", None),
        ("poisson", "gradient_boosting", "squared"),
        ("poisson", "decision_tree", "squared"),
        ("squared", "decision_tree", None),
        ("gamma", "gradient_boosting", None),
    ],
)
def test_a_saturated_baseline_predicts_the_maximum_likelihood_rate(
    policies, study_loss, baseline, baseline_loss
):
    models = {
        "glm": {"formula": "y ~ x", "loss": "poisson"},
        "trees": {"formula": "y ~ x", "baseline": baseline, "loss": baseline_loss},
    }
    predicted = (
        prepare_study(policies, study_loss, models).fit_model("trees", policies).predict(policies)
    )
    weights = policies.w * (1 if study_loss == "gamma" else policies.years)
    totals = (weights * policies.y / policies.years).groupby(policies.x).transform("sum")
    expected = policies.years * totals / weights.groupby(policies.x).transform("sum")
    np.testing.assert_allclose(predicted, expected, rtol=1e-3)


def test_an_offset_is_additive_under_the_identity_link(policies):
    models = {"tree": {"formula": "y ~ x", "baseline": "decision_tree"}}
    predicted = (
        prepare_study(policies, "squared", models).fit_model("tree", policies).predict(policies)
    )
    offset = np.log(policies.years)
    totals = (policies.w * (policies.y - offset)).groupby(policies.x).transform("sum")
    expected = offset + totals / policies.w.groupby(policies.x).transform("sum")
    np.testing.assert_allclose(predicted, expected)


@pytest.mark.parametrize("baseline_loss", [None, "squared"])
def test_a_baseline_rejects_an_offset_in_log_odds(policies, baseline_loss):
    models = {"tree": {"formula": "x ~ y", "baseline": "decision_tree", "loss": baseline_loss}}
    with pytest.raises(sf.ConfigError, match="logit link") as error:
        prepare_study(policies, "binomial", models)
    assert "squared" not in str(error.value)


def test_a_log_exposure_is_not_added_to_a_count(policies):
    with pytest.raises(sf.ConfigError, match=r"'line'.*log link"):
        prepare_study(policies, "poisson", {"line": {"formula": "y ~ x", "loss": "squared"}})
