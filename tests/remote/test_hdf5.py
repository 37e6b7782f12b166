"""HDF5 files by URL, against the same files on disk."""

import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

from tests.hdf5.files import write
from tests.helpers import assert_same
from torchdata_ext import BlockShuffleSampler, Column, ConcatHDF5Dataset, DataError, DataLoader

LAYOUTS = [
    {},
    {"chunks": True},
    {"chunks": True, "compression": "gzip", "shuffle": True},
    {"chunks": True, "compression": "lzf"},
    {"chunks": True, "scaleoffset": 0},
]


def frames(server, count=3, rows=40, width=20_000, **layout):
    rng = np.random.default_rng(0)
    for k in range(count):
        x = rng.integers(256, size=(rows, width), dtype="u1")
        with h5py.File(write(server.folder / f"{k}.h5", layout, x=x), "a") as file:
            file["y"] = range(rows)
    return [f"{server.url}/{k}.h5" for k in range(count)]


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_gives_what_the_local_file_gives(server, seed):
    rng, shape = random.Random(seed), [(300, 6), (9, 70, 80)][seed % 2]
    for k in range(3):
        rows = shape[0] + k
        x = np.random.default_rng(k).integers(99, size=(rows, *shape[1:]), dtype="i4")
        path = write(
            server.folder / f"{k}.h5", LAYOUTS[(seed + k * (seed > 9)) % 5], x=x, y=np.arange(rows)
        )
        with h5py.File(path, "a") as file:
            file["text"], file["whole"], file.attrs["k"] = (
                [f"row {n}" for n in range(rows)],
                np.arange(k + 2.0),
                k,
            )
    keys = [
        "x",
        "y",
        "text",
        Column("x", select=np.s_[1:5]),
        Column("whole", whole=True, ragged=True),
        Column.SOURCE,
    ]
    options = rng.choice([{}, {"window": 3}, {"where": lambda columns: columns["y"] % 3 > 0}])
    if seed % 4 == 3:
        keys, options = ["x", Column.ROW], {"window": (2, 30), "stride": 3}
    local = ConcatHDF5Dataset(server.folder, keys, **options)
    urls = [f"{server.url}/{k}.h5" for k in range(3)]
    urls[1] = rng.choice([urls[1], server.folder / "1.h5"])
    remote = pickle.loads(pickle.dumps(ConcatHDF5Dataset(urls, keys, **options)))
    for index in (rng.choices(range(len(local)), k=30), slice(2, 11), len(local) - 1):
        assert_same(remote[index], local[index])
    assert_same(remote.column(0)[3:9], local.column(0)[3:9])


@pytest.mark.parametrize("source", ["/", "/*.h5", "/moved/0.h5"])
def test_folders_globs_and_redirects(server, source):
    frames(server, 11, 2, 3)
    (server.folder / "notes.txt").write_text("x")
    dataset = ConcatHDF5Dataset(server.url + source, "y")
    assert [one.file.rpartition("/")[2] for one in dataset.sources] == [
        f"{k}.h5" for k in range(len(dataset) // 2)
    ]
    assert dataset[:].tolist() == [0, 1] * (1 if "moved" in source else 11)


def test_any_file_system_of_fsspec(tmp_path):
    import fsspec

    path = write(tmp_path / "a.h5", x=np.arange(90_000).reshape(9, -1))
    fsspec.filesystem("memory").put_file(str(path), f"{tmp_path}/b/a.h5")
    for url in (f"memory:/{tmp_path}/b", f"memory:/{tmp_path}/b/*.h5", path.as_uri()):
        assert_same(ConcatHDF5Dataset(url, "x")[[8, 1]], ConcatHDF5Dataset(path, "x")[[8, 1]])
    dataset = ConcatHDF5Dataset(f"memory:/{tmp_path}/b/a.h5", "x")
    fsspec.filesystem("memory").put_file(
        str(write(path, x=np.ones((9, 10_000), int))), f"{tmp_path}/b/a.h5"
    )
    with pytest.raises(DataError, match="replaced"):
        dataset[0]


@pytest.mark.parametrize(
    "layout", [{}, {"chunks": (1, 20_000), "compression": "gzip"}], ids=["plain", "gzip"]
)
def test_a_batch_is_fetched_at_once_and_with_little_waste(server, layout):
    dataset = ConcatHDF5Dataset(frames(server, **layout), "x")
    dataset[[1, 41, 81]], server.log.clear()
    server.gate = threading.Barrier(30)
    dataset[list(range(0, 120, 4))]
    assert len(server.log) == 30 and sum(server.fetched()) <= 1.01 * 30 * 20_000


def test_neighbours_are_one_request(server):
    dataset = ConcatHDF5Dataset(frames(server), "x", window=3)
    server.log.clear()
    dataset[[5, 9, 6, 20]]
    assert sorted(server.fetched()) == [60_000, 140_000]


def small_rows(server):
    for k in range(4):
        write(server.folder / f"{k}.h5", x=np.arange(40_000 * 32, dtype="i4").reshape(-1, 32) + k)
    return ConcatHDF5Dataset(f"{server.url}/*.h5", "x", cache_bytes=4 << 20)


def test_small_rows_go_by_blocks(server):
    dataset, total = small_rows(server), 4 * 40_000 * 128
    local, batches = ConcatHDF5Dataset(server.folder, "x"), list(BlockShuffleSampler(dataset, 1024))
    server.log.clear()
    with warnings.catch_warnings(action="error"):
        for indices, batch in zip(batches, DataLoader(dataset, batch_sampler=batches), strict=True):
            assert_same(batch, local[indices])
    assert sum(server.fetched()) <= 1.1 * total and len(server.log) < 100


def test_plain_shuffling_of_small_rows_warns_once(server):
    batches = iter(DataLoader(small_rows(server), 64, shuffle=True))
    with pytest.warns(RuntimeWarning, match=r"fetched in blocks .*BlockShuffleSampler") as caught:
        for _ in range(6):
            next(batches)
    assert len(caught) == 1


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_workers_after_the_parent_has_read(server, context):
    dataset, local = (
        ConcatHDF5Dataset(frames(server), ("x", "y")),
        ConcatHDF5Dataset(server.folder, ("x", "y")),
    )
    dataset[:5], server.log.clear()
    server.faults = [503, "reset"]
    loader = DataLoader(dataset, 8, num_workers=2, multiprocessing_context=context)
    assert_same(list(loader), list(DataLoader(local, 8)))
    stats = loader.stats
    assert (stats.requests, stats.remote_bytes, stats.retries) == (
        len(server.log) + 2,
        sum(server.fetched()),
        2,
    )
    assert "2 of them retries" in str(stats)
    assert_same(dataset[:5], local[:5])


@pytest.mark.parametrize(
    "layout", [{}, {"chunks": True, "compression": "gzip"}], ids=["plain", "gzip"]
)
def test_threads(server, layout):
    dataset = ConcatHDF5Dataset(frames(server, **layout), "x", cache_bytes=200_000)
    local, batches = (
        ConcatHDF5Dataset(server.folder, "x"),
        np.random.default_rng(0).integers(120, size=(24, 5)),
    )
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(6) as pool:
        assert_same(
            list(pool.map(dataset.__getitem__, batches)), [local[batch] for batch in batches]
        )


def test_a_sum_of_parts_with_their_own_options(server):
    urls, server.secret = frames(server), "open-sesame"
    parts = [ConcatHDF5Dataset(urls[0], "x", storage_options={"headers": {"X-Key": "open-sesame"}})]
    parts += [
        ConcatHDF5Dataset(f"{urls[1]}?token=open-sesame", "x"),
        ConcatHDF5Dataset(server.folder / "2.h5", "x"),
    ]
    batches = [[0, 119, 41, 80, 3]]
    got = DataLoader(parts[0] + parts[1] + parts[2], batch_sampler=batches)
    assert_same(
        list(got), list(DataLoader(ConcatHDF5Dataset(server.folder, "x"), batch_sampler=batches))
    )


@pytest.mark.parametrize("key", ["link", "soft", "group/x", "virtual", "outside"])
def test_data_in_other_files_is_refused(server, key):
    """HDF5 would follow a link into the file that has it, and give that one's `x`."""
    other = write(server.folder / "other.h5", x=np.ones(4))
    with h5py.File(write(server.folder / "a.h5", x=np.zeros(4)), "a") as file:
        file["link"], file["group"] = (
            h5py.ExternalLink("other.h5", "x"),
            h5py.ExternalLink("other.h5", "/"),
        )
        file["soft"], layout = h5py.SoftLink("/link"), h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(str(other), "x", (4,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("outside", data=np.ones(4), external=[(server.folder / "raw", 0, 32)])
    with pytest.raises(DataError, match=r"a\.h5.*download"):
        ConcatHDF5Dataset(f"{server.url}/a.h5", key)


def test_files_that_are_not_what_they_should_be(server):
    path = write(server.folder / "cut.h5", x=np.ones(9000))
    path.write_bytes(path.read_bytes()[:9000])
    (server.folder / "text.h5").write_text("<html>"), (server.folder / "empty.h5").touch()
    for name, problem in (
        ("cut", "is truncated"),
        ("text", "is not an HDF5"),
        ("empty", "is not an HDF5"),
    ):
        with pytest.raises(DataError, match=f"{name}.h5 {problem}"):
            ConcatHDF5Dataset(f"{server.url}/{name}.h5", "x")
