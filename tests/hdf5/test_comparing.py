"""The mistakes that a user makes in comparing values, to split a dataset."""

import datetime

import numpy as np
import pandas
import pytest

from tests.hdf5.files import write
from torchdata_ext import ConcatHDF5Dataset


def test_an_unread_column_is_not_compared_as_one_object(tmp_path):
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", fold=np.arange(4)), "fold")
    column = dataset.column("fold")
    with pytest.raises(TypeError, match=r"column\('fold'\)\[:\] == 1"):
        dataset.subset((column != 1) & (column[:] < 3))
    assert (column == np.int64(1)).tolist() == [False, True, False, False]
    assert column in {column} and column not in [None, dataset.column("fold")]


@pytest.mark.parametrize(
    "date",
    ["2020-03", np.datetime64("2020-03"), pandas.Timestamp("2020-03"), datetime.date(2020, 3, 1)],
)
def test_comparing_times_with_a_date_says_what_they_are(tmp_path, date):
    path = write(tmp_path / "a.h5", time=np.arange(4.0))
    with pytest.raises(TypeError, match="seconds since 1970"):
        ConcatHDF5Dataset(path, "time", where=lambda rows: rows["time"] < date)
