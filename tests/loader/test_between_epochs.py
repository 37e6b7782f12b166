"""What a script changes between epochs, or during one, reaches the batches as it does under torch's
loader.
"""

import contextlib
import itertools
import multiprocessing
import random
import sqlite3

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

import torchdata_ext
from tests.helpers import assert_same, draw, seed_everything
from tests.loader.datasets import Numbers
from tests.loader.faults import Sometimes, sigkill
from torchdata_ext import DataLoader

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report"),
]
SIZE = 40
METHODS = multiprocessing.get_all_start_methods()


class Changing(data.Dataset):
    """A sample shows every kind of thing that a script may change.

    Some reach running workers, and some don't.
    """

    def __init__(self, folder):
        self.labels, self.rows = [0] * SIZE, torch.zeros(SIZE)
        self.value, self.shared = multiprocessing.Value("q"), torch.zeros(SIZE).share_memory_()
        self.over_array = torch.from_numpy(
            np.ctypeslib.as_array(multiprocessing.RawArray("f", SIZE))
        )
        self.folder = folder
        with contextlib.closing(sqlite3.connect(folder / "db")) as database, database:
            database.execute("create table labels as select 0 as label")
        for what in ("text", "hdf5"):
            self.change(what, 0)

    def change(self, what, value):
        if what == "labels":
            self.labels = [value] * SIZE
        elif what == "value":
            self.value.value = value
        elif what == "text":
            (self.folder / "label.txt").write_text(str(value))
        elif what == "hdf5":
            # This fails if a worker has it open.
            with h5py.File(self.folder / "labels.h5", "w") as file:
                file["labels"] = np.full(SIZE, value)
        elif what == "database":
            with contextlib.closing(sqlite3.connect(self.folder / "db")) as database, database:
                database.execute("update labels set label = ?", (value,))
        else:
            getattr(self, what).fill_(value)

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        with contextlib.closing(sqlite3.connect(self.folder / "db")) as database:
            (stored,) = database.execute("select label from labels").fetchone()
        with h5py.File(self.folder / "labels.h5") as file:
            files = [
                int(file["labels"][index]),
                int((self.folder / "label.txt").read_text()),
                stored,
            ]
        self.rows[index] += 1  # An augmentation in place.
        copied = [self.labels[index], self.rows[index].item()]
        shared = [self.value.value, self.shared[index].item(), self.over_array[index].item()]
        return index, copied, shared, files, draw()


CHANGES = ["labels", "rows", "value", "shared", "over_array", "text", "hdf5", "database"]
OURS = [
    {},
    {"on_error": "retry"},
    {"on_error": "skip"},
    {"worker_memory_limit": 1 << 40},
    {"device": "cpu"},
    {"concurrency": 1, "stall_warning": None},
]


def run_with_changes(seed, folder, kind, **ours):
    rng, seen = random.Random(seed), []
    folder.mkdir()
    options = {"batch_size": 2, "num_workers": rng.randint(0, 2), "shuffle": rng.random() < 0.5}
    if options["num_workers"]:
        options.update(
            persistent_workers=rng.random() < 0.7, prefetch_factor=rng.choice([None, None, 1, 8])
        )
    if rng.random() < 0.5:
        options["generator"] = torch.Generator().manual_seed(seed)
    seed_everything(seed)
    loader = kind(Changing(folder), **options, **ours)
    for epoch in range(1, 4):
        seen += [
            (batch, draw()) for batch in itertools.islice(loader, rng.choice([None, len(loader)]))
        ]
        for what in rng.sample(CHANGES, rng.randint(1, len(CHANGES))):
            loader.dataset.change(what, epoch)
    return seen


@pytest.mark.parametrize("seed", range(60))
def test_changes_between_epochs_give_torchs_batches(seed, tmp_path, forked):
    ours = OURS[seed % len(OURS)]
    expected = run_with_changes(seed, tmp_path / "torch", data.DataLoader)
    assert_same(run_with_changes(seed, tmp_path / "ours", DataLoader, **ours), expected)
    with torchdata_ext.enable(**ours):
        assert_same(run_with_changes(seed, tmp_path / "enabled", data.DataLoader), expected)


@pytest.mark.parametrize("workers", [2, "auto"])
def test_what_workers_share_is_never_stale_under_batch_seeding(workers, tmp_path, forked):
    with DataLoader(
        Changing(tmp_path), 4, num_workers=workers, persistent_workers=True, seeding="batch"
    ) as loader:
        for epoch in range(3):
            for what in CHANGES:
                loader.dataset.change(what, epoch)
            assert {
                value for batch in loader for value in torch.cat(batch[2] + batch[3]).tolist()
            } == {epoch}


class Told(Numbers):
    """It keeps the sum of its epochs, so it notices a call that is missed or made twice."""

    def __init__(self, fault=int):
        super().__init__(4, fault)
        self.settings = {"sum": 0}

    def set_epoch(self, epoch):
        self._add(epoch)

    def _add(self, number):
        self.settings["sum"] += number

    def __getitem__(self, index):
        self.function()
        return self.settings["sum"]


class Forwarding:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]

    def __getattr__(self, name):
        return getattr(vars(self).get("inner"), name)


NESTINGS = {
    "alone": lambda told: told,
    "stack": lambda told: data.StackDataset(told, told),
    "named stack": lambda told: data.StackDataset(x=data.Subset(told, [0])),
    "forwarding": Forwarding,
    "sum": lambda told: data.ConcatDataset([Forwarding(told)]),
}


def values_in(loader):
    return {int(leaf) for batch in loader for leaf in torch.utils._pytree.tree_leaves(batch)}


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("through", ["loader", "dataset"])
@pytest.mark.parametrize("workers", [1, "auto"])
def test_set_epoch_reaches_persistent_workers(nesting, through, workers):
    told = Told()
    with DataLoader(
        NESTINGS[nesting](told), num_workers=workers, persistent_workers=True
    ) as loader:
        target = loader if through == "loader" else told
        assert [target.set_epoch(epoch) or values_in(loader) for epoch in (1, 2, 4)] == [
            {1},
            {3},
            {7},
        ]


class Noisy(Told):
    def __getitem__(self, index):
        return index, draw()


def test_workers_restart_only_for_a_change_and_keep_torchs_random_streams():
    def run(kind):
        seed_everything(0)
        loader, seen, pids = kind(Noisy(), 2, True, num_workers=2, persistent_workers=True), [], []
        for step in (0, 1, 0, 1):
            loader.dataset.set_epoch(step)
            seen += list(loader)
            pids.append(loader._iterator._workers[0].pid)
        return seen, [before != after for before, after in itertools.pairwise(pids)]

    seen, restarts = run(DataLoader)
    assert_same(seen, run(data.DataLoader)[0])
    assert restarts == [True, False, True]


class GoesOn(data.IterableDataset):
    """Each epoch takes the next four samples. Its state may have its epoch too."""

    def __init__(self, saved):
        self.saved, self.place, self.epoch = saved, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for _ in range(4):
            self.place += 1
            yield 100 * self.epoch + self.place

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


class Permuted(Numbers):
    """Its `set_epoch` draws an order, which all workers must agree on."""

    def __init__(self, private):
        super().__init__(24)
        self.shuffling, self.noise = (
            np.random.default_rng(0) if private else None,
            np.random.default_rng(1),
        )
        self.order = np.arange(24)

    def set_epoch(self, epoch):
        self.order = (self.shuffling or np.random).permutation(24)

    def __getitem__(self, index):
        return self.order[index], self.noise.random()


@pytest.mark.parametrize("saved", [["place"], ["place", "epoch"]])
def test_restarted_workers_keep_what_set_epoch_leaves_alone(saved):
    with DataLoader(GoesOn(saved), 4, num_workers=1, persistent_workers=True) as loader:
        assert [loader.dataset.set_epoch(epoch) or next(iter(loader))[0] for epoch in range(3)] == [
            1,
            105,
            209,
        ]
    with DataLoader(Permuted(True), 8, num_workers=1, persistent_workers=True) as loader:
        assert (
            len(
                {
                    loader.dataset.set_epoch(epoch) or next(iter(loader))[1][0].item()
                    for epoch in range(3)
                }
            )
            == 3
        )


@pytest.mark.filterwarnings("ignore:.*private random")
@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("seeding", ["worker", "batch"])
def test_an_order_that_set_epoch_draws_is_the_same_in_every_worker(private, seeding):
    with DataLoader(
        Permuted(private), 4, num_workers=2, persistent_workers=True, seeding=seeding
    ) as loader:
        for epoch in range(3):
            loader.set_epoch(epoch)
            assert (
                torch.cat([order for order, _ in loader]).tolist() == loader.dataset.order.tolist()
            )


@pytest.mark.parametrize("call", [9, 11])
def test_a_replacement_worker_gets_every_set_epoch_that_the_lost_one_had(call, forked):
    dataset = Told(Sometimes({call}, sigkill))
    with DataLoader(dataset, num_workers=1, persistent_workers=True, on_error="retry") as loader:
        assert [loader.set_epoch(epoch) or values_in(loader) for epoch in (1, 2, 4, 8)] == [
            {1},
            {3},
            {7},
            {15},
        ]
    assert len(loader.failures) == 1


class DiesOnce(Numbers):
    level = 1

    def __getitem__(self, index):
        if index == 8 and not self.function.exists():
            self.function.touch()
            sigkill()
        return self.level


@pytest.mark.parametrize("method", METHODS)
def test_a_replacement_worker_has_the_dataset_that_the_lost_one_had(method, tmp_path):
    loader = DataLoader(
        DiesOnce(12, tmp_path / "died"),
        num_workers=1,
        on_error="retry",
        multiprocessing_context=method,
    )
    for batch in loader:
        assert batch == 1
        loader.dataset.level = 2
    assert len(loader.failures) == 1
