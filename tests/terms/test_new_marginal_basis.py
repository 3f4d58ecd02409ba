"""A marginal basis needs this one module: indicators of equal bins, with a ridge penalty.

Like the basis of a factor, it has one nonzero per row, no continuity and no unpenalized slope.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.terms import KINDS, smooth
from shapeform.terms.curves import Curve
from shapeform.terms.smooth.marginal import MarginalBasis, MarginalPenalty, SavedMarginal
from shapeform.terms.smooth.splines import BSplineBasis
from tests.export.test_sql import assert_agrees


class SavedBins(SavedMarginal):
    kind: Literal["bins"] = "bins"
    count: int

    def restore(self):
        return BinBasis(self.count)


@dataclass(frozen=True, eq=False)
class BinBasis(MarginalBasis):
    count: int

    form, name, degree = SavedBins, "bins", 0

    @property
    def knots(self):
        return np.linspace(0, 1, self.count + 1)

    @property
    def abscissae(self):
        return self.knots[:-1]

    def compute_nonzeros(self, u):
        return np.searchsorted(self.knots[1:-1], u, side="right")[None], np.ones((1, len(u)))

    def build_penalty(self, u, weights, blend):
        empty = np.zeros((self.count, 0))
        contrasts = np.linalg.svd(np.ones((1, self.count)))[2][1:].T
        return MarginalPenalty(empty, contrasts, np.ones((1, self.count - 1)), empty)

    def make_difference_matrix(self, order):
        return np.diff(np.eye(self.count), order, axis=0)

    def to_curve(self, box, axis, coefficients, ends):
        return Curve(
            axis, box.start[axis] + box.width[axis] * self.knots[1:-1], coefficients[:, None]
        )


@pytest.fixture(autouse=True)
def binned_kind(monkeypatch):
    """Add the term ``binned``: 5 bins of its first covariate, and B-splines of the others."""

    def build_marginal(distribution, box, axis, spacing):
        return (
            BSplineBasis.from_distribution(distribution, box, axis, spacing)
            if axis
            else BinBasis(5)
        )

    build = partial(smooth.build_blocks, build_marginal=build_marginal)
    spline = KINDS["spline"]
    types = (*spline.basis_types, BinBasis)
    kind = replace(spline, build_blocks=build, build_smooth_blocks=build, basis_types=types)
    monkeypatch.setitem(KINDS, "binned", kind)


STEPS = np.array([0.0, 1.0, 0.4, 1.5, 2.0])
CENTERS = np.linspace(0.1, 0.9, 5)
GRID = pd.DataFrame({"a": CENTERS, "b": 0.5, "g": "p", "h": "u"})


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    codes = np.tile(np.arange(5), 80)
    a = CENTERS[codes] + rng.uniform(-0.09, 0.09, 400)
    a[[0, 4]] = 0, 1
    data = pd.DataFrame({"a": a, "b": rng.uniform(size=400), "bin": codes})
    data["g"], data["h"] = rng.choice(list("pqrstv"), 400), rng.choice(list("uw"), 400)
    return data.assign(y=STEPS[codes] + rng.normal(0, 0.1, 400))


def get_intervals(res, new):
    return res.get_prediction(new).summary_frame()[["mean", "mean_ci_lower", "mean_ci_upper"]]


def test_fit_and_intervals_match_one_way_anova(data):
    actual = get_intervals(sf.fit("y ~ binned(a)", data), GRID)
    expected = get_intervals(sf.fit("y ~ C(bin)", data), GRID.assign(bin=range(5)))
    # The REML ridge shrinks by about 2e-4 here, and the half-widths are about 0.02.
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_a_direction_pools_adjacent_violators(data):
    means = data.groupby("bin").y.mean().to_numpy(copy=True)
    means[1:3] = means[1:3].mean()
    actual = sf.fit("y ~ binned(a, increasing)", data).predict(GRID)
    np.testing.assert_allclose(actual, means, atol=3e-3)


def test_a_direction_holds_in_an_interaction_with_splines(data):
    data["y"] += data.bin * data.b
    res = sf.fit("y ~ binned(a, b, increasing=[a])", data)
    surface = np.array([res.predict(GRID.assign(b=b)) for b in np.linspace(0.05, 0.95, 7)])
    assert np.diff(surface, axis=1).min() > -1e-7
    np.testing.assert_allclose(surface[-1, 4] - surface[0, 4], 4 * 0.9, atol=0.3)


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_other_losses_recover_the_bin_means(data, loss):
    data["y"] = np.round(50 * np.exp(data.y))
    actual = sf.fit("y ~ binned(a)", data, loss=loss).predict(GRID)
    np.testing.assert_allclose(actual, data.groupby("bin").y.mean(), rtol=3e-3)


@pytest.mark.parametrize(
    ("terms", "column"),
    [("binned(a, by=h)", "h"), ("binned(a) | g", "g"), ("binned(a) + re(g)", "g")],
)
def test_levels_and_effects(data, terms, column):
    shift = pd.factorize(data[column])[0]
    res = sf.fit(f"y ~ {terms}", data.assign(y=data.y + shift))
    np.testing.assert_allclose(res.predict(data), STEPS[data.bin] + shift, atol=0.08)


def test_a_constraint_binds_on_the_whole_range(data):
    actual = sf.fit("y ~ binned(a) subject to fit <= 1.2", data).predict(GRID)
    np.testing.assert_allclose(actual, data.groupby("bin").y.mean().clip(upper=1.2), atol=3e-3)


def test_saving_and_sql_keep_the_predictions(data, tmp_path):
    res = sf.fit("y ~ binned(a, b, by=h) + re(g)", data.assign(y=data.y + data.bin * data.b))
    assert "bins and cubic splines" in str(res.summary())
    res.save(tmp_path / "binned.json")
    new = data.assign(a=2 * data.a - 0.5)
    actual = get_intervals(sf.load(tmp_path / "binned.json"), new)
    pd.testing.assert_frame_equal(actual, get_intervals(res, new))
    assert_agrees(res, new)
