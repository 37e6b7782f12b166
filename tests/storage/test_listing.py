"""Local globs give what `glob.glob` gives, but leave no folder out in silence."""

import errno
import glob
import os
import random

import pytest

from tests.hdf5.files import write
from torchdata_ext import ConcatHDF5Dataset
from torchdata_ext.storage.anywhere import find_files


@pytest.mark.parametrize("seed", range(12))
def test_any_glob_agrees_with_the_standard_library(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for _ in range(60):
        folder = tmp_path.joinpath(*rng.choices(["a", "ab", ".a", "c.h5"], k=rng.randrange(4)))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / rng.choice(["a.h5", "b.h5", ".b.h5", "[b]"])).touch()
    (tmp_path / "link").symlink_to("a"), (tmp_path / "broken.h5").symlink_to("absent")
    monkeypatch.chdir(tmp_path)
    for _ in range(60):
        folders = rng.choices(["*", "**", "a", "a*", ".*", ".a", "?", "a**", "absent"], k=rng.randrange(3))
        last = rng.choice(["*.h5", "*", "**", "[ab].h5", ".*", "[[]b]", "a.h5" if "*" in folders else "?.h5"])
        pattern = rng.choice(["", "./", f"{tmp_path}/", "a/../"]) + "/".join([*folders, last])
        found = glob.glob(pattern, recursive=True)
        expected = sorted({os.path.join(tmp_path, path) for path in found if not os.path.isdir(path)})
        if expected := [path for path in expected if os.path.lexists(path)]:
            assert sorted(find_files(pattern, bool, "files")) == expected, pattern
        else:
            with pytest.raises(FileNotFoundError):
                find_files(pattern, bool, "files")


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
