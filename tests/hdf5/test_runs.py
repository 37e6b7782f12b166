"""Slices and single rows, which have shortcuts of their own, equal h5py's and notice a changed
file.
"""

import os
import pickle
import random

import h5py
import numpy as np
import pytest

from tests import internals
from tests.hdf5.files import THROUGH_H5PY
from tests.helpers import assert_same
from torchdata_ext import Column, ConcatHDF5Dataset, DataError

CHUNKED = {"chunks": {}, "gzip": {"compression": 1, "shuffle": True}, "lzf": {"compression": "lzf"}}
CHUNKED["bzip2"] = THROUGH_H5PY
KINDS = ["contiguous", "compact", "external", "virtual", *CHUNKED]


def store(rng, path, kind, values):
    """Write `values` as "x", and return the file that has their last bytes."""
    cut, rows, holder = rng.randint(1, len(values) - 1), len(values), path
    with h5py.File(path, "w", userblock_size=rng.choice([0, 512])) as file:
        if kind == "external":
            size, holder = cut * values[0].nbytes, f"{path}.raw"
            pieces = [(f"{path}.first", 3, size), (holder, 8, values.nbytes - size)]
            file.create_dataset(
                "x", data=values, external=rng.choice([pieces, [(holder, 5, values.nbytes)]])
            )
        elif kind == "virtual":
            layout, holder = h5py.VirtualLayout(values.shape, values.dtype), f"{path}.source"
            with h5py.File(holder, "w") as other:
                layout[cut:] = h5py.VirtualSource(other.create_dataset("x", data=values[1:]))[
                    cut - 1 :
                ]
            layout[:cut] = h5py.VirtualSource(file.create_dataset("own", data=values[:cut]))
            file.create_virtual_dataset("x", layout)
        elif kind in CHUNKED:
            chunks = (min(rng.choice([1, 4, 7]), rows), *rng.choice([(3, 4), (3, 4), (2, 3)]))
            x = file.create_dataset("x", values.shape, values.dtype, chunks=chunks, **CHUNKED[kind])
            x[cut:], x[:cut] = values[cut:], values[:cut]
        else:
            plist = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            plist.set_layout(h5py.h5d.COMPACT if kind == "compact" else h5py.h5d.CONTIGUOUS)
            file.create_dataset("x", data=values, dcpl=plist)
    return holder


@pytest.mark.filterwarnings("ignore:.*BlockShuffleSampler")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", KINDS)
def test_generated_slices(tmp_path, monkeypatch, kind, seed):
    rng, numbers = random.Random(f"{kind}{seed}"), np.random.default_rng(seed)
    internals.replace(monkeypatch, one_read_bytes=rng.choice([200, 1 << 18]))
    paths, dtype = (
        [tmp_path / f"{k}.h5" for k in range(rng.choice([1, 3, 10]))],
        rng.choice(["u1", ">i2", "f4"]),
    )
    for path in paths:
        store(rng, path, kind, numbers.integers(99, size=(rng.choice([2, 30]), 3, 4)).astype(dtype))
    each = [h5py.File(path)["x"][:].astype(dtype.lstrip(">")) for path in paths]
    expected, sources = np.concatenate(each), np.repeat(range(len(each)), list(map(len, each)))
    dataset = ConcatHDF5Dataset(
        paths, ("x", Column.SOURCE), cache_bytes=rng.choice([0, 700, 1 << 20])
    )
    taken = internals.spy(monkeypatch, "read_run")
    for turn in range(30):
        dataset = pickle.loads(pickle.dumps(dataset)) if turn == 20 else dataset
        first = rng.randrange(len(expected))
        for index in (
            first,
            slice(first, first + rng.choice([2, 5, 20])),
            rng.choices(range(len(expected)), k=5),
        ):
            x, source = dataset[index]
            assert_same([x.numpy(), dataset.column(0)[index]], [expected[index]] * 2)
            assert source.tolist() == sources[index].tolist()
    assert sum(one.result is not None for one in taken) >= 60
    if kind in ("external", "virtual"):
        assert all(internals.reads_rows_in_place(dataset))


@pytest.mark.parametrize(
    "case", ["gap", "steps", "columns", "other type", "chunks", "flat", "overlap", "half a row"]
)
def test_h5py_reads_what_is_not_plain_rows_elsewhere(tmp_path, case):
    values = np.arange(48, dtype="i4").reshape(12, 4)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = {"other type": values.astype(">i4"), "flat": values.ravel()}.get(case, values)
        source = h5py.VirtualSource(
            file.create_dataset("s", data=stored, chunks=(case == "chunks") or None)
        )
        layout = h5py.VirtualLayout((6, 4) if case in ("steps", "gap") else (12, 4), "i4")
        if case == "columns":
            layout[:, :2], layout[:, 2:] = source[:, 2:], source[:, :2]
        elif case == "gap":
            layout[:2], layout[3:] = source[:2], source[9:]
        elif case == "overlap":
            layout[:8], layout[4:] = source[:8], source[:8]
        else:
            layout[:] = source[::2] if case == "steps" else source
        if case == "half a row":
            file.create_dataset(
                "x", data=values, external=[(tmp_path / "a", 0, 24), (tmp_path / "b", 0, 168)]
            )
        else:
            file.create_virtual_dataset("x", layout, fillvalue=-1)
    with h5py.File(tmp_path / "a.h5") as file:
        expected = file["x"][:]
    dataset = ConcatHDF5Dataset(tmp_path / "a.h5", "x")
    assert_same([dataset[1:].numpy(), dataset[[5, 2]].numpy()], [expected[1:], expected[[5, 2]]])
    assert internals.reads_rows_in_place(dataset) == [False]


@pytest.mark.parametrize("change", ["truncated", "replaced", "deleted"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_file_is_noticed_at_the_next_slice(tmp_path, kind, change):
    holder = store(random.Random(0), tmp_path / "a.h5", kind, np.ones((30, 3, 4), "f4"))
    dataset = ConcatHDF5Dataset(tmp_path / "a.h5", "x")
    column = dataset.column(0)
    for _ in range(3):
        assert dataset[-2:].all() and column[29].all()
    if change == "truncated":
        os.truncate(holder, os.path.getsize(holder) - 20)
    elif change == "replaced":
        (tmp_path / "new").write_bytes(bytes(os.path.getsize(holder)))
        os.replace(tmp_path / "new", holder)
    else:
        os.remove(holder)
    for read in (lambda: dataset[-2:], lambda: column[29]) * 2:
        with pytest.raises(DataError, match=change):
            read()
