"""Streams and staging."""

import pytest
import torch

from tests.device.simulated import Simulated
from torchdata_ext.device import backend, lane


def test_a_device_keeps_one_stream(monkeypatch):
    made = []
    monkeypatch.setattr(torch, "Stream", lambda device, priority: made.append(priority))
    device = torch.device("xpu", 7)
    assert backend.accelerator_for(device) is backend.accelerator_for(
        torch.device("xpu:7")
    ) and made == [-1]
    backend.accelerator_for.cache_clear()


@pytest.mark.parametrize("nbytes", [0, 1, (2 << 20) - 1, (2 << 20) + 1, (9 << 20) + 513])
def test_copy_threads_share_the_bytes_exactly(monkeypatch, nbytes):
    monkeypatch.setattr(lane, "usable_cores", lambda: 64)
    source, target = (
        torch.randint(1, 256, (nbytes + 9,), dtype=torch.uint8),
        torch.zeros(nbytes + 9, dtype=torch.uint8),
    )
    copier = lane.Copier()
    copier.copy(target.data_ptr(), source.data_ptr(), nbytes)
    copier.close()
    assert torch.equal(target[:nbytes], source[:nbytes]) and not target[nbytes:].any()


def test_the_simulation_has_every_method_of_the_real_thing():
    assert {name for name in vars(backend.Accelerator) if name[0] != "_"} <= set(vars(Simulated))
