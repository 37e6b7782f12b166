"""With several samples in progress, a failure names the right one, or else none."""

import asyncio
import multiprocessing
import os
import sys
import threading

import pytest
from torch.utils import data

from tests.hdf5.files import write
from tests.loader.faults import (
    Sometimes,
    crash_report,
    hang_holding_the_gil,
    raising,
    segfault,
    sigkill,
)
from tests.loader.waiting import AsyncSlow, AsyncStuck, Slow, flat, sleep_for_ever
from torchdata_ext import ConcatHDF5Dataset, DataLoader, diagnose

pytestmark = pytest.mark.slow

both_kinds = pytest.mark.parametrize("kind", [Slow, AsyncSlow])
AT_ONCE = {"batch_size": 8, "concurrency": 8}


@both_kinds
@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_sample_and_the_epoch_goes_on(kind, workers):
    dataset = data.Subset(
        data.ConcatDataset([kind(3), kind(bad={2}, fault=raising(KeyError("gone")))]), range(1, 17)
    )
    batches = iter(DataLoader(dataset, num_workers=workers, **AT_ONCE))
    with pytest.raises(KeyError, match="loading sample 4, in batch 0"):
        next(batches)
    assert flat(batches) == list(range(6, 14))


@both_kinds
def test_of_several_errors_the_first_in_the_batch_is_raised(kind):
    class LateFirst(kind):
        def delay(self, index):
            return 0.05 if index == 2 else 0

    with pytest.raises(ZeroDivisionError, match="sample 2,"):
        list(DataLoader(LateFirst(bad={2, 5}, fault=lambda: 1 / 0), **AT_ONCE))


@both_kinds
@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_is_an_error(kind, workers):
    with pytest.raises(RuntimeError, match=r"(?s)(?=.*StopIteration)(?=.*sample 5,)"):
        list(
            DataLoader(
                kind(bad={5}, fault=raising(StopIteration())), num_workers=workers, **AT_ONCE
            )
        )


def test_a_cancelled_sample_is_an_error_and_a_samples_own_timeout_works():
    with pytest.raises(RuntimeError, match=r"(?s)cancelled.*sample 5,"):
        list(DataLoader(AsyncSlow(bad={5}, fault=raising(asyncio.CancelledError())), **AT_ONCE))

    class Impatient(AsyncStuck):
        async def __getitem__(self, index):
            async with asyncio.timeout(0 if index == 5 else None):
                return await super().__getitem__(index)

    with pytest.raises(TimeoutError, match="sample 5,"):
        list(DataLoader(Impatient(bad={5}), **AT_ONCE))


def test_an_error_on_a_thread_has_its_source(tmp_path):
    class Own(ConcatHDF5Dataset):
        def __getitem__(self, index):
            return 1 // (int(super().__getitem__(index)) - 5)

    write(tmp_path / "a.h5", x=range(8))
    with pytest.raises(ZeroDivisionError, match=r"sample 5 \(.*a\.h5, row 5\)"):
        list(DataLoader(Own(tmp_path / "a.h5", "x"), num_workers=1, **AT_ONCE))


@both_kinds
@pytest.mark.parametrize(
    ("fault", "cause"), [(segfault, "native_crash"), (os.abort, "native_crash"), (sys.exit, "exit")]
)
def test_a_crash_names_its_sample(kind, fault, cause):
    report = crash_report(kind(bad={13}, fault=fault), **AT_ONCE)
    assert (report.kind, report.index, report.batch, report.phase) == (cause, 13, 1, "loading")
    assert "in finish" in report.stack
    assert "another thread" not in report.stack


@pytest.mark.parametrize("method", sorted(set(multiprocessing.get_all_start_methods()) - {"fork"}))
def test_a_crash_names_its_sample_without_fork(method, portable):
    report = crash_report(
        Slow(bad={13}, fault=segfault), num_workers=1, multiprocessing_context=method, **AT_ONCE
    )
    assert (report.kind, report.index) == ("native_crash", 13)


class Killed(Slow):
    """The first batch's samples are all in progress when sample 5 kills the worker."""

    def __getitem__(self, index):
        if threading.active_count() > 8:
            vars(self).setdefault("barrier", threading.Barrier(8)).wait(30)
            sigkill() if index == 5 else sleep_for_ever()
        return sigkill() if index == 5 else index


def test_a_kill_among_threads_blames_nobody_until_diagnosed():
    loader = DataLoader(Killed(8), num_workers=1, multiprocessing_context="fork", **AT_ONCE)
    report = crash_report(loader.dataset, num_workers=1, multiprocessing_context="fork", **AT_ONCE)
    assert (report.kind, report.index, report.indices) == ("killed", None, list(range(8)))
    assert crash_report(AsyncSlow(bad={5}, fault=sigkill), **AT_ONCE).index == 5


@pytest.mark.soak
def test_diagnose_finds_the_sample_behind_a_kill():
    loader = DataLoader(Slow(bad={5}, fault=sigkill), num_workers=1, **AT_ONCE)
    found = diagnose(loader, trials=2, quiet=True)
    assert (found.verdict, found.indices) == ("bad sample", [5])


HANGS = {
    "a thread that waits": (Slow(bad={5}, fault=sleep_for_ever), "in sleep_for_ever"),
    "a thread that holds the GIL": (
        Slow(bad={5}, fault=hang_holding_the_gil),
        "in hang_holding_the_gil",
    ),
    "a task that waits": (AsyncStuck(bad={5}), "in never_answered"),
    "a task that blocks the loop": (AsyncSlow(bad={5}, fault=sleep_for_ever), "in sleep_for_ever"),
}


@pytest.mark.parametrize("hang", HANGS)
def test_a_stall_warning_and_a_timeout_name_the_sample(hang):
    dataset, frame = HANGS[hang]
    options = {
        "num_workers": 1,
        "multiprocessing_context": "fork",
        "timeout": 1.5,
        "stall_warning": 1,
    }
    with pytest.warns(RuntimeWarning, match=rf"(?s)still waiting.*loading sample 5\b.*{frame}"):
        report = crash_report(dataset, **options, **AT_ONCE)
    assert (report.kind, report.index) == ("hang", 5)
    assert frame in report.stack


@both_kinds
@pytest.mark.parametrize(
    ("fault", "workers"),
    [(raising(OSError("gone")), 0), (raising(OSError("gone")), 2), (segfault, 2), (sigkill, 2)],
)
def test_only_the_bad_samples_are_skipped(kind, fault, workers):
    loader = DataLoader(
        kind(bad={2, 5, 15}, fault=fault), num_workers=workers, on_error="skip", **AT_ONCE
    )
    with pytest.warns(RuntimeWarning):
        assert flat(loader) == [index for index in range(16) if index not in (2, 5, 15)]
    assert sorted(report.index for report in loader.failures if report.action == "skipped") == [
        2,
        5,
        15,
    ]


@pytest.mark.parametrize("hang", HANGS)
def test_only_the_hung_sample_is_skipped(hang):
    loader = DataLoader(HANGS[hang][0], num_workers=1, on_error="skip", timeout=1, **AT_ONCE)
    with pytest.warns(RuntimeWarning):
        assert flat(loader) == [index for index in range(16) if index != 5]


@both_kinds
@pytest.mark.parametrize("fault", [segfault, raising(OSError("busy"))])
def test_a_passing_fault_is_retried(kind, fault):
    dataset = kind(bad={5}, fault=Sometimes({1}, fault))
    loader = DataLoader(
        dataset, num_workers=2, multiprocessing_context="fork", on_error="retry", **AT_ONCE
    )
    with pytest.warns(RuntimeWarning):
        assert flat(loader) == list(range(16))
    assert [(report.index, report.action) for report in loader.failures] == [(5, "retried")]
