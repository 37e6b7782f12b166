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
    """Where batches go, and how. The fields are `DevicePrefetcher`'s options."""

    devices: Sequence[torch.device]
    sliced: bool = False
    depth: int = 2
    transform: Callable[[Any], Any] | None = None
    static: StaticTensors | None = None
    staging: bool = True


class Transfer:
    """This moves batches along a route.

    The consumer calls `start` up to `depth` batches ahead of `finish`.
    """

    def __init__(self, route: TransferOptions) -> None:
        self._route, self._copier = route, Copier()
        # By position in the route. A device without streams has none.
        self._lanes: dict[int, DeviceLane] = {}
        for position, device in enumerate(route.devices):
            if accelerator := backend.accelerator_for(device):
                self._lanes[position] = DeviceLane(
                    accelerator, device, route.depth, self._copier, staging=route.staging
                )
        self._first = next((lane.accelerator for lane in self._lanes.values()), None)
        self._undelivered: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self.depth, self._thread = 0, None
        if self._first is not None:
            self.depth, self._thread = route.depth, Background("transfer", self._release)
            self._thread.submit(self._first.bind_thread)

    def pinned_allocator(self) -> Callable[[int], Array] | None:
        """Return an allocator for datasets to fill, or None if the copy may not start from their
        memory.
        """
        first = self._first
        if first is None or self._route.staging:
            return None
        return Recycler(lambda nbytes: first.pinned(nbytes).numpy(), self.depth + 4).allocate

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        """Begin to move the batch that `load` returns."""
        turns = {
            position: lane.turn(len(self._undelivered)) for position, lane in self._lanes.items()
        }
        send = functools.partial(self._send, load, turns)
        if self._thread is not None:
            self._undelivered.add(started := self._thread.submit(send))
            return started
        started = Future()
        try:
            started.set_result(send())
        except Exception as error:
            started.set_exception(error)
        return started

    def _send(self, load: Callable[[], Any], turns: dict[int, Turn]) -> list[Any]:
        route, batch = self._route, load()
        shares = slices(batch, len(route.devices)) if route.sliced else [batch]
        for position, lane in self._lanes.items():
            shares[position] = lane.send(shares[position], turns[position])
        return shares

    def finish(self, started: Future[Any]) -> Any:
        """Return the batch, safe to use on the caller's current stream."""
        self._undelivered.discard(started)
        batches = [
            self._receive(position, share) for position, share in enumerate(started.result())
        ]
        return batches if self._route.sliced else batches[0]

    def _receive(self, position: int, share: Any) -> Any:
        route, lane = self._route, self._lanes.get(position)
        device = route.devices[position]
        batch = (
            lane.receive(share) if lane else map_movables(lambda value: move(value, device), share)
        )
        if route.transform is not None:
            batch = route.transform(batch)
        if route.static is None:
            return batch
        # On the caller's stream, and so after the step that read the last batch from these tensors.
        return route.static.refill(
            position, batch, lane.accelerator.copy if lane else torch.Tensor.copy_
        )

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
    """An iterator that can start a transfer for batches that it hasn't yet delivered, as our
    loader's can.
    """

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
    """None if batches are already where they should be. The warnings are torch's."""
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
    if accelerator := backend.accelerator_for(current):
        return Pinning(accelerator)
    why = "not supported on MPS now," if current.type == "mps" else "no accelerator is found, then"
    warn(f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.")
    return None
