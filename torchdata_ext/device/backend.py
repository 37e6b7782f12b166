"""Every call that we make to an accelerator. Tests put a simulated one in its place."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torchdata_ext.core.warning import warn

DeviceLike = torch.device | str | int

_NO_STREAMS = ("cpu", "meta", "mps")
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def check_device_name(device: DeviceLike | None) -> None:
    """Refuse a device that is misspelt, as far as that shows without touching the driver."""
    if device is None or device == "auto" or type(device) is int:
        return
    try:
        torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'device must be "auto" or a device such as "cuda:0", not {device!r}.'
        ) from None


def resolve_device(device: DeviceLike) -> torch.device:
    """Return the device that a user's choice means here, with its index if it is an accelerator."""
    if device != "auto" and type(device) is not int:
        kind = torch.device(device).type
        if kind in ("cpu", "meta"):
            return torch.device(kind)
    accelerator = None
    if torch.accelerator.is_available():
        accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        if device == "auto":
            return torch.device("cpu")
        raise RuntimeError(
            f'device={device!r} needs an accelerator, and torch finds none. "auto" falls back to '
            "the CPU."
        )
    chosen = accelerator if device == "auto" else torch.device(device)
    count = torch.accelerator.device_count()
    if chosen.type != accelerator.type or (chosen.index or 0) >= count:
        raise RuntimeError(
            f"device={device!r} isn't there: torch finds {count} {accelerator.type} device(s)."
        )
    index = torch.accelerator.current_device_index() if chosen.index is None else chosen.index
    return torch.device(chosen.type, index)


def narrowed_for(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor in the nearest type that the device has.

    Floats collate to float64, which MPS lacks.
    """
    if device.type != "mps" or tensor.dtype not in _NARROWER:
        return tensor
    warn(f"MPS has no {tensor.dtype}, so such tensors arrive as {_NARROWER[tensor.dtype]}.")
    return tensor.to(_NARROWER[tensor.dtype])


def temporary_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a pageable tensor that is about to be freed, without waiting where that is safe.

    CUDA has read pageable memory by the time that the call returns. MPS reads it later.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")


class Accelerator:
    """This is one device, and our side stream on it.

    Only `synchronize` waits for the device to do the work.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # With a high priority, splitting a packed upload doesn't queue behind the training step's
        # kernels.
        self.side: Any = torch.Stream(device, priority=-1)

    def bind_thread(self) -> None:
        """Make this the calling thread's device.

        Otherwise every rank would open a context on device 0.
        """
        torch.accelerator.set_device_index(self.device.index)

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def use_stream(self, stream: Any) -> None:
        """Make `stream` current on the calling thread.

        Memory that the thread allocates then belongs to it.
        """
        torch.accelerator.set_stream(stream)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """Start a copy from pinned memory, on the current stream."""
        return host.to(self.device, non_blocking=True)

    def split(self, packed: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
        """Copy consecutive runs of bytes on the device into tensors with a storage each."""
        return torch.ops.aten.split_with_sizes_copy.default(packed, sizes)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy within the device, on the current stream."""
        target.copy_(source)

    def record(self, stream: Any) -> Any:
        """Return an event for all the work that `stream` has been given."""
        return stream.record_event()

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)

    def lend(self, tensor: torch.Tensor, stream: Any) -> None:
        """Keep the allocator from reusing this memory while `stream` may still read it."""
        tensor.record_stream(stream)

    def synchronize(self, event: Any) -> None:
        event.synchronize()


class Cuda(Accelerator):
    """This is an NVIDIA or AMD device, whose events a thread can wait for without spinning."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side = torch.cuda.Stream(device, priority=-1)

    def use_stream(self, stream: Any) -> None:
        torch.cuda.set_stream(stream)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def record(self, stream: Any) -> Any:
        # A thread that waits for an ordinary event spins, and takes a core from the workers.
        event = torch.cuda.Event(blocking=True)
        event.record(stream)
        return event


@functools.cache
def accelerator_for(device: torch.device) -> Accelerator | None:
    """Return the device's one `Accelerator`, or None for a device with no streams or pinned memory.

    torch's allocator caches memory by stream, so a new stream for each epoch would strand the last
    epoch's batches.
    """
    if device.type in _NO_STREAMS:
        return None
    return Cuda(device) if device.type == "cuda" else Accelerator(device)
