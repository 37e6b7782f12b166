"""Moving batches to devices, on a thread and a stream beside the training step."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from torchdata_ext.core import torch_private
from torchdata_ext.core.fetch import is_ordinary
from torchdata_ext.core.memory import Array, Recycler
from torchdata_ext.core.tree import map_leaves, named_leaves
from torchdata_ext.core.warning import warn
from torchdata_ext.device import backend
from torchdata_ext.device.backend import Accelerator, DeviceLike
from torchdata_ext.device.slicing import slices
from torchdata_ext.device.staging import Ring
from torchdata_ext.device.static import StaticTensors


class Route(NamedTuple):
    devices: Sequence[torch.device]
    sliced: bool = False
    depth: int = 2
    transform: Callable[[Any], Any] | None = None
    static: StaticTensors | None = None
    staging: bool = True


class _Part(NamedTuple):
    batch: Any
    uploads: list[torch.Tensor]
    event: Any = None


def _is_packed(node: Any) -> bool:
    return isinstance(node, PackedSequence)  # Its batch sizes stay on the CPU.


def _can_stage(leaf: Any) -> bool:
    return is_ordinary(leaf) and leaf.numel() > 0


class Transfer:
    """`start` may run `depth` batches ahead of `finish`. Both are called from the consumer's thread."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._accelerators = [backend.accelerator_for(device) for device in route.devices]
        self._first = next(filter(None, self._accelerators), None)
        self.depth = 0 if self._first is None else route.depth
        self._ring = Ring(route.depth + 1)
        self._thread = None
        if self._first is not None:
            self._thread = ThreadPoolExecutor(1, "torchdata_ext.transfer", self._first.bind_thread)

    def pinned_allocator(self) -> Callable[[int], Array] | None:
        """For datasets to fill, if the copy may start from there."""
        first = self._first
        if first is None or self._route.staging:
            return None
        return Recycler(lambda nbytes: first.pinned(nbytes).numpy(), self.depth + 4).allocate

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        if self._thread is not None:
            return self._thread.submit(self._send, load)
        done: Future[Any] = Future()
        try:
            done.set_result(self._send(load))
        except Exception as error:
            done.set_exception(error)
        return done

    def _send(self, load: Callable[[], Any]) -> list[_Part]:
        route, batch = self._route, load()
        shares = slices(batch, len(route.devices)) if route.sliced else [batch]
        if self._first is None:
            return [_Part(share, []) for share in shares]
        slot = self._ring.take()
        pairs = list(zip(shares, self._accelerators, strict=True))
        leaves = [leaf for share, one in pairs if one for _, leaf in named_leaves(share, stop=_is_packed)]
        slot.sources = hosts = {id(leaf): leaf for leaf in leaves if _can_stage(leaf)}
        pageable = [leaf for leaf in hosts.values() if route.staging or not self._first.is_pinned(leaf)]
        hosts.update(zip(map(id, pageable), slot.stage(pageable, self._first), strict=True))
        parts = []
        for share, accelerator in pairs:
            if accelerator is None:
                parts.append(_Part(share, []))
                continue
            try:
                moved, uploads = _upload(share, hosts, accelerator)
            finally:  # After a failure, earlier copies are still under way.
                slot.copies.append((accelerator, event := accelerator.record()))
            parts.append(_Part(moved, uploads, event))
        return parts

    def finish(self, started: Future[Any]) -> Any:
        """The batch, safe to use on the caller's current stream."""
        batches = [self._receive(lane, part) for lane, part in enumerate(started.result())]
        return batches if self._route.sliced else batches[0]

    def _receive(self, lane: int, part: _Part) -> Any:
        route, accelerator = self._route, self._accelerators[lane]
        device = route.devices[lane]
        if accelerator is not None:
            stream = accelerator.current_stream()
            accelerator.wait(stream, part.event)
            for tensor in part.uploads:
                accelerator.lend(tensor, stream)

        def the_rest(leaf: Any) -> Any:
            return leaf.to(device) if isinstance(leaf, torch.Tensor) or _is_packed(leaf) else leaf

        batch = map_leaves(the_rest, part.batch, _is_packed)
        if route.transform is not None:
            batch = route.transform(batch)
        if route.static is None:
            return batch
        # On the caller's stream, and so after the step that read the last batch from these tensors.
        return route.static.refill(lane, batch, accelerator.copy if accelerator else torch.Tensor.copy_)

    def close(self) -> None:
        if self._thread is not None:
            # The collector may run us on that very thread.
            inside = threading.current_thread().name.startswith("torchdata_ext.transfer")
            self._thread.shutdown(wait=not inside, cancel_futures=True)
            if not inside:
                self._ring.close()


def _upload(share: Any, hosts: dict[int, torch.Tensor], accelerator: Accelerator) -> tuple[Any, list[torch.Tensor]]:
    uploads = []

    def upload(leaf: Any) -> Any:
        if not _can_stage(leaf):
            return leaf
        uploads.append(accelerator.upload(hosts[id(leaf)]))
        return uploads[-1]

    return map_leaves(upload, share, _is_packed), uploads


class Pinning:
    """For `pin_memory=True`. The memory is torch's, since we can't see the copies that the user makes from it."""

    depth = 2

    def __init__(self, accelerator: Accelerator) -> None:
        self._thread = ThreadPoolExecutor(1, "torchdata_ext.pinning", accelerator.bind_thread)

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        return self._thread.submit(lambda: torch_private.pin_memory(load()))

    def finish(self, started: Future[Any]) -> Any:
        return started.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def plan_transfer(device: DeviceLike | None, pin_memory: bool, pin_memory_device: str) -> Transfer | Pinning | None:
    """None if batches are already where they should be. The warnings are torch's."""
    target = None if device is None else backend.resolve_device(device)
    if target is not None and target.type != "cpu":
        return Transfer(Route([target]))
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
