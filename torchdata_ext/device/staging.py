"""Copying pageable tensors into pinned memory, from which the device can read them by itself."""

import ctypes
import functools
from collections.abc import Sequence

import torch

from torchdata_ext.device.backend import Accelerator
from torchdata_ext.system.memory import round_up
from torchdata_ext.system.threads import Background, usable_cores

_ALIGNMENT = 512
_THREADS = 4
_LEAST_FOR_A_THREAD = 1 << 20


def dense_strides(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return the strides that `tensor.to(device)` would give.

    They keep a layout such as channels_last.
    """
    return (
        tensor.stride()
        if tensor.is_contiguous()
        else torch.empty_like(tensor, device="meta").stride()
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one run of bytes that hold its values as they are."""
    return tensor.stride() == dense_strides(tensor) and not (tensor.is_conj() or tensor.is_neg())


def shaped_like(tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
    """View the bytes in `memory` with the type, shape and layout of `tensor`."""
    return memory.view(tensor.dtype).as_strided(tensor.shape, dense_strides(tensor))


class Copier:
    """This copies memory on a fixed few threads, since one thread can't keep up with the bus.

    `Tensor.copy_` would start a whole OpenMP team in a plain script, and use a single thread under
    torchrun.
    """

    def __init__(self) -> None:
        self._most, self._helpers = min(_THREADS, usable_cores()), list[Background]()

    def copy(self, target: int, source: int, nbytes: int) -> None:
        count = min(self._most, nbytes // _LEAST_FOR_A_THREAD)
        if count <= 1:
            ctypes.memmove(target, source, nbytes)
            return
        while len(self._helpers) < count - 1:
            self._helpers.append(Background("staging"))
        share = round_up(-(-nbytes // count), _ALIGNMENT)
        pending = [
            helper.submit(
                functools.partial(
                    ctypes.memmove, target + start, source + start, min(share, nbytes - start)
                )
            )
            for helper, start in zip(self._helpers, range(share, nbytes, share), strict=False)
        ]
        ctypes.memmove(target, source, share)
        for one in pending:
            one.result()

    def close(self) -> None:
        while self._helpers:
            self._helpers.pop().close()


class StagingBuffer:
    """Pinned memory for one batch.

    Its owner must not fill it again until every copy from it has finished.
    """

    def __init__(self, accelerator: Accelerator, copier: Copier) -> None:
        self._accelerator, self._copier = accelerator, copier
        self._memory: torch.Tensor | None = None

    def fill(self, groups: Sequence[Sequence[torch.Tensor]]) -> list[torch.Tensor]:
        """Copy each group of tensors into one run of bytes, end to end, and return the runs."""
        sizes = [sum(tensor.nbytes for tensor in group) for group in groups]
        needed = sum(round_up(size, _ALIGNMENT) for size in sizes)
        if not needed:
            return []
        if self._memory is None or len(self._memory) < needed:
            # torch's allocator would round up as much, and a buffer then grows only a few times.
            self._memory = self._accelerator.pinned(1 << (needed - 1).bit_length())
        runs, start = [], 0
        for group, size in zip(groups, sizes, strict=True):
            runs.append(self._memory[start : start + size])
            self._write(group, runs[-1])
            start += round_up(size, _ALIGNMENT)
        return runs

    def _write(self, group: Sequence[torch.Tensor], run: torch.Tensor) -> None:
        if len(group) == 1 and not is_dense(group[0]):
            shaped_like(group[0], run).copy_(group[0])
            return
        address = run.data_ptr()
        for tensor in group:
            dense = tensor if is_dense(tensor) else tensor.clone()
            self._copier.copy(address, dense.data_ptr(), dense.nbytes)
            address += dense.nbytes
