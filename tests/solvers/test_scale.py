"""The optimizations for many rows, knots and active columns preserve the solution."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.solvers.presolve import reduced_basis
from shapeform.terms.axes import locate_intervals
from shapeform.terms.lattice import scan


@pytest.fixture(scope="module")
def large_data():
    rng = np.random.default_rng(0)
    n = 45_000
    data = pd.DataFrame(
        {"a": rng.lognormal(size=n), "b": rng.uniform(size=n), "z": rng.normal(size=n)}
    )
    data = data.assign(g=rng.integers(2, size=n), w=rng.uniform(1, 2, n))
    data["y"] = np.log1p(data.a) * np.sqrt(data.b) + data.z + rng.normal(size=n)
    return data.assign(count=rng.poisson(np.exp(data.y.clip(-2, 2) / 2)))


@pytest.mark.parametrize(
    ("formula", "loss"),
    [
        ("y ~ tc(a, b, knots=150, smooth=none) + z", "squared"),
        ("y ~ tc(a, b; g, knots=20, increasing=[b], V=300) + lin(z, increasing)", "squared"),
        ("y ~ tc(a, knots=all, smooth=none) + em(b, knots=all, smooth=none) + z", "squared"),
        ("y ~ hk(a, b, knots=20, V=2, by=g) + z", "squared"),
        ("count ~ mars(b, z, bins=20, V=5)", "poisson"),
    ],
)
def test_reduced_basis_preserves_the_fit(large_data, monkeypatch, formula, loss):
    reductions = []
    monkeypatch.setattr(
        reduced_basis,
        "apply",
        lambda *a, original=reduced_basis.apply: reductions.append(original(*a)) or reductions[-1],
    )
    reduced = sf.fit(formula, large_data, "w", loss=loss)
    assert any(reductions)
    monkeypatch.setattr(reduced_basis, "applies", lambda *_: False)
    baseline = sf.fit(formula, large_data, "w", loss=loss)
    assert reduced.deviance == pytest.approx(baseline.deviance, rel=1e-10)
    np.testing.assert_allclose(reduced.fittedvalues, baseline.fittedvalues, atol=1e-4)
    # Large batches are tabulated and interpolated; small ones are summed directly.
    new = large_data.assign(a=3 * large_data.a - 1, b=2 * large_data.b - 0.5)
    np.testing.assert_allclose(reduced.predict(new)[:99], reduced.predict(new[:99]), rtol=1e-7)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_pruning_keeps_every_positive_score(monkeypatch, d):
    rng = np.random.default_rng(d)
    x, values = rng.uniform(size=(d, 60)), rng.normal(size=60) - 0.1
    axes = [
        scan.LatticeAxis(
            np.union1d(covariate, [0, 1]) if d > 1 else np.linspace(0, 1, 999), covariate, False
        )
        for covariate in x
    ]
    table = np.flip(scan.compute_scores([axis.full_view for axis in axes], values))
    monkeypatch.setattr(scan, "SLAB", 300)
    threshold, visited = np.quantile(table, 0.97), np.zeros(table.shape, dtype=bool)
    for views in scan.iterate_slabs(axes, values, threshold):
        visited[np.ix_(*(view.ranks for view in views))] = True
    assert visited[table > threshold].all()
    assert not visited.all()


def test_interval_lookup_agrees_with_binary_search():
    rng = np.random.default_rng(0)
    grid = np.sort(rng.lognormal(0, 4, 300))
    values = np.concatenate(
        [grid, np.nextafter(grid, 0), rng.lognormal(0, 5, 30_000), [-1e300, 1e200]]
    )
    np.testing.assert_array_equal(
        locate_intervals(grid, values), (np.searchsorted(grid, values, "right") - 1).clip(0)
    )


def test_elimination_agrees_with_direct_nnls(frame, monkeypatch):
    baseline = sf.fit("y ~ em(a, b, smooth=none) + tc(c, smooth=none)", frame)
    monkeypatch.setattr("shapeform.solvers.qp.nnls._MAX_COLD_START_SIZE", 3)
    assert sf.fit("y ~ em(a, b, smooth=none) + tc(c, smooth=none)", frame).ssr == pytest.approx(
        baseline.ssr, rel=1e-10
    )


def test_a_default_lattice_is_thinned_when_there_is_no_noise():
    x = np.linspace(0, 1, 5000)
    res = sf.fit("y ~ tc(x, smooth=none)", {"x": x, "y": -(x**2)})
    assert "500 quantiles" in str(res.summary())
    assert res.rsquared > 1 - 1e-10


def test_only_the_term_over_the_knot_limit_is_thinned():
    x, u = np.random.default_rng(0).uniform(size=(2, 5000))
    model = sf.Model(
        "y ~ tc(x, smooth=none) + em(u, smooth=none)",
        {"x": x, "u": u, "y": np.sqrt(x) + (u > 0.377)},
    )
    assert model.fit().ssr < 2e-4
    assert "thins it" in model.explain()
