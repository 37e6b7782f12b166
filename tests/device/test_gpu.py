"""These need a CUDA device, and only torch, numpy, h5py and pytest. `make gpu` runs them."""

import gc
import os
import threading

import pytest
import torch

from tests import internals
from tests.device.batches import Tagged, assorted_tensors
from tests.hdf5.files import shards
from tests.helpers import assert_same, run_python
from tests.loader.datasets import Numbers
from torchdata_ext import ConcatHDF5Dataset, DataLoader, DeviceDataset, DevicePrefetcher

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

LARGE = Numbers(96, lambda index: torch.full((1 << 18,), float(index)))


def read_slowly(batches):
    """The host runs far ahead of the stream that reads each batch."""
    with torch.cuda.stream(torch.cuda.Stream()):
        seen = []
        for batch in batches:
            assert batch.is_cuda
            torch.cuda._sleep(20_000_000)
            seen.append(batch.clone())
    torch.cuda.synchronize()
    return torch.cat(seen).cpu()


@pytest.mark.parametrize(
    "options", [{}, {"static": True}, {"staging": False}, {"depth": 1}], ids=str
)
@pytest.mark.parametrize("source", ["list", 0, 2])
def test_a_slow_consumer_stream_reads_its_own_batches(source, options):
    expected = torch.stack([LARGE[k] for k in range(96)])
    batches = (
        list(expected.split(4)) if source == "list" else DataLoader(LARGE, 4, num_workers=source)
    )
    assert_same(read_slowly(DevicePrefetcher(batches, "cuda", **options)), expected)


def test_a_dataset_fills_pinned_memory(tmp_path):
    paths, x, _ = shards(tmp_path, row_shape=(1 << 18,))
    assert_same(
        read_slowly(
            DevicePrefetcher(DataLoader(ConcatHDF5Dataset(paths, "x"), 2), "cuda", staging=False)
        ),
        x,
    )


def test_workers_fork_again_after_pinning():
    expected = torch.stack([LARGE[k] for k in range(96)])
    for _ in range(2):
        assert_same(read_slowly(DataLoader(LARGE, 4, num_workers=2, device="auto")), expected)
        pinned = list(DataLoader(LARGE, 4, num_workers=2, pin_memory=True))
        assert all(batch.is_pinned() for batch in pinned)
        assert_same(torch.cat(pinned), expected)


def test_cuda_graphs_replay_on_static_batches():
    batches, graphs, results = (
        [torch.full((8 + k % 2, 256), k, dtype=torch.uint8) for k in range(12)],
        {},
        [],
    )
    for batch in DevicePrefetcher(
        batches, "cuda", static=True, transform=lambda batch: batch.float()
    ):
        if batch.shape not in graphs:
            batch.mean()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                graphs[batch.shape] = graph, batch.mean()
        graph, mean = graphs[batch.shape]
        graph.replay()
        results.append(mean.clone())
    assert torch.stack(results).round().tolist() == list(range(12))


def test_slices_and_a_device_that_is_not_there():
    count = torch.cuda.device_count()
    (parts,) = DevicePrefetcher([torch.arange(5)], [0, count - 1])
    assert [(part.device.index, part.tolist()) for part in parts] == [
        (0, [0, 1, 2]),
        (count - 1, [3, 4]),
    ]
    with pytest.raises(RuntimeError, match="isn't there"):
        iter(DevicePrefetcher([], count))


def test_device_dataset():
    dataset = DeviceDataset(torch.arange(100), "cuda")
    address = dataset[:].data_ptr()
    dataset.replace(-torch.arange(100))
    assert dataset[:].data_ptr() == address
    assert sorted(read_slowly(DataLoader(dataset, 16, shuffle=True)).tolist()) == list(
        range(-99, 1)
    )


def test_epochs_strand_no_device_memory():
    prefetcher, reserved = DevicePrefetcher([torch.zeros(8 << 20)] * 8, "cuda"), []
    for _ in range(12):
        for _ in prefetcher:
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[1] <= 32 << 20
    assert internals.get("accelerator_for")(torch.device("cuda", 0)).side.priority < 0


@pytest.mark.parametrize("depth", [1, 3])
def test_depth_bounds_device_memory_behind_a_slow_step(depth):
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before, batch = torch.cuda.memory_reserved(), torch.zeros(4 << 20)
    for _ in DevicePrefetcher([batch] * 60, "cuda", depth=depth):
        torch.cuda._sleep(20_000_000)
    assert torch.cuda.memory_reserved() - before <= (depth + 3) * batch.nbytes


def test_a_batch_that_is_kept_and_read_late_is_not_overwritten():
    batches, kept, seen = [torch.full((1 << 20,), float(step)) for step in range(40)], [], []
    for batch in DevicePrefetcher(batches, "cuda"):
        kept.append(batch)
        if len(kept) > 4:
            torch.cuda._sleep(20_000_000)
            seen.append(kept.pop(0).clone())
    assert_same([one.cpu() for one in seen], batches[:36])


@pytest.mark.parametrize("seed", range(8))
def test_any_layout_arrives_as_a_plain_move_gives_it(seed):
    batch = assorted_tensors(seed)
    (moved,) = DevicePrefetcher([batch], "cuda")
    assert_same(moved, [one.cuda() for one in batch])
    assert [one.stride() for one in moved] == [one.clone().stride() for one in batch]


def test_small_tensors_cross_together_and_are_independent(monkeypatch, tmp_path):
    uploads = internals.spy(monkeypatch, "upload")
    ((inputs, labels),) = DevicePrefetcher([(torch.ones(3), torch.arange(3))], "cuda")
    weight = torch.ones(3, device="cuda", requires_grad=True)
    loss = (inputs * weight).sum()
    labels += 1
    loss.backward()
    torch.save((inputs, labels), tmp_path / "batch.pt")
    assert len(uploads) == 1 and weight.grad.tolist() == [1, 1, 1] and labels.tolist() == [1, 2, 3]


def test_a_subclass_does_not_wait_for_the_running_step():
    image = torch.rand(1 << 20).as_subclass(Tagged)
    image.tag = "left"
    prefetcher = DevicePrefetcher([image] * 8, "cuda")
    list(prefetcher)  # Allocating waits for the device, so the caches are filled first.
    batches = iter(prefetcher)
    torch.cuda._sleep(2_000_000_000)
    first = next(batches)
    assert not torch.cuda.current_stream().query()
    assert first.tag == "left" and torch.equal(
        first.as_subclass(torch.Tensor).cpu(), image.as_subclass(torch.Tensor)
    )


def test_staging_has_its_own_few_threads():
    for _ in DevicePrefetcher([torch.zeros(8 << 20)] * 4, "cuda"):
        helpers = [
            thread for thread in threading.enumerate() if thread.name == "torchdata_ext.staging"
        ]
    assert len(helpers) == min(internals.get("staging_threads"), len(os.sched_getaffinity(0))) - 1


EXPECTED = torch.arange(96.0)[:, None].expand(96, 1 << 18)


def test_host_memory_is_not_written_while_its_copy_is_queued():
    side, seen = internals.get("accelerator_for")(torch.device("cuda", 0)).side, []
    for batch in DataLoader(LARGE, 1, num_workers=2, device="cuda"):
        with torch.cuda.stream(side):
            torch.cuda._sleep(10_000_000)
        seen.append(batch)
    assert_same(torch.cat(seen).cpu(), EXPECTED)


def test_a_validation_loader_forks_in_the_middle_of_an_epoch():
    seen = []
    for step, batch in enumerate(DataLoader(LARGE, 1, num_workers=2, device="cuda")):
        seen.append(batch)
        if step in (40, 70):
            assert_same(read_slowly(DataLoader(LARGE, 4, num_workers=2, device="cuda")), EXPECTED)
    assert_same(torch.cat(seen).cpu(), EXPECTED)


def test_a_script_may_end_in_the_middle_of_an_epoch():
    done = run_python("""
        import torch
        from torchdata_ext import DataLoader
        batches = iter(DataLoader([torch.ones(1 << 20)] * 999, 2, num_workers=2, device="cuda"))
        print(sum(next(batches).mean().item() for _ in range(40)))
    """)
    assert done.stdout == "40.0\n" and "Traceback" not in done.stderr
