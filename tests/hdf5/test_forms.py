"""Rows cut by offsets, members of compound types, bytes, and the ways to name files and groups."""

import pickle
import random

import h5py
import numpy as np
import pytest
import torch

from tests import internals
from tests.hdf5.files import THROUGH_H5PY, write
from tests.helpers import assert_same
from torchdata_ext import (
    BucketBatchSampler,
    Column,
    ConcatHDF5Dataset,
    DataError,
    DataLoader,
    PadCollate,
)

JPEG = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x80\xff\xd9"
STORAGE = [None, {"chunks": True}, {"compression": "gzip", "shuffle": True}, THROUGH_H5PY]


@pytest.mark.parametrize("seed", range(30))
def test_generated_ragged_rows(tmp_path, seed):
    rng, numbers, expected = random.Random(seed), np.random.default_rng(seed), []
    shape, select = rng.choice([(), (3,)]), rng.choice([None, np.s_[:2], np.s_[::-1]])
    for number in range(3):
        counts = numbers.integers(5, size=rng.choice([0, 1, 20]) if number else 9)
        hits = numbers.integers(99, size=(counts.sum(), *shape)).astype(
            rng.choice(["f4", ">f4", "i2"])
        )
        starts = np.cumsum([0, *counts]).astype(rng.choice(["i4", "u8"]))
        write(
            tmp_path / f"{number}.h5", rng.choice(STORAGE), hits=hits, starts=starts, label=counts
        )
        expected += [
            torch.tensor(hit[select or ()].astype("f4")) for hit in np.split(hits, starts[1:])[:-1]
        ]
    keys = {"hits": Column("hits", offsets="starts", select=select, dtype="f4"), "label": "label"}
    dataset = ConcatHDF5Dataset(tmp_path, keys, mmap=seed % 2 == 0)
    order = [rng.randrange(len(expected)) for _ in range(30)]
    assert_same(dataset[order]["hits"], [expected[k] for k in order])
    assert_same(dataset[-1]["hits"], expected[-1])
    assert (
        dataset.lengths("hits").tolist() == list(map(len, expected)) and dataset[:0]["hits"] == []
    )


def test_jagged_records_bucket_and_pad(tmp_path):
    hits = np.array([(k, -k, b"a") for k in range(6)], [("pt", "f4"), ("eta", "i2"), ("tag", "S1")])
    path = write(tmp_path / "a.h5", hits=hits, starts=[0, 1, 1, 4, 6])
    dataset = ConcatHDF5Dataset(
        path, {"hits": Column("hits", offsets="starts", fields=["eta", "pt"])}
    )
    batches = BucketBatchSampler(
        dataset.lengths("hits"), batch_size=2, num_buckets=1, shuffle=False
    )
    _, long = DataLoader(dataset, batch_sampler=batches, collate_fn=PadCollate(), num_workers=1)
    assert long["hits"].tolist() == [[[-4, 4], [-5, 5], [0, 0]], [[-1, 1], [-2, 2], [-3, 3]]]
    assert ConcatHDF5Dataset(path, Column("hits", offsets="starts"))[3]["tag"] == ["a", "a"]


def test_wrong_offsets(tmp_path):
    path = write(
        tmp_path / "a.h5",
        x=np.arange(6),
        starts=[0, 2, 5],
        long=[0, 7],
        real=[0.0, 6],
        falls=[0, 4, 2, 6],
    )
    with h5py.File(path, "a") as file:
        file["ends"], file["lengths"] = [2, 5, 6], [2, 3, 1]
    for name, message in (
        ("starts", r"a\.h5: 'starts' lacks the last offset, 6, .* n \+ 1 offsets"),
        ("ends", "'ends' lacks the first offset, 0, and begins at 2, so"),
        ("lengths", "lacks the first offset, .* and the last offset"),
        ("long", "only 6 rows"),
        ("real", r"n \+ 1 integers"),
        ("no", "no dataset"),
        ("falls", "rise"),
    ):
        with pytest.raises(DataError, match=message):
            ConcatHDF5Dataset(path, Column("x", offsets=name))[:]
    with pytest.raises(ValueError, match="make no window"):
        ConcatHDF5Dataset(path, Column("x", offsets="falls"), window=2)


@pytest.mark.parametrize("number", range(4))
def test_compound_rows_are_read_directly(tmp_path, number):
    dtype = np.dtype(
        [("n", ">i2"), ("name", "S3"), ("p", "f4", (2,)), ("ok", "?"), ("e", "f8")], align=True
    )
    table = np.array([(k, b"ab", [k / 2, -k], k % 2, k * 1.5) for k in range(50)], dtype)
    path = write(tmp_path / "a.h5", STORAGE[number], table=table)
    order, whole = [49, 3, 3, 20], ConcatHDF5Dataset(path, "table")
    assert internals.read_paths(whole) == {
        ("Contiguous", "PlainChunk", "Compressed", "H5pyChunk")[number]
    }
    assert (
        whole[order]["n"].tolist() == order
        and whole[7]["name"] == "ab"
        and whole[7]["p"].tolist() == [3.5, -7]
    )
    expected = np.column_stack([table["e"], table["p"], table["n"], table["ok"]])
    dataset = ConcatHDF5Dataset(path, Column("table", fields=["e", "p", "n", "ok"]))
    assert_same(dataset[order].numpy(), expected[order])
    assert_same(dataset.column(0)[5:9, [3, 1]], expected[5:9, [3, 1]])
    assert_same(
        ConcatHDF5Dataset(path, Column("table", fields=["p"], whole=True))[0].numpy(),
        table["p"].copy(),
    )
    assert ConcatHDF5Dataset(path, Column("table", fields=["n"], dtype="f4"), window=2)[
        4
    ].tolist() == [[4], [5]]
    for name, message in (("x", "no member 'x'. It has 'n', 'name'"), ("name", "is no number")):
        with pytest.raises(DataError, match=message):
            ConcatHDF5Dataset(path, Column("table", fields=[name]))


def test_members_are_found_by_name_in_each_file(tmp_path):
    write(tmp_path / "a.h5", t=np.array([(1, 2)], [("a", "i8"), ("b", "f4")]))
    write(tmp_path / "b.h5", t=np.array([(3, 4, 5)], [("c", "u1"), ("b", "f8"), ("a", "i2")]))
    with pytest.raises(DataError, match=r"'t' in .*a.h5 .* 'a' is int64, 'b' is float32, .*dtype="):
        ConcatHDF5Dataset(tmp_path, Column("t", fields=["a", "b"]))
    assert ConcatHDF5Dataset(tmp_path, Column("t", fields=["a", "b"], dtype="f4"))[:].tolist() == [
        [1, 2],
        [5, 4],
    ]


def test_bytes_however_they_were_stored(tmp_path):
    pictures, codes = [JPEG, JPEG[:7] + b"\xd9"], np.frombuffer(JPEG, "u1")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["opaque"], file["fixed"], file["rows"] = (
            np.array([np.void(JPEG + b"\0")] * 2),
            np.array(pictures),
            [codes] * 2,
        )
        arrays = file.create_dataset("arrays", (2,), h5py.vlen_dtype("u1"))
        arrays[0], arrays[1] = (np.frombuffer(one, "u1") for one in pictures)
        file["flat"], file["starts"] = np.frombuffer(b"".join(pictures), "u1"), [0, 14, 22]
        file["text"], file["scalar"], file["one"], file["real"] = (
            ["é", ""],
            np.void(JPEG),
            codes,
            [0.5, 1],
        )
        file.attrs["thumbnail"] = np.void(JPEG)
        # As PyTables stores strings. HDF5 would end these at the first zero byte.
        ended, compact = h5py.h5t.C_S1.copy(), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        ended.set_size(14), compact.set_layout(h5py.h5d.COMPACT)
        for name, plist in ((b"ended", None), (b"compact", compact)):
            made = h5py.h5d.create(file.id, name, ended, h5py.h5s.create_simple((2,)), plist)
            made.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array(pictures), ended)
    expected = dict.fromkeys(("fixed", "arrays", "ended", "compact"), pictures)
    expected |= {"opaque": [JPEG + b"\0"] * 2, "rows": [JPEG] * 2, "text": ["é".encode(), b""]}
    keys = {name: Column(name, dtype=bytes) for name in expected} | {
        "flat": Column("flat", offsets="starts", dtype=bytes)
    }
    keys |= {name: Column(name, whole=True, dtype=bytes) for name in ("scalar", "one")}
    keys["thumbnail"] = Column(".", attribute="thumbnail", dtype=bytes)
    expected |= {"flat": pictures, **dict.fromkeys(("scalar", "one", "thumbnail"), [JPEG] * 2)}
    dataset = pickle.loads(pickle.dumps(ConcatHDF5Dataset(tmp_path, keys)))
    assert_same(dataset[:], expected)
    assert_same(dataset[1], {name: values[1] for name, values in expected.items()})
    assert dataset.column("arrays")[1] == pictures[1] and dataset.lengths("fixed").tolist() == [
        14,
        8,
    ]
    a, b = (ConcatHDF5Dataset(tmp_path, keys["fixed"]) for _ in range(2))
    assert list(next(iter(DataLoader(a + b, 4, num_workers=1)))) == pictures * 2
    with pytest.raises(DataError, match="holds float64, but dtype=bytes"):
        ConcatHDF5Dataset(tmp_path, Column("real", dtype=bytes))
    with pytest.raises(DataError, match=r"no tensor form.*dtype=bytes"):
        ConcatHDF5Dataset(tmp_path, "opaque")


def test_a_dataset_for_each_picture(tmp_path):
    path = write(
        tmp_path / "a.h5", a=np.frombuffer(JPEG, "u1"), b=np.void(JPEG[:5]), c=np.bytes_(JPEG)
    )
    assert ConcatHDF5Dataset(path, Column(".", whole=True, dtype=bytes), groups="*")[:] == [
        JPEG,
        JPEG[:5],
        JPEG,
    ]


def test_a_listed_group_that_is_nowhere_is_refused(tmp_path):
    paths = [write(tmp_path / f"{k}.h5", **{f"demo_{k}/x": [k]}) for k in range(2)]
    assert len(ConcatHDF5Dataset(paths, "x", groups=["demo_0", "demo_1"])) == 2
    assert len(ConcatHDF5Dataset(paths, "x", groups=lambda file: {"demo_1"} & set(file))) == 1
    with pytest.raises(
        DataError, match=r"groups= names 'demo_9', which neither .* nor any other file has"
    ):
        ConcatHDF5Dataset(paths, "x", groups=["demo_*", "demo_9"])
    with pytest.raises(DataError, match=r"0\.h5 lacks 'demo_1'"):
        ConcatHDF5Dataset(paths, "x", groups=lambda file: ["demo_0", "demo_1"])


def test_folders_of_single_cell_files_and_open_handles(tmp_path):
    paths = [write(tmp_path / name, x=[1]) for name in ("a.h5ad", "b.loom")]
    assert len(ConcatHDF5Dataset(tmp_path, "x")) == len(ConcatHDF5Dataset(iter(paths), "x")) == 2
    with h5py.File(paths[0]) as file:
        for given in (file, [file], file["x"]):
            with pytest.raises(TypeError, match=r"takes the path of a file, such as '.*a\.h5ad'"):
                ConcatHDF5Dataset(given, "x")
    with pytest.raises(TypeError, match="takes the path"):
        ConcatHDF5Dataset(file, "x")


def test_members_that_no_type_holds_are_named_with_their_types(tmp_path):
    path = write(tmp_path / "a.h5", x=np.ones(3, [("id", "i8"), ("pt", "f4")]))
    with pytest.raises(DataError, match=r"'id' is int64, 'pt' is float32.*dtype=.float64"):
        ConcatHDF5Dataset(path, Column("x", fields=["id", "pt"]))
    assert ConcatHDF5Dataset(path, Column("x", fields=["id", "pt"], dtype="float64"))[
        0
    ].tolist() == [1, 1]
