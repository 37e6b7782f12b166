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

_PACKED_BELOW = 64 * 1024

_ALIGNMENT = 512
_THREADS = 4
_LEAST_FOR_A_THREAD = 1 << 20


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that `tensor.to(device)` would give.

    They keep a layout such as channels_last.
    """
    return (
        tensor.stride()
        if tensor.is_contiguous()
        else torch.empty_like(tensor, device="meta").stride()
    )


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
        self._most, self._helpers = min(_THREADS, usable_cores()), list[Background]()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        count = min(self._most, nbytes // _LEAST_FOR_A_THREAD)
        if count <= 1:
            ctypes.memmove(target, source, nbytes)
            return
        while len(self._helpers) < count - 1:
            self._helpers.append(Background("staging"))
        share = round_up(-(-nbytes // count), _ALIGNMENT)
        pending = [
            helper.submit(
                functools.partial(
                    ctypes.memmove, target + start, source + start, min(share, nbytes - start)
                )
            )
            for helper, start in zip(self._helpers, range(share, nbytes, share), strict=False)
        ]
        ctypes.memmove(target, source, share)
        for one in pending:
            one.result()

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().close()


class StagingBuffer:
    """Pinned memory for one batch.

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
    """What the consumer's thread tells the transfer thread about one batch."""

    stream: Any
    """The consumer's current stream."""
    after: Any
    """The event of the training step that must end before this batch takes device memory,
    or None.
    """


class Sent(NamedTuple):
    """A batch whose copies have been queued."""

    batch: Any
    borrowed: list[torch.Tensor]
    """The tensors in it whose memory belongs to the side stream."""
    event: Any


@dataclass
class _HostBuffer:
    """The host memory that one batch's copies read. It is left alone until `event` has passed."""

    buffer: StagingBuffer
    sources: list[Any] = field(default_factory=list)
    event: Any = None


class DeviceLane:
    """One device's share of a transfer.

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
        self.accelerator, self._device, self._depth = accelerator, device, depth
        self._slots = deque(
            _HostBuffer(StagingBuffer(accelerator, copier)) for _ in range(depth + 1)
        )
        self._steps: deque[Any] = deque(maxlen=depth + 1)
        # The stream that got the last batch, until its step has an event.
        self._stepping_on: Any = None

    def _mark_step(self) -> None:
        """The consumer is back for more, so its step on the last batch has been queued."""
        if self._stepping_on is not None:
            self._steps.append(self.accelerator.record(self._stepping_on))
            self._stepping_on = None

    def turn(self, ahead: int) -> Turn:
        """Admit a batch that has `ahead` undelivered ones before it.

        Batch n waits for step n - depth - 1.
        """
        self._mark_step()
        back = max(self._depth + 1 - ahead, 1)
        return Turn(
            self.accelerator.current_stream(),
            self._steps[-back] if back <= len(self._steps) else None,
        )

    def send(self, batch: Any, turn: Turn) -> Sent:
        """Queue the batch's copies."""
        accelerator, values = self.accelerator, list[Any]()
        map_movables(values.append, batch)
        tensors = {
            n: tensor
            for n, value in enumerate(values)
            if (tensor := plain_tensor(value)) is not None
        }
        small = [n for n, one in tensors.items() if one.nbytes < _PACKED_BELOW and one is values[n]]
        packed = {n: tensors.pop(n) for n in small} if len(small) > 1 else {}
        slot = self._free_slot()
        hosts, pack = self._stage(slot, tensors, list(packed.values()))
        if turn.after is not None:
            accelerator.synchronize(turn.after)
        accelerator.use_stream(accelerator.side)
        try:
            moved = {
                n: accelerator.upload(with_class_of(values[n], host)) for n, host in hosts.items()
            }
            if pack is not None:
                # Views of one storage would share autograd's version counter, and torch.save
                # refuses them.
                pieces = accelerator.split(
                    accelerator.upload(pack), [one.nbytes for one in packed.values()]
                )
                moved.update(zip(packed, map(shaped_like, packed.values(), pieces), strict=True))
        finally:  # After a failure, earlier copies are still under way.
            slot.event = accelerator.record(accelerator.side)
        borrowed = list(moved.values())
        if len(moved) < len(values):
            moved |= self._move_rest(
                {n: value for n, value in enumerate(values) if n not in moved}, slot, turn.stream
            )
        each = (moved[n] for n in range(len(values)))
        return Sent(map_movables(lambda _: next(each), batch), borrowed, slot.event)

    def _move_rest(self, values: dict[int, Any], slot: _HostBuffer, stream: Any) -> dict[int, Any]:
        """Move objects and odd tensors on the consumer's stream, since we can't see all their
        memory to lend it.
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
        """Return a pinned twin of each of `tensors`, and the bytes of the `packed` ones, if there
        are any.
        """
        unstaged = {} if self._staging else tensors
        hosts = {
            n: one
            for n, one in unstaged.items()
            if is_dense(one) and self.accelerator.is_pinned(one)
        }
        slot.sources = list(hosts.values())
        pageable = {n: tensor for n, tensor in tensors.items() if n not in hosts}
        runs = slot.buffer.fill(
            [[tensor] for tensor in pageable.values()] + ([packed] if packed else [])
        )
        hosts.update(zip(pageable, map(shaped_like, pageable.values(), runs), strict=True))
        return hosts, runs[-1] if packed else None

    def receive(self, sent: Sent) -> Any:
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
