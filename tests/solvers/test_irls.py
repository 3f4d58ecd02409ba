"""The IRLS loop damps its steps, and converges or raises."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import shapeform as sf
from shapeform.errors import SolveError
from shapeform.losses import LOSSES, Loss, parse_loss
from shapeform.selection.cross_validation import _fit_level_effects
from shapeform.solvers.irls import IrlsIterate, Proposal, SampleLoss, run_irls

COUNTS = SampleLoss(parse_loss("poisson"), np.array([1.0, 3.0]), np.ones(2))


@dataclass(frozen=True)
class PseudoHuber(Loss):
    name = "pseudo_huber"

    def compute_deviance(self, y, eta):
        return 2 * (np.hypot(1, y - eta) - 1)

    def compute_derivatives(self, y, eta):
        return (y - eta) / np.hypot(1, y - eta), np.hypot(1, y - eta) ** -3


def propose_intercept(current):
    working = current.build_working_values()
    return Proposal(np.full(2, np.average(working.response, weights=working.weights)))


def test_step_halving_recovers_from_an_overshoot():
    # The full step from -6 leads to 800, from which undamped steps would return by 1 each.
    last = run_irls(
        IrlsIterate(COUNTS, np.full(2, -6.0)),
        propose_intercept,
        lambda previous, current: previous.deviance - current.deviance < 1e-12,
    )
    np.testing.assert_allclose(last.eta, np.log(2), rtol=1e-6)


def test_step_halving_rejects_an_undefined_deviance():
    class BoundedDomain(PseudoHuber):
        def compute_deviance(self, y, eta):
            return np.where(eta < 3, super().compute_deviance(y, eta), np.nan)

    start = IrlsIterate(SampleLoss(BoundedDomain(), np.full(2, 2.0), np.ones(2)), np.zeros(2))
    last = run_irls(start, lambda _: Proposal(np.full(2, 8.0)), lambda *_: True)
    np.testing.assert_array_equal(last.eta, 2)


def test_iteration_limit_raises():
    with pytest.raises(SolveError, match=r"poisson fit did not converge in 100 .* predictor by"):
        run_irls(IrlsIterate(COUNTS, np.zeros(2)), propose_intercept, lambda *_: False)


@pytest.mark.parametrize("name", ["squared", "binomial", "probit", "poisson", "quantile(0.7)"])
def test_level_effects_minimize_each_levels_loss(name):
    rng, codes, loss = np.random.default_rng(0), np.arange(200) % 10, parse_loss(name)
    weights, offset = rng.uniform(0.5, 2, (2, 200))
    y = rng.random(200) * (codes > 0)  # under a link, level 0 is separated
    sample_loss = SampleLoss(loss, y, weights, offset)
    masks = [codes == code for code in range(10)]
    expected = np.array([loss.fit_intercept(y[m], offset[m], weights[m]) for m in masks])[codes]
    # The pinball loss is minimized through its smoothed derivatives.
    assert IrlsIterate(
        sample_loss, _fit_level_effects(sample_loss, codes)
    ).deviance == pytest.approx(
        IrlsIterate(sample_loss, expected).deviance, rel=1e-2 if loss.quantile_level else 1e-4
    )


def test_repeated_rows_are_not_merged_unless_the_mean_is_sufficient(monkeypatch):
    monkeypatch.setitem(LOSSES, PseudoHuber.name, PseudoHuber)
    rng = np.random.default_rng(0)
    x = rng.integers(4, size=200)
    y = x + rng.lognormal(size=200)
    result = sf.fit("y ~ x", pd.DataFrame({"x": x, "y": y}), loss=PseudoHuber.name)
    expected = least_squares(lambda b: y - b[0] - b[1] * x, [0, 0], loss="soft_l1", ftol=1e-14).x
    np.testing.assert_allclose(result.params, expected, rtol=1e-5)
