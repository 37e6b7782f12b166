"""One device's way from host memory to the training step, and every wait that makes it safe.

Pageable tensors are first staged in pinned memory, from which the device can read them by itself.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchdata_ext.device.backend import Accelerator
from torchdata_ext.device.batches import map_movables, move, plain_tensor, with_class_of
from torchdata_ext.system.memory import round_up
from torchdata_ext.system.threads import Background, usable_cores

_PACKED_BELOW = 64 * 1024  # Bytes under which tensors share one upload.

_ALIGNMENT = 512
_THREADS = 4
_LEAST_FOR_A_THREAD = 1 << 20  # Bytes.


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that `tensor.to(device)` would give.

    They keep a layout such as channels_last.
    """
    if tensor.is_contiguous():
        return tensor.stride()
    return torch.empty_like(tensor, device="meta").stride()


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one run of bytes that hold its values as they are."""
    return tensor.stride() == dense_strides(tensor) and not (tensor.is_conj() or tensor.is_neg())


def shaped_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """View the bytes in `memory` with the type, shape and layout of `tensor`."""
    return memory.view(tensor.dtype).as_strided(tensor.shape, dense_strides(tensor))


class Copier:
    """This copies memory on a fixed few threads, since one thread can't keep up with the bus.

    `Tensor.copy_` would start a whole OpenMP team in a plain script, and use a single thread under
    torchrun.
    """

    def __init__(self) -> None:
        self._most = min(_THREADS, usable_cores())
        self._helpers: list[Background] = []

    def copy(self, target: int, source: int, nbytes: int) -> None:
        count = min(self._most, nbytes // _LEAST_FOR_A_THREAD)
        if count <= 1:
            ctypes.memmove(target, source, nbytes)
            return
        while len(self._helpers) < count - 1:
            self._helpers.append(Background("staging"))
        share = round_up(-(-nbytes // count), _ALIGNMENT)
        pending = []
        for helper, start in zip(self._helpers, range(share, nbytes, share), strict=False):
            size = min(share, nbytes - start)
            piece = functools.partial(ctypes.memmove, target + start, source + start, size)
            pending.append(helper.submit(piece))
        ctypes.memmove(target, source, share)
        for one in pending:
            one.result()

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().close()


class StagingBuffer:
    """This is the pinned memory for one batch.

    Its owner must not fill it again until every copy from it has finished.
    """

    def __init__(self, accelerator: Accelerator, copier: Copier) -> None:
        self._accelerator, self._copier = accelerator, copier
        self._memory: torch.Tensor | None = None

    def fill(self, groups: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        """Copy each group of tensors into one run of bytes, end to end, and return the runs."""
        sizes = [sum(tensor.nbytes for tensor in group) for group in groups]
        needed = sum(round_up(size, _ALIGNMENT) for size in sizes)
        if not needed:
            return []
        if self._memory is None or len(self._memory) < needed:
            # torch's allocator would round up as much, and a buffer then grows only a few times.
            self._memory = self._accelerator.pinned(1 << (needed - 1).bit_length())
        runs, start = [], 0
        for group, size in zip(groups, sizes, strict=True):
            runs.append(self._memory[start : start + size])
            self._write(group, runs[-1])
            start += round_up(size, _ALIGNMENT)
        return runs

    def _write(self, group: Sequence[torch.Tensor], run: torch.Tensor) -> None:
        if len(group) == 1 and not is_dense(group[0]):
            shaped_like(group[0], run).copy_(group[0])
            return
        address = run.data_ptr()
        for tensor in group:
            dense = tensor if is_dense(tensor) else tensor.clone()
            self._copier.copy(address, dense.data_ptr(), dense.nbytes)
            address += dense.nbytes


class Turn(NamedTuple):
    """A turn is what the consumer's thread tells the transfer thread about one batch."""

    stream: Any
    """The consumer's current stream."""
    after: Any
    """The event of any training step that must end before this batch takes device memory."""


class SentBatch(NamedTuple):
    """This is a batch whose copies have been queued."""

    batch: Any
    borrowed: list[torch.Tensor]
    """The tensors in it whose memory belongs to the side stream."""
    event: Any


@dataclass
class _HostBuffer:
    """This is the host memory that a batch's copies read. It is left alone until its `event`."""

    buffer: StagingBuffer
    sources: list[Any] = field(default_factory=list)
    event: Any = None


def _plain_tensors(values: list[Any]) -> tuple[dict[int, torch.Tensor], dict[int, torch.Tensor]]:
    """Return by position the tensors to upload singly, and the small ones to upload together."""
    tensors = {}
    for n, value in enumerate(values):
        tensor = plain_tensor(value)
        if tensor is not None:
            tensors[n] = tensor
    # Not those of a subclass, which has to see its own move.
    small = [n for n, one in tensors.items() if one.nbytes < _PACKED_BELOW and one is values[n]]
    packed = {n: tensors.pop(n) for n in small} if len(small) > 1 else {}
    return tensors, packed


class DeviceLane:
    """A lane is one device's share of a transfer.

    `turn` and `receive` run on the consumer's thread, and the rest on ours.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        device: torch.device,
        depth: int,
        copier: Copier,
        *,
        staging: bool,
    ) -> None:
        """With `staging` off, the device reads tensors that are already pinned where they are."""
        self._staging = staging
        self.accelerator = accelerator
        self._device = device
        self._depth = depth
        self._slots = deque(
            _HostBuffer(StagingBuffer(accelerator, copier)) for _ in range(depth + 1)
        )
        # The events that end the latest training steps.
        self._steps: deque[Any] = deque(maxlen=depth + 1)
        # The stream that got the last batch, until its step has an event.
        self._stepping_on: Any = None

    def _mark_step(self) -> None:
        """Record the end of the last step, which is all queued once the consumer is back."""
        if self._stepping_on is not None:
            self._steps.append(self.accelerator.record(self._stepping_on))
            self._stepping_on = None

    def turn(self, ahead: int) -> Turn:
        """Admit a batch that has `ahead` undelivered ones before it.

        Batch n waits for step n - depth - 1.
        """
        self._mark_step()
        back = max(self._depth + 1 - ahead, 1)
        after = self._steps[-back] if back <= len(self._steps) else None
        return Turn(self.accelerator.current_stream(), after)

    def send(self, batch: Any, turn: Turn) -> SentBatch:
        """Queue the batch's copies.

        The dicts here are by position among the batch's movable values.
        """
        accelerator = self.accelerator
        values: list[Any] = []
        map_movables(values.append, batch)
        tensors, packed = _plain_tensors(values)
        slot = self._free_slot()
        hosts, pack = self._stage(slot, tensors, list(packed.values()))
        if turn.after is not None:
            accelerator.synchronize(turn.after)
        accelerator.use_stream(accelerator.side)
        moved = {}
        try:
            for n, host in hosts.items():
                moved[n] = accelerator.upload(with_class_of(values[n], host))
            if pack is not None:
                # Views of one storage would share autograd's version counter, and torch.save
                # refuses them.
                sizes = [tensor.nbytes for tensor in packed.values()]
                pieces = accelerator.split(accelerator.upload(pack), sizes)
                for (n, tensor), piece in zip(packed.items(), pieces, strict=True):
                    moved[n] = shaped_like(tensor, piece)
        finally:  # After a failure, earlier copies are still under way.
            slot.event = accelerator.record(accelerator.side)
        borrowed = list(moved.values())
        if len(moved) < len(values):
            rest = {n: value for n, value in enumerate(values) if n not in moved}
            moved |= self._move_rest(rest, slot, turn.stream)
        each = (moved[n] for n in range(len(values)))
        return SentBatch(map_movables(lambda _: next(each), batch), borrowed, slot.event)

    def _move_rest(self, values: dict[int, Any], slot: _HostBuffer, stream: Any) -> dict[int, Any]:
        """Move objects and odd tensors on the consumer's stream.

        We can't see all their memory, so we couldn't lend it from the side stream.
        """
        # An object's own copy from pinned memory may not have finished on return.
        slot.sources += values.values()
        self.accelerator.use_stream(stream)
        try:
            return {n: move(value, self._device) for n, value in values.items()}
        finally:
            self.accelerator.wait(stream, slot.event)
            slot.event = self.accelerator.record(stream)

    def _free_slot(self) -> _HostBuffer:
        """Return the oldest host buffer, once no copy reads it."""
        self._slots.rotate(-1)
        self._settle(self._slots[-1])
        return self._slots[-1]

    def _settle(self, slot: _HostBuffer) -> None:
        if slot.event is not None:
            self.accelerator.synchronize(slot.event)
        slot.sources, slot.event = [], None

    def _stage(
        self,
        slot: _HostBuffer,
        tensors: dict[int, torch.Tensor],
        packed: list[torch.Tensor],
    ) -> tuple[dict[int, torch.Tensor], torch.Tensor | None]:
        """Return each of `tensors` in pinned memory, and the bytes of any `packed` ones."""
        hosts = {}
        if not self._staging:
            for n, tensor in tensors.items():
                if is_dense(tensor) and self.accelerator.is_pinned(tensor):
                    hosts[n] = tensor
        slot.sources = list(hosts.values())
        pageable = {n: tensor for n, tensor in tensors.items() if n not in hosts}
        groups = [[tensor] for tensor in pageable.values()]
        if packed:
            groups.append(packed)
        runs = slot.buffer.fill(groups)
        for (n, tensor), run in zip(pageable.items(), runs, strict=False):
            hosts[n] = shaped_like(tensor, run)
        return hosts, runs[-1] if packed else None

    def receive(self, sent: SentBatch) -> Any:
        """Return the batch, safe to use on the caller's current stream."""
        self._mark_step()
        self._stepping_on = stream = self.accelerator.current_stream()
        self.accelerator.wait(stream, sent.event)
        for value in sent.borrowed:
            self.accelerator.lend(value, stream)
        return sent.batch

    def close(self) -> None:
        """Wait until no copy reads host memory, and free it."""
        for slot in self._slots:
            self._settle(slot)
        self._slots.clear()
