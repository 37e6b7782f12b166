"""`enable()` puts our engine under torch's own loaders, changes no result, and can be undone."""

import copy
import gc
import multiprocessing
import pickle
import random
import weakref

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader.datasets import Augmented, Batched, Numbers, Stream
from tests.loader.faults import failing_at, segfault
from tests.loader.waiting import Meeting, flat
from torchdata_ext import DataLoader, WorkerCrashError, diagnose, enable


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    before = dict(vars(data.DataLoader))
    yield
    after = dict(vars(data.DataLoader))
    after.pop("__slotnames__", None), before.pop("__slotnames__", None)  # Pickling caches this.
    assert after == before


def is_ours(loader):
    return type(iter(loader)).__module__.startswith("torchdata_ext")


def story(seed):
    """Three epochs of a random loader, with the things that frameworks do between them."""
    choose = random.Random(seed)
    seed_everything(seed)
    dataset, workers = choose.choice([Augmented, Batched, Stream])(), choose.choice([0, 1, 2])
    options = {
        "num_workers": workers,
        "persistent_workers": bool(workers) and choose.random() < 0.6,
    }
    if not isinstance(dataset, Stream):
        options["sampler"] = choose.choice(
            [data.RandomSampler(dataset), data.DistributedSampler(dataset, 2, 1)]
        )
    loader, seen = data.DataLoader(dataset, choose.choice([None, 4]), **options), []
    for epoch in range(3):
        batches = iter(loader)
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch + 1)  # After iter(), as Lightning does.
        seen += [list(batches), draw()]
        if choose.random() < 0.3:
            loader._iterator = None
        if workers and choose.random() < 0.3:
            loader.num_workers = 3 - loader.num_workers
            loader._iterator = None
    return seen


@pytest.mark.parametrize("seed", range(40))
def test_batches_and_random_state_are_torchs(seed):
    expected = story(seed)
    with enable() as enabled:
        assert_same(story(seed), expected)
    (ours,) = enabled.loaders
    assert ours.stats.batches == len(expected[-2])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_crash_is_reported(method):
    loader = data.DataLoader(
        failing_at({7}, segfault), 4, num_workers=1, multiprocessing_context=method
    )
    with enable(), pytest.raises(WorkerCrashError) as caught:
        list(loader)
    assert (caught.value.report.index, caught.value.report.start_method) == (7, method)


def test_failures_outlive_a_loader_that_was_never_named():
    with enable(on_error="skip") as enabled, pytest.warns(RuntimeWarning):
        assert len(flat(data.DataLoader(failing_at({7}, segfault), 4, num_workers=1))) == 11
    (ours,) = enabled.loaders
    assert isinstance(ours, DataLoader)
    assert (ours.failures[-1].index, ours.failures[-1].action, ours.stats.samples) == (
        7,
        "skipped",
        11,
    )


@pytest.mark.soak
def test_a_twin_can_be_diagnosed_afterwards():
    loader = data.DataLoader(failing_at({7}, segfault), 4, num_workers=1)
    with enable() as enabled, pytest.raises(WorkerCrashError) as caught:
        list(loader)
    assert diagnose(enabled.loaders[0], caught.value, trials=2, quiet=True).indices == [7]


def test_nothing_is_kept_alive():
    class Own(data.DataLoader):
        def __init__(self, dataset):
            super().__init__(
                dataset, 4, num_workers=1, persistent_workers=True, collate_fn=self.collate
            )

        def collate(self, samples):
            return samples

    with enable() as enabled:
        for make in (
            Own,
            lambda dataset: data.DataLoader(dataset, 4, num_workers=1, persistent_workers=True),
        ):
            loader = make(Augmented())
            list(loader)
            dataset = weakref.ref(loader.dataset)
            del loader
            if make is Own:
                gc.collect()
                gc.collect()  # The workers' finalizer held the dataset until the first.
            assert dataset() is None
            assert not multiprocessing.active_children()
        assert [ours.stats.samples for ours in enabled.loaders] == [23, 23]


def test_undoing_it_leaves_loaders_as_they_were():
    loader = data.DataLoader(range(8), 2, num_workers=1, persistent_workers=True)
    before, enabled = dict(vars(loader)), enable(on_error="retry", num_workers=2)
    batches = iter(loader)
    assert not hasattr(loader, "state_dict")
    # With the template.
    assert (loader.num_workers, len(multiprocessing.active_children())) == (1, 3)
    enabled.close()
    enabled.close()
    assert vars(loader) == before
    assert flat(batches) == list(range(8))
    del batches
    assert not multiprocessing.active_children()
    assert not is_ours(loader)
    assert flat(loader) == list(range(8))


def test_copies_and_pickles_have_nothing_of_ours():
    loader = data.DataLoader(range(8), 2)
    with enable() as enabled:
        list(loader)
        assert b"torchdata_ext.loader" not in pickle.dumps(loader)
        for other in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            other.collate_fn = sum
            assert list(other) == [1, 5, 9, 13]
        assert flat(loader) == list(range(8))
        assert len(enabled.loaders) == 4


@pytest.mark.parametrize("first", [0, 1])
def test_the_latest_applies_and_they_close_in_any_order(first):
    loader, both = data.DataLoader(range(8), 2), [enable(num_workers=1), enable(num_workers=2)]
    assert len(iter(loader)._workers) == 2
    both[first].close()
    assert len(iter(loader)._workers) == 2 - first
    both[1 - first].close()
    assert not is_ours(loader)


def test_somebody_elses_later_patch_is_kept(monkeypatch):
    original = data.DataLoader.__iter__
    with enable():
        inner = data.DataLoader.__iter__
        theirs = data.DataLoader.__iter__ = lambda loader: inner(loader)
    try:
        assert data.DataLoader.__iter__ is theirs
        assert not is_ours(data.DataLoader(range(4)))
    finally:
        data.DataLoader.__iter__ = original


def test_subclasses_keep_their_ways():
    class Own(data.DataLoader):
        stats = on_error = device = "its own"

        def __iter__(self):
            return (batch + 100 for batch in super().__iter__())

        @property
        def _index_sampler(self):
            return [[3, 2], [1]]

    with enable() as enabled:
        assert flat(Own(range(4), 2)) == [103, 102, 101]
    assert enabled.loaders[0].stats.batches == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_some_loaders_stay_on_torch_and_say_why():
    class Own(data.DataLoader):
        def _get_iterator(self):
            return super()._get_iterator()

    running = data.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    list(running)
    pipe = data.DataLoader(data.datapipes.iter.IterableWrapper(range(4)), 2)
    with enable(on_error="skip") as enabled:
        for loader, reason in [
            (Own(range(4), 2), "_get_iterator"),
            (pipe, "DataPipes"),
            (running, "already running"),
        ]:
            with pytest.warns(UserWarning, match=f"{reason}.*without on_error"):
                assert flat(loader) == [0, 1, 2, 3]
            assert reason in enabled.loaders[-1].stats.engine_reason


def test_our_own_loaders_and_those_inside_workers_are_left_alone():
    inside = Numbers(2, lambda _: is_ours(data.DataLoader(range(2))))
    with enable(num_workers=2) as enabled:
        assert list(DataLoader(inside, None, num_workers=1)) == [False, False]
    assert enabled.loaders == []


def test_options_apply_where_they_can():
    with enable(concurrency=4, num_workers=1, persistent_workers=True) as enabled:
        loader = data.DataLoader(Meeting(4, 4), 4)
        assert torch.equal(next(iter(loader))[1].sort()[0], next(iter(loader))[1].sort()[0])
        with pytest.warns(UserWarning, match="is not applied to the loader of Stream") as caught:
            assert len(list(data.DataLoader(Stream(8), 4))) == 2
        assert len(caught) == 2
        assert [ours.stats.num_workers for ours in enabled.loaders] == [1, 0]
    with enable(num_workers=0):
        assert flat(
            data.DataLoader(range(4), num_workers=2, timeout=5, persistent_workers=True)
        ) == [0, 1, 2, 3]


def test_auto_gives_the_batches_of_any_fixed_count():
    def epochs(**options):
        loader = data.DataLoader(Augmented(), 4, shuffle=True)
        with enable(seed=3, **options):
            return [list(loader) for _ in range(3)]

    found = epochs(num_workers="auto")
    assert_same(found, epochs(num_workers=2, seeding="batch"))
    assert not torch.equal(found[0][0][0], found[1][0][0])
    with (
        enable(num_workers="auto") as enabled,
        pytest.warns(UserWarning, match="'auto' is not applied"),
    ):
        assert len(list(data.DataLoader(Stream(8), 4, num_workers=1))) == 2
    assert enabled.loaders[0].stats.num_workers == 1


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"batch_size": 4}, TypeError),
        ({"on_error": "ignore"}, ValueError),
        ({"seed": 1}, ValueError),
    ],
)
def test_bad_options_are_refused_at_once(options, error):
    with pytest.raises(error, match=next(iter(options))):
        enable(**options)
