import os
import shutil
import signal
import sys

import numpy as np
import pytest

from tests import internals
from tests.hdf5.files import write
from tests.helpers import assert_same, run_python
from tests.remote.test_hdf5 import frames
from tests.remote.test_speech import batches, lay_out
from torchdata_ext import ConcatHDF5Dataset, DataLoader, SeqbinAudioDataset

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="there is no data cache there")


def on_disk(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.glob("*.copy1"))


def epoch(dataset, **options):
    order = np.random.default_rng(0).permutation(len(dataset)).reshape(-1, 8).tolist()
    return list(DataLoader(dataset, batch_sampler=order, **options))


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize(
    "layout", [{}, {"chunks": True, "compression": "gzip"}], ids=["plain", "gzip"]
)
def test_what_any_worker_fetched_serves_every_other(server, tmp_path, mmap, layout):
    urls, options = frames(server, **layout), {"data_cache": tmp_path / "cache", "mmap": mmap}
    expected = epoch(ConcatHDF5Dataset(server.folder, ("x", "y")))
    assert_same(epoch(ConcatHDF5Dataset(urls, ("x", "y"), **options), num_workers=2), expected)
    later = ConcatHDF5Dataset(urls, ("x", "y"), **options)
    server.log.clear()
    assert_same([epoch(later, num_workers=2), epoch(later)], [expected] * 2)
    assert not server.log


@pytest.mark.parametrize("source", ["a.jsonl", "lists/a.csv", "shard-0.tar"])
def test_a_second_epoch_of_speech_asks_for_nothing(server, tmp_path, source):
    lay_out(server.folder)
    dataset = SeqbinAudioDataset(f"{server.url}/{source}", data_cache=tmp_path / "cache")
    first = batches(dataset, num_workers=2)
    server.log.clear()
    assert_same(
        [batches(dataset), first], [batches(SeqbinAudioDataset(server.folder / source))] * 2
    )
    assert not server.log


def test_a_new_version_is_never_served_from_the_old_copy(server, tmp_path):
    for value in (1, 2):
        write(server.folder / "a.h5", x=np.full((4, 9000), value))
        assert (
            ConcatHDF5Dataset(f"{server.url}/a.h5", "x", data_cache=tmp_path / "cache")[:]
            .eq(value)
            .all()
        )


def test_the_bound_holds_and_only_idle_copies_make_way(server, tmp_path):
    urls, folder = frames(server, 6), tmp_path / "cache"
    options, expected = (
        {"data_cache": folder, "data_cache_bytes": 1_000_000},
        ConcatHDF5Dataset(server.folder, "x"),
    )
    first = ConcatHDF5Dataset(urls[:3], "x", **options)
    assert_same(epoch(first, num_workers=2), epoch(expected.subset(slice(120))))
    assert 700_000 < on_disk(folder) <= 1_000_000
    old = set(folder.glob("*.copy1"))
    epoch(ConcatHDF5Dataset(urls[3:], "x", **options))
    assert old <= set(folder.glob("*.copy1")) and on_disk(folder) <= 1_000_000
    for path in old:
        os.utime(path, (0, 0))
    assert_same(
        epoch(ConcatHDF5Dataset(urls[3:], "x", **options)), epoch(expected.subset(slice(120, None)))
    )
    assert not old <= set(folder.glob("*.copy1")) and on_disk(folder) <= 1_000_000
    assert_same(first[:], expected[:120])


def test_the_folder_may_be_deleted_at_any_time(server, tmp_path):
    dataset = ConcatHDF5Dataset(frames(server), "x", data_cache=tmp_path / "cache")
    dataset[::2]
    shutil.rmtree(tmp_path / "cache")
    assert_same([dataset[:] for _ in range(3)], [ConcatHDF5Dataset(server.folder, "x")[:]] * 3)
    server.log.clear(), dataset[:]
    assert not server.log


@pytest.mark.slow
@pytest.mark.parametrize("call", ["ftruncate", "pwrite", "fsync"])
def test_a_kill_in_mid_write_spoils_nothing(server, tmp_path, call):
    urls = frames(server)
    script = f"""
        import os
        from torchdata_ext import ConcatHDF5Dataset
        real, calls = os.{call}, []
        def dying(fd, *rest):
            calls.append(1)
            if len(calls) >= 4 and (not rest or isinstance(rest[0], int) or len(rest[0]) > 9000):
                if rest and not isinstance(rest[0], int):
                    real(fd, rest[0][:5000], rest[1])
                os.kill(os.getpid(), 9)
            return real(fd, *rest)
        os.{call} = dying
        ConcatHDF5Dataset({urls}, "x", data_cache="cache", index_cache=False)[::3]
    """
    assert run_python(script, tmp_path, check=False).returncode == -signal.SIGKILL
    dataset = ConcatHDF5Dataset(urls, "x", data_cache=tmp_path / "cache")
    assert_same(
        [epoch(dataset), epoch(dataset)], [epoch(ConcatHDF5Dataset(server.folder, "x"))] * 2
    )


def test_a_full_disk_costs_only_speed(server, tmp_path, monkeypatch):
    dataset, pwrite = (
        ConcatHDF5Dataset(frames(server), "x", data_cache=tmp_path / "cache"),
        os.pwrite,
    )
    block = internals.get("data_cache_block")

    def filling(fd, data, offset):
        if len(data) > 3 * block:
            return pwrite(fd, data[: len(data) - 2 * block], offset)
        if len(data) >= block:
            raise OSError(28, "No space left on device")
        return pwrite(fd, data, offset)

    expected = epoch(ConcatHDF5Dataset(server.folder, "x"))
    with (
        monkeypatch.context() as patch,
        pytest.warns(RuntimeWarning, match="No space left") as caught,
    ):
        patch.setattr(os, "pwrite", filling)
        assert_same(epoch(dataset), expected)
    assert len(caught) == 1
    assert_same(epoch(dataset), expected)
