import os
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import shapeform as sf
from tests.benchmarks.surfaces import FIGURES, make_planted_function, simulate_data

MOVES = 200


@pytest.fixture(autouse=True)
def reduced_search_budget(monkeypatch):
    monkeypatch.setattr("shapeform.terms.maxmin.sizes.MOVES", MOVES)


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    return simulate_data(rng, make_planted_function(rng, 3, 2, 2), 2, 400, 0.1)


def compute_true_ssr(data):
    return ((data.y - data["mean"]) ** 2).sum()


def evaluate_table(table, x):
    plane_values = table.intercept.to_numpy() + x.to_numpy() @ table[list(x)].to_numpy().T
    return np.max([plane_values[:, table.group == k].min(axis=1) for k in set(table.group)], axis=0)


def test_recovers_a_planted_function(data):
    res = sf.fit("y ~ maxmin(x0, x1, K=3, L=2)", data)
    assert res.ssr <= compute_true_ssr(data)
    assert "assignment" in res.certificate.status
    assert "not certified as the global" in " ".join(str(res.summary()).split())
    table = res.terms[0].table
    assert table.share.sum() == pytest.approx(1)
    assert np.ptp(evaluate_table(table, data[["x0", "x1"]]) - res.fittedvalues) < 1e-8


def test_search_recovers_the_function_with_confounded_terms(data):
    rng = np.random.default_rng(0)
    z, a = data["mean"] + 0.1 * rng.normal(size=400), rng.uniform(size=400)
    confounded = data.assign(z=z, a=a, y=data.y + 3 * z - 4 * a**2)
    res = sf.fit("y ~ maxmin(x0, x1, K=3, L=2) + z + tc(a)", confounded)
    assert res.ssr <= compute_true_ssr(data)
    assert res.params.z == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    "other_terms",
    ["tc(a, c, smooth=none)", "tc(a, V=0.5) + g", "lin(a, increasing)", "maxmin(a, pieces=3)"],
)
def test_adding_maxmin_never_increases_ssr(frame, other_terms):
    model = sf.Model(f"y ~ {other_terms} + maxmin(b, c, K=2, L=2)", frame)
    res = model.fit()
    assert res.ssr <= sf.fit(f"y ~ {other_terms}", frame).ssr
    assert model.to_cvxpy().solve("CLARABEL") == pytest.approx(1 - res.rsquared, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "groups", "sizes"),
    [
        ("L=[3, 1]", 2, [3, 1]),
        ("K=2", 2, [64] * 2),
        ("L=2", 64, [2] * 64),
        ("K=2, select=split", 2, [6, 6]),
    ],
)
def test_sizes_are_respected(data, options, groups, sizes):
    group_sizes = sf.fit(f"y ~ maxmin(x0, x1, {options})", data).terms[0].table.group.value_counts()
    assert len(group_sizes) <= groups
    assert all(group_sizes.to_numpy() <= sizes[: len(group_sizes)])


@pytest.mark.parametrize(("options", "sign"), [("L=1", 1), ("K=1", -1), ("K=4, L=1", 1)])
def test_one_plane_a_group_is_convex_and_one_group_concave(data, options, sign):
    res = sf.fit(f"y ~ maxmin(x0, x1, {options})", data.assign(y=sign * (data.x0**2 + data.x1**2)))
    a, b = np.random.default_rng(0).normal(0, 50, (2, 2, 500))
    first, second, midpoint = (res.predict({"x0": p[0], "x1": p[1]}) for p in (a, b, (a + b) / 2))
    assert (sign * (first + second - 2 * midpoint)).min() > -1e-9
    assert res.rsquared > 0.7


def test_a_broken_line_and_its_breakpoints():
    x = np.linspace(10, 20, 201)
    y = np.interp(x, [10, 12.52, 15.13, 18, 20], [0, 5, 1, 4, 3])
    res = sf.fit("y ~ maxmin(x, pieces=4)", {"x": x, "y": y})
    assert res.ssr < 1e-12
    np.testing.assert_allclose(res.terms[0].table["to"].dropna(), [12.52, 15.13, 18, np.inf])


@pytest.mark.parametrize("options", ["", ", average=3", ", select=split"])
@pytest.mark.parametrize("figure", ["fig. 2", "fig. 7"])
def test_selected_sizes_recover_the_mean(figure, options):
    function, d, _, noise = FIGURES[figure]
    row_count = 1200 if "split" in options else 600  # the split rule fits only half of them
    data = simulate_data(np.random.default_rng(0), function, d, row_count, noise)
    res = sf.fit(f"y ~ maxmin({'x0, x1'[: 4 * d - 2]}{options})", data)
    assert np.mean((res.fittedvalues - data["mean"]) ** 2) < 0.03 * data["mean"].var()
    assert ("member" in res.terms[0].table) == ("average" in options)


def test_the_split_rule_does_not_refit(data):
    res = sf.fit("y ~ maxmin(x0, x1, select=split)", data)
    assert abs(res.resid.mean()) > 1e-6  # a fit to all rows would have residuals of mean zero


def test_truncation(data):
    res = sf.fit("y ~ maxmin(x0, x1, K=3, L=2, truncate=0.7)", data)
    untruncated = sf.fit("y ~ maxmin(x0, x1, K=3, L=2)", data)
    np.testing.assert_allclose(
        res.predict(data), untruncated.fittedvalues.clip(-0.7, 0.7), atol=1e-9
    )
    np.testing.assert_allclose(res.predict_terms(data).sum(axis=1), res.fittedvalues, atol=1e-9)


def test_extrapolation_is_clipped_near_the_fitted_range(data):
    res = sf.fit("y ~ maxmin(x0, x1, K=3, L=2)", data)
    extrapolated, fitted = res.predict(data * 1000), res.fittedvalues
    assert extrapolated.max() == pytest.approx(fitted.max() + np.ptp(fitted) / 2)
    assert extrapolated.min() >= fitted.min() - np.ptp(fitted) / 2 - 1e-9


def test_a_seed_fixes_the_result_and_the_global_state_is_untouched(data):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    formula = "y ~ maxmin(x0, x1, K=5, L=4)"  # redundant planes fit noise, so seeds differ
    first = sf.fit(formula, data, seed=4).predict(data)
    assert first.equals(sf.fit(formula, data[::-1], seed=4).predict(data))
    assert not first.equals(sf.fit(formula, data, seed=5).predict(data))
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_fit_is_invariant_to_the_process_and_the_thread_count():
    formula = "price ~ tc(rooms) + maxmin(nox, dist, K=2, L=2)"
    with threadpool_limits(1):
        expected = sf.fit(formula, sf.datasets.load("housing")).ssr
    code = (
        f"import shapeform as sf, shapeform.terms.maxmin.sizes as sizes; sizes.MOVES = {MOVES};"
        f"print(sf.fit({formula!r}, sf.datasets.load('housing')).ssr.hex())"
    )
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert float.fromhex(output) == expected


@pytest.mark.parametrize("options", ["", ", K=3, L=2", ", select=split"])
@pytest.mark.parametrize("case", ["duplicated", "few values", "constant response"])
def test_degenerate_data(frame, case, options):
    data, covariates = {
        "duplicated": (frame.assign(d=2 * frame.a), "a, d"),
        "few values": (frame.assign(d=frame.k > 2), "k, d"),
        "constant response": (frame.assign(y=3.0), "a, b"),
    }[case]
    res = sf.fit(f"y ~ maxmin({covariates}{options})", data)
    assert res.ssr <= 1.1 * ((data.y - data.y.mean()) ** 2).sum() + 1e-20
    assert np.isfinite(res.predict(data.assign(a=99))).all()


def test_with_a_tuned_bound_and_by_level(frame):
    res = sf.fit("y ~ tc(a, V=cv) + maxmin(b, pieces=2, by=g)", frame)
    assert res.ssr < 200 * 0.2**2 * 1.1
    assert list(res.terms[1].table.index.levels[0]) == ["east", "north", "west"]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("maxmin(a, b, K=10, L=7)", "210 parameters for 200 rows"),
        ("maxmin(g)", "numeric"),
        ("maxmin(a, 0*b)", "constant"),
    ],
)
def test_bad_input(frame, terms, message):
    with pytest.raises(sf.DataError, match=message):
        sf.fit(f"y ~ {terms}", frame)


def test_a_broken_line_with_nearly_as_many_pieces_as_values_is_a_fit():
    x = np.repeat(np.arange(64.0), 2)
    y = np.repeat(np.random.default_rng(0).normal(size=64), 2)
    res = sf.fit("y ~ maxmin(x, pieces=60)", {"x": x, "y": y})
    assert 0 <= res.rsquared <= 1
