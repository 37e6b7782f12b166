"""Chunks that we decode ourselves equal those that HDF5's filters decode, and whatever is decoded
is cached.
"""

import random
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import hdf5plugin
import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import THROUGH_H5PY, write
from tests.helpers import assert_same
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader

CODECS = {
    "blosc": lambda rng: hdf5plugin.Blosc(
        rng.choice(["blosclz", "lz4", "zlib", "zstd"]), 5, rng.randrange(3)
    ),
    "blosc2": lambda rng: hdf5plugin.Blosc2(
        rng.choice(["blosclz", "lz4", "zstd"]), rng.choice([0, 5]), rng.randrange(3)
    ),
    "lz4": lambda rng: hdf5plugin.LZ4(rng.choice([0, 1000])),
    "bitshuffle": lambda rng: hdf5plugin.Bitshuffle(
        rng.choice([0, 64]), rng.choice(["none", "lz4", "zstd"])
    ),
    "gzip": lambda rng: {"compression": "gzip"},
    "none": lambda rng: {"fletcher32": True},
}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", CODECS)
def test_generated_chunks(tmp_path, monkeypatch, name, seed):
    rng = random.Random(f"{name}{seed}")
    chunks = rng.choice([(997,), (1, 333), (13, 7, 5), (30, 70, 101)])
    shape, dtype = (2 * chunks[0], *chunks[1:]), rng.choice(["u1", "i2", ">i4", "f8"])
    values = np.random.default_rng(seed).integers(1, rng.choice([3, 256]), size=shape).astype(dtype)
    options = {"shuffle": rng.random() < 0.3, "fletcher32": rng.random() < 0.3, **CODECS[name](rng)}
    dataset = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", {"chunks": chunks, **options}, x=values), "x"
    )
    asked = internals.spy(monkeypatch, "decode_through_h5py")
    values = values.astype(values.dtype.newbyteorder("="))
    assert_same(dataset[:].numpy(), values)
    assert_same(dataset.column(0)[..., 1::2], values[..., 1::2])
    assert internals.read_paths(dataset) == {"Compressed"} and not asked


@pytest.mark.parametrize(
    ("name", "kilobytes", "threads"),
    [("gzip", 16, 1), ("gzip", 32, 2), ("lz4", 64, 1), ("lz4", 512, 2)],
)
def test_only_chunks_that_take_a_while_are_decoded_on_threads(
    tmp_path, monkeypatch, name, kilobytes, threads
):
    values = np.random.default_rng(0).integers(
        9, size=(2048 // kilobytes, kilobytes << 10), dtype="u1"
    )
    options = {"chunks": (1, kilobytes << 10), **CODECS[name](random.Random(0))}
    dataset = ConcatHDF5Dataset(write(tmp_path / "a.h5", options, x=values), "x", cache_bytes=0)
    internals.replace(monkeypatch, decode_threads=lambda: 2)
    runs = internals.spy(monkeypatch, "decode_on_threads")
    assert_same(dataset[:].numpy(), values)
    assert [len(run.arguments[1]) for run in runs] == [threads]


SMALL_CODECS = {
    **CODECS,
    "lzf": lambda rng: {"compression": "lzf"},
    "zstd": lambda rng: hdf5plugin.Zstd(),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", SMALL_CODECS)
def test_small_chunks_are_decoded_and_damage_is_named(tmp_path, name, seed):
    rng, paths = random.Random(f"{name}{seed}"), [tmp_path / "a.h5", tmp_path / "b.h5"]
    options = {
        "shuffle": rng.random() < 0.4,
        "fletcher32": rng.random() < 0.3,
        **SMALL_CODECS[name](rng),
    }
    chunks, dtype = (
        rng.choice([(1, 64), (1, 64), (1, 40), (3, 64), (2, 16)]),
        rng.choice(["u1", ">i2", "f4"]),
    )
    for path in paths:
        with h5py.File(path, "w") as file:
            x = file.create_dataset("x", (100, 64), dtype, chunks=chunks, fillvalue=5, **options)
            # Out of order, with gaps, and not all compressible.
            for row in rng.sample(range(100), 95):
                x[row] = np.frombuffer(rng.randbytes(64), "u1") % rng.choice([2, 255]) + 1
    expected = np.concatenate([h5py.File(path)["x"][:] for path in paths]).astype(dtype.lstrip(">"))
    cache_bytes = rng.choice([0, 5000, 1 << 20])
    rows, patches = (
        ConcatHDF5Dataset(paths, "x", window=one, cache_bytes=cache_bytes)
        for one in (None, (20, 63))
    )
    order = rng.choices(range(200), k=90)
    assert_same([rows[order].numpy(), rows[5:95].numpy()], [expected[order], expected[5:95]])
    assert_same(patches[[1, 162]].numpy(), np.stack([expected[:20, 1:], expected[100:120, :63]]))
    with h5py.File(paths[1], "a") as file:
        x = file["x"].id
        corner = x.get_chunk_info(20).chunk_offset
        mask, stored = x.read_direct_chunk(corner)
        x.write_direct_chunk(corner, stored[: len(stored) // 2], mask)
    with pytest.raises(DataError, match=r"b\.h5: 'x' .*damaged"):
        ConcatHDF5Dataset(paths, "x")[:]


def test_a_cache_grows_as_it_fills(tmp_path):
    values = np.arange(250, dtype="u1").repeat(1 << 16).reshape(250, -1)
    path = write(tmp_path / "a.h5", {"chunks": (2, 1 << 16), **hdf5plugin.LZ4()}, x=values)
    ConcatHDF5Dataset(path, "x")[0]  # For the imports.
    column = ConcatHDF5Dataset(path, "x", cache_bytes=8 << 20).column(0)
    tracemalloc.start()
    for rows, least, most in ((2, 0, 0.5), (30, 2, 3), (250, 8, 9)):
        assert [column[row][7] for row in range(rows)] == list(range(rows))
        assert least < tracemalloc.get_traced_memory()[0] / 2**20 < most
    tracemalloc.stop()


def test_blosc2_notes_zeros_in_a_way_that_h5py_has_to_read(tmp_path):
    values = np.arange(4000.0).reshape(4, 1000) * [[1], [0], [1], [0]]
    path = write(tmp_path / "a.h5", {"chunks": (1, 1000), **hdf5plugin.Blosc2()}, x=values)
    assert_same(ConcatHDF5Dataset(path, "x")[:].numpy(), values)


@pytest.mark.parametrize("name", CODECS)
def test_chunks_that_are_cut_short_or_too_small(tmp_path, name):
    options, values = (
        dict(CODECS[name](random.Random(1))),
        np.random.default_rng(0).integers(9, size=(9, 400)),
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        small = file.create_dataset("small", data=values[:1, :200], chunks=(1, 200), **options)
        x = file.create_dataset("x", data=values, chunks=(1, 400), **options)
        good = x.id.read_direct_chunk((0, 0))[1]
        wrong = [good[:3], good[:20], good[: len(good) // 2], small.id.read_direct_chunk((0, 0))[1]]
        for row, chunk in enumerate(wrong, 1):
            x.id.write_direct_chunk((row, 0), chunk)
    dataset = ConcatHDF5Dataset(tmp_path, "x")
    for row in range(1, 5):
        with pytest.raises(DataError, match=r"a\.h5: 'x' .*damaged"):
            dataset[row]
    assert_same(dataset[5:].numpy(), values[5:])


@pytest.mark.parametrize(
    "steps", ["checksum, shuffle, gzip", "shuffle, checksum, gzip", "checksum, shuffle"]
)
def test_a_checksum_before_other_filters_is_checked(tmp_path, steps):
    plist, values = h5py.h5p.create(h5py.h5p.DATASET_CREATE), np.arange(60.0).reshape(2, 30)
    plist.set_chunk((1, 30))
    for step in steps.split(", "):
        {
            "checksum": plist.set_fletcher32,
            "shuffle": plist.set_shuffle,
            "gzip": lambda: plist.set_deflate(1),
        }[step]()
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = h5py.h5d.create(
            file.id, b"x", h5py.h5t.IEEE_F64LE, h5py.h5s.create_simple((2, 30)), plist
        )
        x.write(h5py.h5s.ALL, h5py.h5s.ALL, values)
        chunk = x.read_direct_chunk((1, 0))[1]
        chunk = zlib.decompress(chunk) if "gzip" in steps else chunk
        chunk = b"\x01" + chunk[1:]
        x.write_direct_chunk((1, 0), zlib.compress(chunk) if "gzip" in steps else chunk)
    dataset = ConcatHDF5Dataset(tmp_path, "x")
    assert_same(dataset[0].numpy(), values[0])
    with pytest.raises(DataError, match="checksum is wrong"):
        dataset[1]


@pytest.mark.parametrize("key", ["x", Column("x", select=np.s_[1::2])])
def test_chunks_that_h5py_decodes_are_cached(tmp_path, monkeypatch, key):
    path = write(tmp_path / "a.h5", {"chunks": (50, 8), **THROUGH_H5PY}, x=np.zeros((5000, 8)))
    dataset, calls, read = (
        ConcatHDF5Dataset(path, key, cache_bytes=64_000),
        [],
        h5py.Dataset.__getitem__,
    )
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda *arguments: calls.append(1) or read(*arguments)
    )
    assert (
        sum(
            map(
                len,
                DataLoader(dataset, batch_sampler=BlockShuffleSampler(dataset, 32, num_workers=0)),
            )
        )
        == 5000
    )
    assert len(calls) < 110


def test_text_of_variable_length_gets_the_cache_of_hdf5(tmp_path):
    dataset = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", {"compression": 1}, x=["a", "b"]), "x", cache_bytes=77 << 20
    )
    assert dataset[1] == "b"
    assert internals.hdf5_cache_bytes(dataset, "x") == 77 << 20


def test_rows_that_are_chunks_are_kept_only_if_all_fit_and_they_come_again(tmp_path, monkeypatch):
    x = torch.rand(20, 100)
    path = write(tmp_path / "a.h5", {"chunks": (1, 100), "compression": 1}, x=x)
    calls = internals.spy(monkeypatch, "decode_bands")
    for options, expected in (
        ({}, 40),
        ({"cache_bytes": 7000}, 80),
        ({"cache_bytes": 0, "window": 5}, 80),
    ):
        dataset = ConcatHDF5Dataset(path, "x", **options)
        calls.clear()
        for _ in range(4):
            assert_same(dataset[:], x.unfold(0, 5, 1).mT if "window" in options else x)
        assert sum(len(call.arguments[1]) for call in calls) == expected


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("window", [None, (1, 8)])
def test_many_threads_share_a_small_cache(tmp_path, window):
    x = torch.rand(400, 8)
    path = write(tmp_path / "a.h5", {"chunks": (10, 4), "compression": 1}, x=x)
    dataset, batches = (
        ConcatHDF5Dataset(path, "x", window=window, cache_bytes=1500),
        torch.randint(400, (200, 5)),
    )
    with ThreadPoolExecutor(6) as pool:
        assert_same(
            torch.stack(list(pool.map(dataset.__getitem__, batches))).reshape(200, 5, 8), x[batches]
        )


def test_a_block_of_bitshuffle_that_compresses_to_its_own_size(tmp_path):
    values = np.random.default_rng(0).integers(256, size=(400, 133), dtype="u1")
    for number, row in enumerate(values):  # A run of zeros among the lowest bits, of every length.
        row[: number % 128] &= 0xFE
    path = write(
        tmp_path / "a.h5", {"chunks": (1, 133), **hdf5plugin.Bitshuffle(cname="lz4")}, x=values
    )
    with h5py.File(path) as file:
        assert 12 + 4 + 128 + 5 in {file["x"].id.get_chunk_info(k).size for k in range(400)}
    assert_same(ConcatHDF5Dataset(path, "x")[:].numpy(), values)


def test_large_rows_through_h5py(tmp_path):
    values = np.random.default_rng(0).integers(99, size=(9, 40_000)).astype(">f4")
    dataset = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", {"external": [(tmp_path / "raw", 0, values.nbytes)]}, x=values),
        "x",
    )
    for index in (3, [8, 0, 8, 4], slice(2, 7)):
        assert_same(dataset[index].numpy(), values[index].astype("f4"))


@pytest.mark.parametrize("options", [{"compression": 1, "shuffle": True}, {"scaleoffset": 0}])
@pytest.mark.parametrize("dtype", ["<i4", ">i2"])
def test_whole_datasets_are_decoded_as_rows_are(tmp_path, monkeypatch, options, dtype):
    internals.replace(monkeypatch, list_whole_from=1)
    each = [np.random.default_rng(k).integers(99, size=(700, 101, 2)).astype(dtype) for k in (0, 1)]
    with h5py.File(tmp_path / "b.h5", "w") as other, h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("0/x", data=each[0], chunks=(64, 32, 2), **options)
        sparse = other.create_dataset("y", each[1].shape, dtype, chunks=(9, 101, 1), **options)
        sparse[:650], each[1][650:] = each[1][:650], 0
        file["1/x"] = h5py.ExternalLink("b.h5", "y")
    dataset = ConcatHDF5Dataset(tmp_path / "a.h5", Column("x", whole=True), groups="*")
    decoded = internals.spy(monkeypatch, "decode_patch_chunks")
    expected = np.stack(each).astype(dtype[1:])
    assert_same(dataset[[1, 0, 1]].numpy(), expected[[1, 0, 1]])
    assert_same(dataset.column(0)[:, 5::7, [3, 4, 90]], expected[:, 5::7, [3, 4, 90]])
    assert bool(decoded) == ("compression" in options)


SMALL_CHUNK_FILTERS = {
    "gzip": {"compression": 1, "shuffle": True},
    "lzf": {"compression": "lzf"},
    "checksum": {"fletcher32": True},
    "lz4": dict(hdf5plugin.LZ4()),
    "zstd": dict(hdf5plugin.Zstd()),
    "blosc": dict(hdf5plugin.Blosc()),
    "bitshuffle": dict(hdf5plugin.Bitshuffle()),
    "bitshuffle in blocks": dict(hdf5plugin.Bitshuffle(nelems=16)),
}


@pytest.mark.parametrize("name", SMALL_CHUNK_FILTERS)
def test_many_small_chunks_are_read_together_and_a_damaged_one_is_named(tmp_path, name):
    values = np.random.default_rng(0).integers(4, size=(90, 64)).astype("i4")
    values[7] = np.random.default_rng(1).integers(1 << 31, size=64)  # Some filters skip it.
    values[80:] = 0
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", (90, 64), "i4", chunks=(1, 64), **SMALL_CHUNK_FILTERS[name])
        x[:80] = values[:80]
    order = np.random.default_rng(2).permutation(90)
    rows = ConcatHDF5Dataset(path, "x", cache_bytes=0)
    assert_same([rows[:].numpy(), rows[order].numpy()], [values, values[order]])
    patches = ConcatHDF5Dataset(path, "x", window=(2, 32), stride=(2, 32))
    assert_same(patches[::2].numpy(), values[:, :32].reshape(45, 2, 32))
    with h5py.File(path, "r+") as file:
        file["x"].id.write_direct_chunk((41, 0), file["x"].id.read_direct_chunk((41, 0))[1][:-9])
    with pytest.raises(DataError, match="damaged chunk at row 41"):
        ConcatHDF5Dataset(path, "x")[:]
