"""Reading a tensor's bytes where they lie.

`numpy()` would leave the user's tensor unable to be resized, and slicing a `uint8` view and copying
that costs several times as much, for every batch of a stream.
"""

import ctypes

import torch


def all_bytes(tensor: torch.Tensor) -> bytes:
    """Return the bytes of a CPU tensor's values, in C order."""
    tensor = tensor.contiguous()
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def some_bytes(tensor: torch.Tensor, piece: int) -> bytes:
    """Return all of a small CPU tensor's bytes, or else a `piece` of its start, middle and end."""
    if not tensor.is_cpu:
        return b""
    tensor = tensor.contiguous()
    address, size = tensor.data_ptr(), tensor.nbytes
    if not address:
        return b""
    if size <= 3 * piece:
        return ctypes.string_at(address, size)
    starts = 0, size // 2, size - piece
    return b"".join([ctypes.string_at(address + start, piece) for start in starts])
