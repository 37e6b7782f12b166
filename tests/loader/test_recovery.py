"""Retrying loses nothing, and skipping loses only the bad samples."""

import itertools
import mmap
import os
import random

import numpy as np
import pytest

from tests.helpers import as_rank, assert_same, draw
from tests.loader import datasets
from tests.loader.datasets import Numbers
from tests.loader.faults import (
    Sometimes,
    crash_report,
    failing_at,
    hang_holding_the_gil,
    raising,
    segfault,
    sigkill,
)
from tests.loader.test_resume import random_loader
from tests.loader.test_same_as_torch import seed_everything, train
from torchdata_ext import DataLoader, WorkerCrashError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:DataLoader.*loader.failures has the report", "ignore:.*private random"
    ),
]

bad_value = raising(ValueError("bad value"))


def values(loader):
    return [batch.tolist() for batch in loader]


def inject(monkeypatch, fault):
    """After each sample has drawn its random numbers."""
    augmented = datasets.augmented
    monkeypatch.setattr(datasets, "augmented", lambda *args: (augmented(*args), fault())[0])


@pytest.mark.parametrize("seed", range(60))
def test_a_retried_run_equals_one_without_faults(seed, monkeypatch, forked):
    def run():
        seed_everything(0)
        loader = random_loader(seed)
        loader.on_error = random.Random(seed).choice(["retry", "skip"])
        with loader:
            return loader, train(loader, stops=(None, None))

    loader, expected = run()
    fault = (
        random.Random(seed).choice([sigkill, segfault, bad_value])
        if loader.num_workers
        else bad_value
    )
    # A second exception could land in the retry of the first, and so be a failure that repeats.
    inject(monkeypatch, Sometimes({2 + seed % 5} if fault is bad_value else {2, 12}, fault))
    if type(loader.dataset) is datasets.Stream:
        with pytest.raises(
            (ValueError, WorkerCrashError), match=r"bad value|only if it has a state_dict"
        ):
            run()
    else:
        loader, got = run()
        assert_same(got, expected)
        assert {report.action for report in loader.failures} == {"retried"}


def test_a_hung_worker_is_replaced(monkeypatch, forked):
    def run():
        loader = DataLoader(datasets.Augmented(), 4, num_workers=2, timeout=1, on_error="retry")
        return train(loader, stops=(None,)), loader.failures

    expected, _ = run()
    inject(monkeypatch, Sometimes({10}, hang_holding_the_gil))
    got, failures = run()
    assert_same(got, expected)
    assert "gave no batch for 1 s" in str(failures[0])


def test_a_warning_points_at_the_users_loop():
    with pytest.warns(RuntimeWarning, match="left out") as caught:
        list(DataLoader(failing_at({7}, bad_value), 3, on_error="skip"))
    assert {warning.filename for warning in caught} == {__file__}


def test_under_retry_a_failure_that_repeats_raises():
    with pytest.raises(WorkerCrashError, match=r"3 times at the same place\.\n.*sample 7"):
        list(DataLoader(failing_at({7}, segfault), 3, num_workers=2, on_error="retry"))
    with pytest.raises(ValueError, match="sample 7"):
        list(DataLoader(failing_at({7}, bad_value), 3, num_workers=2, on_error="retry"))


class InBatches(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize(("workers", "fault"), [(0, bad_value), (2, bad_value), (2, segfault)])
@pytest.mark.parametrize("kind", [Numbers, InBatches])
@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        ({1, 9, 11}, [[0, 2], [3, 4, 5], [6, 7, 8], [10]]),
        ({4, 6, 7, 8}, [[0, 1, 2], [3, 5], [3, 5], [9, 10, 11]]),
        ({0, 1, 2, 3, 4, 5, 7}, [[6, 8], [6, 8], [6, 8], [9, 10, 11]]),
    ],
)
def test_skip_keeps_batch_mates_and_repeats_them_only_to_keep_ranks_in_step(
    workers, fault, kind, bad, expected
):
    loader = DataLoader(
        kind(12, failing_at(bad, fault).function), 3, num_workers=workers, on_error="skip"
    )
    with pytest.warns(RuntimeWarning, match="The sample is left out") as caught:
        assert values(loader) == [batch for batch, _ in itertools.groupby(expected)]
    assert sorted(
        report.index for report in loader.failures if report.action == "skipped"
    ) == sorted(bad)
    assert not any("repeated" in str(warning.message) for warning in caught)
    with as_rank(0), pytest.warns(RuntimeWarning) as caught:
        assert values(loader) == expected
    repeats = sum("repeated in its place" in str(warning.message) for warning in caught)
    assert repeats == len(expected) - len(set(map(tuple, expected)))


def test_skip_without_batching():
    assert list(DataLoader(failing_at({0, 2}, bad_value, 4), None, on_error="skip")) == [1, 3]


@pytest.mark.parametrize("portable", ["0", "1"])
def test_skip_leaves_out_a_sample_that_hangs(portable, monkeypatch):
    monkeypatch.setenv("TORCHDATA_EXT_PORTABLE", portable)
    loader = DataLoader(
        failing_at({1}, hang_holding_the_gil, 3), 3, num_workers=1, on_error="skip", timeout=0.5
    )
    assert values(loader) == [[0, 2]]


@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_a_run_with_skips_is_repeatable_whatever_the_fault(seeding):
    def run(fault):
        dataset = Numbers(24, lambda index: (draw(), index in (4, 9, 10, 11) and fault())[0])
        return train(
            DataLoader(dataset, 3, num_workers=2, on_error="skip", seeding=seeding), stops=(None,)
        )

    assert_same(run(segfault), run(bad_value))


def test_skip_does_not_hide_a_collation_mismatch():
    with pytest.raises(RuntimeError, match="sample 4 has shape"):
        list(DataLoader(Numbers(9, lambda index: np.zeros(2 + (index == 4))), 3, on_error="skip"))


@pytest.mark.parametrize(("workers", "fault"), [(0, bad_value), (2, segfault)])
def test_a_broken_environment_raises_instead_of_emptying_the_dataset(workers, fault):
    options = {"num_workers": workers, "on_error": "skip"}
    with pytest.raises(
        WorkerCrashError, match="12 of 15 samples failed this epoch, over max_skipped=10"
    ):
        list(DataLoader(failing_at(range(3, 900), fault, 900), 3, **options))
    with pytest.raises(WorkerCrashError, match=r"max_skipped=10"):
        list(DataLoader(failing_at(range(900), fault, 900), 3, **options))
    with pytest.raises(WorkerCrashError, match="Every sample of the epoch failed"):
        list(DataLoader(failing_at(range(4), fault, 4), 2, **options))
    with as_rank(0), pytest.raises(WorkerCrashError, match="no other batch could stand in"):
        list(DataLoader(failing_at(range(4), fault, 4), 2, **options))


def test_the_budget_grows_with_the_samples_seen_and_is_for_each_epoch():
    loader = DataLoader(failing_at(range(2000, 2015), bad_value, 3000), 100, on_error="skip")
    assert [sum(map(len, loader)) for _ in range(3)] == [2985] * 3
    loader.max_skipped = 14
    with pytest.raises(WorkerCrashError, match="max_skipped=14"):
        list(loader)


def test_restarts_have_a_budget():
    assert crash_report(range(9), worker_init_fn=segfault, on_error="skip").phase == "initialising"
    dataset = failing_at(range(99), Sometimes(range(1, 999, 5), sigkill), 99)
    with pytest.raises(WorkerCrashError, match="max_restarts=4"):
        list(DataLoader(dataset, num_workers=1, on_error="retry", max_restarts=4))


@pytest.mark.parametrize("kind", [datasets.Counting, datasets.StatefulStream])
def test_a_leaking_worker_is_recycled_and_nothing_changes(kind, monkeypatch, forked):
    def run(**options):
        def collate(samples):
            return samples, os.getpid()

        seed_everything(0)
        batches = train(
            DataLoader(kind(), 2, num_workers=2, collate_fn=collate, **options), stops=(None,)
        )[:-1]
        return [batch[0] for batch, _ in batches], len({batch[1] for batch, _ in batches})

    expected, _ = run()
    leak = []
    # Not from the heap, which may have that much to spare after other tests.
    inject(
        monkeypatch,
        lambda: leak.append(mmap.mmap(-1, 8 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)),
    )
    got, workers = run(worker_memory_limit=28 << 20)
    assert_same(got, expected)
    assert workers > 4
