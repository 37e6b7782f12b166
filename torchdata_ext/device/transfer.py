"""Moving batches to devices, on a thread beside the training step."""

import abc
import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torchdata_ext.compat import torch_private
from torchdata_ext.core.arrays import Array
from torchdata_ext.core.warning import warn
from torchdata_ext.device import backend
from torchdata_ext.device.backend import Accelerator, DeviceLike
from torchdata_ext.device.batches import StaticTensors, map_movables, move, slices
from torchdata_ext.device.lane import Copier, DeviceLane, Turn
from torchdata_ext.system.memory import Recycler
from torchdata_ext.system.threads import Background


class TransferOptions(NamedTuple):
    """These say where batches go, and how. They are `DevicePrefetcher`'s options."""

    devices: Sequence[torch.device]
    sliced: bool = False
    depth: int = 2
    transform: Callable[[Any], Any] | None = None
    static: StaticTensors | None = None
    staging: bool = True


class Transfer:
    """A transfer moves one epoch's batches to one or several devices.

    The consumer calls `start` up to `depth` batches ahead of `finish`.
    """

    def __init__(self, options: TransferOptions) -> None:
        self._options = options
        self._copier = Copier()
        # By position among the devices. A device without streams has none.
        self._lanes: dict[int, DeviceLane] = {}
        for position, device in enumerate(options.devices):
            accelerator = backend.accelerator_for(device)
            if accelerator is not None:
                self._lanes[position] = DeviceLane(
                    accelerator, device, options.depth, self._copier, staging=options.staging
                )
        self._first = next((lane.accelerator for lane in self._lanes.values()), None)
        self._undelivered: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        # Without streams there is nothing to overlap, so `start` then does the work itself.
        self.depth = 0
        self._thread: Background | None = None
        if self._first is not None:
            self.depth = options.depth
            self._thread = Background("transfer", self._release)
            self._thread.submit(self._first.bind_thread)

    def pinned_allocator(self) -> Callable[[int], Array] | None:
        """Return an allocator for datasets, or None if a copy may not start from their memory."""
        first = self._first
        if first is None or self._options.staging:
            return None
        return Recycler(lambda nbytes: first.pinned(nbytes).numpy(), self.depth + 4).allocate

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        """Begin to move the batch that `load` returns."""
        ahead = len(self._undelivered)
        turns = {position: lane.turn(ahead) for position, lane in self._lanes.items()}
        send = functools.partial(self._send, load, turns)
        if self._thread is not None:
            started = self._thread.submit(send)
            self._undelivered.add(started)
            return started
        started = Future()
        try:
            started.set_result(send())
        except Exception as error:
            started.set_exception(error)
        return started

    def _send(self, load: Callable[[], Any], turns: dict[int, Turn]) -> list[Any]:
        options, batch = self._options, load()
        shares = slices(batch, len(options.devices)) if options.sliced else [batch]
        for position, lane in self._lanes.items():
            shares[position] = lane.send(shares[position], turns[position])
        return shares

    def finish(self, started: Future[Any]) -> Any:
        """Return the batch, safe to use on the caller's current stream."""
        self._undelivered.discard(started)
        shares = started.result()
        batches = [self._receive(position, share) for position, share in enumerate(shares)]
        return batches if self._options.sliced else batches[0]

    def _receive(self, position: int, share: Any) -> Any:
        options, lane = self._options, self._lanes.get(position)
        device = options.devices[position]
        if lane is None:
            batch = map_movables(lambda value: move(value, device), share)
        else:
            batch = lane.receive(share)
        if options.transform is not None:
            batch = options.transform(batch)
        if options.static is None:
            return batch
        # On the caller's stream, and so after the step that read the last batch from these tensors.
        copy = torch.Tensor.copy_ if lane is None else lane.accelerator.copy
        return options.static.refill(position, batch, copy)

    def _release(self) -> None:
        """Free the host memory.

        The transfer thread does so as it ends, since a finalizer may be what closes us.
        """
        self._copier.close()
        for lane in self._lanes.values():
            lane.close()

    def close(self) -> None:
        if self._thread is not None:
            self._thread.close()


class Carrier(abc.ABC):
    """A carrier is an iterator, such as our loader's, that starts transfers ahead by itself."""

    @abc.abstractmethod
    def deliver_through(self, transfer: Transfer) -> bool:
        """Deliver the rest of the epoch through `transfer`. Return False to decline."""

    @abc.abstractmethod
    def give_back(self, transfer: Transfer) -> None:
        """Close that transfer, if it is still in use."""


class Pinning:
    """This serves `pin_memory=True`.

    The memory is torch's, since we can't see the user's copies from it.
    """

    depth = 2

    def __init__(self, accelerator: Accelerator) -> None:
        self._thread = Background("pinning")
        self._thread.submit(accelerator.bind_thread)
        # As torch's thread does, or each copy takes every core.
        self._thread.submit(lambda: torch.set_num_threads(1))

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        return self._thread.submit(lambda: torch_private.pin_memory(load()))

    def finish(self, started: Future[Any]) -> Any:
        return started.result()

    def close(self) -> None:
        self._thread.close()


def plan_transfer(
    device: DeviceLike | None, pin_memory: bool, pin_memory_device: str
) -> Transfer | Pinning | None:
    """Return what a loader's batches must pass through, or None if they are fine as they are.

    The warnings are torch's.
    """
    target = None if device is None else backend.resolve_device(device)
    if target is not None and target.type != "cpu":
        return Transfer(TransferOptions([target]))
    if not pin_memory:
        return None
    if pin_memory_device:
        warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{pin_memory_device}'."
        )
    current = backend.resolve_device("auto")
    accelerator = backend.accelerator_for(current)
    if accelerator is not None:
        return Pinning(accelerator)
    why = "not supported on MPS now," if current.type == "mps" else "no accelerator is found, then"
    warn(f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.")
    return None
