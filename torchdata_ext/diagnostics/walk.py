"""A bounded walk over the user's objects, which calls none of their loading code.

It can miss things. So what it finds may lead to a repair, advice or a refusal, and what it misses
permits nothing.
"""

import contextlib
import functools
import itertools
import sys
import threading
import types
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from torchdata_ext.compat.multiprocessing_private import is_process_lock
from torchdata_ext.system.generators import GENERATORS

_MAX_OBJECTS = 2000  # For each dataset, so that one part of a sum can't hide the others.
_MAX_DEPTH = 12
_MAX_ATTRIBUTES = 200
_FEW = 8  # Of a container's data, and of its datasets of each class. The rest are usually alike.
_CODE_ITEMS = 256  # Transforms and generators all differ, so we look further for those.
THREAD_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_ATOMS = (
    str,
    bytes,
    int,
    float,
    type,
    types.NoneType,
    types.ModuleType,
    np.ndarray,
    np.generic,
    torch.Tensor,
)
_OPAQUE_MODULES = ("logging", "h5py", "multiprocessing")
_SETUP_METHODS = (
    "__init__",
    "__post_init__",
    "__del__",
    "__exit__",
    "close",
    "state_dict",
    "load_state_dict",
)

Owners = tuple[tuple[type, str | None], ...]
"""The classes of the objects on the way to a part, and the attribute that led out of each."""

WalkStep = tuple[str | None, str, Any]
"""A part of an object: its attribute name if it has one, its step in a path, and its value."""


class Reached(NamedTuple):
    """An object that the walk has reached, with a path such as `dataset.transform.steps[2]`."""

    path: str
    value: Any
    owners: Owners


def walk(
    roots: dict[str, Any],
    *,
    every_dataset: bool = False,
    into_globals: bool = True,
    is_leaf: Callable[[Any], bool] = lambda value: False,
) -> Iterator[Reached]:
    """Yield the objects that `roots` hold or that their code names, the nearest first.

    Args:
        roots: The objects to begin from, by the names that their paths begin with.
        every_dataset: Whether to visit all parts of a long sum. The time then grows with them.
        into_globals: Whether to follow the names in the user's functions.
        is_leaf: This picks the objects whose parts must not be touched.
    """
    datasets = deque(Reached(name, root, ()) for name, root in roots.items())
    seen: dict[int, Any] = {}  # It holds the objects, so that no id is used twice.
    while datasets:
        waiting, limit = deque([datasets.popleft()]), len(seen) + _MAX_OBJECTS
        while waiting and len(seen) < limit:
            reached = waiting.popleft()
            path, value, owners = reached
            if issubclass(type(value), _ATOMS):
                yield reached
                continue
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield reached
            if len(owners) >= _MAX_DEPTH or is_leaf(value):
                continue
            for name, step, part in _steps(value, every_dataset, into_globals):
                queue = datasets if issubclass(type(part), Dataset) else waiting
                queue.append(Reached(path + step, part, (*owners, (type(value), name))))


def _steps(value: Any, every_dataset: bool, into_globals: bool) -> list[WalkStep]:
    try:
        steps = list(parts(value, every_dataset=every_dataset))
        if into_globals:
            steps += _named_by_code(value)
    except Exception:  # A proxy may refuse any question.
        return []
    return steps


def parts(value: Any, *, every_dataset: bool = False) -> Iterator[WalkStep]:
    """Yield what an object holds. Of a long container, that is only some items."""
    kind = type(value)
    if kind in (list, tuple, deque):
        yield from _some_items(enumerate(value), every_dataset)
    elif issubclass(kind, dict):
        yield from _some_items(dict.items(value), every_dataset)
    elif kind is types.FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield None, f" -> {name}", cell.cell_contents
        if value.__defaults__:
            yield None, ".__defaults__", value.__defaults__
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield None, ".__self__", value.__self__
    elif kind is functools.partial:
        for name in ("func", "args", "keywords"):
            yield None, f".{name}", getattr(value, name)
    elif kind.__module__.startswith("torchdata_ext"):
        for name, item in getattr(value, "__dict__", {}).items():
            if not name.startswith("_"):
                yield None, f".{name}", item
    elif not kind.__module__.startswith(_OPAQUE_MODULES):
        yield from _attributes(value)


def _some_items(items: Iterable[tuple[Any, Any]], every_dataset: bool) -> Iterator[WalkStep]:
    datasets = Counter[type]()
    for count, (key, item) in enumerate(items):
        kind = type(item)
        if issubclass(kind, Dataset):
            datasets[kind] += 1
            is_wanted = every_dataset or datasets[kind] <= _FEW
        elif count >= _CODE_ITEMS and not datasets:
            return
        else:
            is_wanted = count < _FEW or callable(item) or issubclass(kind, GENERATORS)
        if is_wanted:
            yield None, f"[{key!r}]", item


def _attributes(value: Any) -> Iterator[WalkStep]:
    with contextlib.suppress(AttributeError):
        attributes = object.__getattribute__(value, "__dict__")
        for name, item in itertools.islice(attributes.items(), _MAX_ATTRIBUTES):
            yield name, f".{name}", item
    kind: Any = type(value)
    for name, slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            yield name, f".{name}", slot.__get__(value)


@functools.lru_cache(256)
def _slots(kind: Any) -> list[tuple[str, Any]]:
    members = (
        pair for base in kind.__mro__ if "__slots__" in vars(base) for pair in vars(base).items()
    )
    return [
        (name, member) for name, member in members if type(member) is types.MemberDescriptorType
    ]


def _named_by_code(value: Any) -> Iterator[WalkStep]:
    """Yield the generators and locks of an object's class, and globals that its code names."""
    kind: Any = type(value)
    if kind is types.FunctionType:
        functions = [value]
    else:
        functions, shared = _class_members(kind)
        yield from ((name, f".{name}", getattr(kind, name)) for name in shared)
    for function in filter(_is_users, functions):
        for name in sorted(code_names(function) & function.__globals__.keys()):
            yield None, f" -> {name}", function.__globals__[name]


@functools.lru_cache(256)
def _class_members(kind: Any) -> tuple[list[types.FunctionType], list[str]]:
    """Return the functions that a class runs once built, and names of its generators and locks."""
    functions, shared = [], []
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = _plain_function(member)
            if function is not None and name not in _SETUP_METHODS:
                functions.append(function)
            elif issubclass(type(member), (*GENERATORS, *THREAD_LOCKS)) or is_process_lock(member):
                shared.append(name)
    return functions, shared


def _is_users(function: types.FunctionType) -> bool:
    """Following the names in a library's functions would lead through the whole library."""
    package = (function.__module__ or "").partition(".")[0]
    is_installed = "-packages" in function.__code__.co_filename
    return not (is_installed or package == "torchdata_ext" or package in sys.stdlib_module_names)


def _plain_function(member: Any) -> types.FunctionType | None:
    """Return the function inside a method, a property or a decorator, or None if this isn't one."""
    if issubclass(type(member), types.MethodType | staticmethod | classmethod):
        member = member.__func__
    elif issubclass(type(member), property):
        member = member.fget
    elif issubclass(type(member), functools.partial | functools.cached_property):
        member = member.func
    if type(member) is types.FunctionType:
        member = vars(member).get("__wrapped__", member)
    return member if type(member) is types.FunctionType else None


def code_names(user: Any) -> frozenset[str]:
    """Return the global and attribute names in a function, or in a class past its set-up."""
    functions = _class_members(user)[0] if isinstance(user, type) else [_plain_function(user)]
    return frozenset().union(*(_names_in(function.__code__) for function in functions if function))


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    inner = [one for one in code.co_consts if isinstance(one, types.CodeType)]
    return frozenset(code.co_names).union(*map(_names_in, inner))
