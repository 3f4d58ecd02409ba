from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

import shapeform as sf
from tests import reference


def make_random_problem(seed):
    """Return a random problem's data and formula, and the inputs of its dense reference."""
    rng = np.random.default_rng(seed)
    p, q = seed % 4 + 1, rng.integers(0, 3) * (seed % 4 < 3)
    s = int(rng.integers(1, p + q + 1))
    n = int(rng.integers(13, [200, 70, 40, 30][p - 1]))
    x, z = rng.normal(size=(n, p)) * rng.uniform(0.1, 9, p), rng.uniform(size=(n, q))
    if rng.random() < 0.4 or min(s, p) > 2:
        x = np.floor(reference.scale_to_unit(x) * (5 if min(s, p) > 3 else 9))
    if rng.random() < 0.5:
        z = (z > np.median(z, axis=0)).astype(float)
    sign, u = rng.choice([-1, 1]), reference.scale_to_unit(x)
    y = sign * ((u - 0.4) ** 2).sum(axis=1) * (1 + 3 * u[:, 0] + z.sum(axis=1))
    y += rng.choice([0, 0.001, 0.1, 1]) * rng.normal(size=n)
    xs, zs = [f"x{j}" for j in range(p)], [f"z{j}" for j in range(q)]
    data = pd.DataFrame(np.column_stack([x, z]), columns=xs + zs)
    data = data.assign(y=y, t=rng.normal(size=n), w=rng.uniform(0.2, 5, n) if seed % 3 else 1.0)
    bound = float(rng.choice([0.05, 1, 5, 500])) if rng.random() < 0.5 else None
    bins = int(rng.integers(1, 9)) if rng.random() < 0.25 else None
    options = [f"s={s}", "convex" if sign > 0 else "concave", f"V={bound}"]
    options += [f"bins={bins}"] if bins else []
    covariates = "; ".join(filter(None, [", ".join(xs), ", ".join(zs)]))
    knots = [np.linspace(0, 1, bins + 1)] * p if bins else None
    unpenalized, hinges = reference.build_hinge_design(x, z, s, knots, [sign] * p)
    formula = f"y ~ tc({covariates}, {', '.join(options)}) + t"
    return data, formula, np.column_stack([unpenalized, data.t]), hinges, bound


def assert_ssr(res, fitted, y, w=1.0):
    w = np.broadcast_to(w, len(y))
    expected = np.sum(w * (y - fitted) ** 2)
    total = np.sum(w * (y - np.average(y, weights=w)) ** 2)
    assert abs(res.ssr - expected) <= 1e-8 * expected + 1e-12 * total


@pytest.mark.parametrize("seed", range(72))
def test_matches_the_dense_reference(seed):
    data, formula, unpenalized, hinges, bound = make_random_problem(seed)
    res = sf.fit(formula, data, weights="w")
    y, w = data.y.to_numpy(), data.w.to_numpy()
    assert_ssr(res, reference.solve_least_squares(unpenalized, hinges, y, w, bound), y, w)
    assert bound is None or bound * (1 + 1e-9) >= res.terms[0].V
    np.testing.assert_allclose(res.predict(data), res.fittedvalues, atol=1e-9)
    if "bins" not in formula:
        assert res.certificate.lattice_size == hinges.shape[1]


@pytest.mark.parametrize("seed", range(1000, 1024))
def test_returns_the_minimizer_with_minimum_V(seed):
    data, formula, unpenalized, hinges, _ = make_random_problem(seed)
    res = sf.fit(formula, data, weights="w")
    # Penalized slack variables keep the program feasible under rounding error.
    matrix = np.hstack([unpenalized, -unpenalized, hinges, np.eye(len(data)), -np.eye(len(data))])
    cost = np.repeat([0, 1, 1e7], [2 * unpenalized.shape[1], hinges.shape[1], 2 * len(data)])
    solution = linprog(cost, A_eq=matrix, b_eq=res.fittedvalues)
    assert pytest.approx(solution.fun, rel=1e-4, abs=1e-6) == res.terms[0].V


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(5)
    a, b, c, z = rng.uniform(size=(4, 150))
    y = np.sqrt(a * b) + np.log(0.2 + c) - z * a**2 + 0.1 * rng.normal(size=150)
    return pd.DataFrame({"a": a, "b": b, "c": c, "z": z, "y": y})


@pytest.fixture(scope="module")
def new():
    return pd.DataFrame(np.random.default_rng(6).uniform(-0.2, 1.2, (300, 4)), columns=list("abcz"))


@pytest.mark.parametrize(
    "options",
    [
        "s=2, smooth=none",
        "s=3, knots=12, smooth=none",
        "V=2",
        "V=cv",
        "convex, smooth=none",
        "V=[1, 9]",
    ],
)
def test_total_concavity_in_the_sense_of_popoviciu(data, options):
    res = sf.fit(f"y ~ tc(a, b, c, {options})", data)
    rng, sign = np.random.default_rng(0), -1 if "convex" in options else 1
    for _ in range(5):
        fractions = np.linspace(0.05, 0.95, 7) + rng.uniform(-0.05, 0.05, (3, 7))
        grids = [
            data[n].min() + fraction * np.ptp(data[n]) for n, fraction in zip("abc", fractions)
        ]
        values = sign * reference.predict_on_grid(res, "abc", grids)
        for orders in product(range(3), repeat=3):
            if max(orders) == 2:
                tolerance = 1e-13 * np.abs(values).max() * 20.0 ** sum(orders)
                assert (
                    reference.compute_divided_differences(values, grids, orders).max() <= tolerance
                )


def test_concave_along_each_axis_far_outside_the_data(data):
    res = sf.fit("y ~ tc(a, b; z, s=3, smooth=none)", data)
    grid = np.concatenate([[-1e3, -30], np.linspace(-1, 2, 25), [30, 1e3]])
    values = reference.predict_on_grid(res, "abz", [grid] * 3)
    for orders in [(2, 0, 0), (0, 2, 0)]:
        second_differences = reference.compute_divided_differences(values, [grid] * 3, orders)
        assert second_differences.max() <= 1e-12 * np.abs(values).max()


@pytest.mark.parametrize(
    "options", [", smooth=none", ", V=3", ", V=cv", ", V=[1, 30]", ", knots=9, smooth=none"]
)
def test_fit_is_invariant_to_row_order(data, new, options):
    formula = f"y ~ tc(a, b; z{options}) + center(c)"
    shuffled = sf.fit(formula, data.sample(frac=1, random_state=1))
    assert shuffled.predict(new).equals(sf.fit(formula, data).predict(new))


@pytest.fixture(scope="module", params=[None, 2.0, "cv"])
def bound(request):
    return request.param


@pytest.fixture(scope="module")
def unscaled_fit(data, bound):
    return sf.fit(f"y ~ tc(a, b; z, V={bound}) + c", data)


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_fit_is_equivariant_to_units(data, factor, bound, unscaled_fit):
    transformed = data.assign(
        a=data.a * 1e6 - 77, b=data.b / 50 + 3, z=data.z + 9, y=data.y * factor
    )
    bound = bound * factor if isinstance(bound, float) else bound
    res = sf.fit(f"y ~ tc(a, b; z, V={bound}) + c", transformed)
    np.testing.assert_allclose(res.fittedvalues / factor, unscaled_fit.fittedvalues, atol=1e-7)
    assert pytest.approx(unscaled_fit.terms[0].V, rel=1e-5) == res.terms[0].V / factor


@pytest.mark.parametrize("options", ["V=3", "V=none", "V=3, knots=8", "V=1e6, bins=7"])
def test_integer_weights_equal_repeated_rows(data, new, options):
    counts = np.random.default_rng(2).choice([0, 1, 3], len(data))
    formula = f"y ~ tc(a, b; z, {options}) + c"
    copies = sf.fit(formula, data.loc[data.index.repeat(counts)])
    for weights in (counts, counts * 1e-7):
        weighted = sf.fit(formula, data, weights=weights)
        np.testing.assert_allclose(weighted.predict(new), copies.predict(new), rtol=1e-6, atol=1e-7)
    assert weighted.nobs == np.count_nonzero(counts)


def make_ill_conditioned_data(kind, rng, n=60):
    x = rng.uniform(size=(n, 2))
    y = np.sqrt(x).prod(axis=1) + (kind != "noise-free") * 0.1 * rng.normal(size=n)
    if kind == "outlier":
        x[0, 0] = 1e6
    elif kind == "low outlier":
        x[0, 1] = -1e6
    elif kind == "two outliers":
        x[0, 0], x[1, 1] = 1e6, 1e6
    elif kind == "timestamps":
        x = 1.7e9 + np.round(x * [1e4, 1e7])
    elif kind == "close values":
        x[: n // 2] = x[n // 2 :] + 1e-12
    elif kind == "three rows":
        x, y = x[:3], y[:3]
    return x, y


@pytest.mark.pairwise(seed=lambda seed: seed % 2)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [
        "outlier",
        "low outlier",
        "two outliers",
        "timestamps",
        "close values",
        "noise-free",
        "three rows",
    ],
)
def test_ill_conditioned_data(kind, d, seed):
    x, y = make_ill_conditioned_data(kind, np.random.default_rng(seed))
    res = sf.fit(
        f"y ~ tc({', '.join('ab'[:d])}, smooth=none)", {"a": x[:, 0], "b": x[:, 1], "y": y}
    )
    assert_ssr(
        res,
        reference.solve_least_squares(*reference.build_hinge_design(x[:, :d], x[:, :0], d), y),
        y,
    )


def test_several_terms_with_separate_bounds(data):
    import cvxpy as cp

    data = data[:50]
    res = sf.fit("y ~ tc(a, b, V=0.8) + tc(c, V=0.5) + tc(z, convex, smooth=none)", data)
    fit, constraints = 0, []
    for names, sign, bound in [("ab", -1, 0.8), ("c", -1, 0.5), ("z", 1, None)]:
        x = data[list(names)].to_numpy()
        unpenalized, hinges = reference.build_hinge_design(
            x, x[:, :0], len(names), None, [sign] * len(names)
        )
        b = cp.Variable(hinges.shape[1], nonneg=True)
        fit += unpenalized @ cp.Variable(unpenalized.shape[1]) + hinges @ b
        constraints += [cp.sum(b) <= bound] if bound else []
    expected = reference.solve_problem(cp.sum_squares(data.y.to_numpy() - fit), constraints)
    assert res.ssr == pytest.approx(expected, rel=1e-7)
    assert [term.V for term in res.terms[:2]] == pytest.approx([0.8, 0.5])


def test_the_table_rebuilds_the_function(data):
    data = data.assign(a=10 + 40 * data.a)
    res = sf.fit("y ~ tc(a, b; z, smooth=none)", data)
    table = res.terms[0].table
    distances = data[["a", "b", "z"]].to_numpy()[:, None] - table[["a", "b", "z"]].to_numpy()
    rebuilt = np.nanprod(np.maximum(distances, 0), axis=2) @ table.coef
    np.testing.assert_allclose(
        rebuilt - rebuilt.mean(), res.predict_terms(data).iloc[:, 1], atol=1e-8
    )
    assert (table.coef[table.factor == "hinge"] < 0).all()


def test_scanning_in_slabs_preserves_the_fit(data, monkeypatch):
    single_slab = sf.fit("y ~ tc(a, b, smooth=none)", data)
    monkeypatch.setattr("shapeform.terms.lattice.scan.SLAB", 500)
    multiple_slabs = sf.fit("y ~ tc(a, b, smooth=none)", data)
    assert multiple_slabs.ssr == pytest.approx(single_slab.ssr, rel=1e-10)
    assert pytest.approx(single_slab.terms[0].V, rel=1e-5) == multiple_slabs.terms[0].V


def test_the_default_lattice_is_thinned_when_it_must_be():
    x = np.random.default_rng(0).uniform(size=(400, 3))
    data = pd.DataFrame(x, columns=list("abc")).assign(y=np.sin(9 * x).sum(axis=1))
    assert "thinned" in str(sf.fit("y ~ tc(a, b, c, s=3, smooth=none)", data).summary())
    assert "exact" in str(sf.fit("y ~ tc(a, b, c, smooth=none)", data).summary())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ tc(a, one)", "one is constant"),
        ("y ~ tc(a; one)", "one is constant"),
        ("y ~ tc(word)", "word must be numeric"),
        ("y ~ tc(a, b, c, s=3, bins=5000, smooth=none)", "lattice of 125,.* the limits are"),
    ],
)
def test_bad_covariates(data, formula, message):
    with pytest.raises(sf.DataError, match=message):
        sf.fit(formula, data.assign(one=1, word="a"))
