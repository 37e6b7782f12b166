"""Odd but legal datasets, samplers, indices and batches give the same run under our loader and
torch's.

Each dataset and sampler also counts how it is called, and puts the counts in its results.
"""

import array
import collections
import dataclasses
import enum
import fractions
import gc
import itertools
import multiprocessing
import random
import types

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same, draw, seed_everything
from tests.loader.datasets import Numbers, Pair
from tests.loader.faults import Sometimes, sigkill
from torchdata_ext import DataLoader

LENGTH = 11
TABLE = torch.arange(LENGTH * 9000.0).view(LENGTH, 9000)


class Picture(torch.Tensor):
    pass


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Record:
    number: int


class Row(list):
    pass


SAMPLES = {
    "number": lambda n: n,
    "mixed numbers": lambda n: n if n % 2 else n + 0.5,
    "numpy scalars": lambda n: (np.float32(n), np.bool_(n % 2), np.array(n)),
    "enum": lambda n: Colour.RED,
    "text": lambda n: (f"t{n}", bytes([n]) * 8),
    "rows": lambda n: Pair(TABLE[n], TABLE[n, :3]),
    "column": lambda n: TABLE[:, n],
    "subclass rows": lambda n: TABLE[n].as_subclass(Picture),
    "matrix": lambda n: np.full((4, 2048), n, "f4"),
    "strided array": lambda n: np.arange(20_000)[::2] + n,
    "mixed types": lambda n: TABLE[n] if n % 3 else TABLE[n].double(),
    "empty": lambda n: (torch.ones(0, 3), [], {}),
    "mappings": lambda n: collections.OrderedDict(
        b=TABLE[n], a=collections.UserDict(c=n), d={0: n, 1: TABLE[n]}
    ),
    "sequences": lambda n: Row([n, TABLE[n], collections.deque([n, n]), range(2)]),
    "ragged": lambda n: TABLE[n, n:],
    "objects": lambda n: [Record(n), fractions.Fraction(n, 3), None, {n}],
}


class Rewinding(data.IterableDataset):
    """It is its own iterator, and `iter()` starts it again."""

    def __init__(self, make):
        self.make, self.starts = make, 0

    def __iter__(self):
        self.at, self.starts = 0, self.starts + 1
        return self

    def __next__(self):
        if self.at == LENGTH:
            raise StopIteration
        self.at += 1
        return self.make((self.at + self.starts) % LENGTH)


class OnlyNext:
    def __init__(self, items):
        self._items = iter(items)

    def __next__(self):
        return next(self._items)


class Bare(Rewinding):
    """Its iterator has no `__iter__`."""

    def __iter__(self):
        return OnlyNext(map(self.make, range(LENGTH)))


class Stumbling(Rewinding):
    """It raises in the middle of a batch, and then carries on."""

    def __next__(self):
        sample = super().__next__()
        if self.at == 5:
            raise KeyError("fifth")
        return sample


class Typed(Numbers):
    """It shows what type of index it was given."""

    def __getitem__(self, index):
        return self.function(int(index)), type(index).__name__


class Whole(Numbers):
    """It takes a batch's indices in whatever form they come."""

    def __getitems__(self, indices):
        numbers = range(LENGTH)[indices] if isinstance(indices, slice) else indices
        return [(self.function(int(n)), type(indices).__name__) for n in numbers]


class Tupled(Numbers):
    def __getitems__(self, indices):
        return tuple(self.function(int(n)) for n in indices)


class Declining(Numbers):
    __getitems__ = None


class Touchy:
    """A sampler that answers an unknown attribute with the wrong error, as one over a dict of
    settings does.
    """

    def __iter__(self):
        return iter(range(LENGTH))

    def __getattr__(self, name):
        raise KeyError(name)


class Counted:
    def __init__(self):
        self.calls = 0

    def __iter__(self):
        self.calls += 1
        return iter((np.arange(LENGTH) + self.calls) % LENGTH)


class Numbered:
    """It has no `__len__`, and isn't an iterator."""

    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers)


SAMPLERS = {
    "tensor views": lambda: data.SubsetRandomSampler(torch.arange(LENGTH)),
    "tensor": lambda: torch.arange(LENGTH).flip(0),
    "array": lambda: np.arange(LENGTH, dtype="u1"),
    "touchy": Touchy,
    "counted": Counted,
    "spent after one epoch": lambda: iter(range(LENGTH)),
    "nothing": list,
}
BATCH_SAMPLERS = {
    "tensors": lambda: torch.arange(LENGTH).split(4),
    "arrays": lambda: np.array_split(np.arange(LENGTH), 3),
    "others": lambda: [
        range(3),
        (4, 5),
        {6},
        array.array("i", [7, 8]),
        {9: None},
        Numbered([10, 0]),
    ],
    "an empty one": lambda: [[1], [], [2]],
}


def unchanged(samples):
    return samples


def wrapped(samples):
    return types.SimpleNamespace(kind=type(samples).__name__), data.default_collate(samples)


def odd_options(seed):
    rng = random.Random(seed)
    make = SAMPLES[list(SAMPLES)[seed % len(SAMPLES)]]
    options = {"num_workers": rng.choice([0, 1, 2]), "batch_size": rng.choice([None, 1, 3, 4])}
    options["collate_fn"] = rng.choice(
        [None, None, None, data.default_collate, data.default_convert, unchanged, wrapped]
    )
    options["persistent_workers"] = bool(options["num_workers"]) and rng.random() < 0.3
    if rng.random() < 0.3:
        return {"dataset": rng.choice([Rewinding, Bare, Stumbling])(make), **options}
    kind = rng.choice([Numbers, Typed, Whole, Tupled, Declining])
    dataset = kind(
        LENGTH, make if kind in (Typed, Whole, Tupled) else lambda index: make(int(index))
    )
    if kind is Whole:
        options["batch_size"] = options["batch_size"] or 2
    if kind is Whole and rng.random() < 0.3:
        options.update(batch_sampler=[slice(4), slice(4, None)], batch_size=1)
    elif rng.random() < 0.4:
        options.update(batch_sampler=rng.choice(list(BATCH_SAMPLERS.values()))(), batch_size=1)
    else:
        options["sampler"] = rng.choice(list(SAMPLERS.values()))()
        if rng.random() < 0.3:
            dataset = data.Subset(dataset, rng.choice([np.arange, torch.arange, range])(LENGTH))
    return {"dataset": dataset, **options}


def run(loader):
    """Two epochs of batches, with the type of each error in its batch's place."""
    seed_everything(3)
    results = []
    for _ in range(2):
        batches = iter(loader)
        for _ in range(40):
            try:
                results.append(next(batches))
            except StopIteration:
                break
            except Exception as error:
                results.append(type(error))
        results.append(draw())
    return results


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", range(160))
def test_same_run(seed, forked):
    expected = run(data.DataLoader(**odd_options(seed)))
    if multiprocessing.active_children():
        gc.collect()
    # torch 2.7 may terminate its workers without waiting for them.
    for worker in multiprocessing.active_children():
        worker.join(30)
    assert_same(run(DataLoader(**odd_options(seed))), expected)


@pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    "kind", [list, np.array, torch.tensor, lambda items: array.array("i", items)]
)
def test_a_sampler_may_fill_one_container_again_and_again(kind, batched, workers):
    def sampler():
        box = kind([0, 0])
        for start in range(0, 12, 2):
            box[0], box[1] = start, start + 1
            yield box

    def load(index):
        return 1 // int(index != 7) * int(index) if batched else [int(one) for one in index]

    options = (
        {"batch_sampler": sampler()} if batched else {"sampler": sampler(), "batch_size": None}
    )
    loader = DataLoader(
        Numbers(12, load), **options, collate_fn=list, num_workers=workers, on_error="skip"
    )
    assert list(itertools.chain(*loader)) == [n for n in range(12) if n != 7 or not batched]
    assert [report.indices for report in loader.failures] == [[6, 7]] * batched


def test_a_users_rule_for_a_named_tuple_sees_its_real_leaves(monkeypatch, forked):
    rules = torch.utils.data._utils.collate.default_collate_fn_map
    monkeypatch.setitem(
        rules, Pair, lambda batch, collate_fn_map: [type(one.image) for one in batch]
    )
    assert list(DataLoader(Numbers(2, SAMPLES["rows"]), 2, num_workers=1)) == [[torch.Tensor] * 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_may_contain_itself(workers):
    def knotted(samples):
        samples += [samples, samples]
        return samples

    loader = DataLoader(range(2), 2, collate_fn=knotted, num_workers=workers)
    (batch,) = loader
    assert batch[2] is batch and loader.stats.samples == 2


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Shy:
    def __repr__(self):
        raise NotImplementedError


def refuse(_):
    raise Frozen(3)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("workers", [0, 1])
def test_describing_an_error_never_replaces_it(workers):
    with pytest.raises(RuntimeError, match="not currently supported"):
        list(DataLoader([torch.nested.nested_tensor([torch.ones(2)])] * 2, 2, num_workers=workers))
    knot = []
    knot.append(knot)
    for dataset, options in [
        ([knot], {"collate_fn": refuse}),
        (Numbers(1, refuse), {"sampler": [Shy()]}),
        (Whole(1, refuse), {"batch_sampler": [slice(2)], "on_error": "skip"}),
    ]:
        with pytest.raises(Frozen) as caught:
            list(DataLoader(dataset, **options, num_workers=workers))
        assert caught.value.code == 3


def test_looking_for_hazards_never_fails_a_load(forked):
    class Proxy:
        @property
        def __class__(self):
            raise ConnectionError

    dataset = Numbers(2)
    dataset.client = Proxy()
    assert len(list(DataLoader(dataset, num_workers=1))) == 2


@pytest.mark.filterwarnings("ignore:DataLoader.*loader.failures has the report")
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_retry_has_the_indices_that_were_views_of_a_refilled_tensor(kind):
    def sampler():
        box = torch.zeros(2, dtype=torch.int64)
        for start in range(0, 12, 2):
            yield kind(torch.arange(start, start + 2, out=box))

    dies = Sometimes({3}, sigkill)
    dataset = Numbers(12, lambda index: dies() or int(index))
    loader = DataLoader(
        dataset, batch_sampler=sampler(), num_workers=1, prefetch_factor=4, on_error="retry"
    )
    assert torch.cat(list(loader)).tolist() == list(range(12)) and len(loader.failures) == 1


class Sealed(list):
    def append(self, _):
        raise TypeError

    extend = append


class Uncounted(Numbered):
    def __len__(self):
        raise NotImplementedError


class Guarded(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize("workers", [0, 1])
def test_we_ask_no_more_of_indices_and_errors_than_torch_does(workers):
    def fail(_):
        raise Guarded

    batches = [Uncounted([0, 1]), *[Sealed([2])] * (not workers)]  # That one doesn't unpickle.
    assert torch.cat(
        list(DataLoader(range(3), batch_sampler=batches, num_workers=workers))
    ).tolist()[:2] == [0, 1]
    with pytest.raises(Guarded):
        list(DataLoader(Numbers(1, fail), num_workers=workers))
