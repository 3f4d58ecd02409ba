"""Conformance tests that apply to every term kind."""

import pickle
from dataclasses import dataclass
from functools import cache

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from sklearn.isotonic import IsotonicRegression

import shapeform as sf
from tests import reference
from tests.optimality import assert_least_squares_fit, fit_linear_model
from tests.terms.test_tc import make_ill_conditioned_data


@dataclass(frozen=True)
class Case:
    """A term and the explicit shape parameters for its reference implementation."""

    term: str
    curvature: tuple = (-1, -1)
    direction: tuple = (0, 0)
    bound: float | None = None
    s: int = 2

    @property
    def kind(self):
        return self.term.split("(")[0]

    @property
    def names(self):
        return list("abc"[: len(self.curvature)])

    def build_formula(self, scale=1.0):
        bound = f", V={self.bound * scale}" if self.bound else ""
        exact = ", smooth=none" if self.kind not in ("lin", "maxmin") else ""
        return f"y ~ {self.term[:-1]}{bound or exact}) + t"


CASES = [
    Case("lin(a, b, increasing=[b], decreasing=[a])", (0, 0), (-1, 1)),
    Case("tc(a, b)"),
    Case("tc(a, b, convex)", (1, 1), bound=1.5),
    Case("tc(a, b, convex=[b])", (-1, 1)),
    Case("tc(a, b, increasing)", direction=(1, 1)),
    Case("tc(a, b, decreasing=[b])", direction=(0, -1)),
    Case("tc(a, b, increasing=[a])", direction=(1, 0), bound=2),
    Case("tc(a, b, convex=[b], increasing=[b], decreasing=[a])", (-1, 1), (-1, 1)),
    Case("tc(a, b, c, s=3, convex=[c], increasing=[a, c])", (-1, -1, 1), (1, 0, 1), s=3),
    Case("tc(a, b, by=g)", bound=2),
    Case("mars(a, b)", (0, 0), bound=4),
    Case("em(a, b)", (0, 0), (1, 1)),
    Case("em(a, b, decreasing=[b])", (0, 0), (1, -1), bound=0.8),
    Case("em(a, b, by=g)", (0, 0), (1, 1)),
    Case("hk(a, b)", (0, 0), bound=2),
    Case("axial(a, b)"),
    Case("axial(a, b, convex=[b], increasing=[a])", (-1, 1), (1, 0)),
    Case("axial(a, b, c, decreasing=[c])", (-1, -1, -1), (0, 0, -1)),
    Case("axial(a, b, by=g)"),
    Case("joint(a, b)"),
    Case("joint(a, b, c, increasing=[a], decreasing=[c])", (-1, -1, -1), (1, 0, -1)),
    Case("joint(a, b, convex, increasing)", (1, 1), (1, 1)),
    Case("joint(a, b, by=g)"),
    Case("maxmin(a, b, K=2, L=2)", (0, 0)),
]
parametrize_cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.term)


def make_data(seed, n=90):
    rng = np.random.default_rng(seed)
    levels = [np.sort(rng.uniform(size=size)) for size in (8, 7, 4)]
    a, b, c = (rng.choice(values, n) for values in levels)
    t, g = rng.normal(size=n), rng.choice(["p", "q"], n)
    y = np.sin(2.5 * a) + (b - 0.4) ** 2 * (1 + a) - a * c + 0.3 * t + 0.2 * rng.normal(size=n)
    return pd.DataFrame({"a": 10 * a, "b": b - 3, "c": c, "t": t, "g": g, "y": y})


DATA = make_data(0)
NEW = DATA.assign(
    **{n: DATA[n] + DATA[n].std() * np.random.default_rng(1).normal(size=90) for n in "abc"}
)


@cache
def fit_case(case):
    return sf.fit(case.build_formula(), DATA)


def build_dense_model(case, data):
    """The linear predictor of ``case`` as a CVXPY expression, with its constraints."""
    fit, constraints = cp.Variable() + cp.Variable() * data.t.to_numpy(), []
    curvature = list(case.curvature) if any(case.curvature) else None
    for level in "pq" if "by=" in case.term else [None]:
        level_mask = (data.g == level).to_numpy() | (level is None)
        # A lattice is shared by the levels, but joint has none.
        lattice_mask = level_mask if case.kind == "joint" else np.ones(len(data), dtype=bool)
        x = data.loc[lattice_mask, case.names].to_numpy()
        values, term_constraints = reference.build_term_expression(
            case.kind, x, curvature, list(case.direction), case.s, case.bound
        )
        fit += np.diag(1.0 * level_mask)[:, lattice_mask] @ values
        constraints += term_constraints
    return fit, constraints


@pytest.mark.each_choice
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("case", CASES[:-1], ids=lambda case: case.term)
def test_ssr_matches_the_definition(case, seed):
    data = make_data(seed, 90 if case.kind != "joint" else 50)
    fit, constraints = build_dense_model(case, data)
    expected = reference.solve_problem(cp.sum_squares(data.y.to_numpy() - fit), constraints)
    assert sf.fit(case.build_formula(), data).ssr == pytest.approx(expected, rel=1e-6)


@parametrize_cases
def test_the_declared_shape_holds_everywhere(case):
    assert_shape(case, fit_case(case))


def assert_shape(case, res):
    fractions = np.concatenate([[-1000, -20, -1], np.linspace(-0.1, 1.1, 25), [2, 20, 1000]])
    grids = [DATA[n].min() + fractions * np.ptp(DATA[n]) for n in case.names]
    values = reference.predict_on_grid(res, case.names, grids, t=0.0, g="q")
    for j, (curvature_sign, monotone_sign) in enumerate(zip(case.curvature, case.direction)):
        for order, sign in [(1, monotone_sign), (2, curvature_sign)]:
            orders = order * np.eye(len(grids), dtype=int)[j]
            differences = sign * reference.compute_divided_differences(
                values, [fractions] * len(grids), orders
            )
            assert differences.min() >= -1e-6 - 1e-12 * np.abs(values).max()
    if case.kind == "joint":
        points = [NEW.assign(g="p", **{n: NEW[n] * k for n in "abc"}) for k in (-30, 1, -14.5)]
        first, second, midpoint = (res.predict(point, scale="link") for point in points)
        assert (case.curvature[0] * (first + second - 2 * midpoint)).min() >= -1e-9


@parametrize_cases
def test_row_order(case):
    shuffled = sf.fit(case.build_formula(), DATA.sample(frac=1, random_state=0))
    assert shuffled.predict(NEW).equals(fit_case(case).predict(NEW))


@pytest.mark.each_choice
@parametrize_cases
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_fit_is_equivariant_to_units(case, scale):
    transformed = DATA.assign(a=DATA.a * 1e4 + 7, b=DATA.b / 30 - 2, y=DATA.y * scale)
    res = sf.fit(case.build_formula(scale), transformed)
    np.testing.assert_allclose(res.fittedvalues / scale, fit_case(case).fittedvalues, atol=1e-6)


@parametrize_cases
def test_integer_weights_equal_repeated_rows(case):
    counts = np.random.default_rng(2).choice([0, 1, 1, 3], len(DATA))
    copies = sf.fit(case.build_formula(), DATA.loc[DATA.index.repeat(counts)])
    weighted = sf.fit(case.build_formula(), DATA, weights=counts / 7)
    np.testing.assert_allclose(weighted.predict(NEW), copies.predict(NEW), atol=1e-5, rtol=1e-5)


@parametrize_cases
def test_one_row_predicts_as_in_a_batch(case):
    res = fit_case(case)
    single_predictions = [res.predict(NEW[index : index + 1]).item() for index in range(8)]
    np.testing.assert_allclose(single_predictions, res.predict(NEW)[:8], rtol=1e-11)
    np.testing.assert_allclose(res.predict(DATA), res.fittedvalues, atol=1e-10)


@parametrize_cases
def test_pickling(case):
    res = fit_case(case)
    restored = pickle.loads(pickle.dumps(res))
    assert restored.predict(NEW).equals(res.predict(NEW))
    assert restored.terms[0].table.equals(res.terms[0].table)
    assert str(restored.summary()) == str(res.summary())


@pytest.mark.parametrize("seed", range(3))
def test_the_classes_nest(seed):
    terms = [
        "tc(a, b, s=1, smooth=none)",
        "tc(a, b, smooth=none)",
        "axial(a, b, smooth=none)",
        "joint(a, b, smooth=none)",
    ]
    additive, total, axial, joint = (sf.fit(f"y ~ {term}", make_data(seed)).ssr for term in terms)
    assert additive >= total - 1e-9
    assert min(total, joint) >= axial - 1e-9


@pytest.mark.parametrize("kind", ["axial", "joint"])
def test_univariate_axial_and_joint_equal_tc(frame, kind, monkeypatch):
    expected = sf.fit("y ~ tc(c, smooth=none)", frame).fittedvalues
    np.testing.assert_allclose(sf.fit(f"y ~ {kind}(c, smooth=none)", frame).fittedvalues, expected)
    # Repeat with the kind's block builder, which a univariate term normally bypasses.
    module = {"axial": sf.terms.axial, "joint": sf.terms.joint.exact}[kind]
    monkeypatch.setattr("shapeform.design.term_layout.build_term_blocks", module.build_blocks)
    np.testing.assert_allclose(
        sf.fit(f"y ~ {kind}(c, smooth=none)", frame).fittedvalues, expected, atol=1e-5
    )


@pytest.mark.parametrize("increasing", [True, False])
def test_em_is_isotonic_regression(frame, increasing):
    expected = IsotonicRegression(increasing=increasing).fit_transform(
        frame.b, frame.y, sample_weight=frame.w
    )
    res = sf.fit(
        f"y ~ em(b{'' if increasing else ', decreasing'}, smooth=none)", frame, weights="w"
    )
    np.testing.assert_allclose(res.fittedvalues, expected, atol=1e-9)


@pytest.mark.pairwise
@pytest.mark.parametrize(
    "kind", ["outlier", "timestamps", "close values", "noise-free", "three rows"]
)
@pytest.mark.parametrize(
    "term",
    [
        "axial(a, b, smooth=none)",
        "joint(a, b, smooth=none)",
        "em(a, b, smooth=none)",
        "mars(a, b, V=3)",
        "maxmin(a)",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_ill_conditioned_data_are_certified(term, kind, seed):
    x, y = make_ill_conditioned_data(kind, np.random.default_rng(seed), 20)
    res = sf.fit(f"y ~ {term}", {"a": x[:, 0], "b": x[:, 1], "y": y})
    if term.startswith("maxmin"):  # not a convex problem, but one line is a candidate
        assert res.ssr <= np.sum((y - fit_linear_model(x[:, :1], y)) ** 2) + 1e-9
    elif term.startswith("em"):
        expected = reference.solve_least_squares(
            np.ones((len(y), 1)), reference.build_step_design(x, 2), y
        )
        np.testing.assert_allclose(res.fittedvalues, expected, atol=1e-6)
    else:
        assert_least_squares_fit(res, y, fit_linear_model(x, y))
    assert res.rsquared >= 0


def test_an_underdetermined_fit_is_monotone():
    x, y = make_ill_conditioned_data("three rows", np.random.default_rng(1), 30)
    res = sf.fit("y ~ tc(a, b, increasing, smooth=none)", {"a": x[:, 0], "b": x[:, 1], "y": y})
    assert np.diff(reference.predict_on_grid(res, "ab", [np.linspace(0, 1, 9)] * 2)).min() > -1e-9


def test_mixed_terms_match_the_dense_problem():
    data = make_data(3, 60).assign(d=np.arange(60) % 7, e=np.arange(60) % 5, f=np.arange(60) % 4)
    model = sf.Model(
        "y ~ axial(a, b, smooth=none) + joint(d, e, smooth=none) + em(c, smooth=none)"
        " + mars(f, V=1) + lin(t, decreasing)",
        data,
    )
    fit, constraints = cp.Variable(), []
    for kind, names, options in [
        ("axial", "ab", {}),
        ("joint", "de", {}),
        ("em", "c", {}),
        ("mars", "f", {"bound": 1}),
        ("lin", "t", {"direction": [-1]}),
    ]:
        values, term_constraints = reference.build_term_expression(
            kind, data[list(names)].to_numpy(float), **options
        )
        fit, constraints = fit + values, constraints + term_constraints
    res = model.fit()
    expected = reference.solve_problem(cp.sum_squares(data.y.to_numpy() - fit), constraints)
    assert res.ssr == pytest.approx(expected, rel=1e-6)
    assert res.params.t == 0
    assert model.to_cvxpy().solve("CLARABEL") == pytest.approx(1 - res.rsquared, rel=1e-5)
