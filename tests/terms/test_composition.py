"""Terms, losses, weights, fixed effects and reductions compose, with no code for any pair."""

import numpy as np
import pytest

import shapeform as sf
from shapeform.estimation import pipeline
from shapeform.solvers.presolve import (
    duplicate_rows,
    fixed_effects,
    reduced_basis,
    unpenalized_columns,
)
from tests.solvers.test_losses import LOSSES, get_loss_solver, simulate_response
from tests.terms.test_conformance import make_data

# Each term's family of blocks. Without --exhaustive, only families are paired with the losses.
TERMS = {
    "a + b": "linear",
    "lin(a, b, increasing)": "linear",
    "tc(a, b, V=none)": "lattice",
    "tc(a, increasing, V=2, by=g)": "lattice",
    "mars(a, b, V=3)": "lattice",
    "em(a, b, V=none)": "lattice",
    "hk(a, b, V=1)": "lattice",
    "axial(a, c, smooth=none)": "cone",
    "joint(a, c, smooth=none)": "cone",
    "maxmin(a, pieces=2)": "maxmin",
    "tc(a, b, increasing=[a])": "smooth",
    "em(a, by=g)": "smooth",
    "axial(a, c)": "smooth",
    "joint(a, c)": "smooth",
    "spline(a, b, increasing=[b])": "smooth",
    "a + re(g; a)": "random",
    "spline(a, b, g, increasing=[b], interactions=[b:g])": "smooth",
    "spline(cyclic(a, 6), b, increasing=[b])": "smooth",
    "spline(a; c)": "smooth",
    "spline(a, increasing, by=g, pooled)": "random",
}
REDUCTIONS = {
    "duplicate_rows": [duplicate_rows],
    "fixed_effects": [fixed_effects],
    "unpenalized_columns": [unpenalized_columns],
    "reduced_basis": [reduced_basis],
    "all": [duplicate_rows, fixed_effects, unpenalized_columns, reduced_basis],
}
parametrize_terms = pytest.mark.parametrize("term", TERMS)
parametrize_losses = pytest.mark.parametrize("loss", ["squared", *LOSSES, "beta(5)", "huber(2)"])


def make_panel(loss):
    """Include duplicate rows, so that presolve merges them."""
    data = make_data(4, 60).assign(firm=np.arange(60) % 4, year=np.arange(60) // 20)
    data = data.iloc[np.arange(80) % 60].reset_index(drop=True)
    weights = np.random.default_rng(0).uniform(0.5, 2, 80)
    return data.assign(y=simulate_response(loss, data.y + data.firm / 4, interior=True), w=weights)


@pytest.fixture(autouse=True)
def reduced_search_budget(monkeypatch):
    monkeypatch.setattr("shapeform.terms.maxmin.sizes.MOVES", 60)
    monkeypatch.setattr("shapeform.selection.breakpoint_search._MAX_EVALUATIONS", 12)


def get_tolerance(term):
    """The maxmin plane search is sensitive to rounding error."""
    return 2e-2 if "maxmin" in term else 1e-7


@pytest.mark.pairwise(term=TERMS.get, loss=get_loss_solver)
@parametrize_losses
@parametrize_terms
@pytest.mark.parametrize("weights", [None, "w"])
@pytest.mark.usefixtures("disable_confounding_prior")
def test_fixed_effects_are_dummies(term, loss, weights):
    data = make_panel(loss)
    absorbed = sf.fit(f"y ~ {term} + t | firm + year", data, weights, loss=loss)
    dummies = sf.fit(f"y ~ {term} + t + C(firm) + C(year)", data, weights, loss=loss)
    if loss not in ("binomial", "probit"):  # whose fixed effects have a bias correction
        assert absorbed.deviance == pytest.approx(dummies.deviance, rel=get_tolerance(term))
    np.testing.assert_allclose(absorbed.predict(data), absorbed.fittedvalues, rtol=1e-9, atol=1e-9)


@pytest.mark.pairwise(term=TERMS.get, loss=get_loss_solver)
@pytest.mark.parametrize("disabled", REDUCTIONS)
@parametrize_losses
@parametrize_terms
def test_each_presolve_reduction_preserves_the_fit(term, loss, disabled, monkeypatch):
    data, formula = make_panel(loss), f"y ~ {term} + t | firm"
    expected = sf.fit(formula, data, "w", loss=loss)
    for reduction in REDUCTIONS[disabled]:
        monkeypatch.setattr(reduction, "applies", lambda *_: False)
    res = sf.fit(formula, data, "w", loss=loss)
    assert res.deviance == pytest.approx(expected.deviance, rel=get_tolerance(term))
    if "quantile" not in loss and "maxmin" not in term:  # a quantile's fit need not be unique
        assert res.params.t == pytest.approx(expected.params.t, abs=1e-5)


def fit_jointly(*arguments, **options):
    """Return the fit, or its first step if the certificate takes the common terms as given."""
    res = sf.fit(*arguments, **options)
    if "common terms" not in res.certificate.given:
        return res
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "impose_level_shapes", lambda _, *fit: (*fit, 0.0))
        return sf.fit(*arguments, **options)


def assert_cox_scores_vanish(term):
    """At any optimum, the martingale residuals are orthogonal to ``t`` and to each stratum."""
    data = make_panel("gamma").assign(event=np.arange(80) % 7 > 0)
    res = fit_jointly(f"surv(y, event) ~ {term} + t | firm", data, "w", loss="cox")
    columns = np.column_stack([data.t, np.eye(4)[data.firm]])
    np.testing.assert_allclose((data.w * res.resid) @ columns, 0, atol=1e-5)
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, rtol=1e-7)


def assert_ordinal_scores_vanish(term):
    """A row's score is the probability of a lower class minus that of a higher one."""
    data = make_panel("gamma")
    data["y"] = np.digitize(data.y, data.y.quantile([0.25, 0.5, 0.75]))
    res = fit_jointly(f"y ~ {term} + t", data, "w", loss="ordinal")
    scores = (res.predict_proba(data) * np.sign(data.y.to_numpy()[:, None] - range(4))).sum(axis=1)
    columns = np.column_stack([data.t, np.ones(80)])
    np.testing.assert_allclose((data.w * scores) @ columns, 0, atol=1e-5)


@pytest.mark.pairwise(term=TERMS.get)
@pytest.mark.parametrize(
    "assert_scores_vanish", [assert_cox_scores_vanish, assert_ordinal_scores_vanish]
)
@parametrize_terms
def test_scores_vanish_along_the_unpenalized_columns(term, assert_scores_vanish):
    assert_scores_vanish(term)


@pytest.mark.each_choice
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("term", ["maxmin(a, b)", "maxmin(a, b, K=2, L=1)"])
def test_maxmin_recovers_a_breakpoint_under_every_loss(term, loss):
    a, b = np.random.default_rng(1).uniform(-1, 1, (2, 1500))
    truth = 2 * np.abs(a - b / 2)
    y = (
        truth + np.random.default_rng(2).normal(0, 0.5, 1500)
        if "quantile" in loss
        else simulate_response(loss, truth)
    )
    res = sf.fit(f"y ~ {term}", {"a": a, "b": b, "y": y}, loss=loss)
    assert np.var(res.predict(scale="link") - truth) < 0.1 * truth.var()
