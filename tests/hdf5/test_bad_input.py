import h5py
import numpy as np
import pytest

from tests.hdf5.files import shards, write
from torchdata_ext import ConcatHDF5Dataset, DataError


@pytest.mark.parametrize("name", ["absent.h5", "*.h5", ""])
def test_missing_files(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        ConcatHDF5Dataset(tmp_path / name, "x")


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n" * 200])
def test_not_hdf5(tmp_path, content):
    (tmp_path / "a.h5").write_bytes(content)
    with pytest.raises(DataError, match=r"a\.h5 is not an HDF5 file"):
        ConcatHDF5Dataset(tmp_path, "x")


def test_missing_key_lists_the_keys(tmp_path):
    shards(tmp_path)
    write(tmp_path / "3.h5", **{"group/images": [1], "y": [1]})
    with pytest.raises(DataError, match=r"3\.h5 has no dataset 'x'. It has 'group/images', 'y'"):
        ConcatHDF5Dataset(tmp_path, "x")
    with pytest.raises(DataError, match=r"'group' is not a dataset\. It holds 'images'"):
        ConcatHDF5Dataset(tmp_path / "3.h5", "group")


def test_unequal_columns(tmp_path):
    path = write(tmp_path / "a.h5", x=[1, 2, 3], y=[1, 2])
    with pytest.raises(DataError, match=r"a\.h5: 'x' has 3 rows, but 'y' has 2"):
        ConcatHDF5Dataset(path, ("x", "y"))
    with pytest.raises(DataError, match=r"x: 3 rows.*y: 2 rows.*keys="):
        ConcatHDF5Dataset(path)


def test_files_that_disagree(tmp_path):
    first = write(tmp_path / "a.h5", x=np.zeros((2, 3)), y=np.zeros(2, "i8"), z=np.zeros(2, "u1"))
    second = write(
        tmp_path / "b.h5", x=np.zeros((2, 4)), y=np.zeros(2, "f4"), z=np.full(2, -1, "i1")
    )
    with pytest.raises(DataError, match=r"a\.h5 has rows of shape \(3,\).*b\.h5 has \(4,\)"):
        ConcatHDF5Dataset([first, second], "x")
    with pytest.raises(DataError, match=r"a\.h5 holds int64.*b\.h5 holds float32"):
        ConcatHDF5Dataset([first, second], "y")
    assert ConcatHDF5Dataset([first, second], "z")[:].tolist() == [0, 0, -1, -1]


def test_file_still_open_for_writing_here(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1]
        with pytest.raises(DataError, match="Close it first"):
            ConcatHDF5Dataset(tmp_path, "x")


def test_inputs_are_left_as_they_were(tmp_path):
    paths, _, _ = shards(tmp_path, mixed=True)
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths]
    ConcatHDF5Dataset(paths, "x")[:].zero_()
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in paths] == before
