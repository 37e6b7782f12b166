"""What crosses between processes: other libraries' reducers are obeyed, and nothing brings more
than its own bytes.
"""

import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils import data

from tests.helpers import assert_same
from tests.loader.datasets import Numbers
from tests.loader.test_ownership import slab_count, through_worker
from torchdata_ext import DataLoader


class Picture(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("side",)


class Scan(torch.Tensor):
    """Its reducer hands over the storage, as MONAI's does."""


def rebuild_scan(storage, dtype, offset, shape, stride, side):
    scan = torch.empty(0, dtype=dtype).set_(storage, offset, shape, stride).as_subclass(Scan)
    scan.side = side
    return scan


def reduce_scan(scan):
    return rebuild_scan, (
        scan.untyped_storage(),
        scan.dtype,
        scan.storage_offset(),
        scan.shape,
        scan.stride(),
        scan.side,
    )


ForkingPickler.register(Scan, reduce_scan)


@pytest.mark.parametrize("width", [0, 3, 20_000])
@pytest.mark.parametrize("kind", [torch.Tensor, Picture, Slotted, Scan])
def test_a_row_of_any_class_leaves_its_parent_behind(kind, width):
    whole = torch.rand(50, 20_000)
    rows = [
        one.as_subclass(kind)
        for one in (whole[7, :width], whole[:, 5], whole.bfloat16()[8, :width])
    ]
    for row in rows:
        row.side = "left"
    got = through_worker(rows)
    assert_same(got, rows)
    assert [(row.side, row.untyped_storage().nbytes()) for row in got] == [
        ("left", row.nbytes) for row in rows
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rows_with_gradients_or_quantised_values_do_too():
    whole = torch.rand(50, 100)
    rows = [
        whole[3].requires_grad_(),
        torch.nn.Parameter(whole[4]),
        torch.quantize_per_tensor(whole, 1, 0, torch.qint8)[5],
    ]
    got = through_worker(rows)
    assert_same(got, rows)
    assert [(row.requires_grad, row.untyped_storage().nbytes()) for row in got] == [
        (True, 400),
        (True, 400),
        (False, 100),
    ]


def test_a_bare_storage_arrives():
    storages = through_worker(
        [torch.arange(n, dtype=torch.uint8).untyped_storage() for n in (0, 5)]
    )
    assert [storage.tolist() for storage in storages] == [[], [0, 1, 2, 3, 4]]


class Handle:
    def __reduce__(self):
        raise TypeError("Only multiprocessing's reducer knows how.")


def test_a_reducer_that_is_registered_late_or_is_for_an_index():
    class Late(Handle):
        pass

    def load(index):
        ForkingPickler.register(Late, lambda _: (str, ("from the worker",)))
        return index, Late()

    ForkingPickler.register(Handle, lambda _: (str, ("to the worker",)))
    loader = DataLoader(Numbers(1, load), None, sampler=[Handle()], num_workers=1)
    assert list(loader) == [["to the worker", "from the worker"]]


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_sampler_over_a_tensor(method):
    options = {"batch_size": 64, "sampler": data.SubsetRandomSampler(torch.arange(500))}
    loader = DataLoader(
        range(500),
        **options,
        num_workers=1,
        multiprocessing_context=multiprocessing.get_context(method),
    )
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(500))


@pytest.mark.parametrize(("label", "image"), [(40_000, 800_000), (200_000, 700_000)])
def test_keeping_labels_does_not_keep_their_images(label, image):
    def sample(index):
        return torch.zeros(image, dtype=torch.uint8), torch.full((label,), index, dtype=torch.uint8)

    before = slab_count()
    labels = [batch[1] for batch in DataLoader(Numbers(200, sample), num_workers=1)]
    assert [one.unique().tolist() for one in labels] == [[n] for n in range(200)]
    assert slab_count() <= before


def test_keeping_one_of_many_large_arrays_holds_only_a_few_slabs():
    before, dataset = (
        slab_count(),
        Numbers(100, lambda n: list(torch.zeros(6, 700_000, dtype=torch.uint8))),
    )
    kept = [batch[1] for batch in DataLoader(dataset, None, num_workers=1)]
    assert len(kept) == 100 and slab_count() - before <= 14


def test_an_expanded_tensor_or_a_sliding_window_brings_only_the_memory_that_it_spans():
    line = torch.rand(20_000)
    views = [
        line[100:612].expand(16, 512, 512),
        line.unfold(0, 512, 1),
        line.bfloat16()[:9].expand(99, 9),
    ]
    got = through_worker(views)
    assert_same(got, views)
    assert [one.stride() for one in got] == [one.stride() for one in views]
    assert [one.untyped_storage().nbytes() for one in got] == [2048, 80_000, 18]
