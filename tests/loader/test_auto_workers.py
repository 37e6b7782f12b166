import copy
import errno
import io
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import socket
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DistributedSampler, get_worker_info

from tests import internals
from tests.helpers import assert_same, draw, run_python, seed_everything
from tests.loader.datasets import Augmented, Batched, Counting, LazySampler, Numbers, Stream
from tests.loader.faults import failing_at, raising, segfault
from torchdata_ext import DataLoader, WorkerCrashError

pytestmark = pytest.mark.slow

METHODS = multiprocessing.get_all_start_methods()
needs_fork = pytest.mark.skipif("fork" not in METHODS, reason="only forked workers have a template")


@pytest.fixture
def resize(monkeypatch):
    """Switch the policy off, and return a function that resizes a running loader in its place."""
    internals.replace(monkeypatch, tune=lambda plan, reading, limits: plan)
    return internals.resize


def iterate_until(loader, condition, step=lambda: None):
    deadline = time.monotonic() + 100
    while time.monotonic() < deadline:
        for _ in loader:
            step()
            if condition(loader.stats):
                return
    raise AssertionError(loader.stats)


def where(_):
    info = get_worker_info()
    return (info.id, info.num_workers, os.getppid()) if info else None


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.filterwarnings("ignore:.*loader.failures has the report")
@pytest.mark.parametrize("seed", range(80))
def test_resizes_kills_and_resumes_change_nothing(seed, resize, monkeypatch):
    rng = random.Random(seed)
    if rng.random() < 0.2:
        monkeypatch.setenv("TORCHDATA_EXT_PORTABLE", "1")
    kind, form, size = (
        rng.choice([Augmented, Batched]),
        rng.choice(["tuple", "dict", "large"]),
        rng.choice([1, 2, 3]),
    )
    order = rng.choice([dict, lambda: {"shuffle": True}, lambda: {"sampler": LazySampler(41)}])
    on_error = rng.choice(["raise", "retry"])

    def make(workers):
        persistent = workers != 0 and rng.random() < 0.6
        options = {"persistent_workers": persistent, "on_error": on_error, **order()}
        return DataLoader(
            kind(41, form), size, num_workers=workers, seeding="batch", seed=seed, **options
        )

    seed_everything(seed)
    fixed = make(0)
    expected = [(batch, draw()) for _ in range(3) for batch in fixed]
    seed_everything(seed)
    loader, got = make("auto"), []
    while len(got) < len(expected):
        for batch in (batches := iter(loader)):
            got.append((batch, draw()))
            chance, is_auto = rng.random(), bool(loader.stats.tuning)
            if chance < 0.25 and is_auto:
                resize(loader, rng.randint(1, 4), rng.randint(1, 4), wait=rng.random() < 0.7)
            elif 0.25 < chance < 0.32 and on_error == "retry" and batches._workers:
                (victim := rng.choice(batches._workers)).kill()
                victim.join()
            elif chance > 0.96 and len(got) < len(expected):
                state = saved(loader.state_dict())
                loader.close()
                (loader := make(rng.choice(["auto", "auto", "auto", 0, 2]))).load_state_dict(state)
                break
    loader.close()
    assert_same(got, expected)


@pytest.mark.parametrize("method", METHODS)
def test_it_resizes_under_each_start_method(method, resize):
    dataset = Numbers(60, lambda index: (where(index), draw()))
    expected = [
        noise for _, noise in DataLoader(dataset, None, seed=1, seeding="batch", collate_fn=tuple)
    ]
    options = {"seed": 1, "collate_fn": tuple, "multiprocessing_context": method}
    with DataLoader(dataset, None, num_workers="auto", **options) as loader:
        batches, got = iter(loader), []
        for workers in (1, 2, 1):
            resize(loader, workers)
            got += itertools.islice(batches, 20)
            assert loader.stats.num_workers == workers
        places = [place for place, _ in got]
        assert {place[0] for place in places[:20]} == {0}
        assert {place[0] for place in places[20:40]} == {0, 1}
        assert places[-1][0] == 0
        (most,) = {place[1] for place in places}
        assert most >= 16
    assert_same([noise for _, noise in got], expected)


@needs_fork
def test_late_workers_come_from_the_process_as_it_was_at_iter(resize):
    lock, dataset = threading.Lock(), Numbers(40)

    def load(index):
        assert lock.acquire(timeout=5), "This worker was forked while a thread held the lock."
        lock.release()
        return *where(index), dataset.length

    dataset.function = load
    with DataLoader(dataset, None, num_workers="auto", multiprocessing_context="fork") as loader:
        batches = iter(loader)
        dataset.length = 41
        with lock:
            resize(loader, 3)
            got = list(batches)
    assert {batch[0] for batch in got} == {0, 1, 2}
    assert {batch[3] for batch in got} == {40}
    assert os.getpid() not in {batch[2] for batch in got}


@needs_fork
def test_a_killed_template_costs_no_batch(resize):
    with DataLoader(
        Numbers(30), None, num_workers="auto", multiprocessing_context="fork"
    ) as loader:
        batches = iter(loader)
        (template,) = [one for one in multiprocessing.active_children() if "template" in one.name]
        template.kill()
        while template.is_alive():
            template.join(0.01)
        resize(loader, 2, wait=False)
        assert list(batches) == list(range(30))
        assert loader.stats.num_workers == 1 and "their copy of the dataset" in loader.stats.tuning


@needs_fork
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), signal.SIGKILL)", "pass"])
def test_no_process_outlives_the_script(ending):
    code = f"""
        import multiprocessing, os, signal
        from torchdata_ext import DataLoader
        batches = iter(DataLoader(range(99), num_workers="auto", multiprocessing_context="fork"))
        next(batches)
        print(*[one.pid for one in multiprocessing.active_children()], flush=True)
        {ending}
    """
    done = run_python(code, check=False)
    pids = done.stdout.split()
    assert (len(pids), done.stderr) == (2, "")
    deadline = time.monotonic() + 30
    for pid in map(int, pids):
        while psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_crash_is_reported_as_with_a_fixed_count():
    with pytest.raises(WorkerCrashError) as caught:
        list(DataLoader(failing_at({5}, segfault), 2, num_workers="auto"))
    assert (caught.value.report.index, caught.value.report.exit_code) == (5, -signal.SIGSEGV)


@pytest.mark.filterwarnings("ignore:.*loader.failures has the report")
def test_skips_and_stand_ins_survive_a_shrinking_pool(resize):
    dataset = failing_at({6, 7, 9, 20, 21}, raising(KeyError()), 30)
    expected = list(DataLoader(dataset, 2, on_error="skip", seeding="batch"))
    loader, got = DataLoader(dataset, 2, on_error="skip", num_workers="auto"), []
    for batch, workers in zip(loader, itertools.cycle([4, 4, 1])):
        got.append(batch)
        resize(loader, workers)
    assert_same(got, expected)
    assert [report.index for report in loader.failures] == [6, 7, 9, 20, 21]


@pytest.mark.parametrize("method", METHODS)
def test_late_workers_get_the_dataset_that_the_first_one_got(method, resize):
    labels = [0] * 30
    options = {"num_workers": "auto", "persistent_workers": True, "multiprocessing_context": method}
    with DataLoader(
        Numbers(30, lambda index: (labels[index], where(index)[0])), None, **options
    ) as loader:
        list(loader)
        labels[:] = [1] * 30
        batches = iter(loader)
        resize(loader, 2)
        assert set(map(tuple, batches)) == {(0, 0), (0, 1)}


class Told(Numbers):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return self.epoch


def test_a_late_worker_hears_of_the_epoch(resize):
    with DataLoader(Told(30), None, num_workers="auto", persistent_workers=True) as loader:
        for epoch, workers in enumerate([1, 3, 1, 2]):
            loader.set_epoch(epoch)
            batches = iter(loader)
            resize(loader, workers)
            assert set(batches) == {epoch}


def test_it_grows_for_a_dataset_that_waits_and_shrinks_behind_a_slow_step():
    with DataLoader(Numbers(10**6, lambda _: time.sleep(0.05) or 0), num_workers="auto") as loader:
        iterate_until(loader, lambda stats: stats.num_workers >= 8 and "trying" not in stats.tuning)
        assert f"{loader.stats.num_workers}, " in str(loader.stats)
        assert loader.stats.tuning in str(loader.stats) or len(loader.stats.tuning) > 90
        iterate_until(loader, lambda stats: stats.num_workers <= 2, step=lambda: time.sleep(0.06))


def test_the_users_code_never_runs_in_the_training_process(monkeypatch):
    """Short, cheap epochs would be quicker there, but what it changes in place would then
    pile up.
    """
    rows, readings = torch.zeros(64), internals.spy(monkeypatch, "tune")
    internals.replace(monkeypatch, quick_epoch_seconds=0)
    loader = DataLoader(
        Numbers(64, lambda index: rows[index].add_(1)),
        8,
        num_workers="auto",
        multiprocessing_context="fork",
    )
    while len(readings) < 12:
        assert torch.cat(list(loader)).tolist() == [1] * 64
    assert min(count for reading in readings for count in reading.arguments[-1].counts) == 1


def test_it_carries_on_when_the_system_refuses_a_worker(resize, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EAGAIN, "Resource temporarily unavailable")

    with DataLoader(Numbers(20), None, num_workers="auto") as loader:
        batches = iter(loader)
        internals.replace(monkeypatch, start_worker=refuse)
        resize(loader, 4, wait=False)
        assert list(batches) == list(range(20))
        assert (loader.stats.num_workers, "refused" in loader.stats.tuning) == (1, True)


def test_the_policy_is_told_of_cores_and_memory(monkeypatch):
    seen = []
    room = internals.get("room")(free=900, limit=2000)
    internals.replace(
        monkeypatch, core_share=lambda: 3.0, local_ranks=lambda: 2, memory_room=lambda: room
    )
    internals.replace(monkeypatch, tune=lambda plan, reading, limits: seen.append(limits) or plan)
    with DataLoader(Numbers(10**6), num_workers="auto") as loader:
        iterate_until(loader, lambda _: seen)
    assert (seen[0].cores, seen[0].spare_bytes) == (3, (900 - 2 * 100) / 2)


def test_a_default_socket_timeout_does_not_reach_workers():
    socket.setdefaulttimeout(1e-4)
    try:
        assert len([time.sleep(0.002) for _ in DataLoader(range(9), num_workers="auto")]) == 9
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.parametrize(
    ("dataset", "reason"), [(Stream(), "iterable dataset"), (Counting(), "state_dict")]
)
def test_datasets_whose_results_depend_on_the_workers_are_refused(dataset, reason):
    with pytest.raises(ValueError, match=reason):
        DataLoader(dataset, num_workers="auto")
    (loader := DataLoader(dataset)).num_workers = "auto"
    with pytest.raises(ValueError, match=reason):
        iter(loader)


def test_other_words_and_other_seeding_are_refused():
    with pytest.raises(ValueError, match='integer or "auto"'):
        DataLoader(range(3), num_workers="all")
    (loader := DataLoader(range(3), num_workers="auto")).seeding = "worker"
    with pytest.raises(ValueError, match='needs seeding="batch"'):
        iter(loader)


def rebuilt(loader):
    names = "dataset", "sampler", "num_workers", "prefetch_factor", "seeding", "seed"
    return DataLoader(**{name: vars(loader)[name] for name in names})


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one)), rebuilt]
)
def test_a_copy_stays_automatic(clone):
    loader = DataLoader(Augmented(5), num_workers="auto", seed=3)
    expected = list(loader)
    assert_same(list(other := clone(loader)), expected)
    assert other.stats.tuning
    assert internals.chooses_read_ahead(other)


def test_num_workers_reads_as_a_count_that_torch_accepts():
    loader = DataLoader(range(4), num_workers="auto")
    assert 1 <= loader.num_workers <= 8
    assert len(list(torch.utils.data.DataLoader(range(4), num_workers=loader.num_workers))) == 4


def test_assigning_switches_it_on_and_off():
    sampler = DistributedSampler(range(9), 1, 0)
    fixed = DataLoader(Augmented(9), sampler=sampler, seeding="batch", seed=1)
    with DataLoader(
        Augmented(9), sampler=sampler, num_workers="auto", seed=1, persistent_workers=True
    ) as loader:
        for workers in ("auto", 3, "auto"):
            loader.num_workers = workers
            assert_same(list(loader), list(fixed))
            assert (loader.stats.tuning is not None) == (workers == "auto")
    (plain := DataLoader(range(3))).num_workers = "auto"
    assert (len(list(plain)), plain.seeding) == (3, "batch")
