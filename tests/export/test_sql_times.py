"""Queries read a time without a UTC offset in the model's time zone, as ``predict`` does."""

from datetime import timedelta, timezone

import duckdb
import numpy as np
import pandas as pd
import pytest

import shapeform as sf
from tests.export.test_sql import TABLE, assert_agrees, query_sqlite

ZONES = [
    None,
    "UTC",
    "America/New_York",
    "Australia/Lord_Howe",
    "CET",
    timezone(timedelta(hours=5.5)),
]
LOCAL_TIMES = pd.to_datetime(
    [
        "1960-07-01 12:00",
        "2024-01-15 00:00",
        "2024-03-10 01:59:59",
        "2024-03-10 03:00",
        "2024-07-01 08:30:00.25",
        "2024-11-03 00:59:59",
        "2024-11-03 02:00",
        "2060-07-01 12:00",
        None,
    ],
    format="ISO8601",
)


def fit_hourly_model(zone):
    times = pd.date_range("2024-03-08", periods=100, freq="h", tz=zone)
    return sf.fit("y ~ time", {"time": times, "y": np.arange(100) + np.sin(np.arange(100))})


@pytest.mark.pairwise(column_zone=bool)
@pytest.mark.parametrize("zone", ZONES, ids=str)
@pytest.mark.parametrize("column_zone", [None, "UTC", "Asia/Tokyo", "America/Lima"])
def test_timestamps_with_and_without_an_offset(zone, column_zone):
    data = pd.DataFrame({"time": LOCAL_TIMES.tz_localize(column_zone)})
    assert_agrees(fit_hourly_model(zone), data, portable=False)


@pytest.mark.parametrize("type_name", ["DATE", "TIMESTAMP", "TIMESTAMP_NS", "VARCHAR"])
def test_the_connection_time_zone_has_no_effect(type_name):
    result = fit_hourly_model("America/New_York")
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.execute("SET TimeZone = 'Asia/Tokyo'")
        connection.execute(f"CREATE TABLE t AS SELECT '2024-07-01'::{type_name} AS time")
        actual = connection.execute(result.to_sql("t", "duckdb")).fetchone()
    np.testing.assert_allclose(actual, result.predict({"time": ["2024-07-01"]}), rtol=1e-9)


def test_sqlite_gives_null_for_a_local_time_without_a_known_offset():
    nonexistent, ambiguous, outside_table = "2024-03-10 02:00", "2024-11-03 01:00", "2101-07-01"
    data = pd.DataFrame({"time": [nonexistent, ambiguous, outside_table, "2024-07-01"]})
    actual = query_sqlite(fit_hourly_model("America/New_York").to_sql(TABLE, "sqlite"), data)
    assert actual.prediction.isna().tolist() == [True, True, True, False]


def test_mysql_rejects_durations():
    result = sf.fit("y ~ wait", {"wait": pd.to_timedelta([1, 2, 3, 5], "h"), "y": [1, 3, 2, 5]})
    with pytest.raises(sf.ConfigError, match="wait holds durations"):
        result.to_sql("t", "mysql")
