"""Getting the user's objects into a worker that was not forked.

They are pickled once for a pool, so a worker that starts late gets what the first one got. Handles
on things that processes share, such as locks, descriptors and tensors' storages, are good for one
process each. That pickle therefore only numbers them, and they are pickled beside it whenever a
worker starts.
"""

import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch

from torchdata_ext.compat.multiprocessing_private import pickling_for
from torchdata_ext.diagnostics.causes import limit_advice
from torchdata_ext.diagnostics.scratch import ScratchFile
from torchdata_ext.diagnostics.walk import code_names
from torchdata_ext.loader.config import Config


class Unpicklable(pickle.PicklingError, TypeError):
    """A user's object can't be pickled.

    Pickling fails with either base type, so callers may be catching either.
    """


def _pickler(file: io.BytesIO, **options: Any) -> Any:
    from torchdata_ext.loader.transport.by_value import ByValuePickler

    return ByValuePickler(file, **options)


def _dumps_by_value(value: Any) -> bytes:
    file = io.BytesIO()
    _pickler(file).dump(value)
    return file.getvalue()


_handles: list[Any] = []  # In a worker, while its config is being unpickled.


def _handle_at(position: int) -> Any:
    return _handles[position]


def _is_handle(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return not value.is_cpu
    return kind is torch.UntypedStorage or str(kind.__module__).startswith("multiprocessing.")


class _KeptDescriptor:
    """Our duplicate of a descriptor that some object of the config passes to its workers."""

    def __init__(self, fd: int) -> None:
        self.fd = os.dup(fd)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unchanged, (reduction.DupFd(self.fd),)


def _unchanged(value: Any) -> Any:
    return value


class _NumberedDescriptor(NamedTuple):
    """What `multiprocessing.reduction.DupFd` gives while a config is pickled."""

    position: int

    def detach(self) -> int:
        return _handle_at(self.position).detach()


class Shipment:
    """A config that has been pickled into a file, from which any number of workers can start.

    The file keeps a large dataset out of multiprocessing's pipe, which blocks until the child has
    imported torch, or for ever if it dies.

    Attributes:
        known: The classes and functions that were pickled by value.
    """

    def __init__(self, config: Config, *, portable: bool) -> None:
        self._handles: list[Any] = []
        self._file = ScratchFile.create(portable=portable)
        try:
            try:
                self.known = self._write(config, main_by_name=False)
            except Unpicklable:
                # A script's classes may use globals that don't pickle. The worker imports its own.
                if not hasattr(sys.modules["__main__"], "__file__"):
                    raise
                self.known = self._write(config, main_by_name=True)
        except BaseException:
            self.close()
            raise

    def _write(self, config: Config, *, main_by_name: bool) -> list[Any]:
        self._drop_handles()
        buffer = io.BytesIO()
        pickler = _pickler(buffer, main_by_name=main_by_name, reduce_object=self._reduce_handle)
        try:
            with pickling_for(self):
                pickler.dump(config)
        except Exception as error:
            if isinstance(error, OSError | RuntimeError) and limit_advice(error):
                raise  # The dataset isn't at fault.
            roots = {
                name: getattr(config, name) for name in ("dataset", "collate_fn", "worker_init_fn")
            }
            raise Unpicklable(
                f"{name_unpicklable(roots, _dumps_by_value)} can't be pickled ({error}), and "
                "workers that aren't forked need that. Create it on first use in the worker, or "
                "drop it in __getstate__."
            ) from error
        known = list(pickler.by_value)
        pickler.dump(known)
        self._file.write(buffer.getbuffer())
        return known

    def _reduce_handle(self, value: Any) -> Any:
        if not _is_handle(value):
            return NotImplemented
        self._handles.append(value)
        return _handle_at, (len(self._handles) - 1,)

    # multiprocessing calls these two on the process that is being started, for which we stand in.
    def DupFd(self, position: int) -> _NumberedDescriptor:
        return _NumberedDescriptor(position)

    def duplicate_for_child(self, fd: int) -> int:
        self._handles.append(_KeptDescriptor(fd))
        return len(self._handles) - 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Delivery, (self._file, _dumps_by_value(self._handles))

    def _drop_handles(self) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            if type(handle) is _KeptDescriptor:
                os.close(handle.fd)

    def close(self) -> None:
        self._drop_handles()
        self._file.close()


class Delivery:
    """This is what a `Shipment` unpickles as: the config's file, and the pickled handles."""

    def __init__(self, file: ScratchFile, handles: bytes) -> None:
        self._file, self._handles = file, handles

    def open(self) -> tuple[Config, list[Any]]:
        unpickler = pickle.Unpickler(io.BytesIO(self._file.read(0)))
        self._file.close(delete=False)
        _handles[:] = pickle.loads(self._handles)
        try:
            return unpickler.load(), unpickler.load()
        finally:
            _handles.clear()


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield all that pickling an object would reach. The bounded walk skips too much for that."""
    if isinstance(value, Mapping):
        yield from ((f"[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{position}]", item) for position, item in enumerate(value))
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f" -> {name}", cell.cell_contents
        used = sorted(code_names(value) & value.__globals__.keys())
        yield from ((f" -> {name}", value.__globals__[name]) for name in used)
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, type):
        for name, item in vars(value).items():
            if not name.startswith("_") or callable(item):
                yield f".{name}", item
    elif hasattr(value, "func") and hasattr(value, "keywords"):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    else:
        state = value.__getstate__()
        for attributes in state if isinstance(state, tuple) else (state,):
            if isinstance(attributes, dict):
                yield from ((f".{name}", item) for name, item in attributes.items())
        if type(value).__module__ == "__main__":
            yield ".__class__", type(value)


def name_unpicklable(roots: Mapping[str, Any], dumps: Callable[[Any], bytes]) -> str:
    """Return the path to the innermost object that fails, such as `dataset.reader.lock`."""
    seen: dict[int, Any] = {}

    def fails(value: Any) -> bool:
        # multiprocessing's own objects pickle only while a process starts.
        if id(value) in seen or type(value).__module__.startswith("multiprocessing."):
            return False
        try:
            dumps(value)
        except Exception:
            seen[id(value)] = value
            return True
        return False

    path, parts = "", iter(roots.items())
    while True:
        try:
            step, value = next((step, value) for step, value in parts if fails(value))
        except Exception:  # No part fails, or this object refuses to show its parts.
            return path or " or ".join(roots)
        path, parts = path + step, _parts(value)
