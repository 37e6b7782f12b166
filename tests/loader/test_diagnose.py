import ctypes
import os
import random

import pytest
import torch

from tests import internals
from tests.helpers import draw, run_python, seed_everything
from tests.loader.datasets import Numbers, Stream
from tests.loader.faults import compile_c, failing_at, segfault
from torchdata_ext import BucketBatchSampler, DataLoader, FailureReport, WorkerCrashError, diagnose

pytestmark = pytest.mark.slow


@pytest.fixture
def no_spawn(monkeypatch):
    """Each spawn takes seconds, and two tests below cover it."""
    internals.replace(monkeypatch, vary_start_method=lambda self: {})


def report_of(loader):
    with pytest.raises(WorkerCrashError) as caught:
        while True:
            list(loader)
    return FailureReport.from_json(caught.value.report.to_json())


def test_a_bad_sample(capsys, forked):
    loader = DataLoader(failing_at({17}, segfault, 40), 8, shuffle=True, num_workers=2)
    found = diagnose(loader, report_of(loader))
    assert (found.verdict, found.indices, found.failed, found.trials) == (
        "bad sample",
        [17],
        10,
        10,
    )
    text = capsys.readouterr().out
    assert (
        "(fork) failed 10 of 10" in text
        and "(spawn) failed 2 of 2" in text
        and "one thread" in text
    )
    with pytest.raises(WorkerCrashError, match="sample 17"):
        exec(found.reproducer, {"DataLoader": DataLoader, "loader": loader})


def test_bisects_where_no_breadcrumb_helps(no_spawn):
    loader = DataLoader(
        range(64), 32, num_workers=1, collate_fn=lambda batch: {37, 58} <= set(batch) and segfault()
    )
    report = report_of(loader)
    assert report.index is None
    assert diagnose(loader, report, trials=2).indices == [37, 58]


@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_replays_the_recorded_random_state(no_spawn, seeding):
    seed_everything(0)
    loader = DataLoader(
        Numbers(5000, lambda _: random.random() < 0.001 and segfault()),
        4,
        num_workers=2,
        seeding=seeding,
    )
    found = diagnose(loader, report_of(loader), trials=3)
    assert (found.verdict, found.failed) == ("bad sample", 3)
    assert "augmentations" in str(found)


def test_without_a_report_it_finds_one_and_leaves_the_caller_alone(no_spawn):
    def make(dataset):
        return DataLoader(dataset, batch_sampler=BucketBatchSampler(range(40), batch_size=4))

    loader = make(failing_at({9}, os.abort, 40))
    seed_everything(0)
    expected = draw()
    seed_everything(0)
    assert diagnose(loader, trials=2).indices == [9]
    assert draw() == expected
    assert list(loader.batch_sampler) == list(make(range(40)).batch_sampler)
    assert diagnose(make(range(40))).verdict == "not reproduced"


def test_exceptions_and_iterable_datasets(no_spawn):
    class Broken(Stream):
        def __iter__(self):
            return (segfault() if n == 5 else n for n in range(9))

    loader = DataLoader(Numbers(9, lambda index: torch.zeros(2 + (index == 4))), 3)
    assert diagnose(loader, trials=2).indices in ([3, 4], [4, 5])
    assert "its batch 2" in diagnose(DataLoader(Broken(), 2, num_workers=1), trials=2).summary


def test_when_every_sample_fails_none_is_blamed(no_spawn):
    for options in (
        {"dataset": Numbers(9, segfault)},
        {"dataset": range(9), "worker_init_fn": segfault},
    ):
        assert (
            diagnose(DataLoader(num_workers=1, **options), trials=2).verdict == "broken environment"
        )


def test_a_kill_from_outside_is_not_reproduced():
    loader = DataLoader(range(100), num_workers=1)
    batches = iter(loader)
    batches._workers[0].kill()
    with pytest.raises(WorkerCrashError) as caught:
        list(batches)
    found = diagnose(loader, caught.value, seconds=0.5)
    assert (found.verdict, found.failed) == ("not reproduced", 0)


@pytest.mark.soak
def test_gluons_hang_openmp_used_before_the_fork(tmp_path):
    source = """
        int copy(int value) {
            int total = 0;
            #pragma omp parallel for reduction(+:total) num_threads(4)
            for (int k = 0; k < 4; k++) total += value;
            return total / 4;
        }
    """
    # No __main__ guard, as in most scripts written for fork.
    script = f"""
        import ctypes
        from torchdata_ext import DataLoader, WorkerCrashError, diagnose

        class Copies:
            def __getitem__(self, index):
                return ctypes.CDLL("{compile_c(tmp_path, source, "-fopenmp")}").copy(index)

        print("start", Copies()[1], flush=True)
        loader = DataLoader(
            Copies(), 2, sampler=range(8), num_workers=1, timeout=1, on_error="skip"
        )
        try:
            list(loader)
        except WorkerCrashError as error:
            print(error.report.kind, diagnose(loader, error.report, quiet=True).verdict)
        assert all(report.action == "retried" for report in loader.failures)
    """
    assert run_python(script, tmp_path).stdout == "start 1\nopenmp_after_fork fork-unsafe library\n"


def test_gluons_segfault_that_no_sample_causes(tmp_path, forked):
    source = """
        #include <sys/mman.h>
        #include <sys/random.h>
        /* A shared segment is now and then released while still in use. */
        int through_segment(int value) {
            int *segment = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
            unsigned chance;
            getrandom(&chance, sizeof chance, 0);
            if (chance % 3000 == 0) munmap(segment, 4096);
            *segment = value;
            munmap(segment, 4096);
            return value;
        }
    """
    library = ctypes.CDLL(compile_c(tmp_path, source, "-O0"))
    loader = DataLoader(Numbers(5000, library.through_segment), 4, shuffle=True, num_workers=2)
    found = diagnose(loader, report_of(loader))
    assert (found.verdict, found.indices) == ("intermittent fault", [])
    assert "different samples" in found.summary
