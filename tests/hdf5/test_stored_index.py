"""Every open here is compared with one that uses no store, in its samples, sources and warnings."""

import h5py
import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import THROUGH_H5PY, write
from tests.helpers import run_python
from tests.storage.caching import fork_at_once, opener, rewrite_unnoticeably  # noqa: F401
from torchdata_ext import Column, DataError
from torchdata_ext import ConcatHDF5Dataset as Dataset

# ruff: noqa: F811

ENUM, TEXT = h5py.enum_dtype({"a": 0, "b": 1}, "i1"), h5py.string_dtype()
COMPOUND = np.dtype(
    {"names": ["a", "s", "v"], "formats": [">i2", TEXT, ("f4", (2,))], "offsets": [0, 8, 24]}
)


def everything(path, seed):
    """Write groups with every kind of column, and return the keys."""
    with h5py.File(path, "w") as file:
        for group in map(file.create_group, ["é", "g2", "g10"][: 1 + seed % 3]):
            group.create_dataset(
                "x", data=np.arange(6).reshape(3, 2) + seed, compression=[None, 1][seed % 2]
            )
            group.create_dataset("fill", (3,), "f4", chunks=(1,), fillvalue=seed)
            group.create_dataset("text", data=["a", "bb", str(seed)], dtype=TEXT)
            group.create_dataset("ragged", (3,), h5py.vlen_dtype("i2"))[0] = [seed, 2]
            group["enum"], group["fixed"] = np.array([0, 1, 0], ENUM), np.array([b"a", b"b", b"cc"])
            group["compound"] = np.array([(seed, "s", (1, 2))] * 3, COMPOUND)
            group["whole"], group["flat"], group["starts"] = (
                np.ones(1 + seed),
                np.arange(9),
                [0, 1, 3 + seed % 5, 9],
            )
            group["packed"] = np.arange(3, dtype="i2")
            group["packed"].attrs.update(
                scale_factor=np.float32(0.1 + seed), _FillValue=np.int16(1)
            )
            group["kind/codes"], group["kind/categories"] = [0, 1, 0], ["a", f"b{seed}"]
            group["csr/data"], group["csr/indices"], group["csr/indptr"] = (
                [1.0, seed],
                [0, 3],
                [0, 1, 1, 2],
            )
            group["csr"].attrs.update({"shape": (3, 4), "encoding-type": "csr_matrix"})
            group.attrs.update(
                name=f"n{seed}", number=np.float32(seed), words=["a", "b"], raw=np.bytes_(b"r")
            )
    keys = {
        name: name
        for name in ("x", "fill", "text", "ragged", "enum", "fixed", "compound", "csr", "packed")
    }
    keys |= {name: Column(".", attribute=name) for name in ("name", "number", "words", "raw")}
    keys |= {
        "whole": Column("whole", whole=True, ragged=True),
        "flat": Column("flat", offsets="starts"),
    }
    return keys | {
        "kind": "kind",
        "raw numbers": Column("packed", decode=False),
        "id": Column.SOURCE,
    }


def test_every_kind_of_column_with_files_added_changed_and_removed(tmp_path, opener):
    for seed in (1, 2, 3):
        keys = everything(tmp_path / f"{seed}.h5", seed)
    write(tmp_path / "empty.h5")
    options = {"groups": ["é", "g*"]}
    opener.twice(Dataset, tmp_path, keys, **options)
    everything(tmp_path / "0.h5", 4)
    everything(tmp_path / "2.h5", 5)
    opener(Dataset, tmp_path, keys, **options)
    assert opener.scanned == ["0.h5", "2.h5"]
    (tmp_path / "1.h5").unlink()
    opener(Dataset, tmp_path, keys, **options)
    assert opener.scanned == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_parallel_scans_give_the_same(tmp_path, opener, monkeypatch):
    for seed in range(5):
        keys = everything(tmp_path / f"{seed}.h5", seed)
    Dataset(tmp_path, keys, groups="*", index_cache=opener.folder)
    (stored,) = opener.entries()
    stored.unlink()
    fork_at_once(monkeypatch)
    opener(Dataset, tmp_path, keys, groups="*")
    assert opener.scanned == ["0.h5"] and stored.exists()  # An entry is named after its content.
    dataset = Dataset(tmp_path, "fill", groups="*", index_cache=False)
    internals.list_chunks(dataset)
    assert dataset[::3].tolist() == [0, 1, 1, 2, 2, 2, 3, 4, 4]
    (tmp_path / "3.h5").write_bytes(b"no")
    with pytest.raises(DataError, match=r"3\.h5 is not an HDF5 file"):
        Dataset(tmp_path, keys, groups="*", index_cache=opener.folder)


def test_options(tmp_path, opener):
    path = write(
        tmp_path / "a.h5", x=np.arange(12).reshape(3, 4), y=np.array([b"a\0b"] * 3), **{"g/x": [5]}
    )
    for keys in (
        "x",
        "y",
        Column("x", axis=1),
        Column("x", whole=True),
        Column("y", dtype=bytes),
        ("y", "x"),
    ):
        opener.twice(Dataset, path, keys)
    opener.twice(Dataset, path, "x", groups="g")
    opener(
        Dataset,
        path,
        Column("x", dtype="f4", select=1),
        window=2,
        where=lambda rows: rows["y"] != "",
    )
    assert opener.scanned == []


def test_a_change_that_keeps_the_size_and_time(tmp_path, opener):
    path = write(tmp_path / "a.h5", left=[1], rite=[2])
    with h5py.File(path, "a") as file:
        file.attrs["n"] = np.bytes_(b"before")
    opener.twice(Dataset, path, Column(".", attribute="n"))
    rewrite_unnoticeably(path, b"before", b"after!")
    assert opener.twice(Dataset, path, Column(".", attribute="n"))[0] == "after!"


def test_functions_run_at_every_open(tmp_path, opener):
    path = write(tmp_path / "a.h5", **{"a/x": [1], "b/x": [2]})
    others = [write(tmp_path / f"{k}.h5", **{"a/x": [k]}) for k in (3, 4)]
    for name, value in (("a", 1), ("b", 2)):
        assert opener.twice(Dataset, path, "x", groups=lambda _, name=name: [name])[0] == value
    for other in others:
        assert opener.twice(Dataset, path, Column("a/x", file=lambda _, other=other: other))[
            0
        ] == int(other.stem)
    write(other, pad=np.ones(99), **{"a/x": [5, 6]})
    assert opener.twice(Dataset, path, Column("a/x", file=lambda _: other))[1] == 6


def link(path, name, target, inner):
    with h5py.File(path, "a") as file:
        file[name] = h5py.ExternalLink(target, inner)
    return path


@pytest.mark.parametrize("key", ["soft/x", Column("soft/x", attribute="n"), "x"])
def test_each_file_in_a_chain_of_links(tmp_path, opener, key):
    def target(name, value):
        with h5py.File(write(tmp_path / name, **{"g/x": [value] * value}), "a") as file:
            file["g/x"].attrs["n"] = value

    main, options = (
        link(tmp_path / "main.h5", "far", "middle.h5", "/g"),
        {"groups": "s*"} if key == "x" else {},
    )
    with h5py.File(main, "a") as file:
        file["soft"] = h5py.SoftLink("far")
    link(tmp_path / "middle.h5", "g", "a.h5", "/g")
    for value in (1, 2):
        target("a.h5", value)
        assert opener.twice(Dataset, main, key, **options)[-1] == value
    target("b.h5", 3)
    (tmp_path / "middle.h5").unlink()
    link(tmp_path / "middle.h5", "g", "b.h5", "/g")
    assert opener.twice(Dataset, main, key, **options)[-1] == 3


def virtual(path, source):
    layout = h5py.VirtualLayout((1,), "i8")
    layout[:] = h5py.VirtualSource(source, "x", (1,))
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("x", layout)
    return path


@pytest.mark.parametrize("make", [virtual, lambda path, source: link(path, "x", source, "/x")])
def test_where_a_linked_or_virtual_source_is_found(tmp_path, opener, monkeypatch, make):
    main = make(tmp_path / "main.h5", "source.h5")
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        write(folder / "source.h5", x=[value])
        monkeypatch.chdir(folder)
        assert opener.twice(Dataset, main, "x")[0] == value
    write(tmp_path / "source.h5", x=[3])
    assert opener.twice(Dataset, main, "x")[0] == 3
    write(tmp_path / "source.h5", y=[3])
    with pytest.raises(DataError, match="source.h5"):  # noqa: RUF043
        Dataset(main, "x", index_cache=opener.folder)


def test_raw_storage_in_another_file(tmp_path, opener, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2,), "u1", external=[("raw", 0, 2)])
    (tmp_path / "raw").write_bytes(b"\1\2")
    monkeypatch.chdir(tmp_path)
    assert opener.twice(Dataset, tmp_path / "a.h5", "x")[1] == 2
    for change in (
        lambda: monkeypatch.chdir(tmp_path.parent),
        lambda: (tmp_path / "raw").write_bytes(b"\1"),
    ):
        monkeypatch.chdir(tmp_path)
        change()
        with pytest.raises(DataError, match="missing or too short"):
            Dataset(tmp_path / "a.h5", "x", index_cache=opener.folder)


def test_a_second_open_loads_the_plugin_of_a_virtual_source(tmp_path, opener):
    write(tmp_path / "source.h5", THROUGH_H5PY, x=[7])
    opener.twice(Dataset, main := virtual(tmp_path / "main.h5", "source.h5"), "x")
    code = f"""
        from torchdata_ext import ConcatHDF5Dataset
        from tests import internals
        internals.replace(None, scan_file=None)
        assert ConcatHDF5Dataset({str(main)!r}, "x", index_cache={str(opener.folder)!r})[0] == 7
    """
    run_python(code, tmp_path)


def test_a_file_that_this_process_is_writing(tmp_path, opener):
    opener.twice(Dataset, path := write(tmp_path / "a.h5", x=[1]), "x")
    with h5py.File(path, "r+"), pytest.raises(DataError, match="open for writing"):
        Dataset(path, "x", index_cache=opener.folder)


def test_chunk_lists(tmp_path, opener, monkeypatch):
    def read(list_first):
        listed.clear()
        dataset = Dataset(tmp_path, "x", index_cache=opener.folder)
        if list_first:
            internals.list_chunks(dataset)
        return dataset[:].tolist(), [call.arguments[1] for call in listed]

    listed = internals.spy(monkeypatch, "list_chunks")
    for k in (1, 2):
        write(tmp_path / f"{k}.h5", {"chunks": (2,), "compression": 1}, x=[k] * 3)
    assert read(True) == ([1, 1, 1, 2, 2, 2], [0, 1])
    assert read(True) == read(False) == ([1, 1, 1, 2, 2, 2], [])
    with h5py.File(tmp_path / "0.h5", "w") as file:
        file.create_dataset("x", (3,), "i8", chunks=(2,), compression=1)[2] = 9
    assert read(True) == ([0, 0, 9, 1, 1, 1, 2, 2, 2], [0])
    write(tmp_path / "2.h5", {"chunks": (2,), "compression": 1}, pad=np.arange(99), x=[4] * 3)
    # Listing while reading ends in a stored list too.
    assert read(False)[0] == [0, 0, 9, 1, 1, 1, 4, 4, 4]
    assert read(False) == ([0, 0, 9, 1, 1, 1, 4, 4, 4], [])


def test_sources_act_as_a_list(tmp_path):
    paths = [
        write(tmp_path / f"{k}.h5", **{f"{name}/x": [1] for name in names})
        for k, names in enumerate(["aé", "", "b"])
    ]
    dataset = Dataset(paths, "x", groups="*")
    expected = [(str(paths[0]), "a"), (str(paths[0]), "é"), (str(paths[2]), "b")]
    assert list(dataset.sources) == expected
    assert dataset.sources[np.int64(-1)] == dataset.sources[torch.tensor(2)]
    assert dataset.sources[1:] == expected[1:]
