"""The variance of a random factor converges, or the fit raises an error."""

import numpy as np
import pytest

import shapeform as sf
from shapeform.selection import reml, smoothing
from shapeform.solvers import irls


def make_grouped_data(loss, effect_std, level_count=40, rows_per_level=10):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(level_count), rows_per_level)
    effects, x = effect_std * rng.normal(size=level_count), rng.uniform(size=len(g))
    eta = x + effects[g]
    responses = {
        "squared": eta + rng.normal(size=len(g)),
        "binomial": 1 * (rng.logistic(size=len(g)) < eta),
        "gamma": rng.gamma(2, np.exp(eta) / 2),
    }
    return {"x": x, "g": g, "y": responses[loss]}, effects


def test_reml_raises_at_its_iteration_limit(monkeypatch):
    data, _ = make_grouped_data("squared", 1)
    monkeypatch.setattr(reml, "_MAX_ITER", 2)
    with pytest.raises(sf.SolveError, match=r"REML did not converge in 2 iterations.* of \d"):
        sf.fit("y ~ x + re(g)", data)


@pytest.mark.parametrize("loss", ["binomial", "gamma"])
def test_performance_iteration_raises_at_its_iteration_limit(monkeypatch, loss):
    data, _ = make_grouped_data(loss, 2)
    monkeypatch.setattr(smoothing, "_SELECTION_STEP_COUNT", 2)
    monkeypatch.setattr(irls, "_MAX_ITER", 3)
    with pytest.raises(sf.SolveError, match=r"did not converge in 3 iterations.* by \d"):
        sf.fit("y ~ x + re(g)", data, loss=loss)


def test_widely_dispersed_gamma_effects_converge():
    """From a constant, IRLS lowers a level's log mean by at most one per iteration."""
    data, effects = make_grouped_data("gamma", 9)
    res = sf.fit("y ~ x + re(g)", data, loss="gamma")
    assert res.terms[-1].sd == pytest.approx(effects.std(ddof=1), rel=0.02)


def test_the_reduced_tolerance_applies_where_the_strict_one_is_not_met(monkeypatch):
    data, _ = make_grouped_data("binomial", 2)
    expected = sf.fit("y ~ x + re(g)", data, loss="binomial").terms[-1].sd
    monkeypatch.setattr(smoothing, "_FACTOR_STEP_RTOL", 0)
    res = sf.fit("y ~ x + re(g)", data, loss="binomial")
    assert res.terms[-1].sd == pytest.approx(expected, rel=0.01)
