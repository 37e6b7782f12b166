"""A cache with a `path` outlives its run, and no accident makes it give a wrong sample."""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import stat

import numpy as np
import pytest

from tests.caching.test_cached import Counted, Pair, values
from tests.helpers import ROOT, assert_same, run_python
from tests.loader.datasets import Numbers
from torchdata_ext import Cached, DataError

FORK = multiprocessing.get_context("fork")


def noise(index):
    return np.random.default_rng(index).integers(256, size=1000 + index % 7 * 9000, dtype=np.uint8)


def assert_right(folder, length):
    for index, sample in enumerate(Cached(Numbers(length, noise), path=folder, key="v1")):
        assert np.array_equal(sample, noise(index))


def test_a_later_run_computes_nearly_nothing_and_only_the_owner_can_read(tmp_path):
    folder = tmp_path / "new/cache"
    first, second = Counted(100), Counted(100)
    expected = list(Cached(first, path=folder, key="../v1"))
    assert_same(list(Cached(second, path=folder, key="../v1")), expected)
    assert sum(second.calls) <= 4
    (file,) = folder.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]


def test_another_dataset_under_the_same_key_is_refused(tmp_path):
    list(Cached(range(20), path=tmp_path, key="v1"))
    with pytest.raises(DataError, match="a dataset of 20 samples, and this one has 21"):
        Cached(range(21), path=tmp_path, key="v1")
    other = Cached(range(100, 120), path=tmp_path, key="v1")
    for index in (3, 4, 5):
        with pytest.raises(RuntimeError, match=r"filled from other data or code.*its own key"):
            other[index]
    assert Cached(range(100, 120), path=tmp_path, key="v2")[3] == 103


def test_a_rank_with_other_samples_is_refused_although_its_own_records_passed(tmp_path):
    ours, theirs = (Cached(range(k, k + 20), path=tmp_path, key="v1") for k in (0, 100))
    assert [ours[index] for index in (0, 0, 0, 0)] == [0] * 4 and theirs[1] == 101
    with pytest.raises(RuntimeError, match="other data or code"):
        ours[1]


def test_a_class_is_learnt_from_the_dataset_and_never_from_the_file(tmp_path):
    samples = [1, 2, 3, Pair(4, 5)]
    for _ in range(2):
        assert_same(list(Cached(samples, path=tmp_path, key="v1")), samples)


def test_killed_writers(tmp_path):
    def fill(seed, has_begun):
        cached = Cached(Numbers(3000, noise), path=tmp_path, key="v1")
        for count, index in enumerate(random.Random(seed).sample(range(3000), 3000)):
            cached[index]
            if count == 10 + seed:
                has_begun.set()

    for seed in range(0, 12, 3):
        events = [FORK.Event() for _ in range(3)]
        writers = [FORK.Process(target=fill, args=(seed + k, events[k])) for k in range(3)]
        for writer in writers:
            writer.start()
        for writer, has_begun in zip(writers, events, strict=True):
            assert has_begun.wait(60)
            writer.kill()
            writer.join()
    assert_right(tmp_path, 3000)


@pytest.mark.parametrize("seed", range(12))
def test_what_a_power_cut_may_leave(tmp_path, seed):
    """Any page may be lost, or hold what another had, and the file may have an earlier size."""
    rng = random.Random(seed)
    assert_right(tmp_path, 60)
    (path,) = tmp_path.iterdir()
    for _ in range(3):
        content = bytearray(path.read_bytes())
        for _ in range(30):
            first, other = (rng.randrange(4096, len(content) - 512, 16) for _ in range(2))
            if rng.random() < 0.3:  # In the table.
                first, other = (rng.randrange(4096, 5000, 16) for _ in range(2))
            size = rng.choice([1, 16, 512])
            fillers = bytes(size), rng.randbytes(size), content[other : other + size]
            content[first : first + size] = rng.choice(fillers)
        path.write_bytes(content[: rng.choice([0, 4100, len(content) // 2, len(content)])])
        assert_right(tmp_path, 60)


def test_a_full_disk(tmp_path):
    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        assert_right(tmp_path, 60)

    writer = FORK.Process(target=fill)
    writer.start()
    writer.join()
    assert writer.exitcode == 0
    assert 200_000 < next(tmp_path.iterdir()).stat().st_size <= 300_000
    assert_right(tmp_path, 60)


def test_a_file_that_is_not_ours_or_not_of_this_version_is_left_alone(tmp_path):
    Cached([1], path=tmp_path, key="v1")
    (path,) = tmp_path.iterdir()
    later = path.read_bytes().replace(b"cache\n\1", b"cache\n\2")
    for content, problem in ((b"notes", "no cache of ours"), (later, "has version 2")):
        path.write_bytes(content)
        with pytest.raises(DataError, match=problem):
            Cached([1], path=tmp_path, key="v1")
        assert path.read_bytes() == content
    path.rename(tmp_path / "elsewhere")
    path.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(OSError, match="symbolic link"):
        Cached([1], path=tmp_path, key="v1")


def test_another_users_cache_is_refused(tmp_path, monkeypatch):
    Cached([1], path=tmp_path, key="v1")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="another user's"):
        Cached([1], path=tmp_path, key="v1")


def test_version_1(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/cache-1", tmp_path / "cache")
    (path,) = (tmp_path / "cache").iterdir()
    stored = path.read_bytes()
    cached = Cached(values(), path=tmp_path / "cache", key="values")
    assert_same(list(cached), values())
    assert path.read_bytes() == stored  # So every sample came from it.


def test_a_cache_in_memory_has_no_name(tmp_path):
    done = run_python(
        """
        import os, torchdata_ext

        cached = torchdata_ext.Cached(range(9))
        list(cached)
        for fd in os.listdir("/proc/self/fd"):
            if os.path.exists(path := f"/proc/self/fd/{fd}") and "cache" in os.readlink(path):
                print(os.readlink(path), flush=True)
        os.kill(os.getpid(), 9)
        """,
        check=False,
    )
    assert "/memfd:torchdata_ext.cache (deleted)" in done.stdout.splitlines()
