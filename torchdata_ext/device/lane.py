"""One device's way from host memory to the training step, and every wait that makes it safe."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from torchdata_ext.device.backend import Accelerator
from torchdata_ext.device.leaves import map_movables, move, plain_tensor, with_class_of
from torchdata_ext.device.staging import Copier, StagingBuffer, is_dense, shaped_like

_PACKED_BELOW = 64 * 1024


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
