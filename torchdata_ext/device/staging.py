"""A fixed ring of pinned buffers, each reused only after every copy from it has finished."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchdata_ext.core.memory import round_up
from torchdata_ext.device.backend import Accelerator

_ALIGNMENT = 512


@dataclass
class Slot:
    buffer: torch.Tensor | None = None
    copies: list[tuple[Accelerator, Any]] = field(default_factory=list)
    """An event for each device that reads from it."""
    sources: Any = None
    """Pinned tensors that are copied from where they are."""

    def wait_until_free(self) -> None:
        for accelerator, event in self.copies:
            accelerator.synchronize(event)
        self.copies, self.sources = [], None

    def stage(self, tensors: Sequence[torch.Tensor], accelerator: Accelerator) -> list[torch.Tensor]:
        sizes = [round_up(tensor.numel() * tensor.itemsize, _ALIGNMENT) for tensor in tensors]
        if self.buffer is None or len(self.buffer) < sum(sizes):
            # torch's allocator would round up as much, and a buffer then grows only a few times.
            self.buffer = accelerator.pinned(1 << max(sum(sizes) - 1, _ALIGNMENT).bit_length())
        staged, start = [], 0
        for tensor, size in zip(tensors, sizes, strict=True):
            strides = torch.empty_like(tensor, device="meta").stride()  # Keeps channels_last.
            memory = self.buffer[start : start + size].view(tensor.dtype)
            staged.append(memory.as_strided(tensor.shape, strides).copy_(tensor))
            start += size
        return staged


class Ring:
    def __init__(self, count: int) -> None:
        self._slots, self._turn = [Slot() for _ in range(count)], 0

    def take(self) -> Slot:
        slot = self._slots[self._turn]
        self._turn = (self._turn + 1) % len(self._slots)
        slot.wait_until_free()
        return slot

    def close(self) -> None:
        for slot in self._slots:
            slot.wait_until_free()
            slot.buffer = None
