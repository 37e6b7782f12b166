"""Every read path gives what h5py gives."""

import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

from tests import internals
from tests.hdf5.files import THROUGH_H5PY, refused_unless, shards, write
from tests.helpers import SHARED, assert_same, needs_shared
from torchdata_ext import ConcatHDF5Dataset, DataLoader

DTYPES = ["u1", "i2", ">i2", "u4", "i8", "f2", "f4", ">f8", "c8", "?"]
FILTERS = [
    {},
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf"},
]
FILTERS += [{"shuffle": True}, {"fletcher32": True}, THROUGH_H5PY]


def random_file(path, rng, row_shape, dtype):
    """Returns the reader that the file should get."""
    shape = (rng.choice([0, 1, 5, 33, 70]), *row_shape)
    values = (
        np.random.default_rng(rng.getrandbits(32))
        .integers(rng.choice([2, 250]), size=shape)
        .astype(dtype)
    )
    options = {}
    if shape[0] and rng.random() < 0.75:
        chunks = tuple(rng.choice([1, size, rng.randint(1, size)]) for size in shape)
        options = {"chunks": chunks, "fillvalue": np.ones((), dtype), **rng.choice(FILTERS)}
    with h5py.File(
        path, "w", libver=rng.choice([None, "latest"]), userblock_size=rng.choice([0, 0, 512])
    ) as file:
        written = shape[0] // 2 if options and rng.random() < 0.3 else shape[0]
        file.create_dataset("x", shape, dtype, **options)[:written] = values[:written]
        # Before 2.0, HDF5 doesn't say truly where the chunks behind a user block are.
        unlisted = options and file.userblock_size and h5py.version.hdf5_version_tuple < (2, 0)
    if not shape[0] or unlisted or options.get("compression") == THROUGH_H5PY["compression"]:
        is_small = shape[0] and chunks[0] == 1 and np.prod(chunks) * values.itemsize < 16_384
        return "H5py" if is_small or len(options) == 2 else "H5pyChunk" if shape[0] else None
    return "Contiguous" if not options else "PlainChunk" if len(options) == 2 else "Compressed"


@pytest.mark.parametrize("seed", range(300))
def test_generated_files(tmp_path, seed):
    rng = random.Random(seed)
    row_shape, dtype = (
        rng.choice([(), (1,), (7,), (4, 6), (3, 5, 4), (3, 2100)]),
        rng.choice(DTYPES),
    )
    paths = [tmp_path / f"{number}.h5" for number in range(rng.randint(1, 4))]
    expected_readers = {random_file(path, rng, row_shape, dtype) for path in paths} - {None}
    whole = np.concatenate([h5py.File(path)["x"][:] for path in paths]).astype(
        np.dtype(dtype).newbyteorder("=")
    )
    with refused_unless(len(whole)):
        dataset = ConcatHDF5Dataset(
            paths, "x", mmap=rng.random() < 0.7, cache_bytes=rng.choice([0, 2000, 1 << 20])
        )
    if not len(whole):
        return
    assert len(dataset) == len(whole)
    assert_same(dataset[:], torch.from_numpy(whole))
    assert internals.read_paths(dataset) == expected_readers
    for count in (1, 9, 200):
        indices = [rng.randrange(-len(whole), len(whole)) for _ in range(count)]
        assert_same(dataset[indices], torch.from_numpy(whole[indices]))
        for first in indices[:9]:
            assert_same(dataset[first], torch.tensor(whole[first]))
            some = slice(first, first + rng.choice([1, 3, 20, 60]))
            assert_same(dataset[some], torch.from_numpy(whole[some]))


def test_keys_set_the_form_of_a_sample(tmp_path):
    paths, x, y = shards(tmp_path)
    assert_same(ConcatHDF5Dataset(paths, "x")[12], x[12])
    assert_same(ConcatHDF5Dataset(paths, ["y", "x"])[-1], (y[-1], x[-1]))
    assert_same(ConcatHDF5Dataset(paths, {"label": "y"})[np.int64(3)], {"label": y[3]})
    assert_same(ConcatHDF5Dataset(paths)[torch.tensor(3)], {"x": x[3], "y": y[3]})


def test_slices_lists_and_masks_give_batches(tmp_path):
    paths, x, y = shards(tmp_path)
    dataset = ConcatHDF5Dataset(paths, ("x", "y"))
    for index in (slice(5, 25, 3), [4, 4, 29, 0], y % 2 == 0, [], slice(7, 7)):
        assert_same(dataset[index], (x[index], y[index]))
    assert_same(dataset[::-1], (x.flip(0), y.flip(0)))
    for index in (30, -31, [0, 30], [True, False]):
        with pytest.raises(IndexError):
            dataset[index]
    with pytest.raises(TypeError, match="integers"):
        dataset[1.5]


def test_folders_and_globs_are_in_natural_order_and_lists_in_their_own(tmp_path):
    paths = [write(tmp_path / f"part{number}.h5", x=[number]) for number in (10, 2, 1)]
    (tmp_path / "._part1.h5").write_text("left by macOS")
    (tmp_path / "notes.txt").write_text("not data")
    assert ConcatHDF5Dataset(tmp_path, "x")[:].tolist() == [1, 2, 10]
    assert ConcatHDF5Dataset(str(tmp_path / "part*.h5"), "x")[:].tolist() == [1, 2, 10]
    assert ConcatHDF5Dataset(paths, "x")[:].tolist() == [10, 2, 1]


def test_text_compound_and_ragged_rows(tmp_path):
    records = np.array(
        [(1, [0.5, 1.5], b"a"), (2, [2.5, 3.5], b"b")], [("n", ">i2"), ("v", "f4", 2), ("s", "S3")]
    )
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["name"], file["fixed"], file["record"] = ["día", ""], np.array([b"ab", b"c"]), records
        file.create_dataset("ragged", (2,), h5py.vlen_dtype("i4"))[0] = [1, 2, 3]
    dataset = ConcatHDF5Dataset(tmp_path)
    record = {"n": torch.tensor(1, dtype=torch.int16), "v": torch.tensor([0.5, 1.5]), "s": "a"}
    ragged = torch.tensor([1, 2, 3], dtype=torch.int32)
    assert_same(dataset[0], {"fixed": "ab", "name": "día", "ragged": ragged, "record": record})
    assert_same(dataset[:]["ragged"], [ragged, ragged[:0]])
    assert dataset[:]["record"]["n"].tolist() == [1, 2]


@needs_shared
def test_caffe_shards():
    paths = sorted((SHARED / "public/hdf5/caffe").iterdir())
    (batch,) = DataLoader(ConcatHDF5Dataset(paths), batch_size=100, num_workers=2)
    assert list(batch) == ["data", "label", "label2"]
    for key, values in batch.items():
        assert_same(values.numpy(), np.concatenate([h5py.File(path)[key][:] for path in paths]))


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
@pytest.mark.parametrize("method", [None, "fork", "forkserver", "spawn"])
def test_under_both_loaders(tmp_path, loader, method):
    paths, x, y = shards(tmp_path, row_shape=(5000,), mixed=True)
    dataset = data.Subset(ConcatHDF5Dataset(paths, ("x", "y")), range(2, 30))
    dataset[0], dataset[15], dataset[25]  # Open handles must not get in the way.
    options = {"num_workers": 2, "multiprocessing_context": method} if method else {}
    expected = list(data.DataLoader(data.TensorDataset(x[2:], y[2:]), batch_size=8))
    assert_same(list(loader(dataset, batch_size=8, **options)), expected)


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
def test_only_default_collate_gets_a_ready_batch(tmp_path, loader, monkeypatch):
    paths, x, _ = shards(tmp_path)
    dataset = ConcatHDF5Dataset(paths, "x")
    assert_same(
        next(iter(loader(dataset, batch_size=3, collate_fn=lambda rows: rows))), list(x[:3])
    )
    assert_same(dataset.__getitems__([2, 1]), [x[2], x[1]])
    monkeypatch.setattr(torch, "stack", None)
    assert_same(next(iter(loader(data.Subset(dataset, [5, 6]), batch_size=2))), x[5:7])


@pytest.mark.parametrize("loader", [data.DataLoader, DataLoader])
def test_user_code_is_never_bypassed(tmp_path, loader):
    class Doubled(ConcatHDF5Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index) * 2

    class Reversed(ConcatHDF5Dataset):
        def __getitems__(self, indices):
            return super().__getitems__(indices)[::-1]

    paths, _, y = shards(tmp_path)
    assert_same(next(iter(loader(Doubled(paths, "y"), batch_size=4))), y[:4] * 2)
    assert_same(next(iter(loader(Reversed(paths, "y"), batch_size=4))), y[:4].flip(0))


def test_threads_and_pickles(tmp_path):
    paths, x, _ = shards(tmp_path, mixed=True)
    dataset = ConcatHDF5Dataset(paths, "x", cache_bytes=0)
    batches = [torch.randint(30, (12,)) for _ in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert_same(
            list(pool.map(dataset.__getitem__, batches)), [x[indices] for indices in batches]
        )
    assert_same(pickle.loads(pickle.dumps(dataset))[:], x)
