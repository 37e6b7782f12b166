"""Resuming and retrying are exact, or refused."""

import itertools
import os
import random

import pytest
import torch
from torch.utils import data

from tests import internals
from tests.helpers import as_rank, assert_same, draw, seed_everything
from tests.loader.datasets import (
    Augmented,
    Counting,
    Numbers,
    StatefulSampler,
    StatefulStream,
    Stream,
)
from tests.loader.faults import Sometimes, failing_at, raising, sigkill
from tests.loader.test_recovery import inject
from tests.loader.test_resume import saved
from torchdata_ext import DataLoader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(
        "ignore:DataLoader.*loader.failures has the report", "ignore:.*private random"
    ),
]

flaky = raising(OSError("only once"))


def resumed_after(count, make, epochs=1, exact=True):
    """The batches of an interrupted run, and those of its resumed twin."""
    first, second = make(), make()
    batches = iter(first)
    seen = [next(batches) for _ in range(count)]
    second.load_state_dict(saved(first), exact=exact)
    first.close()
    with second:
        return seen + [batch for _ in range(epochs) for batch in second]


class Resetting:
    """Its state goes back to the start as it ends."""

    at = 0

    def __iter__(self):
        while self.at < 40:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Batches:
    """A batch sampler of the user's own."""

    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(data.BatchSampler(self.sampler, 6, False))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own", [False, True])
def test_nothing_is_left_after_the_last_partial_batch(workers, own):
    def make():
        order = (
            {"batch_sampler": Batches(Resetting())}
            if own
            else {"batch_size": 6, "sampler": Resetting()}
        )
        return DataLoader(range(40), **order, num_workers=workers)

    assert torch.cat(resumed_after(7, make, epochs=2)).tolist() == list(range(40)) * 2


@pytest.mark.parametrize("bad", [4, 8])
def test_skipping_resumes_with_its_stand_in(bad):
    def make():
        return DataLoader(failing_at({bad}, flaky, 9), on_error="skip")

    assert_same(resumed_after(bad, make), list(make()))
    with as_rank(0):
        assert_same(resumed_after(bad, make), list(make()))


def test_skipping_resumes_with_its_budget():
    def make():
        return DataLoader(failing_at({1, 3, 5}, flaky, 8), 2, on_error="skip", max_skipped=2)

    with pytest.raises(RuntimeError, match="3 of 6 samples failed"):
        resumed_after(2, make)


def test_a_reloaded_loader_does_not_look_finished():
    loader = DataLoader(range(100), 4, num_workers=1, persistent_workers=True)
    with loader:
        with pytest.raises(RuntimeError, match=r"load_state_dict\(\) stopped this iterator"):
            for _ in loader:
                loader.load_state_dict(loader.state_dict())
        assert len(list(loader)) == 24


def test_a_distributed_sampler_sets_the_epoch_only_when_it_is_told():
    def noise(calls):
        sampler = data.DistributedSampler(range(4), 2, 0, shuffle=False)
        loader = DataLoader(
            Numbers(4, lambda _: random.random()), 2, sampler=sampler, seeding="batch", seed=1
        )
        return [
            (epoch is None or sampler.set_epoch(epoch), next(iter(loader)).tolist())[1]
            for epoch in calls
        ]

    zero, one, two = noise([0, 1, 2])
    assert noise([None, 0, 1, 1, None]) == [zero, zero, one, one, two]
    assert noise([None, None, None]) == [zero, one, two] and zero != one != two


class Rewinding(data.IterableDataset):
    """It is its own iterator, so a state that comes before `iter()` is lost."""

    at = 0

    def __init__(self, fault=lambda: None):
        self.fault = fault

    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        self.fault()
        if self.at == 6:
            raise StopIteration
        self.at += 1
        return self.at - 1

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_is_its_own_iterator_gets_its_state_after_iter(workers):
    loader = DataLoader(
        Rewinding(Sometimes({5}, flaky)), None, num_workers=workers, on_error="retry"
    )
    assert list(itertools.islice(loader, 20)) == list(range(6))
    assert resumed_after(4, lambda: DataLoader(Rewinding(), None, num_workers=workers)) == list(
        range(6)
    )


class HoldsTorchsGenerator(Augmented):
    def state_dict(self):
        return {"generator": torch.get_rng_state()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["generator"])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [0, 2])
def test_a_state_that_holds_torchs_generator(workers, count):
    loader, resumed = (
        DataLoader(HoldsTorchsGenerator(), 4, shuffle=True, num_workers=workers) for _ in range(2)
    )
    batches = iter(loader) if count else loader
    for _ in range(count):
        next(batches)
    resumed.load_state_dict(saved(loader))
    expected = list(batches)
    assert_same(list(resumed), expected)


class Hub(data.IterableDataset):
    """Like Hugging Face's streams, its state lacks the shuffle buffer, and is applied again at
    every later `iter()`.
    """

    at = start = 0

    def __init__(self, buffer, fault=lambda: None, noise=lambda: 0):
        self.buffer, self.fault, self.noise = buffer, fault, noise

    def __iter__(self):
        self.at, held, rng = self.start, [], random.Random(0)
        while self.at < 30 or held:
            while self.at < 30 and len(held) < self.buffer:
                held.append(self.at)
                self.at += 1
            self.fault()
            yield held.pop(rng.randrange(len(held))) + self.noise()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


MODES = [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("buffer", [1, 8])
@pytest.mark.parametrize("call", [2, 14, 29])
def test_a_retry_on_a_stream_whose_state_lacks_something_changes_nothing(mode, buffer, call):
    expected = list(DataLoader(Hub(buffer), 3)) * 3
    for fault in [flaky, sigkill] if mode else [flaky]:
        with DataLoader(
            Hub(buffer, Sometimes({call}, fault)), 3, **mode, on_error="retry"
        ) as loader:
            assert_same([*loader, *loader, *loader], expected)
        assert len(loader.failures) == 1


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("buffer", [1, 8])
@pytest.mark.parametrize(("count", "size"), [(1, 3), (5, 3), (10, 3), (8, 4)])
def test_nor_does_resuming_it(mode, buffer, count, size):
    got = resumed_after(count, lambda: DataLoader(Hub(buffer), size, **mode), epochs=3)
    assert_same(got, list(DataLoader(Hub(buffer), size)) * 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_made_again_is_neither_retried_nor_resumed_unasked(workers):
    def make(fault=lambda: None, **options):
        return DataLoader(
            Hub(1, fault, lambda: os.urandom(1)[0] / 256), 3, num_workers=workers, **options
        )

    with pytest.raises(RuntimeError, match="can't be done again without changing the data"):
        list(make(Sometimes({14}, sigkill if workers else flaky), on_error="retry"))
    with pytest.raises(ValueError, match=r"leaves something out.*exact=False"):
        resumed_after(4, make)
    assert torch.cat(resumed_after(4, make, exact=False)).long().tolist() == list(range(30))


class Unseeded(data.IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), 12))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_stream_without_state_that_comes_in_another_order_is_refused(workers, on_error):
    def make():
        return DataLoader(Unseeded(), 3, num_workers=workers, on_error=on_error)

    with pytest.raises(ValueError, match=r"has no state_dict.*exact=False"):
        resumed_after(2, make)
    assert len(resumed_after(2, make, exact=False)) == 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shuffle_buffer_is_filled_again_however_far_that_is(workers, monkeypatch, forked):
    def make():
        return DataLoader(Hub(8), 3, num_workers=workers)

    internals.replace(monkeypatch, most_replayed=5)
    assert_same(resumed_after(5, make), list(make()))
    # It went on from the state, without the buffer.
    assert len(torch.cat(resumed_after(5, make, exact=False))) < 30


def drawn_one_by_one(count):
    left = list(range(count))
    while left:
        yield left.pop(random.randrange(len(left)))


class DrawingStream(data.IterableDataset):
    def __iter__(self):
        return drawn_one_by_one(40)


class DrawingSampler:
    def __iter__(self):
        return drawn_one_by_one(40)


@pytest.mark.parametrize(
    "source", [{"dataset": DrawingStream()}, {"dataset": range(40), "sampler": DrawingSampler()}]
)
def test_an_order_that_shares_the_steps_random_stream_is_refused_with_a_remedy_that_works(source):
    def run(step, **options):
        seed_everything(0)
        first, second = (DataLoader(**source, batch_size=4, **options) for _ in range(2))
        seen = [(batch, step())[0] for batch in itertools.islice(first, 5)]
        second.load_state_dict(saved(first))
        return sorted(torch.cat(seen + list(second)).tolist())

    with pytest.raises(ValueError, match=r'seeding="batch".*exact=False'):
        run(random.random)
    assert run(random.random, seeding="batch") == run(int) == list(range(40))


def test_a_stream_whose_augmentations_share_the_steps_random_stream_resumes():
    seed_everything(0)
    first, second = (DataLoader(Stream(), 4) for _ in range(2))
    batches = iter(first)
    for _ in range(3):
        next(batches), draw()
    second.load_state_dict(saved(first))
    expected = list(batches)
    assert_same(list(second), expected)


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return data.DataLoader._get_iterator(self)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(data.datapipes.iter.IterableWrapper(range(8)), 2),
        lambda: OwnIterator(range(8), 2),
    ],
)
def test_torchs_iterator_resumes_only_between_epochs(make):
    with pytest.raises(ValueError, match=r"can only begin an epoch again.*exact=False"):
        resumed_after(2, make)
    assert len(resumed_after(2, make, exact=False)) == 6
    assert [len(resumed_after(count, make)) for count in (0, 4)] == [4, 8]


class Epochs(data.IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield self.epoch


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_set_epoch_reaches_datasets_in_persistent_workers():
    with DataLoader(Epochs() + Epochs(), None, num_workers=1, persistent_workers=True) as loader:
        assert [(loader.set_epoch(epoch), list(loader))[1] for epoch in (3, 4, 1)] == [
            [3, 3],
            [4, 4],
            [1, 1],
        ]


class Reseeded(Counting):
    def set_epoch(self, epoch):
        self.random.seed(epoch)


@pytest.mark.parametrize("fault", [flaky, sigkill])
@pytest.mark.parametrize("call", [5, 9, 13])
def test_a_retry_neither_repeats_nor_loses_the_datasets_set_epoch(monkeypatch, fault, call, forked):
    def run():
        seed_everything(0)
        with DataLoader(
            Reseeded(8), 2, num_workers=1, persistent_workers=True, on_error="retry"
        ) as loader:
            return [(loader.set_epoch(epoch), list(loader))[1] for epoch in range(2)], len(
                loader.failures
            )

    expected, _ = run()
    inject(monkeypatch, Sometimes({call}, fault))
    assert_same(run(), (expected, 1))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", [Counting, StatefulStream, StatefulSampler])
def test_a_costly_state_is_rarely_asked_for_and_still_resumes(
    costly_states, monkeypatch, kind, workers
):
    def make():
        seed_everything(0)
        options = (
            {"dataset": Augmented(60), "sampler": kind(60)}
            if kind is StatefulSampler
            else {"dataset": kind(60)}
        )
        return DataLoader(**options, batch_size=2, num_workers=workers)

    calls, state_dict = torch.zeros(()).share_memory_(), kind.state_dict
    monkeypatch.setattr(kind, "state_dict", lambda self: (calls.add_(1), state_dict(self))[1])
    expected = list(make())
    assert calls <= 3
    first = make()
    batches = iter(first)
    seen = [next(batches) for _ in range(17)]
    state, second = saved(first), make()
    second.load_state_dict(state)
    assert_same(seen + list(second), expected)
