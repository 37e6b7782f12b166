import threading

import pytest

from tests import internals
from tests.device.simulated import Simulated


class Machine(list):
    """The simulated devices, in the order in which they were opened."""

    def __init__(self):
        self.pinned = []

    def pinned_bytes(self):
        return sum(len(block.memory) for block in self.pinned if block.lease() is not None)


@pytest.fixture
def machine(monkeypatch):
    devices, earlier = Machine(), set(threading.enumerate())
    internals.replace(
        monkeypatch,
        accelerator_for=lambda _: devices.append(Simulated(devices.pinned)) or devices[-1],
    )
    yield devices
    assert not [
        thread
        for thread in set(threading.enumerate()) - earlier
        if thread.name.startswith("torchdata_ext")
    ]
