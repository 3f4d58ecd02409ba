"""Dates in a file equal the ISO file's, in every supported format."""

import pandas as pd
import pytest

import shapeform as sf
from shapeform.data.files import ColumnUse, Source

DAYS = pd.to_datetime(["2024-06-05", "1999-12-31", "2023-09-01"])


def read_dates(tmp_path, cells, use=ColumnUse.ANY, **options):
    pd.DataFrame({"day": cells, "y": 1}).to_csv(tmp_path / "data.csv", index=False)
    return Source("data.csv", **options).read({"day": use}, tmp_path).data.day.tolist()


@pytest.mark.pairwise(date_format=lambda text: text[:2])
@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m-%d-%Y"),
        *("%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%A, %d %B %Y", "%m/%d/%y"),
    ],
)
@pytest.mark.parametrize(
    ("time_format", "hours"), [("", 0), (" %H:%M:%S", 15.5), (" %I:%M %p", 12.5)]
)
def test_date_formats(tmp_path, date_format, time_format, hours):
    timestamps = DAYS + pd.Timedelta(hours=hours)
    assert (
        read_dates(tmp_path, timestamps.strftime(date_format + time_format)) == timestamps.tolist()
    )


def test_mixed_formats_missing_values_and_zones(tmp_path):
    actual = read_dates(tmp_path, ["5th June 2024", "31/12/1999", "Sept 2023", "", "-"])
    assert actual[:3] == DAYS.tolist()
    assert pd.isna(actual[3:]).all()
    actual = read_dates(tmp_path, ["5 Jun 2024 02:00 +02:00", "31 Dec 1999 12:00 AM GMT"])
    assert actual == DAYS[:2].tz_localize("UTC").tolist()


def test_months_are_their_first_days_unless_they_only_form_groups(tmp_path):
    months = ["2024-06", "2010-11", "1999-12"]
    assert read_dates(tmp_path, months) == read_dates(tmp_path, [f"{month}-01" for month in months])
    assert read_dates(tmp_path, months, ColumnUse.GROUPS) == months


def test_seasons_are_not_months(tmp_path):
    seasons = ["2010-11", "2011-12", "2012-13"]
    assert read_dates(tmp_path, seasons) == seasons
    assert read_dates(tmp_path, seasons[:1], ColumnUse.NUMBERS) == [pd.Timestamp("2010-11-01")]


def test_an_ambiguous_column_needs_the_option(tmp_path):
    cells = ["01/01/2024", "05/06/2024"]
    with pytest.raises(sf.DataError, match="'05/06/2024' in row 3.*order dmy or --date-order mdy"):
        read_dates(tmp_path, cells)
    assert read_dates(tmp_path, cells, date_order="dmy")[1] == pd.Timestamp("2024-06-05")
    assert read_dates(tmp_path, cells, date_order="mdy")[1] == pd.Timestamp("2024-05-06")
    assert read_dates(tmp_path, cells, ColumnUse.GROUPS) == cells
    with pytest.raises(sf.DataError, match="dmy or --date-order ymd"):
        read_dates(tmp_path, ["24/06/05"])


@pytest.mark.parametrize(
    "cells",
    [
        ["13/06/2024", "14/06/2024", "06/15/2024"],
        ["5 Jun 2024", "6 Jun 2024", "31 Jun 2024"],
        ["5 Jun 2024", "6 Jun 2024", "soon"],
        ["5 Jun 2024", "6 Jun 2024", "7 Okt 2024"],
        ["5-Jun-24", "6-Jun-24", "7-Jun-50"],
        ["2024-06-05", "2024-06-06", "2024-06-31"],
        ["2024-06", "2024-07", "2024-13"],
    ],
)
def test_a_cell_that_is_no_date_is_named(tmp_path, cells):
    with pytest.raises(sf.DataError, match=f"'{cells[2]}' in row 4"):
        read_dates(tmp_path, cells)


def test_a_study_takes_the_order(tmp_path):
    days = pd.date_range("2020-01-02", periods=30, freq="MS") + pd.Timedelta(days=1)
    table = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "y": (days - days[0]).days})
    table.to_csv(tmp_path / "data.csv", index=False)
    data = {"source": str(tmp_path / "data.csv"), "date_order": "dmy"}
    config = {"data": data, "models": {"line": "y ~ day"}, "resampling": {"repeats": 2}}
    assert sf.compare(config, jobs=1).scores.score.max() < 1e-12
