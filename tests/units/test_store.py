"""The store of indexes."""

import os
import time

import h5py
import numpy as np
import pytest

from tests.hdf5.test_stored_index import COMPOUND, ENUM, TEXT
from tests.storage.caching import fork_at_once
from torchdata_ext.hdf5.scan.indexing import SERIALIZER
from torchdata_ext.storage import dependencies, forking, store
from torchdata_ext.storage.entries import Draft


def test_where_the_store_is(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDATA_EXT_CACHE", str(tmp_path / "a"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert (
        store.store_for(True).folder == store.store_for("a").folder == str(tmp_path / "a/indexes")
    )
    monkeypatch.delenv("TORCHDATA_EXT_CACHE")
    assert store.store_for(True).folder == str(tmp_path / "torchdata_ext/indexes")
    assert store.store_for(False) is None
    for wrong in (None, 1, "", "s3://bucket"):
        with pytest.raises(TypeError, match="index_cache must be"):
            store.store_for(wrong)


def test_the_size_is_bounded_and_what_is_in_use_or_foreign_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 3_500_000)
    own = store.Store(str(tmp_path))

    def add(number, size=10**6):
        return own.add(f"{number:024}-{0:024}", Draft(number, {"x": np.zeros(size, np.uint8)}))

    (tmp_path / "notes.index").write_text("mine")
    (partial := tmp_path / f"{9:024}-{0:024}-{0:024}.index.x.partial").touch()
    os.utime(partial, (0, 0))
    mapped = add(0).arrays()
    for number in range(1, 6):
        os.utime(add(number).path, (number, time.time() + number))
    assert [own.open(name).meta for name in own.names("")] == [5, 4, 0] and not mapped["x"].any()
    assert add(6, 4 * 10**6) is None and len(own.names("")) == 3
    assert (tmp_path / "notes.index").exists() and not partial.exists()


def test_a_valid_entry_is_never_overwritten(tmp_path):
    own, draft = store.Store(str(tmp_path)), Draft(1, {"x": np.arange(9)})
    path = own.add(f"{0:024}-{0:024}", draft).path
    inode = os.stat(path).st_ino
    own._write(os.path.basename(path), draft)
    assert os.stat(path).st_ino == inode and len(os.listdir(tmp_path)) == 1


def test_source_that_changed_after_it_was_imported_names_nothing(monkeypatch):
    name = store.code_digest.__wrapped__
    monkeypatch.setattr(store, "_IMPORTED", time.time())
    assert name("storage") == name("storage")
    monkeypatch.setattr(store, "_IMPORTED", 0)
    assert name("storage") != name("storage")


def test_files_that_have_not_settled_never_match(tmp_path, monkeypatch):
    (path := tmp_path / "a").touch()
    assert (
        dependencies.signature(str(path), since=time.time_ns() - 10**10) == dependencies.UNSETTLED
    )
    assert (
        dependencies.signature(str(path), since=time.time_ns())
        == dependencies.signature(str(path))
        != dependencies.UNSETTLED
    )
    os.mkfifo(tmp_path / "pipe")
    assert not dependencies.Checker().holds(
        [("signature", str(tmp_path / "pipe"), dependencies.signature(str(tmp_path / "pipe")))]
    )


def test_forked_work_keeps_its_order_and_survives_a_death(monkeypatch):
    fork_at_once(monkeypatch)
    parent = os.getpid()

    def work(number):
        if number == 30 and os.getpid() != parent:
            os.kill(os.getpid(), 9)
        return 1 // (number - 50), number, os.getpid()

    _, numbers, pids = zip(*forking.map_in_processes(work, range(40)), strict=True)
    assert numbers == tuple(range(40)) and len(set(pids)) >= 3 and pids[30] == parent
    with pytest.raises(ZeroDivisionError):
        list(forking.map_in_processes(work, range(60)))


@pytest.mark.parametrize(
    "dtype", [ENUM, TEXT, COMPOUND, h5py.string_dtype("ascii", 4), h5py.ref_dtype, "(2,3)>f2", "V3"]
)
def test_types_keep_their_notes(dtype):
    again = SERIALIZER.decode(SERIALIZER.encode(dtype := np.dtype(dtype)))
    assert (again, again.metadata) == (dtype, dtype.metadata)
    assert all(again[name].metadata == dtype[name].metadata for name in dtype.names or ())
