"""Pinning a batch and copying it to a device, on a thread and a stream beside the training step."""

import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from torchdata_ext.core import torch_private
from torchdata_ext.core.tree import map_leaves

DeviceLike = torch.device | str | int

_NO_STREAMS = ("cpu", "meta", "mps")


def check_device_name(device: DeviceLike | None) -> None:
    """As much as can be checked without touching the driver."""
    if device is None or device == "auto" or type(device) is int:
        return
    try:
        torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(f'device must be "auto" or a device such as "cuda:0", not {device!r}.') from None


def resolve_device(device: DeviceLike) -> torch.device:
    if device != "auto" and type(device) is not int and torch.device(device).type in ("cpu", "meta"):
        return torch.device(device)
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if accelerator is None:
        if device == "auto":
            return torch.device("cpu")
        raise RuntimeError(
            f'device={device!r} needs an accelerator, and torch finds none. "auto" falls back to the CPU.'
        )
    chosen = accelerator if device == "auto" else torch.device(device)
    count = torch.accelerator.device_count()
    if chosen.type != accelerator.type or (chosen.index or 0) >= count:
        raise RuntimeError(f"device={device!r} isn't there: torch finds {count} {accelerator.type} device(s).")
    return torch.device(chosen.type, torch.accelerator.current_device_index() if chosen.index is None else chosen.index)


class Transfer:
    """With no device, it only pins."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._stream = None if device is None or device.type in _NO_STREAMS else torch.Stream(device)
        self._index = None
        if device is None or self._stream is not None:
            self._index = torch.accelerator.current_device_index() if device is None else device.index
        self._thread = ThreadPoolExecutor(1, "torchdata_ext.transfer", self._prepare_thread)

    def _prepare_thread(self) -> None:
        if self._index is not None:
            # Otherwise every rank would open a context on device 0.
            torch.accelerator.set_device_index(self._index)

    def start(self, load: Callable[[], Any]) -> Future[Any]:
        return self._thread.submit(self._move, load)

    def _move(self, load: Callable[[], Any]) -> tuple[Any, list[torch.Tensor], Any]:
        if self._device is None:
            return torch_private.pin_memory(load()), [], None
        moved: list[torch.Tensor] = []

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if self._stream is None or not leaf.is_cpu or leaf.layout != torch.strided:
                return leaf.to(self._device)
            # torch's pinned allocator holds a block until the copy from it has finished.
            moved.append(leaf.pin_memory().to(self._device, non_blocking=True))
            return moved[-1]

        if self._stream is None:
            return map_leaves(move, load()), [], None
        with self._stream:
            return map_leaves(move, load()), moved, self._stream.record_event()

    def finish(self, started: Future[Any]) -> Any:
        """The batch, safe to use on the caller's current stream."""
        batch, moved, event = started.result()
        if event is not None:
            stream = torch.accelerator.current_stream(self._device)
            stream.wait_event(event)
            for tensor in moved:
                tensor.record_stream(stream)
        return batch

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def plan_transfer(device: DeviceLike | None, pin_memory: bool, pin_memory_device: str) -> Transfer | None:
    """None if batches are already where they should be. The warnings are torch's."""
    target = None if device is None else resolve_device(device)
    if target is not None and target.type != "cpu":
        return Transfer(target)
    if not pin_memory:
        return None
    if pin_memory_device:
        warnings.warn(
            "pin_memory_device is deprecated, the current accelerator will be used as the device,"
            f"ignore pin_memory_device='{pin_memory_device}'.",
            stacklevel=2,
        )
    kind = resolve_device("auto").type
    if kind not in _NO_STREAMS:
        return Transfer(None)
    why = "not supported on MPS now," if kind == "mps" else "no accelerator is found, then"
    warnings.warn(f"'pin_memory' argument is set as true but {why} device pinned memory won't be used.", stacklevel=2)
    return None
