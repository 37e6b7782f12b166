"""Comparing values to split a dataset, and the mistakes that a user makes in it."""

import datetime

import cftime
import numpy as np
import pandas
import pytest
import xarray

from tests.hdf5.files import write
from torchdata_ext import ConcatHDF5Dataset


def test_an_unread_column_is_not_compared_as_one_object(tmp_path):
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", fold=np.arange(4)), "fold")
    column = dataset.column("fold")
    with pytest.raises(TypeError, match=r"column\('fold'\)\[:\] == 1"):
        dataset.subset((column != 1) & (column[:] < 3))
    assert (column == np.int64(1)).tolist() == [False, True, False, False]
    assert column in {column} and column not in [None, dataset.column("fold")]


@pytest.mark.parametrize("index", [[0, 1], slice(2), np.arange(2)], ids=str)
def test_a_sum_says_how_to_get_several_samples(tmp_path, index):
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", fold=np.arange(4)), "fold")
    with pytest.raises(TypeError, match="one sample at a time"):
        (dataset + dataset)[index]
    assert (dataset + dataset).column(0)[index].tolist() == [0, 1]


def write_days(path, calendar="standard"):
    """Write 90 days from the start of 2020, and return them as xarray reads them."""
    units = {"units": "hours since 2020-01-01", "calendar": calendar}
    days = {"time": ("time", np.arange(90) * 24, units)}
    xarray.Dataset({"day": ("time", np.arange(90))}, days).to_netcdf(path)
    return xarray.load_dataset(path)


def kept_days(path, where, keys="day"):
    return ConcatHDF5Dataset(path, keys, where=where).column(0)[:].tolist()


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "noleap", "360_day"])
@pytest.mark.parametrize(
    "date",
    [
        "2020-03",
        "2020-03-01T01:00+01:00",
        np.datetime64("2020-03"),
        np.datetime64("2020-03-01", "ns"),
        pandas.Timestamp("2020-03"),
        datetime.date(2020, 3, 1),
        datetime.datetime(2020, 3, 1, tzinfo=datetime.UTC),
        cftime.DatetimeNoLeap(2020, 3, 1),
    ],
    ids=repr,
)
def test_times_are_compared_with_a_date_in_their_own_calendar(tmp_path, calendar, date):
    days = write_days(path := tmp_path / "a.nc", calendar)
    before = days.sel(time=slice("2020-02")).day.values.tolist()
    assert kept_days(path, lambda rows: rows["time"] < date) == before
    assert kept_days(path, lambda rows: rows["time"] == date, ["day", "time"]) == [len(before)]
    assert kept_days(path, lambda rows: np.isin(rows["time"], {date})) == [len(before)]
    assert kept_days(path, lambda rows: (rows["time"] - date) / 86_400 == -2) == [len(before) - 2]


def test_times_are_still_numbers(tmp_path):
    write_days(path := tmp_path / "a.nc")
    third = np.datetime64("2020-01-03", "s")

    def in_days(rows):
        times = rows["time"]
        times -= times.min()
        return times < 2 * 86_400

    for where in (
        lambda rows: rows["time"] < third.astype(int),
        lambda rows: (rows["time"] < np.inf) & (rows["time"] < rows["time"][2]),
        lambda rows: rows["time"].astype("datetime64[s]") < third,
        lambda rows: np.cumsum(np.diff(rows["time"], append=np.nan)) < 3 * 86_400,
        lambda rows: "2020-01-03" > rows["time"],  # noqa: SIM300
        in_days,
    ):
        assert kept_days(path, where) == [0, 1]


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_bound_in_another_unit_is_refused_since_it_would_keep_every_row(tmp_path, unit):
    write_days(path := tmp_path / "a.nc")
    end = np.datetime64("2020-03", unit).astype(int)
    with pytest.raises(ValueError, match="another unit"):
        kept_days(path, lambda rows: rows["time"] < end)


@pytest.mark.parametrize("date", ["2020-02-29", "March", np.datetime64("NaT", "s")], ids=str)
def test_what_is_no_date_of_the_calendar_is_refused(tmp_path, date):
    write_days(path := tmp_path / "a.nc", "noleap")
    with pytest.raises(ValueError, match="noleap calendar can't be compared"):
        kept_days(path, lambda rows: rows["time"] < date)
