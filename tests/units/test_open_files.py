"""Checking files through their descriptors."""

import os
import shutil
import sys

import pytest

from torchdata_ext import DataError
from torchdata_ext.storage import local, open_files
from torchdata_ext.storage.open_files import OpenFiles
from torchdata_ext.system.machine import cgroup_limits

pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="an open file can't be replaced there"
)


@pytest.fixture
def stamps(tmp_path):
    for k in range(200):
        (tmp_path / str(k)).write_bytes(bytes([k]) * 10)
    return [local.Stamp.of(str(tmp_path / str(k))) for k in range(200)]


@pytest.fixture
def looked_up(monkeypatch):
    """The paths that have been opened or asked about."""
    paths = []
    for name in ("stat", "open"):

        def call(path, *arguments, function=getattr(os, name), **options):  # noqa: B008
            paths.extend([path] * isinstance(path, str))
            return function(path, *arguments, **options)

        monkeypatch.setattr(os, name, call)
    return paths


def test_paths_are_looked_up_only_on_a_timer(stamps, looked_up, monkeypatch):
    now, files = [0.0], OpenFiles()
    monkeypatch.setattr(
        open_files, "descriptor_limit", lambda: 4 * (len(open_files._kept_in_process) + 1)
    )
    monkeypatch.setattr(open_files.time, "monotonic", lambda: now[0])
    for now[0], expected in ((0, 200), (1, 0), (4.9, 0), (5.1, 200), (6, 0)):
        looked_up.clear()
        files.check(stamps)
        assert [files.get(stamp).read(9, 1)[0] for stamp in stamps] == list(range(200)) and len(
            looked_up
        ) == expected


def test_datasets_share_a_quarter_of_the_descriptors(stamps, monkeypatch):
    others, every = len(open_files._kept_in_process), [OpenFiles() for _ in range(3)]
    monkeypatch.setattr(open_files, "descriptor_limit", lambda: 4 * (others + 50))
    for files in every:
        files.check(stamps)
        assert [files.get(stamp).read(0, 1)[0] for stamp in stamps] == list(range(200))
    assert [len(files._kept.get()) for files in every] == [50, 8, 8]
    os.truncate(stamps[100].path, 3)
    with pytest.raises(DataError, match="100 was truncated"):
        every[0].check(stamps)


def test_kept_descriptors_leave_the_low_numbers_to_select(stamps):
    if open_files.descriptor_limit() < 4096:
        pytest.skip("the limit on descriptors is low")
    assert OpenFiles().get(stamps[0]).fd >= 1024


@pytest.mark.parametrize("change", ["truncated", "deleted", "moved", "replaced", "changed"])
def test_a_change_is_seen_at_once(stamps, change):
    files, path = OpenFiles(), stamps[0].path
    files.check(stamps[:1])
    ctime = os.stat(path).st_ctime_ns
    while os.stat(stamps[1].path).st_ctime_ns <= ctime:  # Until the file system's clock has ticked.
        os.utime(stamps[1].path)
    {
        "truncated": lambda: os.truncate(path, 3),
        "deleted": lambda: os.remove(path),
        "moved": lambda: os.rename(path, path + "x"),
        "replaced": lambda: os.replace(stamps[1].path, path),
        "changed": lambda: shutil.copyfile(stamps[1].path, path),
    }[change]()
    for _ in range(2):
        with pytest.raises(DataError, match=change):
            files.check(stamps[:1])


def test_a_renumbered_inode_is_accepted_once(stamps, monkeypatch):
    files, stamp, digests, digest = OpenFiles(), stamps[0], [], local._digest
    files.check([stamp])
    os.replace(shutil.copy2(stamp.path, stamp.path + "x"), stamp.path)
    monkeypatch.setattr(open_files, "_PATH_SECONDS", -1)
    monkeypatch.setattr(
        local, "_digest", lambda *arguments: digests.append(1) or digest(*arguments)
    )
    for _ in range(3):
        files.check([stamp])
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("line", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_memory_limit_of_a_group_above_counts(tmp_path, line, folder, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/other\n{line}\n")
    (step := tmp_path / "sys/fs/cgroup" / folder / "job/step").mkdir(parents=True)
    (step / name).write_text("max\n"), (step.parent / name).write_text("4096\n")
    assert cgroup_limits(tmp_path) == [4096]
