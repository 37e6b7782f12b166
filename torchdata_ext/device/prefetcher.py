"""Batches that are on the device before the step needs them."""

import concurrent.futures
import copy
import operator
import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from torch.utils import data

from torchdata_ext.compat import callers
from torchdata_ext.device import backend
from torchdata_ext.device.backend import DeviceLike
from torchdata_ext.device.batches import StaticTensors
from torchdata_ext.device.transfer import Carrier, Transfer, TransferOptions
from torchdata_ext.system.ranks import replica_and_count

_PASSED_ON = ("set_epoch", "stats", "failures", "dataset", "sampler", "batch_sampler", "close")


class DevicePrefetcher:
    """A prefetcher copies any iterable's next batches to a device while the training step runs.

    It moves tensors and objects with their own `to`, also inside dicts, lists, tuples and
    dataclasses. It has `set_epoch`, `state_dict`, `load_state_dict`, `stats`, `failures`,
    `dataset`, `sampler`, `batch_sampler` and `close` if the iterable has them. Its state counts
    only the batches that you have received, which takes a `state_dict()` call for each batch unless
    the iterable is our loader. An error is raised at the batch that caused it.

    Tensors under 64 kB cross together, and arrive as separate tensors. Subclasses keep their class
    and attributes. Sparse tensors, and objects with their own `to`, are moved on your stream, so
    they don't overlap with the step. On MPS, copies block, and float64 arrives as float32 with a
    warning. On the CPU nothing is copied or read ahead.

    Args:
        iterable: The source of batches, such as a loader of ours or of torch's.
        device: A device, `"auto"`, or a list of devices, which gives a list with one slice of the
            batch for each. The slices differ in size by at most one, and lists with an item for
            each sample are sliced too. A list of n tensors of n rows, in a batch of n, is taken for
            n fields.
        depth: How many batches may be on their way. A batch is uploaded only once the step
            `depth + 1` batches before it has run, which bounds the device's memory.
        static: Refill one set of tensors for each batch shape. A batch is then valid until the next
            is asked for. An object with its own `to` is refused, so take its tensors out with
            `transform`.
        transform: Maps a batch that is on the device to the batch that you get.
        max_shapes: The most shapes that `static` accepts.
        staging: False copies pinned tensors from where they are, so the iterable must not write to
            them again. Our datasets then fill pinned memory directly, under our loader with no
            workers. Batches from workers are always staged.
    """

    def __init__(
        self,
        iterable: Iterable[Any],
        device: DeviceLike | Sequence[DeviceLike],
        *,
        depth: int = 2,
        static: bool = False,
        transform: Callable[[Any], Any] | None = None,
        max_shapes: int = 128,
        staging: bool = True,
    ) -> None:
        sliced = isinstance(device, list | tuple)
        self._devices: list[Any] = list(device) if sliced else [device]  # type: ignore[arg-type]
        has_devices = self._devices and None not in self._devices
        if operator.index(depth) < 1 or operator.index(max_shapes) < 1 or not has_devices:
            raise ValueError("depth and max_shapes must be at least 1, and there must be a device.")
        for one in self._devices:
            backend.check_device_name(one)
        self._source = _PrefetchedIterable(iterable)
        self._options = TransferOptions(
            devices=(),
            sliced=sliced,
            depth=depth,
            transform=transform,
            static=StaticTensors(max_shapes) if static else None,
            staging=staging,
        )
        # Protocols, by which frameworks find a loader's state, look past `__getattr__`.
        for name in ("state_dict", "load_state_dict"):
            if hasattr(iterable, name) and not hasattr(type(self), name):
                setattr(self, name, getattr(self._source, name))

    @property
    def iterable(self) -> Any:
        """The source of batches."""
        return self._source.iterable

    @iterable.setter
    def iterable(self, iterable: Any) -> None:
        self._source.iterable, self._source.received = iterable, []

    def __iter__(self) -> Iterator[Any]:
        _check_sharding(self.iterable)
        self._source.received = []
        has_state = hasattr(self.iterable, "state_dict")
        batches = iter(self.iterable)
        # After any workers have forked, since looking for an accelerator can spoil it for them.
        devices = [backend.resolve_device(one) for one in self._devices]
        transfer = Transfer(self._options._replace(devices=devices))
        if isinstance(batches, Carrier) and batches.deliver_through(transfer):
            return _Borrowing(batches, transfer)
        state = self.iterable.state_dict if has_state and transfer.depth else None
        return _ReadAhead(batches, transfer, state, self._source.received)

    def __len__(self) -> int:
        return len(self.iterable)

    def __getattr__(self, name: str) -> Any:
        """Pass on the members that frameworks look for in a loader, if the iterable has them."""
        if name not in _PASSED_ON:
            raise AttributeError(f"'DevicePrefetcher' object has no attribute {name!r}")
        return getattr(self.iterable, name)


class _PrefetchedIterable:
    """This holds a prefetcher's iterable and its state.

    The prefetcher holds these methods, and its own would make a cycle.
    """

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        # While we read ahead, this holds one item: the state after the last batch handed over, or
        # the error from taking it. The iterator writes it in place.
        self.received: list[Any] = []

    def state_dict(self) -> Any:
        """Return the iterable's state after the last batch that you have received."""
        if not self.received:
            return copy.deepcopy(self.iterable.state_dict())
        if isinstance(self.received[0], Exception):
            raise self.received[0]
        return copy.deepcopy(self.received[0])

    def load_state_dict(self, state_dict: Any, **options: Any) -> None:
        """Load a state into the iterable, with any options that it takes, such as `exact`."""
        self.received = []
        self.iterable.load_state_dict(state_dict, **options)


def _check_sharding(iterable: Any) -> None:
    """Refuse a loader that Lightning would have sharded, were it not inside a prefetcher."""
    if not isinstance(iterable, data.DataLoader):
        return
    _, replicas = replica_and_count()
    if replicas == 1:
        return
    is_stock = type(iterable.batch_sampler) in (data.BatchSampler, type(None))
    sampler = getattr(iterable.batch_sampler, "sampler", iterable.sampler)
    reads_all = type(sampler) in (data.RandomSampler, data.SequentialSampler)
    if is_stock and reads_all and callers.is_lightning_fitting():
        raise ValueError(
            f"Lightning can't shard a loader inside a DevicePrefetcher, so each of the {replicas} "
            "ranks would train on all of its dataset. Give the loader a DistributedSampler, with "
            "num_replicas=1 and rank=0 if that is meant."
        )


def _close(transfer: Transfer, owner: int) -> None:
    """Close a transfer, unless this is a forked child, which has a copy without the thread."""
    if os.getpid() == owner:
        transfer.close()


class _Borrowing(Iterator[Any]):
    """This lends a transfer to our loader's iterator, and takes it back when the loop lets go.

    A loader with persistent workers keeps its own iterator, so only this one is dropped at a
    `break`.
    """

    def __init__(self, batches: Any, transfer: Transfer) -> None:
        self._batches = batches
        weakref.finalize(self, batches.give_back, transfer)

    def __next__(self) -> Any:
        return next(self._batches)


class _ReadAhead(Iterator[Any]):
    """This iterator takes batches early from any iterable, and starts their copies to the device.

    The iterable runs on the caller's thread, since it may share the global random state with the
    training step.
    """

    def __init__(
        self, batches: Iterator[Any], transfer: Transfer, state: Any, received: list[Any]
    ) -> None:
        self._batches: Iterator[Any] | None = batches
        self._transfer = transfer
        self._state = state
        self._received = received
        # Each batch on its way, with the iterable's state just after it.
        self._ahead: deque[tuple[Future[Any], list[Any]]] = deque()
        self._close = weakref.finalize(self, _close, transfer, os.getpid())

    def _state_now(self) -> list[Any]:
        try:
            return [copy.deepcopy(self._state())] if self._state else []
        except Exception as error:
            return [error]  # Whoever never asks for state must not be stopped by it.

    def _pull(self) -> None:
        """Take the next batch and start it. An error waits for its turn, as a batch would."""
        assert self._batches is not None
        if self._ahead:
            # The iterable may write its next batch over the last one.
            concurrent.futures.wait([self._ahead[-1][0]])
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = None
            return
        except Exception as error:
            started: Future[Any] = Future()
            started.set_exception(error)
        else:
            started = self._transfer.start(lambda: batch)
        self._ahead.append((started, self._state_now()))

    def __next__(self) -> Any:
        while self._batches is not None and len(self._ahead) <= self._transfer.depth:
            self._pull()
        if not self._ahead:
            self._received.clear()
            self._close()
            raise StopIteration
        started, self._received[:] = self._ahead.popleft()
        try:
            return self._transfer.finish(started)
        finally:
            del started  # A cycle through an error's traceback would keep the thread alive.
