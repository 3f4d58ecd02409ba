"""The matrix-free tensor operator matches the explicit basis, in products and in fits."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.linalg import tensor_operator
from shapeform.terms.smooth import block

ROW_COUNT = 900


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    a, b, z = rng.uniform(size=(3, ROW_COUNT))
    mean = np.sqrt(a) + a * b - b**2 + z
    columns = {"a": a, "b": b, "z": z, "skewed": np.exp(6 * b), "coarse": (5 * b).round()}
    columns |= {"late": 1.7e9 + 3e7 * a, "g": rng.integers(12, size=ROW_COUNT), "d": 1 * (z > 0.5)}
    outcomes = {"y": rng.normal(mean, 0.2), "n": rng.poisson(np.exp(mean)), "w": 0.2 + z}
    return pd.DataFrame(columns | outcomes)


def force_tensor_operator(monkeypatch, enabled=True):
    monkeypatch.setattr(block, "should_use_tensor_operator", lambda rows, knots: enabled)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ tc(a, b) + z", {"weights": "w"}),
        ("y ~ spline(a, coarse, increasing=[a]) + tc(z)", {"cluster": "g"}),
        ("y ~ tc(a, b, by=d)", {}),
        ("y ~ em(a, skewed) | g", {}),
        ("y ~ tc(a, b) + z subject to fit(a=0.5, b=0.5, z=0) == 0.7", {}),
        ("n ~ axial(a, b) + re(g)", {"loss": "poisson"}),
        ("y ~ tc(a, b) + z", {"loss": "quantile(0.5)"}),
    ],
)
def test_a_fit_and_its_bands_are_the_same(formula, options, data, monkeypatch):
    outputs = []
    for enabled in (False, True):
        force_tensor_operator(monkeypatch, enabled)
        res = sf.fit(formula, data, **options)
        band = res.get_prediction(data.head(50)).summary_frame()[["mean", "mean_se"]]
        outputs.append(np.concatenate([band.to_numpy().ravel(), res.fittedvalues]))
    np.testing.assert_allclose(*outputs, rtol=1e-5)


@pytest.mark.parametrize("term", ["tc(a, b)", "axial(a, b)", "spline(a, b, increasing)"])
def test_extreme_outliers_cause_no_precision_loss(term, data, monkeypatch):
    contaminated = data.assign(
        a=data.a.mask(data.index == 0, 1e6), b=data.b.mask(data.index == 1, 1e6)
    )
    fits = []
    for enabled in (False, True):
        force_tensor_operator(monkeypatch, enabled)
        fits.append(sf.fit(f"y ~ {term}", contaminated).fittedvalues)
    np.testing.assert_allclose(*fits, atol=1e-4)


def test_tensor_operator_requires_many_rows_per_tile():
    coarse_knots, fine_knots = np.linspace(0, 1, 34), np.linspace(0, 1, 250)
    assert tensor_operator.should_use_tensor_operator(200_000, [coarse_knots, coarse_knots])
    assert not tensor_operator.should_use_tensor_operator(
        200_000, [1e12 + coarse_knots, coarse_knots]
    )  # the quadrature points would lose precision
    assert not tensor_operator.should_use_tensor_operator(20_000, [coarse_knots, coarse_knots])
    assert not tensor_operator.should_use_tensor_operator(200_000, [fine_knots, fine_knots])
