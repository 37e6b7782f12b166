import dataclasses

import pytest
import torch

from tests.helpers import assert_same
from tests.loader.datasets import Numbers, Pair
from torchdata_ext import DataLoader

needs_no_gpu = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="there is an accelerator"
)


@dataclasses.dataclass(frozen=True)
class Box:
    values: torch.Tensor
    note: str


def nested(index):
    return {"pair": Pair(torch.full((9000,), index), index), "box": Box(torch.ones(2), "text")}


@needs_no_gpu
@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_without_an_accelerator_batches_stay_on_the_cpu(device):
    assert_same(
        list(DataLoader(range(4), 2, num_workers=1, device=device)), list(torch.arange(4).split(2))
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_every_tensor_is_moved_and_the_rest_kept(workers):
    batches = list(DataLoader(Numbers(6, nested), None, num_workers=workers, device="meta"))
    assert [batch["pair"].label for batch in batches] == list(range(6))
    assert all(batch["pair"].image.is_meta and batch["box"].values.is_meta for batch in batches)
    assert batches[0]["box"].note == "text"


@needs_no_gpu
def test_a_device_that_is_not_there():
    with pytest.raises(ValueError, match="'gpu'"):
        DataLoader(range(4), device="gpu")
    with pytest.raises(RuntimeError, match="needs an accelerator"):
        iter(DataLoader(range(4), num_workers=1, device="cuda"))
    with pytest.warns(UserWarning, match="no accelerator is found"):
        assert len(list(DataLoader(range(4), pin_memory=True))) == 4
