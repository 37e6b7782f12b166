"""The raw memory of Python's and NumPy's global generators, to see quickly if they have moved.

Nothing promises where that memory is, so each reader first proves itself on a private generator. If
it can't, it returns None, and the caller asks the public getter every time.
"""

import ctypes
import functools
import random
import struct
import sys
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

_TWISTER_BYTES = 625 * 4  # 624 words and a position


def _memory(address: int, size: int) -> Any:
    return (ctypes.c_char * size).from_address(address)


def _fields(instance: object, kind: type) -> Any:
    """Return the C fields that `kind` adds to an object."""
    return _memory(id(instance) + object.__basicsize__, kind.__basicsize__ - object.__basicsize__)


@functools.lru_cache(1)
def _twister(generator: np.random.MT19937) -> Any:
    """Return the generator's state. The cache keeps the generator, and so this memory, alive."""
    return _memory(generator.ctypes.state_address, _TWISTER_BYTES)


def _follows_python(generator: random.Random, fields: Any) -> bool:
    # The first draw renews all the words, and the second only moves the position.
    generator.random()
    before = fields.raw
    generator.random()
    return before != fields.raw and array("I", generator.getstate()[1][:-1]).tobytes() in fields.raw


def _follows_numpy(
    generator: np.random.MT19937, legacy: np.random.RandomState, fields: Any
) -> bool:
    legacy.normal()  # This makes a pair, and the next call only takes the other out of the fields.
    state, before = generator.state["state"], fields.raw
    cached = struct.pack("d", legacy.normal())
    words = state["key"].tobytes() + struct.pack("i", state["pos"])
    return _twister(generator).raw == words and cached in before and before != fields.raw


@functools.cache
def _global_fields(getter: Callable[..., Any]) -> Any:
    """Return the fields of `getter`'s generator, or None if they don't show its state."""
    owner = getattr(getter, "__self__", None)
    if sys.implementation.name != "cpython":  # Elsewhere, id() is no address.
        return None
    if type(owner) is random.Random:
        kind, trial = random.Random.__mro__[1], random.Random(1)
        if _follows_python(trial, _fields(trial, kind)):
            return _fields(owner, kind)
        return None
    if type(owner) is np.random.RandomState:
        generator = np.random.MT19937(1)
        legacy = np.random.RandomState(generator)
        if _follows_numpy(generator, legacy, _fields(legacy, type(owner))):
            return _fields(owner, type(owner))
    return None


def python() -> bytes | None:
    """Return bytes that change whenever Python's global generator moves."""
    getter: Any = random.getstate
    fields = _global_fields(getter)
    if fields is None:
        return None
    return fields.raw + repr(getter.__self__.gauss_next).encode()


def numpy(generator: np.random.MT19937) -> bytes | None:
    """Return the same for NumPy's, whose bit generator is given."""
    fields = _global_fields(np.random.get_state)
    return None if fields is None else _twister(generator).raw + fields.raw
