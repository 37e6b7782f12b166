"""`dtype` may round a number, but never replaces it by another."""

import h5py
import numpy as np
import pytest

from tests.hdf5.files import write
from tests.helpers import assert_same
from torchdata_ext import Column, ConcatHDF5Dataset, DataError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        *(
            (256, "u1"),
            (np.int8(-1), "u1"),
            (np.uint64(2**63), "i8"),
            (70_000, "f2"),
            (np.uint16(65_535), "f2"),
        ),
        *(
            (256.0, "u1"),
            (-1.0, "u1"),
            (2.0**63, "i8"),
            (np.float32(2**31), "i4"),
            (np.inf, "i8"),
            (-np.inf, "i2"),
        ),
        *((np.nan, "i8"), (np.nan, "?"), (-7e4, "f2"), (1e39, "f4"), (1e39j, "c8")),
    ],
)
def test_a_value_that_the_type_lacks_is_an_error_that_names_its_file(tmp_path, value, dtype):
    values = np.ones((3, 2), np.asarray(value).dtype)
    write(tmp_path / "a.h5", x=values)
    values[1, 1] = value
    write(tmp_path / "b.h5", x=values)
    dataset, whole = (
        ConcatHDF5Dataset(tmp_path, Column("x", dtype=dtype, whole=one)) for one in (False, True)
    )
    assert dataset[[0, 3, 5]].numpy().all()
    for read in (
        lambda: dataset[4],
        lambda: dataset[[0, 4, 1]],
        lambda: dataset.column(0)[:, 1],
        lambda: whole[1],
    ):
        with pytest.raises(
            DataError, match=rf"'x' in .*b\.h5 has .*, which {np.dtype(dtype)} can't hold"
        ):
            read()


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        *(
            ([0, 255], "u1"),
            ([2**24 + 1], "f4"),
            ([2**53 + 1], "f8"),
            ([0, 2], "?"),
            ([0.0, 0.5], "?"),
        ),
        *(([-0.5, 255.9], "u1"), ([-(2.0**63)], "i8"), ([np.inf, np.nan, 65_504.1, 1e-30], "f2")),
    ],
)
def test_rounding_is_numpys(tmp_path, values, dtype):
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=values), Column("x", dtype=dtype))
    assert_same(dataset[:].numpy(), np.array(values).astype(dtype))


def test_members_attributes_flat_arrays_and_pads_are_checked_too(tmp_path):
    path = write(
        tmp_path / "a.h5", table=np.array([(1, 300.0)], "i2,f4"), flat=[1, 300], offsets=[0, 2]
    )
    with h5py.File(path, "a") as file:
        file.attrs["size"] = 300
    for key, options in (
        ("table", {"fields": ["f0", "f1"]}),
        (".", {"attribute": "size"}),
        ("flat", {"offsets": "offsets"}),
    ):
        with pytest.raises(DataError, match="the value 300"):
            ConcatHDF5Dataset(path, Column(key, dtype="u1", **options))[0]
    with pytest.raises(ValueError, match="pad=100000"):
        ConcatHDF5Dataset(path, Column("flat", dtype="f2", window=3, pad=100_000))


def test_integers_with_a_fill_value_stay_exact_and_where_can_drop_the_missing(tmp_path):
    with h5py.File(write(tmp_path / "a.h5", id=[2**60 + 1, -1, 7], label=[1, 2, -1]), "a") as file:
        file["id"].attrs["_FillValue"] = -1
    keys = {"id": Column("id", dtype="i8"), "label": Column("label", dtype="u1")}
    with pytest.raises(DataError, match=r"'id' in .* has a missing value"):
        ConcatHDF5Dataset(tmp_path, keys)[1]
    dataset = ConcatHDF5Dataset(
        tmp_path, keys, where=lambda rows: ~np.isnan(rows["id"]) & (rows["label"] >= 0)
    )
    assert [column.tolist() for column in dataset[:].values()] == [[2**60 + 1], [1]]
