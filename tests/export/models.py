"""Models of every kind, with rows inside and outside their data."""

from functools import cache

import duckdb
import numpy as np
import pandas as pd

import shapeform as sf

LEVELS = ["it's", 'a "b"', "c\\'); DROP TABLE t; --"]


def simulate_data(size, seed, margin=0.0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.uniform(1 - margin, 3 + margin, (size, 5)), columns=list("abcde"))
    data["a"] = data.a.round(2)
    data["odd \"name'"] = data.b * 10
    data["g"] = rng.choice(LEVELS, size)
    data["k"] = rng.integers(1, 6, size)
    data["id"] = 2**60 + rng.integers(0, 4, size)
    data["flag"] = rng.random(size) < 0.5
    data["year"] = rng.integers(1990, 2025, size)
    data["grade"] = pd.Categorical(rng.choice(list("CBA"), size), list("CBA"), ordered=True)
    data["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.k * 30 + data.a, "D").dt.round(
        "s"
    )
    data["month"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(data.k * 30, "D")
    data["gappy"] = data.c.mask(rng.random(size) < 0.2)
    data["h"] = data.g.mask(rng.random(size) < 0.2)
    mean = np.minimum(data.a, data.b) + np.sin(2 * data.c) + data.flag + data.k / 4
    data["y"] = mean + data.a * data.d / 3 + 0.2 * rng.normal(size=size)
    data["n"] = rng.poisson(np.exp(mean.clip(0, 5) / 2))
    return data.assign(bad=1 * (mean + rng.logistic(size=size) > 2.5))


TRAIN = simulate_data(200, 0)
NEW = pd.concat(
    [
        TRAIN,
        simulate_data(150, 1),
        simulate_data(150, 2, margin=0.9),
        simulate_data(30, 3, margin=40),
    ],
    ignore_index=True,
)
SHAPED = [
    "tc(a, b)",
    "tc(a, b; d, convex=[b], increasing=[a])",
    "tc(a, b, c, s=3, smooth=none, knots=6)",
    "tc(a, b; d, increasing, V=3)",
    "mars(a, c, V=5)",
    "em(a, c, decreasing=[c])",
    "em(a, c, decreasing=[c], smooth=none)",
    "em(b, smooth=none)",
    "hk(a, c, V=3, by=g)",
    "axial(a, b)",
    "axial(a, b, smooth=none, knots=5)",
    "joint(a, b)",
    "joint(a, b, convex, by=flag)",
    "joint(a, b, smooth=none)",
    "spline(a, b, c, d, e, increasing=[a])",
    "spline(c, unimodal, by=g)",
    "maxmin(a, c, K=2, L=2)",
    "maxmin(c, pieces=3, average=2)",
]


@cache
def _open_database():
    return duckdb.connect(config={"threads": 1})


def connect_duckdb():
    """Connect to a database that all tests share. Temporary tables are private to a connection."""
    return _open_database().cursor()


@cache
def fit_cached(formula, **options):
    return sf.fit(formula, TRAIN, **options)
