"""The smooth joint: its shape everywhere, its optimality, its accuracy and its invariances."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.estimation import pipeline
from shapeform.selection.smoothing import get_smooth_blocks
from shapeform.terms.basis_spec import BasisSpec
from shapeform.terms.joint import smooth
from tests.optimality import assert_least_squares_fit, fit_linear_model

NAMES = ["a", "b", "c"]


def compute_corner(data):
    return np.minimum(np.minimum(data.a, data.b), 1 - data.c)


def compute_bowl(data):
    return -((data.a + data.b - 0.8) ** 2) - (data.c - 0.3) ** 4 + np.log(data.a + 0.2)


def make_data(n, truth=compute_corner, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.random((n, 3)), columns=NAMES)
    mean = truth(data)
    return data.assign(
        y=mean + noise * rng.normal(size=n),
        count=rng.poisson(np.exp(1 + 3 * mean)),
        hit=(rng.logistic(size=n) < 8 * (mean - mean.mean())).astype(float),
        z=rng.normal(size=n),
        w=rng.uniform(0.5, 2, n),
        g=rng.choice(["p", "q"], n),
        firm=rng.integers(0, 12, n),
    )


def assert_shape(res, curvature_sign, monotone_signs):
    """Check curvature and monotonicity at random points inside and outside the data range."""
    rng = np.random.default_rng(1)
    radius = 10 ** rng.uniform(-1, 3, (3_000, 1))
    first, second = 0.5 + radius * rng.normal(size=(2, len(radius), 3))
    fraction, tolerance = rng.random(radius.shape), 1e-9 * (1 + radius[:, 0])
    for level in "pq":

        def predict(x, level=level):
            points = pd.DataFrame(x, columns=NAMES).assign(g=level, z=0.0, firm=0)
            return res.predict(points, scale="link").to_numpy()

        chord = fraction[:, 0] * predict(first) + (1 - fraction[:, 0]) * predict(second)
        assert (
            curvature_sign * (chord - predict(fraction * first + (1 - fraction) * second))
            > -tolerance
        ).all()
        for monotone_sign, axis in zip(monotone_signs, np.eye(3)):
            assert (
                monotone_sign * (predict(first + np.abs(second) * axis) - predict(first))
                > -tolerance
            ).all()


@pytest.mark.each_choice
@pytest.mark.parametrize("truth", [compute_corner, compute_bowl])
@pytest.mark.parametrize(
    ("formula", "curvature_sign", "monotone_signs"),
    [
        ("y ~ joint(a, b, c)", -1, (0, 0, 0)),
        ("y ~ joint(a, b, c, increasing)", -1, (1, 1, 1)),
        ("y ~ joint(a, b, c, convex)", 1, (0, 0, 0)),
        ("I(-y) ~ joint(a, b, c, convex, decreasing=[a], increasing=[c])", 1, (-1, 0, 1)),
        ("y ~ joint(a, b, c, by=g, increasing=[b], decreasing=[c]) + tc(z)", -1, (0, 1, -1)),
        ("y ~ joint(a, b, c, decreasing=[a]) + z | firm", -1, (-1, 0, 0)),
    ],
)
def test_the_shape_holds_everywhere(formula, curvature_sign, monotone_signs, truth):
    assert_shape(
        sf.fit(formula, make_data(600, truth), weights="w"), curvature_sign, monotone_signs
    )


@pytest.mark.parametrize(
    ("response", "loss"), [("count", "poisson"), ("hit", "binomial"), ("y", "quantile(0.8)")]
)
def test_every_loss_keeps_the_shape_and_finds_the_corner(response, loss):
    formula = f"{response} ~ joint(a, b, c, increasing=[a, b], decreasing=[c])"
    res, new = sf.fit(formula, make_data(1_500), loss=loss), make_data(500, seed=1)
    assert_shape(res, -1, (1, 1, -1))
    assert np.corrcoef(res.predict(new, scale="link"), compute_corner(new))[0, 1] > 0.97


@pytest.mark.each_choice
@pytest.mark.parametrize("truth", [compute_corner, compute_bowl])
@pytest.mark.parametrize("options", ["", ", increasing"])
def test_the_fit_solves_its_penalized_problem(truth, options, monkeypatch):
    models, fit_replicates = [], pipeline.fit_replicates
    monkeypatch.setattr(
        pipeline, "fit_replicates", lambda p, seed: models.append(p) or fit_replicates(p, seed)
    )
    data = make_data(400, truth)
    res = sf.fit(f"y ~ joint(a, b, c{options}) + z", data, weights="w")
    (block,) = get_smooth_blocks(models[0]).values()

    def build_columns(x):
        return block.basis(x) @ block.prior.transform

    b, unpenalized = cp.Variable(len(block.penalties)), cp.Variable(2)
    mean = (
        build_columns(data[NAMES].to_numpy()) @ b
        + unpenalized[0]
        + unpenalized[1] * data.z.to_numpy()
    )
    loss = (data.w / data.w.max()).to_numpy() @ cp.square(data.y.to_numpy() - mean)
    constraints = [b[3:] >= 0, block.prior.transform[4:] @ b >= 0]
    if options:  # A concave function is increasing if its asymptotic slopes are >= 0.
        distant_points = 1e6 * np.eye(3)
        constraints.append(
            (build_columns(2 * distant_points) - build_columns(distant_points)) / 1e6 @ b >= 0
        )
    cp.Problem(cp.Minimize(loss + block.penalties @ cp.square(b)), constraints).solve(cp.CLARABEL)
    np.testing.assert_allclose(res.predict(data), mean.value, atol=2e-4)


@pytest.mark.parametrize("truth", [compute_corner, compute_bowl])
def test_fit_is_invariant_to_units_row_order_and_weight_scale(truth):
    data, formula = make_data(500, truth), "y ~ joint(a, b, c, increasing=[a]) + z"
    rescaled = data.assign(a=1e4 * data.a + 7, b=1e-3 * data.b, y=50 * data.y - 3, w=1e3 * data.w)
    expected = sf.fit(formula, data, weights="w").predict(data)
    actual = sf.fit(formula, rescaled.sample(frac=1, random_state=0), weights="w").predict(rescaled)
    np.testing.assert_allclose((actual + 3) / 50, expected, atol=1e-6)


def test_convex_is_negated_concave():
    data = make_data(400)
    concave = sf.fit("y ~ joint(a, b, c, increasing=[a])", data).predict(data)
    convex = sf.fit("I(-y) ~ joint(a, b, c, convex, decreasing=[a])", data).predict(data)
    np.testing.assert_allclose(convex, -concave, atol=1e-7)


@pytest.mark.parametrize("truth", [compute_corner, compute_bowl])
def test_error_decreases_with_sample_size(truth):
    new = make_data(2_000, seed=1)
    fits = [sf.fit("y ~ joint(a, b, c)", make_data(n, truth, noise=0.1)) for n in (1_000, 16_000)]
    small_sample_mse, large_sample_mse = (
        np.mean((res.predict(new) - truth(new)) ** 2) for res in fits
    )
    assert large_sample_mse < small_sample_mse / 4


def test_one_covariate_is_the_smooth_tc():
    data = make_data(200)
    joint, tc = (sf.fit(f"y ~ {kind}(a, increasing)", data) for kind in ("joint", "tc"))
    np.testing.assert_allclose(joint.predict(data), tc.predict(data), atol=1e-10)


def test_the_table_gives_the_function():
    data = make_data(500)
    res = sf.fit("y ~ joint(a, b, c)", data)
    total = np.zeros(len(data))
    for (_, factor, coef), rows in res.terms[0].table.groupby(["piece", "factor", "coef"]):
        t = rows.intercept.to_numpy() + data[NAMES].to_numpy() @ rows[NAMES].to_numpy().T
        if factor == "bend":
            t = np.select([t < -1, t > 1], [0, -t], -((t + 1) ** 2) / 4)
        total += coef * -np.logaddexp.reduce(-t, axis=1)
    assert "soft minimum" in set(res.terms[0].table.factor)
    assert np.ptp(res.predict(data) - total) < 1e-9


@pytest.mark.parametrize("truth", [compute_corner, compute_bowl])
def test_a_saved_fit_predicts_the_same(truth, tmp_path):
    res = sf.fit("y ~ joint(a, b, c, by=g)", make_data(500, truth))
    res.save(tmp_path / "model.json")
    loaded, new = sf.load(tmp_path / "model.json"), make_data(100, seed=1)
    new[NAMES] *= 3
    pd.testing.assert_frame_equal(
        loaded.get_prediction(new).summary_frame(), res.get_prediction(new).summary_frame()
    )
    assert "bend" in str(loaded.summary())


@pytest.mark.parametrize(
    "changes",
    [
        {"a": lambda d: d.a.round()},
        {"a": lambda d: d.a.round(), "b": lambda d: d.b.round(), "c": lambda d: d.c.round()},
        {"a": lambda d: (3 * d.a).round(), "b": lambda d: 1.0 * (d.b > 0.95) * d.b},
        {"b": lambda d: 2 * d.a},
        {"a": lambda d: np.exp(12 * d.a)},
        {"y": lambda d: d.a - d.b},
        {"y": compute_corner},
    ],
)
@pytest.mark.parametrize("n", [12, 300])
def test_degenerate_data_fit_no_worse_than_a_plane(changes, n):
    data = make_data(n, seed=3).assign(**changes)
    data.loc[0, "b"] = data.b[0] or 1.0
    res = sf.fit("y ~ joint(a, b, c)", data)
    assert res.ssr <= sf.fit("y ~ a + b + c", data).ssr + 1e-10
    assert_shape(res, -1, (0, 0, 0))


def test_planes_are_fitted_to_partial_residuals():
    def make_confounded_data(n, seed):
        data = make_data(n, seed=seed)
        z = data.z / 2 + 2 * data.a
        other_terms = 3 * z - z**2 + data.firm
        return data.assign(z=z, y=data.y + other_terms), compute_corner(data) + other_terms

    (data, _), (new, truth) = make_confounded_data(2_000, 0), make_confounded_data(1_000, 1)
    res = sf.fit("y ~ joint(a, b, c, increasing=[a]) + tc(z) | firm", data)
    assert np.sqrt(np.mean((res.predict(new) - truth) ** 2)) < 0.05 / 4  # of the noise


def test_no_variance_is_chosen_for_functions_that_are_planes_on_the_rows():
    """The minimum of a covariate and its rounded multiple is linear on the data."""
    pay = np.random.default_rng(0).uniform(25_000, 85_000, 60).round(2)
    x, weights, parts = np.c_[pay, (0.136 * pay).round(2)], np.ones(60), [np.arange(60)]
    (term,) = sf.parse("y ~ joint(pay, pension)").shaped
    spec = smooth.add_pilot_estimates(BasisSpec(term), x, np.sqrt(pay), weights, parts)
    (block,) = smooth.build_blocks(spec, x, weights, parts)
    column_maxima = np.abs(block.basis_matrix @ block.prior.transform).max(axis=0)
    assert (block.prior.groups @ column_maxima).min() > 1e-8


@pytest.mark.parametrize("seed", range(8))
def test_a_covariate_and_its_rounded_multiple_are_certified(seed):
    rng = np.random.default_rng(seed)
    pay = rng.uniform(25_000, 85_000, 60).round(2)
    data = {"pay": pay, "pension": (0.136 * pay).round(2), "y": rng.normal(np.log(pay), 0.1)}
    res = sf.fit("y ~ joint(pay, pension)", data)
    assert_least_squares_fit(res, data["y"], fit_linear_model(pay[:, None], data["y"]))


def test_a_cone_is_recovered():
    def compute_cone(data):
        return -np.sqrt((data.a - 0.5) ** 2 + (data.b - 0.5) ** 2 + (data.c - 0.5) ** 2)

    data, new = make_data(2_000, compute_cone), make_data(1_000, compute_cone, seed=1)
    res = sf.fit("y ~ joint(a, b, c)", data)
    assert np.sqrt(np.mean((res.predict(new) - compute_cone(new)) ** 2)) < 0.05 / 6  # of the noise
