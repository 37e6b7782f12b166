import itertools
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.hdf5.files import shards
from tests.helpers import assert_same, run_python
from tests.loader.datasets import Numbers, Pair
from torchdata_ext import ConcatHDF5Dataset, DataLoader, DeviceDataset, DevicePrefetcher


def counting_compiler(function):
    graphs = []
    return torch.compile(
        function, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False
    ), graphs


def test_no_copy_no_thread_and_no_reading_ahead():
    tensors, threads = [torch.ones(2), torch.ones(3)], threading.active_count()
    source = iter(tensors)
    batches = iter(DevicePrefetcher(source, "cpu"))
    assert next(batches) is tensors[0] and next(source) is tensors[1]
    assert threading.active_count() == threads
    assert not hasattr(DevicePrefetcher(tensors, "cpu"), "state_dict")


def test_static_tensors_keep_their_addresses_from_epoch_to_epoch():
    batches = [{"x": torch.full((2 + k % 2,), k, dtype=torch.uint8), "k": k} for k in range(6)]
    prefetcher = DevicePrefetcher(
        batches, "cpu", static=True, transform=lambda batch: {**batch, "x": batch["x"] / 2}
    )
    (step, graphs), addresses = counting_compiler(lambda x: x.mean() * 2), set()
    for batch in itertools.chain(prefetcher, prefetcher):
        assert step(batch["x"]) == batch["k"]
        addresses.add(batch["x"].data_ptr())
    assert len(addresses) == len(graphs) == 2
    with pytest.raises(RuntimeError, match="max_shapes=1"):
        list(DevicePrefetcher(batches, "cpu", static=True, max_shapes=1))


@pytest.mark.parametrize("size", [2, 5])
def test_slices(size):
    x, texts = torch.arange(size), [f"t{k}" for k in range(size)]
    ragged = [torch.ones(k + 6) for k in range(size)]
    batch = [
        x,
        {
            "pair": Pair(x * 2, np.arange(size)),
            "both": [x, x],
            "text": texts,
            "ragged": ragged,
            "bucket": 3,
        },
    ]
    (parts,) = DevicePrefetcher([batch], ["cpu"] * 3)
    for part, rows in zip(parts, x.tensor_split(3), strict=True):
        picked = {
            "text": [texts[k] for k in rows],
            "ragged": [ragged[k] for k in rows],
            "bucket": 3,
        }
        assert_same(
            part, [rows, {"pair": Pair(rows * 2, rows.numpy()), "both": [rows, rows], **picked}]
        )
    with pytest.raises(ValueError, match="can't be sliced"):
        list(DevicePrefetcher([(x, torch.ones(9))], ["cpu"] * 2))


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    (moved,) = DevicePrefetcher([torch.nn.utils.rnn.pack_sequence([torch.ones(2)])], "meta")
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


@pytest.mark.parametrize("loader", [DataLoader, data.DataLoader])
@pytest.mark.parametrize("collate", [None, list])
def test_a_device_dataset_gives_the_batches_of_its_source(tmp_path, loader, collate):
    paths, x, y = shards(tmp_path)
    source = data.TensorDataset(x, y)
    for given in ((x, y.numpy()), source, ConcatHDF5Dataset(paths, ("x", "y"))):
        assert_same(
            list(loader(DeviceDataset(given, "cpu"), 7, collate_fn=collate)),
            list(loader(source, 7, collate_fn=collate)),
        )
    with pytest.raises(ValueError, match="num_workers=0"):
        list(loader(DeviceDataset(x, "cpu"), 7, num_workers=1))


def test_indexing_and_replacing():
    original = {"a": torch.arange(6), "b": torch.arange(6) * 10}
    dataset = DeviceDataset(original, "cpu")
    view, (step, graphs) = dataset[2:4], counting_compiler(lambda batch: batch["a"].sum())
    assert (dataset[-1]["b"], dataset[[5, 0]]["a"].tolist(), step(view)) == (50, [5, 0], 5)
    dataset.replace({"a": dataset[:]["b"], "b": dataset[:]["a"]})
    assert (step(view), step(dataset[2:4]), len(graphs), dataset[5]["b"], original["a"][5]) == (
        50,
        50,
        1,
        5,
        5,
    )
    good = torch.zeros(6, dtype=torch.int64)
    for wrong in (
        {"a": good},
        {"a": good, "b": good.float()},
        {"a": good, "b": good[:, None]},
        dict.fromkeys("ab", good.repeat(2)),
    ):
        with pytest.raises(ValueError, match="The old stays"):
            dataset.replace(wrong)
    assert step(view) == 50
    dataset.replace(Numbers(3, lambda k: {"a": k, "b": -k}))
    assert (len(dataset), dataset[:]["b"].tolist()) == (3, [0, -1, -2])
    with pytest.raises(IndexError):
        dataset[3]
    with pytest.raises(TypeError, match=r"sample\[1\] is str"):
        DeviceDataset(Numbers(3, lambda k: (k, "text")), "cpu")


def test_importing_leaves_cuda_alone():
    run_python("import torch, torchdata_ext; assert not torch.cuda.is_initialized()", fresh=True)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_unsigned_tokens_are_gathered(dtype):
    tokens = np.iinfo(dtype).max - np.arange(4, dtype=dtype)
    dataset = DeviceDataset(tokens, "cpu")
    assert_same(list(DataLoader(dataset, 2)), list(torch.from_numpy(tokens).split(2)))
    assert_same(dataset[[3, 0]], torch.from_numpy(tokens[[3, 0]]))


@pytest.mark.parametrize("count", [2, 8, 100])
def test_a_list_is_samples_fields_or_a_question_whatever_its_length(count):
    pairs = [(torch.rand(8), {"y": torch.rand(8)}) for _ in range(count)]
    dataset = DeviceDataset(pairs, "cpu")
    assert_same([dataset[k] for k in range(len(dataset))], pairs)
    assert len(DeviceDataset([torch.rand(count, 8), torch.arange(count)], "cpu")) == count
    with pytest.raises(
        ValueError, match=r"torch\.stack\(data\) for samples, or tuple\(data\) for fields"
    ):
        DeviceDataset([x for x, _ in pairs], "cpu")


def test_a_list_that_may_be_ragged_samples_is_not_taken_for_fields_in_silence():
    with pytest.raises(ValueError, match=r"3 tensors of unlike shapes are fields.*tuple\(data\)"):
        DeviceDataset([torch.ones(80, frames) for frames in (100, 120, 90)], "cpu")
