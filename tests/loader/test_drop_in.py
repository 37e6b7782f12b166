"""Behaviour of torch's loader, beyond which batches it gives."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same
from tests.loader.datasets import Numbers, Stream
from torchdata_ext import DataLoader


def values(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"prefetch_factor": 0, "num_workers": 1},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"multiprocessing_context": "clone", "num_workers": 1},
        {"multiprocessing_context": object(), "num_workers": 1},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
        {"dataset": [], "shuffle": True},
        {"dataset": Stream(), "shuffle": True},
    ],
)
def test_refuses_what_torch_refuses(options):
    with pytest.raises((ValueError, TypeError, AssertionError)) as theirs:
        iter(data.DataLoader(**{"dataset": range(4), **options}))
    with pytest.raises(theirs.type):
        iter(DataLoader(**{"dataset": range(4), **options}))


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": "ignore"},
        {"seeding": "sample"},
        {"seed": 1},
        {"max_restarts": -1},
        {"stall_warning": 0},
    ],
)
def test_refuses_wrong_options_of_its_own(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DataLoader(range(4), **options)


def test_generic_subclass_and_copies():
    loader = DataLoader[int](range(4), 2, on_error="retry")
    assert isinstance(loader, data.DataLoader)
    running = iter(loader)
    for other in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert (other.on_error, values(other)) == ("retry", [[0, 1], [2, 3]])
    assert len(running) == 2
    with pytest.raises(NotImplementedError):
        pickle.dumps(running)


@pytest.mark.parametrize("workers", [0, 2])
def test_next_after_an_exception(workers):
    batches = iter(DataLoader(Numbers(3, lambda index: 6 // (index - 1)), num_workers=workers))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert values(batches) == [[6]]


def test_several_iterators_and_threads():
    loader = DataLoader(range(40), 4, num_workers=2)
    expected = torch.arange(40).view(10, 4).tolist()
    assert [(a.tolist(), b.tolist()) for a, b in zip(loader, loader, strict=True)] == [
        (x, x) for x in expected
    ]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(values, [loader] * 6)) == [expected] * 6
        batches = pool.submit(iter, loader).result()
    assert values(batches) == expected  # The thread that forked the workers has ended.


def test_workers_end_with_the_epoch_the_iterator_or_close():
    # A worker that is slow to start is killed rather than waited for.
    started = multiprocessing.Semaphore(0)
    loader = DataLoader(range(40), num_workers=2, worker_init_fn=lambda _: started.release())
    for stop in (
        list,
        lambda batches: batches._shutdown_workers(),
        lambda _: loader.close(),
        lambda _: None,
    ):
        batches = iter(loader)
        workers = batches._workers
        assert [worker.is_alive() for worker in workers] == [True, True]
        assert all(started.acquire(timeout=60) for _ in workers)
        stop(batches)
        del batches
        assert [worker.exitcode for worker in workers] == [0, 0]


def test_persistent_workers_stay_until_the_loader_goes():
    with DataLoader(range(4), num_workers=2, persistent_workers=True) as loader:
        first = iter(loader)
        assert values(loader) == values(loader) == [[0], [1], [2], [3]]
        assert iter(loader) is first
    assert not multiprocessing.active_children()
    assert len(list(loader)) == 4
    del loader
    assert not multiprocessing.active_children()


def test_out_of_order_delivery_passes_a_slow_batch():
    release = multiprocessing.Event()
    dataset = Numbers(8, lambda index: index if index else int(not release.wait(60)))
    batches = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    assert [next(batches) for _ in range(3)] == [1, 3, 4]
    release.set()
    assert sorted(batches) == [0, 2, 5, 6, 7]


def test_a_late_batch_is_still_delivered_after_a_timeout():
    asked, release = multiprocessing.Event(), multiprocessing.Event()
    dataset = Numbers(2, lambda index: asked.set() or release.wait(60))
    batches = iter(DataLoader(dataset, None, num_workers=1, timeout=0.5))
    assert asked.wait(60)  # A worker that isn't forked may take longer than the timeout to start.
    with pytest.raises(RuntimeError, match=r"timed out after 0\.5 seconds"):
        next(batches)
    release.set()
    assert list(batches) == [True, True]


def test_failed_worker_init_fn_keeps_its_error():
    batches = iter(DataLoader(range(4), num_workers=1, worker_init_fn=lambda _: 1 / 0))
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="while the worker was starting"):
            next(batches)


def test_a_samplers_error_comes_after_the_batches_before_it():
    batches = iter(DataLoader(range(9), sampler=(4 // n for n in (4, 2, 0)), num_workers=2))
    assert [next(batches), next(batches)] == [1, 2]
    with pytest.raises(ZeroDivisionError):
        next(batches)


def test_indices_of_any_type_and_size():
    indices = [{"a", "b"}, "x" * 3_000_000, threading.Lock(), (1, 2)]
    batches = iter(DataLoader(Numbers(0, len), None, sampler=indices, num_workers=2))
    assert [next(batches), next(batches)] == [2, 3_000_000]
    with pytest.raises(TypeError, match="indices can't be pickled"):
        next(batches)
    assert list(batches) == [2]


def test_more_items_than_the_reported_length_warn():
    class Understated(Stream):
        def __len__(self):
            return 2

    loader = DataLoader(Understated(3), None)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="reported to be 2"):
        list(loader)


def test_datapipes_go_to_torchs_iterator():
    pipe = data.datapipes.iter.IterableWrapper(range(6)).sharding_filter()
    assert_same(
        list(DataLoader(pipe, 2, num_workers=2)), list(data.DataLoader(pipe, 2, num_workers=2))
    )
    with pytest.raises(ValueError, match="DataPipes"):
        DataLoader(pipe, on_error="skip")


def test_next_shows_in_the_profiler():
    with torch.profiler.profile() as profile:
        list(DataLoader(range(2)))
    assert any(event.name.startswith("enumerate(DataLoader)") for event in profile.events())


def test_a_loader_inside_a_worker():
    dataset = Numbers(3, lambda index: next(iter(DataLoader([torch.full((9000,), index)] * 2, 2))))
    assert_same(
        list(DataLoader(dataset, None, num_workers=1)), [torch.full((2, 9000), n) for n in range(3)]
    )
