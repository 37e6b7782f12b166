"""Other libraries' batch types arrive on the device. Without a GPU, the meta device stands in."""

import dataclasses

import pytest
import torch

from tests import internals
from tests.device.batches import Note, Tagged
from torchdata_ext import DataLoader, DeviceDataset, DevicePrefetcher

DEVICE = "cuda" if torch.cuda.is_available() else "meta"


def moved(batch):
    (result,) = DevicePrefetcher([batch], DEVICE)
    return result


def arrived(tensor, source):
    return tensor.device.type == DEVICE and (tensor.is_meta or torch.equal(tensor.cpu(), source))


def test_a_graph_batch():
    geometric = pytest.importorskip("torch_geometric.data")
    graphs = [
        geometric.Data(x=torch.rand(n, 3), edge_index=torch.zeros(2, n).long())
        for n in range(2, 10)
    ]
    loader = DataLoader(
        graphs, 4, collate_fn=geometric.Batch.from_data_list, num_workers=1, device=DEVICE
    )
    for batch, start in zip(loader, (0, 4), strict=True):
        assert batch.num_graphs == 4 and arrived(
            batch.x, torch.cat([one.x for one in graphs[start : start + 4]])
        )
    assert arrived(moved(graphs[0]).x, graphs[0].x) and graphs[0].x.is_cpu


def test_a_tokenizers_batch():
    ids = torch.arange(6).view(2, 3)
    encoding = pytest.importorskip("transformers").BatchEncoding(
        {"input_ids": ids, "pieces": [ids]}
    )
    result = moved(encoding)
    assert (
        type(result) is type(encoding)
        and arrived(result.input_ids, ids)
        and arrived(result["pieces"][0], ids)
    )
    assert encoding.input_ids is ids


@dataclasses.dataclass
class Padded:
    values: torch.Tensor
    lengths: torch.Tensor

    def to(self, device):
        return Padded(self.values.to(device), self.lengths)


@dataclasses.dataclass
class Distance:
    values: torch.Tensor

    def to(self, unit):
        return self.values * {"km": 1e-3}["".join(unit)]


def test_an_objects_own_rule_is_obeyed_if_it_is_about_devices():
    values = torch.ones(2)
    originals = [Padded(values, values), Note(values), Distance(values)]
    results = moved(originals)
    assert all(arrived(one.values, values) for one in results) and results[0].lengths.is_cpu
    assert all(one.values is values for one in originals)


def test_subclasses_and_sparse_tensors():
    values = torch.rand(300, 300)
    image = values.as_subclass(Tagged)
    image.tag = "left"
    tagged, sparse, weight = moved([image, values.to_sparse(), torch.nn.Parameter(values)])
    assert type(tagged) is Tagged and tagged.tag == "left" and arrived(tagged, values)
    assert (
        sparse.device.type == DEVICE
        and sparse.is_sparse
        and weight.requires_grad
        and arrived(weight, values)
    )


def test_static_says_what_it_cannot_hold():
    with pytest.raises(TypeError, match=r"batch\[0\], a Note"):
        list(DevicePrefetcher([[Note(torch.ones(2))]], DEVICE, static=True))


def test_mps_gets_blocking_copies_and_no_float64(monkeypatch):
    move, calls = torch.Tensor.to, []

    def to(tensor, target, **options):
        if target != torch.device("mps"):
            return move(tensor, target, **options)
        calls.append((tensor.dtype, options.get("non_blocking", False)))
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", to)
    for name in ("resolve_device", "resolve_dataset_device"):
        internals.replace(monkeypatch, **{name: lambda _: torch.device("mps")})
    with pytest.warns(UserWarning, match="MPS has no torch.float64"):
        (batch,) = DataLoader([0.5, 1.5], 2, device="auto")
        dataset = DeviceDataset(torch.ones(4).double(), "auto")
        dataset.replace(torch.zeros(4).double())
    assert (
        batch.tolist() == [0.5, 1.5]
        and dataset[[0, 1]].tolist() == next(iter(DataLoader(dataset, 2))).tolist()
    )
    assert set(calls) == {(torch.float32, False), (torch.int64, False)}
