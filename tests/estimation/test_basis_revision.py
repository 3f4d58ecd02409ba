"""A lattice at its knot limit stops column generation, and the fit continues on a cheaper basis."""

from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

import shapeform as sf
from shapeform.solvers.kkt import certify_solutions
from shapeform.solvers.solve import solve_program
from shapeform.terms.lattice import knot_limit

FORMULA = "y ~ em(x, V=none)"


@pytest.fixture
def data(monkeypatch):
    monkeypatch.setattr(knot_limit, "_MAX_STEPS", 0)
    x = np.linspace(0, 1, 80)
    return {"x": x, "y": x + 0.03 * np.random.default_rng(0).normal(size=80)}


def test_a_revision_changes_the_basis_and_not_the_graph(data):
    model = sf.Model(FORMULA, data)
    np.testing.assert_allclose(model.fit().predict(), isotonic_regression(data["y"]).x, atol=1e-8)
    fitted_model = model._estimates[1][0].model
    assert fitted_model.bases[0].uses_level_sets
    assert not model._bound_model.bases[0].uses_level_sets
    assert fitted_model.graph == sf.parse(FORMULA)
    with pytest.raises(FrozenInstanceError):
        fitted_model.loss = None


def test_certification_completes_a_truncated_solve(data):
    truncated = solve_program(sf.Model(FORMULA, data)._bound_model.build_program({}))
    (certified,), _ = certify_solutions([truncated])
    assert certified.iterate.loss < truncated.iterate.loss
    expected = isotonic_regression(data["y"]).x
    np.testing.assert_allclose(certified.build_solution().fitted, expected, atol=1e-7)
