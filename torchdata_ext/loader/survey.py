"""A look through the user's objects for whatever makes it matter when, or in which process, a batch is loaded.

It runs none of their code, and its time doesn't depend on the dataset's size. It can therefore miss things, and
docs/tuning.md says which.
"""

import contextlib
import ctypes
import dis
import functools
import mmap
import os
import random
import types
import zlib
from collections import deque
from collections.abc import Iterator
from multiprocessing import managers, shared_memory, sharedctypes
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from torchdata_ext.diagnostics.hazards import parts
from torchdata_ext.loader.stamps import Stamps, stamps_of

_MAX_OBJECTS = 500
_MAX_CHECKED = 4 << 20  # Bytes of shared memory that we compare at each epoch's start.
_SETTING = 4096  # Bytes. A larger shared tensor is taken for data, which spawn shares unasked.
_ENTRIES = frozenset({"__getitem__", "__getitems__", "__call__", "forward"})
_READING = frozenset({"open", "load", "read", "imread", "File", "fromfile", "loadtxt", "memmap"})
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_ATOMS = (str, bytes, int, float, type, types.NoneType, types.ModuleType, np.generic)
_C_VALUES = (ctypes.c_int.__mro__[1], ctypes.Array, ctypes.Structure)


@functools.lru_cache(1024)
def _read_code(code: types.CodeType) -> tuple[frozenset[str], bool]:
    """Return the names that code uses, and whether it assigns to anything that outlives its call."""
    stores = any(
        op.opname in ("STORE_ATTR", "STORE_GLOBAL") or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in dis.get_instructions(code)
    )
    inner = [_read_code(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    return frozenset(code.co_names).union(*(one[0] for one in inner)), stores or any(one[1] for one in inner)


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in ("torch", "torchdata_ext", "builtins", "pathlib", "logging")


def _is_shared(value: Any) -> bool:
    """Whether a change to this object in the training process shows in the workers' copies."""
    if isinstance(value, np.ndarray):
        return value.flags.writeable and value.base is not None and _is_shared(value.base)
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.is_shared()
    if isinstance(value, memoryview | mmap.mmap):
        return not memoryview(value).readonly
    kinds = (*_C_VALUES, sharedctypes.SynchronizedBase, shared_memory.SharedMemory, shared_memory.ShareableList)
    is_event = (type(value).__module__, type(value).__name__) == ("multiprocessing.synchronize", "Event")
    return is_event or isinstance(value, (*kinds, managers.BaseProxy))


def _contents(value: Any) -> Any:
    """Return a shared object's bytes as a buffer. This raises for those that can't be read cheaply."""
    if isinstance(value, managers.BaseProxy):
        raise TypeError("Another process has its contents.")
    if isinstance(value, torch.Tensor):
        return torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
    if isinstance(value, sharedctypes.SynchronizedBase):
        return value.get_obj()
    if isinstance(value, shared_memory.SharedMemory):
        return value.buf
    return bytes([value.is_set()]) if hasattr(value, "is_set") else value


class Survey:
    """What was found in the objects that workers get copies of."""

    def __init__(self, *roots: Any) -> None:
        self.remembers = False
        """Whether loading seems to leave something behind: an open file, a cache, a count or a generator's state."""
        self._shared: list[Any] = []
        self._names = set(_ENTRIES)  # Those that the loading code uses.
        self._texts: dict[str, None] = {}  # Any of them may be a path. The nearest come first.
        waiting, seen = deque(roots), set[int]()
        while waiting and len(seen) < _MAX_OBJECTS:
            value = waiting.popleft()
            if issubclass(type(value), str | PurePath):
                self._texts[os.fspath(value)] = None
            elif not issubclass(type(value), _ATOMS) and id(value) not in seen:
                seen.add(id(value))
                with contextlib.suppress(Exception):  # A proxy may refuse any question.
                    waiting += self._visit(value)

    def _visit(self, value: Any) -> Iterator[Any]:
        """Note what an object is, and yield the objects to look at next."""
        if _is_shared(value):
            self._shared.append(value)
        elif isinstance(value, np.memmap):
            yield value.filename
        elif isinstance(value, _GENERATORS) or hasattr(type(value), "cache_info"):
            self.remembers = True
        elif isinstance(value, types.MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            yield from self._visit_function(value)
            yield from (part for _, _, part in parts(value))
        elif not isinstance(value, np.ndarray | torch.Tensor):
            yield from self._visit_class(type(value))
            for name, _, part in parts(value):
                # An empty container that the loading code uses is there to be filled.
                self.remembers |= name in self._names and isinstance(part, dict | list | set) and not part
                yield part

    def _visit_class(self, kind: type) -> Iterator[Any]:
        members = [pair for base in kind.__mro__ if _is_users(base.__module__) for pair in vars(base).items()]
        while used := [member for name, member in members if name in self._names]:
            members = [(name, member) for name, member in members if name not in self._names]
            for member in used:
                self.remembers |= isinstance(member, functools.cached_property)
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                yield from self._visit_function(function) if isinstance(function, types.FunctionType) else [member]

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        if _is_users(function.__module__):
            names, stores = _read_code(function.__code__)
            self._names |= names
            self.remembers |= stores
            # A bare "/" or "." in code joins the parts of a name.
            yield from (text for text in function.__code__.co_consts if isinstance(text, str) and text.strip("/."))
            for name in names & function.__globals__.keys():
                value = function.__globals__[name]
                # The functions of other modules would lead us through whole libraries.
                if not isinstance(value, types.FunctionType) or value.__module__ == function.__module__:
                    self.remembers |= isinstance(value, dict | list | set) and not value
                    yield value

    @property
    def can_be_steered(self) -> bool:
        """Whether they hold a shared value, through which the training loop may change the batches that follow."""
        return any(not isinstance(value, torch.Tensor) or value.nbytes <= _SETTING for value in self._shared)

    def stamps(self) -> Stamps:
        """Return the present stamps of the files that they name."""
        return stamps_of(self._texts)

    @property
    def reads_files(self) -> bool:
        return bool(self._names & _READING or self.stamps())

    def shared_checksum(self) -> int | None:
        """Return a checksum of all the memory that they share with workers, or None if that is too much to read."""
        checksum, left = 0, _MAX_CHECKED
        for value in self._shared:
            try:
                view = memoryview(_contents(value))
            except (TypeError, ValueError, RuntimeError):
                return None
            if (left := left - view.nbytes) < 0:
                return None
            checksum = zlib.crc32(view if view.c_contiguous else view.tobytes(), checksum)
        return checksum
