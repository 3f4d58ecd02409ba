"""Predictions rebuilt from the tables alone, by the rules of the manual."""

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import RegularGridInterpolator
from scipy.special import expit, logsumexp

from tests.export.models import NEW, SHAPED, fit_cached


def evaluate_curves(table, x):
    total = 0
    for _, product in table.groupby("product"):
        value = 1
        for name in x:
            if len(rows := product[product[name].notna()]):
                row = rows.iloc[np.searchsorted(rows[name][1:], x[name], side="right")]
                offset = x[name].to_numpy() - row[name].to_numpy()
                cubic = row[["cubic", "quadratic", "linear", "constant"]].to_numpy().T
                value = value * np.polyval(cubic, offset)
        total = total + value
    return total


def evaluate_lattice(table, x, decreasing):
    total = table.constant.iloc[0]
    for _, row in table.iterrows():
        knots = row[list(x)].dropna().astype(float)
        offsets = x[knots.index] - knots
        signs = np.where(knots.index.isin(decreasing), -1, 1)
        factors = {"hinge": offsets.clip(lower=0), "step": offsets * signs >= 0}.get(
            row.factor, offsets
        )
        total = total + row.coef * factors.prod(axis=1).to_numpy(float)
    return total


def evaluate_grid(table, x):
    axes = [np.unique(table[name]) for name in x]
    return RegularGridInterpolator(axes, table.value.to_numpy().reshape(*map(len, axes)))(x)


def evaluate_affine(table, x):
    return table.intercept.to_numpy()[:, None] + table[list(x)].to_numpy() @ x.to_numpy().T


def evaluate_planes(table, x):
    group_minima = [evaluate_affine(rows, x).min(axis=0) for _, rows in table.groupby("group")]
    return np.clip(np.max(group_minima, axis=0), table.floor.iloc[0], table.cap.iloc[0])


def evaluate_pieces(table, x):
    total = 0
    for (_, factor, coef), rows in table.groupby(["piece", "factor", "coef"]):
        t = evaluate_affine(rows, x)
        ridge = np.select([t < -1, t < 1], [0, -((t + 1) ** 2) / 4], -t)[0]
        total = total + coef * {"plane": t[0], "bend": ridge}.get(factor, -logsumexp(-t, axis=0))
    return total


def evaluate_table(table, edges, x, decreasing):
    if "member" in table:
        members = table.drop(columns="member").groupby([table.member, "member_weight"])
        return sum(
            weight * evaluate_table(rows, edges, x, decreasing) for (_, weight), rows in members
        )
    clipped = x.clip(edges.low, edges.high, axis=1)
    extrapolation = (x - clipped).clip(upper=0) @ edges.slope_below + (x - clipped).clip(
        0
    ) @ edges.slope_above
    rules = {
        "product": evaluate_curves,
        "value": evaluate_grid,
        "group": evaluate_planes,
        "piece": evaluate_pieces,
    }
    rule = next((rules[name] for name in rules if name in table), None)
    return extrapolation.to_numpy() + (
        rule(table, clipped) if rule else evaluate_lattice(table, clipped, decreasing)
    )


def evaluate_term(term, data, by=None, decreasing=()):
    table, edges = term.table, term.edges
    x = data[list(edges.index.get_level_values(-1).unique())]
    if by is None:
        return evaluate_table(table, edges, x, decreasing)
    values = pd.Series(0.0, data.index)
    for level, rows in x.groupby(data[by]):
        key = int(level) if isinstance(level, bool) else level
        values[rows.index] = evaluate_table(table.loc[key], edges.loc[key], rows, decreasing)
    return values


@pytest.mark.parametrize("text", SHAPED)
def test_each_kind_of_term(text):
    res = fit_cached(f"y ~ {text} + k")
    by = text.partition("by=")[2].rstrip(")") or None
    shaped = evaluate_term(res.terms[0], NEW, by, ["c"] if "decreasing=[c]" in text else [])
    actual = res.params["Intercept"] + res.params["k"] * NEW.k + shaped
    np.testing.assert_allclose(actual, res.predict(NEW), rtol=1e-9, atol=1e-9)


def test_effects_fills_and_a_link():
    res = fit_cached("bad ~ tc(gappy) + b + re(g) | k", loss="binomial", missing="indicator")
    shaped, _, random, indicator = res.terms
    linear = (
        res.intercept
        + evaluate_term(shaped, NEW.assign(gappy=NEW.gappy.fillna(res.fills["gappy"])))
        + res.params["b"] * NEW.b
        + NEW.g.map(random.table.effect)
        + NEW.gappy.isna().astype(int).map(indicator.table.effect)
        + NEW.k.map(res.fixed_effects["k"])
    )
    np.testing.assert_allclose(expit(linear), res.predict(NEW), rtol=1e-9, atol=1e-9)


def test_fills_are_those_that_predictions_use():
    res = fit_cached("y ~ gappy + h + C(year) + re(k)", missing="indicator")
    assert list(res.fills.index) == ["gappy", "year"]
    incomplete_rows, filled = NEW.assign(year=np.nan), NEW.assign(year=res.fills["year"])
    np.testing.assert_allclose(res.predict(incomplete_rows), res.predict(filled))
