"""Arrays in a mapped file, which reach a spawned worker as its descriptor and not as copies."""

import mmap
import os
import sys
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np

from torchdata_ext.core.arrays import Array
from torchdata_ext.system.memory import address_of

_MAX_PASSED = 64  # A fork server passes on no more than about 250 descriptors.

_passable: "weakref.WeakSet[MappedFile]" = weakref.WeakSet()


class MappedFile(mmap.mmap):
    """This is a whole file, mapped read-only.

    It keeps a descriptor, so workers get it even after it is deleted.
    """

    fd: int | None = None

    @classmethod
    def of(cls, fd: int) -> "MappedFile":
        mapped = cls(fd, 0, access=mmap.ACCESS_READ)
        if sys.platform != "win32" and len(_passable) < _MAX_PASSED:
            mapped.fd = os.dup(fd)
            weakref.finalize(mapped, os.close, mapped.fd).atexit = False
            _passable.add(mapped)
        return mapped

    def __reduce__(self) -> tuple[Any, ...]:
        assert self.fd is not None
        return _inherited, (reduction.DupFd(self.fd),)


def _inherited(handle: Any) -> MappedFile:
    return MappedFile.of(handle.detach())


class _Rebuilt:
    """This unpickles as the result of a call."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call[0], self._call[1:]


def _file_behind(values: Any) -> MappedFile | None:
    while isinstance(values, np.ndarray | memoryview):
        values = values.base if isinstance(values, np.ndarray) else values.obj
    if isinstance(values, MappedFile) and values.fd is not None:
        return values
    return None


def _view(file: MappedFile, offset: int, dtype: str, shape: tuple[int, ...]) -> Array:
    return np.frombuffer(file, dtype, int(np.prod(shape)), offset).reshape(shape)


def shared(value: Any) -> Any:
    """Return what to pickle for a value that may be an array or a memoryview in a mapped file.

    Only a starting process gets the file itself. Any other pickle has the values, since it may
    outlive the file.
    """
    if isinstance(value, memoryview):
        return _Rebuilt(memoryview, shared(np.asarray(value)))
    if not isinstance(value, np.ndarray) or context.get_spawning_popen() is None:
        return value
    file = _file_behind(value)
    if file is None or not (value.flags.c_contiguous and value.size):
        return value
    offset = address_of(value) - address_of(np.frombuffer(file, np.uint8))
    return _Rebuilt(_view, file, offset, value.dtype.str, value.shape)


class SharesArrays:
    """The attributes of such an object are pickled through `shared`."""

    def __getstate__(self) -> dict[str, Any]:
        return self._shared(vars(self))

    @staticmethod
    def _shared(values: dict[str, Any]) -> dict[str, Any]:
        return {name: shared(value) for name, value in values.items()}
