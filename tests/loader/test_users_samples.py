"""A sample is what the user's `__getitem__` returned, even where torch's loader gives something
else.
"""

import collections
import itertools

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import write
from tests.helpers import tensors_in
from tests.loader.datasets import Batched, Numbers, Pair
from tests.loader.test_between_epochs import Forwarding
from torchdata_ext import ConcatHDF5Dataset, DataLoader, DeviceDataset, PadCollate


class Shifted(Forwarding):
    def __getitem__(self, index):
        return self.inner[index] + 100


class InBatches(Numbers):
    def __getitems__(self, indices):
        return list(indices)


def numbers_in(batches):
    return [leaf.reshape(len(leaf), -1)[:, 0].tolist() for leaf in tensors_in(list(batches))]


AROUND = {
    "alone": lambda dataset: dataset,
    "subset": lambda dataset: data.Subset(dataset, range(len(dataset))),
    "stack": data.StackDataset,
    "sum": lambda dataset: data.ConcatDataset([dataset]),
}


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
def test_a_forwarding_wrapper_over_our_datasets_is_never_bypassed(around, loader, tmp_path):
    rows = ConcatHDF5Dataset(write(tmp_path / "a.h5", x=range(4)), "x")
    for inner in (rows, rows.subset(range(4)), rows.subset([0, 1]) + rows.subset([2, 3])):
        assert numbers_in(loader(AROUND[around](Shifted(inner)), 4)) == [[100, 101, 102, 103]]


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"concurrency": 2}], ids=str)
def test_nor_is_one_over_any_other_dataset_under_our_loader(around, options):
    dataset = AROUND[around](Shifted(InBatches(4)))
    assert numbers_in(DataLoader(dataset, 4, **options)) == numbers_in(
        [DeviceDataset(dataset, "cpu")[:]]
    )
    assert numbers_in(DataLoader(dataset, 4, **options)) == [[100, 101, 102, 103]]


def test_a_wrapper_that_has_its_own_getitems_keeps_it():
    wrapper = Shifted(Batched(4))
    wrapper.__getitems__ = lambda indices: [-1] * len(indices)
    assert numbers_in(DataLoader(wrapper, 4)) == [[-1] * 4]


def scratch(size, wrap=lambda buffer: buffer, buffers=1):
    """Return a function that writes each sample into memory that it has returned before."""
    ring = itertools.cycle([np.zeros(size) for _ in range(buffers)])

    def load(index):
        (buffer := next(ring))[:] = index
        return wrap(buffer)

    return load


def one_dict():
    sample = {}
    return lambda index: sample.update(x=index) or sample


def one_list():
    sample = [0]
    return lambda index: sample.__setitem__(0, index) or sample


SCRATCHES = {
    "small": lambda: scratch(4),
    "large": lambda: scratch(1 << 19),
    "a new view": lambda: scratch(4, lambda buffer: buffer[:2]),
    "a tensor over it": lambda: scratch(4, torch.from_numpy),
    "nested": lambda: scratch(4, lambda buffer: {"a": Pair(buffer, [buffer[0]])}),
    "in an OrderedDict": lambda: scratch(4, lambda buffer: collections.OrderedDict(x=buffer)),
    "in a UserDict": lambda: scratch(4, lambda buffer: collections.UserDict(x=buffer)),
    "two in turn": lambda: scratch(4, buffers=2),
    "one dict": one_dict,
    "one list": one_list,
}


class Streamed(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return map(self.dataset.__getitem__, range(len(self.dataset)))


@pytest.mark.parametrize("kind", SCRATCHES)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_reused_buffer_gives_each_sample_its_own_row(kind, workers, forked):
    for around, collate in itertools.product(
        (*AROUND.values(), Streamed), (None, lambda rows: data.default_collate(rows))
    ):
        batches = DataLoader(
            around(Numbers(18, SCRATCHES[kind]())), 6, num_workers=workers, collate_fn=collate
        )
        for start, batch in zip((0, 6, 12), batches, strict=True):
            assert set(map(tuple, numbers_in([batch]))) == {tuple(range(start, start + 6))}


class Other(Numbers):
    pass


def test_so_it_does_in_a_late_part_of_a_sum_and_in_a_transform(tmp_path):
    fresh = Numbers(10, lambda index: np.full(4, index, float))
    assert numbers_in(DataLoader(fresh + Other(4, scratch(4)), 7))[1] == [7, 8, 9, 0, 1, 2, 3]
    load = scratch(4)
    rows = ConcatHDF5Dataset(
        write(tmp_path / "a.h5", x=range(6)), "x", transform=lambda x: load(int(x))
    )
    assert numbers_in(DataLoader(rows, 3)) == [[0, 1, 2], [3, 4, 5]]
    assert numbers_in(padded for padded, _ in DataLoader(rows, 3, collate_fn=PadCollate())) == [
        [0, 1, 2],
        [3, 4, 5],
    ]
    assert numbers_in([DeviceDataset(Numbers(6, scratch(4)), "cpu")[:]]) == [list(range(6))]


def test_a_buffer_that_changes_only_in_a_later_batch():
    load = scratch(4)
    assert numbers_in(DataLoader(Numbers(8, lambda index: load(index // 6)), 4)) == [
        [0] * 4,
        [0, 0, 1, 1],
    ]


def test_reuse_that_begins_too_late_to_be_mended_is_refused():
    load = scratch(4)
    dataset = Numbers(12, lambda index: (np.zeros(4) if index < 4 else load(index), index))
    with pytest.raises(RuntimeError, match=r"sample\[0\] into one buffer.*Return a copy"):
        list(DataLoader(dataset, 4, on_error="skip"))


def test_a_large_constant_is_copied_once_at_most_and_refused_if_it_then_changes(monkeypatch):
    constant, clones, clone = torch.zeros(300, 300).T, [], torch.Tensor.clone
    monkeypatch.setattr(
        torch.Tensor, "clone", lambda self: clones.append(self.shape) or clone(self)
    )
    batches = iter(
        DataLoader(Numbers(48, lambda index: constant.fill_(index // 42)), 8, collate_fn=len)
    )
    assert list(itertools.islice(batches, 5)) == [8] * 5 and len(clones) == 1
    with pytest.raises(RuntimeError, match="into one buffer"):
        next(batches)


def test_constants_and_repeated_samples_reach_the_collate_function_untouched():
    constant, cached = torch.full((3,), float("nan")), [np.full(2, index) for index in range(8)]
    dataset = Numbers(8, lambda index: (constant, cached[index]))
    for batch in DataLoader(
        dataset, batch_sampler=[[0, 1, 2], [3, 3, 4], [5, 5, 6], [7, 0]], collate_fn=list
    ):
        assert all(first is constant and second is cached[second[0]] for first, second in batch)
