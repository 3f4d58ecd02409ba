"""Smooth terms with so many covariates that their interactions are chosen from the data."""

from functools import cache
from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.terms.smooth import basis
from shapeform.terms.smooth.conditions import MinSumConstraint, build_constraint_matrix

NAMES = list("abcdefg")
FORMULA = "y ~ spline(a, b, c, d, e, f, g, increasing=[a, b, d], decreasing=[c])"


def compute_true_mean(x):
    return 2 * np.maximum(x.a, x.b) - np.log1p(x.c) + 0.3 * x.d + x.e * x.f


def make_data(row_count, seed=0):
    """Include a skewed column, a discrete column and one with a point mass at zero."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(row_count, 7)), columns=NAMES)
    x = x.assign(c=np.exp(x.c), d=x.d.round(), g=x.g.clip(0))
    return x.assign(y=compute_true_mean(x) + 0.3 * rng.normal(size=row_count))


@cache
def fit_model():
    return sf.fit(FORMULA, make_data(1_500))


def test_true_interactions_are_selected():
    new = make_data(3_000, seed=1)
    contributions = fit_model().predict_terms(new, by="covariate")
    pairs = contributions.filter(like=":").var().nlargest(2)
    assert set(pairs.index) == {"a:b", "e:f"}
    additive = sf.fit(FORMULA[:-1] + ", s=1)", make_data(1_500))
    errors = [
        np.mean((res.predict(new) - compute_true_mean(new)) ** 2) for res in (fit_model(), additive)
    ]
    assert errors[0] < errors[1] / 5


@pytest.mark.parametrize(("name", "monotone_sign"), [("a", 1), ("b", 1), ("c", -1), ("d", 1)])
def test_monotonicity_holds_under_interpolation_and_extrapolation(name, monotone_sign):
    rng = np.random.default_rng(2)
    low = make_data(20_000, seed=3)[NAMES] * 10.0 ** rng.choice([0, 0, 1, 6], size=(20_000, 1))
    high = low.assign(**{name: low[name] + 10.0 ** rng.uniform(-3, 2, len(low))})
    assert (monotone_sign * (fit_model().predict(high) - fit_model().predict(low))).min() > -1e-8


def test_a_near_duplicate_covariate_adds_no_interactions():
    data = make_data(1_500)
    data["g"] = data.e + 0.01 * np.random.default_rng(4).normal(size=len(data))
    pairs = sf.fit(FORMULA, data).predict_terms(data, by="covariate").filter(like=":")
    interacting = {name for pair in pairs for name in pair.split(":")}
    assert len(interacting & {"e", "g"}) == 1


def test_min_sum_constraint_equals_the_enumerated_constraints():
    rng = np.random.default_rng(5)
    slices = [slice(0, 3), slice(3, 5), slice(5, 7)]
    parts = [rng.normal(size=shape) for shape in [(2, 1, 3), (2, 3, 2), (2, 2, 2)]]
    matrix, target = (
        build_constraint_matrix([MinSumConstraint(list(zip(slices, parts)))], 7),
        rng.normal(size=7),
    )
    b, minima = cp.Variable(7), cp.Variable(matrix.shape[1] - 7)
    enumerated = [
        sum(
            part[index, choice] @ b[variable_slice]
            for part, variable_slice, choice in zip(parts, slices, choices)
        )
        >= 0
        for index, *choices in product(range(2), range(1), range(3), range(2))
    ]
    distance = cp.Minimize(cp.sum_squares(b - target))
    expected = cp.Problem(distance, enumerated).solve(cp.CLARABEL)
    actual = cp.Problem(distance, [matrix @ cp.hstack([b, minima]) >= 0]).solve(cp.CLARABEL)
    assert expected > 0.01
    assert actual == pytest.approx(expected, rel=1e-6)


def test_an_oversized_basis_is_rejected(monkeypatch):
    monkeypatch.setattr(basis, "MAX_ENTRIES", 10_000)
    with pytest.raises(sf.DataError, match="values on each of 1,500 rows"):
        sf.fit("y ~ spline(a, b, c)", make_data(1_500))
