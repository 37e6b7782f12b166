"""Local files as byte sources."""

import os

import pytest

from torchdata_ext import DataError
from torchdata_ext.storage import local


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(100)))
    return str(tmp_path / "a")


@pytest.mark.parametrize("system", ["preadv", "short reads", "no preadv"])
def test_ranges_are_filled_or_refused(path, system, monkeypatch):
    preadv = os.preadv
    if system == "short reads":
        monkeypatch.setattr(
            os, "preadv", lambda fd, buffers, offset: preadv(fd, [buffers[0][:2]], offset)
        )
    monkeypatch.setattr(local, "_HAS_PREADV", system != "no preadv")
    source, out = local.Stamp.of(path).open(), memoryview(bytearray(7))
    source.read_ranges([(95, out[:5]), (50, out[5:5]), (1, out[5:])])
    assert (list(out), source.size, source.read(98, 2)) == ([95, 96, 97, 98, 99, 1, 2], 100, b"bc")
    for read in (lambda: source.read_ranges([(96, out)]), lambda: source.read(96, 7)):
        with pytest.raises(DataError, match="no byte 100"):
            read()


def test_identity_follows_the_contents(path):
    before, stamp = local.LocalFile(path).identity, local.Stamp.of(path)
    assert stamp.open().identity == before
    os.truncate(path, 10)
    assert local.LocalFile(path).identity != before
    with pytest.raises(DataError, match="truncated from 100 to 10"):
        stamp.open()


def test_no_read_is_larger_than_macos_allows(path, monkeypatch):
    sizes, preadv, pread = [], os.preadv, os.pread
    monkeypatch.setattr(local, "_MOST_AT_ONCE", 30)
    monkeypatch.setattr(
        os, "preadv", lambda fd, out, offset: sizes.append(len(out[0])) or preadv(fd, out, offset)
    )
    monkeypatch.setattr(
        os, "pread", lambda fd, size, offset: sizes.append(size) or pread(fd, size, offset)
    )
    source, out = local.LocalFile(path), memoryview(bytearray(99))
    source.read_ranges([(1, out)])
    assert out == source.read(1, 99) == bytes(range(1, 100)) and max(sizes) == 30
