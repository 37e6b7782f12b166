"""These need a CUDA device, and only torch, numpy, h5py and pytest. `make gpu` runs them."""

import pytest
import torch

from tests.hdf5.files import shards
from tests.helpers import assert_same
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


@pytest.mark.parametrize("options", [{}, {"static": True}, {"staging": False}, {"depth": 1}], ids=str)
@pytest.mark.parametrize("source", ["list", 0, 2])
def test_a_slow_consumer_stream_reads_its_own_batches(source, options):
    expected = torch.stack([LARGE[k] for k in range(96)])
    batches = list(expected.split(4)) if source == "list" else DataLoader(LARGE, 4, num_workers=source)
    assert_same(read_slowly(DevicePrefetcher(batches, "cuda", **options)), expected)


def test_a_dataset_fills_pinned_memory(tmp_path):
    paths, x, _ = shards(tmp_path, row_shape=(1 << 18,))
    assert_same(read_slowly(DevicePrefetcher(DataLoader(ConcatHDF5Dataset(paths, "x"), 2), "cuda", staging=False)), x)


def test_workers_fork_again_after_pinning():
    expected = torch.stack([LARGE[k] for k in range(96)])
    for _ in range(2):
        assert_same(read_slowly(DataLoader(LARGE, 4, num_workers=2, device="auto")), expected)
        pinned = list(DataLoader(LARGE, 4, num_workers=2, pin_memory=True))
        assert all(batch.is_pinned() for batch in pinned)
        assert_same(torch.cat(pinned), expected)


def test_cuda_graphs_replay_on_static_batches():
    batches, graphs, results = [torch.full((8 + k % 2, 256), k, dtype=torch.uint8) for k in range(12)], {}, []
    for batch in DevicePrefetcher(batches, "cuda", static=True, transform=lambda batch: batch.float()):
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
    assert [(part.device.index, part.tolist()) for part in parts] == [(0, [0, 1, 2]), (count - 1, [3, 4])]
    with pytest.raises(RuntimeError, match="isn't there"):
        iter(DevicePrefetcher([], count))


def test_device_dataset():
    dataset = DeviceDataset(torch.arange(100), "cuda")
    address = dataset[:].data_ptr()
    dataset.replace(-torch.arange(100))
    assert dataset[:].data_ptr() == address
    assert sorted(read_slowly(DataLoader(dataset, 16, shuffle=True)).tolist()) == list(range(-99, 1))
