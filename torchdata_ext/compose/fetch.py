"""The fetch context: where a dataset allocates its batch and says what it is reading.

Outside our loader that is plain allocation and a no-op. In our workers it is a shared slab and a
crash breadcrumb. The context belongs to one thread, so a dataset's own threads never see it.
"""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdata_ext.core.arrays import Array
from torchdata_ext.system.memory import aligned_bytes

SMALL = 32 * 1024
"""Arrays under this many bytes travel by value, so that keeping labels holds no slab."""

_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
NUMPY_DTYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in _DTYPE_NAMES.split()
}
TORCH_DTYPES = {numpy: tensor for tensor, numpy in NUMPY_DTYPES.items()}


class Context(NamedTuple):
    """A context is how a dataset allocates its batch, marks its place and lists its samples."""

    allocate: Callable[[int], Array]
    mark: Callable[[str, str, int], None]
    gather: Callable[[Iterable[Any]], list[Any]] = list


PLAIN = Context(aligned_bytes, lambda path, unit, number: None)


class _Current(threading.local):
    """This holds each thread's context, which is plain allocation until our loader sets another."""

    context = PLAIN


current = _Current()


def mark(path: str, unit: str, number: int) -> None:
    """Note the place being read, such as `(path, "row", 17)`, in case the process dies there."""
    current.context.mark(path, unit, number)


def unmark() -> None:
    """Note that no particular place is being read any more."""
    current.context.mark("", "", 0)


def is_ordinary(tensor: Any) -> bool:
    """Tell whether this is a dense CPU tensor that is nothing more than its bytes."""
    return (
        type(tensor) is torch.Tensor
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
    )


def with_class(
    tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]
) -> torch.Tensor:
    """Return an ordinary tensor's memory as an instance of `kind` with these attributes."""
    if kind is not torch.Tensor:
        tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def empty(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """Return an uninitialised array for a batch, from the context's memory.

    The caller owns it like any other.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < SMALL:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, current.context.allocate(nbytes))


def empty_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Do what `empty` does, for a tensor of any type."""
    if dtype in NUMPY_DTYPES:
        return torch.from_numpy(empty(shape, NUMPY_DTYPES[dtype]))
    return torch.from_numpy(empty(shape, np.dtype(f"i{dtype.itemsize}"))).view(dtype)
