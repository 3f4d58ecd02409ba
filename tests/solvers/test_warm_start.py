"""The IRLS warm start reduces the iteration count and does not change the solution."""

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.solvers import newton


def make_panel(loss):
    rng, row_count = np.random.default_rng(0), 3_000
    a, b = rng.normal(size=(2, row_count))
    firm, year = rng.integers(30, size=row_count), rng.integers(5, size=row_count)
    eta = 0.5 * a - 0.3 * b + rng.normal(0, 0.5, 30)[firm]
    counts = rng.poisson(np.exp(eta))
    y = {"poisson": counts, "gamma": rng.gamma(5, np.exp(eta))}.get(loss, counts > 0)
    return pd.DataFrame({"y": y, "a": a, "b": b, "firm": firm, "year": year, "big": 1e6 + b})


@pytest.mark.parametrize("loss", ["binomial", "probit", "poisson", "gamma"])
@pytest.mark.parametrize("terms", ["a + big", "0 + a", "a + b | firm + year", "1 | firm"])
def test_warm_start_reduces_iterations_and_preserves_the_fit(monkeypatch, terms, loss):
    data, solver_calls, solve = make_panel(loss), [], newton.solve_with_reduced_basis
    monkeypatch.setattr(
        newton, "solve_with_reduced_basis", lambda *args: solver_calls.append(1) or solve(*args)
    )
    warm_fit = sf.fit(f"y ~ {terms}", data, loss=loss)
    assert len(solver_calls) <= 2
    monkeypatch.setattr(newton, "estimate_initial_eta", lambda *_: None)
    cold_fit = sf.fit(f"y ~ {terms}", data, loss=loss)
    np.testing.assert_allclose(warm_fit.fittedvalues, cold_fit.fittedvalues, rtol=1e-7)


@pytest.mark.parametrize("terms", ["a + b + I(a - b)", "a + I(a + 1e-7 * b)", "a + firm | firm"])
def test_nearly_collinear_columns_give_no_warm_start(monkeypatch, terms):
    warm_starts, estimate_initial_eta = [], newton.estimate_initial_eta
    monkeypatch.setattr(
        newton,
        "estimate_initial_eta",
        lambda *args: warm_starts.append(estimate_initial_eta(*args)),
    )
    sf.fit(f"y ~ {terms}", make_panel("poisson"), loss="poisson")
    assert warm_starts == [None]
