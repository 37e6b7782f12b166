"""Finding what silently corrupts data once a dataset is copied into workers, or shared by threads."""

import contextlib
import dis
import functools
import io
import itertools
import random
import re
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

Owners = tuple[tuple[type, str | None], ...]
"""The classes of the objects on the way to a part, and the attribute that led out of each."""

_MAX_OBJECTS = 2000
_MAX_DEPTH = 8
_ITEMS = 8  # Of each container. The rest are usually more of the same.
_ATOMS = (str, bytes, int, float, type, types.NoneType, types.ModuleType, np.ndarray, np.generic, torch.Tensor)
_GLOBAL = (random.random.__self__, np.random.get_state.__self__, torch.default_generator)  # type: ignore[attr-defined]
_SETUP = ("__init__", "__post_init__", "__del__", "__exit__", "close", "state_dict", "load_state_dict")

# Code that mentions one of these has most likely dealt with the matter.
_CURES = {
    "file": {"getpid", "register_at_fork", "pread", "preadv"},
    "generator": {"getpid", "get_worker_info", "initial_seed", "manual_seed", "seed()"},
}
_THREAD_CURE = re.compile(r"(?i)(?<![bc])lock|mutex|pread|mmap|get_ident|get_native_id|current_thread")
_WARNINGS = {
    "threads": "{} is an open file. Samples that load at once share its position, so they may silently read each "
    "other's bytes. Open it for each read, keep one for each thread in a threading.local(), or hold a lock.",
    "file": "{} is an open file. Forked workers share its position, so they may silently read each other's "
    "bytes. Open it in worker_init_fn, or for each read.",
    "generator": "{} is a private random generator. Workers get copies of it, so each will draw the same numbers, "
    "in every epoch. Use the global functions, which are seeded for each worker, or reseed it in worker_init_fn.",
}


def _kind(value: Any) -> str | None:
    """Return "file" or "generator" if copies of this object would interfere with each other, and otherwise None."""
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
        harmless = isinstance(value, random.SystemRandom) or any(value is one for one in _GLOBAL)
        return None if harmless else "generator"
    if sys.modules.get("soundfile") and isinstance(value, sys.modules["soundfile"].SoundFile):
        return None if value.closed or isinstance(value.name, io.BytesIO) else "file"
    if isinstance(value, io.IOBase):
        try:
            return "file" if value.readable() and value.fileno() > 2 else None
        except (OSError, ValueError):  # Closed, or in memory.
            return None
    return None


def _code_names(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    # `rng.seed(...)` reseeds, but `self.seed` is more often just a number.
    if any(op.argval == "seed" and _is_method_call(op) for op in dis.get_instructions(code)):
        names.add("seed()")
    return names.union(*(_code_names(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _is_method_call(op: dis.Instruction) -> bool:
    return op.opname == "LOAD_METHOD" or "NULL" in op.argrepr


def _function_names(function: Any) -> set[str]:
    for wrapper in ("__func__", "fget", "func", "__wrapped__"):
        function = getattr(function, wrapper, function)
    return _code_names(function.__code__) if isinstance(function, types.FunctionType) else set()


@functools.lru_cache(256)
def _class_names(kind: Any) -> frozenset[str]:
    """Return the names that a class's methods use after construction."""
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name not in _SETUP]
    return frozenset().union(*map(_function_names, members))


def parts(value: Any) -> Iterator[tuple[str | None, str, Any]]:
    """Yield each part of an object as its attribute name, its step in a path, and its value. No user code runs."""
    if type(value) in (list, tuple, deque):
        yield from ((None, f"[{k}]", item) for k, item in enumerate(itertools.islice(value, _ITEMS)))
    elif isinstance(value, dict):
        yield from ((None, f"[{key!r}]", item) for key, item in itertools.islice(dict.items(value), 4 * _ITEMS))
    elif isinstance(value, types.FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield None, f" -> {name}", cell.cell_contents
    elif not type(value).__module__.startswith(("torchdata_ext", "logging", "h5py", "multiprocessing")):
        with contextlib.suppress(AttributeError):
            attributes = object.__getattribute__(value, "__dict__")
            yield from ((name, f".{name}", item) for name, item in itertools.islice(attributes.items(), 200))
    elif type(value).__module__.startswith("torchdata_ext"):
        yield from ((None, f".{name}", item) for name, item in getattr(value, "__dict__", {}).items() if name[0] != "_")


def _risky_parts(roots: dict[str, Any]) -> Iterator[tuple[str, str, Owners]]:
    """Yield the kind, path and owners of each file and generator, in a search that is bounded for any dataset."""
    waiting: deque[tuple[str, Any, Owners]] = deque((name, root, ()) for name, root in roots.items())
    seen: set[int] = set()
    while waiting and len(seen) < _MAX_OBJECTS:
        path, value, owners = waiting.popleft()
        if issubclass(type(value), _ATOMS) or id(value) in seen:
            continue
        seen.add(id(value))
        with contextlib.suppress(Exception):  # A proxy may refuse any question, and a warning must never fail a load.
            if kind := _kind(value):
                yield kind, path, owners
            elif len(owners) < _MAX_DEPTH:
                waiting += [(path + step, part, (*owners, (type(value), name))) for name, step, part in parts(value)]


def find_hazards(roots: dict[str, Any], worker_init_fn: Any, *, files: bool, generators: bool) -> list[str]:
    """Return a warning for the first open file and the first private generator that `roots` hold and use."""
    wanted = {kind for kind, on in (("file", files), ("generator", generators)) if on}
    found = []
    for kind, path, owners in _risky_parts(roots) if wanted else ():
        with contextlib.suppress(Exception):
            if kind in wanted and _is_exposed(kind, owners, worker_init_fn):
                wanted.remove(kind)
                found.append(_WARNINGS[kind].format(path))
    return found


def find_file_shared_by_threads(dataset: Any) -> str | None:
    """Return a warning if the dataset uses an open file, and nothing suggests that its threads take turns at that."""
    for kind, path, owners in _risky_parts({"dataset": dataset}):
        with contextlib.suppress(Exception):
            if kind == "file" and (used := _names_around(owners)) and not any(map(_THREAD_CURE.search, used)):
                return _WARNINGS["threads"].format(path)
    return None


def _names_around(owners: Owners) -> frozenset[str] | None:
    """Return the names that the owners' code uses, or None if that code never reaches the object."""
    used: frozenset[str] = frozenset()
    for owner, attribute in owners:
        used |= _class_names(owner)
        if attribute is not None and attribute not in used:
            return None
    return used


def _is_exposed(kind: str, owners: Owners, worker_init_fn: Any) -> bool:
    """Tell whether the loading code uses the object, while nothing suggests that workers get their own."""
    if (used := _names_around(owners)) is None:
        return False
    # An init function that reaches for the dataset is there to give each worker its own.
    at_start = _function_names(worker_init_fn) | _class_names(worker_init_fn.__class__)
    return not (used & _CURES[kind] or at_start & {"dataset", *(attribute for _, attribute in owners)})
