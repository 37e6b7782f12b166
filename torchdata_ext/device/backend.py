"""Every call that we make to an accelerator. Tests put a simulated one in its place."""

from typing import Any

import torch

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
        return torch.device(torch.device(device).type)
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


class Accelerator:
    """One device, and a side stream on it. All but `synchronize` return before the device has done the work."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.side: Any = torch.Stream(device)

    def bind_thread(self) -> None:
        """Otherwise every rank would open a context on device 0."""
        torch.accelerator.set_device_index(self.device.index)

    def pinned(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """On the side stream, into memory that belongs to that stream."""
        with self.side:
            return host.to(self.device, non_blocking=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Within the device, on the current stream."""
        target.copy_(source)

    def record(self) -> Any:
        """An event for all that the side stream has been given."""
        return self.side.record_event()

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)

    def lend(self, tensor: torch.Tensor, stream: Any) -> None:
        """Keep the allocator from reusing this memory while `stream` may still read it."""
        tensor.record_stream(stream)

    def synchronize(self, event: Any) -> None:
        event.synchronize()


def accelerator_for(device: torch.device) -> Accelerator | None:
    """None for a device with no streams or pinned memory."""
    return None if device.type in _NO_STREAMS else Accelerator(device)
