"""The real transfer logic, on a simulated device."""

import random
import threading

import pytest
import torch

from tests.device.simulated import Simulated
from tests.hdf5.files import shards
from tests.helpers import assert_same
from tests.loader.datasets import Numbers
from torchdata_ext import ConcatHDF5Dataset, DataLoader, DevicePrefetcher
from torchdata_ext.device import backend, staging


class Machine(list):
    """The simulated devices, in the order in which they were opened."""

    def __init__(self):
        self.pinned = []

    def pinned_bytes(self):
        return sum(len(block.memory) for block in self.pinned if block.lease() is not None)


@pytest.fixture
def machine(monkeypatch):
    devices = Machine()
    monkeypatch.setattr(backend, "accelerator_for", lambda _: devices.append(Simulated(devices.pinned)) or devices[-1])
    yield devices
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("torchdata_ext")]


def rows(step):
    return torch.arange(7 * (1 + step % 2)).reshape(7, -1) + 100 * step


def overwriting(count):
    """Each batch is written over the last of its shape."""
    buffers = [rows(0), rows(1)]
    for step in range(count):
        yield {"x": buffers[step % 2].copy_(rows(step)), "step": step}


def run(machine, seed, source, devices=1, **options):
    """Whether each step read its own batch, with the streams at random speeds."""
    rng, count = random.Random(seed), 24
    batches = overwriting(count)
    if source == "loader":
        batches = DataLoader(Numbers(count, lambda k: {"x": rows(k), "step": k}), None, num_workers=seed % 2)
    speeds = {"side": rng.choice([0, 0.3, 1]), "consumer": rng.choice([0, 0.1, 1])}
    seen = [[] for _ in range(devices)]
    prefetcher = DevicePrefetcher(batches, ["cpu"] * devices, depth=rng.choice([1, 2, 3]), **options)
    for parts in prefetcher:
        for device, part, into in zip(machine[-devices:], parts, seen, strict=True):
            device.read(part["x"], into)
            for name, speed in speeds.items():
                if rng.random() < speed:
                    getattr(device, name).advance()
    for device in machine:
        device.consumer.advance()
    return all(torch.equal(torch.cat(pieces), rows(step)) for step, *pieces in zip(range(count), *seen, strict=True))


@pytest.mark.parametrize("source", ["generator", "loader"])
@pytest.mark.parametrize("options", [{}, {"devices": 3}, {"static": True}, {"staging": False}], ids=str)
def test_every_step_reads_its_own_batch(machine, source, options):
    assert all(run(machine, seed, source, **options) for seed in range(16))
    assert machine.pinned_bytes() == 0


@pytest.mark.parametrize("missing", ["wait", "lend", "synchronize", "record"])
def test_that_fails_without_each_wait_and_event(machine, monkeypatch, missing):
    monkeypatch.setattr(Simulated, missing, lambda *_: 0)
    assert not all(run(machine, seed, "generator") for seed in range(16))


def test_that_fails_if_a_buffer_waits_only_for_its_first_slice(machine, monkeypatch):
    wait = staging.Slot.wait_until_free
    monkeypatch.setattr(staging.Slot, "wait_until_free", lambda s: (setattr(s, "copies", s.copies[:1]), wait(s)))
    assert not all(run(machine, seed, "generator", devices=2) for seed in range(16))


def test_pinned_memory_is_bounded_under_varying_shapes_and_freed_by_a_break(machine):
    sizes = random.Random(0).choices(range(1, 1 << 16), k=300)
    for step, _ in enumerate(DevicePrefetcher((torch.zeros(size, dtype=torch.uint8) for size in sizes), "cpu")):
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
    stage, staged, seen = staging.Slot.stage, [], []
    monkeypatch.setattr(staging.Slot, "stage", lambda s, tensors, a: staged.extend(tensors) or stage(s, tensors, a))
    for batch in DevicePrefetcher(DataLoader(ConcatHDF5Dataset(paths, "x"), 2), "cpu", staging=False):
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
    batch += [torch.tensor(True), torch.ones(3).bfloat16(), torch.ones(1).expand(4), torch.eye(2).to_sparse(), "text"]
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
    assert (prefetcher.state_dict(), next(batches), prefetcher.state_dict()) == ({"next": 0}, 1, {"next": 1})
    assert (prefetcher.iterable.state["next"], next(batches)) == (4, 2)
    with pytest.raises(KeyError, match="third"):
        next(batches)
    assert next(batches) == 4
    batches._close()


def test_a_loaders_state_counts_what_the_loop_received(machine):
    first, second = (DevicePrefetcher(DataLoader(range(9), None, num_workers=1), "cpu") for _ in range(2))
    batches = iter(first)
    assert [next(batches) for _ in range(3)] == [0, 1, 2]
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches) == list(range(3, 9))
    assert (len(first), first.stats.batches) == (9, 9)


def test_the_simulation_has_every_method_of_the_real_thing():
    assert {name for name in vars(backend.Accelerator) if name[0] != "_"} <= set(vars(Simulated))
