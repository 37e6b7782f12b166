"""The real transfer logic, on a simulated device."""

import gc
import random
from collections import deque

import pytest
import torch

from tests import internals
from tests.device.batches import Note, Tagged, assorted_tensors
from tests.device.simulated import Simulated, Stream, bare
from tests.hdf5.files import shards
from tests.helpers import assert_same
from tests.loader.datasets import Numbers
from torchdata_ext import ConcatHDF5Dataset, DataLoader, DevicePrefetcher


def rows(step):
    return torch.arange(7 * (1 + step % 2)).reshape(7, -1) + 100 * step


def batch_of(step, x):
    """Every third batch has two small tensors, which travel together."""
    return {"x": x, "step": step, **({} if step % 3 else {"y": torch.ones(7)})}


def overwriting(count):
    """Each batch is written over the last of its shape."""
    buffers = [rows(0), rows(1)]
    for step in range(count):
        yield batch_of(step, buffers[step % 2].copy_(rows(step)))


def run(machine, seed, source, devices=1, **options):
    """Whether each step read its own batch, with the streams at random speeds and some loops
    keeping batches.
    """
    rng, count = random.Random(seed), 24
    batches = overwriting(count)
    if source == "loader":
        batches = DataLoader(
            Numbers(count, lambda k: batch_of(k, rows(k))), None, num_workers=seed % 2
        )
    speeds = {"side": rng.choice([0, 0.3, 1]), "consumer": rng.choice([0, 0.1, 1])}
    seen, kept, keep = (
        [[] for _ in range(devices)],
        deque(),
        0 if options.get("static") else rng.choice([0, 3]),
    )

    def step():
        for device, part, into in zip(machine[-devices:], kept.popleft(), seen, strict=True):
            device.read(part["x"], into)
            for name, speed in speeds.items():
                if rng.random() < speed:
                    getattr(device, name).advance()

    prefetcher = DevicePrefetcher(
        batches, ["cpu"] * devices, depth=rng.choice([1, 2, 3]), **options
    )
    for parts in prefetcher:
        kept.append(parts)
        if len(kept) > keep:
            step()
    while kept:
        step()
    for device in machine:
        device.consumer.advance()
    return all(
        torch.equal(torch.cat(pieces), rows(step))
        for step, *pieces in zip(range(count), *seen, strict=True)
    )


@pytest.mark.parametrize("source", ["generator", "loader"])
@pytest.mark.parametrize(
    "options", [{}, {"devices": 3}, {"static": True}, {"staging": False}], ids=str
)
def test_every_step_reads_its_own_batch(machine, source, options):
    assert all(run(machine, seed, source, **options) for seed in range(16))
    assert machine.pinned_bytes() == 0


@pytest.mark.parametrize("missing", ["wait", "lend", "synchronize", "record"])
def test_that_fails_without_each_wait_and_event(machine, monkeypatch, missing):
    monkeypatch.setattr(Simulated, missing, lambda *_: (Stream(), 0))
    assert not all(run(machine, seed, "generator") for seed in range(32))


@pytest.mark.parametrize("depth", [1, 2, 5])
@pytest.mark.parametrize("workers", [None, 0, 2])
def test_depth_bounds_device_memory_however_far_the_device_lags(machine, depth, workers):
    batches = [torch.full((64,), step) for step in range(200)]
    source, seen = (
        batches if workers is None else DataLoader(batches, None, num_workers=workers),
        [],
    )
    for step, batch in enumerate(DevicePrefetcher(source, "cpu", depth=depth)):
        assert len(seen) <= step  # We never wait for a step that the bound doesn't need.
        machine[0].read(batch, seen)
    assert len(machine[0].blocks) <= depth + 3
    machine[0].consumer.advance()
    assert_same(seen, batches)


def test_an_upload_does_not_wait_for_the_step_before_it(machine):
    seen = []
    for step, batch in enumerate(DevicePrefetcher(DataLoader(torch.ones(20, 4), None), "cpu")):
        assert len(seen) == max(step - 2, 0)
        machine[0].read(batch, seen)


def test_small_tensors_cross_together_and_arrive_apart(machine):
    same = torch.arange(5)
    batch = [
        same,
        same,
        torch.tensor(True),
        torch.rand(3).half(),
        torch.rand(4, 6).T,
        torch.rand(1 << 16),
    ]
    (moved,) = DevicePrefetcher([batch], "cpu")
    machine[0].consumer.advance()
    assert_same(moved, batch)
    assert len(machine[0].uploads) == 2
    assert [one.untyped_storage().nbytes() for one in moved] == [one.nbytes for one in batch]
    assert len({one.data_ptr() for one in moved}) == len(batch)


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_arrives_as_a_plain_move_gives_it(machine, seed):
    batch = assorted_tensors(seed)
    (moved,) = DevicePrefetcher([batch], "cpu")
    machine[0].consumer.advance()
    assert_same(moved, batch)
    assert [one.stride() for one in moved] == [one.clone().stride() for one in batch]


def test_subclasses_and_objects_move_off_the_training_thread(machine):
    image = torch.rand(3, 4).as_subclass(Tagged)
    image.tag = "left"
    batch = {"image": image, "note": Note(torch.ones(2))}
    (moved,) = DevicePrefetcher([batch], "cpu")
    (device,) = machine
    device.consumer.advance()
    assert_same(moved["image"], image)
    assert moved["image"].tag == "left" and len(device.uploads) == 1
    assert moved["note"].moved_by == "torchdata_ext.transfer"


def test_pinned_memory_is_bounded_under_varying_shapes_and_freed_by_a_break(machine):
    sizes = random.Random(0).choices(range(1, 1 << 16), k=300)
    for step, _ in enumerate(
        DevicePrefetcher((torch.zeros(size, dtype=torch.uint8) for size in sizes), "cpu")
    ):
        assert machine.pinned_bytes() <= 4 << 16
        if step == 250:
            break
    assert len(machine.pinned) < 15 and machine.pinned_bytes() == 0


def test_a_break_frees_the_buffers_beside_persistent_workers(machine):
    with DataLoader(range(40), 4, num_workers=1, persistent_workers=True) as loader:
        for _ in DevicePrefetcher(loader, "cpu"):
            break
        assert machine.pinned_bytes() == 0
        assert_same(list(loader), list(torch.arange(40).split(4)))


def test_without_staging_a_dataset_fills_pinned_memory(machine, tmp_path, monkeypatch):
    paths, x, _ = shards(tmp_path, row_shape=(1 << 16,))
    staged, seen = internals.spy(monkeypatch, "stage"), []
    for batch in DevicePrefetcher(
        DataLoader(ConcatHDF5Dataset(paths, "x"), 2), "cpu", staging=False
    ):
        machine[0].read(batch, seen)
    machine[0].consumer.advance()
    assert_same(torch.cat(seen), x)
    assert not staged and len(machine.pinned) < 12


def test_layouts_and_types_survive(machine):
    batch = [
        torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.rand(9, 9)[::2, 1],
        torch.ones(0),
    ]
    batch += [
        torch.tensor(True),
        torch.ones(3).bfloat16(),
        torch.ones(1).expand(4),
        torch.eye(2).to_sparse(),
        "text",
    ]
    (moved,) = DevicePrefetcher([batch], "cpu")
    machine[0].consumer.advance()
    assert_same(moved, batch)
    assert moved[0].stride() == batch[0].stride()


class Counter:
    """Its state is live, as many are."""

    def __init__(self):
        self.state = {"next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        self.state["next"] += 1
        if self.state["next"] == 3:
            raise KeyError("third")
        return self.state["next"]

    def state_dict(self):
        return self.state


def test_errors_and_state_belong_to_the_batch_received(machine):
    prefetcher = DevicePrefetcher(Counter(), "cpu", depth=3)
    batches = iter(prefetcher)
    assert (prefetcher.state_dict(), next(batches), prefetcher.state_dict()) == (
        {"next": 0},
        1,
        {"next": 1},
    )
    assert (prefetcher.iterable.state["next"], next(batches)) == (4, 2)
    with pytest.raises(KeyError, match="third"):
        next(batches)
    assert next(batches) == 4
    del batches, prefetcher
    gc.collect()  # The error's traceback holds them too.


def test_a_loaders_state_counts_what_the_loop_received(machine):
    first, second = (
        DevicePrefetcher(DataLoader(range(9), None, num_workers=1), "cpu") for _ in range(2)
    )
    batches = iter(first)
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) == list(range(3, 9))
    assert (len(first), first.stats.batches) == (9, 9)


class Lazy:
    """Its own `to` only queues a copy, as a non-blocking one from pinned memory does."""

    stream = None

    def __init__(self, values):
        self.values = values

    def to(self, device):
        source, target = bare(self.values), torch.empty_like(self.values)
        Lazy.stream().put(lambda: target.copy_(source))
        return Lazy(target)


def test_host_memory_is_held_for_an_objects_own_copy_too(machine, monkeypatch):
    monkeypatch.setattr(Lazy, "stream", lambda: machine[0].current_stream())
    loader = DataLoader(
        Numbers(60, lambda index: Lazy(torch.full((1 << 18,), index))), None, num_workers=1
    )
    seen = [batch.values for batch in DevicePrefetcher(loader, "cpu")]
    machine[0].consumer.advance()
    assert [values.unique().tolist() for values in seen] == [[step] for step in range(60)]
