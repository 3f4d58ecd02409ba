"""Queries run on real engines, and agree with ``predict``."""

import sqlite3
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from shapeform.cli import main
from tests.export.models import NEW, SHAPED, TRAIN, connect_duckdb, fit_cached

FORMAT_1 = Path(__file__).parents[1] / "results" / "format1"
TABLE = 'the "new" row\'s'


def query_sqlite(sql, data):
    with closing(sqlite3.connect(":memory:")) as connection:
        data.to_sql(TABLE, connection, index=False)
        return pd.read_sql(sql, connection)


def query_duckdb(sql, data):
    with connect_duckdb() as connection:
        connection.register(TABLE, data)
        return connection.execute(sql).df()


ENGINES = {"sqlite": query_sqlite, "duckdb": query_duckdb}


def assert_agrees(res, data, portable=True, unseen="nan", **options):
    expected = res.predict(data, unseen=unseen, **options)
    portable_queries = [res.to_sql(TABLE, unseen=unseen, **options)] if portable else []
    for dialect, run in ENGINES.items():
        dialect_query = res.to_sql(TABLE, dialect, unseen=unseen, **options)
        for sql in dict.fromkeys([dialect_query, *portable_queries]):  # they can be equal
            actual = run(sql, data).prediction.to_numpy(float, na_value=np.nan)
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("term", SHAPED)
def test_shaped_terms(term):
    assert_agrees(fit_cached(f"y ~ {term} + k"), NEW.assign(a=NEW.a.mask(NEW.index == 3)))


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "0 + g * b + C(k, ref=2):flag + C(id) + `odd \"name'`",
        "log(a) + log1p(b) + log2(c) + log10(d) + exp(e) + sqrt(a) + abs(b - 2) + sin(c) + cos(d)",
        "I(a / b) + I(-c) + I(d ** 1.5) + I((a - 2) ** 3) + I(k / 2) + I(a - (b - c) * e)",
        "min(a, b, c) + max(a, 2) + clip(d, 1.5, b) + center(a) + scale(b) + lin(e, increasing)",
        'I((a > 2) & !(b <= 2) | flag) + where(g == "it\'s", a, 0) + I(g != h) + I(k == 3)',
        "where(a > 2, 'high', g) + cut(b, 3) + cut(c, [0, 2, 2.5, 9]):d + C(a > 1.5)",
        "poly(a, 4) + poly(b, 2, raw=True) + bs(c, df=6):flag + cr(d, df=4) + bs(e, degree=1, df=3)",
        "(year + I(year ** 2) + I(year ** 4)) * g",
        "fillna(gappy, 2) + isna(gappy) + fillna(h, 'none') + fillna(C(gappy > 2), 'none')",
        "spline(grade, log(a), increasing=[grade]) + em(ordered(grade, ['A', 'C', 'B']))",
        "em(log(b), a / 7, smooth=none) + gappy + h",
        "tc(a) + re(g) + re(k:h) | year + id:flag",
        "spline(c) + a subject to 2.5 <= fit <= 4.5",
        "b | k | a ~ c + d",
        "where(flag, gappy, 1) + a",
        "I((gappy > 2) | (a > 2)) + fillna(where(flag, gappy, 1), 0)",
        "fillna(gappy, where(flag, h == g, 1))",
        "where(flag, g, h)",
        "where(a > 2, '(missing)', g) + C(log2(k))",
        "I(log10(200 * k) >= 3) + log1p(a * 1e-12)",
    ],
)
def test_transforms_factors_and_effects(terms):
    assert_agrees(fit_cached(f"y ~ {terms}"), NEW[:500])


@pytest.mark.parametrize(
    ("response", "loss"),
    [
        ("bad", "binomial"),
        ("bad", "probit"),
        ("n", "poisson"),
        ("n", "negbin"),
        ("y", "quantile(0.3)"),
    ],
)
@pytest.mark.parametrize("scale", ["response", "link"])
def test_links(response, loss, scale):
    res = fit_cached(f"{response} ~ tc(a) + b", loss=loss, offset="d / 9")
    assert_agrees(res, NEW, scale=scale)


def test_a_logged_response_on_the_original_scale():
    assert_agrees(fit_cached("log1p(n) ~ spline(a)"), NEW, scale="original")


def test_dates_need_a_dialect():
    res = fit_cached("y ~ spline(day) + I(day >= '2020-03-15') + a | month")
    assert_agrees(res, NEW[:350], portable=False)
    with pytest.raises(sf.ConfigError, match="holds dates.*dialect"):
        res.to_sql("t")


def test_missing_values_that_the_model_handles():
    terms = 'spline(gappy, a, grade) + h + b + re(g) + I(h == "it\'s"):c'
    res = fit_cached(f"y ~ {terms}", missing="indicator")
    incomplete_rows = NEW.mask(np.random.default_rng(0).random(NEW.shape) < 0.1)
    assert res.predict(incomplete_rows).notna().all()
    assert_agrees(res, incomplete_rows)


@pytest.mark.parametrize("terms", ["g", "tc(a, by=g)", "a | g", "a + re(g)", "a + re(g:h)"])
def test_unseen_levels_and_missing_values(terms):
    new = NEW[:40].assign(g=np.resize(["new", None, "it's"], 40))
    assert_agrees(fit_cached(f"y ~ {terms}"), new)


@pytest.mark.parametrize(("dialect", "engine"), [("sqlite", sqlite3), ("duckdb", duckdb)])
@pytest.mark.parametrize("terms", ["x", "I(x == 'a')"])
def test_levels_ignore_the_column_collation(dialect, engine, terms):
    levels = ["a", "A", "a ", "á", "B", "na"]
    result = sf.fit(f"y ~ {terms}", TRAIN.assign(x=np.resize(levels, len(TRAIN))))
    with closing(engine.connect(":memory:")) as connection:
        connection.execute("CREATE TABLE t (x TEXT COLLATE NOCASE)")
        connection.executemany("INSERT INTO t VALUES (?)", [[level] for level in levels])
        actual = np.array(connection.execute(result.to_sql("t", dialect)).fetchall(), float)
    np.testing.assert_allclose(actual[:, 0], result.predict({"x": levels}), rtol=1e-9)


def test_a_level_may_equal_the_missing_label():
    data = TRAIN.fillna({"h": "(missing)"})
    assert_agrees(sf.fit("y ~ h", data), data)


def test_a_new_fixed_effect_can_be_average():
    new = NEW[:40].assign(g=np.resize(["new", None, "it's"], 40))
    assert_agrees(fit_cached("y ~ a | g"), new, unseen="average")


@pytest.mark.parametrize("run", ENGINES.values())
def test_an_undefined_value_is_null(run):
    sql = fit_cached("y ~ log(a) + I(1 / b) + sqrt(c) + I(d ** 0.5)").to_sql(TABLE)
    data = pd.DataFrame(np.vstack([1 - np.diag([1, 1, 2, 2]), np.ones(4)]), columns=list("abcd"))
    assert run(sql, data).prediction.isna().tolist() == [True] * 4 + [False]


def test_a_column_that_the_table_lacks_is_the_engines_error():
    with pytest.raises(pd.errors.DatabaseError, match="no such column"):
        query_sqlite(fit_cached("y ~ a").to_sql(TABLE), TRAIN[["b"]])


def test_several_quantiles_from_the_command_line(tmp_path, capsys):
    quantiles = fit_cached("y ~ tc(a) + b", loss="quantile(0.2, 0.8)")
    quantiles.save(tmp_path / "many.json")
    options = ["--table", TABLE, "--dialect", "sqlite", "--keep", "g"]
    assert main(["export", str(tmp_path / "many.json"), *options]) == 0
    actual = query_sqlite(capsys.readouterr().out, NEW)
    assert list(actual) == ["g", "prediction_0.2", "prediction_0.8"]
    assert actual.g.tolist() == NEW.g.tolist()
    np.testing.assert_allclose(actual.iloc[:, 1:], quantiles.predict(NEW), rtol=1e-9)


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.json")), ids=lambda path: path.stem)
def test_models_of_format_1(path):
    assert_agrees(sf.load(path), pd.read_csv(FORMAT_1 / "predictions.csv").head(40))


def test_a_model_that_is_too_large_is_rejected():
    nested = "abs(" + "log(9 + " * 30 + "a" + ")" * 31
    with pytest.raises(sf.ConfigError, match="too large for SQL"):
        fit_cached(f"y ~ {nested}").to_sql("t")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"table": ""}, "not the name of a table"),
        ({"table": "t", "dialect": "postgress"}, "did you mean 'postgres'"),
        ({"table": "t", "dialect": "dax"}, "dialect='dax' is not SQL"),
        ({"table": "t", "dialect": "prql"}, "dialect='prql' is not SQL"),
        ({"table": "t", "dialect": "tableau"}, "dialect='tableau' is not SQL"),
        ({"table": "t", "keep": ["prediction"]}, "name of the result"),
        ({"table": "t", "keep": ["Prediction"]}, "name of the result"),
        ({"table": "t", "keep": [1]}, "not the name of a column"),
        ({"table": "t", "keep": None}, "must list the names"),
        ({"table": TRAIN[["a", "b"]]}, "not a DataFrame"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(sf.ConfigError, match=cause):
        fit_cached("y ~ a").to_sql(**options)


def test_an_infinite_level_is_rejected_by_name():
    result = sf.fit("y ~ C(g)", {"g": [1, 1, np.inf, np.inf], "y": [1, 2, 3, 5]})
    with pytest.raises(sf.ConfigError, match="no literal for inf"):
        result.to_sql(TABLE)
