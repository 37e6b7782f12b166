"""The head start on the next epoch, and deeper read-ahead. Neither may show in anything but the time."""

import itertools
import multiprocessing
import random
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader.datasets import Augmented, Counting, EagerSampler, LazySampler, Numbers, Stream
from tests.loader.faults import hang_holding_the_gil, segfault
from torchdata_ext import BucketBatchSampler, DataLoader, WorkerCrashError
from torchdata_ext.loader import iterator, stamps
from torchdata_ext.loader.engine import head_start
from torchdata_ext.loader.foresight import Foresight
from torchdata_ext.loader.survey import Survey

ORDERS = {
    "sequential": lambda: {"batch_size": 3},
    "shuffled": lambda: {"batch_size": 3, "shuffle": True},
    "generator": lambda: {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "unbatched": lambda: {"batch_size": None, "sampler": data.SubsetRandomSampler(range(9))},
    "distributed": lambda: {"batch_size": 2, "sampler": data.DistributedSampler(range(23), 2, 1)},
    "buckets": lambda: {"batch_sampler": BucketBatchSampler(np.arange(1, 24), max_batch_length=60)},
}


class Stamped(Numbers):
    def __getitem__(self, index):
        return time.perf_counter()


def guesses(loader):
    return loader._iterator._engine._processes._guesses


def wait_for_guesses(loader):
    assert guesses(loader)
    while any(guess.outcome is None for guess in guesses(loader).values()):
        loader._iterator._engine.poll(0.1)


def tell(loader, epoch):
    """As frameworks do."""
    for sampler in (loader.sampler, loader.batch_sampler):
        getattr(sampler, "set_epoch", abs)(epoch)


def begins_early(loader, epoch):
    wait_for_guesses(loader)
    tell(loader, epoch)
    asked = time.perf_counter()
    return [np.asarray(batch).max() < asked for batch in loader]


@pytest.mark.parametrize("seeding", ["worker", "batch"])
@pytest.mark.parametrize("order", ORDERS)
def test_each_worker_has_its_first_batch_before_the_epoch_begins(order, seeding):
    with DataLoader(Stamped(23), num_workers=2, persistent_workers=True, seeding=seeding, **ORDERS[order]()) as loader:
        list(loader)
        if seeding == "worker" and order in ("shuffled", "unbatched"):  # They draw from the training loop's stream.
            assert not guesses(loader)
            return
        for epoch in (1, 2):
            assert begins_early(loader, epoch)[:3] == [True, True, False]


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.parametrize("workers", [1, "auto"])
def test_it_works_under_each_start_method_and_for_a_loop_that_stops_at_len(method, workers):
    options = {"persistent_workers": True, "seeding": "batch", "multiprocessing_context": method}
    with DataLoader(Stamped(6), 2, shuffle=True, num_workers=workers, **options) as loader:
        list(itertools.islice(loader, len(loader)))
        assert begins_early(loader, 1)[0]


def test_an_epoch_that_stands_still_is_foreseen_too():
    with DataLoader(Stamped(23), num_workers=1, persistent_workers=True, **ORDERS["distributed"]()) as loader:
        list(loader)
        assert [begins_early(loader, 0)[0] for _ in range(3)] == [False, True, True]


def history(kind, seed):
    """Everything that a loop can see over epochs with jumps, breaks and reloads."""
    rng, seen = random.Random(seed), []
    order, ours = ORDERS[rng.choice(list(ORDERS))](), {"seeding": rng.choice(["worker", "batch"])}
    reloads = rng.random() < 0.5
    if kind is data.DataLoader and (reloads or ours["seeding"] == "batch"):
        return None
    seed_everything(seed)
    workers = {"num_workers": rng.randint(1, 3), "prefetch_factor": rng.randint(1, 3), "persistent_workers": True}
    loader = kind(Augmented(), **order, **workers, **(ours if kind is DataLoader else {}))
    for epoch in range(6):
        if (told := rng.choice([None, epoch, epoch, epoch, 0, 9])) is not None:
            tell(loader, told)
        for batch in itertools.islice(loader, rng.choice([None, None, len(loader), len(loader) - 1, 1])):
            seen.append((batch, draw()))
        if reloads:
            state = loader.state_dict()
            seen.append({name: state[name] for name in ("epoch", "now", "workers", "skipping")})
            if rng.random() < 0.3:
                loader.load_state_dict(state)
    return seen


@pytest.mark.parametrize("seed", range(100))
def test_a_loop_cannot_tell(seed, monkeypatch):
    got = history(DataLoader, seed)
    monkeypatch.setattr(Foresight, "guesser", lambda *_: None)
    assert_same(got, history(data.DataLoader, seed) or history(DataLoader, seed))


def failing_in_epoch_1(fault, **options):
    """Return a loader of which only epoch 1 has the bad sample, and has it first."""
    sampler = data.DistributedSampler(range(400), 80, 0)
    epochs = [sampler.set_epoch(epoch) or list(sampler) for epoch in (2, 1, 0)]
    bad = epochs[1][0]
    assert bad not in epochs[0] + epochs[2]
    dataset = Numbers(400, lambda index: (fault() if index == bad else index, draw()))
    return DataLoader(dataset, sampler=sampler, num_workers=1, persistent_workers=True, **options), bad


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("fault", [lambda: {}[0], segfault, hang_holding_the_gil])
def test_a_failure_in_work_that_is_thrown_away_is_never_heard_of(fault, on_error, monkeypatch):
    monkeypatch.setattr(head_start, "GRACE", 0.5)

    def run(fault):
        torch.manual_seed(0)
        loader, _ = failing_in_epoch_1(fault, on_error=on_error)
        with loader, warnings.catch_warnings(action="error"):
            first = list(loader)
            assert guesses(loader) or fault is segfault
            tell(loader, 2)
            return first, list(loader), loader.failures, loader.state_dict()["skipping"]

    assert_same(run(fault), run(int))


@pytest.mark.parametrize(("fault", "error"), [(lambda: {}[0], KeyError), (segfault, WorkerCrashError)])
def test_a_failure_in_work_that_is_kept_surfaces_in_its_turn(fault, error):
    loader, bad = failing_in_epoch_1(fault)
    with loader:
        list(loader)
        tell(loader, 1)
        batches = iter(loader)
        with pytest.raises(error, match=f"sample {bad}"):
            next(batches)


@pytest.mark.filterwarnings("ignore:.*loader.failures has the report")
@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_a_stand_in_at_the_epochs_end_is_loaded_in_its_own_epoch(seeding, monkeypatch):
    def run():
        torch.manual_seed(0)
        dataset = Numbers(6, lambda index: {}[0] if index == 5 else draw())
        with DataLoader(dataset, num_workers=2, persistent_workers=True, on_error="skip", seeding=seeding) as loader:
            return [time.sleep(0.01) or batch for _ in range(3) for batch in loader], len(loader.failures)

    got = run()
    monkeypatch.setattr(Foresight, "guesser", lambda *_: None)
    assert_same(got, run())


class Steered(Numbers):
    def __getitem__(self, index):
        knob = self.function
        return float(knob.value if hasattr(knob, "value") else knob[0])


@pytest.mark.parametrize(
    "make",
    [
        lambda: multiprocessing.Value("d"),
        lambda: multiprocessing.RawValue("d"),
        lambda: multiprocessing.Array("d", 3),
        lambda: np.frombuffer(multiprocessing.RawArray("d", 3)),
        lambda: torch.zeros(3).share_memory_(),
        lambda: torch.zeros(2 << 20).share_memory_(),
    ],
)
def test_shared_memory_that_changes_between_epochs_reaches_the_first_batch(make, forked):
    knob = make()
    with DataLoader(Steered(4, knob), None, num_workers=1, persistent_workers=True) as loader:
        for epoch in range(3):
            if hasattr(knob, "value"):
                knob.value = epoch
            else:
                knob[0] = epoch
            assert set(loader) == {epoch}
            if guesses(loader):
                wait_for_guesses(loader)


class Relabelled(Numbers):
    def __getitem__(self, index):
        where = self.function
        if isinstance(where, np.memmap):
            return float(where[0])
        return float(np.load(where[index] if isinstance(where, list) else Path(where, f"{index}.npy"))[0])


NAMINGS = {
    "folder": lambda folder: folder,
    "folder as text": str,
    "list of files": lambda folder: [str(folder / f"{index}.npy") for index in range(4)],
    "memmap": lambda folder: np.load(folder / "0.npy", mmap_mode="r"),
}


@pytest.mark.parametrize("seeding", ["worker", "batch"])
@pytest.mark.parametrize("naming", NAMINGS)
def test_files_that_are_rewritten_between_epochs_reach_the_first_batch(naming, seeding, tmp_path, forked):
    def write(label):
        for index in range(4):
            np.save(tmp_path / f"{index}.npy", [label])

    write(0)
    dataset = Relabelled(4, NAMINGS[naming](tmp_path))
    with DataLoader(dataset, None, num_workers=1, persistent_workers=True, seeding=seeding) as loader:
        for label in range(1, 4):
            while not stamps.are_settled(stamps.stamps_of([str(tmp_path)])):
                assert set(loader) == {label - 1}
            assert set(loader) == {label - 1}
            assert bool(guesses(loader)) == (seeding == "batch")
            if guesses(loader):
                wait_for_guesses(loader)
            write(label)
            assert set(loader) == {label}


class Tallying(Numbers):
    def __getitem__(self, index):
        return self.note()

    def note(self):
        self.length += 0
        return 0


class WithEpoch(Numbers):
    def set_epoch(self, epoch):
        pass


class Caching(Numbers):
    def __init__(self):
        self.length, self.files = 4, {}

    def __getitem__(self, index):
        return self.files.setdefault(index, 0)


@pytest.mark.filterwarnings("ignore:.*private random generator")
@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Numbers(4), {"sampler": EagerSampler(4), "seeding": "batch"}),
        (Counting(4), {"seeding": "batch"}),
        (Stream(4), {"seeding": "batch"}),
        (WithEpoch(4), {"seeding": "batch"}),
        (Numbers(4), {"worker_init_fn": abs}),
        (Tallying(4), {}),
        (Caching(), {}),
        (Numbers(4, random.Random(0).expovariate), {"sampler": range(1, 4)}),
    ],
)
def test_there_is_no_head_start_where_it_could_not_be_undone(dataset, options):
    with DataLoader(dataset, num_workers=1, persistent_workers=True, **options) as loader:
        list(loader)
        assert not guesses(loader)


def test_ordinary_datasets_seem_to_remember_nothing():
    tensors = data.TensorDataset(torch.zeros(3))
    for dataset in (Augmented(), tensors, data.Subset(tensors, [0]) + tensors, Numbers(3, torch.nn.Linear(1, 1))):
        assert not Survey(dataset, data.default_collate).remembers


@pytest.fixture
def all_cheap(monkeypatch):
    monkeypatch.setattr(iterator, "is_cheap", lambda *_: True)


def read_ahead(dataset, **options):
    with DataLoader(dataset, **{"num_workers": 2, **options}) as loader:
        list(itertools.islice(loader, 20))
        position = loader.state_dict()["position"]
        assert position["cursor"] == 20
        return loader.stats.prefetch_factor, len(position["pending"])


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"seeding": "batch", "persistent_workers": True}])
def test_cheap_batches_are_read_further_ahead(options, all_cheap):
    depth, pending = read_ahead(Augmented(200), **options)
    assert depth == 8
    assert pending > 8


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Augmented(200), {"prefetch_factor": 2}),
        (Augmented(200), {"persistent_workers": True}),
        (Augmented(200), {"sampler": LazySampler(200)}),
        (Augmented(200), {"shuffle": True, "generator": torch.Generator()}),
        (Counting(200), {}),
        (Stream(200), {}),
        (Steered(200, torch.zeros(1).share_memory_()), {}),
    ],
)
def test_read_ahead_stays_torchs_where_more_would_show(dataset, options, all_cheap):
    assert read_ahead(dataset, **options) == (2, 4)


def test_slow_or_large_batches_are_not_read_further_ahead():
    assert read_ahead(Numbers(200, lambda _: time.sleep(0.003) or 0)) == (2, 4)
    assert read_ahead(Numbers(200, lambda _: torch.zeros(1 << 19))) == (2, 4)


@pytest.mark.parametrize("stop", [20, 57, None])
def test_deeper_read_ahead_gives_torchs_run_and_resumes(stop, all_cheap):
    def run(kind):
        seed_everything(0)
        loader = kind(Augmented(60), shuffle=True, num_workers=2)
        return [(batch, draw()) for _ in range(2) for batch in itertools.islice(loader, stop)], loader

    assert_same(run(DataLoader)[0], run(data.DataLoader)[0])
    loader = DataLoader(Augmented(60), shuffle=True, num_workers=2)
    list(itertools.islice(batches := iter(loader), stop or 30))
    (resumed := DataLoader(Augmented(60), shuffle=True, num_workers=2)).load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))
