"""Queries agree with ``predict`` on tables as loaders of CSV files leave them."""

import csv
import io
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from tests.export.models import TRAIN, connect_duckdb, fit_cached

SQLITE = pytest.mark.parametrize("dialect", [None, "sqlite"])


def query_sqlite_import(sql, text, kind="text"):
    """Like SQLite's .import, it inserts every cell as text."""
    names, *cells = csv.reader(io.StringIO(text))
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute(f"create table t({', '.join(f'{name} {kind}' for name in names)})")
        connection.executemany(f"insert into t values({', '.join('?' * len(names))})", cells)
        return np.array(connection.execute(sql).fetchall(), dtype=float)[:, 0]


def query_duckdb_csv(sql, text, directory):
    (directory / "t.csv").write_text(text)
    with connect_duckdb() as connection:
        statement = "CREATE TEMPORARY TABLE t AS FROM read_csv(?, header = true)"
        connection.execute(statement, [str(directory / "t.csv")])
        return np.array(connection.execute(sql).fetchall(), dtype=float)[:, 0]


def assert_predicts(actual, res, data):
    np.testing.assert_allclose(actual, res.predict(data, unseen="nan"), rtol=1e-9)


@SQLITE
@pytest.mark.parametrize("kind", ["real", "text", ""])
@pytest.mark.parametrize("missing", ["drop", "indicator"])
def test_only_a_number_is_a_number(dialect, kind, missing):
    res = fit_cached("y ~ gappy", missing=missing)
    numbers = ["0", "0.0", "1.5", " -2e-3", "+.5", str(2**60 + 1), "1e300"]
    others = ['""', "NA", ".", "12 kg", '"1,5"']
    actual = query_sqlite_import(
        res.to_sql("t", dialect), "\n".join(["gappy", *numbers, *others]), kind
    )
    assert_predicts(actual, res, {"gappy": [*map(float, numbers), *[np.nan] * len(others)]})


@pytest.mark.pairwise
@SQLITE
@pytest.mark.parametrize("missing_text", ["", "NA"])
@pytest.mark.parametrize(
    ("terms", "missing"),
    [
        ("C(k) + flag + C(id) + re(h)", "drop"),
        ("isna(gappy) + fillna(h, 'none') + C(flag) | k", "drop"),
        ("spline(gappy) + h + C(k) + flag + re(id)", "indicator"),
    ],
)
def test_a_file_imported_as_text(dialect, missing_text, terms, missing):
    res = fit_cached(f"y ~ {terms}", missing=missing)
    data = TRAIN[["k", "flag", "id", "h", "gappy"]].assign(k=TRAIN.k.mask(TRAIN.index < 5))
    text = data.to_csv(index=False, na_rep=missing_text)
    assert_predicts(query_sqlite_import(res.to_sql("t", dialect), text), res, data)


@pytest.mark.parametrize("terms", ["x", "re(x)", "a | x", "I(x == '') + I(x == 'NA')"])
def test_a_training_level_is_not_treated_as_missing(terms):
    data = TRAIN[["y", "a"]].assign(x=np.resize(["", "NA", "EU"], len(TRAIN)))
    res = sf.fit(f"y ~ {terms}", data)
    assert_predicts(query_sqlite_import(res.to_sql("t"), data.to_csv(index=False)), res, data)


@pytest.mark.pairwise
@pytest.mark.parametrize("dialect", [None, "duckdb"])
@pytest.mark.parametrize("words", [("yes", "no"), ("Yes", "No"), ("TRUE", "FALSE"), ("t", "f")])
@pytest.mark.parametrize("terms", ["x", "I(x == '{}')"])
def test_levels_that_became_booleans(dialect, words, terms, tmp_path):
    data = TRAIN[["y"]].assign(x=np.where(TRAIN.flag, *words))
    res = sf.fit(f"y ~ {terms.format(*words)}", data)
    actual = query_duckdb_csv(res.to_sql("t", dialect), data.to_csv(index=False), tmp_path)
    assert_predicts(actual, res, data)


def test_a_boolean_that_two_levels_spell_is_a_new_level(tmp_path):
    res = sf.fit("y ~ x", TRAIN.assign(x=np.resize(["yes", "Y", "no"], len(TRAIN))))
    actual = query_duckdb_csv(res.to_sql("t"), "x\nyes\nno\n", tmp_path)
    assert_predicts(actual, res, {"x": ["new", "no"]})


def test_booleans_in_a_numeric_training_column(tmp_path):
    res, text = fit_cached("y ~ bad"), "bad\nTrue\nFALSE\n"
    for dialect in (None, "sqlite"):
        assert_predicts(query_sqlite_import(res.to_sql("t", dialect), text), res, {"bad": [1, 0]})
    for dialect in (None, "duckdb"):
        assert_predicts(
            query_duckdb_csv(res.to_sql("t", dialect), text, tmp_path), res, {"bad": [1, 0]}
        )


def test_numbers_that_duckdb_reads_as_text(tmp_path):
    res = fit_cached("y ~ gappy + C(k) + C(id)", missing="indicator")
    data = TRAIN[["gappy", "k", "id"]].astype({"id": object})
    data = data.mask(pd.DataFrame(np.eye(len(data), 3, dtype=bool), columns=data.columns))
    text = data.to_csv(index=False, na_rep="NA")
    assert_predicts(query_duckdb_csv(res.to_sql("t", "duckdb"), text, tmp_path), res, data)


@pytest.mark.pairwise
@pytest.mark.parametrize("dialect", [None, "duckdb"])
@pytest.mark.parametrize("missing", ["drop", "indicator"])
@pytest.mark.parametrize(
    "terms", ["em(gappy, smooth=none)", "I(gappy > 2)", "fillna(gappy, 2)", "re(k)", "re(id)"]
)
def test_nan_is_a_missing_value(dialect, missing, terms, tmp_path):
    result = fit_cached(f"y ~ {terms}", missing=missing)
    data = pd.DataFrame({"gappy": [np.nan, 2.5, -1], "k": [np.nan, 1, 2], "id": [np.nan, 0, 1]})
    actual = query_duckdb_csv(
        result.to_sql("t", dialect), data.to_csv(index=False, na_rep="NaN"), tmp_path
    )
    assert_predicts(actual, result, data)


TEMPORAL_LEVELS = [
    ("09:00", "13:30"),
    ("9:00", "13:30:15.50"),
    ("2024-01-02T09:00", "2024-01-02T13:30"),
    ("2024-01-02", "2024-01-02 13:30:00.250"),
    ("2024/01/02", "2024/02/01"),
    ("01/02/2024", "02/01/2024"),
    ("01/02/2024", "02/01/2024", "02/13/2024"),
    ("01.02.24", "02.01.24"),
    ("01/13/2024 01:30:00 PM", "01/13/2024 01:30:00 AM"),
]
TYPE_DEPENDENT_LEVELS = [
    ("1.50", "2", "1e3", "-.5"),
    ("1", "2", str(2**60 + 1)),
    ("007", "7"),
    ("2024-01-02T09:00:00Z", "2024-01-02T09:00:00+02:00"),
]


@pytest.mark.parametrize(
    ("dialect", "levels"),
    [(None, levels) for levels in TEMPORAL_LEVELS]
    + [("duckdb", levels) for levels in TEMPORAL_LEVELS + TYPE_DEPENDENT_LEVELS],
    ids=str,
)
def test_levels_that_duckdb_parses(dialect, levels, tmp_path):
    data = TRAIN[["y"]].assign(x=np.resize(levels, len(TRAIN)))
    result = sf.fit("y ~ C(x)", data)
    actual = query_duckdb_csv(result.to_sql("t", dialect), data.to_csv(index=False), tmp_path)
    assert_predicts(actual, result, data)


@pytest.mark.parametrize(
    ("cells", "expected_levels"),
    [(["1.1", "2.5"], ["new", "2.50"]), (["1.1", "2.5", "other"], ["1.1", "new", "new"])],
    ids=["numeric column", "text column"],
)
def test_a_number_matches_only_an_unambiguous_level(cells, expected_levels, tmp_path):
    result = sf.fit("y ~ x", TRAIN.assign(x=np.resize(["1.1", "1.10", "2.50"], len(TRAIN))))
    actual = query_duckdb_csv(result.to_sql("t", "duckdb"), "\n".join(["x", *cells]), tmp_path)
    assert_predicts(actual, result, {"x": expected_levels})
