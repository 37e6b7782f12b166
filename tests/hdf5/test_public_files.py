"""Files that other software wrote read as h5py reads them."""

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest
import torch

from tests.hdf5.files import dataset_names
from tests.helpers import SHARED, needs_shared
from torchdata_ext import Column, ConcatHDF5Dataset, DataError

pytestmark = needs_shared


def check(got, expected, where):
    if isinstance(got, dict):
        assert tuple(got) == expected.dtype.names, where
        for name, value in got.items():
            check(value, expected[name], where)
    elif isinstance(got, torch.Tensor):
        assert got.numpy().dtype == expected.dtype.newbyteorder("="), where
        np.testing.assert_array_equal(got.numpy(), expected, err_msg=where)
    elif isinstance(got, list):
        for pair in zip(got, expected, strict=True):
            check(*pair, where)
    else:
        assert got == expected.decode(errors="surrogateescape"), where


@pytest.mark.parametrize(
    "path", sorted((SHARED / "public/hdf5").glob("*/*")), ids=lambda path: path.name
)
def test_every_dataset(path):
    try:
        file = h5py.File(path)
    except OSError:
        with pytest.raises(DataError, match="marked as open for writing"):
            ConcatHDF5Dataset(path)
        return
    with file:
        for name in dataset_names(file):
            try:
                expected = file[name][...]
            except (OSError, KeyError):
                expected = None
            if (
                not isinstance(expected, np.ndarray)
                or h5py.check_ref_dtype(expected.dtype)
                or expected.dtype == "f16"
            ):
                with pytest.raises(DataError, match=path.name):
                    ConcatHDF5Dataset(path, Column(name, whole=True))[0]
                continue
            decode = path.suffix != ".nc"  # Any other file gives the stored numbers by default.
            check(
                ConcatHDF5Dataset(path, Column(name, whole=True, decode=decode))[0],
                expected[()],
                name,
            )
            if file[name].shape and len(expected):
                dataset = ConcatHDF5Dataset(path, Column(name, decode=decode))
                check(dataset[::-1], expected[::-1], name)
                check(dataset[-1], expected[-1], name)
