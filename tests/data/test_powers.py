"""Raw powers of years agree with least squares in exact arithmetic."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import shapeform as sf


@pytest.fixture
def years():
    rng = np.random.default_rng(0)
    x = np.tile(np.arange(1990, 2025), 3)
    u = (x - 2007) / 17
    y = np.sin(4 * u) + 0.1 * rng.normal(size=len(x))
    g = np.repeat(["a", "b", "c"], 35)
    return pd.DataFrame({"x": x, "u": u, "y": y, "g": g, "z": rng.normal(size=len(x))})


def invert_matrix(matrix):
    """Gauss-Jordan on a positive definite matrix of fractions."""
    size = len(matrix)
    augmented = np.hstack([matrix, np.eye(size, dtype=int).astype(object)])
    for index in range(size):
        augmented[index] = augmented[index] / Fraction(augmented[index, index])
        others = np.arange(size) != index
        augmented[others] -= np.outer(augmented[others, index], augmented[index])
    return augmented[:, size:]


def solve_exact(data, powers):
    """The coefficients, their classical covariance and the sum of squares, with no rounding."""
    x = np.array([[int(value) ** power for power in powers] for value in data.x], dtype=object)
    y = np.array([Fraction(value) for value in data.y])
    bread = invert_matrix(x.T @ x)
    params = bread @ (x.T @ y)
    ssr = y @ y - params @ (x.T @ y)
    return params, bread * ssr / (len(y) - len(powers)), ssr


def format_powers(powers):
    return " + ".join(f"I(x**{power})" for power in powers)


@pytest.mark.parametrize(
    ("terms", "powers"),
    [
        *((f"poly(x, {degree}, raw=True)", range(degree + 1)) for degree in (2, 3, 5, 10)),
        ("x + " + format_powers(range(2, 11)), range(11)),
        ("I(x**5) + I(x*x*x) + x + I(x**4) + I(x*x)", [0, 5, 3, 1, 4, 2]),
        (format_powers([2, 3, 5, 7, 8]), [0, 2, 3, 5, 7, 8]),
        ("0 + poly(x, 3, raw=True)", range(1, 4)),
    ],
)
def test_coefficients_and_tests_are_exact(years, terms, powers):
    res = sf.fit(f"y ~ {terms}", years, cov_type="classical")
    params, covariance, ssr = solve_exact(years, powers)
    assert res.ssr == pytest.approx(float(ssr), rel=1e-10)
    np.testing.assert_allclose(res.params, params.astype(float), rtol=1e-8)
    np.testing.assert_allclose(res.cov_params(), covariance.astype(float), rtol=1e-8)

    def compute_f_statistic(indices):
        precision = invert_matrix(covariance[np.ix_(indices, indices)])
        return float(params[indices] @ precision @ params[indices] / len(indices))

    slopes = [index for index, power in enumerate(powers) if power]
    assert res.fvalue == pytest.approx(compute_f_statistic(slopes), rel=1e-8)
    for indices in (slopes, slopes[:2], slopes[-2:], slopes[::2], slopes[:-1]):
        test = res.wald_test(", ".join(f"{name} = 0" for name in res.params.index[indices]))
        assert test.statistic == pytest.approx(compute_f_statistic(indices), rel=1e-7)


def test_a_restriction_keeps_its_target(years):
    res = sf.fit("y ~ poly(x, 5, raw=True)", years, cov_type="classical")
    name = res.params.index[2]
    target = float(res.params[name] + 2 * res.bse[name])
    assert res.wald_test(f"{name} = {target!r}").statistic == pytest.approx(4)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ {}", {}),
        ("y ~ g * {}", {}),
        ("y ~ g / {}", {}),
        ("y ~ 0 + g + {}", {}),
        ("y ~ z * {}", {}),
        ("y ~ {} | g", {}),
        ("y ~ {} + tc(z)", {}),
        ("y ~ {} + lin(z, increasing)", {}),
        ("exp(y) ~ {}", {"loss": "gamma"}),
    ],
)
def test_raw_and_orthogonal_polynomials_are_one_model(years, tmp_path, formula, options):
    raw = sf.fit(formula.format("poly(x, 10, raw=True)"), years, **options)
    orthogonal = sf.fit(formula.format("poly(x, 10)"), years, **options)
    assert raw.params.notna().all()
    assert raw.fvalue == pytest.approx(orthogonal.fvalue, rel=1e-7, nan_ok=True)
    raw.save(tmp_path / "model.json")
    loaded = sf.load(tmp_path / "model.json")
    pd.testing.assert_series_equal(loaded.params, raw.params)
    new = years.assign(x=years.x + 0.5)
    expected = orthogonal.get_prediction(new).summary_frame()
    for res in (raw, loaded):
        actual = res.get_prediction(new).summary_frame()
        for column in ("mean", "mean_ci_lower", "mean_ci_upper"):
            np.testing.assert_allclose(actual[column], expected[column], rtol=1e-6, atol=1e-8)
    linear = raw.predict(new, scale="link")
    np.testing.assert_allclose(raw.predict_terms(new).sum(axis=1), linear, atol=1e-9)


def test_constant_multiples_of_powers(years):
    res = sf.fit("y ~ x + I(x**2 / 100) + I((x / 10)**3) + I(2 * x**4) + I(x**5)", years)
    params = solve_exact(years, range(6))[0].astype(float)
    np.testing.assert_allclose(res.params, params * [1, 1, 100, 1000, 0.5, 1], rtol=1e-8)


def test_only_years_outside_the_data_are_extrapolated(years):
    res = sf.fit("y ~ poly(x, 6, raw=True)", years[years.x != 2007])
    actual = res.get_prediction({"x": [1989, 1990, 2007, 2024, 2025]}).summary_frame()
    assert actual.extrapolated.tolist() == [True, False, False, False, True]


def test_a_repeated_power_is_not_identified(years):
    res = sf.fit("y ~ poly(x, 5, raw=True) + I(x**2)", years)
    assert res.params.isna().tolist() == [False, False, True, False, False, False, True]
    assert res.ssr == pytest.approx(float(solve_exact(years, range(6))[2]))


def test_basis_columns_are_those_of_statsmodels_numbered_from_one(years):
    actual, expected = sf.fit("y ~ bs(u, df=5)", years), smf.ols("y ~ bs(u, df=5)", years).fit()
    assert list(actual.params.index[1:]) == [f"bs(u, df=5)[{index}]" for index in range(1, 6)]
    assert list(expected.params.index[1:]) == [f"bs(u, df=5)[{index}]" for index in range(5)]
    np.testing.assert_allclose(actual.params, expected.params)
