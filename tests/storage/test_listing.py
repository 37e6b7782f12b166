"""Local globs give what `glob.glob` gives, but leave no folder out in silence."""

import errno
import os

import pytest

from tests.hdf5.files import write
from torchdata_ext import ConcatHDF5Dataset


@pytest.mark.parametrize("pattern", ["*/*.h5", "**/*.h5"])
@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ENOENT])
def test_a_folder_that_cant_be_listed_is_named(tmp_path, monkeypatch, pattern, code):
    def scandir(path):
        if os.path.basename(path) in ("bad", "lost+found", ".snapshot"):
            raise OSError(code, os.strerror(code), path)
        return original(path)

    for name in ("good", "lost+found", ".snapshot"):
        (tmp_path / name).mkdir()
    write(tmp_path / "good/a.h5", x=[1])
    original = os.scandir
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        assert len(ConcatHDF5Dataset(tmp_path / pattern, "x")) == 1
        (tmp_path / "bad").mkdir()
        with pytest.raises(OSError, match="/bad"):
            ConcatHDF5Dataset(tmp_path / pattern, "x")


def test_a_link_that_leads_back_up_repeats_no_file(tmp_path):
    write(tmp_path / "a.h5", x=[1])
    (tmp_path / "current").symlink_to(".")
    with pytest.raises(OSError, match=r"leads back up.*current"):
        ConcatHDF5Dataset(tmp_path / "**/*.h5", "x")
    assert len(ConcatHDF5Dataset(tmp_path, "x")) == 1
